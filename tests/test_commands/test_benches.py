import json

import pytest

from benches import gpu_check, kernels
from benches.throughput import main
from tests.support.backends import needs_triton
from tests.support.files import longbench_row, write_rows


def test_throughput_gives_both_engines_the_same_job(checkpoint, tmp_path, capsys):
    for task in ("qasper", "samsum"):
        write_rows(tmp_path / f"{task}.jsonl", [longbench_row()])
    flags = [
        "--model",
        str(checkpoint()),
        "--data",
        str(tmp_path),
        "--prompts",
        "builtin",
        "--max-new-tokens",
        "4",
    ]
    assert main([*flags, "--no-memory", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    ours, peer = report["results"]
    assert (report["equal_outputs"], ours["new_tokens"]) == (2, peer["new_tokens"])
    assert report["speedup"] == peer["seconds"] / ours["seconds"]


def test_the_kernel_benchmark_writes_its_table_json_and_plot(tmp_path, capsys):
    assert kernels.main(["--device", "cpu", "--lengths", "64,128", "--no-flex", "--out", str(tmp_path)]) == 0
    assert "TFLOP/s" in capsys.readouterr().out
    assert (tmp_path / "kernels.png").read_bytes().startswith(b"\x89PNG")
    rows = json.loads((tmp_path / "kernels.json").read_text())["results"]
    assert {row["backend"] for row in rows} == {"cpu", "SDPA", "plain PyTorch"}
    # 9 heads of size 64, over the 64 x 65 / 2 visible pairs.
    assert rows[0]["rate"] * 1e12 * rows[0]["seconds"] == pytest.approx(4 * 9 * 64 * 2080)


@needs_triton
def test_the_gpu_check_passes_in_the_interpreter(capsys):
    status = gpu_check.main(["--device", "cpu", "--tiny", "--json"])
    out, err = capsys.readouterr()
    assert status == 0, err
    statuses = {row["name"]: row["status"] for row in json.loads(out)["results"]}
    assert (
        statuses["triton against transformers"] == statuses["triton, float32, head size 64: LM head"] == "ok"
    )
    assert statuses["graphs against eager"] == "skipped"
    assert "timed" in statuses.values()


def test_a_section_that_dies_or_hangs_is_a_finding():
    assert [finding.status for finding in gpu_check.run_section("no_such", "cpu", True, 60)] == ["FAILED"]
    assert gpu_check.run_section("graphs", "cpu", True, 0.01)[0].detail.startswith("stopped")
