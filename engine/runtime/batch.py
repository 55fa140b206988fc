"""One step as plain data: what the scheduler asks of the model runner, and what comes back."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from engine.cache.block_table import BlockTable
from engine.cache.states import StateUpdate
from engine.runtime.compression.replay_prompts import Replay
from engine.runtime.planner import PlanKey
from engine_kernels.contract import DECODE_TOKENS


@dataclass(frozen=True)
class Targets:
    """Asks for the log-probabilities of known tokens, one for each of a chunk's rows of logits."""

    ids: Sequence[int]
    offset: int  # the index of ids[0] among all the tokens that the request scores
    total: int
    keeps_states: bool = False  # whether the rows' final hidden states are wanted too
    top_log_probs: int = 0  # how many of each row's likeliest ids are wanted
    attention_at: Sequence[int] = ()  # all of the request's tokens whose attention is measured, rising


class Filters(NamedTuple):
    """What shapes the distribution that a token is drawn from, as in `Generate`."""

    temperature: float = 0  # 0 takes the likeliest token
    top_k: int | None = None
    top_p: float | None = None


_LIKELIEST = Filters()


@dataclass(frozen=True)
class Sampling:
    """Asks for the next token from each of a chunk's rows of logits."""

    banned: Sequence[Collection[int]] = ()  # by row of logits. Later rows may choose any id
    repetition_penalty: float = 1
    seen: Sequence[int] = ()  # the ids that the penalty applies to
    filters: Filters = _LIKELIEST
    seed: int = 0
    position: int = 0  # in the output, of the first row's token

    @property
    def needs_whole_logits(self) -> bool:
        return self.repetition_penalty != 1 or self.filters.temperature > 0


GREEDY = Sampling()
# Stands for the last token that the step before chose for the request, while the host has not read it.
AWAITED = -1


class Chunk(NamedTuple):
    """Consecutive tokens of one request: a part of its prompt, or its newest token and a draft."""

    id: int  # of the request, until it is pre-empted. It then starts again under a new id
    plan_key: PlanKey
    start: int
    tokens: Sequence[int]
    block_tables: tuple[BlockTable, ...]  # by layer group
    num_logits: int  # how many of the last tokens need their logits
    wanted: Targets | Sampling
    context_id: int | None = None  # of the compressed context that it goes on from
    states: StateUpdate | None = None  # if the model has recurrent layers

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Columns(NamedTuple):
    """Each field of `Chunk`, for all of a step's chunks. A decode step has too many to take one by one."""

    ids: tuple[int, ...]
    plan_keys: tuple[PlanKey, ...]
    starts: tuple[int, ...]
    tokens: tuple[Sequence[int], ...]
    block_tables: tuple[tuple[BlockTable, ...], ...]
    num_logits: tuple[int, ...]
    wanted: tuple[Targets | Sampling, ...]
    context_ids: tuple[int | None, ...]
    states: tuple[StateUpdate | None, ...]

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> "Columns":
        return cls._make(zip(*chunks, strict=True) if chunks else [()] * len(cls._fields))


@dataclass(frozen=True)
class Batch:
    chunks: Sequence[Chunk]
    running: Collection[int]  # every running request's id. The model runner forgets the others
    layer: int | None = None  # the only layer to run, for a request that goes layer by layer

    @cached_property
    def columns(self) -> Columns:
        return Columns.of(self.chunks)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(len, self.columns.tokens))

    @cached_property
    def has_scores(self) -> bool:
        return Targets in map(type, self.columns.wanted)

    @cached_property
    def is_decode(self) -> bool:
        """Whether this is a decode step: each chunk is a request's newest token, and perhaps a draft."""
        sizes = self.sizes
        return sizes == self.columns.num_logits and max(sizes) <= DECODE_TOKENS and not self.has_scores


@dataclass(frozen=True)
class ContextStep(Batch):
    """Takes a whole context through one layer, and compresses that layer under some methods.

    There is a chunk for each method, and its id is that of the compressed context.
    """

    chunk_size: int = 1
    replays: Mapping[int, Replay] = field(default_factory=dict)  # by the size of their pieces, in layer 0
    attention_at: Sequence[int] = ()  # as in `Targets`. All the context's requests have the same


class Compressed(NamedTuple):
    """What compressing a context left, and took."""

    # By attention layer: the token of each entry, in all the model's KV heads.
    kept_tokens: Sequence[NDArray[np.int32]]
    size_bytes: int  # on rank 0
    seconds: float  # with the prefill's, as if no other method had shared that
    kept_counts: Sequence[NDArray[np.int64]]  # likewise: how many of `kept_tokens` each KV head has
    density: float | None  # after a sparse prefill, the share of the causal pairs that it computed
    selection_seconds: float  # the part of `seconds` in which it chose them


class AttentionRow(NamedTuple):
    """What was measured of one token's attention in one layer."""

    layer: int
    token: int
    entropy: NDArray[np.float32]  # [heads]
    mass: NDArray[np.float32]  # [heads, the columns that `inspection/probe.py` names]
    keys_read: NDArray[np.float32] | None  # [keys], as a share of the heads. Only a request's last row has it


@dataclass(frozen=True)
class StepOutput:
    """What a step found, by the chunks' ids."""

    tokens: dict[int, list[int]] = field(default_factory=dict)  # the model's choice after each output
    log_probs: dict[int, list[float]] = field(default_factory=dict)  # all of a score's, with its last chunk
    errors: dict[int, Exception] = field(default_factory=dict)
    states: dict[int, Tensor] = field(default_factory=dict)  # beside `log_probs`, on the host
    compressed: dict[int, Compressed] = field(default_factory=dict)  # with a context's last layer
    selection_seconds: dict[int, float] = field(default_factory=dict)  # on the host's clock
    attention: dict[int, list[AttentionRow]] = field(default_factory=dict)  # of this step's rows
    top_log_probs: dict[int, list[dict[int, float]]] = field(default_factory=dict)  # likewise


# A step that is queued on the device. Calling it waits for the step, and returns what it found.
PendingOutput: TypeAlias = Callable[[], StepOutput]
