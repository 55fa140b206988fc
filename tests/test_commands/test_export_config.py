"""`longscore export-config`: transformers, on what it writes, must give the engine's results."""

import json
import math
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from engine import Engine, method
from engine.export_config import main
from tests.support.oracles import assert_logits_equal, engine_logits, hf_logits, hf_model
from tests.support.tiny import WINDOW, edited, random_ids, with_weights

IDS = random_ids(200)
ORIGINAL = "original_max_position_embeddings"
OLD = {"rope_parameters": None}  # with this, a config is spelled as before transformers 5
LINEAR = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 16}
DIVISORS = json.dumps([1 + pair / 4 for pair in range(12)])
ONLY = "--transformers-only"


@pytest.fixture
def export(capsys, tmp_path):
    def run(model, spec, *more, out=tmp_path / "out"):
        capsys.readouterr()
        status = main(["--model", str(model), "--scaling", spec, "--out", str(out), *more])
        return SimpleNamespace(status=status, err=capsys.readouterr().err, out=out)

    return run


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize(
    ("family", "values", "spec", "more"),
    [
        ("llama", {}, "linear:factor=3", []),
        ("llama", {}, "ntk:alpha=4", []),
        ("llama", {}, "theta:base=5e5+linear", []),
        ("llama", {}, "yarn", []),
        ("llama", {}, "yarn:factor=4,beta_fast=4,beta_slow=0.5,truncate=false,attention_factor=1.3", []),
        ("llama", {ORIGINAL: 16}, "ntk-by-parts:factor=4", []),
        ("llama", {}, "llama3:factor=4,original_len=32", []),
        ("llama", {}, f"longrope:factor=4,long_factor={DIVISORS},short_factor={DIVISORS}", []),
        ("llama", {}, "longrope:factor=4", [ONLY]),
        ("llama", {}, "mrrope:factor=4", [ONLY]),
        ("llama", {}, "dynamic-ntk:factor=2,original_len=48+ntk", [ONLY]),
        ("llama", LINEAR, "linear:factor=3", []),
        ("llama", LINEAR, "none", []),
        ("llama", LINEAR | {"max_sequence_length": 128}, "none+yarn:factor=4", []),
        ("llama", OLD | {"rope_theta": 500.0, "rope_scaling": LLAMA3}, "none+yarn:original_len=16", []),
        ("llama", OLD | {"rope_condense_ratio": 4}, "ntk", []),
        ("gpt_neox", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "ntk:alpha=4", []),
        ("gpt_neox", OLD | {"rotary_emb_base": 500, "rotary_pct": 0.5}, "ntk:alpha=4", []),
        ("gpt_neox", OLD, "yarn:factor=4", []),
        ("glm", {}, "yarn:factor=4", []),
        ("mistral", {}, "linear", []),
        ("phi3", {}, "longrope:factor=4,original_len=32", [ONLY]),
        ("gemma3_text", {}, "yarn:factor=4", []),
        ("gemma3_text", OLD | {"rope_local_base_freq": 50.0}, "linear+ntk", []),
        ("gemma3", {}, "linear:factor=8", []),
        ("gemma4", {}, "linear:factor=8+ntk", []),
        ("gemma4_text", OLD, "theta:base=500", []),
        ("olmo3", OLD | {"rope_theta": 5e5}, "yarn:factor=4", []),
        ("olmo3", OLD | {"rope_theta": 5e5}, "ntk", []),
        ("olmo3", {}, "linear", []),
        ("mistral3", {}, "none+yarn:factor=8,original_len=16", []),
        ("ministral3", {}, "none+linear", []),
        ("qwen3_vl", {}, "yarn:factor=4", []),
        ("granitemoehybrid", {}, "yarn:factor=4", []),
    ],
)
def test_transformers_gives_our_results(checkpoint, tmp_path, export, family, values, spec, more):
    source = edited(checkpoint(family), tmp_path / "source", **values)
    before, engine = contents(source), Engine(source)
    result = export(source, spec, *more)
    assert result.status == 0, result.err
    for ids in (IDS[:30], IDS):
        assert_logits_equal(hf_logits(result.out, ids), engine_logits(engine, ids, spec))
    ours = engine_logits(engine, IDS, spec)
    assert (ours - engine_logits(engine, IDS)).abs().max() > 0.02
    assert_logits_equal(engine_logits(Engine(result.out), IDS), ours)
    assert contents(source) == before


@pytest.mark.parametrize("family", ["mixtral", "mistral", "qwen2", "qwen3_moe", "llama"])
def test_a_config_that_leaves_out_the_head_dim(checkpoint, tmp_path, export, family):
    source = edited(checkpoint(family, head_dim=8), tmp_path / "source", drop=["head_dim"])
    ours = engine_logits(Engine(source), IDS, "yarn:factor=4")
    assert_logits_equal(hf_logits(export(source, "yarn:factor=4").out, IDS), ours)


@pytest.mark.parametrize(("more", "start"), [([], 40_960), (["--trained-length", "32768"], 32_768)])
def test_the_window_of_qwen3(checkpoint, tmp_path, export, more, start):
    source = edited(checkpoint("qwen3"), tmp_path / "source", max_position_embeddings=40_960)
    result = export(source, "yarn:factor=4", *more)
    assert json.loads((result.out / "config.json").read_text())["rope_parameters"][ORIGINAL] == start
    assert ("--trained-length 32768" in " ".join(result.err.split())) == (not more)


def test_weights_that_transformers_would_not_find(checkpoint, tmp_path, export):
    source = with_weights(checkpoint(), tmp_path / "source", lambda w: {f"module.{k}": w[k] for k in w})
    result = export(source, "yarn")
    assert (result.status, "unwrapped" in result.err, result.out.exists()) == (2, True, False)


def test_the_perplexity_under_another_trained_length(checkpoint, export):
    out = export(checkpoint(), "yarn:factor=4", "--trained-length", "40").out
    loss = hf_model(out)(torch.tensor([IDS]), labels=torch.tensor([IDS])).loss.item()
    [ours] = Engine(checkpoint(), trained_length=40).score([IDS], scaling="yarn:factor=4")
    assert math.exp(loss) == pytest.approx(ours.perplexity, rel=1e-5)
    assert Engine(out).tokenizer.fingerprint == Engine(checkpoint()).tokenizer.fingerprint


@pytest.mark.parametrize(
    ("spec", "length"), [("linear:factor=3", 3 * WINDOW), ("yarn:factor=4", 4 * WINDOW), ("none", WINDOW)]
)
def test_the_config_allows_the_longer_length(checkpoint, export, spec, length):
    config = json.loads((export(checkpoint(), spec).out / "config.json").read_text())
    assert config["max_position_embeddings"] == length


@pytest.mark.parametrize(
    ("family", "values", "spec", "cause"),
    [
        ("llama", {}, "self-extend", "no way to say self-extend"),
        ("llama", {}, "yarn+logn", "no way to say logn"),
        ("llama", {}, "dynamic-yarn", "no way to say dynamic-yarn"),
        *(
            ("llama", {}, name, f"no way to say {name}")
            for name in ("p-rope", "cope", "attention-temperature", "lampe", "ms-poe")
        ),
        ("llama", {}, "mrrope", "vLLM ignores longrope's attention_factor"),
        ("llama", {}, "yarn:factor=auto", "one number"),
        ("llama", {}, "yarn:beta_fast=0.5", "beta_fast"),
        ("llama", {}, "linear:factor=0.5", "below 1"),
        ("llama", {}, "ntk+yarn", "ramp"),
        ("llama", {}, "dynamic-ntk", "vLLM builds one table"),
        ("llama", {}, "longrope", "vLLM picks one"),
        ("llama", {}, "yran", "Did you mean 'yarn'"),
        ("llama", LINEAR, "yarn", "none+ in front"),
        ("llama", {"model_type": "internlm"}, "linear", "transformers has no internlm"),
        ("bloom", {}, "alibi-pi", "ALiBi"),
        ("phi3", {}, "yarn", "Phi-3"),
        ("gpt_oss", {}, "none+linear", "full-attention layers"),
        ("gemma4", {}, "yarn", "proportional RoPE takes only"),
        ("ministral3", {}, "none+yarn:original_len=32", "original_len=16"),
        ("gemma2", {}, "linear", "full-attention layers"),
        ("gemma3_text", {}, "yarn:truncate=false", "ignores truncate"),
        ("gemma3_text", {"layer_types": ["sliding_attention"] * 2}, "linear", "no full-attention layer"),
    ],
)
def test_what_a_config_cannot_say(checkpoint, tmp_path, export, family, values, spec, cause):
    result = export(edited(checkpoint(family), tmp_path / "source", **values), spec)
    assert (result.status, cause in result.err, result.out.exists()) == (2, True, False), result.err


def test_a_plugin_is_not_written_as_the_built_in_method_of_its_name(checkpoint, export):
    @method
    def mrrope(plan, ctx, *, factor=2.0):
        return plan

    result = export(checkpoint(), "mrrope", ONLY)
    assert (result.status, "is a plug-in" in result.err) == (2, True)


def test_only_the_weights_in_use_come_along(checkpoint, tmp_path, export):
    source = edited(checkpoint(shard_size="60KB"), tmp_path / "source")
    used = set(contents(source))
    (source / "pytorch_model.bin.index.json").write_text('{"weight_map": {"a": "pytorch_model-1.bin"}}')
    (source / "optimizer.pt").touch()
    assert set(contents(export(source, "yarn").out)) == used


def test_nothing_is_overwritten(checkpoint, tmp_path, export):
    source = edited(checkpoint(), tmp_path / "source")
    before = contents(source)
    for out in (source, source / "config.json"):
        result = export(source, "yarn", out=out)
        assert (result.status, "never overwritten" in result.err) == (2, True)
    assert export(source, "yarn", out=source / "config.json" / "below").status == 2
    (tmp_path / "empty").mkdir()
    out = export(source, "yarn", out=tmp_path / "empty").out
    assert [file.name for file in out.iterdir() if file.is_symlink()] == ["model.safetensors"]
    assert contents(source) == before


@pytest.mark.parametrize("out", ["cache/new", "link/new", "other/models--a--b/snapshots/new"])
def test_nothing_is_written_into_a_hub_cache(checkpoint, tmp_path, export, monkeypatch, out):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    (tmp_path / "link").symlink_to(tmp_path / "cache")
    result = export(checkpoint(), "yarn", out=tmp_path / out)
    assert (result.status, "hub's cache" in result.err) == (2, True)


def test_help_does_not_wait_for_torch():
    command = [sys.executable, "-X", "importtime", "-m", "engine.export_config", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--scaling" in done.stdout
    assert "evalsuite.terminal" in done.stderr
    assert " torch\n" not in done.stderr
