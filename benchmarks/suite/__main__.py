"""Prints the tables of docs/autospider.md."""

import argparse
import json
from pathlib import Path

import jax

from benchmarks.harness import problems
from benchmarks.suite import ours, peers
from benchmarks.suite.tables import report


def measured(path, names, folder, measure):
    """Each problem's figures, taken from `path` where an earlier run left them."""
    rows = json.loads(path.read_text()) if path.exists() else {}
    for name in names:
        if name not in rows:
            problem = problems.load(name, folder)
            rows[name] = {"shape": [problem.size, len(problem.start)], **measure(problem)}
            path.write_text(json.dumps(rows, indent=1))
            print(name, rows[name], flush=True)
            jax.clear_caches()
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the folder of LIBSVM sets")
    parser.add_argument("--out", type=Path, required=True, help="keeps finished figures")
    parser.add_argument("--problems", nargs="+")
    parser.add_argument("--peers-only", action="store_true")
    options = parser.parse_args()
    names = options.problems or problems.DEVELOPMENT + problems.HELD_OUT
    options.out.mkdir(parents=True, exist_ok=True)
    theirs = measured(options.out / "peers.json", names, options.data, peers.all_peers)
    if not options.peers_only:
        mine = measured(options.out / "ours.json", names, options.data, ours.measure)
        report(names, theirs, mine)


if __name__ == "__main__":
    main()
