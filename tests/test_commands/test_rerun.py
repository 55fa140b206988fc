"""A run folder holds what it takes to run it again, and a method can be taken out of it."""

import json
import linecache
import os
import shutil
import tomllib
from itertools import count
from pathlib import Path
from unittest import mock

import pytest
import torch

import engine.eval
import evalsuite
from engine.methods.plugins import SOURCES
from engine.methods.registry import METHODS
from evalsuite import __version__, inputs
from evalsuite.metrics.plugins import PLUGIN_METRICS
from evalsuite.store import RunFolder
from tests.support.files import assert_refused, read_samples
from tests.support.runs import as_release_1

PLUGIN = """
from pathlib import Path
from engine import method

Path("loaded").touch()

@method
def slower(plan, ctx, *, by=2.0):
    return plan.scaled(1 / by)
"""
CELLS = [
    "import math, re\nfrom engine import method\nfrom evalsuite import metric\nBY = 3.0\nUNUSED = 'private'",
    "def divisor():\n    return math.sqrt(BY)\nDIGIT = re.compile(r'\\d')",
    "@method\ndef celled(plan, ctx):\n    return plan.scaled(1 / divisor())\n"
    "@metric\ndef digit(output, answers):\n    return int(DIGIT.search(answers[0])[0]) / 4\n"
    "open('cell-ran', 'w').close()",
]


def run_cells(cells):
    """As IPython does: each cell's text is in linecache, under a name of its own."""
    namespace = {"__name__": "__main__"}
    for cell in cells:
        name = f"cell-{hash(cell)}.py"
        linecache.cache[name] = len(cell), None, (cell + "\n").splitlines(keepends=True), name
        exec(compile(cell, name, "exec"), namespace)
    return namespace


def forget_plugins():
    for name in [name for name, method in METHODS.items() if method.source_hash]:
        del METHODS[name]
    SOURCES.clear()
    PLUGIN_METRICS.clear()


def results(folder):
    samples = read_samples(Path(folder))
    return sorted((s["scaling"], s["task"], s["id"], s["key"], s["pred"], s["score"]) for s in samples)


def contents(folder):
    return b"".join(file.read_bytes() for file in Path(folder).rglob("*") if file.is_file())


@pytest.fixture
def handed_over(tmp_path, tmp_path_factory, monkeypatch):
    """Leaves only the run, as `copy`, and the model, as `weights`, in another working directory."""

    def move():
        there = tmp_path_factory.mktemp("co-author")
        shutil.move("run", there / "copy")
        shutil.move("model", there / "weights")
        monkeypatch.chdir(there)
        shutil.rmtree(tmp_path)
        forget_plugins()
        return "--moved", f"{tmp_path / 'model'}=weights"

    return move


def test_a_copy_runs_again_with_nothing_beside_it(custom, longscore, handed_over):
    Path("mine.py").write_text(PLUGIN)
    Path("prompt.txt").write_text("{context}\n{question}\n")
    Path("few.csv").write_text("context,question,answer\nA,B,C\n")
    Path("factors.txt").write_text("2 " * 12)
    vector = "longrope:long_factor=factors.txt,short_factor=factors.txt"
    flags = (
        "--prompts",
        "prompt.txt",
        "--shots",
        1,
        "--examples",
        "few.csv",
        "--stop",
        r"\\n",
        "--plugin",
        "mine.py",
    )
    for shard in ("0/2", "1/2"):
        assert custom(*flags, "--scaling", "native", "slower", "--by", 4, "--shard", shard).status == 0
    assert custom(*flags, "--scaling", vector, "--limit", 2).status == 0
    facts = [json.loads(file.read_text()) for file in sorted(Path("run/commands").glob("*.json"))]
    assert ["--shard" in each["command"] for each in facts] == [True, True, False]
    assert facts[0]["versions"]["longscore"] == __version__
    # The CUDA builds leave their suffix, such as +cu130, out of the version that pip knows.
    assert facts[0]["versions"]["torch"] in (torch.__version__, torch.__version__.partition("+")[0])

    moved = handed_over()
    for verb, *more in (
        ("score",),
        ("report", "--common"),
        ("show", "--id", 0, *moved),
        ("remove", "--scaling", "native"),
    ):
        assert longscore(verb, "copy", *more).status == 0
    assert not Path("loaded").exists()
    assert_refused(longscore("rerun", "copy", "--out", "again"), "does not exist here; pass --moved")
    assert_refused(longscore("rerun", "copy", "--out", "copy/a", *moved), "a new folder")
    again = longscore("rerun", "copy", "--out", "again", *moved)
    assert (again.status, again.err.count("Running ")) == (0, 2), again.err
    assert "6 ran again, and 6 had the same result" in again.err
    assert [each[1:] for each in results("again")] == [each[1:] for each in results("copy")]
    assert longscore("remove", "copy", "--scaling", vector).status == 0
    assert len(list(Path("copy/commands").glob("*.toml"))) == 2


def test_a_notebooks_method_and_metric_run_again_without_their_cells(custom, longscore, handed_over):
    own = run_cells(CELLS)
    task = {"suite": "custom", "data": Path("boxes.jsonl"), "template": "{context} {question}", "limit": 2}
    task |= {"model": "model", "max_new_tokens": 2, "out": "run"}
    engine.eval.evaluate(**task, scaling=own["celled"], metric=own["digit"])
    assert custom("--scaling", "celled", "native", "--metric", "digit").status == 0
    assert b"private" not in contents("run")
    again = longscore("rerun", "copy", "--out", "again", *handed_over())
    assert again.status == 0, again.err
    assert results("again") == results("copy")
    assert evalsuite.load_run("copy").results["score"].tolist() == [37.5] * 4
    assert not Path("cell-ran").exists()
    assert longscore("report", "copy", "again").status == 0  # the metric has kept its hash


def test_no_secret_is_kept(custom, monkeypatch):
    monkeypatch.setenv("JUDGE", "from-the-environment")
    cell = "from evalsuite import metric\nimport os\nAPI_KEY = 'typed-in'\nJUDGE = os.environ['JUDGE']\n"
    cell += "CLIENT = {'api_key': 'in-a-dict'}\nTOKENS = 7"
    run_cells(
        [
            cell,
            "@metric\ndef judged(output, answers):\n    return bool(API_KEY and JUDGE and CLIENT and TOKENS)",
        ]
    )
    assert "lacks API_KEY, JUDGE, CLIENT," in custom("--metric", "judged", "--limit", 1).err
    kept = contents("run")
    assert [text for text in (b"from-the-environment", b"typed-in", b"in-a-dict") if text in kept] == []
    assert b"TOKENS = 7" in kept


@pytest.mark.slow
def test_only_files_that_were_read_are_kept_and_large_ones_by_their_path(run, monkeypatch):
    Path("data/credentials.json").write_text('{"password": "hunter2"}')
    assert run().status == 0
    assert [file.name for file in Path("run/inputs").rglob("*.*")] == ["lcc.jsonl"]
    monkeypatch.setattr(inputs, "MOST_BYTES", 10)
    assert "keeps only the path of data" in run(out="large").err
    [config] = Path("large/commands").glob("*.toml")
    assert tomllib.loads(config.read_text())["suite"]["longbench"]["data"] == os.path.abspath("data")


@pytest.mark.slow
def test_several_suites_and_models_run_again_as_they_were_shaped(custom, evaluate, longscore, checkpoint):
    """snapkv has made `quick` score last tokens, and they stay so without it."""
    flags = (
        "--suite",
        "quick",
        "passkey",
        "--lengths",
        230,
        "--limit",
        1,
        "--max-new-tokens",
        1,
        "--out",
        "run",
    )
    pair = ("--pair", checkpoint("qwen2"), "snapkv:keep=0.5")
    assert evaluate(*flags, "--model", "model", *pair).status == 0
    assert longscore("remove", "run", "--scaling", "snapkv:keep=0.5").out.count("Removed") == 2
    again = longscore("rerun", "run", "--out", "again")
    assert again.status == 0, again.err
    for suite in ("quick", "passkey"):
        assert sorted(map(str, results(f"again/{suite}"))) == sorted(map(str, results(f"run/{suite}")))


@pytest.mark.slow
def test_other_weights_are_named(custom, longscore, checkpoint):
    assert custom("--limit", 1).status == 0
    other = checkpoint(rms_norm_eps=0.5)
    again = longscore("rerun", "run", "--out", "again", "--moved", f"{Path.cwd() / 'model'}={other}")
    assert "1 samples ran on other weights" in again.err


@pytest.mark.slow
def test_a_folder_of_format_1_says_what_it_needs(run, longscore):
    with as_release_1(Path("run")):
        run("--scaling", "native", "linear:factor=2")
    assert longscore("remove", "run", "--scaling", "linear:factor=2").status == 0
    assert_refused(longscore("rerun", "run", "--out", "again"), "format 1", "Run that command once more")
    shown = longscore("show", "run", "--id", "a")
    assert (shown.status, "Run that command once more" in shown.out, "output: " in shown.out) == (
        1,
        True,
        True,
    )
    assert "Resuming: 3 of 3" in run().err
    assert longscore("show", "run", "--id", "a").status == 0
    assert "3 had the same result" in longscore("rerun", "run", "--out", "again").err


def test_a_method_is_removed_from_the_named_models_alone(custom, longscore, checkpoint):
    models = ["model", *(str(checkpoint(rms_norm_eps=eps)) for eps in (0.25, 0.5))]
    assert custom("--model", *models, "--scaling", "native", "ntk", "--limit", 1).status == 0
    assert_refused(
        longscore("remove", "run", "--scaling", "ntk", "--model", "model", "other"), "no model other"
    )
    assert longscore("remove", "run", "--scaling", "ntk", "--model", *models[:2]).status == 0
    left = {(sample["model"], sample["scaling"]) for sample in read_samples(Path("run"))}
    assert left == {(model, "native") for model in models} | {(models[2], "ntk")}


@pytest.mark.slow
def test_an_edited_method_is_done_again(custom, longscore):
    Path("mine.py").write_text(PLUGIN)
    flags = ("--plugin", "mine.py", "--scaling", "native", "slower")
    assert custom(*flags).status == 0
    assert "Resuming: 4 of 4" in custom(*flags[:3], "slower:by=2").err  # another spelling
    Path("mine.py").write_text(PLUGIN.replace("1 / by", "0.01 / by"))
    assert_refused(custom(*flags), "longscore remove run --scaling slower")
    assert_refused(longscore("remove", "run", "--scaling", "slowr"), "Did you mean 'slower'")
    assert "slower, slower:by=2 from run: 4 samples" in longscore("remove", "run", "--scaling", "slower").out
    assert "Resuming: 4 of 8" in custom(*flags).err
    assert custom(*flags, out="fresh").status == 0
    forget_plugins()
    assert longscore("rerun", "run", "--out", "again").status == 0
    assert results("run") == results("fresh") == results("again")


class Killed(BaseException):
    pass


@pytest.mark.slow
def test_a_removal_can_be_killed_at_any_step(custom, longscore):
    methods = ("--scaling", "native", "linear:factor=2", "truncate")
    assert custom(*methods, "--shard", "0/2").status == custom(*methods, "--settle", 5).status == 0
    others = [each for each in results("run") if each[0] != "truncate"]
    for steps in count():
        shutil.copytree("run", folder := f"killed-{steps}")
        left = count(steps, -1)

        def dying(change, left=left):
            def step(*arguments, **keywords):
                if not next(left):
                    raise Killed
                return change(*arguments, **keywords)

            return step

        try:
            with mock.patch.multiple(Path, replace=dying(Path.replace), unlink=dying(Path.unlink)):
                assert longscore("remove", folder, "--scaling", "truncate").status == 0
            break
        except Killed:
            records = RunFolder(folder).planned_records()
            # It is whole, or marked as unfinished, or gone; and its name is still taken.
            assert sum(record.scaling == "truncate" for record in records) in (0, 4)
            assert "truncate" in RunFolder(folder).manifest()["models"]["model"]["methods"]
        assert longscore("remove", folder, "--scaling", "truncate").status == 0
        assert results(folder) == others
        assert all(record.has_run for record in RunFolder(folder).planned_records())
        naming = (
            file for file in Path(folder).rglob("*.*") if file.is_file() and "truncate" in file.read_text()
        )
        assert {(file.parent.name, file.suffix) for file in naming} == {("commands", ".json")}
    assert steps > 8
