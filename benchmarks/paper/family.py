"""Every relative of AdaSpider at the default batch size, on easy and hard problems."""

import optax

import adaspider_jax as asj
from benchmarks.harness import datasets
from benchmarks.paper import command, race

# Each method, and the step that its grid is around.
METHODS = {
    "adaspider": (lambda rate, _: asj.adaspider(), None),
    "adaspider_diag": (lambda rate, _: asj.adaspider_diag(), None),
    "storm_plus": (lambda rate, _: asj.storm_plus(), None),
    "spider": (lambda rate, _: asj.spider(rate, epsilon=0.01), 0.1),
    "spiderboost": (lambda rate, _: asj.spiderboost(rate), 0.1),
    "sarah_plus": (lambda rate, _: asj.sarah_plus(rate), 0.1),
    "page": (asj.page, 0.1),
    "svrg": (lambda rate, _: asj.svrg(rate), 0.1),
    "adasvrg": (lambda rate, _: asj.adasvrg(rate), 0.1),
    "katyusha_xw": (lambda rate, _: asj.katyusha_xw(rate), 0.1),
    "storm": (lambda rate, _: asj.storm(rate), 0.1),
    "optax.adam": (lambda rate, _: optax.adam(rate), 1e-3),
}


def measure(options):
    results = {}
    for name in options.sets:
        data = datasets.libsvm(options.data, name)
        problems = {
            f"{name}-ncvx": asj.FiniteSum(datasets.ncvx_loss, data),
            f"{name}-l2": asj.FiniteSum(datasets.l2_loss, data, (1 / len(data[1]),)),
        }
        for title, problem in problems.items():
            results[title] = entries = {}
            for method, (make, middle) in METHODS.items():
                entries[method] = race.race(make, middle, problem, None, options.passes)
                print(title, method, race.summary(entries[method]), flush=True)
            yield results


def main():
    parser = command.parser(__doc__)
    parser.add_argument("--sets", nargs="+", default=["a9a", "mushrooms"])
    parser.add_argument("--passes", type=int, default=120)
    command.run("family", parser.parse_args(), measure, lambda r, _: race.print_tables(r))


if __name__ == "__main__":
    main()
