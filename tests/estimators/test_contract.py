"""An estimator refuses updates that are not the oracle's own gradient."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adaspider_jax as asj
from tests import stepping
from tests.stepping import BATCH_SIZE, tree, tree_problem, walk

MISTAKES = {
    "clipping first": optax.chain(optax.clip_by_global_norm(0.01), asj.adaspider()),
    "decay first": optax.chain(optax.add_decayed_weights(0.1), asj.svrg(0.1)),
    "scaling first": optax.chain(optax.scale(0.99), asj.storm_plus()),
    "two estimators": optax.chain(asj.estimate_by_svrg(), asj.adaspider()),
}
EVERY_MISTAKE = MISTAKES | {"MultiSteps": optax.MultiSteps(asj.adaspider(), 2)}


@pytest.mark.parametrize("name", EVERY_MISTAKE)
def test_both_runners_refuse_a_transformation_before_the_estimator(name):
    optimizer = EVERY_MISTAKE[name]
    advice = "after the estimator" if name in MISTAKES else name
    with pytest.raises(ValueError, match=advice):
        asj.run_epoch(optimizer, tree_problem(), tree(), optimizer.init(tree()), 0)
    with pytest.raises(ValueError, match=advice):
        asj.minimize(
            stepping.tree_loss, tree(), stepping.DATA, args=(1.0,), optimizer=optimizer
        )


@pytest.mark.parametrize("name", MISTAKES)
def test_a_users_own_step_raises_where_it_sees_the_values(name):
    with pytest.raises(ValueError, match="after the estimator"):
        walk(MISTAKES[name], tree_problem(), tree())


@pytest.mark.parametrize("name", EVERY_MISTAKE)
def test_a_users_jitted_step_raises_while_it_is_traced(name):
    optimizer = EVERY_MISTAKE[name]
    step = functools.partial(stepping.step, optimizer)
    with pytest.raises(ValueError, match="after the estimator"):
        jax.eval_shape(step, tree_problem(), tree(), optimizer.init(tree()), 0, 0)


def test_a_jitted_update_alone_gives_nan_and_no_plausible_step():
    optimizer, params = MISTAKES["scaling first"], tree()
    oracle, state = tree_problem().oracle(params, [0, 1, 2]), optimizer.init(params)
    updates, _ = jax.jit(optimizer.update)(oracle.grad, state, params, oracle=oracle)
    assert np.isnan(updates["layer"][0]).all()


@pytest.mark.parametrize("wrap", [lambda update: update, jax.jit], ids=["eager", "jit"])
def test_an_equal_gradient_from_the_users_own_code_is_accepted(wrap):
    optimizer, params = asj.adaspider(), tree()
    oracle, state = tree_problem().oracle(params, [0, 1, 2]), optimizer.init(params)
    rows = [[column[i] for column in stepping.DATA] for i in (2, 1, 0)]
    own = jax.grad(lambda p: sum(stepping.tree_loss(p, row, 1 / 3) for row in rows))(params)
    chex.assert_trees_all_close(
        wrap(optimizer.update)(own, state, params, oracle=oracle)[0],
        optimizer.update(oracle.grad, state, params, oracle=oracle)[0],
        rtol=1e-5,
    )


def test_a_full_gradient_that_is_nan_never_reaches_the_parameters():
    """`apply_if_finite` sees only the mini-batch, whose rows here are sound."""
    problem = asj.FiniteSum(lambda x, a: jnp.sqrt(x + a), [1.0, 2.0, 3.0, -9.0])
    optimizer, x = optax.apply_if_finite(asj.adaspider(), 3), jnp.ones(())
    oracle = problem.oracle(x, np.arange(BATCH_SIZE))
    update, _ = optimizer.update(oracle.grad, optimizer.init(x), x, oracle=oracle)
    assert np.isfinite(oracle.grad)
    assert update == 0


def test_the_previous_point_is_the_one_that_update_was_given():
    estimator, problem = asj.estimate_by_spider(), tree_problem()
    state = estimator.init(tree(9.0))
    for params in (tree(1.0), tree(-2.0)):
        oracle = problem.oracle(params, [0, 1, 2])
        estimate, state = estimator.update(oracle.grad, state, params, oracle=oracle)
    expected = optax.tree.add(problem.grad(tree(1.0)), oracle.grad_difference(tree(1.0)))
    chex.assert_trees_all_close(estimate, expected, atol=1e-6)
