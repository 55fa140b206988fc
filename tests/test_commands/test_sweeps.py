"""One command or one file: models, methods, parameters, suites and lengths."""

import json
from unittest import mock

import pytest

from benches.synthetic import LLAMA_8B
from engine import InputError, api
from engine.eval.flags import read_flags
from engine.eval.sweep import plan_sweep
from engine.model.checkpoint import Checkpoint
from engine.runtime.core import EngineCore
from tests.support.files import assert_refused, read_samples
from tests.support.plugins import write_plugin

SMALL = ("--suite", "perplexity", "--lengths", "50,100", "--limit", "2")


def arms(result):
    return list(dict.fromkeys((row["model"], row["scaling"]) for row in result.results))


def test_the_whole_product_loads_each_model_once(evaluate, checkpoint, tmp_path):
    models = [str(checkpoint()), str(checkpoint("gpt_neox"))]
    flags = ("--model", *models, "--scaling", "linear", "yarn", "--factor", "2", "4", "--out", tmp_path)
    with mock.patch.object(api, "load_decoder", wraps=api.load_decoder) as load:
        result = evaluate(
            *flags, "--suite", "perplexity", "passkey", "--lengths", "300,400", "--limit", "1", "--json"
        )
    assert load.call_count == 2
    methods = [f"{name}:factor={factor}" for name in ("linear", "yarn") for factor in (2, 4)]
    assert arms(result) == [(model, method) for model in models for method in methods]
    for suite in ("perplexity", "passkey"):
        samples = read_samples(tmp_path / suite)
        assert (len(samples), len({sample["key"] for sample in samples})) == (16, 2)


def test_a_file_with_pairs_and_a_table_for_each_suite(evaluate, checkpoint, tmp_path):
    llama, neox = str(checkpoint()), str(checkpoint("gpt_neox"))
    text = f"""\ufeff
limit = 1
[suite.perplexity]
lengths = [50, "1k"]
[[pair]]
scaling = ["native", "ntk"]
alpha = [2, 3]
[[pair]]
model = "{neox}"
name = "tuned"
scaling = "linear"
"""
    (tmp_path / "grid.toml").write_text(text, encoding="utf-8", newline="\r\n")
    result = evaluate("--config", tmp_path / "grid.toml", "--model", llama, "--limit", "2", "--json")
    assert arms(result) == [
        (llama, "native"),
        (llama, "ntk:alpha=2"),
        (llama, "ntk:alpha=3"),
        ("tuned", "linear"),
    ]
    assert {(row["length"], row["n"]) for row in result.results} == {(50, 2), (1024, 2)}


def test_pairs_as_flags(evaluate, checkpoint):
    llama, neox = str(checkpoint()), str(checkpoint("gpt_neox"))
    result = evaluate(*SMALL, "--model", llama, "--pair", neox, "yarn", "rerope", "--json")
    assert arms(result) == [(llama, "native"), (neox, "yarn"), (neox, "rerope")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("limt = 3", "unknown key 'limt'. Did you mean"),
        ("[[pair]]\nscaling = 'ntk'\nlimit = 3", "pair 1: the key 'limit' does not belong here"),
        ("[suite.perplexity]\nstrid = 3", "suite perplexity: unknown key 'strid'"),
        ("[sweep]\nlimit = 3", "unknown key 'sweep'"),
        ("limit = 0", "above 0"),
        ("limit = [1, 2]", "takes one value"),
        ("json = 'yes'", "true or false"),
        ("limit: 3", "is not TOML"),
    ],
)
def test_a_bad_file_is_refused(evaluate, tmp_path, text, cause):
    (tmp_path / "grid.toml").write_text(text)
    assert_refused(evaluate("--config", tmp_path / "grid.toml"), "grid.toml", cause)


def test_a_dry_run_counts_what_is_missing_and_writes_nothing(evaluate, tmp_path):
    flags = (*SMALL, "--out", tmp_path / "run", "--json")
    assert json.loads(evaluate(*flags, "--dry-run").out)["total"]["prompt_tokens"] == 300
    assert not (tmp_path / "run").exists()
    evaluate(*flags, "--limit", "1")
    native, rerope = json.loads(evaluate(*flags, "--dry-run", "--scaling", "native", "rerope").out)["dry_run"]
    assert [(row["done"], row["missing"], row["prompt_tokens"]) for row in (native, rerope)] == [
        (2, 2, 150),
        (0, 4, 300),
    ]
    assert rerope["cache_bytes"] == 1.5 * native["cache_bytes"]
    assert rerope["memory_bytes"] > native["memory_bytes"] > native["cache_bytes"]
    assert 0 < native["least_seconds"] < rerope["least_seconds"]


def test_a_dry_run_gives_the_cache_that_a_run_takes_layer_by_layer(evaluate, tmp_path, monkeypatch):
    def planned():
        return json.loads(evaluate(*flags, "--dry-run", "--json").out)["dry_run"][0]

    flags = ("--suite", "perplexity", "--lengths", "2k", "--limit", "1", "--chunk-size", "256")
    monkeypatch.setattr("engine.eval.estimate._measured_rate", lambda *_: 1e9)  # its run needs room too
    whole = planned()
    needed = whole["memory_bytes"] - api.Engine(whole["model"])._core.memory.weight_bytes
    with mock.patch.object(EngineCore, "room", return_value=needed - 1):
        by_layer = planned()
        assert evaluate(*flags, "--out", tmp_path).status == 0
    assert read_samples(tmp_path)[0]["cache_bytes"] == by_layer["cache_bytes"] < whole["cache_bytes"]
    assert by_layer["memory_bytes"] < whole["memory_bytes"]


def test_a_sliding_window_is_timed_by_the_keys_in_it(evaluate, checkpoint, monkeypatch):
    def seconds(window):
        model = checkpoint("mistral", sliding_window=window)
        flags = ("--suite", "perplexity", "--lengths", "4000", "--limit", "1", "--dry-run", "--json")
        return json.loads(evaluate("--model", model, *flags).out)["total"]["least_seconds"]

    monkeypatch.setattr("engine.eval.estimate._measured_rate", lambda *_: 1)
    config = Checkpoint(checkpoint("mistral")).config
    hidden_pairs = sum(max(i + 1 - 100, 0) for i in range(4000))
    for_a_pair = 2 * len(config.layers) * config.attention.heads * config.attention.head_dim
    assert seconds(None) - seconds(100) == pytest.approx(hidden_pairs * for_a_pair, rel=1e-3)


def test_a_card_is_planned_from_the_config_alone(evaluate, tmp_path):
    def plan(*flags, **changes):
        config = LLAMA_8B | {"model_type": "llama", "dtype": "bfloat16"} | changes
        (tmp_path / "config.json").write_text(json.dumps(config))
        out = evaluate("--model", tmp_path, "--dry-run", "--card", "80GiB", "--json", *flags).out
        return {(row["length"], row["work"]): row for row in json.loads(out)["plan"]}

    rows = plan("--lengths", "128k,1m")
    assert rows[2**17, "generation"]["weight_bytes"] == pytest.approx(2 * 8.03e9, rel=1e-3)
    assert 16 < rows[2**17, "generation"]["working_bytes"] / 2**30 < 21
    assert [(row["fits"], row["by_layer"], row["smallest_tp"]) for row in rows.values()] == [
        *((True, False, 1), (True, False, 1), (False, False, 4), (True, True, 1))
    ]
    # It would take more ranks than there are KV heads, among which `quest` cannot be split.
    rows = plan("--lengths", "8m", "--scaling", "quest")
    assert {row["smallest_tp"] for row in rows.values()} == {None}
    large = {
        "hidden_size": 8192,
        "intermediate_size": 28_672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
    }
    assert [plan("--tp", tp, **large)[2**17, "generation"]["fits"] for tp in (2, 4)] == [False, True]


@pytest.mark.parametrize("family", ["gpt_neox", "bloom", "mpt", "gemma2", "qwen3", "glm4", "mixtral"])
def test_every_kind_of_layer_can_be_estimated(evaluate, checkpoint, family):
    result = evaluate("--model", checkpoint(family), *SMALL, "--dry-run", "--json")
    assert json.loads(result.out)["total"]["least_seconds"] > 0


def test_a_pair_may_keep_to_some_suites(evaluate, checkpoint, tmp_path):
    pairs = {"perplexity": checkpoint(), "passkey": checkpoint("gpt_neox")}
    text = "".join(
        f"[[pair]]\nmodel = '{model}'\nscaling = 'ntk'\nsuite = '{suite}'\n" for suite, model in pairs.items()
    )
    flags = (
        "--config",
        tmp_path / "grid.toml",
        "--model",
        checkpoint("bloom"),
        "--lengths",
        "300",
        "--limit",
        "1",
        "--json",
    )
    (tmp_path / "grid.toml").write_text(f"suite = {list(pairs)}\n{text}")
    found = {(row["suite"], row["model"]) for row in evaluate(*flags).results if row["scaling"] == "ntk"}
    assert found == {(suite, str(model)) for suite, model in pairs.items()}
    (tmp_path / "grid.toml").write_text(text)
    assert_refused(evaluate(*flags), "a pair names the suite passkey")


def test_a_card_is_planned_for_the_lengths_that_each_model_runs(evaluate, checkpoint, tmp_path):
    tables = "[suite.perplexity]\nlengths = '1k'\n[suite.passkey]\nlengths = '2k'\n"
    (tmp_path / "grid.toml").write_text(
        f"{tables}[[pair]]\nscaling = 'ntk'\nsuite = 'passkey'\nname = 'a'\n[[pair]]\nscaling = 'ntk'\n"
    )
    out = evaluate("--config", tmp_path / "grid.toml", "--dry-run", "--card", "1GiB", "--json").out
    found = {(row["model"] == "a", row["length"]) for row in json.loads(out)["plan"]}
    assert found == {(True, 2048), (False, 1024), (False, 2048)}


def test_a_model_is_described_once_for_all_its_suites(evaluate):
    err = evaluate("--suite", "perplexity", "passkey", "--lengths", "300", "--limit", "1").err
    labels = [line.split()[0] for line in err.splitlines()[:7]]
    assert labels == ["model", "engine", "methods", "samples", "protocol", "samples", "protocol"]


def planned(*flags):
    return plan_sweep(read_flags([str(flag) for flag in flags], "eval"))


def test_typed_flags_hold_over_a_pair(tmp_path):
    (tmp_path / "grid.toml").write_text(
        "[[pair]]\nmodel = 'a/b'\nscaling = 'ntk'\nalpha = [2, 4]\ndtype = 'bfloat16'"
    )
    [spec] = planned("--config", tmp_path / "grid.toml", "--alpha", "8", "--dtype", "float32").models
    assert (spec.name, spec.methods, spec.settings["dtype"]) == ("a/b", ["ntk:alpha=8"], "float32")
    with pytest.raises(InputError, match="needs a --model"):
        planned("--config", tmp_path / "grid.toml", "--scaling", "yarn")


def test_a_repeated_list_flag_adds_to_the_list():
    flags = "--suite perplexity --data a --data b --lengths 2k --lengths 8k --scaling ntk --alpha 2 --alpha 3"
    sweep = planned(*flags.split())
    [[suite]] = sweep.suites
    assert (suite.options.data, suite.lengths) == (["a", "b"], [2048, 8192])
    assert sweep.models[0].methods == ["ntk:alpha=2", "ntk:alpha=3"]


def test_a_sweep_past_the_limits_is_refused_before_it_is_expanded(evaluate):
    def values(count):
        return ",".join(str(n + 2) for n in range(count))

    grid = ("--scaling", "yarn", "--factor", values(1000), "--beta-fast", values(1000))
    assert_refused(evaluate(*grid, "--original-len", values(1000)), "1,000,000,000 methods", "limit is 3,000")
    many = ("--model", *(f"org/m{n}" for n in range(500)), "--adapter", *(f"org/a{n}" for n in range(500)))
    assert_refused(evaluate(*many, "--suite", "passkey", "perplexity"), "500,000 comb", "limit is 100,000")


def test_a_flag_multiplies_only_the_methods_that_take_it():
    values = [n + 2 for n in range(300)]
    flags = ("--alpha", *values, "--factor", *values, "--base", *values)
    [spec] = planned("--scaling", "native", "ntk", "linear", "theta", *flags).models
    assert len(spec.methods) == 901


def test_a_window_is_not_set_on_the_truncating_baseline():
    [spec] = planned("--scaling", "truncate", "self-extend", "--window", "512").models
    assert spec.methods == ["truncate", "self-extend:window=512"]


def test_a_task_that_no_suite_knows_goes_to_the_one_with_files():
    suites = planned("--suite", "passkey", "built", "--tasks", "passkey,Mine").suites
    assert [suite.tasks for [suite] in suites] == [["passkey"], ["mine"]]


def test_a_plugin_parameter_that_is_also_a_flag_is_set_in_its_spec(tmp_path):
    plugin = write_plugin(tmp_path, "@method\ndef dilated(plan, ctx, *, stride: int = 2):\n    return plan\n")
    flags = ("--plugin", plugin, "--suite", "perplexity", "--stride", "4", "--scaling")
    assert planned(*flags, "dilated:stride=3").models[0].methods == ["dilated:stride=3"]
    with pytest.raises(InputError, match="--stride is not the stride of dilated"):
        planned(*flags, "dilated")


def test_flags_that_would_do_nothing_are_named(evaluate, caplog):
    assert_refused(evaluate("--out", ""), "--out", "is empty")
    planned("--suite", "perplexity", "passkey", "--seed", "3")
    assert not caplog.text
    planned("--suite", "perplexity", "--seed", "3")
    assert "--seed has no effect on perplexity" in caplog.text


def test_the_tasks_are_listed(evaluate):
    assert evaluate("--list-tasks", "--suite", "mrcr").out == "mrcr: 2needle, 4needle, 8needle\n"


def test_a_preview_may_be_of_a_run_on_another_machine(evaluate, tmp_path):
    flags = ("--suite", "passkey", "--lengths", "300", "--limit", "1")
    evaluate(*flags, "--out", tmp_path, "--dtype", "bfloat16")
    assert json.loads(evaluate(*flags, "--out", tmp_path, "--dry-run", "--json").out)["total"]["done"] == 1
    assert_refused(evaluate(*flags, "--out", tmp_path, "--dry-run", "--dtype", "float32"), "dtype was")
    flags += ("--memory-limit", "1MiB")
    assert_refused(evaluate(*flags), "The longest that fits")
    assert "would be refused" in evaluate(*flags, "--dry-run").err
    assert "pass key" in evaluate(*flags, "--show-prompt").out
