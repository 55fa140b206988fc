"""Joins RULER's parts: where samples come from, and how they are scored."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from evalsuite.data.downloads import asset
from evalsuite.data.files import File, list_files, stem, suffix
from evalsuite.data.limits import check_samples
from evalsuite.data.rows import Row
from evalsuite.errors import SuiteError
from evalsuite.model import Model
from evalsuite.prompts import Prompt, Prompter
from evalsuite.results import OVERALL, Result, aggregate, cell, group_by, mean_score, over_lengths, shares
from evalsuite.samples import Question, Record, text_hash
from evalsuite.suites.base import PROMPT_OPTIONS, Benchmark, at_lengths, first_of_each
from evalsuite.suites.ruler.curve import curve_details
from evalsuite.suites.ruler.files import prompt_of, read_cells, task_of
from evalsuite.suites.ruler.generator import CACHE_FORMAT, VERSION, Generator, too_short
from evalsuite.suites.ruler.makers import Maker, dictionary
from evalsuite.suites.ruler.sources import DOWNLOADS, Sources
from evalsuite.suites.ruler.tasks import TASKS
from evalsuite.suites.ruler.templates import BUILTIN, TEMPLATES, check_fields, official_files
from evalsuite.word_cache import WordCache
from evalsuite.workload import Drafts, Series, Workload

log = logging.getLogger(__name__)

_LENGTHS = [4096 << doublings for doublings in range(6)]
_SAMPLES = 500
_FEWEST_TOKENS_A_WORD = 9  # in cwe, a rare word comes three times, each with a number and a full stop


class Ruler(Benchmark):
    name = "ruler"
    known_tasks = tuple(TASKS)
    accepts = PROMPT_OPTIONS | {"data", "lengths", "prompts"}
    generated = True

    def download(self) -> dict[str, File]:
        return {name: DOWNLOADS[name]() for name in self._needed_sources()}

    def stage(self) -> list[str]:
        return [*super().stage(), *map(str, official_files())]

    def _needed_sources(self) -> list[str]:
        needed = {TASKS[task].filler for task in self.tasks}
        if "cwe" in self.tasks and max(self.lengths or _LENGTHS) > _FEWEST_TOKENS_A_WORD * len(dictionary()):
            needed.add("words")
        return [name for name in DOWNLOADS if name in needed]

    def read(self) -> None:
        files = list_files(self.options.data or [])
        self._from_files = self._read_generated(files) if any(map(task_of, files)) else []
        if self._from_files:
            return
        check_samples(self.options.limit, "--limit")
        scripts = [file for file in files if suffix(file) == ".py"]
        if scripts and self.options.prompts:
            log.warning("--prompts gives the templates, so %s is left out.", ", ".join(map(str, scripts)))
        needed = self._needed_sources()
        self._templates = TEMPLATES.load(
            self.options.prompts or scripts or None, BUILTIN, may_fall_back=bool(files) or not needed
        )
        check_fields(self._templates.texts)
        self._sources = Sources([file for file in files if suffix(file) != ".py"], needed)
        for name, queries in self._sources.queries.items():
            if len(queries) < (self.options.limit or _SAMPLES):
                log.warning(
                    "The source for %s has %d questions, so later samples repeat them.", name, len(queries)
                )

    def has_read(self, file: File) -> bool:
        return task_of(file) in self.tasks if self._from_files else str(file) not in self._sources.unread

    def _read_generated(self, files: Sequence[File]) -> list[Prompt]:
        if self.options.prompts:
            raise SuiteError(
                "--prompts does not apply to the files of RULER's generator, which hold whole prompts"
            )
        # The authors' scripts save predictions in a folder beside the samples.
        files = [file for file in files if Path(str(file)).parent.name != "pred"] or files
        pairs = read_cells(self._task_files(files, task_of), "input")
        prompts = at_lengths([prompt_of(record, row) for record, row in pairs], self.lengths)
        return first_of_each(prompts, self.options.limit)

    def _task_files(
        self, files: Sequence[File], task_in: Callable[[File], str | None]
    ) -> list[tuple[str, File]]:
        found = [(task, file) for file in files if (task := task_in(file))]
        for file in files:
            # The authors' scorer writes these two beside the predictions.
            if not task_of(file) and not re.match("summary|submission", stem(file)):
                log.warning("%s matches no task, and is left out.", file)
        missing = [task for task in self.tasks if task not in dict(found)]
        if not found or (self.options.tasks and missing):
            raise SuiteError(f"there is no file for {', '.join(missing)}, such as {missing[0]}.jsonl")
        return sorted(
            (pair for pair in found if pair[0] in self.tasks), key=lambda pair: self.tasks.index(pair[0])
        )

    def build(self, model: Model) -> Workload:
        return self._build_from_files(model) if self._from_files else self._generate(model)

    def _build_from_files(self, model: Model) -> Workload:
        # The generator has written the chat template into the files, often with its BOS.
        prompter = Prompter(model, self.options, chat_format="none")
        bos = model.tokenizer.decode(model.tokenizer.bos_ids, special_tokens=True)
        prompts = [
            replace(p, around=(p.around[0].removeprefix(bos), *p.around[1:])) for p in self._from_files
        ]
        protocol = {"samples": "from files"} | prompter.protocol
        return self.workload(self.in_context(prompts, model), partial(_question, prompter), protocol)

    def _generate(self, model: Model) -> Workload:
        lengths = self.lengths or _LENGTHS
        count = self.options.limit or _SAMPLES
        model.check(max(lengths))
        prompter = Prompter(model, self.options)
        words = WordCache(partial(model.tokenizer.encode, special_tokens=False))
        shared = (
            VERSION,
            CACHE_FORMAT,
            model.tokenizer.fingerprint,
            prompter.chat.name,
            prompter.chat.thinking,
            prompter.chat.encode("?"),  # all that is put around a text
            self.options.seed,
        )

        def generator(task: str, length: int) -> Generator:
            source = self._sources.hashes.get("words" if task == "cwe" else TASKS[task].filler)
            key = text_hash(repr((shared, dict(self._templates.texts), source, dictionary())))
            maker = Maker(task, length, self.options.seed, self._templates.texts, self._sources)
            return Generator(maker, prompter, words, asset("ruler") / f"{task}-{length}-{key}")

        generators = [generator(task, length) for task in self.tasks for length in lengths]
        # Past the official number of samples, one that is too long is refused when its turn comes.
        shortest = {first: first.shortest(min(count, _SAMPLES)) for first in generators[:: len(lengths)]}
        if shortest[neediest := max(shortest, key=shortest.__getitem__)] > lengths[0]:
            raise too_short(neediest.maker, shortest[neediest])
        protocol = {
            "templates": self._templates.label,
            "stand_ins": self._sources.stand_ins,
            "source_hashes": self._sources.hashes,
            "seed": self.options.seed,
            "generator_version": VERSION,
        } | prompter.protocol
        if self.context:
            cells = ([each.prompt(index) for index in range(count)] for each in generators)
            prompts = [prompt for whole in cells for prompt in self.in_context(whole, model)]
            return self.workload(prompts, partial(_question, prompter), protocol)
        series = [
            Series(each.maker.name, each.maker.length, range(count), each.question) for each in generators
        ]
        return Workload(Drafts(series=series), protocol, follows_protocol=True)

    def score(self, record: Record) -> float:
        output = re.sub(r"[\x00-\x1f]", "\n", (record.pred or "").strip()).strip().lower()
        found = [answer.lower() in output for answer in record.answers]
        return 100 * (float(any(found)) if TASKS[record.task].family == "qa" else fmean(found))

    def summarize(self, records: Sequence[Record]) -> list[Result]:
        by_task = group_by(records, lambda record: record.task)
        cells, results = [], []
        for task in (task for task in TASKS if task in by_task):
            metric = "any-match" if TASKS[task].family == "qa" else "recall"
            by_length = group_by(by_task[task], lambda record: record.length)
            task_cells = [cell(rs, length, mean_score(rs), metric=metric) for length, rs in by_length.items()]
            results += over_lengths(task_cells, metric=metric, **shares(by_task[task]))
            cells += task_cells
        overall = aggregate(OVERALL, [self.known_tasks], cells)
        curve = {int(row.length): row.score for row in overall if row.length}
        return results + over_lengths(overall, **(curve_details(curve) if curve else {}))

    def read_predictions(self, path: str) -> list[Record]:
        files = self._task_files(list_files([path]), partial(task_of, subsets=()))
        return [replace(record, pred=row.text("pred")) for record, row in read_cells(files, "pred")]

    def records_of(self, task: str, rows: Sequence[Row]) -> list[Record]:
        return [Record(task=task, id=str(index), answers=row.answers()) for index, row in enumerate(rows)]

    def export(self, records: Sequence[Record], name: str) -> dict[Path, list[dict[str, Any]]]:
        return {
            Path(name, "synthetic", str(length), "pred", f"{task}.jsonl"): [
                {"index": int(r.id), "input": "", "outputs": r.answers, "pred": r.pred, "others": {}}
                for r in group
            ]
            for (task, length), group in group_by(
                records, lambda record: (record.task, record.length)
            ).items()
        }


def _question(prompter: Prompter, prompt: Prompt) -> Question:
    budget = TASKS[prompt.record.task].budget
    return prompter.question(
        prompt.record, prompt.text, budget, question=prompt.question, answer_prefix=prompt.answer_prefix
    )
