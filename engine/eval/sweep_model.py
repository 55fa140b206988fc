"""One model of a sweep, with whatever answers its requests: an engine here, Ray's workers, or a server."""

import gc
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any, Self

from engine.api import Engine
from engine.clients.served_info import ServedInfo
from engine.eval.sweep import ModelSpec
from engine.language_model import LanguageModel
from engine.model_info import ModelInfo


class SweepModel:
    """Making one refuses a bad config or method. Its weights and workers last while it is entered."""

    engine: LanguageModel
    info: ModelInfo | ServedInfo
    # What run folders of format 1 know a model by. It is read where the weights are.
    sampled_fingerprint: Callable[[], str]

    def __init__(self, spec: ModelSpec, workers: int | None = None, **changes: Any) -> None:
        self.spec, self.workers = spec, None if spec.is_served else workers
        self.info = info = ServedInfo(spec.settings) if spec.is_served else ModelInfo.of(spec.settings)
        for method in spec.methods:
            info.describe(method)
        self._exits = ExitStack()
        if isinstance(info, ServedInfo):
            from engine.clients.endpoint import Endpoint  # which imports openai

            self.engine = Endpoint(info)
            self.sampled_fingerprint = lambda: self.engine.fingerprint
            return
        self.sampled_fingerprint = lambda: info.checkpoint.sampled_fingerprint
        if not workers:
            self.engine = Engine(**(spec.settings | changes))

    def __enter__(self) -> Self:
        if self.workers and isinstance(self.info, ModelInfo):
            from engine.workers.ray_engine import RayEngine  # which imports Ray

            remote = self._exits.enter_context(
                closing(RayEngine(self.info, self.spec.settings, self.workers))
            )
            self.engine, self.sampled_fingerprint = remote, lambda: remote.sampled_fingerprint
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()
        del self.engine
        if not self.spec.is_served:
            gc.collect()  # frees the weights before the next model loads
