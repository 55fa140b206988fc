"""A request inside the engine: its tokens so far, and the rule that ends it."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from engine.requests import Completion, Generate, LogProbs, Result, Score, StopReason
from engine.runtime.batch import (
    AWAITED,
    GREEDY,
    AttentionRow,
    Chunk,
    Compressed,
    Filters,
    Sampling,
    StepOutput,
    Targets,
)
from engine.runtime.drafts import Drafter
from engine.runtime.planner import RequestPlan


class Job(ABC):
    """Only `accept` changes a job. Its place in the cache is the scheduler's business."""

    # Whether its next decode chunk can be made before its newest token is known.
    can_run_ahead = False
    # Its wave sets these, if its context is compressed.
    context_id: int | None = None
    compressed: Compressed | None = None
    selection_seconds = 0.0
    attention_at: Sequence[int] = ()  # the tokens whose attention is measured. No prefix may stand for them
    top_log_probs = 0

    def __init__(self, prompt: Sequence[int], plan: RequestPlan) -> None:
        self.prompt = prompt if isinstance(prompt, array) and prompt.typecode == "i" else array("i", prompt)
        self.plan = plan
        self.total_len = plan.key.total_len
        self.num_tokens = len(prompt)  # with the output so far
        self.num_input_tokens = len(prompt)  # those that can be fed to the model now, a draft included
        self.first_output = len(prompt) - 1  # the first position whose logits are needed
        # By layer and token, so that a row which is computed again replaces the earlier one.
        self.attention_rows: dict[tuple[int, int], AttentionRow] = {}

    def keep_attention(self, rows: Sequence[AttentionRow]) -> None:
        self.attention_rows |= {(row.layer, row.token): row for row in rows}

    def tokens(self, start: int, end: int) -> Sequence[int]:
        return self.prompt[start:end]

    def tokens_ahead(self, start: int) -> Sequence[int]:
        """For a job that `can_run_ahead`: the token at `start`, which is not read yet, and any draft."""
        return (AWAITED,)

    @abstractmethod
    def wanted(self, start: int, end: int) -> Targets | Sampling:
        """What to make of the logits at the positions [start, end)."""

    @abstractmethod
    def accept(self, output: StepOutput, chunk: Chunk) -> Result | None:
        """Takes its part of a step's output, and returns its result if it has finished."""


@dataclass(frozen=True)
class ScoredStates(LogProbs):
    """One side of a score that names a baseline. `hidden` has the final hidden state behind each value."""

    hidden: Tensor = field(kw_only=True, compare=False)


class Scoring(Job):
    def __init__(self, request: Score, plan: RequestPlan) -> None:
        super().__init__(request.tokens, plan)
        self.total_len = len(request.tokens)  # its plan may leave out the last
        self.first_target = self.total_len - request.last if request.last else request.context_len or 1
        self.first_output = self.first_target - 1
        self.num_input_tokens -= 1  # nothing is predicted from the last token
        self.keeps_states = request.baseline is not None
        self.attention_at, self.top_log_probs = request.attention_at, request.top_log_probs
        self._likeliest: list[dict[int, float]] = []

    def wanted(self, start: int, end: int) -> Targets:
        ids, total = self.prompt[start + 1 : end + 1], self.total_len - self.first_target
        offset = start - self.first_output
        return Targets(ids, offset, total, self.keeps_states, self.top_log_probs, self.attention_at)

    def accept(self, output: StepOutput, chunk: Chunk) -> LogProbs | None:
        self.keep_attention(output.attention.get(chunk.id, ()))
        if likeliest := output.top_log_probs.get(chunk.id):
            self._likeliest[chunk.end - chunk.num_logits - self.first_output :] = likeliest
        if chunk.id not in output.log_probs:
            return None
        values, top = tuple(output.log_probs[chunk.id]), tuple(self._likeliest)
        if chunk.id in output.states:
            return ScoredStates(values, top_log_probs=top, hidden=output.states[chunk.id])
        return LogProbs(values, top_log_probs=top)


class Generation(Job):
    def __init__(
        self,
        request: Generate,
        plan: RequestPlan,
        decode: Callable[[Sequence[int]], str] = str,
        speculates: bool = False,
    ) -> None:
        super().__init__(request.tokens, plan)
        self.request = request
        self._output: list[int] = []
        self._draft: list[int] = []
        self._stop_ids = request.stop_ids or ()
        self._decode = decode
        # The penalty differs for each token of a draft.
        self._speculates = speculates and request.repetition_penalty == 1
        self._drafter: Drafter | None = None
        self._stops_on_text = bool(request.stop_strings or request.stop_when)
        self._may_stop_from = len(self.prompt) + request.min_new_tokens - 1
        self._filters = Filters(request.temperature, request.top_k, request.top_p)

    def tokens(self, start: int, end: int) -> Sequence[int]:
        if start == self.num_tokens - 1 and end == self.num_input_tokens and self._output:
            return [self._output[-1], *self._draft]  # the usual case, and much quicker
        generated = self._output[max(start - len(self.prompt), 0) : max(end - len(self.prompt), 0)]
        return [*self.prompt[start:end], *generated, *self._draft[: max(end - self.num_tokens, 0)]]

    def tokens_ahead(self, start: int) -> Sequence[int]:
        if not self._drafter:
            return (AWAITED,)
        return [AWAITED, *self._drafter.draft(self.total_len - start - 2, start + 1 - self.num_tokens)]

    def wanted(self, start: int, end: int) -> Sampling:
        penalty = self.request.repetition_penalty
        if penalty == 1 and start >= self._may_stop_from and not self.request.temperature:
            return GREEDY
        banned = [self._stop_ids] * (min(end, self._may_stop_from) - start)
        seen = () if penalty == 1 else self._prompt_ids + array("i", self._output)
        return Sampling(banned, penalty, seen, self._filters, self.request.seed, start + 1 - len(self.prompt))

    @cached_property
    def _prompt_ids(self) -> "array[int]":
        return array("i", set(self.prompt))

    def accept(self, output: StepOutput, chunk: Chunk) -> Completion | None:
        """Takes the model's choices in turn, up to the first that differs from the draft."""
        if not (tokens := output.tokens.get(chunk.id)):
            return None
        if not self._output:
            self._drafter = Drafter(self.prompt) if self._speculates else None
            self.can_run_ahead = self.request.repetition_penalty == 1  # the penalty needs every token so far
        drafter, next_fed = self._drafter, -chunk.num_logits
        for token in tokens:
            self._output.append(token)
            self.num_tokens += 1
            may_end = token in self._stop_ids or self.num_tokens == self.total_len or self._stops_on_text
            if may_end and (completion := self._completion()):
                self._drafter = None  # it holds a copy of the prompt
                return completion
            if drafter:
                drafter.append(token)
            next_fed += 1
            if not next_fed or token != chunk.tokens[next_fed]:
                break
        if drafter:
            self._draft = drafter.draft(self.total_len - self.num_tokens - 1)
        self.first_output, self.num_input_tokens = self.num_tokens - 1, self.num_tokens + len(self._draft)
        return None

    def _completion(self) -> Completion | None:
        """The result, if the newest token ends the output."""
        is_stop_id = self._output[-1] in self._stop_ids
        at_limit = self.num_tokens == self.total_len
        answered = self._is_answered()
        if not (is_stop_id or at_limit or answered or self._tail_holds_stop_string()):
            return None
        output = tuple(self._output)
        text = self._decode(output)
        cuts = [text.index(stop) for stop in self.request.stop_strings if stop in text]
        reasons: dict[StopReason, object] = {
            "stop_string": cuts,
            "stop_id": is_stop_id,
            "answered": answered,
            "length": at_limit,
        }
        reason = next((reason for reason, holds in reasons.items() if holds), None)
        return Completion(text[: min(cuts, default=None)], output, reason) if reason else None

    def _is_answered(self) -> bool:
        """Asks `stop_when`, ever more seldom as the output grows, since all of it is decoded each time."""
        test, count = self.request.stop_when, len(self._output)
        return test is not None and count % (1 + count // 128) == 0 and test(self._decode(self._output))

    def _tail_holds_stop_string(self) -> bool:
        """Looks only at the last tokens: decoding the whole output at every step takes quadratic time."""
        if not (stops := self.request.stop_strings):
            return False
        # A token holds at least a byte. The margin is for a cut character and a stripped leading space.
        reach = max(len(stop.encode()) for stop in stops) + 8
        tail = self._decode(self._output[-reach:])
        return any(stop in tail for stop in stops)
