"""`eval` under methods that compress the cache: boundaries, costs, flags, refusals and resuming."""

import json
import re

import pytest

from engine import Engine
from tests.support.files import assert_refused, read_rows, read_samples, v2_row, write_rows
from tests.support.plugins import write_plugin

ENTRY_BYTES = 2 * 2 * 2 * 24 * 4  # of one token: k and v, in 2 layers of 2 heads of size 24
DOCUMENTS = [
    f"Ferry {n} left at dawn with nine sheep, a piano and no map. " * 3 + "It sank." for n in range(2)
]
CONTEXT = 1 + len(DOCUMENTS[0])  # with BOS
QUESTIONS = ["Why?", "Where to?", "With what?"]
PERPLEXITY = ("--suite", "perplexity", "--lengths", 200, "--limit", 1)
QUICK = ("--tasks", "perplexity", "--lengths", "200,400")


@pytest.fixture
def ask(evaluate, tmp_path):
    """Three questions on each of two documents."""
    rows = [
        {"context": text, "question": question, "answer": "no", "choices": ["no", "yes"]}
        for text in DOCUMENTS
        for question in QUESTIONS
    ]
    data = (
        "--data",
        write_rows(tmp_path / "ferries.jsonl", rows),
        "--metric",
        "exact",
        "--chat-format",
        "none",
    )

    def command(*flags, template="{context} {question}"):
        budget = () if "likelihood" in flags else ("--max-new-tokens", 3)
        return evaluate("--suite", "custom", *data, "--template", template, *budget, *flags)

    return command


@pytest.fixture
def requests(monkeypatch):
    """All that the command's engine is asked."""
    asked, run = [], Engine.run
    monkeypatch.setattr(
        Engine, "run", lambda self, each, **more: asked.extend(each) or run(self, each, **more)
    )
    return asked


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.delattr(Engine, "load")
    monkeypatch.delattr(Engine, "run")


def test_a_sweep_records_boundaries_and_costs(ask, requests, tmp_path):
    flags = ("--scaling", "native", "snapkv", "kv-fp8", "--keep", 0.25, 0.5, "--question", "hidden", "seen")
    result = ask(*flags, "--out", tmp_path / "run", "--json")
    assert {request.context_len for request in requests} == {CONTEXT}
    samples = read_samples(tmp_path / "run")
    assert len(samples) == 6 * 6
    for sample in samples:
        spec, prompt = sample["scaling"], sample["prompt_tokens"]
        boundary = None if spec == "native" else prompt if "seen" in spec else CONTEXT
        keep = re.search(r"keep=([\d.]+)", spec)
        evicted = boundary - int(boundary * float(keep[1])) if keep else 0
        entries = prompt + sample["output_tokens"] - evicted
        assert (sample.get("boundary"), sample["entries_read"]) == (boundary, entries)
        assert sample["kept_is_nominal"] == (spec == "kv-fp8")
        assert sample["kept_bytes"] == pytest.approx(
            entries * ENTRY_BYTES / (4 if spec == "kv-fp8" else 1), 0.03
        )
        assert sample["peak_bytes"] >= sample["kept_bytes"]
    for row in result.results:
        kept = [sample["kept_bytes"] for sample in samples if sample["scaling"] == row["scaling"]]
        assert row["kept_bytes"] == pytest.approx(sum(kept) / 6)
        assert re.search(rf"{row['scaling']} +~?{row['kept_bytes'] / 1024:.1f} KiB", result.err)
    assert re.search("question hidden: .*\n +seen: ", result.err)
    assert "~ nominal" in result.err
    assert not re.search("same plan|no question follows", result.err)
    assert "Resuming: 36 of 36" in ask(*flags, "--out", tmp_path / "run").err


def test_a_run_that_compresses_nothing_says_nothing_of_it(ask):
    result = ask("--scaling", "yarn", "--json", template="{question} {context}")
    assert not re.search("kept|compress", result.out + result.err)


def test_a_choice_keeps_its_context_len_and_hides_its_question(ask, requests, tmp_path):
    assert ask("--mode", "likelihood", "--scaling", "keydiff", "--out", tmp_path / "run").status == 0
    lengths = {(request.context_len, request.question_len) for request in requests}
    assert lengths == {(CONTEXT + 1 + len(question), 1 + len(question)) for question in QUESTIONS}
    assert {sample["boundary"] for sample in read_samples(tmp_path / "run")} == {CONTEXT}


def test_a_task_with_no_question_to_hide_is_named_once(ask, tmp_path):
    flags, template = ("--limit", 1, "--scaling", "keydiff", "key-norm"), "{question} {context}"
    result = ask(*flags, "--out", tmp_path / "run", template=template)
    assert result.err.count("In ferries no question follows the context") == 1
    assert "write {context} for the text before it" in result.err
    assert all(sample["boundary"] == sample["prompt_tokens"] for sample in read_samples(tmp_path / "run"))
    assert "no question follows" not in ask(*flags, "--question", "seen", template=template).err


def test_a_follow_up_evicts_nothing_and_keeps_the_documents_costs(evaluate, requests, tmp_path):
    data = ("--data", write_rows(tmp_path / "v2.jsonl", [v2_row(DOCUMENTS[0] * 3)]), "--prompts", "builtin")
    flags = ("--mode", "cot", "--max-new-tokens", 2, "--scaling", "yarn+snapkv:keep=0.1")
    assert evaluate("--suite", "longbench-v2", *data, *flags, "--out", tmp_path / "run").status == 0
    [sample], (first, second) = read_samples(tmp_path / "run"), requests
    assert (sample["scaling"], sample["boundary"], second.scaling) == (
        first.scaling,
        first.context_len,
        "yarn",
    )
    assert sample["entries_read"] == len(first.tokens) + 2 - first.context_len + first.context_len // 10


def test_a_moved_boundary_is_never_mixed(ask, evalsuite, tmp_path):
    flags = ("--limit", 1, "--scaling", "keydiff", "--out", tmp_path / "run")
    ask(*flags)
    [file] = (tmp_path / "run").glob("samples/*")
    write_rows(file.with_name("other.jsonl"), [row | {"boundary": 7} for row in read_rows(file)])
    assert_refused(evalsuite("score", tmp_path / "run"), "sample 0 twice", "token 7")
    file.unlink()
    assert_refused(ask(*flags), "boundary at token 7", f"now at {CONTEXT}")


@pytest.mark.parametrize("preview", [(), ("--dry-run",)])
def test_a_context_too_short_is_refused_before_the_weights_load(ask, no_weights, preview):
    assert_refused(ask("--scaling", "snapkv:keep=0.1", *preview), "ferries sample 0", "32 that it protects")


@pytest.mark.parametrize("lengths", ["300", "300,900"])
def test_a_generated_context_too_short_is_refused(evaluate, no_weights, lengths):
    result = evaluate("--suite", "passkey", "--lengths", lengths, "--scaling", "snapkv:keep=0.1")
    assert_refused(result, "passkey", "at length 300", "32 that it protects")


def test_a_context_that_a_method_cuts_too_short_is_refused_too(ask, no_weights):
    assert_refused(ask("--scaling", "truncate+snapkv:keep=0.52"), "ferries sample", "32 that it protects")


def test_perplexity_needs_last_tokens(evaluate, tune, no_weights):
    assert_refused(evaluate(*PERPLEXITY, "--scaling", "native", "kivi"), "kivi", "--last-tokens N")
    assert_refused(evaluate(*PERPLEXITY, "--scaling", "h2o", "--stride", 9), "in place of --stride")
    assert_refused(tune("--length", 99, "--scaling", "yarn+snapkv"), "yarn+snapkv", "--last-tokens N")


def test_perplexity_reads_the_compressed_context(evaluate, tmp_path):
    flags = ("--scaling", "native", "snapkv", "--keep", 0.25, 1, "--last-tokens", 20, "--out", tmp_path)
    native, quarter, whole = (row["score"] for row in evaluate(*PERPLEXITY, *flags, "--json").results)
    assert whole == pytest.approx(native, 1e-4) != quarter
    assert {sample.get("boundary") for sample in read_samples(tmp_path)} == {None, 180}


def test_quick_chooses_one_boundary_for_all_and_never_mixes_the_two(evaluate, checkpoint, tmp_path):
    with_boundary, plain = ((*QUICK, "--json", "--out", tmp_path / name) for name in ("last", "plain"))
    pairs = ("--pair", checkpoint("qwen2"), "yarn")
    assert {
        row["scored_tokens"] for row in evaluate(*with_boundary, "--scaling", "snapkv", *pairs).results
    } == {100}
    assert [row["scored_tokens"] for row in evaluate(*plain).results] == [398, 399]
    assert_refused(evaluate(*with_boundary), "last tokens", "Name that method too")
    assert_refused(evaluate(*plain, "--scaling", "snapkv"), "whole windows", "another --out")


def test_quick_leaves_out_a_length_that_its_text_cannot_fill(evaluate, tmp_path):
    (tmp_path / "short.txt").write_text("word " * 20)
    result = evaluate(
        "--tasks", "perplexity", "--data", tmp_path / "short.txt", "--scaling", "keydiff", "--json"
    )
    assert (set(result.rows), "left out" in result.err) == ({("perplexity", 32), ("perplexity", 64)}, True)


def test_a_shard_holds_all_the_questions_on_its_documents(ask, tmp_path):
    for shard in range(2):
        ask("--scaling", "keydiff", "--shard", f"{shard}/2", "--out", tmp_path / "run")
    files = [[row["document"] for row in read_rows(file)] for file in (tmp_path / "run").glob("samples/*")]
    assert [(len(documents), len(set(documents))) for documents in files] == [(3, 1), (3, 1)]


def test_previews(ask, evaluate, no_weights):
    assert f"question: from token {CONTEXT}: ' Why?'" in ask("--scaling", "snapkv", "--show-prompt").out
    flags = ("--suite", "passkey", "--lengths", "64k", "--scaling", "native", "snapkv:keep=0.1")
    plan = json.loads(evaluate(*flags, "--dry-run", "--card", "8GiB", "--json").out)["plan"]
    assert [row["fits"] for row in plan] == [True] * 4


def test_a_dry_run_shows_the_smaller_cache(evaluate):
    flags = ("--suite", "passkey", "--lengths", "8k", "--limit", 1, "--scaling", "native", "snapkv:keep=0.1")
    native, kept = (
        row["cache_bytes"] for row in json.loads(evaluate(*flags, "--dry-run", "--json").out)["dry_run"]
    )
    assert 0.1 < kept / native < 0.25


def test_budgets_come_from_a_config_and_reach_an_older_plug_in(evaluate, tmp_path):
    source = "from engine import method\n\n@method\ndef mine(plan, ctx, *, keep: int = 1):\n    return plan\n"
    (tmp_path / "grid.toml").write_text('keep = 1\nadaptive = [true, false]\nscaling = ["mine", "tova"]\n')
    flags = (
        "--plugin",
        write_plugin(tmp_path, source),
        "--config",
        tmp_path / "grid.toml",
        "--last-tokens",
        5,
    )
    assert [row["scaling"] for row in evaluate(*PERPLEXITY, *flags, "--json").results] == [
        "mine:keep=1",
        "tova:keep=1,adaptive=true",
        "tova:keep=1,adaptive=false",
    ]
    assert_refused(evaluate("--scaling", "kivi", "--keep", 1), "of mine, every eviction rule, not of kivi")


def test_the_listing_states_the_budget_once(evaluate):
    listing = evaluate("--list-methods").out
    places = [listing.index(text) for text in ("\nyarn:", "\ntruncate:", "    keep ", "\nsnapkv:", "\nkivi:")]
    assert places == sorted(places)
    assert (listing.partition("Sparse attention")[0].count("0.25"), listing.count("adaptive=true")) == (1, 2)
