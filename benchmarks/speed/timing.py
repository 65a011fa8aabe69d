"""Clocks."""

import multiprocessing
import statistics
import time

# BLAS and OpenMP threads spin after their work, on cores that the next run needs.
REST = 0.1


def timed(function, *args):
    """The seconds that a call took, and its result."""
    began = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - began, result


def alternate(calls, repeats):
    """The median seconds of each of `calls`, which take turns `repeats[name]` times."""
    samples = {name: [] for name in calls}
    for repeat in range(max(repeats.values(), default=0)):
        for name, call in calls.items():
            if repeat < repeats[name]:
                time.sleep(REST)
                samples[name].append(timed(call)[0])
    return {name: statistics.median(times) for name, times in samples.items() if times}


def repeats_for(seconds):
    """Short runs are the noisiest, and the cheapest to repeat."""
    return 15 if seconds < 0.2 else 5 if seconds < 1 else 3 if seconds < 4 else 1


def compare(calls):
    """The median seconds of each of `calls`, once compiled, until its result is ready."""
    import jax  # The processes of the linear solvers import this module, and not JAX.

    ready = {
        name: lambda call=call: jax.block_until_ready(call())
        for name, call in calls.items()
    }
    for call in ready.values():
        call()
    slowest = max(timed(call)[0] for call in ready.values())
    return alternate(ready, dict.fromkeys(ready, repeats_for(slowest)))


def new_process(*initializer):
    """A pool of one fresh interpreter, which is killed when its `with` block ends."""
    return multiprocessing.get_context("spawn").Pool(1, *initializer)


def in_new_process(function, *args):
    with new_process() as pool:
        return pool.apply(function, args)
