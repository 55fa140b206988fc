"""Methods that remap the distance between a query and its far keys, or hide those keys."""

import math
from dataclasses import replace

from engine.methods.parameters import Count, Positive
from engine.methods.positions.plan import Band, Context, Plan, amplified, constant, zero
from engine.methods.registry import method

_REROPE = "Su, 2023 (github.com/bojone/rerope)"


def _nearest(count: int) -> Band:
    return Band(start=lambda i: i - count + 1)


@method(paper=_REROPE, reach="inf", defaults={"window": "L // 4"}, neutral={"window": "n"})
def rerope(plan: Plan, ctx: Context, *, window: Count) -> Plan:
    """Exact distances inside the window; every key beyond it stands at its edge."""
    return replace(plan, bands=(_nearest(window), Band(q=constant(window), k=zero)))


@method(
    paper=_REROPE,
    reach="(L - window) * leak + window",
    defaults={"window": "L // 4"},
    auto={"leak": "max(1, (n - window) / max(1, L - window))"},
    neutral={"leak": "1"},
)
def leaky_rerope(plan: Plan, ctx: Context, *, window: Count, leak: Positive = 16.0) -> Plan:
    """Exact distances inside the window; beyond it they grow `leak` times more slowly."""
    far = Band(q=lambda i: window + (i - window) / leak, k=lambda j: j / leak)
    return replace(plan, bands=(_nearest(window), far))


@method(
    paper="Jin et al., 2024 (arXiv:2401.01325)",
    reach="(L - window) * group + window",
    defaults={"window": "max(1, L // 4 // group) * group"},
    auto={"group": "divisor(window, at_least=(n - window) / max(1, L - window))"},
    neutral={"group": "1"},
)
def self_extend(plan: Plan, ctx: Context, *, window: Count, group: Count = 8) -> Plan:
    """Exact positions inside the window; beyond it, each `group` tokens share one."""
    # Otherwise the authors' prefill and decoding disagree.
    if window % group:
        raise ValueError(f"the window, {window}, must be a multiple of the group, {group}")
    far = Band(q=lambda i: i // group + window - window // group, k=lambda j: j // group)
    return replace(plan, bands=(_nearest(window), far))


@method(
    paper="An et al., 2024 (arXiv:2402.17463)",
    reach="inf",
    defaults={"span": "3 * L // 4", "local": "span // 6"},
    neutral={"span": "2 * n"},
)
def dual_chunk(plan: Plan, ctx: Context, *, span: Count, local: Count) -> Plan:
    """Positions start again in each chunk of span - local tokens, and a query's never passes `span`."""
    chunk = span - local
    if chunk < 1:
        raise ValueError(f"local, {local}, must be below the span, {span}")
    within = Band(start=lambda i: i // chunk * chunk, q=lambda i: i % chunk, k=lambda j: j % chunk)
    previous = replace(
        within, start=lambda i: (i // chunk - 1) * chunk, q=lambda i: (chunk + i % chunk).clamp(max=span)
    )
    older = replace(within, start=zero, q=constant(min(2 * chunk - 1, span)))
    return replace(plan, bands=(within, previous, older))


@method(
    paper="An et al., 2024 (arXiv:2410.18745)",
    reach="L + shift - local",
    defaults={"shift": "L // 3", "local": "min(128, shift // 4)"},
    neutral={"shift": "n"},
)
def string(plan: Plan, ctx: Context, *, shift: Count, local: Count) -> Plan:
    """Keys beyond `shift` move to the well-trained distances from `local` on. It adds little reach."""
    return replace(plan, bands=(_nearest(shift), Band(q=lambda i: i - shift + local)))


@method(
    paper="Zhang et al., 2025 (arXiv:2508.02308)",
    reach="inf",
    defaults={
        "window": "max(1, L // 16)",
        "tail": "max(1, 200 * L // 8192)",
        "attention_factor": "1 + 0.1 * log(2)",
    },
    neutral={"window": "n", "attention_factor": "1"},
)
def lampe(
    plan: Plan,
    ctx: Context,
    *,
    window: Count,
    tail: Count,
    mapped_len: Count | None = None,
    attention_factor: Positive,
) -> Plan:
    """Exact distances inside the window; beyond it the prompt is squeezed, but for its `tail` farthest keys.

    The default `mapped_len`, the number of positions that it is squeezed into, was fitted to Llama 3 8B.
    """
    plan = amplified(plan, lambda i: attention_factor)
    mapped, last = mapped_len or _llama3_mapped_len(ctx), ctx.prompt_len - 1
    if ctx.prompt_len < 2 * window or ctx.prompt_len <= mapped:
        return plan
    # The tail grows to the last token that shares its position.
    tail = math.ceil((tail * mapped // last + 1) * last / mapped) - 1
    if ctx.prompt_len <= window + tail:  # nothing lies between them
        return plan
    # Each shift makes a band's distances go on from those of the nearer one.
    middle_shift = window - window * mapped // last - 1
    tail_shift = (last - tail) * mapped // last + middle_shift - (last - tail)
    middle = Band(
        start=lambda i: i - last + tail,
        # A generated token stands where the prompt ends, until it would fall behind this band's keys.
        q=lambda i: i.clamp(max=last).maximum(i - window) * mapped // last + middle_shift,
        k=lambda j: j * mapped // last,
    )
    return replace(plan, bands=(_nearest(window), middle, Band(q=lambda i: i + tail_shift)))


def _llama3_mapped_len(ctx: Context) -> int:
    """The authors' curve for Llama 3 8B, with its lengths stretched from that model's window to this one."""
    stretch = ctx.trained_len / 8192
    if ctx.prompt_len < ctx.trained_len:
        return math.ceil(1536 * stretch)
    exponent = 2.466638011138158 - 1.0493097327094324e-4 * ctx.prompt_len / stretch
    return max(1, int(6204.409324666837 * stretch / (1 + math.exp(exponent))))


@method(
    paper="Xiao et al., 2024 (arXiv:2309.17453)",
    reach="inf",
    defaults={"recent": "L - sinks - 1"},
    neutral={"recent": "n"},
)
def streaming(plan: Plan, ctx: Context, *, sinks: int = 4, recent: Count) -> Plan:
    """A query sees the first `sinks` keys and the `recent` before itself, as if no others were between."""
    first = Band(q=lambda i: i.clamp(max=sinks + recent))
    return replace(plan, bands=(_nearest(recent + 1), _hidden_from(sinks), first))


@method(
    paper="Han et al., 2024 (arXiv:2308.16137)",
    reach="inf",
    defaults={"window": "L", "cap": "window"},
    neutral={"window": "n"},
)
def lm_infinite(plan: Plan, ctx: Context, *, sinks: int = 10, window: Count, cap: Count) -> Plan:
    """A query sees the keys inside the window, and the first `sinks` keys at the distance `cap`."""
    return replace(plan, bands=(_nearest(window), _hidden_from(sinks), Band(q=constant(cap), k=zero)))


def _hidden_from(sinks: int) -> Band:
    if sinks < 0:
        raise ValueError("sinks must not be below 0")
    return Band(start=constant(sinks), q=None)
