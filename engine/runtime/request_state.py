"""What a model runner keeps of a running request from one step to the next."""

from collections.abc import Collection, Hashable, Iterable

import torch

from engine.methods.positions.values import PlanValues, evaluate
from engine.runtime.batch import Chunk
from engine.runtime.metadata import Span
from engine.runtime.planner import Planner

_EVALUATED_AHEAD = 256  # tokens, so that a decoding request seldom evaluates a plan


class RequestState:
    """A request's plans, and their values at the tokens that it is about to reach."""

    def __init__(self, planner: Planner, chunk: Chunk) -> None:
        self._config = planner.config
        # A probe differentiates an attention function, and so the tensors that its method has made.
        with torch.inference_mode(False), torch.no_grad():
            self.plans = planner.plans_to_run(chunk.plan_key)
        self.first_with_same_plan = first_equal(map(id, self.plans))  # by layer
        self.has_custom_attention = any(plan.attend for plan in self.plans)
        self._values: dict[int, PlanValues] = {}  # by the plan's identity

    def span(self, chunk: Chunk, layer: int, group: int, end: int | None = None) -> Span:
        """The chunk as this layer sees it. With `end`, the span goes on to that token."""
        plan, start, end = self.plans[layer], chunk.start, end or chunk.end
        values = self._values.get(id(plan))
        if not (values and values.start <= start and end <= values.end):
            ahead = min(max(end, start + _EVALUATED_AHEAD), chunk.plan_key.total_len)
            ctx = chunk.plan_key.context(self._config, layer)
            values = self._values[id(plan)] = evaluate(plan, start, ahead, ctx)
        return Span(plan, values.between(start, end), chunk.block_tables[group])


def first_equal(values: Iterable[Hashable]) -> tuple[int, ...]:
    """For each value, the index of the first one that equals it."""
    first: dict[Hashable, int] = {}
    return tuple(first.setdefault(value, index) for index, value in enumerate(values))


def metadata_sources(alike: tuple[int, ...], states: Collection[RequestState]) -> tuple[int, ...]:
    """For each layer, the first one whose attention metadata it can share in a step of these requests.

    `alike` is the answer for the layers by themselves. They also need the same plan in every request.
    """
    return first_equal(zip(alike, *{state.first_with_same_plan for state in states}, strict=True))
