"""Each section of the GPU check passes on sound code, and fails on a planted fault."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from benches.gpu_check import cli, kernel_checks, model_checks, sections, timings
from benches.gpu_check.checkpoints import RandomCheckpoint
from benches.gpu_check.environment import describe_environment
from benches.gpu_check.findings import ROOT, Check, Finding, judged
from benches.gpu_check.sections import SECTIONS
from benches.gpu_check.setting import GIB, Setting
from benches.gpu_check.workers import findings_of, run_checks
from engine.model.layers.mlp import Experts
from engine.model.tensor_parallel import TensorParallel
from engine.runtime.scheduler import LayerwiseScheduler
from engine_kernels.contract import NO_SLOT
from engine_kernels.reference import Backend
from tests.support.backends import needs_stand_ins

CPU = torch.device("cpu")
# The reference backend has no check at its start, which would find a fault before the section did.
PLAIN = Setting(CPU, tiny=True, dtype="float32", backend="reference")
A_GPU = SimpleNamespace(type="cuda")


def first_finding(section, setting=PLAIN):
    [finding] = findings_of(SECTIONS[section](setting)[0])
    return finding


def is_too_far_off(finding):
    return finding.status == "FAILED" and finding.detail.startswith("error")


def without_last_key(prepare, backend, rows):
    return prepare(backend, replace(rows, hi=(rows.hi - 1).clamp(min=1)))


def drafts_without_last_key(prepare, backend, rows):
    lengths = torch.tensor(rows.token_starts).diff()
    is_drafted = lengths.max() in range(2, 9)
    return without_last_key(prepare, backend, rows) if is_drafted else prepare(backend, rows)


def with_short_window(prepare, backend, rows):
    return prepare(backend, replace(rows, lo=rows.lo + (rows.lo > 0)))


def without_last_expert(call, layer, *arguments):
    return call(replace(layer, experts_per_token=layer.experts_per_token - 1), *arguments)


def without_earlier_states(prepare, backend, runs):
    return prepare(backend, [run._replace(source=NO_SLOT) for run in runs])


def with_first_chunk_reversed(schedule, scheduler):
    if (batch := schedule(scheduler)) and batch.chunks[0].start == 0:
        [chunk] = batch.chunks
        return replace(batch, chunks=[chunk._replace(tokens=chunk.tokens[::-1])])
    return batch


def without_other_ranks(all_reduce, tp, part):
    all_reduce(tp, part.clone())
    return part


@pytest.mark.parametrize(
    ("section", "owner", "method", "fault"),
    [
        ("dense", Backend, "prepare", without_last_key),
        ("drafts", Backend, "prepare", drafts_without_last_key),
        ("experts", Experts, "__call__", without_last_expert),
        ("layer_groups", Backend, "prepare", with_short_window),
        ("hybrid", Backend, "prepare_runs", without_earlier_states),
        ("layer_by_layer", LayerwiseScheduler, "schedule", with_first_chunk_reversed),
        pytest.param("tp", TensorParallel, "all_reduce", without_other_ranks, marks=pytest.mark.slow),
    ],
)
def test_a_section_of_models_finds_a_fault(monkeypatch, section, owner, method, fault):
    assert (finding := first_finding(section)).status == "ok", finding
    sound = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: fault(sound, *arguments))
    assert is_too_far_off(finding := first_finding(section)), finding


def test_the_compression_section_finds_a_fault_that_the_reference_lacks(monkeypatch):
    assert (finding := first_finding("compression")).status == "ok", finding
    weight_sums, backends = Backend.weight_sums, []

    def reversed_but_in_the_first_backend(backend, *arguments):
        backends.append(backend)
        sums = weight_sums(backend, *arguments)
        return sums if backend is backends[0] else sums.flip(1)

    monkeypatch.setattr(Backend, "weight_sums", reversed_but_in_the_first_backend)
    assert is_too_far_off(finding := first_finding("compression")), finding


def test_the_drafts_section_fails_if_no_draft_is_fed(monkeypatch):
    monkeypatch.setattr(model_checks._RecitingDrafter, "draft", lambda *arguments: [])
    finding = first_finding("drafts")
    assert (finding.status, "0 drafted tokens" in finding.detail) == ("FAILED", True)


class ShortSighted(Backend):
    def prepare(self, rows):
        return without_last_key(Backend.prepare, self, rows)


@pytest.mark.parametrize(
    "section", ["kernels", "float16_kernels", "float32_kernels", "head_sizes", "libraries", "large_cache"]
)
def test_a_section_of_kernels_finds_a_fault(monkeypatch, section):
    def build(kind, name, target, *libraries):
        return kind(target.device, target.dtype)

    setting = replace(PLAIN, dtype="bfloat16") if section == "float16_kernels" else PLAIN
    monkeypatch.setattr(kernel_checks, "unavailable", lambda library, target: None)
    monkeypatch.setattr(kernel_checks, "build_backend", partial(build, Backend))
    assert first_finding(section, setting).status == "ok"
    monkeypatch.setattr(kernel_checks, "build_backend", partial(build, ShortSighted))
    assert is_too_far_off(first_finding(section, setting))


@pytest.mark.parametrize("is_stale", [False, True])
def test_the_check_of_graphs_finds_a_replay_that_does_nothing(monkeypatch, is_stale):
    class Graph:
        def record(self, forward):
            self.forward, self.output = forward, forward()
            return lambda: self.replay()

        def replay(self):
            return self.output if is_stale else self.output.copy_(self.forward())

    def engine(checkpoint, eager=False):
        made = on_device(checkpoint, device="cpu")
        recorder = SimpleNamespace(record=lambda forward: Graph().record(forward))
        made._core.executor.new_recorder = None if eager else lambda: recorder
        return made

    on_device = RandomCheckpoint.engine
    monkeypatch.setattr(RandomCheckpoint, "engine", engine)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    for check in SECTIONS["drafts"](replace(PLAIN, device=A_GPU)):
        [finding] = findings_of(check)
        assert is_too_far_off(finding) if is_stale else finding.status == "ok", finding


def test_a_nan_fails():
    assert judged(float("nan"), 1).status == "FAILED"


def test_one_card_skips_tp_and_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    finding = first_finding("tp", replace(PLAIN, device=A_GPU))
    assert (finding.status, "needs two GPUs" in finding.detail) == ("skipped", True)


@pytest.mark.parametrize(("capability", "has_bfloat16"), [((7, 5), False), ((8, 6), True)])
def test_bfloat16_is_tried_only_on_a_card_that_has_it(monkeypatch, capability, has_bfloat16):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    setting = replace(Setting.of(A_GPU, tiny=False), device=CPU)
    names = [check.name for section in SECTIONS.values() for check in section(setting)]
    assert any(", bfloat16," in name for name in names) == has_bfloat16
    assert any(", float16," in name for name in names)


@pytest.mark.parametrize(("free", "are_whole"), [(14, [0, 0]), (22.5, [1, 0]), (78, [1, 1])])
def test_a_timed_model_is_cut_to_the_layers_that_fit(free, are_whole):
    setting, backend = replace(PLAIN, tiny=False), Backend(torch.device("meta"), torch.bfloat16)
    # The GiB of the embedding and the head, and of a layer with its cache of 16k tokens.
    sizes = (setting.dense, 1.96, 0.469), (setting.moe, 1.16, 1.192)
    for (config, tables, layer), is_whole in zip(sizes, are_whole, strict=True):
        layers = timings.layers_that_fit(config, backend, 16_384, free * GIB)
        assert (layers == len(config.layers)) == is_whole
        assert 1 < free - tables - layers * layer < (free if is_whole else 7)


def test_the_environment_is_described_on_a_broken_machine_and_holds_no_secret(monkeypatch, tmp_path):
    for name, value in {"CC": tmp_path / "cc", "TRITON_CACHE_DIR": "here", "LONGSCORE_TOKEN": "hush"}.items():
        monkeypatch.setenv(name, str(value))
    facts = describe_environment(CPU)
    assert f"torch {torch.__version__.partition('+')[0]}" in facts["software"]
    assert facts["C compiler"].startswith("unknown (FileNotFoundError")
    assert "TRITON_CACHE_DIR=here" in facts["variables"]
    assert "hush" not in str(facts)


def test_a_section_that_cannot_list_its_checks_does_not_stop_the_others(monkeypatch, capsys):
    def run_here(queues, *limits):
        return ((check, replace(*findings_of(check), name=check.name)) for queue in queues for check in queue)

    monkeypatch.setattr(sections, "run_checks", run_here)
    monkeypatch.setattr(kernel_checks, "unavailable", lambda library, target: 1 / 0)
    assert cli.main(["--device", "cpu", "--tiny", "--only", "libraries", "float16_kernels"]) == 1
    out = capsys.readouterr().out
    assert "libraries: ZeroDivisionError" in out
    assert "benches/gpu_check/kernel_checks.py:" in out
    assert "1 FAILED, 1 skipped" in out


def test_a_section_with_no_time_left_is_named():
    [(section, finding)] = sections.run_sections(["experts"], PLAIN, time.monotonic(), 1)
    assert (section, finding.status) == ("experts", "unfinished")


@pytest.mark.slow
def test_a_check_that_raises_dies_or_hangs_costs_only_itself():
    passes = Check("passes", partial(Finding, "ok", ""))
    queue = [
        Check("raises", partial(int, "x")),
        Check("dies", os.abort),
        Check("hangs", signal.pause),
        passes,
    ]
    found = [each for _, each in run_checks([queue], CPU, time.monotonic() + 300, patience=40)]
    assert [each.status for each in found] == ["FAILED", "FAILED", "FAILED", "ok"]
    assert [each.detail.split()[-1] for each in found[:3]] == ["'x'", "SIGABRT", "s"]
    assert all("findings_of" in each.trace for each in found[:3])


@pytest.mark.slow
def test_a_run_that_is_stopped_keeps_what_it_found():
    command = [sys.executable, "-m", "benches.gpu_check", "--device", "cpu", "--tiny", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--only", "kernels"], cwd=ROOT, **pipes) as process:
        assert any("causal attention" in line for line in process.stderr)
        process.terminate()
        out, _ = process.communicate()
    assert process.returncode == 128 + signal.SIGTERM
    assert json.loads(out)["results"][0]["name"].endswith("causal attention")


@needs_stand_ins
@pytest.mark.slow
def test_the_whole_check_passes_in_the_interpreter(capsys):
    status = cli.main(["--device", "cpu", "--tiny", "--json", "--time-limit", "1800"])
    out, err = capsys.readouterr()
    assert status == 0, err
    found = json.loads(out)["results"]
    passed = {each["name"] for each in found if each["status"] == "ok"}
    assert passed >= {"Qwen3-MoE with drafts", "Llama with --tp 2", "Gemma 3, scored layer by layer"}
    is_timed = [each["status"] == "timed" for each in found if each["status"] in ("ok", "timed")]
    assert is_timed == sorted(is_timed)
    assert is_timed[-1]
