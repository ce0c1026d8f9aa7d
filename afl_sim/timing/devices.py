"""Tables of real devices: their speeds and bandwidths, and when they are online."""

import logging
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from afl_sim.base import cells, errors, tables
from afl_sim.base.seeding import Stream
from afl_sim.timing import traces
from afl_sim.timing.availability import Availability, windows

_log = logging.getLogger(__name__)
_PASSES = 3  # a backward pass costs two forward ones
_NEAR_A_RATE = re.compile(r"bandwidth|communicat|upload|download|uplink|downlink|[kmg]bps")


class Devices(NamedTuple):
    """For each client. A bandwidth that the table lacks is None."""

    example_time: np.ndarray  # of training on one example
    upload: np.ndarray | None
    download: np.ndarray | None


def read_devices(path: tables.Path, names: Sequence[str], seed: int) -> Devices:
    """From `computation`, and `communication` or `upload` and `download`."""
    table = tables.read(path, ["computation"])
    if column := _naming_column(table):
        traces.refuse_repeats(table[column], cells.names(table[column], required=True))
        clients = _deal(path, table[column], names, seed, "")
    else:
        clients = _draw(path, len(table), len(names), seed)
    rows = np.argsort(clients)[-len(names) :]

    def values(name: str) -> np.ndarray | None:
        if name not in table:
            return None
        cells.refuse(table[name], (numbers := cells.finite(table[name])) <= 0, "must be above 0")
        return numbers[rows]

    both, up, down = map(values, rates := ("communication", "upload", "download"))
    if both is not None and (up is not None or down is not None):
        raise errors.InputError(f"{path}: has communication, and also upload or download.")
    up, down = (up, down) if both is None else (both, both)
    odd = [name for name in table if _NEAR_A_RATE.search(name) and name not in rates]
    if odd and (up is None or down is None):
        raise errors.InputError(
            f"{path}: the column {odd[0]!r} would be ignored. Give it in bytes per second as "
            "communication, upload or download, or remove it."
        )
    return Devices(_PASSES * np.asarray(values("computation")) / 1000, up, down)


def read_windows(path: tables.Path, names: Sequence[str], seed: int = 0) -> Availability:
    """Availability from the columns `client` (or `device`), `start` and `end`."""
    table = tables.read(path, ["start", "end"])
    if not (column := _naming_column(table)):
        raise errors.InputError(f"{path}: no column 'client' or 'device' in the header.")
    starts, ends = _times(table)
    cells.refuse(table["end"], ends < starts, "is before the window's start")
    hint = " Write 0,inf for always online, or 0,0 for never."
    clients = _deal(path, table[column], names, seed, hint)
    spans: list[list[tuple[float, float]]] = [[] for _ in names]
    for client, start, end in zip(clients.tolist(), starts.tolist(), ends.tolist(), strict=True):
        if client >= 0:
            spans[client].append((start, end))
    return windows(spans)


def _naming_column(table: Any) -> str | None:
    return next((name for name in ("client", "device") if name in table), None)


def _deal(path: tables.Path, column: Any, names: Sequence[str], seed: int, hint: str) -> np.ndarray:
    """Each row's client, or -1 for a spare device.

    Where the data names its clients and the table uses those names, each has its own rows. So it
    is where there is no device to spare. Otherwise the clients draw their devices.
    """
    spelled, codes = cells.factorize(cells.names(column, required=True))
    devices = sorted(set(spelled), key=lambda name: (len(name), name))
    places = np.array(list(map({name: i for i, name in enumerate(devices)}.get, spelled)))
    by_name = {cells.whole(name): client for client, name in enumerate(names)}
    clients = np.array([by_name.get(device, -1) for device in devices])
    is_gap = cells.is_among(spelled, set(cells.MISSING_NUMBER) - {name.lower() for name in names})
    cells.refuse(column, is_gap[codes], "is no name, and every row needs one")
    numbered = list(names) == list(map(str, range(len(names))))
    if clients.max() < 0 or (numbered and len(devices) > len(names)):
        clients = _draw(path, len(devices), len(names), seed)
    elif np.count_nonzero(clients >= 0) < len(names):
        problem = f"is not one of the {len(names):,} clients, {names[0]!r} to {names[-1]!r}"
        cells.refuse(column, clients[places][codes] < 0, problem)
        traces.require_all(path, clients, names, hint)
    return clients[places][codes]


def _draw(path: tables.Path, devices: int, num_clients: int, seed: int) -> np.ndarray:
    """Each device's client, or -1. Without spare ones, they go in order."""
    if devices < num_clients:
        raise errors.InputError(f"{path}: has {devices:,} devices for {num_clients:,} clients.")
    if devices == num_clients:
        return np.arange(devices)
    _log.info("The %d clients draw from the %d devices of %s.", num_clients, devices, path)
    clients = np.full(devices, -1)
    clients[Stream.DEVICES.rng(seed).permutation(devices)[:num_clients]] = range(num_clients)
    return clients


def _times(table: Any) -> tuple[np.ndarray, np.ndarray]:
    """Numbers as they are, and date-times as seconds since the earliest."""
    import pandas as pd

    start, end = table["start"], table["end"]
    sample = cells.text(start.iloc[:100], required=True)
    if not any(cells.DATE.search(text) or re.search(r"\d:\d\d", text) for text in sample):
        starts = cells.finite(start)
        if 36_000 < starts.min() <= starts.max() < min(55_000, starts.min() + 1000):
            problem = "looks like a spreadsheet's count of days. Save the times as date-times"
            cells.refuse(start, starts > 0, f"{problem} or, if they are none, count from 0")
        return starts, cells.finite(end, or_infinite=True)
    day_first = cells.is_day_first(pd.concat([start, end]).rename("start or end"))
    times = []
    for column in (start, end):
        seconds = np.where(cells.text(column) == "0", -np.inf, cells.seconds(column, day_first))
        cells.refuse(column, np.isnan(seconds), "is no time, and every row needs one")
        times.append(seconds)
    cells.refuse(start, times[0] == np.inf, "is not finite")
    origin = min(seconds[np.isfinite(seconds)].min(initial=np.inf) for seconds in times)
    return np.maximum(times[0] - origin, 0), np.maximum(times[1] - origin, 0)
