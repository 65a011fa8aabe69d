"""What the experiments' command lines share."""

import argparse
import json
from pathlib import Path


def parser(description, data=None):
    """A parser with the common options. Without a default, `--data` is required."""
    options = argparse.ArgumentParser(description=description)
    options.add_argument(
        "--data", type=Path, default=data, required=not data, help="the data's folder"
    )
    options.add_argument("--out", type=Path, default=Path("build/paper"))
    options.add_argument("--redraw", action="store_true", help="use the saved results")
    return options


def run(name, options, measure, report):
    """Saves all the results that `measure` yields as it goes, and reports the last."""
    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / f"{name}.json"
    if not options.redraw:
        for results in measure(options):
            path.write_text(json.dumps(results))
    report(json.loads(path.read_text()), path.with_suffix(".png"))
