"""What a method's own attention function is given."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


def _plain_softmax(scores: Tensor) -> Tensor:
    return scores.softmax(-1)


@dataclass(frozen=True)
class AttentionInput:
    """Some consecutive queries of one request, and all its keys up to the last of them.

    q and k are rotated as the plan says. All is float32, with keys and values repeated for each query head.
    The tensors are this call's own copies. Every token of a request is a query once, in order.
    """

    q: Tensor  # [heads, queries, head size]
    k: Tensor  # [heads, keys, head size]
    v: Tensor
    i: Tensor  # [queries, 1], the queries' token indices
    j: Tensor  # [keys]
    scale: float
    softcap: float | None
    # Broadcasts to [heads, queries, keys]: ALiBi, and -inf where causality or a window hides the key.
    bias: Tensor
    _: KW_ONLY
    # The function's own, for one request in one layer. It is empty at token 0, also after a pre-emption.
    state: dict[Any, Any] = field(default_factory=dict)
    # From scores [heads, queries, keys] to weights. Where the model has sinks, those take part of each sum.
    softmax: Callable[[Tensor], Tensor] = _plain_softmax

    def scores(self) -> Tensor:
        """[heads, queries, keys], as the softmax would get them."""
        scores = self.q @ self.k.mT * self.scale
        return (self.softcap * (scores / self.softcap).tanh() if self.softcap else scores) + self.bias


def with_new_state(attend: Callable[[AttentionInput], Tensor]) -> Callable[[AttentionInput], Tensor]:
    """The attention function with an empty state, which all its calls then share."""
    state: dict[Any, Any] = {}
    return lambda x: attend(replace(x, state=state))
