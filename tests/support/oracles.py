"""What the engine is compared with: transformers, and the formulas evaluated densely in float64."""

import json
import math
from pathlib import Path
from unittest import mock

import torch

from engine.check.model import auto_class
from engine.runtime.sampler import Sampler
from engine_kernels.attention import capped


def hf_model(folder):
    """A fresh one each time, since dynamic scaling keeps state."""
    return auto_class(json.loads(Path(folder, "config.json").read_text())["model_type"]).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", use_kernels=False
    )


@torch.no_grad()
def hf_logits(folder, ids):
    return hf_model(folder)(torch.tensor([ids])).logits[0, :-1]


@torch.no_grad()
def float64_logits(folder, ids):
    return hf_model(folder).double()(torch.tensor([ids])).logits[0, :-1]


def divergences(baseline, method):
    """For each row of the two sets of logits: KL(baseline || method), and whether the best ids agree."""
    p, q = (torch.distributions.Categorical(logits=each.double()) for each in (baseline, method))
    return torch.distributions.kl_divergence(p, q), baseline.argmax(1) == method.argmax(1)


def hf_greedy(folder, ids, count, **settings):
    settings = {"eos_token_id": None} | settings
    output = hf_model(folder).generate(torch.tensor([ids]), do_sample=False, max_new_tokens=count, **settings)
    return tuple(output[0, len(ids) :].tolist())


def engine_logits(engine, ids, scaling="native"):
    """The whole logits behind `engine.score`, which keeps only the targets'."""
    rows, sample = [], Sampler.__call__

    def spy(sampler, hidden, batch):
        decoder = sampler.decoder
        if len(hidden):
            logits = decoder.backend.logits(hidden, decoder.head).float().cpu()
            rows.append(capped(logits, decoder.config.logit_cap))
        return sample(sampler, hidden, batch)

    with mock.patch.object(Sampler, "__call__", spy):
        engine.score([ids], scaling=scaling)
    return torch.cat(rows)


@torch.no_grad()
def formula_logits(folder, ids, distance=None, theta=None, gain=None, slopes=None):
    """transformers' Llama in float64, with attention written out from the distance of each pair (i, j).

    `theta(layer, plain frequencies)` is [KV heads or 1, pairs]. A distance of NaN hides the key.
    """
    model = hf_model(folder).double()
    config = model.config
    heads, size = config.num_attention_heads, config.head_dim
    i = torch.arange(len(ids), dtype=torch.float64)[:, None]
    delta = (distance(i, i.T) if distance else i - i.T).masked_fill(i < i.T, math.nan)
    plain = 10_000.0 ** (-torch.arange(0, size, 2, dtype=torch.float64) / size)

    def per_head(x):
        return x.repeat_interleave(heads // x.shape[-2], dim=-2)

    x = model.model.embed_tokens(torch.tensor(ids))
    for index, layer in enumerate(model.model.layers):
        attention, normed = layer.self_attn, layer.input_layernorm(x)
        projections = (attention.q_proj, attention.k_proj, attention.v_proj)
        q, k, v = (per_head(project(normed).unflatten(1, (-1, size))) for project in projections)
        frequencies = per_head(theta(index, plain) if theta else plain[None])
        turns = torch.exp(1j * delta.nan_to_num()[..., None, None] * frequencies)
        q, k = (torch.complex(*part.chunk(2, dim=-1)) for part in (q, k))
        scores = (q[:, None] * k.conj() * turns).real.sum(-1) / math.sqrt(size)
        if gain:
            scores *= gain(i)[..., None]
        if slopes:
            scores -= delta[..., None] * torch.tensor(slopes)
        weights = scores.masked_fill(delta.isnan()[..., None], -math.inf).softmax(1)
        x = x + attention.o_proj(torch.einsum("ijh,jhd->ihd", weights, v).flatten(1))
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    return model.lm_head(model.model.norm(x))[:-1].float()


def assert_logits_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=5e-4, rtol=0)
