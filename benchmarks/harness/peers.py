"""The peers that take any JAX loss. Each maps a setting to an answer."""

import functools

import jax
import numpy as np
import optax
import optimistix
import scipy.optimize
from threadpoolctl import ThreadpoolController

from benchmarks.harness.timing import TOLERANCES

# Iterations that grow by a sixth, so that the least that is enough is not missed by much.
ITERATIONS = np.unique(np.geomspace(3, 4000, 48).astype(int)).tolist()


def mean_loss(loss):
    """The objective of a loss for one example, as a function of the parameters and data."""
    return lambda params, data: jax.vmap(loss, (None, 0))(params, data).mean()


def in_either_precision(run, inputs, settings, narrow_settings=None):
    """`run(*inputs, setting)` in float32 if that is accurate enough, or else in float64."""

    @functools.cache
    def placed(x64):
        def place(x):
            return jax.device_put(x.astype(float) if x64 and x.dtype.kind == "f" else x)

        return jax.tree.map(lambda x: place(np.asarray(x)), inputs)

    def call(setting):
        with jax.enable_x64(setting[0]):
            return jax.device_get(run(*placed(setting[0]), setting[1]))

    narrow = [(False, setting) for setting in narrow_settings or settings]
    return call, narrow, [(True, setting) for setting in settings]


def optax_lbfgs(objective):
    """A compiled loop of so many iterations."""
    optimizer = optax.lbfgs()

    @jax.jit
    def run(start, data, iterations):
        def fun(params):
            return objective(params, data)

        def iterate(_, carry):
            params, state = carry
            value, grad = optax.value_and_grad_from_state(fun)(params, state=state)
            updates, state = optimizer.update(
                grad, state, params, value=value, grad=grad, value_fn=fun
            )
            return optax.apply_updates(params, updates), state

        return jax.lax.fori_loop(0, iterations, iterate, (start, optimizer.init(start)))[0]

    return run


def optimistix_solver(objective, solver, max_steps=4000):
    """A compiled solve to some tolerance."""

    @jax.jit
    def run(start, data, tolerance):
        method = solver(rtol=tolerance, atol=tolerance)
        options = {"max_steps": max_steps, "throw": False}
        return optimistix.minimise(objective, method, start, data, **options).value

    return run


def scipy_lbfgs(objective, callback=None):
    """So many iterations, on a jitted gradient, each of which any `callback` is shown."""
    threads, value_and_grad = ThreadpoolController(), jax.jit(jax.value_and_grad(objective))

    def run(start, data, iterations):
        def fun(w):
            value, grad = value_and_grad(w.astype(start.dtype), data)
            if callback:
                callback(grad)
            return float(value), np.asarray(grad, np.float64)

        options = {"maxiter": iterations, "maxfun": 10**9, "ftol": 0, "gtol": 0}
        # With more threads, SciPy's BLAS spins on the cores that the gradient needs.
        with threads.limit(limits=1):
            return scipy.optimize.minimize(
                fun, np.asarray(start, float), jac=True, method="L-BFGS-B", options=options
            ).x

    return run


def for_any_loss(problem):
    """Each peer, with its ladders of settings, for a problem with one vector."""
    objective, inputs = mean_loss(problem.loss), (problem.start, problem.data)
    peers = {
        "optax.lbfgs": (optax_lbfgs(objective), ITERATIONS),
        "Optimistix's L-BFGS": (optimistix_solver(objective, optimistix.LBFGS), TOLERANCES),
        "SciPy's L-BFGS": (scipy_lbfgs(objective), ITERATIONS),
    }
    if len(problem.start) <= 1024:
        peers["Optimistix's BFGS"] = (
            optimistix_solver(objective, optimistix.BFGS),
            TOLERANCES,
        )
    return {
        name: in_either_precision(run, inputs, settings)
        for name, (run, settings) in peers.items()
    }
