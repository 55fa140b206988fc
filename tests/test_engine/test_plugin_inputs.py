"""What a plug-in is given is its own: an attention function's state, and tensors that it may change."""

from dataclasses import replace
from itertools import count
from unittest import mock

import pytest

from engine import Generate, InputError, Score, eviction, method, selection
from engine.check.conformance import findings, small_model
from engine.check.subject import Subject
from engine.methods.registry import METHODS
from engine.methods.spec import Chain
from engine.model.weights import random_decoder
from engine.runtime.memory import MemoryPlanner
from engine.runtime.scheduler import Scheduler
from tests.support.backends import make_backend
from tests.support.cores import assert_same, core_of
from tests.support.tiny import random_ids


@pytest.fixture(autouse=True)
def methods_are_forgotten():
    with mock.patch.dict(METHODS):
        yield


def results(core, requests):
    return [result for _, result in sorted(core.run(requests))]


def with_mean_query(x, q):
    return replace(x, q=x.q + q).scores().softmax(-1) @ x.v


def remembers_queries(x):
    """One function for all requests and layers. It adds the mean of the queries so far to each."""
    assert x.state.get("next", 0) == x.i[0]
    sums = x.q.cumsum(1) + x.state.get("sum", 0)
    x.state.update(next=int(x.i[-1]) + 1, sum=sums[:, -1:])
    return with_mean_query(x, sums / (x.i + 1))


@pytest.fixture
def stateful():
    @method
    def stateful(plan, ctx):
        return replace(plan, attend=remembers_queries)


@pytest.mark.usefixtures("stateful")
def test_state_is_for_one_request_and_layer_and_survives_pre_emption(checkpoint):
    @method
    def in_one_call(plan, ctx):
        return replace(plan, attend=lambda x: with_mean_query(x, x.q.cumsum(1) / (x.i + 1)))

    prompts, whole = [random_ids(70 + seed, seed) for seed in range(3)], core_of(checkpoint())
    requests = [Generate(ids, max_new_tokens=12, stop_ids=(), scaling="stateful") for ids in prompts]
    scores = [Score(ids, last=5, scaling="stateful") for ids in prompts]
    wanted = results(whole, requests) + results(whole, [replace(s, scaling="in-one-call") for s in scores])
    schedule, steps, pre_empted = Scheduler.schedule, count(1), []

    def harsh(scheduler):
        if next(steps) in (3, 9, 14) and scheduler._running:
            pre_empted.append(next(reversed(scheduler._running)))
            scheduler._preempt(pre_empted[-1])
        return schedule(scheduler)

    with mock.patch.object(Scheduler, "schedule", harsh):
        assert_same(results(core_of(checkpoint(), chunk_size=50), requests + scores), wanted)
    assert len(pre_empted) == 3
    with mock.patch.object(MemoryPlanner, "must_run_layerwise", return_value=True):
        assert_same(results(core_of(checkpoint(), chunk_size=50), scores), wanted[3:])


@pytest.mark.usefixtures("stateful")
def test_a_function_with_state_passes_the_check():
    decoder = random_decoder(small_model(64, 24, layers=2), make_backend("reference", "float32"))
    found = dict(findings(Subject(Chain.parse("stateful"), decoder)))
    assert list(found.values()) == [True] * 5, found


def test_an_attention_function_may_change_its_tensors(checkpoint):
    @method
    def doubled(plan, ctx, *, in_place: bool):
        def attend(x):
            k, v = (each.mul_(2) if in_place else 2 * each for each in (x.k, x.v))
            return replace(x, k=k).scores().softmax(-1) @ v

        return replace(plan, attend=attend)

    requests = [Score(random_ids(300), scaling=f"doubled:in_place={each}") for each in (True, False)]
    found, wanted = results(core_of(checkpoint(), chunk_size=200), requests)
    assert_same([found], [wanted])


@pytest.mark.parametrize(("backend", "positions"), [("auto", "native"), ("reference", "alibi")])
def test_a_rule_may_change_its_tensors(checkpoint, backend, positions):
    @eviction
    def vandal(x):
        x.k.mul_(-1)
        scores = x.k[..., 0].clone()
        for each in (x.k, x.v, x.queries(300), x.attention(), x.attention(32)):
            each.zero_()
        x.tokens.reverse()
        return scores

    @eviction
    def polite(x):
        return -x.k[..., 0]

    core, others = core_of(checkpoint(), backend=backend), ["keydiff", "h2o", "snapkv", "random-keys", "kivi"]
    found, wanted = (
        results(core, [Score(random_ids(200), last=9, scaling=f"{positions}+{n}") for n in (first, *others)])
        for first in ("vandal", "polite")
    )
    assert_same(found, wanted, 0)


@pytest.mark.parametrize(
    ("decorator", "hidden", "shown"),
    [
        (eviction, "q", "attention, k, kv_heads, layer, queries, scale, tokens, v"),
        (selection, "between", "block_distances, block_scores, k, kv_heads, layer, q, query_indices, scale"),
    ],
)
def test_a_rule_sees_only_the_documented_members(checkpoint, decorator, hidden, shown):
    @decorator
    def prying(x):
        return getattr(x, hidden)

    with pytest.raises(InputError, match=f"Input has no '{hidden}'; it has {shown} "):
        results(core_of(checkpoint()), [Score(random_ids(40), last=9, scaling="prying")])
