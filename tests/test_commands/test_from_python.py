"""`evaluate` and `load_run`, and methods that are defined beside the call."""

import json
import os
import random
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

from engine import Engine, InputError
from engine.eval import evaluate as call
from engine.eval.config import config_text
from engine.eval.flags import read_flags
from engine.eval.sweep import plan_sweep
from evalsuite import load_run
from evalsuite.notebook_hash import notebook_hash
from tests.support.files import read_samples
from tests.support.plugins import write_plugin

ROOT = Path(__file__).parents[2]
SMALL = {"suite": "perplexity", "lengths": 60, "limit": 1}
MINE = """
from engine import method

@method
def mine(plan, ctx):
    return plan.scaled(1 / slower())
"""
HELPER = "def slower():\n    return FACTOR\n"


def cells(*sources, namespace=None):
    """Runs them as a notebook would."""
    namespace = namespace or {"__name__": "__main__"}
    for source in sources:
        exec(source, namespace)
    return namespace


def scores(run):
    return run.results.dropna(subset="length").score.tolist()


def test_a_call_gives_the_commands_numbers_with_or_without_a_folder(evaluate, checkpoint, tmp_path, capsys):
    flags = ("--scaling", "native", "ntk", "--alpha", "2", "3.5", "--lengths", "300", "--limit", "1")
    wanted = evaluate(*flags, "--suite", "passkey", "perplexity", "--json").results
    keywords = {"model": checkpoint(), "method": ("native", "ntk"), "alpha": np.array([2, 3.5])}
    keywords |= {"suite": ["passkey", "perplexity"], "lengths": range(300, 301), "limit": np.int64(1)}
    kept, not_kept = call(**keywords, out=tmp_path), call(**keywords, out=None)
    assert capsys.readouterr().out == ""
    loaded, columns = load_run(tmp_path), ["suite", "model", "scaling", "task", "n", "score"]
    for run in (kept, not_kept, loaded):
        assert run.results[columns].to_numpy().tolist() == [[row[key] for key in columns] for row in wanted]
        assert (len(run.samples), str(run.results.length.dtype), run.results.failed.sum()) == (6, "Int64", 0)
    assert_frame_equal(kept.samples, loaded.samples)
    stored = {row["scaling"]: row["score"] for row in read_samples(tmp_path / "perplexity")}
    assert dict(kept.samples.query("suite == 'perplexity'")[["scaling", "score"]].to_numpy()) == stored
    assert repr(kept) == repr(loaded)
    assert f"{stored['ntk:alpha=3.5']:,.2f}" in kept._repr_html_()


def test_pairs_and_tables_are_keywords_too_and_hold_over_a_file(checkpoint, tmp_path):
    (tmp_path / "grid.toml").write_text(
        "dry_run = true\nlimit = 3\n[suite.perplexity]\nlengths = 50\nlast_tokens = 7\nlimit = 4\n"
    )
    run = call(
        config=tmp_path / "grid.toml",
        dry_run=False,
        limit=1,
        suite={"perplexity": {"lengths": [60, 70]}, "passkey": {"lengths": 300}},
        pair=[
            {"model": checkpoint(), "name": "a", "scaling": "linear", "factor": 2, "suite": "perplexity"},
            {"model": checkpoint("gpt_neox"), "name": "b", "scaling": "native", "suite": "passkey"},
        ],
    )
    assert run.samples[["model", "scaling", "length"]].to_numpy().tolist() == [
        *(["a", "linear:factor=2", 60], ["a", "linear:factor=2", 70], ["b", "native", 300])
    ]
    assert run.samples.scored_tokens.dropna().tolist() == [7, 7]


def test_a_preview_returns_an_empty_run(checkpoint, capsys):
    run = call(model=checkpoint(), **SMALL, show_prompt=True)
    assert "--- prompt" in capsys.readouterr().out
    assert (len(run.samples), "score" in run.results) == (0, True)


def test_a_notebooks_method_may_change_and_is_never_resumed_as_the_same(checkpoint, tmp_path, capsys):
    def run(scaling="mine", **more):
        return scores(call(model=checkpoint(), scaling=scaling, **SMALL, **more))

    by_2, by_4 = run(["linear:factor=2", "linear:factor=4"])
    assert by_2 != pytest.approx(by_4, rel=1e-5)
    notebook = cells("FACTOR = 2", HELPER, MINE)
    engine, first = Engine(checkpoint()), notebook["mine"]
    [before] = engine.score(["some words to score"], scaling="mine")
    assert run(first, out=tmp_path) == pytest.approx([by_2], rel=1e-6)
    cells(MINE + "unrelated = 1", namespace=notebook)
    run(out=tmp_path)
    assert "Resuming: 1 of 1" in capsys.readouterr().err
    for change in (
        "FACTOR = 4",
        "FACTOR = 2\ndef slower(): return 2 * FACTOR",
        HELPER + MINE.replace("1 /", ".5 /"),
    ):
        cells(change, namespace=notebook)
        with pytest.raises(InputError, match=r"mine was .* Name another `out`.* --scaling mine`"):
            run(out=tmp_path)
        assert run() == pytest.approx([by_4], rel=1e-6)
    assert engine.score(["some words to score"], scaling="mine")[0].total != before.total
    with pytest.raises(InputError, match="defined again"):
        run(first)


READ_VALUES = [
    "import torch\nX = torch.full([2000], 0.5, dtype=torch.bfloat16)\nX[1000] = {}",
    "import numpy\nX = numpy.zeros(2000)\nX[1000] = {}",
    "X = dict(a=[1, set(['p', 'q', 'r', {}])])\nX['self'] = X",
    "import functools\n@functools.cache\ndef X(): return {}",
    "import functools\nX = functools.partial(max, {})",
    "def make(n): return lambda: n\nX = make({})",
    "def X(n={}): return n",
    "Y = {}\ndef X(): return [Y for _ in 'ab']",
    "class X:\n    @staticmethod\n    def f(): return {}",
    "class A:\n    @property\n    def f(self): return {}\nclass B(A): pass\nX = B()",
    "import dataclasses\n@dataclasses.dataclass\nclass A:\n    n: int\nX = A({})",
    "import types, re, logging\nX = types.SimpleNamespace(a=re.compile('{}'), b=logging.getLogger('a'))",
]


@pytest.mark.parametrize("source", READ_VALUES)
def test_the_hash_follows_whatever_a_function_reads(source):
    first, again, other = (
        notebook_hash(cells(source.format(n), "def f(): return X")["f"]) for n in (1, 1, 2)
    )
    assert first == again != other


def test_the_hash_is_the_same_in_another_process():
    source = "from evalsuite.notebook_hash import *\nX = set('abcdef')\n"
    source += "def f(k): return k in {'p', 'q', 'r'} or X\n"
    command = [sys.executable, "-c", source + "print(notebook_hash(f))"]
    printed = subprocess.check_output(command, text=True, cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": "7"})
    assert printed.strip() == notebook_hash(cells(source)["f"])


@pytest.mark.parametrize("key", ["workers", "tp"])
def test_other_processes_need_the_method_in_a_file(key, checkpoint, tmp_path):
    cells("FACTOR = 2", HELPER, MINE)
    keywords = {"model": checkpoint(), "scaling": "yarn+mine", key: 2, "show_prompt": True} | SMALL
    with pytest.raises(InputError, match=f"`{key}` starts other processes, and mine is .* `plugin`"):
        call(**keywords)
    call(**keywords, plugin=write_plugin(tmp_path, f"FACTOR = 2\n{HELPER}{MINE}"))


FAILS = """
from dataclasses import replace
from engine import method

@method
def fails(plan, ctx):
    factor = float("inf") if ctx.total_len == 70 else 1
    return replace(plan, attend=lambda x: x.scores().softmax(-1) @ x.v * factor)
"""


def test_failed_samples_are_told_of_everywhere(checkpoint, tmp_path, caplog):
    cells(FAILS)
    run = call(model=checkpoint(), scaling="fails", **SMALL | {"lengths": [60, 70]}, out=tmp_path)
    loaded = load_run(tmp_path)
    assert caplog.text.count("1 of 2 samples failed") == 2
    for each in (run, loaded):
        assert "1 of 2 samples failed" in repr(each)
        assert each.samples.error.notna().tolist() == each.samples.score.isna().tolist() == [False, True]
        [row] = each.results[each.results.length == 70].itertuples()
        assert (row.n, row.failed, np.isnan(row.score)) == (0, 1, True)


def test_an_unfinished_folder_says_what_it_lacks(checkpoint, tmp_path):
    call(model=checkpoint(), **SMALL | {"limit": 4}, shard="0/2", out=tmp_path)
    run = load_run(tmp_path)
    assert "2 of 4 samples have not run" in repr(run)
    assert (run.results.missing.max(), run.samples.error.dropna().tolist()) == (2, ["not run"] * 2)
    with pytest.raises(ValueError, match="is not a run folder"):
        load_run(tmp_path / "samples")


@pytest.mark.parametrize("name", ["run_folder_1/quick", "run_folder_1/custom"])
def test_a_folder_of_the_first_release_loads(name):
    folder = ROOT / "tests/fixtures" / name
    stored = json.loads(folder.with_suffix(".json").read_text())
    wanted = stored["results"] if isinstance(stored, dict) else stored
    run = load_run(folder)
    assert run.results.score.tolist() == pytest.approx([row["score"] for row in wanted])
    assert len(run.samples) == len(read_samples(folder))


def test_neither_import_waits_for_torch_or_pandas():
    code = f"""
import sys, evalsuite
assert "evalsuite.suites" not in sys.modules
from engine.eval import evaluate
run = evalsuite.load_run({str(ROOT / "tests/fixtures/run_folder_1/quick")!r})
assert not {{"torch", "pandas"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def planned(*flags):
    return plan_sweep(read_flags([str(flag) for flag in flags], "eval"))


def test_a_sweep_is_written_back_as_a_file_that_plans_the_same(tmp_path):
    (tmp_path / "grid.toml").write_text(
        "chunk_size = 'whole'\nlimit = 9\nthinking = true\n"
        "[suite.passkey]\nlimit = 5\n[suite.longbench]\ncontext = ['none', 'full']\n[suite.mrcr]\n"
        "[[pair]]\nname = 'x'\nscaling = ['ntk', 'yarn']\nalpha = [2, 3]\ndtype = 'float16'\n"
        "[[pair]]\nmodel = ['a/b', '7']\nadapter = 'c/d'\nmethod = 'native'\nsuite = ['passkey', 'mrcr']\n"
    )
    flags = (
        "--suite",
        "longbench,passkey",
        "--limit",
        "2k",
        "--tasks",
        "qasper,passkey",
        "--memory-limit",
        "2GB",
    )
    first = planned("--config", tmp_path / "grid.toml", *flags, "--out", tmp_path, "--shard", "1/2", "--json")
    (tmp_path / "again.toml").write_text(config_text(first.config))
    again = planned("--config", tmp_path / "again.toml")

    def summary(sweep):
        models = [(spec.name, spec.settings, spec.methods, spec.named) for spec in sweep.models]
        return models, [
            [(suite.name, suite.options) for suite in sweep.suites_of(spec)] for spec in sweep.models
        ]

    assert summary(again) == summary(first)
    assert len(first.models) == 3
    assert config_text(again.config) == config_text(first.config)
    assert (again.settings.out, again.settings.shard, again.settings.json) == (str(tmp_path), None, None)


def test_any_text_comes_back_from_a_written_file():
    draw = random.Random(0)
    texts = ["".join(draw.choices("01.-e \0\n\x7f\\\"'#é😀", k=draw.randrange(4))) for _ in range(500)]
    config = tomllib.loads(config_text({"suite": {"custom": {"stop": texts}}, "pair": []}))
    assert list(map(str, config["suite"]["custom"]["stop"])) == texts


@pytest.mark.slow
def test_in_a_jupyter_kernel(checkpoint, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    run = f"evaluate(model={str(checkpoint())!r}, **{SMALL}, "
    run += "scaling=[mine, 'linear:factor=2', 'linear:factor=4']"
    same_as = "\nscores = run.samples.score\nassert [abs(s / scores[0] - 1) < 1e-6 for s in scores[1:]] == "
    sources = {
        "imports": "from engine.eval import evaluate\nfrom evalsuite import load_run\nFACTOR = 2\n" + HELPER,
        "method": MINE,
        "first": f"run = {run}, out='a'){same_as}[True, False]\nrun",
        "method again": MINE.replace("1 /", ".5 /"),
        "stale": f"{run}, out='a')",
        "second": f"run = {run}, out='b'){same_as}[False, True]\nload_run('b').results",
        "failure": f"{FAILS}\nrun = {run} + [fails])".replace(repr(SMALL), repr(SMALL | {"lengths": 70})),
    }
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(each) for each in sources.values()])
    drawn = []

    class Client(nbclient.NotebookClient):
        def process_message(self, message, *rest):
            if message["msg_type"] == "update_display_data":
                drawn.append(message["content"]["data"].get("text/html", ""))
            return super().process_message(message, *rest)

    Client(notebook, allow_errors=True, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = {name: cell.outputs for name, cell in zip(sources, notebook.cells, strict=True)}
    errors = {name: each for name in outputs for each in outputs[name] if each.output_type == "error"}
    assert list(errors) == ["stale"], errors
    assert errors["stale"].evalue.endswith("`out`, or first run `longscore remove a --scaling mine`")

    def text(name, stream):
        return "".join(each.text for each in outputs[name] if each.get("name") == stream)

    assert "Finished perplexity" in text("second", "stdout")
    assert "\x1b" not in text("second", "stdout")
    assert text("second", "stderr").count("\n") == text("second", "stderr").count("give the same plan")
    assert "1 of 4 samples failed" in text("failure", "stderr")
    # One bar, which was redrawn in place and then cleared.
    assert [each.data for each in outputs["second"] if each.output_type == "display_data"] == [
        {"text/plain": ""}
    ]
    assert any("<progress" in each and "of 3 samples" in each for each in drawn)
    assert "linear:factor=4" in outputs["first"][-1].data["text/html"]
    assert "<table" in outputs["second"][-1].data["text/html"]
