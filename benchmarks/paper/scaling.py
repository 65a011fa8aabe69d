"""Theorem 1 in practice: the example gradients needed to reach ‖∇f‖ ≤ ε, against n.

The problems are the paper's non-convex logistic regression on ever more rows of a9a.
AdaSpider has its defaults and b = 1. Gradient descent has the best step of a grid for
each n and ε.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import adaspider_jax as asj
from benchmarks.harness import datasets
from benchmarks.harness.tables import table
from benchmarks.paper import command
from benchmarks.paper.race import SEEDS

SIZES = (125, 250, 500, 1000, 2000, 4000, 8000, 16000, 32000)
EPSILONS = (1e-2, 1e-3, 1e-4)
DESCENT_STEPS = 2.0 ** np.arange(-2, 2.1, 0.25)
DESCENT_PASSES = 200


def first_within(passes, norms):
    """For each ε, the passes at the first check that meets it."""
    return [np.min(passes, where=norms <= e, initial=np.inf) for e in EPSILONS]


def adaspider_passes(data, seed):
    history = asj.minimize(
        datasets.ncvx_loss,
        np.zeros(data[0].shape[1]),
        data,
        optimizer=asj.adaspider(),
        batch_size=1,
        atol=min(EPSILONS),
        seed=seed,
        progress=False,
    ).history
    return first_within(history.passes, history.grad_norm)


@jax.jit
def descent_norms(problem, start):
    def step(points, _):
        grads = jax.vmap(problem.grad)(points)
        return points - DESCENT_STEPS[:, None] * grads, jnp.linalg.norm(grads, axis=1)

    points = jnp.tile(start, (len(DESCENT_STEPS), 1))
    return jax.lax.scan(step, points, length=DESCENT_PASSES)[1]


def descent_passes(data):
    problem = asj.FiniteSum(datasets.ncvx_loss, data)
    norms = np.fmin.reduce(
        np.asarray(descent_norms(problem, jnp.zeros(data[0].shape[1]))), 1
    )
    return first_within(np.arange(1.0, DESCENT_PASSES + 1), norms)


def measure(options):
    x, y = datasets.libsvm(options.data, "a9a")
    order, results = np.random.default_rng(0).permutation(len(y)), []
    for n in SIZES:
        data = x[order[:n]], y[order[:n]]
        ours = [adaspider_passes(data, seed) for seed in SEEDS]
        results.append({"n": n, "adaspider": ours, "descent": descent_passes(data)})
        print(f"n = {n}", flush=True)
        yield results


def report(results, image):
    sizes = np.array([result["n"] for result in results])
    ours = np.array([result["adaspider"] for result in results]) * sizes[:, None, None]
    descent = np.array([result["descent"] for result in results]) * sizes[:, None]
    figure, axes = plt.subplots(1, 3, figsize=(10, 3.2), sharey=True, layout="constrained")
    header, columns = ["n"], []
    for i, (axis, epsilon) in enumerate(zip(axes, EPSILONS, strict=True)):
        counts = ours[:, :, i]
        axis.loglog(sizes, np.median(counts, 1), "ko-", label="AdaSpider")
        axis.fill_between(sizes, counts.min(1), counts.max(1), color="k", alpha=0.15, lw=0)
        axis.loglog(sizes, descent[:, i], "s-", label="gradient descent")
        axis.loglog(sizes, sizes, ":", color="gray", label="one pass")
        axis.set(title=f"ε = {epsilon:g}", xlabel="n")
        header += [f"AdaSpider, ε = {epsilon:g}", "descent"]
        columns += [np.median(counts, 1), descent[:, i]]
    axes[0].set_ylabel("example gradients")
    axes[0].legend()
    figure.savefig(image, dpi=90)

    rows = [[f"{n:,}", *(f"{c[i] / n:.0f}" for c in columns)] for i, n in enumerate(sizes)]
    slopes = (np.polyfit(np.log(sizes), np.log(column), 1)[0] for column in columns)
    table(header, [*rows, ["exponent", *(f"{s:.2f}" for s in slopes)]])


def main():
    command.run("scaling", command.parser(__doc__).parse_args(), measure, report)


if __name__ == "__main__":
    main()
