"""Joins BABILong's parts, by the protocol of the authors' `run_model_on_babilong.py`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from evalsuite.data.downloads import hub_file
from evalsuite.data.files import File, list_files, suffix
from evalsuite.data.rows import Row
from evalsuite.errors import SuiteError, choose
from evalsuite.model import Model
from evalsuite.options import parse_length
from evalsuite.prompts import Prompt, Prompter, Template
from evalsuite.results import OVERALL, Result, aggregate, cell, group_by, mean_score, over_lengths, shares
from evalsuite.samples import Question, Record
from evalsuite.suites.babilong.files import Split, find_splits, read_split
from evalsuite.suites.babilong.tasks import (
    AVERAGED_TASKS,
    LENGTHS,
    TASKS,
    TASKS_AT_EVERY_LENGTH,
    has_answered,
    is_right,
)
from evalsuite.suites.babilong.templates import BARE_TEMPLATES, TEMPLATES, official_file
from evalsuite.suites.base import PROMPT_OPTIONS, Benchmark
from evalsuite.workload import Workload

DATASET, REVISION = "RMT-team/babilong", "ee0d588794c7ac098062ee0d247c733d62e94fe2"
_BUDGET = 20
_DOWNLOADED_LENGTHS = LENGTHS[: LENGTHS.index("128k") + 1]  # unless --lengths names others


class BABILong(Benchmark):
    name = "babilong"
    known_tasks = TASKS
    accepts = PROMPT_OPTIONS | {"data", "lengths", "prompts", "max_length"}
    bins = LENGTHS
    bins_are_lengths = True
    prompt_names = ("builtin", "bare")
    reads_folder_names = True

    def _chosen_lengths(self) -> list[int]:
        """Their nominal sizes."""
        return sorted(parse_length(name, 1000) for name in self._length_names if name != "0k")

    @property
    def _length_names(self) -> list[str]:
        return [choose("babilong length", text, LENGTHS) for text in self.options.lengths or ()]

    def download(self) -> dict[str, File]:
        paths = []
        for task in self.tasks if self.options.tasks else AVERAGED_TASKS:
            published = LENGTHS[:-1] if task in TASKS_AT_EVERY_LENGTH else LENGTHS[:1]
            for length in self._length_names or (each for each in _DOWNLOADED_LENGTHS if each in published):
                if length not in published:
                    why = "its rows are too long to read" if length == "10m" else "it is published only at 0k"
                    raise SuiteError(f"babilong cannot run {task} at {length}: {why}")
                paths.append(f"data/{task}/{length.replace('m', 'M')}.json")
        return {path: hub_file(DATASET, REVISION, path) for path in paths}

    def stage(self) -> list[str]:
        return [*super().stage(), str(official_file())]

    def read(self) -> None:
        data, bare = self.options.data, self.options.prompts == "bare"
        files = list_files(data) if data else list(self.download().values())
        splits = self._chosen_splits(files, ", ".join(data or [DATASET]), "qa1/4k.json")
        for (task, length), same in group_by(splits, lambda split: split[:2]).items():
            if len(same) > 1:
                raise SuiteError(
                    f"both {splits[same[0]][0]} and {splits[same[1]][0]} hold {task} at {length}"
                )
        self._found_files = {str(file) for shards in splits.values() for file in shards}
        tasks = dict.fromkeys(split.task for split in splits)
        if bare:
            self._templates = BARE_TEMPLATES.load(None, tasks, may_fall_back=False)
        else:
            self._templates = TEMPLATES.load(self.options.prompts, tasks, may_fall_back=bool(data))
        self._prompts: list[Prompt] = []
        for split, shards in splits.items():
            template = Template(self._templates.texts[split.task], f"the {split.task} template")
            pairs = read_split(split, shards, "input")[: self.options.limit]
            self._prompts += [template.prompt(record, partial(_field, row)) for record, row in pairs]

    def _chosen_splits(self, files: Sequence[File], where: str, example: str) -> dict[Split, list[File]]:
        if not (splits := find_splits(files)):
            raise SuiteError(f"{where} holds no babilong file, such as {example}")
        chosen = {
            split: shards
            for split, shards in splits.items()
            if split.task in self.tasks and split.length in (self._length_names or LENGTHS)
        }
        found = {name for split in chosen for name in (split.task, split.length)}
        named = [*(self.tasks if self.options.tasks else ()), *self._length_names]
        if missing := [name for name in named if name not in found]:
            has = ", ".join(dict.fromkeys(f"{split.task} at {split.length}" for split in list(splits)[:10]))
            more = " and more" * (len(splits) > 10)
            raise SuiteError(f"{where} has no file for {', '.join(missing)}; it has {has}{more}")
        return chosen

    def build(self, model: Model) -> Workload:
        prompter = Prompter(model, self.options)

        def question(prompt: Prompt) -> Question:
            return prompter.question(
                prompt.record, prompt.text, _BUDGET, question=prompt.question, stop_when=has_answered
            )

        protocol = {"templates": self._templates.label, "bare_prompts": self.options.prompts == "bare"}
        return self.workload(self.in_context(self._prompts, model), question, protocol | prompter.protocol)

    def score(self, record: Record) -> float:
        return 100.0 * is_right(record.task, record.question or "", record.pred or "", record.answers[0])

    def summarize(self, records: Sequence[Record]) -> list[Result]:
        by_task = group_by(records, lambda record: record.task)
        cells, results = [], []
        for task in (task for task in TASKS if task in by_task):
            by_length = group_by(by_task[task], lambda record: record.length)
            own = [cell(rs, length, mean_score(rs), metric="accuracy") for length, rs in by_length.items()]
            results += over_lengths(own, LENGTHS, metric="accuracy", **shares(by_task[task]))
            cells += own
        overall = aggregate(OVERALL, [AVERAGED_TASKS], cells)
        return results + (over_lengths(overall, LENGTHS) if overall else [])

    def read_predictions(self, path: str) -> list[Record]:
        """If the files are of several settings of the prompt, each stands as a method."""
        # Beside each table, the authors' script saves its settings as JSON.
        files = [file for file in list_files([path]) if suffix(file) != ".json"]
        splits = self._chosen_splits(files, path, "qa1_4k_instruction_yes.csv")
        if len(folders := sorted({str(shards[0].parent) for shards in splits.values()})) > 1:
            raise SuiteError(f"{path} holds predictions in several folders; name one: {', '.join(folders)}")
        several = len({split.setting for split in splits}) > 1
        return [
            replace(record, scaling=split.setting if several else "", pred=row.text("output"))
            for split, shards in splits.items()
            for record, row in read_split(split, shards, "output")
        ]

    def export(self, records: Sequence[Record], name: str) -> dict[Path, list[dict[str, Any]]]:
        folder = Path("babilong_evals", "longscore", name)
        return {
            folder / f"{task}_{str(length).replace('m', 'M')}_longscore.csv": [
                {"target": r.answers[0], "output": r.pred, "question": r.question}
                for r in sorted(group, key=lambda record: int(record.id))
            ]
            for (task, length), group in group_by(records, lambda r: (r.task, r.length)).items()
        }


def _field(row: Row, name: str) -> str:
    """The text of a template's placeholder."""
    field = "input" if name.lower() == "context" else name
    if not (text := row.text(field).strip()):
        raise row.error(f"'{field}' is empty")
    return text
