"""Tensor parallel: the ranks that share one model."""
