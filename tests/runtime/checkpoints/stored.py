"""The runs whose checkpoints are kept in `stored/`, for every later release to open.

Never change a run here, or remake its checkpoint. Add a run, and make its checkpoint:

    python -m tests.runtime.checkpoints.stored NAME
"""

import shutil
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import adaspider_jax as asj
from adaspider_jax.runtime.checkpoints import identity

FOLDER = Path(__file__).parent / "stored"
OPTIMIZERS = {
    "adaspider-format-1": asj.adaspider(),
    "autospider-format-1": asj.autospider(),
    "default-format-1": None,
    "adaspider-format-2": asj.adaspider(),
    "default-format-2": None,
}


def loss(params, example, strength):
    x, y = example
    margin = y * (x @ params["w"] + params["b"])
    penalty = strength * jnp.sum(params["w"] ** 2)
    return jax.nn.softplus(-margin) + penalty, {"accuracy": margin > 0}


def fit(name, **options):
    """The data is made of small whole numbers, so that it is the same everywhere."""
    rows = np.arange(90)
    x = (rows[:, None] * [3, 5, 11] % [7, 13, 17] - [3, 6, 8]) / 4
    y = np.where(x[:, 0] - x[:, 1] + (rows % 5 - 2) > 0, 1.0, -1.0)
    call = {
        "args": (0.0625,),
        "weights": 1 + rows % 3,
        "prox": {"w": asj.prox.l1(0.03125), "b": None},
        "has_aux": True,
        "optimizer": OPTIMIZERS[name],
    }
    start = {"w": np.zeros(3, np.float32), "b": np.float32(0)}
    return asj.minimize(loss, start, (x, y), **{**call, **options})


def make(name):
    """Stops the run early, and marks it as the work of other software."""
    with mock.patch.object(identity, "software", return_value=["stored"]):
        fit(name, checkpoint_dir=FOLDER / name, callback=lambda r, _: r.passes > 3)
    *older, _ = sorted((FOLDER / name).iterdir())
    for path in older:
        shutil.rmtree(path)


if __name__ == "__main__":
    make(sys.argv[1])
