import json

import pytest

from engine import Engine
from engine.tune.trials import Trials
from tests.support.files import assert_refused

TEXT = "".join(f"Line {n} of the text. " for n in range(30))


@pytest.fixture
def flags(checkpoint, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return (
        "--model",
        checkpoint(),
        "--length",
        "200",
        "--data",
        tmp_path / "text.txt",
        "--limit",
        "1",
        "--json",
    )


def test_it_searches_on_one_window_and_reports_on_the_next(tune, flags, checkpoint):
    found, engine = json.loads(tune(*flags, "--budget", "45").out), Engine(checkpoint())
    trials = {trial["scaling"]: trial["searched"] for trial in found["trials"]}
    assert len(trials) == 45
    assert found["scaling"] == min(trials, key=trials.get)
    assert sum("long_factor" in spec for spec in trials) > 5
    bos, *ids = engine.tokenizer.encode(TEXT)
    for row in found["results"]:
        windows = [[bos, *ids[:199]], [bos, *ids[199:398]], [bos, *ids[199:262]]]
        searched, held_out, inside = (
            each.perplexity for each in engine.score(windows, scaling=row["scaling"])
        )
        assert (row["held_out"], row["inside_window"]) == pytest.approx((held_out, inside), rel=1e-4)
        assert row["searched"] in (None, pytest.approx(searched, rel=1e-4))
    by_role = {role: row["searched"] for row in found["results"] for role in row["roles"]}
    assert by_role["best"] < by_role["best default"]


def test_it_can_start_from_named_methods_and_stop_on_time(tune, flags):
    found = json.loads(tune(*flags, "--scaling", "yarn", "--budget", "1s").out)
    assert found["trials"][0]["scaling"] == "yarn:factor=3.125"
    assert all(trial["scaling"].startswith("yarn") for trial in found["trials"])


def test_an_alibi_model_gets_its_own_methods(tune, flags, checkpoint):
    found = json.loads(tune(*flags, "--model", checkpoint("bloom"), "--trained-length", "64").out)
    assert any(trial["scaling"].startswith("alibi-pi") for trial in found["trials"])


@pytest.mark.parametrize(
    ("family", "starts"), [("llama", ["p-rope+longrope", "longrope"]), ("gemma4_text", ["longrope"])]
)
def test_pairs_that_do_not_turn_leave_the_search_over_frequencies_working(
    tune, flags, checkpoint, monkeypatch, family, starts
):
    def favouring_p_rope(trials, chain, rival=None):
        return measured(trials, chain, rival) / (1 + 100 * ("p-rope" in str(chain)))

    measured = Trials.perplexity
    monkeypatch.setattr(Trials, "perplexity", favouring_p_rope)
    found = tune(*flags, "--model", checkpoint(family), "--scaling", *starts, "--budget", "12")
    assert found.status == 0, found.err
    assert any("long_factor" in trial["scaling"] for trial in json.loads(found.out)["trials"])


@pytest.mark.parametrize("length", [60, 200])
def test_the_searched_divisors_act_at_the_length_and_name_it(tune, flags, checkpoint, length):
    found = json.loads(tune(*flags, "--length", length, "--scaling", "longrope", "--budget", "12").out)
    specs = [trial["scaling"] for trial in found["trials"] if "[" in trial["scaling"]]
    engine = Engine(checkpoint())
    assert {engine.reach(spec) for spec in specs} == {max(length, engine.window)}
    assert len({engine.positions(length, spec).wavelengths.tobytes() for spec in specs}) > 1


def test_truncate_is_tried_at_the_length_that_it_leaves(tune, flags):
    starts = ["native", "truncate:tokens=32", "truncate:tokens=128+yarn"]
    found = json.loads(tune(*flags, "--scaling", *starts, "--budget", "3").out)
    assert [trial["scaling"] for trial in found["trials"]] == [*starts[:2], f"{starts[2]}:factor=2"]
    assert "best that sees every key" in next(
        r["roles"] for r in found["results"] if r["scaling"] == "native"
    )


def test_too_little_text_is_refused(tune, flags):
    assert_refused(tune(*flags, "--length", "400"), "one window", "--data")
    assert_refused(tune(*flags, "--budget", "soon"), "trials or a time")


def test_clear_losers_are_dropped_early_and_the_best_is_the_same(tune, flags, tmp_path, monkeypatch):
    (tmp_path / "text.txt").write_text("One line, again. " * 400)
    flags += ("--length", "170", "--limit", "12", "--scaling", "ntk", "--budget", "8")
    found = json.loads(tune(*flags).out)
    monkeypatch.setattr("engine.tune.trials._FIRST_LOOK", 12)
    whole = json.loads(tune(*flags).out)
    assert {trial["windows"] for trial in whole["trials"]} == {12}
    assert min(trial["windows"] for trial in found["trials"]) == 4
    assert found["scaling"] == whole["scaling"]
    assert found["results"][0]["searched"] == pytest.approx(whole["results"][0]["searched"], rel=1e-4)
