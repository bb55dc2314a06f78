"""The scaling law of Gao et al. (arXiv 2406.04093), for F features of which k are active:

FVU = exp(α + β_k·ln k + β_F·ln F + γ·ln k·ln F) + exp(ζ + η·ln k)
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from vitscope.runs.records import Record

PARAMETERS = 6


@dataclass(frozen=True, eq=False)
class ScalingLaw(Record):
    """The law FVU = exp(α + β_k·ln k + β_F·ln F + γ·ln k·ln F) + exp(ζ + η·ln k), fitted to some runs.

    Attributes:
        alpha: α.
        beta_k: β_k.
        beta_features: β_F.
        gamma: γ.
        zeta: ζ.
        eta: η.
        fitted: The FVU that the law gives for each run.
        worst_error: Its largest relative error on those runs.
    """

    alpha: float
    beta_k: float
    beta_features: float
    gamma: float
    zeta: float
    eta: float
    fitted: list[float]
    worst_error: float


def _log_fvu(parameters: Sequence[float], features: np.ndarray, k: np.ndarray) -> np.ndarray:
    alpha, beta_k, beta_features, gamma, zeta, eta = parameters
    f, k = np.log(features), np.log(k)
    result: np.ndarray = np.logaddexp(alpha + beta_k * k + beta_features * f + gamma * k * f, zeta + eta * k)
    return result


def fit_law(runs: Sequence[Mapping[str, Any]]) -> ScalingLaw | None:
    """Fit the law by least squares on ln FVU. Return None if there are too few runs, sizes or values of k."""
    features, k, fvu = (np.array([run[name] for run in runs], dtype=float) for name in ("features", "k", "fvu"))
    if len(runs) <= PARAMETERS or min(len(set(features)), len(set(k))) < 2:
        return None
    start = [0.0, -0.3, -0.1, 0.0, float(np.log(fvu.min() / 2)), 0.0]
    best = least_squares(lambda parameters: _log_fvu(parameters, features, k) - np.log(fvu), start).x
    fitted = np.exp(_log_fvu(best, features, k))
    alpha, beta_k, beta_features, gamma, zeta, eta = best.tolist()
    worst_error = float(np.abs(fitted / fvu - 1).max())
    return ScalingLaw(alpha, beta_k, beta_features, gamma, zeta, eta, fitted.tolist(), worst_error)
