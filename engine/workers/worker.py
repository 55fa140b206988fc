"""The Ray actor: one engine, which is sent requests and sends back results. It writes no file."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from logging.handlers import BufferingHandler
from typing import Any

from engine import Completion, Engine, Generate, LogProbs, Score
from engine.methods.plugins import Plugins
from engine.model_info import ModelInfo

_FACTS = ("dtype", "device", "backend", "chunk_size", "fingerprint")


class Worker:
    def __init__(self) -> None:
        self._warnings = BufferingHandler(capacity=1000)
        for name in ("engine", "engine_kernels"):
            logging.getLogger(name).addHandler(self._warnings)

    def open(self, settings: Mapping[str, Any], plugins: Plugins, load: bool) -> dict[str, Any]:
        """The first worker is opened twice: to tell the driver its facts, and later to load."""
        if not hasattr(self, "_engine"):
            plugins.install()
            self._engine: Engine = Engine(**settings)
        if load:
            self._engine.load()
        facts = {name: getattr(self._engine, name) for name in _FACTS}
        return facts | {"sampled_fingerprint": ModelInfo.of(settings).checkpoint.sampled_fingerprint}

    def check(self, length: int, scaling: str, generates: bool) -> tuple[str, list[str]]:
        """With the warnings so far."""
        kernels = self._engine.check(length, scaling, generates=generates)
        return kernels, [record.getMessage() for record in self._warnings.buffer]

    def run(
        self, requests: Sequence[Generate | Score]
    ) -> Iterator[tuple[int, Completion | LogProbs | Exception]]:
        failed: dict[int, Exception] = {}
        yield from self._engine.run(requests, on_error=failed.__setitem__)
        yield from failed.items()
