"""Data, prompts, metrics and results. Its commands and `__all__` are public. It never imports torch."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evalsuite.metrics.plugins import metric
    from evalsuite.run import load_run

__all__ = ["load_run", "metric"]
__version__ = "0.2.0"  # of all of longscore


def __getattr__(name: str) -> object:
    # It imports every suite, which `longscore --version` should not wait for.
    if name == "load_run":
        from evalsuite.run import load_run

        return load_run
    if name == "metric":
        from evalsuite.metrics.plugins import metric

        return metric
    raise AttributeError(f"module 'evalsuite' has no attribute '{name}'")
