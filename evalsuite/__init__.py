"""Data, prompts, metrics and results. It is used through its commands, and never imports torch."""
