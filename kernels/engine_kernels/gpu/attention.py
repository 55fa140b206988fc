"""Flash attention over the paged cache, in Triton. `reference.Backend.attend` defines the result."""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_LN_2 = tl.constexpr(0.6931471805599453)
_NO_KEY = tl.constexpr(2**31 - 1)


# These strides follow the context's length: specialising on them would compile again as it grows.
@triton.jit(do_not_specialize=["table_stride", "key_position_stride"])
def paged_attention(
    q_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    lo_ptr: tl.tensor,
    hi_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    query_positions_ptr: tl.tensor,
    key_positions_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    page_stride: tl.tensor,
    table_stride: tl.tensor,
    key_position_stride: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    SOFTCAP: tl.constexpr,
    ALIBI: tl.constexpr,
) -> None:
    """One program runs one tile of rows of one KV head. Scores are kept in units of log 2."""
    tile = tiles_ptr + 3 * tl.program_id(0)
    kv_head = tl.program_id(1).to(tl.int64)
    request = tl.load(tile).to(tl.int64)
    rows = tl.load(tile + 1).to(tl.int64) + tl.arange(0, BLOCK_ROWS)
    in_tile = rows < tl.load(tile + 2)
    tokens = rows // GROUP
    heads = kv_head * GROUP + rows % GROUP
    dims = tl.arange(0, BLOCK_DIM)
    in_head = dims[None, :] < HEAD_DIM
    row_offsets = (tokens * HEADS + heads)[:, None] * HEAD_DIM + dims[None, :]

    q = tl.load(q_ptr + row_offsets, mask=in_tile[:, None] & in_head, other=0.0)
    lo = tl.load(lo_ptr + tokens, mask=in_tile, other=0)
    hi = tl.load(hi_ptr + tokens, mask=in_tile, other=0)
    if ALIBI:
        slopes = tl.load(slopes_ptr + request * HEADS + heads, mask=in_tile, other=0.0) * _LOG2_E
        query_positions = tl.load(query_positions_ptr + tokens, mask=in_tile, other=0.0)
    key_end = tl.max(tl.where(lo < hi, hi, 0))
    key_start = tl.minimum(tl.min(tl.where(lo < hi, lo, _NO_KEY)), key_end) // BLOCK_KEYS * BLOCK_KEYS

    largest = tl.full([BLOCK_ROWS], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_ROWS], tl.float32)
    out = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
    block_offsets = tl.arange(0, BLOCK_KEYS)[:, None] * HEAD_DIM + dims[None, :]
    for start in range(key_start, key_end, BLOCK_KEYS):
        # A block of keys lies within one page. Widen before multiplying: a cache passes 2^31 elements.
        page = tl.load(page_table_ptr + request * table_stride + start // PAGE).to(tl.int64)
        block = page * page_stride + (kv_head * PAGE + start % PAGE) * HEAD_DIM
        j = start + tl.arange(0, BLOCK_KEYS)
        stored = (j < key_end)[:, None] & in_head
        keys = tl.load(keys_ptr + block + block_offsets, mask=stored, other=0.0)
        # "ieee" keeps float32 from being rounded to TF32, and changes nothing for 16-bit types.
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee")
        if SOFTCAP:
            scores = (2 * tl.sigmoid(scores * (2 * scale / softcap)) - 1) * (softcap * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        if ALIBI:
            key_positions = tl.load(
                key_positions_ptr + request * key_position_stride + j, mask=j < key_end, other=0.0
            )
            scores -= slopes[:, None] * (query_positions[:, None] - key_positions[None, :])
        scores = tl.where((j[None, :] >= lo[:, None]) & (j[None, :] < hi[:, None]), scores, float("-inf"))

        new_largest = tl.maximum(largest, tl.max(scores, 1))
        shift = tl.where(new_largest == float("-inf"), 0.0, new_largest)
        weights = tl.exp2(scores - shift[:, None])
        keep = tl.exp2(largest - shift)
        total = total * keep + tl.sum(weights, 1)
        values = tl.load(values_ptr + block + block_offsets, mask=stored, other=0.0)
        out = tl.dot(weights.to(values.dtype), values, out * keep[:, None], input_precision="ieee")
        largest = new_largest

    total = tl.where(total == 0, 1.0, total)  # a row with no keys: out stays 0, and largest -inf
    out = (out / total[:, None]).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + row_offsets, out, mask=in_tile[:, None] & in_head)
    tl.store(lse_ptr + tokens * HEADS + heads, (largest + tl.log2(total)) * _LN_2, mask=in_tile)
