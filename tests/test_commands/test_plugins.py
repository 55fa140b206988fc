"""A method from a user's file: in sweeps, in the result's key, and under `engine.check`."""

import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from engine import Engine, load_plugin, method
from engine.methods import plugins
from engine.methods.facets import POSITIONS
from engine.methods.parameters import Numbers
from evalsuite.options import flag
from tests.support.files import assert_refused
from tests.support.oracles import assert_logits_equal, engine_logits
from tests.support.plugins import BY_LAYER_AND_HEAD, HEADER, TOP_K, write_plugin
from tests.support.tiny import random_ids

PERPLEXITY = ("--suite", "perplexity", "--lengths", "100", "--limit", "1", "--json")


def test_parameters_sweep_and_vectors_come_from_files(evaluate, tmp_path):
    plugin, vector = write_plugin(tmp_path, BY_LAYER_AND_HEAD), tmp_path / "divisors.txt"
    vector.write_text("2\n" * 12)
    flags = ("--plugin", plugin, *PERPLEXITY, "--scaling", "native", "linear")
    result = evaluate(*flags, "uneven", f"uneven:strength=0,divisors={vector}", "--strength", "0", "1")
    native, linear, off, on, halved = (row["score"] for row in result.results)
    assert (off, halved) == pytest.approx((native, linear))
    assert on != pytest.approx(native, rel=1e-3)
    assert "native and uneven:strength=0 give the same plan" in result.err
    assert "native and uneven:strength=1" not in result.err


def test_an_edit_to_the_source_or_a_vector_is_not_resumed(evaluate, tmp_path):
    plugin, vector = write_plugin(tmp_path, BY_LAYER_AND_HEAD), tmp_path / "divisors.npy"
    np.save(vector, np.ones(12))
    flags = (
        "--plugin",
        plugin,
        *PERPLEXITY,
        "--scaling",
        f"uneven:divisors={vector}",
        "--out",
        tmp_path / "run",
    )
    assert evaluate(*flags).status == 0
    assert "Resuming: 1 of 1" in evaluate(*flags).err
    np.save(vector, np.arange(1, 13))
    assert_refused(evaluate(*flags), "other settings", "hash")
    np.save(vector, np.ones(12))
    write_plugin(tmp_path, BY_LAYER_AND_HEAD.replace("/ 8", "/ 9"))
    assert_refused(evaluate(*flags), "other settings", "source")


@pytest.mark.parametrize(
    "text", ["\ufeff1\r\n2.5\r\n\r\n", "1, 2.5", "1;2.5", "1\t2.5", '"1","2.5"', "[1, 2.5]"]
)
def test_vectors_as_people_save_them(tmp_path, text):
    (tmp_path / "v.csv").write_text(text, encoding="utf-8")
    assert Numbers.read(str(tmp_path / "v.csv")).as_json == "[1,2.5]"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,,3\n4,5,6", "one row has 2 numbers"),
        ("1,5;2", "'1,5'"),
        pytest.param("[" * 10**5, "recursion", id="nested"),
    ],
)
def test_a_doubtful_vector_is_refused(tmp_path, text, cause):
    (tmp_path / "v.csv").write_text(text)
    with pytest.raises(ValueError, match=cause):
        Numbers.read(str(tmp_path / "v.csv"))


def test_an_entry_point(evaluate, tmp_path, monkeypatch):
    (tmp_path / "installed_method.py").write_text(HEADER + TOP_K)
    (info := tmp_path / "installed_method-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: installed-method\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[longscore.methods]\ntop_k = installed_method\n")
    monkeypatch.syspath_prepend(tmp_path)
    plugins._load_installed.cache_clear()
    listing = evaluate("--list-methods").out
    del sys.modules["installed_method"]
    assert "top-k: \n    parameters  keys=8" in listing
    assert "(L - window) * group + window" in listing


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_methods_own_attention(checkpoint, tmp_path, backend):
    load_plugin(write_plugin(tmp_path, TOP_K))
    ids, engine = random_ids(300), Engine(checkpoint(), chunk_size=170, backend=backend)
    assert_logits_equal(engine_logits(engine, ids, "yarn+top-k:keys=300"), engine_logits(engine, ids, "yarn"))
    assert (engine_logits(engine, ids, "top-k:keys=1") - engine_logits(engine, ids)).abs().max() > 0.05


@pytest.mark.parametrize(
    "body", [BY_LAYER_AND_HEAD, pytest.param(TOP_K, marks=pytest.mark.slow)], ids=["uneven", "top-k"]
)
def test_a_sound_method_passes_the_check(check, tmp_path, body):
    result = check("--plugin", write_plugin(tmp_path, body))
    assert (result.status, result.out.count("\n  ok ")) == (0, 5), result.out


@pytest.mark.parametrize(
    ("line", "explanation"),
    [
        ("return plan.scaled(lambda i: 1 / (1 + i.max()))", "changes with the other indices"),
        ("return replace(plan, bands=(Band(start=lambda i: i % 50), Band()))", "must never fall"),
        ("return plan.scaled(torch.rand(()) / size)", "draw no random numbers"),
        ("return plan.scaled(0.5)", "size changes nothing"),
        ("return plan", "Does it return the new plan?"),
        ("return plan.scaled(0.25 / size)", "neutral= settings"),
        ("return replace(plan, freq=lambda i: torch.ones(5))", "freq must give shape [12]"),
        ("return plan.scaled(oops)", "NameError: name 'oops' is not defined (my_method.py, line 7)"),
        ("return replace(plan, attend=lambda x: (x.q @ x.k.mT / size).softmax(-1) @ x.v)", "causal mask"),
    ],
)
def test_the_check_explains_a_fault(check, tmp_path, line, explanation):
    decorator = "@method(neutral={'size': 1})" if "neutral" in explanation else "@method"
    body = f"{decorator}\ndef faulty(plan, ctx, *, size: float = 2.0):\n    {line}\n"
    result = check("--plugin", write_plugin(tmp_path, body), "--trained-length", "64")
    assert (result.status, explanation in result.out) == (1, True), result.out


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("x = (", "SyntaxError"),
        ("def plain(plan, ctx): return plan", "defines no method"),
        ("@method\ndef yarn(plan, ctx): return plan", "already built in"),
        ("@method\ndef mine(plan, ctx, *, sizes: list = []): return plan", "must be annotated"),
    ],
)
def test_a_bad_file_is_refused(evaluate, tmp_path, body, cause):
    assert_refused(evaluate("--plugin", write_plugin(tmp_path, body)), cause)


def test_method_is_another_name_for_scaling(evaluate, check, tune, checkpoint, tmp_path):
    wanted = evaluate(*PERPLEXITY, "--scaling", "ntk", "yarn").results
    assert evaluate(*PERPLEXITY, "--method", "ntk", "--scaling", "yarn").results == wanted
    (tmp_path / "run.toml").write_text('[[pair]]\nmethod = ["ntk", "yarn"]')
    assert evaluate(*PERPLEXITY, "--config", tmp_path / "run.toml").results == wanted
    assert check("--method", "logn", "--trained-length", "16").out.startswith("logn: ")
    assert (
        "--scaling 'ntk"
        in tune("--model", checkpoint(), "--method", "ntk", "--length", 99, "--budget", 1).out
    )


@pytest.mark.parametrize("key", ["method", "rules"])
def test_a_plugin_keeps_a_flag_that_the_first_release_left_free(evaluate, tmp_path, key):
    body = f"@method\ndef mine(plan, ctx, *, {key}: float = 1.0):\n    return plan.scaled(1 / {key})\n"
    flags = ("--plugin", write_plugin(tmp_path, body), *PERPLEXITY, "--scaling", "mine", "linear")
    result = evaluate(*flags, f"--{key}", "2")
    mine, linear = result.results
    assert (mine["scaling"], mine["score"]) == (f"mine:{key}=2", pytest.approx(linear["score"]))
    assert f"warning: --{key} sets the {key} of mine" in result.err


def test_the_flags_of_the_first_release_are_not_given_up(evaluate, tmp_path):
    promised = json.loads((Path(__file__).parents[1] / "fixtures/public.json").read_text())
    of_methods = {flag(key) for keys in promised["methods"].values() for key in keys.split()}
    keys = [name[2:].replace("-", "_") for name in set(promised["flags"]["eval"].split()) - of_methods]
    body = f"@method\ndef mine(plan, ctx, *, {', '.join(f'{key}=1' for key in keys)}):\n    return plan\n"
    result = evaluate("--plugin", write_plugin(tmp_path, body), *PERPLEXITY)
    assert (result.status, "usual job" in result.err) == (0, False)
    for name in promised["methods"]:
        taken = write_plugin(tmp_path, f"@method\ndef {name.replace('-', '_')}(plan, ctx): return plan")
        assert_refused(evaluate("--plugin", taken), "already built in")


def test_a_plugin_keeps_a_name_that_the_first_release_left_free(evaluate, tmp_path):
    def top_k(plan, ctx):
        return plan

    top_k.__module__ = "engine.methods.positions.later"
    method(top_k)
    result = evaluate(
        "--plugin", write_plugin(tmp_path, TOP_K), *PERPLEXITY, "--scaling", "top-k", "--keys", 2
    )
    assert result.results[0]["scaling"] == "top-k:keys=2"
    assert "warning: The plug-in's top-k takes the place of the built-in" in result.err


def test_plugins_keep_the_names_and_parameters_of_later_positional_methods(evaluate, tmp_path):
    promised = json.loads((Path(__file__).parents[1] / "fixtures/public.json").read_text())["methods"]
    later = {name: each for name, each in plugins.all_methods().items() if name not in promised}
    later = {name: each for name, each in later.items() if each.facet is POSITIONS}
    assert {"mrrope", "p-rope", "cope", "attention-temperature", "lampe", "ms-poe"} <= later.keys()
    keys = sorted({key for each in later.values() for key in each.parameters})
    arguments = f"plan, ctx, *, {', '.join(f'{key}=1.0' for key in keys)}"
    body = f"({arguments}):\n    return plan.scaled({len(keys)} / ({' + '.join(keys)}))\n"
    flags = [*PERPLEXITY, *(word for key in keys for word in (flag(key), "2"))]
    [wanted] = evaluate(*PERPLEXITY, "--scaling", "linear:factor=2").results
    for names in (["mine"], list(later)):
        source = "".join(f"@method\ndef {name.replace('-', '_')}{body}" for name in names)
        result = evaluate("--plugin", write_plugin(tmp_path, source), *flags, "--scaling", *names)
        assert [row["score"] for row in result.results] == pytest.approx([wanted["score"]] * len(names))


def test_a_plugins_run_is_not_resumed_by_the_built_in_method_of_its_name(evaluate, tmp_path):
    flags = (*PERPLEXITY, "--scaling", "cope", "--out", tmp_path / "run")
    with mock.patch.dict(plugins.METHODS):
        plugin = write_plugin(tmp_path, "@method\ndef cope(plan, ctx): return plan.scaled(0.5)")
        assert evaluate("--plugin", plugin, *flags).status == 0
    assert_refused(evaluate(*flags), "cope")


def test_a_plugin_that_reaches_no_other_process_is_not_the_built_in_method_there():
    with mock.patch.dict(plugins.METHODS):

        @method
        def cope(plan, ctx):
            return plan

        sent = plugins.Plugins.of_this_process()
    sent.install()
    assert ("cope" in plugins.METHODS, "lampe" in plugins.METHODS) == (False, True)


def test_a_flag_that_fits_two_kinds_of_method_in_a_chain_is_refused(evaluate, tmp_path):
    body = "@method\ndef mine(plan, ctx, *, tokens: int = 8):\n    return plan.scaled(8 / tokens)\n"
    flags = ("--plugin", write_plugin(tmp_path, body), *PERPLEXITY, "--tokens", "32", "--scaling")
    assert_refused(evaluate(*flags, "truncate+mine"), "both truncate and mine", "truncate:tokens=32")
    assert [
        row["scaling"] for row in evaluate(*flags, "truncate", "mine", "truncate:tokens=50+mine").results
    ] == [*("truncate:tokens=32", "mine:tokens=32", "truncate:tokens=50+mine:tokens=32")]


def test_the_backends_are_checked(check):
    assert "within" in check("--backend", "cpu", "--device", "cpu").out
    assert check("--backend", "flash", "--device", "cpu").status == 1


@pytest.mark.parametrize(
    "flags", ["--tp 2", "--scaling ntk --dtype bfloat16", "--scaling ntk --revision main"]
)
def test_a_flag_that_a_check_would_not_use_is_refused(check, flags):
    assert_refused(check(*flags.split()), flags.split()[-2], "has no effect")
