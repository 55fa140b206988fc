"""Names the machine, times work on it, and finds its peak rates."""

import argparse
import statistics
import time
from collections.abc import Callable
from ctypes import c_float, c_int64
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from engine_kernels.cpu.backend import CpuBackend, has_bfloat16_dot_products
from engine_kernels.cpu.build import load_library
from engine_kernels.reference import Backend

# Dense 16-bit TFLOP/s and GB/s, from NVIDIA's data sheets, by the name that the driver gives.
_DATA_SHEETS = {"H100 80GB HBM3": (989, 3350), "H200": (989, 4800), "A100-SXM4-80GB": (312, 2039)}


@dataclass(frozen=True)
class Peak:
    tflops: float
    gigabytes_per_second: float
    source: str


def add_device_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=["bfloat16", "float16", "float32"], help="default: bfloat16 where it is fast")


def device_and_dtype(parser: argparse.ArgumentParser, flags: argparse.Namespace) -> tuple[torch.device, str]:
    on_gpu = flags.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    fastest = "bfloat16" if on_gpu or has_bfloat16_dot_products() else "float32"
    return torch.device(flags.device), flags.dtype or fastest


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
    if isinstance(backend, CpuBackend):
        tflops, basis = _instruction_peak(backend), "a loop of bare multiply-add instructions"
    else:
        size = 8192 if device.type == "cuda" else 1024
        x = torch.randn(size, size, device=device).to(backend.dtype)
        tflops = 2 * size**3 / seconds(partial(backend.linear, x, backend.pack(x)), device) / 1e12
        basis = "a measured product"
    copied = 2**30 if device.type == "cuda" else 2**28
    source = torch.ones(copied, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    return Peak(
        tflops, 2 * copied / seconds(lambda: target.copy_(source), device) / 1e9, f"{basis} and a copy"
    )


def _instruction_peak(backend: CpuBackend) -> float:
    """In TFLOP/s, at the best of several tries. A CPU with no bfloat16 instruction has float32's peak.

    AMX is not measured, so a library that uses it can pass this peak.
    """
    loop = load_library(backend.target, Path(__file__).with_name("instruction_peak.c")).multiply_adds
    loop.restype, rates = c_int64, []
    for _ in range(9):
        started = time.perf_counter()
        flops = loop((c_float * 1)(), (c_float * 1)(), c_int64(10**7), c_int64(torch.get_num_threads()))
        rates.append(flops / (time.perf_counter() - started))
    return float(max(rates)) / 1e12
