"""A sample is what a model is asked; a record is what came of it."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from math import exp, fsum
from typing import TypeAlias

Length: TypeAlias = int | str | None  # tokens, a bucket, a named bin, or the whole task

LOSS_BIN = 64  # positions that share one entry of `loss_by_position`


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

    key: str | None = None
    backend: str | None = None
    attention: str | None = None
    chunk_size: int | None = None
    document: str | None = None
    depth: float | None = None
    all_classes: list[str] | None = None
    words: int | None = None
    cut_tokens: int | None = None
    past_window: bool | None = None
    output_tokens: int | None = None
    raw_output: str | None = None
    unfinished_thought: bool | None = None
    scored_tokens: int | None = None
    loss: float | None = None
    loss_by_position: list[float] | None = None

    @property
    def identity(self) -> tuple[str, str, str, Length, str]:
        return self.model, self.scaling, self.task, self.length, self.id


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    stop_ids: tuple[int, ...]
    min_new_tokens: int = 0
    stop_strings: tuple[str, ...] = ()
    repetition_penalty: float = 1.0


@dataclass(frozen=True)
class Question:
    """A prompt to continue greedily."""

    record: Record
    tokens: Sequence[int]
    decoding: Decoding
    # The part of (output text, output ids) that is scored, or None if the model never got to it.
    extract: Callable[[str, Sequence[int]], str | None]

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

    @property
    def total_len(self) -> int:
        return len(self.tokens)

    def measured(self, log_probs: Sequence[float]) -> Record:
        first = len(self.tokens) - self.scored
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


Sample: TypeAlias = Question | Window


def text_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
