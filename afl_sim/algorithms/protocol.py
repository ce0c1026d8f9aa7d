"""What an algorithm is, the settings that many have, and the bytes of its jobs."""

import dataclasses
import math
import numbers
from typing import Annotated

from afl_sim.aggregators import Aggregator
from afl_sim.base import errors, traffic
from afl_sim.base.declarations import OF_CLIENT
from afl_sim.base.records import Record, Tree, count_bytes
from afl_sim.clients.client import Client
from afl_sim.clients.composition import effect_of

Positive = Annotated[float, errors.POSITIVE]
Decay = Annotated[float, errors.DECAY]
ServerRate = Positive
Pull = Annotated[float, errors.NON_NEGATIVE, OF_CLIENT]
UPLOAD_BYTES = errors.NON_NEGATIVE | errors.one_of(["dense"])


@dataclasses.dataclass(frozen=True)
class Algorithm(Record):
    """How clients train, and what the server does with their updates.

    Args:
        client: what a job does.
        aggregator: the server's rule.
        upload_bytes: the size of an update, for a compressor of your own.
        baseline: set by `local` and `centralized`, which change the schedule.

    Examples:
        >>> from afl_sim.aggregators import median
        >>> algorithm = Algorithm(Client(steps=5), median())
    """

    client: Client
    aggregator: Aggregator
    upload_bytes: float | None = None
    baseline: str | None = None


def count_job_bytes(
    algorithm: Algorithm, params: Tree, stats: Tree, shared: Tree
) -> tuple[int, int]:
    """One job's upload and download."""
    (UPLOAD_BYTES | errors.NONE).check(upload_bytes=algorithm.upload_bytes)
    effect = traffic.in_turn(effect_of(algorithm.client), algorithm.aggregator.traffic)
    own = effect(traffic.of_model(params, count_bytes(shared)))
    beside = 0 if algorithm.client.keeps_stats else count_bytes(stats)
    if isinstance(algorithm.upload_bytes, numbers.Real):
        return math.ceil(algorithm.upload_bytes), own.down + beside
    if own.is_guess and algorithm.upload_bytes is None:
        raise errors.InputError(
            "Bytes are counted, but the size of what your own transform or client.finish sends is "
            "unknown. Set algorithm.upload_bytes to that size, or to dense."
        )
    return own.up + beside, own.down + beside
