"""autospider: the parts, joined into one transformation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from adaspider_jax.estimators.contract import from_oracle
from adaspider_jax.estimators.ledger import Ledger
from adaspider_jax.numerics import PyTree, any_lane, cond, own_lane, ratio, wide_dtype
from adaspider_jax.optimizers.autospider import survey as surveys
from adaspider_jax.optimizers.autospider.anchor import Anchor, review
from adaspider_jax.optimizers.autospider.metric import MAX_BOOST, Metric
from adaspider_jax.optimizers.autospider.space import Space
from adaspider_jax.optimizers.autospider.survey import Survey
from adaspider_jax.optimizers.autospider.vectors import totals
from adaspider_jax.optimizers.autospider.walk import Gradient, Walk
from adaspider_jax.optimizers.named import named
from adaspider_jax.problem.oracle import Oracle
from adaspider_jax.steps.rule import Proximal

# A walk shorter than this cannot measure its own noise.
_SHORTEST_WALK = 4
# A survey is worth its cost once an epoch leaves this part of the gradient.
_SLOW = 0.3


class AutoSpiderState(NamedTuple):
    """The state of each part, and the last point that `update` was given."""

    ledger: Ledger
    previous: jax.Array
    anchor: Anchor
    metric: Metric
    survey: Survey | None
    walk: Walk
    proximal: Proximal = Proximal(())


@named
def autospider() -> optax.GradientTransformationExtraArgs:
    """A variance-reduced quasi-Newton method that measures all that it needs.

    With P an inverse curvature, each epoch walks from an exact gradient:

        v[t]   = g(x[t]) - g(x[t-1]) + v[t-1]
        m[t]   = 0.9 · m[t-1] + v[t]
        x[t+1] = x[t] - η[t] · P · m[t]

    η follows the measured curvature and noise, and the walk ends when noise drowns v.
    P is L-BFGS's matrix, from the exact gradients alone. Up to 1,024 parameters it
    also learns their units, and with enough rows a dense Hessian. An epoch that ends
    higher, or at NaN, is undone.

    The design is this library's, and AdaSpider's proof does not cover it. Its updates
    are whole steps, so it needs nothing after it in a chain.

    Examples:
        >>> import adaspider_jax as asj
        >>> loss = lambda x, a: 1e-6 * (x - a) ** 2
        >>> result = asj.minimize(loss, 0.0, [1e3, 2e3, 6e3], optimizer=asj.autospider())
        >>> round(float(result.params))
        3000
    """
    return from_oracle(_init, _update)


def _init(params: PyTree) -> AutoSpiderState:
    size, dtype = optax.tree.size(params), wide_dtype(params)
    few = size <= surveys.MAX_PARAMETERS
    return AutoSpiderState(
        ledger=Ledger.start(),
        previous=jnp.zeros(size, dtype),
        anchor=Anchor.unset(size, dtype),
        metric=Metric.identity(size, dtype, dense=few),
        survey=Survey.idle(size, dtype) if few else None,
        walk=Walk.at_rest(size, dtype),
    )


def _update(
    state: AutoSpiderState, params: PyTree, oracle: Oracle
) -> tuple[PyTree, AutoSpiderState]:
    space, ledger = Space(params, oracle), state.ledger
    if not space.point.size:
        return params, state._replace(ledger=ledger._replace(due=jnp.array(False)))
    dense = space.smooth and surveys.is_determined(space.point.size, oracle.size)
    # `init` cannot know n, so it makes room for a matrix that may never be used.
    spare, metric = state.metric.dense, state.metric
    state = state._replace(metric=metric if dense else metric._replace(dense=None))

    due, probing = ledger.due, _is_surveying(state)
    full = oracle.full_if(due)
    state = _when(due, lambda: _review(state, space, full), state)
    if state.survey is not None:
        state = _when(probing, lambda: _probe(state, space, oracle), state)
    target, done, walk = _step(state, space, oracle, fresh=due | probing)

    surveying = _is_surveying(state)
    extra = jnp.where(probing, jnp.uint32(2), ~due)
    return space.unflatten(jnp.where(surveying, 0, target - space.point)), state._replace(
        ledger=ledger._replace(
            due=done & ~surveying, batches=ledger.batches + extra, fulls=ledger.fulls + due
        ),
        previous=space.point,
        metric=state.metric if dense else state.metric._replace(dense=spare),
        walk=walk,
    )


def _review(state: AutoSpiderState, space: Space, full: Any) -> AutoSpiderState:
    """Takes in an exact gradient."""
    before, metric, survey = state.anchor, state.metric, state.survey
    # A warm walk has found the scale, in case it leaves no pair to tell.
    found = jnp.where(before.warm, jnp.maximum(state.walk.rate, 1), 1)
    metric = metric._replace(boost=jnp.minimum(metric.boost * found, MAX_BOOST))
    anchor, metric, left = review(before, metric, space.checked(*full), space.eps)
    if survey is not None:
        survey = survey.after_epoch(left > _SLOW)
    return state._replace(anchor=anchor, metric=metric, survey=survey)


def _probe(state: AutoSpiderState, space: Space, oracle: Oracle) -> AutoSpiderState:
    """Spends a mini-batch on the survey, and stays at the anchor."""
    assert state.survey is not None
    anchor, metric = state.anchor, state.metric
    dense = state.survey.wants_dense(metric, oracle.size)
    length = ratio(anchor.reach, totals(jnp.abs(anchor.at.gradient) * metric.units)[0])
    signs, changes = space.probe(length * metric.units, state.ledger.batches)
    # The metric's scale keeps the products near 1, where float32 can square them.
    products = changes * (metric.units * ratio(metric.scale, 2 * length))
    survey = state.survey.add(signs, products, dense)
    survey, metric = _when(
        survey.is_complete(oracle.size, dense),
        lambda: survey.conclude(metric, dense),
        (survey, metric),
    )
    return state._replace(survey=survey, metric=metric)


def _step(
    state: AutoSpiderState, space: Space, oracle: Oracle, fresh: jax.Array
) -> tuple[jax.Array, jax.Array, Walk]:
    """The next point, whether the epoch ends there, and the walk that led to it."""
    anchor, metric = state.anchor, state.metric
    length = max(oracle.epoch_length // 2, _SHORTEST_WALK)
    warm = anchor.warm

    start = jnp.where(fresh, anchor.at.point, space.point)
    news = cond(fresh, lambda: anchor.at.gradient, lambda: space.difference(state.previous))
    walk = state.walk.renew(fresh, length, warm)
    if space.smooth:
        seen, slope = Gradient(news, metric.apply(news)), None
    else:
        estimate = walk.estimate.plain + news
        mapping = space.slope(start, estimate)
        free = (mapping != 0) | (estimate == 0)
        both = jnp.where(free, jnp.stack([news, mapping]), 0)
        seen, slope = map(Gradient, (news, mapping), jax.vmap(metric.apply)(both) * free)
    walk, lost = walk.advance(seen, slope, length)
    lost &= ~fresh

    # Where walks have failed or cannot be afforded, an epoch is one step of L-BFGS.
    short = oracle.epoch_length < 2 * _SHORTEST_WALK
    plain = fresh & ((anchor.plain_steps >= 1) | (short & ~warm))
    rate = jnp.where(plain, jnp.minimum(1, ratio(anchor.radius, walk.slope)), walk.rate)
    move = -rate * walk.momentum.image
    if not space.smooth:
        # Momentum lengthens a step up to tenfold, and a kink must catch that too.
        steps = jnp.where(plain, 1, 10) * rate * metric.boost * metric.scale
        target = start + jnp.where(free, move, 0)
        move = space.land(target, mapping - estimate, steps * metric.units**2) - start
    target = jnp.where(lost, space.point, start + move)
    return target, plain | lost | (walk.steps >= length), walk


def _is_surveying(state: AutoSpiderState) -> jax.Array:
    return jnp.array(False) if state.survey is None else state.survey.active


def _when(flag: jax.Array, changed: Callable[[], Any], unchanged: Any) -> Any:
    """Rare work, which under `vmap` is done only if some lane needs it."""

    def in_own_lanes() -> Any:
        own = own_lane(flag)
        # A leaf that is handed back as it came is not copied through the branch.
        return jax.tree.map(
            lambda new, old: old if new is old else jnp.where(own, new, old),
            changed(),
            unchanged,
        )

    return cond(any_lane(flag), in_own_lanes, lambda: unchanged)
