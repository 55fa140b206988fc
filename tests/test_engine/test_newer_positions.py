"""MrRoPE, p-RoPE, CoPE, attention temperature, LaMPE and Ms-PoE, against float64 and transformers."""

import json
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from engine import Engine, InputError, Score
from engine.methods.positions.values import bounds, token_indices
from tests.support.oracles import assert_logits_equal, engine_logits, formula_logits, hf_logits
from tests.support.tiny import WINDOW, edited, random_ids
from tests.test_engine.test_against_transformers import with_rope
from tests.test_engine.test_positions import context, plan_of

IDS = random_ids(150)


def times(*multipliers):
    return lambda layer, plain: plain[None] * plain.new_tensor(multipliers)


def by_radix(shares, factor=4):
    """MrRoPE as its paper builds it: each pair's radix grows by its share of the factor."""
    radices = [factor ** (share / sum(shares)) for share in shares] + [1] * 12
    return times(*(1 / math.prod(radices[:pair]) for pair in range(12)))


def lampe_distance(prompt, window, tail, mapped):
    """By the authors' rule for decoding, one pair of tokens at a time."""

    def squeezed(x):
        return math.floor(mapped * x / (prompt - 1))

    tail = max(x for x in range(prompt) if squeezed(x) == squeezed(tail))
    far, shift = prompt - tail, window - squeezed(window) - 1

    def between(i, j):
        if i - j < window:
            return i - j
        if i - j < far:
            return squeezed(max(min(i, prompt - 1), i - window)) + shift - squeezed(j)
        return squeezed(far - 1) + shift + 1 + (i - j - far)

    return lambda i, _: i.new_tensor([[between(a, b) for b in range(len(i))] for a in range(len(i))])


def by_head(*ratios_by_layer):
    return lambda layer, plain: plain / plain.new_tensor(ratios_by_layer[layer])[:, None]


def sharper(amplitude):
    return lambda i: 0 * i + amplitude**2


# In 64 tokens no pair makes 32 turns, and pair 4 is the first to make less than one.
FORMULAS = {
    "mrrope:factor=4": {"theta": by_radix([1, 2, 3, 4]), "gain": sharper(1 + 0.1 * math.log(4))},
    "mrrope:factor=4,progressive=false,attention_factor=1": {"theta": by_radix([1, 1, 1, 1])},
    "mrrope:factor=4,beta_fast=4,attention_factor=1": {"theta": by_radix([0, 1, 2, 3])},
    "p-rope:fraction=0.3": {"theta": times(*[1] * 3, *[0] * 9)},
    "cope:clip=7": {
        "theta": times(*[1] * 6, (2 + 3**0.5) / 4, 0.75, 0.5, 0.25, (2 - 3**0.5) / 4, 0),
    },
    "cope:clip=7,hard=true": {"theta": times(*[1] * 5, *[0] * 7)},
    "attention-temperature": {"gain": lambda i: 1 + 0.1 * torch.log(1 + torch.floor(i / WINDOW))},
    "attention-temperature:beta=0.5,period=10,count_from=1,gain=1.2": {
        "gain": lambda i: 1.2 + 0.6 * torch.log(1 + torch.floor((i + 1) / 10))
    },
    "lampe": {"distance": lampe_distance(150, 4, 1, 18), "gain": sharper(1 + 0.1 * math.log(2))},
    "lampe:window=16,tail=9,mapped_len=50,attention_factor=1": {"distance": lampe_distance(150, 16, 9, 50)},
    "ms-poe": {"theta": by_head([1, 1], [1.5, 1.2])},
    "ms-poe:first_layer=0,max_ratio=3.2,head_ranks=[[0,1],[1,0]]": {"theta": by_head([1.2, 2.2], [2.2, 1.2])},
}


@pytest.fixture(scope="module")
def engine(checkpoint):
    return Engine(checkpoint(), chunk_size=41)


@pytest.mark.parametrize("spec", FORMULAS)
def test_formulas(checkpoint, engine, spec):
    ours = engine_logits(engine, IDS, spec)
    assert_logits_equal(ours, formula_logits(checkpoint(), IDS, **FORMULAS[spec]))
    assert (ours - engine_logits(engine, IDS)).abs().max() > 0.02


def test_lampe_keeps_the_prompts_map_after_it(checkpoint, engine):
    spec = "lampe:window=16,tail=9,mapped_len=50,attention_factor=1"
    [(_, found)] = engine.run([Score(IDS, context_len=100, scaling=spec)])
    logits = formula_logits(checkpoint(), IDS, distance=lampe_distance(100, 16, 9, 50))
    assert_logits_equal(torch.tensor(found.values), logits.log_softmax(-1)[range(99, 149), IDS[100:]])


@given(prompt=st.integers(1, 400), window=st.integers(1, 40), tail=st.integers(1, 40), m=st.integers(1, 200))
def test_lampes_distances_never_fall_or_pass_the_true_ones(prompt, window, tail, m):
    plan = plan_of(f"lampe:window={window},tail={tail},mapped_len={m}", context(prompt_len=prompt))
    i, distances = token_indices(prompt - 1, prompt), []
    for band, (lo, hi) in zip(plan.bands, bounds(plan, i), strict=True):
        distances += (band.q(i) - band.k(token_indices(lo.item(), hi.item()))).flatten().tolist()[::-1]
    assert (len(distances), distances[:window]) == (prompt, list(range(min(window, prompt))))
    assert distances == sorted(distances)
    assert distances[-1] < prompt


@pytest.mark.parametrize(("prompt", "mapped"), [(8191, 1536), (8192, 1036), (32_768, 4501), (131_072, 6204)])
def test_lampes_defaults_are_the_authors_for_llama_3(prompt, mapped):
    ctx, i = replace(context(prompt_len=prompt), trained_len=8192), token_indices(prompt - 1, prompt)
    assert plan_of("lampe", ctx).bands[1].k(i).item() == mapped


def test_p_rope_is_the_proportional_type_of_transformers(checkpoint, engine, tmp_path):
    folder = with_rope(checkpoint(), tmp_path, rope_type="proportional", partial_rotary_factor=0.3)
    assert_logits_equal(engine_logits(engine, IDS, "p-rope:fraction=0.3"), hf_logits(folder, IDS))


def test_attention_temperature_is_that_of_ministral_3(checkpoint, tmp_path):
    folder = checkpoint("ministral3")
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    without = Engine(edited(folder, tmp_path, rope_parameters=rope | {"llama_4_scaling_beta": 0.0}))
    beta, period = rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"]
    theirs = hf_logits(folder, IDS)
    assert_logits_equal(engine_logits(without, IDS, f"attention-temperature:{beta=},{period=}"), theirs)
    assert (engine_logits(without, IDS) - theirs).abs().max() > 0.02


def test_cope_clips_20_of_64_pairs():
    ctx = context()
    assert (plan_of("cope:hard=true", ctx).freq(token_indices(0, 1)) == 0).sum() == 20


def test_ms_poe_leaves_two_layers_alone():
    contexts = [replace(context(), layer=layer, layers=4) for layer in range(4)]
    fastest = [plan_of("ms-poe", ctx).freq(token_indices(0, 1)).max().item() for ctx in contexts]
    assert fastest == pytest.approx([1, 1, 1 / 1.2, 1 / 1.2])


@pytest.mark.parametrize(
    ("family", "spec", "cause"),
    [
        ("llama", "p-rope:fraction=1.5", "from 0 to 1"),
        ("llama", "cope:clip=13", "from 0 to 12"),
        ("llama", "attention-temperature:count_from=2", "0, as in Ministral 3"),
        ("llama", "ms-poe:first_layer=2", "from 0 to 1"),
        ("llama", "ms-poe:head_ranks=[0,0]", "its own rank"),
        ("llama", "ms-poe:head_ranks=[0,1,2]", "each of the 2 KV heads"),
        *(("bloom", name, "with ALiBi there are none") for name in ("mrrope", "p-rope", "cope", "ms-poe")),
    ],
)
def test_bad_specs(checkpoint, family, spec, cause):
    with pytest.raises(InputError, match=cause):
        Engine(checkpoint(family)).score([IDS], scaling=spec)
