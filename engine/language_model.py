"""The protocol of whatever answers requests: `Engine` here, `RayEngine` on Ray, `Endpoint` on a server."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, Self

from engine.model.tokenizer import Tokenizer
from engine.requests import Request, Result


class LanguageModel(Protocol):
    """Each member means what it does on `Engine`."""

    @property
    def window(self) -> int: ...
    @property
    def tokenizer(self) -> Tokenizer: ...
    @property
    def stop_ids(self) -> frozenset[int]: ...
    @property
    def device(self) -> str: ...
    @property
    def dtype(self) -> str: ...
    @property
    def backend(self) -> str: ...
    @property
    def chunk_size(self) -> int | None: ...
    @property
    def fingerprint(self) -> str: ...
    def load(self) -> Self: ...
    def check(self, length: int, scaling: str = "native", *, generates: bool = True) -> str: ...
    def run(
        self,
        requests: Iterable[Request],
        *,
        progress: Callable[[float], object] | None = None,
        on_error: Callable[[int, Exception], object] | None = None,
    ) -> Iterator[tuple[int, Result]]: ...
