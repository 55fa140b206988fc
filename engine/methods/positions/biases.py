"""Methods that act on the scores: a gain, or ALiBi's slopes."""

import math
from dataclasses import replace

from engine.methods.parameters import Count, Positive
from engine.methods.positions.plan import Context, Plan
from engine.methods.registry import method


@method(paper="Su, 2021 (kexue.fm/archives/8823)")
def logn(plan: Plan, ctx: Context) -> Plan:
    """Scales queries past the window by the logarithm of their position."""
    log_window = math.log(ctx.trained_len)
    return replace(plan, gain=lambda i: plan.gain(i) * (i.log1p() / log_window).clamp(min=1))


@method(
    paper="Llama 4 and Ministral 3; after Nakanishi, 2025 (arXiv:2501.19399)",
    defaults={"period": "L"},
    neutral={"beta": "0"},
)
def attention_temperature(
    plan: Plan, ctx: Context, *, beta: float = 0.1, period: Count, count_from: int = 0, gain: Positive = 1.0
) -> Plan:
    """Scales queries by `gain`, and by a step more after each `period` tokens."""
    if count_from not in (0, 1):
        raise ValueError("count_from must be 0, as in Ministral 3, or 1, as in Llama 4")
    return replace(
        plan, gain=lambda i: plan.gain(i) * gain * (1 + beta * ((i + count_from) // period).log1p())
    )


@method(paper="Press et al., 2022 (arXiv:2108.12409)")
def alibi(plan: Plan, ctx: Context, *, keep_rope: bool = False) -> Plan:
    """Linear biases in place of the rotation. On a rotary model this is an untrained ablation."""
    slopes = ctx.alibi_slopes if plan.slopes is None else plan.slopes
    return replace(plan, freq=plan.freq if keep_rope else None, slopes=slopes)


_INTERPOLATION = "Al-Khateeb et al., 2023 (arXiv:2310.13017)"


@method(paper=_INTERPOLATION, reach="L * factor", neutral={"factor": "1"})
def alibi_pi(plan: Plan, ctx: Context, *, factor: Positive = 2.0) -> Plan:
    """Position interpolation for ALiBi: every slope is divided by the factor."""
    if plan.slopes is None:
        raise ValueError("it scales ALiBi's slopes, and a rotary model has none; see linear")
    return replace(plan, slopes=plan.slopes / factor)


@method(paper=_INTERPOLATION, reach="inf")
def dynamic_alibi_pi(plan: Plan, ctx: Context) -> Plan:
    """alibi-pi with the factor by which the prompt passes the window."""
    return alibi_pi(plan, ctx, factor=max(1, ctx.prompt_len / ctx.trained_len))
