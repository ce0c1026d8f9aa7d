"""Sync rounds whose clients are chosen by their losses."""

import itertools
import math
from collections.abc import Generator, Iterable
from typing import Annotated, Any

import numpy as np

from afl_sim.base import errors
from afl_sim.base.declarations import checked
from afl_sim.timing.jobs import Job
from afl_sim.timing.server import Server

_EXPLORATION_DECAY, _LEAST_EXPLORATION = 0.98, 0.3
_PREFERRED_PERCENTILE = 30  # FedScale's. Oort's own code starts at 10, and raises it as it goes


@checked
def power_of_choice(
    server: Server, *, candidates: Annotated[int | None, errors.CLIENTS] = None
) -> Generator[Any, Any, None]:
    """Of d clients drawn by their size, the B with the highest loss train (Cho et al. 2020).

    d is `candidates`, by default 2B. The loss is the current model's, on all of a client's training
    examples. Probing takes no simulated time, and its bytes are not counted.
    """
    size = server.buffer_size
    if (candidates or size) < size:
        raise errors.ArgumentError("candidates", f"must be at least the buffer size, {size:,}.")
    server.set_weights(server.sizes)
    while (drawn := server.draw(candidates or 2 * size)) or server.offline:
        losses = yield server.probe(drawn)
        yield from _round(server, [drawn[i] for i in np.argsort(-losses, kind="stable")[:size]])


@checked
def oort(
    server: Server,
    *,
    exploration: Annotated[float, errors.number(0, 1)] = 0.9,
    preferred_duration: Annotated[float | None, errors.POSITIVE] = None,
    utility: Annotated[str, errors.one_of(["rms", "mean"])] = "rms",
) -> Generator[Any, Any, None]:
    """Trains the clients of the highest utility, and explores unseen ones (Lai et al. 2021).

    In round r, a client that last trained in round q has the utility
    (u + sqrt(0.1 log(r) / q)) * min(1, T / its last duration)^2. u is m_i times its loss, scaled
    to [0, 1] over the clients seen, with m_i = min(n_i, steps * batch size). T is
    `preferred_duration`, by default the 30th percentile of their last durations. The share
    `exploration` of the places goes to unseen clients, drawn in proportion to m_i. It falls by 2%
    in each round, to 0.3.

    The loss is the root mean square over the client's examples, at the model that it last started
    from. With `utility="mean"` it is the mean training loss of that job, which needs no pass over
    the examples.

    The authors' code takes a moving average of the squares during the job. It also knows the
    durations of unseen clients, adapts T, clips u, can keep a blacklist, and draws among the best
    where we take them. SymbioticLab/Oort starts T at the 10th percentile, and FedScale at the 30th.
    """
    reward, last_round, duration = np.zeros((3, server.num_clients))
    seen, size, least = np.zeros(0, int), server.buffer_size, min(exploration, _LEAST_EXPLORATION)
    examples = np.minimum(server.sizes, server.steps * server.batch_size)
    server.set_weights(examples)
    while True:
        exploration = max(least, exploration * _EXPLORATION_DECAY)
        ranked = seen
        if len(seen):
            scaled = (reward[seen] - reward[seen].min()) / (np.ptp(reward[seen]) or 1)
            bonus = np.sqrt(0.1 * math.log(server.version + 1) / last_round[seen])
            low = np.sort(duration[seen])[len(seen) * _PREFERRED_PERCENTILE // 100]
            speed = (preferred_duration or low) / duration[seen]
            ranked = seen[np.argsort(-(scaled + bonus) * np.minimum(1, speed) ** 2, kind="stable")]
        known = list(itertools.islice(filter(server.is_online, ranked), size))
        unseen = server.draw(size - min(len(known), int(size * (1 - exploration))))
        if not (known or unseen or server.offline or len(seen)):
            return
        chosen = [*unseen, *known[: size - len(unseen)]]
        # With nobody online, the best that are known begin when they return.
        chosen = chosen or ([] if server.offline else list(ranked[:size]))
        probed = (yield server.probe(chosen, power=2)) if utility == "rms" else ()
        jobs, losses = (yield from _round(server, chosen)), dict(zip(chosen, probed, strict=False))
        if utility == "mean":
            means = yield server.losses(jobs)
            losses = dict(zip((job.client for job in jobs), means, strict=True))
        for job in jobs:
            reward[job.client] = examples[job.client] * np.nan_to_num(losses[job.client])
            duration[job.client] = max(job.end_time - job.start_time, 1e-12)  # type: ignore[operator]
            if not last_round[job.client]:
                seen = np.append(seen, job.client)
                server.rest(job.client, math.inf)  # so that `draw` gives only unseen clients
            last_round[job.client] = server.version


def _round(server: Server, clients: Iterable[int]) -> Generator[Any, Any, list[Job]]:
    """Gives the jobs that were not lost. Without clients, it waits for one to come online."""
    jobs = [server.start(client) for client in clients]
    if not jobs:
        yield server.wait(online=True)
    while server.running:
        server.take((yield server.wait()))
    server.commit()
    return [job for job in jobs if not job.lost]
