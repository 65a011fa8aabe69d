"""Passes that sparse and constrained linear models need, beside scikit-learn's saga.

    python -m benchmarks.sparse_models --data FOLDER

Every solver starts at zero, and is counted in passes until its objective, computed here
in float64, is within a relative 1e-5 of a reference optimum. Ours run in float32 and
pay for their checks. scikit-learn runs in float64, and an epoch of saga counts as one pass.

scikit-learn offers saga with an L1 term for logistic regression only. For the lasso
and non-negative least squares its solver is coordinate descent, which reads the data
once in a sweep, so a sweep counts as one pass.
"""

import argparse
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.optimize import nnls
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Lasso, LogisticRegression
from sklearn.preprocessing import scale

import adaspider_jax as asj
from benchmarks.harness.datasets import libsvm

GAP = 1e-5
# The L1 strength, as a share of the least one that makes every coefficient zero.
SHARE = 0.01
LIBSVM_SETS = ["a9a", "mushrooms", "w8a", "svmguide3"]


class Model(NamedTuple):
    loss: Callable
    prox: Any
    objective: Callable
    optimum: np.ndarray
    peer_name: str
    peer: Callable


def squares(w, example):
    x, y = example
    return (x @ w - y) ** 2 / 2


def logistic(w, example):
    x, y = example
    return jax.nn.softplus(-y * (x @ w))


def coordinate_descent(x, y, **options):
    def fit(sweeps, _seed):
        peer = Lasso(fit_intercept=False, tol=0, max_iter=sweeps, **options)
        return peer.fit(x, y).coef_

    return "coordinate descent", fit


def lasso(x, y):
    strength = SHARE * abs(y @ x).max() / len(y)
    peer = Lasso(strength, fit_intercept=False, precompute=True, tol=1e-12, max_iter=10**6)
    return Model(
        squares,
        asj.prox.l1(strength),
        lambda w: np.mean((x @ w - y) ** 2) / 2 + strength * abs(w).sum(),
        peer.fit(x, y).coef_,
        *coordinate_descent(x, y, alpha=strength),
    )


def l1_logistic(x, y):
    strength = SHARE * abs(y @ x).max() / len(y) / 2

    def fit(**options):
        peer = LogisticRegression(
            C=1 / (strength * len(y)), l1_ratio=1, fit_intercept=False
        )
        return peer.set_params(**options).fit(x, y).coef_[0]

    return Model(
        logistic,
        asj.prox.l1(strength),
        lambda w: np.logaddexp(0, -y * (x @ w)).mean() + strength * abs(w).sum(),
        fit(solver="liblinear", tol=1e-7, max_iter=1000, random_state=0),
        "saga",
        lambda epochs, seed: fit(solver="saga", tol=0, max_iter=epochs, random_state=seed),
    )


def non_negative(x, y):
    return Model(
        squares,
        asj.prox.non_negative(),
        lambda w: np.mean((x @ w - y) ** 2) / 2,
        nnls(x, y)[0],
        *coordinate_descent(x, y, alpha=0, positive=True),
    )


MODELS = {"lasso": lasso, "L1 logistic": l1_logistic, "non-negative": non_negative}


def our_passes(optimizer, model, data, reached, budget, seed):
    result = asj.minimize(
        model.loss,
        np.zeros(len(model.optimum), np.float32),
        data,
        prox=model.prox,
        optimizer=optimizer,
        rtol=0,
        max_passes=budget,
        seed=seed,
        callback=lambda _, w: reached(w),
        progress=False,
    )
    return result.passes if reached(result.params) else np.inf


def peer_passes(model, reached, budget, seed):
    """There is no callback, and a warm start forgets saga's gradients, so this bisects."""
    failed, enough = 0, 1
    while not reached(model.peer(enough, seed)):
        if enough == budget:
            return np.inf
        failed, enough = enough, min(2 * enough, budget)
    while enough - failed > 1:
        middle = (failed + enough) // 2
        if reached(model.peer(middle, seed)):
            enough = middle
        else:
            failed = middle
    return enough


def compare(model, data, budget, seeds):
    """The cells of one row: the optimum's non-zeros, then each solver's median passes."""
    target = model.objective(model.optimum) * (1 + GAP)

    def reached(w):
        return model.objective(np.asarray(w, float)) <= target

    def median(passes):
        middle = np.median([passes(reached, budget, seed) for seed in range(seeds)])
        return f"{middle:.0f}" if np.isfinite(middle) else f"over {budget}"

    return [
        f"{np.count_nonzero(model.optimum)} of {model.optimum.size}",
        median(functools.partial(our_passes, None, model, data)),
        median(functools.partial(our_passes, asj.adaspider(), model, data)),
        f"{median(functools.partial(peer_passes, model))} ({model.peer_name})",
    ]


def data_sets(folder, names):
    """The two that scikit-learn bundles are standardised. LIBSVM's are left as they are."""
    x, y = load_diabetes(return_X_y=True)
    yield "diabetes", scale(x), scale(y)
    x, y = load_breast_cancer(return_X_y=True)
    yield "breast cancer", scale(x), 2.0 * y - 1
    for name in names if folder else ():
        yield name, *(array.astype(float) for array in libsvm(folder, name))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="the LIBSVM folder; without it, bundled sets only")
    parser.add_argument("--sets", nargs="+", default=LIBSVM_SETS)
    parser.add_argument("--max-passes", type=int, default=500)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    for category in (asj.ConvergenceWarning, ConvergenceWarning):
        warnings.simplefilter("ignore", category)
    warnings.filterwarnings(
        "ignore", ".*(alpha=0|no (L1|l1) regularization|no regularization)"
    )

    print("| data | model | non-zeros | default | `adaspider()` | scikit-learn |")
    print("|---" * 6 + "|")
    for name, x, y in data_sets(options.data, options.sets):
        for kind, make in MODELS.items():
            if make is l1_logistic and len(np.unique(y)) > 2:
                continue
            cells = compare(make(x, y), (x, y), options.max_passes, options.seeds)
            print("|", " | ".join([name, kind, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
