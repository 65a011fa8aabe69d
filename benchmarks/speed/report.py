"""The results as Markdown."""

import importlib.metadata
import platform
import statistics

import jax
import psutil

from benchmarks.speed.outcome import REACHED, SLOWER, Outcome
from benchmarks.speed.race import CLASSES, OURS

PACKAGES = ["jax", "optax", "numpy", "scipy", "scikit-learn", "cyanure", "nemos", "numba"]
# Memory is flat if it grows by no more than this share of what the data grows by.
FLAT = 0.1


def _table(title, header, rows):
    if rows:
        lines = [header, ["---"] * len(header), *rows]
        print(f"\n### {title}\n")
        print("\n".join("| " + " | ".join(line) + " |" for line in lines))


def _seconds(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def _cell(outcome):
    if outcome.status == REACHED:
        return _seconds(outcome.seconds)
    if outcome.status == SLOWER:
        return f"slower than {_seconds(outcome.seconds)}"
    return outcome.status


def _ratio(outcomes, peers):
    """Our time over the fastest peer's, and whether that is only an upper bound."""
    timed = [outcomes[name] for name in peers if name in outcomes]
    timed = [outcome for outcome in timed if outcome.status in (REACHED, SLOWER)]
    if not timed:
        return None
    if outcomes[OURS].status != REACHED:
        return float("inf"), False
    fastest = min(timed, key=lambda outcome: outcome.seconds)
    return outcomes[OURS].seconds / fastest.seconds, fastest.status == SLOWER


def _times(ratio):
    return "–" if ratio is None else f"{'≤ ' * ratio[1]}{ratio[0]:.2f} ×"


def _solvers(title, results, classes):
    """Prints a table of times, and returns the ratios for each class of peers."""
    columns = [
        {name: Outcome(*outcome) for name, outcome in outcomes.items()}
        for outcomes in results.values()
    ]
    names = [OURS, *(name for kind in classes for name in CLASSES[kind])]
    rows = [
        [name, *(_cell(column[name]) for column in columns)]
        for name in names
        if columns and name in columns[0]
    ]
    ratios = {
        kind: [_ratio(column, CLASSES[kind]) for column in columns] for kind in classes
    }
    for kind in classes if rows else []:
        rows.append([f"**ours ÷ fastest {kind} peer**", *map(_times, ratios[kind])])
    _table(title, ["", *results], rows)
    return [[ratio for ratio in ratios[kind] if ratio] for kind in classes]


def _pairs(title, header, results):
    ratios = {name: (ours / other, False) for name, (ours, other) in results.items()}
    rows = [[name, *map(_seconds, results[name]), _times(ratios[name])] for name in results]
    _table(title, ["", *header, "ratio"], rows)
    return list(ratios.values())


def _against_first(title, results):
    """Each problem's seconds for several things, and their ratios to the first."""

    def cell(seconds, name):
        first = next(iter(seconds.values()))
        return f"{_seconds(seconds[name])} ({seconds[name] / first:.1f} ×)"

    rows = [
        [name, *(cell(seconds, name) for seconds in results.values())]
        for name in next(iter(results.values()), [])
    ]
    _table(title, ["", *results], rows)


def _settings(results):
    def describe(outcome):
        if outcome.status != REACHED:
            return "–"
        setting = outcome.setting
        if not isinstance(setting, str):
            setting = f"b = {setting[0]}" + "".join(f", {x:g}" for x in setting[1:])
        return f"{setting}; {outcome.work:g}"

    rows = [
        [name, *(describe(Outcome(*column[name])) for column in results.values())]
        for name in next(iter(results.values()), [])
    ]
    _table("Setting (batch, step, decay); iterations or rtol", ["", *results], rows)


def _scaling(sizes):
    """Prints a table, and returns the ratios of times and the growth of memory."""
    if not sizes:
        return [], []
    base, tall = sizes["base"], sizes["rows"]
    ratios = {name: (size["pass"] / base["pass"], False) for name, size in sizes.items()}
    rows = [
        [
            "{:,} × {:,}".format(*size["shape"]),
            _seconds(size["pass"]),
            _times(ratios[name]),
            *(
                "–" if size[k] is None else f"{size[k] / 1e6:.0f} MB"
                for k in ("data", "extra")
            ),
        ]
        for name, size in sizes.items()
    ]
    header = ["rows × parameters", "a pass", "ratio", "data", "peak memory beyond it"]
    _table("Ten times the size", header, rows)
    growth = (tall["extra"] - base["extra"]) / (tall["data"] - base["data"])
    return [ratios["rows"], ratios["parameters"]], [(growth, False)]


def _target(what, bound, ratios, combine=max):
    if not ratios:
        return [what, f"≤ {bound} ×", "not measured", "–"]
    value, loose = combine(r[0] for r in ratios), any(r[1] for r in ratios)
    # What is only an upper bound may be anything above zero.
    missed = combine(1e-300 if r[1] else r[0] for r in ratios) > bound
    met = "yes" if value <= bound else "no" if missed else "not shown"
    return [what, f"≤ {bound} ×", _times((value, loose)), met]


def machine():
    """The versions and the hardware, in words."""
    installed = {d.name.lower(): d.version for d in importlib.metadata.distributions()}
    versions = ", ".join(f"{p} {installed[p]}" for p in PACKAGES if p in installed)
    return (
        f"Python {platform.python_version()}, {versions}. {platform.system()} on "
        f"{platform.machine()}, {psutil.cpu_count()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB. "
        f"JAX runs on: {jax.devices()[0].device_kind}."
    )


def show(results):
    """Prints a table for each part that `results` holds, and then the targets."""
    print(machine())
    title = "Time to 1e-4 of the first gradient norm, compiled"
    general, linear = _solvers(title, results["race"], ["JAX", "linear"])
    _settings(results["race"])
    [large] = _solvers("A first call in a new process", results["first"], ["JAX"])
    [small] = _solvers("A first call on 500 rows", results["small"], ["JAX"])
    epoch = _pairs("An epoch at b = √n", ["adaspider", "full gradient"], results["epoch"])
    single = _pairs("An epoch at b = 1", ["adaspider", "Numba"], results["single"])
    bare = _pairs("A pass", ["minimize", "run_epoch"], results["overhead"])
    _against_first("Where the time goes", results["breakdown"])
    _against_first("How the data is held", results["held"])
    passes, memory = _scaling(results["scaling"])
    mean = statistics.geometric_mean
    targets = [
        _target("against the fastest JAX peer, geometric mean", 0.5, general, mean),
        _target("against the fastest JAX peer, worst", 1, general),
        _target("against the fastest linear solver, geometric mean", 1, linear, mean),
        _target("a first call on the largest problems, worst", 1, large),
        _target("a first call on 500 rows, against optax.lbfgs", 1, small),
        _target("an epoch at b = √n, against a full gradient, worst", 3, epoch),
        _target("an epoch at b = 1, against Numba, worst", 2, single),
        _target("minimize against its bare epochs, worst", 1.1, bare),
        _target("a pass at ten times the rows or parameters, worst", 11, passes),
        _target("growth of memory beyond the data, against the data's", FLAT, memory),
    ]
    _table("Targets", ["what", "target", "measured", "met"], targets)
