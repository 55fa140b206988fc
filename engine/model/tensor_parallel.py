"""Tensor parallelism as the decoder sees it: which heads and columns are this rank's, and two collectives."""

import math
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

from engine.errors import InputError
from engine.model.config import AttentionSpec, DeltaNetSpec
from engine_kernels.delta_net import DeltaShape


@dataclass(frozen=True)
class TensorParallel:
    """One rank's place among the ranks. The default is a lone process, which exchanges nothing."""

    rank: int = 0
    size: int = 1

    def shard(self, count: int) -> slice:
        """This rank's part of so many rows or columns."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def local_heads(self, spec: AttentionSpec) -> list[int]:
        return self._heads(spec.heads, "heads")

    def local_kv_heads(self, spec: AttentionSpec) -> list[int]:
        return _shared_heads(self.local_heads(spec), spec.heads // spec.kv_heads)

    def local_value_heads(self, spec: DeltaNetSpec) -> list[int]:
        return self._heads(spec.value_heads, "delta-net heads")

    def local_key_heads(self, spec: DeltaNetSpec) -> list[int]:
        return _shared_heads(self.local_value_heads(spec), spec.value_heads // spec.key_heads)

    def local_shape(self, spec: DeltaNetSpec) -> DeltaShape:
        heads = len(self.local_key_heads(spec)), len(self.local_value_heads(spec))
        return DeltaShape(*heads, spec.key_dim, spec.value_dim, spec.taps)

    def _heads(self, count: int, name: str) -> list[int]:
        if count % self.size:
            fitting = ", ".join(map(str, divisors(count)))
            raise InputError(f"{self.size} ranks cannot divide the model's {count} {name}; {fitting} can")
        return list(range(count)[self.shard(count)])

    def all_reduce(self, part: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(part)
        return part

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Fills the tensor with rank 0's values."""
        if self.size > 1:
            dist.broadcast(tensor, 0)
        return tensor


SINGLE_RANK = TensorParallel()


def _shared_heads(heads: list[int], group: int) -> list[int]:
    """The heads that these read, where `group` share each. One that several ranks need is on each of them.

    The kernels need groups of equal size, so a head may be listed more than once.
    """
    return [head // group for head in heads[:: math.gcd(group, len(heads))]]


def divisors(heads: int) -> list[int]:
    return [ranks for ranks in range(1, heads + 1) if heads % ranks == 0]
