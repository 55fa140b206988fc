"""`--settle`, as users run it. On a random model, `truncate` changes nothing here, and `ntk` changes much."""

import csv
import json
from collections import Counter
from unittest import mock

import pytest

from evalsuite.store import RunFolder
from tests.support.files import assert_refused, read_samples
from tests.support.processes import started

FLAGS = ("--suite", "perplexity", "--lengths", "40", "--limit", "70", "--json")
FLAGS += ("--scaling", "native", "truncate", "ntk:alpha=4")


@pytest.fixture
def settle(evaluate, tmp_path):
    return lambda *more, out="run": evaluate(*FLAGS, "--settle", "0.1", "--out", tmp_path / out, *more)


@pytest.fixture
def differences(evalsuite, tmp_path):
    """What the report prints, and the size and verdict of each difference."""

    def report(*flags):
        with mock.patch("evalsuite.report.files.figures", return_value=[]):
            result = evalsuite("report", tmp_path / "run", "--out", tmp_path / "paper", *flags)
        rows = csv.DictReader((tmp_path / "paper/tables/perplexity-differences.csv").read_text().splitlines())
        return result.out + result.err, {row["method"]: (int(row["n"]), row["verdict"]) for row in rows}

    return report


def ran(folder):
    return sorted((row["scaling"], row["id"]) for row in read_samples(folder))


def counts(folder):
    return Counter(method for method, _ in ran(folder))


def test_each_method_stops_by_itself_and_a_plain_run_completes_the_folder(
    settle, evaluate, evalsuite, differences, tmp_path
):
    result, run = settle(), tmp_path / "run"
    verdicts = {row["scaling"]: (row["n"], row["verdict"]) for row in json.loads(result.out)["settled"]}
    assert verdicts["truncate"] == (16, "within 0.1%")
    assert counts(run) == {"truncate": 16} | dict.fromkeys(
        ["native", "ntk:alpha=4"], verdicts["ntk:alpha=4"][0]
    )
    assert counts(run)["native"] > 16
    assert evalsuite("score", run, "--json").results == result.results
    assert result.results[1]["skipped"] == 54
    text, reported = differences()
    assert reported == verdicts
    assert ("^ sequential" in text, "left out 54 of 70" in text, "unfinished" in text, "?" in text) == (
        True,
        True,
        False,
        False,
    )
    # Dropping the baseline and a method changes no stopped figure.
    assert differences("--methods", "truncate")[1] == {"truncate": verdicts["truncate"]}
    before = ran(run)
    assert (settle().results, ran(run)) == (result.results, before)

    whole = evaluate(*FLAGS, "--out", run)
    assert [row["score"] for row in whole.results] == pytest.approx(
        [row["score"] for row in evaluate(*FLAGS).results], rel=1e-4
    )
    assert set(counts(run).values()) == {70}
    text, reported = differences()
    assert ("^" in text, reported["truncate"]) == (False, (70, "within noise"))


def test_a_stopped_run_goes_on_to_the_same_samples(settle, differences, tmp_path):
    append, lines = RunFolder.append, iter(range(1000))

    def interrupted(folder, record):
        if next(lines) >= 55:
            raise KeyboardInterrupt
        append(folder, record)

    with mock.patch.object(RunFolder, "append", interrupted):
        assert settle().status == 130
    text, reported = differences()
    assert ("unfinished" in text, [n for n, _ in reported.values()]) == (True, [16, 16])
    assert settle().status == settle(out="clean").status == 0
    assert ran(tmp_path / "run") == ran(tmp_path / "clean")


@pytest.mark.slow
def test_the_seed_decides_the_order(settle, tmp_path):
    settle("--settle", "99", out="a")
    settle("--settle", "99", "--seed", "1", out="b")
    assert ran(tmp_path / "a") != ran(tmp_path / "b")
    assert counts(tmp_path / "a") == counts(tmp_path / "b")


def test_damaged_stops_are_named(settle, evalsuite, tmp_path):
    settle("--settle", "99")
    [file] = tmp_path.glob("run/stops/*")
    file.write_text('[["native", 7]]')
    assert_refused(evalsuite("report", tmp_path / "run"), file.name, "Delete it")
    file.unlink()
    assert "Resuming: 48 of 210" in settle("--settle", "99").err
    assert file.exists()


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--settle 0", "between 0 and 100"),
        ("--settle nan", "between 0 and 100"),
        ("--settle 5 --suite passkey --scaling yarn", "has only yarn"),
        ("--settle 5 --suite passkey --lengths 300 --scaling yarn yarn:factor=2", "these are all yarn"),
        ("--settle 5 --suite divergence --scaling yarn", "does not apply to divergence"),
        ("--settle 5 --suite passkey --scaling native yarn --context full none", "one --context"),
        ("--settle 5 --scaling yarn --shard 0/2 --out x", "Use --workers"),
    ],
)
def test_bad_input(evaluate, flags, phrase):
    assert_refused(evaluate(*flags.split()), phrase)


def test_divergence_runs_whole_beside_a_suite_that_settles(settle, tmp_path):
    assert settle("--suite", "divergence", "--limit", "20").status == 0
    assert set(counts(tmp_path / "run/divergence").values()) == {20}
    assert counts(tmp_path / "run/perplexity")["truncate"] == 16


@pytest.mark.slow
def test_workers_stop_where_one_process_does(settle, checkpoint, tmp_path):
    flags = (
        "--model",
        checkpoint(),
        *FLAGS,
        "--settle",
        "0.1",
        "--workers",
        2,
        "--out",
        tmp_path / "workers",
    )
    with started(*flags) as process:
        err = process.communicate(timeout=280)[1]
    assert (process.returncode, settle().status) == (0, 0), err
    assert ran(tmp_path / "workers") == ran(tmp_path / "run")
