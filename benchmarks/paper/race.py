"""Runs methods to a budget of passes, each with its best step from a grid."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import adaspider_jax as asj
from benchmarks.harness.tables import table

SEARCH_SEED, SEEDS = 0, np.arange(1, 6)
# As many steps run side by side as seeds, so that both use one compiled program.
POWERS = np.arange(1, 6)
TOLERANCE = 1e-4


def race(make, middle, problem, batch_size, budget):
    """The chosen step, and for each seed the passes and relative gradient norms.

    Args:
        make: Maps a step size and a seed to an optimizer.
        middle: Ten steps, √10 apart, are tried around this one, and more while the best
            is at an edge. `None` if the method takes no step.
        problem: A linear model, which starts at zero.
        batch_size: The rows in a mini-batch.
        budget: The passes that each run may take.
    """
    start = jnp.zeros(problem.source.data[0].shape[1])
    first_norm = float(jnp.linalg.norm(problem.grad(start)))

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(None, None, 0, 0, 0, 0))
    def epoch(problem, number, rate, seed, w, state):
        key = jnp.stack([seed, number]).astype(jnp.uint32)
        w, state, info = asj.run_epoch(make(rate, seed), problem, w, state, key, batch_size)
        return w, state, info.passes, jnp.linalg.norm(problem.grad(w))

    def curves(rates, seeds):
        rates, seeds = np.broadcast_arrays(np.float32(rates), np.int32(seeds))
        w = jnp.tile(start, (len(seeds), 1))
        state = jax.vmap(lambda rate, seed: make(rate, seed).init(start))(rates, seeds)
        passes, norms = [np.zeros(len(seeds))], [np.ones(len(seeds))]
        while passes[-1].min() < budget - 0.5:
            w, state, cost, norm = epoch(problem, len(passes), rates, seeds, w, state)
            passes.append(passes[-1] + np.asarray(cost))
            norms.append(np.nan_to_num(np.asarray(norm) / first_norm, nan=np.inf))
        return [
            {"passes": p[p < budget + 0.5].tolist(), "norms": g[p < budget + 0.5].tolist()}
            for p, g in zip(np.transpose(passes), np.transpose(norms), strict=True)
        ]

    def step(power):
        return middle * 10.0 ** (power / 2)

    if middle is None:
        return {"step": None, "curves": curves(0, SEEDS)}
    trials, untried = {}, [POWERS - len(POWERS), POWERS]
    while untried:
        powers = untried.pop()
        trials.update(zip(powers, curves(step(powers), SEARCH_SEED), strict=True))
        best = min(sorted(trials), key=lambda p: (passes_to(trials[p]), area(trials[p])))
        if not untried and best == max(trials):
            untried.append(best + POWERS)
        elif not untried and best == min(trials):
            untried.append(best - POWERS)
    return {"step": step(best), "curves": curves(step(best), SEEDS)}


def passes_to(curve, tolerance=TOLERANCE):
    """The passes at the first epoch's end within the tolerance, or infinity."""
    pairs = zip(curve["passes"], curve["norms"], strict=True)
    return next((round(passes) for passes, norm in pairs if norm <= tolerance), np.inf)


def area(curve):
    """The mean log of the gradient norm over a run's second half."""
    return np.log(curve["norms"][len(curve["norms"]) // 2 :]).mean()


def summary(entry):
    """The median and range of the passes, or where the median fails, of the last norm."""
    counts = [passes_to(curve) for curve in entry["curves"]]
    low, median, high = min(counts), np.median(counts), max(counts)
    if median == np.inf:
        return f"*{np.median([curve['norms'][-1] for curve in entry['curves']]):.0e}*"
    if high == np.inf:
        return f"{median:.0f} ({counts.count(np.inf)} of {len(counts)} failed)"
    return f"{median:.0f}" + (f" ({low}–{high})" if low < high else "")


def print_tables(results):
    """Prints the passes and the chosen steps of `results[problem][method]`."""
    methods = list(next(iter(results.values())))
    for cell in (summary, lambda entry: f"{entry['step']:.0e}" if entry["step"] else "–"):
        rows = [[m, *(cell(entries[m]) for entries in results.values())] for m in methods]
        table(["method", *results], rows)
