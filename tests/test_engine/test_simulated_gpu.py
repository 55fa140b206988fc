"""Every family and facet on a simulated GPU: its rules, its waits, its launches and its memory."""

import json
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch

from benches.synthetic import llama_config, qwen3_moe_config, steps
from engine import Generate, Score
from engine.errors import DoesNotFit
from engine.methods.facets import EVICTION
from engine.methods.plugins import run_plugin
from engine.methods.registry import METHODS
from engine.methods.spec import Chain
from engine.model.config_reader import ConfigReader
from engine.model.families import FAMILIES
from engine.runtime import model_runner
from engine.runtime.batch import Sampling
from engine.runtime.core import EngineCore
from engine.runtime.divergence import run_with_baselines
from engine.runtime.executor import Executor
from engine.runtime.memory import MemoryPlanner
from engine.runtime.planner import Planner
from engine.runtime.workspace import Workspace
from engine_kernels.gpu.libraries import CUDNN, EFFICIENT, LIBRARIES
from tests.support import plugins, tiny

pytest.importorskip("triton")
from benches import step_report
from benches.simulated_gpu import META, BrokenRule, SimulatedGpu

GIB = 2**30
LIBRARIES_OF_TORCH = [each for each in LIBRARIES if not each.name.startswith("flash-attn")]
# The simulated GPU keeps every fourth entry, so an eviction rule needs a budget above that.
ONE_OF_EACH_KIND = [
    "dynamic-ntk+logn",
    "alibi",
    "self-extend",
    "streaming",
    "truncate+yarn",
    "uneven",
    "top-k",
    "alibi+snapkv:tokens=400",
    "self-extend+expected-attention:tokens=400+kv-fp8",
    "h2o:tokens=400+kivi",
    "kvzip:tokens=400",
    "alibi+minference:slash=100+quest:tokens=64,dense_layers=1",
    "self-extend+xattention",
    "flexprefill+quest:dense_layers=0+kv-fp8",
    "duo-attention:gates=[[0,1],[1,0]]",
]


@pytest.fixture(autouse=True)
def with_plug_ins():
    with mock.patch.dict(METHODS):
        run_plugin("plug_ins.py", (plugins.HEADER + plugins.BY_LAYER_AND_HEAD + plugins.TOP_K).encode())
        yield


def tiny_config(family):
    like = "llama" if family.startswith("internlm") else family  # transformers has no config for these
    values = tiny.CHATGLM if family == "chatglm" else tiny.config_of(like).to_dict()
    return FAMILIES[family].read_config(ConfigReader(values))


def core_on(gpu, config, libraries=(), chunk_size=8192):
    return EngineCore(Executor.of(gpu.decoder(config, libraries), lambda: gpu), chunk_size)


def run_every_kind_of_request(config, scaling="native", libraries=()):
    """Two chunks, a shared prefix, bans, drafts, the penalty, sampling, and a score layer by layer."""
    gpu, ids, compresses = SimulatedGpu(), [0, 1, 0] * 500, Chain.parse(scaling).needs_boundary
    core = core_on(gpu, config, libraries, chunk_size=1100)
    requests = [
        Score(ids, last=1200, scaling=scaling),
        Generate([*ids[:1200], 5], max_new_tokens=6, scaling=scaling, stop_ids=[7], min_new_tokens=2),
        Generate([3] * 9, max_new_tokens=2, scaling=scaling, repetition_penalty=1.2),
        Generate([4] * 9, max_new_tokens=4, scaling=scaling, temperature=0.7, top_p=0.9),
    ]
    with gpu:
        assert len(list(core.run(requests))) == 4
        by_layer = config.can_run_layerwise and not compresses
        with mock.patch.object(MemoryPlanner, "must_run_layerwise", return_value=by_layer):
            assert len(list(core.run(requests[:1]))) == 1
    assert gpu.counts.waits_in_layers == 0
    return gpu.counts


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_keeps_the_rules_and_replays_graphs(family):
    counts = run_every_kind_of_request(tiny_config(family))
    assert counts.replays > counts.recordings


def test_layer_inputs_and_shared_caches_keep_the_rules():
    values = tiny.config_of("gemma4_text", tiny.SMALL_GEMMA4).to_dict()
    counts = run_every_kind_of_request(FAMILIES["gemma4_text"].read_config(ConfigReader(values)))
    assert counts.replays > counts.recordings


@pytest.mark.parametrize("scaling", ONE_OF_EACH_KIND)
def test_every_kind_of_method_keeps_the_rules(scaling):
    counts = run_every_kind_of_request(tiny_config("llama"), scaling, LIBRARIES_OF_TORCH)
    # An attention function cannot be recorded, nor can attention over live entries.
    assert bool(counts.replays) == (scaling != "top-k" and not scaling.endswith(("kivi", "kv-fp8")))


def test_a_hybrids_compressed_contexts_keep_the_rules():
    assert run_every_kind_of_request(tiny_config("qwen3_5_text"), "kvzip:tokens=40").launches


def test_a_divergence_keeps_the_rules_and_holds_few_logits():
    gpu, config = SimulatedGpu(), replace(tiny_config("llama"), vocab=250_000)
    request = Score([0, 1, 0] * 500, scaling="yarn", baseline="native")
    core = core_on(gpu, config, chunk_size=1100)
    # The simulated device has no values to copy to the host.
    with gpu, mock.patch.object(torch.Tensor, "cpu", lambda x: torch.zeros(x.shape, dtype=x.dtype)):
        [(_, found)] = run_with_baselines(core, [request], None, None)
    assert len(found.divergences) == 1499
    planned = core.memory.needed_bytes(core.new_planner().plan_at(Chain.parse("yarn"), 1500), False)
    assert gpu.counts.peak_bytes < planned < 2 * 1499 * config.vocab


def test_drawing_tokens_fits_the_planned_workspace():
    gpu, config = SimulatedGpu(), replace(tiny_config("llama"), vocab=1_000_000)
    core = core_on(gpu, config)
    requests = [Generate([3], max_new_tokens=2, temperature=1, top_p=0.9, seed=seed) for seed in range(70)]
    with gpu:
        assert len(list(core.run(requests))) == 70
    plan = core.new_planner().plan_at(Chain.parse("native"), 3)
    planned = Workspace(config, core.executor.backend, core.executor.tp, 8192).size_bytes([plan] * 70, 210)
    assert 0.3 < gpu.counts.peak_bytes / planned < 1


def test_those_methods_cover_every_facet():
    used = {link.method.facet for spec in ONE_OF_EACH_KIND for link in Chain.parse(spec).links}
    assert used == {method.facet for method in METHODS.values()}


@pytest.mark.slow
@pytest.mark.parametrize("library", LIBRARIES_OF_TORCH, ids=lambda library: library.name)
@pytest.mark.parametrize("name", METHODS)
def test_every_method_keeps_the_rules_with_every_library(name, library):
    needs = {"theta": ":base=1e6", "longrope": f":long_factor={[2.0] * 12}"}
    needs |= {"duo-attention": ":gates=[[0,1],[1,0]]"}
    needs |= {name: ":tokens=400" for name, method in METHODS.items() if method.facet is EVICTION}
    family = "bloom" if name.endswith("alibi-pi") else "llama"
    libraries = [] if family == "bloom" else [library]
    assert run_every_kind_of_request(tiny_config(family), name + needs.get(name, ""), libraries).launches


@pytest.mark.parametrize(
    "breach",
    [
        lambda gpu, ops, x: x + torch.ones(4),
        lambda gpu, ops, x: x[[0, 1]],
        lambda gpu, ops, x: torch.ones(4).to(META),
        lambda gpu, ops, x: gpu.record(lambda: ops.upload(torch.ones(4))),
        lambda gpu, ops, x: gpu.record(lambda: ops.download(x)),
        lambda gpu, ops, x: ops.upload(torch.ones(1).expand(4)),
        lambda gpu, ops, x: ops.activate(x[:0].view(0, 4), "silu", gated=True),
        lambda gpu, ops, x: x.tolist(),
        lambda gpu, ops, x: x.nonzero(),
    ],
)
def test_the_simulation_notices_a_breach(breach):
    gpu = SimulatedGpu()
    backend = gpu.decoder(tiny_config("llama")).backend
    with gpu, pytest.raises((BrokenRule, RuntimeError)):
        breach(gpu, backend, torch.empty(4, device=META))


def test_prefill_never_waits_and_decode_waits_once():
    gpu = SimulatedGpu()
    decoder = gpu.decoder(llama_config(num_hidden_layers=1), [CUDNN])
    requests = [
        Score([0] * 30_000),
        Generate([0] * 17_000, max_new_tokens=4, stop_ids=[7], min_new_tokens=2),
        Generate([0] * 100, max_new_tokens=3),
        Generate(
            [1] * 100, max_new_tokens=3, stop_ids=[7], min_new_tokens=2, temperature=1, top_k=9, top_p=0.5
        ),
    ]
    waits, wanted = [], []
    with gpu:
        for step in steps(decoder, requests, 8192, gpu):
            waits.append(gpu.take_counts().waits)
            samples = (c.num_logits and isinstance(c.wanted, Sampling) for c in step.chunks.values())
            wanted.append(int(any(samples) or bool(step.finished)))
    assert waits == wanted
    assert set(waits) == {0, 1}


@pytest.mark.parametrize("temperature", [0, 1])
def test_the_next_decode_step_is_queued_before_the_host_waits(temperature):
    gpu = SimulatedGpu()
    decoder = gpu.decoder(tiny_config("llama"))
    request = Generate([0] * 20, max_new_tokens=6, temperature=temperature)
    with gpu:
        queued = [gpu.counts.replays for _ in steps(decoder, [request], 512, gpu)]
    assert queued == [0, 2, 3, 4, 5, 5]


@pytest.mark.parametrize(
    ("shape", "libraries", "scaling"),
    [
        (llama_config, [CUDNN], "native"),
        (llama_config, [], "self-extend"),
        (qwen3_moe_config, [EFFICIENT], "uneven:strength=0"),
        (llama_config, [CUDNN], "snapkv"),
        (llama_config, [], "keydiff+kivi"),
        (llama_config, [], "xattention+quest:dense_layers=0"),
        pytest.param(llama_config, [], "minference", marks=pytest.mark.slow),
        pytest.param(llama_config, [], "flexprefill", marks=pytest.mark.slow),
    ],
)
def test_a_run_takes_the_memory_that_was_planned_or_a_little_less(shape, libraries, scaling):
    gpu, prompt = SimulatedGpu(), [0] * 24_000
    core = core_on(gpu, shape(num_hidden_layers=2), libraries)
    plan = core.new_planner().plan_at(Chain.parse(scaling), len(prompt) + 3)
    with gpu:
        list(core.run([Generate(prompt, max_new_tokens=3, scaling=scaling, repetition_penalty=1.1)]))
        list(core.run([Score(prompt, last=200 if plan.compression else None, scaling=scaling)]))
    assert 0.5 < gpu.counts.peak_bytes / core.memory.needed_bytes(plan, layerwise=False) <= 1


@pytest.mark.parametrize(
    ("shape", "card_gib", "prompts", "length", "least_tokens"),
    [
        (llama_config, 23.15, 1, 32_768, 32_768),  # what a 24 GB card has free
        (llama_config, 23.15, 500, 4096, 40_000),
        (qwen3_moe_config, 78.58, 8, 32_768, 180_000),  # an H100
        (qwen3_moe_config, 78.58, 20, 131_072, 180_000),
        (qwen3_moe_config, 78.58, 500, 8192, 170_000),
    ],
)
def test_a_model_fits_its_card(shape, card_gib, prompts, length, least_tokens):
    """One layer's step shows what a step takes, since layers run in turn."""
    gpu = SimulatedGpu()
    small = core_on(gpu, shape(num_hidden_layers=1), [CUDNN])
    memory = MemoryPlanner(shape(), small.executor.backend, 8192)
    free, planner = card_gib * GIB - memory.weight_bytes, Planner(shape())
    plan = planner.plan_at(Chain.parse("native"), length + 128)
    with mock.patch("engine.runtime.memory.free_bytes", return_value=free):
        assert not memory.must_run_layerwise(plan, generates=True, room=memory.room())
        cache = memory.cache_for_all([plan] * prompts)
    with gpu:
        list(small.run([Generate([0] * length, max_new_tokens=2)]))
    assert cache.num_pages[0] * 256 >= least_tokens
    assert cache.size_bytes(memory.backend) + gpu.counts.peak_bytes < free


@pytest.mark.parametrize(("most_pages", "tried"), [(12, [24, 18, 13, 9]), (1, [24, 18, 13, 9, 6, 4, 3, 2])])
def test_a_cache_that_cannot_be_allocated_gives_way_to_a_smaller_one(most_pages, tried, caplog):
    gpu, allocate, sizes = SimulatedGpu(), model_runner.allocate_cache, []

    def scarce(config, backend):
        sizes.extend(config.num_pages)
        if sizes[-1] > most_pages:
            raise torch.OutOfMemoryError
        return allocate(config, backend)

    core = core_on(gpu, tiny_config("llama"))
    requests = [Generate([index] * 300, max_new_tokens=2) for index in range(8)]
    outcome = nullcontext() if most_pages > 1 else pytest.raises(DoesNotFit, match="could not be allocated")
    with mock.patch.object(model_runner, "allocate_cache", scarce), outcome:
        assert len(list(core.run(requests))) == 8
    assert sizes == tried
    assert "could not be allocated" in caplog.text


@pytest.mark.parametrize("shape", step_report.SHAPES.values())
def test_a_decode_step_is_within_the_limits_of_the_step_report(shape):
    row = step_report.decode_counts(shape(num_hidden_layers=1), batch=8, new_tokens=200)
    assert row["with_drafts"] > 0.3
    assert not list(step_report.faults(row))
    past = row | {"layer_launches": 21, "waits_in_layers": 1, "graphed": 0.94}
    assert len(list(step_report.faults(past))) == 3


@pytest.mark.slow
def test_the_step_report_passes_and_times_another_commit(capsys):
    assert step_report.main(["--batches", "1", "32", "--against", "HEAD", "--rounds", "1", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [row["waits"] for row in report["steps"]] == [0, 1, 1] * 2
    assert report["against"]["seconds_of_commit"] > 0
