"""Every operation in plain PyTorch: the definition of the contract and the twin of each kernel."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_kernels.contract import PAGE, Alibi, Batch, Linear, Norm, Rotation

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
_TILE_TOKENS = 256
_TILE_PAGES = 2


class Backend:
    """Runs on any device, in tiles, so its memory does not grow with the context."""

    name = "reference"
    tile_rows = 128

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def describe(self) -> str:
        return f"{self.name} (plain PyTorch)"

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return Linear(self.place(weight), None if bias is None else self.place(bias))

    def place(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, self.dtype)

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        return F.linear(x, layer.weight, layer.bias)

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        """Adds `update` to the float32 `residual` in place, and returns the normalised sum."""
        if update is not None:
            residual += update
        width = residual.shape[-1:]
        if norm.centered:
            return F.layer_norm(residual, width, norm.weight, norm.bias, norm.eps).to(self.dtype)
        return F.rms_norm(residual, width, norm.weight, norm.eps).to(self.dtype)

    def activate(self, x: Tensor, activation: str, gated: bool) -> Tensor:
        """If `gated`, the first half of each row is the gate of the second."""
        if not gated:
            return ACTIVATIONS[activation](x)
        gate, up = x.chunk(2, dim=-1)
        return ACTIVATIONS[activation](gate) * up

    def rotate(self, x: Tensor, rotation: Rotation) -> Tensor:
        """`x` is [tokens, heads, head size]."""
        _, tables, pairs = rotation.cos.shape
        grouped = x.float().unflatten(1, (tables, -1))
        first, second, rest = grouped.split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
        cos, sin = rotation.cos[:, :, None], rotation.sin[:, :, None]
        turned = torch.cat([first * cos - second * sin, first * sin + second * cos, rest], dim=-1)
        return (turned.flatten(1, 2) * rotation.gain[:, None, None]).to(self.dtype)

    def page_spec(self, kv_heads: int, head_dim: int) -> tuple[tuple[int, ...], torch.dtype]:
        """The shape and dtype of one page of keys or values."""
        return (kv_heads, PAGE, head_dim), self.dtype

    def new_pages(self, count: int, kv_heads: int, head_dim: int) -> Tensor:
        """Uninitialised: attention must not depend on a slot that was never stored."""
        shape, dtype = self.page_spec(kv_heads, head_dim)
        return torch.empty(count, *shape, dtype=dtype, device=self.device)

    def store_keys(self, pages: Tensor, slots: Tensor, keys: Tensor) -> None:
        """Token t goes to `slots[t]` = page * PAGE + offset. A request's tokens come in order."""
        pages[slots // PAGE, :, slots % PAGE] = keys

    def store_values(self, pages: Tensor, slots: Tensor, values: Tensor) -> None:
        pages[slots // PAGE, :, slots % PAGE] = values

    def batch(self, token_counts: Sequence[int], pages: Sequence[Sequence[int]], group: int) -> Batch:
        """`group` is the number of query heads per KV head."""
        starts = (0, *accumulate(token_counts))
        width = max(map(len, pages))
        table = [[*owned, *[0] * (width - len(owned))] for owned in pages]
        tiles = [
            (request, row, min(row + self.tile_rows, end * group))
            for request, (start, end) in enumerate(pairwise(starts))
            for row in range(start * group, end * group, self.tile_rows)
        ]
        # Later rows see more keys. Starting with them leaves short tiles for the end.
        tiles.reverse()
        to_device = partial(torch.tensor, dtype=torch.int32, device=self.device)
        return Batch(starts, to_device(table), to_device(tiles))

    def attend(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        batch: Batch,
        lo: Tensor,
        hi: Tensor,
        scale: float,
        softcap: float | None = None,
        alibi: Alibi | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Token t of `q` [tokens, heads, head size] attends to its request's keys lo[t] <= j < hi[t].

        The bounds are int32, and every key below a request's largest `hi` has been stored.
        Returns the output and the float32 natural log-sum-exp [tokens, heads] of the scores.
        A token that sees no key gives 0 and -inf.
        """
        out = torch.zeros(q.shape, device=q.device)
        lse = torch.full(q.shape[:2], -math.inf, device=q.device)
        kv_heads = keys.shape[1]
        for request, (start, end) in enumerate(pairwise(batch.token_starts)):
            for first in range(start, end, _TILE_TOKENS):
                rows = slice(first, min(first + _TILE_TOKENS, end))
                queries = q[rows].float().unflatten(1, (kv_heads, -1)) * scale
                key_end = int(hi[rows].max())
                for key in range(int(lo[rows].min()) // PAGE * PAGE, key_end, _TILE_PAGES * PAGE):
                    j = torch.arange(key, min(key + _TILE_PAGES * PAGE, key_end), device=q.device)
                    page, slot = batch.page_table[request, j // PAGE], j % PAGE
                    scores = torch.einsum("tkgd,jkd->tkgj", queries, keys[page, :, slot].float())
                    scores = scores.flatten(1, 2)
                    if softcap is not None:
                        scores = softcap * torch.tanh(scores / softcap)
                    if alibi is not None:
                        distance = alibi.query_positions[rows, None] - alibi.key_positions[request, j]
                        scores -= alibi.slopes[request, :, None] * distance[:, None]
                    hidden = (j < lo[rows, None]) | (j >= hi[rows, None])
                    scores.masked_fill_(hidden[:, None], -math.inf)
                    part_lse = scores.logsumexp(-1)
                    weights = _weights(scores, part_lse[..., None]).unflatten(1, (kv_heads, -1))
                    part = torch.einsum("tkgj,jkd->tkgd", weights, values[page, :, slot].float())
                    out[rows], lse[rows] = merge(out[rows], lse[rows], part.flatten(1, 2), part_lse)
        return out.to(q.dtype), lse


def merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """Attention over the union of two disjoint sets of keys, in float32."""
    lse = torch.logaddexp(lse_a, lse_b)
    return _weights(lse_a, lse)[..., None] * out_a + _weights(lse_b, lse)[..., None] * out_b, lse


def _weights(scores: Tensor, lse: Tensor) -> Tensor:
    # An empty row would give exp(-inf + inf).
    return (scores - lse.masked_fill(lse == -math.inf, 0)).exp()
