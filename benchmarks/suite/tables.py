"""The figures as Markdown."""

import numpy as np

from benchmarks.harness import problems
from benchmarks.harness.tables import number, table
from benchmarks.suite import peers


def report(names, theirs, mine):
    passes, robustness, ratios = [], [], {}
    for name in names:
        (n, d), row = mine[name]["shape"], mine[name]
        label = name + (" †" if name in problems.HELD_OUT else "")
        median, rivals = np.median(row["seeds"]), [theirs[name]["L-BFGS"]]
        rivals += [theirs[name][peer] for peer in peers.TUNED]
        # A peer that was cut short is taken to finish just then, which favours it.
        best = min(*rivals, theirs[name]["cap"]) if np.isfinite(min(rivals)) else np.nan
        figures = [f"{median:.0f} ({max(row['seeds']):.0f})", *map(number, rivals)]
        passes.append([label, f"{n:,}", f"{d:,}", *figures, number(median / best, 2)])
        if n >= 1000 and np.isfinite(rivals[0]):
            ratios[name] = (median / rivals[0], median / best)
        changed = np.array(list(row["changed"].values())) / median
        own = row["own units"] and row["own units"] / median
        robustness.append(
            [
                label,
                f"{changed.min():.2f} to {changed.max():.2f}",
                "never" if own == np.inf else number(own, 1),
                *(
                    number(cost) + ("" if status == "CONVERGED" else f" {status}")
                    for status, cost in (row["default"], row["again"])
                ),
                *([f"{max(gap, 0):.0e}" for gap in row.get("gap", ())] or "––"),
            ]
        )
    rivals = ["L-BFGS", *peers.TUNED]
    table(["problem", "n", "parameters", "default", *rivals, "÷ best peer"], passes)
    changes, stop = ["scaled", "own units"], ["default", "restart", "gap", "loss"]
    table(["problem", *changes, *stop], robustness)
    for label, group in (("All", names), ("Held out", problems.HELD_OUT)):
        if chosen := [ratios[name] for name in group if name in ratios]:
            to_lbfgs, to_best = np.exp(np.log(chosen).mean(axis=0))
            print(
                f"{label}, {len(chosen)} with n ≥ 1,000: {to_lbfgs:.2f} × L-BFGS, "
                f"{to_best:.2f} × the best peer, at worst {np.max(chosen):.2f} ×."
            )
