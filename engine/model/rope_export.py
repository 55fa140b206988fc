"""The reverse of rope_config: a chain of our methods, as the config that transformers and vLLM read."""

import math
from dataclasses import dataclass, replace
from typing import Any

from engine.errors import InputError
from engine.methods.parameters import AUTO, Numbers
from engine.methods.positions.frequencies import ntk_by_parts, yarn_amplitude
from engine.methods.positions.plan import Context, Plan, unscaled
from engine.methods.spec import Chain, Link
from engine.model.config import ModelConfig, Positions
from engine.model.families.gemma4 import GEMMA4_ROPE
from engine.model.families.olmo import OLMO3_BASE
from engine.model.plans import context, layer_plans
from engine.model.rope_config import MROPE_KEYS, ORIGINAL

_BASES = ("ntk", "theta")
_RAMPS = ("yarn", "ntk-by-parts", "llama3", "mrrope")  # which pairs they scale depends on the base
_TYPES = {"linear": "linear", "dynamic-ntk": "dynamic", "llama3": "llama3", "longrope": "longrope"}
_TYPES |= {"yarn": "yarn", "ntk-by-parts": "yarn", "mrrope": "longrope"}
# The model types whose configs give the full-attention layers a rotation of their own.
_BY_LAYER_TYPE = ("gemma3", "gemma3_text", "gemma4", "gemma4_text", "olmo3")


@dataclass(frozen=True)
class Rope:
    base: float
    scaling: dict[str, Any]  # rope_type, and its parameters
    length: int  # max_position_embeddings
    head_dim: int
    not_in_vllm: str | None  # the reason


def express(config: ModelConfig, model_type: str, scaling: Chain) -> Rope:
    """The checkpoint's own scaling with `scaling` on top. Raises InputError if no config says that."""
    _check_model(config, model_type)
    ctx = context(config, scaling, config.positions.window, config.positions.window)
    configured = () if scaling.strips else config.positions.scaling.links
    links = [
        link.resolved(ctx, fit=False) for link in (*configured, *scaling.links) if not link.method.is_baseline
    ]
    for link in links:
        if link.method.source_hash:  # it may have the name of a built-in method
            raise InputError(f"{link.name} is a plug-in, and a config cannot hold its code")
        if link.name not in (*_BASES, *_TYPES):
            known = ", ".join([*_BASES, *_TYPES])
            raise InputError(f"longscore has no way to say {link.name} in a config; it writes {known}")
        if AUTO in dict(link.settings).values():
            raise InputError(f"auto fits {link.name} to each length, and a config holds one number; give one")
    layer_plans(config, scaling, ctx.trained_len, ctx.trained_len)  # refuses bad parameters
    bases, typed = ([link for link in links if (link.name in _BASES) == wanted] for wanted in (True, False))
    hint = ". The checkpoint has a scaling of its own, which none+ in front replaces" * bool(configured)
    if bases and (ramp := next((link for link in typed if link.name in _RAMPS), None)):
        raise InputError(
            f"a config would lay {ramp.name}'s ramp over the new base, not the trained one{hint}"
        )
    if len(typed) > 1 and any(link.name != "linear" for link in typed):
        raise InputError(
            f"a config holds one type of scaling, not {' and '.join(k.name for k in typed)}{hint}"
        )
    rope = _spelled(typed, ctx)
    _check_type(rope, model_type)
    rope |= _fixed_parts(config.positions, rope)
    reach = scaling.reach(ctx) or math.inf
    length = max(ctx.trained_len, round(reach)) if math.isfinite(reach) else ctx.trained_len
    if rope["rope_type"] == "dynamic":
        length = rope.pop(ORIGINAL)  # transformers starts to scale at max_position_embeddings
    elif rope["rope_type"] in ("yarn", "longrope"):
        length = round(rope[ORIGINAL] * rope["factor"])
    base = ctx.base * math.prod(_base_ratio(link, ctx) for link in bases)
    return Rope(base, rope, length, config.attention.head_dim, _not_in_vllm(rope))


def written(raw: dict[str, Any], rope: Rope) -> dict[str, Any]:
    """A config with that rotation, spelled as the config was, so that what read the original reads it too."""
    model_type = raw["model_type"]
    if "text_config" in raw or model_type in ("gemma3", "gemma4"):
        text = {"model_type": "mistral" if model_type == "mistral3" else f"{model_type}_text"}
        return raw | {"text_config": written(text | (raw.get("text_config") or {}), rope)}
    raw = _with_layer_types_spelled(raw, rope)
    old = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    old, kept = old.get("full_attention") or old, list(MROPE_KEYS)
    kept += ["partial_rotary_factor"] if rope.scaling["rope_type"] == "proportional" else []
    rope = replace(rope, scaling=rope.scaling | {key: old[key] for key in kept if key in old})
    stale = ("rope_scaling", "rope_condense_ratio", "max_sequence_length")
    config = {key: raw[key] for key in raw if key not in stale} | {"max_position_embeddings": rope.length}
    if model_type == "mixtral":  # transformers leaves it None there, and its scalings then fail
        config["head_dim"] = rope.head_dim
    # This key holds over the nested one, and Phi-3 has a default for it.
    if ORIGINAL in rope.scaling and (ORIGINAL in raw or model_type == "phi3"):
        config[ORIGINAL] = rope.scaling[ORIGINAL]
    bases = [key for key in ("rotary_emb_base", "rope_theta") if key in raw]
    section = rope.scaling | {"rope_theta": rope.base}
    if not (parameters := raw.get("rope_parameters")):
        config.pop("rope_parameters", None)
        bases.append("rotary_emb_base" if model_type == "gpt_neox" else "rope_theta")
        config["rope_scaling"] = None if rope.scaling == {"rope_type": "default"} else rope.scaling
    elif model_type in _BY_LAYER_TYPE:
        config["rope_parameters"] = parameters | {"full_attention": section}
    else:
        config["rope_parameters"] = section
    for old in (parameters or {}, raw.get("rope_scaling") or {}):
        if "partial_rotary_factor" in old:
            key = "rotary_pct" if model_type == "gpt_neox" else "partial_rotary_factor"
            config[key] = section["partial_rotary_factor"] = old["partial_rotary_factor"]
    return config | dict.fromkeys(bases, rope.base)


def _with_layer_types_spelled(raw: dict[str, Any], rope: Rope) -> dict[str, Any]:
    """Adds rope_parameters where no other spelling can say a new rotation."""
    if raw.get("rope_parameters"):
        return raw
    if raw["model_type"] == "gemma4_text":
        return raw | {"rope_parameters": GEMMA4_ROPE}
    if raw["model_type"] == "olmo3" and rope.base != OLMO3_BASE:
        sliding = {"sliding_attention": {"rope_type": "default", "rope_theta": OLMO3_BASE}}
        return {key: raw[key] for key in raw if key != "rope_theta"} | {"rope_parameters": sliding}
    return raw


def _fixed_parts(positions: Positions, rope: dict[str, Any]) -> dict[str, Any]:
    """The keys for what the model has under every method, and a config keeps among its scaling's."""
    if positions.turning_pairs is not None:
        if rope["rope_type"] not in ("default", "linear"):
            raise InputError("transformers' proportional RoPE takes only linear or a new base (ntk, theta)")
        return {"rope_type": "proportional"}
    if gain := positions.query_gain:
        if rope["rope_type"] == "dynamic" or rope.get(ORIGINAL, gain.period) != gain.period:
            raise InputError(
                f"the queries' gain also reads {ORIGINAL}, so a scaling needs original_len={gain.period}"
            )
        return {"llama_4_scaling_beta": gain.beta, ORIGINAL: gain.period}
    return {}


def _check_model(config: ModelConfig, model_type: str) -> None:
    if not config.positions.rotary_dim:
        raise InputError(f"a {model_type} model uses ALiBi, and transformers has no scaling for that")
    # Our methods act on the full-attention layers, or else on all.
    by_layer_type = model_type in _BY_LAYER_TYPE
    if by_layer_type and config.attention.sliding_window:
        raise InputError("the model has no full-attention layer, and its config's scaling is for those")
    skipped = (
        spec for index, spec in config.attention_layers.items() if index not in config.long_range_layers
    )
    if not by_layer_type and any(spec.use_rope for spec in skipped):
        raise InputError(
            "longscore scales only its full-attention layers, and its config would scale them all"
        )


def _check_type(rope: dict[str, Any], model_type: str) -> None:
    if model_type == "phi3" and rope["rope_type"] not in ("default", "longrope"):
        raise InputError("transformers' Phi-3 takes only longrope or a new base (ntk, theta)")
    if model_type in _BY_LAYER_TYPE and rope.get("truncate") is False:
        raise InputError(f"transformers' {model_type} ignores truncate=false")


def _base_ratio(link: Link, ctx: Context) -> float:
    values: dict[str, Any] = dict(link.settings)
    if link.name == "theta":
        return float(values["base"] / ctx.base)
    return float(values["alpha"] ** (ctx.rotary_dim / (ctx.rotary_dim - 2)))


def _spelled(links: list[Link], ctx: Context) -> dict[str, Any]:
    """Of one method, or of several that are all linear."""
    if not links:
        return {"rope_type": "default"}
    name = links[0].name
    settings = list[dict[str, Any]](dict(link.settings) for link in links)
    rope: dict[str, Any] = {"rope_type": _TYPES[name]}
    for key, value in settings[0].items():
        rope[ORIGINAL if key == "original_len" else key] = (
            value.tensor().tolist() if isinstance(value, Numbers) else value
        )
    rope["factor"] = math.prod(each["factor"] for each in settings)
    if rope["factor"] < 1:
        raise InputError(
            f"transformers calls a factor below 1 invalid, and that of {name} is {rope['factor']:g}"
        )
    if name == "ntk-by-parts":
        rope["attention_factor"] = 1.0
    if name == "longrope":
        rope.setdefault("short_factor", [1.0] * len(ctx.pairs))
        ramped = ntk_by_parts(unscaled(ctx), ctx, factor=rope["factor"], original_len=rope[ORIGINAL])
        rope.setdefault("long_factor", _divisors(ramped, ctx))
    if name == "mrrope":  # no type has its ramp, so longrope's tables spell it out
        table = _divisors(Chain((links[0],)).apply(unscaled(ctx), ctx), ctx)
        amplitude = rope.get("attention_factor", yarn_amplitude(rope["factor"]))
        rope = {key: rope[key] for key in ("rope_type", "factor", ORIGINAL)}
        rope |= {"short_factor": table, "long_factor": table, "attention_factor": amplitude}
    return rope


def _divisors(plan: Plan, ctx: Context) -> list[float]:
    """What the plan divides each pair's frequency by."""
    assert plan.freq
    divisors: list[float] = (ctx.theta / plan.freq(ctx.theta.new_zeros(1, 1))).flatten().tolist()
    return divisors


def _not_in_vllm(rope: dict[str, Any]) -> str | None:
    if rope["rope_type"] == "dynamic":
        return "vLLM builds one table at start-up, so its dynamic NTK does not follow the length"
    if rope["rope_type"] == "longrope" and "attention_factor" in rope:
        return "vLLM ignores longrope's attention_factor"
    if rope["rope_type"] == "longrope" and rope["short_factor"] != rope["long_factor"]:
        return "vLLM picks one of longrope's two tables at start-up, and not for each request"
    return None
