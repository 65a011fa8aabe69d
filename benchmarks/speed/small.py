"""A first call in a new process and a warm one, on 500 rows."""

import functools
import statistics

import jax

import adaspider_jax as asj
from benchmarks.harness import peers, problems
from benchmarks.harness.accuracy import Judge
from benchmarks.harness.timing import Race, in_new_process, loosest, race, report, timed
from benchmarks.speed.any_loss import default_call

PEER = "optax.lbfgs"


def _load(name, folder):
    if name == "generated":
        return problems.logistic(500, 100, features=10)
    problem = problems.load(name, folder)
    return problem._replace(data=tuple(x[:500] for x in problem.data))


def _first_call(name, folder, setting):
    """The clock starts after the imports. The peer is told its least work for nothing."""
    problem = _load(name, folder)
    jax.device_put(problem.data)
    if setting is None:
        return timed(default_call(problem))[0]
    return timed(functools.partial(peers.for_any_loss(problem)[PEER][0], setting))[0]


def measure(name, folder):
    problem = _load(name, folder)
    label, ours = f"{len(problem.start)} features", default_call(problem)
    judge, peer = Judge(problem, ours()), peers.for_any_loss(problem)[PEER]
    (setting,) = loosest(peer[0], peer[1:], judge, 1)[0].args
    firsts = [
        [in_new_process(_first_call, name, folder, x) for x in (None, setting)]
        for _ in range(3)
    ]
    mine, theirs = map(statistics.median, zip(*firsts, strict=True))
    yield Race(f"a first call, {label}", mine, PEER, theirs)
    yield race(f"a warm call, {label}", ours, {PEER: peer}, judge)
    solve = jax.jit(lambda *inputs: asj.solve(problem.loss, *inputs).params)
    compiled = functools.partial(solve, *jax.device_put((problem.start, problem.data)))
    yield race(f"`jit(solve)`, {label}", compiled, {PEER: peer}, judge)


def main(options):
    report([x for name in ("generated", "a9a-l2") for x in measure(name, options.data)])
