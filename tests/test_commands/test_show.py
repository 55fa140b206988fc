"""`show` and `export --with-prompts` give back the prompts that ran, or say that they cannot."""

import re
import shutil
from pathlib import Path

import pytest

from engine.api import Engine
from evalsuite import inputs
from evalsuite.suites import SUITES
from tests.support import files
from tests.support.files import assert_refused, read_rows, read_samples, write_rows
from tests.support.tiny import save_tokenizer

HOSTILE = "[bold red]x[/] [/oops] :smile: \x1b[2J\x1b]0;title\x07\r\x9b"


def edit_samples(change):
    for file in Path("run").glob("samples/*"):
        write_rows(file, [row | change(row) for row in read_rows(file)])


def test_failures_are_listed_worst_first(custom, longscore):
    custom()
    changes = [{"score": 100}, {"score": 50}, {"score": 0}, {"score": None, "error": "Out of memory"}]
    edit_samples(lambda row: changes[int(row["id"])])
    listed = longscore("show", "run").out
    assert "of 4 samples, 1 had an error, and 2 scored under 100" in listed
    assert re.findall(r"boxes +(\d) +native +(\S+)", listed) == [
        ("3", "error"),
        ("2", "0.00"),
        ("1", "50.00"),
    ]
    assert "100.00" in longscore("show", "run", "--all").out
    assert "the worst 1 of 3" in longscore("show", "run", "--limit", 1).out
    assert "native: error: Out of memory" in longscore("show", "run", "--id", 3).out
    assert_refused(longscore("show", "run", "--id", 9), "no sample with the id '9'")
    assert_refused(longscore("show", "run", "--tasks", "boxs"), "Did you mean 'boxes'")
    assert_refused(longscore("show", "model"), "not a run folder")


def test_a_sample_is_printed_without_weights_and_inertly(custom, longscore, monkeypatch):
    write_rows(Path("boxes.jsonl"), [{"context": HOSTILE, "question": "Q?", "answer": HOSTILE}])
    custom("--scaling", "native", "linear:factor=2")
    edit_samples(lambda row: {"pred": HOSTILE, "raw_output": HOSTILE})
    Path("model/model.safetensors").unlink()
    Path("boxes.jsonl").unlink()
    monkeypatch.setenv("FORCE_COLOR", "1")
    shown, listed = longscore("show", "run", "--id", 0), longscore("show", "run")
    assert (shown.status, listed.status) == (0, 0)
    spelled = r"[bold red]x[/] [/oops] :smile: \x1b[2J\x1b]0;title\x07\r\x9b"
    assert f"matches\n<s><|turn|>user\n{spelled} Q?<|end|><|turn|>assistant\n\n--- end" in shown.out
    assert shown.out.count('output: "[bold red]x[/] [/oops] :smile: ') == 2
    assert '"[bold red]x[/] [/oops] :smile: ' in listed.out
    own_styles = r"\x1b\[[01]m"
    assert not re.search("[\x1b\x07\r\x9b]", shown.out + re.sub(own_styles, "", listed.out))


def test_a_mismatch_is_said_and_no_other_prompt_is_given(custom, longscore, monkeypatch):
    monkeypatch.setattr(inputs, "MOST_BYTES", 0)
    custom()
    Path("boxes.jsonl").write_text(Path("boxes.jsonl").read_text().replace("Q1", "changed"))
    shown = longscore("show", "run", "--id", 1)
    assert (shown.status, "NOT the one that ran" in shown.out, "changed?" in shown.out) == (1, True, False)
    exported = longscore("export", "run", "--with-prompts", "--out", "out")
    assert (exported.status, "1 samples have no prompt" in exported.err) == (1, True)
    assert {row["id"] for row in read_rows(Path("out/custom.jsonl")) if row["prompt"] is None} == {"1"}
    shutil.move("boxes.jsonl", "elsewhere")
    assert "pass --moved" in longscore("show", "run", "--id", 0).out
    shutil.move("elsewhere", "boxes.jsonl")
    save_tokenizer(Path("model"), "{{ messages[0].content }}")
    assert "the model's tokenizer changed" in longscore("show", "run", "--id", 0).out
    assert_refused(longscore("export", "run", "--with-prompts", "--out", "out"), "holds other samples")


def rows_of(name, *rows):
    return lambda: write_rows(Path(f"data/{name}.jsonl"), rows).parent


BUILTIN = ("--prompts", "builtin")
CASES = {
    "quick": (None, "--lengths", 230, "--scaling", "keydiff"),
    "perplexity": (None, "--lengths", 40, 60, "--stride", 8),
    "divergence": (None, "--lengths", 40, "--scaling", "linear:factor=2"),
    "passkey": (None, "--lengths", 230, "--seed", 3, "--context", "full", "none", "retrieve:k=1,chunk=5"),
    "longbench": (
        rows_of("qasper", files.longbench_row("A word. " * 260)),
        *BUILTIN,
        "--context",
        "summarize",
    ),
    "longbench-e": (rows_of("qasper_e", files.longbench_row()), *BUILTIN, "--max-length", 40),
    "longbench-v2": (rows_of("a", files.v2_row()), *BUILTIN, "--mode", "cot"),
    "longbench-pro": (rows_of("a", files.pro_row()),),
    "m4le": (rows_of("nq-open", files.m4le_row()),),
    "ruler": (None, "--tasks", "vt", "--lengths", 1900, *BUILTIN),
    "infinitebench": (
        lambda: files.write_infinitebench(Path("data")) or "data",
        *BUILTIN,
        "--tasks",
        "passkey",
    ),
    "mrcr": (rows_of("a", files.mrcr_row()),),
    "babilong": (lambda: write_rows(Path("data/qa1/1k.jsonl"), [files.babilong_row()]), *BUILTIN),
    "built": (lambda: Path(__file__).parents[1] / "fixtures/built_1", "--tasks", "boxes_cls_global"),
    "custom": (
        rows_of("a", {"q": "Q", "choices": ["a", "b"], "answer": "a"}),
        "--template",
        "{q}",
        "--metric",
        "f1",
        "--mode",
        "likelihood",
    ),
}


def test_every_suite_has_a_case():
    assert CASES.keys() == SUITES.keys()


@pytest.mark.parametrize(
    "suite", [name if name == "longbench" else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_every_suites_prompts_are_exported_as_they_ran(suite, custom, evaluate, longscore, monkeypatch):
    data, *flags = CASES[suite]
    flags += ["--data", data()] if data else []
    flags += ["--max-new-tokens", 1] * ("max_new_tokens" in SUITES[suite].accepts and suite != "custom")
    ran, run = [], Engine.run

    def watched(engine, requests, **keywords):
        ran.extend(engine.tokenizer.decode(each.tokens, special_tokens=True) for each in requests)
        return run(engine, requests, **keywords)

    monkeypatch.setattr(Engine, "run", watched)
    monkeypatch.setattr("evalsuite.contexts._SUMMARY_BUDGET", 2)
    result = evaluate("--suite", suite, "--limit", 1, "--model", "model", "--out", "run", *flags)
    assert result.status == 0, result.err
    Path("model/model.safetensors").unlink()
    shutil.rmtree("data", ignore_errors=True)
    result = longscore("export", "run", "--with-prompts", "--out", "out")
    assert result.status == 0, result.err
    rows = read_rows(Path(f"out/{suite}.jsonl"))
    for row in rows:
        prompt = row.pop("prompt")
        assert prompt in (text[:-1] if suite == "custom" else text for text in ran)  # less a choice
    assert sorted(rows, key=str) == sorted(read_samples(Path("run")), key=str)
