"""Times `minimize` beside its peers, and prints the targets with what was measured.

    python -m benchmarks.speed --data DIR --out DIR

Run it on an idle machine. Every solver gets the same dense rows and cores, and the
least work that brings the gradient norm to 1e-4 of the first, judged in float64.

Results are written to --out as they come, in a folder for each version of Python, and
the tables show all that it holds. The peers' settings, and which of them are out of
the race, are shared between versions: delete the calibration folder to tune again.
"""

import argparse
import sys
import time
from pathlib import Path

import jax

from benchmarks.speed import (
    breakdown,
    epochs,
    figure,
    first_call,
    problems,
    report,
    scaling,
)
from benchmarks.speed.race import race
from benchmarks.speed.store import Store

ON_EACH_PROBLEM = ["race", "first", "epoch", "single", "overhead", "breakdown", "held"]
PARTS = [*ON_EACH_PROBLEM, "small", "scaling"]


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data", type=Path, required=True, help="the folder of a9a.bz2 and w8a.bz2")
    add("--out", type=Path, required=True, help="the folder for results")
    add("--parts", nargs="*", choices=PARTS, default=PARTS, help="none: only print")
    add("--problems", nargs="+", choices=problems.NAMES, default=problems.NAMES)
    add("--limit", type=float, default=120, help="the most seconds for a run of a peer")
    add("--quick", action="store_true", help="try the command on 1,000 rows")
    return parser.parse_args()


def measure(name, options, results, calibration):
    parts = options.parts
    problem = problems.load(name, options.data, 1000 if options.quick else None)
    first = "first" in parts and name in problems.LARGEST
    if "race" in parts or (first and name not in results["race"]):
        results["race"][name] = race(problem, calibration, options.limit)
    if first:
        results["first"][name] = first_call.large(problem, results["race"][name])
    if "epoch" in parts:
        results["epoch"][name] = epochs.against_gradient(problem)
    if "single" in parts and name not in problems.LARGEST:
        results["single"][name] = epochs.against_numba(problem)
    if "overhead" in parts:
        for method in "adaspider", "autospider":
            results["overhead"][f"{name}, {method}"] = epochs.against_bare(problem, method)
    if "breakdown" in parts:
        results["breakdown"][name] = breakdown.parts(problem)
    if "held" in parts and name == "million":
        results["held"][name] = breakdown.containers(problem)


def main():
    options, began = parse(), time.perf_counter()
    out = options.out / "quick" if options.quick else options.out
    folder, shared = out / "python{}.{}".format(*sys.version_info), out / "calibration"
    for path in folder, shared:
        path.mkdir(parents=True, exist_ok=True)
    results = {part: Store(folder / f"{part}.json") for part in PARTS}

    def announce(what):
        print(f"[{time.perf_counter() - began:.0f} s] {what}", file=sys.stderr)

    if "small" in options.parts:
        announce("500 rows")
        problem = problems.load("a9a-l2", options.data, 500)
        results["small"]["a9a-l2"] = first_call.small(problem, 1 if options.quick else 3)
    if "scaling" in options.parts:
        announce("scaling")
        for name, size in scaling.measure(1000 if options.quick else 100_000).items():
            results["scaling"][name] = size
    for name in options.problems if set(options.parts) & set(ON_EACH_PROBLEM) else []:
        announce(name)
        measure(name, options, results, Store(shared / f"{name}.json"))
        jax.clear_caches()  # Compiled functions keep their problem's data alive.
    announce("done")
    report.show(results)
    if results["race"]:
        figure.draw(results["race"], folder / "speed.png")


if __name__ == "__main__":
    main()
