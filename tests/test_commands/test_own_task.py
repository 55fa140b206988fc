"""The custom suite's metrics from plug-ins, system message, examples, fields and lengths."""

import json
import re
import shutil
from pathlib import Path

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from engine import Engine, InputError
from evalsuite import metric
from evalsuite.errors import SuiteError
from evalsuite.few_shot import with_examples
from evalsuite.metrics.plugins import PLUGIN_METRICS
from evalsuite.prompts import Template
from evalsuite.samples import Record
from tests.support.files import assert_refused, read_rows, read_samples, write_rows
from tests.support.tiny import save_tokenizer

METRIC = """
from pathlib import Path
from evalsuite import metric

Path("loaded").touch()

@metric
def bleu_of_mine(output, answers):
    return int(answers[0][1]) / 4
"""


def prompts_in(result):
    assert result.status == 0, result.err
    return re.findall(r"(?s)--- prompt\n(.*?)\n--- end of prompt", result.out)


def test_a_plugins_metric_scores_and_its_folder_opens_without_it(custom, evalsuite):
    Path("mine.py").write_text(METRIC)
    flags = ("--plugin", "mine.py", "--metric", "bleu-of-mine", "--scaling", "native", "linear:factor=2")
    assert custom(*flags, "--json").rows["boxes", None]["score"] == 37.5
    PLUGIN_METRICS.clear()
    Path("loaded").unlink()
    assert evalsuite("score", "run", "--json").rows["boxes", None]["score"] == 37.5
    report = evalsuite("report", "run")
    assert report.status == 0
    assert "37.5" in report.out  # and not a corpus BLEU
    assert not Path("loaded").exists()
    assert evalsuite("score", "run", "--json", "--metric", "exact").rows["boxes", None]["score"] == 0
    assert_refused(evalsuite("score", "run", "--metric", "other@123"), "was not scored by")

    Path("mine.py").write_text(METRIC.replace("/ 4", "/ 3"))
    assert_refused(custom(*flags), 'metric was "bleu-of-mine@')
    PLUGIN_METRICS.clear()
    assert evalsuite("score", "run", "--json", *flags[:4]).rows["boxes", None]["score"] == pytest.approx(50)


@pytest.mark.parametrize(
    ("body", "cause"),
    [("50", "from 0 to 1, and is 50"), ("float('nan')", "is nan"), ("1 / 0", "zero (mine.py, line 9)")],
)
def test_a_broken_metric_is_refused_before_the_model_loads(custom, body, cause):
    Path("mine.py").write_text(METRIC.replace("int(answers[0][1]) / 4", body))
    assert_refused(custom("--plugin", "mine.py", "--metric", "bleu-of-mine", "--model", "./absent"), cause)


def test_a_metric_takes_no_other_name_or_arguments():
    def exact(output, answers): ...
    def lonely(output): ...

    for function, cause in ((exact, "already built in"), (lonely, "must take the arguments")):
        with pytest.raises(SuiteError, match=cause):
            metric(function)


def test_a_metric_outside_a_plugin_is_bound_to_the_values_that_it_uses(custom):
    share = 0.25

    @metric
    def constant(output, answers):
        return share

    assert custom("--metric", "constant", "--json").rows["boxes", None]["score"] == 25
    share = 0.5
    assert_refused(custom("--metric", "constant"), 'metric was "constant@')


def test_messages_are_rendered_as_transformers_does(custom):
    messages = [{"role": "system", "content": "Be\nbrief."}, {"role": "user", "content": "Box 0 Q0?"}]
    oracle = transformers.PreTrainedTokenizerFast.from_pretrained("model")
    text = oracle.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert prompts_in(custom("--system", r"Be\nbrief.", "--show-prompt")) == [text]
    tokenizer = Engine("model").tokenizer
    assert tokenizer.encode_chat(messages) == oracle.encode(text, add_special_tokens=False)
    for wrong in ([], ["Hi"], [{"role": "user"}], messages[0], None):
        with pytest.raises(InputError, match="takes a text, or a list"):
            tokenizer.encode_chat(wrong)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "the format is 'none'"),
        ("{{ messages[-1].content }}", "would leave out"),
        (
            "{{ raise_exception('No system role') if messages[0].role == 'system' else 'x' }}",
            "No system role",
        ),
    ],
)
def test_a_system_message_is_never_dropped(custom, template, cause):
    save_tokenizer(Path("other"), template)
    assert_refused(custom("--system", "Hi", "--tokenizer", "other"), "--system", cause)


def test_examples_stand_before_the_sample(custom):
    flags = ("--template", "{question}", "--chat-format", "none", "--shots", 2, "--show-prompt", "--limit", 3)
    assert prompts_in(custom(*flags)) == [
        "<s>Q1? a1\n\nQ2? a2\n\nQ0?",
        "<s>Q0? a0\n\nQ2? a2\n\nQ1?",
        "<s>Q0? a0\n\nQ1? a1\n\nQ2?",
    ]
    Path("few.csv").write_text("question,answer\nQ0?,a0\nX?,x\nY?,y\n")
    assert prompts_in(custom(*flags, "--examples", "few.csv"))[:2] == [
        "<s>X? x\n\nY? y\n\nQ0?",
        "<s>Q0? a0\n\nX? x\n\nQ1?",
    ]
    assert_refused(custom("--shots", 4), "has only 3 examples")
    assert_refused(custom("--examples", "few.csv"), "needs --shots")


@given(st.lists(st.sampled_from("ABCD"), min_size=1, max_size=8), st.integers(1, 3))
def test_no_example_has_the_samples_context(contexts, shots):
    template = Template("<{context}> {n}", "test")
    prompts = [
        template.prompt(Record(task="t", id=str(n), answers=["yes"]), {"context": text, "n": str(n)}.get)
        for n, text in enumerate(contexts)
    ]
    for prompt in prompts:
        if len(contexts) - contexts.count(prompt.context) < shots:
            with pytest.raises(SuiteError):
                with_examples(prompt, prompts, shots)
        else:
            whole = with_examples(prompt, prompts, shots)
            assert (whole.text.count(f"<{prompt.context}>"), whole.text.count(" yes\n\n")) == (1, shots)
            assert whole.text.endswith(prompt.text)
            assert whole.question == prompt.question


@pytest.mark.slow
def test_fields_give_other_names(custom):
    rows = read_rows(Path("boxes.jsonl"))
    write_rows(
        Path("a/boxes.jsonl"), [dict(zip(("Doc", "q", "gold"), r.values(), strict=True)) for r in rows]
    )
    assert custom().status == 0
    renamed = ("--data", "a", "--fields", "context=doc,question=q", "answers=gold")
    assert "Resuming: 4 of 4" in custom(*renamed).err
    assert_refused(custom("--fields", "question=answer"), "with another prompt")
    assert_refused(custom("--fields", "contxt=doc"), "Did you mean 'context'")
    assert_refused(custom(*renamed, "--answer-field", "gold"), "use one")


def test_scores_by_length(custom, evalsuite):
    """The prompts have 9, 19, 29 and 39 bytes, which are tokens here."""
    Path("mine.py").write_text(METRIC)
    flags = ("--plugin", "mine.py", "--metric", "bleu-of-mine", "--scaling", "native", "linear:factor=2")
    shutil.copy("boxes.jsonl", "passkey.jsonl")  # named as a task that has a table of its own
    rows = custom(*flags, "--length-bins", "9,29,64", "--data", "passkey.jsonl", "--json").rows
    for task in ("passkey", "overall"):
        found = {length: (row["n"], row["score"]) for (name, length), row in rows.items() if name == task}
        assert found == {None: (4, 37.5), 9: (1, 0), 29: (2, 37.5), 64: (1, 75)}
    assert evalsuite("report", "run").status == 0
    assert custom("--length-bins", "9,64", "--limit", 1, out="few").status == 0
    assert {(each["id"], each["length"]) for each in read_samples(Path("few"))} == {("0", 9), ("1", 64)}
    assert_refused(custom("--length-bins", "29", out="short"), "sample 3 has the length 39")

    write_rows(
        Path("sized.jsonl"),
        [r | {"n": 900 * (1 + i // 3)} for i, r in enumerate(read_rows(Path("boxes.jsonl")))],
    )
    for bins, lengths in (((), (900, 1800)), (("--length-bins", "1k", "2k"), (1024, 2048))):
        rows = custom(
            "--data", "sized.jsonl", "--fields", "length=n", *bins, "--json", out=f"n{len(bins)}"
        ).rows
        assert [rows["sized", length]["n"] for length in lengths] == [3, 1]


def test_a_folder_from_before_an_option_refuses_it_even_for_a_new_task(custom):
    assert custom("--limit", 1).status == 0
    for file in (Path("run/manifest.json"), *Path("run/declared").iterdir()):
        values = json.loads(file.read_text())
        protocol = values.get("settings", values)["models"]["model"]["protocol"]
        for key in ("system", "shots", "examples", "length_field", "length_bins"):
            del protocol[key]
        file.write_text(json.dumps(values))
    write_rows(Path("new.jsonl"), [row | {"n": 5} for row in read_rows(Path("boxes.jsonl"))])
    for flags in (("--system", "Hi"), ("--shots", 1), ("--length-bins", 64), ("--fields", "length=n")):
        assert_refused(custom("--data", "new.jsonl", *flags), "was null and is now")


def test_the_dropped_newline_is_named_where_it_matters(custom):
    Path("prompt.txt").write_text("{question}\n")
    flags, note = ("--prompts", "prompt.txt", "--chat-format", "none"), "The last newline of prompt.txt"
    shown = custom(*flags, "--show-prompt")
    assert prompts_in(shown) == ["<s>Q0?"]
    assert note in shown.out
    assert note not in custom(*flags, "--limit", 1).err
    [sample] = read_samples(Path("run"))
    emptied = custom(*flags, "--limit", 1, "--stop", sample["pred"], out="empty")
    assert f"every output of boxes is empty. {note}" in emptied.err
    Path("prompt.txt").write_text("{question}\n\n")
    shown = custom(*flags, "--show-prompt")
    assert prompts_in(shown) == ["<s>Q0?\n"]
    assert note not in shown.out
