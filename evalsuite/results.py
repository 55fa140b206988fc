"""Scores of tasks and of groups of tasks, made from records."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from math import nan
from statistics import fmean
from typing import Any, TypeVar

from evalsuite.samples import NOT_RUN, SKIPPED, Arm, Cell, Length, Record

_Key = TypeVar("_Key", bound=Hashable)
_Item = TypeVar("_Item")

OVERALL = "overall"
_TASKS_NAMED = 5


@dataclass(frozen=True, kw_only=True)
class Result:
    model: str = ""
    scaling: str = ""
    context: str | None = None
    suite: str = ""
    task: str
    length: Length = None
    n: int
    score: float  # NaN where every sample failed or is missing
    # Only for an aggregate: the tasks in it, and whether the benchmark defines it over more.
    tasks: list[str] | None = None
    partial: bool | None = None
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def arm(self) -> Arm:
        return Arm(self.model, self.scaling, self.context)

    @property
    def incomplete(self) -> bool:
        return any(map(self.details.get, ("failed", "missing", "unanswered")))

    def includes(self, cell: Cell) -> bool:
        task, length = cell
        return (task in (self.tasks or [self.task]) or self.task == OVERALL) and self.length in (None, length)

    @property
    def why_empty(self) -> str:
        """What is shown in place of the score, where `n` is 0."""
        return "failed" if self.details.get("failed") else "missing"

    def as_json(self) -> dict[str, Any]:
        values = asdict(self)
        del values["details"]
        shown = {key: value for key, value in values.items() if value is not None or key == "length"}
        return shown | ({} if self.n else {"score": None}) | self.details


def group_by(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def mean_score(records: Sequence[Record]) -> float:
    return fmean(record.score or 0.0 for record in records)


def cell(records: Sequence[Record], length: Length, score: float, **details: Any) -> Result:
    """The result of one task's records."""
    return Result(
        task=records[0].task, length=length, n=len(records), score=score, details=details | shares(records)
    )


def shares(records: Sequence[Record]) -> dict[str, float]:
    """How often something happened that can explain a score, where the records tell."""
    if any(record.prompt_tokens is None for record in records):
        return {}
    found = {"past_window_share": fmean(bool(record.past_window) for record in records)}
    if generated := [draw for record in records for draw in record.each_draw if draw.stop_reason]:
        found["cut_share"] = fmean(bool(record.cut_tokens) for record in generated)
        found["output_cap_share"] = fmean(record.stop_reason == "length" for record in generated)
        found["unfinished_thought_share"] = fmean(bool(record.unfinished_thought) for record in generated)
    return found


def with_failures(results: Sequence[Result], failed: Sequence[Record]) -> list[Result]:
    """Counts the samples that have no score into their results, and adds the cells that have no others."""
    kinds = {NOT_RUN: "missing", SKIPPED: "skipped"}
    counts = Counter((r.task, r.length, kinds.get(r.error or "", "failed")) for r in failed)
    present = {(row.task, row.length) for row in results}
    cells = dict.fromkeys(
        (task, at) for task, length, kind in counts if kind != "skipped" for at in (length, None)
    )
    lost = [Result(task=task, length=at, n=0, score=nan) for task, at in cells if (task, at) not in present]

    def marked(row: Result) -> Result:
        counted: Counter[str] = Counter()
        for (task, length, kind), count in counts.items():
            if row.includes((task, length)):
                counted[kind] += count
        return replace(row, details=row.details | counted) if counted else row

    return [marked(row) for row in (*results, *lost)]


def describe_missing(records: Sequence[Record]) -> str | None:
    """Of one arm: how many of its samples have not run, and of which tasks."""
    counts = Counter(record.task for record in records if record.error == NOT_RUN)
    if not counts:
        return None
    tasks = [f"{count:,} of {task}" for task, count in counts.most_common(_TASKS_NAMED)]
    tasks += [f"and more of {len(counts) - _TASKS_NAMED} other tasks"] * (len(counts) > _TASKS_NAMED)
    return (
        f"{counts.total():,} of {len(records):,} samples have not run ({', '.join(tasks)}). "
        "Run the folder's command again, or its other shards."
    )


def aggregate(name: str, groups: Sequence[Collection[str]], results: Sequence[Result]) -> list[Result]:
    """For each length, the mean over `groups` of the mean over each group's tasks."""
    members = {task for group in groups for task in group}
    aggregates = []
    for length, rows in group_by(
        (row for row in results if row.task in members), lambda row: row.length
    ).items():
        scores = ([row.score for row in rows if row.task in group] for group in groups)
        aggregates.append(
            Result(
                task=name,
                length=length,
                n=sum(row.n for row in rows),
                score=fmean(fmean(values) for values in scores if values),
                tasks=[row.task for row in rows],
                partial=len(rows) < len(members),
            )
        )
    return aggregates


def over_lengths(rows: Sequence[Result], bins: Sequence[str] = (), /, **details: Any) -> list[Result]:
    """The mean of one task's or aggregate's results at each length, and then those in order."""
    scores, first = [row.score for row in rows], rows[0]
    whole = replace(first, length=None, n=sum(row.n for row in rows), score=fmean(scores), details=details)
    if first.tasks is not None:
        tasks = list(dict.fromkeys(task for row in rows for task in row.tasks or ()))
        whole = replace(whole, tasks=tasks, partial=any(row.partial for row in rows))
    at_lengths = (row for row in rows if row.length)
    return [
        whole,
        *sorted(at_lengths, key=lambda row: bins.index(row.length) if bins else int(row.length or 0)),
    ]


def breakdown(
    records: Sequence[Record],
    tasks: Sequence[str],
    metric: Callable[[str], str],
    in_order: Callable[[Iterable[Length]], list[Length]],
    mean: Callable[[Sequence[Record]], float] = mean_score,
) -> list[Result]:
    """Means over samples, whole and at each length: of each task, each value of a trait, and all."""

    def parts(group: Sequence[Record]) -> list[tuple[Length, Sequence[Record]]]:
        by_length = group_by((record for record in group if record.length), lambda record: record.length)
        return [(None, group), *((length, by_length[length]) for length in in_order(by_length))]

    by_task = group_by(records, lambda record: record.task)
    results = [
        cell(group, length, mean(group), metric=metric(task))
        for task in tasks
        if task in by_task
        for length, group in parts(by_task[task])
    ]
    groups = defaultdict(list)
    for record in records:
        for trait, value in (record.traits or {}).items():
            groups[f"{trait}:{value}"].append(record)
    for name, members in (*sorted(groups.items()), (OVERALL, records)):
        for length, group in parts(members):
            present = {record.task for record in group}
            results.append(
                Result(
                    task=name,
                    length=length,
                    n=len(group),
                    score=mean(group),
                    tasks=[task for task in tasks if task in present],
                    partial=name == OVERALL and len(by_task) < len(tasks),
                )
            )
    return results


def departures(settings: Mapping[str, Any], results: Sequence[Result]) -> list[str]:
    """A sentence for each thing that took the place of the benchmark's own."""
    found = []
    for protocol in (settings.get("protocol", {}), *settings.get("contexts", {}).values()):
        if protocol.get("templates", "official") != "official":
            found.append(f"Templates: {protocol['templates']}.")
        found += [f"For {name}: {other}." for name, other in protocol.get("stand_ins", {}).items()]
    found += [f"Embedder: {row.details['embedder']}." for row in results if "embedder" in row.details]
    return list(dict.fromkeys(found))
