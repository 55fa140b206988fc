"""The data that every backend takes.

The operations are the methods of `reference.Backend`, each in plain PyTorch. A faster backend
overrides some of them and must give the same values.
"""

from dataclasses import dataclass

from torch import Tensor

# Tokens in a cache page: whole key tiles for every kernel, and a size that FlashAttention accepts.
PAGE = 256


class BackendUnavailable(RuntimeError):
    """A backend cannot run here. The message says why."""


@dataclass(frozen=True)
class Batch:
    """The requests of one step. Built once by `Backend.batch` and shared by all layers."""

    # Request r owns the tokens token_starts[r] up to token_starts[r + 1].
    token_starts: tuple[int, ...]
    # int32 [requests, pages]. Key j of request r is at slot j % PAGE of page page_table[r, j // PAGE].
    page_table: Tensor
    # int32 [tiles, 3]: request, first row, end row. The rows of one KV head are its query heads,
    # token by token, so a tile reads each key once for all the heads that share it.
    tiles: Tensor


@dataclass(frozen=True)
class Alibi:
    """Adds -slope * (query position - key position) to each score. All float32."""

    slopes: Tensor  # [requests, heads]
    query_positions: Tensor  # [tokens]
    key_positions: Tensor  # [requests, keys]; rows may share storage


@dataclass(frozen=True)
class Rotation:
    """Turns the pairs (t, t + pairs) of each head, then scales the whole head. All float32."""

    cos: Tensor  # [tokens, 1 or KV heads, pairs]
    sin: Tensor
    gain: Tensor  # [tokens]


@dataclass(frozen=True)
class Linear:
    """A weight in the backend's own layout, from `Backend.pack`."""

    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class Norm:
    """LayerNorm if `centered`, else RMSNorm. The weight and bias are float32."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool
