"""Merges attention over disjoint sets of keys by log-sum-exp. `reference.Backend.merge` defines it."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    parts_ptr: tensor, part_lse_ptr: tensor, out_ptr: tensor, lse_ptr: tensor, splits: tensor,
    HEAD_DIM: constexpr, BLOCK_SPLITS: constexpr, BLOCK_DIM: constexpr,
) -> None:  # fmt: skip
    """A program merges all the splits of one head of one token."""
    row = tl.program_id(0).to(tl.int64)
    parts = row * splits + tl.arange(0, BLOCK_SPLITS)
    used = tl.arange(0, BLOCK_SPLITS) < splits
    dims = tl.arange(0, BLOCK_DIM)
    part_lse = tl.load(part_lse_ptr + parts, mask=used, other=float("-inf"))
    largest = tl.max(part_lse)
    weights = tl.exp(part_lse - tl.where(largest == float("-inf"), 0.0, largest))
    total = tl.sum(weights)
    total = tl.where(total == 0, 1.0, total)
    mask = used[:, None] & (dims < HEAD_DIM)[None, :]
    outs = tl.load(parts_ptr + parts[:, None] * HEAD_DIM + dims[None, :], mask=mask, other=0.0)
    out = tl.sum(outs * weights[:, None], 0) / total
    tl.store(out_ptr + row * HEAD_DIM + dims, out.to(out_ptr.dtype.element_ty), mask=dims < HEAD_DIM)
    tl.store(lse_ptr + row, largest + tl.log(total))


@triton.jit(do_not_specialize=["row_count"])
def merge_two(
    a_ptr: tensor, lse_a_ptr: tensor, b_ptr: tensor, lse_b_ptr: tensor, out_ptr: tensor, lse_ptr: tensor,
    row_count: tensor, HEAD_DIM: constexpr, BLOCK_ROWS: constexpr, BLOCK_DIM: constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    lse_a = tl.load(lse_a_ptr + rows, mask=rows < row_count, other=0.0)
    lse_b = tl.load(lse_b_ptr + rows, mask=rows < row_count, other=0.0)
    largest = tl.maximum(lse_a, lse_b)
    shift = tl.where(largest == float("-inf"), 0.0, largest)
    weight_a, weight_b = tl.exp(lse_a - shift), tl.exp(lse_b - shift)
    total = tl.where(weight_a + weight_b == 0, 1.0, weight_a + weight_b)
    offsets = rows[:, None] * HEAD_DIM + dims
    mask = (rows < row_count)[:, None] & (dims < HEAD_DIM)
    a = tl.load(a_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    b = tl.load(b_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    out = a * (weight_a / total)[:, None] + b * (weight_b / total)[:, None]
    tl.store(out_ptr + offsets, out.to(out_ptr.dtype.element_ty), mask=mask)
    tl.store(lse_ptr + rows, largest + tl.log(total), mask=rows < row_count)
