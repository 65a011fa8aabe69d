"""Epochs of many small steps take a faster loop, which must give the same steps."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

import adaspider_jax as asj
from adaspider_jax import _chunks, _compat
from adaspider_jax.solver import loop
from tests.problems import classification, logistic

START = np.full(5, 0.1, np.float32)
DATA = classification(600)
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="A CPU's loop.")


def epoch(optimizer, problem, params=START, batch_size=1):
    state = optimizer.init(params)
    return asj.run_epoch(optimizer, problem, params, state, 0, batch_size)


@functools.partial(jax.jit, static_argnums=(0, 3))
def by_hand(optimizer, problem, params=START, batch_size=1):
    def step(carry, index):
        params, state = carry
        oracle = problem.sample(params, 0, batch_size, index)
        updates, state = optax.with_extra_args_support(optimizer).update(
            oracle.grad, state, params, oracle=oracle
        )
        return (optax.apply_updates(params, updates), state), oracle.value

    steps = jnp.arange(-(-problem.size // batch_size))
    (params, state), losses = jax.lax.scan(step, (params, optimizer.init(params)), steps)
    return params, state, losses.mean()


def assert_same_steps(optimizer, problem, *more):
    *end, info = jax.jit(epoch, static_argnums=(0, 3))(optimizer, problem, *more)
    expected = by_hand(optimizer, problem, *more)
    chex.assert_trees_all_close((*end, info.loss), expected, rtol=1e-3, atol=1e-4)


@on_cpu
def test_only_many_small_batches_are_dealt_in_hands():
    problem = asj.FiniteSum(logistic, DATA)
    assert loop.prefetch_count(problem, 1) == loop.prefetch_count(problem, 2) == 256
    assert loop.prefetch_count(problem, 3) is None
    assert (
        loop.prefetch_count(asj.FiniteSum(logistic, classification(600, 4000)), 1) is None
    )


@pytest.mark.parametrize(
    "optimizer",
    [
        asj.adaspider(),
        asj.adaspider(period=7),
        asj.svrg(0.01, period=300),
        asj.sarah_plus(0.05),
        optax.adam(0.01),
    ],
    ids=[
        "one reset",
        "resets within a prefetch",
        "across prefetches",
        "by the data",
        "none",
    ],
)
@pytest.mark.slow
def test_an_epoch_is_its_steps_one_by_one(optimizer):
    assert_same_steps(optimizer, asj.FiniteSum(logistic, DATA))


@pytest.mark.slow
def test_weighted_pairs_of_rows():
    problem = asj.FiniteSum(logistic, DATA, weights=np.arange(600) % 3)
    assert_same_steps(asj.adaspider(), problem, START, 2)


def layers(w, example):
    return jnp.sum(jnp.tanh(example[0] @ w) - example[1]) ** 2


BEYOND_ONE_KERNEL = {
    "scatter": (lambda w, e: (w[(e[1] > 0).astype(int)] - e[0][0]) ** 2, START, 1),
    "sort": (lambda w, e: logistic(w, (jnp.sort(e[0]), e[1])), START, 1),
    "two matrices": (layers, np.full((5, 16), 0.01, np.float32), 2),
    "long sum": (lambda w, e: jnp.mean((w - e[1]) ** 2), np.zeros(5000, np.float32), 1),
    "lapack": (
        lambda w, e: logistic(jnp.linalg.solve(jnp.eye(5) + jnp.diag(w**2), w), e),
        START,
        1,
    ),
    "bfloat16": (
        lambda w, e: logistic(w.astype("bfloat16"), (e[0].astype("bfloat16"), e[1])),
        START,
        2,
    ),
}


@pytest.mark.parametrize("name", BEYOND_ONE_KERNEL)
@pytest.mark.slow
def test_losses_that_one_kernel_cannot_hold_still_run(name):
    loss, *more = BEYOND_ONE_KERNEL[name]
    params, _, _ = epoch(optax.sgd(1e-4), asj.FiniteSum(loss, DATA), *more)
    expected, _, _ = by_hand(optax.sgd(1e-4), asj.FiniteSum(loss, DATA), *more)
    np.testing.assert_allclose(params, expected, rtol=1e-2, atol=1e-6)


def test_a_matrix_of_parameters_on_single_rows():
    start = np.full((5, 16), 0.01, np.float32)
    assert_same_steps(asj.svrg(1e-4), asj.FiniteSum(layers, DATA), start)


@on_cpu
def test_a_simple_step_is_one_kernel():
    run = jax.jit(functools.partial(epoch, asj.adaspider()))
    lowered = run.lower(asj.FiniteSum(logistic, DATA))
    asked = "xla_cpu_small_call" in lowered.as_text()
    assert asked == ((0, 10) <= jax.__version_info__ < (0, 12) and jax.device_count() == 1)
    assert "xla_cpu_small_call" in lowered.compile().as_text()


def test_a_loop_may_ignore_what_it_reads():
    @jax.jit
    def count(limit, unused):
        return _compat.in_one_kernel(
            lambda: jax.lax.while_loop(lambda i: i < limit + 0 * unused, lambda i: i + 1, 0)
        )

    assert count(3, 5) == 3


def end_of(runner, rate, strength):
    problem = asj.FiniteSum(logistic, DATA, (strength,))
    return runner(asj.spiderboost(rate), problem)[0].sum()


@pytest.mark.slow
def test_it_is_swept_under_vmap():
    rates = np.float32([0.001, 0.003])
    swept = jax.vmap(functools.partial(end_of, epoch), (0, None))(rates, 0.1)
    expected = [end_of(by_hand, float(rate), 0.1) for rate in rates]
    np.testing.assert_allclose(swept, expected, rtol=1e-4)


@pytest.mark.slow
def test_it_is_differentiated_in_a_step_size_and_a_penalty():
    end = jax.jit(functools.partial(end_of, epoch))
    slopes = jax.grad(end, (0, 1))(0.002, 0.1)
    rise = end(0.0021, 0.1) - end(0.0019, 0.1), end(0.002, 0.11) - end(0.002, 0.09)
    np.testing.assert_allclose(slopes, np.divide(rise, [2e-4, 2e-2]), rtol=2e-2)


def test_a_check_inside_the_loss_is_reached():
    def guarded(w, example):
        checkify.check(w[0] > 1, "too low")
        return logistic(w, example)

    run = checkify.checkify(functools.partial(epoch, optax.sgd(0.01)))
    error, _ = run(asj.FiniteSum(guarded, DATA))
    assert "too low" in error.get()


@pytest.mark.parametrize("optimizer", [None, asj.adaspider()], ids=["default", "ada"])
def test_where_minimize_cuts_a_prefetch_changes_no_bit(monkeypatch, optimizer):
    def run():
        options = {"optimizer": optimizer, "batch_size": 1, "rtol": 0.2}
        return asj.minimize(logistic, START, DATA, **options)

    whole = run()
    monkeypatch.setattr(_chunks, "CALL_SECONDS", 0)
    cut = run()
    assert whole.passes == cut.passes > 2
    np.testing.assert_array_equal(whole.params, cut.params)
