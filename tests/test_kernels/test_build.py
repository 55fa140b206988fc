import pytest
import torch

from engine_kernels.contract import BackendUnavailable
from engine_kernels.cpu.build import load_library
from engine_kernels.select import select_backend
from tests.support.backends import needs_triton

CPU = torch.device("cpu")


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
    assert select_backend("auto", CPU, torch.float32, 64).name == "reference"
    assert cause in caplog.text
    with pytest.raises(BackendUnavailable, match=cause):
        select_backend("cpu", CPU, torch.float32, 64)


def test_the_default_on_a_cpu_is_the_c_kernel():
    assert select_backend("auto", CPU, torch.float32, 64).name == "cpu"


@needs_triton
def test_the_default_on_a_gpu_is_triton():
    assert select_backend("auto", torch.device("cuda"), torch.float16, 64).name == "triton"


@needs_triton
@pytest.mark.parametrize(("interpret", "cause"), [("1", "bfloat16 wrongly"), ("0", "needs a GPU")])
def test_triton_says_why_it_cannot_run(monkeypatch, interpret, cause):
    select_backend("triton", torch.device("cuda"), torch.float16, 64)  # imported under the real setting
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    with pytest.raises(BackendUnavailable, match=cause):
        select_backend("triton", CPU, torch.bfloat16, 64)
