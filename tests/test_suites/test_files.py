"""Files as people really save them."""

import csv
import gzip
import io
import json
import zipfile

import numpy as np
import pandas as pd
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
    "gzipped": ("qasper.jsonl.gz", gzip.compress(CLEAN.encode())),
    "gzipped in two parts": ("qasper.JSONL.GZ", b"".join(gzip.compress(f"{x}\r\n".encode()) for x in LINES)),
    "gzipped tabs": ("qasper.tsv.gz", gzip.compress(as_csv("\t").encode())),
    "SQuAD as JSON": ("qasper.csv", as_csv(cell=lambda a: json.dumps({"text": a, "answer_start": [None]}))),
    "SQuAD from pandas": ("qasper.csv", as_csv(cell=lambda a: str({"answer_start": [0], "text": a}))),
    "SQuAD from datasets": (
        "qasper.csv",
        as_csv(
            cell=lambda a: str({"text": np.array(["x" * 80, *a], object), "answer_start": np.int32([0, 1])})
        ),
    ),
    "SQuAD's own list": ("qasper.csv", as_csv(cell=lambda a: str([{"text": "no"}, {"text": a[0]}]))),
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
        ("qasper.csv", "pred,answers\na,{'text': ['Ro", "line 2", "SQuAD"),
        ("qasper.csv", "pred,answers\na,{'text': []}", "line 2", "'answers' is empty"),
        ("qasper.csv", "pred,answers\na,{'answer_start': [1]}", "line 2", "should hold text"),
        ("qasper.csv", "pred,answers\na,{'text': " + "[" * 5000, "line 2", "SQuAD"),
        ("qasper.csv", 'pred,answers\na,"[""a"",' + "[" * 5000 + '"', "line 2", "like a list"),
        ("qasper.jsonl", '{"pred": "a", "answers": [NaN]}', "line 1", "should hold text"),
        ("qasper.jsonl", CLEAN + '{"pred": ' + "[" * 100_000, "line 3", "100 levels"),
        ("qasper.jsonl", CLEAN + '{"pred": ' + "[" * 100 + "]" * 100 + "}", "line 3", "100 levels"),
        ("qasper.jsonl", CLEAN + '{"pred": ' + "1" * 5000 + "}", "line 3", "too many digits"),
        ("qasper.jsonl.gz", gzip.compress(CLEAN.encode())[:-12], "cannot read", "damaged"),
        ("qasper.jsonl.gz", CLEAN, "cannot read", "Not a gzipped file"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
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
    assert "every output of qasper is empty" in warnings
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


def answers_in(file):
    return [row.answers() for row in read_rows(file, [["answers"]])]


SAVERS = {
    "a.csv": lambda frame, file: frame.to_csv(file),
    "a.csv.gz": lambda frame, file: frame.to_csv(file),
    "a.jsonl": lambda frame, file: frame.to_json(file, orient="records", lines=True),
    "a.parquet": lambda frame, file: frame.to_parquet(file),
}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ([7.0, -20.0, 2.5], [["7"], ["-20"], ["2.5"]]),
        ([np.array([7.0, 10.0]), [0.5]], [["7", "10"], ["0.5"]]),
        (["3.10", "3.0", "007"], [["3.10"], ["3.0"], ["007"]]),
    ],
)
def test_a_whole_float_is_an_integer_and_text_is_kept(tmp_path, name, column, expected):
    SAVERS[name](pd.DataFrame({"answers": column}), tmp_path / name)
    assert answers_in(tmp_path / name) == expected


def test_a_count_stored_as_a_float_scores(score):
    assert score("passage_count.csv", "pred,answers\n7,7.0\n8,9.0").results[0]["score"] == 50


@pytest.mark.parametrize(("cell", "warning"), [("7.0", "holds text too"), ("{'value': 7}", "holds objects")])
def test_a_cell_that_may_be_more_than_text_gets_a_warning(tmp_path, caplog, cell, warning):
    (tmp_path / "a.csv").write_text(f"id,answers\n1,{cell}\n2,Paris")
    assert answers_in(tmp_path / "a.csv") == [[cell], ["Paris"]]
    assert warning in caplog.text


def test_infinitebench_keeps_its_own_number_rules(evalsuite, tmp_path):
    """The authors' math_find takes the output 88.0 for a float, and not for an integer."""
    rows = [{"prediction": "88.0", "ground_truth": gold} for gold in (88.0, 88)]
    write_rows(tmp_path / "math_find.jsonl", rows)
    write_rows(tmp_path / "passkey.jsonl", [{"prediction": "71432", "ground_truth": 71432.0}])
    found = evalsuite("score", tmp_path, "--suite", "infinitebench", "--json").rows
    assert (found["math_find", None]["score"], found["passkey", None]["score"]) == (50, 100)


def with_stray_quotes(delimiter):
    outputs = ["cat"] * 29 + ['"a cat'] + ["cat"] * 139 + ['a cat of 12"'] + ["cat"] * 30
    return f"pred{delimiter}answers\n" + "".join(f"{pred}{delimiter}cat\n" for pred in outputs)


def test_rows_between_stray_quotes_are_not_lost_in_silence(score, tmp_path):
    assert_refused(score("qasper.tsv", with_stray_quotes("\t")), "line 31", "up to 171", "quotes doubled")
    (tmp_path / "qasper.tsv").unlink()
    assert (
        "line 31: quotes make one row of the lines up to 171"
        in score("qasper.csv", with_stray_quotes(",")).err
    )


def test_stray_quotes_beside_a_real_cell_of_two_lines_get_a_warning(score):
    assert "up to 171" in score("qasper.tsv", with_stray_quotes("\t") + '"a\ncat"\tcat\n').err


def test_stray_quotes_beside_a_real_cell_get_a_warning_with_commas_too(score):
    assert "up to 171" in score("qasper.csv", with_stray_quotes(",") + '"a\ncat",cat\n').err


def test_prose_with_a_comma_in_each_line_is_no_stray_quote(tmp_path, caplog):
    texts = ["Roses are red\nviolets, blue", "one\ntwo\nthree\nfour"]
    pd.DataFrame({"id": [1, 2], "answers": texts}).to_csv(tmp_path / "a.csv", index=False)
    assert (answers_in(tmp_path / "a.csv"), caplog.text) == ([[text] for text in texts], "")


def test_code_that_is_indented_by_tabs_is_one_cell(tmp_path, caplog):
    code = "def f():\n\tx = 1\n\treturn x"
    pd.DataFrame({"id": [1], "answers": [code]}).to_csv(tmp_path / "a.tsv", sep="\t", index=False)
    assert (answers_in(tmp_path / "a.tsv"), caplog.text) == ([[code]], "")


@pytest.mark.parametrize(
    ("offset", "byte", "cause"), [(8, 1, "encrypted; unpack"), (10, 9, "compression"), (16, 0, "damaged")]
)
def test_a_zip_that_cannot_be_read_is_refused(evalsuite, tmp_path, offset, byte, cause):
    """The offsets are those of the flags, the method and the checksum in the zip's directory."""
    with zipfile.ZipFile(file := tmp_path / "pred.zip", "w") as archive:
        archive.writestr("qasper.jsonl", CLEAN)
    content = bytearray(file.read_bytes())
    content[content.index(b"PK\1\2") + offset] = byte
    file.write_bytes(content)
    assert_refused(evalsuite("score", file, "--suite", "longbench"), "pred.zip", cause)


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("name", ["qasper.jsonl", "/hotpotqa.jsonl"])
def test_a_zip_hides_no_file(evalsuite, tmp_path, name):
    with zipfile.ZipFile(tmp_path / "pred.zip", "w") as archive:
        archive.writestr("qasper.jsonl", CLEAN)
        archive.writestr(name, CLEAN)
    assert_refused(evalsuite("score", tmp_path / "pred.zip", "--suite", "longbench"), name, "unpack")


def test_a_folder_that_links_to_itself_is_not_read_again_and_again(evaluate, tmp_path):
    (tmp_path / "book.txt").write_text("A book. " * 100)
    (tmp_path / "again").symlink_to(tmp_path)
    assert_refused(evaluate("--suite", "perplexity", "--data", tmp_path, "--lengths", "50"), "links back")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("model = " + "[" * 5000, "100 levels"),
        ("model" + ".a" * 2000 + " = 1", "100 levels"),
        ("limit = " + "1" * 5000, "not TOML"),
    ],
    ids=["lists", "keys", "digits"],
)
def test_a_config_that_python_cannot_hold_is_refused(evaluate, tmp_path, text, cause):
    (tmp_path / "grid.toml").write_text(text)
    assert_refused(evaluate("--config", tmp_path / "grid.toml"), "grid.toml", cause)


@pytest.mark.parametrize("source", ["TASKS = " + "-" * 50_000 + "1", "TASKS = [1]"], ids=["deep", "no dict"])
def test_a_script_of_templates_that_is_misshapen_is_refused(evaluate, tmp_path, source):
    (tmp_path / "constants.py").write_text(source)
    flags = ("--suite", "ruler", "--tasks", "vt", "--prompts", tmp_path)
    assert_refused(evaluate(*flags), "constants.py")
