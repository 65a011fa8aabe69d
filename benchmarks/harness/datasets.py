"""The real data sets, and the two logistic losses that are fitted to them.

The LIBSVM collection (Chang and Lin) holds the credit for all but Fashion-MNIST,
which is Zalando Research's.
"""

import gzip
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_svmlight_file

FEATURES = {"a1a": 123, "a9a": 123, "mushrooms": 112, "w8a": 300}
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # Debian's package.


def libsvm(folder, name):
    """Dense float32 features, and labels of ±1."""
    if name in FEATURES:
        x, y = load_svmlight_file(Path(folder, f"{name}.bz2"), n_features=FEATURES[name])
        x = x.toarray()
    else:
        table = np.loadtxt(Path(folder, f"{name}.csv"), delimiter=",", skiprows=1)
        x, y = table[:, 1:], table[:, 0]
    return x.astype(np.float32), np.where(y == y.max(), 1, -1).astype(np.float32)


def fashion_mnist(part="train", folder=FASHION_MNIST):
    """Rows of 784 pixels from 0 to 255, and labels. `part` is "train" or "t10k"."""

    def read(name, header):
        content = gzip.decompress(Path(folder, f"{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    images = read("images-idx3", 16).reshape(-1, 784)
    return images.astype(np.float32), read("labels-idx1", 8).astype(np.int32)


def ncvx_loss(w, example):
    """The paper's non-convex logistic regression."""
    x, y = example
    return jax.nn.softplus(-y * (x @ w)) + 0.1 * jnp.sum(w**2 / (1 + w**2))


def l2_loss(w, example, strength):
    """Logistic regression with a ridge. The `-l2` problems have a strength of 1/n."""
    x, y = example
    return jax.nn.softplus(-y * (x @ w)) + strength / 2 * jnp.sum(w**2)
