"""Features that meet in one run: what is kept of it, shown, loaded and run again."""

import shutil
from pathlib import Path

import pytest

from engine import Engine, InputError, method
from engine.eval import evaluate as call
from engine.inspect import inspect
from engine.methods.registry import METHODS
from evalsuite import load_run
from evalsuite.suites.babilong import templates
from tests.support.files import assert_refused, babilong_row, read_samples, write_rows
from tests.support.mock_server import serving
from tests.support.tiny import edited
from tests.test_commands.test_rerun import PLUGIN, forget_plugins
from tests.test_suites.test_babilong import PROMPTS


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_task_of_ones_own_may_have_the_name_of_ours_and_is_scored_by_length(custom, evalsuite):
    shutil.move("boxes.jsonl", "perplexity.jsonl")
    ran = custom("--data", "perplexity.jsonl", "--length-bins", "30,1k", "--scaling", "native", "ntk")
    assert (ran.status, "lower is better" in ran.out) == (0, False)
    # The four prompts have 9, 19, 29 and 39 characters, and each character is a token.
    for length, text, count in ((30, "30", 3), (1024, "1k", 1)):
        rows = evalsuite("score", "run", "--lengths", text, "--json").rows
        assert {at: row["n"] for (task, at), row in rows.items() if task == "perplexity"} == {
            None: count,
            length: count,
        }
    assert_refused(evalsuite("score", "run", "--lengths", 31), "no samples at the length 31")
    assert "percent" not in evalsuite("report", "run").out


@pytest.mark.slow
def test_runs_of_several_seeds_are_told_apart(custom, longscore):
    for seed in (0, 1):
        assert custom("--temperature", 1, "--draws", 2, "--seed", seed, out=f"runs/{seed}").status == 0
    run, folders = load_run("runs"), [str(Path("runs", seed)) for seed in "01"]
    assert run.samples.groupby("folder").size().to_dict() == dict.fromkeys(folders, 8)
    assert not run.results.duplicated(["folder", "task"]).any()
    assert "folder" not in load_run("runs/0").results
    for text in (str(run), longscore("show", "runs").out, longscore("show", "runs", "--id", 0).out):
        assert all(f"In {folder}:" in text for folder in folders)
    assert ": 4 samples." in longscore("remove", "runs/0", "--scaling", "native").out


@pytest.mark.slow
def test_longppl_is_run_again_from_elsewhere(evaluate, longscore, checkpoint, monkeypatch):
    edited(checkpoint("qwen3"), Path("judge"))
    Path("mine.py").write_text(PLUGIN)
    flags = ("--suite", "perplexity", "--lengths", 16, 60, "--limit", 2, "--plugin", "mine.py")
    flags += ("--longppl", "judge", "--longppl-scaling", "slower", "--longppl-context", 16)
    flags += ("--longppl-alpha", 0.3, "--longppl-beta", -8, "--out", "run")
    assert evaluate(*flags).status == 0
    assert [each["length"] for each in read_samples(Path("run")) if each["task"] == "longppl"] == [60, 60]
    assert '"missing": 0' in evaluate(*flags, "--dry-run", "--json").out.partition('"total"')[2]

    forget_plugins()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert "6 ran again, and 6 had the same result" in longscore("rerun", "../run", "--out", "again").err
    assert "LongPPL by length" in longscore("report", "../run", "again").out
    shutil.rmtree("../judge")
    assert longscore("export", "../run", "--with-prompts", "--out", "prompts").status == 0
    [file] = Path("again/samples").iterdir()
    file.write_text(file.read_text().replace('"key_tokens": "', '"key_tokens": "other'))
    assert_refused(longscore("report", "../run", "again"), "with different key tokens")


@pytest.mark.slow
def test_a_suite_that_ran_beside_settled_ones_is_run_again(evaluate, longscore):
    flags = ("--suite", "perplexity", "divergence", "--lengths", 40, "--limit", 2, "--settle", 5)
    assert evaluate(*flags, "--scaling", "native", "linear:factor=2", "--out", "run").status == 0
    assert longscore("rerun", "run", "--out", "again").err.count("4 ran again, and 4 had the same") == 2


@pytest.mark.slow
def test_babilong_keeps_the_files_that_it_read_and_the_name_of_its_prompts(evaluate, longscore, monkeypatch):
    Path("prompts.py").write_text(PROMPTS)
    monkeypatch.setattr(templates, "official_file", lambda: Path("prompts.py"))
    for task in ("qa1", "qa2"):
        write_rows(Path(f"data/{task}/1k.jsonl"), [babilong_row()])
    flags = ("--suite", "babilong", "--data", "data", "--tasks", "qa1", "--max-new-tokens", 1)
    assert evaluate(*flags, "--prompts", "bare", "--out", "bare").status == 0
    assert [file.parent.name for file in Path("bare/inputs").rglob("*.jsonl")] == ["qa1"]
    assert "1 ran again, and 1 had the same result" in longscore("rerun", "bare", "--out", "again").err


@pytest.mark.slow
def test_a_local_and_a_served_model_each_keep_their_own_settings(longscore, checkpoint, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("OUR_KEY", "placeholder")
    write_rows(Path("rows.jsonl"), [{"context": "a", "answer": "b"}])
    with serving() as server:
        remote = {"model": "remote", "endpoint": server.url, "tokenizer": checkpoint(), "trained_length": 99}
        call(
            suite={
                "custom": {"data": "rows.jsonl", "template": "{context}", "metric": "f1", "max_new_tokens": 1}
            },
            pair=[{"model": checkpoint(), "scaling": "native"}, remote | {"scaling": "native"}],
            **{"dtype": "float32", "api_key_env": "OUR_KEY", "out": "run"},
        )
        assert longscore("show", "run", "--id", 0).out.count("matches") == 2
        monkeypatch.delenv("OUR_KEY")
        refused = longscore("rerun", "run", "--out", "again", "--endpoint", server.url)
    assert "which `api_key_env` names, is not set" in refused.err


@pytest.mark.slow
def test_inspect_takes_a_methods_function_as_evaluate_does(checkpoint):
    def halved(plan, ctx):
        return plan.scaled(0.5)

    engine = Engine(checkpoint())
    for wrong in (halved, [3]):
        with pytest.raises(InputError, match="method"):
            inspect(engine, wrong)
    method(halved)
    positions = inspect(engine, [METHODS["halved"].function], length=16).positions
    assert positions["halved"].wavelengths == pytest.approx(2 * positions["native"].wavelengths)
