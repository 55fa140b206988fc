"""Where each suite ends a context and begins its question, read from the decoded ids on both sides."""

import json
from types import SimpleNamespace

import pytest
import tokenizers
import transformers
from hypothesis import example, given
from hypothesis import strategies as st

from engine.model.tokenizer import Tokenizer
from evalsuite.boundary import context_len
from evalsuite.chat import CHAT_FORMATS
from evalsuite.options import Options
from evalsuite.prompts import Prompter, cut_and_join, cut_middle
from evalsuite.samples import Record
from evalsuite.suites.infinitebench_templates import TEMPLATES as INFINITEBENCH
from evalsuite.suites.longbench_tasks import TASKS as LONGBENCH
from evalsuite.suites.perplexity import language_reference
from evalsuite.suites.ruler import generator
from evalsuite.suites.ruler.tasks import TASKS as RULER
from tests.support import tiny
from tests.support.files import (
    longbench_row,
    m4le_row,
    made_items,
    mrcr_row,
    pro_row,
    read_rows,
    v2_row,
    write_infinitebench,
    write_rows,
)
from tests.test_suites.workloads import build, sides

pytestmark = pytest.mark.usefixtures("offline")

OPENING, ENDING = "<s><|turn|>user\n", "<|end|><|turn|>assistant\n"
RECORD = Record(task="task", id="0")
STORY = "The ferry left at dawn with nine sheep, a piano and no map. " * 5 + "It sank."


def custom(reader, folder, template, rows=({},), **options):
    rows = [
        {"context": STORY, "question": "Why?", "answer": "a", "choices": ["a", "b"]} | row for row in rows
    ]
    file = write_rows(folder / "rows.jsonl", rows)
    return build(reader, "custom", data=file, template=template, metric="exact", **options).samples


def test_passkey(reader):
    for sample in build(reader, "passkey", lengths=["400"], limit=3).samples:
        before, after = sides(reader, sample)
        assert sample.record.answers[0] in before
        assert after == f"\n\nWhat is the pass key?{ENDING}The pass key is"


def test_longbench(reader, tmp_path):
    for task in LONGBENCH:
        row = longbench_row(STORY, ["Paragraph 1"], input=" Why?", all_classes=["a"])
        write_rows(tmp_path / f"{task}.jsonl", [row])
    samples = build(reader, "longbench", data=tmp_path, prompts="builtin").samples
    assert len(samples) == 21
    for sample in samples:
        before, after = sides(reader, sample)
        assert before.endswith(STORY), sample.record.task
        assert before.startswith(OPENING) == after.endswith(ENDING) == LONGBENCH[sample.record.task].wrapped


@pytest.mark.parametrize("mode", ["direct", "cot", "likelihood"])
def test_longbench_v2(reader, tmp_path, mode):
    file = write_rows(tmp_path / "data.jsonl", [v2_row(STORY)])
    [sample] = build(reader, "longbench-v2", data=file, mode=mode).samples
    before, after = sides(reader, sample)
    assert before.endswith(STORY)
    assert after.startswith("\n\nQuestion: Why?")
    [blind] = build(reader, "longbench-v2", data=file, mode=mode, context="none").samples
    assert blind.context_len is None


def test_longbench_pro(reader, tmp_path):
    file = write_rows(tmp_path / "pro.jsonl", [pro_row(context=" Text. ", question_nonthinking="Why? \n")])
    [sample] = build(reader, "longbench-pro", data=file).samples
    assert sides(reader, sample) == (f"{OPENING}Text.", f" \n\n\n\nWhy?{ENDING}")


def test_m4le(reader, tmp_path):
    write_rows(tmp_path / "nq-open.jsonl", [m4le_row(input=f"{STORY}\nQuestion: Why?\nAnswer:")])
    write_rows(
        tmp_path / "wikitext-103.jsonl", [m4le_row(input=f"Query Paragraph: Ships.\n{STORY}\nAnswer:")]
    )
    found = {s.record.task: sides(reader, s) for s in build(reader, "m4le", data=tmp_path).samples}
    assert found == {"nq-open": (f"<s>Answer.\n{STORY}", "\nQuestion: Why?\nAnswer:"), "wikitext-103": None}


def test_infinitebench(reader, tmp_path):
    folder = write_infinitebench(tmp_path / "data", STORY)
    for mode, count in (("direct", 12), ("likelihood", 2)):
        samples = build(reader, "infinitebench", data=folder, prompts="builtin", mode=mode).samples
        assert [sides(reader, sample)[0].endswith(STORY) for sample in samples] == [True] * count
    (file := tmp_path / "own.json").write_text(
        json.dumps({**INFINITEBENCH.builtin, "math_find": "{prefix}\n{context}\n{input}"})
    )
    samples = build(reader, "infinitebench", data=folder, prompts=str(file)).samples
    assert [sample.record.task for sample in samples if not sample.context_len] == ["math_find"]


@pytest.mark.parametrize(
    ("options", "last", "question"),
    [
        ({}, "Roses are red.<|end|><|turn|>user\n", f"Prepend x7Q to the 2nd poem.{ENDING}"),
        (
            {"chat_format": "none"},
            "Roses are red.",
            "\n\nUser:\nPrepend x7Q to the 2nd poem.\n\nAssistant:\n",
        ),
        ({"chat_format": "llama2"}, "Roses are red.", "\n\nPrepend x7Q to the 2nd poem.[/INST]"),
        ({"context": "none"}, OPENING, f"Prepend x7Q to the 2nd poem.{ENDING}"),
    ],
)
def test_mrcr(reader, tmp_path, options, last, question):
    [sample] = build(reader, "mrcr", data=write_rows(tmp_path / "a.jsonl", [mrcr_row()]), **options).samples
    before, after = sides(reader, sample)
    assert (before[-len(last) :], after) == (last, question)


@pytest.mark.parametrize("chat_format", ["checkpoint", "none"])
def test_built(reader, request, chat_format):
    for file in (request.path.parents[1] / "fixtures/built_1").iterdir():
        [row], [sample] = read_rows(file), build(reader, "built", data=file, chat_format=chat_format).samples
        before, after = sides(reader, sample)
        assert before.endswith(row["opening"] + row["context"].rstrip())
        assert after == "\n" + row["question"] + ENDING * (chat_format != "none") + row["answer_prefix"]


def test_ruler_hides_only_the_last_question_and_caches_the_boundary(reader, tmp_path, monkeypatch):
    (essay := tmp_path / "essay.txt").write_text(" ".join(f"Day walked {n} miles." for n in range(90)))
    rows = [{"context": i["text"], "question": i["question"], "answers": i["answers"]} for i in made_items(9)]
    data = [essay, write_rows(tmp_path / "questions.jsonl", rows)]

    def made(**options):
        workload = build(reader, "ruler", data=data, prompts="builtin", lengths=["3000"], limit=1, **options)
        return {sample.record.task: sides(reader, sample) for sample in workload.samples}

    starts = {"niah": "Give the", "variable_tracking": "Which variables", "qa": "Reply with"}
    starts |= {"common_words_extraction": "Which 10", "freq_words_extraction": "Leaving the"}
    found = made()
    assert list(found) == list(RULER)
    for task, (before, after) in found.items():
        assert after.lstrip().startswith(start := starts[RULER[task].family])
        assert (after.count(start), start in before) == (1, task in ("vt", "cwe"))
    monkeypatch.delattr(generator.Generator, "_fit")
    assert made() == found
    assert {task: after.lstrip() for task, (_, after) in made(context="none").items()} == {
        task: after.lstrip() for task, (_, after) in found.items()
    }


def test_rulers_own_files(reader, data):
    [sample] = build(reader, "ruler", data=data / "ruler/data", limit=1).samples
    before, after = sides(reader, sample)
    assert after.startswith("\nWhat is the special magic")
    assert sample.record.answers[0] in before


@pytest.mark.parametrize("chat_format", CHAT_FORMATS)
@pytest.mark.parametrize("mode", ["direct", "likelihood"])
def test_every_chat_format(reader, tmp_path, chat_format, mode):
    [sample] = custom(reader, tmp_path, r"{context}\nQ: {question}", chat_format=chat_format, mode=mode)
    before, after = sides(reader, sample)
    assert (before[-len(STORY) :], after[:8]) == (STORY, "\nQ: Why?")


@pytest.mark.parametrize(
    ("template", "question"),
    [
        ("{answer}: {context} {question}", " Why?"),
        ("{context} Again: {context} Sum up.", " Sum up."),
        ("{question} {context} Answer:", None),
        ("{question} {context} {question}", None),
        (r"{context}\n", None),
        ("{question}", None),
    ],
)
def test_a_template_has_a_boundary_if_its_question_follows_the_context(reader, tmp_path, template, question):
    [sample] = custom(reader, tmp_path, template, chat_format="none")
    assert (sample.context_len and sides(reader, sample)[1]) == question


@pytest.mark.parametrize("context", ["none", "summarize", "retrieve:chunk=5,k=1"])
def test_the_context_is_what_a_variant_leaves(reader, tmp_path, context):
    [sample] = custom(
        reader, tmp_path, "Read: {context} Q: {question}", [{"context": STORY * 9}], context=context
    )
    before, after = sides(reader, sample)
    assert len(before) < len(STORY)
    assert after.lstrip() == f"Q: Why?{ENDING}"


@pytest.mark.parametrize("cut", [cut_middle, cut_and_join])
@pytest.mark.parametrize(
    ("context", "question"),
    [("." * 99, "?" * 5), ("." * 99, "?" * 99), ("." * 5, "?" * 99), ("." * 99, "?</s>?")],
    ids=["in the context", "over the join", "in the question", "which drops a special token"],
)
def test_middle_truncation(reader, cut, context, question):
    prompter = Prompter(reader, Options(max_length=42), cut=cut)
    before, after = sides(reader, prompter.question(RECORD, context + question, 1, question=question))
    assert set(before.removeprefix(OPENING)) == {"."}
    assert set(after.removesuffix(ENDING)) == {"?"}
    assert len(before + after) == len(OPENING + ENDING) + 41 - question.count("</s>")


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def merging(request, tmp_path_factory):
    """A model whose tokens span words' ends, punctuation and line breaks, and whose template trims."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    steps, alphabet = tokenizers.pre_tokenizers, []
    if request.param == "bytes":
        pieces = tokenizers.Regex(r"[^\r\n\w]?\p{L}+|\d{1,3}| ?[^\s\w]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
        tokenizer.pre_tokenizer = steps.Sequence(
            [steps.Split(pieces, "isolated"), steps.ByteLevel(add_prefix_space=False, use_regex=False)]
        )
        tokenizer.decoder, alphabet = tokenizers.decoders.ByteLevel(), steps.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = steps.Metaspace(prepend_scheme="first")
        tokenizer.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900, special_tokens=tiny.SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([language_reference()[:60_000], "123 231 312 Why?" * 99], trainer)
    folder = tmp_path_factory.mktemp("merging")
    template = tiny.CHAT_TEMPLATE.replace("m.content", "m.content | trim")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", chat_template=template
    ).save_pretrained(folder)
    return SimpleNamespace(tokenizer=Tokenizer(folder, "merging"), stop_ids=frozenset())


WORDS = st.lists(st.sampled_from(["the", "state", "ment", " ", " ", "\n", ".", ":", "123" * 30]), max_size=40)


@given(
    context=WORDS.map(lambda words: "Read the " + "".join(words)),
    starts=st.sampled_from([[" ", "\n", "\n\n", "   ", " \n"], ["ment", "s", "ing", "the"]]),
    chat_format=st.sampled_from(["checkpoint", "none", "vicuna"]),
)
@example(context="Read the the", starts=["ment", "s", "ing", "the"], chat_format="checkpoint")
def test_questions_on_one_context_share_the_tokens_before_the_boundary(merging, context, starts, chat_format):
    prompter, found = Prompter(merging, Options(chat_format=chat_format)), set()
    for question in (f"{start}Why?" for start in starts):
        sample = prompter.question(RECORD, context + question, 1, question=question)
        found.add(tuple(sample.tokens[: sample.context_len]))
        before, after = sides(merging, sample)
        taken = context.removeprefix(before[before.index("Read") :])
        assert (taken + question).lstrip() in after
        # A word that the question continues goes with it, and so may the word that merges with its space.
        assert len(taken.split()) <= 1 + (context[-1] + question[0]).isalnum()
    assert len(found) == 1


def test_only_the_end_of_a_context_is_tokenized_again(merging):
    context, seen = language_reference()[:20_000], []

    def encode(text):
        seen.append(len(text))
        return merging.tokenizer.encode(text)

    assert context_len(merging.tokenizer.encode(f"{context} Why?"), encode, context, " Why?")
    assert sum(seen) < 300
