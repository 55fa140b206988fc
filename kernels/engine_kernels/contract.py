"""The data that every backend takes.

The operations are the methods of `reference.Backend`, each in plain PyTorch. A faster backend
overrides some of them and must give the same values.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Tokens in a cache page: whole key tiles for every kernel.
PAGE = 256
# The most tokens that a request has in a decode step: its newest one, and a draft.
DECODE_TOKENS = 8
# The most key blocks in a page that can each have a summary.
PAGE_SUMMARIES = 16
# The slot of a token that only pads a step to the size of a CUDA graph. Nothing is stored for it.
NO_SLOT = -1
# gpt-oss's gated activation: gate * sigmoid(alpha * gate) * (up + 1), where the gate is at most the limit,
# and `up` is within the limit on both sides.
CLAMPED_SWIGLU, SWIGLU_ALPHA, SWIGLU_LIMIT = "clamped_swiglu", 1.702, 7.0


class BackendUnavailable(RuntimeError):
    """A backend cannot run here, or cannot run this plan. The message says why."""


@dataclass(frozen=True)
class Alibi:
    """Adds -slope * (query position - key position) to each score. All float32."""

    slopes: Tensor  # [requests, heads]
    query_positions: Tensor  # [tokens]
    key_positions: Tensor | None = None  # [requests, keys]; None if a key's position is its index


@dataclass(frozen=True)
class KeyBounds:
    """Which keys each token of a step attends to. `lo` and `hi` are on the host."""

    # Request r owns the tokens token_starts[r] up to token_starts[r + 1]. Any later tokens are padding.
    token_starts: tuple[int, ...]
    # The block tables: key j of request r is at slot j % PAGE of page pages[r][j // PAGE].
    # j counts the keys that are in the cache, so it need not be a token's index.
    # In a decode step, they are an int32 tensor that is on the device already, and may have spare rows.
    # The rows of such a tensor, and those of `Alibi.key_positions`, may all be one in memory.
    pages: Sequence[Sequence[int]] | Tensor
    # int32 [tokens]: token t sees the keys lo[t] <= j < hi[t]. All keys below a `hi` have been stored.
    lo: Tensor
    hi: Tensor
    heads: int
    kv_heads: int
    softcap: float | None = None
    alibi: Alibi | None = None

    @property
    def num_requests(self) -> int:
        return len(self.token_starts) - 1


@dataclass(frozen=True)
class PreparedBounds:
    """`KeyBounds` on the device, from `Backend.prepare`. A step builds it once for many layers.

    A decode step is one in which no request has more than DECODE_TOKENS tokens. For such a step, a backend
    that is `graph_safe` lets nothing but the values of tensors depend on the requests and their lengths.
    """

    page_table: Tensor  # int32 [requests, pages]
    lo: Tensor
    hi: Tensor
    softcap: float | None
    alibi: Alibi | None
    # int32 [tiles, 3]: request, first row, end row. The rows of one KV head are its query heads,
    # token by token, so a tile reads each key once for all the heads that share it.
    tiles: Tensor


@dataclass(frozen=True)
class BlockList:
    """For each head and each block of a step's tokens, the blocks of keys that it attends to. On the device.

    Query block I is the step's tokens from I * query_block on, and must lie within one request.
    Key block J is that request's keys from J * key_block on. The tokens' bounds still apply.
    """

    # int32 [query blocks, heads or KV heads, width]. A list has no block twice, and may be in any order.
    blocks: Tensor
    counts: Tensor  # int32 [query blocks, heads or KV heads]: how many of the first entries are in use
    query_block: int
    key_block: int  # a power of two, from 1 to PAGE

    def check(self, q: Tensor, kv_heads: int, batch: PreparedBounds) -> None:
        """A kernel would read out of bounds, with no error, if the lists did not fit the step."""
        tokens, heads, _ = q.shape
        assert len(batch.tiles) == tokens, "the bounds are not from `prepare_for_blocks`"
        assert self.blocks.dtype == self.counts.dtype == torch.int32
        assert self.blocks.shape[:2] == self.counts.shape
        assert self.counts.shape[1] in (heads, kv_heads)
        assert self.counts.shape[0] == -(-tokens // self.query_block)
        assert PAGE % self.key_block == 0


@dataclass(frozen=True)
class AttentionCall:
    """The tensors of one call of `attend`, or with `blocks` of `attend_blocks`."""

    q: Tensor
    keys: Tensor
    values: Tensor
    bounds: PreparedBounds
    blocks: BlockList | None = None


def check_summaries(q: Tensor, summaries: Tensor, batch: PreparedBounds, key_block: int, count: int) -> None:
    """A kernel would read out of bounds, with no error, if these arguments of `top_blocks` did not fit."""
    assert len(batch.tiles) == len(q), "the bounds are not from `prepare_for_blocks`"
    assert summaries.shape[1:] == (PAGE_SUMMARIES, 2, q.shape[2])
    assert summaries.stride()[1:] == (2 * q.shape[2], q.shape[2], 1)
    assert PAGE % key_block == 0
    assert count > 0
    assert PAGE // key_block <= PAGE_SUMMARIES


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
class ExpertWeights:
    """A layer's experts. Each of the two projections is stacked over them, by `Backend.pack_experts`."""

    inputs: Linear
    output: Linear
    activation: str
    gated: bool


@dataclass(frozen=True)
class Norm:
    """LayerNorm if `centered`, else RMSNorm. The weight and bias are float32."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool
