"""What is compared, what is labelled and what is refused."""

import json
import random

import pytest

from tests.support.files import assert_refused, write_rows
from tests.test_report.made_runs import samples, windows, write_run

NATIVE, YARN = samples("native", [0, 50, 100, 20]), samples("yarn", [10, 70, 100, 50])


def changes(tables):
    return {(row["method"], row.get("baseline")): float(row["difference"]) for row in tables["differences"]}


@pytest.fixture
def native(tmp_path):
    return write_run(tmp_path / "a", NATIVE, protocol={"templates": "official", "max_length": 3500})


def test_samples_pair_by_source_in_any_order_and_any_folders(tables_of, tmp_path):
    whole = tables_of(write_run(tmp_path / "whole", NATIVE + YARN))
    write_run(tmp_path / "parts/one", YARN[:0:-1] + NATIVE[:3])
    write_run(tmp_path / "parts/two", NATIVE[1:] + YARN[:1])
    assert changes(whole) == {("yarn", None): 15}
    assert tables_of(tmp_path / "parts")["differences"] == whole["differences"]


@pytest.mark.parametrize(
    ("rows", "settings", "named"),
    [
        (YARN, {"protocol": {"templates": "builtin"}}, "templates is 'builtin' and 'official'"),
        (
            [r | {"cut_tokens": 5} for r in YARN],
            {"protocol": {"max_length": 90}},
            "max_length is 90 and 3500",
        ),
        (YARN, {"scoring": {"code_sim": "levenshtein"}}, "--code-sim"),
        (YARN[:3], {}, "lacks 1 of the first's 4 samples, such as qasper sample 3"),
        ([*YARN[:3], YARN[3] | {"key": "other"}], {}, "qasper sample 3 differs in its prompt"),
        ([r | {"answers": ["other"]} for r in YARN], {"fingerprint": "g"}, "sample 0 differs in its answers"),
        ([r | {"prompt_tokens": 90} for r in YARN], {"fingerprint": "g", "protocol": {}}, "prompt length"),
        ([NATIVE[0] | {"key": "other"}], {}, "sample 0 with different prompts"),
        ([r | {"score": "high"} for r in YARN], {}, "line 1: score should be a number"),
        ([r | {"score": None} for r in YARN], {}, "has no score"),
    ],
)
def test_other_differences_are_refused_by_name(report, native, tmp_path, rows, settings, named):
    assert_refused(report(native, write_run(tmp_path / "b", rows, **settings)), named)


@pytest.mark.parametrize(
    ("fields", "settings", "label"),
    [
        ({"scaling": "truncate+logn", "prompt_tokens": 9, "cut_tokens": 91}, {}, "which the method cuts"),
        ({"context": "none", "key": "other"}, {}, "the context (none against whole)"),
        (
            {"model": "org/big", "key": "k"},
            {"fingerprint": "g", "tokenizer": "u"},
            "model (weights, tokenizer)",
        ),
        ({"scaling": "native"}, {"dtype": "bfloat16"}, "the model (dtype)"),
    ],
)
def test_the_thing_compared_is_labelled(report, native, tmp_path, fields, settings, label):
    result = report(native, write_run(tmp_path / "b", [row | fields for row in YARN], **settings))
    assert label in result.out
    assert "+15.0" in result.out


def test_a_context_may_differ_in_its_own_settings_only(report, tmp_path):
    def run(k, **changes):
        spec = f"retrieve:k={k}"
        protocol = {"templates": "official", "top_k": k} | changes
        return write_run(tmp_path / str(k), [r | {"context": spec} for r in YARN], contexts={spec: protocol})

    first = run(7)
    assert "the context (retrieve:k=3 against retrieve:k=7)" in report(first, run(3)).out
    assert_refused(report(first, run(5, templates="builtin")), "templates is 'builtin' and 'official'")


def test_a_limit_that_cut_nothing_is_no_difference(tables_of, native, tmp_path):
    other = write_run(tmp_path / "b", YARN, protocol={"max_length": 7500})
    assert changes(tables_of(native, other)) == {("yarn", None): 15}


def test_common_uses_the_samples_that_all_have(report, native, tmp_path):
    out = report(native, write_run(tmp_path / "b", YARN[:3]), "--common").out
    assert "native: 1 samples that another lacks were left out" in out
    assert "+10.0" in out


def test_each_model_has_its_own_baseline(tables_of, tmp_path):
    big = samples("yarn", [100] * 4, model="org/big") + samples("native", [80] * 4, model="org/big")
    runs = write_run(tmp_path / "a", YARN + NATIVE), write_run(tmp_path / "b", big, fingerprint="g")
    assert changes(tables_of(*runs)) == {
        ("tiny: yarn", "tiny: native"): 15,
        ("big: yarn", "big: native"): 20,
        ("big: native", "tiny: native"): 37.5,
    }
    assert changes(tables_of(*runs, baseline="yarn"))["big: native", "big: yarn"] == -20
    assert changes(tables_of(*runs, baseline="big")) == {
        ("tiny: yarn", "tiny: native"): 15,
        ("big: yarn", "big: native"): 20,
        ("tiny: native", "big: native"): -37.5,
    }


@pytest.mark.parametrize(("first", "baseline"), [("native", "tiny"), ("truncate", None)])
def test_no_method_sets_its_own_bar_for_the_effective_length(tables_of, tmp_path, first, baseline):
    def curves(model, **levels):
        cells = ((method, level, length) for method, level in levels.items() for length in (1024, 4096))
        return [
            row for m, level, n in cells for row in samples(m, [level] * 3, "niah_single_1", n, model=model)
        ]

    one = write_run(tmp_path / "a", curves("tiny", native=100, linear=20), "ruler")
    other = write_run(tmp_path / "b", curves("big", **{first: 100}, linear=20), "ruler", fingerprint="g")
    rows = tables_of(one, other, baseline=baseline)["effective-length"]
    found = {row["method"]: row["effective length"] for row in rows if row["rule"] == "85%"}
    assert found["tiny: linear"] == found["big: linear"] == "under 1k"


def test_a_folder_of_runs_includes_those_of_several_suites(tables_of, evalsuite, tmp_path):
    write_run(tmp_path / "runs/plain", NATIVE)
    write_run(tmp_path / "runs/grid/longbench", YARN)
    assert changes(tables_of(tmp_path / "runs")) == {("yarn", None): 15}
    for verb in (["score"], ["export", "--out", tmp_path / "official"]):
        assert_refused(evalsuite(*verb, tmp_path / "runs/grid"), tmp_path / "runs/grid/longbench")


def test_two_tokenizers_perplexities_are_not_compared(report, tmp_path):
    one = write_run(tmp_path / "a", windows("native", [2, 3, 4], 128), "perplexity")
    other = write_run(
        tmp_path / "b", windows("native", [2, 3], 128, model="big"), "perplexity", tokenizer="u"
    )
    out = report(one, other).out
    assert "perplexity is not compared" in out
    assert "Differences" not in out


def test_another_programs_rows_are_paired_by_content(tables_of, tmp_path):
    rows = [row | {"id": f"hash{row['id']}", "words": 7} for row in samples("native", [100, 0] * 5)]
    theirs = [
        {"pred": r["answers"][0] * bool(r["score"]), "answers": r["answers"], "length": 7} for r in rows
    ]
    random.Random(0).shuffle(theirs)
    write_rows(tmp_path / "theirs/qasper.jsonl", theirs)
    [row] = tables_of(tmp_path / "theirs", write_run(tmp_path / "run", rows), suite="longbench")[
        "differences"
    ]
    # Only if every row met its twin does none differ.
    assert (row["method"], row["n"], float(row["difference"]), float(row["corrected p"])) == (
        "theirs",
        "10",
        0,
        1,
    )
    assert float(row["difference high"]) == pytest.approx(27.75, abs=0.01)


def test_scoring_flags_score_all_runs_again(tables_of, tmp_path):
    rows = samples("native", [33, 33], "lcc", pred="ababab", answers=["aaaaab"])
    scores = tables_of(write_run(tmp_path / "a", rows), code_sim="levenshtein")["scores"]
    assert float(scores[0]["score"]) == pytest.approx(67)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--baseline", "yran"], "Did you mean 'yarn'?"),
        (["--tasks", "trec"], "unknown task 'trec'"),
        (["--lengths", "4k"], "no run has samples at the length 4k"),
        (["--suite", "m4le"], "holds no run of m4le"),
        (["--threshold", "high"], "--threshold"),
        (["--figures", "png"], "--out"),
        (["nowhere"], "does not exist"),
    ],
)
def test_bad_flags(report, tmp_path, flags, named):
    assert_refused(report(write_run(tmp_path / "a", NATIVE + YARN), *flags), named)


def test_a_suite_that_the_command_has_not_reached_is_left_out(report, tmp_path):
    write_run(tmp_path / "run/longbench", samples("native", [10, 20]))
    write_run(tmp_path / "run/passkey", samples("native", [0], "passkey", 300), "passkey")
    (tmp_path / "run/passkey/samples/all.jsonl").unlink()
    result = report(tmp_path / "run")
    assert (result.status, "15.0" in result.out) == (0, True)
    assert "passkey holds no samples yet, and is left out" in result.err


def test_bad_folders(report, native, tmp_path):
    assert_refused(report(native / "samples"), "not a run folder", "--suite")
    (tmp_path / "file").touch()
    assert_refused(report(native, "--out", tmp_path / "file"), "cannot write")
    manifest = json.loads((native / "manifest.json").read_text())
    (native / "manifest.json").write_text(json.dumps(manifest | {"models": {}}))
    assert_refused(report(native), "its manifest does not list")
    (native / "samples/all.jsonl").unlink()
    assert_refused(report(native), "no samples yet")
