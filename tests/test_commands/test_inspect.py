"""`longscore inspect`, and its function. tests/test_engine/test_inspection.py checks the numbers."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import Engine, InputError, method
from engine.inspect import cli, inspect
from engine.inspect.findings import sampled_rows
from tests.support.plugins import BY_LAYER_AND_HEAD, write_plugin
from tests.support.tiny import random_ids

OF_A_TEXT = {"entropy", "mass-by-distance", "sinks", "keys", "loss", "token-loss"}


@pytest.fixture
def command(capsys, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_text("It is a truth universally acknowledged. " * 5)

    def run(*flags, model=None):
        status = cli.main([*map(str, flags), "--model", str(model or checkpoint())])
        return status, "".join(capsys.readouterr())

    return run


def test_positions_are_drawn_from_the_config_alone(command, checkpoint, tmp_path):
    (model := tmp_path / "model").mkdir()
    config = json.loads((checkpoint() / "config.json").read_text())
    del config["dtype"]  # which a run would look up in the weights
    (model / "config.json").write_text(json.dumps(config))
    plugin = write_plugin(tmp_path, BY_LAYER_AND_HEAD)
    status, printed = command("--scaling", "uneven", "--plugin", plugin, "--length", "128k", model=model)
    assert (status, "131,070" in printed) == (0, True), printed
    names = {file.stem for file in (tmp_path / "inspection").glob("*.pdf")}
    assert names == {"wavelengths", "gains", "distances", "last-distances"}
    numbers = np.load(tmp_path / "inspection/numbers.npz")
    assert numbers["specs"].tolist() == ["native", "uneven"]
    stretch = numbers["1.positions.wavelengths"] / numbers["0.positions.wavelengths"]
    np.testing.assert_allclose(stretch[:, :, 0], [[1, 2], [2, 3]])


def test_a_layer_with_no_positions_has_no_longest_distance(command, checkpoint, monkeypatch):
    monkeypatch.setattr("engine.inspect.inspection.position_figures", lambda _: [])  # drawing is slow
    _, printed = command("--scaling", "rerope:window=16", "--length", 256, model=checkpoint("smollm3"))
    longest = {line.split()[0]: line.split()[-1] for line in printed.splitlines() if line.strip()}
    assert (longest["native"], longest["rerope:window=16"]) == ("254", "16")


def test_the_figures_hold_the_numbers_of_a_method_from_a_notebook(checkpoint):
    @method
    def sharper(plan, ctx):
        return replace(plan, gain=lambda i: 3.0)

    specs = ["sharper", "key-norm:keep=0.5"]
    found = inspect(Engine(checkpoint()), specs, text=random_ids(128), rows=8, layers=[1])
    assert set(found.figures) >= OF_A_TEXT | {"entropy-after-boundary", "loss-after-boundary"}
    stats = {spec: score.attention for spec, score in found.scores.items()}

    def curves(name, panel=0):
        return found.figures[name].axes[panel].lines

    np.testing.assert_allclose(curves("entropy")[1].get_ydata(), stats["sharper"].entropy[1].mean(0))
    sinks, elsewhere = curves("sinks")[2].get_ydata()[1], curves("mass-by-distance")[2].get_ydata().sum()
    assert sinks + elsewhere == pytest.approx(1, abs=1e-5)
    assert sinks == pytest.approx(stats[specs[1]].sink_mass[1, :, -2:].mean())
    # Half of a context of 96 tokens, and the 31 after it.
    kept = found.figures["keys"].axes[0].collections[0].get_array() / 100
    np.testing.assert_allclose(4 * kept[:, 0] + kept[:, 1:].sum(1), [48 + 31] * 2)
    difference = np.array(found.scores["native"].values[-32:]) - found.scores[specs[1]].values
    np.testing.assert_allclose(curves("loss-after-boundary", 1)[2].get_ydata(), difference)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bloom", "gpt_oss", "qwen3_5_text", "gemma4_text", "smollm3"])
def test_every_kind_of_model_and_method_is_drawn_in_each_format(command, checkpoint, tmp_path, family):
    specs = ["truncate", "streaming:recent=20", "h2o:keep=0.5,recent=4+kivi:group=8,residual=8", "logn"]
    flags = ["--data", "book.txt", "--length", 200, "--figures", "png", "svg", "pdf", "--trained-length", 64]
    status, printed = command("--scaling", *specs, *flags, model=checkpoint(family))
    assert (status, "warning" in printed, "nan" in printed.split()) == (0, False, False), printed
    for suffix in ("png", "svg", "pdf"):
        assert {file.stem for file in (tmp_path / "inspection").glob(f"*.{suffix}")} > OF_A_TEXT


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--rows", 8), "--rows applies to a text"),
        (("--baseline", "yran"), "Did you mean 'yarn'"),
        (("--out", "book.txt"), "cannot make the folder"),
        (("--length", 4), "at least 8"),
        (("--data", "book.txt", "--length", "1k"), "the text has 201 tokens, and 1,024 are needed"),
        (("--data", "book.txt", "--layers", 2), "those with attention, [0, 1]"),
        (("--data", "book.txt", "--last-tokens", 128), "leave too little"),
    ],
)
def test_what_is_refused(command, flags, cause):
    status, printed = command("--scaling", "yarn", *flags)
    assert (status, cause in printed) == (2, True), printed


def test_the_function_takes_an_engine():
    with pytest.raises(InputError, match="pass Engine"):
        inspect("a/model", "yarn")


@given(st.integers(2, 5000), st.integers(2, 300), st.integers(2, 100))
def test_rows_lie_on_both_sides_of_the_boundary(boundary, last_tokens, rows):
    found = sampled_rows(boundary + last_tokens, last_tokens, rows)
    assert len(found) <= rows
    assert boundary - 1 in found
    assert 0 <= found[0] < found[-1] == boundary + last_tokens - 2
