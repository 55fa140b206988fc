"""Choosing, dropping, ordering and renaming methods changes what is shown, and no figure's value."""

import numpy as np
import pytest
from scipy.stats import ttest_rel

from evalsuite.report.budgets import sweeps
from evalsuite.report.summary import summary_table
from evalsuite.report.tables import tables
from tests.support.files import assert_refused
from tests.test_report.made_runs import samples, windows, write_run

SPECS = ["native", "yarn:factor=4", "snapkv:keep=0.5", "snapkv:keep=0.25", "tova:keep=0.25"]
_rng = np.random.default_rng(0)
SCORES = {spec: _rng.normal(50 + index, 4, 30).tolist() for index, spec in enumerate(SPECS)}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    kept = dict(zip(SPECS, (100, 100, 50, 25, 25), strict=True))
    rows = [row for spec in SPECS for row in samples(spec, SCORES[spec], kept_bytes=kept[spec])]
    return write_run(tmp_path_factory.mktemp("run"), rows)


def labels(study):
    return [entry.label for entry in study.entries]


def figures_by_spec(found):
    return {
        (pair.entry.arm.scaling, pair.baseline.arm.scaling): [(d.value, d.corrected_p) for d in each.values()]
        for pair, each in found.items()
    }


@pytest.mark.parametrize("seed", range(6))
def test_no_choice_of_methods_changes_a_test_or_a_style(studies_of, run, seed):
    chosen = np.random.default_rng(seed).permutation(SPECS)[: 2 + seed % 3].tolist()
    [whole], [part] = studies_of(run), studies_of(run, "--methods", *chosen)
    assert labels(part) == chosen
    for kind in ("differences", "inside_window", "equal_cost"):
        expected = {
            (ours, theirs): tests
            for (ours, theirs), tests in figures_by_spec(getattr(whole, kind)).items()
            if ours in chosen and (theirs in chosen or kind != "equal_cost")
        }
        assert figures_by_spec(getattr(part, kind)) == expected
    assert {(e.label, e.style) for e in part.entries} <= {(e.label, e.style) for e in whole.entries}
    cells = {str(cell) for table in tables(part, None) for row in (table.header, *table.rows) for cell in row}
    assert cells & set(SPECS[1:]) == set(chosen) - {"native"}


def test_the_correction_counts_the_dropped_and_says_so(studies_of, report, run):
    p = {spec: ttest_rel(SCORES[spec], SCORES["native"]).pvalue for spec in SPECS[1:]}
    best = min(p, key=p.get)
    [study] = studies_of(run, "--methods", best)
    assert figures_by_spec(study.differences)[best, "native"][0][1] == pytest.approx(4 * p[best])
    out = report(run, "--drop", "snapkv").out
    assert "Holm's correction over this table and the 2 methods not shown" in out
    assert "multiple tests: snapkv:keep=0.5; snapkv:keep=0.25." in out


def test_a_dropped_method_does_not_limit_the_others_samples(studies_of, report, run, tmp_path):
    tried = write_run(tmp_path, samples("ntk", [1, 2]) + samples("ntk", [3], "trec"))
    assert_refused(report(run, tried), "--common")
    [study] = studies_of(run, tried, "--drop", "ntk")
    assert {each.result.n for tests in study.differences.values() for each in tests.values()} == {30}
    assert (study.tasks, report(run, tried, "--drop", "ntk").status) == (["qasper"], 0)


def test_models_are_chosen_and_renamed_too(studies_of, tmp_path):
    for model, count in (("org/a", 3), ("org/b", 2)):
        rows = [row for spec in SPECS[:2] for row in windows(spec, [2, 3, 4][:count], 128, model=model)]
        write_run(tmp_path / model[-1], rows, "perplexity", fingerprint=model, tokenizer=model)
    names = ("--rename", "org/b", "Big", "--rename", "yarn", "YaRN", "--rename", "a: yarn:factor=4", "Ours")
    assert labels(*studies_of(tmp_path, "--methods", "b", "a", *names)) == [
        *("Big: native", "Big: YaRN", "a: native", "Ours")
    ]
    for dropped, kept in ("ab", "ba"):
        [study] = studies_of(tmp_path, "--drop", dropped)
        assert [row[0] for row in summary_table([study]).rows] == [f"{kept}: {spec}" for spec in SPECS[:2]]


def test_a_renamed_sweep_keeps_its_budgets_apart_and_its_curve_together(studies_of, run):
    [study] = studies_of(run, "--rename", "snapkv", "SnapKV", "--rename", "tova", "TOVA")
    assert labels(study)[2:] == ["SnapKV (keep=0.5)", "SnapKV (keep=0.25)", "TOVA"]
    assert {name: len(sweep) for name, sweep in sweeps(study.entries[2:]).items()} == {"SnapKV": 2, "TOVA": 1}
    [study] = studies_of(run, "--rename", SPECS[2], "half", "--rename", "snapkv", "S")
    assert list(sweeps(study.entries[2:4])) == ["half / S"]


def test_a_colour_is_the_same_in_every_suite(studies_of, run, tmp_path):
    other = write_run(
        tmp_path, [r for spec in SPECS[:0:-2] for r in windows(spec, [2, 3], 128)], "perplexity"
    )
    first, second = ({e.label: e.style for e in study.entries} for study in studies_of(other, run))
    assert first.items() < second.items()
    assert len(set(second.values())) == len(SPECS)
    assert (second["native"].colour, second[SPECS[2]].colour) == (0, second[SPECS[3]].colour)


def test_flags_go_over_the_file(studies_of, run, tmp_path):
    file = tmp_path / "paper.toml"
    file.write_text(
        'methods = ["tova", "yarn"]\nbaseline = "yarn:factor=4"\n[rename]\nyarn = "Y"\ntova = "T"'
    )
    [study] = studies_of(run, "--config", file)
    assert [(pair.entry.label, pair.baseline.label) for pair in study.pairs] == [("T", "Y")]
    flags = ("--methods", "yarn", "native", "tova", "--rename", "tova", "U")
    assert labels(*studies_of(run, "--config", file, *flags)) == ["Y", "native", "U"]


def test_a_baseline_needs_only_the_parameters_that_single_it_out(studies_of, run):
    [study] = studies_of(run, "--baseline", "yarn")
    assert {pair.baseline.label for pair in study.pairs} == {"yarn:factor=4"}


@pytest.mark.parametrize(
    ("flags", "config", "named"),
    [
        (["--baseline", "snapkv"], None, "could mean snapkv:keep="),
        (
            ["--methods", "nativ"],
            None,
            "cannot show 'nativ', which is not in the runs. Did you mean 'native'?",
        ),
        (["--drop", "snapkv:keep=0.7"], None, "cannot drop"),
        (["--drop", "tiny"], None, "every method is dropped"),
        (["--rename", "yarn", "native"], None, "would both be called 'native'"),
        (["--rename", "yarn", " "], None, "is empty"),
        (["--intervals"], None, "--out"),
        ([], "method = []", "Did you mean 'methods'?"),
        ([], "drop = [1]", "list of names"),
        ([], "[rename]\nyarn = 3", "both names in quotes"),
        ([], "baseline = []", "one name"),
        ([], "[rename]\nyarn:factor=4 = 'Y'", "is not TOML"),
    ],
)
def test_bad_choices(report, run, tmp_path, flags, config, named):
    if config:
        (tmp_path / "paper.toml").write_text(config)
        flags = ["--config", tmp_path / "paper.toml"]
    assert_refused(report(run, *flags), named)
