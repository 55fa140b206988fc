"""Prints results: tables for people, and with --json one object on stdout."""

import logging
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from evalsuite.cache_costs import DENSITY_NOTE, costs_of_result, in_binary_units, mean_costs
from evalsuite.draws import describe_sampling
from evalsuite.results import OVERALL, Result, departures, group_by, shares
from evalsuite.samples import Record
from evalsuite.suites.base import Suite
from evalsuite.suites.longppl import describe_longppl
from evalsuite.suites.ruler.curve import RELATIVE_THRESHOLD, THRESHOLD
from evalsuite.terminal import console

log = logging.getLogger(__name__)

_SHARE_PHRASES = {
    "cut_share": "were cut",
    "past_window_share": "passed the window",
    "output_cap_share": "hit the output cap",
    "unfinished_thought_share": "never ended their thought",
}


_TITLES = {
    "perplexity": "perplexity (lower is better)",
    "longppl": "LongPPL (lower is better)",
    "passkey": "passkey (% found)",
    "divergence": "mean KL (lower is better)",
}
_OF_SPARSE_ATTENTION = {"density": "density", "seconds": "seconds", "selection_seconds": "of them choosing"}
_OF_A_DIVERGENCE: dict[str, Callable[[Result | None], str]] = {
    "99th percentile": lambda row: _figure(row, lambda row: row.details["p99"], 4),
    "top-1 agreement (%)": lambda row: _figure(row, lambda row: 100 * row.details["top1_agreement"]),
}


def print_results(
    suite: Suite,
    records: Sequence[Record],
    manifest: Mapping[str, Any],
    as_json: bool,
    out: Console | None = None,
) -> dict[str, Any]:
    """Prints the tables, by default to stderr if `as_json`, and returns the object for --json."""
    results = suite.results(records)
    by_arm = group_by(records, lambda record: record.arm)
    compressed = any(record.boundary is not None for record in records)
    for arm, outputs in by_arm.items():
        warn_of_empty_outputs(outputs, ", ".join(filter(None, [arm.model, arm.method])), suite.template_note)
    out = out or console(sys.stderr if as_json else sys.stdout)
    models = manifest.get("models", {})
    for model, model_rows in group_by(results, lambda row: row.model).items():
        settings = models.get(model, {})
        out.print(f"\n{model} on {suite.name}", style="bold")
        _print_model(out, model_rows, settings.get("window"), suite)
        for sentence in describe_longppl(settings, model_rows):
            out.print(sentence)
        if found := departures(settings, model_rows):
            out.print(f"{' '.join(found)} Not comparable with published scores.")
        if sampling := describe_sampling(settings, (record for record in records if record.model == model)):
            out.print(sampling)
        if suite.scoring:
            out.print(
                "Scoring: " + ", ".join(f"{name} {value}" for name, value in suite.scoring.items()) + "."
            )
        if compressed:
            _print_costs(out, {arm.method: group for arm, group in by_arm.items() if arm.model == model})
        if suite.name != "quick":
            _print_shares(out, [record for record in records if record.model == model])
    rows = [
        row.as_json()
        | ({"comparable": False} if departures(models.get(row.model, {}), [row]) else {})
        | (costs_of_result(row, by_arm[row.arm]) if compressed else {})
        for row in results
    ]
    return {"results": rows, **manifest, "scoring": suite.scoring}


def warn_of_empty_outputs(records: Iterable[Record], whose: str, hint: str = "") -> None:
    """Of one model and method. Such a task's score speaks of the prompt or the file, not of the model."""
    answered = (draw for r in records if r.pred is not None and not r.error for draw in r.each_draw)
    by_task = group_by(answered, lambda record: record.task)
    if empty := [task for task, group in by_task.items() if not any((r.pred or "").strip() for r in group)]:
        log.warning("%s: every output of %s is empty.%s", whose, ", ".join(empty), hint and f" {hint}")


def _print_model(out: Console, results: Sequence[Result], window: int | None, suite: Suite) -> None:
    if all(row.length is None for row in results):
        out.print(_methods_across(results))
    elif suite.known_tasks and set(suite.known_tasks) <= _TITLES.keys():
        _print_generated_tasks(out, results, window, suite)
    else:
        out.print(_lengths_across(results, suite, lambda row: row.score, "slope"))
        if "normalized" in results[0].details:
            out.print(
                "Normalised against the reference at 1k, where 50 is level (the formula is unconfirmed)"
            )
            out.print(
                _lengths_across(results, suite, lambda row: row.details["normalized"], "normalized_slope")
            )
    curves = [row for row in results if "effective_length" in row.details]
    if curves and len({row.length for row in results if row.length}) > 1:
        _print_curves(out, curves)
    if any(row.partial for row in results):
        out.print("* partial: over fewer tasks than the benchmark defines for it.")
    if any(row.incomplete for row in results):
        out.print("? incomplete: samples that failed, have not run or have no output were left out.")
    if any(row.details.get("skipped") for row in results):
        out.print(
            "^ stopped by --settle, at a size of its own. For means that compare, see `longscore report`."
        )


def _print_curves(out: Console, curves: Sequence[Result]) -> None:
    names = ["mean", "weighted up", "weighted down", "effective length", "relative"]
    table = _table(["method"], names)
    for row in curves:
        details = row.details
        weighted = (f"{details[f'weighted_{way}']:.2f}" for way in ("increasing", "decreasing"))
        effective = details["effective_length"] + " (passes again later)" * details["passes_again"]
        cells = [row.arm.method, _figure(row), *weighted, effective, details["relative_effective_length"]]
        table.add_row(*cells)
    out.print(table)
    out.print(
        f"Effective length: before the mean first falls to {THRESHOLD} or less. "
        f"Relative: before it first falls under {RELATIVE_THRESHOLD:.0%} of the shortest length's."
    )


def _table(left: Sequence[str], right: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=False)
    for name in left:
        table.add_column(name, overflow="fold")
    for name in right:
        table.add_column(name, justify="right", overflow="fold")
    return table


def _figure(
    row: Result | None, value: Callable[[Result], float] = lambda row: row.score, digits: int = 2
) -> str:
    if row is None:
        return ""
    if not row.n:
        return row.why_empty
    marks = "*" * bool(row.partial) + "?" * row.incomplete + "^" * ("skipped" in row.details)
    return f"{marks}{value(row):,.{digits}f}"


def _counts(rows: Sequence[Result]) -> str:
    fewest, most = min(row.n for row in rows), max(row.n for row in rows)
    return f"{most:,}" if fewest == most else f"{fewest:,}-{most:,}"


def _add_row(table: Table, first: Result, previous: Result | None, cells: Sequence[str]) -> None:
    """A blank row parts the tasks from each kind of aggregate."""

    def kind(row: Result) -> str | None:
        return None if row.tasks is None else row.task.partition(":")[0]

    if previous and kind(previous) != kind(first):
        table.add_row()
    table.add_row(*cells, style="bold" if first.task == OVERALL else None)


def _in_task_order(results: Sequence[Result]) -> list[list[Result]]:
    by_task = group_by(results, lambda row: row.task).values()
    return sorted(by_task, key=lambda rows: (rows[0].tasks is not None, rows[0].task == OVERALL))


def _methods_across(results: Sequence[Result]) -> Table:
    methods = list(dict.fromkeys(row.arm.method for row in results))
    table = _table(["task", "metric"], ["n", *(method or "score" for method in methods)])
    previous = None
    for rows in _in_task_order(results):
        by_method = {row.arm.method: row for row in rows}
        figures = [_figure(by_method.get(method)) for method in methods]
        _add_row(
            table,
            rows[0],
            previous,
            [rows[0].task, rows[0].details.get("metric", ""), _counts(rows), *figures],
        )
        previous = rows[0]
    return table


def _lengths_across(
    results: Sequence[Result], suite: Suite, value: Callable[[Result], float], slope: str
) -> Table:
    lengths = [*suite.in_order({row.length for row in results if row.length}), None]
    several = len({row.arm for row in results}) > 1
    sloped = any(row.details.get(slope) is not None for row in results)
    names = ["n", *map(suite.length_name, lengths), *["slope"] * sloped]
    table, previous = _table(["task", *["method"] * several], names), None
    for of_task in _in_task_order(results):
        for index, (method, rows) in enumerate(group_by(of_task, lambda row: row.arm.method).items()):
            by_length = {row.length: row for row in rows}
            whole = by_length[None]
            cells = ["" if index else whole.task, *[method] * several, f"{whole.n:,}"]
            cells += [_figure(by_length.get(length), value) for length in lengths]
            if whole.details.get(slope) is not None:
                cells.append(f"{whole.details[slope]:+.2f}")
            _add_row(table, whole, previous, cells)
            previous = whole
    return table


def _print_generated_tasks(out: Console, results: Sequence[Result], window: int | None, suite: Suite) -> None:
    """One table of methods by lengths, with a block for each task."""
    at_lengths = [row for row in results if isinstance(row.length, int)]
    lengths = sorted({int(row.length or 0) for row in at_lengths})
    past = [length for length in lengths if window and length > window]
    table = _table(["", "method"], [suite.length_name(n) + " >" * (n in past) for n in lengths])
    by_depth = any(row.suite == "passkey" for row in results)
    for block, (task, of_task) in enumerate(group_by(at_lengths, lambda row: row.task).items()):
        if block:
            table.add_row()
        title, digits = _TITLES[task], 4 if task == "divergence" else 2
        for index, (method, rows) in enumerate(group_by(of_task, lambda row: row.arm.method).items()):
            cells = {row.length: row for row in rows}
            table.add_row(
                "" if index else title, method, *(_figure(cells.get(n), digits=digits) for n in lengths)
            )
            for name, detail in _OF_A_DIVERGENCE.items() if task == "divergence" else ():
                table.add_row("", f"  {name}", *(detail(cells.get(n)) for n in lengths), style="dim")
            for depth in sorted(
                {d for row in rows if by_depth for d in row.details.get("by_depth", ())}, key=float
            ):
                scores = (
                    cells[n].details.get("by_depth", {}).get(depth) if n in cells else None for n in lengths
                )
                figures = ("" if score is None else f"{score:.2f}" for score in scores)
                table.add_row("", f"  depth {float(depth):.0%}", *figures, style="dim")
        counts = group_by(of_task, lambda row: row.length)
        table.add_row(
            "", "(samples)", *(_counts(counts[n]) if n in counts else "" for n in lengths), style="dim"
        )
    out.print(table)
    if past:
        out.print(f"> past the model's window of {window:,} tokens.")


def _print_costs(out: Console, by_method: Mapping[str, Sequence[Record]]) -> None:
    costs = {method: found for method, records in by_method.items() if (found := mean_costs(records))}
    selects = any(record.selects for records in by_method.values() for record in records)
    sparse = _OF_SPARSE_ATTENTION if selects else {}
    table = _table(["cost, mean of the samples"], ["kept", "peak", "entries read", *sparse.values()])
    for method, each in costs.items():
        kept = "~" * each["kept_is_nominal"] + in_binary_units(each["kept_bytes"])
        figures = (f"{each[name]:,.3f}" if name in each else "unknown" for name in sparse)
        peak = in_binary_units(each["peak_bytes"])
        table.add_row(method, kept, peak, f"{each['entries_read']:,.0f}", *figures)
    if costs:
        out.print(table)
    if costs and selects:
        out.print(DENSITY_NOTE)
    if any(each["kept_is_nominal"] for each in costs.values()):
        out.print("~ nominal: what the codec would store. The cache itself holds the decoded values.")


def _print_shares(out: Console, records: Sequence[Record]) -> None:
    for method, group in group_by(records, lambda record: record.arm.method).items():
        finished = [record for record in group if not record.error]
        found = shares(finished) if finished else {}
        if not found.get("unfinished_thought_share"):
            found.pop("unfinished_thought_share", None)
        if "cut_share" in found:
            counts = (f"{found[key]:.1%} {phrase}" for key, phrase in _SHARE_PHRASES.items() if key in found)
            out.print(f"{method}: of {len(finished):,} samples, {', '.join(counts)}.")
