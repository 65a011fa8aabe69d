"""The problems. Each has one flat float32 vector of parameters."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets as bundled

from benchmarks.harness import datasets


class Problem(NamedTuple):
    loss: Callable
    start: np.ndarray
    data: tuple
    convex: bool = True

    @property
    def size(self):
        return len(self.data[0])


def _problem(loss, start, *data, convex=True):
    start = np.zeros(start) if isinstance(start, int) else start
    data = tuple(x.astype(np.float32 if x.dtype.kind == "f" else np.int32) for x in data)
    return Problem(loss, start.astype(np.float32), data, convex)


def _features(rng, n, d, condition):
    """Normal rows whose covariance has that condition number, in a random basis."""
    basis = np.linalg.qr(rng.normal(size=(d, d)))[0]
    mixing = np.geomspace(1, condition**-0.5, d)[:, None] * basis
    return rng.standard_normal((n, d), np.float32) @ mixing.astype(np.float32)


def _signal(rng, x, spread, *outputs):
    """A linear function of the rows, with that typical size."""
    signal = x @ rng.normal(size=(x.shape[1], *outputs)).astype(x.dtype)
    return spread * signal / np.median(np.abs(signal))


def _labels(rng, logits):
    return np.sign(logits + rng.logistic(size=len(logits)))


def _with_intercept(link, x, y):
    return _problem(lambda w, e: link(e[0] @ w[1:] + w[0], e[1]), x.shape[1] + 1, x, y)


def _squares(z, y):
    return (z - y) ** 2 / 2


def _poisson(z, y):
    return jnp.exp(z) - y * z


def _ridge_logistic(x, y):
    strength = 1 / len(y)
    return _problem(lambda w, e: datasets.l2_loss(w, e, strength), x.shape[1], x, y)


def _softmax(x, y):
    classes, strength = int(y.max()) + 1, 1 / len(y)

    def loss(w, example):
        matrix, bias = w[classes:].reshape(-1, classes), w[:classes]
        logits = example[0] @ matrix + bias
        entropy = optax.softmax_cross_entropy_with_integer_labels(logits, example[1])
        return entropy + strength / 2 * jnp.sum(matrix**2)

    return _problem(loss, (x.shape[1] + 1) * classes, x, y)


def _network(rng, x, y, hidden, link, decay):
    d = x.shape[1]

    def loss(w, example):
        first, bias, second, last = jnp.split(w, np.cumsum([d * hidden, hidden, hidden]))
        units = jnp.tanh(example[0] @ first.reshape(d, hidden) + bias)
        return link(units @ second + last[0], example[1]) + decay / 2 * jnp.sum(w**2)

    start = rng.normal(size=(d + 2) * hidden + 1) / np.sqrt(d)
    return _problem(loss, start, x, y, convex=False)


def _factorisation(rng, rows, columns, rank, n):
    truth = rng.normal(size=(rows + columns, rank)) * np.geomspace(1, 0.5, rank)
    i, j = rng.integers(rows, size=n), rows + rng.integers(columns, size=n)
    ratings = np.sum(truth[i] * truth[j], axis=1) + 0.3 * rng.normal(size=n)

    def loss(w, example):
        left, right = w.reshape(-1, rank)[example[0]]
        return _squares(left @ right, example[1]) + 0.01 * (left @ left + right @ right)

    start = 0.1 * rng.normal(size=truth.size)
    return _problem(loss, start, np.c_[i, j], ratings, convex=False)


def diabetes(rng):
    return _with_intercept(_squares, *bundled.load_diabetes(return_X_y=True, scaled=False))


def ten_rows(rng):
    x = _features(rng, 10, 3, 100)
    return _with_intercept(_squares, x, 2 + _signal(rng, x, 1) + rng.normal(size=10))


def huber(rng):
    x = _features(rng, 20_000, 50, 1e3)
    y = 10 + _signal(rng, x, 5) + rng.standard_t(1.5, len(x))
    return _with_intercept(optax.huber_loss, x, y)


def poisson(rng):
    x = _features(rng, 10_000, 30, 100)
    return _with_intercept(_poisson, x, 1.0 * rng.poisson(np.exp(1 + _signal(rng, x, 0.6))))


def poisson_unscaled(rng):
    x = rng.gamma(2, size=(50_000, 12))
    y = rng.poisson(np.exp(_signal(rng, x - 2, 0.4)))
    return _with_intercept(_poisson, x * np.geomspace(0.1, 100, 12), 1.0 * y)


def digits(rng):
    x, y = bundled.load_digits(return_X_y=True)
    return _softmax(x / 16, y)


def softmax(rng):
    x = _features(rng, 30_000, 40, 300) + 0.3
    logits = _signal(rng, x, 2, 6)
    return _softmax(x, np.argmax(logits + rng.gumbel(size=logits.shape), axis=1))


def softmax_large(rng):
    x = _features(rng, 10_000, 200, 1e3) + 0.1
    logits = _signal(rng, x, 2, 8)
    return _softmax(x, np.argmax(logits + rng.gumbel(size=logits.shape), axis=1))


def breast_cancer(rng):
    x, y = bundled.load_breast_cancer(return_X_y=True)
    return _ridge_logistic(x, 2.0 * y - 1)


def heavy_squares(rng):
    x = _features(rng, 5_000, 40, 100) * rng.standard_t(2, (5_000, 1))
    return _with_intercept(_squares, x, _signal(rng, x, 1) + rng.normal(size=len(x)))


def heavy_logistic(rng):
    x = _features(rng, 20_000, 60, 30) * rng.lognormal(0, 1.5, (20_000, 1))
    return _ridge_logistic(x, _labels(rng, _signal(rng, x, 1)))


def wide(rng):
    x = rng.normal(size=(1_000, 3_000)) * np.arange(1, 3_001) ** -0.5
    return _ridge_logistic(x, _labels(rng, _signal(rng, x, 3)))


def wide_squares(rng):
    x = rng.normal(size=(200, 600))
    y = _signal(rng, x, 1)
    return _problem(lambda w, e: _squares(e[0] @ w, e[1]) + 0.005 * w @ w, 600, x, y)


def sparse(rng):
    """Bags of 30 words from a vocabulary of 100,000, with Zipf's law."""
    n, d = 20_000, 100_000
    frequency = 1 / np.arange(10, d + 10)
    words = rng.choice(d, (n, 30), p=frequency / frequency.sum())
    y = _labels(rng, rng.normal(size=d)[words].sum(axis=1) / 2)

    def loss(w, example):
        logit = w[example[0]].sum() / np.sqrt(30, dtype=np.float32)
        return jax.nn.softplus(-example[1] * logit) + w @ w / (2 * n)

    return _problem(loss, d, words, y)


def logistic(rows, condition, features=100):
    rng = np.random.default_rng(0)
    x = _features(rng, rows, features, condition)
    return _ridge_logistic(x, _labels(rng, _signal(rng, x, 2)))


def million(rng):
    return logistic(10**6, 1e4)


def ten_million(rng):
    return logistic(10**7, 1e4)


def fashion(rng):
    pixels, y = datasets.fashion_mnist()
    return _softmax(pixels / 255, y)


def low_rank(rng):
    return _factorisation(rng, 100, 80, 5, 20_000)


def low_rank_large(rng):
    return _factorisation(rng, 400, 200, 4, 40_000)


def network(rng):
    x = rng.normal(size=(4_000, 8))
    y = np.sin(x[:, 0]) + x[:, 1] * x[:, 2] / 2 + 0.1 * rng.normal(size=len(x))
    return _network(rng, x, y, 16, _squares, 1e-3)


def network_classifier(rng):
    x = rng.normal(size=(10_000, 12))
    y = _labels(rng, 2 * (x[:, :3] ** 2).sum(axis=1) - 5 + x[:, 3])
    return _network(rng, x, y, 12, lambda z, y: jax.nn.softplus(-y * z), 1e-3)


# The design was chosen on the first list alone.
DEVELOPMENT = [
    "a9a-ncvx",
    "mushrooms-ncvx",
    "a1a-l2",
    "a9a-l2",
    "mushrooms-l2",
    "w8a-l2",
    "svmguide1-l2",
    "diabetes",
    "ten_rows",
    "huber",
    "poisson",
    "digits",
    "softmax_large",
    "heavy_squares",
    "wide",
    "sparse",
    "low_rank",
    "network",
    "million",
]
HELD_OUT = [
    "a1a-ncvx",
    "w8a-ncvx",
    "svmguide3-l2",
    "svmguide3-ncvx",
    "breast_cancer",
    "poisson_unscaled",
    "softmax",
    "heavy_logistic",
    "wide_squares",
    "low_rank_large",
    "network_classifier",
]


def load(name, folder):
    """The problem of that name. `folder` holds the LIBSVM sets."""
    if "-" not in name:
        return globals()[name](np.random.default_rng(0))
    source, kind = name.split("-")
    x, y = datasets.libsvm(folder, source)
    if kind == "l2":
        return _ridge_logistic(x, y)
    return _problem(datasets.ncvx_loss, x.shape[1], x, y, convex=False)
