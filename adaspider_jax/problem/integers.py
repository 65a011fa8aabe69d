"""Refuses an id that is out of range, and integer arithmetic that overflows.

One pass finds the sites at which some row is out of range. Such a value is harmless if the
loss masks it, as it does padding. So it is refused only if mending it changes a row's loss.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from adaspider_jax import _jaxprs
from adaspider_jax._cache_keys import Keyed
from adaspider_jax._control_flow import when
from adaspider_jax._trees import PyTree
from adaspider_jax.data.hosts import Hosts
from adaspider_jax.data.source import Batch, DataSource
from adaspider_jax.data.sparse_rows import densified
from adaspider_jax.data.summation import Summation
from adaspider_jax.problem import parameters
from adaspider_jax.problem.integer_sites import Kind, Origin, Site, find_sites
from adaspider_jax.problem.loss import Loss
from adaspider_jax.problem.sparsify import sparsified
from adaspider_jax.problem.traced_loss import TracedLoss

_SEARCHED_AT_ONCE = 1024
_MASK = "If it is padding, mask what it selects, as jnp.where does."


def require_sound_integers(loss: Loss, params: PyTree, source: DataSource) -> None:
    """Raises if JAX would misread an integer of the data or of the loss's arguments.

    `loss` is a result of `trace_loss`.
    """
    inspector, inputs = _inspect(loss, params, source)
    if not inspector.sites:
        return
    hosts = Hosts(source.mesh)
    with Summation(source, hosts) as summation:
        shares = summation.of(Partial(inspector.ranges, params, loss.args))
        for number, site in enumerate(inspector.sites):
            if not _is_suspect(site, *(np.asarray(shares)[number] > 0)):
                continue
            for point, moved in _test_points(params):
                mended = np.arange(len(inspector.sites)) == number
                test = Partial(inspector.matters, point, loss.args, mended, moved)
                if summation.of(Partial(_share, test)):
                    hosts.attempt(functools.partial(_refuse, site, test, inputs, source))


def has_sites(loss: Loss, params: PyTree, source: DataSource) -> bool:
    """Whether `loss` indexes or computes with integers of the data or its arguments."""
    return bool(_inspect(loss, params, source)[0].sites)


def is_misread(loss: Loss, params: PyTree, source: DataSource) -> jax.Array:
    """Under a trace, whether a misread integer changes some row's loss near `params`."""
    inspector, _ = _inspect(loss, params, source)
    if not inspector.sites:
        return jnp.asarray(False)
    seen = source.traced_mean(Partial(inspector.ranges, params, loss.args)) > 0
    suspects = jnp.stack([_is_suspect(x, *seen[i]) for i, x in enumerate(inspector.sites)])
    # Entries of a table that are equal at `params` would hide a wrong choice between them.
    x, unflatten = ravel_pytree(params)
    steps = parameters.DISTANCES[1] * jnp.cos(jnp.arange(len(x), dtype=x.dtype))
    near = unflatten(jnp.where(x == 0, steps**2, x * (1 + steps)))
    test = Partial(inspector.matters, near, loss.args, suspects, jnp.asarray(False))
    return when(
        suspects.any(),
        lambda: source.traced_mean(Partial(_share, test)) > 0,
        jnp.asarray(False),
    )


def _inspect(loss: Loss, params: PyTree, source: DataSource) -> tuple["_Inspector", PyTree]:
    inputs = (params, jax.tree.map(_row_outline, source.outline().data), loss.args)
    leaves, structure = jax.tree.flatten(inputs)
    key = (loss.function, structure, tuple((x.shape, x.dtype) for x in leaves))
    return _inspector(Keyed(key, (loss.function, jax.tree.map(_outline, inputs)))), inputs


class _Inspector:
    """Runs a loss with an eye on its `sites`."""

    def __init__(self, function: Callable[..., Any], inputs: PyTree) -> None:
        def value(params: PyTree, row: PyTree, args: Any) -> jax.Array:
            return TracedLoss(args, function).inlined(params, row)[0]

        self._trace = jax.make_jaxpr(value)(*inputs)
        names = _names(inputs)
        scalars = [
            name.startswith("args") and not leaf.shape
            for name, leaf in zip(names, jax.tree.leaves(inputs), strict=True)
        ]
        # A single number in args may count from the end on purpose.
        self.sites = [
            site
            for site in find_sites(self._trace.jaxpr, list(map(bool, names)))
            if site.kind is not Kind.NEGATIVE
            or not all(scalars[i] for i, _ in site.origins)
        ]

    def ranges(self, params: PyTree, args: Any, batch: Batch) -> jax.Array:
        """For each site, the share of rows below, at the start, just past and far past."""

        def of_row(row: PyTree) -> jax.Array:
            _, seen = self._run((params, row, args), np.zeros(len(self.sites), bool))
            return jnp.array([_places(site, seen.get(site)) for site in self.sites], float)

        return (_each(of_row, batch).T * _counted(batch)).T.mean(axis=0)

    def matters(
        self, params: PyTree, args: Any, sites: Any, moved: Any, batch: Batch
    ) -> jax.Array:
        """For each row, whether mending some `sites` changes its loss."""

        def losses(sites: Any) -> jax.Array:
            return _each(lambda row: self._run((params, row, args), sites)[0], batch)

        # One compiled loop gives both, so a row that is not affected has the same bits.
        plain, mended = jax.lax.map(losses, jnp.stack([jnp.zeros_like(sites), sites]))
        # A point that was moved may be outside the domain, which says nothing.
        return jnp.isfinite(mended) & (plain != mended) & (jnp.isfinite(plain) | ~moved)

    def _run(self, inputs: PyTree, mended: Any) -> tuple[jax.Array, dict[Site, Any]]:
        seen, edits = {}, dict[_jaxprs.Place, _jaxprs.Edit]()

        def edit(number: int, inner: Any, operands: list[Any], run: _jaxprs.Run) -> Any:
            site = self.sites[number]
            rest = run if inner is None else lambda operands: inner(operands, run)
            results, values = site.run(operands, rest, mended[number])
            seen[site] = None if site.nested else values
            return results

        for number, site in enumerate(self.sites):
            edits[site.place] = functools.partial(edit, number, edits.get(site.place))
        trace, leaves = self._trace, jax.tree.leaves(inputs)
        return _jaxprs.replay(trace.jaxpr, trace.consts, leaves, edits)[0], seen


@functools.lru_cache(maxsize=32)
def _inspector(loss: Keyed) -> _Inspector:
    return _Inspector(*loss.value)


def _places(site: Site, values: Any) -> list[Any]:
    if values is None:  # No value leaves a loop or a branch.
        return [True] * 4
    past = values > site.highest
    tests = (values < site.lowest, values == site.lowest, past, values > site.highest + 1)
    return [test.any() for test in tests]


def _is_suspect(site: Site, below: Any, first: Any, past: Any, far: Any) -> Any:
    if site.kind is Kind.DROPPED:
        # An id that selects nothing is padding or a baseline, unless ids count from 1.
        return past & ~(first | far)
    return below | past


def _each(of_row: Callable[[PyTree], jax.Array], batch: Batch) -> jax.Array:
    return jax.vmap(functools.partial(sparsified, of_row))(batch.rows)


def _counted(batch: Batch) -> Any:
    return True if batch.weights is None else batch.weights != 0


def _test_points(params: PyTree) -> Iterator[tuple[PyTree, np.bool_]]:
    """The start, at which all entries of a table may be equal, and points off it."""
    random = np.random.default_rng(0)
    yield params, np.False_
    for distance in parameters.DISTANCES:
        yield parameters.moved(params, distance, random), np.True_


def _share(test: Callable[[Batch], jax.Array], batch: Batch) -> jax.Array:
    return (test(batch) & _counted(batch)).mean(dtype=float)


def _refuse(site: Site, test: Partial, inputs: PyTree, source: DataSource) -> None:
    """Raises for the first of this process's rows that fails the `test`."""
    compiled, (params, _, args) = jax.jit(lambda test, rows: test(Batch(rows))), inputs
    for numbers, table in source.tables():
        length = min(table.size, table.read_length, _SEARCHED_AT_ONCE)
        for start, _, rows, weights in table.runs(length, table.example):
            failed = np.asarray(compiled(test, table.typed(rows))) & (weights > 0)
            if failed.any():
                at = int(failed.argmax())
                row = densified(jax.tree.map(lambda x, at=at: x[at : at + 1], rows))
                row = jax.tree.map(lambda x: x[0], row)
                raise ValueError(_message(site, (params, row, args), numbers[start + at]))


def _message(site: Site, inputs: PyTree, row: int) -> str:
    names, leaves = _names(inputs), jax.tree.leaves(inputs)
    origins = sorted(site.origins, key=lambda origin: (origin.leaf, origin.entry or 0))
    integers = [x for x in origins if jnp.issubdtype(leaves[x.leaf].dtype, jnp.integer)]
    origins = (integers or origins)[:3]

    def describe(origin: Origin) -> tuple[str, str]:
        name, value = names[origin.leaf], np.asarray(leaves[origin.leaf])
        if origin.entry is not None and len(value) > 1:
            name, value = f"column {origin.entry} of {name}", value[origin.entry]
        return name, np.array2string(value, threshold=16)

    name, value = (" and ".join(x) for x in zip(*map(describe, origins), strict=True))
    held = f"in row {row}, which holds {value}" if "data" in name else f"with {value}"
    if site.kind is Kind.OVERFLOW:
        return (
            f"The loss computes with the integers of {name}, and overflows {held}. "
            "Convert an array with .astype(float), and a number with float()."
        )
    if site.kind is Kind.NEGATIVE:
        return (
            f"The loss takes an index from {name}, and it is negative {held}. JAX would "
            "count it from the end: write index % length if that is meant. If it marks a "
            "missing category, as -1 does in pandas, drop the row or give it an id of its "
            f"own. {_MASK}"
        )
    return (
        f"The loss takes an index from {name}, and it is out of range {held}. It must be "
        f"from 0 to {site.highest}. Count ids from zero, as pandas.factorize does, or "
        f"enlarge the array that they index. {_MASK}"
    )


def _names(inputs: PyTree) -> list[str]:
    """What the user calls each leaf of the data and of `args`, and nothing for the rest."""
    params, example, (*others, args) = inputs

    def paths(name: str, tree: PyTree) -> list[str]:
        return [name + jax.tree_util.keystr(p) for p, _ in jax.tree.leaves_with_path(tree)]

    def blanks(tree: PyTree) -> list[str]:
        return [""] * len(jax.tree.leaves(tree))

    return blanks(params) + paths("data", example) + blanks(others) + paths("args", args)


def _outline(leaf: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)


def _row_outline(column: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(column.shape[1:], column.dtype)
