"""The default call against the peers that take any JAX loss."""

import jax

import adaspider_jax as asj
from benchmarks.harness import peers, problems
from benchmarks.harness.accuracy import Judge
from benchmarks.harness.timing import race, report

NAMES = ["a9a-ncvx", "w8a-ncvx", "a9a-l2", "w8a-l2", "million", "fashion"]


def default_call(problem):
    """From JAX's arrays, as the peers have them. The answer may need float64's digits."""
    data, start = jax.device_put(problem.data), problem.start.astype(float)
    return lambda: asj.minimize(problem.loss, start, data, progress=False).params


def against_peers(name, problem):
    ours = default_call(problem)
    return race(name, ours, peers.for_any_loss(problem), Judge(problem, ours()))


def main(options):
    names = options.problems or NAMES
    report([against_peers(x, problems.load(x, options.data)) for x in names], mean=True)
