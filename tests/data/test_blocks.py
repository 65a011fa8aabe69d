"""A pass counts every row once, in memory that no row count or row size can fill."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adaspider_jax as asj
from adaspider_jax import _hardware


def shrink(monkeypatch, **sizes):
    for kind in ("CPU", "ACCELERATOR"):
        monkeypatch.setattr(_hardware, kind, getattr(_hardware, kind)._replace(**sizes))


@pytest.mark.parametrize("size", [1, 4, 5, 9, 11, 12, 27, 29])
@pytest.mark.parametrize("weighted", [False, True])
def test_every_row_has_its_exact_share(size, weighted, monkeypatch):
    shrink(monkeypatch, block_rows=4, block_entries=(0, 2**15))
    weights = 1.0 + np.arange(size) % 3 * weighted
    problem = asj.FiniteSum(jnp.dot, np.eye(size), weights=weights if weighted else None)
    np.testing.assert_allclose(problem.grad(np.ones(size)), weights / weights.sum(), 1e-6)


def wide(w, a):
    """It has a million intermediate values for each row."""
    return jnp.mean(jnp.sin(w * a * jnp.linspace(0, 1, 2**20)))


@pytest.mark.parametrize(
    "work",
    [asj.FiniteSum.grad, lambda problem, w: problem.sample(w, 0, 900).grad],
    ids=["a pass", "a mini-batch"],
)
def test_a_large_working_set_is_taken_in_pieces(work):
    compiled = jax.jit(work).lower(asj.FiniteSum(wide, np.ones(2000)), 1.0).compile()
    assert (
        compiled.memory_analysis().temp_size_in_bytes < _hardware.hardware().working_bytes
    )


def test_pieces_give_the_mean_of_the_whole(monkeypatch):
    shrink(monkeypatch, working_bytes=300)
    rows, weights = np.arange(37.0), np.arange(37) % 5
    problem = asj.FiniteSum(lambda w, a: (w - a) ** 2, rows, weights=weights)
    assert problem.grad(0.0) == pytest.approx(-2 * np.average(rows, weights=weights))
