"""Flash attention over the paged cache, in Triton. `reference.Backend.attend` defines the result.

A program runs one tile of rows of one KV head, so each key is read once for all the query heads that share
it. In decoding there are too few tiles to fill the GPU, and a tile's keys are also split over programs.
Scores are kept in units of log 2. Every index is widened before it meets a stride: a cache passes 2^31.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

_LOG2_E = constexpr(1.4426950408889634)
_LN_2 = constexpr(0.6931471805599453)
_NO_KEY = constexpr(2**31 - 1)


@triton.jit
def _fold_block(
    out: tensor, largest: tensor, total: tensor, q: tensor, lo: tensor, hi: tensor,
    slopes: tensor, query_positions: tensor, key_positions_ptr: tensor,
    keys_ptr: tensor, values_ptr: tensor, pages_ptr: tensor, start: tensor, key_end: tensor,
    scale: tensor, softcap: tensor,
    KEY_STRIDE: constexpr, HEAD_DIM: constexpr, PAGE: constexpr, BLOCK_KEYS: constexpr, BLOCK_DIM: constexpr,
    MASKED: constexpr,
) -> tuple[tensor, tensor, tensor]:  # fmt: skip
    """Folds the keys from `start` into the running softmax. Unless MASKED, every row sees all of them."""
    # A block lies within one page.
    block = (tl.load(pages_ptr + start // PAGE).to(tl.int64) * PAGE + start % PAGE) * KEY_STRIDE
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    offsets = tl.arange(0, BLOCK_KEYS)[:, None] * KEY_STRIDE + dims
    j = start + tl.arange(0, BLOCK_KEYS)
    if MASKED:
        stored = (j < key_end)[:, None] & (dims < HEAD_DIM)
    else:
        stored = dims < HEAD_DIM
    keys = tl.load(keys_ptr + block + offsets, mask=stored, other=0.0)
    # "ieee" keeps float32 from being rounded to TF32, and changes nothing for 16-bit types.
    scores = tl.dot(q, tl.trans(keys), input_precision="ieee")

    # Where nothing is added to the scores, their scale goes into the multiply-add before exp2.
    factor = scale * _LOG2_E
    if softcap is not None:
        scores = 2 * tl.sigmoid(scores * (2 * scale / softcap)) - 1
        factor = softcap * _LOG2_E
    if slopes is not None:
        if key_positions_ptr is None:
            key_positions = j.to(tl.float32)
        else:
            key_positions = tl.load(key_positions_ptr + j, mask=j < key_end, other=0.0)
        # Whole positions subtract exactly, so the bias is as precise at 1M tokens as at the start.
        scores = scores * factor - slopes[:, None] * (query_positions[:, None] - key_positions[None, :])
        factor = 1.0
    if MASKED:
        scores = tl.where((j[None, :] >= lo[:, None]) & (j[None, :] < hi[:, None]), scores, float("-inf"))

    new_largest = tl.maximum(largest, tl.max(scores, 1) * factor)
    if MASKED:
        shift = tl.where(new_largest == float("-inf"), 0.0, new_largest)
    else:
        shift = new_largest
    weights = tl.exp2(scores * factor - shift[:, None])
    keep = tl.exp2(largest - shift)
    values = tl.load(values_ptr + block + offsets, mask=stored, other=0.0)
    out = tl.dot(weights.to(values.dtype), values, out * keep[:, None], input_precision="ieee")
    return out, new_largest, total * keep + tl.sum(weights, 1)


@triton.jit
def _attend_tile(
    q_ptr: tensor, keys_ptr: tensor, values_ptr: tensor, page_table_ptr: tensor, tiles_ptr: tensor,
    lo_ptr: tensor, hi_ptr: tensor, slopes_ptr: tensor, query_positions_ptr: tensor,
    key_positions_ptr: tensor, out_ptr: tensor, lse_ptr: tensor, table_stride: tensor,
    key_position_stride: tensor, scale: tensor, softcap: tensor, split: tensor, splits: tensor,
    HEADS: constexpr, KV_HEADS: constexpr, HEAD_DIM: constexpr, PAGE: constexpr,
    BLOCK_ROWS: constexpr, BLOCK_KEYS: constexpr, BLOCK_DIM: constexpr,
) -> None:  # fmt: skip
    """Runs this program's tile over part `split` of `splits` of its keys."""
    GROUP: constexpr = HEADS // KV_HEADS
    tile = tiles_ptr + 3 * tl.program_id(0)
    kv_head = tl.program_id(1)
    request = tl.load(tile).to(tl.int64)
    rows = tl.load(tile + 1) + tl.arange(0, BLOCK_ROWS)
    in_tile = rows < tl.load(tile + 2)
    tokens = rows // GROUP
    heads = kv_head * GROUP + rows % GROUP
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    head_indices = tokens * HEADS + heads
    in_rows = in_tile[:, None] & (dims < HEAD_DIM)

    q = tl.load(q_ptr + head_indices.to(tl.int64)[:, None] * HEAD_DIM + dims, mask=in_rows, other=0.0)
    lo = tl.load(lo_ptr + tokens, mask=in_tile, other=0)
    hi = tl.load(hi_ptr + tokens, mask=in_tile, other=0)
    slopes, query_positions = None, None
    if slopes_ptr is not None:
        slopes = tl.load(slopes_ptr + request * HEADS + heads, mask=in_tile, other=0.0) * _LOG2_E
        query_positions = tl.load(query_positions_ptr + tokens, mask=in_tile, other=0.0)
    if key_positions_ptr is not None:
        key_positions_ptr += request * key_position_stride
    pages_ptr = page_table_ptr + request * table_stride
    keys_ptr += kv_head * HEAD_DIM
    values_ptr += kv_head * HEAD_DIM

    # In blocks: some row sees [first, last), and every row sees all of [full_first, full_last).
    key_end = tl.max(tl.where(lo < hi, hi, 0))
    first = tl.minimum(tl.min(tl.where(lo < hi, lo, _NO_KEY)), key_end) // BLOCK_KEYS
    share = tl.cdiv(tl.cdiv(key_end, BLOCK_KEYS) - first, splits)
    last = tl.minimum(first + (split + 1) * share, tl.cdiv(key_end, BLOCK_KEYS))
    first = tl.minimum(first + split * share, last)
    full_first = tl.minimum(tl.maximum(tl.cdiv(tl.max(lo), BLOCK_KEYS), first), last)
    full_last = tl.minimum(tl.maximum(tl.min(tl.where(in_tile, hi, _NO_KEY)) // BLOCK_KEYS, full_first), last)

    largest = tl.full([BLOCK_ROWS], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_ROWS], tl.float32)
    out = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
    # The edges come first, so that the bounds need no registers in the long loop.
    for edge in range(first, full_first + last - full_last):
        block = tl.where(edge < full_first, edge, edge - full_first + full_last)
        out, largest, total = _fold_block(
            out, largest, total, q, lo, hi, slopes, query_positions, key_positions_ptr,
            keys_ptr, values_ptr, pages_ptr, block * BLOCK_KEYS, key_end, scale, softcap,
            KV_HEADS * HEAD_DIM, HEAD_DIM, PAGE, BLOCK_KEYS, BLOCK_DIM, True,
        )  # fmt: skip
    for block in range(full_first, full_last):
        out, largest, total = _fold_block(
            out, largest, total, q, lo, hi, slopes, query_positions, key_positions_ptr,
            keys_ptr, values_ptr, pages_ptr, block * BLOCK_KEYS, key_end, scale, softcap,
            KV_HEADS * HEAD_DIM, HEAD_DIM, PAGE, BLOCK_KEYS, BLOCK_DIM, False,
        )  # fmt: skip

    total = tl.where(total == 0, 1.0, total)  # a row with no keys: out stays 0, and largest -inf
    out = (out * (1 / total)[:, None]).to(out_ptr.dtype.element_ty)
    out_indices = head_indices.to(tl.int64) * splits + split
    tl.store(out_ptr + out_indices[:, None] * HEAD_DIM + dims, out, mask=in_rows)
    tl.store(lse_ptr + out_indices, (largest + tl.log2(total)) * _LN_2, mask=in_tile)


# This stride follows the context's length: specialising on it would compile again as that grows.
@triton.jit(do_not_specialize=["key_position_stride"])
def prefill_attention(
    q_ptr: tensor, keys_ptr: tensor, values_ptr: tensor, page_table_ptr: tensor, tiles_ptr: tensor,
    lo_ptr: tensor, hi_ptr: tensor, slopes_ptr: tensor, query_positions_ptr: tensor,
    key_positions_ptr: tensor, out_ptr: tensor, lse_ptr: tensor, table_stride: tensor,
    key_position_stride: tensor, scale: tensor, softcap: tensor,
    HEADS: constexpr, KV_HEADS: constexpr, HEAD_DIM: constexpr, PAGE: constexpr,
    BLOCK_ROWS: constexpr, BLOCK_KEYS: constexpr, BLOCK_DIM: constexpr,
) -> None:  # fmt: skip
    """The grid is (tiles, KV heads)."""
    _attend_tile(
        q_ptr, keys_ptr, values_ptr, page_table_ptr, tiles_ptr, lo_ptr, hi_ptr,
        slopes_ptr, query_positions_ptr, key_positions_ptr, out_ptr, lse_ptr,
        table_stride, key_position_stride, scale, softcap, 0, 1,
        HEADS, KV_HEADS, HEAD_DIM, PAGE, BLOCK_ROWS, BLOCK_KEYS, BLOCK_DIM,
    )  # fmt: skip


@triton.jit(do_not_specialize=["key_position_stride"])
def decode_attention(
    q_ptr: tensor, keys_ptr: tensor, values_ptr: tensor, page_table_ptr: tensor, tiles_ptr: tensor,
    lo_ptr: tensor, hi_ptr: tensor, slopes_ptr: tensor, query_positions_ptr: tensor,
    key_positions_ptr: tensor, out_ptr: tensor, lse_ptr: tensor, table_stride: tensor,
    key_position_stride: tensor, scale: tensor, softcap: tensor,
    HEADS: constexpr, KV_HEADS: constexpr, HEAD_DIM: constexpr, PAGE: constexpr,
    BLOCK_ROWS: constexpr, BLOCK_KEYS: constexpr, BLOCK_DIM: constexpr,
) -> None:  # fmt: skip
    """The grid is (tiles, KV heads, splits), and the outputs are [tokens, heads, splits, ...]."""
    _attend_tile(
        q_ptr, keys_ptr, values_ptr, page_table_ptr, tiles_ptr, lo_ptr, hi_ptr,
        slopes_ptr, query_positions_ptr, key_positions_ptr, out_ptr, lse_ptr,
        table_stride, key_position_stride, scale, softcap, tl.program_id(2), tl.num_programs(2),
        HEADS, KV_HEADS, HEAD_DIM, PAGE, BLOCK_ROWS, BLOCK_KEYS, BLOCK_DIM,
    )  # fmt: skip
