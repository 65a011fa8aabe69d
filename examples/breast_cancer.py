"""Fits a logistic regression to real data, prints its standard errors and plots the run.

The data is the Wisconsin diagnostic breast cancer set (Wolberg, Street and Mangasarian),
which scikit-learn bundles. Its columns keep their published units, which range from
hundredths to thousands. Run `python examples/breast_cancer.py`.
"""

import jax
import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import adaspider_jax as asj

COLUMNS = ["mean area", "mean texture", "mean smoothness", "mean concave points"]
PLOT = "breast_cancer.png"


def loss(w, example):
    x, y = example
    return jax.nn.softplus(x @ w) - y * (x @ w)


def main():
    frame = load_breast_cancer(as_frame=True).frame
    x, malignant = frame[COLUMNS].assign(intercept=1), frame["target"] == 0
    x, x_test, y, y_test = train_test_split(x, malignant, random_state=0)

    result = asj.minimize(loss, pd.Series(0.0, x.columns), (x, y), progress=True)
    print(f"status             {result.status.name}")
    print(f"loss               {result.loss:.6f}")
    print(f"gradient norm      {result.grad_norm:.2e}")
    print(f"passes             {result.passes:.1f}")
    print(f"held-out accuracy  {np.mean((x_test @ result.params > 0) == y_test):.1%}")
    print()
    print(asj.covariance(asj.FiniteSum(loss, (x, y)), result.params))

    result.plot()[0].figure.savefig(PLOT)
    print(f"The plot is in {PLOT}")


if __name__ == "__main__":
    main()
