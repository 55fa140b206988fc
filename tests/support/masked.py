"""Cache compression by its definition: transformers' Llama or gpt-oss in float64, under dense masks."""

import math
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch

from tests.support.oracles import hf_model


def rotated(x, positions, frequencies):
    """`x` is [heads, tokens, head size]."""
    z = torch.complex(*x.chunk(2, dim=-1)) * torch.exp(1j * positions[:, None] * frequencies)
    return torch.cat([z.real, z.imag], -1)


@dataclass
class Positions:
    """Keys that are `near` tokens back or more are seen as if queries were at `far_q` and keys at `far_k`."""

    divisor: float = 1.0
    near: float = math.inf
    far_q: object = None
    far_k: object = None
    slopes: list | None = None


@dataclass
class MaskedModel:
    folder: object
    positions: Positions = field(default_factory=Positions)
    # Of each query after a boundary in `compressed`: its layer, its KV head, its keys and their weights.
    later_weights: list = field(default_factory=list)

    def __post_init__(self):
        self.model = hf_model(self.folder).double()
        self.model.set_experts_implementation("eager")  # the others have no float64
        config = self.model.config
        self.size, self.kv_heads = config.head_dim, config.num_key_value_heads
        self.group = config.num_attention_heads // self.kv_heads
        plain = 10_000.0 ** (-torch.arange(0, self.size, 2, dtype=torch.float64) / self.size)
        self.frequencies = plain * (0 if self.positions.slopes else 1 / self.positions.divisor)

    def scores(self, x, decode=lambda k: k):
        """[KV heads, group, queries, keys]. `decode` changes the rotated keys."""
        i, rule = torch.arange(x.q.shape[1], dtype=torch.float64), self.positions

        def band(q_at, k_at):
            q = rotated(x.q, q_at, self.frequencies).unflatten(0, (self.kv_heads, -1))
            products = q @ decode(rotated(x.k, k_at, self.frequencies))[:, None].mT / math.sqrt(self.size)
            slopes = torch.tensor(rule.slopes or [0.0] * len(x.q)).view(self.kv_heads, -1, 1, 1)
            return products - slopes * (q_at[:, None] - k_at)

        scores = band(i, i)
        if rule.far_q:
            scores = scores.where(i[:, None] - i < rule.near, band(rule.far_q(i), rule.far_k(i)))
        return scores.masked_fill(i[:, None] < i, -math.inf)

    def softmax(self, layer, scores, kv_head=slice(None)):
        """A sink is one more column of the scores, whose weight goes to no key."""
        sinks = getattr(self.model.model.layers[layer].self_attn, "sinks", None)
        if sinks is None:
            return scores.softmax(-1)
        sinks = sinks.detach().view(self.kv_heads, -1)[kv_head]
        column = sinks.view(*sinks.shape, *[1] * (scores.ndim - sinks.ndim)).expand(*scores.shape[:-1], 1)
        return torch.cat([scores, column], -1).softmax(-1)[..., :-1]

    @torch.no_grad()
    def run(self, ids, change=None):
        """The log-probabilities, and each layer's tensors. `change(index, layer)` rewrites `layer.out`."""
        model, layers = self.model.model, []
        hidden = model.embed_tokens(torch.tensor(ids))
        for index, layer in enumerate(model.layers):
            attention, normed = layer.self_attn, layer.input_layernorm(hidden)
            projections = attention.q_proj, attention.k_proj, attention.v_proj
            q, k, v = (each(normed).unflatten(1, (-1, self.size)).transpose(0, 1) for each in projections)
            layers.append(x := SimpleNamespace(q=q, k=k, v=v))
            x.scores = self.scores(x)
            x.weights = self.softmax(index, x.scores)
            x.out = x.weights @ v[:, None]
            if change:
                change(index, x)
            hidden = hidden + attention.o_proj(x.out.flatten(0, 1).transpose(0, 1).flatten(1))
            # The first item is the one text of the batch, or else the experts' output beside their scores.
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden)[None])[0].view(hidden.shape)
        log_probs = self.model.lm_head(model.norm(hidden)).log_softmax(-1)
        return log_probs[range(len(ids) - 1), ids[1:]], layers

    def compressed(self, ids, boundary, kept=None, cuts=None, codec=None):
        """The log-probabilities from the boundary on. `kept[layer][KV head]` lists the tokens that stay."""

        def change(index, x):
            for head in range(self.kv_heads):
                held = list(kept[index][head]) if kept else list(range(boundary))
                arrived, budget = [*held, *range(boundary, len(ids))], len(held)
                received = x.weights[head, :, :boundary].mean(0).sum(0)
                rounded = codec and codec(self, x, head, arrived, boundary)
                for i in range(boundary, len(ids)):
                    held.append(i)
                    scores, values = rounded(i) if rounded else (x.scores[head, :, i], x.v[head])
                    weights = self.softmax(index, scores[:, held], head)
                    x.out[head, :, i] = weights @ values[held]
                    self.later_weights.append((index, head, list(held), weights))
                    received[held] += weights.mean(0)
                    if cuts and (i + 1) % cuts.every == 0:
                        score = received / (i + 1 - torch.arange(len(ids))) if cuts.normalize else received
                        held = best(score.tolist(), budget, range(i + 1 - cuts.recent, i + 1), among=held)

        return self.run(ids, change)[0][boundary - 1 :]


def best(scores, count, protected=(), among=None):
    tokens = range(len(scores)) if among is None else among
    return sorted(sorted(tokens, key=lambda j: (j in protected, scores[j], j))[-count:])


def shared(scores, budget, floor, protected=()):
    """Ada-KV: the heads of `scores` share their budgets, after each has taken its floor."""
    sure = [{*protected, *best(row, max(1, int(floor * budget)), protected)} for row in scores]
    ranked = sorted(
        (j in sure[head], s, j, head) for head, row in enumerate(scores) for j, s in enumerate(row)
    )
    chosen = ranked[-budget * len(scores) :]
    return [sorted(j for *_, j, of in chosen if of == head) for head in range(len(scores))]


def min_max(x, bits):
    step = (x.amax(0) - x.amin(0)) / (2**bits - 1)
    return x.amin(0) + step * ((x - x.amin(0)) / step).nan_to_num().round()


def kivi(bits, group, residual):
    def for_head(model, x, head, arrived, boundary):
        place = torch.full((x.k.shape[1],), -(10**6))
        place[arrived] = torch.arange(len(place) - len(arrived), len(place))

        def decode(k):
            k = k.clone()
            for number in (place[arrived] // group).unique():
                k[head, place // group == number] = min_max(k[head, place // group == number], bits)
            return k

        scores = model.scores(x, decode)[head]
        values = torch.cat([min_max(part, bits) for part in x.v[head].T.split(group)]).T
        return lambda i: (
            scores[:, i].where(place < i // residual * residual, x.scores[head, :, i]),
            values.where((place < i - residual)[:, None], x.v[head]),
        )

    return for_head


def fp8(model, x, head, arrived, boundary):
    def decode(x):
        scale = x[head, [j for j in arrived if j < boundary]].abs().max() / 224
        y = (x / scale).clamp(-448, 448)
        step = 2 ** (y.abs().log2().floor().clamp(min=-6) - 3)  # three bits of mantissa
        return (y / step).round() * step * scale

    scores, values = model.scores(x, decode)[head], decode(x.v)[head]
    return lambda i: (scores[:, i], values)
