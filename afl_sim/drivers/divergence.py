"""What a driver gives, and the errors that follow from it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from afl_sim.base.errors import DivergenceError
from afl_sim.core import CLIENTS
from afl_sim.timing import Event

_ADVICE = "Lower a learning rate, or set skip_nonfinite to skip and count these."


class Served(NamedTuple):
    """Some consecutive arrivals. Their arrays may still be in the making."""

    state: Any  # after them, but with the ledger of some earlier state
    events: list[Event]
    losses: Any  # the loss of each, and maybe for padding
    is_finite: Any = True  # the version that the last of them makes, if any
    messages: Sequence[Any] = ()
    parts: Any = None  # in place of the losses: what was served in another order, and each's place


def checked_losses(served: Served) -> list[float]:
    """Waits for them, and raises at a divergence."""
    if served.parts:
        found = [loss for part in served.parts[0] for loss in checked_losses(part)]
        return [found[place] for place in served.parts[1]]
    losses, last = np.asarray(served.losses).tolist()[: len(served.events)], served.events[-1]
    if math.inf in losses:
        event = served.events[losses.index(math.inf)]
        raise DivergenceError(
            f"The update of {_sender(event)} in round {event.round} is not finite. {_ADVICE}"
        )
    if not served.is_finite:
        raise DivergenceError(
            f"The model is not finite after round {last.round}, which {_sender(last)} "
            f"completed. Did the updates' weights sum to 0? {_ADVICE}"
        )
    return losses


def _sender(event: Event) -> str:
    return f"{'client' if event.link == CLIENTS else f'{event.link!r} from node'} {event.client}"
