"""Checks the library on JAX's default device, and prints its timings.

Run `python -m adaspider_jax.check`. Each answer is judged by NumPy in float64.
"""

import argparse
import functools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import scipy.sparse

import adaspider_jax as asj

_FEATURES, _STRENGTH, _REPLICATES = 50, 1e-3, 8
# Some work, and the error that its result has, as a multiple of what is allowed.
_Check = tuple[str, Callable[[], Any], Callable[[Any], float]]


def _loss(w: jax.Array, example: Any, strength: Any = _STRENGTH) -> jax.Array:
    x, y = example
    return jax.nn.softplus(-y * (x @ w)) + strength / 2 * (w @ w)


def _checks(rows: int) -> Iterator[_Check]:
    random = np.random.default_rng(0)
    x = random.standard_normal((rows, _FEATURES), np.float32)
    x *= random.random(x.shape, np.float32) < 0.3
    y = np.sign(x[:, :5].sum(axis=1) + random.logistic(size=rows)).astype(np.float32)
    data, start, wide = jax.device_put((x, y)), np.zeros(_FEATURES), x.astype(float)

    def derivatives(w: Any, weights: Any = 1.0) -> tuple[np.ndarray, np.ndarray]:
        wrong = 1 / (1 + np.exp(y * (wide @ np.asarray(w, float))))
        hessian = wide.T * (weights * wrong * (1 - wrong)) @ wide / rows
        gradient = -(weights * y * wrong) @ wide / rows + _STRENGTH * w
        return gradient, hessian + _STRENGTH * np.eye(_FEATURES)

    def gap(w: Any, weights: Any = 1.0) -> float:
        gradient, hessian = derivatives(np.asarray(w), weights)
        return float(gradient @ np.linalg.solve(hessian, gradient)) / 1e-7

    def relative(found: Any, expected: np.ndarray, allowed: float) -> float:
        return float(np.abs(found - expected).max() / np.abs(expected).max()) / allowed

    def fit(data: Any = data, **options: Any) -> Any:
        result = asj.minimize(_loss, start, data, progress=False, **options)
        return result.params if result.converged else start

    problem, point = asj.FiniteSum(_loss, data), random.normal(size=_FEATURES) / 5
    hessian = functools.partial(jax.jit(asj.FiniteSum.hessian), problem, point)
    yield "full precision", hessian, lambda h: relative(h, derivatives(point)[1], 1e-5)
    yield "minimize", fit, gap
    yield "autospider", lambda: fit(optimizer=asj.autospider()), gap
    yield "adaspider", lambda: fit(optimizer=asj.adaspider()), gap
    yield "sparse rows", functools.partial(fit, (scipy.sparse.csr_array(x), y)), gap

    best = fit()
    inverse = np.linalg.inv(derivatives(best)[1])
    yield (
        "covariance",
        lambda: asj.covariance(problem, best, "hessian").matrix,
        lambda matrix: relative(matrix, inverse / rows, 1e-4),
    )

    def solve(strength: Any, weights: Any, data: Any) -> jax.Array:
        return asj.solve(_loss, start, data, args=(strength,), weights=weights).params

    counts = random.multinomial(rows, np.full(rows, 1 / rows), _REPLICATES)
    refits = jax.jit(jax.vmap(solve, (None, 0, None)))
    yield (
        "solve under vmap",
        functools.partial(refits, _STRENGTH, jax.device_put(counts), data),
        lambda answers: max(map(gap, answers, counts)),
    )
    slope = functools.partial(jax.jit(jax.jacfwd(solve)), _STRENGTH, None, data)
    yield "its derivative", slope, lambda found: relative(found, -inverse @ best, 1e-3)


def main(arguments: list[str] | None = None) -> bool:
    """Prints a line for each check, and returns whether all have passed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    rows, passed = parser.parse_args(arguments).rows, True
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {rows:,} rows")
    print(f"{'':<18}{'':<8}{'first call':>12}{'compiled':>12}")
    for name, work, error in _checks(rows):
        seconds = []
        for _ in range(2):
            began, answer = time.perf_counter(), jax.block_until_ready(work())
            seconds.append(f"{time.perf_counter() - began:>10.3f} s")
        passed &= (right := error(answer) <= 1)
        print(f"{name:<18}{'right' if right else 'WRONG':<8}", *seconds, sep="", flush=True)
    return passed


if __name__ == "__main__":
    sys.exit(not main())
