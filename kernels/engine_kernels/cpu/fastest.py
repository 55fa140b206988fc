"""Finds whose matrix product is fastest on this CPU, once, and keeps the answer in the user's cache."""

import hashlib
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TypeAlias

import torch
from torch import Tensor

from engine_kernels.user_cache import cache_folder

Packer: TypeAlias = Callable[[Tensor], Callable[[Tensor], Tensor]]  # from a weight to its linear layer

_MARGIN = 1.1  # by which a later candidate must beat the first, so that noise does not decide
_ROUNDS = 7


def fastest_product(candidates: Mapping[str, Packer], dtype: torch.dtype, build: str) -> str:
    """The name of a candidate. Every process on such a CPU gets the same one, and so the same rounding."""
    if len(candidates) == 1:
        return next(iter(candidates))
    setting = (
        sorted(torch.cpu.get_capabilities().items()),
        torch.__version__,
        build,
        dtype,
        list(candidates),
    )
    kept = cache_folder() / f"product-{hashlib.sha256(repr(setting).encode()).hexdigest()[:16]}"
    if not kept.is_symlink():
        name = _race(candidates, dtype)
        # A link is made whole or not at all, so of several processes the first one decides.
        with suppress(OSError):
            kept.symlink_to(name)
        if not kept.is_symlink():
            return name
    return kept.readlink().name


def _race(candidates: Mapping[str, Packer], dtype: torch.dtype) -> str:
    """Times a chunk of a prompt and a decode step by one thread's own clock, which stops while others run."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        weight, *inputs = (torch.full((rows, 1024), 0.01, dtype=dtype) for rows in (1536, 192, 4))
        layers = {name: pack(weight) for name, pack in candidates.items()}
        seconds = dict.fromkeys(layers, float("inf"))
        for turn in range(_ROUNDS):
            for name, layer in layers.items():
                # The first turn may compile code. After the second, the hopeless drop out.
                if turn < 2 or seconds[name] < 2 * min(seconds.values()):
                    started = time.thread_time()
                    for x in inputs:
                        layer(x)
                    seconds[name] = min(seconds[name], time.thread_time() - started)
    finally:
        torch.set_num_threads(threads)
    seconds[next(iter(seconds))] /= _MARGIN
    return min(seconds, key=seconds.__getitem__)
