"""AdaSpider and its variance-reduced relatives for JAX and Optax."""

from adaspider_jax import prox
from adaspider_jax.data.table import ReadError
from adaspider_jax.estimators.contract import from_oracle
from adaspider_jax.estimators.ledger import Ledger
from adaspider_jax.estimators.page import estimate_by_page
from adaspider_jax.estimators.spider import estimate_by_spider
from adaspider_jax.estimators.storm import estimate_by_storm
from adaspider_jax.estimators.svrg import estimate_by_svrg
from adaspider_jax.optimizers.adaspider import adaspider, adaspider_diag
from adaspider_jax.optimizers.adasvrg import adasvrg
from adaspider_jax.optimizers.autospider.method import autospider
from adaspider_jax.optimizers.katyusha_xw import katyusha_xw
from adaspider_jax.optimizers.newton import newton
from adaspider_jax.optimizers.page import page
from adaspider_jax.optimizers.sarah_plus import sarah_plus
from adaspider_jax.optimizers.spider import spider
from adaspider_jax.optimizers.spiderboost import spiderboost
from adaspider_jax.optimizers.storm import storm, storm_plus
from adaspider_jax.optimizers.svrg import svrg
from adaspider_jax.problem.finite_sum import FiniteSum
from adaspider_jax.problem.oracle import Oracle
from adaspider_jax.runtime.checkpoints.store import CheckpointError
from adaspider_jax.runtime.covariance import covariance
from adaspider_jax.runtime.estimate import Covariance
from adaspider_jax.runtime.minimize import minimize
from adaspider_jax.runtime.plotting import plot
from adaspider_jax.runtime.result import ConvergenceWarning, History, Record, Result
from adaspider_jax.solver.epoch import EpochInfo, run_epoch
from adaspider_jax.solver.solution import Solution
from adaspider_jax.solver.solve import solve
from adaspider_jax.solver.status import Status
from adaspider_jax.steps.adaspider import scale_by_adaspider
from adaspider_jax.steps.rule import StepRule, descend_by, scale_by

__all__ = [
    "CheckpointError",
    "ConvergenceWarning",
    "Covariance",
    "EpochInfo",
    "FiniteSum",
    "History",
    "Ledger",
    "Oracle",
    "ReadError",
    "Record",
    "Result",
    "Solution",
    "Status",
    "StepRule",
    "adaspider",
    "adaspider_diag",
    "adasvrg",
    "autospider",
    "covariance",
    "descend_by",
    "estimate_by_page",
    "estimate_by_spider",
    "estimate_by_storm",
    "estimate_by_svrg",
    "from_oracle",
    "katyusha_xw",
    "minimize",
    "newton",
    "page",
    "plot",
    "prox",
    "run_epoch",
    "sarah_plus",
    "scale_by",
    "scale_by_adaspider",
    "solve",
    "spider",
    "spiderboost",
    "storm",
    "storm_plus",
    "svrg",
]
