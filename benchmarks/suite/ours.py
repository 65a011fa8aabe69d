"""What the default optimizer takes, as the problem stands and in other units."""

import warnings

import numpy as np

import adaspider_jax as asj
from benchmarks.harness.accuracy import Judge
from benchmarks.suite import peers

CHANGES = {
    "loss × 1e-6": {"factor": 1e-6},
    "loss × 1e6": {"factor": 1e6},
    "loss + 1e4": {"offset": 1e4},
    "unit 1e-3": {"unit": 1e-3},
    "unit 1e3": {"unit": 1e3},
}


def solve(problem, factor=1.0, offset=0.0, unit=1.0, **options):
    """Runs `minimize` on a changed problem. All changes share one compiled program."""
    unit = np.full(problem.start.shape, unit, np.float32)

    def loss(w, example, factor, offset, unit):
        return factor * problem.loss(w * unit, example) + offset

    with warnings.catch_warnings(action="ignore", category=asj.ConvergenceWarning):
        return asj.minimize(
            loss, problem.start / unit, problem.data, args=(factor, offset, unit), **options
        )


def passes(problem, seed, **change):
    result = solve(problem, seed=seed, rtol=peers.RTOL, **change)
    return result.passes if result.converged else np.inf


def measure(problem):
    seeds = [passes(problem, seed) for seed in peers.SEEDS]
    changed = {
        name: np.median([passes(problem, seed, **change) for seed in peers.SEEDS])
        for name, change in CHANGES.items()
    }
    units = 10 ** np.random.default_rng(0).uniform(-3, 3, (5, len(problem.start)))
    own_units = np.median([passes(problem, s, unit=units[s]) for s in peers.SEEDS])

    default = solve(problem)
    again = solve(problem._replace(start=np.asarray(default.params)))
    row = {
        "seeds": seeds,
        "changed": changed,
        "own units": own_units,
        "default": [default.status.name, default.passes],
        "again": [again.status.name, again.passes],
    }
    if problem.convex:
        judge = Judge(problem, default.params)
        first, last, optimum = judge.first, judge.value(default.params), judge.best
        row["gap"] = [(last - optimum) / (first - optimum), (last - optimum) / abs(optimum)]
    return row
