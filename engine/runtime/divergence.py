"""Runs scores that name a baseline, and compares the two next-token distributions at each scored token.

Such a score runs under its method and under its baseline, and each keeps the final hidden states of its
scored tokens. Those are far smaller than the logits, which the LM head then makes a few rows at a time.
"""

import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from engine.errors import NumericalError
from engine.model.decoder import Decoder
from engine.requests import LogProbs, Request, Result, Score, successes
from engine.runtime.core import EngineCore
from engine.runtime.intake import Intake
from engine.runtime.jobs import ScoredStates
from engine.runtime.loop import survivable
from engine_kernels.attention import capped

ROWS_AT_ONCE = 16  # each needs its whole logits
ROUND_BYTES = 64 << 20  # of hidden states, which wait on the host until the other side has run


def run_with_baselines(
    core: EngineCore,
    requests: Iterable[Request],
    progress: Callable[[float], object] | None,
    on_error: Callable[[int, Exception], object] | None,
) -> Iterator[tuple[int, Result]]:
    """As `Engine.run`. Requests that name no baseline run as they are."""
    requests = list(requests)
    compared = {i: r for i, r in enumerate(requests) if isinstance(r, Score) and r.baseline is not None}
    if not compared:
        yield from core.run(requests, progress=progress, on_error=on_error)
        return
    # This refuses a bad request of any round before the first round runs.
    Intake([*requests, *map(_under_baseline, compared.values())], core.new_planner(), core.vocabulary)
    rounds = _rounds(compared, core.executor.config.hidden * core.executor.backend.dtype.itemsize)
    rounds[0] |= {index: request for index, request in enumerate(requests) if index not in compared}
    done, total = 0, sum(len(request.tokens) for request in requests)
    for each in rounds:
        tokens = sum(len(request.tokens) for request in each.values())

        def in_round(share: float, done: int = done, tokens: int = tokens) -> None:
            if progress:
                progress((done + share * tokens) / total)

        yield from successes(_run_round(core, each, in_round, on_error is not None), on_error)
        done += tokens


def _under_baseline(request: Score) -> Score:
    return replace(request, scaling=request.baseline or "", top_log_probs=0, attention_at=())


def _rounds(requests: dict[int, Score], row_bytes: int) -> list[dict[int, Request]]:
    """Divides the requests, so that few hidden states wait at once.

    Those on the same tokens stay together, so that their baselines are duplicates and run once.
    """
    by_tokens: dict[int, dict[int, Score]] = defaultdict(dict)
    for index, request in requests.items():
        by_tokens[hash(array("i", request.tokens).tobytes())][index] = request
    rounds: list[dict[int, Request]] = []
    room = 0
    for group in by_tokens.values():
        size = row_bytes * sum(
            each.last or len(each.tokens) - (each.context_len or 1) for each in group.values()
        )
        if size > room:
            rounds.append({})
            room = ROUND_BYTES
        rounds[-1] |= group
        room -= size
    return rounds


def _run_round(
    core: EngineCore, requests: dict[int, Request], progress: Callable[[float], object], keeps_going: bool
) -> Iterator[tuple[int, Result | Exception]]:
    # Baselines go first, so that a method's hidden states seldom wait at all.
    baselines = {
        i: _under_baseline(r) for i, r in requests.items() if isinstance(r, Score) and r.baseline is not None
    }
    indices = [*baselines, *requests]
    waiting: dict[int, ScoredStates] = {}
    errors: dict[int, Exception] = {}

    def on_error(place: int, error: Exception) -> None:
        errors.setdefault(indices[place], error)

    for place, result in core.run(
        [*baselines.values(), *requests.values()],
        progress=progress,
        on_error=on_error if keeps_going else None,
    ):
        index = indices[place]
        if not isinstance(result, ScoredStates):
            yield index, result
        elif index not in waiting:
            waiting[index] = result
        else:
            other = waiting.pop(index)
            baseline, method = (result, other) if place < len(baselines) else (other, result)
            try:
                outcome: Result | Exception = _compared(core.executor.load(), baseline, method)
            except Exception as error:
                if not keeps_going:
                    raise
                outcome = survivable(error, core.executor.backend.device)
            yield index, outcome
    yield from errors.items()


@torch.inference_mode()
def _compared(decoder: Decoder, baseline: ScoredStates, method: ScoredStates) -> LogProbs:
    """The method's result, with its divergences. Its usage leaves out the baseline, which others share."""
    backend = decoder.backend
    blocks = zip(baseline.hidden.split(ROWS_AT_ONCE), method.hidden.split(ROWS_AT_ONCE), strict=True)
    found = [_compare_rows(decoder, backend.upload(theirs), backend.upload(ours)) for theirs, ours in blocks]
    values = backend.download(torch.cat(found).flatten())()
    divergences, agreements = tuple(values[::2]), tuple(map(bool, values[1::2]))
    if not math.isfinite(sum(divergences)):
        raise NumericalError(f"the model's logits in {backend.dtype} are not finite; try float32")
    return LogProbs(
        method.values,
        method.usage,
        divergences=divergences,
        agreements=agreements,
        top_log_probs=method.top_log_probs,
        attention=method.attention,
    )


def _compare_rows(decoder: Decoder, baseline: Tensor, method: Tensor) -> Tensor:
    """For each row, KL(baseline || method), and whether the likeliest tokens are the same."""
    log_p, log_q = (_log_probs(decoder, hidden) for hidden in (baseline, method))
    agrees = log_p.argmax(1) == log_q.argmax(1)
    # Rounding can take a sum of nearly cancelling terms just under 0.
    divergence = (log_p - log_q).mul_(log_p.exp_()).sum(1).clamp(min=0)
    return torch.stack([divergence, agrees.double()], dim=1)


def _log_probs(decoder: Decoder, hidden: Tensor) -> Tensor:
    logits = decoder.backend.logits(hidden, decoder.head).double()
    return capped(logits, decoder.config.logit_cap).log_softmax(1)
