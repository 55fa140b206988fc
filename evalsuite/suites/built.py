"""Runs the tasks that `python -m evalsuite build` wrote."""

import logging
import re
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean

from evalsuite.data.files import ROW_SUFFIXES, File, row_files, stem, suffix
from evalsuite.data.rows import Row, check_unique_ids, read_rows
from evalsuite.errors import SuiteError, choose
from evalsuite.metrics.bleu import corpus_bleu
from evalsuite.metrics.matching import contains, exact
from evalsuite.metrics.rouge import whole_text_rouge_l
from evalsuite.metrics.words import overlap_f1, spaced
from evalsuite.model import Model
from evalsuite.options import Options
from evalsuite.prompts import Prompt, Prompter
from evalsuite.results import OVERALL, Result, aggregate, cell, group_by, mean_score, over_lengths, shares
from evalsuite.samples import Record, Sample, text_hash
from evalsuite.suites.base import (
    PROMPT_OPTIONS,
    Suite,
    at_lengths,
    first_of_each,
)
from evalsuite.workload import Workload

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
ABILITIES = ("explicit-single", "semantic-single", "explicit-multiple", "semantic-multiple", "global")


def output_budget(answer_tokens: int) -> int:
    return 2 * answer_tokens + 32


def _ids(text: str) -> list[str]:
    return list(set(re.findall("(?<![0-9A-Z])[A-F][0-9A-F]{5}(?![0-9A-Z])", text.upper())))


_METRICS: dict[str, Callable[[str, str], float]] = {
    "contains": lambda output, answer: fmean(contains(output, line) for line in answer.split("\n")),
    "label": lambda output, answer: exact(*(text.strip(" .。*\"'“”") for text in (output, answer))),
    "count": lambda output, answer: re.findall("(?<![0-9A-Za-z])[0-9]+", output)[:1] == [answer],
    "id-f1": lambda output, answer: overlap_f1(_ids(output), _ids(answer)),
    "rouge-l": lambda output, answer: whole_text_rouge_l(output, answer).f,
    "rouge-l-zh": lambda output, answer: whole_text_rouge_l(spaced(output), spaced(answer)).f,
    "bleu": lambda output, answer: corpus_bleu([(output, [answer])], chinese=False),
    "bleu-zh": lambda output, answer: corpus_bleu([(output, [answer])], chinese=True),
}


class Built(Suite):
    """Each file is a task, named by its stem."""

    name = "built"
    known_tasks = ()
    accepts = PROMPT_OPTIONS | {"data", "lengths", "max_length"}
    modes = ("likelihood",)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        # k is 1,000 in a file that counts words, and 1,024 in one that counts tokens.
        self.lengths = sorted({*self.lengths, *options.length_values(1000)})

    def _chosen_tasks(self) -> list[str]:
        return [name.lower() for name in self.options.tasks or ()]

    def read(self) -> None:
        if not self.options.data:
            raise SuiteError("--suite built needs --data: what `python -m evalsuite build` wrote")
        files = group_by(row_files(self.options.data), lambda file: stem(file).lower())
        self._prompts: list[Prompt] = []
        self._units: dict[str, str] = {}
        for task in [choose("task", name, files) for name in self.tasks] or files:
            if len(files[task]) > 1:
                raise SuiteError(f"both {files[task][0]} and {files[task][1]} hold the task {task}; keep one")
            rows = read_rows(files[task][0], [["format_version"]])
            prompts = [_prompt(task, row) for row in rows]
            check_unique_ids(rows, lambda row: f"{row.id} at {row.integer('length')}")
            self._units[task] = rows[0].one_of("unit", ("words", "tokens"))
            lengths = self.options.length_values(1000 if self._units[task] == "words" else 1024)
            if prompts[0].record.all_classes or not self.options.mode:
                self._prompts += first_of_each(at_lengths(prompts, lengths), self.options.limit)
            elif self.tasks:
                raise SuiteError(f"--mode likelihood needs a task that asks for a class, and {task} does not")
            else:
                log.warning("%s asks for no class, so --mode likelihood leaves it out.", task)
        if not self._prompts:
            raise SuiteError("--mode likelihood needs a task that asks for a class, and none does")

    def has_read(self, file: File) -> bool:
        return suffix(file) in ROW_SUFFIXES

    def build(self, model: Model) -> Workload:
        prompter = Prompter(model, self.options)

        def sample(prompt: Prompt) -> Sample:
            record, prefix = prompt.record, prompt.answer_prefix
            # With no chat template the cue opens a line, as it does in the example.
            cue, prefix = (prefix, "") if prompter.chat.name == "none" else ("", prefix)
            text, question = prompt.text + cue, prompt.question + cue
            if self.options.mode:
                endings = {name: name for name in record.all_classes or ()}
                return prompter.choice(record, text, endings, question=question, answer_prefix=prefix)
            longest = max(
                len(model.tokenizer.encode(answer, special_tokens=False)) for answer in record.answers
            )
            whole = partial(_is_whole, record)
            return prompter.question(
                record, text, output_budget(longest), question=question, answer_prefix=prefix, stop_when=whole
            )

        prompts = self.in_context(self._prompts, model)
        units = {"length_unit": " and ".join(sorted(set(self._units.values())))}
        return self.workload(prompts, sample, units | prompter.protocol)

    def scored_part(self, record: Record) -> str:
        """As many lines as the answer has: a base model goes on to make up the next example."""
        return "\n".join(_lines(record.pred or "")[: record.answers[0].count("\n") + 1])

    def score(self, record: Record) -> float:
        metric = _METRICS[_trait(record, "metric")]
        return 100.0 * max(metric(self.scored_part(record), answer) for answer in record.answers)

    def summarize(self, records: Sequence[Record]) -> list[Result]:
        by_task = group_by(sorted(records, key=_order), lambda record: record.task)
        results, cells = [], []
        for group in by_task.values():
            metric = _trait(group[0], "metric")
            by_length = group_by(group, lambda record: record.length).items()
            rows = [
                cell(some, length, self._cell_score(some, metric), metric=metric)
                for length, some in by_length
            ]
            results += over_lengths(rows, metric=metric, **shares(group))
            cells += rows
        abilities = group_by(by_task, lambda task: f"ability:{_trait(by_task[task][0], 'ability')}")
        # With one task for each ability, their rows would repeat the tasks'.
        groups = abilities if len(abilities) < len(by_task) else {}
        for name, tasks in (*groups.items(), (OVERALL, list(by_task))):
            results += over_lengths(aggregate(name, [tasks], cells))
        return results

    def _cell_score(self, records: Sequence[Record], metric: str) -> float:
        if not metric.startswith("bleu"):
            return mean_score(records)
        pairs = ((self.scored_part(draw), draw.answers) for record in records for draw in record.each_draw)
        return 100 * corpus_bleu(pairs, chinese=metric == "bleu-zh")


def _prompt(task: str, row: Row) -> Prompt:
    if not row.has("format_version"):
        raise row.error("it has no 'format_version', so `python -m evalsuite build` did not write it")
    if row.integer("format_version") != FORMAT_VERSION:
        raise row.error(f"it has format version {row.text('format_version')}, not {FORMAT_VERSION}")
    context, question = row.text("context"), row.text("question")
    try:
        pieces = [(context[start:end], end - start) for start, end in row.value("evidence")]
        depth = float(row.text("depth")) if row.has("depth") else None
    except (TypeError, ValueError) as error:
        raise row.error("'evidence' should list pairs of offsets, and 'depth' should be a number") from error
    if any(len(text) != size for text, size in pieces):
        raise row.error(
            "'evidence' points past the end of 'context', so the row was changed after it was built"
        )
    record = Record(
        task=task,
        id=row.id,
        length=row.integer("length"),
        answers=row.answers(),
        document=text_hash("".join(text for text, _ in pieces)),
        depth=depth,
        traits={"ability": row.one_of("ability", ABILITIES), "metric": row.one_of("metric", list(_METRICS))},
        all_classes=row.texts("choices") if row.has("choices") else None,
    )
    return Prompt(record, context, (row.text("opening"), question), answer_prefix=row.text("answer_prefix"))


def _trait(record: Record, name: str) -> str:
    value = (record.traits or {}).get(name, "")
    if value not in (ABILITIES if name == "ability" else _METRICS):
        raise SuiteError(f"{record.task} sample {record.id} has no known {name}; delete its line")
    return value


def _order(record: Record) -> tuple[str, int, int]:
    return record.task.rpartition("_")[0], ABILITIES.index(_trait(record, "ability")), int(record.length or 0)


def _is_whole(record: Record, output: str) -> bool:
    return len(_lines(output.rpartition("\n")[0])) > record.answers[0].count("\n")


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]
