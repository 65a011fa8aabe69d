"""A run as named lists of arrays, and back from every format that was ever released."""

from typing import Any

import jax
import numpy as np

from adaspider_jax._trees import PyTree, plain_array, to_host
from adaspider_jax.curvature.objective import Point
from adaspider_jax.runtime.checkpoints.store import FORMAT, Contents
from adaspider_jax.runtime.ongoing import Ongoing
from adaspider_jax.runtime.precisions import Precisions
from adaspider_jax.runtime.result import Record
from adaspider_jax.solver.run import Run

_FIGURES = ("passes", "seconds", "loss", "grad_norm")
_FLAGS = ("examples", "wide", "moved")


def encode(state: Ongoing, start: PyTree, call: Any) -> Contents:
    """A run in the newest format, with its `start` and the description of its `call`."""
    records = state.records
    groups = {
        "start": start,
        **state.run._asdict(),
        "iterate": state.iterate,
        "history": np.array([[getattr(r, name) for name in _FIGURES] for r in records]),
        "aux": jax.tree.map(lambda *xs: np.stack(xs), *(r.aux for r in records)),
    }
    arrays = {k: [plain_array(x) for x in jax.tree.leaves(v)] for k, v in groups.items()}
    flags = {name: getattr(state, name) for name in _FLAGS}
    return Contents({"call": call, **flags}, arrays, FORMAT)


def decode(
    contents: Contents, precisions: Precisions, aux: PyTree, restarts: bool
) -> Ongoing:
    """The run in `contents`, for a loss whose auxiliary output is structured as `aux`.

    `restarts` says that the optimizer is, or contains, `autospider`.
    """
    if contents.format == 1:
        contents = _from_format_1(contents, precisions, aux, restarts)
    notes, arrays, _ = contents
    records = [
        Record._make([*figures, like(aux, [x[i] for x in arrays["aux"]])])
        for i, figures in enumerate(arrays["history"][0].tolist())
    ]
    zeros = np.zeros(1)
    model = _blank(Point(zeros, zeros, zeros, zeros, zeros, aux), precisions)
    run = like(model, [x for name in Run._fields for x in arrays[name]])
    state = Ongoing(run, records, **{name: notes[name] for name in _FLAGS})
    if arrays["iterate"]:
        stepper = precisions.stepper(state.wide)
        state.iterate = stepper.adopt(like(stepper.outline(), arrays["iterate"]))
    return state


def _blank(point: Point, precisions: Precisions) -> Run:
    """A run at `point` that has seen no test, and goes on with an epoch."""
    return Run.start(point, np.float64(0), False, precisions.costs.first_stride)


def like(model: PyTree, arrays: list[np.ndarray]) -> PyTree:
    """`arrays` in the structure of `model`."""
    return jax.tree.unflatten(jax.tree.structure(model), arrays)


def _from_format_1(
    contents: Contents, precisions: Precisions, aux: PyTree, restarts: bool
) -> Contents:
    """Format 1 holds each point as parameters, a value, a gradient and `aux`.

    Its stopping test had another memory, which is dropped. autospider had another
    state, and starts afresh from the best point.
    """
    notes, arrays, _ = contents
    count = len(arrays["start"])

    def point(leaves: list[np.ndarray]) -> Point:
        x, gradient = to_host(leaves[:count]), to_host(leaves[count + 1 : 2 * count + 1])
        value = leaves[count].astype(float)
        return precisions.narrow.point(
            x, value, gradient, like(aux, leaves[2 * count + 1 :])
        )

    latest, best = point(arrays["latest"]), point(arrays["best"])
    (history,) = arrays["history"]
    run = _blank(best, precisions)._replace(
        checked=best if restarts else latest,
        latest=latest,
        first_loss=history[0, 2],
        first_norm=history[0, 3],
        checks=np.asarray(len(history)),
        passes=history[-1, 0],
        fresh=np.asarray(restarts),
    )
    iterate = [] if restarts else arrays["params"] + arrays["state"] + arrays["step"]
    groups = {**run._asdict(), "iterate": iterate}
    kept = {name: arrays[name] for name in ("start", "history", "aux")}
    flags = {"wide": False, "moved": notes["moved"] and not restarts}
    converted = {name: jax.tree.leaves(group) for name, group in groups.items()}
    return Contents(notes | flags, kept | converted, 2)
