"""Small cases that run a backend's operations beside their plain PyTorch twins."""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from engine_kernels.contract import PAGE, Alibi, BackendUnavailable, Norm, Rotation, Rows
from engine_kernels.reference import Backend

TOLERANCE = {torch.float32: 1e-4, torch.float16: 8e-3, torch.bfloat16: 6e-2}


class _Inputs:
    """Gives a backend and its twin the same random tensors, each on its own device."""

    def __init__(self, backend: Backend, heads: int, kv_heads: int, head_dim: int) -> None:
        self.backend, self.heads, self.kv_heads, self.head_dim = backend, heads, kv_heads, head_dim
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32)
        return values.to(self.backend.device, dtype or self.backend.dtype)

    def rotation(self, tokens: int) -> Rotation:
        angles = self.normal(tokens, 1, self.head_dim // 2, dtype=torch.float32)
        return Rotation(angles.cos(), angles.sin(), 1 + self.normal(tokens, dtype=torch.float32) / 8)


def _attention(
    x: _Inputs, window: int = 2**20, alibi: bool = False, softcap: float | None = None
) -> list[Tensor]:
    """A decode row, a chunk after a long prefix on scattered pages, and a fresh prompt."""
    backend, spans = x.backend, [(300, 301), (1100, 1140), (0, 20)]
    tables = [[7, 0], [5, 4, 1, 3, 2], [6]]
    keys, values = (backend.new_pages(8, x.kv_heads, x.head_dim).fill_(math.nan) for _ in range(2))
    for (_, end), table in zip(spans, tables, strict=True):
        slots = backend.upload(torch.tensor([table[j // PAGE] * PAGE + j % PAGE for j in range(end)]))
        backend.store_keys(keys, slots, x.normal(end, x.kv_heads, x.head_dim), x.rotation(end))
        backend.store_values(values, slots, x.normal(end, x.kv_heads, x.head_dim))
    hi = torch.cat([torch.arange(*span, dtype=torch.int32) for span in spans]) + 1
    slopes = torch.linspace(0.01, 0.3, 3 * x.heads, dtype=torch.float32).view(3, -1)
    starts = (0, *accumulate(end - start for start, end in spans))
    bias = Alibi(slopes, hi.float() - 1) if alibi else None
    batch = backend.prepare(
        Rows(starts, tables, (hi - window).clamp(min=0), hi, x.heads, x.kv_heads, softcap, bias)
    )
    # Sharp scores make the output depend on which keys were seen.
    q = backend.rotate(2 * x.normal(len(hi), x.heads, x.head_dim), x.rotation(len(hi)))
    return list(backend.attend(q, keys, values, batch, x.head_dim**-0.5))


def _merge(x: _Inputs) -> list[Tensor]:
    a, b = ((x.normal(5, x.heads, x.head_dim), x.normal(5, x.heads, dtype=torch.float32)) for _ in range(2))
    return list(x.backend.merge(*a, *b))


def _add_norm(x: _Inputs, centered: bool) -> list[Tensor]:
    residual, weight, bias = (x.normal(*shape, dtype=torch.float32) for shape in ((5, 200), (200,), (200,)))
    norm = Norm(weight, bias if centered else None, 1e-5, centered)
    return [x.backend.add_norm(residual, x.normal(5, 200), norm), residual]


def _gated_activation(x: _Inputs) -> list[Tensor]:
    return [x.backend.activate(x.normal(5, 2400), "silu", gated=True)]


def _head(x: _Inputs) -> list[Tensor]:
    weight, ids = x.normal(700, 96) / 8, x.backend.upload(torch.tensor([0, 129, 699]))
    head, hidden = x.backend.pack_head(weight), weight[ids] * 4  # each row has a clear best id
    banned = x.backend.upload(torch.full((3, 1), -1))
    return [x.backend.target_log_probs(hidden, head, ids.flip(0)), *x.backend.arg_max(hidden, head, banned)]


CASES: dict[str, Callable[[_Inputs], list[Tensor]]] = {
    "causal attention": _attention,
    "windowed attention": partial(_attention, window=30),
    "ALiBi attention": partial(_attention, alibi=True),
    "soft-capped attention": partial(_attention, softcap=3.0),
    "merge": _merge,
    "add and RMSNorm": partial(_add_norm, centered=False),
    "add and LayerNorm": partial(_add_norm, centered=True),
    "gated activation": _gated_activation,
    "LM head": _head,
}


def difference(case: str, backend: Backend, heads: int, kv_heads: int, head_dim: int) -> float | None:
    """The largest error against the twin, relative above 1. None if the backend refuses the case."""
    try:
        found = CASES[case](_Inputs(backend, heads, kv_heads, head_dim))
    except BackendUnavailable:
        return None
    wanted = CASES[case](_Inputs(Backend(backend.device, backend.dtype), heads, kv_heads, head_dim))
    errors = (
        (a.double() - b.double()).abs() / b.double().abs().clamp(min=1)
        for a, b in zip(found, wanted, strict=True)
    )
    return max(float(error.nan_to_num(nan=math.inf).max()) for error in errors)


def fault(backend: Backend, heads: int, kv_heads: int, head_dim: int) -> str | None:
    """How the backend departs from its twin at this shape, if it does."""
    for case in CASES:
        try:
            error = difference(case, backend, heads, kv_heads, head_dim)
        except Exception as failure:  # a library may fail in any way on a device that it does not know
            return (
                f"failed on {case} ({type(failure).__name__}: {str(failure).strip().partition(chr(10))[0]})"
            )
        if error is not None and error > TOLERANCE[backend.dtype]:
            return f"is off by {error:.2g} on {case}"
    return None
