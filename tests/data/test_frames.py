"""Frames of every library take one path, and rows are never matched by a guess."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import adaspider_jax as asj
from tests.problems import regression, squares

X, Y = regression(20, 2)
each_library = pytest.mark.parametrize(
    "frame", [pd.DataFrame, pl.DataFrame, pa.table], ids=["pandas", "polars", "Arrow"]
)


@each_library
def test_a_frame_and_a_column_give_the_arrays(frame):
    table = frame({"a": X[:, 0], "b": X[:, 1], "flag": Y > 0, "count": np.arange(20)})
    rows, first = asj.FiniteSum(squares, (table, table["a"])).source.data
    np.testing.assert_array_equal(rows, np.c_[X, Y > 0, np.arange(20)])
    np.testing.assert_array_equal(first, X[:, 0])


@each_library
@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([1, 10**9 + 1], "column 'b', holds 1000000001 in row 1"),
        ([datetime.date(2020, 1, 1)] * 2, "column 'b', holds text, dates"),
        ([datetime.datetime(2020, 1, 1)] * 2, "column 'b', holds text, dates"),
        (["x", "y"], "column 'b', holds text"),
        ([1, None], "NaN in row 1"),
    ],
)
def test_a_column_that_would_be_misread_is_named(frame, column, message):
    with pytest.raises((ValueError, TypeError), match=message):
        asj.FiniteSum(squares, frame({"a": [0.5, 1.5], "b": column}))


@each_library
def test_minimize_keeps_large_integers_whole(frame):
    table = frame({"one": np.ones(20), "count": 10**9 + np.arange(20)})
    result = asj.minimize(squares, np.zeros(2), (table, 3.0 * np.arange(20) + Y))
    assert result.params[1] == pytest.approx(3 + np.polyfit(np.arange(20), Y, 1)[0], 1e-4)


def test_a_lazy_frame_is_refused():
    with pytest.raises(TypeError, match="collect"):
        asj.FiniteSum(squares, pl.LazyFrame({"a": [1.0]}))


@pytest.mark.parametrize("place", ["data", "weights"])
def test_the_same_labels_in_another_order_are_refused(place):
    shuffled = pd.Series(abs(Y)).sort_values()
    y, weights = (shuffled, None) if place == "data" else (Y, shuffled)
    with pytest.raises(ValueError, match=r"another order.*\.loc.*to_numpy"):
        asj.minimize(squares, np.zeros(2), (pd.DataFrame(X), y), weights=weights)


def test_other_labels_are_matched_by_position():
    problem = asj.FiniteSum(squares, (pd.DataFrame(X), pd.Series(Y, range(100, 120))))
    np.testing.assert_array_equal(problem.source.data[1], Y)
