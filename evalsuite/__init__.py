"""Data, prompts, metrics and results. Its commands and `__all__` are public. It never imports torch."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evalsuite.metrics.plugins import metric

__all__ = ["metric"]
__version__ = "0.1.0"  # of all of longscore


def __getattr__(name: str) -> object:
    if name == "metric":
        from evalsuite.metrics.plugins import metric

        return metric
    raise AttributeError(f"module 'evalsuite' has no attribute '{name}'")
