"""Reads the spellings of rotary scaling in a config, old and new, into a chain of our methods."""

from engine.errors import InputError
from engine.model.config import ConfigReader, Positions
from engine.positions.methods import yarn_amplitude
from engine.positions.scaling import Link, Scaling

_ORIGINAL = "original_max_position_embeddings"


def read_rotary(config: ConfigReader, head_dim: int, base: float, fraction: float | None) -> Positions:
    """`base` and `fraction` are the top-level values; a `fraction` of None allows only full rotary."""
    old, new = config.raw("rope_scaling"), config.raw("rope_parameters")
    if not isinstance(old or new or {}, dict):
        raise InputError(f"the rotary scaling should be an object, not {old or new!r}")
    if old and isinstance(new, dict) and old.get("rope_theta", base) != new.get("rope_theta", base):
        # transformers would let rope_scaling replace all of rope_parameters, and lose the trained base.
        raise InputError("it has both rope_scaling and rope_parameters; move the first into the second")
    rope = ConfigReader(old or new or {})
    stated = rope.get(fraction or config.get(1.0, "partial_rotary_factor"), "partial_rotary_factor")
    rotary_dim = int(head_dim * stated)
    if (fraction is None and stated != 1) or rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise InputError(f"this model type cannot rotate {rotary_dim} of {head_dim} head dimensions")
    base = rope.get(base, "rope_theta")
    scaling, window = _read_scaling(config, rope)
    if unknown := rope.unread():
        raise InputError(f"its rotary scaling has keys that are not implemented: {', '.join(unknown)}")
    unscaled_window = config.get(2048, "max_position_embeddings") if scaling.links else None
    return Positions(window, rotary_dim, base, scaling, unscaled_window)


def _read_scaling(config: ConfigReader, rope: ConfigReader) -> tuple[Scaling, int]:
    """The checkpoint's own scaling, and the window that it was last trained for."""
    kind = rope.get("default", "rope_type", "type")
    positions = config.get(2048, "max_position_embeddings")
    # Vicuna-16k and LongChat keep the length before scaling in max_position_embeddings.
    window = max(positions, config.get(positions, "max_sequence_length"))
    original = config.get(rope.get(positions, _ORIGINAL), _ORIGINAL)
    if kind == "default":
        return Scaling(), window

    def required(key: str) -> float:
        value = rope.find(float, key)
        if value is None:
            raise InputError(f"its '{kind}' rotary scaling has no {key}")
        return value

    settings: dict[str, object]
    if kind == "linear":
        name, settings = "linear", {"factor": required("factor")}
    elif kind == "dynamic":
        name, settings = "dynamic-ntk", {"factor": required("factor"), "original_len": positions}
    elif kind == "llama3":
        keys = ("factor", "low_freq_factor", "high_freq_factor")
        name, settings = "llama3", {key: required(key) for key in keys} | {"original_len": original}
    elif kind == "yarn":
        factor = rope.get(positions / original, "factor")
        name, settings = "yarn", {"factor": factor, "original_len": original} | _yarn_options(rope, factor)
        window = max(window, int(original * factor))
    else:
        raise InputError(
            f"its rotary scaling type '{kind}' is not implemented; linear, dynamic, yarn and llama3 are"
        )
    texts = {key: str(value) for key, value in settings.items() if value is not None}
    return Scaling((Link.of(name, texts),)), window


def _yarn_options(rope: ConfigReader, factor: float) -> dict[str, object]:
    rope.raw("finetuned")  # the yarn repository's flag, which only its dynamic form reads
    amplitude = rope.find(float, "attention_factor")
    mscale, mscale_all_dim = rope.raw("mscale"), rope.raw("mscale_all_dim")
    if amplitude is None and mscale and mscale_all_dim:
        amplitude = yarn_amplitude(factor, mscale) / yarn_amplitude(factor, mscale_all_dim)
    return {
        "beta_fast": rope.find(float, "beta_fast"),
        "beta_slow": rope.find(float, "beta_slow"),
        "truncate": rope.find(bool, "truncate"),
        "attention_factor": amplitude,
    }
