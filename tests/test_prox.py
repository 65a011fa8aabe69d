"""Each term on its own: its operator, its slope and its arguments."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adaspider_jax import prox
from adaspider_jax.problem import regularizers

RNG = np.random.default_rng(0)
X, GRAD = RNG.normal(size=(2, 4, 3)).astype(np.float32)
LABELS = np.array([[0, 0, 1], [1, 2, 2], [0, 5, 5], [5, 5, 1]])
norm = np.linalg.norm

# Each term, and its value written in NumPy.
TERMS = {
    "l1": (prox.l1(0.7), lambda x: 0.7 * abs(x).sum()),
    "l1 by column": (prox.l1([0, 1, 2]), lambda x: abs(x).sum(0) @ [0, 1, 2]),
    "one group": (prox.group_l1(1.5), lambda x: 1.5 * norm(x)),
    "rows": (prox.group_l1([0, 1, 2, 3], 1), lambda x: norm(x, axis=1) @ [0, 1, 2, 3]),
    "columns": (prox.group_l1(1.5, axis=(-2,)), lambda x: 1.5 * norm(x, axis=0).sum()),
    "labels": (
        prox.group_l1([0, 1, 9, 2], groups=LABELS),
        lambda x: np.dot([norm(x[k == LABELS]) for k in (0, 1, 2, 5)], [0, 1, 9, 2]),
    ),
    "names of rows": (
        prox.group_l1([9, 1], groups=[["b"], ["a"], ["b"], ["a"]]),
        lambda x: norm(x[::2]) + 9 * norm(x[1::2]),
    ),
    "box": (
        prox.box([-np.inf, -0.5, 0], 0.25),
        lambda x: 0 if ((x >= [-np.inf, -0.5, 0]) & (x <= 0.25)).all() else np.inf,
    ),
    "non-negative": (prox.non_negative(), lambda x: 0 if (x >= 0).all() else np.inf),
}
each_term = pytest.mark.parametrize(("term", "value"), TERMS.values(), ids=TERMS)
slope = jax.jit(regularizers.gradient_mapping)


@jax.jit
def operate(term, x, steps):
    steps = regularizers.admissible(term, steps)
    z = regularizers.apply(term, x, steps)
    return (
        z,
        steps,
        regularizers.value(term, z),
        regularizers.gradient_mapping(term, z, (z - x) / steps),
    )


@each_term
@pytest.mark.parametrize("spread", [0, 0.5], ids=["equal steps", "a step for each entry"])
def test_the_operator_minimises_what_defines_it(term, value, spread):
    rng = np.random.default_rng(1)
    wanted = np.float32(0.6 + spread * rng.random(X.shape))
    z, steps, reported, residual = jax.device_get(operate(term, X, wanted))

    def objective(z):
        return value(z) + np.sum((z - X) ** 2 / steps) / 2

    nudges = 0.01 * rng.normal(size=(300, 4, 3)) * (rng.random((300, 4, 3)) < 0.2)
    assert (steps <= wanted).all()
    assert reported == pytest.approx(value(z), rel=1e-6)
    assert objective(z) <= min(objective(z + nudge) for nudge in nudges) + 1e-6
    np.testing.assert_allclose(residual, 0, atol=1e-5)


def test_each_group_keeps_a_step_of_its_own():
    term = prox.group_l1(1, groups=[0, 0, 1])
    assert regularizers.admissible(term, jnp.array([1.0, 2.0, 64.0])).tolist() == [1, 1, 64]


@each_term
@pytest.mark.slow
def test_the_slope_measured_with_apply_is_the_exact_one(term, value):
    z = operate(term, X, np.ones_like(X))[0]
    measured = slope(dataclasses.replace(term, slope=None), z, GRAD)
    exact = slope(term, z, GRAD)
    assert norm(measured - exact) < 0.02 * norm(exact)


OWN_L1, OWN_BOX = (
    lambda *args, make=make: dataclasses.replace(make(*args), slope=None, elementwise=False)
    for make in (prox.l1, prox.box)
)


@pytest.mark.parametrize("unit", [1e-8, 1, 1e8])
@pytest.mark.parametrize(
    ("term", "x", "grad", "expected"),
    [
        pytest.param(
            lambda u: OWN_BOX(0, None), [1e6, 1], [1e-6, 0], 1e-6, id="x - g is x"
        ),
        pytest.param(lambda u: OWN_BOX(0, None), [1, 1e-4], [0, 5], 5, id="near a bound"),
        pytest.param(lambda u: OWN_BOX(1000, 1001), [1000.5, 1000], [3, 9], 3, id="narrow"),
        pytest.param(lambda u: OWN_BOX(0, 1e-9), [0, 0], [-2, 1], 2, id="tiny box"),
        pytest.param(lambda u: OWN_L1(3 * u), [1e-3, 0], [0, 0], 3, id="no gradient"),
        pytest.param(lambda u: OWN_L1(u), [1, 0], [-1.001, 0.5], 1e-3, id="nearly there"),
        pytest.param(lambda u: OWN_L1(u), [0.3, 0], [-1, 0.5], 0, id="there"),
    ],
)
def test_a_measured_slope_hides_nothing_in_any_units(term, x, grad, expected, unit):
    measured = slope(term(unit), np.float32(x), np.float32(grad) * np.float32(unit))
    noise = 3e-7 * norm(grad)
    assert norm(measured) / unit == pytest.approx(expected, rel=0.05, abs=noise)


def test_the_rounding_of_a_factorisation_is_not_taken_for_a_slope():
    def shrink(x, step):
        u, s, vt = jnp.linalg.svd(x, full_matrices=False)
        return (u * jnp.maximum(s - step, 0)) @ vt

    nuclear = prox.Prox(lambda x: jnp.linalg.norm(x, "nuc"), shrink)
    for target in np.float32(RNG.normal(size=(10, 30, 20))) / 3:
        optimum = shrink(target, 1.0)
        assert norm(slope(nuclear, optimum, optimum - target)) < 1e-4


@pytest.mark.parametrize("term", [prox.non_negative(), OWN_BOX(0, None)])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bound_does_not_hide_a_gradient_that_is_not_finite(term, bad):
    assert not np.isfinite(slope(term, np.zeros(2, "f"), np.float32([bad, 1]))).all()


def test_a_bound_that_bfloat16_cannot_hold_is_still_reached():
    term = prox.box(-0.7, 0.7)
    x = regularizers.project(term, jnp.array([-1, 1], jnp.bfloat16))
    assert x.dtype == jnp.bfloat16
    assert not slope(term, x, np.float32([1, -1])).any()


def test_a_strength_may_be_traced():
    path = jax.vmap(lambda strength: regularizers.apply(prox.l1(strength), 2.0, 1.0))
    assert path(jnp.array([0.0, 1.5, 3.0])).tolist() == [2, 0.5, 0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: prox.l1(-0.1), "zero or positive, not -0.1"),
        (lambda: prox.l1([1, np.nan]), "not nan"),
        (lambda: prox.l1(np.inf), "finite"),
        (lambda: prox.l1(None), "must be a number"),
        (lambda: prox.l1("0.1"), "must be a number"),
        (lambda: prox.l1({"w": 0.1}), "pytree of terms"),
        (lambda: prox.group_l1(-1), "zero or positive"),
        (lambda: prox.group_l1(1, 0, groups=[0]), "either axis or groups"),
        (lambda: prox.group_l1(1, [0, 0, 1]), "as groups="),
        (lambda: prox.group_l1(1, groups=[[0, 1], [2]]), "no lists of indices"),
        (lambda: prox.group_l1(1, groups=[0, np.nan]), "none may be NaN"),
        (lambda: prox.group_l1(1, groups=3), "label for each entry"),
        (lambda: prox.box(1, 0), "between lower=1.0 and upper=0.0.*lower ≤ upper"),
        (lambda: prox.box([0, 3], 2), "lower=3.0"),
        (lambda: prox.box(0, np.nan), "upper=nan"),
        (lambda: prox.box(np.inf), "lower=inf"),
        (lambda: prox.box([0, 0], [1, 1, 1]), r"shape \(2,\) and upper \(3,\)"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
