"""The work between matrix products, each in one pass and in float32. `reference.Backend` defines it."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit(do_not_specialize=["token_count"])
def add_norm(
    out_ptr: tensor, residual_ptr: tensor, update_ptr: tensor, weight_ptr: tensor, bias_ptr: tensor,
    eps: tensor, token_count: tensor,
    WIDTH: constexpr, CENTERED: constexpr, BLOCK_TOKENS: constexpr, BLOCK_WIDTH: constexpr,
) -> None:  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    columns = tl.arange(0, BLOCK_WIDTH)[None, :]
    offsets = tokens * WIDTH + columns
    mask = (tokens < token_count) & (columns < WIDTH)
    x = tl.load(residual_ptr + offsets, mask=mask, other=0.0)
    if update_ptr is not None:
        x += tl.load(update_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        tl.store(residual_ptr + offsets, x, mask=mask)
    if CENTERED:
        x = tl.where(mask, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
    x *= tl.load(weight_ptr + columns, mask=columns < WIDTH, other=0.0)
    if bias_ptr is not None:
        x += tl.load(bias_ptr + columns, mask=columns < WIDTH, other=0.0)
    tl.store(out_ptr + offsets, x.to(out_ptr.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["token_count"])
def gated_activation(
    out_ptr: tensor, x_ptr: tensor, token_count: tensor,
    WIDTH: constexpr, ACTIVATION: constexpr, BLOCK_TOKENS: constexpr, BLOCK_WIDTH: constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    columns = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
    mask = (token < token_count) & (columns < WIDTH)
    gate = tl.load(x_ptr + 2 * token * WIDTH + columns, mask=mask, other=0.0).to(tl.float32)
    up = tl.load(x_ptr + (2 * token + 1) * WIDTH + columns, mask=mask, other=0.0).to(tl.float32)
    if ACTIVATION == "silu":
        share = tl.sigmoid(gate)
    elif ACTIVATION == "gelu_tanh":
        share = tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    elif ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    else:
        tl.static_assert(ACTIVATION == "relu")
        share = (gate > 0).to(tl.float32)
    tl.store(out_ptr + token * WIDTH + columns, (gate * share * up).to(out_ptr.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["token_count"])
def rotate_and_store(
    out_ptr: tensor, slots_ptr: tensor, x_ptr: tensor, cos_ptr: tensor, sin_ptr: tensor, gain_ptr: tensor,
    token_stride: tensor, token_count: tensor,
    HEADS: constexpr, HEAD_DIM: constexpr, TABLES: constexpr, PAIRS: constexpr,
    BLOCK_ROWS: constexpr, BLOCK_PAIRS: constexpr, BLOCK_DIM: constexpr,
) -> None:  # fmt: skip
    """Token t goes to row slots[t] of `out`, or to row t. With no pairs and no gain it is only copied."""
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    tokens, heads = (rows // HEADS).to(tl.int64), rows % HEADS
    in_rows = tokens < token_count
    slots = tokens
    if slots_ptr is not None:
        slots = tl.load(slots_ptr + tokens, mask=in_rows, other=0)
    gain = 1.0
    if gain_ptr is not None:
        gain = tl.load(gain_ptr + tokens, mask=in_rows, other=0.0)
    source = x_ptr + tokens * token_stride + heads * HEAD_DIM
    target = out_ptr + (slots * HEADS + heads) * HEAD_DIM
    dtype = out_ptr.dtype.element_ty
    if PAIRS > 0:
        pairs = tl.arange(0, BLOCK_PAIRS)[None, :]
        mask = in_rows & (pairs < PAIRS)
        table = (tokens * TABLES + heads // (HEADS // TABLES)) * PAIRS + pairs
        cos = tl.load(cos_ptr + table, mask=mask) * gain
        sin = tl.load(sin_ptr + table, mask=mask) * gain
        first = tl.load(source + pairs, mask=mask).to(tl.float32)
        second = tl.load(source + PAIRS + pairs, mask=mask).to(tl.float32)
        tl.store(target + pairs, (first * cos - second * sin).to(dtype), mask=mask)
        tl.store(target + PAIRS + pairs, (first * sin + second * cos).to(dtype), mask=mask)
    if 2 * PAIRS < HEAD_DIM:
        dims = tl.arange(0, BLOCK_DIM)[None, :]
        unturned = in_rows & (dims >= 2 * PAIRS) & (dims < HEAD_DIM)
        rest = tl.load(source + dims, mask=unturned).to(tl.float32)
        tl.store(target + dims, (rest * gain).to(dtype), mask=unturned)
