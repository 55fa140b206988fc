"""Run folders that a release really wrote open and resume.

These ran on `fixtures/tiny`, which is stored because random weights differ by CPU. Their commands were typed
in /project. Beside each folder is what its command printed with --json.
"""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest

from engine.eval import key_tokens
from evalsuite import load_run
from tests.support.files import read_rows, read_samples, write_rows

FIXTURES = Path(__file__).parents[1] / "fixtures"
# Between them: commands/, inputs/, stops/, key_tokens/, draws, divergences and the fields of cost.
OF_FORMAT_2 = ["draws", "settled", "longppl", "divergence"]
MOVED = ("--moved", f"/project={FIXTURES}")


def printed_scores(folder):
    return scores(folder.with_suffix(".json").read_text())


def scores(printed):
    return [row["score"] for row in json.loads(printed)["results"]]


@pytest.fixture
def copied(tmp_path, monkeypatch):
    """Copies a folder into the working directory, with its model and the files that its command names."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURES / "tiny", "tiny")

    def copy(folder):
        for file in folder.glob("inputs/*/*.*"):
            shutil.copy(file, file.name)
        return shutil.copytree(folder, tmp_path / folder.name)

    return copy


@pytest.mark.parametrize("name", OF_FORMAT_2)
def test_a_folder_of_format_2_opens(longscore, name):
    folder = FIXTURES / "run_folder_2" / name
    run, lines = load_run(folder), read_samples(folder)
    assert run.results.score.tolist() == pytest.approx(printed_scores(folder))
    for field in ("key", "kept_bytes", "peak_bytes", "entries_read", "density"):
        assert sorted(run.samples[field]) == sorted(line[field] for line in lines)
    reported = longscore("report", folder)
    assert (reported.status, "unfinished" in reported.out + reported.err) == (0, False)
    shown = longscore("show", folder, "--id", lines[0]["id"], "--tasks", lines[0]["task"], *MOVED)
    assert (shown.status, f"its hash {lines[0]['key']} matches" in shown.out) == (0, True), shown


@pytest.mark.parametrize("name", OF_FORMAT_2)
def test_a_folder_of_format_2_resumes(longscore, copied, name):
    folder = copied(stored := FIXTURES / "run_folder_2" / name)
    [described], [file] = folder.glob("commands/*.json"), folder.glob("samples/*")
    *kept, lost = read_rows(file)
    write_rows(file, kept)
    with mock.patch.object(key_tokens, "Engine", side_effect=AssertionError("the evaluator ran again")):
        result = longscore(*json.loads(described.read_text())["command"][1:])
    assert result.status == 0, result.err
    [again] = [line for line in read_samples(folder) if line not in kept]
    for field in ("scaling", "task", "id", "draw", "key", "key_tokens", "pred", "boundary", "kept_bytes"):
        assert again.get(field) == lost.get(field)
    assert scores(result.out) == pytest.approx(printed_scores(stored), rel=1e-3)


def test_a_folder_of_format_2_runs_again_from_what_it_holds(longscore, tmp_path):
    result = longscore("rerun", FIXTURES / "run_folder_2/draws", "--out", tmp_path, *MOVED)
    assert "4 ran again, and 4 had the same result" in result.err


def test_a_folder_of_format_1_resumes_on_built_tasks_of_format_1(longscore, copied):
    folder = copied(FIXTURES / "run_folder_1/built")
    [first] = read_samples(folder)
    assert load_run(folder).samples.key.tolist() == [first["key"]]
    flags = ("--model", "tiny", "--suite", "built", "--data", FIXTURES / "built_1", "--max-new-tokens", 4)
    result = longscore("eval", *flags, "--out", folder)
    assert (result.status, "Resuming: 1 of 3" in result.err) == (0, True), result.err
    assert len(read_samples(folder)) == 3
    assert json.loads((folder / "manifest.json").read_text())["format_version"] == 2
