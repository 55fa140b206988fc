"""A message names a setting as the user gave it, and suggests only a name that was nearly typed."""

import random
import re

import pytest

from engine import InputError
from engine.eval import evaluate as call
from engine.eval.settings import Settings, known_settings
from engine.eval.wording import Wording
from engine.methods.plugins import all_methods
from evalsuite.near_misses import closest
from evalsuite.settings import flag
from evalsuite.suites import SUITES
from tests.support.files import assert_refused

KNOWN = {
    "flags": [flag(key) for each in known_settings() for key in each.keys],
    "keys": [key for each in known_settings() for key in each.keys],
    "methods": list(all_methods()),
    "suites": list(SUITES),
    "tasks": [task for suite in SUITES.values() for task in suite.known_tasks],
}
NEAR = {
    "flags": """--limt=--limit --lenghts=--lengths --length=--lengths --models=--model --suit=--suite
    --max_length=--max-length --max-len=--max-length --max-tokens=--max-new-tokens --dryrun=--dry-run
    --tokeniser=--tokenizer --worker=--workers --repitition-penality=--repetition-penalty""",
    "keys": "task=tasks scale_ing=scaling outt=out dtpye=dtype limit_memory=memory_limit DEVISE=device",
    "methods": """yran=yarn nkt=ntk snap-kv=snapkv snap=snapkv h20=h2o selfextend=self-extend stream=streaming
    ntk-dynamic=dynamic-ntk liner=linear re-rope=rerope""",
    "suites": """longbnech=longbench perplexty=perplexity passkeys=passkey rular=ruler m4el=m4le
    infinitbench=infinitebench longbench2=longbench longbenchv2=longbench-v2""",
    "tasks": "hotpot=hotpotqa qaspr=qasper narrative_qa=narrativeqa govreport=gov_report terc=trec",
}
UNRELATED = {
    "flags": """--batch-size --verbose --temp --gpu --lr --num-samples --min-length --epochs --debug
    --quantize --log-level --output-format --tap --cache-dir --port --learning-rate""",
    "keys": "sweep batch_size name layers heads threads precision notes description title tags",
    "methods": "pi abf nope lora mamba sliding dense random-drop longlora flash mine sparse baseline full",
    "suites": "mmlu needle niah gsm8k lambada scrolls helmet nolima loogle humaneval hellaswag code test all",
    "tasks": "squad summarization retrieval coding translation math_word easy chat",
}


@pytest.mark.parametrize("kind", KNOWN)
def test_only_a_near_miss_gets_a_suggestion(kind):
    near = dict(pair.split("=") for pair in NEAR[kind].split())
    assert {typed: closest(typed, KNOWN[kind]) for typed in near} == {
        typed: f" Did you mean '{meant}'?" for typed, meant in near.items()
    }
    assert {typed: found for typed in UNRELATED[kind].split() if (found := closest(typed, KNOWN[kind]))} == {}


@pytest.mark.parametrize(
    "pair",
    ["temperature template", "top stop", "draws data", "endpoint plugin", "system stem", "shots shard"],
)
def test_names_that_only_look_alike(pair):
    one, other = map(flag, pair.split())
    assert closest(one, [other]) == closest(other, [one]) == ""


def test_any_swap_of_neighbours_is_recognised():
    draw = random.Random(0)
    for name in {name for names in KNOWN.values() for name in names}:
        at = draw.randrange(len(name) - 1)
        assert name in closest(name[:at] + name[at + 1] + name[at] + name[at + 2 :], [name])


def test_each_command_suggests_its_own_flags(evaluate, evalsuite):
    assert_refused(evalsuite("score", "run", "--lenghts", "1k"), "Did you mean '--lengths'?")
    assert "Did you mean" not in evalsuite("score", "run", "--sed", "1").err
    assert "Did you mean" not in evaluate("--temperance", "1").err
    assert_refused(evaluate("--top_p", "1"), "arguments: --top_p 1. Did you mean '--top-p'?")


MISTAKES = [
    ({"limit": 0}, "limit"),
    ({"dtype": "int8"}, "dtype"),
    ({"stride": 4}, "stride"),
    ({"suite": "perplexity", "stride": 4, "last_tokens": 4}, "last_tokens"),
    ({"suite": "perplexity", "lengths": 50, "stride": 60}, "stride"),
    ({"suite": "custom"}, "suite"),
    ({"scaling": "yarn", "alpha": 2}, "alpha"),
    ({"shard": "1/2"}, "shard"),
    ({"method": "yarn", "suite": "perplexity", "settle": 5}, "method"),
    ({"suite": "longbench", "max_length": 1}, "max_length"),
]


@pytest.mark.parametrize(("values", "blamed"), MISTAKES)
def test_an_error_names_a_setting_as_it_was_given(values, blamed, evaluate, checkpoint, tmp_path):
    typed = evaluate(*(text for key, value in values.items() for text in (flag(key), value)))
    assert_refused(typed, flag(blamed))
    assert "`" not in typed.err

    (tmp_path / "grid.toml").write_text("".join(f"{key} = {value!r}\n" for key, value in values.items()))
    from_file = evaluate("--config", tmp_path / "grid.toml")
    assert_refused(from_file, "grid.toml", blamed)
    assert not set(map(flag, values)) & set(re.findall(r"--[\w-]+", from_file.err))

    with pytest.raises(InputError, match=blamed) as raised:
        call(model=checkpoint(), **values)
    assert "--" not in str(raised.value)


def test_a_typed_flag_is_named_beside_a_key_of_the_file(evaluate, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "grid.toml").write_text("stride = 3\n[suite.perplexity]\nlast_tokens = 4\n")
    assert evaluate("--config", "grid.toml", "--stride", "4").err == (
        "error: --stride and `last_tokens` choose the scored tokens in two ways; use one "
        "(grid.toml sets `last_tokens`)\n"
    )


def test_so_does_a_warning(evaluate, checkpoint, tmp_path, caplog):
    (tmp_path / "grid.toml").write_text("seed = 3\nsuite = 'perplexity'\nlengths = 50\nshow_prompt = true")
    err = evaluate("--config", tmp_path / "grid.toml").err
    assert re.fullmatch(r"warning: `seed` has no effect .*grid.toml sets `seed`\.\)\n", err)
    caplog.clear()
    call(model=checkpoint(), seed=3, suite="perplexity", lengths=50, show_prompt=True)
    assert caplog.messages == ["`seed` has no effect on perplexity, whose samples are taken in order."]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"limt": 3}, r"unknown keyword 'limt'\. Did you mean 'limit'\?"),
        ({"batch_size": 3}, r"unknown keyword 'batch_size'\.$"),
        ({"pair": [("a/b", "yarn")]}, "a list of dicts"),
        ({"pair": [{"scaling": "yarn", "limit": 2}]}, "pair 1: the key 'limit' does not belong here"),
        ({"suite": {"passkey": {"limit": -1}}}, "suite passkey: limit must be"),
        ({"scaling": {"native", "yarn"}}, "not a set"),
        ({"scaling": [lambda plan, ctx: plan]}, "is no method"),
        ({"metric": lambda output, answers: 1}, "is no metric.*@metric"),
        ({"scaling": []}, "must be a value"),
        ({"eager": 1}, "true or false"),
    ],
)
def test_a_bad_keyword_is_refused(keywords, message):
    with pytest.raises(InputError, match=message):
        call(**keywords)


def test_commands_and_paths_are_not_respelled():
    text = "run `longscore report --suite x` on hub/models--a--b or '--x'"
    assert Wording(in_python=True, settings=Settings())(text) == text
