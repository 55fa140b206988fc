"""One request never changes another's result, whether it fails or keeps state."""

import gc
import math
import weakref
from contextlib import suppress
from dataclasses import replace
from unittest import mock

import pytest
import torch

from engine import Engine, Generate, NumericalError, Score, method
from engine.methods.registry import METHODS
from engine.runtime.memory import MemoryPlanner
from engine_kernels.reference import Backend
from tests.support.cores import assert_same
from tests.support.tiny import random_ids, with_weights

DOCUMENT = random_ids(1100)


@pytest.fixture(autouse=True)
def methods():
    with mock.patch.dict(METHODS):

        @method
        def exploding(plan, ctx):
            def attend(x):
                raise MemoryError("none left")

            return replace(plan, attend=attend)

        @method
        def remembering(plan, ctx):
            """Its attention is sharper by a factor that it takes from the first key that it is given."""
            first = []

            def attend(x):
                first.append(first[0] if first else 1 + x.k[0, 0].abs().sum())
                return (x.scores() * first[0]).softmax(-1) @ x.v

            return replace(plan, attend=attend)

        yield


def together_and_alone(engine, requests):
    """Asserts that each request that succeeds gives what it gives alone. Returns the others' errors."""
    failed = {}
    found = dict(engine.run(requests, on_error=failed.__setitem__))
    assert sorted([*found, *failed]) == list(range(len(requests)))
    assert_same(found.values(), [next(engine.run([requests[index]]))[1] for index in found])
    return failed


def raising(text):
    raise MemoryError("none left")


@pytest.mark.parametrize("chunk_size", [200, 512, 2000])
@pytest.mark.parametrize("culprit", [{"stop_when": raising}, {"scaling": "exploding"}])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_failure_in_the_step_that_finishes_another_request(checkpoint, chunk_size, culprit, family):
    requests = [
        Generate([*DOCUMENT, 9], max_new_tokens=1, stop_ids=[]),
        Generate([*DOCUMENT, 10], max_new_tokens=1, stop_ids=[], **culprit),
        Generate([*DOCUMENT, 11, *random_ids(700, seed=2)], max_new_tokens=1, stop_ids=[]),
        Score([*DOCUMENT, 12, *random_ids(300, seed=3)], last=200),
        Score(random_ids(40, seed=4)),
        Generate(random_ids(9, seed=5), max_new_tokens=1, **culprit),
    ]
    failed = together_and_alone(Engine(checkpoint(family), chunk_size=chunk_size), requests)
    assert {index: str(error) for index, error in failed.items()} == {1: "none left", 5: "none left"}


def test_a_score_outlives_the_stop_rule_of_its_neighbour(checkpoint):
    requests = [Score(random_ids(40)), Generate(random_ids(9, seed=1), max_new_tokens=3, stop_when=raising)]
    assert list(together_and_alone(Engine(checkpoint()), requests)) == [1]


def test_a_score_outlives_another_whose_layerwise_cache_cannot_be_allocated(checkpoint, monkeypatch):
    new_pages, errors = Backend.new_pages, [MemoryError("none left")]

    def failing_once(*arguments):
        if errors:
            raise errors.pop()
        return new_pages(*arguments)

    engine = Engine(checkpoint(), backend="reference").load()
    monkeypatch.setattr(MemoryPlanner, "must_run_layerwise", lambda *_: True)
    monkeypatch.setattr(Backend, "new_pages", failing_once)
    assert list(together_and_alone(engine, [Score(DOCUMENT), Score(DOCUMENT[1:])])) == [0]


@pytest.mark.parametrize("culprit", [{"stop_when": raising}, {"scaling": "exploding"}])
def test_an_error_that_is_kept_does_not_keep_the_cache(checkpoint, monkeypatch, request, culprit):
    new_pages, pages, errors = Backend.new_pages, [], {}

    def watched(*arguments):
        pages.append(weakref.ref(tensor := new_pages(*arguments)))
        return tensor

    engine = Engine(checkpoint(), backend="reference").load()
    monkeypatch.setattr(Backend, "new_pages", watched)
    request.addfinalizer(gc.enable)
    gc.disable()
    requests = [Generate(DOCUMENT[:50], max_new_tokens=2, stop_ids=[], **culprit)]
    assert list(engine.run(requests, on_error=errors.__setitem__)) == []
    with suppress(Exception):
        list(engine.run(requests))
    assert errors
    assert pages
    assert not any(page() is not None for page in pages)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_request_does_not_inherit_an_overflow_that_comes_after_its_tokens(checkpoint, tmp_path, backend):
    def poisoned(weights):
        weights["model.embed_tokens.weight"][7] = math.inf
        return weights

    engine = Engine(with_weights(checkpoint(), tmp_path, poisoned), backend=backend, chunk_size=2000)
    ids = [*DOCUMENT[:520], 7, *DOCUMENT[521:]]
    requests = [Score(ids), Score(ids[:700]), Score(ids[:100]), Score(ids[:50])]
    requests += [Generate([*ids[:515], tail], max_new_tokens=1, stop_ids=[]) for tail in (7, 8)]
    failed = together_and_alone(engine, requests)
    assert {index: type(error) for index, error in failed.items()} == dict.fromkeys([0, 1, 4], NumericalError)


def test_each_request_gets_an_attention_function_of_its_own(checkpoint):
    texts = [random_ids(300, seed) for seed in range(3)]
    requests = [Score(ids, scaling="remembering") for ids in texts]
    requests += [Generate(ids, max_new_tokens=5, stop_ids=[], scaling="remembering") for ids in texts]
    requests += [Generate([*texts[0][:-1], 9], max_new_tokens=5, stop_ids=[], scaling="remembering")]
    assert together_and_alone(Engine(checkpoint(), chunk_size=170), requests) == {}


def test_the_check_finds_state_that_requests_of_one_length_share(check):
    by_length = {}

    @method
    def leaking(plan, ctx):
        def attend(x):
            # Only the first request of a length in a step is served rightly.
            is_first = by_length.setdefault((ctx.total_len, ctx.layer), attend) is attend
            if ctx.layer == ctx.layers - 1:
                by_length.pop((ctx.total_len, 0), None)
            return (x.scores() * torch.tensor(2.0 if is_first or ctx.layer else 3.0)).softmax(-1) @ x.v

        return replace(plan, attend=attend)

    result = check("--scaling", "leaking", "--trained-length", "64")
    assert "FAILED  is unchanged by chunks, other requests and their order" in result.out
    assert check("--scaling", "remembering", "--trained-length", "64").status == 0
