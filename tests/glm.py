"""Convex models of one shape and one loss, each with its float64 optimum."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize

import adaspider_jax as asj
from adaspider_jax._compat import enable_x64

N, D = 2000, 12
LINKS = {
    "squares": lambda z, y: (z - y) ** 2 / 2,
    "logistic": lambda z, y: jax.nn.softplus(-y * z),
    "huber": optax.huber_loss,
    "poisson": lambda z, y: jnp.exp(z) - y * z,
    "rate": lambda z, y: z - y * jnp.log(z),  # NaN wherever a rate is negative.
}


class Model(NamedTuple):
    link: int
    x: np.ndarray
    y: np.ndarray
    start: np.ndarray
    optimum: np.ndarray


def loss(w, example, link, factor, offset, unit):
    x, y = example
    return factor * jax.lax.switch(link, list(LINKS.values()), x @ (w * unit), y) + offset


@jax.jit
def _derivatives(w, link, x, y):
    def mean(w):
        return jax.vmap(loss, (None, 0, None, None, None, None))(
            w, (x, y), link, 1, 0, 1
        ).mean()

    return mean(w), jax.grad(mean)(w), jax.hessian(mean)(w)


def exact(model, w):
    """The loss, gradient and Hessian in float64."""
    with enable_x64(True):
        return jax.device_get(_derivatives(np.asarray(w, float), *model[:3]))


@functools.cache
def make(link, shift=0.0, noise=1.0):
    """An intercept and correlated features, `shift` away from zero."""
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(D - 1, D - 1)))[0]
    x = rng.normal(size=(N, D - 1)) * np.geomspace(1, 0.05, D - 1) @ basis
    signal = x @ rng.normal(size=D - 1)
    y = {
        "squares": 3 + signal + noise * rng.normal(size=N),
        "logistic": np.sign(0.5 + signal + rng.logistic(size=N)),
        "huber": 3 + signal + rng.standard_t(2, N),
        "poisson": rng.poisson(np.exp(1 + signal / 3)),
        "rate": rng.poisson(10 + signal),
    }[link]
    x, y = np.c_[np.ones(N), x + shift].astype(np.float32), y.astype(np.float32)
    start = np.eye(D)[0] * (link == "rate")
    model = Model(list(LINKS).index(link), x, y, start, start)
    for _ in range(40):  # Newton's method, with its step halved until the loss falls.
        value, gradient, hessian = exact(model, w := model.optimum)
        step = np.linalg.solve(hessian, gradient)
        while not exact(model, w - step)[0] <= value:
            step = step / 2
        model = model._replace(optimum=w - step)
    return model


def fit(model, start=None, factor=1.0, offset=0.0, unit=1.0, **options):
    unit = np.full(D, unit, np.float32)
    start = (model.start if start is None else start) / unit
    args = (model.link, factor, offset, unit)
    return asj.minimize(loss, start, (model.x, model.y), args=args, **options)


def assert_solved(model, result, start=None, unit=1.0):
    """The promise of `CONVERGED` under the default test."""
    assert result.converged, result
    points = (model.start if start is None else start, result.params * unit, model.optimum)
    first, last, best = (exact(model, w)[0] for w in points)
    rounding = 1e-12 * max(abs(best), 1e-2)
    assert last - best <= 1e-6 * (first - best) + rounding
    assert last - best <= 1e-6 * abs(best) + rounding


def lbfgs_passes(model):
    norms = []

    def evaluate(w):
        value, gradient, _ = exact(model, w)
        norms.append(np.linalg.norm(gradient))
        return value, gradient

    options = {"ftol": 0, "gtol": 0, "maxfun": 200}
    scipy.optimize.minimize(
        evaluate, model.start, jac=True, method="L-BFGS-B", options=options
    )
    return 1 + np.flatnonzero(np.array(norms) <= 1e-4 * norms[0])[0]
