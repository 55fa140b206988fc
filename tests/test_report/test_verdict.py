"""The sentences that open a report, and the tables that it leaves out."""

import numpy as np
import pytest
from scipy.stats import ttest_rel

from evalsuite.report.verdict import verdict
from tests.test_report.made_runs import samples, windows, write_run

NOISE = np.tile([-1.0, 1.0], 10)


@pytest.fixture
def verdict_of(studies_of, tmp_path):
    def make(rows, suite="longbench", *flags):
        return " ".join(verdict(*studies_of(write_run(tmp_path, rows, suite), *flags)))

    return make


def test_it_says_what_won_where_by_how_much_and_at_what_cost(verdict_of):
    losses = {"native": (2, 4), "ntk": (2, 3), "yarn": (2.1, 2.5), "linear": (3, 5)}
    rows = []
    for index, (method, both) in enumerate(losses.items()):
        for loss, length in zip(both, (2048, 4096), strict=True):
            noisy = (loss + 0.01 * index * NOISE).tolist()
            rows += windows(method, noisy, length, seconds=1.0 + index, kept_bytes=8 if index < 2 else 4)
    assert verdict_of(rows, "perplexity", "--drop", "linear") == (
        "Perplexity: yarn beats native at 4k. It has 12.18 against 54.60, a difference of -77.7% "
        "[-77.9, -77.5]. It took 3.00 s a sample against 1.00 and kept 50% of the baseline's cache. Also "
        "better than native: ntk at 4k. yarn also beats every other winner at 4k. Worse than native: yarn at "
        "2k (+10.5% [+9.5, +11.6]). This leaves out 1 dropped method."
    )


def test_the_only_length_is_shown_and_tested_once(tables_of, tmp_path):
    gaining = (50.55 + NOISE).tolist()
    rows = samples("native", [50] * 20) + samples("a", gaining)
    run = write_run(tmp_path, [row | {"length": "0-4k"} for row in rows], "longbench-e")
    tables = tables_of(run)
    [difference] = tables["differences"]
    assert float(difference["corrected p"]) == pytest.approx(ttest_rel(gaining, [50] * 20).pvalue, rel=1e-3)
    assert not [name for name in tables["qasper-by-length"][0] if name.startswith("all")]


def test_a_lead_within_noise_is_not_claimed(verdict_of):
    rows = samples("native", [20] * 20) + samples("a", (60 + NOISE).tolist())
    said = verdict_of(rows + samples("b", (60.5 - 3 * NOISE).tolist()))
    assert "b beats native" in said
    assert "b is not shown to beat a." in said


def test_a_gain_that_only_the_correction_hides_is_not_claimed(verdict_of):
    gaining = (50.55 + NOISE).tolist()
    assert 0.025 < ttest_rel(gaining, [50] * 20).pvalue < 0.05
    rows = samples("native", [50] * 20, kept_bytes=8) + samples("a", gaining, kept_bytes=2)
    said = verdict_of(rows + samples("b", (50 + NOISE).tolist()), "longbench", "--drop", "b")
    assert "no method is shown to beat native. Within noise: a. a kept 25% of the baseline's cache" in said


def test_it_names_what_an_overall_score_hides(verdict_of):
    rows = []
    for task, change in (("qasper", -20), ("trec", 20)):
        rows += samples("native", [50] * 20, task) + samples("a", [None, *(50 + change + NOISE[1:])], task)
    assert verdict_of(rows).endswith(
        "Within noise: a. Worse on single tasks: a (qasper). The score is over fewer tasks than the "
        "benchmark defines. Some samples have no score, and are left out."
    )


def test_it_compares_methods_of_equal_cost(verdict_of):
    rows = samples("native", [50] * 20, kept_bytes=8) + samples("a", (40 + NOISE).tolist(), kept_bytes=2)
    rows += samples("b", (30 - NOISE).tolist(), kept_bytes=2)
    assert "At equal cost, b is worse than a: -10.0 points [-11.0, -9.0]." in verdict_of(rows)


def test_each_model_has_a_paragraph_and_the_models_have_one(studies_of, tmp_path):
    for model, level in (("small", 20), ("big", 60)):
        rows = samples("native", (level + NOISE * level / 20).tolist()) + samples("yarn", [40] * 20)
        write_run(tmp_path / model, [row | {"model": model} for row in rows], fingerprint=model)
    said = verdict(*studies_of(tmp_path / "small", tmp_path / "big"))
    assert [paragraph.partition(".")[0] for paragraph in said] == [
        "qasper score on longbench, for small: yarn beats native",
        "qasper score on longbench, for big: no method is shown to beat native",
        "qasper score on longbench: big: native beats small: native",
    ]


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        (samples("native", [40]), "native has 40.0. Nothing is compared."),
        (samples("native", [None]), "no sample has a score."),
        (samples("native", [0]) + samples("yarn", [100]), "no difference from native could be tested"),
    ],
)
def test_with_nothing_to_test(verdict_of, rows, said):
    assert said in verdict_of(rows)


@pytest.mark.parametrize(("lengths", "repeats"), [((1024, 4096), True), ((1024, 2048, 4096), False)])
def test_a_table_that_repeats_another_is_not_printed(report, tables_of, tmp_path, lengths, repeats):
    rows = [row for m in ("native", "yarn") for n in lengths for row in samples(m, [0, 100], "passkey", n)]
    out = report(write_run(tmp_path, rows, "passkey")).out
    assert out.startswith("Verdict\nPasskey score: ")
    assert ("Cost inside the trained window" in out, "across suites" in out) == (not repeats, False)
    assert "native-window" in tables_of(tmp_path)
