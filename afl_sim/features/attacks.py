"""An attack as an addition to a simulation's data, schedule and spec."""

import copy
from collections.abc import Iterator, Sequence

import numpy as np

from afl_sim.aggregators import attacks
from afl_sim.aggregators.attacks import Attack
from afl_sim.base import errors
from afl_sim.core import CLIENTS, Counter, Ledger, Row, Spec
from afl_sim.data import Data
from afl_sim.features import rounds
from afl_sim.timing.events import ARRIVE, COMMIT, Action, Event
from afl_sim.timing.schedule import Schedule, replayed


def rearranged(data: Data, schedule: Schedule, attack: Attack) -> tuple[Data, Schedule]:
    """Attackers own no test examples, and those that see a round's updates come last in it."""
    if not isinstance(attack, Attack):
        raise errors.ArgumentError("attack", "must be an afl.Attack.")
    check_clients(attack, data.num_clients)
    waits = attacks.sees(attack) and schedule.traits.is_sync
    if waits and schedule.buffer_size == 1:
        raise errors.InputError("In sync rounds of one client, an attacker sees no honest update.")
    attackers, data = frozenset(map(int, attack.clients)), copy.copy(data)
    data.test_clients = np.where(np.isin(data.test_clients, attack.clients), -1, data.test_clients)
    if attack.name == "label_flip":
        data.train = data.train | {"y": _flipped(data, attack)}

    def attackers_last(actions: Iterator[Action]) -> Iterator[Action]:
        held = []
        for kind, time, client, detail in actions:
            if kind == ARRIVE and client in attackers:
                held.append((client, detail))
                continue
            if kind == COMMIT:
                yield from ((ARRIVE, time, *job) for job in held)
                held = []
            yield kind, time, client, detail

    return data, replayed(schedule, attackers_last) if waits else schedule


def check_clients(attack: Attack, count: int) -> None:
    if (last := max(attack.clients, default=0)) >= count:
        problem = f"names the client {last:,}, but they are 0 to {count - 1:,}."
        raise errors.ArgumentError("attack.clients", problem)
    if len(attack.clients) == count:
        raise errors.InputError(f"All {count:,} clients attack, so there is no honest update.")


def counting(spec: Spec, attack: Attack) -> Spec:
    """The attack itself is `attacks.attacked`, around the aggregator."""
    attackers = frozenset(map(int, attack.clients))

    def add(count: int, events: Sequence[Event]) -> int:
        return count + sum(event.client in attackers for event in events if event.link == CLIENTS)

    def columns(ledger: Ledger) -> Row:
        arrivals = max(rounds.of(ledger).so_far.arrivals, 1)
        return {"attacker_share": ledger.counts.get("attacks", 0) / arrivals}

    terms = attack.name, attackers, attack.strength
    spec = spec.plus(terms={"attack. Give them one list of attack.clients": terms})
    return spec.plus(counters={"attacks": Counter(0, add)}, columns=[columns])


def _flipped(data: Data, attack: Attack) -> np.ndarray:
    y = data.train.get("y")
    if y is None or y.ndim != 1 or y.dtype.kind not in "iu" or y.min() < 0:
        raise errors.InputError("label_flip needs one class for each example, as its y.")
    last = len(data.class_names) - 1 if data.class_names else max(y.max(), data.test["y"].max())
    return np.where(np.isin(data.clients, attack.clients), last - y, y).astype(y.dtype)
