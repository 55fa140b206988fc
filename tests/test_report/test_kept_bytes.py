"""The costs of a compressed cache: its columns, the pairs at equal cost, and the figure."""

import numpy as np
import pytest
from scipy.stats import ttest_rel

from evalsuite.options import Options
from evalsuite.report.canvas import paper_style
from evalsuite.report.figures import figures
from evalsuite.report.pairing import pair_up
from evalsuite.report.runs import read_entries
from evalsuite.report.study import Study
from tests.test_report.made_runs import read_csv, samples, windows, write_run

MIB = 2**20
SCORES = [50, 60, 70, 80]


def keeping(scaling, mib, scores=SCORES, **fields):
    return samples(scaling, scores, kept_bytes=int(mib * MIB), **fields)


def pictures(folder):
    [entries] = read_entries([str(folder)], None, Options()).values()
    with paper_style():
        return {each.name: each for each in figures(Study(entries, pair_up(entries, None, False)))}


def legend(picture):
    return [text.get_text() for text in picture.figure.legends[0].get_texts()]


def pairs(table):
    return {(row["method"], row["against"]): row for row in table}


def test_the_share_is_of_the_baselines_bytes_on_the_same_samples(tables_of, tmp_path):
    whole = {"cache_bytes": 9 * MIB, "peak_bytes": 9 * MIB, "entries_read": 100.0}
    rows = keeping("native", 4, [50, 50], **whole) + keeping("native", 100, [50], first=2, **whole)
    small = {"cache_bytes": 2 * MIB, "peak_bytes": 5 * MIB, "entries_read": 25.0}
    rows += keeping("snapkv", 1, [40, 40], **small) + samples("snapkv", [None], first=2)
    rows += keeping("kivi", 9, [50] * 3, kept_is_nominal=True, **whole)
    names = ["kept MiB", "of baseline", "kept bytes", "allocated MiB", "peak cache MiB", "entries read"]
    assert [[row[name] for name in names] for row in tables_of(write_run(tmp_path, rows))["costs"]] == [
        ["36.0", "100.0", "real", "9.0", "9.0", "100.0"],
        ["1.0", "25.0", "real", "2.0", "5.0", "25.0"],
        ["9.0", "25.0", "nominal", "9.0", "9.0", "100.0"],
    ]


def test_a_cost_that_some_samples_lack_is_not_shown(tables_of, tmp_path):
    old = samples("native", SCORES, cache_bytes=MIB) + samples("yarn", SCORES, cache_bytes=MIB)
    tables = tables_of(write_run(tmp_path / "old", old))
    assert not [name for name in (*tables, *tables["costs"][0]) if "kept" in name or "equal" in name]
    assert "allocated MiB" not in tables["costs"][0]
    resumed = samples("native", [1, 2]) + keeping("native", 4, [3, 4], first=2) + keeping("snapkv", 1)
    native, snapkv = tables_of(write_run(tmp_path / "resumed", resumed))["costs"]
    assert (native["kept MiB"], snapkv["kept MiB"], "of baseline" in snapkv) == ("", "1.0", False)


def test_pairs_go_by_measured_bytes_and_are_corrected_together(tables_of, tmp_path):
    rng = np.random.default_rng(0)
    kept = {
        "a:keep=0.25": 25,
        "b:tokens=9": 26,
        "c:keep=0.5": 25.5,
        "d:keep=0.25": 27.4,
        "yarn": 99,
        "pi": 99,
    }
    scores = {name: rng.normal(50 - 1.5 * index, 4, 40).tolist() for index, name in enumerate(kept)}
    rows = keeping("native", 100, [60] * 40)
    rows += [row for name in kept for row in keeping(name, kept[name], scores[name])]
    tables = tables_of(write_run(tmp_path, rows))
    a, b, c, *_ = kept
    found = pairs(tables["equal-cost-pairs"])
    assert set(found) == {(b, a), (c, a), (c, b)}
    tests = {pair: ttest_rel(scores[pair[0]], scores[pair[1]]) for pair in found}
    highest = 0
    for rank, pair in enumerate(sorted(tests, key=lambda pair: tests[pair].pvalue)):
        highest = min(1, max(highest, (3 - rank) * tests[pair].pvalue))
        figures = [float(found[pair][name]) for name in ("difference low", "difference high", "corrected p")]
        assert figures == pytest.approx([*tests[pair].confidence_interval(), highest])
    assert pairs(tables["equal-cost"]) == {pair: found[pair] for pair in [(b, a), (c, a)]}
    assert float(found[b, a]["kept of the other"]) == pytest.approx(104)


def test_an_unlike_pair_says_so_and_hides_no_fair_one(report, tmp_path):
    rows = keeping("native", 100) + keeping("tova", 25, [1, 2, 3, 4]) + keeping("h2o", 25, [5, 6, 7, 9])
    rows += keeping("snapkv:question=seen", 25) + keeping("kivi", 25, [9, 9, 8, 9], kept_is_nominal=True)
    result = report(write_run(tmp_path / "run", rows), "--out", tmp_path)
    found = pairs(read_csv(tmp_path / "tables/longbench-equal-cost.csv"))
    assert {against: row["unlike in"] for (method, against), row in found.items() if method == "tova"} == {
        "h2o": "",
        "snapkv:question=seen": "question hidden against seen",
        "kivi": "real bytes against nominal",
    }
    both = "question hidden against seen; nominal bytes against real"
    files = ["report.html", "report.md", "tables/longbench-equal-cost.tex"]
    for text in [result.out, *((tmp_path / name).read_text(encoding="utf-8") for name in files)]:
        assert both in text
        assert "within 5" in text


def test_each_length_has_its_own_pairs_and_lower_may_be_better(tables_of, tmp_path):
    rows = []
    for length in (1024, 4096):
        rows += windows("native", [2.0, 2.1], length, kept_bytes=length)
        rows += windows("h2o:tokens=256", [3.0, 3.2], length, kept_bytes=256)
        rows += windows("tova:keep=0.25", [2.5, 2.6], length, kept_bytes=length // 4)
    [row] = tables_of(write_run(tmp_path, rows, "perplexity"))["equal-cost"]
    assert (row["method"], row["against"], row["length"]) == ("h2o:tokens=256", "tova:keep=0.25", "1k")
    assert float(row["difference"]) == pytest.approx(100 * np.expm1(0.55))


@pytest.mark.parametrize("native", [[], samples("native", [None] * 4)], ids=["absent", "did not fit"])
def test_methods_are_paired_without_a_whole_cache(tables_of, tmp_path, native):
    rows = native + keeping("h2o:keep=0.1", 1) + keeping("tova:keep=0.1", 1, [1, 2, 3, 4])
    assert list(pairs(tables_of(write_run(tmp_path, rows))["equal-cost"])) == [
        ("tova:keep=0.1", "h2o:keep=0.1")
    ]


def test_two_models_are_not_paired(tables_of, tmp_path):
    for model in "ab":
        rows = keeping("native", 4, model=model) + keeping("h2o", 1, model=model)
        write_run(tmp_path / model, rows, fingerprint=model)
    assert "equal-cost" not in tables_of(tmp_path)


def test_a_sweep_is_one_curve(tmp_path):
    chain = "yarn:factor=4+snapkv:keep={}+kivi"
    rows = keeping("native", 16, [90, 90]) + keeping("tova:keep=0.5", 8, [70, 70])
    for keep, score in ((0.5, 60), (0.125, 20), (0.25, 40)):
        rows += keeping(chain.format(keep), 4 * keep, [score] * 2, kept_is_nominal=True)
    rows += keeping("h2o", 4, [30, 30]) + keeping("h2o:keep=0.5", 8, [50, 50])
    rows += keeping("h2o:keep=0.5,question=seen", 8, [80, 80])
    described = {"h2o": "h2o:keep=0.25,question=hidden", "h2o:keep=0.5": "h2o:keep=0.5,question=hidden"}
    picture = pictures(write_run(tmp_path, rows, methods=described))["qasper-by-kept-bytes"]
    assert set(legend(picture)) == {
        *("native", "tova:keep=0.5", "h2o", "h2o:keep=0.5,question=seen"),
        "yarn:factor=4+snapkv+kivi (nominal bytes)",
    }
    lines = [line for line in picture.figure.axes[0].lines if line.get_linestyle() != "None"]
    assert sorted(line.get_xydata().tolist() for line in lines if len(line.get_xdata()) > 1) == [
        [[0, 90], [1, 90]],  # the baseline's, across the panel
        [[0.5, 20], [1, 40], [2, 60]],
        [[4, 30], [8, 50]],
    ]


def test_there_is_no_figure_unless_a_method_keeps_less(tmp_path):
    rows = keeping("native", 100) + keeping("yarn", 99) + keeping("h2o:keep=1", 100)
    assert list(pictures(write_run(tmp_path, rows))) == ["by-task", "differences-by-task"]


def test_a_crowded_sweep_has_a_panel_for_each_budget(tmp_path):
    rows = keeping("native", 100)
    for method in "abcd":
        rows += [row for keep in (0.5, 0.25, 0.1) for row in keeping(f"{method}:keep={keep}", 100 * keep)]
    picture = pictures(write_run(tmp_path, rows))["by-task"]
    assert [axes.get_title() for axes in picture.figure.axes] == [f"tiny, keep={k}" for k in (0.5, 0.25, 0.1)]
    assert legend(picture) == ["native", *"abcd"]
