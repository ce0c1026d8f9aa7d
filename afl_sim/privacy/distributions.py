"""The epsilon of some noisy gradients, by `dp-accounting`'s privacy loss distribution.

Its rounding is pessimistic, so each epsilon is an upper bound, and about 0.01% above the limit.
"""

import functools
import math
from typing import Any

from afl_sim.privacy import bounds

_POINTS_IN_A_DEVIATION, _MAX_POINTS = 30, 10_000  # of one step's loss
_TOLERANCE, _DIGITS = 2e-4, 4  # of a noise that is found


@functools.lru_cache(maxsize=100_000)
def epsilon(share: float, noise: float, count: int, delta: float) -> float:
    """After `count` gradients, each of a Poisson sample of that `share` of the examples."""
    import dp_accounting

    if not (count and noise):
        return math.inf if count else 0.0
    if share == 1:
        return float(dp_accounting.get_epsilon_gaussian(noise / math.sqrt(count), delta))
    return float(_composed(share, noise, count).get_epsilon_for_delta(delta))


@functools.lru_cache(maxsize=1024)
def _composed(share: float, noise: float, count: int) -> Any:
    """From powers of two, so that a run's next count takes a convolution or two."""
    from dp_accounting.pld import privacy_loss_distribution

    if count > 1:
        low = count & -count if count & (count - 1) else count // 2
        return _composed(share, noise, count - low).compose(_composed(share, noise, low))
    deviation = share * math.sqrt(math.expm1(min(noise**-2, 4)))
    largest = min(10 / noise + noise**-2 / 2, 1e6)
    reach = math.log1p(share * math.expm1(largest)) if largest < 100 else largest
    interval = max(deviation / _POINTS_IN_A_DEVIATION, reach / _MAX_POINTS)
    return privacy_loss_distribution.from_gaussian_mechanism(
        noise, value_discretization_interval=interval, sampling_prob=share
    )


@functools.lru_cache(maxsize=100_000)
def least_noise(share: float, count: int, budget: float, delta: float) -> float:
    """To four digits, rounded up."""
    from scipy.optimize import brentq

    def excess(log_noise: float) -> float:
        found = epsilon(share, math.exp(log_noise), count, delta)
        return math.log(min(max(found / budget, 1e-9), 1e9))

    # The search starts where the central limit theorem puts it.
    mu = 1 / bounds.least_noise(lambda z: bounds.gaussian_epsilon(1 / z, delta), budget, 1e9)
    near = -math.log(math.log1p((mu / share) ** 2 / count)) / 2
    step = math.copysign(0.05, excess(near))
    while excess(near + step) * step > 0:
        near, step = near + step, 2 * step
    noise = math.exp(brentq(excess, *sorted((near, near + step)), xtol=_TOLERANCE))
    places = _DIGITS - 1 - math.floor(math.log10(noise))
    noise = round(math.ceil(noise * 10.0**places) / 10.0**places, places)
    while epsilon(share, noise, count, delta) > budget:
        noise = round(noise + 10.0**-places, places)
    return noise
