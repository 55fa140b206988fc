"""M4LE (Kwan et al., 2024), by the protocol of the authors' scripts."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import fmean, linear_regression
from typing import Any

from evalsuite.data.files import File
from evalsuite.data.rows import Row, check_unique_ids, read_rows
from evalsuite.errors import SuiteError
from evalsuite.metrics import matching, rouge
from evalsuite.metrics.bleu import corpus_bleu
from evalsuite.metrics.words import overlap_f1, spaced
from evalsuite.model import Model
from evalsuite.options import Options
from evalsuite.prompts import Prompt, Prompter
from evalsuite.results import OVERALL, Result, aggregate, cell, group_by, mean_score, over_lengths, shares
from evalsuite.samples import Question, Record, text_hash
from evalsuite.store import RunFolder
from evalsuite.suites import m4le_download
from evalsuite.suites.base import PROMPT_OPTIONS, Benchmark
from evalsuite.suites.m4le_tasks import STEMS, TASKS, scorer_stem, split_input
from evalsuite.workload import Workload

log = logging.getLogger(__name__)

_REFERENCE_BUCKET = 1000
_UNEVEN_BUCKETS = (
    "The buckets hold different tasks, so an aggregate cannot be compared across them, and its slope takes "
    "only the tasks that are in all of them. The paper's buckets are --lengths 1k,2k,4k,6k,8k."
)


def _id_f1(comma: str) -> Callable[[str, str], float]:
    def ids(text: str) -> list[str]:
        return list({part.strip() for part in text.split(comma)})

    return lambda output, reference: overlap_f1(ids(output), ids(reference))


def _rouge_recall(output: str, reference: str) -> float:
    # For English the scorer imports `rouge`, but in the authors' environment rouge_chinese overwrites it.
    return rouge.whole_text_rouge_l(output, reference).recall


_METRICS: dict[str, Callable[[str, str], float]] = {
    "exact": matching.exact,
    "contains": matching.contains,
    "id-f1": _id_f1(","),
    "id-f1-zh": _id_f1("，"),
    "rouge-l-recall": _rouge_recall,
    "rouge-l-recall-zh": lambda output, reference: _rouge_recall(spaced(output), spaced(reference)),
}


class M4LE(Benchmark):
    name = "m4le"
    known_tasks = tuple(TASKS)
    accepts = PROMPT_OPTIONS | {"data", "data_revision", "lengths", "max_length", "reference"}
    k = 1000

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._commit: str | None = None
        self._unanswered: Counter[tuple[str, int]] = Counter()

    def download(self) -> dict[str, File]:
        files, self._commit = m4le_download.download(
            self.tasks, self.options.data_revision or m4le_download.REVISION
        )
        return files

    def read(self) -> None:
        files = self.find_files(self.options.data, STEMS) if self.options.data else self.download()
        self._prompts: list[Prompt] = []
        self._hashes: dict[str, str] = {}
        buckets: set[int] = set()
        for task, file in files.items():
            rows = read_rows(file, [["instruction"], ["input"], ["answers"], ["length_bucket"]])
            check_unique_ids(rows)
            self._hashes[task] = text_hash("".join(text_hash(_text(row)) for row in rows))
            for bucket, in_bucket in sorted(group_by(rows, lambda row: row.integer("length_bucket")).items()):
                buckets.add(bucket)
                if bucket in self.lengths or not self.lengths:
                    self._prompts += [_prompt(task, row) for row in in_bucket[: self.options.limit]]
        if missing := [length for length in self.lengths if length not in buckets]:
            raise SuiteError(
                f"the data has no bucket {missing[0]}; it has {', '.join(map(str, sorted(buckets)))}"
            )
        if self.options.reference:
            for task in files:
                self._reference_score(task)

    def build(self, model: Model) -> Workload:
        prompter = Prompter(model, self.options, chat_format="none")

        def ask(prompt: Prompt) -> Question:
            record, stop_rule = prompt.record, TASKS[prompt.record.task].stop_rule
            budget = _bucket(record)  # the authors allow as many output tokens as the bucket has words
            return prompter.question(
                record, prompt.text, budget, question=prompt.question, stop_when=stop_rule
            )

        protocol = prompter.protocol | {"data_revision": self._commit, "data_hashes": self._hashes}
        return self.workload(self.in_context(self._prompts, model), ask, protocol)

    def scored_part(self, record: Record) -> str:
        return TASKS[record.task].scored_part(record.pred or "")

    def score(self, record: Record) -> float:
        task = TASKS[record.task]
        if task.metric.startswith("bleu"):
            return _bleu([record])
        answers = record.answers[:1] if task.gold_end or task.metric.startswith("id-f1") else record.answers
        if task.metric.startswith("rouge") and any(map(str.isspace, answers)):
            return 0.0  # the official scorer gives up on the whole row
        if task.gold_end:
            answers = [answers[0].partition(task.gold_end)[0]]
        output = self.scored_part(record)
        return 100 * max(_METRICS[task.metric](output, answer) for answer in answers)

    def summarize(self, records: Sequence[Record]) -> list[Result]:
        by_task = group_by(records, lambda record: record.task)
        cells = self._bucket_results(records)
        results = []
        for task, buckets in group_by(cells, lambda row: row.task).items():
            details = {"metric": TASKS[task].metric} | shares(by_task[task]) | _slopes(buckets)
            results += _over_buckets(buckets, details)
        groups = {
            f"{trait}:{name}": members
            for trait in ("ability", "type", "language")
            for name, members in _tasks_by(trait).items()
        }
        for name, members in (groups | {OVERALL: list(TASKS)}).items():
            if buckets := self._aggregate(name, members, cells):
                # Tasks that come and go between buckets would pass for an effect of length.
                everywhere = [task for task in members if all(task in (row.tasks or ()) for row in buckets)]
                if any(len(row.tasks or ()) > len(everywhere) for row in buckets):
                    log.warning(_UNEVEN_BUCKETS)
                results += _over_buckets(buckets, _slopes(self._aggregate(name, everywhere, cells)))
        return list(map(self._with_unanswered, results))

    def _with_unanswered(self, row: Result) -> Result:
        tasks = row.tasks or [row.task]
        missing = (
            n for (task, at), n in self._unanswered.items() if task in tasks and row.length in (None, at)
        )
        return replace(row, details=row.details | {"unanswered": count}) if (count := sum(missing)) else row

    def _bucket_results(self, records: Sequence[Record]) -> list[Result]:
        results = []
        cells = group_by(records, lambda record: (record.task, _bucket(record)))
        for task, bucket in sorted(cells, key=lambda key: (self.known_tasks.index(key[0]), key[1])):
            group, metric = cells[task, bucket], TASKS[task].metric
            score = _bleu(group) if metric.startswith("bleu") else mean_score(group)
            details: dict[str, Any] = {"metric": metric}
            if self.options.reference:
                details["normalized"] = normalize(score, self._reference_score(task))
            results.append(cell(group, bucket, score, **details))
        return results

    def _aggregate(self, name: str, members: list[str], tasks: list[Result]) -> list[Result]:
        rows = sorted(aggregate(name, [members], tasks), key=_bucket)
        if not self.options.reference:
            return rows
        normalized = aggregate(
            name, [members], [replace(row, score=row.details["normalized"]) for row in tasks]
        )
        by_bucket = {row.length: row.score for row in normalized}
        return [replace(row, details={"normalized": by_bucket[row.length]}) for row in rows]

    def _reference_score(self, task: str) -> float:
        if task not in self._reference:
            raise SuiteError(
                f"the reference {self.options.reference} has no score for {task} in the 1k bucket. "
                "Run it there, or leave the task out with --tasks"
            )
        return self._reference[task]

    @cached_property
    def _reference(self) -> dict[str, float]:
        path, plain = self.options.reference or "", M4LE(Options())
        folder = RunFolder(path)
        if folder.exists and folder.manifest()["suite"] != self.name:
            raise SuiteError(f"the reference {path} is not a run of {self.name}")
        records = folder.planned_records() if folder.exists else plain.read_predictions(path)
        if any(record.error and record.length == _REFERENCE_BUCKET for record in records):
            raise SuiteError(f"samples of the reference {path} failed or have not run; run its command again")
        if len({record.arm for record in records}) > 1:
            raise SuiteError(f"the reference {path} holds several models or methods; export it, and name one")
        log.warning("Normalised scores are s / (s + the reference's s at 1k). That formula is unconfirmed.")
        scored = [plain.scored(record) for record in records if record.length == _REFERENCE_BUCKET]
        return {row.task: row.score for row in plain._bucket_results(scored)}

    def read_predictions(self, path: str) -> list[Record]:
        records = []
        found = self.prediction_rows(path, STEMS, ["gen_resp"], [["answers"], ["length_bucket"]])
        for task, rows in found.items():
            if unanswered := [row for row in rows if not row.has("gen_resp")]:
                if len(unanswered) == len(rows):
                    raise rows[0].error("no row has 'gen_resp', the model's output")
                log.warning(
                    "%s: %d of %d rows have no gen_resp, and are left out.", task, len(unanswered), len(rows)
                )
                self._unanswered.update((task, row.integer("length_bucket")) for row in unanswered)
            records += [
                replace(_record(task, row), pred=row.text("gen_resp")) for row in rows if row.has("gen_resp")
            ]
        return records

    def export(self, records: Sequence[Record], name: str) -> dict[Path, list[dict[str, Any]]]:
        return {
            Path("outputs", name, f"{scorer_stem(task)}.jsonl"): [
                {"_id": r.id, "answers": r.answers, "length_bucket": r.length, "gen_resp": r.pred}
                for r in group
            ]
            for task, group in group_by(records, lambda record: record.task).items()
        }


def normalize(score: float, reference: float) -> float:
    """50 is level with the reference, also where both are 0."""
    return 100 * score / (score + reference) if score + reference else 50.0


def slope(scores: Sequence[float]) -> float | None:
    """The least-squares change per bucket: against each bucket's rank, not its length."""
    return linear_regression(range(len(scores)), scores).slope if len(scores) > 1 else None


def _tasks_by(trait: str) -> dict[str, list[str]]:
    return group_by(TASKS, lambda task: getattr(TASKS[task], trait))


def _slopes(rows: Sequence[Result]) -> dict[str, Any]:
    slopes = {"slope": slope([row.score for row in rows])}
    if rows and "normalized" in rows[0].details:
        slopes["normalized_slope"] = slope([row.details["normalized"] for row in rows])
    return slopes


def _over_buckets(rows: Sequence[Result], details: dict[str, Any]) -> list[Result]:
    if "normalized" in rows[0].details:
        details = details | {"normalized": fmean(row.details["normalized"] for row in rows)}
    return over_lengths(rows, **details)


def _text(row: Row) -> str:
    return f"{row.text('instruction')}\n{row.text('input')}"


def _prompt(task: str, row: Row) -> Prompt:
    opening, context, question = split_input(row.text("input"))
    around = (f"{row.text('instruction')}\n{opening}", question)
    query = opening.rstrip().rpartition("\n")[2]
    return Prompt(_record(task, row), context, around, query, asks_first=bool(opening))


def _record(task: str, row: Row) -> Record:
    if not (bucket := row.integer("length_bucket")):
        raise row.error("'length_bucket' must be above 0")
    return Record(task=task, id=row.id, length=bucket, answers=row.texts("answers"))


def _bucket(item: Record | Result) -> int:
    return int(item.length or 0)


def _bleu(records: Sequence[Record]) -> float:
    task = TASKS[records[0].task]
    pairs = ((task.scored_part(draw.pred or ""), draw.answers) for r in records for draw in r.each_draw)
    return 100 * corpus_bleu(pairs, chinese=task.metric == "bleu-zh")
