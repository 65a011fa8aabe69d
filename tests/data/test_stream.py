"""Data outside memory. Parts and buffers are shrunk, so that small files have many."""

import collections
import functools
import os
import shutil
import threading
import tracemalloc

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zarr

import adaspider_jax as asj
from adaspider_jax.data import stream, table
from adaspider_jax.data.table import ReadError, Table
from tests.problems import classification, logistic

N, START = 5003, np.zeros(5, np.float32)
X, Y = classification(N)
X, Y = X[Y.argsort()], np.sort(Y)
WEIGHTS = np.random.default_rng(1).integers(0, 4, N)
OPTIMIZERS = pytest.mark.parametrize(
    "optimizer", [None, asj.adaspider()], ids=["default", "adaspider"]
)


@pytest.fixture(autouse=True)
def small_reads(monkeypatch):
    """1,024 rows in a part, 800 in a buffer, and 2,000 kept for samples."""
    monkeypatch.setattr(stream, "READ_BYTES", 1024 * 24)
    monkeypatch.setattr(stream, "BUFFER_BYTES", 100 * 24)
    monkeypatch.setattr(stream, "_KEPT_BYTES", 2000 * 24)


class Sliced:
    """The least that an array can offer. It notes each read, and may start to fail."""

    def __init__(self, array):
        self._array, self.shape = array, array.shape
        self.reads, self.fault = [], None

    def __getitem__(self, rows):
        self.reads.append((rows.stop - rows.start, threading.current_thread()))
        return self.fault(rows) if self.fault else self._array[rows]


def memmap(folder, array):
    np.save(folder / "x.npy", array)
    return np.load(folder / "x.npy", mmap_mode="r")


def hdf5(folder, array):
    return h5py.File(folder / "x.h5", "w").create_dataset("x", data=array, chunks=(128, 5))


def zarr_array(folder, array):
    return zarr.create_array(folder / "x.zarr", data=array, chunks=(512, 3))


HOLDERS = {
    "memmap": memmap,
    "float64 memmap": lambda folder, x: memmap(folder, x.astype(">f8")),
    "columns of a memmap": lambda folder, x: memmap(folder, np.hstack([x, x]))[:, :5],
    "hdf5": hdf5,
    "zarr": zarr_array,
    "shape and slicing": lambda folder, x: Sliced(x),
}


def fit(data, **options):
    return asj.minimize(logistic, START, data, **{"rtol": 1e-5, **options})


@functools.cache
def optimum():
    return fit((X, Y)).params


@pytest.mark.parametrize("holder", HOLDERS)
def test_rows_sorted_by_label_reach_the_optimum(holder, tmp_path):
    result = fit((HOLDERS[holder](tmp_path, X), Y))
    assert result.converged
    np.testing.assert_allclose(result.params, optimum(), atol=1e-4)


@pytest.mark.slow
def test_many_sorted_classes_reach_the_optimum(tmp_path):
    rng = np.random.default_rng(0)
    labels = np.sort(rng.integers(0, 40, N)).astype(np.int32)
    x = (rng.normal(size=(N, 5)) + 2 * rng.normal(size=(40, 5))[labels]).astype(np.float32)

    def loss(w, example):
        x, label = example
        return -jax.nn.log_softmax(x @ w)[label] + 0.01 * jnp.sum(w**2)

    held, streamed = (
        asj.minimize(loss, np.zeros((5, 40), np.float32), (rows, labels), rtol=1e-4)
        for rows in (x, memmap(tmp_path, x))
    )
    assert streamed.converged
    assert streamed.passes <= 2 * held.passes
    np.testing.assert_allclose(streamed.params, held.params, atol=1e-2)


@OPTIMIZERS
@pytest.mark.slow
def test_weights_and_prox_give_the_result_in_memory(optimizer, tmp_path):
    options = {"optimizer": optimizer, "prox": asj.prox.l1(0.08)}
    x = np.where(WEIGHTS[:, None] > 0, X, np.nan)
    held = fit((x, Y), weights=WEIGHTS, **options)
    streamed = fit((memmap(tmp_path, x), Y), weights=Sliced(WEIGHTS), **options)
    assert streamed.converged
    assert streamed.loss == pytest.approx(held.loss, rel=1e-6)
    np.testing.assert_allclose(streamed.params, held.params, atol=1e-4)
    assert (held.params == 0).any()
    np.testing.assert_array_equal(streamed.params == 0, held.params == 0)


@pytest.mark.parametrize(
    "optimizer", [asj.autospider(), asj.adaspider()], ids=["auto", "ada"]
)
@pytest.mark.slow
def test_a_resumed_run_draws_the_same_buffers(optimizer, tmp_path):
    data, options = (memmap(tmp_path, X), Y), {"optimizer": optimizer}
    whole = fit(data, **options)
    options["checkpoint_dir"] = tmp_path / "run"
    first = fit(data, callback=lambda record, _: record.passes > 3, **options)
    resumed = fit(data, **options)
    assert first.passes < resumed.passes == whole.passes
    np.testing.assert_array_equal(resumed.params, whole.params)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("grain", [1, 50, 700])
def test_buffers_hold_each_row_in_proportion_to_its_weight(weighted, grain):
    numbers = Sliced(np.arange(N, dtype=np.int32)[:, None].repeat(6, axis=1))
    numbers.chunks = (grain, 6)
    weights = WEIGHTS * np.linspace(1, 9, N) if weighted else np.ones(N)
    rows = stream.Stream(Table(numbers, weights if weighted else None))
    drawn = [np.asarray(rows.buffer([0, 7], i, 71).sample.data)[:, 0] for i in range(150)]
    counts = np.bincount(np.concatenate(drawn), minlength=N)
    expected = weights / weights.sum() * counts.sum()
    counted = weights > 0
    assert not counts[~counted].any()
    # Independent draws would give 1. A piece of one row is taken once or twice at a time.
    assert np.mean((counts - expected)[counted] ** 2 / expected[counted]) < 2
    halves = [np.mean(one < N // 2) for one in drawn]
    np.testing.assert_allclose(halves, expected[: N // 2].sum() / counts.sum(), atol=0.03)


def test_reads_are_short_and_made_beside_the_main_thread():
    x = Sliced(X)
    fit((x, Y))
    assert max(length for length, _ in x.reads) < N / 3
    on_main = [length for length, thread in x.reads if thread is threading.main_thread()]
    assert max(on_main) == 1
    assert not any(t.is_alive() for _, t in x.reads if t is not threading.main_thread())


def test_memory_stays_flat_as_n_grows_tenfold(tmp_path):
    def peak(copies):
        (tmp_path / str(copies)).mkdir()
        x = memmap(tmp_path / str(copies), np.tile(X, (copies, 1)).astype(np.float64))
        y, weights = np.tile(Y, copies), np.tile(WEIGHTS, copies)
        rows = stream.Stream(Table((x, y), weights))
        tracemalloc.start()
        with rows.parts(sampled=True) as parts:
            for stride in (1, rows.least_stride):
                collections.deque(parts(stride), maxlen=0)
        rows.buffer([0, 0], 0, 100)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    small = peak(10)
    assert peak(100) < 1.5 * small


@pytest.mark.parametrize("stride", [2, 4, 9])
@pytest.mark.parametrize("expected", [False, True])
def test_a_thin_pass_gives_each_of_its_rows_the_share_of_a_whole_pass(stride, expected):
    x = Sliced(np.arange(N, dtype=np.float32)[:, None].repeat(6, axis=1))
    rows = stream.Stream(Table(x, 1.0 + WEIGHTS))
    shares = (1.0 + WEIGHTS) / (1.0 + WEIGHTS).sum()
    with rows.parts(sampled=expected) as parts:
        first = list(parts(stride))
        x.fault = broken_disk if stride >= rows.least_stride else None
        assert [part.blocks for part in parts(stride)] == [part.blocks for part in first]
    read = jax.device_get([part.rows for part in first if part.blocks])
    numbers = np.concatenate([part.data[:, 0] for part in read]).astype(int)
    factors = np.concatenate([part.factors / part.size for part in read])
    numbers, factors = numbers[factors > 0], factors[factors > 0]
    assert N / stride / 2 < len(set(numbers)) == len(numbers) < 2 * N / stride
    np.testing.assert_allclose(factors, shares[numbers], rtol=1e-6)


def broken_disk(rows):
    raise OSError("the disk is gone")


@pytest.mark.parametrize(
    ("fault", "cause"), [(broken_disk, "the disk is gone"), (lambda rows: X[:0], "shape")]
)
def test_a_read_error_ends_the_run_and_keeps_the_best_point(fault, cause, tmp_path):
    x = Sliced(X)

    def break_later(record, _):
        x.fault = fault if record.passes > 3 else None

    with pytest.warns(asj.ConvergenceWarning, match=rf"data\[0\].*{cause}"):
        result = fit((x, Y), rtol=None, callback=break_later, checkpoint_dir=tmp_path)
    assert result.status is asj.Status.STOPPED
    assert result.loss == np.nanmin(result.history.loss) < result.history.loss[0]
    x.fault = None
    mended = fit((x, Y), rtol=None, checkpoint_dir=tmp_path)
    np.testing.assert_array_equal(mended.params, fit((x, Y), rtol=None).params)


def test_a_read_error_in_the_first_pass_is_raised_with_its_cause():
    x = Sliced(X)
    x.fault = lambda rows: broken_disk(rows) if rows.stop > 3000 else X[rows]
    with pytest.raises(ReadError, match="Rows 2048 to 3071") as caught:
        fit((x, Y))
    assert str(caught.value.__cause__) == "the disk is gone"


def test_a_truncated_file_is_a_read_error(tmp_path):
    problem = asj.FiniteSum(logistic, (memmap(tmp_path, X), Y))
    os.truncate(tmp_path / "x.npy", 1000)
    with pytest.raises(ReadError, match="truncated"):
        problem.value(START)


@pytest.mark.parametrize("row", [0, 2500, N - 1])
def test_nan_is_named_by_array_and_row(row):
    x = X.copy()
    x[row, 2] = np.nan
    with pytest.raises(ValueError, match=rf"data\[0\] holds NaN in row {row},"):
        fit((Sliced(x), Y))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.where(np.arange(N) == 77, -1.0, 1.0), "-1.0 in row 77"),
        (np.zeros(N), "All weights are zero"),
        (np.ones(N - 1), "one for each row"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(ValueError, match=message):
        fit((Sliced(X), Y), weights=weights)


def test_value_grad_and_oracle_work_outside_jit():
    held, streamed = (
        asj.FiniteSum(logistic, (x, Y), weights=WEIGHTS) for x in (X, Sliced(X))
    )
    w = jnp.ones(5)
    np.testing.assert_allclose(streamed.value(w), held.value(w), rtol=1e-6)
    np.testing.assert_allclose(streamed.grad(w), held.grad(w), atol=1e-6)
    ours, theirs = (p.oracle(w, [N - 1, 0, 3, 3, 17]).grad for p in (streamed, held))
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_an_integer_that_overflows_in_the_loss_is_named_by_row():
    incomes = np.where(np.arange(N) == 4321, 100_000, 10)
    with pytest.raises(ValueError, match="overflows in row 4321"):
        asj.minimize(lambda w, income: (w - income**2) ** 2, 0.0, Sliced(incomes))


def test_a_key_for_each_row_works_with_checkpoints(tmp_path):
    def loss(w, example):
        return (w - example[0] - jax.random.uniform(example[1])) ** 2

    keys = jax.random.split(jax.random.key(0), N)
    result = asj.minimize(loss, 0.0, (Sliced(Y), keys), rtol=1e-4, checkpoint_dir=tmp_path)
    expected = float(np.mean(Y + jax.vmap(jax.random.uniform)(keys)))
    assert float(result.params) == pytest.approx(expected, abs=1e-3)


def test_the_reading_thread_keeps_64_bits(x64):
    x = 1 + np.arange(N) * 1e-12
    problem = asj.FiniteSum(lambda w, a: w * a, Sliced(x))
    assert float(problem.value(1.0)) == pytest.approx(x.mean(), abs=1e-14)


def test_compiled_code_is_refused_with_the_remedy():
    problem, optimizer = asj.FiniteSum(logistic, (Sliced(X), Y)), optax.sgd(0.1)
    attempts = [
        lambda: asj.run_epoch(optimizer, problem, START, optimizer.init(START), 0),
        lambda: jax.jit(asj.FiniteSum.grad)(problem, START),
        lambda: jax.jit(lambda: problem.value(START))(),
        lambda: jax.jit(lambda i: problem.oracle(START, i).grad)(np.arange(3)),
    ]
    for attempt in attempts:
        with pytest.raises(TypeError, match=r"outside memory.*Use minimize"):
            attempt()


def test_a_memmap_with_no_file_is_in_memory(tmp_path):
    problem = asj.FiniteSum(logistic, (memmap(tmp_path, X).astype(np.float32), Y))
    assert problem.sample(START, 0, 8).batch_size == 8


def vanish(folder):
    return zarr_array(folder, X), lambda: shutil.rmtree(folder / "x.zarr", True)


def truncate(folder):
    with h5py.File(folder / "x.h5", "w") as file:
        file["x"] = X
    return h5py.File(folder / "x.h5")["x"], lambda: os.truncate(folder / "x.h5", 4096)


def overwrite(folder):
    return memmap(folder, X), lambda: np.load(folder / "x.npy", "r+")[-1].fill(0)


@pytest.mark.parametrize("fate", [vanish, truncate, overwrite])
def test_a_store_that_changes_ends_the_run_as_a_read_error_does(fate, tmp_path):
    stored, change = fate(tmp_path)
    with pytest.warns(asj.ConvergenceWarning, match="differ from their first reading"):
        result = fit((stored, Y), callback=lambda *_: change())
    assert result.status is asj.Status.STOPPED
    assert result.loss == pytest.approx(np.log(2))


def test_a_mesh_holds_its_own_copy_of_a_memmap(tmp_path):
    stored = memmap(tmp_path, np.ones((64, 16), np.float32))
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("rows",))
    problem = asj.FiniteSum(lambda w, x: w * x.sum(), stored, mesh=mesh)
    np.load(tmp_path / "x.npy", "r+").fill(0)
    assert problem.value(1.0) == 16


def test_chunks_of_whole_columns_are_read_in_parts(monkeypatch):
    monkeypatch.setattr(table, "_LARGEST_GRAIN_BYTES", 1024 * 20)
    columns = Sliced(X)
    columns.chunks = (N, 1)
    assert fit((columns, Y)).converged
    assert max(length for length, _ in columns.reads) <= 1024
