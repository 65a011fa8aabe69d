"""Non-smooth terms in whole runs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize
from sklearn import datasets, linear_model
from sklearn.preprocessing import scale

import adaspider_jax as asj
from adaspider_jax.prox import Prox, box, group_l1, l1, non_negative
from tests.compilations import compilations
from tests.problems import regression, squares

X, Y = regression()
START = np.zeros(5, np.float32)
both = pytest.mark.parametrize("optimizer", [None, asj.adaspider()], ids=["default", "ada"])
fit = functools.partial(asj.minimize, rtol=1e-5)
DIABETES = tuple(map(scale, datasets.load_diabetes(return_X_y=True)))
AFFINE = {"w": np.zeros(10, np.float32), "b": 0.0}


def affine_squares(params, example):
    x, y = example
    return (x @ params["w"] + params["b"] - y) ** 2 / 2


def assert_matches(result, ours, theirs, objective):
    assert result.converged
    assert result.loss == pytest.approx(objective, rel=1e-5)
    np.testing.assert_array_equal(ours == 0, theirs == 0)
    assert 0 < np.count_nonzero(theirs) < theirs.size


@both
@pytest.mark.parametrize("weighted", [False, True])
def test_the_lasso_matches_scikit_learn(optimizer, weighted):
    x, y = DIABETES[0], DIABETES[1] + 0.03  # An L1 term would zero this intercept.
    weights = np.random.default_rng(0).integers(0, 4, len(y)) if weighted else None
    peer = linear_model.Lasso(0.05, tol=1e-12).fit(x, y, weights)
    objective = np.average((peer.predict(x) - y) ** 2 / 2, weights=weights)
    term = {"w": l1(0.05), "b": None}
    result = fit(
        affine_squares, AFFINE, (x, y), prox=term, weights=weights, optimizer=optimizer
    )
    objective += 0.05 * abs(peer.coef_).sum()
    assert_matches(result, result.params["w"], peer.coef_, objective)
    assert result.params["b"] == pytest.approx(peer.intercept_, abs=1e-4)


@both
def test_l1_logistic_regression_matches_scikit_learn(optimizer):
    def loss(w, example):
        x, y = example
        return jax.nn.softplus(-y * (x @ w[1:] + w[0]))

    x, y = DIABETES[0], np.sign(DIABETES[1])
    # Before release 1.8, scikit-learn reads `l1_ratio` only under this penalty.
    old = linear_model.LogisticRegression().get_params().get("penalty") == "l2"
    options = {"l1_ratio": 1} | ({"penalty": "elasticnet"} if old else {})
    peer = linear_model.LogisticRegression(
        C=1 / (0.02 * len(y)), **options, solver="saga", tol=1e-10, max_iter=9999
    ).fit(x, y)
    objective = np.logaddexp(0, -y * peer.decision_function(x)).mean()
    objective += 0.02 * abs(peer.coef_).sum()
    term = l1([0] + 10 * [0.02])
    result = fit(loss, np.zeros(11), (x, y), prox=term, optimizer=optimizer)
    assert_matches(result, result.params[1:], peer.coef_[0], objective)


@both
def test_non_negative_least_squares_matches_scipy(optimizer):
    theirs, residual = optimize.nnls(*DIABETES)
    result = fit(squares, -np.ones(10), DIABETES, prox=non_negative(), optimizer=optimizer)
    assert_matches(result, result.params, theirs, residual**2 / 2 / len(DIABETES[1]))


@both
def test_the_group_lasso_matches_scikit_learn(optimizer):
    def loss(w, example):
        x, y = example
        return jnp.sum((x @ w - y) ** 2) / 2

    x, y = DIABETES[0][:, 1:], np.column_stack([DIABETES[1], DIABETES[0][:, 0]])
    peer = linear_model.MultiTaskLasso(0.1, fit_intercept=False, tol=1e-12).fit(x, y)
    objective = ((peer.predict(x) - y) ** 2).sum(1).mean() / 2
    objective += 0.1 * np.linalg.norm(peer.coef_, axis=0).sum()
    term = group_l1(0.1, axis=1)
    result = fit(loss, np.zeros((9, 2)), (x, y), prox=term, optimizer=optimizer)
    assert_matches(result, result.params, peer.coef_.T, objective)


@both
def test_every_checked_point_lies_in_the_box(optimizer):
    lower, upper = np.float32([[-0.1, -np.inf, 0.3, -0.7, 0.2], [0.1, 0.1, 9, 0.7, 0.2]])
    seen = []
    options = {"optimizer": optimizer, "callback": lambda _, w: seen.append(w)}
    result = fit(squares, START + 5, (X, Y), prox=box(lower, upper), **options)
    bounds = (lower.astype(float) - 1e-12, upper.astype(float))
    peer = optimize.lsq_linear(X.astype(float), Y.astype(float), bounds, tol=1e-14)
    assert ((lower <= np.array(seen)) & (np.array(seen) <= upper)).all()
    assert result.loss == pytest.approx(peer.cost / 200, rel=1e-5)


@both
def test_a_strength_that_zeroes_everything_returns_at_once(optimizer):
    result = asj.minimize(squares, START, (X, Y), prox=l1(100), optimizer=optimizer)
    assert (result.converged, result.grad_norm, result.passes) == (True, 0, 1)


def test_loss_and_grad_norm_include_the_term():
    w = np.float32([0, 0, 1, -1, 0])
    record = fit(squares, w, (X, Y), prox=l1(0.3), callback=lambda *_: True)
    grad = X.T @ (X @ w - Y) / 200
    mapping = np.where(w, grad + 0.3 * w, np.maximum(abs(grad) - 0.3, 0))
    assert record.loss == pytest.approx(np.mean((X @ w - Y) ** 2) / 2 + 0.6, rel=1e-6)
    assert record.grad_norm == pytest.approx(np.linalg.norm(mapping), rel=1e-6)


@both
def test_a_new_strength_compiles_nothing(optimizer):
    run = functools.partial(fit, squares, START, (X, Y), optimizer=optimizer)
    run(prox=l1(0.3))
    strengths = [0, np.float32(0.1), np.float64(0.5), 1, jnp.asarray(5.0)]
    with compilations() as compiled:
        losses = [run(prox=l1(strength)).loss for strength in strengths]
    assert not compiled
    assert (np.diff(losses) > 0).all()


@both
def test_a_term_of_ones_own_is_never_stale_and_compiles_once(optimizer):
    def own():
        def shrink(x, step):  # 0/0 at the start, with a step of zero.
            return x * jnp.maximum(0, 1 - step * strength[0] / abs(x))

        return Prox(lambda x: strength[0] * abs(x).sum(), shrink)

    run = functools.partial(fit, squares, START, (X, Y), optimizer=optimizer)
    strength, term = np.float32([0.3]), own()
    for strength[0] in (0.3, 0.6):
        result, expected = run(prox=term), run(prox=l1(strength[0]))
        assert result.converged
        assert result.loss == pytest.approx(expected.loss, rel=1e-6)
        np.testing.assert_array_equal(result.params == 0, expected.params == 0)
    with compilations() as compiled:
        run(prox=own())
    assert not compiled


@both
def test_a_constraint_that_couples_entries(optimizer):
    def onto_simplex(x, step):
        ordered = jnp.sort(x)[::-1]
        shifts = (jnp.cumsum(ordered) - 1) / jnp.arange(1, len(x) + 1)
        return jnp.maximum(x - shifts.max(), 0)

    simplex = Prox(lambda x: 0.0, onto_simplex)
    result = fit(squares, np.zeros(10), DIABETES, prox=simplex, optimizer=optimizer)
    x, y = DIABETES
    theirs = optimize.nnls(np.vstack([x, np.full(10, 1e5)]), np.append(y, 1e5))[0]
    assert_matches(result, result.params, theirs, np.mean((x @ theirs - y) ** 2) / 2)


@pytest.mark.parametrize(
    "term", [l1(0.05), {"w": l1(0.05), "b": box(5, 6)}], ids=["all", "each"]
)
def test_a_frozen_leaf_has_no_term(term):
    x, y = DIABETES
    start, trainable = {**AFFINE, "b": 1.0}, {"w": True, "b": False}
    result = fit(affine_squares, start, (x, y + 1), prox=term, trainable=trainable)
    peer = linear_model.Lasso(0.05, tol=1e-12).fit(x, y)
    objective = np.mean((peer.predict(x) - y) ** 2) / 2 + 0.05 * abs(peer.coef_).sum()
    assert_matches(result, result.params["w"], peer.coef_, objective)
    assert result.params["b"] == 1


def test_run_epoch_applies_the_term():
    optimizer, problem = asj.adaspider(), asj.FiniteSum(squares, (X, Y), prox=l1(0.6))
    epoch = jax.jit(functools.partial(asj.run_epoch, optimizer))
    params, state = START, optimizer.init(START)
    for seed in range(15):
        params, state, _ = epoch(problem, params, state, seed)
    expected = linear_model.Lasso(0.6, fit_intercept=False, tol=1e-7).fit(X, Y).coef_
    np.testing.assert_allclose(params, expected, rtol=1e-3)


@pytest.mark.parametrize(
    "optimizer", [optax.adam(0.1), optax.chain(asj.estimate_by_spider(), optax.sgd(0.1))]
)
def test_an_optimizer_that_never_applies_the_term_is_refused(optimizer):
    with pytest.raises(ValueError, match="never applies the problem's prox"):
        fit(squares, START, (X, Y), prox=l1(0.1), optimizer=optimizer)


def test_a_prefix_of_nothing_but_none_is_no_term():
    nothing, stop = {"w": None, "b": None}, lambda *_: True
    options = {"prox": nothing, "optimizer": optax.sgd(0.1), "callback": stop}
    assert fit(affine_squares, AFFINE, DIABETES, **options).loss == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        (0.1, r"must be a term or None, not 0.1.*asj.prox.l1\(0.1\)"),
        (non_negative, "Call a factory"),
        ({"w": "l1", "b": None}, r"prox\['w'\] must be a term"),
        ({"w": l1(1)}, "does not fit params.*'b': None"),
        ({"w": [l1(1), non_negative()], "b": None}, "Each array takes one term"),
        (l1(np.ones(10)), r"(?s)strength has shape \(10,\).*pytree as prox.*params\['b'\]"),
        ({"w": l1(np.ones((10, 1))), "b": None}, r"shape \(10, 1\).*each entry, \(10,\)"),
        ({"w": box(0, np.ones(3)), "b": None}, r"upper has shape \(3,\)"),
        (group_l1(1, axis=0), r"(?s)axis=\(0,\) does not fit.*params\['b'\]"),
        ({"w": group_l1(1, groups=[0, 1]), "b": None}, r"groups has shape \(2,\)"),
        ({"w": group_l1([1, 2, 3], groups=5 * [0, 1]), "b": None}, r"each group, \(2,\)"),
        (Prox(None, lambda x, step: x), "needs two functions"),
        (Prox(jnp.sum, lambda x, step: x, 0.1), "args must be a tuple"),
        (Prox(jnp.abs, lambda x, step: x), "must return a scalar"),
        (Prox(jnp.sum, lambda x, step: x.sum()), r"apply returned \(\) for.*\(10,\)"),
    ],
)
def test_a_term_that_does_not_fit_is_refused_before_anything_is_compiled(term, message):
    with compilations() as compiled, pytest.raises((TypeError, ValueError), match=message):
        fit(affine_squares, AFFINE, DIABETES, prox=term)
    assert not compiled
