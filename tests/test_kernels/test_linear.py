"""The CPU's matrix product, against float64."""

import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engine_kernels.cpu.backend import CpuBackend, products
from engine_kernels.cpu.build import supported_targets
from engine_kernels.cpu.fastest import fastest_product
from tests.support.backends import TOLERANCE

_BUILDS = [
    (name, dtype, "C")
    for name in supported_targets()
    for dtype in ("float32", "bfloat16")
    if (name, dtype) != ("avx512-bf16", "float32")
]
_LIBRARIES = [
    ("portable", dtype, product)
    for dtype in ("float32", "bfloat16")
    for product in products(getattr(torch, dtype))[1:]
]


@pytest.mark.parametrize(("name", "dtype", "product"), _BUILDS + _LIBRARIES)
@settings(max_examples=25)
@given(
    rows=st.sampled_from([0, 1, 5, 6, 97, 200]),
    depth=st.sampled_from([1, 7, 768, 1601]),
    columns=st.integers(1, 400),
    biased=st.booleans(),
    skipped=st.floats(0, 0.99),
)
def test_linear_at_any_shape(name, dtype, product, rows, depth, columns, biased, skipped):
    backend, generator = CpuBackend(getattr(torch, dtype), name, product), torch.Generator().manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, generator=generator).to(backend.dtype)
        for shape in ((rows, depth), (columns, depth), (columns,))
    )
    layer, first = backend.pack(weight, bias if biased else None), int(skipped * columns)
    wanted = x.double() @ weight.double().T + biased * bias.double()
    for found, part in (
        (backend.linear(x, layer), wanted),
        (backend.linear_from(x, layer, first), wanted[:, first:]),
    ):
        assert found.dtype == backend.dtype
        torch.testing.assert_close(found.double(), part, atol=1e-3, rtol=TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("costs", "winner"),
    [((10, 9.5, 30), "C"), ((10, 8, 9), "oneDNN"), ((10, 12, 3), "PyTorch"), ((50, 9, 8), "PyTorch")],
)
def test_a_library_takes_over_where_it_is_clearly_faster(costs, winner, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "longscore").mkdir()
    spent, threads = [], torch.get_num_threads()
    monkeypatch.setattr(time, "thread_time", lambda: sum(spent))

    def race(costs, build="a"):
        packers = (lambda weight, cost=cost: lambda x: spent.append(cost) for cost in costs)
        return fastest_product(
            dict(zip(("C", "oneDNN", "PyTorch"), packers, strict=True)), torch.float32, build
        )

    assert (race(costs), torch.get_num_threads()) == (winner, threads)
    # The answer is kept, until the kernels change.
    assert (race((9, 1, 1)), race((9, 1, 2), "b"), race((1, 9, 9))) == (winner, "oneDNN", winner)
