"""The LM head: from a step's final hidden states to next tokens and log-probabilities.

The host waits for the device only to read a step that generates a token or finishes a score, and then once.
A score that keeps its hidden states also waits for those, which the device's memory plan has no room for.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise, takewhile
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.errors import NumericalError
from engine.model.decoder import Decoder
from engine.runtime.batch import (
    AWAITED,
    GREEDY,
    Batch,
    Chunk,
    Columns,
    Filters,
    PendingOutput,
    Sampling,
    StepOutput,
    Targets,
)
from engine.runtime.random_tokens import draw, probabilities, random_bits
from engine_kernels.attention import capped

WHOLE_ROWS = 32  # the most rows whose whole logits exist at once

_Value = TypeVar("_Value")


class _Row(NamedTuple):
    number: int  # among the step's rows of logits
    wanted: Sampling
    position: int  # of its token in the output


class Sampler:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self._backend = decoder, decoder.backend
        self._scores: dict[int, Tensor] = {}  # by id. They stay on the device until a request has them all
        self._states: dict[int, list[Tensor]] = {}  # by id, of the scores that keep them: one for each chunk
        # The tokens that the latest step chose, still on the device, and where each request's rows end.
        self._chosen = torch.empty(0)
        self._end_rows: dict[int, int] = {}

    def __call__(self, hidden: Tensor, batch: Batch) -> PendingOutput:
        """Queues the head's work. `hidden` has a row for each of the chunks' outputs."""
        self._scores = {id: scores for id, scores in self._scores.items() if id in batch.running}
        self._states = {id: states for id, states in self._states.items() if id in batch.running}
        chunks, scored, sampling = batch.chunks, {}, batch.columns
        if not batch.is_decode:
            chunks = [chunk for chunk in chunks if chunk.num_logits]
            scoring = {chunk.id: chunk.wanted for chunk in chunks if isinstance(chunk.wanted, Targets)}
            scored = self._score(self._rows(hidden, chunks, scoring), scoring) if scoring else {}
            sampling = Columns.of([chunk for chunk in chunks if chunk.id not in scoring])
        values = list(scored.values())
        if sampling.ids:
            best, self._chosen = self._choose(self._rows(hidden, chunks, sampling.ids), sampling)
            self._end_rows = dict(zip(sampling.ids, accumulate(sampling.num_logits), strict=True))
            values += [best, self._chosen.float()]  # float32 holds every token id exactly
        if not values:
            return StepOutput
        lengths = {id: len(scores) for id, scores in scored.items()}
        return partial(self._read, self._backend.download(torch.cat(values)), batch, lengths, sampling)

    def input_tokens(self, tokens: NDArray[np.int64], batch: Batch) -> Tensor:
        """Uploads a step's tokens, and puts in place of each awaited one what the step before chose."""
        is_awaited = tokens == AWAITED
        if not is_awaited.any():
            return self._backend.upload(torch.from_numpy(tokens))
        awaiting = np.array(batch.columns.ids).repeat(batch.sizes)[is_awaited[: sum(batch.sizes)]]
        # The tokens are then picked from the step's own, followed by those that were chosen.
        sources = np.arange(len(tokens))
        sources[is_awaited] = np.array([self._end_rows[id] for id in awaiting.tolist()]) + (len(tokens) - 1)
        given, picks = self._backend.upload(torch.from_numpy(np.stack([tokens, sources])))
        return torch.cat([given, self._chosen]).index_select(0, picks)

    def _read(
        self, wait: Callable[[], list[float]], batch: Batch, scored: Mapping[int, int], sampling: Columns
    ) -> StepOutput:
        """The values are the finished scores, then each sampled row's best logit, then each one's token."""
        values, num_scores = wait(), sum(scored.values())
        middle = (num_scores + len(values)) // 2
        log_probs = _split(values, scored, scored.values())
        tokens = _split(list(map(int, values[middle:])), sampling.ids, sampling.num_logits)
        failed = {id for id, scores in log_probs.items() if not math.isfinite(sum(scores))}
        if not math.isfinite(sum(values[num_scores:middle])):
            for id, logits in _split(values[num_scores:middle], sampling.ids, sampling.num_logits).items():
                # Rows after the first are of a draft, which is no reason for the request to fail.
                del tokens[id][len(list(takewhile(math.isfinite, logits))) :]
            failed |= {id for id in tokens if not tokens[id]}
        errors = {c.id: self._not_finite(c) for c in batch.chunks if c.id in failed} if failed else {}
        states = {id: torch.cat(self._states.pop(id)) for id in scored if id in self._states}
        return StepOutput(tokens, log_probs, errors, states)

    def _rows(self, hidden: Tensor, chunks: Sequence[Chunk], ids: Collection[int]) -> Tensor:
        """The rows of the chunks that have these ids."""
        if len(ids) == len(chunks):
            return hidden
        is_wanted = np.isin([chunk.id for chunk in chunks], list(ids))
        rows = np.flatnonzero(is_wanted.repeat([chunk.num_logits for chunk in chunks]))
        return hidden.index_select(0, self._backend.upload(torch.from_numpy(rows)))

    def _score(self, hidden: Tensor, wanted: Mapping[int, Targets]) -> dict[int, Tensor]:
        """Adds to each request's log-probabilities, and returns those that are now complete."""
        targets = self._backend.upload(torch.tensor([id for each in wanted.values() for id in each.ids]))
        values = self._backend.target_log_probs(
            hidden, self.decoder.head, targets, self.decoder.config.logit_cap
        )
        sizes, complete = [len(each.ids) for each in wanted.values()], {}
        for (id, each), part, rows in zip(
            wanted.items(), values.split(sizes), hidden.split(sizes), strict=True
        ):
            if each.keeps_states:
                self._states.setdefault(id, []).append(rows.cpu())
            if not each.offset:
                self._scores[id] = part.new_empty(each.total)
            self._scores[id][each.offset : each.offset + len(part)] = part
            if each.offset + len(part) == each.total:
                complete[id] = self._scores.pop(id)
        return complete

    def _choose(self, hidden: Tensor, chunks: Columns) -> tuple[Tensor, Tensor]:
        """Each row's best float32 logit, and the token that is chosen from the row."""
        backend = self._backend
        ends = accumulate(chunks.num_logits)
        constrained = [
            (range(end - count, end), wanted)
            for end, count, wanted in zip(ends, chunks.num_logits, chunks.wanted, strict=True)
            if wanted is not GREEDY and isinstance(wanted, Sampling)
        ]
        bans = {rows[n]: ids for rows, wanted in constrained for n, ids in enumerate(wanted.banned)}
        banned = np.full((len(hidden), max([1, *map(len, bans.values())])), -1)
        for row, ids in bans.items():
            banned[row, : len(ids)] = list(ids)
        whole: dict[Filters, list[_Row]] = {}
        for rows, wanted in constrained:
            if wanted.needs_whole_logits:
                own = (_Row(row, wanted, wanted.position + n) for n, row in enumerate(rows))
                whole.setdefault(wanted.filters, []).extend(own)
        if sum(map(len, whole.values())) < len(hidden):
            # A soft cap keeps the order of the logits, so it is left out.
            best, tokens = backend.arg_max(
                hidden, self.decoder.head, backend.upload(torch.from_numpy(banned))
            )
        else:
            best = hidden.new_empty(len(hidden), dtype=torch.float32)
            tokens = hidden.new_empty(len(hidden), dtype=torch.int64)
        for alike in whole.values():
            for first in range(0, len(alike), WHOLE_ROWS):
                some = alike[first : first + WHOLE_ROWS]
                indices = self._ids([row.number for row in some])
                best[indices], tokens[indices] = self._from_whole_logits(hidden[indices], some, bans)
        return best, tokens

    def _from_whole_logits(
        self, hidden: Tensor, rows: Sequence[_Row], bans: Mapping[int, Collection[int]]
    ) -> tuple[Tensor, Tensor]:
        """As `_choose`, for rows with equal filters that the fused kernel cannot serve."""
        backend, config = self._backend, self.decoder.config
        logits = capped(backend.logits(hidden, self.decoder.head).float(), config.logit_cap)
        for place, (number, wanted, _) in enumerate(rows):
            if (penalty := wanted.repetition_penalty) != 1:
                row, seen = logits[place], self._ids(wanted.seen)
                row[seen] = row[seen] * torch.where(row[seen] < 0, penalty, 1 / penalty)
            if bans.get(number):
                logits[place].index_fill_(0, self._ids(bans[number]), -math.inf)
        best, likeliest = logits.max(1)
        if not (filters := rows[0].wanted.filters).temperature:
            return best, likeliest
        bits = random_bits([(row.wanted.seed, row.position) for row in rows], logits.shape[1])
        return best, draw(probabilities(logits, filters), backend.upload(bits))

    def _ids(self, ids: Collection[int]) -> Tensor:
        return self._backend.upload(torch.tensor(list(ids), dtype=torch.int64))

    def _not_finite(self, chunk: Chunk) -> Exception:
        dtype, chain = self._backend.dtype, chunk.plan_key.chain
        cause = "check its weights and the method's parameters" if dtype == torch.float32 else "try float32"
        return NumericalError(f"the model's output in {dtype} under {chain} is not finite; {cause}")


def _split(values: list[_Value], ids: Iterable[int], counts: Iterable[int]) -> dict[int, list[_Value]]:
    """Deals the values out in order, so many to each id."""
    bounds = pairwise(accumulate(counts, initial=0))
    return {id: values[start:end] for id, (start, end) in zip(ids, bounds, strict=True)}
