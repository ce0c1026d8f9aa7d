"""The bytes that a simulation's jobs send and receive."""

import logging
import math

from afl_sim.algorithms import Algorithm
from afl_sim.base import errors, traffic
from afl_sim.base.records import Tree, count_bytes

_log = logging.getLogger(__name__)


def count_job_bytes(
    algorithm: Algorithm, params: Tree, stats: Tree, shared: Tree
) -> tuple[int, int]:
    """One job's upload and download."""
    (errors.NON_NEGATIVE | errors.NONE).check(upload_bytes=algorithm.upload_bytes)
    effect = traffic.in_turn(algorithm.client.traffic, algorithm.aggregator.traffic)
    own = effect(traffic.of_model(params, count_bytes(shared)))
    beside = 0 if algorithm.client.keeps_stats else count_bytes(stats)
    if algorithm.upload_bytes is not None:
        return math.ceil(algorithm.upload_bytes), own.down + beside
    if own.is_guess:
        _log.warning(
            "What your own transform gives is counted as a dense update. If it compresses, set "
            "algorithm.upload_bytes."
        )
    return own.up + beside, own.down + beside
