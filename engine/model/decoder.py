"""The one decoder. Families differ only in its config and in how their weights are read."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.model import attention
from engine.model.config import ModelConfig
from engine.model.inputs import LayerCache, Step, Tables
from engine.model.mlp import Experts, Mlp
from engine_kernels.contract import Linear, Norm
from engine_kernels.reference import Backend


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    qk_norms: list[Norm]  # none, or one for q and one for k
    out: Linear
    mlp_norm: Norm
    mlp: Mlp | Experts
    output_norms: list[Norm]  # none, or one after attention and one after the MLP


@dataclass(frozen=True)
class Decoder:
    """The residual stream is float32 in every dtype. A block's update is added by the norm after it."""

    config: ModelConfig
    backend: Backend
    embedding: Tensor | None  # like the head, only on the first rank
    embedding_norm: Norm | None
    layers: list[Layer]
    final_norm: Norm
    head: list[Linear]

    def forward(self, step: Step, cache: list[LayerCache]) -> Tensor:
        """The final hidden state of the rows that the step keeps. All its keys and values join the cache."""
        residual, update = self.embed(step.tokens), None
        for layer, tables, pages in zip(self.layers, step.tables, cache, strict=True):
            residual, update = self.run_layer(layer, residual, update, step.slots, tables, pages)
        return self.finish(residual, update)

    def embed(self, tokens: Tensor) -> Tensor:
        config = self.config
        if self.embedding is None:
            return config.split.from_first(tokens.new_empty(len(tokens), config.hidden, dtype=torch.float32))
        x = F.embedding(tokens, self.embedding)
        if scale := config.embedding_scale:
            x = x * float(torch.tensor(scale, dtype=x.dtype))  # rounded, as in training
        x = self._normed(x, self.embedding_norm) if self.embedding_norm else x
        return config.split.from_first(x.float())

    def run_layer(
        self,
        layer: Layer,
        residual: Tensor,
        update: Tensor | None,
        slots: Tensor,
        tables: Tables,
        pages: LayerCache,
    ) -> tuple[Tensor, Tensor | None]:
        ops, config = self.backend, self.config
        q, k, v = self._project(ops.add_norm(residual, update, layer.attention_norm), layer)
        attention.store(ops, k, v, slots, tables, pages)
        if tables.kept is not None:
            residual = residual.index_select(0, tables.kept)
            q = q.index_select(0, tables.kept)
        if not len(q):
            return residual, None
        heads = attention.attend(ops, q, tables, pages, config.scale)
        attended = config.split.summed(ops.linear(heads.flatten(1), layer.out))
        if layer.output_norms:
            attended = self._normed(attended, layer.output_norms[0])
        if config.parallel_residual:
            x = ops.add_norm(residual, None, layer.mlp_norm)
            residual += attended
        else:
            x = ops.add_norm(residual, attended, layer.mlp_norm)
        update = config.split.summed(layer.mlp(ops, x))
        return residual, self._normed(update, layer.output_norms[1]) if layer.output_norms else update

    def finish(self, residual: Tensor, update: Tensor | None) -> Tensor:
        return self.backend.add_norm(residual, update, self.final_norm) if len(residual) else residual

    def _project(self, x: Tensor, layer: Layer) -> tuple[Tensor, Tensor, Tensor]:
        config, qkv = self.config, self.backend.linear(x, layer.qkv)
        if config.qkv_clip:
            qkv.clamp_(-config.qkv_clip, config.qkv_clip)
        heads, kv_heads = len(config.own_heads), len(config.own_kv_heads)
        q, k, v = qkv.unflatten(1, (-1, config.head_dim)).split([heads, kv_heads, kv_heads], dim=1)
        if layer.qk_norms:
            q = self._normed(q, layer.qk_norms[0])
            k = self._normed(k, layer.qk_norms[1])
        return q, k, v

    def _normed(self, x: Tensor, norm: Norm) -> Tensor:
        return self.backend.add_norm(x.flatten(0, -2).float().contiguous(), None, norm).view(x.shape)
