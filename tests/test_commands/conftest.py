from unittest import mock

import pytest

from engine.methods.plugins import SOURCES
from engine.methods.registry import METHODS
from evalsuite.metrics.plugins import PLUGIN_METRICS
from tests.support.runs import write_data
from tests.support.tiny import edited


@pytest.fixture(autouse=True)
def plugins_are_forgotten():
    with mock.patch.dict(METHODS), mock.patch.dict(SOURCES), mock.patch.dict(PLUGIN_METRICS):
        yield


@pytest.fixture
def run(evaluate, checkpoint, tmp_path, monkeypatch):
    """Runs the folder `model` on the rows a, b and c into `run`, all in the working directory."""
    monkeypatch.chdir(tmp_path)
    edited(checkpoint(), tmp_path / "model")
    write_data(tmp_path, "abc")

    def command(*flags, model="model", out="run", suite="longbench"):
        flags += ("--suite", suite, "--data", "data", "--prompts", "builtin", "--max-new-tokens", 2)
        return evaluate(*flags, "--model", model, "--out", out, "--json")

    return command
