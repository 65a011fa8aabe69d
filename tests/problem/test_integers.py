import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import adaspider_jax as asj

INCOMES = np.array([20_000, -100_000, 30_000])


def first_loss(loss, data, start=0.0):
    return asj.minimize(loss, start, data, callback=lambda *_: True).loss


@pytest.mark.parametrize(
    "feature",
    [lambda a: a**2, lambda a: a * a, jnp.square, jax.jit(lambda a: a[None] @ a[None])],
    ids=["power", "product", "square", "inner product"],
)
def test_an_integer_product_that_wraps_round_is_refused(feature):
    def loss(w, example):  # At the start, only the gradient shows it.
        return (w * feature(example["income"]) / 1e9 - example["y"]) ** 2

    message = r"data\['income'\].*row 1, which holds -100000.*astype\(float\)"
    with pytest.raises(ValueError, match=message):
        first_loss(loss, {"income": INCOMES, "y": np.ones(3)})


def test_a_product_that_fits_is_left_alone():
    found = first_loss(lambda w, a: (w - a**2 / 1e6) ** 2, INCOMES // 10)
    assert found == pytest.approx(np.mean((INCOMES / 1e4) ** 4), rel=1e-6)


def test_a_hash_of_an_index_may_wrap_round():
    table = jnp.arange(8.0)
    found = first_loss(lambda w, a: (w - table[a * 1_000_003 % 8]) ** 2, INCOMES + 1)
    assert found == 9


def test_a_product_is_checked_in_every_row():
    """Neither factor is largest in the row that overflows."""
    data = (np.array([10**6, 50_000, 1]), np.array([1, 50_000, 10**6]))
    with pytest.raises(ValueError, match="overflows in row 1"):
        first_loss(lambda w, e: (w - e[0] * e[1] / 1e9) ** 2, data)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (50_000, r"args\[0\].*overflows"),
        (np.array(50_000), r"args\[0\].*overflows"),
        (5 * 10**9, r"args\[0\] holds 5000000000"),
        (np.array([5 * 10**9]), r"args\[0\] holds 5000000000"),
        (pd.Series([5 * 10**9]), r"args\[0\] holds 5000000000"),
        (pd.DataFrame({"n": ["many"]}), "column 'n'.*text"),
    ],
)
def test_arguments_get_the_checks_of_data(argument, message):
    def loss(w, a, count):
        return (w - a * jnp.sum(count * count)) ** 2

    with pytest.raises((ValueError, TypeError), match=message):
        asj.minimize(loss, 0.0, np.ones(3), args=(argument,))


IDS, TARGETS = np.array([0, 1, 2, 1, 0, 2]), np.arange(6.0)
LOOKUPS = {
    "index": lambda table, i: table[i],
    "take": jnp.take,
    "along an axis": lambda table, i: jnp.take_along_axis(table, i[None], 0)[0],
    "slice": lambda table, i: jax.lax.dynamic_slice_in_dim(table, i, 1)[0],
    "jitted": jax.jit(lambda table, i: table[i]),
    "in a loop": lambda table, i: jax.lax.fori_loop(0, 1, lambda _, s: s + table[i], 0.0),
}


@pytest.mark.parametrize(
    ("bad", "fault"),
    [(3, "out of range"), (-1, "negative"), (-3, "negative"), (-999, "negative")],
)
@pytest.mark.parametrize("name", LOOKUPS)
def test_a_bad_id_is_refused_with_its_column_and_row(name, bad, fault):
    def loss(table, example):
        return (LOOKUPS[name](table, example["group"]) - example["y"]) ** 2

    data = {"group": np.where(TARGETS == 4, bad, IDS), "y": TARGETS}
    with pytest.raises(ValueError, match=rf"data\['group'\].*{fault} in row 4"):
        first_loss(loss, data, np.zeros(3))


@pytest.mark.parametrize(
    "entropy",
    [
        optax.softmax_cross_entropy_with_integer_labels,
        lambda logits, label: -jax.nn.log_softmax(logits) @ jax.nn.one_hot(label, 3),
    ],
    ids=["index", "one-hot"],
)
def test_labels_counted_from_one_are_refused(entropy):
    with pytest.raises(ValueError, match="out of range in row 2"):
        first_loss(entropy, IDS + 1, np.zeros(3))


def test_the_column_of_a_frame_is_named_below_minimize_too():
    problem = asj.FiniteSum(lambda w, row: w[row[0]] * w[row[1]], np.c_[IDS, 2 * IDS])
    with pytest.raises(ValueError, match=r"column 1 of data.*row 2"):
        jax.jit(asj.FiniteSum.grad)(problem, np.ones(3))


@pytest.mark.parametrize("padding", [-1, 3, 999])
@pytest.mark.parametrize("mask", [jnp.where, lambda kept, x, _: kept * x])
def test_padding_that_the_loss_masks_is_legal(padding, mask):
    def loss(table, example):
        ids, y = example
        return (mask(ids != padding, table[ids], 0).sum() - y) ** 2

    result = asj.minimize(loss, np.zeros(3), (np.c_[IDS, 6 * [padding]], TARGETS))
    np.testing.assert_allclose(result.params, [2, 2, 3.5], atol=1e-4)


def test_a_bad_id_with_a_weight_of_zero_is_legal():
    data, weights = (np.where(TARGETS == 4, -1, IDS), TARGETS), TARGETS != 4
    result = asj.minimize(
        lambda m, e: (m[e[0]] - e[1]) ** 2, np.ones(3), data, weights=weights
    )
    np.testing.assert_allclose(result.params, [0, 2, 3.5], atol=1e-4)


def test_numpy_parameters_can_be_indexed_below_minimize():
    problem = asj.FiniteSum(lambda m, e: (m[e[0]] - e[1]) ** 2, (IDS, TARGETS))
    assert problem.value(np.zeros(3)) == pytest.approx(np.mean(TARGETS**2))
