"""The manual's examples run, in the order of their page, with a tiny model and few, short samples.

`sh` blocks are run, but for installation and benchmarks. `bash` blocks need a cluster, a network or hours.
"""

import re
import shlex
from pathlib import Path
from unittest import mock

import pytest

from engine import cli
from tests.support.files import longbench_row, m4le_row, write_rows

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODEL_NAME = r"EleutherAI/pythia-160m|HuggingFaceTB/SmolLM2-135M-Instruct|\bmy/(base|tuned|large)"
TEXT = " ".join(f"Sentence {n} says little." for n in range(400))


def blocks(page):
    return re.findall(r"(?ms)^```(sh|python|toml)\n(.*?)^```", page.read_text(encoding="utf-8"))


def verbs(block):
    for line in block.replace("\\\n", " ").splitlines():
        line = re.sub(r".*python3? -m (engine\.(?=eval|check|tune)|evalsuite )", "longscore ", line)
        if line.startswith("longscore "):
            yield shlex.split(line, comments=True)[1:]


def made_small(verb, *flags, model):
    """A later flag replaces an earlier one, unless it takes a list, as --lengths does."""
    text = shlex.join(flags)
    if "--card" not in text:
        text = re.sub(r"--lengths \S+", "" if verb in ("build", "show") else "--lengths 1k", text)
    flags = shlex.split(text)
    if verb == "check":
        return [verb, *flags, "--backend", "cpu", "--device", "cpu"]
    if verb == "tune":
        return [verb, *flags, "--length", "200", "--budget", "3"]
    if verb == "build":
        return [verb, *flags, "--samples", "2", "--lengths", "200"]
    if verb != "eval":
        return [verb, *flags]
    flags += [] if "--model" in flags or "--pair" in flags or "--config" in flags else ["--model", model]
    flags += ["--dry-run"] * ("--workers" in flags)  # test_processes.py starts them
    if "longbench" in flags:
        flags += ["--data", "longbench", "--prompts", "builtin", "--max-new-tokens", "4"]
    generated = not {"longbench", "built", "custom", "--lengths"} & set(flags)
    return [verb, *flags, "--limit", "1", *["--lengths", "1k" if "ruler" in flags else "300"] * generated]


@pytest.fixture
def users_folder(tmp_path, monkeypatch, checkpoint):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    Path("book.txt").write_text(TEXT)
    write_rows(
        Path("topics.jsonl"), [{"text": f"Item {n} is short.", "label": "abc"[n % 3]} for n in range(90)]
    )
    Path("mine.csv").write_text("context,question,answer\nIt is red.,What colour?,red\n")
    write_rows(
        Path("questions.jsonl"),
        [{"context": f"Box {n} is red.", "question": f"Box {n}?", "answers": ["red"]} for n in range(99)],
    )
    write_rows(Path("longbench/hotpotqa.jsonl"), [longbench_row(TEXT[:300])])
    for name in ("pred/my-model", "pred/llama3"):
        write_rows(Path(name, "hotpotqa.jsonl"), [longbench_row(pred="x")])
    write_rows(Path("outputs/my-model/nq-open.jsonl"), [m4le_row(gen_resp="x")])
    return str(checkpoint())


def longscore(*arguments):
    with mock.patch("sys.argv", ["longscore", *arguments]):
        return cli.main()


def with_marks(page):
    """The tutorial and the page on `inspect` each draw some thirty figures."""
    return pytest.param(page, marks=[pytest.mark.slow] * (page.stem in ("inspect", "tutorial")), id=page.stem)


@pytest.mark.parametrize("page", [with_marks(page) for page in PAGES if blocks(page)])
def test_examples(page, users_folder, capsys):
    model = users_folder
    text = page.read_text(encoding="utf-8")
    # Some pages begin with runs that the reader already has.
    for run in set(re.findall(r"(?:report|score|export|runs/base) (runs/\w+)", text)) - set(
        re.findall(r"--out (runs/\w+)", text)
    ):
        assert longscore(*made_small("eval", "--suite", "longbench", "--out", run, model=model)) == 0
    notebook = {"__name__": "__main__"}
    for language, block in blocks(page):
        block = re.sub(MODEL_NAME, model, block)
        if named := re.match(r"# (\w+\.(py|toml))\n", block):
            Path(named[1]).write_text(block, encoding="utf-8")
        elif language == "python" and "lm_eval" not in block:  # test_harness.py has a local task for that
            exec(re.sub(r'lengths=(\[.*?]|".*?")', "lengths=300", block), notebook)
        elif language == "sh":
            for arguments in verbs(block):
                assert longscore(*made_small(*arguments, model=model)) == 0, (
                    arguments,
                    capsys.readouterr().err,
                )


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
