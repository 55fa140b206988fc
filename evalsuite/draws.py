"""A sample may be answered several times by sampling. Each answer is a draw, and they count as one sample."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from evalsuite.samples import NOT_RUN, Question, Record, text_hash

GREEDY = "greedy"  # the protocol's `decoding`, where nothing is sampled
_MEANS = ("score", "seconds", "selection_seconds", "entries_read", "density")
_WHOLE_MEANS = ("output_tokens", "kept_bytes")
_LARGEST = ("cache_bytes", "peak_bytes", "past_window")


@dataclass(frozen=True, kw_only=True)
class Pooled(Record):
    """A sample's draws as one record, with their mean score and costs, and the first one's output."""

    draws: tuple[Record, ...]

    @property
    def each_draw(self) -> Sequence[Record]:
        return self.draws


def drawn(question: Question, seed: int, draw: int) -> Question:
    """One draw of a question. Its random numbers depend on no method, and on no other draw."""
    own_seed = int(text_hash(repr((seed, *question.record.source, draw))), 16) % 2**31
    return replace(
        question,
        record=replace(question.record, draw=draw),
        decoding=replace(question.decoding, seed=own_seed),
    )


def pooled(draws: Iterable[Record], needed: int) -> Record:
    """One sample's record, from those of its draws. It has no score until `needed` of them have one.

    Short outputs finish first, so the mean of those that have finished could mislead.
    """
    draws = tuple(sorted(draws, key=lambda record: record.draw or 0))
    first = draws[0]
    if first.draw is None or len(draws) == needed == 1:
        return first
    fields: dict[str, Any] = {**vars(first), "draw": None, "draws": draws}
    if error := NOT_RUN if len(draws) < needed else next((each.error for each in draws if each.error), None):
        fields.update(score=None, error=error)
        return Pooled(**fields)
    for name in (*_MEANS, *_WHOLE_MEANS, *_LARGEST):
        values = [getattr(each, name) for each in draws]
        value = None if None in values else max(values) if name in _LARGEST else fmean(values)
        fields[name] = round(value) if value is not None and name in _WHOLE_MEANS else value
    return Pooled(**fields)


def describe_sampling(settings: Mapping[str, Any], records: Iterable[Record]) -> str | None:
    """How a model's outputs were chosen, unless that was greedily. `settings` are the manifest's for it."""
    protocols = (settings.get("protocol", {}), *settings.get("contexts", {}).values())
    ways = dict.fromkeys(way for each in protocols if (way := each.get("decoding")) not in (None, GREEDY))
    if not ways:
        return None
    text = f"Outputs were sampled at {'; '.join(ways)}."
    counts = [len(r.each_draw) for r in records if not r.error and r.each_draw[0].draw is not None]
    if max(counts, default=1) == 1:
        return text
    draws = " to ".join(map(str, sorted({min(counts), max(counts)})))
    return f"{text} A sample's score is the mean of its {draws} draws, and it counts once."
