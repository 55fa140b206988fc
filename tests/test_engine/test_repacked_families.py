"""The families that transformers lacks, by repacking a checkpoint of one that it has.

This confirms that the code follows our reading of their layouts, and cannot confirm the reading.
"""

import json
import re

import pytest
import torch

from engine import Engine, InputError
from tests.support.oracles import assert_logits_equal, engine_logits, hf_logits
from tests.support.tiny import CHATGLM, edited, random_ids, with_weights

IDS = random_ids(150)
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0}


def repacked(weights, fused_name, fuse, renames):
    for key in [key for key in weights if ".q_proj." in key]:
        parts = [weights.pop(key.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        weights[key.replace("self_attn.q_proj", fused_name)] = fuse(parts)
    pattern = "|".join(map(re.escape, renames))
    return {re.sub(pattern, lambda old: renames[old[0]], key): value for key, value in weights.items()}


def as_chatglm(source, target, **values):
    renames = {
        "model.embed_tokens": "transformer.embedding.word_embeddings",
        "model.norm": "transformer.encoder.final_layernorm",
        "model.layers": "transformer.encoder.layers",
        "lm_head": "transformer.output_layer",
        **{"self_attn.o_proj": "self_attention.dense", "gate_up_proj": "dense_h_to_4h"},
        "down_proj": "dense_4h_to_h",
    }
    buffer = {"transformer.rotary_pos_emb.inv_freq": torch.ones(6)}
    with_weights(
        source, target, lambda w: repacked(w, "self_attention.query_key_value", torch.cat, renames) | buffer
    )
    (target / "config.json").write_text(json.dumps(CHATGLM | values))
    return target


@pytest.mark.parametrize(
    ("ratio", "scales", "rope"),
    [
        (None, None, {}),
        (16, "positions", {"rope_type": "linear", "factor": 16.0}),
        (50, "base", {"rope_theta": 500_000.0}),
    ],
)
def test_chatglm(checkpoint, tmp_path, ratio, scales, rope):
    ours = as_chatglm(checkpoint("glm"), tmp_path / "ours", rope_ratio=ratio)
    theirs = edited(checkpoint("glm"), tmp_path / "theirs", rope_parameters=rope)
    assert_logits_equal(engine_logits(Engine(ours, rope_ratio=scales), IDS), hf_logits(theirs, IDS))


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"rope_ratio": 16}, "--rope-ratio positions"),
        ({"multi_query_attention": False}, "multi_query_attention"),
        ({"rmsnorm": False}, "rmsnorm"),
        ({"quantization_bit": 4}, "quantization_bit"),
        ({"pre_seq_len": 128}, "pre_seq_len"),
        ({"position_encoding_2d": True, "kv_channels": None}, "position_encoding_2d"),
    ],
)
def test_what_chatglm_refuses(tmp_path, values, cause):
    (tmp_path / "config.json").write_text(json.dumps(CHATGLM | values))
    with pytest.raises(InputError, match=cause):
        Engine(tmp_path)


def test_a_rope_ratio_is_of_no_use_elsewhere(checkpoint):
    with pytest.raises(InputError, match="has no rope_ratio"):
        Engine(checkpoint(), rope_ratio="base")


@pytest.mark.parametrize(
    ("rotary", "rope"),
    [
        (None, {}),
        ({"base": 300, "type": "origin"}, {"rope_theta": 300.0}),
        ({"base": 300, "type": "dynamic"}, DYNAMIC | {"factor": 1.0, "rope_theta": 300.0}),
        ({"base": 10_000, "type": "dynamic", "scaling_factor": 2.0}, DYNAMIC),
    ],
)
def test_internlm(checkpoint, tmp_path, rotary, rope):
    llama, drop = checkpoint(attention_bias=True), ["attention_bias", "rope_parameters"]
    ours = edited(llama, tmp_path / "ours", drop, model_type="internlm", bias=True, rotary=rotary)
    theirs = edited(llama, tmp_path / "theirs", rope_parameters=rope)
    assert_logits_equal(engine_logits(Engine(ours), IDS), hf_logits(theirs, IDS))


@pytest.mark.parametrize("bias", [False, True])
def test_internlm2(checkpoint, tmp_path, bias):
    def by_kv_head(parts):
        return torch.cat([part.chunk(2)[head] for head in range(2) for part in parts])

    renames = {"embed_tokens": "tok_embeddings", "lm_head": "output", "self_attn.o_proj": "attention.wo"}
    renames |= {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm"}
    renames |= {f"mlp.{name}_proj": f"feed_forward.w{n}" for n, name in enumerate(["gate", "down", "up"], 1)}
    llama = checkpoint(attention_bias=True) if bias else checkpoint()
    theirs = edited(llama, tmp_path / "theirs", ["rope_parameters"], rope_theta=1e6, rope_scaling=DYNAMIC)
    values = {"model_type": "internlm2", "bias": bias, "drop": ["attention_bias"]}
    ours = with_weights(
        theirs, tmp_path / "ours", lambda w: repacked(w, "attention.wqkv", by_kv_head, renames), **values
    )
    assert_logits_equal(engine_logits(Engine(ours), IDS), hf_logits(theirs, IDS))
