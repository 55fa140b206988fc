"""Models with gated delta-net layers, against transformers: nothing in a run may spoil a state."""

import json
import random
from array import array
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from engine import Engine, Generate, InputError, Score
from engine.cache.hybrid_manager import HybridCacheManager
from engine.model.checkpoint import Checkpoint
from engine.model.inputs import RecurrentMetadata
from engine.model.tensor_parallel import TensorParallel
from engine.model.weights import load_decoder
from engine.parallel.team import Team
from engine.runtime.compression import prefill
from engine.runtime.drafts import Drafter
from engine.runtime.memory import MemoryPlanner
from engine.runtime.model_runner import ModelRunner
from engine.runtime.scheduler import Scheduler
from engine_kernels.contract import NO_SLOT
from engine_kernels.delta_net import StateRun
from tests.support.backends import TRITON_DEVICE, make_backend, needs_triton
from tests.support.cores import NOTHING, assert_same, core_of, smallest_cache
from tests.support.oracles import assert_logits_equal, engine_logits, hf_greedy, hf_logits, hf_model
from tests.support.tiny import WINDOW, edited, random_ids, save_adapter, with_weights
from tests.test_engine.test_graphs import Rerunning

HYBRIDS = ["qwen3_next", "qwen3_5_text", "qwen3_5", "qwen3_5_moe_text", "qwen3_5_moe"]
# With a recurrent layer on each side of the attention.
AROUND = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
IDS = random_ids(560)
# Two share 512 tokens, a third 256 of those, and the last none.
PROMPTS = (IDS[:530], IDS[:515] + random_ids(5, 1), IDS[:256] + random_ids(250, 2), random_ids(3, 3))
NEW_TOKENS = 20


def results(core, requests, **options):
    return [result for _, result in sorted(core.run(requests, **options))]


def hf_scores(folder, ids):
    return hf_logits(folder, ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()


@cache
def hf_texts(folder):
    return [[*ids, *hf_greedy(folder, ids, NEW_TOKENS)] for ids in PROMPTS]


def troubled_run(folder, seed, chunk_size=300, states=12, graphs=False, mishaps=0.1, **settings):
    """Generates under drafts that go wrong anywhere, pre-emptions, and steps that fail once they have run."""
    texts, chance, seen = hf_texts(folder), random.Random(seed), {"managers": set(), "replayed": 0}
    schedule, execute = Scheduler.schedule, ModelRunner.execute

    def draft(drafter, most, unread=0):
        known = array("i", drafter._text).tolist()
        text = next((text for text in texts if text[: len(known)] == known), [])
        right = text[len(known) + unread :][: min(most, chance.randrange(8))]
        return [token if chance.random() < 0.8 else 9 for token in right]

    def preempting(scheduler):
        seen["managers"].add(scheduler._cache)
        if scheduler._running and not scheduler._suspects and chance.random() < mishaps / 2:
            scheduler._preempt(next(reversed(scheduler._running)))
        return schedule(scheduler)

    def failing(runner, batch):
        output = execute(runner, batch)
        seen["replayed"] += sum(chunk.start - chunk.states.source.position for chunk in batch.chunks)
        if len(batch.chunks) > 1 and chance.random() < mishaps:
            raise RuntimeError("the step has failed")
        return output

    backend = "reference" if graphs else "cpu"  # the C kernels take no padding
    core = core_of(folder, chunk_size=chunk_size, **{"device": "cpu", "backend": backend} | settings)
    core.executor.new_recorder = Rerunning if graphs else None  # which also has steps scheduled ahead
    requests = [Generate(ids, max_new_tokens=NEW_TOKENS, stop_ids=()) for ids in PROMPTS]
    with ExitStack() as patches:
        patches.enter_context(smallest_cache(spare_pages=seed % 5, states=states))
        for patch in (
            (Drafter, "draft", draft),
            (Scheduler, "schedule", preempting),
            (ModelRunner, "execute", failing),
        ):
            patches.enter_context(mock.patch.object(*patch))
        found = results(core, requests, on_error=lambda index, error: pytest.fail(str(error)))
    assert [[*ids, *each.tokens] for ids, each in zip(PROMPTS, found, strict=True)] == texts
    assert [manager.slots.free for manager in seen["managers"]] == [states]
    assert seen["replayed"]


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[pytest.mark.slow] * (name != "qwen3_next")) for name in HYBRIDS]
)
def test_every_family_survives_a_troubled_run(checkpoint, family):
    troubled_run(checkpoint(family), seed=3, graphs=True)


@settings(max_examples=4, phases=[Phase.generate])
@given(
    seed=st.integers(0, 1000),
    chunk_size=st.sampled_from([100, 256, 2000]),
    states=st.sampled_from([12, 7, 4, 3, 2]),
    graphs=st.booleans(),
    mishaps=st.sampled_from([0.1, 0]),
)
def test_any_mix_of_troubles(checkpoint, seed, chunk_size, states, graphs, mishaps):
    troubled_run(checkpoint("qwen3_5_text", **AROUND), seed, chunk_size, states, graphs, mishaps)


@needs_triton
@pytest.mark.slow
def test_a_troubled_run_on_triton_with_graphs(checkpoint):
    folder = checkpoint("qwen3_5_text", linear_num_key_heads=1, linear_num_value_heads=1)
    troubled_run(folder, 4, graphs=True, mishaps=0, backend="triton", device=TRITON_DEVICE)


def computed_tokens(core, requests):
    with mock.patch.object(ModelRunner, "execute", autospec=True, side_effect=ModelRunner.execute) as spy:
        found = results(core, requests)
    return found, sum(sum(call.args[1].sizes) for call in spy.call_args_list)


@pytest.mark.parametrize("states", [3, None], ids=["one slot for prefixes", "as planned"])
@pytest.mark.parametrize("chunk_size", [200, 4096])
def test_many_questions_share_a_documents_prefill(checkpoint, chunk_size, states):
    """The documents also share their first 256 tokens, which must not take the only slot."""
    folder = checkpoint("qwen3_5_text", **AROUND)
    documents = [IDS[:256] + random_ids(520, seed) for seed in (1, 2)]
    requests = [Score(ids + random_ids(12, seed), last=9) for ids in documents for seed in range(5, 9)]
    core = core_of(folder, chunk_size=chunk_size)
    with smallest_cache(8, states) if states else ExitStack():
        found, tokens = computed_tokens(core, requests)
    for index in (1, 6):
        assert found[index].values == pytest.approx(hf_scores(folder, requests[index].tokens)[-9:], abs=2e-4)
    if not states:
        assert tokens == 256 + 2 * 512 + 8 * 19
    elif chunk_size < 512:  # a chunk that reads the slot cannot also write it
        assert tokens == 2 * 768 + 8 * 19


def test_a_prefix_outlives_a_shortage_of_pages(checkpoint):
    core = core_of(checkpoint("qwen3_5_text"), replace(NOTHING, prefix_caching=True))
    requests = [Generate(IDS[:256] + random_ids(250, n), max_new_tokens=12, stop_ids=()) for n in range(1, 6)]
    drop = HybridCacheManager.drop_prefixes
    with (
        smallest_cache(1),
        mock.patch.object(HybridCacheManager, "drop_prefixes", autospec=True, side_effect=drop) as spy,
    ):
        found, tokens = computed_tokens(core, requests)
    assert spy.called
    assert found == results(core_of(checkpoint("qwen3_5_text"), NOTHING), requests)
    assert tokens < 5 * 506


@pytest.mark.parametrize(("family", "values"), [("qwen3_next", {}), ("qwen3_5_text", AROUND)])
def test_a_score_goes_layer_by_layer(checkpoint, family, values):
    folder = checkpoint(family, **values)
    with mock.patch.object(MemoryPlanner, "must_run_layerwise", return_value=True):
        [found] = results(core_of(folder, chunk_size=90), [Score(IDS[:300], last=120)])
    assert found.values == pytest.approx(hf_scores(folder, IDS[:300])[-120:], abs=2e-4)


@pytest.mark.parametrize(
    "values", [AROUND, {"attention_bias": True, "tie_word_embeddings": True, "linear_conv_kernel_dim": 2}]
)
def test_switches_at_chunk_sizes_down_to_one_token(checkpoint, values):
    folder = checkpoint("qwen3_5_text", **values)
    wanted = hf_logits(folder, IDS[:50])
    for chunk_size in (1, 3, 17):
        assert_logits_equal(engine_logits(Engine(folder, chunk_size=chunk_size), IDS[:50]), wanted)


def test_experts_may_be_stacked_or_apart_and_prediction_layers_are_left_out(checkpoint, tmp_path):
    folder = checkpoint("qwen3_5_moe")
    stacked = hf_model(folder).state_dict() | {"mtp.fc.weight": torch.ones(2)}
    assert any(key.endswith("experts.gate_up_proj") for key in stacked)
    apart = {key: value for key, value in stacked.items() if ".experts." not in key}
    for key in (key.removesuffix("down_proj") for key in stacked if key.endswith("experts.down_proj")):
        for index, (inputs, down) in enumerate(
            zip(stacked[key + "gate_up_proj"], stacked[key + "down_proj"], strict=True)
        ):
            parts = zip(("gate", "up", "down"), (*inputs.chunk(2), down), strict=True)
            apart |= {f"{key}{index}.{name}_proj.weight": part.clone() for name, part in parts}
    wanted = hf_logits(folder, IDS[:30])
    for name, weights in {"stacked": stacked, "apart": apart}.items():
        copy = with_weights(folder, tmp_path / name, lambda _, weights=weights: weights)
        assert_logits_equal(engine_logits(Engine(copy), IDS[:30]), wanted)


@pytest.mark.slow
def test_an_adapter_reaches_the_delta_net(checkpoint, tmp_path):
    model = save_adapter(tmp_path, checkpoint("qwen3_5_text"))
    wanted = model(torch.tensor([IDS[:40]])).logits[0, :-1].detach()
    assert_logits_equal(engine_logits(Engine(checkpoint("qwen3_5_text"), adapter=tmp_path), IDS[:40]), wanted)


def test_a_positional_method_acts_on_the_attention_layers(checkpoint, tmp_path):
    folder = checkpoint("qwen3_5_text", **AROUND)
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": WINDOW}
    wanted = hf_logits(edited(folder, tmp_path, rope_parameters=rope | yarn), IDS[:200])
    assert (wanted - hf_logits(folder, IDS[:200])).abs().max() > 0.05
    assert_logits_equal(engine_logits(Engine(folder, chunk_size=77), IDS[:200], "yarn:factor=4"), wanted)


@torch.no_grad()
def hf_scores_after_eviction(folder, ids, boundary, budget):
    """transformers, whose cache loses the longest keys of the context."""
    model, ids = hf_model(folder), torch.tensor([ids])
    context = model(ids[:, :boundary], use_cache=True)
    cache = context.past_key_values
    for layer, kind in zip(cache.layers, model.config.layer_types, strict=True):
        if kind == "full_attention":
            kept = layer.keys.norm(dim=-1).topk(budget, largest=False).indices[..., None]
            layer.keys, layer.values = (x.take_along_dim(kept, 2) for x in (layer.keys, layer.values))
    steps = [
        model(ids[:, at : at + 1], position_ids=torch.tensor([[at]]), past_key_values=cache).logits[0]
        for at in range(boundary, ids.shape[1] - 1)
    ]
    log_probs = torch.cat([context.logits[0, -1:], *steps]).log_softmax(-1)
    return log_probs[range(len(log_probs)), ids[0, boundary:]].tolist()


@pytest.mark.parametrize("values", [{}, AROUND], ids=["attention last", "delta net last"])
def test_eviction_acts_on_the_attention_layers_and_leaves_the_state_whole(checkpoint, values):
    folder = checkpoint("qwen3_5_text", **values)
    texts = [IDS[:112], IDS[:100] + random_ids(2, 1), random_ids(101, 2)]
    requests = [Score(ids, context_len=100, scaling="key-norm:tokens=30") for ids in texts]
    found = results(core_of(folder, chunk_size=7), requests)
    for ids, each in zip(texts, found, strict=True):
        assert each.values == pytest.approx(hf_scores_after_eviction(folder, ids, 100, 30), abs=2e-4)
    assert found[0].values != pytest.approx(hf_scores(folder, texts[0])[99:], abs=1e-2)


@pytest.mark.parametrize("graphs", [False, True])
def test_compression_and_sparse_attention_at_a_full_budget_change_nothing(checkpoint, graphs):
    backend = "reference" if graphs else "cpu"
    core = core_of(checkpoint("qwen3_5_text", **AROUND), chunk_size=64, device="cpu", backend=backend)
    core.executor.new_recorder = Rerunning if graphs else None

    def requests(spec):
        generate = {"max_new_tokens": 8, "stop_ids": (), "scaling": spec}
        return [
            Generate(IDS[:150], **generate),
            Generate(IDS[:160], context_len=150, **generate),
            Score(IDS[:170], last=20, scaling=spec),
        ]

    specs = ["snapkv:keep=1", "h2o:keep=1", "kvzip:keep=1", "kivi:residual=512"]
    specs += ["block-top-k:density=1+quest:dense_layers=0"]
    with mock.patch.object(Drafter, "draft", lambda drafter, most, unread=0: [5, 6][:most]):
        found = results(core, [request for spec in specs for request in requests(spec)])
    assert_same(found, results(core, requests("native")) * len(specs))


def test_each_piece_that_kvzip_replays_goes_on_from_the_contexts_state(checkpoint):
    folder = checkpoint("qwen3_5_text", **AROUND)
    with mock.patch.object(prefill, "largest_weights", side_effect=prefill.largest_weights) as spy:
        results(core_of(folder, chunk_size=50), [Score(IDS[:91], last=1, scaling="kvzip:chunk=50")])
    model, queries = hf_model(folder), []
    model.model.layers[1].self_attn.q_proj.register_forward_hook(lambda *call: queries.append(call[-1][0]))
    assert spy.call_count == 2
    for *_, piece, q in (call.args for call in spy.call_args_list):
        model(torch.tensor([IDS[:90] + piece.tokens]))
        assert_logits_equal(q, queries[-1][90:].view(len(q), 6, 2, -1)[:, :, 0].detach())


@pytest.mark.parametrize(
    ("family", "ranks"),
    [("qwen3_next", 2), ("qwen3_5_moe", 2), ("qwen3_5", 3)],
)
@pytest.mark.slow
def test_ranks_give_the_results_of_transformers(checkpoint, family, ranks):
    """On three ranks, a key head's value heads are divided."""
    folder, ids = checkpoint(family), IDS[:300]
    evicting = Score(ids, last=20, scaling="snapkv")
    try:
        engine = Engine(folder, tp=ranks, chunk_size=130)
        assert engine.score([ids])[0].values == pytest.approx(hf_scores(folder, ids), abs=2e-4)
        found = engine.generate(PROMPTS, max_new_tokens=NEW_TOKENS, stop_ids=[])
        assert [[*ids, *each.tokens] for ids, each in zip(PROMPTS, found, strict=True)] == hf_texts(folder)
        assert_same(results(engine, [evicting]), results(Engine(folder), [evicting]))
    finally:
        Team.dismiss()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"layer_types": ["linear_attention"] * 2}, "no full_attention layer"),
        ({"layer_types": ["linear_attention", "sliding_attention"]}, "full_attention or linear_attention"),
        ({"linear_num_value_heads": 5}, "5 value heads cannot be shared among 2"),
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"hidden_act": "gelu"}, "hidden_act"),
    ],
)
def test_what_is_not_implemented_is_refused(checkpoint, tmp_path, values, message):
    with pytest.raises(InputError, match=message):
        Checkpoint(edited(checkpoint("qwen3_5_text"), tmp_path, **values))


def test_each_rank_takes_its_share_of_the_delta_net(checkpoint):
    """Without processes: the ranks' outputs add up to the whole layer's."""
    source, backend = Checkpoint(checkpoint("qwen3_next")), make_backend("reference", "float32")
    x = torch.randn(12, source.config.hidden, generator=torch.Generator().manual_seed(0))
    metadata = RecurrentMetadata(backend.prepare_runs([StateRun(0, len(x), NO_SLOT, 0, 0, 0)]))

    def output(rank, size):
        mixer = load_decoder(source, source.config, TensorParallel(rank, size), backend).layers[0].mixer
        return mixer(backend, x, metadata, backend.new_states(1, mixer.weights.shape))

    for size in (2, 3):
        assert_logits_equal(sum(output(rank, size) for rank in range(size)), output(0, 1))


def test_ranks_that_cannot_divide_the_delta_net_are_refused(checkpoint, tmp_path):
    with pytest.raises(InputError, match="3 ranks cannot divide the model's 4 delta-net heads; 1, 2, 4 can"):
        Engine(edited(checkpoint("qwen3_5_text"), tmp_path, linear_num_value_heads=4), tp=3).load()


def test_usage_counts_what_is_allocated(checkpoint):
    core = core_of(checkpoint("qwen3_5_text", **AROUND))
    with mock.patch.object(ModelRunner, "execute", autospec=True, side_effect=ModelRunner.execute) as spy:
        [found] = results(core, [Score(IDS[:200])])
    first, pages, last = spy.call_args.args[0]._caches
    states = sum(each.matrices.nbytes + each.inputs.nbytes for each in (first, last))
    assert found.usage.cache_bytes == states + 2 * pages.values[0].nbytes


@pytest.mark.parametrize(
    ("name", "billions", "attention_layers", "kv_heads", "state_heads"),
    [("Qwen3.5-27B", 26.9, 16, 4, 48), ("Qwen3-Next-80B-A3B", 79.7, 12, 2, 32)],
)
def test_a_card_plan_follows_the_layers_kinds(
    evaluate, data, name, billions, attention_layers, kv_heads, state_heads
):
    folder = data / "configs" / name
    flags = "--suite", "passkey", "--lengths", "65536", "131072", "--dry-run", "--card", "192GB", "--json"
    run = evaluate("--model", folder, *flags)
    short, long = (row for row in json.loads(run.out)["plan"] if row["work"] == "generation")
    assert (long["dtype"], long["fits"]) == ("bfloat16", True)
    assert long["weight_bytes"] / 2e9 == pytest.approx(billions, abs=0.1)
    # Only the attention layers grow, and a library may gather one of them.
    page_bytes = 2 * kv_heads * 256 * 2
    assert long["working_bytes"] - short["working_bytes"] == 65536 * (attention_layers + 1) * page_bytes
    config = Checkpoint(folder).config
    assert (len(config.recurrent_layers), config.delta_net.value_heads) == (3 * attention_layers, state_heads)
