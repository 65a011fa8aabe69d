"""Where the time of an epoch and of a call goes, and what the data's container adds."""

import functools

import jax
import jax.numpy as jnp
import pandas as pd

import adaspider_jax as asj
from benchmarks.speed.ours import minimize
from benchmarks.speed.problems import RTOL
from benchmarks.speed.timing import compare


@functools.partial(jax.jit, static_argnums=1)
def _gather(total, batch_size):
    """Fetches an epoch's mini-batches, and does nothing with them."""

    def fetch(_, step):
        return total.sample(jnp.zeros(()), 0, batch_size, step).batch, None

    total = total.replace(loss=asj.FiniteSum(lambda x, _: x, [0.0]).loss)
    steps = jnp.arange(-(-total.size // batch_size))
    return jax.lax.scan(fetch, fetch(None, 0)[0], steps)[0]


def parts(problem):
    """Seconds for each part alone."""
    total, start = asj.FiniteSum(problem.loss, problem.data), problem.start
    optimizer = asj.adaspider()
    epoch = jax.jit(functools.partial(asj.run_epoch, optimizer))
    plain, in_blocks = jax.jit(jax.grad(problem.objective)), jax.jit(asj.FiniteSum.grad)
    state = optimizer.init(start)
    return compare(
        {
            "a plain gradient": lambda: plain(start, problem.data),
            "the same in blocks": lambda: in_blocks(total, start),
            "an epoch's gathers": lambda: _gather(total, problem.batch_size),
            "a whole epoch": lambda: epoch(total, start, state, 0),
            "minimize to its first check": lambda: minimize(problem, rtol=2).params,
        }
    )


def containers(problem):
    """Seconds for `minimize` with the same rows held in each way."""
    wide = problem.x.astype(float)
    held = {
        "JAX arrays": problem.data,
        "NumPy float32": (problem.x, problem.y),
        "NumPy float64": (wide, problem.y),
        "pandas float64": (pd.DataFrame(wide), problem.y),
    }

    def run(data):
        return asj.minimize(
            problem.loss, problem.start, data, rtol=RTOL, progress=False
        ).params

    return compare({name: functools.partial(run, data) for name, data in held.items()})
