"""Brings a family's weights into the decoder's one layout. Fused and interleaved forms end here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.model.config import ModelConfig
from engine.model.decoder import Decoder, Layer
from engine.model.families.names import MlpNames, WeightNames
from engine.model.mlp import Experts, Mlp
from engine_kernels.contract import Linear, Norm
from engine_kernels.reference import Backend


def build_decoder(
    config: ModelConfig, names: WeightNames, take: Callable[..., Tensor], backend: Backend
) -> Decoder:
    """`take(name, *shape)` gives a view of a weight. Only this rank's part is read, and no view is kept."""
    parts = _Assembly(config, names, take, backend)
    shape = (config.vocab, config.hidden)
    embedding, head = None, []
    if config.split.rank == 0:
        embedding = backend.place(_copy(take(f"{names.embedding}.weight", *shape)))
        head = backend.pack_head(embedding if config.tied else _copy(take(f"{names.head}.weight", *shape)))
    return Decoder(
        config,
        backend,
        head=head,
        embedding=embedding,
        embedding_norm=parts.norm(names.embedding_norm) if config.embedding_norm else None,
        layers=[parts.layer(index) for index in range(config.layers)],
        final_norm=parts.norm(names.final_norm),
    )


def _copy(view: Tensor) -> Tensor:
    return view.clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class _Assembly:
    config: ModelConfig
    names: WeightNames
    take: Callable[..., Tensor]
    backend: Backend

    def layer(self, index: int) -> Layer:
        config = self.config
        names = self.names
        at = f"{self.names.layers}.{index}"
        routed = config.mixture is not None and index in config.mixture.layers
        return Layer(
            attention_norm=self.norm(f"{at}.{names.attention_norm}"),
            qkv=self._linear(lambda kind, *width: self._qkv(at, kind, *width), config.qkv_bias),
            qk_norms=[
                self.norm(f"{at}.{name}", config.head_dim) for name in names.qk_norms if config.qk_norm
            ],
            out=self._output(f"{at}.{names.out}", config.heads * config.head_dim, config.out_bias),
            mlp_norm=self.norm(f"{at}.{names.mlp_norm}"),
            mlp=self._experts(f"{at}.{names.mixture}")
            if routed
            else self._mlp(at, names.mlp, config.mlp_hidden),
            output_norms=[self.norm(f"{at}.{name}") for name in names.output_norms if config.output_norms],
        )

    def norm(self, name: str, width: int | None = None) -> Norm:
        config = self.config

        def part(kind: str) -> Tensor:
            stored = self.take(f"{name}.{kind}", width or config.hidden)
            return stored.to(self.backend.device, torch.float32, copy=True)

        bias = part("bias") if config.norm_bias else None
        return Norm(part("weight") + config.norm_offset, bias, config.norm_eps, config.layer_norm)

    def _qkv(self, at: str, kind: str, *width: int) -> Tensor:
        config, names = self.config, self.names
        heights = [heads * config.head_dim for heads in (config.heads, config.kv_heads, config.kv_heads)]
        if names.qkv_grouped:
            fused = self.take(f"{at}.{names.qkv[0]}.{kind}", sum(heights), *width)
            sizes = [height // config.kv_heads for height in heights]
            parts = fused.unflatten(0, (config.kv_heads, -1)).split(sizes, dim=1)
        else:
            parts = self._parts(at, names.qkv, kind, heights, width)
        q, k, v = (part.view(config.kv_heads, -1, config.head_dim, *width) for part in parts)
        heads, group = torch.tensor(config.own_heads), q.shape[1]
        q = q[heads // group, heads % group]
        k = k[config.own_kv_heads, 0]
        v = v[config.own_kv_heads, 0]
        if names.interleaved:
            pairs = config.positions.rotary_dim
            order = [*range(0, pairs, 2), *range(1, pairs, 2), *range(pairs, config.head_dim)]
            q, k = q[:, order], k[:, order]
        return torch.cat([q, k, v]).flatten(0, 1)

    def _mlp(self, at: str, names: MlpNames, hidden: int) -> Mlp:
        config = self.config

        def inputs(kind: str, *width: int) -> Tensor:
            parts = self._parts(at, names.inputs, kind, [hidden] * (1 + config.gated), width)
            return torch.cat([part[config.split.share(hidden)] for part in parts])

        output = self._output(f"{at}.{names.output}", hidden, config.mlp_bias)
        return Mlp(self._linear(inputs, config.mlp_bias), output, config.activation, config.gated)

    def _experts(self, at: str) -> Experts:
        mixture = self.config.mixture
        assert mixture
        router = self.backend.pack(_copy(self.take(f"{at}.gate.weight", mixture.experts, self.config.hidden)))
        experts = [
            self._mlp(f"{at}.experts.{e}", self.names.expert, mixture.hidden) for e in range(mixture.experts)
        ]
        return Experts(router, experts, mixture.chosen, mixture.renormalised)

    def _parts(
        self, at: str, names: Sequence[str], kind: str, heights: Sequence[int], width: Sequence[int]
    ) -> tuple[Tensor, ...]:
        """From a matrix each, or from one that stacks them."""
        if len(names) == 1:
            return tuple(self.take(f"{at}.{names[0]}.{kind}", sum(heights), *width).split(list(heights)))
        pieces = zip(names, heights, strict=True)
        return tuple(self.take(f"{at}.{name}.{kind}", height, *width) for name, height in pieces)

    def _linear(self, read: Callable[..., Tensor], bias: bool) -> Linear:
        """A layer that reads the residual stream."""
        return self.backend.pack(read("weight", self.config.hidden), read("bias") if bias else None)

    def _output(self, name: str, columns: int, bias: bool) -> Linear:
        """A layer that writes to it. The ranks' outputs are summed, so only the first adds the bias."""
        hidden, split = self.config.hidden, self.config.split
        weight = _copy(self.take(f"{name}.weight", hidden, columns)[:, split.share(columns)])
        adds_bias = bias and split.rank == 0
        return self.backend.pack(weight, _copy(self.take(f"{name}.bias", hidden)) if adds_bias else None)
