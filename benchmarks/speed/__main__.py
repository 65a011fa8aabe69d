"""Times the default call beside its peers, at equal accuracy. Run it on an idle machine."""

import argparse
import importlib
from pathlib import Path

import jax

PARTS = ["any_loss", "large", "small", "tables", "features"]
PARTS += ["transformed", "sparse", "files", "epochs"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="the folder of a9a.bz2 and w8a.bz2")
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--problems", nargs="+", help="for any_loss, in place of its six")
    add("--rows", type=int, nargs="+", default=[10**6], help="for large and files")
    options = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}\n")
    for part in options.parts:
        module = importlib.import_module(f"benchmarks.speed.{part}")
        print(f"{part}: {module.__doc__.splitlines()[0]}\n")
        module.main(options)
        jax.clear_caches()  # Compiled functions keep their problem's data alive.


if __name__ == "__main__":
    main()
