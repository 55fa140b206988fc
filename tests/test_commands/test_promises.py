"""What a release offered stays. The fixtures may gain entries, and never lose or change one.

The top level of public.json is release 1, whose flags and methods no plug-in may take. Each later release has
a key of its own, with what it added.
"""

import inspect
import json
import re
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest

import engine
from engine import cli
from engine.eval.settings import known_settings
from engine.methods.plugins import all_methods
from engine.model.tokenizer import Tokenizer
from engine.requests import Usage
from evalsuite import __version__, load_run
from evalsuite.run import Run
from evalsuite.suites import SUITES
from tests.support.files import read_rows, read_samples

ROOT = Path(__file__).parents[2]
FIRST = json.loads((ROOT / "tests/fixtures/public.json").read_text())
RELEASES = [FIRST, *(entries for key, entries in FIRST.items() if key.startswith("release_"))]
# Users meet these types only as results, so their modules are no promise.
UNNAMED = {"Usage": Usage, "Run": Run}


def promised(kind):
    """The entries of all releases. A mapping's come as pairs."""
    tables = [release.get(kind, ()) for release in RELEASES]
    return [entry for table in tables for entry in (table.items() if isinstance(table, dict) else table)]


def printed(capsys, *arguments):
    with mock.patch("sys.argv", ["longscore", *arguments]), pytest.raises(SystemExit, match="0"):
        raise SystemExit(cli.main())
    return capsys.readouterr().out


def member(path):
    """A path starts at a name that `engine` exports, unless it starts with a package."""
    first, *rest = path.split(".")
    if first in ("engine", "evalsuite"):
        found = import_module(f"engine.{rest.pop(0)}" if first == "engine" else first)
        assert rest[0] in found.__all__
    elif rest[:1] == ["tokenizer"] and rest[1:]:
        found, rest = Tokenizer, rest[1:]
    else:
        assert first in engine.__all__ or first in UNNAMED
        found = UNNAMED.get(first) or getattr(engine, first)
    for name in rest:
        found = getattr(found, "__annotations__", {}).get(name) or getattr(found, name)
    return found


def parameters(function):
    """Those that may be given by place, in order, and those that may be given by name."""
    own = inspect.signature(function).parameters.values()
    spelled = {
        p: p.name if p.default is p.empty else f"{p.name}={p.default!r}"
        for p in own
        if p.name != "self" and p.kind is not p.VAR_KEYWORD
    }
    return [text for p, text in spelled.items() if p.kind is p.POSITIONAL_OR_KEYWORD], list(spelled.values())


@pytest.mark.parametrize(("path", "call"), promised("calls"), ids=[path for path, _ in promised("calls")])
def test_every_call_still_fits(path, call):
    by_place, by_name = parameters(member(path))
    # An argument that had to be given may gain a default.
    required = {text for text in call.split() if "=" not in text}
    by_place, by_name = (
        [name if (name := text.partition("=")[0]) in required else text for text in texts]
        for texts in (by_place, by_name)
    )
    promised_by_place = call.partition("*")[0].split()
    assert by_place[: len(promised_by_place)] == promised_by_place
    assert set(call.split()) - {"*"} <= set(by_name)
    assert all("=" in new for new in set(by_name) - set(call.split()))


def test_every_name_is_still_there():
    assert all(member(path) is not None for path in (*promised("names"), *promised("members")))
    for name, names in promised("fields"):
        assert [field.name for field in fields(member(name))][: len(names.split())] == names.split()
    assert {name for release in RELEASES for name in release["suites"].split()} <= SUITES.keys()
    for name, keys in promised("methods"):
        assert set(keys.split()) <= all_methods()[name].parameters.keys()


def test_every_attribute_and_column_is_still_there():
    run = load_run(ROOT / "tests/fixtures/run_folder_1/quick")
    for frame, columns in promised("columns"):
        assert set(columns.split()) <= set(getattr(run, frame))
    with mock.patch("engine.inspect.inspection.position_figures", return_value=[]):  # drawing is slow
        found = member("engine.inspect.inspect")(engine.Engine(ROOT / "tests/fixtures/tiny"), [], length=8)
    for path, names in promised("attributes"):
        assert isinstance(found, member(path))
        assert set(names.split()) <= set(dir(found))


@pytest.mark.parametrize("verb", dict(promised("flags")))
def test_every_flag_is_still_there(verb, capsys):
    flags = {flag for name, flags in promised("flags") if name == verb for flag in flags.split()}
    assert flags <= set(re.findall(r"--[\w-]+", printed(capsys, verb, "--help")))
    if verb == "eval":  # whose flags are also the keys of a config file, and the keywords of `evaluate`
        keys = {f"--{key.replace('_', '-')}" for setting in known_settings() for key in setting.keys}
        assert flags - keys == {"--config", "--pair"}


def test_nothing_is_offered_unawares():
    manual = "".join((ROOT / "docs" / page).read_text() for page in ("api.md", "plugins.md"))
    members = [name for name in vars(engine.Engine) if not name.startswith("_")]
    assert [name for name in (*engine.__all__, *members) if not re.search(rf"[`@.]{name}\b", manual)] == []


def test_the_version_is_printed_and_recorded(evaluate, capsys, tmp_path):
    assert printed(capsys, "--version") == f"longscore {__version__}\n"
    evaluate("--suite", "perplexity", "--lengths", "50", "--limit", "1", "--out", tmp_path)
    [declaration] = tmp_path.glob("declared/*.json")
    assert json.loads(declaration.read_text())["longscore"] == __version__


def test_built_tasks_of_format_1_run(evaluate, tmp_path):
    folder = ROOT / "tests/fixtures/built_1"
    assert (
        evaluate("--suite", "built", "--data", folder, "--max-new-tokens", "2", "--out", tmp_path).status == 0
    )
    stored = {(file.stem, row["_id"]): row["answers"] for file in folder.iterdir() for row in read_rows(file)}
    assert len(stored) == 3
    assert {(sample["task"], sample["id"]): sample["answers"] for sample in read_samples(tmp_path)} == stored
