"""`--context`, `--mode likelihood`, and tokenizing word by word."""

from functools import cache

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from evalsuite.contexts import even_parts, pack_sentences, parse_context
from evalsuite.errors import SuiteError
from evalsuite.options import Options
from evalsuite.suites import open_suite
from evalsuite.suites.m4le_tasks import split_input
from evalsuite.word_cache import WordCache
from tests.support.files import (
    babilong_row,
    longbench_row,
    m4le_row,
    mrcr_row,
    pro_row,
    v2_row,
    write_infinitebench,
    write_rows,
)
from tests.test_suites.workloads import build, shown

pytestmark = pytest.mark.usefixtures("offline")

STORY = "Cats purr softly. Dogs bark loudly. 熊猫吃竹子。Owls hoot at dogs."


@pytest.fixture
def ask(reader, tmp_path):
    def run(spec, question="", text=STORY, template="{context}|{q}", **options):
        file = write_rows(tmp_path / "rows.jsonl", [{"context": text, "q": question, "answer": "x"}])
        options |= {"data": file, "template": template, "metric": "f1", "chat_format": "none"}
        [sample] = build(reader, "custom", context=spec, **options).samples
        return shown(reader, sample).removeprefix("<s>").rpartition("|")[0]

    return run


@pytest.mark.parametrize(
    ("spec", "spelling"),
    [
        ("FULL", "None"),
        (" None", "none"),
        ("retrieve", "retrieve:bm25,chunk=200,k=7"),
        ("retrieve:BM25, K=3,chunk=500", "retrieve:bm25,chunk=500,k=3"),
        ("retrieve:Org/Model,k=1", "retrieve:Org/Model,chunk=200,k=1"),
    ],
)
def test_a_spec_has_one_spelling(spec, spelling):
    assert str(parse_context(spec)) == spelling


@pytest.mark.parametrize(
    ("suite", "options", "phrase"),
    [
        ("passkey", {"context": "summarise"}, "Did you mean 'summarize'"),
        ("passkey", {"context": "retrieve:bm25,k=0"}, "whole number above 0"),
        ("passkey", {"context": "retrieve:k=1,k=2"}, "give k once"),
        ("passkey", {"context": "retrieve:top=1"}, "Choose from: chunk, k"),
        ("passkey", {"context": "none:x"}, "takes no settings"),
        ("perplexity", {"context": "none"}, "--context does not apply"),
        ("ruler", {"mode": "cot"}, "--mode cot does not apply"),
        ("longbench-v2", {"mode": "likelihood", "thinking": 9}, "--thinking does not apply"),
        ("infinitebench", {"mode": "likelihood", "tasks": ["passkey"]}, "needs choices"),
    ],
)
def test_bad_options(suite, options, phrase):
    with pytest.raises(SuiteError, match=phrase):
        open_suite(suite, Options(**options))


def test_retrieval_joins_the_best_chunks_in_rank_order(ask):
    assert ask("retrieve:chunk=4,k=2", "Do OWLS hoot at dogs?") == "Owls hoot at dogs.Dogs bark loudly. "
    assert ask("retrieve:chunk=4,k=1", "谁吃竹子？") == "熊猫吃竹子。"
    assert ask("retrieve:chunk=6,k=1", "...") == "Cats purr softly. Dogs bark loudly. "
    assert ask("retrieve", "cats", text="...") == "..."


def test_v2_numbers_its_chunks_in_the_documents_order(reader, tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [v2_row(STORY, question="Do owls hoot at dogs?")])
    [sample] = build(reader, "longbench-v2", data=file, context="retrieve:chunk=4,k=2").samples
    assert "Retrieved chunk 1: Dogs bark loudly. \n\nRetrieved chunk 2: Owls hoot at dogs.\n" in shown(
        reader, sample
    )


def test_the_model_sums_up_each_part_without_the_question(ask, reader):
    text = "".join(f"So {name} it " + "goes " * 520 + "on. " for name in ("ab", "cd", "ef"))
    assert ask("summarize", "Why?", text, max_new_tokens=5).count("\n") == 2
    parts = [shown(reader, question).removeprefix("<s>").partition("\n\n")[0] for question in reader.asked]
    assert "".join(parts) == text
    assert {question.decoding.max_new_tokens for question in reader.asked} == {200}
    assert not any("Why?" in shown(reader, question) for question in reader.asked)
    assert ask("summarize", text="So then one " + "goes on. " * 300) == "1. one"
    assert ask("summarize") == STORY


def test_a_template_without_a_context_is_refused(ask):
    with pytest.raises(SuiteError, match=r"must mark it as \{context\}"):
        ask("none", template="{q}|")


@pytest.mark.parametrize(
    "suite",
    [
        "passkey",
        "longbench",
        "longbench-v2",
        "longbench-pro",
        "m4le",
        "ruler",
        "infinitebench",
        "mrcr",
        "babilong",
    ],
)
def test_every_suite_keeps_its_samples_and_its_question_under_every_context(reader, tmp_path, suite):
    rows = {
        "longbench": ("qasper", longbench_row(STORY)),
        "longbench-v2": ("rows", v2_row(STORY)),
        "longbench-pro": ("rows", pro_row(context=STORY)),
        "m4le": ("duorc", m4le_row(input=f"{STORY}\nQuestion: Why?\nAnswer:")),
        "babilong": ("qa1_1k", babilong_row(STORY, question="Why?")),
        "mrcr": ("rows", mrcr_row(STORY)),
    }
    if suite in rows:
        options = {"data": write_rows(tmp_path / f"{rows[suite][0]}.jsonl", [rows[suite][1]])}
    elif suite == "infinitebench":
        options = {"data": write_infinitebench(tmp_path / "data", STORY), "tasks": ["longbook_qa_eng"]}
    else:
        options = {"lengths": ["1k"], "limit": 1} | ({"tasks": ["niah_single_1"]} if suite == "ruler" else {})
    specs = [None, "none", "retrieve:bm25,chunk=4,k=1", "summarize"]
    samples = [build(reader, suite, context=spec, **options).samples[0] for spec in specs]
    assert [sample.record.context for sample in samples] == specs
    assert len({(sample.record.source, sample.record.document) for sample in samples}) == 1
    whole, blind, retrieved, _ = (shown(reader, sample) for sample in samples)
    evidence = "Dogs bark" if "data" in options else samples[0].record.answers[0]
    assert (evidence in whole, evidence in blind) == (True, False)
    assert len(blind) < len(retrieved)
    assert whole[-45:] == blind[-45:] or all("Why?" in text for text in (blind, retrieved))


@pytest.mark.parametrize(
    "parts",
    [
        ("", "Question: example\nAnswer: x\n\nText.", "\nQuestion: Why?\nAnswer:"),
        ("", "新闻: 正文", "\n摘要:"),
        ("", "段落", "\n問題: 誰？\n答案:"),
        ("Query Paragraph: a\nAnswer: 1.\n\nQuery Paragraph: b\n", "Candidate Paragraph 2: c", "\nAnswer:"),
    ],
)
def test_m4le_inputs_are_split_around_their_context(parts):
    assert split_input("".join(parts)) == parts


def test_custom_choices_by_likelihood(reader, tmp_path):
    options = {"template": "{q}", "metric": "exact", "mode": "likelihood"}
    file = write_rows(tmp_path / "rows.jsonl", [{"q": "Sky:", "choices": ["red", "blue"], "answer": "blue"}])
    for chat_format, ending in (("none", " blue"), ("checkpoint", "blue")):
        [sample] = build(reader, "custom", data=file, chat_format=chat_format, **options).samples
        assert reader.tokenizer.decode(sample.continuations["blue"]) == ending
    write_rows(file, [{"q": "Sky:", "choices": ["red", "blue"], "answer": 1}])
    with pytest.raises(SuiteError, match="the text of one of the 'choices'"):
        build(reader, "custom", data=file, **options)


TEXTS = st.lists(
    st.sampled_from(["the", "cat", "é", "12", "好", "。", ".", "!", " ", " ", "  ", "\n", "\t"]), max_size=40
).map("".join)


@given(TEXTS, st.integers(1, 5))
def test_chunks_lose_nothing_and_only_one_sentence_can_be_too_long(text, size):
    chunks = list(pack_sentences(text, size))
    assert "".join(chunks) == text
    for chunk in chunks:
        assert list(pack_sentences(chunk, size)) == [chunk]


@given(TEXTS, st.integers(0, 200))
def test_parts_lose_nothing(text, times):
    assert "".join(even_parts(text * times)) in ("", text * times)


@cache
def trained(kind):
    """As GPT-2's tokenizer splits, or as Llama 2's does."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    splitters = tokenizers.pre_tokenizers
    tokenizer.pre_tokenizer = (
        splitters.ByteLevel(add_prefix_space=False) if kind == "bytes" else splitters.Metaspace()
    )
    corpus = ["the cat.  the   cat!\n\n é 12 好。\t the\ncat \n the a Qzx7Jvq [INST] [/INST]"] * 9
    tokenizer.train_from_iterator(corpus, tokenizers.trainers.BpeTrainer(vocab_size=70, show_progress=False))
    return lambda text: tokenizer.encode(text).ids


@given(TEXTS, st.sampled_from(["bytes", "metaspace"]))
def test_word_by_word_gives_the_whole_texts_ids(text, kind):
    encode, text = trained(kind), f"the {text} cat"

    def wrap(message):
        return encode(f"[INST]{message}[/INST]")

    assert list(WordCache(encode).encode_wrapped(text, wrap)) == wrap(text)
    assert WordCache(encode).count(text) == len(encode(text))
