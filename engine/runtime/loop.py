"""The main loop: schedule a step, run the decoder, hand each job its share of the output."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from engine.errors import NumericalError
from engine.model.decoder import Decoder
from engine.positions.rows import share_equal
from engine.positions.scaling import Scaling
from engine.runtime.cache import LayerCache
from engine.runtime.jobs import Generation, Job, Scoring
from engine.runtime.scheduler import Chunk, Scheduler
from engine.runtime.step import build_step


def run_steps(
    decoder: Decoder, cache: list[LayerCache], scheduler: Scheduler
) -> Iterator[tuple[list[Chunk], list[Job]]]:
    """Yields each step's chunks, and the jobs that it finished."""
    while chunks := scheduler.schedule():
        for job in (chunk.job for chunk in chunks if not chunk.job.plans):
            plans = decoder.config.plans(Scaling.parse(job.scaling), job.prompt_len, job.total_len)
            job.plans = share_equal(plans, job.total_len)
        with torch.inference_mode():
            step = build_step(chunks, decoder.config, decoder.backend)
            hidden = decoder.forward(step, cache)
            # Position p of a chunk's job is row p + offset of the step.
            placed = [(c, first - c.start) for c, first in zip(chunks, step.batch.token_starts, strict=False)]
            _score(decoder, hidden, placed)
            _generate(decoder, hidden, placed)
        yield chunks, scheduler.complete(chunks)


def _score(decoder: Decoder, hidden: Tensor, placed: Sequence[tuple[Chunk, int]]) -> None:
    wanted = [(c.job, c.job.unscored(c.end), offset) for c, offset in placed if isinstance(c.job, Scoring)]
    rows = [position + offset for _, positions, offset in wanted for position in positions]
    if not rows:
        return
    targets = [job.tokens[position + 1] for job, positions, _ in wanted for position in positions]
    values = decoder.head.log_probs(hidden[rows], torch.tensor(targets, device=hidden.device)).tolist()
    first = 0
    for job, positions, _ in wanted:
        own = values[first : first + len(positions)]
        _check_finite(sum(own), job, hidden.dtype)
        job.record(own)
        first += len(positions)


def _generate(decoder: Decoder, hidden: Tensor, placed: Sequence[tuple[Chunk, int]]) -> None:
    ready = {
        chunk.job: chunk.end - 1 + offset
        for chunk, offset in placed
        if isinstance(chunk.job, Generation) and chunk.end == chunk.job.known
    }
    if not ready:
        return
    logits = decoder.head.logits(hidden[list(ready.values())])
    for row, job in enumerate(ready):
        if job.banned:
            logits[row, list(job.banned)] = -math.inf
    best, tokens = logits.max(1)
    for job, (logit, token) in zip(ready, torch.stack([best.double(), tokens], 1).tolist(), strict=True):
        _check_finite(logit, job, hidden.dtype)
        job.append(int(token))


def _check_finite(value: float, job: Job, dtype: torch.dtype) -> None:
    if not math.isfinite(value):
        cause = "check its weights and the method's parameters" if dtype == torch.float32 else "try float32"
        raise NumericalError(f"the model's output in {dtype} under {job.scaling} is not finite; {cause}")
