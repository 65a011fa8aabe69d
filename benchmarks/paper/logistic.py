"""The paper's non-convex logistic regressions: gradient norm against passes, at b = 1."""

import matplotlib.pyplot as plt
import numpy as np
import optax

import adaspider_jax as asj
from benchmarks.harness import datasets
from benchmarks.paper import command, race

# Each method, and the step that its grid is around.
METHODS = {
    "AdaSpider": (lambda rate, _: asj.adaspider(), None),
    "SGD": (lambda rate, _: optax.sgd(rate), 1e-4),
    "AdaGrad": (lambda rate, _: optax.adagrad(rate), 1e-2),
    "Spider": (lambda rate, _: asj.spider(rate, epsilon=0.01), 1e-3),
    "SpiderBoost": (lambda rate, _: asj.spiderboost(rate), 1e-3),
    "KatyushaXw": (lambda rate, _: asj.katyusha_xw(rate), 1e-3),
    "AdaSVRG": (lambda rate, _: asj.adasvrg(rate), 1e-2),
}


def measure(options):
    results = {}
    for name in options.sets:
        problem = asj.FiniteSum(datasets.ncvx_loss, datasets.libsvm(options.data, name))
        results[name] = entries = {}
        for method, (make, middle) in METHODS.items():
            entries[method] = race.race(make, middle, problem, 1, options.passes)
            print(name, method, race.summary(entries[method]), flush=True)
        yield results


def report(results, image):
    rows = -(-len(results) // 2)
    figure = plt.figure(figsize=(10, 3.1 * rows + 0.4), layout="constrained")
    for place, (name, entries) in enumerate(results.items(), start=1):
        axis = figure.add_subplot(rows, 2, place)
        for method, entry in entries.items():
            passes = entry["curves"][0]["passes"]
            norms = np.array([curve["norms"] for curve in entry["curves"]])
            ours = {"color": "black", "linewidth": 2.2} if method == "AdaSpider" else {}
            (line,) = axis.semilogy(passes, np.median(norms, 0), label=method, **ours)
            axis.fill_between(
                passes, norms.min(0), norms.max(0), color=line.get_color(), alpha=0.15, lw=0
            )
        axis.set(title=name, xlabel="passes", ylabel="‖∇f(x)‖ / ‖∇f(x₀)‖", ylim=(1e-8, 2))
    figure.legend(*axis.get_legend_handles_labels(), loc="outside upper center", ncols=7)
    figure.savefig(image, dpi=90)
    race.print_tables(results)


def main():
    parser = command.parser(__doc__)
    parser.add_argument("--sets", nargs="+", default=list(datasets.FEATURES))
    parser.add_argument("--passes", type=int, default=45)
    command.run("logistic", parser.parse_args(), measure, report)


if __name__ == "__main__":
    main()
