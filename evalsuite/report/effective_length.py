"""The longest length up to which a method holds a threshold."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import dropwhile
from operator import ge, gt, lt
from typing import NamedTuple

from evalsuite.errors import SuiteError
from evalsuite.report.inference import Score
from evalsuite.report.study import Study
from evalsuite.report.table import Cell, Number, Table
from evalsuite.suites.ruler.curve import RELATIVE_THRESHOLD, THRESHOLD


class Threshold(NamedTuple):
    value: float
    relative: bool  # in percent of the baseline's score at the shortest length

    @classmethod
    def parse(cls, text: str) -> "Threshold":
        try:
            value = float(text.removesuffix("%"))
        except ValueError:
            value = 0
        if not 0 < value < float("inf"):
            raise SuiteError(
                f"--threshold takes a score or a share above 0, such as 85.6 or 90%, not '{text}'"
            )
        return cls(value, text.endswith("%"))


_RELATIVE = Threshold(100 * RELATIVE_THRESHOLD, relative=True)
_OFFICIAL = {"ruler": Threshold(THRESHOLD, relative=False)}
_NOTE = (
    "The last length before the first that misses the threshold. The range judges by the ends of the 95% "
    "intervals instead. A share is of the baseline's score at the shortest length; for perplexity the "
    "baseline's is divided by it."
)


def effective_length_table(study: Study, chosen: Threshold | None) -> Table:
    thresholds = [chosen] if chosen else [*filter(None, [_OFFICIAL.get(study.suite.name)]), _RELATIVE]
    if study.suite.name == "divergence":  # a share of the baseline's, which is 0, would say nothing
        thresholds = [each for each in thresholds if not each.relative]
    rows = [row for task in study.headlines for each in thresholds for row in _rows(study, task, each)]
    header = ["task", "method", "rule", "threshold", "effective length", "range", "remark"]
    return Table("effective-length", "Effective length", header, rows, _NOTE, keys=2)


def _rows(study: Study, task: str, threshold: Threshold) -> Iterator[list[Cell]]:
    exact = study.suite.bins if study.suite.bins_are_lengths else ()
    lengths = [length for length in study.lengths(task) if isinstance(length, int) or length in exact]
    for entry in study.entries:
        scores, base = (study.scores[each] for each in (entry, study.baseline(entry)))
        curve = {length: scores[task, length] for length in lengths if (task, length) in scores}
        if len(curve) < 2:
            continue
        names: list[Cell] = [task if len(study.headlines) > 1 else "", entry.label]
        names.append(f"{threshold.value:g}%" if threshold.relative else "fixed")
        level = threshold.value
        if threshold.relative:
            shortest = next(
                (base[task, length].result.score for length in lengths if (task, length) in base), 0
            )
            if not shortest > 0:
                yield [*names, "", "unknown", "", "the baseline has no score above 0 at the shortest length"]
                continue
            level = shortest * (100 / level if task in ("perplexity", "longppl") else level / 100)
        named = {study.suite.length_name(length): score for length, score in curve.items()}
        # As in RULER, a fixed score must be exceeded.
        fails = lt if task in ("perplexity", "longppl", "divergence") else gt if threshold.relative else ge
        yield [*names, Number(level, ".2f"), *_judge(named, partial(fails, level))]


def _judge(curve: Mapping[str, Score], fails: Callable[[float], bool]) -> tuple[str, str, str]:
    """The effective length, its range and a remark. `curve` is by rising length."""
    known: dict[str, Score] = {}
    for length, score in curve.items():
        if not score.result.n:
            break
        known[length] = score
    incomplete = [length for length, score in curve.items() if score.result.incomplete]
    remarks = [f"incomplete at {', '.join(incomplete)}"] if incomplete else []
    if not known:
        return "unknown", "", remarks[0]

    passed = {length: not fails(score.result.score) for length, score in known.items()}
    ends = []
    if all(score.interval for score in known.values()):
        for rule in (any, all):
            ends.append(_reach({n: not rule(map(fails, score.interval or ())) for n, score in known.items()}))
    if again := [length for length in dropwhile(passed.__getitem__, passed) if passed[length]]:
        remarks.append(f"holds again at {', '.join(again)}")
    if len({frozenset(score.result.tasks or ()) for score in known.values()}) > 1:
        remarks.append("the lengths hold different tasks")
    return _reach(passed), " to ".join(dict.fromkeys(ends)), "; ".join(remarks)


def _reach(passed: Mapping[str, bool]) -> str:
    reached = None
    for length, holds in passed.items():
        if not holds:
            return reached or f"under {length}"
        reached = length
    return f"{reached} or more"
