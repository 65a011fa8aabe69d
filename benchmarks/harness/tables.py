"""Figures as Markdown."""

import numpy as np


def table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()


def number(value, digits=0):
    return f"{value:.{digits}f}" if value is not None and np.isfinite(value) else "–"


def duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def geometric_mean(ratios):
    return float(np.exp(np.log(ratios).mean()))
