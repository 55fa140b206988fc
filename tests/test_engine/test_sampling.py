"""Sampled tokens follow transformers' distribution, and depend only on the request."""

from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benches.synthetic import llama_config
from engine import Engine, Generate, InputError, NumericalError
from engine.model.weights import random_decoder
from engine.runtime.batch import Filters
from engine.runtime.jobs import Generation
from engine.runtime.model_runner import ModelRunner
from engine.runtime.random_tokens import draw, probabilities, prompt_seed, random_bits
from tests.support.backends import make_backend, needs_triton
from tests.support.cores import NOTHING, core_of, pre_emptions_and_wrong_drafts, smallest_cache
from tests.support.oracles import hf_model
from tests.support.tiny import VOCAB, random_ids, with_weights
from tests.test_engine.test_graphs import SHAPE, Rerunning, outputs, plain_outputs


def warped(logits, temperature, top_k=None, top_p=None):
    """transformers' probabilities, in float64."""
    scores = transformers.TemperatureLogitsWarper(float(temperature))(None, logits.double())
    scores = transformers.TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    return (transformers.TopPLogitsWarper(top_p)(None, scores) if top_p else scores).softmax(1)


def chi_square_p(ids, chances):
    """Ids that are expected fewer than five times share one bin."""
    found, expected = np.bincount(ids, minlength=len(chances)), len(ids) * np.asarray(chances)
    assert not found[expected == 0].any()
    bins = np.where(expected >= 5, np.arange(len(expected)), expected.argmax())
    found, expected = (np.bincount(bins, each)[np.unique(bins)] for each in (found, expected))
    assert len(found) >= 5
    return stats.chisquare(found, expected).pvalue


def results(core, requests):
    return [result for _, result in sorted(core.run(requests))]


@given(
    seed=st.integers(0, 999),
    vocab=st.sampled_from([1, 7, 256, 1000]),
    temperature=st.sampled_from([0.1, 0.7, 1, 3]),
    top_k=st.sampled_from([None, 1, 5, 5000]),
    top_p=st.sampled_from([None, 1e-9, 0.3, 0.9, 1]),
)
def test_the_filters_are_those_of_transformers(seed, vocab, temperature, top_k, top_p):
    logits = 3 * torch.randn(3, vocab, generator=torch.Generator().manual_seed(seed))
    logits[0, 1::2] = -torch.inf  # banned
    found = probabilities(logits, Filters(temperature, top_k, top_p)).double()
    wanted = warped(logits, temperature, top_k, top_p)
    torch.testing.assert_close(found / found.sum(1, keepdim=True), wanted, atol=1e-5, rtol=0)


def test_ids_that_tie_with_the_last_one_kept_all_stay():
    logits = torch.tensor([[0.4, 0.2, 0.2, 0.15, 0.05]]).log()
    for filters in (Filters(1, 2), Filters(1, None, 0.5), Filters(1, 2, 0.6)):
        assert (probabilities(logits, filters) > 0).tolist() == [[True, True, True, False, False]]


@pytest.mark.parametrize("by_seed", [True, False])
def test_draws_match_the_softmax(by_seed):
    """Over seeds and over positions, with a last group that is not full."""
    logits, count = 2 * torch.randn(1, 700, generator=torch.Generator().manual_seed(0)), 10_000
    bits = random_bits([(n, 0) if by_seed else (0, n) for n in range(count)], 700)
    ids = draw(probabilities(logits, Filters(1.3)).expand(count, -1), bits).numpy()
    assert chi_square_p(ids, warped(logits, 1.3)[0]) > 0.01
    assert chi_square_p(ids, warped(logits, 1.2)[0]) < 1e-4  # the test can tell a near miss


def test_the_extreme_random_numbers_choose_no_id_without_weight():
    weights = torch.zeros(2, 300).index_fill(1, torch.tensor([280]), 1e-30)
    bits = torch.tensor([[-(2**31)], [2**31 - 1]], dtype=torch.int32).expand(2, 258)
    assert draw(weights, bits).tolist() == [280, 280]


def test_pairs_of_generated_tokens_match_the_model(checkpoint):
    """Two tokens together, so that a position which reused random numbers would show."""
    folder, prompt, filters = checkpoint(), random_ids(5), {"temperature": 2, "top_k": 5, "top_p": 0.9}
    completions = Engine(folder).generate([prompt], max_new_tokens=2, stop_ids=[], draws=400, **filters)
    with torch.no_grad():
        model = hf_model(folder)
        first = warped(model(torch.tensor([prompt])).logits[:, -1], **filters)[0]
        firsts = first.nonzero()[:, 0].tolist()
        second = warped(model(torch.tensor([[*prompt, id] for id in firsts])).logits[:, -1], **filters)
    pairs = [firsts.index(each.tokens[0]) * VOCAB + each.tokens[1] for each in completions]
    assert chi_square_p(pairs, (first[firsts, None] * second).flatten()) > 0.01


def test_each_token_is_drawn_from_what_transformers_would_draw_it_from(checkpoint):
    """With the soft cap, the penalty and the ban, which all come before the filters."""
    folder, prompt, stop_ids = checkpoint("gemma2"), random_ids(300), list(range(0, VOCAB, 3))
    settings = {"temperature": 0.6, "top_k": 12, "top_p": 0.8, "repetition_penalty": 1.6}
    settings |= {"min_new_tokens": 8, "max_new_tokens": 14}
    seed, chosen = prompt_seed(5, prompt), []

    def with_our_random_numbers(weights, num_samples):
        chosen.append(int(draw(weights, random_bits([(seed, len(chosen))], VOCAB))))
        return torch.tensor([chosen[-1:]])

    with mock.patch("torch.multinomial", with_our_random_numbers):
        hf_model(folder).generate(torch.tensor([prompt]), do_sample=True, eos_token_id=stop_ids, **settings)
    [(_, found)] = Engine(folder).run([Generate(prompt, stop_ids=stop_ids, seed=5, **settings)])
    assert list(found.tokens) == chosen


def mixed_requests(scaling):
    """Draws of one prompt, a duplicate, other filters and constraints, and a greedy request."""
    first = Generate(random_ids(270), max_new_tokens=10, stop_ids=[], scaling=scaling, temperature=1)
    return [
        first,
        replace(first, seed=1),
        first,
        replace(first, temperature=0.5, top_k=20, top_p=0.7),
        replace(first, stop_ids=range(0, VOCAB, 2), min_new_tokens=6),
        replace(first, tokens=random_ids(250, 1), repetition_penalty=1.5),
        replace(first, temperature=0),
    ]


@pytest.mark.parametrize(
    ("family", "scaling"), [("llama", "yarn"), ("llama", "snapkv:tokens=100"), ("qwen3_5_text", "native")]
)
def test_company_order_chunks_pre_emption_and_drafts_change_nothing(checkpoint, family, scaling):
    folder, requests = checkpoint(family), mixed_requests(scaling)
    plain = core_of(folder, NOTHING)
    alone = [results(plain, [request])[0] for request in requests]
    assert len(set(alone)) == len(requests) - 1
    assert results(core_of(folder), requests) == alone
    with smallest_cache(spare_pages=2), pre_emptions_and_wrong_drafts():
        assert results(core_of(folder, chunk_size=150), requests[::-1]) == alone[::-1]


def test_confirmed_drafts_graphs_and_steps_queued_ahead_change_nothing():
    # With so few ids, outputs repeat, and drafts are both confirmed and rejected.
    decoder = random_decoder(llama_config(vocab_size=2, **SHAPE), make_backend("reference", "float32"))
    first = Generate([n % 2 for n in random_ids(40)], max_new_tokens=30, temperature=5)
    requests = [replace(first, seed=seed) for seed in range(12)]
    wanted, gains, accept = plain_outputs(decoder, requests), Counter(), Generation.accept

    def counting(job, output, chunk):
        before, result = job.num_tokens, accept(job, output, chunk)
        gains[chunk.num_logits > 1, job.num_tokens - before > 1] += 1
        return result

    with mock.patch.object(Generation, "accept", counting):
        assert outputs(decoder, requests, recorder := Rerunning(), drafts=True) == wanted
    assert min(gains[True, True], gains[True, False], recorder.replayed) > 5


@needs_triton
@pytest.mark.slow
def test_triton_draws_what_the_cpu_does(checkpoint):
    requests = [replace(each, tokens=each.tokens[:20], max_new_tokens=6) for each in mixed_requests("native")]
    found = results(core_of(checkpoint(), backend="triton", dtype="float32"), requests)
    assert found == results(core_of(checkpoint(), device="cpu"), requests)


@pytest.mark.parametrize("scaling", ["native", "snapkv:tokens=100"])
def test_draws_share_their_prefill(checkpoint, scaling):
    engine, fed = Engine(checkpoint()), []
    for draws in (1, 6):
        with mock.patch.object(ModelRunner, "execute", autospec=True, side_effect=ModelRunner.execute) as spy:
            engine.generate([random_ids(1030)], max_new_tokens=1, scaling=scaling, temperature=1, draws=draws)
        fed.append(sum(sum(call.args[1].sizes) for call in spy.call_args_list))
    assert 0 < fed[1] - fed[0] <= 5 * 6  # the tokens after the last whole block


def test_methods_share_their_random_numbers_and_prompts_and_draws_do_not(checkpoint):
    engine, prompts = Engine(checkpoint()), [random_ids(90, n) for n in range(2)]

    def tokens(prompts, **settings):
        """At this temperature every id is as likely as another, so the random numbers alone choose."""
        found = engine.generate(prompts, max_new_tokens=3, stop_ids=[], temperature=1e300, **settings)
        return [each.tokens for each in found]

    four = tokens(prompts, draws=2)
    assert tokens(prompts, draws=2, scaling="truncate+yarn:factor=1.1") == four
    assert tokens(prompts[::-1]) == [four[2], four[0]]
    assert len({*four, *tokens(prompts, draws=2, seed=1)}) == 8


def test_a_tiny_temperature_or_one_candidate_is_greedy(checkpoint):
    engine, prompts = Engine(checkpoint()), [random_ids(9)]
    greedy = engine.generate(prompts, max_new_tokens=5)
    for settings in (
        {"temperature": 1e-300},
        {"temperature": 9, "top_k": 1},
        {"temperature": 9, "top_p": 1e-9},
    ):
        assert engine.generate(prompts, max_new_tokens=5, **settings) == greedy


def test_logits_that_are_not_finite_fail_the_request(checkpoint, tmp_path):
    def spoil(weights):
        weights["model.norm.weight"][0] = torch.nan
        return weights

    engine = Engine(with_weights(checkpoint(), tmp_path / "model", spoil))
    with pytest.raises(NumericalError):
        engine.generate([[5]], max_new_tokens=2, temperature=1, top_p=0.5)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"temperature": -1}, "temperature must"),
        ({"temperature": float("nan")}, "temperature must"),
        ({"temperature": "1"}, "temperature must"),
        ({"temperature": 1, "top_p": 0}, "top_p must"),
        ({"temperature": 1, "top_k": 2.5}, "top_k must"),
        ({"temperature": 1, "seed": None}, "seed must"),
        ({"temperature": 1, "draws": 0}, "draws must"),
        ({"top_k": 5}, "top_k does nothing"),
        ({"draws": 2}, "draws needs a temperature"),
    ],
)
def test_bad_settings_are_refused(checkpoint, settings, cause):
    with pytest.raises(InputError, match=cause):
        Engine(checkpoint()).generate([[5]], max_new_tokens=1, **settings)
