"""Tests that `test_mesh.py` runs in a process with eight CPU devices."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adaspider_jax as asj
from adaspider_jax.data import sharded, summation
from adaspider_jax.runtime import programs
from tests.problems import classification, logistic

N, START = 9001, np.zeros(5, np.float32)
X, Y = classification(N)
X, Y = X[Y.argsort()], np.sort(Y)
# The first device's rows all have weight zero, and the last one's weigh the most.
WEIGHTS = np.random.default_rng(1).integers(0, 4, N) * (np.arange(N) // 1500)
HOLED = np.where(WEIGHTS[:, None] > 0, X, np.nan)
COLLECTIVE = re.compile(
    r"= (.*?) (all-\w+|collective-\w+|reduce-scatter|send|recv)[\w-]*\("
)


def explicit():
    return jax.make_mesh((8,), ("rows",))


def two_auto_axes():
    return jax.sharding.Mesh(np.reshape(jax.devices()[::-1], (2, 4)), ("a", "b"))


def fit(data=(X, Y), **options):
    return asj.minimize(logistic, START, data, args=(0.1,), rtol=1e-5, **options)


def collectives(lowered):
    """The kind of each exchange in the compiled program, and the numbers that it moves."""
    found = COLLECTIVE.findall(lowered.compile().as_text())
    return [
        (
            kind,
            sum(
                math.prod(map(int, re.findall(r"\d+", s)))
                for s in re.findall(r"\[(.*?)\]", shapes)
            ),
        )
        for shapes, kind in found
    ]


@pytest.mark.parametrize("name", ["autospider", "adaspider"])
def test_it_reaches_the_optimum_and_moves_no_rows(name, monkeypatch):
    calls, optimizer = {}, getattr(asj, name)()

    def record(name, program, *args):
        calls[name] = functools.partial(program.at(*args).lower, *args)
        return program(*args)

    single = fit()
    steps = functools.partial(record, "take_steps", programs.stepper(len(X)))
    monkeypatch.setattr(programs, "stepper", lambda _: steps)
    add = functools.partial(record, "add_blocks", summation.adder(len(X)))
    monkeypatch.setattr(summation, "adder", lambda _: add)
    mean = functools.partial(record, "_mean_over_devices", sharded._mean_over_devices)
    monkeypatch.setattr(sharded, "_mean_over_devices", mean)
    result = fit(mesh=explicit(), optimizer=optimizer)
    assert result.converged
    np.testing.assert_allclose(result.params, single.params, atol=1e-4)
    assert isinstance(result.params, np.ndarray)

    # A gradient is 5 numbers, and 7 with the loss and the weight.
    assert collectives(calls["add_blocks"]()) == []
    assert sum(size for _, size in collectives(calls["_mean_over_devices"]())) == 7
    in_a_step = sorted(collectives(calls["take_steps"]()))
    if name == "adaspider":
        assert in_a_step == [("all-reduce", 5)] * 2
    else:
        # It also exchanges sums over rows. Unlike rows, they do not grow with the batch.
        fit(
            mesh=explicit(),
            optimizer=optimizer,
            batch_size=960,
            callback=lambda record, _: record.passes > 1,
        )
        assert in_a_step
        assert sorted(collectives(calls["take_steps"]())) == in_a_step


def test_hessians_and_the_default_test_agree_with_one_device():
    single, spread = (
        asj.FiniteSum(logistic, (HOLED, Y), weights=WEIGHTS, mesh=mesh)
        for mesh in (None, explicit())
    )
    w = np.ones(5, np.float32)
    np.testing.assert_allclose(spread.hessian(w), single.hessian(w), atol=1e-6)
    np.testing.assert_allclose(spread.hvp(w, w), single.hvp(w, w), atol=1e-6)
    data, start = (HOLED.astype(float) + 100, Y), np.zeros(5)
    ours, theirs = (
        asj.minimize(logistic, start, data, weights=WEIGHTS, mesh=mesh)
        for mesh in (explicit(), None)
    )
    assert ours.converged
    np.testing.assert_allclose(ours.params, theirs.params, atol=1e-8)
    assert (
        len(asj.minimize(logistic, jnp.zeros(5), (X, Y), mesh=explicit()).params.devices())
        == 1
    )


def test_plain_indexing_would_be_seen_to_move_rows():
    split = jax.NamedSharding(two_auto_axes(), jax.P(("a", "b")))
    rows = jax.device_put(X[:9000], split)
    lowered = jax.jit(lambda x, i: x[i]).lower(rows, np.arange(96))
    assert sum(size for _, size in collectives(lowered)) >= 96 * 5


@pytest.mark.parametrize(
    ("optimizer", "mesh"), [(None, two_auto_axes), (asj.adaspider(), explicit)]
)
def test_weights_prox_and_checkpoints_work_together(optimizer, mesh, tmp_path):
    options = {"weights": WEIGHTS, "prox": asj.prox.l1(0.05), "optimizer": optimizer}
    single = fit((HOLED, Y), **options)
    whole = fit((HOLED, Y), mesh=mesh(), **options)
    assert whole.converged
    np.testing.assert_allclose(whole.params, single.params, atol=1e-4)
    np.testing.assert_array_equal(whole.params == 0, single.params == 0)

    options.update(mesh=mesh(), checkpoint_dir=tmp_path)
    first = fit((HOLED, Y), callback=lambda record, _: record.passes > 0, **options)
    resumed = fit((HOLED, Y), **options)
    assert first.passes < resumed.passes == whole.passes
    np.testing.assert_array_equal(resumed.params, whole.params)


def test_each_device_holds_an_eighth(tmp_path):
    np.save(tmp_path / "x.npy", X)
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    problem = asj.FiniteSum(logistic, (x, Y), mesh=explicit())
    assert problem.size == N
    for leaf in jax.tree.leaves(problem):
        assert len(leaf.devices()) == 8
        assert all(len(shard.data) <= 1126 for shard in leaf.addressable_shards)


def test_data_that_is_already_split_brings_its_mesh():
    with jax.set_mesh(explicit()):
        x = jax.device_put(X[:9000], jax.P("rows"))
        start, strength, data = jnp.zeros(5), jnp.array(0.1), (x, Y[:9000])
        result = asj.minimize(logistic, start, data, args=(strength,), rtol=1e-5)
        with pytest.raises(ValueError, match="Pass it in args="):
            asj.minimize(lambda w, example: logistic(w + start, example), start, data)
    np.testing.assert_allclose(result.params, fit().params, atol=2e-3)
    assert asj.FiniteSum(logistic, (x, Y[:9000])).source.mesh == explicit()


def test_fewer_rows_than_devices():
    result = asj.minimize(lambda x, a: (x - a) ** 2, 0.0, [1.0, 2.0, 6.0], mesh=explicit())
    assert result.converged
    assert float(result.params) == pytest.approx(3, abs=1e-2)


def test_the_lower_levels_agree_with_one_device():
    optimizer, indices = asj.autospider(), np.array([0, 4000, 4000, N - 1])
    single, spread = (
        asj.FiniteSum(logistic, (HOLED, Y), weights=WEIGHTS, mesh=mesh)
        for mesh in (None, explicit())
    )

    @jax.jit
    def ask(problem, w, indices):
        slope = jax.grad(problem.value)(w)
        return problem.value_and_grad(w), slope, problem.oracle(w, indices).grad

    @jax.jit
    def sample(problem, w):
        def grad(_, step):
            return None, problem.sample(w, 0, 96, step).grad

        oracle = problem.sample(w, 0, 90)
        assert oracle.batch_size == 96
        gap = oracle.per_example_difference(2 * w).mean(0) - oracle.grad_difference(2 * w)
        epoch = asj.run_epoch(optimizer, problem, w, optimizer.init(w), jax.random.key(0))
        signs = oracle.probe(w / 100, 0)[0]
        return jax.lax.scan(grad, None, jnp.arange(200))[1], gap, epoch[0], signs

    w = np.ones(5, np.float32)
    ours, theirs = jax.device_get([ask(p, w, indices) for p in (spread, single)])
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), ours, theirs)
    grads, gap, stepped, signs = jax.device_get(sample(spread, w))
    assert (np.abs(grads.mean(0) - theirs[1]) < 4 * grads.std(0) / np.sqrt(200)).all()
    assert (signs[:12] != signs[12:24]).any()  # Each device has its own.
    np.testing.assert_allclose(gap, 0, atol=1e-5)
    assert ask(single, stepped, indices)[0][0] < theirs[0][0]


def test_keys_and_booleans_are_dealt_like_numbers():
    def loss(w, example):
        return w * example[0] * jax.random.uniform(example[1])

    data = (Y[::450] > 0, jax.random.split(jax.random.key(0), 21))
    ask = jax.jit(lambda p: (p.value(1.0), p.oracle(1.0, np.array([20, 3])).value))
    spread, single = (ask(asj.FiniteSum(loss, data, mesh=m)) for m in (explicit(), None))
    np.testing.assert_allclose(spread, single, rtol=1e-6)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"data\[0\] holds NaN in row 0,"):
        fit((HOLED, Y), mesh=explicit())
    with pytest.raises(TypeError, match="make_mesh"):
        fit(mesh=jax.devices())


def test_solve_deals_traced_rows_and_differentiates():
    def total(weights, x, mesh):
        options = {"weights": weights, "mesh": mesh, "optimizer": asj.newton()}
        return asj.solve(logistic, np.zeros(5), (x, Y), **options).params.sum()

    weights = np.arange(len(Y)) % 3.0
    slopes = jax.jit(jax.value_and_grad(total), static_argnums=2)
    (spread, slope), (single, expected) = (
        slopes(weights, X, m) for m in (explicit(), None)
    )
    np.testing.assert_allclose(spread, single, atol=1e-4)
    np.testing.assert_allclose(slope, expected, atol=1e-5)
    assert asj.solve(logistic, np.zeros(5), (X, Y), mesh=explicit()).converged


def test_covariance_is_that_of_one_device():
    params, clusters = (
        asj.minimize(logistic, np.zeros(5), (X, Y)).params,
        np.arange(len(Y)) % 50,
    )
    spread, single = (
        asj.covariance(
            asj.FiniteSum(logistic, (X, Y), mesh=mesh), params, clusters=clusters
        )
        for mesh in (explicit(), None)
    )
    np.testing.assert_allclose(spread.matrix, single.matrix, rtol=1e-5)
