"""How the time of a pass, and memory, grow with the rows and the parameters."""

import functools
import statistics
import threading

import psutil

from benchmarks.speed.ours import minimize
from benchmarks.speed.problems import generated
from benchmarks.speed.timing import alternate, in_new_process

FEATURES = 100
_run = functools.partial(minimize, rtol=1e-6, max_passes=12)


def _extra_bytes(problem):
    """How far resident memory rises during a first call, compilation included."""
    _ = problem.data, problem.start
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch():
        while not done.wait(0.002):
            samples.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    _run(problem)
    done.set()
    return max(samples) - samples[0]


def _typical_extra_bytes(problem):
    """The compiler's own peak varies by tens of megabytes between processes."""
    return statistics.median(in_new_process(_extra_bytes, problem) for _ in range(5))


def measure(rows):
    """Figures for `minimize` at a base size, and at ten times its rows or parameters."""
    problems = {
        "base": generated(rows, FEATURES),
        "rows": generated(10 * rows, FEATURES),
        "parameters": generated(rows, 10 * FEATURES),
    }
    calls = {name: functools.partial(_run, problem) for name, problem in problems.items()}
    passes = {name: call().passes for name, call in calls.items()}
    seconds = alternate(calls, dict.fromkeys(calls, 3))
    return {
        name: {
            "shape": problem.x.shape,
            "pass": seconds[name] / passes[name],
            "data": problem.x.nbytes + problem.y.nbytes,
            "extra": None if name == "parameters" else _typical_extra_bytes(problem),
        }
        for name, problem in problems.items()
    }
