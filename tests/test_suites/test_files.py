"""Files as people really save them."""

import csv
import io
import json
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalsuite.data.rows import read_rows
from tests.support.files import assert_refused, write_rows

ROWS = [{"pred": "a cat\u2028sat", "answers": ["cat"]}, {"pred": 'dog; "x",\ny', "answers": ["dog x y"]}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
CLEAN = "\n".join(LINES) + "\n"


def as_csv(delimiter=",", header=("pred", "answers"), cell=lambda answers: answers[0], rows=ROWS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(
        [header, *([r["pred"], cell(r["answers"])] for r in rows)]
    )
    return text.getvalue()


@pytest.fixture
def score(evalsuite, tmp_path):
    def run(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return evalsuite("score", tmp_path, "--suite", "longbench", "--json")

    return run


VARIANTS = {
    "clean": ("qasper.jsonl", CLEAN),
    "byte-order mark": ("qasper.jsonl", "\ufeff" + CLEAN),
    "CRLF": ("qasper.jsonl", CLEAN.replace("\n", "\r\n")),
    "blank lines": ("qasper.jsonl", "\n" + "\n \n".join(LINES)),
    "array": ("qasper.jsonl", json.dumps(ROWS, indent=2)),
    "capitals": ("Qasper.JSON", CLEAN.replace('"pred"', '"Pred"')),
    "bare answer": ("qasper.jsonl", CLEAN.replace("[", "").replace("]", "")),
    "commas": ("qasper.csv", "\ufeff" + as_csv()),
    "semicolons": ("qasper.csv", as_csv(";", ("Pred", " ANSWERS "))),
    "tabs": ("qasper.tsv", as_csv("\t")),
    "title and empty rows": ("qasper.csv", "My run, final\n\n" + as_csv() + ",\n\n"),
    "JSON list in a cell": ("qasper.csv", as_csv(cell=lambda answers: json.dumps(["no", *answers]))),
    "numpy list in a cell": (
        "qasper.csv",
        as_csv(cell=lambda answers: str(np.array(["no's", *answers, "x" * 80]))),
    ),
    "pandas list in a cell": ("qasper.csv", as_csv(cell=lambda answers: str(["no", *answers]))),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_score_as_the_clean_file(score, variant):
    row = score(*VARIANTS[variant]).rows["qasper", None]
    assert (row["n"], row["score"]) == (2, pytest.approx((200 / 3 + 100) / 2))


@pytest.mark.parametrize(
    ("name", "content", "place", "cause"),
    [
        ("qasper.jsonl", "", "line 1", "empty"),
        ("qasper.jsonl", "[]", "line 1", "no rows"),
        ("qasper.jsonl", "\n" + CLEAN[:-9], "line 3", "cut off"),
        ("qasper.json", json.dumps(ROWS, indent=1)[:30], "line 3", "cut off"),
        ("qasper.jsonl", CLEAN.encode("utf-16"), "line 1", "not UTF-8"),
        ("qasper.jsonl", CLEAN.encode() + "é".encode("latin-1"), "line 3", "not UTF-8"),
        ("qasper.jsonl", CLEAN + "7", "line 3", "expected an object"),
        ("qasper.jsonl", CLEAN + '{"answers": ["a"]}', "line 3", "'pred' is missing"),
        ("qasper.jsonl", '{"pred": "a", "answers": []}', "line 1", "'answers' is empty"),
        ("qasper.jsonl", '{"pred": ["a"], "answers": "a"}', "line 1", "should hold text"),
        ("trec.jsonl", CLEAN, "line 1", "'all_classes' is missing"),
        ("passage_retrieval_en.jsonl", CLEAN, "line 1", "name a paragraph"),
        ("qasper.csv", "output,gold\na,b", "line 1", "pred, answers"),
        ("qasper.csv", "pred,answers\na,['Ro", "line 2", "cut off"),
        ("qasper.csv", "pred,gold\na,b", "line 1", "columns: answers"),
        ("qasper.jsonl", '{"pred": NaN, "answers": "a"}', "line 1", "'pred' is missing"),
        ("qasper.jsonl", '{"_id": 1, "pred": "", "answers": "a"}\n' * 2, "line 2", "already that of"),
        ("qasper.csv", "pred,answers,Pred\na,b,c", "line 1", "same name"),
        ("qasper.csv", "pred,answers\na,b\nc,d,e", "line 3", "3 cells"),
        ("qasper.csv", 'pred,answers\na,b\nc,"d', "line 3", "cut off"),
    ],
)
def test_a_bad_file_names_itself_the_line_and_the_cause(score, name, content, place, cause):
    assert_refused(score(name, content), name, place, cause)


def test_a_file_that_matches_no_task_gets_a_warning(score, tmp_path):
    write_rows(tmp_path / "hotpot_qa.jsonl", ROWS)
    result = score("qasper.jsonl", CLEAN)
    assert result.status == 0
    assert "hotpot_qa.jsonl matches no task, and is left out. Did you mean 'hotpotqa'?" in result.err


@pytest.mark.parametrize("cell", ["8", "[8]", "[7 8]", '"[7, 8]"'])
def test_numbers_in_a_cell(score, cell):
    assert score("passage_count.csv", f"pred,answers\n8,{cell}").results[0]["score"] == 100


@pytest.mark.parametrize(("header", "pred"), [("answers, pred", "x"), ("answers,pred", " x")])
def test_a_space_after_the_separator_is_padding_if_the_header_has_it(tmp_path, header, pred):
    (tmp_path / "a.csv").write_text(f"{header}\ny, x")
    assert read_rows(tmp_path / "a.csv", [["pred"]])[0].text("pred") == pred


def test_suspicious_predictions_get_warnings(score):
    warnings = score("qasper.csv", "pred,answers\n,a\n,b").err
    assert "every 'pred' is empty" in warnings
    assert "2 rows, and the benchmark has 200" in warnings


def test_two_models_are_not_merged(score, tmp_path):
    write_rows(tmp_path / "other-model/hotpotqa.jsonl", ROWS)
    assert_refused(score("qasper.jsonl", CLEAN), "several folders")


def test_another_programs_manifest_is_no_run_folder(score, tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "theirs"}')
    assert score("qasper.jsonl", CLEAN).status == 0


def test_two_files_for_one_task_are_refused(score, tmp_path):
    write_rows(tmp_path / "other-model/qasper.jsonl", ROWS)
    assert_refused(score("qasper.jsonl", CLEAN), "both", "other-model")


def test_a_zip_reads_as_its_folder(evalsuite, tmp_path):
    with zipfile.ZipFile(tmp_path / "pred.zip", "w") as archive:
        archive.writestr("pred/qasper.jsonl", "\ufeff" + CLEAN)
        archive.writestr("__MACOSX/pred/._qasper.jsonl", b"\0")
    assert evalsuite("score", tmp_path / "pred.zip", "--suite", "longbench", "--json").results[0]["n"] == 2
    (tmp_path / "pred.zip").write_bytes((tmp_path / "pred.zip").read_bytes()[:60])
    assert_refused(evalsuite("score", tmp_path / "pred.zip", "--suite", "longbench"), "pred.zip")


@given(
    texts=st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r")), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;\t"),
)
def test_any_text_survives_both_formats(tmp_path_factory, texts, delimiter):
    folder, rows = tmp_path_factory.mktemp("rows"), [{"pred": text, "answers": ["x"]} for text in texts]
    (folder / "a.csv").write_bytes(as_csv(delimiter, rows=rows).encode())
    for file in (folder / "a.csv", write_rows(folder / "a.jsonl", rows)):
        assert [row.text("pred") for row in read_rows(file, [["pred"], ["answers"]])] == texts
