"""Methods that scale the rotary frequencies."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from engine.methods.parameters import Count, Positive, Vector
from engine.methods.positions.plan import Context, Plan, amplified
from engine.methods.registry import method

if TYPE_CHECKING:
    from torch import Tensor

_YARN = "Peng et al., 2024 (arXiv:2309.00071)"
_NTK = "bloc97, 2023; see Peng et al. (arXiv:2309.00071)"
_DYNAMIC = "emozilla, 2023; see Peng et al. (arXiv:2309.00071)"
_NO_FACTOR = {"factor": "1"}
_FROM_WINDOW = {"original_len": "L"}
_FITTED = {"factor": "max(1, n / original_len)"}
# The least change of base under which no pair turns further than it did in training, or else a whole turn.
_FITTED_POWER = "max(1, n / L) ** (log(b) / log(L / (2 * pi)))"


@method(paper="Chen et al., 2023 (arXiv:2306.15595)", reach="L * factor", neutral=_NO_FACTOR)
def linear(plan: Plan, ctx: Context, *, factor: Positive = 2.0) -> Plan:
    """Position interpolation: every frequency is divided by the factor."""
    return plan.scaled(1 / factor)


@method(paper=_DYNAMIC, reach="inf")
def dynamic_linear(plan: Plan, ctx: Context) -> Plan:
    """linear, with the factor by which the length passes the window."""
    return plan.scaled(lambda i: (ctx.trained_len / ctx.length_at(i)).clamp(max=1))


@method(
    paper=_NTK,
    reach="L * alpha ** (d / max(1, d - 2) * log(L / (2 * pi)) / log(b))",
    auto={"alpha": f"({_FITTED_POWER}) ** (1 - 2 / d)"},
    neutral={"alpha": "1"},
)
def ntk(plan: Plan, ctx: Context, *, alpha: Positive = 4.0) -> Plan:
    """A larger base: the fastest pair is unchanged, and the slowest is divided by alpha."""
    return plan.scaled(alpha ** _ntk_exponents(ctx))


@method(
    paper="Xiong et al., 2024 (arXiv:2309.16039)",
    reach="L * (base / b) ** (log(L / (2 * pi)) / log(b))",
    defaults={"base": "5 * b"},
    auto={"base": f"b * {_FITTED_POWER}"},
    neutral={"base": "b"},
)
def theta(plan: Plan, ctx: Context, *, base: Positive) -> Plan:
    """A new base for the frequencies (adjusted base frequency)."""
    return plan.scaled((base / ctx.base) ** (-2 * ctx.pairs / ctx.rotary_dim))


@method(paper=_DYNAMIC, reach="inf", defaults=_FROM_WINDOW, auto={}, neutral={"original_len": "n"})
def dynamic_ntk(plan: Plan, ctx: Context, *, factor: Positive = 2.0, original_len: Count) -> Plan:
    """NTK whose alpha is 1 inside the window, and grows with the length past it."""
    exponents = _ntk_exponents(ctx)
    return plan.scaled(
        lambda i: (1 + factor * (ctx.length_at(i) / original_len - 1).clamp(min=0)) ** exponents
    )


@method(paper="Su, 2023 (github.com/bojone/rerope)", neutral=_NO_FACTOR)
def ntk_mixed(plan: Plan, ctx: Context, *, factor: Positive = 4.0, power: Positive = 0.75) -> Plan:
    """Between linear and NTK: the slowest pair is divided by the factor, and the faster ones by less."""
    return plan.scaled(factor ** -((2 * (ctx.pairs + 1) / ctx.rotary_dim) ** power))


@method(paper=_YARN, reach="original_len * factor", defaults=_FROM_WINDOW, auto=_FITTED, neutral=_NO_FACTOR)
def ntk_by_parts(
    plan: Plan,
    ctx: Context,
    *,
    factor: Positive = 2.0,
    original_len: Count,
    beta_fast: Positive = 32.0,
    beta_slow: Positive = 1.0,
    truncate: bool = True,
) -> Plan:
    """Interpolates the slow pairs only."""
    ramp = _ramp(ctx, original_len, beta_fast, beta_slow, truncate)
    return plan.scaled(1 - ramp + ramp / factor)


@method(paper=_YARN, reach="original_len * factor", defaults=_FROM_WINDOW, auto=_FITTED, neutral=_NO_FACTOR)
def yarn(
    plan: Plan,
    ctx: Context,
    *,
    factor: Positive = 2.0,
    original_len: Count,
    beta_fast: Positive = 32.0,
    beta_slow: Positive = 1.0,
    attention_factor: Positive | None = None,
    truncate: bool = True,
) -> Plan:
    """ntk-by-parts, with sharper attention."""
    ramp = _ramp(ctx, original_len, beta_fast, beta_slow, truncate)
    amplitude = attention_factor or yarn_amplitude(factor)
    return amplified(plan.scaled(1 - ramp + ramp / factor), lambda i: amplitude)


@method(paper=_YARN, reach="inf", defaults=_FROM_WINDOW, neutral={"original_len": "n"})
def dynamic_yarn(
    plan: Plan,
    ctx: Context,
    *,
    min_factor: Positive = 1.0,
    original_len: Count,
    beta_fast: Positive = 32.0,
    beta_slow: Positive = 1.0,
) -> Plan:
    """YaRN, with the factor by which the length passes the window."""
    ramp = _ramp(ctx, original_len, beta_fast, beta_slow, truncate=True)

    def factor(i: Tensor) -> Tensor:
        return (ctx.length_at(i) / original_len).clamp(min=min_factor)

    scaled = plan.scaled(lambda i: 1 - ramp + ramp / factor(i))
    return amplified(scaled, lambda i: 1 + 0.1 * factor(i).clamp(min=1).log())


@method(
    paper="Grattafiori et al., 2024 (arXiv:2407.21783)",
    reach="original_len * factor",
    defaults=_FROM_WINDOW,
    auto=_FITTED,
    neutral=_NO_FACTOR,
)
def llama3(
    plan: Plan,
    ctx: Context,
    *,
    factor: Positive = 8.0,
    original_len: Count,
    low_freq_factor: Positive = 1.0,
    high_freq_factor: Positive = 4.0,
) -> Plan:
    """Llama 3.1's scaling: interpolates the pairs that make few turns in the window."""
    if high_freq_factor <= low_freq_factor:
        raise ValueError("high_freq_factor must be above low_freq_factor")
    turns = original_len * ctx.theta / (2 * math.pi)
    kept = ((turns - low_freq_factor) / (high_freq_factor - low_freq_factor)).clamp(0, 1)
    return plan.scaled(kept + (1 - kept) / factor)


@method(
    paper="Ding et al., 2024 (arXiv:2402.13753)",
    reach="original_len * factor",
    defaults=_FROM_WINDOW,
    auto=_FITTED,
    neutral=_NO_FACTOR,
)
def longrope(
    plan: Plan,
    ctx: Context,
    *,
    factor: Positive = 2.0,
    original_len: Count,
    long_factor: Vector | None = None,
    short_factor: Vector | None = None,
    attention_factor: Positive | None = None,
) -> Plan:
    """A divisor for each pair: `long_factor` (else YaRN's) if the request passes the window, or the short."""
    for name, given in (("long_factor", long_factor), ("short_factor", short_factor)):
        if given is not None and (given.shape != ctx.pairs.shape or not (given > 0).all()):
            raise ValueError(f"{name} must be {len(ctx.pairs)} numbers above 0, one for each rotary pair")
    # The two tables must never meet in one cache, so the output's budget counts.
    if ctx.total_len <= original_len:
        scaled = plan.scaled(1.0 if short_factor is None else 1 / short_factor)
    elif long_factor is None:
        scaled = ntk_by_parts(plan, ctx, factor=factor, original_len=original_len)
    else:
        scaled = plan.scaled(1 / long_factor)
    amplitude = attention_factor or math.sqrt(1 + math.log(max(factor, 1), original_len))
    return amplified(scaled, lambda i: amplitude)


@method(
    paper="Tian et al., 2026 (arXiv:2601.22181)",
    reach="original_len * factor",
    defaults=_FROM_WINDOW,
    auto=_FITTED,
    neutral=_NO_FACTOR,
)
def mrrope(
    plan: Plan,
    ctx: Context,
    *,
    factor: Positive = 2.0,
    original_len: Count,
    beta_fast: Positive = 32.0,
    beta_slow: Positive = 1.0,
    attention_factor: Positive | None = None,
    progressive: bool = True,
) -> Plan:
    """YaRN with its ramp in the factor's exponent: in growing steps (MrRoPE-Pro), or in equal ones (-Uni)."""
    first, last = _ramp_ends(ctx, original_len, beta_fast, beta_slow, truncate=True)
    steps = max(last - first, 1)
    step = (ctx.pairs - first).clamp(0, steps)
    exponents = step * (step + 1) / (steps * (steps + 1)) if progressive else step / steps
    amplitude = attention_factor or yarn_amplitude(factor)
    return amplified(plan.scaled(factor**-exponents), lambda i: amplitude)


@method(paper="Barbero et al., 2025 (arXiv:2410.06205)", neutral={"fraction": "1"})
def p_rope(plan: Plan, ctx: Context, *, fraction: float = 0.75) -> Plan:
    """Only the fastest `fraction` of the pairs turn. Published for models that were trained with it."""
    if not 0 <= fraction <= 1:
        raise ValueError("fraction must be from 0 to 1")
    return plan.scaled((ctx.pairs < fraction * ctx.rotary_dim // 2).double())


@method(paper="Li et al., 2026 (arXiv:2602.05258)", defaults={"clip": "5 * d // 32"}, neutral={"clip": "0"})
def cope(plan: Plan, ctx: Context, *, clip: int, hard: bool = False) -> Plan:
    """Clipped RoPE: the slowest `clip` pairs fade to no rotation. Published with continued training."""
    pairs = len(ctx.pairs)
    if plan.freq and not 0 <= clip <= pairs:
        raise ValueError(f"clip must be from 0 to {pairs}, the number of rotary pairs")
    place = ctx.pairs - (pairs - clip)  # among the clipped pairs
    fading = (1 + (math.pi * place.clamp(min=0) / max(clip - 1, 1)).cos()) / 2
    return plan.scaled((place < 0).double() if hard else fading)


@method(paper="Zhang et al., 2024 (arXiv:2403.04797)", neutral={"min_ratio": "1", "max_ratio": "1"})
def ms_poe(
    plan: Plan,
    ctx: Context,
    *,
    min_ratio: Positive = 1.2,
    max_ratio: Positive = 1.8,
    first_layer: int | None = None,
    head_ranks: Vector | None = None,
) -> Plan:
    """Each KV head divides positions by a ratio of its own. The heads' order is fixed, unlike the paper's."""
    if first_layer is None:
        first_layer = min(2, ctx.layers - 1)
    if not 0 <= first_layer < ctx.layers:
        raise ValueError(f"first_layer must be from 0 to {ctx.layers - 1}, the model's last layer")
    ratios = min_ratio + (max_ratio - min_ratio) * _ranks_in_layer(ctx, head_ranks) / ctx.kv_heads
    return plan.scaled(1 / ratios[:, None]) if ctx.layer >= first_layer else plan


def _ranks_in_layer(ctx: Context, given: Tensor | None) -> Tensor:
    """Each KV head's rank. They fall with the head's index by default, as in the authors' fixed order."""
    rising = list(range(ctx.kv_heads))
    if given is None:
        return ctx.pairs.new_tensor(rising[::-1])
    if given.shape in ((ctx.kv_heads,), (ctx.layers, ctx.kv_heads)):
        ranks = given.expand(ctx.layers, -1)[ctx.layer]
        if sorted(ranks.tolist()) == rising:
            return ranks
    raise ValueError(
        f"head_ranks must give each of the {ctx.kv_heads} KV heads its own rank from 0 to {rising[-1]}, "
        f"in one row or in one for each of the {ctx.layers} layers"
    )


def yarn_amplitude(factor: float, mscale: float = 1.0) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _ramp(ctx: Context, window: int, beta_fast: float, beta_slow: float, truncate: bool) -> Tensor:
    """How far each pair is interpolated, from 0 to 1."""
    first, last = _ramp_ends(ctx, window, beta_fast, beta_slow, truncate)
    return ((ctx.pairs - first) / (last - first or 0.001)).clamp(0, 1)


def _ramp_ends(
    ctx: Context, window: int, beta_fast: float, beta_slow: float, truncate: bool
) -> tuple[float, float]:
    """The pairs that make `beta_fast` and `beta_slow` turns in the window."""
    if beta_fast < beta_slow:
        raise ValueError("beta_fast must not be below beta_slow")

    def pair_making(turns: float) -> float:
        return ctx.rotary_dim / 2 * math.log(window / (2 * math.pi * turns), ctx.base)

    first, last = pair_making(beta_fast), pair_making(beta_slow)
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    # The authors' code ramps over the pair index and clamps at the dimension, not the number of pairs.
    # Checkpoints were trained with that code, so it holds over the paper.
    return max(first, 0), min(last, ctx.rotary_dim - 1)


def _ntk_exponents(ctx: Context) -> Tensor:
    if ctx.rotary_dim == 2:
        raise ValueError("it needs more than one rotary pair")
    return -2 * ctx.pairs / (ctx.rotary_dim - 2)
