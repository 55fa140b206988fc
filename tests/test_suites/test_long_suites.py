"""LongBench v2, LongBench Pro, InfiniteBench and MRCR. Each value in a table is the official scorer's."""

import json
from math import log2
from types import SimpleNamespace

import numpy as np
import pytest

from evalsuite.errors import SuiteError
from evalsuite.options import Options
from evalsuite.samples import Record
from evalsuite.suites import longbench_pro, mrcr, open_suite
from tests.support.files import (
    assert_refused,
    mrcr_row,
    pro_row,
    read_rows,
    v2_row,
    write_infinitebench,
    write_rows,
)
from tests.test_suites.workloads import answered, build, opened, shown

pytestmark = pytest.mark.usefixtures("offline")


def score(suite, task, output, answers, **fields):
    return open_suite(suite, Options()).score(
        Record(task=task, id="", pred=output, answers=answers, **fields)
    )


def in_one_turn(text):
    return f"<s><|turn|>user\n{text}<|end|><|turn|>assistant\n"


def test_published_v2_predictions(evalsuite, data):
    expected = json.loads((data / "longbench_v2/expected.json").read_text())
    run = evalsuite("score", data / "longbench_v2/results", "--suite", "longbench-v2", "--json")
    places = {"overall": ("overall", None)} | {
        name: (f"difficulty:{name}", None) for name in ("easy", "hard")
    }
    for name, place in (places | {name: ("overall", name) for name in ("short", "medium")}).items():
        assert (run.rows[place]["n"], round(run.rows[place]["score"], 1)) == (
            expected[name]["n"],
            expected[name]["acc"],
        )
    assert "284 rows, and the benchmark has 503" in run.err
    assert "judge" not in run.err


@pytest.mark.parametrize(
    ("output", "value"),
    [
        ("The correct answer is **(B)**", 100),
        ("The correct answer is A. No! The correct answer is (B)", 100),
        ("The correct answer is Because", 100),
        ("the correct answer is (B)", 0),
        ("B", 0),
        ("", 0),
    ],
)
def test_v2_extraction(output, value):
    assert score("longbench-v2", "single-doc-qa", output, ["B"]) == value


@pytest.mark.parametrize(
    ("name", "options"),
    [("0shot", {}), ("0shot_cot", {"mode": "cot"}), ("0shot_no_context", {"context": "none"})],
)
def test_v2_prompts_follow_the_official_steps(reader, data, name, options):
    folder = data / "longbench_v2"
    workload = build(
        reader,
        "longbench-v2",
        data=folder / "data.json",
        prompts=str(folder / "prompts"),
        tasks=["single-doc-qa"],
        max_length=3001,
        limit=1,
        **options,
    )
    rows = {row["_id"]: row for row in json.loads((folder / "data.json").read_text(encoding="utf-8"))}
    sample = workload.samples[0]
    text, row = (folder / f"prompts/{name}.txt").read_text(encoding="utf-8"), rows[sample.record.id]
    for mark, field in (("DOC", "context"), ("Q", "question"), *((f"C_{x}", f"choice_{x}") for x in "ABCD")):
        text = text.replace(f"${mark}$", row[field].strip())
    if len(ids := reader.tokenizer.encode(text)) > 3001:
        text = reader.tokenizer.decode(ids[: 3001 // 2] + ids[-3001 // 2 :])
    assert (shown(reader, sample), workload.protocol["templates"]) == (in_one_turn(text), "official")


def test_v2_chain_of_thought_asks_again_without_the_document(reader, tmp_path):
    file = write_rows(tmp_path / "data.jsonl", [v2_row("A long story.")])
    [first] = build(reader, "longbench-v2", data=file, mode="cot").samples
    second = first.follow_up(first.answered(" It is B. ", [1], "stop_id"))
    assert (first.decoding.max_new_tokens, second.decoding.max_new_tokens, second.follow_up) == (
        1024,
        128,
        None,
    )
    assert "(B) Not B\n" in shown(reader, second)
    assert "follows: It is B.\n" in shown(reader, second)
    assert "story" not in shown(reader, second)
    record = second.answered("The correct answer is (B)", [1], "stop_id")
    assert (record.first_output, record.prompt_tokens) == ("It is B.", len(first.tokens))


def test_v2_by_likelihood_picks_the_likeliest_letter(reader, tmp_path):
    suite = opened("longbench-v2", write_rows(tmp_path / "data.jsonl", [v2_row()]), mode="likelihood")
    [sample] = suite.build(reader).samples
    assert shown(reader, sample).endswith("assistant\nThe correct answer is")
    assert list(map(reader.tokenizer.decode, sample.continuations.values())) == [
        " (A)",
        " (B)",
        " (C)",
        " (D)",
    ]
    assert [suite.score(sample.chosen(values)) for values in ([-3, -1, -2, -4], [-1, -2, -3, -4])] == [100, 0]


@pytest.mark.parametrize(
    ("task", "output", "value"),
    [
        ("t1.1", "[Answer]\nb\na\nc", (2 + 3 / log2(3) + 1 / 2) / (3 + 2 / log2(3) + 1 / 2)),
        ("t1.2", "a\n\nb\nc\na", (2 / log2(3) + 1 / 2) / (3 + 2 / log2(3) + 1 / 2)),
        ("t2.1", "a\nc", 1),
        ("t2.2", "a\nc\nb\nx", 2 / 6),
        ("t6.3", "a", 0),
        ("t3.1", "[Answer] x [Answer]  A \nb", 1),
        ("t11.1", "[Answer]x\n[答案]a", 0),
        ("t11.2", "x[答案]a", 1),
        ("t5.1", "a\na\nx", 2 / 5),
        ("t8.1", "a b\nc", 1 / 3),
        ("t10.1", " ", 0),
    ],
)
def test_pro_metrics(task, output, value):
    assert score("longbench-pro", task, output, ["A", "b", "c"]) == pytest.approx(100 * value)


def test_pro_prompts_and_budgets(reader, tmp_path):
    rows = [pro_row(context=" Text."), pro_row(id="longer", token_length="16k")]
    options = {"data": write_rows(tmp_path / "pro.jsonl", rows), "lengths": ["8k"]}
    found = [
        s for mode in ("direct", "cot") for s in build(reader, "longbench-pro", mode=mode, **options).samples
    ]
    assert [(shown(reader, sample), sample.decoding.max_new_tokens) for sample in found] == [
        (in_one_turn("Text.\n\n\n\nWhy?"), 1024),
        (in_one_turn("Text.\n\n\n\nThink: why?"), 8192),
    ]


def test_pro_averages_runs_within_questions_and_labels_another_embedder(evalsuite, tmp_path, monkeypatch):
    embedder = SimpleNamespace(encode=len, similarity=lambda gold, output: np.array([0.2, 0.6]))
    monkeypatch.setattr(longbench_pro, "load_embedder", lambda name: embedder)
    runs = [pro_row(prediction=output, bon_idx=n, difficulty="Hard") for n, output in enumerate("AAB", 1)]
    write_rows(tmp_path / "run_1-of-2.jsonl", runs)
    write_rows(
        tmp_path / "run_2-of-2.jsonl", [pro_row("T4.1 Summary", ["x", "a b"], prediction="A  b", bon_idx=1)]
    )
    command = ("score", tmp_path, "--suite", "longbench-pro", "--json")
    assert_refused(evalsuite(*command), "--embedder Qwen/Qwen3-Embedding-8B")
    rows = evalsuite(*command, "--embedder", "small").rows
    assert rows["overall", 8192]["score"] == pytest.approx((200 / 3 + 80) / 2)
    assert [rows[task, None].get("comparable") for task in ("t4.1", "overall", "difficulty:hard")] == [
        False,
        False,
        None,
    ]
    assert (
        "comparable" not in evalsuite(*command, "--embedder", "Qwen/Qwen3-Embedding-8B").rows["overall", None]
    )


def test_published_infinitebench_predictions_row_by_row(data):
    folder = data / "infinitebench/pred/gpt4"
    expected = {task: own["rows"] for task, own in json.loads((folder / "expected.json").read_text()).items()}
    tasks = [task for task, rows in expected.items() if rows]
    suite = open_suite("infinitebench", Options(tasks=tasks, rules="2024-06"))
    found = [suite.score(record) / 100 for record in suite.read_predictions(str(folder))]
    assert found == pytest.approx([value for task in tasks for value in expected[task]])
    assert len(tasks) == 10


def test_published_infinitebench_predictions_under_the_revised_rules(evalsuite, data):
    expected = {"code_debug": 52.3, "longdialogue_qa_eng": 8.5, "longbook_choice_eng": 68.1}
    flags = ("--suite", "infinitebench", "--tasks", *expected, "--json")
    rows = evalsuite("score", data / "infinitebench/pred/gpt4", *flags).rows
    assert {task: round(rows[task, None]["score"], 1) for task in expected} == expected


@pytest.mark.parametrize(
    ("task", "output", "revised", "earlier"),
    [
        ("code_debug", " C", 100, 0),
        ("code_debug", "blue has it", 100, 0),
        ("code_debug", "Could be A", 100, 0),
        ("code_debug", "not A but C\nor B", 100, 0),
        ("code_debug", "so C, I think", 0, 0),
        ("code_debug", "A\nor C", 0, 0),
        ("code_debug", "C. Not A", 100, 100),
        ("longbook_choice_eng", "Because of C", 100, 0),
        ("longbook_choice_eng", "(C)", 100, 0),
        ("longbook_choice_eng", "(C) or (A)", 0, 0),
        ("longdialogue_qa_eng", "sam", 100, 0),
        ("longdialogue_qa_eng", "Grace", 100, 0),
        ("longdialogue_qa_eng", "Ace.", 100, 100),
        ("longdialogue_qa_eng", "Tom", 0, 0),
    ],
)
def test_infinitebench_has_two_editions_of_three_rules(evalsuite, tmp_path, task, output, revised, earlier):
    gold = ["ACE", "Sam"] if task == "longdialogue_qa_eng" else ["blue", "C"]
    write_rows(tmp_path / f"preds_{task}.jsonl", [{"id": 0, "pred": output, "label": gold}])
    command = ("score", tmp_path, "--suite", "infinitebench", "--json")
    runs = (evalsuite(*command), evalsuite(*command, "--rules", "2024-06"))
    assert [run.rows[task, None]["score"] for run in runs] == [revised, earlier]


def test_an_infinitebench_run_keeps_its_rules_until_others_are_named(evaluate, evalsuite, tmp_path):
    data, run = write_infinitebench(tmp_path / "data"), tmp_path / "run"
    command = ("--suite", "infinitebench", "--data", data, "--tasks", "code_debug", "--out", run)
    assert evaluate(*command, "--rules", "2024-06").status == 0
    assert_refused(evaluate(*command, "--rules", "revised"), 'rules was "2024-06"')
    [file] = run.glob("samples/*")
    write_rows(file, [sample | {"pred": " C", "score": 0.0} for sample in read_rows(file)])
    for flags, value in (((), 0), (("--rules", "revised"), 100)):
        assert evalsuite("score", run, "--json", *flags).rows["code_debug", None]["score"] == value
        assert f"native has {value}.0" in evalsuite("report", run, *flags).out


@pytest.mark.parametrize(
    ("task", "gold", "output", "value"),
    [
        ("passkey", ["12"], "7 or 12", 0),
        ("kv_retrieval", ["a-b"], 'it is:"a-b".', 1),
        ("longbook_choice_eng", ["blue", "C"], "I say the answer is: blue!", 1),
        ("longbook_choice_eng", ["blue", "C"], "it is C, not A", 1),
        ("code_debug", ["blue", "C"], "The bug is:\n**Option C**", 1),
        ("code_run", -7, "it is `-7`.", 1),
        ("code_run", "7", "7 or so", 0),
        ("math_find", 88, "88.0", 0),
        ("math_find", [88.0], "88", 1),
        ("math_calc", [[1, 4, 8, 9]], "[1, 4, 7, 9]", 0.5),
        ("longbook_qa_chn", ["北京 大学"], "北京。", 2 / 3),
        ("longbook_sum_eng", ["a b\nc d"], "c d\na b", 1),
    ],
)
def test_infinitebench_rules(evalsuite, tmp_path, task, gold, output, value):
    write_rows(tmp_path / f"preds_{task}.jsonl", [{"id": 0, "pred": output, "label": gold}])
    row = evalsuite("score", tmp_path, "--suite", "infinitebench", "--json").rows[task, None]
    assert row["score"] == pytest.approx(100 * value)


def test_infinitebench_fills_the_authors_fields_and_never_runs_their_file(reader, tmp_path):
    templates = {
        "code_run": "{func}|{func_call}|{context}",
        "math_find": "{prefix}|{context}",
        "code_debug": "{OPTION_D}{context}",
    }
    (tmp_path / "prompt.py").write_text(f"raise SystemExit\nyarn_mistral_templates = {templates}")
    options = {"data": write_infinitebench(tmp_path / "data", "T"), "prompts": str(tmp_path / "prompt.py")}
    samples = build(reader, "infinitebench", tasks=list(templates), **options).samples
    assert [(shown(reader, sample), sample.record.answers) for sample in samples] == [
        ("<s>func_12|func_12(-3)|T", ["-7"]),
        ("<s>What is the second largest number in the following list?|T", ["88"]),
        ("<s>greyT", ["blue", "C"]),
    ]
    with pytest.raises(SuiteError, match="has no template for passkey"):
        opened("infinitebench", **options)


@pytest.mark.parametrize("rules", ["revised", "2024-06"])
def test_infinitebench_by_likelihood_takes_the_two_choice_tasks(reader, tmp_path, rules):
    suite = opened("infinitebench", write_infinitebench(tmp_path), mode="likelihood", rules=rules)
    scores = [
        [suite.score(sample.chosen(row)) for row in np.eye(4)] for sample in suite.build(reader).samples
    ]
    assert scores == [[0, 0, 100, 0]] * 2


@pytest.mark.parametrize(
    ("output", "value"), [("x7Qabcd", 100), ("x7Qab", 200 / 3), (" x7Qabcd", 0), ("abcd", 0)]
)
def test_mrcr_grade(output, value):
    assert score("mrcr", "2needle", output, ["x7Qabcd"], required_prefix="x7Q") == pytest.approx(value)


def test_mrcr_bins():
    edges = {4095: 4096, 4096: 8192, 8192: 8192, 8193: 16384, 524289: 1048576}
    assert {tokens: mrcr.upper_edge(tokens) for tokens in edges} == edges


def test_mrcr_renders_every_turn_and_labels_its_bins(reader, tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [mrcr_row(), mrcr_row("la " * 1500, 4)])
    suite = opened("mrcr", file)
    workload = suite.build(reader)
    turns = "".join(f"<|turn|>{t['role']}\n{t['content']}<|end|>" for t in json.loads(mrcr_row()["prompt"]))
    assert shown(reader, workload.samples[0]) == f"<s>{turns}<|turn|>assistant\n"
    assert workload.protocol["stand_ins"] == {"o200k_base": "the model's tokenizer"}
    scores = answered(suite, workload.samples, lambda sample: "x7QRoses are red.")
    assert (scores["2needle", 4096], scores["4needle", 16384] < 1) == (100, True)
    [plain] = build(reader, "mrcr", data=file, chat_format="none", lengths=["4k"]).samples
    assert shown(reader, plain).endswith(
        "Assistant:\nRoses are red.\n\nUser:\nPrepend x7Q to the 2nd poem.\n\nAssistant:\n"
    )


@pytest.mark.parametrize(
    ("suite", "rows", "phrase"),
    [
        ("longbench-v2", [v2_row(answer="E")], "line 1: 'answer' should be one of A, B, C, D"),
        ("longbench-v2", [v2_row(_id="a"), v2_row(_id="a")], "already that of"),
        ("longbench-pro", [pro_row("T12.1 New")], "from T1.1 to T11.2"),
        ("longbench-pro", [pro_row("T4.2 Summary")], "--embedder"),
        ("mrcr", [mrcr_row(prompt="[{")], "'prompt', line 1: not valid JSON"),
        ("mrcr", [mrcr_row(needles=3)], "2, 4 or 8"),
        ("infinitebench", [{"context": "", "answer": "x", "options": list("abcd")}], "one of the 'options'"),
    ],
)
def test_bad_rows(evaluate, tmp_path, suite, rows, phrase):
    assert_refused(
        evaluate("--suite", suite, "--data", write_rows(tmp_path / "code_debug.jsonl", rows)), phrase
    )


@pytest.mark.parametrize("suite", ["longbench-v2", "longbench-pro", "infinitebench", "mrcr", "ruler"])
def test_a_run_exports_to_files_that_score_the_same(evaluate, evalsuite, tmp_path, suite):
    rows = {"longbench-v2": [v2_row()], "longbench-pro": [pro_row()], "mrcr": [mrcr_row()]}
    if suite == "infinitebench":
        flags = ["--data", write_infinitebench(tmp_path / "data")]
    elif suite == "ruler":
        flags = ["--tasks", "fwe", "--lengths", "1k", "--limit", "1"]
    else:
        flags = ["--data", write_rows(tmp_path / "rows.jsonl", rows[suite])]
    assert evaluate("--suite", suite, *flags, "--max-new-tokens", "1", "--out", tmp_path / "run").status == 0
    # Right answers, so that a field lost on the way would show.
    [file] = (tmp_path / "run").glob("samples/*")
    cue = "The correct answer is " * (suite == "longbench-v2")
    write_rows(file, [sample | {"pred": cue + " ".join(sample["answers"])} for sample in read_rows(file)])
    assert evalsuite("export", tmp_path / "run", "--out", tmp_path / "out").status == 0
    ours, theirs = (
        {
            place: row["score"]
            for place, row in evalsuite("score", tmp_path / name, "--suite", suite, "--json").rows.items()
        }
        for name in ("run", "out")
    )
    assert ours == theirs
    assert ours["overall", None] > 50
    if suite == "longbench-pro":  # whose scorer gives 0 to a task that lacks its whole name
        [row] = read_rows(next((tmp_path / "out").glob("output/*/predictions.jsonl")))
        names = "T3. Evidence-Grounded QA", "T3.2 Single-Hop Fact QA"
        assert (row["primary_task"], row["secondary_task"], row["bon_idx"]) == (*names, 1)
