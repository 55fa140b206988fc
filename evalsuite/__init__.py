"""Data, prompts, metrics and results. Only its commands are public. It never imports torch."""

__version__ = "0.1.0"  # of all of longscore
