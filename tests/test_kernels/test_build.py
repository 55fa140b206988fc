from dataclasses import replace

import pytest
import torch

from engine_kernels.contract import BackendUnavailable
from engine_kernels.cpu.backend import CpuBackend
from engine_kernels.cpu.build import load_library
from engine_kernels.select import Target, select_backend

TARGET = Target(torch.device("cpu"), torch.float32, heads=4, kv_heads=2, head_dim=16)


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    load_library.cache_clear()
    return tmp_path


def test_a_built_library_is_used_again_with_no_compiler(empty_cache, monkeypatch):
    load_library("portable")
    load_library.cache_clear()
    monkeypatch.setenv("CC", "no-such-compiler")
    assert load_library("portable").attend
    assert [file.suffix for file in (empty_cache / "longscore").iterdir()] == [".so"]


@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-compiler", "no C compiler"), ("false", "could not build")]
)
def test_without_kernels_auto_says_so_and_cpu_refuses(empty_cache, monkeypatch, caplog, compiler, cause):
    monkeypatch.setenv("CC", compiler)
    assert select_backend("auto", TARGET).name == "reference"
    assert cause in caplog.text
    with pytest.raises(BackendUnavailable, match=cause):
        select_backend("cpu", TARGET)


def test_the_default_on_a_cpu_is_the_c_kernel():
    assert select_backend("auto", TARGET).name == "cpu"


def test_a_kernel_that_departs_from_its_twin_is_not_trusted(monkeypatch, caplog):
    monkeypatch.setattr(CpuBackend, "add_norm", lambda self, residual, update, norm: residual)
    target = replace(TARGET, head_dim=10)  # a shape that has not been checked yet
    assert select_backend("auto", target).name == "reference"
    assert "is off by" in caplog.text
    assert "add and RMSNorm" in caplog.text
