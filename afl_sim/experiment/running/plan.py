"""What a run will do and the memory that it needs, found without training."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from afl_sim.base import errors
from afl_sim.base.logs import EMPTY, Log
from afl_sim.base.machines import host_memory_limit
from afl_sim.experiment.settings import naming
from afl_sim.experiment.settings.build import Built
from afl_sim.experiment.settings.config import Config
from afl_sim.privacy.settings import NotPrivateError
from afl_sim.simulation import inspection
from afl_sim.timing import Schedule, Statistics
from afl_sim.timing.events import UnansweredError
from afl_sim.timing.schedule import UNBOUNDED
from afl_sim.timing.traces import client_names
from afl_sim.topologies.graphs import spectral_gap

MAX_ARRIVALS = 1_000_000  # that are looked at
_NAMES_SHOWN = 40


def statistics(built: Built, rounds: int | None, answers: Log = EMPTY) -> Statistics:
    schedule = built.simulation.schedule.given(answers)
    most = _most_rounds(schedule)
    rounds = most if rounds is None else min(most, rounds)
    return schedule.statistics(rounds, time=built.config.stop.time)


def _most_rounds(schedule: Schedule) -> int:
    return max(1, MAX_ARRIVALS // schedule.round_length)


def check(built: Built) -> None:
    """Finds before any work what would otherwise end the run in its first round, or for memory."""
    inspection.execution(built.simulation)
    stop = built.config.stop
    if built.simulation.privacy and (stop.patience or stop.accuracy):
        reason = "scores without noise would choose the last model. Stop by rounds or time"
        raise NotPrivateError("stop.patience" if stop.patience else "stop.accuracy", reason)
    # The schedule is played only if a simple bound on the memory is too high.
    schedule = built.simulation.schedule
    peak = functools.partial(inspection.peak_memory, built.simulation)
    rounds, limit = built.config.stop.rounds, host_memory_limit()
    rounds, clients = 2**31 if rounds is None else rounds, schedule.num_clients
    bound = min(clients, rounds) + 1, min(clients, rounds * schedule.buffer_size)
    if peak(*bound if schedule.traits.is_star else (2 * clients + 1, clients)) <= limit:
        return
    versions, seen = 1, 0
    if peak(versions, seen) <= limit:
        with contextlib.suppress(UnansweredError):
            stats = statistics(built, rounds)
            versions, seen = stats.peak_versions, int(np.count_nonzero(stats.share))
    if (needed := peak(versions, seen)) > limit:
        is_compiled = inspection.is_compiled(built.simulation)
        hint = " execution.compiled=False saves a copy of the examples." if is_compiled else ""
        raise errors.InputError(
            f"This run needs about {needed / 1e9:,.1f} GB of memory ({versions:,} live versions, "
            f"{seen:,} clients seen), but {limit / 1e9:.1f} GB are available. Lower num_clients, "
            "schedule.concurrency, client.batch_size or execution.parallel_clients, or choose a "
            f"rule that keeps less.{hint}"
        )


def outline(built: Built) -> list[str]:
    """The experiment in a few lines."""
    config, sim = built.config, built.simulation
    data, client, facts = sim.data, sim.algorithm.client, inspection.Facts(sim)
    is_custom = config.model.task or config.model.module
    work = f"{client.steps} steps" if client.epochs is None else f"{client.epochs} epochs"
    work += f" of batch {client.batch_size}" if client.batch_size else " on all examples"
    rule = naming.method(config)
    if facts.is_personal:
        whose = "the server's model" if config.test_shared_model else "each client's own model"
        rule += f", tested with {whose}"
    parameters = sum(leaf.size for leaf in jax.tree.leaves(facts.model[0]))
    frozen = sum(leaf.size for leaf in jax.tree.leaves(facts.frozen))
    names, job_bytes = built.dataset.feature_names, facts.job_bytes
    size, traits = sim.schedule.buffer_size, sim.schedule.traits
    varies = traits.rounds_vary or (facts.tree and len({*facts.tree.buffer_sizes}) > 1)
    rounds = f"{'up to ' * bool(varies)}{size:,} arrivals in a round"
    rounds = "rounds that wait for all" if size == UNBOUNDED else rounds
    rounds = (
        f"{size:,} jobs in a round" if facts.peers else rounds + " of an edge" * bool(facts.tree)
    )
    lines = [
        f"data       {config.data.path or config.data.name}: {len(data.clients):,} training "
        f"examples, {config.data.partition} over {data.num_clients:,} clients of "
        f"{data.sizes.min():,} to {data.sizes.max():,}",
        *([f"features   {_some(names)}"] if names else []),
        *_classes(built),
        *(f"note       {note}" for note in built.dataset.notes),
        f"model      {'custom' if is_custom else config.model.name}, {parameters:,} parameters"
        + f", and {frozen:,} more that are frozen" * bool(frozen),
        f"algorithm  {rule}, {work} in a job",
        f"schedule   {naming.schedule(config)}, {rounds}",
        *_topology(built),
        f"stop       {_stop(config)}",
    ]
    if job_bytes and facts.peers:
        lines.append(f"bytes      {facts.peers.size:,} for each model that is sent")
    elif job_bytes:
        lines.append(f"bytes      {job_bytes[0]:,} up and {job_bytes[1]:,} down for a job")
    return [*lines, *_attack(built), *_privacy(built), f"execution  {inspection.execution(sim)}"]


def _classes(built: Built) -> list[str]:
    """With their training examples. A wrong column of labels shows here."""
    names, y = built.dataset.class_names, built.simulation.data.train["y"]
    if not names or y.ndim > 1:
        return []
    counts = np.bincount(y[y >= 0].astype(int), minlength=len(names))
    return [f"classes    {_some([f'{k} ({n:,})' for k, n in zip(names, counts, strict=False)])}"]


def _topology(built: Built) -> list[str]:
    facts, name = inspection.Facts(built.simulation), naming.topology(built.config)
    if peers := facts.peers:
        degrees = list(map(len, peers.neighbours))
        return [
            f"topology   {name} of {len(degrees):,} peers with {_range(degrees)} neighbours each"
        ]
    if not (tree := facts.tree):
        return []
    given = built.config.topology.cloud_algorithm
    rule = given or (built.config.algorithm.name if built.simulation.algorithm.cloud else "fedavg")
    rule, sizes = rule if isinstance(rule, str) else "your rule", list(map(len, tree.members))
    then = "waits" if tree.waits else "goes on"
    return [
        f"topology   {name} with {rule}; each of the {len(sizes):,} has {_range(sizes)} clients, "
        f"reports after {tree.edge_rounds:,} of its rounds, and {then}"
    ]


def _range(values: Any) -> str:
    return " to ".join(f"{value:,g}" for value in sorted({np.min(values), np.max(values)}))


def _stop(config: Config) -> str:
    limits = dataclasses.asdict(config.stop) | {"timeout": config.timeout}
    given = [f"{name} {value:,g}" for name, value in limits.items() if value is not None]
    return ", or ".join(given) or "at the schedule's end"


def _attack(built: Built) -> list[str]:
    if not (attack := inspection.Facts(built.simulation).attack):
        return []
    name, speed = "custom" if callable(attack.name) else attack.name, built.config.attack.speed
    who = f"{len(attack.clients):,} clients" + f" at {speed:g} times their speed" * (speed != 1)
    return [f"attack     {name} by {who}: {_some(list(map(str, attack.clients)), '')}"]


def _privacy(built: Built) -> list[str]:
    if not (privacy := built.simulation.privacy):
        return []
    budget = "" if privacy.epsilon is None else f", for an epsilon of {_range(privacy.epsilon)}"
    noise = f"{privacy.noise} noise with the multiplier {_range(privacy.noise_multiplier)}"
    notes = []
    if privacy.seed is not None:
        notes.append("privacy.seed lets whoever has config.json subtract the noise")
    if inspection.Facts(built.simulation).may_amplify:
        notes.append("an amplified epsilon needs secret draws, and config.json gives them")
    elif privacy.amplify:
        notes.append("privacy.amplify has no effect on this schedule and rule")
    subjects = built.dataset.subjects
    unit = f"each {subjects.name if subjects else 'example'}"
    counts = built.simulation.data.units
    unit = f"{unit} ({counts.sum():,} train, {_range(counts)} in a client), "
    unit *= privacy.unit == "example"
    line = f"privacy    {unit}clip {privacy.clip:g}, {noise}{budget}, at delta {privacy.delta:g}"
    return [line, *(f"note       {note}" for note in notes)]


def _some(names: Sequence[str], where: str = " that config.json lists") -> str:
    more = f", and {len(names) - _NAMES_SHOWN:,} more{where}"
    return ", ".join(names[:_NAMES_SHOWN]) + more * (len(names) > _NAMES_SHOWN)


def forecast(built: Built) -> list[str]:
    """What `--dry_run` adds to the outline."""
    try:
        stats = statistics(built, built.config.stop.rounds)
    except UnansweredError:
        return ["arrivals   are known only in training, since the policy asks for losses"]
    arrivals, seen = len(stats.time), int(np.count_nonzero(stats.share))
    needed = inspection.peak_memory(built.simulation, stats.peak_versions, seen)
    limit = host_memory_limit()
    memory = f"memory     about {needed / 1e9:.2f} GB, of {limit / 1e9:.1f} GB available"
    if not arrivals:
        return ["arrivals   none before the run stops", memory]
    share, rounds = stats.share, len(stats.commit_time)
    first = "the first " * (rounds >= _most_rounds(built.simulation.schedule))
    shares = " ".join(f"{value:.1%}" for value in share)
    if len(share) > 20:
        shares = f"least {share.min():.3%}, median {np.median(share):.3%}, most {share.max():.3%}"
    lines = [
        f"arrivals   {first}{arrivals:,} in {rounds:,} rounds, until time "
        f"{stats.commit_time.max(initial=stats.time[-1]):.6g}; {stats.discarded:,} jobs discarded",
        f"staleness  mean {stats.staleness.mean():.2f}, largest {stats.staleness.max():,}",
        f"shares     {shares} of the arrivals; {len(share) - seen:,} clients never arrive",
        f"versions   at most {stats.peak_versions:,} live at once",
    ]
    if peers := inspection.Facts(built.simulation).peers:
        gap = spectral_gap(peers.neighbours)
        lines.append(f"mixing     with dsgd's weights, the spectral gap is {gap:.4g}")
    stop = built.config.stop
    whole = rounds if first or rounds == stop.rounds else rounds + 1  # with a round that stays open
    if (epsilons := inspection.planned_epsilons(built.simulation, whole, stop.time)) is not None:
        worst, median = epsilons.max(), np.median(epsilons)
        lines.append(f"epsilon    {worst:.6g} for the worst client, {median:.6g} for the median")
        lines += _noise_of_each(built, epsilons)
    return [*lines, memory]


def _noise_of_each(built: Built, epsilons: np.ndarray) -> list[str]:
    privacy, schedule = built.simulation.privacy, built.simulation.schedule
    if not privacy or not np.ndim(privacy.noise_multiplier):
        return []
    each = zip(
        client_names(schedule.num_clients, schedule.names),
        privacy.noise_multiplier,
        epsilons,
        strict=True,
    )
    return [
        f"noise      {noise:g} for client {name}, to an epsilon of {x:.4g}"
        for name, noise, x in each
    ]
