import os
from types import SimpleNamespace
from unittest import mock

import pytest

from engine import cli
from engine.methods.plugins import SOURCES
from engine.methods.registry import METHODS
from evalsuite.metrics.plugins import PLUGIN_METRICS
from tests.support.files import write_rows
from tests.support.mock_server import KEY
from tests.support.runs import write_data
from tests.support.tiny import edited


@pytest.fixture(autouse=True)
def plugins_are_forgotten():
    with mock.patch.dict(METHODS), mock.patch.dict(SOURCES), mock.patch.dict(PLUGIN_METRICS):
        yield


@pytest.fixture
def longscore(capsys):
    """The installed command, in this process."""

    def command(*arguments):
        capsys.readouterr()
        with mock.patch("sys.argv", ["longscore", *map(str, arguments)]):
            status = cli.main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return command


@pytest.fixture
def custom(evaluate, checkpoint, tmp_path, monkeypatch):
    """Runs the folder `model` on the four rows of boxes.jsonl, all in the working directory."""
    monkeypatch.chdir(tmp_path)
    edited(checkpoint(), tmp_path / "model")
    rows = [{"context": f"Box {n}" + "." * 10 * n, "question": f"Q{n}?", "answer": f"a{n}"} for n in range(4)]
    write_rows(tmp_path / "boxes.jsonl", rows)

    def command(*flags, out="run"):
        usual = {"--data": "boxes.jsonl", "--metric": "exact", "--model": "model", "--max-new-tokens": 2}
        usual |= {} if "--prompts" in flags else {"--template": "{context} {question}"}
        usual |= {} if "--show-prompt" in flags else {"--out": out}
        unset = (part for flag, value in usual.items() if flag not in flags for part in (flag, value))
        return evaluate("--suite", "custom", *flags, *unset)

    return command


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


@pytest.fixture
def only_loopback(monkeypatch, tmp_path):
    """No proxy, key or URL of the user's is used, and the hub is not asked."""
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name.startswith("OPENAI_"):
            monkeypatch.delenv(name)
    for name, value in {"no_proxy": "*", "OPENAI_API_KEY": KEY, "HF_HUB_OFFLINE": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.chdir(tmp_path)
