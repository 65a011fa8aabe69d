"""The default call on a file in the page cache, against the same rows in memory."""

import functools
import tempfile
from pathlib import Path

import numpy as np

import adaspider_jax as asj
from benchmarks import large_data
from benchmarks.harness.timing import Race, compare, report


def measure(kind, rows):
    with tempfile.TemporaryDirectory() as folder:
        large_data.write(kind, folder, rows)
        stored = tuple(large_data.open_array(kind, Path(folder, name)) for name in "xy")
        fit = functools.partial(
            asj.minimize, large_data.loss, np.zeros(large_data.FEATURES)
        )
        loaded = tuple(np.array(x[:]) for x in stored)
        times = compare(
            {
                "file": lambda: fit(stored, progress=False).params,
                "memory": lambda: fit(loaded, progress=False).params,
                "read": lambda: [
                    x[i : i + 2**15].shape for x in stored for i in range(0, rows, 2**15)
                ],
            }
        )
    if kind == "memmap":
        return Race(kind, times["file"], "in memory", times["memory"])
    return Race(
        kind, times["file"], "in memory, and six reads", times["memory"] + 6 * times["read"]
    )


def main(options):
    report([measure(kind, options.rows[0]) for kind in large_data.FORMATS])
