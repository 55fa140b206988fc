"""Small runs on rows with ids, and their folders in the form that release 1 wrote."""

import json
import shutil
from contextlib import contextmanager
from unittest import mock

from engine.model.checkpoint import Checkpoint
from tests.support.files import longbench_row, read_rows, write_rows


def write_data(folder, ids, task="lcc", **fields):
    rows = [longbench_row(f"line {id}", ["some code"], _id=id, **fields) for id in ids]
    write_rows(folder / f"data/{task}.jsonl", rows)


def edit_json(file, change):
    values = json.loads(file.read_text())
    change(values)
    file.write_text(json.dumps(values))


@contextmanager
def as_release_1(folder):
    """What runs into `folder` meanwhile is left as release 1 would have left it."""

    def strip(settings):
        settings["scoring"].pop("rules", None)
        for model in settings["models"].values():
            for key in ("full_fingerprint", "stop_ids", "named", "cuts_prompts"):
                model.pop(key, None)

    with mock.patch.object(Checkpoint, "fingerprint", property(lambda self: self.sampled_fingerprint)):
        yield
    shutil.rmtree(folder / "commands")
    shutil.rmtree(folder / "inputs", ignore_errors=True)
    edit_json(folder / "manifest.json", lambda values: (strip(values), values.update(format_version=1)))
    for file in folder.glob("declared/*"):
        edit_json(file, lambda values: (strip(values["settings"]), values.pop("format_version")))
    for file in folder.glob("samples/*"):
        write_rows(file, [{k: v for k, v in row.items() if k != "checkpoint"} for row in read_rows(file)])
