"""Reads a family's safetensors into the decoder's one layout, a tensor at a time."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.errors import InputError
from engine.model.checkpoint import Checkpoint
from engine.model.config import ModelConfig
from engine.model.decoder import Decoder, Layer
from engine.model.families import WeightNames
from engine_kernels.contract import Linear, Norm
from engine_kernels.reference import Backend

_FLOAT_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class _Tensors:
    """The tensors of all shards, by name without the family's prefix. Each can be taken once."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._owner = checkpoint.name
        self.left: dict[str, tuple[Path, str]] = {}
        self.dtypes: dict[str, str] = {}
        names = checkpoint.family.names
        for path in checkpoint.weight_files:
            try:
                with safe_open(path, "pt") as file:
                    stored = {key: file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
            except (OSError, SafetensorError) as error:
                raise InputError(f"cannot read {path}; it may be cut off: {error}") from error
            for key, dtype in stored.items():
                name = key.removeprefix(names.prefix)
                if key.endswith(names.buffers):
                    continue
                if name in self.left:
                    raise InputError(f"{self._owner} holds the weight {name} twice")
                if dtype not in _FLOAT_DTYPES:
                    raise InputError(
                        f"{key} of {self._owner} is {dtype}; quantised weights are not supported"
                    )
                self.left[name], self.dtypes[name] = (path, key), dtype

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self.left:
            raise InputError(f"{self._owner} lacks the weight {name}, which its config calls for")
        path, key = self.left.pop(name)
        # A copy lets the file's mapping go, and with it the memory of the pages that were read.
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(key).clone()
        if tensor.shape != shape:
            raise InputError(
                f"{key} of {self._owner} has shape {tuple(tensor.shape)}, but its config calls for {shape}"
            )
        return tensor


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """The config's word, or else the embedding's dtype."""
    named = getattr(torch, checkpoint.stored_dtype or "", None)
    if isinstance(named, torch.dtype):
        return named
    embedding = f"{checkpoint.family.names.embedding}.weight"
    return _FLOAT_DTYPES[_Tensors(checkpoint).dtypes.get(embedding, "F32")]


def load_decoder(checkpoint: Checkpoint, backend: Backend) -> Decoder:
    config, names, tensors = checkpoint.config, checkpoint.family.names, _Tensors(checkpoint)
    if config.tied and f"{names.head}.weight" in tensors.left:
        shape = (config.vocab, config.hidden)
        embedding = _Tensors(checkpoint).take(f"{names.embedding}.weight", *shape)
        if not torch.equal(tensors.take(f"{names.head}.weight", *shape), embedding):
            raise InputError(
                f"the config of {checkpoint.name} ties the head to the embedding, but its weights differ; "
                "set tie_word_embeddings to false to use the saved head"
            )
    decoder = build_decoder(config, names, tensors.take, backend)
    if tensors.left:
        some = ", ".join(sorted(tensors.left)[:3])
        raise InputError(
            f"{checkpoint.name} has {len(tensors.left)} weights that its config has no use for: {some}"
        )
    return decoder


def build_decoder(
    config: ModelConfig, names: WeightNames, take: Callable[..., Tensor], backend: Backend
) -> Decoder:
    """`take(name, *shape)` gives a weight."""
    hidden, qkv_widths = config.hidden, [heads * config.head_dim for heads in config.qkv_heads]

    def norm(name: str) -> Norm:
        def part(kind: str) -> Tensor:
            return take(f"{name}.{kind}", hidden).to(backend.device, torch.float32)

        return Norm(
            part("weight"), part("bias") if config.layer_norm else None, config.norm_eps, config.layer_norm
        )

    def linear(
        at: str, parts: Sequence[str], rows: Sequence[int], columns: int, bias: bool, grouped: bool = False
    ) -> Linear:
        def joined(kind: str, *width: int) -> Tensor:
            heights = rows if len(parts) > 1 else [sum(rows)]
            pieces = zip(parts, heights, strict=True)
            whole = torch.cat([take(f"{at}.{part}.{kind}", height, *width) for part, height in pieces])
            return _ungroup(whole, rows, config.kv_heads) if grouped else whole

        return backend.pack(joined("weight", columns), joined("bias") if bias else None)

    def layer(at: str) -> Layer:
        return Layer(
            attention_norm=norm(f"{at}.{names.attention_norm}"),
            qkv=linear(at, names.qkv, qkv_widths, hidden, config.qkv_bias, names.qkv_grouped),
            out=linear(at, [names.out], [hidden], qkv_widths[0], config.out_bias),
            mlp_norm=norm(f"{at}.{names.mlp_norm}"),
            mlp_in=linear(
                at, names.mlp_in, [config.mlp_hidden] * (1 + config.gated), hidden, config.mlp_bias
            ),
            mlp_out=linear(at, [names.mlp_out], [hidden], config.mlp_hidden, config.mlp_bias),
        )

    embedding = backend.place(take(f"{names.embedding}.weight", config.vocab, hidden))
    return Decoder(
        config,
        backend,
        embedding=embedding,
        embedding_norm=norm(names.embedding_norm) if config.embedding_norm else None,
        layers=[layer(f"{names.layers}.{index}") for index in range(config.layers)],
        final_norm=norm(names.final_norm),
        head=backend.pack_head(
            embedding if config.tied else take(f"{names.head}.weight", config.vocab, hidden)
        ),
    )


def _ungroup(fused: Tensor, widths: Sequence[int], kv_heads: int) -> Tensor:
    """Reorders rows from (queries, key, value) for each KV head to all queries, all keys, all values."""
    parts = fused.unflatten(0, (kv_heads, -1)).split([width // kv_heads for width in widths], dim=1)
    return torch.cat([part.flatten(0, 1) for part in parts])
