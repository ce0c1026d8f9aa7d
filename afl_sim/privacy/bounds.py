"""From noise to epsilon, and back."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

_NEWTON_STEPS = 12


def gaussian_epsilon(mu: ArrayLike, delta: float) -> Any:
    """The least epsilon of a Gaussian mechanism whose sensitivity is `mu` times its deviation.

    It solves Phi(mu/2 - eps/mu) - exp(eps) Phi(-mu/2 - eps/mu) = `delta`, for each element.

    Examples:
        >>> print(f"{gaussian_epsilon(1.0, 1e-5):.4f}")
        4.3772
    """
    from scipy.special import erf, log_ndtr, ndtri

    mu = np.asarray(mu, float)
    # The first term alone gives a bound. From there Newton's method stays above the root, since
    # the logarithm of delta is concave.
    epsilon = mu * (mu / 2 - ndtri(delta))
    with np.errstate(all="ignore"):
        for _ in range(_NEWTON_STEPS):
            first = log_ndtr(mu / 2 - epsilon / mu)
            second = epsilon + log_ndtr(-mu / 2 - epsilon / mu)
            log_delta = first + np.log1p(-np.exp(second - first))
            step = (math.log(delta) - log_delta) * np.exp(log_delta - second)
            epsilon = np.where(np.isfinite(step), epsilon - step, epsilon)
    return np.where(erf(mu / math.sqrt(8)) <= delta, 0.0, epsilon)[()]


def sampled_epsilon(clients: int, drawn: int, rounds: int, noise: float, delta: float) -> float:
    """If each round is a secret, uniform draw. `noise` is in units of one update's bound."""
    from dp_accounting import rdp

    if not (noise and rounds):
        return math.inf if rounds else 0.0
    orders, divergences = _one_sampled_round(clients, drawn, noise)
    return float(rdp.compute_epsilon(orders, rounds * divergences, delta)[0])


@functools.lru_cache(maxsize=8)
def _one_sampled_round(clients: int, drawn: int, noise: float) -> tuple[np.ndarray, np.ndarray]:
    import dp_accounting as dp

    # Its analysis replaces one client by another, whose updates may lie two bounds apart.
    accountant = dp.rdp.RdpAccountant(neighboring_relation=dp.NeighboringRelation.REPLACE_ONE)
    release = dp.GaussianDpEvent(noise / 2)
    accountant.compose(dp.SampledWithoutReplacementDpEvent(clients, drawn, release))
    return accountant.orders, accountant.rdp


def least_noise(epsilon_at: Callable[[float], float], budget: float, enough: float) -> float:
    """The least noise that is within the budget, or `enough` if no lower one is."""
    from scipy.optimize import brentq

    if epsilon_at(low := enough) >= budget:
        return enough
    while epsilon_at(low := low / 2) < budget:
        enough = low
    return float(brentq(lambda noise: epsilon_at(noise) - budget, low, enough, rtol=1e-7))
