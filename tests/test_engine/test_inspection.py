"""Attention statistics, likeliest ids and position maps, against transformers and dense float64 masks."""

import math
from dataclasses import replace
from itertools import product
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import Engine, Generate, InputError, Score, load_plugin
from engine.methods.plugins import SOURCES
from engine.methods.registry import METHODS
from engine.runtime.inspection import probe
from engine.runtime.memory import MemoryPlanner
from tests.support import masked, sparse
from tests.support.backends import needs_stand_ins
from tests.support.cores import core_of, pre_emptions_and_wrong_drafts
from tests.support.masked import MaskedModel
from tests.support.oracles import hf_logits, hf_model
from tests.support.plugins import TOP_K, write_plugin
from tests.support.tiny import BOS, SMALL_GEMMA4, WINDOW, random_ids
from tests.test_engine.test_compression import (
    BOUNDARY,
    IDS,
    POSITIONS,
    RULES,
    SLOPES,
    kept_by,
    last,
    received,
)

ROWS = (0, 2, 4, 37, 128, 255, 256, BOUNDARY - 1, BOUNDARY, 299, len(IDS) - 2)
FIELDS = ("entropy", "sink_mass", "learned_sink_mass", "mass_by_distance", "keys_read")
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def few_keys_at_once_and_no_lasting_plugins():
    with mock.patch.object(probe, "_KEYS_AT_ONCE", 200), mock.patch.dict(METHODS), mock.patch.dict(SOURCES):
        yield


def measured(folder, spec="native", ids=IDS, rows=ROWS, request=None, **settings):
    engine = Engine(folder, **{"chunk_size": 100, "dtype": "float32"} | settings)
    [(_, result)] = engine.run([Score(ids, scaling=spec, attention_at=rows, **request or {})])
    return result


def assert_statistics(stats, by_layer, tolerance=2e-4):
    """`by_layer` has each attention layer's weights, [heads, queries, keys]."""
    weights = torch.stack(list(by_layer)).double()[:, :, stats.tokens]
    rest = (1 - weights.sum(-1, keepdim=True)).clamp(min=0)
    entropy = torch.distributions.Categorical(probs=torch.cat([weights, rest], -1)).entropy()
    by_distance = torch.zeros(stats.mass_by_distance.shape, dtype=torch.float64)
    for row, i in enumerate(stats.tokens):
        for j in range(4, i + 1):
            by_distance[:, :, row, (i - j).bit_length()] += weights[:, :, row, j]
    read = (weights[:, :, -1] > 0).double().mean(1)
    wanted = entropy, weights[..., :4].sum(-1), rest[..., 0], by_distance, read
    for name, values in zip(FIELDS, wanted, strict=True):
        np.testing.assert_allclose(getattr(stats, name), values, atol=tolerance, err_msg=name)


def assert_same_statistics(one, other, tolerance=2e-4):
    for name in FIELDS:
        np.testing.assert_allclose(getattr(one, name), getattr(other, name), atol=tolerance, err_msg=name)


@torch.no_grad()
def hf_weights(folder, ids):
    found = hf_model(folder)(torch.tensor([ids]), output_attentions=True).attentions
    return [layer[0] for layer in found if layer is not None]


@pytest.mark.parametrize(
    ("family", "values"),
    [
        *((family, {}) for family in ("llama", "gemma2", "gpt_oss", "qwen3_5_text")),
        *(pytest.param(family, {}, marks=slow) for family in ("bloom", "smollm3", "ministral3", "gpt_neox")),
        pytest.param("gemma4_text", SMALL_GEMMA4, marks=slow),
    ],
)
def test_the_statistics_are_those_of_transformers_weights(checkpoint, family, values):
    folder = checkpoint(family, **values)
    stats = measured(folder, request={"last": 3}).attention
    weights = hf_weights(folder, IDS)
    if family == "bloom":  # float32 rounds the weights of its far keys to 0, though they are read
        weights = [layer.double() + 1e-30 * torch.ones_like(layer).tril() for layer in weights]
    assert_statistics(stats, weights)
    assert stats.layers == ((1,) if family == "qwen3_5_text" else tuple(range(len(weights))))


@pytest.mark.parametrize("spec", list(POSITIONS)[1:])
def test_bands_and_slopes(checkpoint, spec):
    _, layers = MaskedModel(checkpoint(), POSITIONS[spec]).run(IDS)
    assert_statistics(measured(checkpoint(), spec).attention, (x.weights.flatten(0, 1) for x in layers))


def weights_under(model, mask_of, ids=IDS):
    """Each layer's weights, where `mask_of(layer)` says which keys each query reads."""

    def change(index, x):
        x.weights = model.softmax(index, x.scores.masked_fill(~mask_of(index, x), -math.inf))
        x.out = x.weights @ x.v[:, None]

    return [x.weights.flatten(0, 1) for x in model.run(ids, change)[1]]


def test_keys_keep_their_tokens_when_the_pages_before_them_are_freed(checkpoint):
    ids, i = random_ids(700), torch.arange(700)
    model = MaskedModel(checkpoint(), masked.Positions(near=21, far_q=lambda i: i.clamp(max=26), far_k=abs))
    is_seen = (i < 6) | (i[:, None] - i <= 20)
    wanted = weights_under(model, lambda *_: is_seen, ids)
    stats = measured(checkpoint(), "streaming:sinks=6,recent=20", ids, (9, 300, 540, 698)).attention
    assert_statistics(stats, wanted)


SPARSE = {
    "block-top-k:density=0.4": (sparse.block_top_k(0.4), None),
    "duo-attention:gates=[[0.1,0.9],[0.8,0.2]],sinks=8,recent=50": sparse.streaming_heads(
        {(0, 0), (1, 1)}, 8, 50
    ),
    "oracle-top-k:tokens=20": sparse.top_keys(20),
    "quest:tokens=64,dense_layers=1": (None, sparse.quest(64, 16, 1)),
    "snapkv:keep=0.2,window=32,adaptive=true": (None, None),
    "snapkv:keep=0.2,window=32,adaptive=true+quest:tokens=48,dense_layers=0": (None, sparse.quest(48, 16)),
}


def context_of(model):
    return model.run(IDS[:BOUNDARY])[1]


def sparse_weights(folder, spec):
    model = MaskedModel(folder)
    kept = kept_by(RULES["snapkv:window=32"], model, context_of(model), True) if "snapkv" in spec else None
    masks = sparse.run(model, IDS, BOUNDARY, *SPARSE[spec], kept).masks
    return weights_under(model, lambda index, x: masks[index])


@pytest.mark.parametrize("spec", SPARSE)
def test_eviction_and_sparse_attention(checkpoint, spec):
    stats = measured(checkpoint(), spec, request={"context_len": BOUNDARY}).attention
    assert_statistics(stats, sparse_weights(checkpoint(), spec))


@slow
@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize("spec", ["block-top-k:density=0.4", *list(SPARSE)[-2:]])
def test_on_other_backends(checkpoint, backend, spec):
    result = measured(checkpoint(), spec, request={"context_len": BOUNDARY}, backend=backend, chunk_size=300)
    assert_statistics(result.attention, sparse_weights(checkpoint(), spec))


@slow
@needs_stand_ins
def test_where_a_library_runs_the_attention(checkpoint, libraries):
    stats = measured(checkpoint(), backend="flash", dtype="float16", chunk_size=300).attention
    assert libraries
    assert_statistics(stats, hf_weights(checkpoint(), IDS), 0.03)


@slow
def test_on_two_ranks(checkpoint):
    spec = list(SPARSE)[-1]
    stats = measured(checkpoint(), spec, request={"context_len": BOUNDARY}, tp=2).attention
    assert_statistics(stats, sparse_weights(checkpoint(), spec))


@pytest.mark.parametrize("spec", ["h2o:keep=0.2,recent=5,every=1", "kivi:bits=4,group=8,residual=16"])
def test_entries_that_go_on_changing(checkpoint, spec):
    model = MaskedModel(checkpoint())
    _, layers = model.run(IDS)
    settings = {"codec": masked.kivi(4, 8, 16)}
    if spec.startswith("h2o"):
        kept = kept_by((lambda m, n, x: received(x).tolist(), last(5)), model, context_of(model))
        settings = {"kept": kept, "cuts": mock.Mock(every=1, normalize=False, recent=5)}
    model.compressed(IDS, BOUNDARY, **settings)
    for layer, kv_head, held, weights in model.later_weights:
        layers[layer].weights[kv_head, :, held[-1]] = 0
        layers[layer].weights[kv_head, :, held[-1], held] = weights
    stats = measured(checkpoint(), spec, request={"context_len": BOUNDARY}).attention
    assert_statistics(stats, (x.weights.flatten(0, 1) for x in layers), 2e-3)


GATED = """
@method
def gated(plan, ctx):
    gates = torch.ones(ctx.heads, 1, 1)
    def attend(x):
        x.state.setdefault("calls", torch.zeros(())).add_(1)
        return gates * (x.softmax(x.scores()) @ x.v)
    return replace(plan, attend=attend)

@method
def rounded(plan, ctx):
    return replace(plan, attend=lambda x: x.softmax(x.scores()) @ x.v.round())
"""


def test_a_methods_own_attention_function(checkpoint, tmp_path, caplog):
    load_plugin(write_plugin(tmp_path, TOP_K + GATED))
    wanted = weights_under(MaskedModel(checkpoint()), lambda _, x: x.scores >= x.scores.topk(8)[0][..., -1:])
    result = measured(checkpoint(), "top-k")
    assert_statistics(result.attention, wanted)
    assert result.values == pytest.approx(measured(checkpoint(), "top-k", rows=()).values, abs=1e-5)
    with_sinks = checkpoint("gpt_oss")
    assert_statistics(measured(with_sinks, "gated").attention, hf_weights(with_sinks, IDS))
    assert not caplog.text
    assert np.isnan(measured(checkpoint(), "rounded").attention.entropy).all()
    assert "cannot be measured" in caplog.text


def test_truncate_is_measured_in_the_piece_that_scores_the_next_token(checkpoint):
    ids = [BOS, *random_ids(149)]
    stats = measured(checkpoint(), "truncate", ids, (10, 63, 140)).attention
    for column, (start, end) in enumerate([(1, 64), (33, 96), (87, 150)]):
        row = stats.tokens[column] - start + 1
        alone = measured(checkpoint(), ids=[BOS, *ids[start:end]], rows=[row]).attention
        np.testing.assert_allclose(stats.entropy[..., column], alone.entropy[..., 0], atol=1e-4)
    assert np.flatnonzero(stats.keys_read[0]).tolist() == [0, *range(87, 141)]
    cut = measured(checkpoint(), "truncate", ids, (10, 70, 145), {"context_len": 140}).attention
    assert np.isnan(cut.entropy).all(axis=(0, 1)).tolist() == [False, True, False]
    assert np.flatnonzero(cut.keys_read[1]).tolist() == [*range(27), *range(113, 146)]


@settings(max_examples=2)
@given(st.sets(st.integers(0, 328), min_size=1, max_size=4), st.integers(120, 400))
def test_chunks_company_and_pre_emption_change_nothing(checkpoint, rows, chunk_size):
    ids = random_ids(330)
    specs = ["native", "snapkv:keep=0.3", "snapkv:keep=0.3+quest:tokens=32,dense_layers=0", "kivi"]
    requests = [Score(ids, last=40, scaling=s, attention_at=sorted(rows), top_log_probs=2) for s in specs]
    others = [replace(each, attention_at=(), top_log_probs=0) for each in requests]
    others += [Generate(ids[:320], max_new_tokens=5, scaling=spec) for spec in specs[:2]]
    alone = core_of(checkpoint(), chunk_size=1024)
    wanted = [next(alone.run([each]))[1] for each in requests]
    with pre_emptions_and_wrong_drafts():
        found = dict(core_of(checkpoint(), chunk_size=chunk_size).run(others + requests))
    for index, result in enumerate(wanted):
        together, plain = found[len(others) + index], found[index]
        assert_same_statistics(together.attention, result.attention, 5e-3)
        assert together.values == pytest.approx(plain.values, abs=5e-3)
        assert list(map(len, together.top_log_probs)) == [2] * 40
        assert (plain.attention, plain.top_log_probs) == (None, ())


def test_a_score_that_goes_layer_by_layer(checkpoint):
    with mock.patch.object(MemoryPlanner, "must_run_layerwise", return_value=True):
        result = measured(checkpoint(), request={"last": 150, "top_log_probs": 1})
    assert_statistics(result.attention, hf_weights(checkpoint(), IDS))
    best = hf_logits(checkpoint(), IDS)[-150:].argmax(1).tolist()
    assert [id for row in result.top_log_probs for id in row] == best


@pytest.mark.parametrize("more", [{}, {"baseline": "linear:factor=4"}])
def test_the_likeliest_ids_are_those_of_transformers(checkpoint, more):
    folder = checkpoint("gemma2")  # it caps its logits
    result = measured(folder, rows=[5], request={"top_log_probs": 3, "context_len": 90} | more)
    wanted = hf_logits(folder, IDS)[89:].log_softmax(1)
    found = torch.tensor([list(row.values()) for row in result.top_log_probs])
    torch.testing.assert_close(found, wanted.topk(3).values, atol=2e-4, rtol=0)
    ids = torch.tensor([list(row) for row in result.top_log_probs])
    torch.testing.assert_close(found, wanted.gather(1, ids), atol=2e-4, rtol=0)
    assert result.attention.tokens == (5,)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"attention_at": [9]}, "from 0 to 8"),
        ({"attention_at": [-1]}, "from 0 to 8"),
        ({"attention_at": [3, 2]}, "must rise"),
        ({"attention_at": 3}, "flat list"),
        ({"top_log_probs": 101}, "from 0 to 100"),
        ({"top_log_probs": 1.5}, "whole number"),
    ],
)
def test_what_is_refused(values, cause):
    with pytest.raises(InputError, match=cause):
        Score(range(10), **values)


def test_position_maps_follow_the_papers_formulas(checkpoint):
    engine, length = Engine(checkpoint()), 1000
    plain = 2 * np.pi * 10_000 ** (np.arange(12) / 12)
    linear = engine.positions(length, "linear:factor=4+logn")
    np.testing.assert_allclose(linear.wavelengths, np.broadcast_to(4 * plain, (2, 2, 12)))
    i = np.array(linear.tokens)
    assert (i[0], i[-1]) == (0, length - 2)
    np.testing.assert_allclose(linear.gains[1, 5], np.maximum(np.log(i + 1) / np.log(WINDOW), 1))
    np.testing.assert_allclose(engine.positions(length, "yarn:factor=4").amplitudes, 1 + 0.1 * np.log(4))
    alibi = engine.positions(length, "alibi")
    assert np.isinf(alibi.wavelengths).all()
    np.testing.assert_allclose(alibi.slopes, [SLOPES] * 2)

    def first_key_of_truncate(i):
        return max(min(((i + 1) // 32 + 1) * 32, length) - WINDOW, 0)

    formulas = {
        "native": lambda i, j: i - j,
        "self-extend:window=16,group=4": lambda i, j: i - j if i - j < 16 else i // 4 - j // 4 + 12,
        "streaming:recent=20": lambda i, j: i - j if i - j <= 20 else min(i, 24) - j if j < 4 else np.nan,
        "truncate": lambda i, j: i - j if j >= first_key_of_truncate(i) else np.nan,
    }
    for spec, formula in formulas.items():
        wanted = [
            formula(query, key) if key <= query else np.nan for query, key in product(i.tolist(), repeat=2)
        ]
        np.testing.assert_array_equal(engine.positions(length, spec).distances[1].ravel(), wanted, spec)
    with pytest.raises(InputError, match="from 2 to"):
        engine.positions(1)


@slow
def test_a_row_among_128k_keys(checkpoint):
    """In a model of one layer, a row's weights need no other row's."""
    folder, ids, row = checkpoint(num_hidden_layers=1), random_ids(2**17), 2**17 - 70
    with mock.patch.object(probe, "_KEYS_AT_ONCE", 4096):
        stats = measured(
            folder, "key-norm:keep=0.25", ids, (row, 2**17 - 2), {"last": 64}, chunk_size=64
        ).attention
    model, i = MaskedModel(folder), torch.arange(row + 1, dtype=torch.float64)
    layer = model.model.model.layers[0].requires_grad_(False)
    x = layer.input_layernorm(model.model.model.embed_tokens.weight.detach()[ids[: row + 1]])
    q = masked.rotated(layer.self_attn.q_proj(x[-1:]).view(6, 1, 24), i[-1:], model.frequencies)
    k = masked.rotated(layer.self_attn.k_proj(x).view(-1, 2, 24).transpose(0, 1), i, model.frequencies)
    weights = (q.view(2, 3, 24) @ k.mT / math.sqrt(24)).softmax(-1).flatten(0, 1)
    np.testing.assert_allclose(stats.entropy[0, :, 0], torch.special.entr(weights).sum(1), atol=1e-3)
    farthest = weights[:, 4 : row + 1 - 2**16].sum(1)
    np.testing.assert_allclose(stats.mass_by_distance[0, :, 0, -1], farthest, atol=1e-4)
    assert stats.keys_read.sum() == pytest.approx((2**17 - 64) // 4 + 63)
