"""A user's own rows, with a template and a metric named on the command line."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from evalsuite.data.files import ROW_SUFFIXES, list_files, read_prose, stem, suffix
from evalsuite.data.rows import HUB_PREFIX, Row, check_unique_ids, read_hub_rows, read_rows
from evalsuite.data.tables import field_name
from evalsuite.errors import SuiteError, choose
from evalsuite.few_shot import with_examples, worked
from evalsuite.metrics.named import METRICS
from evalsuite.metrics.plugins import PLUGIN_METRICS
from evalsuite.model import Model
from evalsuite.options import Options, parse_fields, parse_length, unescape
from evalsuite.prompts import Prompt, Prompter, Template
from evalsuite.results import OVERALL, Result, aggregate, cell, group_by, mean_score
from evalsuite.samples import Record, Sample, text_hash
from evalsuite.suites.base import PROMPT_OPTIONS, Suite, first_of_each
from evalsuite.workload import Workload

_OUTPUT_BUDGET = 64


class Custom(Suite):
    """Each file or hub data set is a task, named by its stem."""

    name = "custom"
    known_tasks = ()
    modes = ("likelihood",)
    prompt_names = ()
    accepts = PROMPT_OPTIONS | {
        *("data", "data_revision", "fields", "answer_field", "length_bins"),
        *("template", "prompts", "system", "shots", "examples", "max_length", "stop", "metric"),
    }

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        known = [*METRICS, *PLUGIN_METRICS]
        if not options.metric:
            raise SuiteError(f"--suite custom needs --metric. Choose from: {', '.join(known)}")
        if options.examples and not options.shots:
            raise SuiteError("--examples needs --shots: how many of them go before each prompt")
        # A run folder names a plug-in's metric with a hash, and then its stored scores stand.
        self._metric = options.metric if "@" in options.metric else choose("metric", options.metric, known)
        self._plugin = PLUGIN_METRICS.get(self._metric)
        self._scoring = {"metric": self._plugin.name_with_hash() if self._plugin else self._metric}
        bins = ",".join(options.length_bins or ()).replace(",", " ").split()
        self._length_bins = sorted(set(map(parse_length, bins)))

    def _chosen_tasks(self) -> list[str]:
        return [name.lower() for name in self.options.tasks or ()]

    @property
    def scoring(self) -> dict[str, Any]:
        return self._scoring

    def read(self) -> None:
        options = self.options
        if not options.data:
            raise SuiteError("--suite custom needs --data: JSONL or CSV files, or hf:ID[:CONFIG[:SPLIT]]")
        if "@" in self._metric:
            raise SuiteError(f"name the metric without its hash: --metric {self._metric.partition('@')[0]}")
        self._template = self._read_template()
        self._fields = self._read_fields()
        # Where there are lengths, --limit counts the rows of each.
        limit = None if self._length_bins or "length" in self._fields else options.limit
        needs_all_rows = options.shots and not options.examples
        found: dict[str, Sequence[Row]] = {}
        for source in options.data:
            for task, rows in self._read_source(source, None if needs_all_rows else limit, is_data=True):
                if task in found or task == OVERALL:
                    raise SuiteError(f"the task name '{task}' is taken; rename one of the files")
                found[task] = rows
        sources = self._read_source(options.examples, None, is_data=False) if options.examples else ()
        self._examples = [row for _, rows in sources for row in rows]
        self._rows = {task: found[task] for task in [choose("task", n, found) for n in self.tasks] or found}
        self._prompts: list[Prompt] = []
        for task, rows in self._rows.items():
            check_unique_ids(rows)
            self._prompts += [self._prompt(task, row) for row in rows[:limit]]
        if self._plugin and self._prompts:  # so that a broken one fails before a model is loaded
            self._plugin(replace(first := self._prompts[0].record, pred=first.answers[0]))

    def _read_template(self) -> Template:
        text, path = self.options.template, self.options.prompts
        if bool(text) == bool(path):
            raise SuiteError("--suite custom needs either --template TEXT or --prompts FILE")
        if text:
            return Template(unescape(text), "--template")
        # An editor ends the file with a newline that the user never typed.
        text = read_prose(Path(str(path)).expanduser())
        if text.endswith("\n") and not text.endswith("\n\n"):
            self.template_note = (
                f"The last newline of {path} is no part of the prompt. To keep one, end it with a blank line."
            )
        return Template(text.removesuffix("\n"), str(path))

    def _read_fields(self) -> dict[str, str]:
        """The rows' own names for the template's fields, and for those that the suite reads."""
        known = dict.fromkeys([*map(field_name, self._template.fields), "answers", "choices", "length"])
        fields = parse_fields(self.options.fields or (), known)
        if self.options.answer_field and "answers" in fields:
            raise SuiteError("--answer-field and --fields both name the answers; use one")
        answers = self.options.answer_field or fields.get("answers")
        self._answer_fields = [answers] if answers else ["answers", "answer"]
        return fields

    def _column(self, field: str) -> str:
        return self._fields.get(field_name(field), field)

    def _read_source(self, source: str, limit: int | None, is_data: bool) -> list[tuple[str, Sequence[Row]]]:
        """Each task's name and rows. Examples have no length, and no --data-revision."""
        if source.startswith(HUB_PREFIX):
            name, *parts = source.removeprefix(HUB_PREFIX).lower().split(":")
            rows = list(islice(read_hub_rows(source, self.options.data_revision if is_data else None), limit))
            return [("-".join(filter(None, [PurePosixPath(name).name, *parts])), rows)]
        names = [*self._template.fields, *["length"] * (is_data and "length" in self._fields)]
        columns = [*([self._column(name)] for name in names), self._answer_fields]
        files = list_files([source])
        if others := [file for file in files if suffix(file) not in ROW_SUFFIXES]:
            raise SuiteError(
                f"{others[0]} is no file of rows ({', '.join(ROW_SUFFIXES)}); name the files to use"
            )
        return [(stem(file).lower(), read_rows(file, columns)) for file in files]

    def _filled(self, task: str, row: Row) -> Prompt:
        record = Record(task=task, id=row.id, answers=row.answers(*self._answer_fields))
        return self._template.prompt(record, lambda name: row.text(self._column(name)))

    def _prompt(self, task: str, row: Row) -> Prompt:
        prompt = self._filled(task, row)
        choices = _choices(row, self._column("choices"), prompt.record.answers) if self.options.mode else None
        length = row.integer(self._fields["length"]) if "length" in self._fields else None
        if length == 0:
            raise row.error(f"'{self._fields['length']}' should be a length above 0")
        return replace(prompt, record=replace(prompt.record, all_classes=choices, length=length))

    def _binned(self, prompt: Prompt, model: Model) -> Prompt:
        """Under the shortest of --length-bins that holds it."""
        record = prompt.record
        size = int(record.length or len(model.tokenizer.encode(prompt.text, special_tokens=False)))
        if size > self._length_bins[-1]:
            raise SuiteError(
                f"{record.task} sample {record.id} has the length {size:,}, and --length-bins end at "
                f"{self._length_bins[-1]:,}; add a longer one"
            )
        return replace(prompt, record=replace(record, length=min(n for n in self._length_bins if n >= size)))

    def _examples_for(self, task: str) -> Iterator[Prompt]:
        return (self._filled(task, row) for row in self._examples or self._rows[task])

    def build(self, model: Model) -> Workload:
        options = self.options
        prompter = Prompter(model, options)

        def ask(prompt: Prompt) -> Sample:
            if choices := prompt.record.all_classes:
                endings = {text: text for text in choices}
                return prompter.choice(prompt.record, prompt.text, endings, question=prompt.question)
            return prompter.question(prompt.record, prompt.text, _OUTPUT_BUDGET, question=prompt.question)

        prompts = [self._binned(each, model) if self._length_bins else each for each in self._prompts]
        prompts = first_of_each(prompts, options.limit)
        if shots := options.shots:
            prompts = [with_examples(each, self._examples_for(each.record.task), shots) for each in prompts]
        examples = "".join(worked(self._filled("", row)) for row in self._examples[:shots])
        protocol = {
            "template": self._template.text,
            "system": options.system and unescape(options.system),
            "shots": shots,
            "examples": text_hash(examples) if examples else None,
            # Of the other fields, each sample's key tells whether they still hold the same.
            "length_field": self._fields.get("length"),
            "length_bins": self._length_bins or None,
        }
        return self.workload(self.in_context(prompts, model), ask, protocol | prompter.protocol)

    def score(self, record: Record) -> float:
        if self._plugin:
            return 100 * self._plugin(record)
        if "@" in self._metric:
            assert record.score is not None  # a stored line has one, or else an error
            return record.score
        return 100 * max(METRICS[self._metric](record.pred or "", answer) for answer in record.answers)

    def summarize(self, records: Sequence[Record]) -> list[Result]:
        # A report knows some metrics by name, such as bleu, and must not take a plug-in's for one of those.
        metric = self._metric if self._metric in METRICS else f"own {self._metric.partition('@')[0]}"
        results = []
        for _, group in sorted(group_by(records, lambda record: record.task).items()):
            by_length = group_by((record for record in group if record.length), lambda record: record.length)
            parts = [(None, group), *((length, by_length[length]) for length in self.in_order(by_length))]
            results += [cell(part, length, mean_score(part), metric=metric) for length, part in parts]
        return results + aggregate(OVERALL, [{row.task for row in results}], results)


def _choices(row: Row, name: str, answers: Sequence[str]) -> list[str]:
    choices = row.texts(name)
    if len(set(choices)) < 2 or not all(map(str.strip, choices)):
        raise row.error(f"'{name}' should list two or more different texts, none of them empty")
    if not set(answers) & set(choices):
        raise row.error(f"the answer should be the text of one of the '{name}', not {answers[0]!r}")
    return choices
