"""Rank 0 of a tensor-parallel model. It alone schedules and samples, and sends each batch to the workers."""

from dataclasses import KW_ONLY, dataclass

import torch

from engine.cache.specs import CacheConfig
from engine.errors import InputError, ProcessLost
from engine.methods.plugins import SOURCES
from engine.model.checkpoint import Checkpoint
from engine.model.decoder import Decoder
from engine.parallel.team import Team
from engine.parallel.torchrun import torchrun_place
from engine.runtime.batch import Batch, PendingOutput
from engine.runtime.executor import Executor, Runner
from engine.runtime.planner import Planner


@dataclass
class Driver(Executor):
    _: KW_ONLY
    checkpoint: Checkpoint
    backend_name: str

    def __post_init__(self) -> None:
        ranks, device, gpus = self.tp.size, self.backend.device, torch.cuda.device_count()
        if device.type == "cuda" and not torchrun_place() and device.index + ranks > gpus:
            raise InputError(f"{ranks} ranks need as many GPUs from {device} on; PyTorch sees {gpus}")

    def load(self) -> Decoder:
        """Also has the workers load, if they hold another engine's model or none."""
        team = Team.of(self.tp.size)
        if team.model is self.checkpoint and self.decoder:
            return self.decoder
        checkpoint, device = self.checkpoint, self.backend.device
        if device.type == "cuda":
            torch.cuda.set_device(device)
        model = checkpoint.arguments, checkpoint.fingerprint, self.config
        dtype = str(self.backend.dtype).removeprefix("torch.")
        team.current_run = None  # the workers drop its cache
        with team.together("load", *model, device, dtype, self.backend_name):
            decoder = super().load()
            team.driver.wait_for_all()
        team.model = checkpoint
        return decoder

    def start(self, planner: Planner, cache: CacheConfig, prunes_last_layer: bool) -> Runner:
        self.load()
        team = Team.of(self.tp.size)
        with team.together("start", SOURCES, cache, prunes_last_layer):
            local = super().start(planner, cache, prunes_last_layer)
        team.current_run = run = object()
        return _AllRanks(team, run, local, self.backend.device)


@dataclass(frozen=True)
class _AllRanks:
    """A runner that executes each batch on every rank."""

    team: Team
    run: object  # names the cache that the workers must still hold
    local: Runner
    device: torch.device

    def execute(self, batch: Batch) -> PendingOutput:
        if self.team.current_run is not self.run:
            raise ProcessLost("the ranks have gone on to another run; with tp, runs cannot overlap")
        with self.team.together("execute", batch):
            output = self.local.execute(batch)
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)  # so that a lost rank is met inside the block
        return output
