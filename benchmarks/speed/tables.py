"""Regressions on real tables in NumPy's float64, against glum and scikit-learn."""

import warnings

import glum
import numpy as np
import pandas as pd
from sklearn import linear_model

import adaspider_jax as asj
from benchmarks.harness import reference
from benchmarks.harness.tables import duration, geometric_mean, table
from benchmarks.harness.timing import race, report
from benchmarks.suite import likelihoods, regressions

LARGE = 30_000
TOLERANCES = [10.0**-k for k in range(2, 13)]
FAMILIES = {
    reference.squares: "normal",
    reference.logistic: "binomial",
    reference.poisson: "poisson",
}


def _glum(loss, tolerance, **options):
    return glum.GeneralizedLinearRegressor(
        family=FAMILIES[loss], alpha=0, gradient_tol=tolerance, **options
    )


def _sklearn(loss, tolerance):
    options = {"solver": "newton-cholesky", "tol": tolerance}
    if loss is reference.squares:
        return linear_model.LinearRegression()
    if loss is reference.logistic:
        return linear_model.LogisticRegression(C=np.inf, **options)
    return linear_model.PoissonRegressor(alpha=0, **options)


def regression(name, loss, x, y):
    features = np.ascontiguousarray(x[:, 1:])

    def peer(make):
        def run(tolerance):
            try:
                model = make(loss, tolerance).fit(features, y)
            except (np.linalg.LinAlgError, ValueError):  # Collinear columns, for one.
                return np.full(x.shape[1], np.nan)
            return np.append(model.intercept_, model.coef_)

        return run, TOLERANCES

    return race(
        f"{name}, {FAMILIES[loss]}, {len(x):,} × {x.shape[1]}",
        lambda: asj.minimize(loss, np.zeros(x.shape[1]), (x, y), progress=False).params,
        {"glum": peer(_glum), "scikit-learn": peer(_sklearn)},
        lambda answer: reference.error(loss, x, y, answer).keeps_promise,
    )


def fixed_effects(model, family):
    fit = model()
    x, ids, y = fit.data
    frame = pd.DataFrame(x).rename(columns=str)
    frame = frame.assign(**{f"id{i}": pd.Categorical(x) for i, x in enumerate(ids)})
    first, best = reference.derivatives(family, 0.0 * y, y)[0].mean(), fit.optimum()

    def ours():
        params = asj.minimize(fit.loss, fit.start, fit.data, progress=False).params
        return x @ params["slopes"] + sum(map(np.take, params["effects"], ids))

    def theirs(tolerance):
        model = _glum(family, tolerance, drop_first=True)
        return model.fit(frame, y).linear_predictor(frame)

    def is_accurate(scores):
        left = reference.derivatives(family, scores, y)[0].mean() - best
        return left <= reference.GAP * min(first - best, abs(best))

    name = model.__name__.replace("_", " ")
    return race(name, ours, {"glum": (theirs, TOLERANCES)}, is_accurate)


def main(_):
    warnings.simplefilter("ignore")
    large, small = [], []
    for number, (name, loss, x, y) in enumerate(regressions.regressions()):
        if len(x) >= LARGE or number % 25 == 0:
            (large if len(x) >= LARGE else small).append(regression(name, loss, x, y))
    report(large, mean=True)
    times = np.median([[x.ours, x.theirs] for x in small], axis=0)
    ratios = [x.ratio for x in small]
    figures = (f"{x:.3g} ×" for x in (geometric_mean(ratios), max(ratios)))
    header = [
        "smaller tables",
        "ours, median",
        "the faster peer",
        "geometric mean",
        "worst",
    ]
    table(header, [[len(small), *map(duration, times), *figures]])
    models = {
        likelihoods.visits_by_person: reference.poisson,
        likelihoods.income_by_person: reference.squares,
        likelihoods.ratings_by_student_and_lecturer: reference.logistic,
    }
    report([fixed_effects(*pair) for pair in models.items()])
