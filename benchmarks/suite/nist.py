"""Prints the digits reached on NIST's nonlinear regressions, from both starts of each.

The files are NIST's Statistical Reference Datasets. Each states its model, two starts and
the certified parameters. The peer is SciPy's Levenberg-Marquardt with its defaults.
"""

import argparse
import re
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.numpy import arctan, cos, exp, pi, sin

import adaspider_jax as asj
from benchmarks.harness.tables import table


def _rational(b, x):
    split = len(b) // 2 + 1
    return jnp.polyval(b[:split][::-1], x) / (1 + x * jnp.polyval(b[split:][::-1], x))


def _gauss(b, x):
    peaks = (b[i] * exp(-((x - b[i + 1]) ** 2) / b[i + 2] ** 2) for i in (2, 5))
    return b[0] * exp(-b[1] * x) + sum(peaks)


def _enso(b, x):
    waves = ((12, b[1], b[2]), b[3:6], b[6:9])
    return b[0] + sum(
        c * cos(2 * pi * x / p) + s * sin(2 * pi * x / p) for p, c, s in waves
    )


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD Misra1a": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Chwirut1 Chwirut2": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-(((x - b[2]) / b[1]) ** 2) / 2),
    "Gauss1 Gauss2 Gauss3": _gauss,
    "Hahn1 Kirby2 Thurber": _rational,
    "Lanczos1 Lanczos2 Lanczos3": lambda b, x: b[::2] @ exp(-b[1::2] * x),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1:3] @ exp(-x * b[3:]),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[0] * exp(-b[2] * x[1]),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
}
MODEL_OF = {name: model for names, model in MODELS.items() for name in names.split()}
# Every third by name was set aside until the design was frozen.
HELD_OUT = sorted(MODEL_OF)[2::3]


def load(folder, name):
    """The two starts, the certified parameters, and the data."""
    text = (Path(folder) / f"{name}.dat").read_text()
    figures = np.array(re.findall(r"b\d+ += +(\S+) +(\S+) +(\S+) +\S+ *\n", text), float)
    rows = np.loadtxt(text.rsplit("Data:", 1)[1].splitlines()[1:])
    y = np.log(rows[:, 0]) if name == "Nelson" else rows[:, 0]
    return figures.T[:2], figures.T[2], (rows[:, 1:].squeeze(), y)


def digits(found, certified):
    """The least number of leading digits that agree, up to the 11 that are certified."""
    return float(np.clip(-np.log10(np.abs(found / certified - 1).max() + 1e-99), 0, 11))


def ours(name, start, data):
    model = MODEL_OF[name]
    return asj.minimize(lambda b, row: (model(b, row[0]) - row[1]) ** 2, start, data)


@jax.enable_x64(True)
def levenberg_marquardt(name, start, data):
    residuals = jax.jit(lambda b: jax.vmap(MODEL_OF[name], (None, 0))(b, data[0]) - data[1])
    return scipy.optimize.least_squares(residuals, start, method="lm").x


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the folder of NIST's files")
    folder = parser.parse_args().data
    warnings.simplefilter("ignore")
    rows, solved = [], {False: [], True: []}
    for name in sorted(MODEL_OF):
        starts, certified, data = load(folder, name)
        for number, start in enumerate(starts, 1):
            result = ours(name, start, data)
            mine = digits(result.params, certified)
            theirs = digits(levenberg_marquardt(name, start, data), certified)
            solved[name in HELD_OUT].append([result.converged and mine >= 4, theirs >= 4])
            label = f"{name}, {number}" + " †" * (name in HELD_OUT)
            figures = (f"{result.passes:.0f}", f"{mine:.1f}", f"{theirs:.1f}")
            rows.append([label, result.status.name, *figures])
    table(["start", "status", "passes", "digits", "Levenberg-Marquardt"], rows)
    for held_out, flags in solved.items():
        mine, theirs = np.sum(flags, axis=0)
        group = "set aside" if held_out else "others"
        print(f"Of the {len(flags)} {group}, {mine} reach four digits. The peer: {theirs}.")


if __name__ == "__main__":
    main()
