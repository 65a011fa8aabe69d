"""The memory that `minimize` takes on data that is read from a file.

It fits a logistic regression to generated rows that are sorted by label. Each fit has a
process of its own. The cap and the figures need Linux.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import adaspider_jax as asj
from benchmarks.harness.tables import table

FEATURES = 100
ROW_BYTES = 4 * (FEATURES + 1)
MB = 10**6
CHUNK = 2**13
FORMATS = ("memmap", "hdf5", "zarr", "zarr-zstd")


def blocks(size):
    """Two overlapping clouds, with all rows of the first before those of the second."""
    rng = np.random.default_rng(0)
    centre = rng.normal(size=FEATURES).astype(np.float32) / np.sqrt(FEATURES)
    spread = np.geomspace(0.3, 3, FEATURES, dtype=np.float32)
    for start in range(0, size, CHUNK):
        rows = slice(start, min(start + CHUNK, size))
        y = np.where(np.arange(rows.start, rows.stop) < size // 2, -1, 1)
        noise = rng.standard_normal((len(y), FEATURES), np.float32)
        yield rows, (noise + y[:, None] * centre) * spread, y


def open_array(kind, path, shape=None):
    """Opens an array, or with `shape` creates it."""
    if kind == "hdf5":
        import h5py

        file = h5py.File(path, "w" if shape else "r")
        return file.create_dataset("array", shape, "f4") if shape else file["array"]
    if kind.startswith("zarr"):
        import zarr

        if not shape:
            return zarr.open_array(path, mode="r")
        return zarr.create_array(
            path,
            shape=shape,
            chunks=(CHUNK, FEATURES) if shape[1:] else (CHUNK * 16,),
            dtype="f4",
            compressors="auto" if kind == "zarr-zstd" else None,
        )
    return np.lib.format.open_memmap(path, "w+" if shape else "r", "f4", shape)


def write(kind, folder, size):
    x = open_array(kind, Path(folder, "x"), (size, FEATURES))
    y = open_array(kind, Path(folder, "y"), (size,))
    for rows, features, labels in blocks(size):
        x[rows], y[rows] = features, labels


def loss(w, example):
    x, y = example
    return jax.nn.softplus(-y * (x @ w)) + 5e-4 * (w @ w)


def fit(kind, folder, cap):
    """Runs in the child."""
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    data = tuple(open_array(kind, Path(folder, name)) for name in "xy")
    if kind == "memory":
        data = tuple(map(np.array, data))
    result = asj.minimize(loss, np.zeros(FEATURES), data)
    print(json.dumps({"status": result.status.name}))


def run_child(*arguments):
    """What `fit` printed, or why it failed, with the peak of its anonymous memory."""
    code = f"from benchmarks.large_data import fit; fit{arguments!r}"
    with tempfile.TemporaryFile("w+") as output:
        child = subprocess.Popen([sys.executable, "-c", code], stdout=output, stderr=output)
        peak = 0
        while child.poll() is None:
            for line in Path(f"/proc/{child.pid}/status").read_text().splitlines():
                if line.startswith("RssAnon"):
                    peak = max(peak, 1024 * int(line.split()[1]))
            time.sleep(0.02)
        output.seek(0)
        lines = output.read().splitlines()
    if child.returncode:
        causes = [f"exit code {child.returncode}", *(x for x in lines if "Error: " in x)]
        return {"status": f"failed: {causes[-1].split('Error: ')[-1][:60]}", "peak": peak}
    return {**json.loads(lines[-1]), "peak": peak}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=10**7)
    parser.add_argument("--cap", type=int, default=1000, help="on allocations, in MB")
    parser.add_argument("--folder", help="where to write the files for a while")
    options, rows = parser.parse_args(), []
    for size in (options.rows // 10, options.rows):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            write("memmap", folder, size)
            runs = [
                run_child(kind, folder, options.cap * MB) for kind in ("memmap", "memory")
            ]
        peaks = (f"{run['peak'] / MB:.0f} MB, {run['status']}" for run in runs)
        rows.append([f"{size:,}", f"{size * ROW_BYTES / MB:,.0f} MB", *peaks])
    table(["rows", "file", "peak from a memmap", "loaded into NumPy first"], rows)


if __name__ == "__main__":
    main()
