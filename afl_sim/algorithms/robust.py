"""Against updates that are wrong on purpose."""

from typing import Annotated

from afl_sim import aggregators
from afl_sim.aggregators.robust import BYZANTINE, TRIM
from afl_sim.algorithms.protocol import Algorithm, ServerRate
from afl_sim.base.declarations import checked
from afl_sim.clients.client import Client


@checked
def median(client: Client, *, server_learning_rate: ServerRate = 1.0) -> Algorithm:
    """x += eta * each coordinate's median delta (Yin et al. 2018, who send gradients)."""
    return Algorithm(client, aggregators.median(server_learning_rate))


@checked
def trimmed_mean(
    client: Client, *, server_learning_rate: ServerRate = 1.0, trim: Annotated[float, TRIM] = 0.3
) -> Algorithm:
    """x += eta * each coordinate's mean without floor(trim * B) at either end (Yin et al. 2018).

    Args:
        trim: the share to cut at each end, from 0 to below 0.5.
    """
    return Algorithm(client, aggregators.trimmed_mean(server_learning_rate, trim))


@checked
def krum(
    client: Client,
    *,
    server_learning_rate: ServerRate = 1.0,
    byzantine: Annotated[int | None, BYZANTINE] = None,
) -> Algorithm:
    """x += eta * the delta closest to its B - f - 2 nearest neighbours (Blanchard et al. 2017).

    f is `byzantine`, by default the largest with B >= 2f + 3. The paper sends gradients.
    """
    return Algorithm(client, aggregators.krum(server_learning_rate, byzantine))
