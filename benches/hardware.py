"""Names the machine, times work on it, and finds its peak rates."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from engine_kernels.contract import Linear
from engine_kernels.cpu import onednn
from engine_kernels.reference import Backend

# Dense 16-bit TFLOP/s and GB/s, from NVIDIA's data sheets, by the name that the driver gives.
_DATA_SHEETS = {"H100 80GB HBM3": (989, 3350), "H200": (989, 4800), "A100-SXM4-80GB": (312, 2039)}


@dataclass(frozen=True)
class Peak:
    tflops: float
    gigabytes_per_second: float
    source: str


def machine(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.cpu.get_capabilities().get('cpu_name', 'CPU')}, {torch.get_num_threads()} threads"


def now(device: torch.device) -> float:
    """The time once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def seconds(work: Callable[[], object], device: torch.device, budget: float = 0.1) -> float:
    """The median of three rounds, each of as many calls as fill the budget, after a warm-up."""

    def timed(calls: int) -> float:
        started = now(device)
        for _ in range(calls):
            work()
        return (now(device) - started) / calls

    work()
    calls = max(1, int(budget / timed(1)))
    return statistics.median(timed(calls) for _ in range(3))


def peak(backend: Backend) -> Peak:
    device = backend.device
    name = machine(backend.device).removeprefix("NVIDIA ")
    if name in _DATA_SHEETS and backend.dtype != torch.float32:
        return Peak(*_DATA_SHEETS[name], "data sheet")
    size, copied = (8192, 2**30) if device.type == "cuda" else (1024, 2**28)
    x = torch.randn(size, size, device=device).to(backend.dtype)
    products = [partial(backend.linear, x, backend.pack(x))]
    if device.type == "cpu" and onednn.supports(backend.dtype):
        products.append(partial(onednn.linear, x, onednn.pack(Linear(x, None))))
    source = torch.ones(copied, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    tflops = 2 * size**3 / min(seconds(each, device) for each in products) / 1e12
    return Peak(
        tflops,
        2 * copied / seconds(lambda: target.copy_(source), device) / 1e9,
        "a measured product and copy",
    )
