"""Calls the C kernels through ctypes."""

import ctypes
from collections.abc import Callable
from ctypes import c_float, c_int64, c_void_p
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_kernels.contract import (
    CLAMPED_SWIGLU,
    PAGE,
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    BlockList,
    ExpertWeights,
    KeyBounds,
    Linear,
    Norm,
    PreparedBounds,
    Rotation,
    check_summaries,
)
from engine_kernels.cpu import onednn
from engine_kernels.cpu.build import HEAD_ALIGN, load_library, supported_targets
from engine_kernels.cpu.fastest import fastest_product
from engine_kernels.delta_net import DeltaShape, DeltaWeights, PreparedRuns, RecurrentStates
from engine_kernels.key_runs import kernel_arguments
from engine_kernels.reference import Backend

# By activation: its kernel in rowwise.c, and that kernel's constants.
_GATED_KERNELS = {
    "silu": ("gated_silu", ()),
    CLAMPED_SWIGLU: ("clamped_swiglu", (SWIGLU_ALPHA, SWIGLU_LIMIT)),
}
_SUMMARY_TYPES = (torch.float32, torch.bfloat16, torch.float16)  # mirrors `Type` in top_blocks.c


class _Attention(ctypes.Structure):
    """Mirrors `Attention` in tile.h."""

    _fields_ = (
        *((name, c_void_p) for name in ("q", "keys", "values", "page_table", "tiles", "lo", "hi")),
        *((name, c_void_p) for name in ("slopes", "query_positions", "key_positions", "out", "lse")),
        *((name, c_int64) for name in ("tile_count", "table_stride", "key_position_stride")),
        *((name, c_int64) for name in ("heads", "kv_heads", "head_dim", "threads")),
        *((name, c_float) for name in ("scale", "softcap")),
        *((name, c_void_p) for name in ("blocks", "counts")),
        *((name, c_int64) for name in ("list_heads", "list_width", "query_block", "key_block")),
    )


@dataclass(frozen=True)
class _Panels(Linear):
    """The layout is in linear.c, and the bias is float32."""

    columns: int


@dataclass(frozen=True)
class _Unstacked(Linear):
    """Experts in oneDNN's layout, which has no stacks. `weight` is empty."""

    experts: list[Linear]


def has_bfloat16_dot_products() -> bool:
    return "avx512-bf16" in supported_targets()


def products(dtype: torch.dtype) -> list[str]:
    """Those who can run linear layers in this type here."""
    return ["C"] * (dtype != torch.float16) + ["oneDNN"] * onednn.supports(dtype) + ["PyTorch"]


class CpuBackend(Backend):
    """Computes in bfloat16 where the model and the CPU both can, and in float32 otherwise."""

    name = "cpu"

    def __init__(self, dtype: torch.dtype, target: str | None = None, product: str | None = None) -> None:
        """`product` says whose linear layers to use: "C", "oneDNN" or "PyTorch". By default, the fastest."""
        super().__init__(torch.device("cpu"), dtype)
        usable = (name for name in supported_targets() if dtype == torch.bfloat16 or name != "avx512-bf16")
        self.target = target or next(usable)
        self._element = torch.bfloat16 if self.target == "avx512-bf16" else torch.float32
        self._library = load_library(self.target)
        self._panel, self._pack = (c_int64.in_dll(self._library, name).value for name in ("panel", "pack"))
        candidates = {name: partial(_linear_layer, dtype, self.target, name) for name in products(dtype)}
        self._product = product or fastest_product(candidates, dtype, self._library._name)

    def describe(self) -> str:
        widened = "" if self._element == self.dtype else " in float32"
        linear = "" if self._product == "C" else f", {self._product} linear layers"
        return f"{self.name} ({self.target} kernels{widened}{linear})"

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        layer = super().pack(weight, bias)
        if self._product == "C":
            return self._panels(layer)
        return onednn.pack(layer) if self._product == "oneDNN" else layer

    def _panels(self, layer: Linear) -> _Panels:
        """Lays out one matrix, or each of a stack."""
        columns, depth = layer.weight.shape[-2:]
        padding = (0, -depth % self._pack, 0, -columns % self._panel)
        padded = F.pad(layer.weight, padding) if any(padding) else layer.weight
        panels = padded.unflatten(-1, (-1, self._pack)).unflatten(-3, (-1, self._panel)).transpose(-3, -2)
        return _Panels(
            panels.contiguous(), None if layer.bias is None else layer.bias.float().contiguous(), columns
        )

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        if not isinstance(layer, _Panels):
            return onednn.linear(x, layer) if self._product == "oneDNN" else super().linear(x, layer)
        return self._multiply("linear", x, layer, len(x))

    def linear_from(self, x: Tensor, layer: Linear, first: int) -> Tensor:
        if isinstance(layer, _Panels):
            panels, rest = divmod(first, self._panel)
            bias = None if layer.bias is None else layer.bias[first - rest :]
            return self.linear(x, _Panels(layer.weight[panels:], bias, layer.columns - first + rest))[
                :, rest:
            ]
        if self._product == "oneDNN":  # whose layout cannot be cut
            return self.linear(x, layer)[:, first:]
        return super().linear_from(x, layer, first)

    def _multiply(self, kernel: str, x: Tensor, layer: _Panels, *rows: Tensor | int) -> Tensor:
        """Calls a kernel of linear.c. `rows` are its arguments that count the rows of `x`."""
        x = F.pad(x, (0, 1)) if x.shape[1] % self._pack else x.contiguous()
        assert (x.dtype, x.shape[1]) == (self.dtype, layer.weight.shape[-3] * self._pack)
        out = torch.empty(len(x), layer.columns, dtype=self._element)
        weights = layer.weight, layer.weight.itemsize, layer.bias
        self._call(kernel, out, x.to(self._element), *weights, *rows, layer.columns, x.shape[1])
        return out.to(self.dtype)

    def pack_experts(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        stack = super().pack_experts(weight, bias)
        if self._product == "oneDNN":
            experts = [onednn.pack(self._expert(stack, index)) for index in range(len(weight))]
            return _Unstacked(torch.empty(0), None, experts)
        return self._panels(stack) if self._product == "C" else stack

    def _expert(self, stack: Linear, index: int) -> Linear:
        return stack.experts[index] if isinstance(stack, _Unstacked) else super()._expert(stack, index)

    def run_experts(self, x: Tensor, shares: Tensor, ids: Tensor, weights: ExpertWeights) -> Tensor:
        first, second = weights.inputs, weights.output
        if not (isinstance(first, _Panels) and isinstance(second, _Panels)):
            # A library multiplies one expert at a time, so each one's rows had best stay in the cache.
            return super().run_experts(x, shares, ids, weights)
        # A pick is one token's choice of one expert. Sorted, each expert's picks are adjacent rows.
        picks = ids.flatten().argsort(stable=True)
        groups = ids.flatten().bincount(minlength=len(first.weight)), len(first.weight)
        rows = self._multiply("grouped_linear", x.index_select(0, picks // ids.shape[1]), first, *groups)
        rows = self.activate(rows, weights.activation, weights.gated)
        rows = self._multiply("grouped_linear", rows, second, *groups).to(self._element)
        out = rows.new_empty(x.shape)
        self._call("weighted_sum", out, rows, picks.argsort(), shares.contiguous(), *ids.shape, x.shape[1])
        return out.to(self.dtype)

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        assert residual.is_contiguous()
        out = torch.empty_like(residual, dtype=self._element)
        update = None if update is None else update.to(self._element).contiguous()
        self._call(
            "add_norm", out, residual, update, norm.weight, norm.bias, norm.eps, norm.centered, *out.shape
        )
        return out.to(self.dtype)

    def activate(self, x: Tensor, activation: str, gated: bool) -> Tensor:
        if not (gated and activation in _GATED_KERNELS):
            return super().activate(x, activation, gated)
        out = torch.empty(x.shape[0], x.shape[1] // 2, dtype=self._element)
        kernel, constants = _GATED_KERNELS[activation]
        self._call(kernel, out, x.to(self._element).contiguous(), *constants, *out.shape)
        return out.to(self.dtype)

    def rotate(self, x: Tensor, rotation: Rotation, norm: Norm | None = None) -> Tensor:
        x = self._dense_heads(x)
        out = torch.empty(x.shape, dtype=self._element)
        cos = rotation.cos.contiguous()
        sin = rotation.sin.contiguous()
        gain = rotation.gain.contiguous()
        head_norm = (norm.weight, norm.bias, norm.eps, norm.centered) if norm else (None, None, 0.0, False)
        self._call("rotate", out, x, cos, sin, gain, *head_norm, x.stride(0), *x.shape, *cos.shape[1:])
        return out.to(self.dtype)

    def page_spec(self, kv_heads: int, head_dim: int) -> tuple[tuple[int, ...], torch.dtype]:
        """The order within a head is in pages.h."""
        return (kv_heads, PAGE * -(-head_dim // HEAD_ALIGN) * HEAD_ALIGN), self._element

    def new_pages(self, count: int, kv_heads: int, head_dim: int) -> Tensor:
        pages = super().new_pages(count, kv_heads, head_dim)
        self._call("prefer_huge_pages", pages, pages.nbytes)
        return pages

    def store_keys(
        self, pages: Tensor, slots: Tensor, keys: Tensor, rotation: Rotation, norm: Norm | None = None
    ) -> None:
        keys = self._dense_heads(self.rotate(keys, rotation, norm))
        self._call("store_keys", pages, slots, keys, keys.stride(0), *keys.shape)

    def store_values(self, pages: Tensor, slots: Tensor, values: Tensor) -> None:
        values = self._dense_heads(values)
        self._call("store_values", pages, slots, values, values.stride(0), *values.shape)

    def read_pages(
        self, keys: Tensor, values: Tensor, table: Tensor, count: int, head_dim: int
    ) -> tuple[Tensor, Tensor]:
        tokens, kv_heads = torch.arange(count), keys.shape[1]
        slots = (table[tokens // PAGE] * PAGE + tokens % PAGE).repeat_interleave(kv_heads)
        k, v = self.read_entries(keys, values, slots, torch.arange(kv_heads).repeat(count), head_dim)
        return k.view(count, kv_heads, head_dim), v.view(count, kv_heads, head_dim)

    def read_entries(
        self, keys: Tensor, values: Tensor, slots: Tensor, heads: Tensor, head_dim: int
    ) -> tuple[Tensor, Tensor]:
        k, v = (torch.empty(len(slots), head_dim, dtype=self._element) for _ in range(2))
        self._call("read_entries", k, v, keys, values, slots, heads, len(slots), keys.shape[1], head_dim)
        return k.to(self.dtype), v.to(self.dtype)

    def merge(self, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
        a, b = (each.to(self._element).contiguous() for each in (out_a, out_b))
        out = torch.empty_like(a)
        lse = torch.empty(lse_a.shape, dtype=torch.float32)
        self._call("merge", out, lse, a, lse_a.contiguous(), b, lse_b.contiguous(), lse.numel(), a.shape[-1])
        return out.to(self.dtype), lse

    def _tile_rows(self, group: int) -> int:
        return 192

    def attend(
        self, q: Tensor, keys: Tensor, values: Tensor, batch: PreparedBounds, scale: float
    ) -> tuple[Tensor, Tensor]:
        return self._attend(q, keys, values, batch, scale)

    def attend_blocks(
        self, q: Tensor, keys: Tensor, values: Tensor, batch: PreparedBounds, chosen: BlockList, scale: float
    ) -> tuple[Tensor, Tensor]:
        chosen.check(q, keys.shape[1], batch)
        blocks, counts = chosen.blocks.contiguous(), chosen.counts.contiguous()
        lists = blocks.data_ptr(), counts.data_ptr(), *blocks.shape[1:], chosen.query_block, chosen.key_block
        return self._attend(q, keys, values, batch, scale, lists)

    def _attend(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        batch: PreparedBounds,
        scale: float,
        lists: tuple[int, ...] = (),
    ) -> tuple[Tensor, Tensor]:
        """`lists` are the last fields of `_Attention`."""
        assert batch.lo.dtype == batch.hi.dtype == torch.int32
        q, alibi = q.to(self._element).contiguous(), batch.alibi
        out = torch.empty_like(q)
        lse = torch.empty(q.shape[:2], dtype=torch.float32)
        bias = (alibi.slopes, alibi.query_positions, alibi.key_positions) if alibi else (None,) * 3
        tensors = (q, keys, values, batch.page_table, batch.tiles, batch.lo, batch.hi, *bias, out, lse)
        arguments = _Attention(
            *(None if tensor is None else tensor.data_ptr() for tensor in tensors),
            len(batch.tiles),
            batch.page_table.stride(0),
            0 if bias[2] is None else bias[2].stride(0),
            *(q.shape[1], keys.shape[1], q.shape[2], torch.get_num_threads()),
            *(scale, batch.softcap or 0.0, *lists),
        )
        if self._library.attend(ctypes.byref(arguments)):
            raise MemoryError("no memory is left for the attention kernel's tiles")
        return out.to(self.dtype), lse

    def top_blocks(
        self, q: Tensor, summaries: Tensor, batch: PreparedBounds, key_block: int, count: int
    ) -> BlockList:
        check_summaries(q, summaries, batch, key_block, count)
        blocks = torch.empty(len(q), 1, count, dtype=torch.int32)
        counts = torch.empty(len(q), 1, dtype=torch.int32)
        q, table = q.to(self._element).contiguous(), batch.page_table
        inputs = q, summaries, table, batch.tiles, batch.lo, batch.hi
        layout = _SUMMARY_TYPES.index(summaries.dtype), summaries.stride(0), table.stride(0)
        if self._call("top_blocks", blocks, counts, *inputs, *layout, *q.shape, key_block, count):
            raise MemoryError("no memory is left for the bounds of the key blocks")
        return BlockList(blocks, counts, 1, key_block)

    def weight_sums(self, q: Tensor, lse: Tensor, keys: Tensor, rows: KeyBounds, scale: float) -> Tensor:
        tile = (c_int64.in_dll(self._library, name).value for name in ("run_keys", "tile_rows"))
        sums, tensors = kernel_arguments(self, q.to(self._element), lse, rows, *tile)
        factors = float(scale), float(rows.softcap or 0)
        self._call("weight_sums", sums, keys, *tensors, *factors, *q.shape, *sums.shape)
        return sums

    def state_specs(self, shape: DeltaShape) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """A matrix's rows are padded to whole vectors."""
        matrices = shape.value_heads, shape.key_dim, -(-shape.value_dim // HEAD_ALIGN) * HEAD_ALIGN
        return [(matrices, torch.float32), ((shape.saved_inputs, shape.input_width), self._element)]

    def delta_net(
        self, x: Tensor, gate: Tensor, weights: DeltaWeights, states: RecurrentStates, runs: PreparedRuns
    ) -> Tensor:
        x, gate, shape = x.to(self._element), gate.to(self._element), weights.shape
        assert x.stride(1) == gate.stride(1) == 1
        out = gate.new_zeros(gate.shape)
        self._call(
            "delta_net",
            *(out, x, gate, states.matrices, states.inputs, weights.convolution),
            *(weights.decay_rate, weights.decay_bias, weights.norm.weight, weights.norm.eps),
            *(x.stride(0), gate.stride(0), shape.saved_inputs, *shape, runs.table, len(runs.table)),
        )
        return out.to(self.dtype)

    def _dense_heads(self, x: Tensor) -> Tensor:
        """The kernels take any stride between tokens, so a slice of the QKV projection needs no copy."""
        x = x.to(self._element)
        return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()

    def _call(self, kernel: str, *arguments: Tensor | float | None) -> int:
        """Every kernel but attention takes pointers, floats and 64-bit integers, then the thread count."""
        return int(getattr(self._library, kernel)(*map(_to_c, arguments), c_int64(torch.get_num_threads())))


def _linear_layer(
    dtype: torch.dtype, target: str, product: str, weight: Tensor
) -> Callable[[Tensor], Tensor]:
    backend = CpuBackend(dtype, target, product)
    return partial(backend.linear, layer=backend.pack(weight))


def _to_c(argument: Tensor | float | None) -> c_void_p | c_float | c_int64:
    if isinstance(argument, int):
        return c_int64(argument)
    if isinstance(argument, float):
        return c_float(argument)
    return c_void_p(None if argument is None else argument.data_ptr())
