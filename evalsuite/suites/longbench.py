"""LongBench and LongBench-E (Bai et al., 2024), by the protocol of the authors' scripts."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from evalsuite.data.downloads import hub_file
from evalsuite.data.files import File, list_files, stem
from evalsuite.data.rows import Row, check_unique_ids, read_rows
from evalsuite.metrics.matching import class_match, code_line, number_share
from evalsuite.metrics.named import METRICS
from evalsuite.model import Model
from evalsuite.prompts import Prompt, Prompter, Template
from evalsuite.results import OVERALL, Result, aggregate, cell, group_by, mean_score
from evalsuite.samples import Length, Question, Record
from evalsuite.suites.base import PROMPT_OPTIONS, Benchmark, first_of_each
from evalsuite.suites.longbench_tasks import TASKS
from evalsuite.suites.longbench_templates import TEMPLATES, official_file
from evalsuite.workload import Workload

log = logging.getLogger(__name__)

DATASET, REVISION = "zai-org/LongBench", "5e628be450b7e67fb7ae6e201bd6d8f7056f7672"
SHA256 = "cb45b11a4133c6bc1d6a44b0f8e701335ff1e543195db1103472e575857f7f64"
_PAPER_MAX_LENGTH, _ROOM_FOR_OUTPUT = 31_500, 500
_PARAGRAPH = re.compile(r"(?:Paragraph |段落)(\d+)")


class LongBench(Benchmark):
    name = "longbench"
    known_tasks = tuple(TASKS)
    accepts = PROMPT_OPTIONS | {"data", "prompts", "max_length", "code_sim", "rouge"}
    file_suffix: ClassVar[str] = ""
    prediction_folder: ClassVar[str] = "pred"

    @property
    def scoring(self) -> dict[str, Any]:
        return {"code_sim": self.options.code_sim or "difflib", "rouge": self.options.rouge or "official"}

    def download(self) -> dict[str, File]:
        files = {stem(file): file for file in list_files([str(self._archive())])}
        return {task: files[task + self.file_suffix] for task in self.tasks}

    def stage(self) -> list[str]:
        return [str(self._archive()), str(official_file())]

    def _archive(self) -> Path:
        return hub_file(DATASET, REVISION, "data.zip", SHA256)

    def read(self) -> None:
        # The authors' zip holds the files of both suites.
        stems: dict[str, str | None] = {task + self.file_suffix: task for task in self.known_tasks}
        stems |= {task + end: None for task in TASKS for end in ("", "_e") if task + end not in stems}
        files = self.find_files(self.options.data, stems) if self.options.data else self.download()
        self._templates = TEMPLATES.load(self.options.prompts, files, may_fall_back=bool(self.options.data))
        self._prompts: list[Prompt] = []
        for task, file in files.items():
            template = Template(self._templates.texts[task], f"the {task} template")
            rows = read_rows(file, [[name] for name in (*template.fields, "answers")])
            check_unique_ids(rows)
            prompts = (template.prompt(self._record(task, row), row.text) for row in rows)
            self._prompts += first_of_each(prompts, self.options.limit)

    def _record(self, task: str, row: Row) -> Record:
        answers, metric = row.texts("answers"), TASKS[task].metric
        if metric == "paragraph" and not all(map(_PARAGRAPH.search, answers)):
            raise row.error(f"an answer of {task} should name a paragraph by its number, not {answers}")
        words = row.integer("length") if self.bins else row.integer_if_any("length")
        classes = row.texts("all_classes") if metric == "class" else None
        return Record(
            task=task, id=row.id, length=self._bin(words), answers=answers, all_classes=classes, words=words
        )

    def _bin(self, words: int | None) -> Length:
        return self.bins[min((words or 0) // 4000, 2)] if self.bins else None

    def build(self, model: Model) -> Workload:
        prompter = Prompter(
            model, self.options, max_length=max(_PAPER_MAX_LENGTH, model.window - _ROOM_FOR_OUTPUT)
        )

        def ask(prompt: Prompt) -> Question:
            record, task = prompt.record, TASKS[prompt.record.task]
            question = prompter.question(
                record,
                prompt.text,
                task.budget,
                question=prompt.question,
                wrapped=task.wrapped,
                stop_when=task.stop_rule,
            )
            # A server takes no stop ids. Only the first line of its output is scored in any case.
            stops = record.task == "samsum" and not model.tokenizer.is_served
            return _stop_at_newline(question, model) if stops else question

        prompts = self.in_context(self._prompts, model)
        return self.workload(prompts, ask, {"templates": self._templates.label} | prompter.protocol)

    def _metric(self, task: str) -> str:
        metric = TASKS[task].metric.replace("difflib", self.scoring["code_sim"])
        return metric.replace("rouge-l", "rouge-score") if self.options.rouge == "rouge-score" else metric

    def score(self, record: Record) -> float:
        output, metric = record.pred or "", self._metric(record.task)
        if TASKS[record.task].first_line_only:
            output = output.lstrip("\n").partition("\n")[0]

        def against(answer: str) -> float:
            if metric == "class":
                return class_match(output, answer, record.all_classes or ())
            if metric == "paragraph":
                return number_share(output, _PARAGRAPH.findall(answer)[0])
            return METRICS[metric](output, answer)

        return 100 * max(map(against, record.answers))

    def summarize(self, records: Sequence[Record]) -> list[Result]:
        by_task = group_by(records, lambda record: record.task)
        results = []
        for task in (task for task in self.known_tasks if task in by_task):
            parts = {None: by_task[task]} | {
                bin: [r for r in by_task[task] if r.length == bin] for bin in self.bins
            }
            results += [
                cell(group, bin, mean_score(group), metric=self._metric(task))
                for bin, group in parts.items()
                if group
            ]
            if TASKS[task].category == "code":
                _warn_of_blank_lines(by_task[task])
        return results + self.aggregates(results)

    def aggregates(self, results: Sequence[Result]) -> list[Result]:
        """Overall and each language are means of category means, as in the paper."""
        categories = group_by(self.known_tasks, lambda task: TASKS[task].category)
        rows = [
            row
            for name, tasks in categories.items()
            for row in aggregate(f"category:{name}", [tasks], results)
        ]
        for language in sorted({TASKS[row.task].language for row in results} - {"code"}):
            groups = [
                [t for t in tasks if TASKS[t].language in (language, "code")] for tasks in categories.values()
            ]
            rows += aggregate(f"language:{language}", groups, results)
        return rows + aggregate(OVERALL, list(categories.values()), results)

    def read_predictions(self, path: str) -> list[Record]:
        stems: dict[str, str | None] = {
            task + end: task for task in self.known_tasks for end in ("", self.file_suffix)
        }
        found = self.prediction_rows(path, stems | {"result": None}, ["pred"], [["answers"]])
        return [
            replace(record, pred=row.text("pred"))
            for task, rows in found.items()
            for record, row in zip(self.records_of(task, rows), rows, strict=True)
        ]

    def records_of(self, task: str, rows: Sequence[Row]) -> list[Record]:
        # The official script appends, so running it twice doubles a file.
        if len(rows) != (size := TASKS[task].rows_in_e if self.bins else TASKS[task].rows):
            log.warning("%s has %d rows, and the benchmark has %d.", task, len(rows), size)
        return [self._record(task, row) for row in rows]

    def export(self, records: Sequence[Record], name: str) -> dict[Path, list[dict[str, Any]]]:
        return {
            Path(self.prediction_folder, name, f"{task}.jsonl"): [
                {
                    "pred": r.pred,
                    "answers": r.answers,
                    "all_classes": r.all_classes,
                    "length": r.words,
                    "_id": r.id,
                }
                for r in group
            ]
            for task, group in group_by(records, lambda record: record.task).items()
        }


class LongBenchE(LongBench):
    """Rows are binned by their `length` field, which counts words."""

    name = "longbench-e"
    known_tasks = tuple(name for name, task in TASKS.items() if task.rows_in_e)
    file_suffix = "_e"
    prediction_folder = "pred_e"
    bins = ("0-4k", "4-8k", "8k+")


def _stop_at_newline(question: Question, model: Model) -> Question:
    """For samsum the authors stop only at EOS and the newline, and ask for at least one token."""
    newline = model.tokenizer.encode("\n", special_tokens=False)[-1]
    stop_ids = tuple(id for id in (model.tokenizer.eos_id, newline) if id is not None)
    return replace(question, decoding=replace(question.decoding, stop_ids=stop_ids, min_new_tokens=1))


def _warn_of_blank_lines(records: Sequence[Record]) -> None:
    if blank := sum(code_line(record.pred or "").isspace() for record in records):
        log.warning(
            "%s: in %d of %d outputs the scored line is only white space, as the official scorer takes it.",
            *(records[0].task, blank, len(records)),
        )
