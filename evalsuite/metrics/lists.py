"""LongBench Pro's metrics, which compare the lines of an output with a list of gold items."""

from collections.abc import Iterable, Sequence
from itertools import combinations
from math import log2

from evalsuite.metrics.words import overlap_f1


def ndcg(lines: Sequence[str], gold: Sequence[str]) -> float:
    """The gains fall from n to 1 along the gold list, and the ranking is cut at n."""

    def discounted(gains: Iterable[int]) -> float:
        return sum(gain / log2(rank + 1) for rank, gain in enumerate(gains, 1))

    gains = {item: len(gold) - index for index, item in enumerate(gold)}
    places = _last_places(lines)
    ranking = sorted(places, key=places.__getitem__)[: len(gold)]
    return discounted(gains.get(line, 0) for line in ranking) / discounted(sorted(gains.values())[::-1])


def pairwise_order(lines: Sequence[str], gold: Sequence[str]) -> float:
    """Gold pairs in the right order, over the pairs of output lines: two right lines of ten score 1."""
    places, pairs = _last_places(lines), len(lines) * (len(lines) - 1) // 2
    found = [places[item] for item in gold if item in places]
    return sum(first < second for first, second in combinations(found, 2)) / pairs if pairs else 0.0


def first_line(lines: Sequence[str], gold: Sequence[str]) -> float:
    return float(lines[0] == gold[0])


def set_f1(lines: Sequence[str], gold: Sequence[str]) -> float:
    return overlap_f1(list(set(lines)), list(set(gold)))


def gold_share(lines: Sequence[str], gold: Sequence[str]) -> float:
    return sum(item in lines for item in gold) / len(gold)


def _last_places(lines: Sequence[str]) -> dict[str, int]:
    return {line: place for place, line in enumerate(lines)}
