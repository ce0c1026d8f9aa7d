"""The data and the schedule of the baselines without federation: `local` and `centralized`."""

from collections.abc import Iterator

import numpy as np

from afl_sim.algorithms import Algorithm
from afl_sim.base import errors
from afl_sim.clients.client import count_steps
from afl_sim.data import Data
from afl_sim.timing.events import ARRIVE, COMMIT, START, Action
from afl_sim.timing.schedule import Schedule, Traits, actions, for_workload
from afl_sim.timing.workload import Workload


def rearranged(
    data: Data, schedule: Schedule, algorithm: Algorithm
) -> tuple[Data, Schedule, Algorithm]:
    """Everyone works in every round. Those end when the federation's would without transfers."""
    if schedule.traits.is_custom:
        raise errors.InputError(f"{algorithm.baseline} has no clients for a policy to choose.")
    client, names = algorithm.client, schedule.names
    work = count_steps(client, data.units), client.batch_size or 0, np.zeros(data.num_clients)
    federated = for_workload(schedule, Workload(data.sizes, *work))
    if algorithm.baseline == "centralized":
        client, names = client.replace(steps=client.steps * schedule.buffer_size), None
        data = _pooled(data)
    elif orphans := (data.test_clients < 0).sum():
        raise errors.InputError(
            f"algorithm.name=local has no model for the {orphans:,} test examples whose clients "
            "do not train."
        )
    count = data.num_clients

    def play(workload: object = None) -> Iterator[Action]:
        yield from ((START, 0.0, node, None) for node in range(count))
        for time in (action[1] for action in actions(federated) if action[0] == COMMIT):
            yield from ((ARRIVE, time, node, None) for node in range(count))
            yield COMMIT, time, 0, None
            yield from ((START, time, node, None) for node in range(count))

    traits = Traits(is_finite=schedule.traits.is_finite)
    rounds = Schedule(play, count, count, names, schedule.ending, traits)
    return data, rounds, algorithm.replace(client=client)


def _pooled(data: Data) -> Data:
    names = "preprocess", "augment", "validation", "class_names", "feature_names", "groups"
    same = {name: getattr(data, name) for name in names}
    same["validation_clients"] = np.zeros_like(data.validation_clients)
    together = Data(data.train, data.test, np.zeros_like(data.clients), **same)
    together.test_clients = data.test_clients
    return together
