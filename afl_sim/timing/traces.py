"""Schedules and client properties as CSV files."""

import collections
import csv
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from afl_sim.base import cells, errors, tables
from afl_sim.timing import timeline
from afl_sim.timing.events import ARRIVE, COMMIT, DISCARD, GO_ON, IDLE, START, Action
from afl_sim.timing.protocols import REPLY, restarting
from afl_sim.timing.schedule import Schedule, Traits

MODE = errors.one_of(["async", "sync"])

_OUTCOMES = ("arrived", "discarded", "running", "committed")
_ARRIVED, _DISCARDED, _RUNNING, _COMMITTED = range(4)


def export(schedule: Schedule, path: tables.Path, rounds: int) -> None:
    """Writes the first `rounds` rounds, a row for each job, as a CSV that replays to the same run.

    The last rows are the jobs still running, which keep their start versions alive. Where rounds
    may differ in size, each commit has a row too.

    Args:
        schedule: the one to write. For a policy that asks for losses, `given` its answers.
        path: of the CSV.
        rounds: how many to write.
    """
    names, varies = client_names(schedule.num_clients, schedule.names), schedule.traits.rounds_vary
    rows = [["time", "client", "start_version", "outcome", *["steps"] * varies]]
    for span in timeline.spans(schedule, rounds, _refuse_settings):
        if varies or span.outcome != timeline.COMMITTED:
            outcome = timeline.DISCARDED if span.outcome == timeline.LOST else span.outcome
            row = span.time, names[span.client], span.start_version, outcome
            rows.append(list(map(str, [*row, *[span.steps or 0] * varies])))
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


def _refuse_settings() -> None:
    raise errors.InputError("The policy gives settings to its jobs, which a CSV cannot replay.")


def replay(
    path: tables.Path,
    num_clients: int,
    buffer_size: int,
    *,
    mode: str = "async",
    reply: str = "before",
    names: Sequence[str] | None = None,
) -> Schedule:
    """The arrivals in a CSV with the columns `time` and `client`.

    Start versions follow from `mode` and `reply`, and equal times resolve by client id. A file
    with a column `staleness`, or those that `export` writes, is followed row by row instead.

    Args:
        path: of the CSV, whose times must not fall.
        num_clients: N.
        buffer_size: B.
        mode: `async` or `sync`.
        reply: as in `asynchronous`.
        names: what the file calls the clients, if not by their indices.
    """
    errors.CLIENTS.check(num_clients=num_clients)
    errors.BUFFER.check(buffer_size=buffer_size)
    MODE.check(mode=mode)
    REPLY.check(reply=reply)
    table = tables.read(path, ["time", "client"])
    times = cells.finite(table["time"])
    clients = as_clients(table["client"], client_names(num_clients, names))
    cells.refuse(table["time"], times < 0, "is negative")
    cells.refuse(table["time"], np.diff(times, prepend=0) < 0, "is earlier than the row above")
    outcomes = np.full(len(times), _ARRIVED)
    if "outcome" in table:
        outcomes = cells.choice(table["outcome"], _OUTCOMES)
    has_versions = "start_version" in table or "staleness" in table
    if has_versions:
        order, versions = list(range(len(times))), _start_versions(table, outcomes, buffer_size)
    else:
        # In sync mode a row's position decides its round, and a tie must not move it to another.
        rounds = (np.cumsum(outcomes == _ARRIVED) - 1) // buffer_size * (mode == "sync")
        order = np.lexsort((clients, times, rounds)).tolist()
        versions = (_count_before(outcomes[order] == _ARRIVED) // buffer_size).tolist()
    jobs = list(zip(order, *(a[order].tolist() for a in (times, clients, outcomes)), strict=True))

    steps = np.zeros(len(times))
    if "steps" in table and has_versions:
        steps = cells.finite(table["steps"])
        wrong = (steps < 0) | (steps % 1 != 0) | (steps > 10**6)
        cells.refuse(table["steps"], wrong, "is not a number of steps, or 0 for the usual")
    if not has_versions and "outcome" in table:
        cells.refuse(table["outcome"], outcomes == _COMMITTED, "needs the column start_version")
    varies, sets_steps = bool((outcomes == _COMMITTED).any()), bool(steps.any())
    traits = Traits(varies, is_finite=True, may_set_steps=sets_steps, is_sync=mode == "sync")

    def play(workload: object = None) -> Iterator[Action]:
        if not has_versions and mode == "async":
            ended = (((t, c), how == _ARRIVED) for _, t, c, how in jobs if how != _RUNNING)
            return restarting(ended, num_clients, buffer_size, reply)
        return _play_versions(jobs, versions, steps, buffer_size, mode, table)

    collections.deque(play(), maxlen=0)  # finds a faulty row now, not hours into the run
    return Schedule(play, num_clients, buffer_size, names, "the arrivals file has ended", traits)


def _count_before(marked: np.ndarray) -> np.ndarray:
    return np.cumsum(marked) - marked


def _start_versions(table: Any, outcomes: np.ndarray, buffer_size: int) -> list[int]:
    arrived, committed = outcomes == _ARRIVED, outcomes == _COMMITTED
    current = _count_before(committed) if committed.any() else _count_before(arrived) // buffer_size
    if "start_version" in table:
        starts = cells.finite(table["start_version"])
        cells.refuse(table["start_version"], (starts < 0) | (starts % 1 != 0), "is not a version")
    if "staleness" in table:
        column = table["staleness"]
        delays = cells.finite(column)
        cells.refuse(column, (delays < 0) | (delays % 1 != 0), "is not a whole number from 0")
        cells.refuse(column, delays > current, f"goes back before version 0, with B={buffer_size}")
        if "start_version" not in table:
            starts = current - delays
        problem = f"does not fit the row's start_version, with B={buffer_size}"
        cells.refuse(column, arrived & (starts != current - delays), problem)
    return [int(start) for start in starts]


_Jobs = list[tuple[int, float, int, int]]  # row, time, client, outcome


def _play_versions(
    jobs: _Jobs, versions: list[int], steps: np.ndarray, buffer_size: int, mode: str, table: Any
) -> Iterator[Action]:
    """Each job starts as soon as its version exists and its client is free."""
    upcoming: dict[int, collections.deque] = collections.defaultdict(collections.deque)
    for (row, _, client, outcome), start in zip(jobs, versions, strict=True):
        if outcome != _COMMITTED:
            upcoming[client].append((row, start))
    waiting: dict[int, list[int]] = collections.defaultdict(list)
    for client, queue in upcoming.items():
        waiting[queue[0][1]].append(client)
    version, buffered = 0, 0
    commits_by_count = all(outcome != _COMMITTED for *_, outcome in jobs)

    def starts(time: float) -> Iterator[Action]:
        for client in waiting.pop(version, []):
            yield START, time, client, int(steps[upcoming[client][0][0]]) or None

    column = "staleness" if "start_version" not in table else "start_version"

    def end_job(row: int, time: float, client: int, outcome: int) -> list[Action]:
        """Gives the start of the client's next job, if that goes on from an old version."""
        _, start = upcoming[client].popleft()
        if start > version or (mode == "sync" and start < version and outcome == _ARRIVED):
            problem = f"cannot be right: in {mode} mode with B={buffer_size} the server is at"
            cells.fail(table[column], row, f"{problem} version {version}")
        if outcome == _RUNNING and upcoming[client]:
            cells.fail(table["outcome"], row, "is only possible in a client's last row")
        held, (next_row, start) = start, upcoming[client][0] if upcoming[client] else (row, IDLE)
        if mode == "sync" and start == version and outcome == _ARRIVED:
            cells.fail(table["client"], next_row, f"comes twice in one sync round of {buffer_size}")
        if held == start < version:
            return [(GO_ON, time, client, (held, int(steps[next_row]) or None))]
        if IDLE < start < version:
            problem = f"is older than version {version}, at which the client's last job ended"
            cells.fail(table[column], next_row, problem)
        waiting[start].append(client)
        return []

    yield from starts(0.0)
    for row, time, client, outcome in jobs:
        going_on = [] if outcome == _COMMITTED else end_job(row, time, client, outcome)
        if outcome in (_ARRIVED, _DISCARDED):
            if (buffered := buffered + (outcome == _ARRIVED)) > buffer_size:
                problem = f"overfills the buffer, which holds {buffer_size}"
                cells.fail(table["outcome"], row, problem)
            yield ARRIVE if outcome == _ARRIVED else DISCARD, time, client, None
            yield from going_on
            yield from starts(time)
        if buffered and (buffered == buffer_size if commits_by_count else outcome == _COMMITTED):
            version, buffered = version + 1, 0
            yield COMMIT, time, 0, None
            yield from starts(time)


def client_names(num_clients: int, names: Sequence[str] | None) -> Sequence[str]:
    return [str(client) for client in range(num_clients)] if names is None else names


def read_values(path: tables.Path, column: str, names: Sequence[str], *, zero: bool) -> np.ndarray:
    """One positive number for each client (or 0, if allowed), from `client` and `column`."""
    table = tables.read(path, ["client", column])
    clients, values = as_clients(table["client"], names), cells.finite(table[column])
    cells.refuse(table[column], values < 0, "is negative")
    cells.refuse(table[column], (values == 0) & (not zero), "must be above 0")
    refuse_repeats(table["client"], clients)
    require_all(path, clients, names)
    return values[np.argsort(clients)]


def as_clients(column: Any, names: Sequence[str]) -> np.ndarray:
    """As indices into `names`."""
    known = {name: index for index, name in enumerate(names)}
    known = {cells.whole(name): index for name, index in known.items()} | known
    given = cells.text(column, required=True)
    indices = np.array([known.get(name, known.get(cells.whole(name), -1)) for name in given])
    problem = f"is not one of the {len(names):,} clients, {names[0]!r} to {names[-1]!r}"
    cells.refuse(column, indices < 0, problem)
    return indices


def refuse_repeats(column: Any, values: np.ndarray) -> None:
    repeated = np.ones(len(values), bool)
    repeated[np.unique(values, return_index=True)[1]] = False
    cells.refuse(column, repeated, "already has a row")


def require_all(path: object, clients: np.ndarray, names: Sequence[str], hint: str = "") -> None:
    if len(missing := np.setdiff1d(np.arange(len(names)), clients)):
        raise errors.InputError(f"{path}: no row for client {names[missing[0]]!r}.{hint}")
