"""Stand-ins for the CUDA attention libraries. They keep the limits, masks and shapes of the real ones.

Those are from flash-attn 2.8.3, FlashAttention 3 of August 2026, and PyTorch 2.11 and 2.13. PyTorch's two
operators get a CPU kernel, so their real schemas check each call.
"""

import math
import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import torch

from engine_kernels import select

calls = []  # (library, queries, keys)


def _check(library, q, k, v, max_head_dim=256):
    """All are [batch, tokens, heads, size]."""
    calls.append((library, q.shape[1], k.shape[1]))
    assert q.dtype == k.dtype == v.dtype
    assert q.dtype in (torch.float16, torch.bfloat16)
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert k.shape == v.shape == (q.shape[0], k.shape[1], k.shape[2], q.shape[3])
    assert q.shape[2] % k.shape[2] == 0
    assert q.shape[3] % 8 == 0
    assert q.shape[3] <= max_head_dim
    assert all(x.data_ptr() % 16 == 0 for x in (q, k, v))


def _dense(q, k, v, scale, hidden, softcap=0.0, bias=0.0):
    k, v = (x.float().repeat_interleave(q.shape[2] // k.shape[2], dim=2) for x in (k, v))
    scores = scale * torch.einsum("bihd,bjhd->bhij", q.float(), k)
    scores = (softcap * torch.tanh(scores / softcap) if softcap else scores) + bias
    scores = scores.masked_fill(hidden, -math.inf)
    out = torch.einsum("bhij,bjhd->bihd", scores.softmax(-1).nan_to_num(), v)
    return out.to(q.dtype), scores.logsumexp(-1)


def _flash(q, k, v, scale, causal, left, right, softcap=0.0, slopes=None):
    """The diagonal ends at the last key, and a window includes both of its ends."""
    j = torch.arange(k.shape[1])
    behind = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - j
    right = 0 if causal else right
    left = -1 if left >= k.shape[1] else left
    hidden = ((behind > left) & (left >= 0)) | ((behind < -right) & (right >= 0))
    bias = 0.0
    if slopes is not None:
        assert (slopes.dtype, slopes.stride(-1)) == (torch.float32, 1)
        assert slopes.shape in ((q.shape[2],), (q.shape[0], q.shape[2]))
        # Under a plain causal mask it adds slope x key index, which shifts the log-sum-exp.
        bias = slopes[..., None, None] * (j if left < 0 and right == 0 else -behind.abs())
    out, lse = _dense(q, k, v, scale, hidden, softcap, bias)
    return out, lse.masked_fill(lse == -math.inf, math.inf)


def _flash_attn_2(
    q, k_cache, v_cache, *, softmax_scale, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
    return_softmax_lse=False,
):  # fmt: skip
    _check("flash-attn 2", q, k_cache, v_cache)
    assert isinstance(softcap, float)
    out, lse = _flash(q, k_cache, v_cache, softmax_scale, causal, *window_size, softcap, alibi_slopes)
    return (out, lse) if return_softmax_lse else out


def _flash_attn_3(
    q,
    k_cache,
    v_cache,
    *,
    softmax_scale,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    return_softmax_lse=False,
):
    _check("flash-attn 3", q, k_cache, v_cache)
    out, lse = _flash(q, k_cache, v_cache, softmax_scale, causal, *window_size, softcap)
    return (out, lse, torch.empty(0), torch.empty(0)) if return_softmax_lse else out


def _torch_flash(
    q, k, v, starts_q, starts_k, max_q, max_k, dropout, causal, debug, *, scale, window_size_left=None,
    window_size_right=None,
):  # fmt: skip
    _check("PyTorch's FlashAttention", q, k, v)
    assert (starts_q, starts_k, max_q, max_k, dropout, debug) == (
        None,
        None,
        q.shape[1],
        k.shape[1],
        0,
        False,
    )
    window = (-1 if size is None else size for size in (window_size_left, window_size_right))
    return *_flash(q, k, v, scale, causal, *window), *[torch.empty(0)] * 3


def _cudnn(q, k, v, bias, wants_lse, dropout=0.0, causal=False, debug=False, *, scale):
    """Its tensors are [batch, heads, tokens, size], and its diagonal starts at the first key."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    _check("cudnn", q, k, v, max_head_dim=128)
    assert (bias, wants_lse, dropout, debug) == (None, True, 0, False)
    assert k.shape[1] > 1
    hidden = causal & (torch.arange(q.shape[1])[:, None] < torch.arange(k.shape[1]))
    out, lse = _dense(q, k, v, scale, hidden)
    unused = torch.empty(0)
    return out.transpose(1, 2), lse[..., None], unused, unused, q.shape[1], k.shape[1], unused, unused, unused


@contextmanager
def installed():
    if torch.cuda.is_available():
        yield calls
        return
    modules = {"flash_attn": _flash_attn_2, "flash_attn_interface": _flash_attn_3}
    for name, function in modules.items():
        sys.modules[name] = module_from_spec(ModuleSpec(name, None))
        sys.modules[name].flash_attn_with_kvcache = function
    has_libraries, select._has_libraries = select._has_libraries, lambda device: True
    with torch.library._scoped_library("aten", "IMPL") as aten:
        aten.impl("_flash_attention_forward", _torch_flash, "CPU")
        aten.impl("_scaled_dot_product_cudnn_attention", _cudnn, "CPU")
        try:
            yield calls
        finally:
            select._has_libraries = has_libraries
            for name in modules:
                sys.modules.pop(name, None)
