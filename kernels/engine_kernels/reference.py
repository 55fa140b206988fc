"""Every operation in plain PyTorch: the definition of the contract and the reference for each kernel.

The long definitions are in `attention.py` and `delta_net.py`.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from engine_kernels import attention
from engine_kernels.contract import (
    CLAMPED_SWIGLU,
    NO_SLOT,
    PAGE,
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    Alibi,
    AttentionCall,
    BlockList,
    ExpertWeights,
    KeyBounds,
    Linear,
    Norm,
    PreparedBounds,
    Rotation,
)
from engine_kernels.delta_net import (
    DeltaShape,
    DeltaWeights,
    PreparedRuns,
    RecurrentStates,
    StateRun,
    delta_net,
)

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
HEAD_SLICE = 2048
_TABLE_STEP = 512  # pages


class Backend:
    """Runs on any device, in tiles, so its memory does not grow with the context."""

    name = "reference"
    graph_safe = False  # whether a decode step can be recorded as a CUDA graph
    # These two tell the memory plan what a step holds.
    fuses_operations = False  # whether no float32 copies are made on the way, and no logits in `arg_max`
    gathers_pages = False  # whether attention may make a dense copy of one layer's pages

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def describe(self) -> str:
        return f"{self.name} (plain PyTorch)"

    def upload(self, tensor: Tensor) -> Tensor:
        """From pinned memory, a copy does not wait for the work that the device has queued."""
        pins = self.device.type == "cuda" and tensor.is_cpu and tensor.numel()
        return (tensor.pin_memory() if pins else tensor).to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Callable[[], list[float]]:
        """Queues a copy to the host. The function that it returns is where the engine waits for the device.

        It waits for the copy alone, and not for work that is queued after it.
        """
        if not tensor.is_cuda:
            return tensor.tolist
        on_host = tensor.to("cpu", non_blocking=True)  # PyTorch pins the target of such a copy
        copied = torch.cuda.current_stream(tensor.device).record_event()

        def wait() -> list[float]:
            copied.synchronize()
            return on_host.tolist()

        return wait

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return Linear(self.place(weight), None if bias is None else self.place(bias))

    def place(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, self.dtype)

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        return F.linear(x, layer.weight, layer.bias)

    def linear_from(self, x: Tensor, layer: Linear, first: int) -> Tensor:
        """Only the outputs from `first` on."""
        return self.linear(
            x, Linear(layer.weight[first:], None if layer.bias is None else layer.bias[first:])
        )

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
        if activation == CLAMPED_SWIGLU:
            gate, up = gate.float().clamp(max=SWIGLU_LIMIT), up.float().clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
            return (gate * (SWIGLU_ALPHA * gate).sigmoid() * (up + 1)).to(x.dtype)
        return ACTIVATIONS[activation](gate) * up

    def pack_experts(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """One projection of all of a layer's experts. `weight` is [experts, outputs, inputs]."""
        return Linear(
            self.place(weight).contiguous(), None if bias is None else self.place(bias).contiguous()
        )

    def top_experts(self, logits: Tensor, count: int, renormalised: bool) -> tuple[Tensor, Tensor]:
        """Each token's `count` likeliest experts: their float32 shares, and their int32 ids."""
        shares, ids = logits.float().softmax(-1).topk(count)
        return shares / shares.sum(-1, keepdim=True) if renormalised else shares, ids.int()

    def run_experts(self, x: Tensor, shares: Tensor, ids: Tensor, weights: ExpertWeights) -> Tensor:
        """For each token, the sum of its experts' outputs, each weighted by its share.

        A token's `ids` are distinct, as those of `top_experts` are.
        """
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in ids.unique().tolist():
            tokens, ranks = (ids == expert).nonzero(as_tuple=True)
            first, second = self._expert(weights.inputs, expert), self._expert(weights.output, expert)
            hidden = self.activate(self.linear(x[tokens], first), weights.activation, weights.gated)
            out.index_add_(0, tokens, self.linear(hidden, second) * shares[tokens, ranks, None])
        return out.to(x.dtype)

    def _expert(self, stack: Linear, index: int) -> Linear:
        return Linear(stack.weight[index], None if stack.bias is None else stack.bias[index])

    def rotate(self, x: Tensor, rotation: Rotation, norm: Norm | None = None) -> Tensor:
        """`x` is [tokens, heads, head size]. With `norm`, each head is normalised first."""
        if norm:
            x = self.add_norm(x.flatten(0, 1).float().contiguous(), None, norm).view(x.shape)
        _, tables, pairs = rotation.cos.shape
        grouped = x.float().unflatten(1, (tables, -1))
        first, second, rest = grouped.split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
        cos, sin = rotation.cos[:, :, None], rotation.sin[:, :, None]
        turned = torch.cat([first * cos - second * sin, first * sin + second * cos, rest], dim=-1)
        return (turned.flatten(1, 2) * rotation.gain[:, None, None]).to(self.dtype)

    def page_spec(self, kv_heads: int, head_dim: int) -> tuple[tuple[int, ...], torch.dtype]:
        """The shape and dtype of a page. In this layout, adjacent pages are one [keys, heads, size]."""
        return (PAGE, kv_heads, head_dim), self.dtype

    def new_pages(self, count: int, kv_heads: int, head_dim: int) -> Tensor:
        """Uninitialised: attention must not depend on a slot that was never stored."""
        shape, dtype = self.page_spec(kv_heads, head_dim)
        return torch.empty(count, *shape, dtype=dtype, device=self.device)

    def store_keys(
        self, pages: Tensor, slots: Tensor, keys: Tensor, rotation: Rotation, norm: Norm | None = None
    ) -> None:
        """Rotates token t into `slots[t]` = page * PAGE + offset. A request's tokens come in order."""
        _store(pages, slots, self.rotate(keys, rotation, norm))

    def store_values(self, pages: Tensor, slots: Tensor, values: Tensor) -> None:
        _store(pages, slots, values)

    def read_pages(
        self, keys: Tensor, values: Tensor, table: Tensor, count: int, head_dim: int
    ) -> tuple[Tensor, Tensor]:
        """A request's first `count` keys and values, as [count, KV heads, head size]. `table` is int64."""
        return keys[table].flatten(0, 1)[:count], values[table].flatten(0, 1)[:count]

    def read_entries(
        self, keys: Tensor, values: Tensor, slots: Tensor, heads: Tensor, head_dim: int
    ) -> tuple[Tensor, Tensor]:
        """The key and value of KV head `heads[e]` in `slots[e]`, both int64, as [entries, head size]."""
        return keys.flatten(0, 1)[slots, heads], values.flatten(0, 1)[slots, heads]

    def route(self, rows: KeyBounds) -> set[str]:
        """The kernels that would run these rows. Raises BackendUnavailable if this backend cannot."""
        return {self.name}

    def prepare(self, rows: KeyBounds) -> PreparedBounds:
        tiles = self._tiles(rows, range(rows.num_requests), self._tile_rows(rows.heads // rows.kv_heads))
        return PreparedBounds(**self._batch_fields(rows), tiles=tiles)

    def _tile_rows(self, group: int) -> int:
        """The most rows in a tile, where `group` query heads share each KV head."""
        return attention.TILE_TOKENS * group

    def _batch_fields(self, rows: KeyBounds) -> dict[str, Any]:
        table = rows.pages if isinstance(rows.pages, Tensor) else page_table(rows.pages)
        alibi = rows.alibi
        if alibi:
            keys = None if alibi.key_positions is None else self.upload(alibi.key_positions)
            alibi = Alibi(self.upload(alibi.slopes), self.upload(alibi.query_positions), keys)
        tensors = {"page_table": table, "lo": rows.lo, "hi": rows.hi}
        uploaded = {name: self.upload(tensor) for name, tensor in tensors.items()}
        return {"softcap": rows.softcap, "alibi": alibi, **uploaded}

    def _tiles(self, rows: KeyBounds, requests: Iterable[int], size: int) -> Tensor:
        group, starts = rows.heads // rows.kv_heads, rows.token_starts
        tiles = [
            (request, row, min(row + size, starts[request + 1] * group))
            for request in requests
            for row in range(starts[request] * group, starts[request + 1] * group, size)
        ]
        # Later rows see more keys. Starting with them leaves short tiles for the end.
        return self.upload(torch.tensor(tiles[::-1], dtype=torch.int32).view(-1, 3))

    def attend(
        self, q: Tensor, keys: Tensor, values: Tensor, batch: PreparedBounds, scale: float
    ) -> tuple[Tensor, Tensor]:
        """For `q` [tokens, heads, head size], the output and the float32 natural log-sum-exp of the scores.

        A token that sees no key gives 0 and -inf.
        """
        return attention.attend(q, keys, values, batch, scale)

    def prepare_for_blocks(self, rows: KeyBounds) -> PreparedBounds:
        """As `prepare`, for `attend_blocks` and `top_blocks`. Each token is a tile, padding included."""
        requests = np.zeros(len(rows.lo), np.int32)
        requests[: rows.token_starts[-1]] = np.arange(rows.num_requests).repeat(np.diff(rows.token_starts))
        ends = np.arange(len(requests) + 1, dtype=np.int32) * (rows.heads // rows.kv_heads)
        tiles = torch.from_numpy(np.stack([requests, ends[:-1], ends[1:]], 1))
        return PreparedBounds(**self._batch_fields(rows), tiles=self.upload(tiles))

    def attend_blocks(
        self, q: Tensor, keys: Tensor, values: Tensor, batch: PreparedBounds, chosen: BlockList, scale: float
    ) -> tuple[Tensor, Tensor]:
        """As `attend`, over only those keys within a token's bounds that are in its list of blocks."""
        return attention.attend_blocks(q, keys, values, batch, chosen, scale)

    def token_scores(
        self, call: AttentionCall, request: int, token: int, j: Tensor, kv_heads: int, scale: float
    ) -> Tensor:
        """Float32 [heads, keys]: the scores that a call of `attend` or `attend_blocks` gives one token.

        `j` are some of the keys within the token's bounds. One that its lists of blocks leave out gets -inf.
        """
        q, batch, chosen = call.q[token].float() * scale, call.bounds, call.blocks
        slots = (batch.page_table[request, j // PAGE].long() * PAGE + j % PAGE).repeat(kv_heads)
        heads = torch.arange(kv_heads, device=j.device).repeat_interleave(len(j))
        k, _ = self.read_entries(call.keys, call.values, slots, heads, q.shape[1])
        scores = q.unflatten(0, (kv_heads, -1)) @ k.float().unflatten(0, (kv_heads, -1)).mT
        scores = attention.adjusted(scores.flatten(0, 1)[None], batch, request, slice(token, token + 1), j)[0]
        if chosen:
            is_listed = attention.listed(chosen, token // chosen.query_block, j, int(j.max()) + 1)
            scores.masked_fill_(~is_listed.repeat_interleave(len(q) // len(is_listed), 0), -math.inf)
        return scores

    def top_blocks(
        self, q: Tensor, summaries: Tensor, batch: PreparedBounds, key_block: int, count: int
    ) -> BlockList:
        """Quest's choice for each token, in pages of one KV head: `count` of the blocks within its bounds.

        It takes the last one, and the others with the highest upper bound on q . k, summed over the heads.
        A tie goes to the later block. `summaries` is [pages, PAGE_SUMMARIES, 2, head size]: each channel's
        least and largest key, for each of a page's blocks in turn. The last block needs none.
        """
        return attention.top_blocks(q, summaries, batch, key_block, count)

    def weight_sums(self, q: Tensor, lse: Tensor, keys: Tensor, rows: KeyBounds, scale: float) -> Tensor:
        """The attention that each key receives: exp(score - lse), summed over the tokens and the query heads.

        `rows` are of one request. `lse` [tokens, heads] may be of more keys than `rows` hold.
        The result is float32 [KV heads, keys], up to the largest `hi`.
        """
        batch = PreparedBounds(**self._batch_fields(rows), tiles=torch.empty(0))
        return attention.weight_sums(q, lse, keys, rows, batch, scale)

    def merge(self, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
        """Attention over the union of two disjoint sets of keys."""
        return attention.merge(out_a, lse_a, out_b, lse_b)

    def state_specs(self, shape: DeltaShape) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of one slot in each tensor of `RecurrentStates`."""
        matrices = shape.value_heads, shape.key_dim, shape.value_dim
        return [(matrices, torch.float32), ((shape.saved_inputs, shape.input_width), self.dtype)]

    def new_states(self, slots: int, shape: DeltaShape) -> RecurrentStates:
        """Uninitialised: a run reads only what an earlier one wrote."""
        specs = self.state_specs(shape)
        return RecurrentStates(*(torch.empty(slots, *size, dtype=t, device=self.device) for size, t in specs))

    def prepare_runs(self, runs: Sequence[StateRun]) -> PreparedRuns:
        return PreparedRuns(self.upload(torch.tensor(runs, dtype=torch.int32)))

    def delta_net(
        self, x: Tensor, gate: Tensor, weights: DeltaWeights, states: RecurrentStates, runs: PreparedRuns
    ) -> Tensor:
        """A gated delta net between its two projections. A row that is in no run gives 0.

        `x` is [tokens, input width], and `gate` and the result [tokens, output width]. Rows may be strided.
        """
        return delta_net(x, gate, weights, states, runs)

    def pack_head(self, weight: Tensor) -> list[Linear]:
        """The LM head, in slices of the vocabulary, so that a chunk's logits never exist at once."""
        return [self.pack(rows) for rows in weight.split(HEAD_SLICE)]

    def target_log_probs(
        self, hidden: Tensor, head: list[Linear], targets: Tensor, softcap: float | None = None
    ) -> Tensor:
        """The float32 log-probability of each row's target id."""
        target_logits = torch.zeros(len(targets), dtype=torch.float32, device=targets.device)
        slice_of_target, normalisers = targets // HEAD_SLICE, []
        for index, rows in enumerate(head):
            logits = attention.capped(self.linear(hidden, rows).float(), softcap)
            columns = (targets % HEAD_SLICE).clamp(max=logits.shape[1] - 1)
            picked = logits.gather(1, columns[:, None])[:, 0]
            target_logits = picked.where(slice_of_target == index, target_logits)
            normalisers.append(logits.logsumexp(1))
        return target_logits - torch.stack(normalisers).logsumexp(0)

    def logits(self, hidden: Tensor, head: list[Linear]) -> Tensor:
        """The whole vocabulary at once, so only for the one row of each request that generates."""
        return torch.cat([self.linear(hidden, rows) for rows in head], dim=1)

    def arg_max(self, hidden: Tensor, head: list[Linear], banned: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's best float32 logit, NaN if any logit is, and the lowest id that has it.

        `banned` [rows, any] holds the ids that a row may not choose, padded with -1.
        """
        logits = F.pad(self.logits(hidden, head), (0, 1), value=-math.inf)  # a column for the -1s
        best, ids = logits.scatter_(1, banned % logits.shape[1], -math.inf).max(1)
        return best.float(), ids


def page_table(block_tables: Sequence[Sequence[int]], least_width: int = 0) -> Tensor:
    """The requests' pages as the rows of one tensor, on the host."""
    # A width that seldom changes lets a step reuse a compiled kernel and a recorded graph.
    width = -(-max(least_width, *map(len, block_tables)) // _TABLE_STEP) * _TABLE_STEP
    table = np.zeros((len(block_tables), width), np.int32)
    for entries, pages in zip(table, block_tables, strict=True):
        entries[: len(pages)] = pages
    return torch.from_numpy(table)


def _store(pages: Tensor, slots: Tensor, rows: Tensor) -> None:
    stored = slots != NO_SLOT
    pages.flatten(0, 1)[slots[stored]] = rows[stored]
