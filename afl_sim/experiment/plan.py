"""What a run will do and the memory that it needs, found without training."""

import contextlib
import pathlib

import jax
import numpy as np
import psutil

from afl_sim import errors
from afl_sim.clients import count_steps
from afl_sim.execution.hardware import host
from afl_sim.experiment.build import Built
from afl_sim.records import count_bytes
from afl_sim.timing import Statistics

MAX_ARRIVALS = 1_000_000  # that are looked at
_BASE_BYTES = 500e6  # Python, JAX and Orbax
_ARRAY_BYTES = 1500  # beside an array's values
_CLIENT_BYTES = 400  # in the schedule


def statistics(built: Built, rounds: int | None) -> Statistics:
    schedule = built.simulation.schedule
    most = max(1, MAX_ARRIVALS // schedule.buffer_size)
    return schedule.statistics(
        most if rounds is None else min(most, rounds), time=built.config.stop.time
    )


def memory_needed(built: Built, versions: int, clients_seen: int) -> float:
    """An estimate in bytes of host memory at its peak, which is while a checkpoint is written."""
    sim = built.simulation
    snapshot, rule_state, memory = (
        count_bytes(tree) + _ARRAY_BYTES * len(jax.tree.leaves(tree)) for tree in sim._shapes
    )
    state = versions * snapshot + clients_seen * memory + rule_state
    client, hardware = sim.algorithm.client, sim._hardware
    steps = int(count_steps(client, sim.data.sizes.max()))
    example = count_bytes(sim.data.train) / len(sim.data.clients)
    job = client.batch_size * (24 * steps + 4 * example * min(steps, 128))
    job += 8 * snapshot + 4 * rule_state  # in training, trained ahead, and awaiting evaluation
    if hardware.add_width and not hardware.choice.batched:
        job *= 8  # light jobs are queued in groups
    data = count_bytes((sim.data.train, sim.data.test)) + _CLIENT_BYTES * sim.data.num_clients
    if hardware.home != host():
        return _BASE_BYTES + data + 2 * state
    return _BASE_BYTES + data + 3 * state + hardware.width * job


def memory_limit() -> int:
    """What this process can have: the machine's free memory, within its control groups' limits."""
    limits = [psutil.virtual_memory().available + psutil.Process().memory_info().rss]
    with contextlib.suppress(OSError):
        own = pathlib.Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
        group = pathlib.Path("/sys/fs/cgroup", own)
        for file in (folder / "memory.max" for folder in (group, *group.parents)):
            if file.exists() and (limit := file.read_text().strip()).isdecimal():
                limits.append(int(limit))
    return min(limits)


def check(built: Built) -> None:
    """Finds before any work what would otherwise end the run in its first round, or for memory."""
    built.simulation._server.check(built.simulation._shapes)
    _check_memory(built)


def _check_memory(built: Built) -> None:
    """Refuses a run that cannot fit. The schedule is played only if a simple bound is too high."""
    schedule, rounds, limit = built.simulation.schedule, built.config.stop.rounds, memory_limit()
    rounds, clients = 2**31 if rounds is None else rounds, schedule.num_clients
    bound = min(clients, rounds) + 1, min(clients, rounds * schedule.buffer_size)
    if memory_needed(built, *bound) <= limit:
        return
    versions, seen = 1, 0
    if memory_needed(built, versions, seen) <= limit:
        stats = statistics(built, rounds)
        versions, seen = stats.peak_versions, int(np.count_nonzero(stats.share))
    if (needed := memory_needed(built, versions, seen)) > limit:
        raise errors.InputError(
            f"This run needs about {needed / 1e9:,.1f} GB of memory ({versions:,} live versions, "
            f"{seen:,} clients seen), but {limit / 1e9:.1f} GB are available. Lower num_clients, "
            "schedule.concurrency, client.batch_size or execution.parallel_clients, or choose a "
            "rule that keeps less."
        )


def outline(built: Built) -> list[str]:
    """The experiment in a few lines."""
    config, sim = built.config, built.simulation
    data, client = sim.data, sim.algorithm.client
    own_model = config.model.task or config.model.module
    work = f"{client.steps} steps" if client.epochs is None else f"{client.epochs} epochs"
    rule = config.algorithm.name + " with a custom aggregator" * bool(config.algorithm.aggregator)
    parameters = sum(leaf.size for leaf in jax.tree.leaves(sim._shapes[0].params))
    return [
        f"data       {config.data.path or config.data.name}: {len(data.clients):,} training "
        f"examples, {config.data.partition} over {data.num_clients:,} clients of "
        f"{data.sizes.min():,} to {data.sizes.max():,}",
        f"model      {'custom' if own_model else config.model.name}, {parameters:,} parameters",
        f"algorithm  {rule}, {work} of batch {client.batch_size} in a job",
        f"schedule   {config.schedule.mode}, {sim.schedule.buffer_size:,} arrivals in a round",
        f"execution  {sim._hardware}",
    ]


def forecast(built: Built) -> list[str]:
    """What `--dry_run` adds to the outline."""
    stats = statistics(built, built.config.stop.rounds)
    arrivals, seen = len(stats.time), int(np.count_nonzero(stats.share))
    needed = memory_needed(built, stats.peak_versions, seen)
    memory = f"memory     about {needed / 1e9:.2f} GB, of {memory_limit() / 1e9:.1f} GB available"
    if not arrivals:
        return ["arrivals   none before the run stops", memory]
    size, share = built.simulation.schedule.buffer_size, stats.share
    first = "the first " * (arrivals > MAX_ARRIVALS - size)
    shares = " ".join(f"{value:.1%}" for value in share)
    if len(share) > 20:
        shares = f"least {share.min():.3%}, median {np.median(share):.3%}, most {share.max():.3%}"
    return [
        f"arrivals   {first}{arrivals:,} in {arrivals // size:,} rounds, until time "
        f"{stats.time[-1]:.6g}; {stats.discarded:,} jobs discarded",
        f"staleness  mean {stats.staleness.mean():.2f}, largest {stats.staleness.max():,}",
        f"shares     {shares}; {len(share) - seen:,} clients never arrive",
        f"versions   at most {stats.peak_versions:,} live at once",
        memory,
    ]
