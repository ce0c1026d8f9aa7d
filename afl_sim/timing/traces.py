"""Schedules and client properties as CSV files."""

import collections
import csv
from collections.abc import Iterator, Sequence

import numpy as np

from afl_sim.base import errors, tables
from afl_sim.timing import availability
from afl_sim.timing.events import ARRIVE, COMMIT, DISCARD, IDLE, START, Happening
from afl_sim.timing.protocols import REPLY, restarting
from afl_sim.timing.schedule import Schedule

MODE = errors.one_of(["async", "sync"])

_OUTCOMES = ("arrived", "discarded", "running")
_ARRIVED, _DISCARDED, _RUNNING = range(3)


def export(schedule: Schedule, path: tables.Path, rounds: int) -> None:
    """Writes the first `rounds` rounds, a row for each job, as a CSV that replays to the same run.

    The last rows are the jobs still running, which keep their start versions alive.
    """
    errors.ROUNDS.check(rounds=rounds)
    names = client_names(schedule.num_clients, schedule.names)
    held: dict[int, int] = {}
    version, now = 0, 0.0
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["time", "client", "start_version", "outcome"])
        for kind, time, client in schedule._play():
            if kind == ARRIVE and version == rounds:
                break
            now = time
            if kind == START:
                held[client] = version
            elif kind == COMMIT:
                version += 1
            else:
                outcome = _OUTCOMES[_ARRIVED if kind == ARRIVE else _DISCARDED]
                writer.writerow([time, names[client], held.pop(client), outcome])
        writer.writerows([now, names[c], held[c], _OUTCOMES[_RUNNING]] for c in sorted(held))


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
    with the further columns that `export` writes is followed row by row instead.
    """
    errors.CLIENTS.check(num_clients=num_clients)
    errors.BUFFER.check(buffer_size=buffer_size)
    MODE.check(mode=mode)
    REPLY.check(reply=reply)
    table = tables.read(path, ["time", "client"])
    times, clients = table.numbers("time"), table.clients(client_names(num_clients, names))
    table.refuse(times < 0, "time", "is negative")
    table.refuse(np.diff(times, prepend=0) < 0, "time", "is earlier than the row above")
    outcomes = np.full(len(times), _ARRIVED)
    if "outcome" in table.columns:
        outcomes = table.choice("outcome", _OUTCOMES)
    if "start_version" in table.columns:
        starts = table.numbers("start_version")
        table.refuse((starts < 0) | (starts % 1 != 0), "start_version", "is not a version")
        order, versions = list(range(len(times))), [int(start) for start in starts]
    else:
        # In sync mode a row's position decides its round, and a tie must not move it to another.
        rounds = (np.cumsum(outcomes == _ARRIVED) - 1) // buffer_size * (mode == "sync")
        order, versions = np.lexsort((clients, times, rounds)).tolist(), None
    jobs = list(zip(order, *(a[order].tolist() for a in (times, clients, outcomes)), strict=True))

    def play() -> Iterator[Happening]:
        if versions is None and mode == "async":
            ended = (
                ((t, c), outcome == _ARRIVED) for _, t, c, outcome in jobs if outcome != _RUNNING
            )
            return restarting(ended, num_clients, buffer_size, reply)
        return _play_versions(jobs, versions, buffer_size, mode, table)

    collections.deque(play(), maxlen=0)  # finds a faulty row now, not hours into the run
    return Schedule(play, num_clients, buffer_size, names, "the arrivals file has ended")


_Jobs = list[tuple[int, float, int, int]]  # row, time, client, outcome


def _play_versions(
    jobs: _Jobs, versions: list[int] | None, buffer_size: int, mode: str, table: tables.Table
) -> Iterator[Happening]:
    """Each job starts as soon as its version exists and its client is free."""
    if versions is None:
        arrived = np.array([outcome == _ARRIVED for *_, outcome in jobs])
        versions = ((np.cumsum(arrived) - arrived) // buffer_size).tolist()
    upcoming: dict[int, collections.deque] = collections.defaultdict(collections.deque)
    for (row, _, client, _), start in zip(jobs, versions, strict=True):
        upcoming[client].append((row, start))
    waiting: dict[int, list[int]] = collections.defaultdict(list)
    for client, queue in upcoming.items():
        waiting[queue[0][1]].append(client)
    version, buffer = 0, []
    yield from ((START, 0.0, client) for client in waiting.pop(0, []))
    for row, time, client, outcome in jobs:
        _, start = upcoming[client].popleft()
        if start > version or (mode == "sync" and start < version and outcome == _ARRIVED):
            problem = f"cannot be right: in {mode} mode with B={buffer_size} the server is at"
            table.fail(row, "start_version", f"{problem} version {version}")
        if outcome == _RUNNING:
            if upcoming[client]:
                table.fail(row, "outcome", "is only possible in a client's last row")
            continue
        yield ARRIVE if outcome == _ARRIVED else DISCARD, time, client
        if outcome == _ARRIVED:
            buffer.append(client)
        next_row, start = upcoming[client][0] if upcoming[client] else (row, IDLE)
        if mode == "sync" and start == version and outcome == _ARRIVED:
            table.fail(next_row, "client", f"comes twice in one sync round of {buffer_size}")
        if IDLE < start < version:
            problem = f"is older than version {version}, at which the client's last job ended"
            table.fail(next_row, "start_version", problem)
        waiting[start].append(client)
        yield from ((START, time, client) for client in waiting.pop(version, []))
        if len(buffer) == buffer_size:
            version, buffer = version + 1, []
            yield COMMIT, time, 0
            yield from ((START, time, client) for client in waiting.pop(version, []))


def client_names(num_clients: int, names: Sequence[str] | None) -> Sequence[str]:
    return [str(client) for client in range(num_clients)] if names is None else names


def read_values(path: tables.Path, column: str, names: Sequence[str], *, zero: bool) -> np.ndarray:
    """One positive number for each client (or 0, if allowed), from `client` and `column`."""
    table = tables.read(path, ["client", column])
    clients, values = table.clients(names), table.numbers(column)
    table.refuse(values < 0, column, "is negative")
    table.refuse((values == 0) & (not zero), column, "must be above 0")
    repeated = np.ones(len(clients), bool)
    repeated[np.unique(clients, return_index=True)[1]] = False
    table.refuse(repeated, "client", "already has a row")
    _require_all(path, clients, names, "")
    return values[np.argsort(clients)]


def read_windows(path: tables.Path, names: Sequence[str]) -> availability.Availability:
    """Availability from the columns `client`, `start` and `end`."""
    table = tables.read(path, ["client", "start", "end"])
    clients, starts = table.clients(names), table.numbers("start")
    ends = table.numbers("end", infinite=True)
    table.refuse(ends < starts, "end", "is before the window's start")
    _require_all(path, clients, names, " Write 0,inf for always online, or 0,0 for never.")
    spans: list[list[tuple[float, float]]] = [[] for _ in names]
    for client, start, end in zip(clients.tolist(), starts.tolist(), ends.tolist(), strict=True):
        spans[client].append((start, end))
    return availability.windows(spans)


def _require_all(path: tables.Path, clients: np.ndarray, names: Sequence[str], hint: str) -> None:
    missing = np.setdiff1d(np.arange(len(names)), clients)
    if len(missing):
        raise errors.InputError(f"{path}: no row for client {names[missing[0]]!r}.{hint}")
