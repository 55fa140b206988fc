"""Imports go one way, so that a sample can be followed from the command line to the kernel."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SHARED = ["evalsuite.near_misses", "evalsuite.notebook_hash"]  # for the engine and the suites alike
# Each may import only from those before it.
LAYERS = [
    "engine_kernels",
    *SHARED,
    "engine.errors",
    "engine.requests",
    "engine.methods",
    "engine.model",
    "engine.cache",
    "engine.runtime",
    "engine.parallel",
    "engine.model_info",
    "engine.language_model",
    "engine.api",
    "engine.workers",
    "evalsuite",
    "engine.flags",
    "engine.clients",
    "engine.eval",
    "engine.runs",
    "engine.check",
    "engine.tune",
    "engine.inspect",
]


def imported_by(package):
    path = ROOT / ("kernels" if package == "engine_kernels" else "") / package.replace(".", "/")
    for file in path.rglob("*.py") if path.is_dir() else [path.with_suffix(".py")]:
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield "engine.api" if node.module == "engine" else node.module


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_no_layer_imports_a_later_one(layer):
    later = tuple(f"{name}." for name in LAYERS[LAYERS.index(layer) + 1 :])
    assert not [name for name in imported_by(layer) if f"{name}.".startswith(later) and name not in SHARED]


def test_the_suites_know_no_tensor_and_no_engine():
    packages = {name.partition(".")[0] for name in imported_by("evalsuite")}
    assert "rich" in packages
    assert not packages & {"torch", "engine", "engine_kernels"}
