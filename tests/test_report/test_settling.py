"""The statistics of `--settle`, on scores whose truth is known."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from evalsuite.looks import Looks, Schedule, look_sizes
from evalsuite.options import Options
from evalsuite.roster import Roster
from evalsuite.suites import open_suite
from tests.test_report.settling import DESIGNS, joined, perplexity, scored, settled, simulate


def suite(name):
    return open_suite(name, Options())


def difference(study, place):
    [found] = study.differences.values()
    return found[place]


@given(count=st.integers(1, 600), seed=st.integers(0, 9))
def test_a_report_finds_the_looks_that_a_run_took(count, seed):
    cell = ("vt", 4096)
    schedule = Schedule(Roster.of((), [(cell, range(count))]), seed, 5)
    entered = Looks.of({cell: [schedule]}).entered
    assert sorted(entered) == sorted(schedule.roster)
    for look, size in enumerate(look_sizes(count)):
        assert {source for source in entered if entered[source] <= look} == set(schedule.first(cell, size))


def test_a_passkey_sweep_is_settled_on_a_third_of_its_samples():
    """Two methods find every key, and one finds none, like the baseline."""
    [found, lost] = scored([[100] * 128, [0] * 128], "passkey", 3072).values()
    records = {"native": lost, "linear": lost, "ntk": found, "yarn": found}
    records = {method: [replace(r, scaling=method) for r in own] for method, own in records.items()}
    settlement, study = settled(suite("passkey"), records)
    stops = {method: size for (method, _), size in settlement.stops.items()}
    assert stops == {"native": 64, "linear": 64, "ntk": 16, "yarn": 16}
    tests = [each["passkey", 3072] for each in study.differences.values()]
    assert [each.verdict for each in tests] == ["within 10 points", "better", "better"]
    assert [each.difference.verdict for each in settlement.verdicts] == [each.verdict for each in tests]
    # Each is paired on its own samples, though the baseline has more.
    assert [(each.result.n, each.baseline.n, each.incomplete) for each in tests] == [
        (n, n, False) for n in (64, 16, 16)
    ]
    wilson = stats.binomtest(0, 64).proportion_ci(1 - 0.05 / 4, "wilson").high
    assert tests[0].interval == pytest.approx((-100 * wilson, 100 * wilson))


def test_a_perplexity_has_the_t_interval_at_its_share_of_the_error_rate():
    records = perplexity(40).draw(np.random.default_rng(0))
    _, study = settled(suite("perplexity"), records)
    [pair], found = study.pairs, difference(study, ("perplexity", 4096))
    test = stats.ttest_rel(*np.array([(a.loss, b.loss) for a, b in pair.samples if a.has_run]).T)
    assert found.result.n == test.df + 1 < 128
    assert found.p == pytest.approx(4 * test.pvalue)
    assert found.interval == pytest.approx(100 * np.expm1(test.confidence_interval(1 - 0.05 / 4)))


def test_a_mean_takes_its_cells_at_the_look_that_all_reached():
    noisy = 100 * (np.random.default_rng(0).random((2, 128)) < 0.5)
    records = joined([scored([[100] * 128, [0] * 128], "vt", 1000), scored(noisy, "vt", 2000)])
    _, study = settled(suite("ruler"), records)
    assert [difference(study, ("vt", at)).result.n for at in (1000, 2000, None)] == [16, 128, 32]
    first = [
        int(id)
        for (_, length, id), look in study.entries[0].looks.entered.items()
        if (length, look) == (2000, 0)
    ]
    assert difference(study, ("vt", None)).value == pytest.approx(
        (100 + np.subtract(*noisy[:, first]).mean()) / 2
    )


def test_a_mean_over_samples_still_weighs_each_cell_by_its_whole_size():
    parts = [
        scored([[100] * 150, [0] * 150], "2needle", 8192),
        scored([[0] * 50, [100] * 50], "4needle", 8192),
    ]
    _, study = settled(suite("mrcr"), joined(parts))
    overall = difference(study, ("overall", 8192))
    assert (overall.result.n < 200, overall.result.score, overall.value) == (True, 75, 50)


def test_a_cell_with_a_failed_sample_does_not_stop():
    records = scored([[100] * 40, [0] * 40])
    records["yarn"][::4] = [
        replace(record, error="MemoryError", score=None) for record in records["yarn"][::4]
    ]
    settlement, _ = settled(suite("longbench"), records)
    assert set(settlement.stops.values()) == {40}


@pytest.mark.parametrize(
    "name", ["rare collapses that cancel the gains", "rare collapses that cost the margin"]
)
def test_a_few_samples_that_hardly_vary_settle_nothing(name):
    """A plain t-test would be wrong whenever the first 16 hold no collapse, as they often do not."""
    false, *_ = simulate(DESIGNS[name], trials=10)
    assert not false


@pytest.mark.slow
@pytest.mark.parametrize("name", DESIGNS)
def test_verdicts_and_intervals_hold_their_levels(name):
    false, covered, score_covered, share = simulate(DESIGNS[name], DESIGNS[name].trials)
    print(f"\n{name}: false {false:.1%}, covered {covered:.1%} and {score_covered:.1%}, ran {share:.0%}")
    assert false < 0.05
    assert min(covered, score_covered) >= 0.93
