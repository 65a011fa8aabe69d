"""Passes that the peers take."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import adaspider_jax as asj
from benchmarks.harness.peers import in_either_precision, mean_loss, scipy_lbfgs

RTOL = 1e-4
BUDGET = 2000
GRID_BUDGET_AT_A_MILLION = 30
SEEDS = range(5)
TUNED = {"SpiderBoost": asj.spiderboost, "SVRG": asj.svrg, "Adam": optax.adam}


def lbfgs(problem):
    """SciPy's L-BFGS in float64, with no stopping rule but the tolerance."""
    norms = []

    def count(grad):
        norms.append(np.linalg.norm(grad))
        if norms[-1] <= RTOL * norms[0] or len(norms) >= BUDGET:
            raise StopIteration

    solver = scipy_lbfgs(mean_loss(problem.loss), count)
    run, *_ = in_either_precision(solver, (problem.start, problem.data), [])
    with contextlib.suppress(StopIteration):
        run((True, BUDGET))
    return len(norms) if norms[-1] <= RTOL * norms[0] else np.inf


@functools.partial(jax.jit, static_argnums=0)
def _run(name, objective, start, rate, seed, cap):
    """Passes to the tolerance (infinite beyond `cap`), and the least relative norm."""
    optimizer = TUNED[name](rate)

    def check(carry):
        params, state, epoch, passes, least, first, _ = carry
        norm = jnp.linalg.norm(objective.grad(params))
        first = jnp.where(epoch == 0, norm, first)
        key = jax.random.fold_in(jax.random.key(seed), epoch)
        params, state, info = asj.run_epoch(optimizer, objective, params, state, key)
        # A method that resets shares the full gradient of the check.
        cost = jnp.where(norm <= RTOL * first, 1, info.passes + (name == "Adam"))
        relative = norm / first
        return (
            params,
            state,
            epoch + 1,
            passes + cost,
            jnp.fmin(least, relative),
            first,
            relative,
        )

    def goes_on(carry):
        return (carry[-1] > RTOL) & (carry[-1] < 1e6) & (carry[3] < cap)

    carry = (start, optimizer.init(start), 0, 0.0, 1.0, 1.0, 1.0)
    _, _, _, passes, least, _, _ = jax.lax.while_loop(goes_on, check, carry)
    return jnp.where(least <= RTOL, passes, jnp.inf), least


def _stiffness(objective, start):
    """The largest curvature at the start, by power iteration."""
    product = jax.jit(lambda f, v: jax.jvp(f.grad, (start,), (v,))[1])
    vector = np.random.default_rng(0).normal(size=start.shape).astype(np.float32)
    for _ in range(8):
        vector = product(objective, vector / np.linalg.norm(vector))
    return float(np.linalg.norm(vector))


def tuned(problem, cap):
    """Each tuned peer's median passes at its best step, or infinity beyond `cap`.

    The grid halves the step from far too long, on one seed, until three in a row do
    no better.
    """
    objective, start = asj.FiniteSum(problem.loss, problem.data), jnp.asarray(problem.start)
    longest = 64 / _stiffness(objective, start)
    results = {}
    for name in TUNED:
        run = functools.partial(_run, name, objective, start)
        best, chosen, worse = (np.inf, 0.1), None, 0
        for rate in (4.0 if name == "Adam" else longest) * 0.5 ** np.arange(18):
            score = tuple(map(float, run(float(rate), 0, float(min(cap, best[0])))))
            if score < best:
                best, chosen, worse = score, float(rate), 0
            elif chosen and (worse := worse + 1) == 3:
                break
        results[name] = np.inf
        if np.isfinite(best[0]):
            results[name] = float(np.median([run(chosen, s, 2.0 * cap)[0] for s in SEEDS]))
    return results


def all_peers(problem):
    """Only the best peer matters, so the tuned ones get no more passes than L-BFGS."""
    passes = lbfgs(problem)
    cap = min(passes, BUDGET if problem.size < 10**6 else GRID_BUDGET_AT_A_MILLION)
    return {"L-BFGS": passes, "cap": cap, **tuned(problem, cap)}
