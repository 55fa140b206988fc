"""BABILong, on rows made in its format. Each value in the table of scores is the official scorer's."""

import csv
import json

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalsuite.errors import SuiteError
from evalsuite.suites.babilong import templates
from evalsuite.suites.babilong.tasks import has_answered, is_right
from tests.support.files import assert_refused, babilong_row, read_samples
from tests.test_suites.workloads import answered, build, opened, sides

pytestmark = pytest.mark.usefixtures("offline")

PROMPTS = """
TASK_TEMPLATE = '{instruction}|{examples}|{post_prompt}'
USER_TEMPLATE = '[{context}] Q: {question}'
DEFAULT_PROMPTS = {'qa1': {'instruction': 'Find {it}.', 'examples': 'Like so.', 'post_prompt': 'Be brief.'}}
"""
SCORES = [
    ("qa1", "Where is Ada?", "She is in the Garden.", "garden", True),
    ("qa1", "Where is Ada?", "garden or kitchen", "garden", False),
    ("qa1", "Where is Ada?", "garden. Or the kitchen", "garden", True),
    ("qa1", "Where is Ada?", "Hm. The garden", "garden", False),
    ("qa1", "Where is Ada?", "garden <CONTEXT> kitchen", "garden", True),
    ("qa1", "Where is Ada?", "garden <example> kitchen", "garden", True),
    ("qa1", "Where is Ada?", "garden\nQuestion: is she in the kitchen", "garden", False),
    ("qa1", "Where is Ada?", "", "garden", False),
    ("qa3", "Where was it before the Office?", "Before the office, the garden", "garden", True),
    ("qa5", "Who got the milk?", "fred got the milk", "Fred", True),
    ("qa6", "Is Ada in?", "I do not know", "no", True),
    ("qa8", "What has Ada?", "an apple and milk", "milk,apple", True),
    ("qa8", "What has Ada?", "milk", "milk,apple", False),
    ("qa8", "What has Ada?", "milk, apple, football", "milk,apple", False),
    ("qa19", "Which way?", "s,e", "s,e", True),
    ("qa19", "Which way?", "s, e", "s,e", False),
]


@pytest.mark.parametrize(("task", "question", "output", "target", "right"), SCORES)
def test_scores(task, question, output, target, right):
    assert is_right(task, question, output, target) == right


@given(st.lists(st.sampled_from(["garden", "office", " ", ".", "<Example>", "<context", "\n"]), max_size=8))
def test_stopping_early_changes_no_score(parts):
    texts = ["".join(parts[:count]) for count in range(len(parts) + 1)]
    stopped = next(filter(has_answered, texts), texts[-1])
    assert is_right("qa1", "Where?", stopped, "garden") == is_right("qa1", "Where?", texts[-1], "garden")


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text(json.dumps(rows))
    return path


@pytest.fixture
def data(tmp_path):
    """In the layouts of both of the authors' data sets."""
    rows = [babilong_row(), babilong_row("Ada went to the office.", target="office")]
    for name in ("qa1/0k.json", "qa1/16k.json", "qa1/2k.json", "0k/qa2-00000-of-00002.parquet"):
        write(tmp_path / "data" / name, rows)
    write(tmp_path / "data/0k/qa2-00001-of-00002.parquet", rows[:1])
    write(tmp_path / "data/qa6/1M.json", [babilong_row(target="yes")])
    return tmp_path / "data"


def test_the_authors_parts_make_the_prompt_and_the_question_follows_the_boundary(
    reader, data, tmp_path, monkeypatch
):
    (script := tmp_path / "prompts.py").write_text(PROMPTS)
    options = {"data": data / "qa1/0k.json", "chat_format": "none"}
    sample = build(reader, "babilong", prompts=str(script), **options).samples[0]
    context = "[Ada went to the garden"
    assert (
        "".join(sides(reader, sample))
        == f"<s>Find {{it}}.|Like so.|Be brief.\n\n{context}.] Q: Where is Ada?"
    )
    assert sides(reader, sample)[1].lstrip(".") == "] Q: Where is Ada?"
    assert sample.decoding.max_new_tokens == 20
    monkeypatch.setattr(templates, "official_file", lambda: script)
    bare = build(reader, "babilong", prompts="bare", **options)
    assert "".join(sides(reader, bare.samples[0])) == f"<s>{context}.] Q: Where is Ada?"
    assert bare.protocol["bare_prompts"]
    script.write_text(PROMPTS.replace("'examples'", "'shots'"))
    with pytest.raises(SuiteError, match="DEFAULT_PROMPTS"):
        opened("babilong", data, prompts=str(script))


def test_the_mean_is_over_the_first_five_tasks(reader, data):
    suite = opened("babilong", data)
    results = answered(suite, suite.build(reader).samples, lambda sample: "garden")
    at_0k = (50 + 200 / 3) / 2
    assert [length for task, length in results if task == "qa1"] == [None, "0k", "2k", "16k"]
    assert (results["qa6", "1m"], ("overall", "1m") in results) == (0, False)
    assert (results["overall", "0k"], results["overall", None]) == pytest.approx((at_0k, (at_0k + 100) / 3))


def test_choosing_samples(reader, data):
    samples = build(reader, "babilong", data=data, lengths=["0K", "1M"], limit=1).samples
    assert [sample.record.source for sample in samples] == [
        *(("qa1", "0k", "0"), ("qa2", "0k", "0"), ("qa6", "1m", "0"))
    ]


@pytest.mark.parametrize(
    ("name", "row", "options", "cause"),
    [
        ("qa3/0k.json", {"target": "yes"}, {}, "item 1: the target 'yes' is no answer of qa3"),
        ("qa3/0k.json", {"question": " "}, {}, "'question' is empty"),
        ("qa3/0k.json", {"input": None}, {}, "'input' is missing"),
        ("qa3/0k.json", {"input": "\n"}, {}, "'input' is empty"),
        ("0k/qa1.json", {}, {}, "hold qa1 at 0k"),
        ("qa1_0k_copy.json", {}, {}, "hold qa1 at 0k"),
        ("qa3/0k.json", {}, {"lengths": ["4k"]}, "no file for 4k; it has qa1 at 0k"),
        ("qa3/0k.json", {}, {"lengths": ["2k"], "tasks": ["qa1", "qa3"]}, "no file for qa3"),
        ("qa3/0k.json", {}, {"lengths": ["4096"]}, "unknown babilong length"),
    ],
)
def test_bad_data(data, name, row, options, cause):
    write(data / name, [babilong_row() | row])
    with pytest.raises(SuiteError, match=cause):
        opened("babilong", data, **options)


def test_what_cannot_be_downloaded(evalsuite):
    assert_refused(evalsuite("download", "babilong", "--tasks", "qa11", "--lengths", "4k"), "only at 0k")
    assert_refused(evalsuite("download", "babilong", "--lengths", "10M"), "too long")


def test_the_authors_predictions(evalsuite, tmp_path):
    table = ',target,output,question\n0,garden,"The garden.\n\nOr not",Where? \n1,office,{},Where? \n'
    for setting, output in (("instruction_no", ""), ("instruction_yes", "office")):
        (tmp_path / f"qa1_0k_{setting}.csv").write_text(table.format(output))
        (tmp_path / f"qa1_0k_{setting}.json").write_text("{}")
    (tmp_path / "qa1_4k_instruction_no.csv").write_text(table.format("office"))
    result = evalsuite("score", tmp_path, "--suite", "babilong", "--lengths", "0k", "--json")
    assert {(row["scaling"], row["length"], row["score"]) for row in result.results} == {
        *(("instruction_no", length, 50) for length in ("0k", None)),
        *(("instruction_yes", length, 100) for length in ("0k", None)),
    }
    assert "warning" not in result.err


def test_a_run_is_exported_scored_again_and_reported(evaluate, evalsuite, data, tmp_path):
    run, flags = (
        tmp_path / "run",
        ("--tasks", "qa1", "--max-new-tokens", 2, "--scaling", "native", "key-norm"),
    )
    assert evaluate("--suite", "babilong", "--data", data, *flags, "--out", run).status == 0
    assert all(sample["boundary"] for sample in read_samples(run) if "key-norm" in sample["scaling"])
    # A random model knows no answer, so each is put in, but for those at the longest length.
    for file in run.glob("samples/*.jsonl"):
        lines = map(json.loads, file.read_text().splitlines())
        edited = (
            s if s["length"] == "16k" else s | {"pred": f'"{s["answers"][0]}",\n', "score": 100}
            for s in lines
        )
        file.write_text("".join(json.dumps(sample) + "\n" for sample in edited))
    assert evalsuite("export", run, "--out", tmp_path).status == 0
    [folder] = tmp_path.glob("babilong_evals/*/*native")
    with (folder / "qa1_2k_longscore.csv").open(newline="") as table:
        first, _ = csv.DictReader(table)
    assert first == {"target": "garden", "output": '"garden",\n', "question": "Where is Ada?"}
    scores = evalsuite("score", folder, "--suite", "babilong", "--json").rows
    assert [scores["qa1", length]["score"] for length in ("0k", "2k", "16k")] == [100, 100, 0]
    assert evalsuite("report", run, "--out", tmp_path / "report").status == 0
    with (tmp_path / "report/tables/babilong-effective-length.csv").open(encoding="utf-8") as table:
        assert [row["effective length"] for row in csv.DictReader(table)] == ["2k", "2k"]
