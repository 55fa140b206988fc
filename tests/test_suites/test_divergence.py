"""The divergence suite from the flags to the report, against transformers on windows cut by hand."""

import csv
import json

import numpy as np
import pytest
import scipy.stats

from engine import Engine
from tests.support.files import assert_refused, read_rows, read_samples, write_rows
from tests.support.oracles import divergences, float64_logits, formula_logits
from tests.support.tiny import BOS

TEXT = "".join(f"{n * n:x} is {n} squared.\n" for n in range(24))
NEAR, FAR = "linear:factor=1.05", "linear:factor=3"


@pytest.fixture
def run(evaluate, tmp_path):
    (tmp_path / "book.txt").write_text(TEXT)
    flags = ("--suite", "divergence", "--data", tmp_path / "book.txt", "--out", tmp_path / "run")
    return lambda *more: evaluate(*flags, *more)


@pytest.fixture
def by_hand(checkpoint):
    """For four windows of 101 tokens: the divergences and agreements at the last 50 but their first."""
    folder = checkpoint()
    ids = Engine(folder).tokenizer.encode(TEXT, special_tokens=False)

    def logits(window, factor):
        if factor == 1:
            return float64_logits(folder, window)[-49:]
        return formula_logits(folder, window, distance=lambda i, j: (i - j) / factor)[-49:]

    def of(baseline, method):
        windows = ([BOS, *ids[start : start + 100]] for start in range(0, 400, 100))
        found = [divergences(logits(each, baseline), logits(each, method)) for each in windows]
        return map(np.stack, zip(*found, strict=True))

    return of


def assert_pooled(row, values, agreements):
    p99 = np.percentile(values, 99, method="inverted_cdf")
    assert [row["score"], row["p99"]] == pytest.approx([values.mean(), p99], rel=1e-3)
    assert row["top1_agreement"] == pytest.approx(agreements.mean())
    assert (row["n"], row["compared_tokens"]) == (len(values), values.size)


def test_a_run_resumes_and_is_scored_again(run, evalsuite, by_hand, tmp_path):
    assert run("--lengths", 101, "--limit", 1).status == 0
    resumed = run("--lengths", 101, "--scaling", NEAR, "--json")
    assert "1 of 8 samples are in the folder" in resumed.err
    native, near = resumed.results
    assert [native[key] for key in ("scaling", "score", "p99", "top1_agreement")] == ["native", 0, 0, 1]
    assert_pooled(near, *by_hand(1, 1.05))
    assert f"{near['p99']:.4f}" in resumed.err
    assert len(read_samples(tmp_path / "run")) == 8
    assert evalsuite("score", tmp_path / "run", "--json").results == resumed.results


def test_another_baseline(run, by_hand):
    found = run("--lengths", 101, "--scaling", NEAR, "--divergence-from", FAR, "--json")
    assert [row["scaling"] for row in found.results] == [FAR, NEAR]
    assert_pooled(found.results[1], *by_hand(3, 1.05))
    assert_refused(run("--lengths", 101, "--scaling", NEAR), "divergence_from")


def test_the_report(run, evalsuite, by_hand, tmp_path):
    assert run("--lengths", "60,101", "--last-tokens", 50, "--scaling", NEAR, FAR).status == 0
    flags = ("--baseline", FAR, "--threshold", 0.3, "--out", tmp_path / "report")
    assert evalsuite("report", tmp_path / "run", *flags).status == 0

    summary = (tmp_path / "report/tables/summary.tex").read_text().splitlines()
    assert [NEAR in line for line in summary if "mathbf" in line] == [True]

    def rows(table, **wanted):
        with (tmp_path / f"report/tables/divergence-{table}.csv").open() as file:
            return [row for row in csv.DictReader(file) if wanted.items() <= row.items()]

    def figures(row, name):
        return [float(row[f"{name}{end}"]) for end in ("", " low", " high")]

    def with_t_interval(means):
        return pytest.approx(
            [means.mean(), *scipy.stats.ttest_1samp(means, 0).confidence_interval()], rel=2e-3
        )

    (near, agreements), (far, _) = by_hand(1, 1.05), by_hand(1, 3)
    [row] = rows("fidelity", method=NEAR, length="101")
    assert figures(row, "mean KL") == with_t_interval(near.mean(1))
    assert float(row["99th percentile"]) == pytest.approx(np.sort(near, None)[-2], rel=1e-3)
    assert float(row["top-1 agreement"]) == pytest.approx(100 * agreements.mean())
    [row] = rows("differences", method=NEAR, length="101")
    assert figures(row, "difference") == with_t_interval((near - far).mean(1))
    assert row["verdict"] == "better"
    assert near.mean() < 0.3 < far.mean()
    assert [row["effective length"] for row in rows("effective-length")] == [*["101 or more"] * 2, "under 60"]


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (("--last-tokens", 1), "at least 2"),
        (("--last-tokens", 32), "below the shortest length, 32"),
        (("--stride", 8), "--stride does not apply to the suite divergence"),
        (("--divergence-from", "yarm"), "yarm"),
        (("--lengths", "1k"), "no document fills a window"),
    ],
)
def test_bad_flags(run, flags, phrase):
    assert_refused(run(*flags), phrase)


def test_a_line_without_its_divergences_is_refused(run, evalsuite, tmp_path):
    assert json.loads(run("--limit", 1, "--json").out)["results"][0]["compared_tokens"] == 15
    [file] = (tmp_path / "run/samples").iterdir()
    write_rows(file, [row | {"divergences": None} for row in read_rows(file)])
    assert_refused(evalsuite("report", tmp_path / "run"), "lacks its divergences")
