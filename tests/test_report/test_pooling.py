"""Draws and data seeds pool with the sample as the unit."""

import numpy as np
import pytest
from scipy import stats

from evalsuite.draws import pooled
from evalsuite.metrics.bleu import corpus_bleu
from evalsuite.options import Options
from evalsuite.report import inference
from evalsuite.samples import Record
from evalsuite.suites import open_suite
from tests.support.files import assert_refused
from tests.test_report.made_runs import samples, write_run
from tests.test_report.simulation import WITH_DRAWS, estimate, simulate, with_draws


def drawn(scaling, scores, **fields):
    """From a row of scores for each draw."""
    return [row for draw, own in enumerate(scores) for row in samples(scaling, own, draw=draw, **fields)]


def sampled_run(folder, rows, seed=0):
    return write_run(folder, rows, protocol={"decoding": "temperature 1.0", "sampling_seed": seed})


def passkey_run(folder, seed, documents=False, **scores):
    rows = [row for method, own in scores.items() for row in samples(method, own, "passkey", 1024)]
    rows = [
        row | {"key": f"{seed} {row['id']}", "document": row["id"] if documents else None} for row in rows
    ]
    return write_run(folder, rows, "passkey", protocol={"seed": seed})


def test_a_difference_is_the_paired_t_test_of_the_samples_means(tables_of, tmp_path):
    native, yarn = np.random.default_rng(0).uniform(0, 100, (2, 5, 12))
    run = sampled_run(tmp_path / "run", drawn("native", native.tolist()) + drawn("yarn", yarn.tolist()))
    row = tables_of(run)["differences"][0]
    wanted = stats.ttest_rel(yarn.mean(0), native.mean(0))
    found = [float(row[key]) for key in ("n", "difference low", "difference high")]
    assert found == pytest.approx([12, *wanted.confidence_interval()])


def test_other_sampling_seeds_add_draws_and_the_same_seed_adds_none(tables_of, tmp_path):
    scores = np.random.default_rng(0).uniform(0, 100, (4, 6)).tolist()
    parts = [(scores[:1], 0), (scores[3:], 1), (scores[:3], 0), (scores[3:], 1)]
    runs = [sampled_run(tmp_path / str(n), drawn("native", own), seed) for n, (own, seed) in enumerate(parts)]
    whole = sampled_run(tmp_path / "whole", drawn("native", scores))
    assert tables_of(*runs)["scores"] == tables_of(whole)["scores"]


def test_data_seeds_add_samples(tables_of, report, tmp_path):
    native, yarn = (100.0 * (np.random.default_rng(0).random((2, 20)) < 0.5)).tolist()
    runs = [
        passkey_run(tmp_path / "a", 0, native=native[:8], yarn=yarn[:8]),
        passkey_run(tmp_path / "b", 1, native=native[8:]),
        passkey_run(tmp_path / "c", 1, yarn=yarn[8:]),
    ]
    found, wanted = tables_of(*runs), tables_of(passkey_run(tmp_path / "whole", 0, native=native, yarn=yarn))
    assert (found["scores"], found["differences"]) == (wanted["scores"], wanted["differences"])
    assert "The samples of --seed 0, 1 are pooled." in report(*runs).out
    assert_refused(report(*runs[:2]), "lacks 12", "(seed 1)", "--common")


def test_a_question_that_two_seeds_ask_is_one_unit(tables_of, tmp_path):
    scores = [0.0, 100.0, 100.0, 0.0, 100.0]
    runs = [passkey_run(tmp_path / str(seed), seed, documents=True, native=scores) for seed in range(3)]
    once, thrice = (tables_of(*some)["scores"][0] for some in (runs[:1], runs))
    bounds = [key for key in once if key.endswith((" low", " high"))]
    assert bounds
    assert [float(thrice[key] or 0) for key in bounds] == pytest.approx(
        [float(once[key] or 0) for key in bounds]
    )


@pytest.mark.parametrize(("suite", "task"), [("m4le", "tedtalks-zh2en"), ("built", "mine")])
def test_corpus_bleu_and_the_output_cap_take_every_draw(suite, task):
    answer, outputs = (
        "a b c d e f g h",
        [["a b c d e", "a b c d e f g h"], ["x b c d e f", "a"], ["a b", "c"]],
    )
    fields = {"task": task, "length": 1000, "answers": [answer], "score": 0.0, "prompt_tokens": 9}
    fields["traits"] = {"ability": "global", "metric": "bleu"}
    reasons = ("stop_id", "length")
    records = [
        pooled([Record(id=str(id), draw=n, pred=own[n], stop_reason=reasons[n], **fields) for n in (0, 1)], 2)
        for id, own in enumerate(outputs)
    ]
    score = inference.scores(*estimate(open_suite(suite, Options(data=["."])), records))[task, 1000]
    wanted = 100 * corpus_bleu([(output, [answer]) for own in outputs for output in own], chinese=False)
    assert (score.result.n, score.result.score) == (3, pytest.approx(wanted))
    assert score.interval
    assert score.result.details["output_cap_share"] == 0.5


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_DRAWS)
def test_coverage_with_draws(name):
    null, alternative = (simulate(WITH_DRAWS[name], 1000, gain) for gain in (0, 0.05))
    print(f"{name}: with no difference {null}, with one {alternative}")
    assert all(0.93 <= rate <= 0.975 for rate in (*null[:2], *alternative[:2]))
    assert null[2] <= 0.06


@pytest.mark.slow
def test_draws_that_passed_for_samples_would_not_cover():
    rates = simulate(with_draws(20, 8, pools=False), 200, gain=0)
    print(rates)
    assert rates[0] < 0.8
