"""Linear, logistic and Poisson regression in NumPy's float64, to judge an answer by."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from scipy.special import expit

# The promise of a converged run: the part of the gap left, and standard errors.
GAP, DISTANCE = 1e-6, 0.01


def squares(w, example):
    return (example[0] @ w - example[1]) ** 2 / 2


def logistic(w, example):
    return jax.nn.softplus(-(2 * example[1] - 1) * (example[0] @ w))


def poisson(w, example):
    return jnp.exp(example[0] @ w) - example[1] * (example[0] @ w)


def derivatives(loss, z, y):
    """Each row's loss, and its first two derivatives in the prediction `z`."""
    if loss is squares:
        return (z - y) ** 2 / 2, z - y, np.ones_like(z)
    if loss is logistic:
        sign = 2 * y - 1
        return np.logaddexp(0, -sign * z), -sign * expit(-sign * z), expit(z) * expit(-z)
    return np.exp(z) - y * z, np.exp(z) - y, np.exp(z)


class Error(NamedTuple):
    """What an answer leaves of the gap and of the loss, and how many standard errors."""

    gap: float
    loss: float
    distance: float

    @property
    def keeps_promise(self):
        return max(self.gap, self.loss) <= GAP and self.distance <= DISTANCE


def _basis(x):
    """Orthonormal columns with the span of `x`, whose first column is the intercept."""
    centred = np.c_[x[:, 0], x[:, 1:] - x[:, 1:].mean(axis=0)]
    lengths = np.linalg.norm(centred, axis=0)
    kept = lengths > 1e-13 * np.linalg.norm(x, axis=0)
    return scipy.linalg.orth(centred[:, kept] / lengths[kept], rcond=1e-12)


@np.errstate(over="ignore", invalid="ignore")
def error(loss, x, y, answer, start=None):
    """Judges `answer` against Newton's method in an orthonormal basis."""
    x, y = np.asarray(x, float), np.asarray(y, float)
    basis, best = _basis(x), np.zeros(len(y))

    def mean(z):
        return derivatives(loss, z, y)[0].mean()

    for _ in range(200):
        _, slope, weight = derivatives(loss, best, y)
        step = basis @ np.linalg.lstsq(basis.T * weight @ basis, basis.T @ slope, 1e-15)[0]
        while not mean(best - step) <= mean(best):
            step /= 2
        best, gain = best - step, mean(best) - mean(best - step)
        if gain <= 1e-16 * abs(mean(best)):
            break

    found = x @ np.asarray(answer, float)
    first = mean(0 * best if start is None else x @ start)
    left, least = mean(found) - mean(best), abs(mean(best))
    # Rows that are fitted exactly, or separated, give their directions no standard error.
    _, slope, weight = derivatives(loss, best, y)
    _, spread, axes = np.linalg.svd(basis * slope[:, None], full_matrices=False)
    size = np.sqrt(np.mean(derivatives(loss, 0 * best, y)[1] ** 2))
    noisy = spread > (1e-12 if loss is squares else 1e-5) * size
    pull = axes[noisy] @ (basis.T @ (weight * (found - best)))
    return Error(
        gap=left / max(first - mean(best), 1e-9 * least),
        loss=left / least if least > 1e-15 * abs(first) else 0.0,
        distance=float(np.linalg.norm(pull / spread[noisy])),
    )
