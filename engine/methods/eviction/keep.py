"""From scores to the entries that stay. A tie goes to the later key."""

import math

import torch
from torch import Tensor

from engine.errors import InputError, NumericalError
from engine.methods.eviction.decorator import share_of
from engine.methods.eviction.inputs import EvictionInput
from engine.methods.eviction.rule import Eviction
from engine.methods.plugins import explain
from engine_kernels.reference import Backend


def priorities(rule: Eviction, x: EvictionInput, budget: int, backend: Backend) -> Tensor:
    """The rule's float32 scores, made infinite for protected entries and for each head's floor."""
    assert rule.score
    try:
        given = rule.score(x)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(f"an eviction rule failed: {explain(error)}") from error
    shape, found = (x.kv_heads, rule.cached_tokens), getattr(given, "shape", None)
    if not isinstance(given, Tensor) or found != shape:
        what = type(given).__name__ if found is None else f"shape {list(found)}"
        raise InputError(
            f"an eviction rule must return a tensor of shape {list(shape)} (KV heads, tokens), not {what}",
        )
    scores = backend.upload(given.to(torch.float32, copy=True).contiguous())
    scores[:, : rule.keeps_first] = math.inf
    scores[:, rule.cached_tokens - rule.keeps_last :] = math.inf
    protects_too_many = scores.isposinf().sum(1).max() > budget
    has_nan, protects_too_many = torch.stack([scores.isnan().any(), protects_too_many]).cpu()
    if has_nan:
        raise NumericalError(f"an eviction rule's scores in layer {x.layer} are not all numbers")
    if protects_too_many:
        raise InputError(
            f"an eviction rule protects more entries of a head than its budget of {budget:,}. "
            "Raise keep, or set tokens"
        )
    if rule.scope != "head":
        scores.masked_fill_(kept_by_head(scores, share_of(budget, rule.floor)), math.inf)
    return scores


def kept_by_head(scores: Tensor, count: int) -> Tensor:
    """Which entries stay if each head keeps exactly `count`. `scores` is [heads, tokens]."""
    if count >= scores.shape[1]:
        return torch.ones_like(scores, dtype=torch.bool)
    least = scores.topk(count, sorted=False).values.amin(1, keepdim=True)
    above, tied = scores > least, scores == least
    later_ties = tied.sum(1, keepdim=True) - tied.cumsum(1)
    return above | (tied & (later_ties < count - above.sum(1, keepdim=True)))


def kept_by_sharing(scores: Tensor, total: int) -> Tensor:
    """Which entries stay if all the heads share so many."""
    by_token = scores.T.reshape(1, -1)
    return kept_by_head(by_token, total).view(scores.T.shape).T
