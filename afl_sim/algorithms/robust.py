"""Against updates that are wrong on purpose, by a reduction of the whole buffer.

Each takes `premix`, which is `nnm` or `bucketing` and goes first, and `byzantine`, the number f of
bad updates in a buffer. In a config with an attack, f follows from its settings.
"""

from typing import Annotated

from afl_sim import aggregators
from afl_sim.aggregators.robust import BYZANTINE, KRUM_SPARE, PREMIX, TRIM
from afl_sim.algorithms.protocol import Algorithm, ServerRate
from afl_sim.base import errors
from afl_sim.base.declarations import checked, with_traits
from afl_sim.clients.client import Client

Byzantine = Annotated[int | None, BYZANTINE]
Premix = Annotated[str | None, PREMIX]


@checked
def median(
    client: Client,
    *,
    server_learning_rate: ServerRate = 1.0,
    premix: Premix = None,
    byzantine: Byzantine = None,
) -> Algorithm:
    """x += eta * each coordinate's median delta (Yin et al. 2018, who send gradients).

    Args:
        premix: `nnm` replaces each delta by the mean of its B - f nearest first, and `bucketing`
            averages random pairs.
        byzantine: f, where the rule or `nnm` needs it. By default the largest with B >= 2f + 3.
    """
    rule = aggregators.median(server_learning_rate, premix=premix, byzantine=byzantine)
    return Algorithm(client, rule)


@checked
def trimmed_mean(
    client: Client,
    *,
    server_learning_rate: ServerRate = 1.0,
    trim: Annotated[float, TRIM] = 0.3,
    premix: Premix = None,
    byzantine: Byzantine = None,
) -> Algorithm:
    """x += eta * each coordinate's mean without floor(trim * B) at either end (Yin et al. 2018).

    Args:
        trim: the share to cut at each end, from 0 to below 0.5. With an attack, a config has f / B.
        premix: as in `median`.
        byzantine: as in `median`.
    """
    rule = aggregators.trimmed_mean(server_learning_rate, trim, premix=premix, byzantine=byzantine)
    return Algorithm(client, rule)


@with_traits(spare=KRUM_SPARE)
@checked
def krum(
    client: Client,
    *,
    server_learning_rate: ServerRate = 1.0,
    byzantine: Byzantine = None,
    premix: Premix = None,
) -> Algorithm:
    """x += eta * the delta closest to its B - f - 2 nearest neighbours (Blanchard et al. 2017).

    `byzantine` and `premix` are as in `median`, but B must be at least 2f + 3. The paper sends
    gradients. ByzFL counts one neighbour more.
    """
    return Algorithm(client, aggregators.krum(server_learning_rate, byzantine, premix=premix))


@checked
def multi_krum(
    client: Client,
    *,
    server_learning_rate: ServerRate = 1.0,
    premix: Premix = None,
    byzantine: Byzantine = None,
) -> Algorithm:
    """x += eta * the mean of the B - f deltas closest to their B - f - 1 nearest others.

    This is ByzFL's form of the rule of Blanchard et al. 2017. `premix` and `byzantine` are as in
    `median`.
    """
    rule = aggregators.multi_krum(server_learning_rate, premix=premix, byzantine=byzantine)
    return Algorithm(client, rule)


@checked
def geometric_median(
    client: Client,
    *,
    server_learning_rate: ServerRate = 1.0,
    premix: Premix = None,
    byzantine: Byzantine = None,
) -> Algorithm:
    """x += eta * the point with the least sum of distances to the deltas (Pillutla et al. 2022).

    The paper stops after a few passes of Weiszfeld's iteration, and ours converges. `premix` and
    `byzantine` are as in `median`.
    """
    rule = aggregators.geometric_median(server_learning_rate, premix=premix, byzantine=byzantine)
    return Algorithm(client, rule)


@checked
def centered_clipping(
    client: Client,
    *,
    server_learning_rate: ServerRate = 1.0,
    radius: Annotated[float | None, errors.POSITIVE] = None,
    premix: Premix = None,
    byzantine: Byzantine = None,
) -> Algorithm:
    """c += mean((delta - c) min(1, radius / |delta - c|)); x += eta c (Karimireddy et al. 2021).

    Args:
        radius: in units of an update. The paper fixes it. By default, ours is each round's median
            of those norms.
        premix: as in `median`.
        byzantine: as in `median`.
    """
    rule = aggregators.centered_clipping(
        server_learning_rate, radius, premix=premix, byzantine=byzantine
    )
    return Algorithm(client, rule)
