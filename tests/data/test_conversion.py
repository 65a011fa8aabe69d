"""Data as users hold it gives the result of clean arrays, or an error that helps."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import adaspider_jax as asj
from adaspider_jax.data import conversion, memory
from tests.compilations import compilations
from tests.problems import classification, logistic

START = np.zeros(5, np.float32)
X, Y = classification()
X[:, 1] = np.round(3 * X[:, 1])
X[:, 2] = X[:, 2] > 0
WHOLE = np.round(X)


def frame(**types):
    return pd.DataFrame(X, columns=list("abcde"), index=np.arange(200)[::-1]).astype(types)


def changed(array, place, value, dtype=None):
    array = np.array(array, dtype)
    array[place] = value
    return array


def with_missing(dtype):
    table = frame(c=dtype)
    table.iloc[7, 2] = None
    return table


def fit(data, loss=logistic):
    return asj.minimize(loss, START, data, optimizer=asj.adaspider(), rtol=1e-4).params


@pytest.mark.parametrize(
    "data",
    [
        pytest.param((jnp.asarray(X), jnp.asarray(Y)), id="jax"),
        pytest.param((X.astype(float), Y.astype(float)), id="float64"),
        pytest.param((X.astype(np.longdouble), Y.astype(">f8")), id="long and swapped"),
        pytest.param((np.asfortranarray(X), np.repeat(Y, 2)[::2]), id="strided"),
        pytest.param((np.ma.array(X), Y), id="nothing masked"),
        pytest.param((X.tolist(), Y.tolist()), id="lists"),
        pytest.param(([tuple(row) for row in X], list(Y)), id="lists of NumPy scalars"),
        pytest.param((frame(), pd.Series(Y, frame().index)), id="frame"),
        pytest.param((frame(a=float, b=int, c=bool), Y), id="mixed"),
        pytest.param((frame(a="Float64", b="Int64", c="boolean"), Y), id="nullable"),
        pytest.param((frame(c=pd.SparseDtype(float, 0)), Y), id="sparse column"),
        pytest.param((X, pd.Series(Y).astype("category")), id="numeric categories"),
    ],
)
def test_other_containers_give_the_same_bits(data):
    np.testing.assert_array_equal(fit(data), fit((X, Y)))


def test_integers_give_the_result_of_floats():
    expected = fit((WHOLE, Y))
    for x in (
        WHOLE.astype(int),
        WHOLE.astype(int).tolist(),
        pd.DataFrame(WHOLE, dtype=int),
    ):
        np.testing.assert_allclose(fit((x, Y.astype(int))), expected, atol=1e-6)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int8, np.uint32, np.uint64])
def test_small_and_unsigned_labels_do_not_wrap_round(dtype):
    def loss(w, example):
        x, y = example
        return jax.nn.softplus(x @ w) + -y * (x @ w) + (y * 200 - 200) * w[0]

    clean, other = (
        jax.jit(asj.FiniteSum.grad)(asj.FiniteSum(loss, (X, (Y > 0).astype(t))), START)
        for t in (np.float32, dtype)
    )
    np.testing.assert_allclose(other, clean, rtol=1e-6)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda w, flags: w * (flags[0] + flags[1]), 1.5),
        (lambda w, flags: w * (flags @ flags), 1.5),
        (lambda w, flags: w * (flags[0] & ~flags[1]), 0.5),
        (lambda w, flags: jnp.sum(w * jnp.array([1.0, 4.0]), where=flags), 3),
        (lambda w, flags: jnp.where(flags[1], w, 0), 0.5),
    ],
    ids=["sum", "inner product", "logic", "where=", "where"],
)
def test_booleans_are_numbers_unless_the_loss_needs_a_mask(loss, expected):
    problem = asj.FiniteSum(loss, [[True, True], [True, False]])
    assert jax.jit(asj.FiniteSum.value)(problem, 1.0) == expected


def test_a_list_of_arrays_is_a_pytree_and_a_list_of_lists_is_one_array():
    assert asj.FiniteSum(logistic, [X, Y]).size == 200
    assert asj.FiniteSum(logistic, [Y, Y]).size == 200
    assert asj.FiniteSum(logistic, [Y.tolist(), Y.tolist()]).size == 2


def test_integer_columns_stay_exact_and_can_index():
    ids = pd.DataFrame({"user": np.uint32([2**24 + 1, 0]), "item": np.int8([-1, 1])})
    assert asj.FiniteSum(logistic, ids).source.data.tolist() == [[2**24 + 1, -1], [0, 1]]
    problem = asj.FiniteSum(lambda w, row: w[row[1] % 3], ids)
    assert problem.value(jnp.array([1.0, 2.0, 4.0])) == 3


def test_with_64_bits_nothing_is_narrowed(x64):
    data = asj.FiniteSum(logistic, ([1e300, 0.1], pd.Series([2**40, 1]))).source.data
    assert [column.tolist() for column in data] == [[1e300, 0.1], [2**40, 1]]


def test_raw_keys_in_the_data_stay_keys():
    keys = np.asarray(jax.random.split(jax.random.PRNGKey(0), 3))
    np.testing.assert_array_equal(
        asj.FiniteSum(logistic, keys).source.data, keys, strict=True
    )


BAD_DATA = {
    "lengths": ((X, Y[:-1]), r"data\[0\] has 200, data\[1\] has 199.*one row for each"),
    "no rows": ((X[:0], Y[:0]), "no rows.*at least one"),
    "empty list": ([], "no rows"),
    "empty frame": (pd.DataFrame(columns=["a"]), "no rows"),
    "no columns": (frame()[[]], "no columns.*Select"),
    "None": (None, "no rows"),
    "scalar": ((X, 0.1), r"data\[1\] is a scalar.*args="),
    "pairs": (list(zip(X, Y, strict=True)), "is a scalar.*Stack"),
    "NaN": ((changed(X, (17, 3), np.nan), Y), r"data\[0\] holds NaN in row 17.*Drop"),
    "infinity": ({"y": changed(Y, 199, -np.inf)}, r"data\['y'\] holds infinity in row 199"),
    "far NaN": (changed(np.zeros(10**6), 654_321, np.nan), "NaN in row 654321"),
    "JAX NaN": (jnp.asarray(changed(Y, 4, np.nan), jnp.bfloat16), "NaN in row 4"),
    "missing float": (with_missing("Float64"), "NaN in row 7"),
    "missing integer": (with_missing("Int64"), "NaN in row 7"),
    "missing boolean": (with_missing("boolean"), "NaN in row 7"),
    "masked": (np.ma.masked_less(Y, 0), "masked entries.*Drop"),
    "overflow": (changed(X, (5, 0), 1e300, float), r"1e\+300 in row 5.*Rescale.*x64"),
    "large id": (changed(Y, 6, 2**40, int), f"{2**40} in row 6.*Renumber"),
    "id among floats": (frame().assign(id=2**24 + 1), f"column 'id', holds {2**24 + 1}"),
    "id among integers": (pd.DataFrame({"a": [-1], "id": np.uint32([2**31])}), "'id'"),
    "text": ((X, np.where(Y > 0, "yes", "no")), r"data\[1\] holds text.*get_dummies"),
    "text list": (["yes", "no"], "holds text"),
    "text column": (frame().assign(city="Oslo"), "column 'city', holds text"),
    "text categories": (pd.Series(["a", "b"], dtype="category"), "holds text"),
    "dates": (frame().assign(day=pd.Timestamp("2020")), "column 'day', holds text, dates"),
    "durations": (np.arange(3).astype("m8[s]"), "holds text, dates"),
    "objects": (X.astype(object), r"objects.*astype\(float\)"),
    "None in a list": ([1.0, None], "objects"),
    "ragged": ([[1.0, 2.0], [3.0]], "rows of different lengths.*Pad"),
    "two lists in a list": ([X.tolist(), Y.tolist()], "put them in a tuple"),
    "a sparse vector": ((X, sparse.coo_array(Y)), r"data\[1\] is sparse with shape"),
    "generator": ((row for row in X), "generator.*Stack"),
    "zip": (zip(X, Y, strict=True), "generator or other iterable"),
    "dict values": ({"x": X}.values(), "generator or other iterable"),
    "mapping": (type("Bunch", (dict,), {})(x=X), "Bunch, not an array.*plain dict"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("data", "message"), BAD_DATA.values(), ids=BAD_DATA)
def test_bad_data_is_refused_before_anything_is_compiled(data, message):
    with compilations() as compiled, pytest.raises((TypeError, ValueError), match=message):
        asj.minimize(logistic, START, data)
    assert not compiled


@pytest.mark.parametrize("hold", [np.asarray, jnp.asarray])
def test_an_unsigned_id_that_would_turn_negative_is_refused(hold):
    with pytest.raises(ValueError, match=f"{2**31} in row 2"):
        asj.minimize(lambda w, i: w[i] ** 2, START, hold(np.uint32([0, 1, 2**31])))


def test_a_small_fit_takes_milliseconds_as_integers():
    times = 1_700_000_000_000 + 1000 * np.arange(50)
    result = asj.minimize(lambda mean, time: (mean - time) ** 2, 0.0, times)
    assert result.converged
    assert result.params == pytest.approx(times.mean(), abs=1)


@pytest.mark.parametrize("hold", [np.asarray, np.asfortranarray, pd.DataFrame])
def test_long_data_is_converted_whole_and_errors_name_the_true_row(hold):
    long = np.arange(70_000 * 3.0).reshape(-1, 3)
    np.testing.assert_array_equal(asj.FiniteSum(logistic, hold(long)).source.data, long)
    for value, word in ((1e300, "overflows"), (np.nan, "NaN")):
        with pytest.raises(ValueError, match=rf"(?=.*{word}).*in row 65432\b"):
            asj.FiniteSum(logistic, hold(changed(long, (65_432, 1), value)))


def test_a_problem_keeps_its_rows_when_the_users_array_changes():
    rows = memory.aligned_empty((4096,), np.float32)
    rows[:] = 1
    problem = asj.FiniteSum(lambda x, a: x * a, rows)
    rows[:] = 2
    assert problem.value(1.0) == 1


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only a CPU shares memory.")
def test_the_device_takes_over_the_converted_copy():
    copy = conversion.as_array(np.ones((4096, 3)), "data", copy=True)
    assert jax.device_put(copy).unsafe_buffer_pointer() == copy.ctypes.data


def test_rows_that_passed_with_a_weight_of_zero_are_checked_again_without():
    data = jnp.asarray(changed(X, (3, 0), np.nan)), jnp.asarray(Y)
    asj.FiniteSum(logistic, data, weights=np.arange(200) != 3)
    for _ in range(2):
        with pytest.raises(ValueError, match="NaN in row 3"):
            asj.FiniteSum(logistic, data)
