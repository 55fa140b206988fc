"""A sample is what a model is asked; a record is what came of it."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import exp, fsum
from typing import NamedTuple, TypeAlias

Length: TypeAlias = int | str | None  # tokens, a bucket, a named bin, or the whole task
StopRule: TypeAlias = Callable[[str], bool]  # whether no more text can change an output's score

LOSS_BIN = 64  # positions that share one entry of `loss_by_position`
NOT_RUN = "not run"  # the error of a record that stands for a sample which a folder lacks
SKIPPED = "skipped"  # the same, where `--settle` had no need of the sample


class Arm(NamedTuple):
    """One of the things that a run compares."""

    model: str
    scaling: str
    context: str | None

    @property
    def method(self) -> str:
        return f"{self.scaling}, context {self.context}" if self.context else self.scaling


Cell: TypeAlias = tuple[str, Length]  # a task and a length
Source: TypeAlias = tuple[str, Length, str]  # a task, a length and an id
Identity: TypeAlias = tuple[Arm, Source]


@dataclass(frozen=True, kw_only=True)
class Record:
    """One line of a run folder. It holds enough to be scored again without the data. See docs/formats.md."""

    model: str = ""
    scaling: str = ""
    task: str
    id: str
    length: Length = None
    prompt_tokens: int | None = None
    pred: str | None = None
    answers: list[str] = field(default_factory=list)
    stop_reason: str | None = None
    score: float | None = None

    context: str | None = None  # what was done to the prompt's context; None leaves it whole
    draw: int | None = None  # which of the sample's sampled outputs this is, from 0. None if not sampled
    error: str | None = None  # why the sample failed. It then has no score
    key: str | None = None
    checkpoint: str | None = None  # the full fingerprint and the dtype
    backend: str | None = None
    attention: str | None = None
    chunk_size: int | None = None
    seconds: float | None = None
    cache_bytes: int | None = None
    kept_bytes: int | None = None
    kept_is_nominal: bool | None = None
    peak_bytes: int | None = None
    entries_read: float | None = None
    density: float | None = None
    selection_seconds: float | None = None  # beside a density, None means that it could not be timed
    boundary: int | None = None  # the tokens before this one were the context of a method that needs one
    document: str | None = None
    depth: float | None = None
    traits: dict[str, str] | None = None  # what a benchmark breaks its score down by, such as difficulty
    question: str | None = None  # where the score depends on it
    required_prefix: str | None = None
    first_output: str | None = None  # of a question that had a follow-up
    all_classes: list[str] | None = None
    words: int | None = None
    cut_tokens: int | None = None
    past_window: bool | None = None
    output_tokens: int | None = None
    served_prompt_tokens: int | None = None  # as a server counted them
    served_model: str | None = None  # as a server named it
    raw_output: str | None = None
    unfinished_thought: bool | None = None
    scored_tokens: int | None = None
    key_tokens: str | None = None  # of LongPPL: a hash of which tokens those are
    loss: float | None = None
    loss_by_position: list[float] | None = None
    divergences: list[float] | None = None  # from the baseline, at each scored token but the first
    top1_agreement: float | None = None  # the share of those at which the likeliest id is the baseline's

    @property
    def selects(self) -> bool:
        """Whether its method chose the keys that queries read, as sparse attention does."""
        return self.density is not None and self.selection_seconds != 0

    @property
    def arm(self) -> Arm:
        return Arm(self.model, self.scaling, self.context)

    @property
    def source(self) -> Source:
        """Names the sample in every arm."""
        return self.task, self.length, self.id

    @property
    def identity(self) -> Identity:
        return self.arm, self.source

    @property
    def each_draw(self) -> Sequence["Record"]:
        """The record of each of the sample's outputs. Only a record that pools draws has several."""
        return (self,)

    @property
    def has_run(self) -> bool:
        return self.error not in (NOT_RUN, SKIPPED)

    @classmethod
    def standing_for(cls, identity: Identity, why: str) -> "Record":
        """For a sample that has not run."""
        arm, (task, length, id) = identity
        return cls(**arm._asdict(), task=task, length=length, id=id, error=why)


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    stop_ids: tuple[int, ...]
    min_new_tokens: int = 0
    stop_strings: tuple[str, ...] = ()
    repetition_penalty: float = 1.0
    stop_when: StopRule | None = field(default=None, compare=False)
    temperature: float = 0.0  # at 0 decoding is greedy, and the fields below are not set
    top_p: float | None = None
    top_k: int | None = None
    seed: int = 0  # set for each draw, after the sample has its key. It is below 2**31


@dataclass(frozen=True)
class Question:
    """A prompt to continue."""

    record: Record
    tokens: Sequence[int]
    decoding: Decoding
    # The part of (output text, output ids) that is scored, or None if the model never got to it.
    extract: Callable[[str, Sequence[int]], str | None]
    # From this question's record, a second one to ask under the same method. Only its record is kept.
    follow_up: "Callable[[Record], Question] | None" = None
    context_len: int | None = None  # the tokens before the question. None if it cannot be told from them

    @property
    def total_len(self) -> int:
        return len(self.tokens) + self.decoding.max_new_tokens

    def answered(self, text: str, ids: Sequence[int], stop_reason: str) -> Record:
        answer = self.extract(text, ids)
        return replace(
            self.record,
            pred=answer or "",
            raw_output=None if answer == text else text,
            unfinished_thought=answer is None or None,
            output_tokens=len(ids),
            stop_reason=stop_reason,
        )


@dataclass(frozen=True)
class Window:
    """Text whose `scored` last tokens are to get their log-probabilities."""

    record: Record
    tokens: Sequence[int]
    scored: int
    baseline: str | None = None  # the spec with which their distributions are also compared
    key_tokens: Sequence[int] = ()  # of LongPPL: the indices of the only scored tokens that count

    @property
    def total_len(self) -> int:
        return len(self.tokens)

    def measured(self, log_probs: Sequence[float]) -> Record:
        first = len(self.tokens) - self.scored
        if keys := self.key_tokens:
            loss = -fsum(log_probs[index - first] for index in keys) / len(keys)
            return replace(self.record, score=exp(loss), loss=loss, scored_tokens=len(keys))
        starts = range(first // LOSS_BIN * LOSS_BIN - first, self.scored, LOSS_BIN)
        bins = (log_probs[max(start, 0) : start + LOSS_BIN] for start in starts)
        loss = -fsum(log_probs) / self.scored
        return replace(
            self.record,
            score=exp(loss),
            loss=loss,
            scored_tokens=self.scored,
            loss_by_position=[round(-fsum(values) / len(values), 5) for values in bins],
        )


@dataclass(frozen=True)
class Choice:
    """A prompt, and the ids that continue it for each possible answer. The likeliest one is the output."""

    record: Record
    tokens: Sequence[int]
    continuations: Mapping[str, Sequence[int]]
    context_len: int | None = None  # as in a Question

    @property
    def total_len(self) -> int:
        return len(self.tokens) + max(map(len, self.continuations.values()))

    def chosen(self, log_likelihoods: Sequence[float]) -> Record:
        best = max(range(len(log_likelihoods)), key=log_likelihoods.__getitem__)
        return replace(self.record, pred=list(self.continuations)[best])


Sample: TypeAlias = Question | Window | Choice


def text_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
