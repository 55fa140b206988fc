"""`python -m benches.compile_report`, in a process where the interpreter is off."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

pytest.importorskip("triton")
from benches.compile_report import ARCHITECTURES, Launch

MATRIX_INSTRUCTION = {"sm75": None, "sm90": "wgmma", "sm100": "tcgen05"}  # the others have mma.sync
DENSE_KERNELS = {
    *("prefill_attention", "decode_attention", "merge_splits", "merge_two"),
    *("add_norm", "gated_activation", "rotate_and_store", "reduce_logits"),
    *("measure_pages", "find_first_keys"),
}


def report(*flags, fault="", status=0):
    """`fault` is code that runs first."""
    program = f"from benches.compile_report import *\n{fault}\nsys.exit(main())"
    result = subprocess.run(
        [sys.executable, "-c", program, "--json", *flags],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout)["results"]


def attention_launches(launches):
    prefill, decode = (
        [row for row in launches if row["kernel"] == f"{name}_attention"] for name in ("prefill", "decode")
    )
    assert prefill
    assert decode
    return prefill, decode


@pytest.mark.parametrize(
    "arch", [pytest.param(arch, marks=() if arch == "sm90" else pytest.mark.slow) for arch in ARCHITECTURES]
)
def test_the_8b_shape_compiles_cleanly(arch):
    launches = report("--arch", arch, "--shape", "llama")
    assert not any(launch["spills"] or launch["late"] for launch in launches)
    prefill, decode = attention_launches(launches)
    assert {row["mma"] for row in prefill} == {MATRIX_INSTRUCTION.get(arch, "mma.sync")}
    assert {row["bulk_copies"] > 0 for row in prefill} == {arch in ("sm90", "sm100", "sm120")}
    assert all(row["assumed_occupancy"] == row["occupancy"] for row in prefill + decode)
    assert {row["kernel"] for row in launches} == DENSE_KERNELS - (
        {"reduce_logits"} if arch == "sm75" else set()
    )


@pytest.mark.slow
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_shape_with_experts_compiles_cleanly(arch):
    launches = report("--arch", arch, "--shape", "qwen3-moe")
    assert not any(launch["spills"] or launch["late"] for launch in launches)
    assert {"top_experts", "grouped_linear"} < {row["kernel"] for row in launches}


@pytest.mark.slow
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_hybrid_shape_compiles_cleanly(arch):
    launches = report("--arch", arch, "--shape", "qwen3.5", "--head-size", "256")
    assert not any(launch["spills"] or launch["late"] for launch in launches)
    steps = ("convolve", "solve", "scan", "norm", "decode", "save_inputs")
    assert {f"delta_{step}" for step in steps} < {row["kernel"] for row in launches}


@pytest.mark.slow
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_block_lists_compile_cleanly(arch):
    launches = report("--arch", arch, "--shape", "lists", "--head-size", "64", "128", "512")
    assert not any(launch["spills"] or launch["late"] for launch in launches)
    assert {"rank_blocks", "choose_blocks", "merge_list_splits"} < {row["kernel"] for row in launches}
    prefill = [
        row for row in launches if row["kernel"] == "block_attention" and "blocks of" in row["variant"]
    ]
    # The instructions of sm90 and sm100 take 64 rows, and the tiles of the largest heads have 32.
    usual = [row for row in prefill if "head size 512" not in row["variant"]]
    assert {row["mma"] for row in usual} == {MATRIX_INSTRUCTION.get(arch, "mma.sync")}
    assert all(row["mma"] for row in prefill) or arch == "sm75"


@pytest.mark.slow
def test_float32_is_not_rounded_on_tensor_cores():
    launches = report("--arch", "sm90", "--shape", "llama", "--dtype", "float32", "--head-size", "64")
    assert {row["mma"] for row in launches} == {None}


@pytest.mark.slow
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_head_size_compiles_cleanly(arch):
    launches = report("--arch", arch, "--shape", "llama", "--head-size", "64", "80", "96", "256", "512")
    assert not any(row["spills"] for row in launches)


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "dtype"), [("sm75", "float32"), ("sm80", "float16"), ("sm90", "float16")])
def test_other_dtypes_compile_cleanly(arch, dtype):
    assert not any(row["spills"] for row in report("--arch", arch, "--shape", "llama", "--dtype", dtype))


@pytest.mark.slow
def test_the_report_finds_a_guessed_occupancy_and_loads_without_tma():
    fault = """
from engine_kernels.gpu import tiles
TritonBackend._occupancy = lambda *arguments: 3
tiles.prefills_by_tma = lambda gpu, dtype: False
"""
    prefill, decode = attention_launches(report("--arch", "sm90", "--shape", "llama", fault=fault, status=1))
    assert all("no TMA" in Launch(**row).problems for row in prefill)
    assert all(Launch(**row).problems == ["wrong occupancy"] for row in decode)


def test_what_counts_as_a_problem():
    usage = {"registers": 255, "spills": 0, "shared": 101_376, "mma": None, "bulk_copies": 0, "occupancy": 1}
    clean = Launch("kernel", "sm89", "", **usage, needs_tma=False, assumed_occupancy=None, late=False)
    faults = {
        "spills": {"spills": 8},
        "too much shared memory": {"shared": 101_377},
        "no TMA": {"needs_tma": True},
        "wrong occupancy": {"assumed_occupancy": 2},
        "compiled late": {"late": True},
    }
    assert not clean.problems
    assert all(replace(clean, **fault).problems == [problem] for problem, fault in faults.items())
