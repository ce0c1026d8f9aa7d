"""The end of a step, which needs values on the host: its metrics, and finding divergence."""

import math
from typing import Any, NamedTuple

import numpy as np

from afl_sim.base import errors
from afl_sim.core.asm import snapshots
from afl_sim.core.state import Ledger, State
from afl_sim.timing import Event

_ADVICE = "Lower a learning rate, or set skip_nonfinite to skip and count these."


class Receipt(NamedTuple):
    """What the server block leaves to be read, of consecutive arrivals in one round."""

    events: list[Event]
    losses: Any  # NaN where an update is not finite; any after the last event's mean nothing
    version_is_finite: Any  # None unless the last event made a version


def settle(before: State, after: State, receipt: Receipt, skip_nonfinite: bool) -> State:
    """Completes `after`, which has its arrays but not its counts, from the settled state before."""
    old, number = before.ledger, before.version + 1
    accepted, loss_sum = old.accepted, old.loss_sum
    skipped_updates, skipped_rounds = before.skipped_updates, before.skipped_rounds
    for event, loss in zip(receipt.events, np.asarray(receipt.losses).tolist(), strict=False):
        if math.isfinite(loss):
            accepted, loss_sum = accepted + 1, loss_sum + loss
        elif skip_nonfinite:
            skipped_updates += 1
        else:
            raise errors.DivergenceError(
                f"The update of client {event.client} in round {number} is not finite. {_ADVICE}"
            )
    staleness = [event.staleness for event in receipt.events]
    ledger = after.ledger._replace(
        last_round=old.last_round,
        totals=old.totals.plus(receipt.events),
        accepted=accepted,
        loss_sum=loss_sum,
        staleness_sum=old.staleness_sum + sum(staleness),
        staleness_max=max(old.staleness_max, *staleness),
    )
    if event.committed:
        if not receipt.version_is_finite:
            if not skip_nonfinite:
                raise errors.DivergenceError(
                    f"The model is not finite after round {number}, which client {event.client} "
                    f"completed. Did the updates' weights sum to 0? {_ADVICE}"
                )
            skipped_rounds += 1
        ledger = Ledger(
            ledger.buffer_size, ledger.stats, _describe_round(after, ledger), ledger.totals
        )
    return after.replace(
        ledger=ledger, skipped_updates=skipped_updates, skipped_rounds=skipped_rounds
    )


def _describe_round(state: State, ledger: Ledger) -> dict[str, Any]:
    size = state.arrivals - (ledger.last_round["arrivals"] if ledger.last_round else 0)
    return {
        "arrivals": state.arrivals,
        "time": state.time,
        "train_loss": ledger.loss_sum / ledger.accepted if ledger.accepted else math.nan,
        "staleness_mean": ledger.staleness_sum / size,
        "staleness_max": ledger.staleness_max,
        "live_versions": len(snapshots(state.asm)),
    }
