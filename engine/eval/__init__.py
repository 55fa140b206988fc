"""Joins suites to an engine: `longscore eval`, and the same from Python. Only `evaluate` is public."""

from engine.eval.api import evaluate

__all__ = ["evaluate"]
