"""Tells whether two calls, perhaps years apart, describe the same run.

Arrays are compared by a hash. Functions have no name or text that lasts, and even
their traces change from one release of JAX to the next, so they are compared by what
they return at fixed test points. Stored checkpoints hold those answers: the points, and
all that is hashed here, are part of the format.
"""

import dataclasses
import hashlib
import importlib.metadata
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adaspider_jax._cache_keys import constants as constants_of
from adaspider_jax._compat import enable_x64
from adaspider_jax._trees import PyTree, plain_array, widen
from adaspider_jax.data import conversion, sparse
from adaspider_jax.data.conversion import loses_digits
from adaspider_jax.data.hosts import Hosts
from adaspider_jax.data.source import Batch
from adaspider_jax.data.table import Table
from adaspider_jax.problem import regularizers
from adaspider_jax.problem.finite_sum import FiniteSum
from adaspider_jax.solver.step import take_step

# Far from the start a small penalty outgrows the rest, and a rare branch is taken.
_DISTANCES = (0.0, 1e-2, 1.0, 1e2, 1e4)
_SAMPLED = 32
_GRADIENT_SCALES = (1e-3, 1.0, 1e4)
_REPLAYED_STEPS = 12
_STEP_COUNTS = np.unique(np.geomspace(1, 2**30, 256).round()).astype(np.int32)
_RTOL = 1e-4


@dataclasses.dataclass(frozen=True)
class Call:
    """All that decides the path of a run.

    Attributes:
        problem: The problem, with cache keys on its functions.
        start: The trained parameters, as they were passed.
        held: The frozen parameters and the loss's arguments.
        optimizer: `None` for the default, which a later release may refine.
    """

    problem: FiniteSum
    data: PyTree
    weights: Any
    start: PyTree
    held: PyTree
    optimizer: optax.GradientTransformation | None
    batch_size: int
    seed: np.ndarray


class Identity:
    """What a checkpoint remembers of its call, as JSON.

    Attributes:
        aux: The shapes of the loss's auxiliary output.
    """

    def __init__(self, call: Call, state: PyTree, hosts: Hosts) -> None:
        self._call, self._hosts = call, hosts
        data = conversion.map_named(_as_csr, call.data, "data")
        self._table = hosts.attempt(
            lambda: Table(_with(sparse.DenseSlices, data), call.weights)
        )
        data = _with(sparse.digests, data)
        self.aux = jax.eval_shape(
            lambda rows: call.problem.loss.mean(call.start, Batch(rows))[1],
            self._table.typed(self._table.example),
        )
        paths = [jax.tree_util.keystr(p) for p, _ in jax.tree.leaves_with_path(call.start)]
        hashes = hosts.share(lambda: _hash_table(Table(data, call.weights)))
        self._facts: dict[str, Any] = {
            "params of another structure, shape or type": [paths, _outline(call.start)],
            "other data": [data for data, _ in hashes],
            "data that differs beyond float32": hosts.share(
                lambda: _hash_lost_digits(data)
            ),
            "other weights": [weights for _, weights in hashes],
            "other args or frozen params": hash_arrays(call.held),
            "a loss with another auxiliary output": _outline(self.aux),
            "another prox": call.problem.prox is not None,
            "another optimizer": [call.optimizer is None, _outline(state)],
            "another batch size": call.batch_size,
            "another seed": call.seed.tolist(),
        }

    def describe(self, start: PyTree) -> dict[str, Any]:
        """The facts, and the answers at test points around `start`."""
        tests = {
            name: {"constants": constants, "answers": answer(0.0)}
            for name, (constants, answer) in self._tests(start).items()
        }
        return {"facts": self._facts, "software": software(), "probes": tests}

    def other_fact(self, stored: dict[str, Any]) -> str | None:
        """The first of the sizes and arrays in which the `stored` call differs."""
        differing = (k for k, fact in stored["facts"].items() if self._facts[k] != fact)
        return next(differing, None)

    def with_own_optimizer(self, stored: dict[str, Any]) -> dict[str, Any]:
        """A description in format 1, whose autospider had another state and other steps.

        If it was the default, or its state has that one's coupling of 12 pairs, it
        becomes this call's optimizer, with its batch size. Any other stays, and is refused.
        """
        was_default, outline = stored["facts"]["another optimizer"]
        is_default, _ = own = self._facts["another optimizer"]
        if was_default != is_default or not (
            was_default or [12, 12] in [x for x, _ in outline]
        ):
            return stored
        answers = self.describe(self._call.start)["probes"]
        return stored | {
            "facts": stored["facts"]
            | {"another optimizer": own, "another batch size": self._call.batch_size},
            "probes": stored["probes"]
            | {k: v for k, v in answers.items() if k == "another optimizer"},
        }

    def other_function(self, stored: dict[str, Any], start: PyTree) -> str | None:
        """The first function in which it differs. The first host's rows decide."""

        def find() -> str | None:
            same_software = stored["software"] == software()
            for name, (constants, answer) in self._tests(start).items():
                then = stored["probes"][name]
                # Test points can miss a threshold, but one software traces it the same way.
                if same_software and constants != then["constants"]:
                    return name
                if not _alike(then["answers"], answer(0.0), answer(8.0)):
                    return name
            return None

        return self._hosts.share(lambda: None if self._hosts.index else find())[0]

    def _tests(self, start: PyTree) -> dict[str, tuple[str, Callable[[float], Any]]]:
        """For each function, a hash of its constants, and its answers.

        The answers are lists of numbers, at points moved by some number of roundings.
        """
        problem, optimizer = self._call.problem, self._call.optimizer
        count, size = min(_SAMPLED, max(4, self._call.batch_size)), self._table.size
        rows, _ = self._table.take((i * size // count for i in range(count)), check=False)

        def around_start(function: Any, *fixed: Any) -> tuple[str, Any]:
            compiled = jax.jit(lambda *args: function(*args))

            def answer(roundings: float) -> list[list[float]]:
                points = (_moved(start, far, roundings) for far in _DISTANCES)
                return [x.tolist() for point in points for x in compiled(*fixed, point)]

            return _hash_constants(lambda x: function(*fixed, x), start), answer

        tests = {"another loss": around_start(_ask_loss, problem.loss, rows)}
        if problem.prox is not None:
            tests["another prox"] = around_start(_ask_prox, problem.prox)
        if optimizer is not None:
            replay = jax.jit(lambda factor: _replay(optimizer, start, factor))
            tests["another optimizer"] = (
                _hash_constants(replay, 1.0),
                lambda roundings: [x.tolist() for x in replay(1 + roundings * 2.0**-23)],
            )
        return tests


def software() -> list[Any]:
    """What decides how a function is traced."""
    names = ("adaspider-jax", "jax", "optax")
    return [*map(importlib.metadata.version, names), jax.default_backend()]


def hash_arrays(tree: PyTree) -> str:
    """A hash of the numbers and arrays in `tree`, as JAX would hold them."""
    hasher = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        if hasattr(type(leaf), "__array__") or isinstance(leaf, int | float | complex):
            array = plain_array(leaf)
            if array.dtype.kind in "fc":
                array = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
            hasher.update(repr(array.shape).encode() + array.tobytes())
    return hasher.hexdigest()


def _as_csr(leaf: Any, name: str) -> Any:
    return sparse.as_csr(leaf, name) if sparse.is_sparse(leaf) else leaf


def _with(stand_in: Callable[[Any], Any], data: PyTree) -> PyTree:
    """`data`, with a `stand_in` for each sparse matrix."""
    return conversion.map_named(
        lambda x, _: stand_in(x) if sparse.is_sparse(x) else x, data, ""
    )


def _hash_table(table: Table) -> tuple[str, str | None]:
    """Hashes of the data and the weights, whatever holds them and however it is read."""
    hashers = [hashlib.sha256(repr(x).encode()) for x in _outline(table.example)]
    weights = hashlib.sha256()
    for span in table.spans(table.read_length):
        for hasher, rows in zip(hashers, jax.tree.leaves(table.rows(*span)), strict=True):
            hasher.update(np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data)
        if table.weighted:
            weights.update(table.weights(*span).tobytes())
    data = hashlib.sha256(b"".join(hasher.digest() for hasher in hashers))
    return data.hexdigest(), weights.hexdigest() if table.weighted else None


@enable_x64(True)
def _hash_lost_digits(data: PyTree) -> list[str]:
    """Hashes of what float32 drops from each array of the data that it changes."""
    if not loses_digits(data):
        return []
    table = Table(data)
    hashers: dict[int, Any] = {}
    for start, stop in table.spans(table.read_length):
        for place, rows in enumerate(jax.tree.leaves(table.rows(start, stop))):
            if rows.dtype == np.float64:
                with np.errstate(all="ignore"):
                    lost = np.nan_to_num(rows - rows.astype(np.float32)).ravel()
                if lost.any():
                    hashers.setdefault(place, hashlib.sha256()).update(lost[lost != 0].data)
    return [hashers[place].hexdigest() for place in sorted(hashers)]


def _hash_constants(function: Callable[..., Any], *args: Any) -> str:
    """Leaves out the text of the trace, in which addresses differ between processes."""
    return hash_arrays(list(constants_of(jax.make_jaxpr(function)(*args))))


def _outline(tree: PyTree) -> list[Any]:
    return [[list(leaf.shape), str(leaf.dtype)] for leaf in jax.tree.leaves(tree)]


def _wave(shape: tuple[int, ...], phase: float) -> np.ndarray:
    """An irregular pattern that, unlike a random one, no library may change."""
    return np.sin(phase + 2.4 * np.arange(np.prod(shape, dtype=int))).reshape(shape)


def _moved(start: PyTree, distance: float, roundings: float) -> PyTree:
    def move(leaf: Any) -> np.ndarray:
        point = np.asarray(leaf, np.float64) + distance * _wave(leaf.shape, 1.0)
        blur = roundings * float(jnp.finfo(leaf.dtype).eps) * _wave(leaf.shape, 2.0)
        return np.asarray(point * (1 + blur)).astype(leaf.dtype)

    return jax.tree.map(move, start)


def _some_entries(tree: PyTree) -> jax.Array:
    entries = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(widen(tree))])
    return entries[:: -(-len(entries) // _SAMPLED)]


def _ask_loss(loss: Any, rows: PyTree, point: PyTree) -> list[jax.Array]:
    values = jax.vmap(loss, (None, 0))(point, rows)[0]
    return [values, _some_entries(loss.evaluate(point, Batch(rows)).grad)]


def _ask_prox(prox: PyTree, point: PyTree) -> list[jax.Array]:
    moved = regularizers.apply(prox, point, jax.tree.map(lambda _: 1.0, point))
    return [jnp.reshape(regularizers.value(prox, point), 1), _some_entries(moved)]


def _replay(optimizer: Any, params: PyTree, factor: Any) -> list[jax.Array]:
    """How far `optimizer` gets on small quadratics, early in a run and ever later."""
    origin = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), params)

    def quadratic(x: PyTree, row: jax.Array, scale: jax.Array) -> Any:
        leaves = jax.tree.leaves(x)
        return sum(jnp.sum(row * (leaf - scale * row) ** 2) / 2 for leaf in leaves)

    def step(carry: Any, plan: Any) -> Any:
        scale, restart, count, first = plan
        x, state = optax.tree.where(restart, (origin, optimizer.init(origin)), carry)
        # A schedule reads a counter in the state, and is found out by winding that on.
        state = jax.tree.map(
            lambda n: jnp.maximum(n, count) if (n.shape, n.dtype) == ((), jnp.int32) else n,
            state,
        )
        rows = jnp.arange(4, 12, dtype=jnp.float32) / 8
        problem = FiniteSum(quadratic, rows, (jnp.float32(scale * factor),))
        x, state = take_step(
            optimizer, problem.oracle(x, jnp.stack([first, 7 - first])), state
        )
        return (x, state), optax.tree.norm(x)

    early = [
        (s, t == 0, 0, t % 4) for s in _GRADIENT_SCALES for t in range(_REPLAYED_STEPS)
    ]
    late = [(1.0, True, count, 0) for count in _STEP_COUNTS]
    plan = np.array(early + late, "f4, bool, i4, i4")
    columns = [plan[name].copy() for name in plan.dtype.names or ()]
    lengths = jax.lax.scan(step, (origin, optimizer.init(origin)), columns)[1]
    return jnp.split(lengths, _REPLAYED_STEPS * np.arange(1, len(_GRADIENT_SCALES) + 1))


def _alike(stored: list[Any], answers: list[Any], blurred: list[Any]) -> bool:
    """Whether the answers differ by no more than rounding explains.

    `blurred` comes from slightly moved test points, and shows how much that is.
    """
    for group in zip(stored, answers, blurred, strict=True):
        then, now, near = np.array(group)[:, np.isfinite(group).all(axis=0)]
        allowed = _RTOL * np.abs(now).max(initial=0) + 8 * np.abs(near - now).max(initial=0)
        if (np.abs(then - now) > allowed).any():
            return False
    return True
