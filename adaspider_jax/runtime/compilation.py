"""Compiles the programs of a first run side by side, while the next one is traced."""

import concurrent.futures

from adaspider_jax._compat import enable_x64
from adaspider_jax._threads import with_these_settings
from adaspider_jax.runtime.executor import Executor
from adaspider_jax.runtime.precisions import Precisions
from adaspider_jax.runtime.stepper import Stepper
from adaspider_jax.solver.run import Rules

_THREADS = 2


def compile_ahead(precisions: Precisions, rules: Rules) -> None:
    """Compiles those that the run begins with, unless an earlier call has."""
    source = precisions.first.problem.source
    if source.mesh is not None or source.streamed:
        return  # The shapes of the first calls are not known.
    owner: Executor | Stepper
    if rules.epochs_first:
        owner = precisions.stepper(precisions.starts_wide)
        programs = [owner.executor.lower_gradient, owner.lower]
    else:
        owner = precisions.wide
        programs = [owner.lower_gradient]
        if rules.costs.forms_matrix:
            programs += [owner.lower_hessian] + [owner.lower_scores] * rules.policy.final
    if owner.has_run:
        return
    with (
        enable_x64(owner.x64),
        concurrent.futures.ThreadPoolExecutor(_THREADS, "adaspider-compile") as threads,
    ):
        for lower in programs:
            # The first call meets any error again.
            threads.submit(with_these_settings(lower().compile))
