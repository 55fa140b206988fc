"""Turns a run's requests into jobs, and the jobs' results back into one result for each request."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean

import numpy as np
import torch

from engine.errors import InputError
from engine.methods.facets import PROMPT, Pieces
from engine.methods.positions.plan import Context
from engine.methods.spec import Chain
from engine.model.plans import piece_origins
from engine.requests import (
    Completion,
    Generate,
    InputLengthScore,
    LogProbs,
    Request,
    Result,
    Score,
    boundary_of,
    total_time,
)
from engine.runtime.inspection.stats import AttentionRequest
from engine.runtime.jobs import Generation, Job, ScoredStates, Scoring
from engine.runtime.planner import PlanKey, Planner
from engine.runtime.random_tokens import prompt_seed
from engine.runtime.scheduler import Finished
from engine.runtime.vocabulary import Vocabulary


@dataclass
class _Pending:
    index: int
    results: dict[Job, Result | Exception | None]  # by piece, in their order
    cut_tokens: int
    attention: AttentionRequest | None


class Intake:
    """A request becomes one job, unless a method cuts it into several pieces."""

    def __init__(
        self, requests: Iterable[Request], planner: Planner, vocabulary: Vocabulary, speculates: bool = False
    ) -> None:
        self._planner, self._vocabulary = planner, vocabulary
        self._speculates = speculates
        self._pending: dict[Job, _Pending] = {}
        parse = cache(Chain.parse)  # for this run only, so the next one reads a vector's file again
        for index, request in enumerate(requests):
            if not isinstance(request, Generate | Score):
                raise InputError(f"a request must be a Generate or a Score, not a {type(request).__name__}")
            if isinstance(request, Generate) and request.temperature:
                # Before a method cuts the prompt, so that all methods get the same random numbers.
                request = replace(request, seed=prompt_seed(request.seed, request.tokens))
            chain = parse(request.scaling)
            pieces, attention = self._pieces_and_rows(request, chain)
            jobs = [self._job(piece, chain) for piece in pieces.requests]
            pending = _Pending(index, dict.fromkeys(jobs), pieces.cut_tokens, attention)
            self._pending |= dict.fromkeys(jobs, pending)
        self.jobs = list(self._pending)

    def answers(self, finished: Finished) -> Iterator[tuple[int, Result | Exception]]:
        """The index and the result of each request whose last job is among these."""
        for job, result in finished.items():
            request = self._pending.pop(job)
            request.results[job] = result
            parts = [part for part in request.results.values() if part is not None]
            if len(parts) == len(request.results):
                joined = _joined(parts, request.cut_tokens)
                if request.attention and isinstance(joined, LogProbs):
                    rows = [piece.attention_rows for piece in request.results]
                    joined = replace(joined, attention=request.attention.stats(rows, self._planner.config))
                yield request.index, joined

    def _pieces_and_rows(self, request: Request, chain: Chain) -> tuple[Pieces, AttentionRequest | None]:
        """Each piece measures the attention of those of the request's tokens that fall to it."""
        if not (isinstance(request, Score) and request.attention_at):
            return self._pieces(request, chain), None
        plain, ctx = replace(request, attention_at=()), self._context(request, chain)
        pieces = self._pieces(plain, chain)
        attention = AttentionRequest(request, piece_origins(chain, plain, ctx, pieces.bos_ids))
        return replace(pieces, requests=attention.divided_among(pieces.requests)), attention

    def _context(self, request: Request, chain: Chain) -> Context:
        return PlanKey(chain, *_lengths(request)).context(self._planner.config)

    def _pieces(self, request: Request, chain: Chain) -> Pieces:
        if not chain.of_facet(PROMPT):
            return Pieces([request], bos_ids=[])  # the tokenizer need not be loaded
        return chain.split(Pieces([request], self._vocabulary.bos_ids), self._context(request, chain))

    def _job(self, request: Request, chain: Chain) -> Job:
        plan, vocab = self._planner.plan(_plan_key(request, chain)), self._planner.config.vocab
        if isinstance(request, Score):
            job: Job = Scoring(request, plan)
        else:
            stop_ids = self._vocabulary.stop_ids if request.stop_ids is None else request.stop_ids
            stop_ids = {id for id in stop_ids if 0 <= id < vocab}
            speculates = self._speculates and plan.can_draft
            job = Generation(replace(request, stop_ids=stop_ids), plan, self._vocabulary.decode, speculates)
        ids = np.frombuffer(job.prompt, np.intc)
        if not 0 <= ids.min() <= ids.max() < vocab:
            raise InputError(f"a token id lies outside the model's {vocab:,}; is this the model's tokenizer?")
        return job


def _plan_key(request: Request, chain: Chain) -> PlanKey:
    boundary = boundary_of(request, chain.sees_question) if chain.needs_boundary else 0
    if chain.needs_boundary and not boundary:
        raise InputError(
            f"{chain} can score only tokens after a context, and this score has none; set context_len or last"
        )
    return PlanKey(chain, *_lengths(request), boundary)


def _lengths(request: Request) -> tuple[int, int]:
    """Those of the prompt and of the whole request, as methods are told them."""
    length = len(request.tokens) - isinstance(request, InputLengthScore)
    if isinstance(request, Score):
        return request.context_len or length, length
    return length, length + request.max_new_tokens


def _joined(parts: Sequence[Result | Exception], cut_tokens: int) -> Result | Exception:
    """The result of a request, from those of its pieces. Only a score has several."""
    if errors := [part for part in parts if isinstance(part, Exception)]:
        return errors[0]
    if isinstance(parts[0], Completion):
        return replace(parts[0], usage=replace(parts[0].usage, cut_tokens=cut_tokens))
    scores = [part for part in parts if isinstance(part, LogProbs)]
    usages = [each.usage for each in scores]
    largest = max(usages, key=lambda each: (each.peak_bytes, each.kept_bytes))
    usage = replace(
        largest,
        seconds=sum(each.seconds for each in usages),
        cut_tokens=cut_tokens,
        density=fmean(each.density for each in usages),  # the pieces are equally long
        selection_seconds=total_time([each.selection_seconds for each in usages]),
    )
    values = tuple(value for each in scores for value in each.values)
    top = tuple(ids for each in scores for ids in each.top_log_probs)
    if states := [each.hidden for each in scores if isinstance(each, ScoredStates)]:
        # Duplicates share one tensor, which joining would copy for each.
        hidden = torch.cat(states) if len(states) > 1 else states[0]
        return ScoredStates(values, usage, top_log_probs=top, hidden=hidden)
    return LogProbs(values, usage, top_log_probs=top)
