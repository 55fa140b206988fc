"""The one decoder. Families differ only in its config and in how their weights are read."""

from dataclasses import dataclass
from functools import reduce

import torch.nn.functional as F
from torch import Tensor

from engine.model.config import ModelConfig
from engine.runtime.cache import LayerCache
from engine.runtime.step import Step, Tables
from engine_kernels.contract import Linear, Norm
from engine_kernels.reference import Backend


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    out: Linear
    mlp_norm: Norm
    mlp_in: Linear
    mlp_out: Linear


@dataclass(frozen=True)
class Decoder:
    config: ModelConfig
    backend: Backend
    embedding: Tensor
    embedding_norm: Norm | None
    layers: list[Layer]
    final_norm: Norm
    head: list[Linear]

    def forward(self, step: Step, cache: list[LayerCache]) -> Tensor:
        """The final hidden state of each token of the step, whose keys and values join the cache."""
        ops = self.backend
        # The residual stream is float32 in every dtype. A block's output is added by the norm after it.
        residual = F.embedding(step.tokens, self.embedding).float()
        if self.embedding_norm:
            residual = ops.add_norm(residual, None, self.embedding_norm).float()
        update = None
        for layer, tables, pages in zip(self.layers, step.tables, cache, strict=True):
            x = ops.add_norm(residual, update, layer.attention_norm)
            attended = self._attention(x, layer, step, tables, pages)
            if self.config.parallel_residual:
                x = ops.add_norm(residual, None, layer.mlp_norm)
                residual += attended
            else:
                x = ops.add_norm(residual, attended, layer.mlp_norm)
            x = ops.activate(ops.linear(x, layer.mlp_in), self.config.activation, self.config.gated)
            update = ops.linear(x, layer.mlp_out)
        return ops.add_norm(residual, update, self.final_norm)

    def _attention(self, x: Tensor, layer: Layer, step: Step, tables: Tables, pages: LayerCache) -> Tensor:
        ops, head_dim = self.backend, self.config.head_dim
        q, k, v = ops.linear(x, layer.qkv).unflatten(1, (-1, head_dim)).split(self.config.qkv_heads, dim=1)
        ops.store_values(pages.values, step.slots, v)
        for keys, rotation in zip(pages.keys, tables.key_rotations, strict=False):
            ops.store_keys(keys, step.slots, k, rotation)
        parts = (
            ops.attend(
                ops.rotate(q, band.rotation),
                pages.keys[band.key_copy],
                pages.values,
                band.batch,
                head_dim**-0.5,
            )
            for band in tables.bands
        )
        out, _ = reduce(lambda a, b: ops.merge(*a, *b), parts)
        return ops.linear(out.flatten(1), layer.out)
