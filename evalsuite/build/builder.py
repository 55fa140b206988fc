"""Fills each sample to its length, and puts its evidence at its depth."""

import re
from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, islice, pairwise
from random import Random
from typing import Any

from evalsuite.build.items import Pool
from evalsuite.build.plans import Copy, Plan, Planner, set_example_aside
from evalsuite.build.writer import Ids, Writer
from evalsuite.errors import SuiteError
from evalsuite.suites.built import FORMAT_VERSION, output_budget

_ATTEMPTS = 20  # at drawing evidence that is short enough
_MISSES = 50  # items that do not fit, before a sample counts as full
_CHAT_TEMPLATE_TOKENS = 64
_CHINESE = "\u3001-\u303f\u3400-\u9fff\uff01-\uff64"
_WORD = re.compile(rf"[{_CHINESE}]|[^\s{_CHINESE}]+")


def count_words(text: str) -> int:
    """As M4LE counts: English by its spaces, and Chinese by its characters."""
    return len(text.split() if text.isascii() else _WORD.findall(text))


@dataclass(frozen=True)
class Settings:
    unit: str  # words or tokens
    count: Callable[[str], int]
    depths: Sequence[float]
    seed: int
    repeat: bool


@dataclass(frozen=True)
class _Packed:
    evidence: Sequence[Copy]
    filler: list[Copy]
    size: int
    full: bool


class Builder:
    """Of one ability."""

    def __init__(self, pool: Pool, ability: str, ids: Ids, settings: Settings) -> None:
        self.task = f"{pool.name}_{pool.kind}_{ability}"
        self._ability = ability
        self._settings = settings
        self._writer = Writer(pool, ability, ids)
        example_items, items = set_example_aside(pool.items, pool.kind)
        self._planner = Planner(items, pool.kind, ability, settings.seed, settings.repeat)
        example = Planner(example_items, pool.kind, ability, settings.seed, repeat=False).plan(0)
        # Enough filler to show what is not asked for. A leading class takes two more, before its rival.
        filler = list(islice(example.filler, 1 if example.skips else 3))
        self._opening = self._writer.opening(
            example.evidence, [*example.evidence[:1], *filler, *example.evidence[1:]]
        )
        self._cost = cache(self._cost_of)

    def shortest(self, samples: int, length: int) -> int:
        """The least length from `length` up that holds each sample's evidence."""
        unfit = (index for index in range(samples) if not self._first_that_fits(index, length))
        return max((min(map(self._bare_size, self._plans(index))) for index in unfit), default=length)

    def longest(self, samples: int, length: int) -> int:
        """The greatest length up to `length` that the pool fills for each sample."""
        packed = () if self._planner.repeats else (self._packed(index, length) for index in range(samples))
        return min((each.size for each in packed if not each.full), default=length)

    def row(self, index: int, length: int) -> dict[str, Any]:
        packed, writer = self._packed(index, length), self._writer
        if not packed.full:
            raise SuiteError(f"the pool is too small for {self.task} at {length}: it fills {packed.size}")
        depths = self._settings.depths
        depth = None if self._ability == "global" else depths[index % len(depths)]
        question = writer.question(packed.evidence)
        while True:
            shown = self._placed(packed, depth, Random(f"{self._settings.seed} places {index}"))
            lines = list(map(writer.line, shown))
            answers = writer.answers(packed.evidence, shown)
            if (size := self._size("".join(lines), question, answers)) <= length or not packed.filler:
                break
            packed.filler.pop()  # tokens did not quite add up
        starts = list(accumulate(map(len, lines), initial=0))
        decisive = [n for n, copy in enumerate(shown) if self._is_decisive(copy, packed.evidence)]
        return {
            "format_version": FORMAT_VERSION,
            "_id": str(index),
            "ability": self._ability,
            "metric": writer.metric,
            "length": length,
            "unit": self._settings.unit,
            "size": size,
            "depth": depth,
            "evidence": [[starts[n], starts[n + 1]] for n in decisive],
            "answers": answers,
            "choices": writer.labels if writer.metric == "label" else None,
            "opening": self._opening,
            "context": "".join(lines),
            "question": question,
            "answer_prefix": writer.answer_prefix,
        }

    def _is_decisive(self, copy: Copy, evidence: Sequence[Copy]) -> bool:
        if self._writer.metric == "label" and self._ability == "global":
            return copy.item.target == evidence[0].item.target
        return self._writer.asks_for_all or copy in evidence

    def _size(self, context: str, question: str, answers: Sequence[str]) -> int:
        """In words it counts the answer, as M4LE does. In tokens it counts all that the model must hold."""
        count = self._settings.count
        prompt = count(self._opening + context + question + self._writer.answer_prefix)
        answer = max(map(count, answers))
        return prompt + (
            answer if self._settings.unit == "words" else output_budget(answer) + _CHAT_TEMPLATE_TOKENS
        )

    def _cost_of(self, copy: Copy) -> int:
        count = self._settings.count
        cost = self._settings.count(self._writer.line(copy))
        if not self._writer.asks_for_all:
            return cost
        answer = count(copy.item.target + "\n")
        return cost + (answer if self._settings.unit == "words" else output_budget(answer) - output_budget(0))

    def _bare_size(self, plan: Plan) -> int:
        writer, evidence = self._writer, plan.evidence
        return self._size(
            "".join(map(writer.line, evidence)), writer.question(evidence), writer.answers(evidence, evidence)
        )

    def _plans(self, index: int) -> Iterator[Plan]:
        return (self._planner.plan(index, attempt) for attempt in range(_ATTEMPTS))

    def _first_that_fits(self, index: int, length: int) -> Plan | None:
        return next((plan for plan in self._plans(index) if self._bare_size(plan) <= length), None)

    def _packed(self, index: int, length: int) -> _Packed:
        plan = self._first_that_fits(index, length)
        assert plan, "the length is under `shortest`"
        size, filler, misses = self._bare_size(plan), [], 0
        for copy in plan.filler:
            if size + (cost := self._cost(copy)) <= length:
                size += cost
                filler.append(copy)
            elif (misses := misses + 1) == _MISSES or not plan.skips:
                break
        return _Packed(plan.evidence, filler, size, full=bool(misses) or size == length)

    def _placed(self, packed: _Packed, depth: float | None, rng: Random) -> list[Copy]:
        """Several pieces lie at random in one half of the context, which `depth` slides from start to end."""
        draws = sorted(rng.random() for _ in packed.evidence)
        places = (
            draws if depth is None else [depth] if len(draws) == 1 else [(depth + draw) / 2 for draw in draws]
        )
        # The order of the draws would give a leading class away, and would put short items last.
        shown = rng.sample(packed.filler, len(packed.filler))
        ends = list(accumulate(map(self._cost, shown), initial=0))
        middles = [(start + end) / 2 for start, end in pairwise(ends)]
        for copy, place in zip(packed.evidence[::-1], places[::-1], strict=True):
            shown.insert(bisect(middles, place * ends[-1]), copy)
        return shown
