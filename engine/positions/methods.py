"""The built-in methods. docs/methods.md has their formulas."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from engine.positions.plan import Context, Map, Plan, unscaled
from engine.positions.registry import method

if TYPE_CHECKING:
    from torch import Tensor


@method
def native(plan: Plan, ctx: Context) -> Plan:
    """The checkpoint as shipped, with its own scaling."""
    return plan


@method
def none(plan: Plan, ctx: Context) -> Plan:
    """The checkpoint without its own scaling."""
    return unscaled(ctx)


@method
def linear(plan: Plan, ctx: Context, *, factor: float = 2.0) -> Plan:
    """Position interpolation: every frequency is divided by the factor."""
    return _scale_frequencies(plan, lambda i: i.new_tensor(1 / factor))


@method
def ntk(plan: Plan, ctx: Context, *, alpha: float = 4.0) -> Plan:
    """A larger base: the fastest pair is unchanged, and the slowest is divided by alpha."""
    multipliers = alpha ** _ntk_exponents(ctx)
    return _scale_frequencies(plan, lambda i: multipliers)


@method
def dynamic_ntk(plan: Plan, ctx: Context, *, factor: float = 2.0, original_len: int | None = None) -> Plan:
    """NTK whose alpha is 1 inside the window, and grows with the length past it."""
    window, exponents = original_len or ctx.trained_len, _ntk_exponents(ctx)

    def multipliers(i: Tensor) -> Tensor:
        alpha = 1 + factor * (ctx.length_at(i) / window - 1).clamp(min=0)
        return alpha**exponents

    return _scale_frequencies(plan, multipliers)


@method
def yarn(
    plan: Plan,
    ctx: Context,
    *,
    factor: float = 2.0,
    original_len: int | None = None,
    beta_fast: float = 32.0,
    beta_slow: float = 1.0,
    attention_factor: float | None = None,
    truncate: bool = True,
) -> Plan:
    """Interpolates the slow pairs only, and sharpens attention."""
    if beta_fast < beta_slow:
        raise ValueError("beta_fast must not be below beta_slow")

    def pair_making(turns: float) -> float:
        positions_per_radian = (original_len or ctx.trained_len) / (2 * math.pi * turns)
        return ctx.rotary_dim / 2 * math.log(positions_per_radian, ctx.base)

    first, last = pair_making(beta_fast), pair_making(beta_slow)
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    # The authors' code ramps over the pair index and clamps at the dimension, not the number of pairs.
    # Checkpoints were trained with that code, so it holds over the paper.
    first, last = max(first, 0), min(last, ctx.rotary_dim - 1)
    interpolated = ((ctx.pairs - first) / (last - first or 0.001)).clamp(0, 1)
    multipliers = 1 - interpolated + interpolated / factor
    amplitude = attention_factor or yarn_amplitude(factor)
    return replace(_scale_frequencies(plan, lambda i: multipliers), amp=lambda i: plan.amp(i) * amplitude)


@method
def llama3(
    plan: Plan,
    ctx: Context,
    *,
    factor: float = 8.0,
    original_len: int | None = None,
    low_freq_factor: float = 1.0,
    high_freq_factor: float = 4.0,
) -> Plan:
    """Llama 3.1's scaling: interpolates the pairs that make few turns in the window."""
    if high_freq_factor <= low_freq_factor:
        raise ValueError("high_freq_factor must be above low_freq_factor")
    turns = (original_len or ctx.trained_len) * ctx.theta / (2 * math.pi)
    kept = ((turns - low_freq_factor) / (high_freq_factor - low_freq_factor)).clamp(0, 1)
    multipliers = kept + (1 - kept) / factor
    return _scale_frequencies(plan, lambda i: multipliers)


@method
def logn(plan: Plan, ctx: Context) -> Plan:
    """Scales queries past the window by the logarithm of their position."""
    log_window = math.log(ctx.trained_len)
    return replace(plan, gain=lambda i: plan.gain(i) * (i.log1p() / log_window).clamp(min=1))


@method
def alibi(plan: Plan, ctx: Context, *, keep_rope: bool = False) -> Plan:
    """Linear biases in place of the rotation. On a rotary model this is an untrained ablation."""
    return replace(plan, freq=plan.freq if keep_rope else None, slopes=ctx.alibi_slopes)


def yarn_amplitude(factor: float, mscale: float = 1.0) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _ntk_exponents(ctx: Context) -> Tensor:
    if ctx.rotary_dim == 2:
        raise ValueError("it needs more than one rotary pair")
    return -2 * ctx.pairs / (ctx.rotary_dim - 2)


def _scale_frequencies(plan: Plan, multipliers: Map) -> Plan:
    freq = plan.freq
    if freq is None:
        raise ValueError("it scales rotary frequencies, and with ALiBi there are none")
    return replace(plan, freq=lambda i: freq(i) * multipliers(i))
