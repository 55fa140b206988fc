"""Shards, tensor-parallel ranks and Ray workers, as real processes, against one process."""

import ipaddress
import json
import subprocess
import sys

import pytest

from engine import Engine, Generate, InputError, Score, load_plugin
from engine.errors import ProcessLost
from engine.parallel.team import Team
from engine.runtime.memory import MemoryPlanner
from tests.support.files import assert_refused, read_samples
from tests.support.plugins import BY_LAYER_AND_HEAD, TOP_K, write_plugin
from tests.support.processes import (
    descendants,
    local_addresses,
    started,
    stored_lines,
    suspended_at_work,
    wait_for_lines,
)
from tests.support.tiny import random_ids

LONG_RUN = ("--suite", "perplexity", "--lengths", "600", "--limit", "80", "--chunk-size", "64")


def outcomes(run):
    """Sorted, with any repeats."""
    rows = [row for folder in (run, *run.iterdir()) for row in read_samples(folder)]
    names = ("model", "scaling", "task", "length", "id")
    return sorted(([row[name] for name in names], row["pred"], row.get("loss"), row["score"]) for row in rows)


def assert_as_one_process(run, evaluate, flags, tolerance=1e-5):
    one = run.with_name("one")
    assert evaluate(*flags, "--out", one).status == 0
    found, wanted = outcomes(run), outcomes(one)
    assert [row[:2] for row in found] == [row[:2] for row in wanted]
    assert [row[2] for row in found] == pytest.approx([row[2] for row in wanted], abs=tolerance)
    assert [row[3] for row in found] == pytest.approx([row[3] for row in wanted], rel=100 * tolerance)


@pytest.fixture
def sweep(checkpoint, tmp_path):
    """A frequency method, a two-band method, a plug-in with a vector, and an ALiBi model."""
    (tmp_path / "divisors.txt").write_text("2 " * 12)
    rotary = (
        checkpoint(vocab_size=264),
        "yarn",
        "self-extend",
        f"uneven:divisors={tmp_path / 'divisors.txt'}",
    )
    flags = (
        "--plugin",
        write_plugin(tmp_path, BY_LAYER_AND_HEAD),
        "--model",
        checkpoint("bloom", vocab_size=264),
    )
    return *flags, "--pair", *rotary, "--suite", "perplexity", "passkey", "--lengths", "300", "--limit", "3"


TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1")


@pytest.mark.parametrize(
    ("launcher", "way"),
    [
        ((), ("--tp", 2)),
        pytest.param(TORCHRUN, ("--tp", 2), marks=pytest.mark.slow),
        pytest.param((), ("--workers", 2), marks=pytest.mark.slow),
        pytest.param((), ("--workers", 2, "--tp", 2), marks=pytest.mark.slow),
    ],
)
def test_several_processes_give_what_one_does(evaluate, sweep, tmp_path, launcher, way):
    # The second time there is nothing to do, which torchrun's other ranks must learn.
    for _ in range(2 if launcher else 1):
        with started(*sweep, *way, "--out", tmp_path / "run", "--json", launcher=launcher) as process:
            out, err = process.communicate(timeout=280)
        assert process.returncode == 0, err
        assert len(json.loads(out)["suites"]) == 2
    assert_as_one_process(tmp_path / "run", evaluate, sweep)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["--tp", "--workers"])
def test_several_processes_draw_what_one_does(evaluate, checkpoint, tmp_path, way):
    flags = ("--model", checkpoint(vocab_size=264), "--suite", "passkey", "--lengths", 300, "--limit", 3)
    flags += ("--scaling", "native", "yarn", "--temperature", 1, "--top-p", 0.9, "--draws", 3)
    with started(*flags, way, 2, "--out", tmp_path / "run") as process:
        _, err = process.communicate(timeout=280)
    assert process.returncode == 0, err
    assert_as_one_process(tmp_path / "run", evaluate, flags)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["--tp", "--workers"])
def test_divergence_in_several_processes(evaluate, checkpoint, tmp_path, way):
    flags = ("--model", checkpoint(), "--suite", "divergence", "--lengths", "300", "--limit", "3")
    flags += ("--divergence-from", "yarn", "--scaling", "truncate", "yarn+snapkv", "yarn+kivi")
    with started(*flags, way, 2, "--out", tmp_path / "run") as process:
        assert process.wait(timeout=280) == 0, process.stderr.read()
    assert_as_one_process(tmp_path / "run", evaluate, flags)


@pytest.mark.slow
def test_on_pythia(evaluate, tmp_path):
    flags = ("--model", "EleutherAI/pythia-160m", "--dtype", "float32", "--scaling", "yarn", "self-extend")
    flags += ("--suite", "perplexity", "passkey", "--lengths", "1k", "--limit", "2")
    for name, value in (("workers", 2), ("tp", 2), ("shard", "1/2"), ("shard", "2/2")):
        with started(*flags, f"--{name}", value, "--out", tmp_path / name) as process:
            assert process.wait(timeout=280) == 0, process.stderr.read()
    for name in ("workers", "tp", "shard"):
        assert_as_one_process(tmp_path / name, evaluate, flags, tolerance=1e-3)


@pytest.mark.slow
def test_shards_may_change_in_number(evaluate, evalsuite, sweep, tmp_path):
    assert evaluate(*sweep, "--shard", "1/3", "--out", tmp_path / "run").status == 0
    partial = evalsuite("report", tmp_path / "run/perplexity")
    assert "have not run" in partial.out
    for shard in ("0/2", "1/2"):
        assert evaluate(*sweep, "--shard", shard, "--out", tmp_path / "run").status == 0
    assert_as_one_process(tmp_path / "run", evaluate, sweep)


def test_every_layout_of_heads_and_weights_splits(checkpoint, tmp_path, monkeypatch):
    """Three ranks cut through the groups of two KV heads, and a lone KV head is on all of them."""
    load_plugin(write_plugin(tmp_path, BY_LAYER_AND_HEAD))
    ids = random_ids(600)
    models = {
        checkpoint(attention_bias=True, mlp_bias=True, intermediate_size=70): "uneven+rerope",
        checkpoint(num_key_value_heads=1): "streaming",
        checkpoint("gpt_neox"): "dynamic-ntk",
        checkpoint("gemma3_text"): "self-extend",
        checkpoint("bloom"): "self-extend:window=16",
    }
    try:
        for folder, spec in models.items():
            requests = [Score(ids, scaling=spec), Generate(ids, max_new_tokens=9, stop_ids=[], scaling=spec)]
            wanted, split = dict(Engine(folder).run(requests)), Engine(folder, tp=3, chunk_size=170)
            found = dict(split.run(requests))
            with monkeypatch.context() as patch:
                patch.setattr(MemoryPlanner, "must_run_layerwise", lambda *_: True)
                [by_layer] = split.score([ids], scaling=spec)
            assert found[1] == wanted[1]
            for scores in (found[0], by_layer):
                assert scores.values == pytest.approx(wanted[0].values, abs=2e-4)
        # The ranks hold one model at a time.
        unfinished = split.run([Score(ids), Score(ids[1:])])
        next(unfinished)
        Engine(checkpoint(), tp=3).load()
        with pytest.raises(ProcessLost, match="runs cannot overlap"):
            next(unfinished)
    finally:
        Team.dismiss()


def test_ranks_compress_as_one_process_does(checkpoint):
    """On three ranks, a KV head's query heads are divided. Each of two ranks has a KV head to itself."""
    ids, duo = random_ids(430), "duo-attention:gates=[[0,1],[1,0]]"
    alike = ["alibi+snapkv:adaptive=true", "expected-attention", "kvzip", "keydiff+kivi:bits=8"]
    try:
        for ranks, specs in (
            (3, [*alike, "tova", "h2o:every=0", "block-top-k", "minference:slash=1,vertical=40"]),
            (2, ["h2o:adaptive=true", "kvzip", "quest:tokens=64,dense_layers=0", f"{duo},recent=20"]),
        ):
            requests = [Score(ids, last=30, scaling=spec) for spec in specs]
            wanted, found = (dict(Engine(checkpoint(), tp=tp).run(requests)) for tp in (1, ranks))
            for index, spec in enumerate(specs):
                tolerance = 2e-2 if "kivi" in spec else 2e-4
                assert found[index].values == pytest.approx(wanted[index].values, abs=tolerance), spec
                assert found[index].usage.kept_bytes == wanted[index].usage.kept_bytes
                assert found[index].usage.density == wanted[index].usage.density
    finally:
        Team.dismiss()
    for spec in ("h2o", "quest:dense_layers=0"):
        with pytest.raises(InputError, match="Use a --tp that divides 2"):
            Engine(checkpoint(), tp=3).check(300, spec)


def test_what_cannot_be_split_is_refused(evaluate, tmp_path):
    assert_refused(evaluate("--tp", "4"), "6 heads", "1, 2, 3, 6")
    assert_refused(
        evaluate("--tp", "2", "--plugin", write_plugin(tmp_path, TOP_K), "--scaling", "top-k"), "--tp"
    )
    assert_refused(evaluate("--shard", "1/2"), "needs --out")
    assert_refused(evaluate("--ray-address", "auto"), "needs --workers")


@pytest.mark.slow
def test_a_killed_rank_ends_the_run_and_the_command_resumes(evaluate, checkpoint, tmp_path):
    flags, run = ("--model", checkpoint(), *LONG_RUN), tmp_path / "run"
    with started(*flags, "--tp", 2, "--out", run) as process:
        wait_for_lines(process, run, 3)
        descendants(process, "parallel.worker")[0].kill()
        err = process.communicate(timeout=25)[1]
    assert (process.returncode, "Traceback" in err) == (1, False), err
    assert "rank 1 was killed by signal 9. The finished samples are in" in err
    assert stored_lines(run) < 80
    assert evaluate(*flags, "--tp", 2, "--out", run).status == 0
    assert_as_one_process(run, evaluate, flags)


@pytest.mark.slow
def test_a_killed_worker_loses_and_repeats_nothing(evaluate, checkpoint, tmp_path):
    flags, run = ("--model", checkpoint(), *LONG_RUN), tmp_path / "run"
    with started(*flags, "--workers", 2, "--out", run) as process:
        wait_for_lines(process, run, 3)
        worker = suspended_at_work(process)
        addresses = local_addresses(process)
        assert not descendants(process, "dashboard/dashboard.py")
        worker.kill()
        err = process.communicate(timeout=200)[1]
    assert (process.returncode, "handed out again" in err) == (0, True), err
    assert_as_one_process(run, evaluate, flags)
    assert {ipaddress.ip_address(address).is_loopback for address in addresses} == {True}, addresses


DEADLY = """
import os
@method
def deadly(plan, ctx):
    def attend(x):
        return os._exit(1) if ctx.total_len == 70 else x.scores().softmax(-1) @ x.v
    return replace(plan, attend=attend)
"""


@pytest.mark.slow
def test_a_sample_that_keeps_killing_workers_is_recorded_as_failed(checkpoint, tmp_path):
    flags = ("--model", checkpoint(), "--plugin", write_plugin(tmp_path, DEADLY), "--scaling", "deadly")
    flags += ("--suite", "perplexity", "--lengths", "50,60,70,80", "--limit", "1", "--workers", 2)
    with started(*flags, "--out", tmp_path / "run") as process:
        assert process.wait(timeout=280) == 1
    errors = {
        row["length"]: "keeps killing" in row.get("error", "") for row in read_samples(tmp_path / "run")
    }
    assert errors == {50: False, 60: False, 70: True, 80: False}


TWO_NODES = """
import sys
from ray.cluster_utils import Cluster
from engine.workers.ray_cluster import without_api_server

with without_api_server():
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
cluster.add_node(num_cpus=1)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.mark.slow
def test_a_cluster_of_two_nodes_runs_a_sweep_with_a_plugin(evaluate, sweep, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", TWO_NODES], text=True, **pipes) as cluster:
        address = cluster.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        with started(*sweep, "--workers", 2, "--ray-address", address, "--out", tmp_path / "run") as process:
            err = process.communicate(timeout=280)[1]
    assert (process.returncode, "in 2 workers" in err) == (0, True), err
    assert_as_one_process(tmp_path / "run", evaluate, sweep)
