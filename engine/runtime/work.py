"""Estimates work by counting arithmetic: for progress, each sample's share of a step, and dry runs."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from engine.model.config import ModelConfig
from engine.model.sizes import layer_parameters, query_width
from engine.model.tensor_parallel import TensorParallel
from engine.runtime.batch import Chunk
from engine.runtime.jobs import Generation, Job

# Decoding waits on memory, so a generated token takes about as long as this many prompt tokens.
_DECODE_COST = 8


class WorkMeter:
    """Follows how much of a run is done, and divides each step's time among its jobs."""

    def __init__(self, config: ModelConfig, tp: TensorParallel) -> None:
        self._per_token = layer_parameters(config, tp, active=True)
        self._per_pair = query_width(config, tp)  # of a query and a key
        self._sliding = Counter[int]()  # the part of that in layers with a sliding window, by window
        for spec in config.attention_layers.values():
            if spec.sliding_window:
                self._sliding[spec.sliding_window] += len(tp.local_heads(spec)) * spec.head_dim
        self._head = config.vocab * config.hidden
        self._left: dict[Job, float] = {}
        self._total = self._done = 0.0
        self.seconds: dict[Job, float] = defaultdict(float)

    def cost(self, job: Job, start: int = 0, end: int | None = None) -> float:
        """The multiplications that take the job from `start` to `end`, by default to its last position."""
        end = job.total_len if end is None else end
        if not isinstance(job, Generation):
            return self._prefill(start, end) + (end - start) * self._head
        decodes_from = min(max(start, len(job.prompt)), end)
        return self._prefill(start, decodes_from) + _DECODE_COST * self._prefill(decodes_from, end)

    def _prefill(self, start: int, end: int) -> int:
        cost = (end - start) * (self._per_token + self._per_pair * (start + end))
        for window, width in self._sliding.items():
            cost -= width * (max(end - window, 0) ** 2 - max(start - window, 0) ** 2)
        return cost

    def expect(self, jobs: Collection[Job]) -> None:
        self._left |= {job: self.cost(job) for job in jobs}
        self._total += sum(self._left[job] for job in jobs)

    def record(
        self, chunks: Mapping[Job, Chunk], finished: Collection[Job], seconds: float, share_of_layers: float
    ) -> float:
        """Counts a step, and returns the share of all the work that is done."""
        costs = {job: self.cost(job, chunk.start, chunk.end) for job, chunk in chunks.items()}
        total = sum(costs.values())
        for job, cost in costs.items():
            self.seconds[job] += seconds * cost / total
            # A pre-empted job is computed twice, and counts once.
            counted = min(cost * share_of_layers, self._left[job])
            self._left[job] -= counted
            self._done += counted
        self._done += sum(self._left.pop(job) for job in finished)
        return min(self._done / self._total, 1.0) if self._left else 1.0
