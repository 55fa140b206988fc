"""What a selection rule is given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

_Value = TypeVar("_Value")


class SelectionInput(ABC):
    """Some blocks of a context's queries in one layer, and all the keys up to their end.

    A block has 128 tokens, but the context's last may have fewer. Tensors are float32, rotated as for the
    nearest band, and made on demand. They hold all the model's heads, also under tensor parallelism.
    """

    layer: int
    kv_heads: int
    scale: float  # of the products of queries and keys
    query_indices: range  # of their tokens

    @property
    @abstractmethod
    def q(self) -> Tensor:
        """[heads, queries, head size]"""

    @property
    @abstractmethod
    def k(self) -> Tensor:
        """[KV heads, keys, head size]"""

    @property
    @abstractmethod
    def block_scores(self) -> Tensor:
        """[heads, query blocks, key blocks]: the scaled product of their means; -inf for later keys."""

    @property
    @abstractmethod
    def block_distances(self) -> Tensor:
        """[query blocks, key blocks]: how many blocks back a key block lies. It is 0 on the diagonal."""


class BuiltInInput(SelectionInput):
    """With what only built-in rules may ask for."""

    context_len: int

    @property
    @abstractmethod
    def key_means(self) -> Tensor:
        """[KV heads, key blocks, head size]"""

    @abstractmethod
    def scores(self) -> Tensor:
        """[heads, queries, keys], as the softmax of dense attention would get them. It is for few queries."""

    @abstractmethod
    def between(self, start: int, end: int) -> BuiltInInput:
        """The same for other queries of the context."""

    @abstractmethod
    def shared(self, name: Hashable, make: Callable[[], _Value]) -> _Value:
        """What `make` gives. Later calls in this layer get it again, until one gives another name."""
