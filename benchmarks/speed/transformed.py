"""`solve` under `vmap`, `grad` and `scan`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from scipy.special import expit
from sklearn.linear_model import LassoCV

import adaspider_jax as asj
from benchmarks.harness import reference
from benchmarks.harness.peers import in_either_precision
from benchmarks.harness.timing import TOLERANCES, race, report

SIZES = [(500, 5), (2000, 15), (10_000, 30)]


def _classes(size, count):
    """An intercept and features that are correlated, in float32."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(size, count)) + 0.7 * rng.normal(size=(size, 1))
    x[:, 0] = 1
    y = rng.random(size) < expit(x @ rng.normal(size=count) / count**0.5)
    return x.astype(np.float32), y.astype(np.float32)


def _bfgs(objective, start, args, tolerance):
    solver = optimistix.BFGS(rtol=tolerance, atol=tolerance)
    return optimistix.minimise(
        objective, solver, start.astype(float), args, throw=False
    ).value


def _losses(w, data):
    return jax.vmap(reference.logistic, (None, 0))(w, data)


def bootstrap(size, count, replicates=200):
    x, y = _classes(size, count)
    counts = np.random.default_rng(1).multinomial(size, np.ones(size) / size, replicates)
    data, weights, start = jax.device_put(((x, y), 1.0 * counts, np.zeros(count)))

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(None, 0))
    def ours(data, weights):
        return asj.solve(reference.logistic, start, data, weights=weights).params

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(None, 0, None))
    def theirs(data, weights, tolerance):
        return _bfgs(
            lambda w, _: jnp.mean(weights * _losses(w, data)), start, None, tolerance
        )

    def is_accurate(answers):
        """By the Newton decrement in float64, which is n times the squared distance."""
        for w, times in zip(np.asarray(answers, float), counts, strict=True):
            p = expit(x @ w)
            slope = (times * (p - y)) @ x
            squared = slope @ np.linalg.solve(x.T * (times * p * (1 - p)) @ x, slope)
            if not squared <= reference.DISTANCE**2:
                return False
        return True

    peers = {
        "Optimistix's BFGS": in_either_precision(
            theirs, (data, weights), TOLERANCES, TOLERANCES[:8]
        )
    }
    name = f"{replicates} bootstraps of {size:,} × {count}"
    return race(name, lambda: ours(data, weights), peers, is_accurate)


def derivative(size, count, strength=0.01):
    """Of a validation loss, in the strength of a ridge."""
    x, y = _classes(2 * size, count)
    data, held_out = jax.device_put(((x[:size], y[:size]), (x[size:], y[size:])))
    start = jnp.zeros(count)

    def loss(w, example, strength):
        return reference.logistic(w, example) + strength * (w @ w)

    @jax.jit
    @jax.grad
    def ours(strength, data, held_out):
        return _losses(
            asj.solve(loss, start, data, args=(strength,)).params, held_out
        ).mean()

    @jax.jit
    @jax.grad
    def theirs(strength, data, held_out, tolerance):
        def objective(w, strength):
            return _losses(w, data).mean() + strength * (w @ w)

        return _losses(_bfgs(objective, start, strength, tolerance), held_out).mean()

    w, (seen, unseen) = np.zeros(count), np.split(x.astype(float), 2)
    for _ in range(20):
        p = expit(seen @ w)
        hessian = seen.T * (p * (1 - p)) @ seen / size + 2 * strength * np.eye(count)
        w -= np.linalg.solve(hessian, (p - y[:size]) @ seen / size + 2 * strength * w)
    exact = (
        -2 * (expit(unseen @ w) - y[size:]) @ unseen / size @ np.linalg.solve(hessian, w)
    )

    inputs = strength, data, held_out
    peers = {
        "Optimistix's adjoint": in_either_precision(
            theirs, inputs, TOLERANCES, TOLERANCES[:8]
        )
    }
    return race(
        f"a derivative, on {size:,} × {count}",
        lambda: ours(*inputs),
        peers,
        lambda found: abs(found / exact - 1) <= 1e-3,
    )


def lasso_path(size=10_000, count=100, folds=5):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(size, count)) + 0.5 * rng.normal(size=(size, 1))
    y = x[:, :10] @ rng.normal(size=10) + 3 * rng.normal(size=size)
    strengths = np.abs(x.T @ y).max() / size * np.geomspace(1, 1e-3, 30)

    @jax.jit
    def ours(data):
        def path(fold):
            held = jnp.arange(size) * folds // size == fold

            def fit(w, strength):
                prox = asj.prox.l1(strength)
                w = asj.solve(reference.squares, w, data, weights=~held, prox=prox).params
                return w, jnp.mean((data[0] @ w - data[1]) ** 2, where=held)

            return jax.lax.scan(fit, jnp.zeros(count), strengths)[1]

        return jax.vmap(path)(jnp.arange(folds)).mean(axis=0).argmin()

    def theirs(tolerance):
        model = LassoCV(alphas=strengths, cv=folds, fit_intercept=False, tol=tolerance)
        return model.fit(x, y).mse_path_.mean(axis=1).argmin()

    data, choice = jax.device_put((x, y)), theirs(1e-8)
    name = f"30 strengths and {folds} folds of a lasso on {size:,} × {count}"
    peers = {"LassoCV": (theirs, [1e-4, 1e-6, 1e-8])}
    return race(name, lambda: ours(data), peers, lambda found: found == choice)


def main(_):
    report([bootstrap(*size) for size in SIZES], mean=True)
    report([derivative(2000, 15), derivative(20_000, 100), lasso_path()])
