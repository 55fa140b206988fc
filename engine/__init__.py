"""Run language models on long contexts under any positional scaling, cache compression or sparse attention.

The public API (docs/api.md) is `__all__`, here and in `engine.eval`, `engine.inspect` and `engine.harness`.
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from engine.errors import InputError, NumericalError, ProcessLost
from engine.methods.eviction.decorator import eviction
from engine.methods.eviction.inputs import EvictionInput
from engine.methods.parameters import Vector
from engine.methods.plugins import load_plugin
from engine.methods.positions.attention_input import AttentionInput
from engine.methods.positions.plan import Band, Context, Plan
from engine.methods.positions.position_map import PositionMap
from engine.methods.registry import method
from engine.methods.selection.decorator import selection
from engine.methods.selection.inputs import SelectionInput
from engine.requests import AttentionStats, Completion, Generate, LogProbs, Score

if TYPE_CHECKING:
    from engine.api import Engine

__all__ = ["Completion", "Engine", "Generate", "LogProbs", "Score"]
__all__ += ["AttentionStats", "PositionMap"]
__all__ += ["InputError", "NumericalError", "ProcessLost"]
__all__ += ["AttentionInput", "Band", "Context", "Plan", "Vector", "load_plugin", "method"]  # for plug-ins
__all__ += ["EvictionInput", "SelectionInput", "eviction", "selection"]

# Lets a checkout run without being installed.
_kernels = Path(__file__).resolve().parent.parent / "kernels"
if (_kernels / "engine_kernels").is_dir() and str(_kernels) not in sys.path:
    sys.path.insert(0, str(_kernels))


def __getattr__(name: str) -> object:
    # Engine imports torch, which `--help` and a flag error should not wait for.
    if name == "Engine":
        from engine.api import Engine

        return Engine
    raise AttributeError(f"module 'engine' has no attribute '{name}'")
