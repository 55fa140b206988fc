"""The main loop: schedule a step, run the decoder, hand each job its share of the output.

The host waits for the device only in a step that generates a token or finishes a score, and then once.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, islice

import torch
from torch import Tensor

from engine.errors import NumericalError
from engine.model.decoder import Decoder
from engine.positions.rows import share_equal
from engine.positions.scaling import Scaling
from engine.runtime.cache import LayerCache
from engine.runtime.graphs import GraphedForward, Recorder
from engine.runtime.jobs import Generation, Job, Scoring
from engine.runtime.scheduler import Chunk, Scheduler
from engine.runtime.step import build_step


def run_steps(
    decoder: Decoder, cache: list[LayerCache], scheduler: Scheduler, recorder: Recorder | None = None
) -> Iterator[tuple[list[Chunk], list[Job]]]:
    """Yields each step's chunks, and the jobs that it finished."""
    eager = partial(decoder.forward, cache=cache)
    graphed = GraphedForward(eager, recorder) if recorder else eager
    while chunks := scheduler.schedule():
        for job in (chunk.job for chunk in chunks if not chunk.job.plans):
            plans = decoder.config.plans(Scaling.parse(job.scaling), job.prompt_len, job.total_len)
            job.plans = share_equal(plans, job.total_len)
        with torch.inference_mode():
            step = build_step(chunks, decoder.config, decoder.backend)
            hidden = (graphed if len(step.tokens) == len(chunks) else eager)(step)
            # Position p of a chunk's job is row p + offset of the step.
            ends = accumulate(chunk.end - chunk.start for chunk in chunks)
            placed = [(chunk, end - chunk.end) for chunk, end in zip(chunks, ends, strict=True)]
            _hand_out(decoder, _score(decoder, hidden, placed), *_choose_tokens(decoder, hidden, placed))
        yield chunks, scheduler.complete(chunks)


def _score(decoder: Decoder, hidden: Tensor, placed: Sequence[tuple[Chunk, int]]) -> list[Scoring]:
    """Leaves each job's log-probabilities on the device, and returns the jobs that now have them all."""
    backend = decoder.backend
    wanted = [(c.job, c.job.unscored(c.end), offset) for c, offset in placed if isinstance(c.job, Scoring)]
    rows = [position + offset for _, positions, offset in wanted for position in positions]
    if not rows:
        return []
    targets = [job.tokens[position + 1] for job, positions, _ in wanted for position in positions]
    picked = hidden.index_select(0, backend.upload(torch.tensor(rows)))
    values = backend.target_log_probs(picked, decoder.head, backend.upload(torch.tensor(targets)))
    for (job, _, _), own in zip(wanted, values.split([len(each[1]) for each in wanted]), strict=True):
        job.keep(own)
    return [job for job, _, _ in wanted if not job.unscored(job.known)]


def _choose_tokens(
    decoder: Decoder, hidden: Tensor, placed: Sequence[tuple[Chunk, int]]
) -> tuple[list[Generation], list[Tensor]]:
    """The jobs that generate in this step; then their best logits and their tokens."""
    backend = decoder.backend
    ready = {
        chunk.job: chunk.end - 1 + offset
        for chunk, offset in placed
        if isinstance(chunk.job, Generation) and chunk.end == chunk.job.known
    }
    if not ready:
        return [], []
    picked = hidden.index_select(0, backend.upload(torch.tensor(list(ready.values()))))
    if any(job.penalty != 1 for job in ready):
        return list(ready), _penalised_arg_max(decoder, picked, list(ready))
    width = max(1, *(len(job.banned) for job in ready))
    banned = torch.tensor([[*job.banned, *[-1] * (width - len(job.banned))] for job in ready])
    return list(ready), list(backend.arg_max(picked, decoder.head, backend.upload(banned)))


def _penalised_arg_max(decoder: Decoder, hidden: Tensor, jobs: list[Generation]) -> list[Tensor]:
    """The penalty is rare, so it stays out of the fused kernel."""
    backend = decoder.backend
    logits = backend.logits(hidden, decoder.head).float()
    for row, job in zip(logits, jobs, strict=True):
        seen = backend.upload(job.seen)
        row[seen] = row[seen] * torch.where(row[seen] < 0, job.penalty, 1 / job.penalty)
        row.index_fill_(0, backend.upload(torch.tensor(list(job.banned), dtype=torch.int64)), -math.inf)
    return list(logits.max(1))


def _hand_out(
    decoder: Decoder, scored: list[Scoring], generating: list[Generation], chosen: list[Tensor]
) -> None:
    if not (scored or generating):
        return
    # float32 holds every token id exactly.
    parts = [*(part.float() for part in chosen), *(job.log_probs for job in scored)]
    values = iter(decoder.backend.download(torch.cat(parts)))
    best, tokens = (list(islice(values, len(generating))) for _ in range(2))
    for generation, logit, token in zip(generating, best, tokens, strict=True):
        _check_finite(logit, generation, decoder.backend.dtype)
        generation.append(int(token))
    for job in scored:
        log_probs = tuple(islice(values, len(job.log_probs)))
        _check_finite(sum(log_probs), job, decoder.backend.dtype)
        job.finish(log_probs)


def _check_finite(value: float, job: Job, dtype: torch.dtype) -> None:
    if not math.isfinite(value):
        cause = "check its weights and the method's parameters" if dtype == torch.float32 else "try float32"
        raise NumericalError(f"the model's output in {dtype} under {job.scaling} is not finite; {cause}")
