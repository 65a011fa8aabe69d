"""Times every solver on one problem, compiled, to the same true gradient norm."""

import functools
import importlib.util
import sys

from benchmarks.speed import jax_peers, linear_peers
from benchmarks.speed.ours import Ours
from benchmarks.speed.outcome import ABSENT, REACHED, SLOWER, STALLED, UNFIT, Outcome
from benchmarks.speed.timing import alternate, repeats_for

OURS = "minimize"
CLASSES = {"JAX": jax_peers.PEERS, "linear": linear_peers.PEERS}
# A peer is stopped at this multiple of the best time in its class, but not within FLOOR
# seconds.
MARGIN, FLOOR = 1.1, 1.0
# A run of more seconds than this is made once, and its time comes from its calibration.
LONG = 8.0


def race(problem, calibration, longest):
    """The `Outcome` of each solver, with its median time.

    Args:
        problem: What to solve.
        calibration: Maps peers to earlier outcomes, and receives the new ones. A peer
            that reached the target keeps its setting, and any other is not run again.
        longest: No run of a peer goes on for longer than this.
    """
    solvers = {OURS: Ours(problem)}
    outcomes = {OURS: _announce(OURS, solvers[OURS].calibrate())}
    for kind, peers in CLASSES.items():
        limit = longest
        for name, peer in peers.items():
            known = Outcome(*calibration[name]) if name in calibration else None
            if known and known.status == SLOWER and known.seconds < limit / 2:
                known = None  # It was stopped too soon to be out of this race.
            if kind == "linear" and problem.kind == "ncvx":
                outcome = Outcome(UNFIT)
            elif not importlib.util.find_spec(peer.module):
                outcome = Outcome(ABSENT)
            elif known and known.status != REACHED:
                outcome = known
            else:
                solvers[name] = peer(problem)
                outcome = calibration[name] = solvers[name].calibrate(limit, known)
            if outcome.status == REACHED:
                limit = min(limit, max(FLOOR, MARGIN * outcome.seconds))
            outcomes[name] = _announce(name, outcome)
    return outcomes | _repeat(problem, solvers, outcomes)


def _repeat(problem, solvers, outcomes):
    answers = {}

    def run(name):
        answers[name] = solvers[name].run(outcomes[name].setting, outcomes[name].work)

    repeats = {
        name: repeats_for(outcome.seconds)
        for name, outcome in outcomes.items()
        if outcome.status == REACHED and outcome.seconds < LONG
    }
    medians = alternate({name: functools.partial(run, name) for name in repeats}, repeats)
    return {
        name: outcomes[name]._replace(
            seconds=seconds, status=REACHED if problem.solved_by(answers[name]) else STALLED
        )
        for name, seconds in medians.items()
    }


def _announce(name, outcome):
    print(f"  {name}:", *(x for x in outcome[:4] if x is not None), file=sys.stderr)
    return outcome
