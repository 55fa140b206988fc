"""`--temperature` and `--draws`, from the flags to the folder, its scores and its export."""

import json
from statistics import fmean
from unittest import mock

import pytest

from engine.eval.settings import method_parameters
from engine.runtime.jobs import Generation
from evalsuite import load_run
from evalsuite.options import Options
from evalsuite.report.runs import read_entries
from evalsuite.results import group_by
from evalsuite.suites.longbench import LongBench
from tests.support.files import assert_refused, read_rows, read_samples, v2_row, write_rows
from tests.support.runs import edit_json

HOT = ("--temperature", 2)


@pytest.fixture(autouse=True)
def scores_vary_with_the_output():
    """A random model answers nothing right."""
    with mock.patch.object(LongBench, "score", lambda suite, record: sum(record.pred.encode()) % 101):
        yield


@pytest.fixture
def run(run, checkpoint):
    """On a model whose every id has a text."""
    return lambda *flags, **settings: run(*flags, model=checkpoint(vocab_size=264), **settings)


def outputs(folder):
    return sorted((row["scaling"], row["id"], row["draw"], row["pred"]) for row in read_samples(folder))


def test_a_sample_counts_once_with_the_mean_of_its_draws(run, evalsuite, tmp_path):
    done = run(*HOT, "--top-k", 50, "--draws", 4)
    lines = read_samples(tmp_path / "run")
    assert sorted((row["id"], row["draw"]) for row in lines) == [(id, n) for id in "abc" for n in range(4)]
    assert len({(row["id"], row["pred"]) for row in lines}) > 6
    for found in (done, evalsuite("score", "run", "--json")):
        row = found.rows["lcc", None]
        assert (row["n"], row["score"]) == (3, pytest.approx(fmean(line["score"] for line in lines)))
        assert "sampled at temperature 2.0, top-k 50. A sample's score is the mean of its 4" in found.err
    table = load_run("run").samples
    assert sorted(zip(table.id, table.draw, table.pred, strict=True)) == [
        row[1:] for row in outputs(tmp_path / "run")
    ]
    assert "decoding: temperature 2.0, top-k 50" in done.err


def test_more_draws_resume_and_shards_and_other_methods_change_no_output(run, tmp_path):
    whole = run(*HOT, "--draws", 3, "--scaling", "native", "yarn", out="whole")
    first = run(*HOT)
    for shard in ("0/2", "1/2"):
        assert run(*HOT, "--draws", 3, "--scaling", "yarn", "native", "--shard", shard).status == 0
    assert outputs(tmp_path / "run") == outputs(tmp_path / "whole")
    assert run(*HOT, "--draws", 3, "--scaling", "native", "yarn").results == whole.results
    assert run(*HOT).results == first.results
    assert len(outputs(tmp_path / "run")) == 18
    assert run(*HOT, "--seed", 1, out="other").results != first.results


def test_a_sample_has_no_score_until_all_its_draws_have(run, evalsuite, tmp_path):
    two = run(*HOT, "--draws", 2)
    earlier = set(tmp_path.glob("run/declared/*"))
    three = run(*HOT, "--draws", 3)
    for file in tmp_path.glob("run/samples/*"):
        write_rows(file, [row for row in read_rows(file) if (row["id"], row["draw"]) != ("b", 2)])
    unfinished = evalsuite("score", "run", "--json")
    assert [unfinished.rows["lcc", None][key] for key in ("n", "missing")] == [2, 1]
    assert_refused(evalsuite("export", "run", "--out", "official"), "have not run")
    [plan] = json.loads(run(*HOT, "--draws", 3, "--dry-run").out)["dry_run"]
    assert [plan[key] for key in ("done", "failed", "missing", "output_budget")] == [2, 0, 1, 2]

    [later] = set(tmp_path.glob("run/declared/*")) - earlier
    assert later.name in unfinished.err.replace("\n", "")
    content = later.read_bytes()
    later.unlink()
    assert evalsuite("score", "run", "--json").results == two.results
    later.write_bytes(content)
    assert run(*HOT, "--draws", 3).results == three.results
    assert len(outputs(tmp_path / "run")) == 9


def test_a_failed_draw_fails_its_sample_and_alone_runs_again(run, evalsuite, tmp_path):
    accept, errors = Generation.accept, [RuntimeError("no luck")]

    def fails_once(*arguments):
        if errors:
            raise errors.pop()
        return accept(*arguments)

    with mock.patch.object(Generation, "accept", fails_once):
        assert "1 of 3 samples failed" in run(*HOT, "--draws", 2).err
    assert evalsuite("score", "run", "--json").rows["lcc", None]["failed"] == 1
    assert run(*HOT, "--draws", 2).results == run(*HOT, "--draws", 2, out="whole").results
    assert len(read_samples(tmp_path / "run")) == 7


def test_export_writes_a_set_of_predictions_for_each_draw(run, evalsuite, tmp_path):
    run(*HOT, "--draws", 2)
    assert evalsuite("export", "run", "--out", "official").status == 0
    found = {file.parent.name[-6:]: read_rows(file) for file in tmp_path.glob("official/**/lcc.jsonl")}
    by_draw = group_by(read_samples(tmp_path / "run"), lambda row: f"draw-{row['draw']}")
    assert found.keys() == by_draw.keys()
    for name, rows in found.items():
        assert sorted(row["pred"] for row in rows) == sorted(row["pred"] for row in by_draw[name])
    run(*HOT, "--draws", 3, "--limit", 1)
    assert_refused(evalsuite("export", "run", "--out", "uneven"), "from 2 to 3 draws")


def test_a_folder_keeps_to_one_decoding_even_if_it_never_named_it(run, evalsuite, tmp_path):
    def forget(settings):
        for model in settings.get("settings", settings)["models"].values():
            del model["protocol"]["decoding"]

    greedy = run("--temperature", 0)
    for file in (tmp_path / "run/manifest.json", *tmp_path.glob("run/declared/*")):
        edit_json(file, forget)
    assert run().results == greedy.results
    assert not any("draw" in row for row in read_samples(tmp_path / "run"))
    assert_refused(run(*HOT, "--scaling", "yarn"), 'decoding was "greedy" and is now "temperature 2.0"')
    run(*HOT, "--scaling", "yarn", out="hot")
    assert_refused(run(*HOT, "--seed", 1, out="hot"), "sampling_seed was 0 and is now 1")
    assert_refused(evalsuite("report", "run", "hot"), "decoding is")


def test_both_passes_of_a_chain_of_thought_are_sampled_for_each_draw(run, tmp_path):
    write_rows(tmp_path / "data/lcc.jsonl", [v2_row(_id="a")])
    assert run("--temperature", 99, "--draws", 3, "--mode", "cot", suite="longbench-v2").status == 0
    lines = read_samples(tmp_path / "run")
    assert [len({row[key] for row in lines}) for key in ("draw", "first_output", "pred", "key")] == [
        3,
        3,
        3,
        1,
    ]


def test_quick_draws_only_what_it_generates_and_pools_only_what_the_seed_makes(evaluate, evalsuite, tmp_path):
    for seed in (0, 1):
        flags = ("--lengths", 300, "--limit", 2, "--seed", seed, "--out", tmp_path / f"runs/{seed}")
        assert evaluate(*HOT, "--draws", 2, *flags).status == 0
    assert (
        sorted(row["task"] for row in read_samples(tmp_path / "runs/0"))
        == ["passkey"] * 4 + ["perplexity"] * 2
    )
    [entry] = read_entries([str(tmp_path / "runs")], None, Options())["quick"]
    draws = sorted((record.task, len(record.each_draw)) for record in entry.records.values())
    assert draws == [("passkey", 2)] * 4 + [("perplexity", 1)] * 2


def test_settle_takes_one_draw_of_each_sample(run):
    flags = (*HOT, "--scaling", "native", "yarn", "--settle", 5)
    assert_refused(run(*flags, "--draws", 2), "--settle", "--draws")
    assert json.loads(run(*flags).out)["settled"][0]["n"] == 3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--draws 2", "--draws does nothing in greedy decoding"),
        ("--top-p 0.9 --temperature 0", "--top-p does nothing in greedy decoding"),
        ("--top-k 5", "--top-k does nothing in greedy decoding"),
        ("--temperature nan", "--temperature must be"),
        ("--temperature -1", "--temperature must be"),
        ("--temperature 1 --top-p 95", "--top-p must be"),
        ("--temperature 1 --draws 1m", "--draws must be at most"),
        ("--temperature 1 --suite perplexity", "--temperature does not apply to the suite perplexity"),
        ("--temperature 1 --tasks perplexity", "perplexity generates nothing"),
        ("--temperature 1 --suite longbench-v2 --mode likelihood", "likelihood generates nothing"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(evaluate, flags, cause):
    assert_refused(evaluate(*flags.split()), cause)


def test_no_built_in_method_takes_a_flag_of_sampling():
    assert not method_parameters().keys() & {"temperature", "top_p", "top_k", "draws"}
