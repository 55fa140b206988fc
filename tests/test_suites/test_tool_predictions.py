"""kvpress's and KVCache-Factory's files, written with the libraries that they write them with."""

import json

import pyarrow
import pytest
import yaml

from tests.support.files import assert_refused
from tests.test_report.made_runs import read_csv, samples, write_run

RULER = [
    {"task": "niah_multivalue", "answer": ["11", "22"], "predicted_answer": " 11, and\n22"},
    {"task": "niah_multivalue", "answer": ["33", "44"], "predicted_answer": "44"},
    {"task": "qa_1", "answer": ["it's", 'a "b", c', "x" * 90], "predicted_answer": 'A "b", c'},
    {"task": "qa_1", "answer": ["007"], "predicted_answer": ""},
]
CLASSES = [f"class {index}'s name" for index in range(50)]


def kvpress(top, dataset, part, rows, press="snapkv", ratio=0.5, **settings):
    folder = top / f"{dataset}__{part}__org--tiny__{press}__{ratio:.2f}"
    folder.mkdir(parents=True)
    # Arrow makes numpy arrays of the lists, as it does for a data set.
    pyarrow.Table.from_pylist(rows).to_pandas().to_csv(folder / "predictions.csv", index=False)
    config = {"dataset": dataset, "data_dir": part, "model": "org/tiny", "press_name": press}
    config |= {"compression_ratio": ratio, "fraction": 1.0, "query_aware": False, "max_new_tokens": None}
    (folder / "config.yaml").write_text(yaml.dump(config | {"model_kwargs": {"object": (1j,)}} | settings))
    (folder / "metrics.json").write_text("0")
    return folder


def factory(folder, method, outputs):
    folder.mkdir(parents=True, exist_ok=True)
    rows = ({"prompt": "?", "answers": [f"answer {i}"], "pred": text} for i, text in enumerate(outputs))
    (folder / f"{method}.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "metrics.json").write_text("{}")


def longbench(task, outputs, **fields):
    return [
        {"task": task, "answers": [f"answer {i}"], "predicted_answer": text, "all_classes": None} | fields
        for i, text in enumerate(outputs)
    ]


@pytest.fixture
def scores(evalsuite):
    def run(*arguments):
        result = evalsuite("score", *arguments, "--json")
        assert result.status == 0, result.err
        rows = json.loads(result.out)["results"]
        return {(r["model"], r["scaling"], r["task"], r["length"]): r["score"] for r in rows}

    return run


def test_kvpress_on_ruler(scores, tmp_path):
    folder = kvpress(tmp_path, "ruler", "4096", RULER, query_aware=True)
    assert "['11' '22']" in (folder / "predictions.csv").read_text()
    arm = "org/tiny", "snapkv:compression_ratio=0.5,query_aware=true"
    for path in (tmp_path, folder, folder / "predictions.csv"):
        found = scores(path)
        assert (found[*arm, "niah_multivalue", 4096], found[*arm, "qa_1", 4096]) == (75, 50)
    assert {task for _, _, task, _ in scores(folder, "--tasks", "qa_1")} == {"qa_1", "overall"}


def test_kvpress_without_its_config(scores, evalsuite, tmp_path):
    folder = kvpress(tmp_path, "ruler", "4096", RULER)
    (folder / "config.yaml").unlink()
    assert scores(folder)["org/tiny", "snapkv:0.50", "qa_1", 4096] == 50
    folder = folder.rename(tmp_path / "mine")
    assert_refused(evalsuite("score", folder), "--suite")
    assert scores(folder, "--suite", "ruler")["mine", "", "qa_1", None] == 50


def test_kvpress_on_the_other_benchmarks(scores, evalsuite, tmp_path):
    trec = longbench("trec", [CLASSES[7], CLASSES[8]], answers=[CLASSES[7]], all_classes=CLASSES, length=5000)
    kvpress(tmp_path, "longbench", "trec", trec)
    kvpress(tmp_path, "longbench-e", "trec_e", trec)
    v2 = {"domain": "Single-Document QA", "difficulty": "easy", "length": "short", "answer": "B"}
    kvpress(
        tmp_path,
        "longbench-v2",
        "0shot",
        [v2 | {"predicted_answer": f"The correct answer is ({x})"} for x in "AB"],
    )
    kvpress(
        tmp_path,
        "infinitebench",
        "passkey",
        [{"task": "passkey", "answer": ["71"], "predicted_answer": x} for x in ("71.", "7")],
    )
    places = {
        "longbench": ("trec", None),
        "longbench-e": ("trec", "4-8k"),
        "longbench-v2": ("single-doc-qa", "short"),
        "infinitebench": ("passkey", None),
    }
    for suite, place in places.items():
        assert scores(tmp_path, "--suite", suite)["org/tiny", "snapkv:compression_ratio=0.5", *place] == 50
    assert_refused(evalsuite("score", tmp_path), "choose one with --suite")


def test_an_output_that_kvpress_scores_otherwise_gets_a_warning(evalsuite, tmp_path):
    result = evalsuite(
        "score", kvpress(tmp_path, "longbench", "lcc", longbench("lcc", ["    answer 0", "x"]))
    )
    assert "1 outputs score otherwise in kvpress" in result.err


def test_kvcache_factory(scores, evalsuite, tmp_path):
    factory(tmp_path / "llama_3_128/qasper", "SnapKV", ["answer 0", "no"])
    factory(tmp_path / "llama_3_128/qasper", "FullKV", ["answer 0", "answer 1"])
    factory(tmp_path / "llama_3_64/qasper", "SnapKV", ["no", "no"])
    factory(tmp_path / "llama_3_64/8192/vt", "H2O", ["no", "Answer 1"])
    (tmp_path / "llama_3_64/results.csv").write_text("dataset,qasper\n")
    found = scores(tmp_path, "--suite", "longbench")
    assert {key[:2]: score for key, score in found.items() if key[2] == "qasper"} == {
        ("llama_3", "FullKV:capacity=128"): 100,
        ("llama_3", "SnapKV:capacity=128"): 50,
        ("llama_3", "SnapKV:capacity=64"): 0,
    }
    assert scores(tmp_path / "llama_3_64/8192/vt/H2O.json")["llama_3", "H2O:capacity=64", "vt", 8192] == 50
    assert "left out" not in evalsuite("score", tmp_path, "--suite", "ruler").err


def test_a_report_joins_a_methods_tasks_and_takes_the_whole_cache_as_baseline(evalsuite, tmp_path):
    folders = [
        kvpress(tmp_path / "in", "longbench", task, longbench(task, outputs), press, ratio)
        for press, ratio, outputs in (
            ("knorm", 0.5, ["answer 0", "no"]),
            ("no_press", 0.0, ["answer 0", "answer 1"]),
        )
        for task in ("qasper", "hotpotqa")
    ]
    assert evalsuite("report", *folders, "--out", tmp_path).status == 0
    [row] = read_csv(tmp_path / "tables/longbench-differences.csv")
    assert (row["method"], row["n"], row["difference"]) == ("knorm:compression_ratio=0.5", "4", "-50.0")

    ours = write_run(tmp_path / "run", samples("native", [100, 100]))
    result = evalsuite("report", ours, tmp_path / "in", "--tasks", "qasper")
    assert "org/tiny: no_press differs from tiny: native in the program that made it" in result.out


@pytest.mark.parametrize(
    ("dataset", "rows", "cause"),
    [
        ("loogle", RULER, "predictions of loogle, which has no scorer here"),
        ("ruler", [{"predicted_answer": "a", "compression_ratio": 0.5}], "no column answer"),
        ("ruler", [RULER[0] | {"task": "niah_9"}], "line 2: 'niah_9' is not a task of ruler"),
        ("ruler", [RULER[0] | {"answer": ["1"] * 1001}], "cut off"),  # numpy leaves out the middle
        ("infinitebench", [RULER[0] | {"task": "code_debug"}], "code_debug cannot be scored"),
    ],
)
def test_what_cannot_be_scored_is_refused(evalsuite, tmp_path, dataset, rows, cause):
    folder = kvpress(tmp_path, dataset, "part", rows)
    for verb in ("score", "report"):
        assert_refused(evalsuite(verb, folder), cause)


def test_tasks_leaves_out_one_that_cannot_be_scored(evalsuite, tmp_path):
    for task in ("passkey", "code_debug"):
        kvpress(tmp_path, "infinitebench", task, [{"task": task, "answer": ["71"], "predicted_answer": "71"}])
    assert evalsuite("score", tmp_path, "--tasks", "passkey", "--json").rows["passkey", None]["score"] == 100


def test_a_repeated_run_and_a_damaged_config_are_refused(evalsuite, tmp_path):
    first = kvpress(tmp_path, "ruler", "4096", RULER)
    second = kvpress(tmp_path / "again", "ruler", "4096", RULER).rename(first / "1")
    assert_refused(evalsuite("score", first), first / "predictions.csv", second / "predictions.csv")
    assert_refused(evalsuite("score", second, "--suite", "longbench"), "of ruler, not longbench")
    for text, cause in (("a: [", "not valid YAML"), ("- a", "lacks dataset, model, press_name")):
        (second / "config.yaml").write_text(text)
        assert_refused(evalsuite("score", second), cause)
