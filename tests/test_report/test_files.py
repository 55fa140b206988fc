"""The files of a report, with names and outputs that look like markup, formulas and commands."""

import re
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

from evalsuite.report.formats import markdown
from evalsuite.report.latex import latex_table
from evalsuite.report.table import Table, one_line
from tests.test_report.made_runs import HOSTILE, read_csv, samples, windows, write_run

SCRIPT, FORMULA, COMMAND, MIXED = HOSTILE
RENAMED = r"@<i>α</i> \input{y} & $5"
_WITHOUT_TORCH = """
import sys
from evalsuite.cli import main
status = main(sys.argv[1:])
assert not {"torch", "engine", "transformers"} & sys.modules.keys()
sys.exit(status)
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A sweep of two suites, and its report."""
    runs, out = tmp_path_factory.mktemp("sweep"), tmp_path_factory.mktemp("report")
    rows = []
    for task in ("qa", SCRIPT):
        rows += samples("native", [100, 100, 0], task, pred=FORMULA, answers=[COMMAND], seconds=1.0)
        for text in HOSTILE:
            rows += samples(text, [0, 100, 0], task, pred=text + "\ud800", answers=[COMMAND], seconds=2.0)
    write_run(runs / "custom", [row | {"model": COMMAND} for row in rows], "custom", {"metric": "exact"})
    rows = []
    for method, length in ((m, n) for m in ("native", MIXED) for n in (1024, 4096)):
        rows += windows(method, [2, length / 500], length)
        rows += samples(method, [100], "passkey", length, depth=0.0)
        rows += samples(method, [None], "passkey", length, first=1, depth=1.0)
    write_run(runs / "quick", rows, "quick")
    command = [sys.executable, "-c", _WITHOUT_TORCH, "report", runs, "--out", out, "--figures", "svg"]
    command += ["--rename", "native", RENAMED]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (result.returncode, "warning" in result.stderr) == (0, False), result.stderr
    return out, result.stdout


def test_the_terminal_gets_no_control_characters(made):
    assert "\x1b" not in made[1]
    assert all(one_line(text) in made[1] for text in HOSTILE)


def test_a_new_name_stays_text(made):
    out, printed = made
    assert RENAMED in printed.partition("Scores across suites")[0]
    assert read_csv(out / "tables/custom-disagreements.csv")[0]["baseline"] == f"'{RENAMED}"
    assert "<i>" not in (out / "report.html").read_text(encoding="utf-8")
    assert r"\<i\>α" in (out / "report.md").read_text(encoding="utf-8").partition("\n## ")[0]
    assert "α&lt;/i&gt;" in (out / "figures/quick-passkey-by-length.svg").read_text(encoding="utf-8")


def test_no_csv_cell_is_a_formula(made):
    rows = read_csv(made[0] / "tables/custom-disagreements.csv")
    assert {(row["baseline output"], row["answers"]) for row in rows} == {("'=1+1", COMMAND)}
    assert {row["method"] for row in rows} == {SCRIPT, "'=1+1", COMMAND, one_line(MIXED)}
    for file in made[0].glob("tables/*.csv"):
        cells = [cell for row in read_csv(file) for pair in row.items() for cell in pair]
        assert not [cell for cell in cells if cell.startswith("=")]


def test_latex_has_no_command_of_the_users(made):
    text = "".join(file.read_text() for file in made[0].glob("tables/*.tex"))
    assert r"\textbackslash{}input\{x\}" in text
    assert r"\input" not in text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
def test_latex_compiles(made, tmp_path):
    tables = "".join(rf"\input{{{file}}}\clearpage" for file in made[0].glob("tables/*.tex"))
    tables += latex_table(Table("tall", "Tall", ["method"], [["[a] `b` --c é"], ["*d λΩ≤"]] * 50), "tall")
    opening = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text(opening + tables + r"\end{document}")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stdout
    assert not re.search("Overfull|too large", result.stdout)


@given(
    st.one_of(st.sampled_from(HOSTILE), st.text("\\`*_[]()<>|&~!#-+1. a;\n", min_size=1).filter(str.strip))
)
def test_markdown_renders_as_the_text(text):
    source = markdown(Table("name", "Title", ["method"], [[text]], note=text.strip()))
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(source)
    *_, cell, note = (token.children for token in tokens if token.type == "inline")
    assert [(part.type, part.content) for part in cell] == [("text", one_line(text).strip())]
    assert [(part.type, part.content) for part in note] == [("text", one_line(text.strip()))]


def test_figures_have_the_names_and_the_window(made):
    names = ("loss-by-position", "passkey-by-depth", "passkey-by-length", "perplexity-by-length")
    for name in names:
        # Matplotlib draws letters as shapes, and keeps each text in a comment.
        svg = (made[0] / f"figures/quick-{name}.svg").read_text()
        assert "<!-- trained window -->" in svg
        assert "<!-- _a $b^$" in svg
    assert len(list(made[0].glob("figures/*"))) == len(names) + 5


def test_figures_come_as_pdf_and_png(report, tmp_path):
    run = write_run(tmp_path / "run", samples("native", [0, 100]))
    report(run, "--out", tmp_path, "--figures", "pdf", "png")
    pdf, png = (file.read_bytes() for file in sorted(tmp_path.glob("figures/longbench-by-task.p*")))
    assert (pdf[:4], png[1:4], b"Type3" in pdf) == (b"%PDF", b"PNG", False)


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_the_page_works_alone_and_offline(made, tmp_path):
    alone = tmp_path / "report.html"
    shutil.copy(made[0] / "report.html", alone)
    quiet = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
    ]
    requests, errors = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page = browser.new_context(offline=True).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(alone.as_uri())
        assert page.evaluate("[...document.images].map((image) => image.naturalWidth > 0)") == [True] * 9
        assert page.get_by_role("columnheader", name=SCRIPT).count() == 1

        assert page.locator("h1").first.inner_text() == "Verdict"
        assert RENAMED in page.locator(".verdict").inner_text()

        shown = page.locator("article:visible")
        assert shown.count() == 8
        page.get_by_label("Task").select_option(SCRIPT)
        assert (shown.count(), page.locator("output").inner_text()) == (4, "4 shown")
        page.get_by_label("Method").first.select_option(SCRIPT)
        assert shown.locator(".text").all_inner_texts() == [COMMAND, SCRIPT + r"\ud800", FORMULA]
        page.get_by_label("Higher score").select_option("method")
        assert shown.count() == 0
        assert page.evaluate("window.ran") is None
    assert (requests, errors) == ([alone.as_uri()], [])
