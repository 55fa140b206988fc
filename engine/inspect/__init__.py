"""Draws what methods do: to positions, and on a text to attention and to each token's loss."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from engine.inspect.inspection import Inspection, inspect

__all__ = ["Inspection", "inspect"]


def __getattr__(name: str) -> object:
    # They import torch and matplotlib, which `--help` and a flag error should not wait for.
    if name in __all__:
        from engine.inspect import inspection

        return getattr(inspection, name)
    raise AttributeError(f"module 'engine.inspect' has no attribute '{name}'")
