"""Judges an answer to any problem in float64, by the promise of a converged run."""

import jax
import numpy as np
import scipy.optimize

from benchmarks.harness.peers import mean_loss
from benchmarks.harness.reference import DISTANCE, GAP

_BLOCK = 2**16


class Judge:
    """Finds the optimum near an `answer` with SciPy, and measures others against it."""

    def __init__(self, problem, answer):
        self._problem, objective = problem, mean_loss(problem.loss)
        self._value, self._both = jax.jit(objective), jax.jit(jax.value_and_grad(objective))
        with jax.enable_x64(True):
            self._blocks = [
                jax.device_put([_widen(x[i : i + _BLOCK]) for x in problem.data])
                for i in range(0, problem.size, _BLOCK)
            ]
        options = {"ftol": 0, "gtol": 0, "maxfun": 30}
        self.best = scipy.optimize.minimize(
            self.value_and_grad,
            _widen(answer),
            jac=True,
            method="L-BFGS-B",
            options=options,
        ).fun
        self.first = self.value(problem.start)

    def value(self, w):
        return self._mean(self._value, w)

    def value_and_grad(self, w):
        return self._mean(self._both, w)

    def __call__(self, answer):
        """Whether it is within the gap, and with few parameters within the distance.

        For a likelihood, n times twice the gap is the squared distance in standard errors.
        """
        left = self.value(answer) - self.best
        close = len(answer) > 1024 or 2 * self._problem.size * left <= DISTANCE**2
        return close and left <= GAP * min(self.first - self.best, abs(self.best))

    @jax.enable_x64(True)
    def _mean(self, function, w):
        results = jax.device_get([function(_widen(w), block) for block in self._blocks])
        sizes = [len(block[0]) for block in self._blocks]
        return jax.tree.map(lambda *xs: np.average(xs, axis=0, weights=sizes), *results)


def _widen(array):
    array = np.asarray(array)
    return array.astype(float) if array.dtype.kind == "f" else array
