"""From a step's final hidden states to each job's log-probabilities or next tokens.

The host waits for the device only in a step that generates a token or finishes a score, and then once.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, islice

import torch
from torch import Tensor

from engine.errors import NumericalError
from engine.model.decoder import Decoder
from engine.requests import LogProbs
from engine.runtime.jobs import Generation, Job, Scoring
from engine.runtime.scheduler import Chunk
from engine_kernels.reference import capped


def hand_out(decoder: Decoder, hidden: Tensor, chunks: Sequence[Chunk]) -> None:
    """`hidden` has a row for each of the chunks' outputs."""
    backend = decoder.backend
    wanted = {chunk.job: chunk.outputs for chunk in chunks if chunk.outputs}
    ends = dict(zip(wanted, accumulate(map(len, wanted.values())), strict=True))

    def rows_of(jobs: Sequence[Job]) -> Tensor:
        if len(jobs) == len(wanted):
            return hidden
        rows = [row for job in jobs for row in range(ends[job] - len(wanted[job]), ends[job])]
        return hidden.index_select(0, backend.upload(torch.tensor(rows)))

    scoring = {job: positions for job, positions in wanted.items() if isinstance(job, Scoring)}
    generating = {job: positions for job, positions in wanted.items() if isinstance(job, Generation)}
    scored = _score(decoder, rows_of(list(scoring)), scoring) if scoring else []
    chosen = _choose(decoder, rows_of(list(generating)), generating) if generating else ()
    if not (scored or chosen):
        return
    # float32 holds every token id exactly.
    values = iter(
        backend.download(torch.cat([*(part.float() for part in chosen), *(j.log_probs for j in scored)]))
    )
    best, tokens = ([list(islice(values, len(own))) for own in generating.values()] for _ in range(2))
    for generation, logits, choices in zip(generating, best, tokens, strict=True):
        if math.isfinite(sum(logits)):
            generation.accept([int(token) for token in choices])
        else:
            generation.result = _not_finite(generation, backend.dtype)
    for job in scored:
        log_probs = tuple(islice(values, len(job.log_probs)))
        job.finish(LogProbs(log_probs) if math.isfinite(sum(log_probs)) else _not_finite(job, backend.dtype))


def _score(decoder: Decoder, hidden: Tensor, wanted: dict[Scoring, range]) -> list[Scoring]:
    """Leaves each job's log-probabilities on the device, and returns the jobs that now have them all."""
    backend = decoder.backend
    targets = torch.tensor(
        [id for job, own in wanted.items() for id in job.span(own.start + 1, own.stop + 1)]
    )
    values = backend.target_log_probs(hidden, decoder.head, backend.upload(targets), decoder.config.logit_cap)
    for job, own in zip(wanted, values.split(list(map(len, wanted.values()))), strict=True):
        job.keep(own)
    return [job for job in wanted if job.first_output == job.known]


def _choose(decoder: Decoder, hidden: Tensor, wanted: dict[Generation, range]) -> tuple[Tensor, ...]:
    """Each row's best logit, and its token. A soft cap keeps the order of the logits."""
    backend = decoder.backend
    rows = [(job, at) for job, positions in wanted.items() for at in positions]
    if all(job.request.repetition_penalty == 1 for job in wanted):
        banned = [job.banned(at) for job, at in rows]
        width = max(1, *map(len, banned))
        padded = torch.tensor([[*ids, *[-1] * (width - len(ids))] for ids in banned])
        return backend.arg_max(hidden, decoder.head, backend.upload(padded))
    # The penalty is rare, so it stays out of the fused kernel.
    logits = capped(backend.logits(hidden, decoder.head).float(), decoder.config.logit_cap)
    for row, (job, at) in zip(logits, rows, strict=True):
        seen, penalty = backend.upload(job.seen), job.request.repetition_penalty
        row[seen] = row[seen] * torch.where(row[seen] < 0, penalty, 1 / penalty)
        row.index_fill_(0, backend.upload(torch.tensor(list(job.banned(at)), dtype=torch.int64)), -math.inf)
    return tuple(logits.max(1))


def _not_finite(job: Job, dtype: torch.dtype) -> NumericalError:
    cause = "check its weights and the method's parameters" if dtype == torch.float32 else "try float32"
    return NumericalError(f"the model's output in {dtype} under {job.scaling} is not finite; {cause}")
