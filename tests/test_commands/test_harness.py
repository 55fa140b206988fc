"""The engine as a model of lm-evaluation-harness, against the harness's own transformers backend."""

import json
import math
import os
import subprocess
import sys

import pytest
import tokenizers
import torch
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from engine import Engine, InputError
from engine.harness import LongscoreLM
from tests.support.tiny import BOS, CHAT_TEMPLATE, EOS, SPECIAL_TOKENS, edited, save_tokenizer

SPEC = "yarn:factor=4,beta_fast=4"
YARN = {"rope_type": "yarn", "factor": 4.0, "beta_fast": 4.0, "original_max_position_embeddings": 64}
STORY = "The ferry left at dawn with nine sheep, a piano and no map. "
ROWS = [
    {"text": STORY * count + question, "choices": ["nine", "a piano", "é"], "label": count % 3}
    for count, question in enumerate(["", "How many?", "What else? ", "Why?", "And then?", "Well?"])
]
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "Then. {{text}}"},
    "answer": {
        **{"output_type": "generate_until", "doc_to_target": "{{choices[label]}}"},
        # No letters: the harness's backend also stops on those in the names of special tokens.
        "generation_kwargs": {"until": ["7", "\n\n"], "max_gen_toks": 24},
    },
}


@pytest.fixture(scope="module")
def plain(checkpoint):
    """Every id is a token of the tokenizer, so that generated text shows them."""
    return checkpoint(vocab_size=264)


@pytest.fixture(scope="module")
def scaled(plain, tmp_path_factory):
    return edited(plain, tmp_path_factory.mktemp("yarn"), rope_parameters=YARN, max_position_embeddings=256)


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    common = {
        "dataset_path": "json",
        "dataset_kwargs": data,
        "test_split": "test",
        "doc_to_text": "Q{{text}}",
    }
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps(common | task | {"task": name}))
    return folder


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


def responses(tasks, model, arguments, **settings):
    manager = TaskManager(include_path=str(tasks), include_defaults=False)
    settings |= {"task_manager": manager, "device": "cpu", "bootstrap_iters": 0}
    samples = simple_evaluate(model, arguments, list(TASKS), **settings)["samples"]
    return {task: [each for sample in own for [each] in sample["resps"]] for task, own in samples.items()}


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, index) for index, each in enumerate(arguments)]


def assert_same_scores(ours, theirs):
    assert [score for score, _ in ours] == pytest.approx([score for score, _ in theirs], abs=1e-3)
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"apply_chat_template": True, "system_instruction": "Be brief."},
        {"apply_chat_template": True, "num_fewshot": 1, "gen_kwargs": {"repetition_penalty": 1.5}},
    ],
)
def test_local_tasks_under_a_method(plain, scaled, tasks, settings):
    """The longest rows pass max_length, so that both cut prompts and roll their windows."""
    theirs = responses(tasks, "hf", f"pretrained={scaled},dtype=float32", **settings)
    arguments = f"pretrained={plain},scaling={SPEC.replace(',', ';')},max_length=256,chunk_size=100"
    ours = responses(tasks, "longscore", arguments, **settings)
    assert_same_scores(ours["choice"], theirs["choice"])
    assert ours["rolling"] == pytest.approx(theirs["rolling"], rel=1e-5)
    assert ours["answer"] == theirs["answer"]
    assert len(set(ours["answer"])) > 2


def test_which_continuations_are_greedy(plain):
    context = Engine(plain).tokenizer.encode(STORY[:30])
    best = list(Engine(plain).generate([context], max_new_tokens=5, stop_ids=[])[0].tokens)
    rests = [best, best[:1], [best[0] ^ 1], [best[0] ^ 1, *best[1:]], [*best[:4], best[4] ^ 1]]
    given = [(("", str(rest)), context, rest) for rest in rests]
    ours = LongscoreLM(str(plain))._loglikelihood_tokens(given)
    assert [greedy for _, greedy in ours] == [True, True, False, False, False]
    assert_same_scores(ours, HFLM(str(plain), device="cpu")._loglikelihood_tokens(given))


@pytest.mark.parametrize("max_length", [64, 65])
def test_longrope_changes_its_table_at_the_same_length(plain, tmp_path, max_length):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 12, "long_factor": [8.0] * 12, "factor": 4.0}
    rope |= {"original_max_position_embeddings": 64}
    model = str(edited(plain, tmp_path, rope_parameters=rope, max_position_embeddings=256))
    ours, theirs = LongscoreLM(model, max_length=max_length), HFLM(model, device="cpu", max_length=max_length)
    pairs, texts = requests((STORY * 2, " Then.")), requests((STORY * 3,))
    assert_same_scores(ours.loglikelihood(pairs), theirs.loglikelihood(pairs))
    assert ours.loglikelihood_rolling(texts) == pytest.approx(theirs.loglikelihood_rolling(texts), rel=1e-5)


def test_nothing_is_cut_unless_asked(plain):
    ours, theirs = LongscoreLM(str(plain)), HFLM(str(plain), device="cpu", max_length=1000)
    given = requests((STORY * 5, " Then."), ("", "No context."))
    assert_same_scores(ours.loglikelihood(given), theirs.loglikelihood(given))
    assert (ours.max_length, LongscoreLM(str(plain), SPEC).max_length) == (64, 256)


@pytest.mark.parametrize(("frame", "bos"), [("<s> $A", ["<s>"]), ("$A", []), ("<s> $A </s>", ["<s>"])])
def test_a_token_that_spans_the_join_is_scored_whole(checkpoint, tmp_path, frame, bos):
    file = str(edited(checkpoint(), tmp_path) / "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(file)
    tokenizer.add_tokens(["river"])
    marks = [("<s>", BOS), ("</s>", EOS)]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(frame, special_tokens=marks)
    tokenizer.save(file)
    splits = {
        ("a:riv", "er"): ([*bos, "a", ":"], ["river"]),
        ("a:riv", "ers"): ([*bos, "a", ":"], ["river", "s"]),
        ("riv", "er"): (["<s>"], ["river"]),
        ("a:", "river"): ([*bos, "a", ":"], ["river"]),
    }
    theirs, expected = HFLM(str(tmp_path), device="cpu").model, []
    for context, rest in splits.values():
        ids = torch.tensor([list(map(tokenizer.token_to_id, context + rest))])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(context), -100)
        expected.append(-len(rest) * theirs(ids, labels=labels).loss.item())
    ours = LongscoreLM(str(tmp_path)).loglikelihood(requests(*splits))
    assert [score for score, _ in ours] == pytest.approx(expected, abs=1e-3)


def test_an_empty_continuation_is_named(plain):
    with pytest.raises(InputError, match="continuation of 'Why' is empty"):
        LongscoreLM(str(plain)).loglikelihood(requests(("How", " so"), ("Why", "")))


def test_an_answer_that_is_begun_in_the_chat(plain):
    turns = [{"role": "user", "content": "How many?"}, {"role": "assistant", "content": "There are"}]
    expected = HFLM(str(plain), device="cpu").apply_chat_template(turns, add_generation_prompt=False)
    assert LongscoreLM(str(plain)).apply_chat_template(turns, add_generation_prompt=False) == expected


@pytest.mark.parametrize("ending", ["", "<think>\n"])
def test_a_template_that_always_thinks_gets_one_warning(plain, tmp_path, caplog, ending):
    model = LongscoreLM(str(plain), tokenizer=str(save_tokenizer(tmp_path, CHAT_TEMPLATE + ending)))
    for question in ("How?", "Why?"):
        model.apply_chat_template([{"role": "user", "content": question}])
    assert caplog.text.count("always opens a thought") == bool(ending)


def test_a_special_token_can_be_a_stop(plain):
    engine, prompts = Engine(plain), [STORY[:end] for end in range(5, 40)]
    outputs = [each.tokens for each in engine.generate(prompts, max_new_tokens=20)]
    special = set(range(len(SPECIAL_TOKENS))) - engine.stop_ids
    found = zip(prompts, outputs, strict=True)
    prompt, tokens, stop = next((p, own, id) for p, own in found for id in own[:-2] if id in special)
    settings = {"until": SPECIAL_TOKENS[stop], "max_tokens": 20}
    [text] = LongscoreLM(str(plain)).generate_until(requests((prompt, settings)))
    assert text == engine.tokenizer.decode(tokens[: tokens.index(stop)]) != engine.tokenizer.decode(tokens)


def test_the_word_none_is_a_method(scaled):
    model = get_model("longscore").create_from_arg_string(f"pretrained={scaled},scaling=none")
    assert model.get_model_info()["model_scaling"] == Engine(scaled).describe("none")
    synonym = get_model("longscore").create_from_arg_string(f"pretrained={scaled},method=none")
    assert synonym.get_model_info() == model.get_model_info()


@pytest.mark.parametrize(
    ("arguments", "settings", "cause"),
    [
        (f"scaling={SPEC}", {}, "'beta_fast'.*commas as ';'"),
        ("scaling=yran", {}, "Did you mean 'yarn'"),
        ("max_length=4k", {}, "whole number"),
        ("max_length=100", {}, "no room"),
        ("", {"temperature": 0.7}, "greedily"),
        ("", {"num_beams": 4}, "greedily"),
        ("", {"no_repeat_ngram_size": 3}, "no_repeat_ngram_size"),
    ],
)
def test_what_is_refused(plain, arguments, settings, cause):
    create = LongscoreLM.create_from_arg_string
    with pytest.raises(InputError, match=cause):
        create(f"pretrained={plain},{arguments}").generate_until(requests(("Hi", settings)))


@pytest.mark.slow  # it indexes all of the harness's tasks
def test_the_command_line(plain, scaled, tasks, tmp_path):
    command = [sys.executable, "-m", "engine.harness", "--model", "longscore", "--output_path", tmp_path]
    command += ["--model_args", f'pretrained={plain},scaling="{SPEC}"', "--tasks", tasks / "rolling.yaml"]
    done = subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    [results] = [json.loads(file.read_text()) for file in tmp_path.rglob("results*.json")]
    texts = [f"Then. {row['text']}" for row in ROWS]
    total = sum(HFLM(str(scaled), device="cpu").loglikelihood_rolling(requests(*zip(texts))))
    bits = -total / len("".join(texts)) / math.log(2)
    assert results["results"]["rolling"]["bits_per_byte,none"] == pytest.approx(bits, rel=1e-5)
    assert "beta_fast=4" in results["config"]["model_scaling"]


def test_compression_acts_on_whole_prompts_and_says_where_it_cannot(plain, caplog):
    pairs = [Instance("loglikelihood", {}, (STORY.strip(), ending), 0) for ending in ("x", " nine sheep")]
    model = LongscoreLM(str(plain), "keydiff")
    (one, _), (several, _) = model.loglikelihood(pairs)
    native = [total for total, _ in LongscoreLM(str(plain)).loglikelihood(pairs)]
    assert one == pytest.approx(native[0], abs=1e-4)
    assert several != pytest.approx(native[1], abs=1e-2)
    assert "takes the whole prompt as its context" in caplog.text
    assert "1 of 2 continuations are one token" in caplog.text
    with pytest.raises(InputError, match="rolling perplexity scores whole windows"):
        model.loglikelihood_rolling([Instance("loglikelihood_rolling", {}, (STORY,), 0)])


@pytest.mark.parametrize(
    ("spec", "acts"), [("oracle-top-k:tokens=4", True), ("quest:tokens=16;dense_layers=0", False)]
)
def test_only_sparse_prefill_changes_a_continuation_of_one_token(plain, caplog, spec, acts):
    pair = [Instance("loglikelihood", {}, (STORY.strip(), "x"), 0)]
    model = LongscoreLM(str(plain), spec)
    [(found, _)], [(native, _)] = model.loglikelihood(pair), LongscoreLM(str(plain)).loglikelihood(pair)
    assert (abs(found - native) > 1e-3, "are one token" not in caplog.text) == (acts, acts)
    assert "takes the whole prompt as its context" in caplog.text
    with pytest.raises(InputError, match="only tokens after a context"):
        model.loglikelihood_rolling([Instance("loglikelihood_rolling", {}, (STORY,), 0)])
