"""LongPPL, against its definition evaluated with transformers."""

import json
import math
import random
import shutil
from unittest import mock

import pytest
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from engine.eval import key_tokens
from engine.model.tokenizer import Tokenizer
from tests.support.files import read_samples
from tests.support.oracles import hf_logits
from tests.support.tiny import SPECIAL_TOKENS, edited

TEXT = " ".join(random.Random(0).choices(["the", "red", "fox", "ran", "far", "off", "at", "noon."], k=95))
LENGTH, SHORT, ALPHA, BETA = 120, 16, 0.3, -8.0  # a random model has no token that the usual thresholds pass
RULE = ("--longppl-context", SHORT, "--longppl-alpha", ALPHA, "--longppl-beta", BETA)


@pytest.fixture(scope="module")
def evaluator(checkpoint, tmp_path_factory):
    """Another model, whose tokens are pieces of words, and whose spans leave out leading spaces."""
    folder = edited(checkpoint("qwen3"), tmp_path_factory.mktemp("evaluator"), max_position_embeddings=512)
    tokenizer = tokenizers.ByteLevelBPETokenizer(trim_offsets=True)
    tokenizer.train_from_iterator([TEXT], vocab_size=274, special_tokens=SPECIAL_TOKENS, show_progress=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer).save_pretrained(folder)
    return folder


@pytest.fixture
def run(evaluate, evaluator, tmp_path):
    (tmp_path / "book.txt").write_text(TEXT)
    flags = ("--suite", "perplexity", "--data", tmp_path / "book.txt", "--dtype", "float32")
    return lambda *more, lengths=LENGTH: evaluate(*flags, "--lengths", lengths, "--longppl", evaluator, *more)


def losses(folder, ids):
    return -hf_logits(folder, ids).log_softmax(1)[torch.arange(len(ids) - 1), ids[1:]]


def by_definition(model, evaluator, first_scored=0):
    """The losses of each window's key tokens. The tested model has a token for each character."""
    ours, theirs = (transformers.PreTrainedTokenizerFast.from_pretrained(each) for each in (model, evaluator))
    found = []
    for start in range(0, len(TEXT) - LENGTH + 2, LENGTH - 1):
        text = TEXT[start : start + LENGTH - 1]
        ids, own = theirs.encode(text), losses(model, ours.encode(text))
        whole, characters = losses(evaluator, ids), []
        for block in range(SHORT, len(ids), SHORT // 4):
            short = losses(evaluator, ids[block - SHORT : block + SHORT // 4])[SHORT - 1 :]
            for token, loss in enumerate(short, block):
                if loss - whole[token - 1] > ALPHA and whole[token - 1] < -BETA:
                    characters += range(len(theirs.decode(ids[:token])), len(theirs.decode(ids[: token + 1])))
        found.append([float(own[index]) for index in characters if index + 1 >= first_scored])
    return found


@pytest.mark.parametrize("last", [LENGTH - 1, pytest.param(30, marks=pytest.mark.slow)])
def test_longppl_is_its_definition(run, checkpoint, evaluator, last):
    keys = [loss for window in by_definition(checkpoint(), evaluator, LENGTH - last) for loss in window]
    rows = run(*RULE, "--last-tokens", last, "--json").rows
    assert 5 < len(keys) == rows["longppl", LENGTH]["scored_tokens"] < 3 * last
    assert rows["longppl", LENGTH]["score"] == pytest.approx(math.exp(sum(keys) / len(keys)), rel=1e-4)
    assert rows["perplexity", LENGTH]["scored_tokens"] == 3 * last


def test_later_methods_get_the_same_key_tokens_and_a_report_its_intervals(run, evalsuite, tmp_path):
    flags = (*RULE, "--out", out := tmp_path / "run")
    assert "LongPPL is undefined at 16 tokens" in run(*flags, lengths=f"16,{LENGTH}").err
    assert run(*flags, "--dry-run").status == 0
    with mock.patch.object(key_tokens, "Engine", side_effect=AssertionError("the evaluator ran again")):
        again = run(*flags, "--scaling", "native", "linear:factor=2", lengths=f"16,{LENGTH}")
        refused = run(*flags, "--longppl-alpha", 1)
    assert (again.status, refused.status) == (0, 2)
    assert "LongPPL has no value at 16 tokens" in again.out
    assert "alpha was 0.3 and is now 1.0" in refused.err
    samples = [each for each in read_samples(out) if each["task"] == "longppl"]
    assert (len(samples), len({(s["id"], s["key_tokens"], s["scored_tokens"]) for s in samples})) == (6, 3)

    # The jackknife of a ratio over three windows, with Student's t for two degrees of freedom.
    sums = [(s["loss"] * s["scored_tokens"], s["scored_tokens"]) for s in samples if s["scaling"] == "native"]
    total, count = map(sum, zip(*sums, strict=True))
    without = torch.tensor([(total - loss) / (count - n) for loss, n in sums])
    margin = 4.3027 * math.sqrt(2 * without.var(correction=0))
    report = evalsuite("report", out).out
    assert "LongPPL has no value at 16 tokens" in report
    assert "LongPPL by length" in report
    for end in (-margin, margin):
        assert f"{math.exp(total / count + end):.1f}"[:-1] in report, report

    assert list(evalsuite("score", out, "--tasks", "longppl", "--json").rows) == [("longppl", LENGTH)]

    [kept] = (
        file for file in out.glob("key_tokens/*/texts.json") if any(json.loads(file.read_text()).values())
    )
    kept.write_text(json.dumps(dict.fromkeys(json.loads(kept.read_text()), "100 101")))
    assert "over other key tokens" in run(*flags, "--scaling", "ntk").err
    shutil.rmtree(out / "key_tokens")
    assert run(*flags, "--scaling", "ntk").status == 0


def test_with_no_key_token_it_is_undefined(run):
    beside = run("--longppl-context", SHORT, "--limit", 1)
    assert (beside.status, "undefined" in beside.err, "undefined" in beside.out) == (0, True, True)
    alone = run("--longppl-context", SHORT, "--limit", 1, "--tasks", "longppl")
    assert (alone.status, "LongPPL is undefined: " in alone.err) == (2, True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "short context of 4,096 tokens, and the longest window has 120"),
        (("--longppl-beta", 2), "must be below 0"),
        (("--tasks", "perplexity"), "which --tasks leaves out"),
        ((*RULE, "--longppl-scaling", "snapkv"), "scores whole windows"),
    ],
)
def test_what_is_refused(run, flags, cause):
    result = run(*flags)
    assert (result.status, cause in result.err) == (2, True), result.err


def test_its_other_flags_need_an_evaluator(evaluate):
    assert "name it with --longppl" in evaluate("--suite", "perplexity", "--tasks", "longppl").err
    assert "only with --longppl" in evaluate("--suite", "perplexity", "--longppl-alpha", 1).err


@pytest.fixture(scope="module")
def tokenizer(evaluator):
    return Tokenizer(evaluator, "evaluator")


@given(
    st.lists(st.sampled_from(["the", " ", " red", "é", "杜", "🙂", "\n", "."])).map(
        lambda parts: "the" + "".join(parts)
    )
)
def test_a_tokens_span_is_the_same_whichever_way_it_is_found(tokenizer, text):
    ids, spans = tokenizer.encode_with_spans(text)
    assert tokenizer.decode_with_spans(ids) == (text, spans)
