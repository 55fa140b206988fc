"""Run folders: resuming, scoring again and exporting."""

import itertools
import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from engine.eval.samples import SuiteModel
from evalsuite.errors import SuiteError
from evalsuite.store import RunFolder
from evalsuite.summaries import kept_summaries
from tests.support.files import assert_refused, longbench_row, m4le_row, read_samples, v2_row, write_rows
from tests.support.tiny import edited, save_tokenizer


@pytest.fixture
def run(evaluate, checkpoint, tmp_path):
    rows = [longbench_row(f"line {n}", ["some code"], _id=f"row-{n}") for n in range(3)]
    flags = (
        "--suite",
        "longbench",
        "--data",
        write_rows(tmp_path / "lcc.jsonl", rows),
        "--prompts",
        "builtin",
    )
    flags += ("--model", edited(checkpoint(vocab_size=264), tmp_path / "model"), "--out", tmp_path / "run")
    return lambda *more: evaluate(*flags, "--max-new-tokens", "20", "--json", *more)


def test_a_sample_line_has_the_documented_fields(run, tmp_path):
    run("--scaling", "ntk:alpha=2")
    sample = read_samples(tmp_path / "run")[0]
    assert sample.keys() >= {"model", "prompt_tokens", "pred", "stop_reason", "score", "document", "backend"}
    assert [sample[key] for key in ("task", "id", "scaling", "length", "answers")] == [
        *("lcc", "row-0", "ntk:alpha=2", None, ["some code"])
    ]


def test_only_new_work_is_done(run, tmp_path):
    first = run("--limit", "2")
    assert run("--limit", "2").results == first.results
    assert "Resuming: 2 of 6" in run("--scaling", "native", "ntk").err
    assert len(read_samples(tmp_path / "run")) == 6
    assert run("--limit", "2").results == first.results


def test_a_torn_last_line_is_run_again(run, tmp_path):
    expected = run().rows["lcc", None]
    [file] = (tmp_path / "run/samples").iterdir()
    file.write_bytes(file.read_bytes()[:-30])
    result = run()
    assert "Resuming: 2 of 3" in result.err
    assert result.rows["lcc", None] == expected
    assert len(RunFolder(tmp_path / "run").records()) == 3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--dtype", "bfloat16"), 'dtype was "float32"'),
        (("--max-length", "50"), "max_length was 31500 and is now 50"),
        (("--code-sim", "levenshtein"), "code_sim"),
    ],
)
def test_other_settings_are_refused_by_name(run, flags, cause):
    run()
    assert_refused(run(*flags), cause)


def test_changed_data_or_weights_are_refused(run, checkpoint, tmp_path):
    run()
    write_rows(tmp_path / "lcc.jsonl", [longbench_row("changed", ["some code"], _id="row-0")])
    assert_refused(run(), "row-0", "another prompt")
    edited(checkpoint(), tmp_path / "model")
    assert_refused(run(), "fingerprint")


def test_another_method_must_see_the_same_samples(run, checkpoint, tmp_path):
    run()
    assert_refused(run("--tokenizer", save_tokenizer(tmp_path / "other", "{{ messages }}")), "tokenizer was")
    write_rows(tmp_path / "lcc.jsonl", [longbench_row("line 0", ["another answer"], _id="row-0")])
    assert_refused(run("--scaling", "ntk"), "another prompt or answer")


def test_a_run_that_failed_to_load_does_not_bind_the_folder(run, checkpoint, tmp_path):
    edited(checkpoint(vocab_size=264), tmp_path / "model", num_hidden_layers=3)
    assert_refused(run(), "lacks the weight")
    edited(checkpoint(vocab_size=264), tmp_path / "model")
    assert run().status == 0


def test_methods_with_different_samples_are_flagged(run, evalsuite, tmp_path):
    run()
    assert "different samples" not in evalsuite("score", tmp_path / "run").err
    run("--scaling", "ntk", "--limit", "1")
    assert "different samples (" in evalsuite("score", tmp_path / "run").err


def test_repeated_ids_are_refused(run, tmp_path):
    write_rows(tmp_path / "lcc.jsonl", [longbench_row(_id="a"), longbench_row(_id="a")])
    assert_refused(run(), "line 2", "already that of")


def test_a_newer_format_is_refused(evalsuite, tmp_path):
    (tmp_path / "manifest.json").write_text('{"format_version": 99}')
    assert_refused(evalsuite("score", tmp_path), "format version 99")
    (tmp_path / "manifest.json").write_text('{"format_version": 1}')
    assert_refused(evalsuite("score", tmp_path), "lacks models")


def test_a_run_is_scored_again_with_no_data_and_no_torch(run, tmp_path):
    printable = "".join(map(chr, range(32, 127)))
    write_rows(tmp_path / "lcc.jsonl", [longbench_row(f"line {n}", [printable]) for n in range(20)])
    expected = run("--code-sim", "levenshtein").results
    assert expected[0]["score"] > 0
    (tmp_path / "lcc.jsonl").unlink()
    command = [sys.executable, "-X", "importtime", "-m", "evalsuite", "score", tmp_path / "run", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)["results"] == expected
    assert " torch\n" not in result.stderr


def test_generated_suites_are_scored_again(evaluate, evalsuite, tmp_path):
    expected = evaluate("--lengths", "300", "--scaling", "ntk", "--out", tmp_path, "--json").results
    assert evalsuite("score", tmp_path, "--json").results == expected
    assert_refused(evalsuite("score", tmp_path, "--suite", "m4le"), "a run of quick")
    assert_refused(evalsuite("export", tmp_path, "--out", tmp_path), "no official format")


def test_longbench_export(run, evalsuite, tmp_path):
    expected = run("--scaling", "native", "ntk:alpha=2").rows["lcc", None]["score"]
    assert evalsuite("export", tmp_path / "run", "--out", tmp_path / "official").status == 0
    _, folder = sorted((tmp_path / "official/pred").iterdir())
    row = json.loads((folder / "lcc.jsonl").read_text().splitlines()[0])
    assert row.keys() >= {"pred", "answers", "all_classes", "length"}
    assert evalsuite("score", folder, "--suite", "longbench", "--json").rows["lcc", None]["score"] == expected
    (folder / "lcc.jsonl").write_text("someone's own")
    assert_refused(evalsuite("export", tmp_path / "run", "--out", tmp_path / "official"), "overwritten")


def test_m4le_export_uses_the_names_that_the_official_scorer_looks_for(evaluate, evalsuite, tmp_path):
    data = write_rows(tmp_path / "drcd_semantic-single.jsonl", [m4le_row()])
    evaluate("--suite", "m4le", "--data", data, "--max-new-tokens", "2", "--out", tmp_path / "run")
    evalsuite("export", tmp_path / "run", "--out", tmp_path)
    [file] = tmp_path.glob("outputs/*/*")
    assert file.name == "drcd_semantic-single_qa.jsonl"
    assert json.loads(file.read_text()).keys() >= {"gen_resp", "answers", "length_bucket"}


def test_a_text_may_move_between_tries(evaluate, tmp_path):
    def run(name, text):
        (tmp_path / name).write_text(text * 30)
        flags = ("--suite", "perplexity", "--lengths", "50", "--limit", "2", "--out", tmp_path / "run")
        return evaluate(*flags, "--data", tmp_path / name)

    run("here.txt", "One and the same. ")
    assert "Resuming: 2 of 2" in run("there.txt", "One and the same. ").err
    assert_refused(run("here.txt", "Another text. "), "text_hash was")


def test_a_model_that_never_began_is_named(evaluate, evalsuite, checkpoint, tmp_path):
    later = edited(checkpoint(), tmp_path / "later", num_hidden_layers=3)  # it fails to load
    flags = ("--model", checkpoint(), later, "--suite", "perplexity", "--lengths", "50", "--limit", "2")
    assert evaluate(*flags, "--out", tmp_path / "run").status == 2
    assert f"lacks {later}, which" in evalsuite("report", tmp_path / "run").err
    edited(checkpoint(), later)
    assert evaluate(*flags, "--out", tmp_path / "run").status == 0
    assert "lacks" not in evalsuite("report", tmp_path / "run").err


def test_summaries_are_written_once(run, tmp_path):
    rows = [longbench_row(f"Row {n}. " + "It goes on. " * 170, _id=f"row-{n}") for n in range(2)]
    write_rows(tmp_path / "lcc.jsonl", rows)
    calls = itertools.count()

    def never_the_same(model, questions):
        return [f"Summary {next(calls)}." for _ in questions]

    with mock.patch.object(SuiteModel, "_outputs", never_the_same):
        assert run("--context", "summarize", "--limit", "1").status == 0
        assert "Resuming: 1 of 2" in run("--context", "summarize").err
        assert "Resuming: 2 of 2" in run("--context", "summarize").err
    assert next(calls) == 2


def test_shards_that_sum_up_side_by_side_agree(tmp_path):
    asked = {f"key {n}": n for n in range(300)}

    def slow(numbers):
        kept_summaries(tmp_path, asked, lambda numbers: [f"first {n}" for n in numbers])
        return ["second"] * len(numbers)

    assert kept_summaries(tmp_path, asked, slow) == {key: f"first {n}" for key, n in asked.items()}
    next(tmp_path.glob("summaries/*/texts.json")).write_text("{}")
    with pytest.raises(SuiteError, match="lacks some of its summaries"):
        kept_summaries(tmp_path, asked, lambda numbers: ["third"] * len(numbers))


@pytest.mark.parametrize("scaling", ["native", "truncate"])
def test_a_second_pass_keeps_the_figures_of_the_long_one(evaluate, tmp_path, scaling):
    data = write_rows(tmp_path / "v2.jsonl", [v2_row("A long story. " * 200)])
    flags = ("--suite", "longbench-v2", "--data", data, "--prompts", "builtin", "--max-new-tokens", "2")
    flags += ("--trained-length", "1k", "--scaling", scaling)
    for mode in ("direct", "cot"):
        evaluate(*flags, "--mode", mode, "--out", tmp_path / mode)
    [direct], [cot] = (read_samples(tmp_path / mode) for mode in ("direct", "cot"))
    assert cot["past_window"] == direct["past_window"] == (scaling == "native")
    assert cot["cache_bytes"] == pytest.approx(direct["cache_bytes"], rel=0.1)


def test_an_unfinished_command_can_be_given_up(run, evalsuite, tmp_path):
    run("--shard", "0/2")
    run("--limit", "1")
    [file] = re.findall(r"delete (\S+\.json)", evalsuite("score", tmp_path / "run").err)
    Path(file).unlink()
    assert "?" not in evalsuite("score", tmp_path / "run").out


def test_score_refuses_a_length_that_has_no_samples(evaluate, evalsuite, tmp_path):
    evaluate("--suite", "perplexity", "--lengths", "50", "--limit", "1", "--out", tmp_path)
    assert_refused(evalsuite("score", tmp_path, "--lengths", "50,3k"), "the length 3k")
