"""kvpress's files: `predictions.csv`, and the `config.yaml` beside it that says what was run."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from evalsuite.data.files import CSV_SUFFIXES, File, read_text, suffix
from evalsuite.data.rows import Row, read_rows
from evalsuite.data.tables import has_column
from evalsuite.errors import SuiteError, first_line
from evalsuite.predictions.tool import ToolFile, answered, folders_around
from evalsuite.results import group_by
from evalsuite.samples import Arm, Record
from evalsuite.suites.base import Benchmark
from evalsuite.suites.longbench_tasks import TASKS as LONGBENCH_TASKS

log = logging.getLogger(__name__)

DATASETS = ("longbench", "longbench-e", "longbench-v2", "ruler", "infinitebench")  # named as our suites are
_OUTPUT = "predicted_answer"
# The settings that tell one method from another, each with the value at which it is not shown.
_SETTINGS = {
    "compression_ratio": "0.0",
    "head_compression_ratio": "",
    "key_channel_compression_ratio": "",
    "threshold": "",
    "target_size": "",
    "compression_interval": "",
    "hidden_states_buffer_size": "",
    "query_aware": "false",
    "compress_questions": "false",  # the earlier name of query_aware
    "fp8": "false",
    "max_context_length": "",
    "max_new_tokens": "",
    "fraction": "1.0",
}
_FOLDER = re.compile(r"(.+?)__(?:([\w-]+?)__)?(.+?)__(\w+?)__(-?\d+\.\d\d(?:__.+)?)")


def find(file: File, wanted: str | None) -> ToolFile | None:
    """By its header. `wanted` is the suite that the user named."""
    if suffix(file) not in CSV_SUFFIXES or not has_column(file, _OUTPUT):
        return None
    beside = cast(File, file.parent) / "config.yaml"  # the type stubs give a zip member's parent no `/`
    config = _read_config(beside) if beside.is_file() else _config_of_folder(file, wanted)
    dataset, part = config["dataset"], config.get("data_dir", "")
    if dataset == "longbench" and part.endswith("_e"):
        dataset = "longbench-e"
    length = int(part) if dataset == "ruler" and re.fullmatch("[0-9]{1,9}", part) else None
    settings = [f"{key}={config[key]}" for key, usual in _SETTINGS.items() if config.get(key, usual) != usual]
    arm = Arm(config["model"], ":".join(filter(None, [config["press_name"], ",".join(settings)])), None)
    return ToolFile("kvpress", file, dataset, arm, partial(_read, file, length))


def _read_config(file: File) -> dict[str, str]:
    """Its plain values, as text."""
    import yaml  # type: ignore[import-untyped]

    try:
        # The file may hold tags for Python objects, which this loader neither builds nor refuses.
        values = yaml.load(read_text(file), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or first_line(error)
        raise SuiteError(f"{file}, line {mark.line + 1 if mark else 1}: not valid YAML ({cause})") from error
    items = values.items() if isinstance(values, Mapping) else ()
    config = {key: value for key, value in items if isinstance(value, str) and value not in ("", "null", "~")}
    if missing := [key for key in ("dataset", "model", "press_name") if key not in config]:
        raise SuiteError(f"{file} lacks {', '.join(missing)}, so it is not the config that kvpress saves")
    return config


def _config_of_folder(file: File, wanted: str | None) -> dict[str, str]:
    """kvpress saves its config last, so a run whose scorer failed has only its folder's name."""
    folder, outer, _ = folders_around(file)
    # A repeated run is put in a numbered folder inside the first one's.
    if named := _FOLDER.fullmatch(outer if folder.isdigit() else folder):
        log.warning("%s has no config.yaml beside it, so its settings are read from its folder's name.", file)
        dataset, part, model, press, rest = named.groups("")
        model = model.replace("--", "/")
        return {"dataset": dataset, "data_dir": part, "model": model, "press_name": f"{press}:{rest}"}
    if not wanted:
        raise SuiteError(
            f"{file} has no config.yaml beside it, so name its suite: --suite {'|'.join(DATASETS)}"
        )
    log.warning("%s has no config.yaml beside it, so it is named after its folder.", file)
    return {"dataset": wanted, "model": folder, "press_name": ""}


def _read(file: File, length: int | None, suite: Benchmark) -> list[Record]:
    rows = read_rows(file, [[_OUTPUT]])
    if not (rows[0].has("answer") or rows[0].has("answers")):
        raise SuiteError(f"{file} has no column answer or answers, which kvpress saves since August 2025")
    chosen = (row for row in rows if _task(suite, row) in ("", *suite.tasks))
    by_task = group_by(chosen, partial(_task, suite)).items()
    records = [record for task, group in by_task for record in answered(suite, task, group, _OUTPUT, length)]
    _warn_of_other_scores(file, suite, records)
    return records


def _task(suite: Benchmark, row: Row) -> str:
    if suite.name == "longbench-v2":
        return ""  # a row has its domain instead
    spellings = {task + end: task for end in ("", "_e", "-e") for task in suite.known_tasks}
    if (task := spellings.get(row.text("task").strip().lower())) is None:
        raise row.error(f"'{row.text('task')[:40]}' is not a task of {suite.name}")
    if task in ("code_debug", "longbook_choice_eng") and task in suite.tasks:
        raise row.error(
            f"{task} cannot be scored: its rule needs the answer's text, and kvpress saves a letter. "
            "Name the other tasks with --tasks"
        )
    return task


def _warn_of_other_scores(file: File, suite: Benchmark, records: Sequence[Record]) -> None:
    """kvpress edits an output before it scores it, and the benchmarks' own scorers do not."""
    differing = 0
    for record in records:
        output = edited = record.pred or ""
        if suite.name == "ruler":
            edited = re.sub(r"[\x00-\x1f]", "", output)
        elif suite.name == "longbench":
            task = LONGBENCH_TASKS[record.task]
            edited = output.lstrip() if task.first_line_only or task.category == "code" else output
        differing += edited != output and suite.score(replace(record, pred=edited)) != suite.score(record)
    if differing:
        edit = "deletes line ends" if suite.name == "ruler" else "strips leading white space"
        log.warning(
            "%s: %d outputs score otherwise in kvpress, which first %s. The benchmark's own rule is used.",
            *(file, differing, edit),
        )
