"""The paper's Fashion-MNIST network: AdaSpider beside tuned SGD and Adam.

The configuration is the authors': a 784-512-512-10 ELU network, pixels left at 0 to
255, cross-entropy divided by 10 and a batch size of 128. Their code has the step with
κ = 1 and with κ = n, so both run, beside this library's default. The methods take
turns of three passes each until the time is up, and every turn is saved.
"""

import functools
import itertools
import math
import time

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import adaspider_jax as asj
from benchmarks.harness import datasets
from benchmarks.harness.tables import table
from benchmarks.paper import command

WIDTHS = (784, 512, 512, 10)
BATCH_SIZE = 128
METHODS = {
    "AdaSpider, κ = 1": lambda _: asj.adaspider(kappa=1.0),
    "AdaSpider, default κ": lambda _: asj.adaspider(),
    "AdaSpider, κ = n": lambda _: asj.adaspider(kappa=60_000.0),
    "SGD": optax.sgd,
    "Adam": optax.adam,
}
FIRST_GUESS = {"SGD": 1e-2, "Adam": 3e-4}


def initial_layers(seed, bound):
    rng = np.random.default_rng(seed)

    def uniform(limit, *shape):
        return jnp.asarray(rng.uniform(-limit, limit, shape), jnp.float32)

    return [
        (uniform(bound / math.sqrt(m), m, n), uniform(0.1 / math.sqrt(m), n))
        for m, n in itertools.pairwise(WIDTHS)
    ]


def logits(layers, x):
    for weights, bias in layers[:-1]:
        x = jax.nn.elu(x @ weights + bias)
    weights, bias = layers[-1]
    return x @ weights + bias


def loss(layers, example):
    pixels, label = example
    return -jax.nn.log_softmax(logits(layers, pixels))[label] / 10


@functools.partial(jax.jit, static_argnums=0)
def epoch(name, rate, problem, layers, state, key):
    return asj.run_epoch(METHODS[name](rate), problem, layers, state, key, BATCH_SIZE)


@functools.partial(jax.jit, static_argnums=0)
def shuffled_epoch(name, rate, problem, layers, state, key):
    """Every row once, as in the authors' code. The last batch is filled from the first."""
    optimizer, steps = METHODS[name](rate), -(-problem.size // BATCH_SIZE)

    def step(carry, indices):
        layers, state = carry
        oracle = problem.oracle(layers, indices)
        updates, state = optimizer.update(oracle.grad, state, layers, oracle=oracle)
        return (optax.apply_updates(layers, updates), state), oracle.value

    order = jnp.resize(jax.random.permutation(key, problem.size), (steps, BATCH_SIZE))
    carry, losses = jax.lax.scan(step, (layers, state), order)
    return *carry, asj.EpochInfo(1.0 if rate else 3.0, losses.mean())


@jax.jit
def assess(problem, layers, test):
    value, grad = problem.value_and_grad(layers)
    accuracy = jnp.mean(logits(layers, test[0]).argmax(axis=1) == test[1])
    return {"loss": value, "grad_norm": optax.tree.norm(grad), "accuracy": accuracy}


def search(name, problem, start, key):
    """Walks in factors of 3 to the step with the lowest training loss after one epoch."""
    value = jax.jit(asj.FiniteSum.value)

    @functools.cache
    def score(power):
        rate = FIRST_GUESS[name] * 3.0**power
        layers, _, _ = epoch(
            name, rate, problem, start, METHODS[name](rate).init(start), key
        )
        result = float(value(problem, layers))
        print(f"{name} at {rate:.2g}: loss {result:.4g} after one epoch", flush=True)
        return result if math.isfinite(result) else math.inf

    power = 0
    while (best := min((power, power - 1, power + 1), key=score)) != power:
        power = best
    return FIRST_GUESS[name] * 3.0**power


class Trainer:
    """One method's run, and its records."""

    def __init__(self, name, rate, layers, key, shuffled):
        self.epoch = shuffled_epoch if shuffled else epoch
        self.name, self.rate, self.layers, self.key = name, rate, layers, key
        self.state = METHODS[name](rate).init(layers)
        self.epochs, self.passes, self.records = 0, 0.0, []

    def train_to(self, passes, problem, test):
        while round(self.passes) < passes:
            key = jax.random.fold_in(self.key, self.epochs)
            self.layers, self.state, info = self.epoch(
                self.name, self.rate, problem, self.layers, self.state, key
            )
            self.epochs, self.passes = self.epochs + 1, self.passes + float(info.passes)
        figures = jax.tree.map(float, assess(problem, self.layers, test))
        self.records.append({"epochs": self.epochs, "passes": self.passes, **figures})
        print(self.name, self.records[-1], flush=True)


def measure(options):
    deadline = time.monotonic() + 60 * options.minutes
    problem = asj.FiniteSum(loss, datasets.fashion_mnist("train", options.data))
    test = jax.device_put(datasets.fashion_mnist("t10k", options.data))
    start, key = initial_layers(options.seed, options.bound), jax.random.key(options.seed)
    rates = {name: search(name, problem, start, key) for name in FIRST_GUESS}
    trainers = [
        Trainer(name, rates.get(name), start, key, options.shuffle) for name in METHODS
    ]
    for turn in range(options.epochs + 1):
        began = time.monotonic()
        for trainer in trainers:
            trainer.train_to(3 * turn, problem, test)
        runs = {t.name: {"rate": t.rate, "records": t.records} for t in trainers}
        yield {"runs": runs, "cpu_seconds": time.process_time()}
        now = time.monotonic()
        if turn and now + (now - began) > deadline:
            break


def report(results, image):
    runs = results["runs"]
    titles = {
        "accuracy": "test accuracy",
        "loss": "training loss",
        "grad_norm": "true gradient norm",
    }
    figure, axes = plt.subplots(1, 3, figsize=(10, 3.4), layout="constrained")
    for axis, (field, title) in zip(axes, titles.items(), strict=True):
        for name, run in runs.items():
            records = run["records"][1:]
            axis.plot(
                [r["passes"] for r in records], [r[field] for r in records], label=name
            )
        axis.set(title=title, xlabel="passes")
        axis.set_yscale("linear" if field == "accuracy" else "log")
    figure.legend(*axis.get_legend_handles_labels(), loc="outside upper center", ncols=5)
    figure.savefig(image, dpi=90)

    def row(name, rate, records):
        last = records[-1]
        accuracy = max(record["accuracy"] for record in records)
        norm = min(record["grad_norm"] for record in records)
        return [
            name,
            f"{rate:.2g}" if rate else "its own",
            last["epochs"],
            f"{last['passes']:.0f}",
            f"{last['accuracy']:.1%} ({accuracy:.1%})",
            f"{last['loss']:.2g}",
            f"{last['grad_norm']:.2g} ({norm:.2g})",
        ]

    rows = [row(name, run["rate"], run["records"][1:]) for name, run in runs.items()]
    table(["method", "step", "epochs", "passes", *titles.values()], rows)


def main():
    parser = command.parser(__doc__, data=datasets.FASHION_MNIST)
    parser.add_argument("--minutes", type=float, default=60, help="search included")
    parser.add_argument("--epochs", type=int, default=100, help="AdaSpider's, at most")
    parser.add_argument("--bound", type=float, default=0.3, help="of the first weights")
    parser.add_argument("--shuffle", action="store_true", help="draws no row twice")
    parser.add_argument("--seed", type=int, default=0)
    command.run("network", parser.parse_args(), measure, report)


if __name__ == "__main__":
    main()
