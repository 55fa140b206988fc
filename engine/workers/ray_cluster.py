"""Starts Ray or joins it, and sizes the workers to what it has."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from engine.errors import InputError

# Ray reads these when it is imported.
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1"}
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # which, despite its name, holds on Linux too


@contextmanager
def connected(address: str | None, workers: int) -> Iterator[None]:
    os.environ.update(_QUIET if address else _QUIET | _LOOPBACK)
    try:
        import ray
    except ImportError as error:
        raise InputError("--workers needs Ray: pip install ray") from error
    on_sigterm = signal.getsignal(signal.SIGTERM)
    quiet: dict[str, Any] = {"logging_level": logging.CRITICAL, "log_to_driver": False}
    try:
        if address:
            ray.init(address, **quiet)
        else:
            with without_api_server():
                ray.init(
                    "local", num_cpus=max(workers, os.cpu_count() or 1), include_dashboard=False, **quiet
                )
    except (OSError, ValueError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot {f'join Ray at {address}' if address else 'start Ray'}: {cause}") from error
    signal.signal(signal.SIGTERM, on_sigterm)  # Ray's would not say how to go on
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def without_api_server() -> Iterator[None]:
    """With the dashboard and usage reports off, that process still asks cloud metadata services where it is.

    Ray has no setting to leave it out.
    """
    from ray._private.node import Node

    start = Node.start_api_server
    Node.start_api_server = lambda *_, **__: None
    try:
        yield
    finally:
        Node.start_api_server = start


def worker_resources(workers: int, device: str, tp: int) -> dict[str, int]:
    """`tp` GPUs of one node for each worker, or else an equal share of the cores."""
    import ray

    if device.startswith("cuda:"):
        raise InputError(
            "with --workers, Ray gives each its GPU; choose among them with CUDA_VISIBLE_DEVICES"
        )
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def room(kind: str, each: int) -> int:
        return sum(int(node.get(kind, 0)) // each for node in nodes)

    kind, each = ("GPU", tp) if device == "cuda" or (device == "auto" and room("GPU", 1)) else ("CPU", 1)
    if room(kind, each) < workers:
        raise InputError(
            f"Ray has {room(kind, 1)} {kind}s, which hold {room(kind, each)} of the {workers} workers"
        )
    if kind == "GPU":
        return {"num_gpus": tp, "num_cpus": 0}
    return {"num_cpus": max(n for n in range(1, room("CPU", 1) + 1) if room("CPU", n) >= workers)}
