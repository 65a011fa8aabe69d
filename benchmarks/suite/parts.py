"""Prints what each part of autospider gains: the passes with that part turned off."""

import argparse
import contextlib
from unittest import mock

import numpy as np
import optax

import adaspider_jax as asj
from adaspider_jax.optimizers.autospider import (
    inner_loop,
    method,
    preconditioner,
    snapshot,
)
from benchmarks.harness import problems
from benchmarks.harness.tables import number, table
from benchmarks.suite import ours

PROBLEMS = ("a9a-l2", "huber", "digits", "heavy_squares", "low_rank")
BUDGET = 500


def _base_alone(self, gradient):
    return self.boost * self.scale * self._shape(gradient)


def _one_step(self, difference, mapping, length):
    """The first inner loop still finds the scale, and every later epoch is a plain step."""
    return _advance(self, difference, mapping, length)[0], self.steps >= 0


_advance = inner_loop.InnerLoop.advance
WITHOUT = {
    "nothing": [],
    "inner loop": [
        (method, "_SHORTEST_INNER_LOOP", 10**6),
        (inner_loop.InnerLoop, "advance", _one_step),
    ],
    "momentum": [(inner_loop, "_MOMENTUM", 0.0)],
    "pairs": [(preconditioner.Preconditioner, "apply", _base_alone)],
    "Hessian sample": [(method, "_SLOW", np.inf)],
    "backoff": [(snapshot, "_BACKOFF", 0.0)],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the folder of LIBSVM sets")
    folder = parser.parse_args().data
    loaded = [problems.load(name, folder) for name in PROBLEMS]
    rows = []
    for part, patches in WITHOUT.items():
        with contextlib.ExitStack() as stack:
            for patch in patches:
                stack.enter_context(mock.patch.object(*patch))
            # In a chain it is traced at each call, so the patches are noticed.
            options = {"optimizer": optax.chain(asj.autospider()), "max_passes": BUDGET}
            passes = [
                [ours.passes(p, seed, **options) for seed in range(3)] for p in loaded
            ]
        rows.append([part, *map(number, np.median(passes, axis=1))])
    table(["without", *PROBLEMS], rows)


if __name__ == "__main__":
    main()
