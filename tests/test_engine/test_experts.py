"""Models with experts: on the Triton kernels, split over ranks, and while they load."""

import json
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benches import experts as experts_bench
from engine import Engine
from engine.model.checkpoint import Checkpoint
from engine.model.weights import random_decoder
from engine.parallel.team import Team
from engine_kernels.cpu.backend import CpuBackend
from engine_kernels.reference import Backend
from tests.support.backends import needs_triton
from tests.support.oracles import assert_logits_equal, hf_greedy, hf_logits
from tests.support.tiny import random_ids

IDS = random_ids(60)


def assert_as_transformers(engine, folder):
    log_probs = hf_logits(folder, IDS).log_softmax(-1)[range(len(IDS) - 1), IDS[1:]]
    assert_logits_equal(torch.tensor(engine.score([IDS])[0].values), log_probs)
    [completion] = engine.generate([IDS[:9]], max_new_tokens=3, stop_ids=[])
    assert completion.tokens == hf_greedy(folder, IDS[:9], 3)


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_on_the_triton_kernels(checkpoint, family):
    assert_as_transformers(Engine(checkpoint(family), backend="triton", dtype="float32"), checkpoint(family))


@pytest.mark.slow
def test_three_ranks_split_each_expert_unevenly(checkpoint):
    try:
        for folder in (checkpoint("qwen3_moe"), checkpoint("mixtral", intermediate_size=68)):
            assert_as_transformers(Engine(folder, tp=3), folder)
    finally:
        Team.dismiss()


class LiveBytes(TorchDispatchMode):
    """Counts the bytes of the tensors that are made under it, for as long as they live."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = weakref.WeakKeyDictionary(), 0

    def now(self):
        return sum(self.sizes.values())

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        out = operation(*arguments, **options)
        if isinstance(out, torch.Tensor):
            self.sizes[out.untyped_storage()] = out.untyped_storage().nbytes()
            self.peak = max(self.peak, self.now())
        return out


@pytest.mark.parametrize("name", ["reference", "cpu"])
def test_loading_holds_little_twice(checkpoint, name):
    """The reference, like a GPU, keeps a stack as it was filled. The C kernels lay out a copy of it."""
    config = Checkpoint(
        checkpoint("qwen3_moe", num_experts=32, moe_intermediate_size=64, hidden_size=64)
    ).config
    backend = Backend(torch.device("cpu"), torch.float32)
    backend = CpuBackend(torch.float32, product="C") if name == "cpu" else backend
    with LiveBytes() as live:
        decoder = random_decoder(config, backend)
    gate_and_up = 4 * 2 * 64 * 64
    assert live.now() > len(decoder.layers) * 32 * gate_and_up
    assert live.peak - live.now() <= (32 if name == "cpu" else 3) * gate_and_up


def test_the_benchmark_gives_the_ratio_of_its_rates(capsys):
    flags = "--device cpu --tokens 64 --hidden 64 --width 32 --experts 8 --top 2 --rounds 1 --json"
    assert experts_bench.main(flags.split()) == 0
    [row] = json.loads(capsys.readouterr().out)["results"]
    assert row["ratio"] == pytest.approx(row["experts_gflops"] / row["dense_gflops"])
