"""Brings a gated delta net's weights into the kernels' layout, with only this rank's heads."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from engine.model.assembly.reader import copied
from engine.model.config import DeltaNetSpec, ModelConfig
from engine.model.families.names import WeightNames
from engine.model.layers.delta_net import DeltaNet
from engine.model.tensor_parallel import TensorParallel
from engine_kernels.contract import Norm
from engine_kernels.delta_net import DeltaWeights
from engine_kernels.reference import Backend


def build_delta_net(
    config: ModelConfig,
    spec: DeltaNetSpec,
    tp: TensorParallel,
    names: WeightNames,
    layer: str,
    take: Callable[..., Tensor],
    backend: Backend,
) -> DeltaNet:
    at, hidden = f"{layer}.{names.delta_net}", config.hidden
    keys, values = spec.key_heads * spec.key_dim, spec.value_heads * spec.value_dim
    value_heads = tp.local_value_heads(spec)

    def projections(name: str, *heights: int) -> Sequence[Tensor]:
        matrix = take(f"{at}.in_proj_{name}.weight", sum(heights), hidden)
        if not names.delta_net_grouped:
            return matrix.split_with_sizes(heights)
        shares = [height // spec.key_heads for height in heights]
        return [part.flatten(0, 1) for part in matrix.unflatten(0, (spec.key_heads, -1)).split(shares, dim=1)]

    def of_key_heads(rows: Tensor) -> Tensor:
        return torch.unflatten(rows, 0, (spec.key_heads, -1))[tp.local_key_heads(spec)].flatten(0, 1)

    def of_value_heads(rows: Tensor) -> Tensor:
        return torch.unflatten(rows, 0, (spec.value_heads, -1))[value_heads].flatten(0, 1)

    def channels(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        return [of_key_heads(q), of_key_heads(k), of_value_heads(v)]

    def float32(weight: Tensor) -> Tensor:
        return weight.to(backend.device, torch.float32, copy=True).contiguous()

    if names.delta_net_grouped:
        *qkv, z = projections("qkvz", keys, keys, values, values)
        b, a = projections("ba", spec.value_heads, spec.value_heads)
    else:
        qkv, [z] = list(projections("qkv", keys, keys, values)), projections("z", values)
        [b], [a] = projections("b", spec.value_heads), projections("a", spec.value_heads)
    convolution = take(f"{at}.conv1d.weight", 2 * keys + values, 1, spec.taps)[:, 0]
    weights = DeltaWeights(
        tp.local_shape(spec),
        float32(torch.cat(channels(*convolution.split([keys, keys, values]))).T),
        decay_rate=float32(take(f"{at}.A_log", spec.value_heads)[value_heads]).exp(),
        decay_bias=float32(take(f"{at}.dt_bias", spec.value_heads)[value_heads]),
        # Unlike the model's other norms, this one adds nothing to its weight.
        norm=Norm(float32(take(f"{at}.norm.weight", spec.value_dim)), None, config.norm_eps, centered=False),
    )
    projection = torch.cat([of_value_heads(z), *channels(*qkv), of_value_heads(b), of_value_heads(a)])
    out = take(f"{at}.out_proj.weight", hidden, values)[:, tp.shard(values)]
    return DeltaNet(backend.pack(projection), weights, backend.pack(copied(out)))
