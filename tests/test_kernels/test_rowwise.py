"""The CPU backend's other kernels against their twins."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engine_kernels.contract import Norm, Rotation
from tests.support.backends import CPU_CASES, TOLERANCE, make_backend

pytestmark = pytest.mark.parametrize(("name", "dtype"), CPU_CASES)
quick = settings(max_examples=15)
tokens, widths = st.sampled_from([1, 5, 70]), st.integers(2, 100)


def assert_same(name, dtype, operation):
    """Runs `operation(backend, normal)` on the kernel and on its twin, with the same random inputs."""
    outputs = []
    for backend in (make_backend(name, dtype), make_backend("reference", dtype)):
        torch.manual_seed(0)
        outputs.append(operation(backend, lambda *shape: torch.randn(*shape).to(getattr(torch, dtype))))
    torch.testing.assert_close(*outputs, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


@quick
@given(tokens=tokens, width=widths, centered=st.booleans(), update=st.booleans())
def test_add_norm(name, dtype, tokens, width, centered, update):
    def operation(backend, normal):
        residual = torch.randn(tokens, width) + 3
        norm = Norm(torch.randn(width), torch.randn(width) if centered else None, 1e-2, centered)
        return backend.add_norm(residual, normal(tokens, width) if update else None, norm), residual

    assert_same(name, dtype, operation)


@quick
@given(tokens=tokens, width=widths, spread=st.sampled_from([1, 60]))
def test_gated_silu(name, dtype, tokens, width, spread):
    def operation(backend, normal):
        return backend.activate(
            torch.cat([normal(tokens, width) * spread, normal(tokens, width)], 1), "silu", True
        )

    assert_same(name, dtype, operation)


@quick
@given(tokens=tokens, pairs=st.integers(0, 20), rest=st.sampled_from([1, 24]), tables=st.sampled_from([1, 2]))
def test_rotate(name, dtype, tokens, pairs, rest, tables):
    def operation(backend, normal):
        angles = torch.randn(tokens, tables, pairs)
        x = normal(tokens, 9, 2 * pairs + rest)[:, 1:7]
        return backend.rotate(x, Rotation(angles.cos(), angles.sin(), torch.rand(tokens) + 1))

    assert_same(name, dtype, operation)


@quick
@given(tokens=tokens, rows=widths, columns=widths, bias=st.booleans())
def test_linear(name, dtype, tokens, rows, columns, bias):
    def operation(backend, normal):
        layer = backend.pack(normal(rows, columns) / 8, normal(rows) if bias else None)
        return backend.linear(normal(tokens, columns), layer)

    assert_same(name, dtype, operation)
