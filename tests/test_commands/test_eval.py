"""`python -m engine.eval`, as users run it."""

import subprocess
import sys

import pytest
import torch

from engine import Engine
from engine_kernels.reference import Backend
from tests.support.files import assert_refused, longbench_row, m4le_row, read_samples, write_rows
from tests.support.tiny import edited, save_tokenizer


def test_quick_sets_the_method_beside_the_baseline(evaluate, checkpoint, tmp_path):
    model = edited(checkpoint(), tmp_path / "[bold]m", max_position_embeddings=512)
    result = evaluate("--model", model, "--scaling", "ntk", "--alpha", "4", "--device", "cpu", "--json")
    assert [(row["scaling"], row["task"], row["length"]) for row in result.results] == [
        (scaling, task, length)
        for scaling in ("native", "ntk:alpha=4")
        for task in ("perplexity", "passkey")
        for length in (256, 512, 1024)
    ]
    assert {(row["model"], row["suite"]) for row in result.results} == {(str(model), "quick")}
    for phrase in (
        "[bold]m on quick",
        "float32 on cpu, backend cpu",
        "1k >",
        f"{result.results[8]['score']:,.2f}",
    ):
        assert phrase in result.err


def test_flags_make_a_sweep(evaluate, checkpoint):
    flags = ("--suite", "perplexity", "--lengths", "40", "--limit", "1", "--json")
    methods = ("--scaling", "ntk", "linear:factor=8", "yarn+logn", "--alpha", "2", "4", "--factor", "2,3")
    results = evaluate(*flags, *methods, "--model", checkpoint(), checkpoint("gpt_neox")).results
    specs = ["ntk:alpha=2", "ntk:alpha=4", "linear:factor=8", "yarn:factor=2+logn", "yarn:factor=3+logn"]
    assert [row["scaling"] for row in results] == specs * 2
    assert len({row["score"] for row in results}) == 10


def test_passkey_shows_each_depth(evaluate):
    result = evaluate("--suite", "passkey", "--lengths", "300,400", "--limit", "5", "--json")
    assert list(result.rows["passkey", 300]["by_depth"]) == ["0", "0.25", "0.5", "0.75", "1"]
    assert (result.rows["overall", None]["n"], result.rows["overall", None]["score"]) == (10, 0)
    assert "depth 75%" in result.err


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        ("--scaling nkt", ["unknown method 'nkt'", "Did you mean 'ntk'?"]),
        ("--suite longbench --tasks qaspr", ["Did you mean 'qasper'?"]),
        ("--suite longbnech", ["Did you mean 'longbench'?"]),
        ("--scalling ntk", ["Did you mean '--scaling'?"]),
        ("--scaling ntk --alpha 0", ["alpha", "above 0"]),
        ("--scaling ntk --alpha nan", ["alpha", "finite"]),
        ("--scaling ntk --alpha -2", ["alpha", "above 0"]),
        ("--scaling linear --alpha 4", ["--alpha is a parameter of ntk", "--factor"]),
        ("--alpha 4", ["choose a method with --scaling"]),
        ("--scaling ntk:alpha=2 --alpha 4", ["already sets alpha"]),
        ("--suite perplexity --data no-such-file.txt", ["no-such-file.txt does not exist"]),
        ("--suite perplexity --lengths 4x", ["'4x' is not a length"]),
        ("--suite perplexity --lengths 1", ["at least 2 tokens"]),
        ("--suite perplexity --lengths 64 --stride 64", ["below the shortest length"]),
        ("--suite perplexity --prompts builtin", ["--prompts does not apply"]),
        ("--suite passkey --lengths 999999m", ["at most 33,554,432 tokens"]),
        ("--suite passkey --lengths 30m --memory-limit 4GiB", ["GiB of KV cache", "The longest that fits"]),
        ("--suite passkey --lengths 64", ["needs at least"]),
        ("--chat-format vicunna", ["Did you mean 'vicuna'?"]),
        ("--suite custom --metric f1", ["needs --data"]),
        ("--repetition-penalty nan", ["finite"]),
        ("--show-prompt --json", ["--json does not apply"]),
        ("--suite perplexity --data README.md --text-field body", ["plain text"]),
        ("--suite m4le --data README.md --data-revision main", ["is local"]),
        ("--backend cudnn --device cpu", ["needs a GPU"]),
        ("--limit 0", ["--limit", "above 0"]),
        ("--chunk-size 0", ["--chunk-size", "above 0"]),
        ("--device cuda:99", ["cuda:99"]),
        ("--model ./no-such-folder", ["does not exist"]),
    ],
)
def test_bad_input(evaluate, flags, phrases):
    assert_refused(evaluate(*flags.split()), *phrases)


def test_a_folder_with_no_config(evaluate, tmp_path):
    assert_refused(evaluate("--model", tmp_path), tmp_path, "no config.json")


@pytest.mark.parametrize(
    ("module", "flags", "status"), [("engine.eval", "--help", 0), ("engine.eval", "--alpha 0", 2)]
)
def test_flags_are_answered_without_torch(module, flags, status):
    command = [sys.executable, "-X", "importtime", "-m", module, *flags.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == status
    assert " argparse\n" in result.stderr
    assert " torch\n" not in result.stderr


def test_show_prompt_needs_no_weights(evaluate, checkpoint, tmp_path):
    model = edited(checkpoint(), tmp_path / "model", drop=["dtype"])
    (model / "model.safetensors").unlink()
    data = write_rows(tmp_path / "qasper.jsonl", [longbench_row("x" * 999), longbench_row("SECOND")])
    flags = ("--suite", "longbench", "--data", data, "--prompts", "builtin", "--max-length", "100")
    out = evaluate("--model", model, *flags, "--scaling", "ntk", "--show-prompt").out
    for phrase in (
        "scaling: ntk:alpha=4",
        "prompt tokens: 118",
        "tokens from the middle",
        "3 '<|end|>'",
        "<s><|turn|>",
    ):
        assert phrase in out
    assert "SECOND" not in out


def test_the_shares_that_explain_a_score(evaluate, checkpoint, tmp_path):
    model = edited(checkpoint(), tmp_path / "model", max_position_embeddings=200)
    data = write_rows(tmp_path / "lcc.jsonl", [longbench_row("x" * count) for count in (1, 2, 200, 900)])
    flags = ("--suite", "longbench", "--data", data, "--prompts", "builtin", "--max-length", "400")
    result = evaluate("--model", model, *flags, "--max-new-tokens", "2", "--json")
    row = result.rows["lcc", None]
    assert (row["cut_share"], row["past_window_share"], row["output_cap_share"]) == (0.25, 0.5, 1)
    assert "2 of 4 prompts pass the model's window" in result.err
    assert "25.0% were cut" in result.err


def test_decoding_rules_reach_the_engine(evaluate, checkpoint, tmp_path, monkeypatch):
    def arg_max(backend, hidden, head, banned):
        """A model that wants to say a newline, or else an x."""
        return torch.zeros(len(hidden)), torch.tensor(
            [letter if newline in row else newline for row in banned]
        )

    _, newline, letter = Engine(checkpoint()).tokenizer.encode("\nx")
    monkeypatch.setattr(Backend, "arg_max", arg_max)
    data = write_rows(tmp_path / "samsum.jsonl", [longbench_row()])
    common = ("--data", data, "--backend", "reference", "--max-new-tokens", "70")
    evaluate("--suite", "longbench", "--prompts", "builtin", *common, "--out", tmp_path / "a")
    custom = ("--suite", "custom", "--template", r"{input}\\n", "--metric", "f1", *common)
    evaluate(*custom, "--stop", r"\n\n", "--out", tmp_path / "b")
    evaluate(*custom, "--out", tmp_path / "c")
    found = [
        (s["pred"], s["stop_reason"], s["past_window"]) for run in "abc" for s in read_samples(tmp_path / run)
    ]
    assert found == [("x\n", "stop_id", True), ("", "stop_string", False), ("\n" * 70, "length", True)]
    assert "Why?\\n<|end|>" in evaluate(*custom, "--show-prompt").out


def test_a_later_models_failure_keeps_the_earlier_results(evaluate, checkpoint, tmp_path):
    broken = edited(checkpoint(), tmp_path, num_hidden_layers=3)
    result = evaluate(
        "--model", checkpoint(), broken, "--suite", "perplexity", "--lengths", "40", "--limit", "1"
    )
    assert (result.status, "perplexity" in result.out, "lacks the weight" in result.err) == (2, True, True)


def test_m4le_runs_each_bucket(evaluate, tmp_path):
    write_rows(tmp_path / "tedtalks-en2zh.jsonl", [m4le_row(), m4le_row(2000), m4le_row(2000)])
    flags = ("--suite", "m4le", "--data", tmp_path, "--max-new-tokens", "3", "--scaling", "native", "ntk")
    rows = evaluate(*flags, "--json").rows
    assert [rows["tedtalks-en2zh", bucket]["n"] for bucket in (1000, 2000, None)] == [1, 2, 3]
    assert_refused(evaluate(*flags, "--lengths", "1024"), "no bucket 1024", "1000, 2000")


def test_a_custom_suite_scores_the_models_own_output_as_right(evaluate, checkpoint, tmp_path):
    # With no rows past the tokenizer's, each output has text.
    model, data = checkpoint(vocab_size=264), tmp_path / "Mine.csv"
    data.write_text("Doc;Gold\nfirst;?\nsecond;?\n")
    flags = (
        "--model",
        model,
        "--suite",
        "custom",
        "--data",
        data,
        "--answer-field",
        "gold",
        "--metric",
        "exact",
    )
    flags += ("--template", r"{doc}\n{{A}}:", "--max-new-tokens", "6")
    assert "user\nfirst\n{A}:<|end|>" in evaluate(*flags, "--show-prompt").out
    assert evaluate(*flags, "--out", tmp_path / "run", "--json").rows["mine", None]["score"] == 0
    said = read_samples(tmp_path / "run")[0]["pred"]
    rows = write_rows(
        tmp_path / "b.jsonl", [{"doc": "first", "gold": ["?", said]}, {"doc": "second", "gold": "?"}]
    )
    assert evaluate(*flags, "--data", rows, "--json").rows["b", None]["score"] == 50
    assert_refused(evaluate(*flags, "--template", "{document}"), "line 1", "lacks these columns: document")


def test_thinking_under_a_template_that_has_none_gets_a_warning(evaluate, tmp_path):
    flags = ("--suite", "passkey", "--lengths", "300", "--thinking", "--show-prompt")
    assert "no sign of thinking" not in evaluate(*flags).err
    plain = save_tokenizer(tmp_path, "{{ messages[0].content }}")
    assert "no sign of thinking" in evaluate(*flags, "--tokenizer", plain).err
