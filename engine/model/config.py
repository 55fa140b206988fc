"""The switches of the one decoder, and a reader for config.json that notices what it did not read."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from engine.errors import InputError
from engine.positions.plan import Context, Plan, unscaled
from engine.positions.scaling import Scaling

log = logging.getLogger(__name__)
_T = TypeVar("_T", int, float, bool, str)


@dataclass(frozen=True)
class Positions:
    """How the checkpoint was trained to position tokens."""

    window: int
    rotary_dim: int = 0  # 0 means ALiBi
    base: float = 10_000.0
    scaling: Scaling = field(default_factory=Scaling)
    unscaled_window: int | None = None  # where it differs

    def window_under(self, scaling: Scaling) -> int:
        """Stripping the checkpoint's scaling also takes away the length that it added."""
        return (self.unscaled_window if scaling.strips else None) or self.window


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_hidden: int
    positions: Positions
    activation: str
    gated: bool
    layer_norm: bool  # with a bias, as opposed to RMSNorm
    norm_eps: float
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    tied: bool
    embedding_norm: bool = False
    parallel_residual: bool = False

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise InputError(f"{self.heads} query heads cannot be shared among {self.kv_heads} KV heads")

    @property
    def qkv_heads(self) -> tuple[int, int, int]:
        return self.heads, self.kv_heads, self.kv_heads

    @property
    def layer_parameters(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return self.hidden * (attention + (2 + self.gated) * self.mlp_hidden)

    def plans(self, scaling: Scaling, prompt_len: int, total_len: int) -> list[Plan]:
        """Each layer's plan: the user's methods on top of the checkpoint's own."""
        own = self.positions
        shape = (
            self.heads,
            self.kv_heads,
            self.head_dim,
            own.rotary_dim,
            own.base,
            own.window_under(scaling),
        )
        contexts = (Context(layer, *shape, prompt_len, total_len) for layer in range(self.layers))
        return [scaling.apply(own.scaling.apply(unscaled(ctx), ctx), ctx) for ctx in contexts]


# Keys that other programs write, and that cannot change a forward pass.
_HARMLESS = re.compile(
    r"_.*|.*_token_id|.*dropout.*|.*_pdrop|.*_fusion|unsloth.*|transformers.*|output_.*|use_cache"
    r"|architectures|initializer_range|pretraining_tp|is_llama_config|is_decoder|gradient_checkpointing"
    r"|attention_softmax_in_fp32|skip_bias_add.*|offset_alibi|return_dict|id2label|label2id|max_length"
)
# A key that we do not know, but whose name is that of a part of the mathematics.
_MATHEMATICAL = re.compile(
    r"rope|rotary|alibi|position|window|softcap|scal(e|ing)|multiplier|norm|bias|clip|expert"
    r"|attention|attn|quantiz|compression|layer_types|residual|logit"
)


class ConfigReader:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self._read: set[str] = set()

    def raw(self, key: str) -> Any:
        self._read.add(key)
        return self._values.get(key)

    def find(self, kind: type[_T], *spellings: str) -> _T | None:
        """The value under the first spelling that has one. Numbers must be positive."""
        present = [(key, value) for key in spellings if (value := self.raw(key)) is not None]
        if not present:
            return None
        key, value = present[0]
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise InputError(f"{key} should be of type {kind.__name__}, not {value!r}")
        if kind in (int, float) and not value > 0:
            raise InputError(f"{key} must be above 0, not {value!r}")
        return kind(value)

    def get(self, default: _T, *spellings: str) -> _T:
        value = self.find(type(default), *spellings)
        return default if value is None else value

    def size(self, *spellings: str) -> int:
        value = self.find(int, *spellings)
        if value is None:
            raise InputError(f"{spellings[0]} is missing")
        return value

    def refuse(self, key: str) -> None:
        if self.raw(key):
            raise InputError(f"it sets {key}, which is not implemented")

    def unread(self) -> list[str]:
        """The keys that are set, and that nothing asked for."""
        unset: tuple[object, ...] = (None, False, "", [], {})
        return [key for key, value in self._values.items() if key not in self._read and value not in unset]

    def check_unread(self) -> None:
        unknown = [key for key in self.unread() if not _HARMLESS.fullmatch(key)]
        if serious := [key for key in unknown if _MATHEMATICAL.search(key)]:
            raise InputError(
                f"it sets {', '.join(serious)}, which is not implemented for this model type and could "
                "change the results. If the model does not use it, remove it from a copy of the config"
            )
        if unknown:
            log.warning("Ignoring these keys of config.json: %s", ", ".join(unknown))
