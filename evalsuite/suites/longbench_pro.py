"""LongBench Pro (Chen et al., 2026), by the protocol of the authors' scripts."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from evalsuite.data.downloads import hub_file
from evalsuite.data.files import File
from evalsuite.data.rows import Row, check_unique_ids
from evalsuite.embedder import load_embedder
from evalsuite.errors import SuiteError
from evalsuite.metrics import lists
from evalsuite.metrics.named import METRICS
from evalsuite.model import Model
from evalsuite.options import parse_length
from evalsuite.prompts import Prompt, Prompter, cut_and_join
from evalsuite.results import Result, breakdown, group_by, mean_score
from evalsuite.samples import Record, text_hash
from evalsuite.suites.base import (
    PROMPT_OPTIONS,
    Benchmark,
    at_lengths,
    first_of_each,
)
from evalsuite.suites.longbench_pro_tasks import TASKS
from evalsuite.workload import Workload

DATASET, REVISION = "caskcsg/LongBench-Pro", "4996884deae51f5e5d23c88da9d857fc54e5fa15"
SHA256 = "92ff05f6088e212d06c5a731ab86000b69cee6a0900cbbd524a25851e3c30de0"
_OFFICIAL_EMBEDDER = "Qwen/Qwen3-Embedding-8B"
_MAX_LENGTH, _BUDGET, _THOUGHT_BUDGET = 120_000, 1024, 8192

_LINE_METRICS = {
    "ndcg": lists.ndcg,
    "pairwise": lists.pairwise_order,
    "accuracy": lists.first_line,
    "set-f1": lists.set_f1,
    "subem": lists.gold_share,
}
_TRAITS = {
    "contextual_requirement": ("Full", "Partial"),
    "difficulty": ("Easy", "Moderate", "Hard", "Extreme"),
    "language": ("English", "Chinese"),
}


class LongBenchPro(Benchmark):
    """A task is a secondary task, named by its number."""

    name = "longbench-pro"
    known_tasks = tuple(TASKS)
    accepts = PROMPT_OPTIONS | {"data", "lengths", "max_length", "embedder"}
    modes = ("cot",)

    @property
    def scoring(self) -> dict[str, Any]:
        return {"embedder": self.options.embedder} if self.options.embedder else {}

    def download(self) -> dict[str, File]:
        return {"data": hub_file(DATASET, REVISION, "longbench_pro.json", SHA256)}

    def read(self) -> None:
        field = "question_thinking" if self.options.mode else "question_nonthinking"
        rows = self.data_rows(["context", field, "answer"])
        check_unique_ids(rows, lambda row: row.text("id"))

        def prompt(row: Row) -> Prompt:
            context, question = row.text("context"), row.text(field)
            record = replace(_record(row), document=text_hash(context))
            return Prompt(record, context, ("", f"\n\n\n\n{question}"))

        prompts = at_lengths(self.of_chosen_tasks(rows, prompt), self.lengths)
        self._prompts = first_of_each(prompts, self.options.limit)
        if any(TASKS[prompt.record.task].metric == "summary" for prompt in self._prompts):
            self._embedder()

    def build(self, model: Model) -> Workload:
        prompter = Prompter(model, self.options, max_length=_MAX_LENGTH, cut=cut_and_join)
        budget = _THOUGHT_BUDGET if self.options.mode else _BUDGET
        return self.workload(
            self.in_context(self._prompts, model),
            lambda p: prompter.question(p.record, p.text.strip(), budget, question=p.question.rstrip()),
            prompter.protocol,
        )

    def _embedder(self) -> Any:
        if not self.options.embedder:
            raise SuiteError(
                f"t4.1 and t4.2 are scored with embeddings: add --embedder {_OFFICIAL_EMBEDDER} "
                "(the official one) or a smaller model, or leave them out with --tasks"
            )
        return load_embedder(self.options.embedder)

    def score(self, record: Record) -> float:
        output = record.pred or ""
        metric = TASKS[record.task].metric
        gold = list(map(_plain, record.answers))
        if not output.strip():
            return 0.0
        if metric == "summary":
            value = self._summary_score(
                _plain(output), gold, (record.traits or {}).get("language") == "chinese"
            )
        else:
            answer = output.rpartition("[Answer]" if "[Answer]" in output else "[答案]")[2]
            value = _LINE_METRICS[metric](list(map(_plain, answer.strip().split("\n"))), gold)
        return 100 * value if 0 <= value <= 1 else 0.0

    def _summary_score(self, output: str, gold: list[str], chinese: bool) -> float:
        embedder = self._embedder()
        rouge = METRICS["rouge-l-zh" if chinese else "rouge-l"]
        similarity = float(embedder.similarity(embedder.encode(gold), embedder.encode([output])).max())
        return (similarity + max(rouge(output, summary) for summary in gold)) / 2

    def summarize(self, records: Sequence[Record]) -> list[Result]:
        results = breakdown(
            records, self.known_tasks, lambda task: TASKS[task].metric, self.in_order, _mean_over_questions
        )
        if self.options.embedder == _OFFICIAL_EMBEDDER:
            return results
        return [
            replace(row, details=row.details | {"embedder": self.options.embedder})
            if any(TASKS[task].metric == "summary" for task in row.tasks or [row.task])
            else row
            for row in results
        ]

    def read_predictions(self, path: str) -> list[Record]:
        rows = self.rows_of_one_run(path, [["prediction"], ["answer"]])
        # The authors sample each question several times.
        repeats = len({row.integer("bon_idx") for row in rows if row.has("bon_idx")}) > 1

        def id_of(row: Row) -> str:
            return row.text("id") + (f"#{row.integer('bon_idx')}" if repeats and row.has("bon_idx") else "")

        check_unique_ids(rows, id_of)
        records = (replace(_record(row), id=id_of(row), pred=row.text("prediction")) for row in rows)
        return [record for record in records if record.task in self.tasks]

    def export(self, records: Sequence[Record], name: str) -> dict[Path, list[dict[str, Any]]]:
        rows = [
            {"id": r.id, "bon_idx": 1, "token_length": f"{int(r.length or 0) // 1024}k"}
            | {"primary_task": TASKS[r.task].primary_name, "secondary_task": TASKS[r.task].secondary_name}
            | {trait: (r.traits or {})[trait].title() for trait in _TRAITS}
            | {"answer": r.answers, "prediction": r.pred}
            for r in records
        ]
        return {Path("output", name, "predictions.jsonl"): rows}


def _record(row: Row) -> Record:
    task = (row.text("secondary_task").lower().split() or [""])[0]
    if task not in TASKS:
        raise row.error(f"'secondary_task' should open with a number from T1.1 to T11.2, not '{task}'")
    if not re.fullmatch("[1-9][0-9]{0,5}k", length := row.text("token_length").strip().lower()):
        raise row.error(f"'token_length' should be like 8k, not '{length}'")
    traits = {trait: row.one_of(trait, values).lower() for trait, values in _TRAITS.items()}
    return Record(
        task=task,
        id=row.text("id"),
        length=parse_length(length),
        answers=row.texts("answer"),
        traits=traits | {"primary": f"t{int(task[1:-2]):02}"},
    )


def _plain(text: str) -> str:
    return " ".join(text.lower().split())


def _mean_over_questions(records: Sequence[Record]) -> float:
    if not any("#" in record.id for record in records):
        return mean_score(records)
    return fmean(map(mean_score, group_by(records, lambda record: record.id.partition("#")[0]).values()))
