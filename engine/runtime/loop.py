"""The main loop: schedule a step, run the decoder, hand each job its share of the output."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from engine.errors import ProcessLost
from engine.model.decoder import Decoder
from engine.runtime.jobs import Job, Scoring
from engine.runtime.outputs import hand_out
from engine.runtime.passes import Pass
from engine.runtime.scheduler import Chunk, Scheduler


class Progress(NamedTuple):
    chunks: list[Chunk]
    finished: list[Job]
    layers: float = 1.0  # the share of the layers that ran


def run_steps(
    decoder: Decoder, forward: Pass, scheduler: Scheduler, keep_going: bool = False
) -> Iterator[Progress]:
    """If `keep_going`, an exception becomes the result of the job that caused it."""
    while chunks := scheduler.schedule():
        try:
            with torch.inference_mode():
                hand_out(decoder, forward(chunks), chunks)
        except Exception as error:
            yield Progress([], scheduler.fail(chunks, survivable(error, keep_going, decoder.backend.device)))
        else:
            yield Progress(chunks, scheduler.complete(chunks))


def run_by_layer(decoder: Decoder, forward: Pass, job: Scoring, chunk_size: int) -> Iterator[Progress]:
    layers = decoder.config.layers
    job.held = list(range(job.layout.peak_pages))
    chunks = [Chunk(job, at, min(at + chunk_size, job.known)) for at in range(0, job.known, chunk_size)]
    for index in range(layers):
        for chunk in chunks:
            with torch.inference_mode():
                hidden = forward([chunk], index)
                if index == layers - 1:
                    hand_out(decoder, hidden, [chunk])
            yield Progress([chunk], [] if job.result is None else [job], 1 / layers)
    job.reset()


def survivable(error: Exception, keep_going: bool, device: torch.device) -> Exception:
    """Raises it unless the other jobs can go on."""
    if not keep_going or isinstance(error, ProcessLost):
        raise error
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError:  # after such a fault, every later call fails too
            raise ProcessLost(f"the GPU has failed: {error}") from error
    # The traceback would keep the step's tensors alive.
    return error.with_traceback(None)
