"""What every suite provides, and what benchmarks with files of their own add."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from evalsuite.chat import CHAT_FORMATS
from evalsuite.contexts import parse_context
from evalsuite.data.files import ROW_SUFFIXES, File, list_files, match_tasks, row_files, suffix
from evalsuite.data.rows import HUB_PREFIX, Row, check_unique_ids, read_rows
from evalsuite.draws import pooled
from evalsuite.errors import SuiteError, choose
from evalsuite.model import Model
from evalsuite.options import Options, flag
from evalsuite.prompts import Prompt
from evalsuite.results import Result, group_by, with_failures
from evalsuite.samples import Length, Record, Sample
from evalsuite.workload import Draft, Drafts, Workload

_GENERATION_OPTIONS = frozenset(
    {"thinking", "max_new_tokens", "full_outputs", "repetition_penalty", "stop"}
    | {"temperature", "top_p", "top_k", "draws"}
)
PROMPT_OPTIONS = _GENERATION_OPTIONS - {"stop"} | {"context", "chat_format"}


class Suite(ABC):
    name: ClassVar[str]
    known_tasks: ClassVar[Sequence[str]]
    accepts: ClassVar[frozenset[str]]  # its options, beside --tasks, --limit and --seed
    modes: ClassVar[Sequence[str]] = ()  # of --mode, beside direct
    adds_baseline: ClassVar[bool] = False  # `baseline` runs beside the methods that were named
    baseline = "native"
    can_settle: ClassVar[bool] = True  # --settle applies
    generated: ClassVar[bool] = False  # its samples are drawn from --seed
    unseeded_tasks: ClassVar[Sequence[str]] = ()  # of such a suite, those that every seed gives alike
    k: ClassVar[int] = 1024
    bins: ClassVar[Sequence[str]] = ()  # where lengths have names
    template_note = ""  # something unexpected that `read` did to the user's template
    bins_are_lengths: ClassVar[bool] = False  # each bin is one length, not a range of them
    prompt_names: ClassVar[Sequence[str]] = ("builtin",)  # the values of --prompts that are not paths
    reads_folder_names: ClassVar[bool] = False  # a data file's folder may tell its task or length

    def __init__(self, options: Options) -> None:
        """Checks the options. No file is read yet."""
        self.context = parse_context(options.context)
        # Each default has one spelling: None.
        options = replace(
            options,
            context=str(self.context) if self.context else None,
            mode=None if options.mode == "direct" else options.mode,
            temperature=float(options.temperature) if options.temperature else None,
            top_p=None if options.top_p == 1 else options.top_p,
            draws=None if options.draws == 1 else options.draws,
        )
        if unused := sorted(options.given() - self.accepts - {"tasks", "limit", "seed", "mode"}):
            raise SuiteError(f"{flag(unused[0])} does not apply to the suite {self.name}")
        if options.mode and options.mode not in self.modes:
            raise SuiteError(f"--mode {options.mode} does not apply to the suite {self.name}")
        if options.mode == "likelihood" and (generative := sorted(options.given() & _GENERATION_OPTIONS)):
            raise SuiteError(f"--mode likelihood generates nothing, so {flag(generative[0])} does not apply")
        options.check_sampling()
        if options.chat_format:
            options = replace(options, chat_format=choose("chat format", options.chat_format, CHAT_FORMATS))
        local = [source for source in options.data or () if not source.startswith(HUB_PREFIX)]
        if options.data_revision and local:
            raise SuiteError(f"--data-revision applies to data on the hub, and {local[0]} is local")
        if options.max_length == 1:
            raise SuiteError("--max-length must be at least 2, to keep both ends of a prompt")
        self.options = options
        self.lengths = self._chosen_lengths()
        self.tasks = self._chosen_tasks()

    def _chosen_lengths(self) -> list[int]:
        return self.options.length_values(self.k)

    def _chosen_tasks(self) -> list[str]:
        names = self.options.tasks or self.known_tasks
        return list(dict.fromkeys(choose(f"{self.name} task", name, self.known_tasks) for name in names))

    @property
    def scoring(self) -> dict[str, Any]:
        """The options that `score` depends on, with their defaults filled in."""
        return {}

    @property
    def needs_log_probs(self) -> str | None:
        """The part of it that scores given tokens, in the words of the flags. None if it only generates."""
        return "--mode likelihood" if self.options.mode == "likelihood" else None

    def in_order(self, lengths: Iterable[Length]) -> list[Length]:
        return sorted(lengths, key=lambda length: self.bins.index(length) if self.bins else int(length or 0))

    def length_name(self, length: Length) -> str:
        if isinstance(length, int):
            return f"{length // self.k}k" if length % self.k == 0 else f"{length:,}"
        return length or "all"

    def expect_compression(self, method: str) -> None:  # noqa: B027
        """Hears that a method of the run has a boundary. Raises if tokens before one would be scored."""

    def read(self) -> None:  # noqa: B027
        """Reads and checks the data, so that a bad file is reported before a model is loaded."""

    def has_read(self, file: File) -> bool:
        """Of a file in a folder of --data. A run keeps a copy of those that it read, and of no others."""
        return True

    @abstractmethod
    def build(self, model: Model) -> Workload: ...

    def in_context(self, prompts: Sequence[Prompt], model: Model) -> Sequence[Prompt]:
        """The prompts with what `--context` leaves of their contexts."""
        if not self.context:
            return prompts
        if whole := next((prompt for prompt in prompts if len(prompt.around) < 2), None):
            raise SuiteError(
                f"--context cannot tell the context from the question in {whole.record.task} sample "
                f"{whole.record.id}; a template must mark it as {{context}}"
            )
        return [
            replace(prompt, context=text, record=replace(prompt.record, context=self.options.context))
            for prompt, text in zip(prompts, self.context.shorten(prompts, model, self.options), strict=True)
        ]

    def of_chosen_tasks(self, rows: Iterable[Row], prompt: Callable[[Row], Prompt]) -> list[Prompt]:
        """Where one file holds all the tasks."""
        prompts = [each for each in map(prompt, rows) if each.record.task in self.tasks]
        found = {each.record.task for each in prompts}
        if self.options.tasks and (missing := [task for task in self.tasks if task not in found]):
            raise SuiteError(f"the data has no rows of {', '.join(missing)}")
        return prompts

    def workload(
        self, prompts: Iterable[Prompt], build: Callable[[Prompt], Sample], protocol: dict[str, Any]
    ) -> Workload:
        """With the context's own settings. Several threads may call `build` at once."""
        drafts = Drafts([Draft.of(prompt, build) for prompt in prompts])
        return Workload(drafts, protocol | (self.context.protocol if self.context else {}))

    def scored_part(self, record: Record) -> str:
        """What a corpus metric reads of an output."""
        return record.pred or ""

    @abstractmethod
    def score(self, record: Record) -> float:
        """From 0 to 100, or a perplexity or a divergence."""

    @abstractmethod
    def summarize(self, records: Sequence[Record]) -> list[Result]:
        """The results of one model and method."""

    def scored(self, record: Record) -> Record:
        if record.error:
            return record
        if len(draws := record.each_draw) > 1:
            return pooled(map(self.scored, draws), len(draws))
        return replace(record, score=self.score(record))

    def results(self, records: Iterable[Record]) -> list[Result]:
        results = []
        for arm, group in group_by(records, lambda record: record.arm).items():
            finished = [record for record in group if not record.error]
            rows = with_failures(self.summarize(finished) if finished else [], [r for r in group if r.error])
            results += [replace(row, suite=self.name, **arm._asdict()) for row in rows]
        return results


class Benchmark(Suite):
    """A suite with files of its own to download, and a format in which its authors save predictions."""

    _found_files: Collection[str] | None = None  # if each task has one

    def has_read(self, file: File) -> bool:
        return suffix(file) in ROW_SUFFIXES if self._found_files is None else str(file) in self._found_files

    @abstractmethod
    def download(self) -> dict[str, File]:
        """The chosen tasks' files, from the cache or the hub."""

    def stage(self) -> list[str]:
        """Downloads all that a run needs, and returns where it is."""
        return [str(file) for file in self.download().values()]

    @abstractmethod
    def read_predictions(self, path: str) -> list[Record]: ...

    def records_of(self, task: str, rows: Sequence[Row]) -> list[Record]:
        """One for each row that a tool saved with the fields of the benchmark's data. None has an output."""
        raise SuiteError(f"{self.name} is read only from the files of its own scripts")

    @abstractmethod
    def export(self, records: Sequence[Record], name: str) -> dict[Path, list[dict[str, Any]]]:
        """The rows of each file that the official scorer reads, for the one arm called `name`."""

    def find_files(self, paths: Sequence[str], stems: Mapping[str, str | None]) -> dict[str, File]:
        found, where = match_tasks(list_files(paths), stems), ", ".join(paths)
        if not found:
            example = next(stem for stem, task in stems.items() if task)
            raise SuiteError(f"{where} holds no {self.name} file, such as {example}.jsonl")
        if self.options.tasks and (missing := [task for task in self.tasks if task not in found]):
            raise SuiteError(f"{where} has no file for {', '.join(missing)}")
        self._found_files = {str(found[task]) for task in self.tasks if task in found}
        return {task: found[task] for task in self.tasks if task in found}

    def prediction_rows(
        self,
        path: str,
        stems: Mapping[str, str | None],
        output: Sequence[str],
        others: Sequence[Sequence[str]],
    ) -> dict[str, list[Row]]:
        """By task. `output` has the names of the field with the model's text."""
        files = self.find_files([path], stems)
        if len(folders := {str(file.parent) for file in files.values()}) > 1:
            raise SuiteError(
                f"{path} holds predictions in several folders; name one: {', '.join(sorted(folders))}"
            )
        found = {task: read_rows(file, [output, *others]) for task, file in files.items()}
        for rows in found.values():
            check_unique_ids(rows)
        return found

    def data_rows(self, fields: Sequence[str]) -> list[Row]:
        """Of every file, where a file's name says nothing of its tasks."""
        files = row_files(self.options.data) if self.options.data else self.download().values()
        return [row for file in files for row in read_rows(file, [[name] for name in fields])]

    def rows_of_one_run(self, path: str, columns: Sequence[Sequence[str]]) -> list[Row]:
        """Of one file of predictions, or of its shards."""
        files = row_files([path])
        if len({re.sub(r"_\d+-of-\d+\.", ".", str(file)) for file in files}) > 1:
            raise SuiteError(f"{path} holds several files; name one: {', '.join(map(str, files[:8]))}")
        return [row for file in files for row in read_rows(file, columns)]


def at_lengths(prompts: Sequence[Prompt], lengths: Sequence[int]) -> list[Prompt]:
    """`--lengths`, where the data decides which there are."""
    found = sorted({int(prompt.record.length or 0) for prompt in prompts})
    if missing := [length for length in lengths if length not in found]:
        raise SuiteError(f"the data has no length {missing[0]}; it has {', '.join(map(str, found))}")
    return [prompt for prompt in prompts if not lengths or prompt.record.length in lengths]


def first_of_each(prompts: Iterable[Prompt], limit: int | None) -> list[Prompt]:
    """`--limit`: the first so many of each task and length."""
    cells = group_by(prompts, lambda prompt: (prompt.record.task, prompt.record.length))
    return [prompt for group in cells.values() for prompt in group[:limit]]


def lengths_around(window: int) -> list[int]:
    return [window // 2, window, 2 * window]
