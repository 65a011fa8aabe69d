"""One call from a loss and data to a checked answer."""

import contextlib
import math
import os
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from adaspider_jax._arguments import require_positive
from adaspider_jax._compat import enable_x64, no_mesh, x64_enabled
from adaspider_jax._interrupts import on_ctrl_c
from adaspider_jax._promotion import promoting, users_rules
from adaspider_jax._trees import PyTree, host_norm, is_staging, is_traced, to_host
from adaspider_jax.curvature.objective import Point
from adaspider_jax.data.conversion import NeedsMoreBitsError
from adaspider_jax.data.dealing import mesh_of, off_mesh, with_auto_axes
from adaspider_jax.data.sampling import seed_words
from adaspider_jax.problem import parameters
from adaspider_jax.problem.coupling import require_separate_rows
from adaspider_jax.problem.finite_sum import FiniteSum
from adaspider_jax.problem.integers import require_sound_integers
from adaspider_jax.problem.layout import Layout
from adaspider_jax.runtime.blas import one_blas_thread, usual_blas_threads
from adaspider_jax.runtime.checkpoints.identity import Call, hash_arrays
from adaspider_jax.runtime.checkpoints.saver import Saver
from adaspider_jax.runtime.checkpoints.store import Store
from adaspider_jax.runtime.driver import Driver
from adaspider_jax.runtime.ongoing import Ongoing
from adaspider_jax.runtime.precisions import Precisions, suits_float64
from adaspider_jax.runtime.progress import progress_bar
from adaspider_jax.runtime.result import ConvergenceWarning, History, Record, Result
from adaspider_jax.runtime.verdicts import Verdict
from adaspider_jax.solver.run import DEFAULT_MAX_PASSES, Rules
from adaspider_jax.solver.schedule import Policy
from adaspider_jax.solver.step import require_optimizer

_TRACED = (
    "minimize compiles its own work, and cannot run under jit, vmap or grad. Use asj.solve "
    "there, which takes the same problem."
)


@promoting
def minimize(
    loss: Callable[..., Any],
    params: PyTree,
    data: PyTree,
    *,
    args: tuple[Any, ...] = (),
    weights: Any = None,
    prox: PyTree = None,
    has_aux: bool = False,
    batched: bool = False,
    mesh: jax.sharding.Mesh | None = None,
    trainable: PyTree = None,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_passes: float | None = None,
    seed: Any = 0,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float | None = 60.0,
    callback: Callable[[Record, PyTree], Any] | None = None,
    progress: bool | None = None,
) -> Result:
    """Minimises the mean of `loss(params, example, *args)` over the rows of `data`.

    Args:
        loss: Returns one scalar for one example, penalties included.
        params: The start: a pytree of floating-point arrays. It is not modified, and the
            answer has its types.
        data: A pytree of arrays that share their first axis. If any is a
            `numpy.memmap`, an HDF5 or Zarr array or the like, it is read in blocks.
        args: Further arguments of `loss`. New values compile nothing.
        weights: One weight for each row.
        prox: A non-smooth term from `adaspider_jax.prox`, or a pytree prefix of
            `params` that holds such terms and `None`.
        has_aux: Whether `loss` returns `(value, aux)`.
        batched: Whether `loss` takes a batch of rows and returns their mean.
        mesh: Deals the rows out over the devices of a `jax.sharding.Mesh`. Across
            hosts, each process passes its own rows.
        trainable: A pytree prefix of `params` that is `False` where they stay fixed.
        optimizer: One of this library's, or an Optax chain. The default needs no tuning:
            it is `newton` where the Hessian is cheap, and `autospider` elsewhere.
        batch_size: The rows in a mini-batch. The default is about √n, or for the
            default optimizer more where the parameters are many and rows are cheap.
        rtol: With `atol`, makes converged mean ‖∇f(x)‖ ≤ atol + rtol·‖∇f(x₀)‖. The
            one not given is zero. With neither, the curvature decides.
        atol: See `rtol`.
        max_passes: The budget, in units of n example gradients. The default is 1,000.
        seed: An integer or a JAX key. On a CPU, the same seed gives the same bits.
        checkpoint_dir: Where the run is saved, at intervals and when it ends. The same
            call resumes it, and may raise `max_passes` or change the tolerances.
        checkpoint_seconds: The time between saves. With `None`, the run is saved only
            at its start and its end.
        callback: Called as `callback(record, params)` at each point that is checked.
            Returning `True` stops the run.
        progress: Whether to show a bar. By default, in a terminal or a notebook.

    Returns:
        The point, with a status that says how far to trust it.

    Raises:
        CheckpointError: If `checkpoint_dir` holds a damaged checkpoint, or another run's.

    Warns:
        ConvergenceWarning: If the run ends by itself without converging, or if some
            parameters have no finite optimum.

    Examples:
        >>> import adaspider_jax as asj
        >>> result = asj.minimize(lambda x, a: (x - a) ** 2, 0.0, [1.0, 2.0, 6.0])
        >>> result.converged, round(float(result.params), 2)
        (True, 3.0)
    """
    began = time.perf_counter()
    if is_staging() or is_traced((params, data, args, weights, prox, seed)):
        raise TypeError(_TRACED)
    require_positive("rtol", rtol, or_zero=True)
    require_positive("atol", atol, or_zero=True)
    require_positive("max_passes", max_passes, or_zero=True)
    if callback is not None and not callable(callback):
        raise TypeError("callback must be a function of (record, params).")
    require_positive("checkpoint_seconds", checkpoint_seconds, or_zero=True)
    if optimizer is not None:
        require_optimizer(optimizer)
    store = None if checkpoint_dir is None else Store(checkpoint_dir)
    budget = DEFAULT_MAX_PASSES if max_passes is None else max_passes
    seed, x64 = np.asarray(seed_words(seed)), x64_enabled()

    with contextlib.ExitStack() as stack:
        mesh = with_auto_axes(mesh_of(data) if mesh is None else mesh)
        if mesh is not None:
            # The programs name the mesh themselves, and all else belongs on one device.
            stack.enter_context(no_mesh())
            params, args, prox = off_mesh((params, args, prox))
        given, frozen = parameters.split(params, trainable)
        options = {"weights": weights, "prox": prox, "has_aux": has_aux, "batched": batched}

        def prepare(wide: bool) -> tuple[FiniteSum, PyTree, Precisions]:
            with enable_x64(wide):
                problem = FiniteSum(loss, data, args, mesh=mesh, **options)
            method = optimizer, batch_size, seed
            precisions = Precisions(problem, layout, frozen, method, wide)
            if store:  # A checkpoint knows its call in JAX's own types.
                _ = precisions.narrow
            return problem, parameters.convert((given, frozen)), precisions

        layout = Layout(given)
        # The check of a batched loss, and agreement between hosts, are in JAX's own types.
        wide = suits_float64(layout, optimizer) and not batched and mesh is None
        try:
            problem, (free, fixed), precisions = prepare(x64 or wide)
        except NeedsMoreBitsError as refusal:
            if x64 or jax.process_count() > 1:  # Other hosts would not know of the change.
                raise
            stack.enter_context(enable_x64(True))
            try:
                problem, (free, fixed), precisions = prepare(True)
            except (TypeError, ValueError, IndexError) as error:
                raise refusal from error
        first = stack.enter_context(precisions).first
        if is_traced(first.problem.loss):  # It closes over such a value.
            raise TypeError(_TRACED)
        hosts = first.hosts
        state = None if optimizer is None else precisions.stepper(False).outline().state
        policy = Policy.of(state, final=rtol is None and atol is None)
        hosts.require_same(
            lambda: {
                "params": hash_arrays((free, fixed)),
                "args or prox": hash_arrays((args, prox)),
                "batch_size or seed": hash_arrays((precisions.batch_size, seed)),
                "rtol, atol or max_passes": repr((rtol, atol, budget)),
                "whether they pass checkpoint_dir": store is None,
            }
        )

        require_separate_rows(problem.loss, problem.source, free, fixed)
        with enable_x64(first.x64):
            start = first.params(layout.start)
            require_sound_integers(first.problem.loss, start, first.problem.source)

        resumed, mark = None, lambda state: None
        if store:
            call = Call(
                precisions.narrow.problem,
                data,
                weights,
                free,
                (fixed, args),
                optimizer,
                precisions.batch_size,
                seed,
            )
            saver = stack.enter_context(Saver(store, checkpoint_seconds, call, precisions))
            resumed, mark = saver.resume(), saver.mark
            began -= resumed.records[-1].seconds if resumed else 0
        show = stack.enter_context(progress_bar(False if hosts.index else progress))

        errors: Any = np.geterr()

        def whole(x: np.ndarray) -> PyTree:
            return parameters.labelled(params, parameters.merge(layout.as_given(x), frozen))

        def observe(record: Record, point: Point) -> bool:
            show(record)
            if callback is None:
                return False
            with (
                enable_x64(x64),
                users_rules(),
                np.errstate(**errors),
                usual_blas_threads(),
            ):
                return bool(callback(record, whole(point.x)))

        limits = float(rtol or 0), float(atol or 0), budget
        rules = Rules(policy, precisions.costs, *limits, first.rounding.arithmetic)
        driver = Driver(precisions, rules, observe, mark, began, resumed)
        with one_blas_thread(len(layout.start)):
            verdict, point = driver.drive()
        # The run has ended, and another Ctrl-C could only lose its result.
        with on_ctrl_c(lambda: None):
            stack.close()

    if verdict.warns:
        warnings.warn(verdict.message, ConvergenceWarning, stacklevel=3)
    passes = precisions.budget.spent / problem.size
    return _result(driver.state, verdict, point, passes, layout.start, whole)


def _result(
    state: Ongoing | None,
    verdict: Verdict,
    point: Point | None,
    passes: float,
    start: np.ndarray,
    whole: Callable[[np.ndarray], PyTree],
) -> Result:
    """`point` is `None` if Ctrl-C came before the start had been checked."""
    history = History(*np.empty((4, 0)))
    last = start
    if state:
        history = History(*jax.tree.map(lambda *xs: np.array(xs), *state.records))
        last = state.run.checked.x
        if state.iterate and state.moved:
            last = to_host(state.iterate.params)
    return Result(
        params=whole(point.x if point else last),
        status=verdict.status,
        message=verdict.message,
        loss=float(point.loss) if point else math.nan,
        grad_norm=host_norm(point.mapping) if point else math.nan,
        passes=passes,
        history=history,
        last_params=whole(last),
        aux=jax.device_put(point.aux) if point else None,
    )
