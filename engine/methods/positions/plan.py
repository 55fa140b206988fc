"""A plan says how tokens are positioned, as a few functions of the token index.

    score(i, j) = scale * gain(i) * <amp(i) R(q(i) freq(i)) q_i, amp(j) R(k(j) freq(j)) k_j>
                  - slope * (q(i) - k(j))

No function sees a chunk, a batch or another request, so none of those can change a result.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor

    from engine.methods.positions.attention_input import AttentionInput

# Elementwise over float64 token indices of shape [tokens, 1, 1]. The result may be anything that
# broadcasts. To differ by head it is [KV heads, pairs] for `freq`, [KV heads] for `amp`, [heads] for `gain`.
Map: TypeAlias = Callable[["Tensor"], "Tensor | float"]


def identity(i: Tensor) -> Tensor:
    return i


def zero(i: Tensor) -> Tensor:
    return i.new_zeros(())


def one(i: Tensor) -> Tensor:
    return i.new_ones(())


def constant(value: float) -> Map:
    return lambda i: i.new_tensor(value)


@dataclass(frozen=True)
class Band:
    """A run of keys that query i sees: from `start(i)` to where the nearer band starts."""

    start: Map = zero
    q: Map | None = identity  # the query's position; None hides the band
    k: Map = identity  # the key's position


@dataclass(frozen=True)
class Plan:
    freq: Map | None  # radians per position for each rotary pair; None for no rotation
    amp: Map = one  # on the rotary dimensions of both q and k
    gain: Map = one  # on the whole query
    slopes: Tensor | None = None  # ALiBi, [heads]
    bands: tuple[Band, ...] = (Band(),)  # nearest first
    # In place of the kernels, for what bands cannot express. It returns [heads, queries, head size].
    attend: Callable[[AttentionInput], Tensor] | None = None

    def scaled(self, multipliers: Map | Tensor | float) -> Plan:
        """With each frequency multiplied."""
        freq = self.freq
        if freq is None:
            raise ValueError("it scales rotary frequencies, and with ALiBi there are none; see alibi-pi")
        if callable(multipliers):
            return replace(self, freq=lambda i: freq(i) * multipliers(i))
        return replace(self, freq=lambda i: freq(i) * multipliers)


@dataclass(frozen=True, kw_only=True)
class Context:
    """All that a method may know."""

    layer: int
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int  # 0 on an ALiBi model
    base: float
    trained_len: int  # the window of the checkpoint as shipped
    prompt_len: int
    total_len: int  # the prompt plus the generation budget
    layers: int = 1
    alibi_bias_max: float = 8.0

    @property
    def pairs(self) -> Tensor:
        """The rotary pairs' indices, 0 to rotary_dim / 2 - 1."""
        return _range(self.rotary_dim // 2)

    @property
    def theta(self) -> Tensor:
        """The unscaled frequencies."""
        return self.base ** (-2 * self.pairs / self.rotary_dim)

    @property
    def alibi_slopes(self) -> Tensor:
        """The ALiBi paper's slopes. Heads past a power of two fall between the earlier ones."""
        power = 1 << (self.heads.bit_length() - 1)
        head = _range(self.heads)
        return 2 ** (-self.alibi_bias_max / power * (head + 1).where(head < power, head - power + 0.5))

    def length_at(self, i: Tensor) -> Tensor:
        """The length that a dynamic method uses for token i: the prompt's, or i + 1 once that is more."""
        # One row serves a whole chunk of the prompt.
        return (i + 1).clamp(min=self.prompt_len)[: 1 if i.max() < self.prompt_len else None]


def unscaled(ctx: Context) -> Plan:
    """The architecture's own positions, before any scaling."""
    if not ctx.rotary_dim:
        return Plan(freq=None, slopes=ctx.alibi_slopes)
    theta = ctx.theta
    return Plan(freq=lambda i: theta)


def amplified(plan: Plan, amplitude: Map) -> Plan:
    """With the rotary dimensions of q and k multiplied."""
    return replace(plan, amp=lambda i: plan.amp(i) * amplitude(i))


def windowed(plan: Plan, window: int) -> Plan:
    """The plan for a sliding layer: all but the nearest `window` keys are hidden."""

    def raised(band: Band) -> Band:
        return replace(band, start=lambda i: (i - window + 1).clamp(min=band.start(i)))

    return replace(plan, bands=tuple(map(raised, plan.bands)))


def unrotated(plan: Plan) -> Plan:
    """The plan for a layer with no rotation. Positions then matter only to ALiBi."""
    if plan.slopes is not None:
        return replace(plan, freq=None)
    bands = (Band(band.start, None if band.q is None else identity) for band in plan.bands)
    return replace(plan, freq=None, bands=tuple(bands))


def _range(count: int) -> Tensor:
    import torch

    return torch.arange(count, dtype=torch.float64)
