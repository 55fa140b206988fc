"""A tensor-parallel rank other than 0. It holds a shard of the model, and executes the driver's batches."""

import logging
import os
import sys
import threading
from typing import Any

import torch

from engine.cache.specs import CacheConfig
from engine.errors import InputError
from engine.methods.plugins import Plugins
from engine.model.checkpoint import Checkpoint
from engine.model.config import ModelConfig
from engine.model.decoder import Decoder
from engine.model.tensor_parallel import TensorParallel
from engine.model.weights import load_decoder
from engine.parallel.team import Member
from engine.parallel.torchrun import torchrun_place
from engine.runtime.batch import Batch
from engine.runtime.executor import Executor, Runner
from engine.runtime.hardware import choose_backend
from engine.runtime.planner import Planner


class TensorParallelWorker:
    """The commands that the driver can send. A message is a method's name, and then its arguments."""

    def __init__(self, member: Member) -> None:
        self._member = member
        self._decoder: Decoder | None = None
        self._runner: Runner | None = None

    def load(
        self,
        source: tuple[Any, ...],
        fingerprint: str,
        config: ModelConfig,
        driver_device: torch.device,
        dtype: str,
        backend: str,
    ) -> None:
        member, device = self._member, driver_device.type
        self._decoder = self._runner = None  # frees the last model
        if device == "cuda":
            local_rank = int(os.environ["LOCAL_RANK"]) if torchrun_place() else member.rank
            device = f"cuda:{driver_device.index + local_rank}"
            torch.cuda.set_device(device)
        checkpoint, tp = Checkpoint(*source), TensorParallel(member.rank, member.ranks)
        if checkpoint.fingerprint != fingerprint:
            raise InputError(f"{checkpoint.name} is not the checkpoint that rank 0 has")
        ops = choose_backend(checkpoint, tp, device, dtype, backend)
        self._decoder = load_decoder(checkpoint, config, tp, ops)
        member.wait_for_all()

    def start(self, plugins: Plugins, cache: CacheConfig, prunes_last_layer: bool) -> None:
        plugins.install()
        assert self._decoder
        self._runner = None  # frees the last cache
        planner = Planner(self._decoder.config, self._decoder.tp)
        self._runner = Executor.of(self._decoder).start(planner, cache, prunes_last_layer)

    def execute(self, batch: Batch) -> None:
        assert self._runner
        self._runner.execute(batch)


def serve(address: str, rank: int, ranks: int) -> int:
    """Carries out the driver's commands until it sends an empty one. Returns the exit status."""
    logging.disable()
    member = Member(address, rank, ranks)
    worker = TensorParallelWorker(member)
    try:
        while command := member.broadcast():
            getattr(worker, command[0])(*command[1:])
    except Exception as error:
        member.report(error)
        return 1
    torch.distributed.destroy_process_group()
    return 0


def _exit_with_the_driver() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_the_driver, daemon=True).start()
    os._exit(serve(sys.argv[1], *map(int, sys.argv[2:])))
