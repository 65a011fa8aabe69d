"""`solve` is `minimize` under JAX's transformations."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adaspider_jax as asj
from adaspider_jax.curvature import dense
from benchmarks.harness import reference
from tests import optional, problems
from tests.compilations import compilations
from tests.problems import logistic, squares

START, DATA = np.zeros(5), problems.classification(dtype=float)
# Its program has no epochs, and compiles in half the time.
newton = functools.partial(asj.solve, optimizer=asj.newton())


def two_wells(w, example):
    return (w[0] ** 2 - 1) ** 2 + logistic(w.at[0].set(0), example)


CASES = {
    "default": {},
    "a tolerance": {"rtol": 1e-3},
    "a saddle": {"loss": two_wells},
    "too few passes": {"max_passes": 4, "optimizer": asj.autospider()},
    "weights and prox": {"weights": np.arange(200) % 3, "prox": asj.prox.l1(0.05)},
    "autospider": {"optimizer": asj.autospider()},
    "adaspider": {"optimizer": asj.adaspider(), "rtol": 1e-4, "batch_size": 7, "seed": 3},
    "sampled Hessians": {
        "params": np.zeros(40),
        "data": problems.classification(40_000, 40, dtype=float),
        "optimizer": asj.newton(),
    },
    "no lower bound": {
        "loss": lambda w, e: -jnp.log1p(w @ w + e[1] ** 2),
        "params": START + 1,
    },
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x != "default")) for x in CASES]
)
def test_it_agrees_with_minimize(name, x64):
    call = {"loss": logistic, "params": START, "data": DATA} | CASES[name]
    with warnings.catch_warnings(action="ignore", category=asj.ConvergenceWarning):
        result = asj.minimize(**call)
    solution = asj.solve(**call)
    assert (solution.status, solution.converged) == (result.status, result.converged)
    np.testing.assert_allclose(solution.params, result.params, rtol=1e-7, atol=1e-9)
    assert solution.loss == pytest.approx(result.loss, rel=1e-10)
    assert solution.passes == pytest.approx(result.passes, abs=1)


def test_a_second_call_compiles_nothing(x64):
    def fit(strength):
        return asj.solve(lambda w, e: logistic(w, e, strength), START, DATA)

    first = fit(0.1)
    with compilations() as compiled:
        second = fit(0.5)
    assert not compiled
    assert float(second.loss) > float(first.loss)


@pytest.mark.slow
def test_each_lane_has_its_own_problem_and_status():
    (x, y), ones = DATA, np.ones(200)
    holed = np.where(np.arange(200)[:, None] == 7, np.nan, x)
    lanes = [
        (START, 0.1, ones, x, 0),
        (START + 3, 1.0, np.arange(200) % 3, 2 * x, 1),
        (START, 0.1, np.arange(200) != 7, holed, 2),
        (START, 0.1, ones, holed, 3),
        (START, 0.1, 0 * ones, x, 4),
        (START + np.nan, 0.1, ones, x, 5),
        (START, -1.0, ones, x, 6),
    ]

    def fit(start, strength, weights, x, seed, solve=asj.solve):
        return solve(logistic, start, (x, y), args=(strength,), weights=weights, seed=seed)

    found = jax.jit(jax.vmap(fit))(*map(np.array, zip(*lanes, strict=True)))
    assert found.converged.tolist() == [True] * 3 + [False] * 4
    assert found.status[3:6].tolist() == [asj.Status.NON_FINITE] * 3
    assert "all zero" in found.message[4]
    assert "without bound" in found.message[6]
    for lane, params in zip(lanes[:3], found.params, strict=False):
        np.testing.assert_allclose(params, fit(*lane, asj.minimize).params, atol=1e-4)


@pytest.mark.slow
def test_lanes_of_epochs_have_their_own_seeds():
    def fit(seed):
        return asj.solve(
            logistic, START, DATA, optimizer=asj.autospider(), rtol=1e-3, seed=seed
        )

    found = jax.vmap(fit)(jnp.arange(2))
    assert found.converged.all()
    assert not np.allclose(*found.params, atol=1e-5)
    np.testing.assert_allclose(found.params[1], fit(1).params, atol=1e-5)


@pytest.mark.slow
def test_a_path_under_scan_can_be_exported():
    def path(data, strengths):
        def fit(w, strength):
            found = newton(squares, w, data, prox=asj.prox.l1(strength))
            return found.params, found

        return jax.lax.scan(fit, jnp.zeros(5), strengths)[1]

    inputs = problems.regression(), np.float32([9, 0.5, 0.01])
    stored = jax.export.export(jax.jit(path))(*inputs).serialize()
    found = jax.export.deserialize(stored).call(*inputs)
    assert found.status.tolist() == [asj.Status.CONVERGED] * 3
    for strength, params in zip(inputs[1], found.params, strict=True):
        expected = asj.minimize(
            squares, START, inputs[0], prox=asj.prox.l1(strength)
        ).params
        np.testing.assert_allclose(params, expected, atol=1e-5)
        np.testing.assert_array_equal(params == 0, expected == 0)


@pytest.mark.parametrize("loss", [reference.squares, reference.logistic, reference.poisson])
@pytest.mark.slow
def test_the_status_is_true_in_float32(loss):
    rng, fit = np.random.default_rng(0), jax.jit(functools.partial(newton, loss))
    converged = {}
    for shift in (0, 1, 30, 1e3, 1e4, 1e5):
        for unit in (1e-4, 1, 1e4):
            z = rng.normal(size=(1000, 4))
            signal = z @ rng.normal(size=4) / 2
            y = {
                reference.squares: shift + signal + rng.normal(size=1000),
                reference.logistic: signal > rng.logistic(size=1000),
                reference.poisson: rng.poisson(np.exp(signal)),
            }[loss]
            x = np.c_[np.ones(1000), unit * (z + shift)].astype(np.float32)
            found = fit(np.zeros(5, np.float32), (x, y := y.astype(np.float32)))
            converged[shift, unit] = bool(found.converged)
            assert (
                not found.converged
                or reference.error(loss, x, y, found.params).keeps_promise
            )
    assert all(flag for (shift, _), flag in converged.items() if shift <= 30)


@pytest.mark.slow
def test_many_parameters_in_a_pytree_with_frozen_parts_and_aux(monkeypatch):
    monkeypatch.setattr(dense, "MAX_PARAMETERS", 2)

    def loss(p, example):
        w = jnp.r_[p["a"], p["b"], p["fixed"]]
        return logistic(w, example), {"right": example[1] * (example[0] @ w) > 0}

    start = {"a": np.zeros(3), "b": 0.0, "fixed": 1.0}
    options = {"has_aux": True, "trainable": {"a": True, "b": True, "fixed": False}}
    found = jax.jit(functools.partial(asj.solve, loss, **options))(start, DATA)
    expected = asj.minimize(loss, start, DATA, **options)
    assert found.converged
    assert found.aux["right"] == pytest.approx(expected.aux["right"])
    for name in start:
        np.testing.assert_allclose(found.params[name], expected.params[name], atol=1e-3)


@pytest.mark.slow
def test_a_model_comes_back_whole():
    nnx = optional.nnx()
    model, (x, y) = nnx.Linear(5, 1, rngs=nnx.Rngs(0)), problems.regression()
    found = jax.jit(lambda m: newton(lambda m, e: (m(e[0])[0] - e[1]) ** 2, m, (x, y)))(
        model
    )
    assert np.mean((found.params(x)[:, 0] - y) ** 2) < 0.3


@pytest.mark.slow
def test_a_bad_id_is_an_error_where_it_is_seen_and_a_status_where_it_is_not():
    def fit(ids):
        return newton(
            lambda m, e: (m[e[0]] - e[1]) ** 2, np.zeros(2), (ids, np.arange(4.0))
        )

    ids = np.array([[0, 1, 1, 0], [1, 2, 2, 1], [0, 1, -1, 0]])
    with pytest.raises(ValueError, match="out of range in row 1"):
        fit(ids[1])
    found = jax.vmap(fit)(ids)
    assert found.converged.tolist() == [True, False, False]
    assert "out of range" in found.message[1]


def test_a_loss_that_couples_its_rows_is_refused_while_tracing():
    def normalised(w, batch):
        return jnp.mean((batch[0] @ w - batch[0].mean(axis=0) @ w - batch[1]) ** 2)

    with pytest.raises(ValueError, match="couples the rows"):
        jax.eval_shape(lambda data: asj.solve(normalised, START, data, batched=True), DATA)


def test_what_needs_the_host_is_refused(tmp_path):
    np.save(tmp_path / "x.npy", DATA[0])
    with pytest.raises(TypeError, match=r"outside memory.*Use minimize"):
        asj.solve(logistic, START, (np.load(tmp_path / "x.npy", "r"), DATA[1]))
    with pytest.raises(TypeError, match="Use converged"):
        jax.eval_shape(lambda data: newton(logistic, START, data).status, DATA)


@pytest.mark.parametrize("transform", [jax.grad, jax.jit])
def test_minimize_with_a_traced_closure_points_to_solve(transform):
    with pytest.raises(TypeError, match=r"asj\.solve"):
        transform(lambda s: asj.minimize(lambda w, e: logistic(w, e, s), START, DATA).loss)(
            0.1
        )
