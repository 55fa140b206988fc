"""Leaving a score's last token out of its length changes only what a method makes of that length."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from engine import Engine, Score, method
from engine.methods.registry import METHODS
from engine.requests import InputLengthScore
from engine.runtime.memory import MemoryPlanner
from tests.support.tiny import random_ids

# Lengths with their contexts, on each side of a page's end.
SHAPES = [(2, 1), (256, 255), (257, 256), (258, 257), (257, 200), (258, 256), (513, 256), (514, 513)]


def values(engine, kind, spec):
    shapes = SHAPES * 2  # with duplicates
    requests = [kind(random_ids(600)[:n], context_len=context, scaling=spec) for n, context in shapes]
    return [value for _, each in sorted(engine.run(requests)) for value in each.values]


@pytest.mark.parametrize(
    ("family", "spec"),
    [
        *(
            ("llama", spec)
            for spec in ("native", "streaming", "self-extend", "snapkv:keep=0.5", "h2o:keep=0.5")
        ),
        *(("llama", spec) for spec in ("kivi:group=8", "quest:tokens=32,dense_layers=0", "block-top-k")),
        ("gemma3_text", "yarn"),
        ("qwen3_next", "keydiff"),
    ],
)
def test_a_method_that_ignores_the_length_gives_the_same(checkpoint, family, spec):
    engine = Engine(checkpoint(family), chunk_size=200)
    assert values(engine, InputLengthScore, spec) == pytest.approx(values(engine, Score, spec), abs=1e-4)


@pytest.mark.parametrize("layerwise", [False, True])
def test_no_token_past_that_length_is_looked_up(checkpoint, layerwise):
    with (
        mock.patch.dict(METHODS),
        mock.patch.object(MemoryPlanner, "must_run_layerwise", return_value=layerwise),
    ):

        @method
        def tabled(plan, ctx):
            gains = 1 + torch.arange(ctx.total_len) / 100
            return replace(plan, gain=lambda i: gains[i.long()])

        engine = Engine(checkpoint(), chunk_size=200)
        ours = values(engine, InputLengthScore, "tabled")
        assert ours == pytest.approx(values(engine, Score, "tabled"), abs=1e-4)
