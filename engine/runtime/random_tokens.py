"""Draws tokens from logits, with random numbers that depend only on a seed and a position in the output.

A draw is a race: each candidate's probability is divided by an exponential random number, and the largest
wins. So a change in rounding alters the token only in a near tie, and two methods that share the numbers
choose alike wherever their distributions are close. Groups of ids race first, and then the ids of the winning
group, which takes a few hundred numbers in place of one for each id.
"""

import hashlib
from array import array
from collections.abc import Sequence
from math import inf

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from engine.runtime.batch import Filters

_GROUP = 256  # consecutive ids. Another size would give every seed other outputs


def prompt_seed(seed: int, prompt: Sequence[int]) -> int:
    """Prompts that shared their random numbers would all lean toward the same tokens."""
    digest = hashlib.sha256(f"{seed} ".encode() + array("i", prompt).tobytes()).digest()
    return int.from_bytes(digest[:16])


def random_bits(places: Sequence[tuple[int, int]], vocab: int) -> Tensor:
    """On the host, a row for each (seed, position): an int32 for each id of a group, then for each group."""
    size = 4 * (_GROUP + -(-vocab // _GROUP))
    rows = (hashlib.shake_128(f"{seed} {position}".encode()).digest(size) for seed, position in places)
    return torch.frombuffer(bytearray().join(rows), dtype=torch.int32).view(len(places), -1)


def probabilities(logits: Tensor, filters: Filters) -> Tensor:
    """After the temperature, top-k and top-p, in transformers' order. Ids that tie with the last kept stay.

    What top-p leaves is not normalised again.
    """
    temperature, top_k, top_p = filters
    logits = logits - logits.amax(1, keepdim=True)
    if top_k:
        top = logits.topk(min(top_k, logits.shape[1]))
        logits.masked_fill_(logits < top.values[:, -1:], -inf)
    found = logits.div_(min(max(temperature, 1e-30), 1e30)).softmax(1)  # bounds that float32 can hold
    if top_p and top_p < 1:
        falling = found.gather(1, top.indices) if top_k else _falling(found)
        last = (falling.cumsum(1)[:, :-1] < top_p).sum(1, keepdim=True)
        found.masked_fill_(found < falling.gather(1, last), 0)
    return found


def draw(weights: Tensor, bits: Tensor) -> Tensor:
    """An id for each row, with a chance in proportion to its weight. `bits` are from `random_bits`."""
    times = -(bits.double() / 2**32 + (0.5 + 2**-33)).log()  # of uniform numbers strictly inside (0, 1)
    groups = F.pad(weights, (0, -weights.shape[1] % _GROUP)).view(len(weights), -1, _GROUP)
    group = (groups.sum(2) / times[:, _GROUP:]).argmax(1)
    members = groups.gather(1, group[:, None, None].expand(-1, 1, _GROUP))[:, 0]
    return group * _GROUP + (members / times[:, :_GROUP]).argmax(1)


def _falling(rows: Tensor) -> Tensor:
    if rows.is_cpu:  # numpy sorts with vector instructions, and PyTorch does not
        return torch.from_numpy(np.sort(rows.numpy())).flip(1)
    return rows.sort(descending=True).values
