"""What goes into a paper: LaTeX tables, and the figures' axes, bins and marks."""

import re
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ttest_rel

from evalsuite.report.canvas import paper_style
from evalsuite.report.depth_map import depth_map
from evalsuite.report.depths import depth_names
from evalsuite.report.difference_figures import differences_by_length
from evalsuite.report.figures import figures
from evalsuite.report.latex import latex_table
from evalsuite.report.summary import summary_table
from tests.test_report.made_runs import samples, windows, write_run


def first(pictures):
    with paper_style():
        return next(iter(pictures))


def test_the_summary_has_a_label_the_best_in_bold_and_intervals_on_request(studies_of, tmp_path):
    rows = samples("native", [40, 60]) + samples("a", [60, 80]) + samples("b", [60.04, 80])
    write_run(tmp_path / "qa", rows + samples("c", [70, None]))
    rows = [
        row for m, loss in (("a", 3), ("native", 2)) for n in (1024, 2048) for row in windows(m, [loss], n)
    ]
    write_run(tmp_path / "text", rows, "perplexity")
    table = summary_table(studies_of(tmp_path / "qa", tmp_path / "text"))
    assert table.header == ["method", "longbench qasper", "perplexity 2k"]
    plain = latex_table(table, "summary")
    assert plain.partition("\\midrule\n")[2].splitlines()[:4] == [
        r"native & $50.0$ & $\mathbf{7.39}$ \\",
        r"a & $\mathbf{70.0}$ & $20.09$ \\",
        r"b & $\mathbf{70.0}$ &  \\",
        r"c & ?$70.0$ &  \\",
    ]
    assert (r"\label{tab:summary}" in plain, "intervals" in plain) == (True, False)
    full = latex_table(table, "summary", intervals=True)
    assert (full.count(r"\scriptstyle["), r"With 95\% intervals" in full) == (3, True)


def test_the_summary_keeps_two_checkpoints_of_one_name_apart(studies_of, tmp_path):
    write_run(tmp_path / "qa", samples("native", [40, 60]))
    write_run(tmp_path / "text", windows("native", [2], 128), "perplexity", fingerprint="other")
    assert len({row[0] for row in summary_table(studies_of(tmp_path)).rows}) == 2


def test_unpaired_bars_do_not_set_the_axis(studies_of, tmp_path):
    rows = windows("native", [2.5, 2.9], 1024) + windows("native", [2.85, 3.25], 2048)
    [study] = studies_of(write_run(tmp_path, rows, "perplexity"))
    assert max(score.interval[1] for score in study.scores[study.entries[0]].values()) > 200
    picture = first(figures(study))
    low, high = picture.figure.axes[0].get_ylim()
    assert 12 < low < np.exp(2.7) < np.exp(3.05) < high < 24
    assert "end in an arrow" in picture.caption


def test_the_figure_of_differences_has_the_paired_intervals(studies_of, tmp_path):
    base, noise = np.random.default_rng(0).normal([[3], [0]], [[0.5], [0.02]], (2, 8))
    losses = {"native": base, "a": base - 0.2 + noise, "b": base + noise - noise.mean()}
    rows = [row for method in losses for row in windows(method, losses[method].tolist(), 1024)]
    [study] = studies_of(write_run(tmp_path, rows, "perplexity"))
    [axes] = first(differences_by_length(study, "perplexity")).figure.axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["a", "b"]
    for method, bars in zip("ab", axes.collections, strict=True):
        expected = 100 * np.expm1(ttest_rel(losses[method], base).confidence_interval())
        assert bars.get_segments()[0][:, 0] == pytest.approx(expected)
    assert [bars.get_linewidth()[0] > 1 for bars in axes.collections] == [True, False]


@given(st.sets(st.tuples(st.integers(0, 3), st.floats(0, 1)), min_size=1, max_size=40))
def test_depths_fill_their_map_or_are_in_two_bins(placed):
    names = depth_names(placed)
    rows, columns = set(names.values()), {column for column, _ in placed}
    filled = len({(column, names[depth]) for column, depth in placed}) / len(rows) / len(columns)
    assert filled >= 0.9 or rows == {"0-50%", "50-100%"}
    assert list(names) == sorted({depth for _, depth in placed})


def test_a_partial_aggregate_is_marked_and_its_few_depths_are_binned(studies_of, tmp_path):
    rows = []
    for task, length in (("vt", 4096), ("cwe", 4096), ("vt", 8192)):
        for index, depth in enumerate((0.1, 0.7)):
            rows += samples("native", [50], task, length, first=index, depth=depth + length / 40000)
    [study] = studies_of(write_run(tmp_path, rows, "ruler"))
    [axes] = first(figures(study)).figure.axes
    assert axes.get_ylabel() == "Overall score\n(partial: 2 tasks, * fewer)"
    assert [text.xy for text in axes.texts if text.get_text() == "*"] == [(13, 50)]
    axes, _ = first(depth_map(study, "overall")).figure.axes
    assert [text.get_text() for text in axes.texts[:4]] == ["50", "*50", "50", "*50"]


@pytest.mark.parametrize(("window", "places"), [(512, []), (1024, [1]), (3000, [1]), (4096, [2]), (8192, [])])
def test_a_depth_map_marks_the_window_only_among_its_lengths(studies_of, tmp_path, window, places):
    rows = []
    for length in (1024, 4096):
        for depth in (0, 1):
            rows += samples("native", [50], "passkey", length, first=depth, depth=float(depth))
    [study] = studies_of(write_run(tmp_path, rows, "passkey", window=window))
    axes, _ = first(depth_map(study, "passkey")).figure.axes
    assert [text.get_position()[0] for text in axes.texts if text.get_text() == "trained window"] == places


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
@pytest.mark.parametrize(("columns", "flags"), [("onecolumn", []), ("twocolumn", ["--intervals"])])
def test_every_float_fits_a_paper_unedited(report, tmp_path, columns, flags):
    rows = []
    for method in ("native", "yarn:factor=4", "self-extend:window=1024,group=auto"):
        for length in (1024 << n for n in range(8)):
            rows += windows(method, [2, 2 + len(method) / 9], length, seconds=1.0, cache_bytes=length)
            rows += samples(method, [100], "passkey", length, depth=0.0)
            rows += samples(method, [0], "passkey", length, first=1, depth=1.0)
    run = write_run(tmp_path / "run", rows, "quick")
    assert report(run, "--rename", "yarn", "YaRN (α=4) & 50%", "--out", tmp_path / "out", *flags).status == 0
    files = sorted(tmp_path.glob("out/*/*.tex"))
    body = "".join(
        rf"\ref{{{file.parent.name[:3]}:{file.stem}}}\input{{{file.relative_to(tmp_path)}}}\clearpage"
        for file in files
    )
    opening = rf"\documentclass[{columns}]{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}"
    (tmp_path / "paper.tex").write_text(opening + body + r"\end{document}")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    for _ in range(2):
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert (result.returncode, {file.parent.name for file in files}) == (0, {"tables", "figures"}), (
        result.stdout
    )
    assert not re.search("Overfull|too large|undefined|multiply", result.stdout), result.stdout
