"""The part of a step that needs values on the host: its metrics, and finding divergence.

Reading a value waits for the device. The next step needs none, so `run` reads them late.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from afl_sim import errors
from afl_sim.asm import snapshots
from afl_sim.state import State, Tally
from afl_sim.timing import Event

_ADVICE = "Lower a learning rate, or set skip_nonfinite to skip and count these."


class Receipt(NamedTuple):
    """What is left to read of some consecutive arrivals in one round."""

    events: list[Event]
    losses: Any  # NaN where an update is not finite; padding may follow
    sound: Any  # whether the new version, if there is one, is finite


def settle(before: State, after: State, receipt: Receipt, skip_nonfinite: bool) -> State:
    """Completes `after`, which has its arrays but not its counts, from the whole state before."""
    _, _, accepted, loss_sum, staleness_sum, staleness_max = before._tally
    updates, rounds, record = before.skipped_updates, before.skipped_rounds, before._last_round
    number = before.version + 1
    for event, loss in zip(receipt.events, np.asarray(receipt.losses).tolist(), strict=False):
        staleness_sum += event.staleness
        staleness_max = max(staleness_max, event.staleness)
        if math.isfinite(loss):
            accepted, loss_sum = accepted + 1, loss_sum + loss
        elif skip_nonfinite:
            updates += 1
        else:
            raise errors.DivergenceError(
                f"The update of client {event.client} in round {number} is not finite. {_ADVICE}"
            )
    tally = Tally(*after._tally[:2], accepted, loss_sum, staleness_sum, staleness_max)
    if event.committed:
        if not receipt.sound:
            if not skip_nonfinite:
                raise errors.DivergenceError(
                    f"The model is not finite after round {number}, which client {event.client} "
                    f"completed. Did the updates' weights sum to 0? {_ADVICE}"
                )
            rounds += 1
        tally = Tally(tally.stats)
        record = {
            "arrivals": after.arrivals,
            "time": after.time,
            "train_loss": loss_sum / accepted if accepted else math.nan,
            "staleness_mean": staleness_sum / (after.arrivals // number),
            "staleness_max": staleness_max,
            "live_versions": len(snapshots(after.asm)),
        }
    return after.replace(
        _tally=tally, _last_round=record, skipped_updates=updates, skipped_rounds=rounds
    )
