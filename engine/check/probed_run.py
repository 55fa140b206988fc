"""Runs requests so that a check can see what each layer was given, chose and kept."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from engine.check.probes import ProbedAttention, ProbedCore, probed
from engine.check.subject import ALONE, WHOLE, Subject
from engine.methods.selection.inputs import SelectionInput
from engine.methods.selection.rule import PrefillRule
from engine.model.config import ModelConfig
from engine.requests import Score
from engine.runtime.executor import Executor
from engine.runtime.intake import Intake
from engine.runtime.jobs import Job
from engine.runtime.planner import PlanKey, Planner, RequestPlan


class _NotingPlanner(Planner):
    """Its prefill rules note what they choose."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.choices: dict[int, dict[range, list[Tensor]]] = {}

    def _new_plan(self, key: PlanKey) -> RequestPlan:
        plan = super()._new_plan(key)
        if not (compression := plan.compression):
            return plan
        selection = replace(
            compression.selection, prefill=tuple(map(self._noting, compression.selection.prefill))
        )
        return replace(plan, compression=replace(compression, selection=selection))

    def _noting(self, rule: PrefillRule) -> PrefillRule:
        def choose(x: SelectionInput) -> Sequence[Tensor]:
            masks = rule.choose(x)
            self.choices.setdefault(x.layer, {})[x.query_indices] = [
                mask.to("cpu", copy=True) for mask in masks
            ]
            return masks

        return replace(rule, choose=choose)


@dataclass
class ProbedRun:
    """Requests that have run with no work shared, and with all their tokens."""

    jobs: list[Job]
    mixers: list[ProbedAttention]
    core: ProbedCore
    choices: dict[int, dict[range, list[Tensor]]]  # in the last sparse prefill: masks by layer and queries

    @classmethod
    def of(cls, subject: Subject, requests: Sequence[Score]) -> "ProbedRun":
        decoder, mixers = probed(subject.decoder)
        core, planner = ProbedCore(Executor.of(decoder), WHOLE, savings=ALONE), _NotingPlanner(subject.config)
        jobs = Intake(requests, planner, core.vocabulary).jobs
        for step in core.steps(jobs, planner):
            if errors := [each for each in step.finished.values() if isinstance(each, Exception)]:
                raise errors[0]
        return cls(jobs, mixers, core, planner.choices)

    def projected(self, layer: int) -> list[Tensor]:
        """The q, k and v of all the tokens of a single request."""
        # The first call is the context's. The last begins with the context's last token again.
        calls = zip(self.mixers[layer].projected[0], self.mixers[layer].projected[-1], strict=True)
        return [torch.cat([context, later[1:]]) for context, later in calls]

    def is_kept(self, index: int = 0) -> Tensor:
        """[layers, KV heads, the context's tokens], for one of the jobs."""
        job = self.jobs[index]
        assert job.compressed
        counts = torch.from_numpy(np.stack(job.compressed.kept_counts))
        mask = torch.zeros(counts.numel(), job.plan.key.boundary, dtype=torch.bool)
        tokens = torch.from_numpy(np.concatenate(job.compressed.kept_tokens)).long()
        mask[torch.repeat_interleave(counts.flatten()), tokens] = True
        return mask.view(*counts.shape, -1)
