"""A sparse matrix gives the answer of its dense rows."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO, BCSR
from scipy import sparse

import adaspider_jax as asj
from adaspider_jax.data import stratifying
from adaspider_jax.solver.prepared import Prepared
from tests.optimizers.test_contract import METHODS, make
from tests.problems import logistic

RNG, N, D = np.random.default_rng(0), 120, 12
# Rows of all lengths, from empty to full, with small whole numbers.
X = RNG.integers(1, 4, (N, D)) * (RNG.random((N, D)) < np.linspace(0, 1, N)[:, None] ** 4)
X, Y = RNG.permutation(X).astype(np.float32), np.sign(RNG.normal(size=N), dtype=np.float32)
CSR, W = sparse.csr_array(X), RNG.normal(size=D).astype(np.float32) / 3
WEIGHTS = np.arange(N) % 3 * (np.count_nonzero(X, axis=1) < 6)  # No long row counts.

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="A CPU's sizes or bits.")


@pytest.fixture(autouse=True)
def several_strata(monkeypatch):
    monkeypatch.setattr(stratifying, "_FEWEST_SAVED", 100)


def assert_as_dense(loss, params, matrix=CSR, **options):
    found, expected = (
        asj.FiniteSum(loss, (x, Y), **options).value_and_grad(params) for x in (matrix, X)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), found, expected)


def untidy():
    """Each entry in two halves, in no order, with 64-bit indices."""
    rows, columns = (np.tile(x, 2) for x in X.nonzero())
    order = np.lexsort((RNG.random(len(rows)), rows))
    edges = np.append(0, np.bincount(rows, minlength=N).cumsum())
    return sparse.csr_array(((X[rows, columns] / 2)[order], columns[order], edges), X.shape)


MATRICES = {
    **{name: CSR.asformat(name) for name in ("csc", "coo", "bsr", "dok", "lil")},
    "matrix": sparse.csr_matrix(X.astype(float)),
    "integers": sparse.coo_array(X.astype(np.uint8)),
    "untidy": untidy(),
    "BCOO": BCOO.fromdense(X, nse=CSR.nnz + 5),
    "BCOO by rows": BCOO.fromdense(X, n_batch=1),
    "BCSR": BCSR.fromdense(X, nse=CSR.nnz + 5),
}


@pytest.mark.parametrize("name", MATRICES)
def test_every_format_gives_the_same_rows(name):
    found, expected = (
        asj.FiniteSum(logistic, (x, Y)).source for x in (MATRICES[name], CSR)
    )
    assert len(expected.strata) > 1
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_the_users_matrix_is_left_as_it_was():
    matrix = untidy()
    asj.FiniteSum(logistic, (matrix, Y))
    assert matrix.nnz == 2 * CSR.nnz


def test_duplicates_of_small_integers_do_not_wrap_round():
    matrix = sparse.coo_array((np.uint8([200, 200]), ([0, 0], [1, 1])), (1, 2))
    assert asj.FiniteSum(jnp.dot, matrix).value(np.ones(2)) == 400


SPELLINGS = {
    "x @ w": lambda w, x: x @ w,
    "w @ x": lambda w, x: w @ x,
    "x @ W": lambda w, x: jnp.tanh(x @ jnp.outer(w, w[:3])).sum(),
    "W @ x": lambda w, x: jnp.tanh(jnp.outer(w[:3], w) @ x).sum(),
    "dot": lambda w, x: jnp.dot(x, w) + x.dot(w) + jnp.vdot(w, x) + jnp.inner(w, x),
    "einsum": lambda w, x: jnp.einsum("i,ij,j->", x, jnp.outer(w, w), w),
    "a sum": lambda w, x: (x * w).sum() + jnp.mean(x[:, None] * jnp.outer(w, w)),
    "scaled": lambda w, x: jnp.log1p(x) / (1 + jnp.linalg.norm(x)) @ w + x**2 @ w**2 / 9,
    "a row": lambda w, x: jax.jit(lambda a: a.reshape(1, -1) @ w)(x)[0] + x @ x / 9,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_loss_for_dense_rows_runs_unchanged(name):
    assert_as_dense(lambda w, e: jax.nn.softplus(e[1] * SPELLINGS[name](w, e[0])), W)


def test_linear_layers_and_a_batch_loss():
    key, layer = jax.random.key(0), nn.Dense(3)
    assert_as_dense(lambda p, e: jnp.sin(layer.apply(p, e[0])).sum(), layer.init(key, W))
    assert_as_dense(lambda m, e: jnp.sin(m(e[0])).sum(), eqx.nn.Linear(D, 3, key=key))
    assert_as_dense(lambda w, e: jnp.mean((e[0] @ w - e[1]) ** 2), W, batched=True)


@pytest.mark.parametrize(
    ("score", "advice"),
    [
        (lambda w, x: (x - 1) @ w, "x @ w - mean @ w"),
        (lambda w, x: jnp.append(x, 1)[1:] @ w, r"w\[:-1\] \+ w\[-1\]"),
        (lambda w, x: x[0] * w[0], "dense array beside it"),
        (lambda w, x: jnp.exp(x) @ w, "'exp'.*toarray"),
        (lambda w, x: (w / x).sum(), "'div'"),
    ],
)
def test_what_needs_the_zeros_is_refused_with_the_line_to_write(score, advice):
    with pytest.raises(TypeError, match=advice):
        asj.minimize(lambda w, e: score(w, e[0]) ** 2, W, (CSR, Y))


def test_nan_and_bad_ids_are_reported_with_their_row():
    holed = X.copy()
    holed[77, 3] = np.nan
    with pytest.raises(ValueError, match=r"data\[0\] holds NaN in row 77"):
        asj.FiniteSum(logistic, (sparse.csr_array(holed), Y))
    assert_as_dense(logistic, W, sparse.csr_array(holed), weights=np.arange(N) != 77)
    ids = np.where(np.arange(N) == 55, D, 0)
    with pytest.raises(ValueError, match="out of range in row 55"):
        asj.minimize(lambda w, e: (e[0] @ w + w[e[1]]) ** 2, W, (CSR, ids))


@on_cpu
def test_one_long_row_pads_no_others():
    short = sparse.random_array((5000, 10**4), density=5e-4, rng=0)
    matrix = sparse.vstack([short, np.ones((1, 10**4))])
    problem = asj.FiniteSum(jnp.dot, matrix)
    for work in (asj.FiniteSum.grad, lambda problem, w: problem.sample(w, 0, 70).grad):
        used = jax.jit(work).lower(problem, np.ones(10**4)).compile().memory_analysis()
        assert used.argument_size_in_bytes + used.temp_size_in_bytes < 40 * matrix.nnz


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("batch_size", [1, 20, N])
def test_mini_batches_are_unbiased(batch_size, weights):
    problem = asj.FiniteSum(logistic, (CSR, Y), weights=weights)

    def ask(problem, step):
        oracle = problem.sample(W, 0, batch_size, step)
        return oracle.grad, oracle.per_example_difference(0 * W).mean(axis=0)

    dense = asj.FiniteSum(logistic, (X, Y), weights=weights)
    drawn = jax.jit(jax.vmap(ask, (None, 0)))(problem, np.arange(4000))
    for found, mean in zip(
        drawn, (dense.grad(W), dense.grad(W) - dense.grad(0 * W)), strict=True
    ):
        assert (abs(found.mean(axis=0) - mean) <= 4.5 * found.std(axis=0) / 63 + 1e-5).all()


def test_chosen_rows_are_the_dense_ones():
    chosen, (found, dense) = (
        np.arange(0, N, 7),
        (asj.FiniteSum(logistic, (x, Y)) for x in (CSR, X)),
    )
    for oracle in found.oracle(W, chosen), found.oracle(W, batch=(CSR[chosen], Y[chosen])):
        np.testing.assert_allclose(oracle.grad, dense.oracle(W, chosen).grad, atol=1e-6)


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.slow
def test_every_method_descends(name):
    optimizer, problem = make(name), asj.FiniteSum(logistic, (CSR / 3, Y))
    epoch = jax.jit(functools.partial(asj.run_epoch, optimizer))
    w, state = W, optimizer.init(W)
    for seed in range(10):
        w, state, _ = epoch(problem, w, state, seed)
    assert problem.value(w) < problem.value(W)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weights": WEIGHTS, "prox": asj.prox.l1(0.01), "optimizer": asj.autospider()},
        {"weights": WEIGHTS, "mesh": "all", "optimizer": asj.adaspider()},
    ],
    ids=["default", "weights and prox", "mesh"],
)
def test_minimize_gives_the_dense_answer(options):
    if "mesh" in options:
        options = options | {"mesh": jax.make_mesh((jax.device_count(),), ("rows",))}
    found, expected = (
        asj.minimize(logistic, np.zeros(D), (x / 3, Y), **options) for x in (CSR, X)
    )
    assert found.converged
    np.testing.assert_allclose(found.params, expected.params, atol=1e-4)


@on_cpu
def test_a_checkpoint_knows_the_matrix_in_any_format(tmp_path):
    fit = functools.partial(asj.minimize, logistic, np.zeros(D), checkpoint_dir=tmp_path)
    fit((CSR, Y), callback=lambda record, _: record.passes > 1)
    with pytest.raises(asj.CheckpointError, match="other data"):
        fit((CSR[:, ::-1], Y))
    resumed = fit((untidy(), Y))
    np.testing.assert_array_equal(resumed.params, fit((CSR, Y), checkpoint_dir=None).params)


def test_covariance_is_the_dense_one():
    params = asj.minimize(logistic, np.zeros(D), (X, Y), weights=WEIGHTS).params
    found, expected = (
        asj.covariance(
            asj.FiniteSum(logistic, (x, Y), weights=WEIGHTS),
            params,
            "sandwich",
            np.arange(N) // 3,
        )
        for x in (CSR, X)
    )
    np.testing.assert_allclose(found.matrix, expected.matrix, atol=1e-9)


@pytest.mark.slow
def test_solve_and_its_derivative():
    def total(weights, x):
        return asj.solve(
            logistic, W, (x, Y), weights=weights, optimizer=asj.newton()
        ).params.sum()

    slope, weights = jax.value_and_grad(total), 1.0 * WEIGHTS
    expected = jax.jit(slope)(weights, X)
    for found in (
        jax.jit(lambda w: slope(w, CSR))(weights),
        jax.jit(slope)(weights, MATRICES["BCOO by rows"]),
    ):
        jax.tree.map(
            functools.partial(np.testing.assert_allclose, atol=1e-4), found, expected
        )
    with pytest.raises(TypeError, match="close over it"):
        jax.eval_shape(total, weights, MATRICES["BCOO"])


@on_cpu
def test_the_default_batch_follows_the_cost_of_a_step():
    def batch_size(loss, shape, data, optimizer=None):
        problem, outline = (
            asj.FiniteSum(loss, data),
            jax.ShapeDtypeStruct(shape, np.float32),
        )
        return Prepared.of(problem, outline, None, False).batch_size(None, optimizer)

    ids, pixels = np.arange(40_000) % 5000, np.ones((40_000, 50), np.float32)
    embedding = lambda table, i: table[i] @ table[i]  # noqa: E731
    assert batch_size(embedding, (5000, 8), ids) > 2000
    assert batch_size(embedding, (5000, 8), ids, asj.adaspider()) == 200
    assert batch_size(lambda w, x: jnp.sum((x @ w) ** 2), (50, 100), pixels) == 200


def test_a_sparse_batch_is_checked_as_the_data_is():
    problem = asj.FiniteSum(logistic, (CSR, Y))
    with pytest.raises(ValueError, match=r"batch\[0\].*overflows"):
        problem.oracle(W, batch=(CSR[:3].astype(float) * 1e300, Y[:3]))
