"""The likeliest ids at each scored token. The LM head makes the logits of only a few rows at a time."""

from itertools import accumulate

from torch import Tensor

from engine.model.decoder import Decoder
from engine.runtime.batch import Batch, Targets
from engine_kernels.attention import capped

_ROWS_AT_ONCE = 32


def likeliest_ids(decoder: Decoder, hidden: Tensor, batch: Batch) -> dict[int, list[dict[int, float]]]:
    """For each chunk that asks, by its id: each row's log-probabilities by token id, falling."""
    found = {}
    chunks = batch.chunks if batch.has_scores else ()
    for chunk, end in zip(chunks, accumulate(batch.columns.num_logits), strict=False):
        if isinstance(chunk.wanted, Targets) and chunk.wanted.top_log_probs and chunk.num_logits:
            blocks = hidden[end - chunk.num_logits : end].split(_ROWS_AT_ONCE)
            count = chunk.wanted.top_log_probs
            found[chunk.id] = [row for block in blocks for row in _top(decoder, block, count)]
    return found


def _top(decoder: Decoder, hidden: Tensor, count: int) -> list[dict[int, float]]:
    logits = capped(decoder.backend.logits(hidden, decoder.head).float(), decoder.config.logit_cap)
    values, ids = logits.log_softmax(1).topk(min(count, logits.shape[1]))
    return [dict(zip(*row, strict=True)) for row in zip(ids.tolist(), values.tolist(), strict=True)]
