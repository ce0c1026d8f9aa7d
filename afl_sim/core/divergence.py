"""The errors that a driver raises from what the step tells it."""

import math
from collections.abc import Sequence

from afl_sim.base.errors import DivergenceError
from afl_sim.core.step import StepInfo
from afl_sim.timing import Event

_ADVICE = "Lower a learning rate, or set skip_nonfinite to skip and count these."


def check(events: Sequence[Event], info: StepInfo) -> None:
    """For arrivals of one round. `info` is on the host, and may have losses of filler too."""
    number = events[0].round
    for event, loss in zip(events, info.losses, strict=False):
        if not math.isfinite(loss):
            raise DivergenceError(
                f"The update of client {event.client} in round {number} is not finite. {_ADVICE}"
            )
    if not info.is_finite:
        raise DivergenceError(
            f"The model is not finite after round {number}, which client {events[-1].client} "
            f"completed. Did the updates' weights sum to 0? {_ADVICE}"
        )
