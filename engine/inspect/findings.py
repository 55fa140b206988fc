"""The numbers behind the figures, and the choice of the tokens at which they are measured."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from engine.api import Engine
from engine.methods.positions.position_map import PositionMap
from engine.methods.spec import Chain
from engine.requests import AttentionStats, LogProbs, Score

Floats: TypeAlias = NDArray[np.floating[Any]]


@dataclass
class Findings:
    """Each mapping is by spec, with the baseline first."""

    window: int
    length: int
    positions: dict[str, PositionMap]
    last_tokens: int = 0  # the text's end. With no text there is none, and there are no scores
    scores: dict[str, LogProbs] = field(default_factory=dict)

    @property
    def specs(self) -> list[str]:
        return list(self.positions)

    @property
    def boundary(self) -> int:
        """The first token of the text's end."""
        return self.length - self.last_tokens

    @property
    def has_boundary(self) -> bool:
        return any(Chain.parse(spec).needs_boundary for spec in self.specs)

    @property
    def attention(self) -> dict[str, AttentionStats]:
        return {spec: score.attention for spec, score in self.scores.items() if score.attention}

    @property
    def rows(self) -> NDArray[np.int64]:
        """The tokens whose attention was measured, which are the same under every method."""
        return np.array(self.attention[self.specs[0]].tokens)

    def at_end(self, values: Floats) -> Floats:
        """From [layers, heads, rows, ...] to [layers, ...]: the mean over heads and the text's end."""
        return np.asarray(values[:, :, self.rows >= self.boundary].mean((1, 2)))

    def losses(self, spec: str) -> Floats:
        """By token. One that the method does not score has NaN."""
        values = -np.array(self.scores[spec].values)
        return np.pad(values, (self.length - len(values), 0), constant_values=np.nan)


def sampled_rows(length: int, last_tokens: int, rows: int) -> list[int]:
    """A quarter are spread over the text's end, and the others over all before it."""
    boundary, at_end = length - last_tokens, max(rows // 4, 1)
    before = np.linspace(boundary - 1, 0, min(rows - at_end, boundary), endpoint=False)
    after = np.linspace(length - 2, boundary, min(at_end, last_tokens))
    return sorted({round(token) for token in (*before, *after)})


def score_text(
    engine: Engine,
    specs: Sequence[str],
    ids: Sequence[int],
    last_tokens: int,
    rows: Iterable[int],
    progress: Callable[[float], object] | None,
) -> dict[str, LogProbs]:
    """A method that has a boundary can score only the text's end. The others score all of it."""
    lasts = (last_tokens if Chain.parse(spec).needs_boundary else None for spec in specs)
    requests = [
        Score(ids, scaling=spec, last=last, attention_at=rows)
        for spec, last in zip(specs, lasts, strict=True)
    ]
    results = sorted(engine.run(requests, progress=progress))
    return {specs[index]: result for index, result in results if isinstance(result, LogProbs)}
