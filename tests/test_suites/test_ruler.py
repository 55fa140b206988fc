"""RULER: an oracle that reads only the prompt, the lengths, the cache, and the authors' own files."""

import json
import re
import shutil
from collections import Counter
from types import SimpleNamespace

import pytest

from benches.ruler import main as benchmark
from evalsuite.errors import SuiteError
from evalsuite.suites.ruler import generator, makers
from evalsuite.suites.ruler.curve import curve_details
from evalsuite.suites.ruler.tasks import TASKS
from evalsuite.suites.ruler.templates import BUILTIN
from tests.support.files import assert_refused, made_items, read_rows, write_rows
from tests.test_suites.workloads import answered, build, opened, shown

pytestmark = pytest.mark.usefixtures("offline")


@pytest.fixture
def sources(tmp_path):
    (tmp_path / "essay.txt").write_text(" ".join(f"Mr. Day walked {n} miles.\n" for n in range(90)))
    rows = [
        {"context": i["text"], "question": i["question"], "answers": i["answers"]} for i in made_items(30)
    ]
    return [tmp_path / "essay.txt", write_rows(tmp_path / "questions.jsonl", rows)]


@pytest.fixture
def generate(reader, sources):
    def run(tasks=None, lengths="3000", limit=3, data=sources, **options):
        tasks, lengths = tasks and tasks.split(), lengths.split()
        return build(
            reader,
            "ruler",
            data=data,
            prompts="builtin",
            tasks=tasks,
            lengths=lengths,
            limit=limit,
            **options,
        )

    return run


def oracle(prompt):
    if asked := re.search(r"Give the secret \w+ of (.+)\.<", prompt):
        keys = re.split(", and |, ", asked[1])
        return " ".join(
            value for key in keys for value in re.findall(rf"of {re.escape(key)} is (\S+)\.", prompt)
        )
    if asked := re.search(r"Question: What does box (\d+) hold", prompt):
        return re.search(rf"Box {asked[1]} is \w+ and holds code (\d+)", prompt)[1]
    if "assignments" in prompt:
        text = prompt.rpartition("assignments")[2]
        holders = [re.search(r"with the value (\d+)", text)[1]]
        for name, source in re.findall(r"VAR (\w+) = (?:VAR )?(\w+)", text):
            holders += [name] * (source in holders)
        return " ".join(holders[1:])
    text = re.split("this (?:numbered list|text).\n", prompt)[-1].partition("\n")[0]
    if "numbered list" in prompt:
        return ", ".join(word for word, _ in Counter(re.split(r" ?\d+\. ", text)).most_common(10))
    return " ".join(word for word, _ in Counter(text.replace("...", "").split()).most_common(3))


@pytest.mark.parametrize("task", TASKS)
def test_an_oracle_scores_100_and_a_constant_0(reader, generate, sources, task):
    samples = generate(task, "3000 9000", limit=6).samples
    suite = opened("ruler", sources, prompts="builtin", tasks=[task], lengths=["4k"])
    assert set(answered(suite, samples, lambda sample: oracle(shown(reader, sample))).values()) == {100}
    constant = " ".join(samples[0].record.answers)
    assert answered(suite, samples[1:6], lambda sample: constant)[task, None] < 5
    for sample in samples:
        assert sample.record.length - 120 < sample.total_len <= sample.record.length


@pytest.mark.parametrize("task", ["niah_single_1", "niah_single_2", "niah_multikey_3", "qa_1"])
def test_the_evidence_is_at_its_depth_which_varies(reader, generate, task):
    samples = generate(task, "8000", limit=12).samples
    for sample in samples:
        text = shown(reader, sample)
        assert text.index(sample.record.answers[0]) / len(text) == pytest.approx(
            sample.record.depth, abs=0.04
        )
    assert {sample.record.depth > 0.5 for sample in samples} == {True, False}


def test_a_needle_goes_between_sentences(reader, generate):
    for sample in generate("niah_multikey_1", limit=10).samples:
        assert "Mr. One of" not in shown(reader, sample)
        assert len(re.findall(r"(?:\.\s|\n)One of the secret", shown(reader, sample))) >= 3


def test_the_first_samples_are_those_of_a_larger_run_whatever_is_cached(generate, tmp_path):
    def ids(**options):
        return {(s.record.task, s.record.id): (s.record, list(s.tokens)) for s in generate(**options).samples}

    few, grown = ids(limit=2), ids(limit=4)
    shutil.rmtree(tmp_path / "assets")
    assert few.items() <= grown.items()
    assert grown == ids(limit=4)
    assert not any(found == few[key] for key, found in ids(limit=2, seed=1).items())


def test_cached_samples_are_not_made_again_unless_damaged_or_unlike(generate, monkeypatch, tmp_path, sources):
    first = generate("niah_single_2").samples
    fits, fit = [], generator.Generator._fit
    monkeypatch.setattr(generator.Generator, "_fit", lambda *given: fits.append(given[1]) or fit(*given))
    assert [s.tokens for s in generate("niah_single_2").samples] == [s.tokens for s in first]
    assert fits == []
    next(tmp_path.glob("assets/*/ruler/*/2")).write_bytes(b"torn")
    assert generate("niah_single_2").samples[2].tokens == first[2].tokens
    assert fits[-1] == 2
    assert generate("niah_single_2", chat_format="none").samples[0].tokens != first[0].tokens
    sources[0].write_text("Another essay. It is short.")
    assert generate("niah_single_2").samples[0].tokens != first[0].tokens


def test_samples_that_were_cached_with_another_ending_are_not_used(reader, generate, monkeypatch):
    encode, eos = reader.tokenizer.encode, reader.tokenizer.eos_id

    def with_eos(text, special_tokens=True):
        return encode(text, special_tokens=special_tokens) + [eos] * special_tokens

    with monkeypatch.context() as patch:
        patch.setattr(reader.tokenizer, "encode", with_eos)
        assert generate("niah_single_2", chat_format="none").samples[0].tokens[-1] == eos
    assert eos not in generate("niah_single_2", chat_format="none").samples[0].tokens


def test_a_tokenizer_whose_tokens_cross_spaces_gets_its_own_ids(reader, generate):
    own = reader.tokenizer

    def merged(ids):
        return [id for n, id in enumerate(ids) if id != own.token_id("Ġ") or ids[n - 1] != own.token_id(".")]

    reader.tokenizer = SimpleNamespace(
        fingerprint="crossing",
        has_chat_template=False,
        is_served=False,
        encode=lambda text, **flags: merged(own.encode(text, **flags)),
    )
    [sample] = generate("niah_single_1", limit=1).samples
    assert "slow.The hill" in own.decode(sample.tokens)
    assert 2900 < sample.total_len <= 3000


def test_the_minimum_length_is_stated_and_is_exact(generate):
    with pytest.raises(SuiteError, match=r"needs at least \d+ tokens with its output, not 64") as refusal:
        generate(lengths="64 128k")
    least = int(re.search(r"at least (\d+)", str(refusal.value))[1])
    assert len(generate(lengths=str(least)).samples) == 39
    with pytest.raises(SuiteError, match=f"at least {least} "):
        generate(lengths=str(least - 1))


def test_a_length_that_cwe_jumps_past_is_fitted_in_few_attempts(generate, monkeypatch):
    """The made words are longer than these, so no number of words fills the length."""
    short_list = [word for word in makers.dictionary() if len(word) <= 4][:600]
    monkeypatch.setattr(makers, "dictionary", lambda: short_list)
    monkeypatch.setattr("evalsuite.suites.ruler.suite.dictionary", lambda: short_list)
    fillers, prompt = [], makers.Maker.prompt
    monkeypatch.setattr(makers.Maker, "prompt", lambda *given: fillers.append(given[2]) or prompt(*given))
    [sample] = generate("cwe", "28000", limit=1).samples
    assert (sample.total_len < 27_000, fillers[-1] in (590, 591), len(fillers) < 40) == (True, True, True)


def test_cwe_takes_made_words_past_its_list_and_says_so(reader, generate, monkeypatch):
    short_list = makers.dictionary()[:60]
    monkeypatch.setattr(makers, "dictionary", lambda: short_list)
    monkeypatch.setattr("evalsuite.suites.ruler.suite.dictionary", lambda: short_list)
    workload = generate("cwe", "12k", limit=1)
    assert workload.protocol["stand_ins"] == {"words": "made words"}
    assert set(oracle(shown(reader, workload.samples[0])).split(", ")) == set(
        workload.samples[0].record.answers
    )


def test_squad_and_hotpotqa_are_read_in_their_own_layouts(reader, generate, tmp_path):
    def paragraph(text, impossible):
        entry = {"question": f"{text}?", "is_impossible": impossible, "answers": [{"text": "yes"}]}
        return {"context": text, "qas": [entry]}

    articles = [
        {"paragraphs": [paragraph(f"{name}{n} " * 20, not n) for n in range(3)]} for name in "abcdefgh"
    ]
    (tmp_path / "dev.json").write_text(json.dumps({"data": articles}, indent=1))
    rows = [
        {"question": n, "answer": "no", "context": [[n + t, ["One.", " Two."]] for t in "xy"]} for n in "pqr"
    ]
    (tmp_path / "hotpot.json").write_text(json.dumps(rows))
    data = [tmp_path / "dev.json", tmp_path / "hotpot.json"]
    squad, hotpot = (shown(reader, s) for s in generate("qa_1 qa_2", "500", limit=1, data=data).samples)
    assert "Question: a1 a1" in squad
    assert set(re.findall(r":\n(\w\d)", squad)) >= {"a0", "a1", "a2"}
    assert (hotpot.count("px\nOne. Two."), hotpot.count("py\n"), hotpot.count("qx\n") > 1) == (1, 1, True)


@pytest.mark.parametrize(
    "change", [{"needle": "{key}"}, {"qa": "{context} {num_v}"}, {"qa.answer_prefix": "{"}]
)
def test_a_template_that_cannot_be_filled_is_refused(tmp_path, change):
    (tmp_path / "mine.json").write_text(json.dumps(BUILTIN | change))
    with pytest.raises(SuiteError, match=f"the {next(iter(change))} template"):
        opened("ruler", tasks=["vt"], prompts=str(tmp_path / "mine.json"))


def test_a_question_without_its_paragraph_is_refused(generate, tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [{"context": " ", "question": "Why?", "answers": ["x"]}])
    with pytest.raises(SuiteError, match="line 1: 'context' is empty"):
        generate("qa_1", data=[file])


def test_the_benchmark_generates_afresh_and_leaves_no_cache(checkpoint, tmp_path, capsys):
    benchmark(["--model", str(checkpoint()), "--tasks", "vt", "--lengths", "2k,4k", "--limit", "2"])
    rows = [line.split()[:3] for line in capsys.readouterr().out.splitlines()[1:]]
    assert rows == [["vt", "2k", "2"], ["vt", "4k", "2"]]
    assert not (tmp_path / "assets").exists()


def test_a_run_is_labelled_with_what_stood_in(evaluate, sources):
    flags = ("--suite", "ruler", "--tasks", "niah_single_2,qa_2", "--lengths", "600,700", "--limit", "1")
    run = evaluate(*flags, "--data", *sources, "--max-new-tokens", "2", "--json")
    assert (
        "Templates: builtin. For essays: essay.txt. For hotpotqa: questions.jsonl. Not comparable" in run.err
    )
    assert run.rows["overall", None]["effective_length"] == "<600"
    assert {row["comparable"] for row in run.results} == {False}
    assert_refused(evaluate(*flags), "cannot download", "--data")


@pytest.mark.parametrize(
    ("scores", "effective", "again", "relative"),
    [
        ([95.5, 93.8, 91.6, 87.4, 84.7, 77.0], "32K", False, "64K"),
        ([85.6, 80, 70, 60, 50, 40], "<4K", False, "8K"),
        ([99] * 6, ">128K", False, ">128K"),
        ([90, 70, 90, 90, 50, 50], "4K", True, "4K"),
        ([0] * 6, "<4K", False, "<4K"),
    ],
)
def test_effective_length(scores, effective, again, relative):
    details = curve_details({4096 << n: score for n, score in enumerate(scores)})
    assert list(details.values())[2:] == [effective, again, relative]


def test_the_published_averages_of_llama_3_1_8b(evalsuite, tmp_path):
    for n, score in enumerate([95.5, 93.8, 91.6, 87.4, 84.7, 77.0]):
        rows = [{"outputs": ["x"], "pred": "X" if row < 10 * score else ""} for row in range(1000)]
        write_rows(tmp_path / f"run/{4096 << n}/pred/vt.jsonl", rows)
    row = evalsuite("score", tmp_path / "run", "--suite", "ruler", "--json").rows["overall", None]
    figures = [round(row[name], 1) for name in ("score", "weighted_increasing", "weighted_decreasing")]
    assert (figures, row["effective_length"], row["partial"]) == ([88.3, 85.4, 91.3], "32K", True)


def test_published_predictions(evalsuite, data):
    folder = data / "ruler/pred/llama3.1-8b-128k"
    rows = evalsuite("score", folder, "--suite", "ruler", "--json").rows
    expected = json.loads((folder / "expected.json").read_text())
    assert {task: round(rows[task, 131072]["score"], 2) for task in TASKS} == {
        task: own["official"] for task, own in expected.items()
    }


def test_qa_takes_any_reference_and_the_others_a_share(evalsuite, tmp_path):
    for task in ("qa_1", "cwe"):
        write_rows(tmp_path / f"{task}.jsonl", [{"outputs": ["Denver", "Denver Broncos"], "pred": "denver"}])
    rows = evalsuite("score", tmp_path, "--suite", "ruler", "--json").rows
    assert (rows["qa_1", None]["score"], rows["cwe", None]["score"]) == (100, 50)


def test_an_older_file_of_the_generator_keeps_its_bytes(reader, data):
    row = read_rows(data / "ruler/data/4096/niah_multikey_3.jsonl")[0]
    [whole], [blind] = (
        build(reader, "ruler", data=data / "ruler/data", limit=1, context=c).samples for c in (None, "none")
    )
    assert (shown(reader, whole), whole.record.length) == ("<s>" + row["input"], 4096)
    assert "One of the" not in shown(reader, blind)
    assert shown(reader, blind).endswith(row["input"].rpartition("\n")[2])


def test_a_newer_file_gets_its_prefix_and_one_bos(reader, tmp_path):
    rows = [
        {"index": 7, "input": "<s>Why?", "outputs": ["x"], "length": 700, "answer_prefix": " Answer:"}
    ] * 2
    write_rows(tmp_path / "42/1000/data/vt/validation.jsonl", rows)
    write_rows(tmp_path / "42/1000/pred/vt.jsonl", rows)
    samples = build(reader, "ruler", data=tmp_path / "42").samples
    assert [(s.record.id, s.record.length, shown(reader, s)) for s in samples] == [
        (id, 1000, "<s>Why? Answer:") for id in "01"
    ]
    with pytest.raises(SuiteError, match="cannot tell the context from the question"):
        build(reader, "ruler", data=tmp_path / "42", context="none")


def test_a_source_that_no_task_needs_is_named(evaluate, tmp_path):
    (tmp_path / "essay.txt").write_text("An essay.")
    flags = ("--suite", "ruler", "--tasks", "vt", "--lengths", "2k", "--limit", "1", "--show-prompt")
    assert "essay.txt is left out" in evaluate(*flags, "--data", tmp_path / "essay.txt").err
