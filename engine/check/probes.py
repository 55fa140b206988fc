"""A decoder and a core that show a check what happens inside them."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from engine.cache.manager import CacheManager
from engine.cache.specs import CacheConfig
from engine.model.decoder import Decoder
from engine.model.inputs import AttentionMetadata, LayerCache, LayerMemory, LayerMetadata
from engine.model.layers.attention import Attention
from engine.runtime.core import EngineCore
from engine.runtime.executor import Runner
from engine.runtime.loop import StepLoop
from engine.runtime.scheduler import Scheduler
from engine_kernels.reference import Backend

_SKETCH = 16  # random projections of a row, by which it is found again
_SAME = 1e-4  # the distance between sketches: far above float32's noise, and below the checks' tolerance
_ROWS_AT_ONCE = 512


class RowMemory:
    """Replaces each row by the first that it has seen which differs only by rounding noise.

    A quantiser or a cut turns a difference in the last bit into a whole step. Behind this, two runs that
    agree give it the very same bits.
    """

    def __init__(self) -> None:
        self._rows = self._sketches = torch.empty(0, dtype=torch.float64)

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.flatten(1).to("cpu", torch.float64)
        generator, width = torch.Generator().manual_seed(0), rows.shape[1]
        sketches = rows @ torch.randn(width, _SKETCH, generator=generator, dtype=rows.dtype) * width**-0.5
        is_new = ~self._find(sketches)[0] if len(self._rows) else torch.ones(len(rows), dtype=torch.bool)
        if is_new.any():
            self._rows = torch.cat([self._rows, rows[is_new]])
            self._sketches = torch.cat([self._sketches, sketches[is_new]])
        is_found, places = self._find(sketches)  # a row that is not finite is never found
        return self._rows[places].where(is_found[:, None], rows).view(x.shape).to(x)

    def _find(self, sketches: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each has been seen, and where first."""
        parts = [(torch.cdist(each, self._sketches) < _SAME).max(1) for each in sketches.split(_ROWS_AT_ONCE)]
        return torch.cat([part.values for part in parts]), torch.cat([part.indices for part in parts])


class Projected(NamedTuple):
    """[tokens, heads, head size], before rotation."""

    q: Tensor
    k: Tensor
    v: Tensor


@dataclass(frozen=True)
class ProbedAttention(Attention):
    """Passes its projections through a `RowMemory`, and notes them with what else each call had."""

    memory: RowMemory = field(default_factory=RowMemory)
    projected: list[Projected] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    pages: list[weakref.ref[Tensor]] = field(default_factory=list)

    def __call__(self, ops: Backend, x: Tensor, metadata: LayerMetadata, cache: LayerMemory) -> Tensor | None:
        assert isinstance(metadata, AttentionMetadata)
        assert isinstance(cache, LayerCache)
        self.pages.extend(weakref.ref(each.values) for each in (cache, *metadata.kept_calls) if each)
        out = super().__call__(ops, x, metadata, cache)
        self.outputs.extend([] if out is None else [out.clone()])
        return out

    def _project(self, ops: Backend, x: Tensor, query_rows: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        parts = super()._project(ops, x, None)
        q, k, v = self.memory(torch.cat(parts, 1)).split([each.shape[1] for each in parts], 1)
        self.projected.append(Projected(q.cpu(), k.cpu(), v.cpu()))
        return q if query_rows is None else q[query_rows], k, v


def probed(decoder: Decoder) -> tuple[Decoder, list[ProbedAttention]]:
    """The decoder with the same weights, and its layers' new mixers."""
    mixers = [ProbedAttention(**vars(layer.mixer)) for layer in decoder.layers]
    layers = [replace(layer, mixer=mixer) for layer, mixer in zip(decoder.layers, mixers, strict=True)]
    return replace(decoder, layers=layers), mixers


@dataclass
class ProbedCore(EngineCore):
    """Notes each cache that it sizes, with the manager of its pages."""

    caches: list[CacheConfig] = field(default_factory=list)
    managers: list[CacheManager] = field(default_factory=list)

    def _started(
        self,
        caches: Iterable[CacheConfig],
        new_scheduler: Callable[[CacheManager], Scheduler],
        start: Callable[[CacheConfig], Runner],
        keeps_going: bool,
    ) -> StepLoop:
        def noting_manager(manager: CacheManager) -> Scheduler:
            self.managers.append(manager)
            return new_scheduler(manager)

        def noting_cache(cache: CacheConfig) -> Runner:
            self.caches.append(cache)
            return start(cache)

        return super()._started(caches, noting_manager, noting_cache, keeps_going)
