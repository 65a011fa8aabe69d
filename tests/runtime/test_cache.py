"""A second call compiles nothing, unless what its functions compute has changed."""

import dataclasses
import functools
import gc
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import adaspider_jax as asj
from adaspider_jax import _programs
from adaspider_jax.problem.traced_loss import trace_loss
from tests.compilations import compilations
from tests.problems import classification, logistic, regression, squares

START = np.zeros(5, np.float32)
DATA = classification()
ROWS = np.zeros(9, np.float32)
notebook = types.SimpleNamespace()


def test_the_counter_sees_a_compilation():
    with compilations() as compiled:
        jax.jit(lambda x: x + 1)(START)
    assert len(compiled) == 1


@pytest.mark.parametrize("committed", [False, True])
def test_a_first_call_compiles_each_program_once(committed):
    data = jax.device_put(
        classification(211 + committed), jax.devices()[0] if committed else None
    )
    with compilations() as compiled:
        asj.minimize(logistic, START, data, optimizer=asj.adaspider(), rtol=1e-4)
    once = ["add_blocks", "start", "take_steps"]
    assert {f"jit({name})" for name in once} >= set(compiled) >= {"jit(take_steps)"}
    assert len(compiled) == len(set(compiled))


@pytest.mark.parametrize("make", [lambda: None, asj.adaspider], ids=["default", "ada"])
def test_a_second_call_compiles_nothing(make):
    def run(start=START, data=DATA, args=(0.1,), **options):
        loss = lambda w, example, strength: logistic(w, example, strength)  # noqa: E731
        return asj.minimize(loss, start, data, args=args, optimizer=make(), **options)

    first, key, on_device = run(), jax.random.key(5), jax.device_put(DATA)
    with compilations() as compiled:
        run(seed=1)
        run(seed=key, rtol=1e-2)
        run(atol=1e-3, max_passes=77, callback=lambda *_: None)
        run(data=classification(seed=1))
        run(first.params, on_device, atol=1e-2)
        stronger = [run(args=(strength,)) for strength in (0.5, np.float64(0.7), 1.0)]
    assert not compiled
    assert (np.diff([first.loss] + [result.loss for result in stronger]) > 0).all()


def pulled(x, row):
    return jnp.sum((x - row - notebook.target) ** 2)


def pulled_in_a_loop(x, row):
    return jax.lax.scan(lambda _, x: (None, pulled(x, row)), None, x[None])[1][0]


@pytest.mark.parametrize("optimizer", [None, asj.adaspider()], ids=["default", "ada"])
@pytest.mark.parametrize("loss", [pulled, pulled_in_a_loop])
@pytest.mark.parametrize("kind", ["scalar", "NumPy", "JAX", "in place"])
@pytest.mark.slow
def test_a_changed_global_gives_the_new_answer(optimizer, loss, kind):
    shared = np.zeros(2, np.float32)
    for value in (1.0, -2.0):
        shared[:] = value
        notebook.target = {
            "scalar": value,
            "NumPy": np.full(2, value),
            "JAX": jnp.full(2, value),
            "in place": shared,
        }[kind]
        result = asj.minimize(loss, START[:2], ROWS, optimizer=optimizer, rtol=1e-5)
        np.testing.assert_allclose(result.params, value, atol=1e-4)


def test_a_float64_global_changed_in_place_gives_the_new_answer():
    notebook.target = np.zeros(2)
    for notebook.target[:] in (1.0, -2.0):
        result = asj.minimize(pulled, START[:2], ROWS, rtol=1e-5)
        np.testing.assert_allclose(result.params, notebook.target, atol=1e-4)


def test_another_host_callback_of_the_same_name_gives_the_new_answer():
    def towards(target):
        def shift(row):
            return row + np.float32(target)

        return lambda x, a: (
            (x - jax.pure_callback(shift, a, a, vmap_method="expand_dims")) ** 2
        )

    for target in (1, -2):
        result = asj.minimize(towards(target), 0.0, ROWS, rtol=1e-5)
        assert result.params == pytest.approx(target, abs=1e-4)


def test_data_changed_in_place_gives_the_new_answer():
    notebook.target, rows = 0.0, ROWS.copy()
    for rows[:] in (1.0, -2.0):
        result = asj.minimize(pulled, START[:2], rows, rtol=1e-5)
        np.testing.assert_allclose(result.params, rows[0], atol=1e-4)


@pytest.mark.parametrize("kind", ["scalar", "array"])
def test_a_changed_global_inside_a_schedule_gives_the_new_steps(kind):
    table = np.zeros(3, np.float32)
    optimizer = optax.sgd(
        lambda step: float(table[0]) if kind == "scalar" else jnp.take(table, step)
    )
    one_epoch = functools.partial(
        asj.minimize, optimizer=optimizer, rtol=0, callback=lambda r, _: r.passes > 1
    )
    for table[:] in (0.1, 0.2):
        result = one_epoch(lambda x, a: (x - a) ** 2 / 2, 1.0, ROWS)
        assert result.params == pytest.approx((1 - table[0]) ** 3, rel=1e-6)


@pytest.mark.parametrize("kind", [float, int, lambda x: np.full(5, x, float)])
def test_a_closure_over_a_new_number_compiles_nothing_and_gives_the_new_answer(kind):
    def run(target):
        return asj.minimize(lambda x, a: jnp.sum((x - a - target) ** 2), START, DATA[1])

    run(kind(7))
    with compilations() as compiled:
        for target in (8, -5):
            found = run(kind(target)).params
            np.testing.assert_allclose(found, DATA[1].mean() + target, rtol=1e-5)
    assert not compiled


def test_a_second_gradient_outside_jit_compiles_nothing():
    problem = asj.FiniteSum(logistic, classification(3000))
    first = problem.grad(START)
    with compilations() as compiled:
        assert (np.asarray(problem.grad(START + 1)) != np.asarray(first)).all()
    assert not compiled


@pytest.mark.parametrize("large", [1, 12])
def test_a_program_that_has_long_been_unused_is_freed(large):
    program = _programs.Program(lambda x: x + 1, size=large)
    oldest = weakref.ref(program.at(np.zeros(0)))
    oldest()(np.zeros(0))
    for size in range(_programs.MAX_PROGRAMS // large):
        program.at(np.zeros(size + 1))
    gc.collect()
    assert oldest() is None


@pytest.mark.parametrize(
    "join",
    [
        lambda p: jnp.stack(p),
        lambda p: ravel_pytree(p[::-1])[0][::-1],
        lambda p: jnp.append(jnp.array(p[:-1]), p[-1] * 1),
    ],
    ids=["stack", "in another order", "partly"],
)
def test_many_leaves_compile_as_one_vector_does(join):
    x, y = regression(200, 40)
    result = asj.minimize(lambda p, e: squares(join(p), e), (0.0,) * 40, (x, y))
    np.testing.assert_allclose(result.params, np.linalg.lstsq(x, y)[0], atol=1e-5)

    leaves, problem = (np.float32(0),) * 40, asj.FiniteSum(squares, (x, y))
    loss = dataclasses.replace(problem.loss, function=lambda p, e: squares(join(p), e))
    traced, _ = trace_loss(loss, leaves, (None,) * 40, (x, y))
    packed = jax.make_jaxpr(traced.inlined)(np.zeros(40, np.float32), (x[0], y[0]))
    assert len(packed.eqns) < 30
