"""Peak memory beyond the weights and the cache, measured in a fresh process. On a CPU it needs Linux."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from engine import Engine, InputError
from engine.model.checkpoint import Checkpoint


def working_memory_mib(model: str, dtype: str, device: str, tokens: int) -> float:
    """While the log-likelihood of `tokens` tokens is taken."""
    if device == "cpu" and not Path("/proc/self/clear_refs").exists():
        raise InputError("peak memory is read from Linux's /proc; pass --no-memory")
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, model, dtype, device, tokens).result()


def _measure(model: str, dtype: str, device: str, tokens: int) -> float:
    engine, config = Engine(model, dtype=dtype, device=device).load(), Checkpoint(model).config
    ids = torch.randint(config.vocab, (tokens,), generator=torch.Generator().manual_seed(0)).tolist()
    cache = tokens * 2 * config.layers * config.kv_heads * config.head_dim * getattr(torch, dtype).itemsize
    if device == "cpu":
        Path("/proc/self/clear_refs").write_text("5")  # sets the peak back to the present size
    else:
        torch.cuda.reset_peak_memory_stats(device)
    loaded = _peak_bytes(device)
    engine.score([ids])
    return float(_peak_bytes(device) - loaded - cache) / 2**20


def _peak_bytes(device: str) -> int:
    if device != "cpu":
        return torch.cuda.max_memory_allocated(device)
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])
