"""Groups the depths of samples' evidence, as finely as the samples can fill."""

from collections.abc import Collection, Hashable, Mapping

_MOST_DEPTHS = 11  # that are shown one by one
_BIN_COUNTS = (5, 4, 3, 2)
_FILLED = 0.9  # the share of a map's cells that should have a sample


def depth_names(placed: Collection[tuple[Hashable, float]]) -> dict[float, str]:
    """The row of each depth, from the context's start. `placed` has each sample's column and depth."""
    depths = sorted({depth for _, depth in placed})
    choices = [{depth: f"{100 * depth:.3g}%" for depth in depths}] * (len(depths) <= _MOST_DEPTHS)
    choices += [{depth: _bin_name(depth, count) for depth in depths} for count in _BIN_COUNTS]
    return next((names for names in choices if _fills(names, placed)), choices[-1])


def _bin_name(depth: float, count: int) -> str:
    index = min(int(depth * count), count - 1)
    return f"{100 * index / count:.0f}-{100 * (index + 1) / count:.0f}%"


def _fills(names: Mapping[float, str], placed: Collection[tuple[Hashable, float]]) -> bool:
    cells = len({column for column, _ in placed}) * len(set(names.values()))
    return len({(column, names[depth]) for column, depth in placed}) >= _FILLED * cells
