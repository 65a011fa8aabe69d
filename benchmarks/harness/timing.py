"""Clocks, and races between the library and its peers at equal accuracy."""

import functools
import multiprocessing
import statistics
import sys
import time
from typing import NamedTuple

import jax
import numpy as np

from benchmarks.harness.tables import duration, geometric_mean, table

# BLAS and OpenMP threads spin after their work, on cores that the next run needs.
REST = 0.05
# A peer's tolerances, from the loosest.
TOLERANCES = [10 ** (-k / 2) for k in range(2, 25)]
_STRIDE = 3


def timed(call):
    """The seconds until a call's result is ready, and that result."""
    began = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - began, result


def compare(calls):
    """The median seconds of each of `calls`, which are compiled and then take turns."""
    repeats, samples = {}, {name: [] for name in calls}
    for name, call in calls.items():
        seconds = timed(call)[0]
        repeats[name] = (
            9 if seconds < 0.3 else 5 if seconds < 1 else 3 if seconds < 9 else 1
        )
    for repeat in range(max(repeats.values())):
        for name, call in calls.items():
            if repeat < repeats[name]:
                time.sleep(REST)
                samples[name].append(timed(call)[0])
    return {name: statistics.median(times) for name, times in samples.items()}


def loosest(run, ladders, is_accurate, limit):
    """`run` at the first setting that is accurate, and whether there was one.

    Each ladder of settings is climbed in strides, and left once a compiled run takes over
    `limit` seconds or the answer stops changing.
    """
    for settings in ladders:
        calls, before = [functools.partial(run, setting) for setting in settings], None
        for index in [*range(0, len(calls) - 1, _STRIDE), len(calls) - 1]:
            seconds, answer = timed(calls[index])
            if is_accurate(answer):
                skipped = calls[max(0, index - _STRIDE + 1) : index]
                return next((x for x in skipped if is_accurate(x())), calls[index]), True
            if index and (seconds > limit or np.array_equal(before, answer)):
                break
            before = answer
    return calls[index], False


class Race(NamedTuple):
    """Our seconds, and those of the fastest peer. One that was `cut` short needs more."""

    name: str
    ours: float
    peer: str
    theirs: float
    cut: bool = False

    @property
    def ratio(self):
        return self.ours / self.theirs


def race(name, ours, peers, is_accurate):
    """Times `ours` beside `peers`, each of which is a function and ladders of settings.

    A peer that never gets accurate counts only if none does.
    """
    timed(ours)
    seconds, answer = timed(ours)
    if not is_accurate(answer):
        name += " (ours is not accurate)"
    limit, found = max(3.5 * seconds, 1), {}
    for peer, (run, *ladders) in peers.items():
        call, accurate = found[peer] = loosest(run, ladders, is_accurate, limit)
        if accurate and len(peers) > 1:
            limit = min(limit, max(timed(call)[0], 0.3))
    reached = {peer: call for peer, (call, accurate) in found.items() if accurate}
    calls = reached or {peer: call for peer, (call, _) in found.items()}
    times = compare({None: ours} | calls)
    best = min(calls, key=times.get)
    print(name, {k or "ours": duration(v) for k, v in times.items()}, file=sys.stderr)
    return Race(name, times[None], best, times[best], not reached)


def against(name, ours, peer, theirs):
    """Times two calls that need no judge."""
    times = compare({"ours": ours, "theirs": theirs})
    return Race(name, times["ours"], peer, times["theirs"])


def report(races, mean=False):
    rows = [
        [
            x.name,
            duration(x.ours),
            x.peer,
            "over " * x.cut + duration(x.theirs),
            "≤ " * x.cut + f"{x.ratio:.3g} ×",
        ]
        for x in races
    ]
    if mean:
        ratio = geometric_mean([x.ratio for x in races])
        rows.append(["geometric mean", "", "", "", f"{ratio:.3g} ×"])
    table(["work", "ours", "peer", "its time", "ratio"], rows)


def in_new_process(function, *args):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)
