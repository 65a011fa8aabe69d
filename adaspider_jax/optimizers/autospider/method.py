"""autospider: the parts, joined into one transformation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from adaspider_jax._control_flow import cond, when
from adaspider_jax._trees import PyTree, ratio, wide_dtype
from adaspider_jax.estimators.contract import from_oracle, without_derivative
from adaspider_jax.estimators.ledger import Ledger, Safeguarded
from adaspider_jax.optimizers.autospider.flat_oracle import FlatOracle
from adaspider_jax.optimizers.autospider.hessian_sample import MAX_DENSE, HessianSample
from adaspider_jax.optimizers.autospider.inner_loop import Gradient, InnerLoop
from adaspider_jax.optimizers.autospider.preconditioner import MAX_BOOST, Preconditioner
from adaspider_jax.optimizers.autospider.snapshot import Snapshot, review
from adaspider_jax.optimizers.named import named
from adaspider_jax.problem.oracle import Oracle
from adaspider_jax.steps.rule import Proximal

# An inner loop shorter than this cannot measure its own noise.
_SHORTEST_INNER_LOOP = 4
# A sample of the Hessian is worth its cost once an epoch leaves this part of the gradient.
_SLOW = 0.3


class AutoSpiderState(NamedTuple):
    """The state of each part, and the last point that `update` was given."""

    ledger: Ledger
    previous: jax.Array
    snapshot: Snapshot
    preconditioner: Preconditioner
    sample: HessianSample
    inner: InnerLoop
    proximal: Proximal = Proximal(())
    safeguarded: Safeguarded = Safeguarded()


@named
def autospider() -> optax.GradientTransformationExtraArgs:
    """A variance-reduced quasi-Newton method that measures all that it needs.

    With P an inverse curvature, each epoch runs an inner loop from an exact gradient:

        v[t]   = g(x[t]) - g(x[t-1]) + v[t-1]
        m[t]   = 0.9 · m[t-1] + v[t]
        x[t+1] = x[t] - η[t] · P · m[t]

    η follows the measured curvature and noise, and the inner loop ends when noise drowns v.
    P is L-BFGS's matrix, from the exact gradients alone. Beneath it lie the
    parameters' units, and for up to 128 of them an inverse Hessian, from the exact
    Hessians of a few mini-batches. An epoch that ends higher, or at NaN, is undone.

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
    return AutoSpiderState(
        ledger=Ledger.start(),
        previous=jnp.zeros(size, dtype),
        snapshot=Snapshot.unset(size, dtype),
        preconditioner=Preconditioner.identity(size, dtype, dense=size <= MAX_DENSE),
        sample=HessianSample.idle(size, dtype),
        inner=InnerLoop.at_rest(size, dtype),
    )


def _update(
    state: AutoSpiderState, params: PyTree, oracle: Oracle
) -> tuple[PyTree, AutoSpiderState]:
    flat, ledger = FlatOracle(params, oracle), state.ledger
    if not flat.point.size:
        return params, state._replace(ledger=ledger._replace(due=jnp.array(False)))
    dense = flat.smooth and 4 * flat.point.size <= oracle.size
    # `init` cannot know n, so it makes room for a matrix that may never be used.
    spare, preconditioner = state.preconditioner.dense, state.preconditioner
    state = state._replace(
        preconditioner=preconditioner if dense else preconditioner._replace(dense=None)
    )

    due, sampling = ledger.due, state.sample.active
    full = without_derivative(oracle.full_if(due))
    state = when(due, lambda: _review(state, flat, full), state)
    state = when(sampling, lambda: _sample(state, flat, oracle), state)
    target, done, inner = _step(state, flat, oracle, fresh=due | sampling)

    stays = state.sample.active
    extra = jnp.where(sampling, jnp.uint32(2), ~due)
    return flat.unflatten(jnp.where(stays, 0, target - flat.point)), state._replace(
        ledger=ledger._replace(
            due=done & ~stays, batches=ledger.batches + extra, fulls=ledger.fulls + due
        ),
        previous=flat.point,
        preconditioner=state.preconditioner
        if dense
        else state.preconditioner._replace(dense=spare),
        inner=inner,
    )


def _review(state: AutoSpiderState, flat: FlatOracle, full: Any) -> AutoSpiderState:
    """Takes in an exact gradient."""
    before, preconditioner = state.snapshot, state.preconditioner
    # A warm inner loop has found the scale, in case it leaves no pair to tell.
    found = jnp.where(before.warm, jnp.maximum(state.inner.rate, 1), 1)
    preconditioner = preconditioner._replace(
        boost=jnp.minimum(preconditioner.boost * found, MAX_BOOST)
    )
    snapshot, preconditioner, left = review(
        before, preconditioner, flat.checked(*full), flat.eps
    )
    sample = state.sample.after_epoch(left > _SLOW)
    return state._replace(snapshot=snapshot, preconditioner=preconditioner, sample=sample)


def _sample(state: AutoSpiderState, flat: FlatOracle, oracle: Oracle) -> AutoSpiderState:
    """Spends a mini-batch on its Hessian, and stays at the snapshot."""
    preconditioner = state.preconditioner
    sample = state.sample.add(flat, preconditioner, state.ledger.batches)
    sample, preconditioner = when(
        sample.is_complete(oracle.size, oracle.batch_size),
        lambda: sample.conclude(preconditioner, oracle.batch_size),
        (sample, preconditioner),
    )
    return state._replace(sample=sample, preconditioner=preconditioner)


def _step(
    state: AutoSpiderState, flat: FlatOracle, oracle: Oracle, fresh: jax.Array
) -> tuple[jax.Array, jax.Array, InnerLoop]:
    """The next point, whether the epoch ends there, and the inner loop that led to it."""
    snapshot, preconditioner = state.snapshot, state.preconditioner
    length = max(oracle.epoch_length // 2, _SHORTEST_INNER_LOOP)
    warm = snapshot.warm

    start = jnp.where(fresh, snapshot.at.point, flat.point)
    difference = cond(
        fresh, lambda: snapshot.at.gradient, lambda: flat.difference(state.previous)
    )
    inner = state.inner.renew(fresh, length, warm)
    if flat.smooth:
        seen, descent = Gradient(difference, preconditioner.apply(difference)), None
    else:
        estimate = inner.estimate.plain + difference
        mapping = flat.gradient_mapping(start, estimate)
        free = (mapping != 0) | (estimate == 0)
        both = jnp.where(free, jnp.stack([difference, mapping]), 0)
        seen, descent = map(
            Gradient, (difference, mapping), jax.vmap(preconditioner.apply)(both) * free
        )
    inner, lost = inner.advance(seen, descent, length)
    lost &= ~fresh

    # Where inner loops have failed or cannot be afforded, an epoch is one step of L-BFGS.
    short = oracle.epoch_length < 2 * _SHORTEST_INNER_LOOP
    plain = fresh & ((snapshot.plain_steps >= 1) | (short & ~warm))
    rate = jnp.where(
        plain, jnp.minimum(1, ratio(snapshot.trust_radius, inner.steepness)), inner.rate
    )
    move = -rate * inner.momentum.image
    if not flat.smooth:
        # Momentum lengthens a step up to tenfold, and a kink must catch that too.
        steps = jnp.where(plain, 1, 10) * rate * preconditioner.boost * preconditioner.scale
        target = start + jnp.where(free, move, 0)
        move = (
            flat.land(target, mapping - estimate, steps * preconditioner.scaling**2) - start
        )
    target = jnp.where(lost, flat.point, start + move)
    return target, plain | lost | (inner.steps >= length), inner
