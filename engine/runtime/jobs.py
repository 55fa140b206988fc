"""The progress of one request, and the rule that ends it."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property

import torch
from torch import Tensor

from engine.positions.plan import Plan
from engine.positions.rows import PlanValues, evaluate
from engine.requests import Completion, Generate, LogProbs, Score, StopReason

_EVALUATED_AHEAD = 256  # tokens, so that a decode step seldom evaluates a plan


class Job:
    """`cached` of its tokens are in the cache, and the scheduler feeds it up to `known`."""

    def __init__(
        self, index: int, tokens: Sequence[int], scaling: str, prompt_len: int, total_len: int
    ) -> None:
        self.index = index
        self.tokens = tokens
        self.scaling = scaling
        self.prompt_len = prompt_len
        self.total_len = total_len
        self.cached = 0
        self.pages: list[int] = []
        self.plans: list[Plan] = []  # by layer, from the job's first step on
        self._plan_values: dict[int, PlanValues] = {}
        self.result: Completion | LogProbs | None = None

    @property
    def known(self) -> int:
        # The last token of all is never fed: nothing after it is predicted.
        return self.total_len - 1

    def span(self, start: int, end: int) -> Sequence[int]:
        return self.tokens[start:end]

    def plan_values(self, plan: Plan, start: int, end: int, pairs: int) -> PlanValues:
        values = self._plan_values.get(id(plan))
        if not (values and values.start <= start and end <= values.end):
            ahead = min(max(end, start + _EVALUATED_AHEAD), self.total_len)
            values = self._plan_values[id(plan)] = evaluate(plan, start, ahead, pairs)
        return values.between(start, end)

    def reset(self) -> None:
        """Forgets all that goes with its place in the cache."""
        self.cached, self.pages, self.plans, self._plan_values = 0, [], [], {}


class Scoring(Job):
    def __init__(self, index: int, request: Score) -> None:
        length = len(request.tokens)
        super().__init__(index, request.tokens, request.scaling, request.context_len or length, length)
        self._first_target = length - request.last if request.last else request.context_len or 1
        self._scored = 0
        self.log_probs = torch.empty(0)  # on the device, from the first value until the job is finished

    def unscored(self, end: int) -> range:
        """The positions below `end` whose next token still needs its log-probability."""
        return range(self._first_target - 1 + self._scored, end)

    def keep(self, log_probs: Tensor) -> None:
        if not len(self.log_probs):
            self.log_probs = log_probs.new_empty(self.total_len - self._first_target)
        self.log_probs[self._scored : self._scored + len(log_probs)] = log_probs
        self._scored += len(log_probs)

    def finish(self, log_probs: tuple[float, ...]) -> None:
        self.result, self.log_probs = LogProbs(log_probs), torch.empty(0)


class Generation(Job):
    def __init__(
        self, index: int, request: Generate, stop_ids: Collection[int], decode: Callable[[Sequence[int]], str]
    ) -> None:
        length = len(request.tokens)
        super().__init__(index, request.tokens, request.scaling, length, length + request.max_new_tokens)
        self._request = request
        self._output: list[int] = []
        self._stop_ids = stop_ids
        self._decode = decode
        self.penalty = request.repetition_penalty

    @cached_property
    def _prompt_ids(self) -> Tensor:
        return torch.tensor(list(set(self.tokens)))

    @property
    def seen(self) -> Tensor:
        """The ids that the repetition penalty applies to."""
        return torch.cat([self._prompt_ids, torch.tensor(self._output, dtype=torch.int64)])

    @property
    def known(self) -> int:
        return self.prompt_len + len(self._output)

    def span(self, start: int, end: int) -> Sequence[int]:
        generated = self._output[max(start - self.prompt_len, 0) : max(end - self.prompt_len, 0)]
        return [*self.tokens[start:end], *generated]

    @property
    def banned(self) -> Collection[int]:
        return self._stop_ids if len(self._output) < self._request.min_new_tokens else ()

    def append(self, token: int) -> None:
        self._output.append(token)
        at_limit = self.known == self.total_len
        if not (token in self._stop_ids or at_limit or self._tail_holds_stop_string()):
            return
        output = tuple(self._output)
        text = self._decode(output)
        cuts = [text.index(stop) for stop in self._request.stop_strings if stop in text]
        reason: StopReason = "stop_string" if cuts else "stop_id" if token in self._stop_ids else "length"
        if reason != "length" or at_limit:
            self.result = Completion(text[: min(cuts, default=None)], output, reason)

    def _tail_holds_stop_string(self) -> bool:
        """Decoding all of a long output at every step would take quadratic time."""
        if not (stops := self._request.stop_strings):
            return False
        # A token holds at least a byte. The margin is for a cut character and a stripped leading space.
        reach = max(len(stop.encode()) for stop in stops) + 8
        tail = self._decode(self._output[-reach:])
        return any(stop in tail for stop in stops)
