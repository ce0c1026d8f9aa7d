"""Tables of real devices: their speeds and bandwidths, and when they are online."""

import logging
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from afl_sim.base import cells, errors, tables
from afl_sim.base.seeding import Stream
from afl_sim.timing import availability

_log = logging.getLogger(__name__)
_PASSES = 3  # a backward pass costs two forward ones


class Devices(NamedTuple):
    """For each client. A bandwidth that the table lacks is None."""

    example_time: np.ndarray  # of training on one example
    upload: np.ndarray | None
    download: np.ndarray | None


def read_devices(path: tables.Path, names: Sequence[str], seed: int) -> Devices:
    """From `computation`, and `communication` or `upload` and `download`."""
    table = tables.read(path, ["computation"])
    if column := _naming_column(table):
        table.refuse(tables.repeats(table.text(column)), column, "already has a row")
        clients = _deal(table, column, names, seed, "")
    else:
        clients = _draw(path, len(table.rows), len(names), seed)
    rows = np.argsort(clients)[-len(names) :]

    def values(name: str) -> np.ndarray | None:
        if name not in table.columns:
            return None
        table.refuse((numbers := table.numbers(name)) <= 0, name, "must be above 0")
        return numbers[rows]

    both, up, down = map(values, ("communication", "upload", "download"))
    if both is not None and (up is not None or down is not None):
        raise errors.InputError(f"{path}: has communication, and also upload or download.")
    if both is up is down is None:
        _log.warning("%s has no column communication, upload or download.", path)
    up, down = (up, down) if both is None else (both, both)
    return Devices(_PASSES * np.asarray(values("computation")) / 1000, up, down)


def read_windows(
    path: tables.Path, names: Sequence[str], seed: int = 0
) -> availability.Availability:
    """Availability from the columns `client` (or `device`), `start` and `end`."""
    table = tables.read(path, ["start", "end"])
    if not (column := _naming_column(table)):
        raise errors.InputError(f"{path}: no column 'client' or 'device' in the header.")
    starts, ends = _times(table)
    table.refuse(ends < starts, "end", "is before the window's start")
    hint = " Write 0,inf for always online, or 0,0 for never."
    clients = _deal(table, column, names, seed, hint)
    spans: list[list[tuple[float, float]]] = [[] for _ in names]
    for client, start, end in zip(clients.tolist(), starts.tolist(), ends.tolist(), strict=True):
        if client >= 0:
            spans[client].append((start, end))
    return availability.windows(spans)


def _naming_column(table: tables.Table) -> str | None:
    return next((name for name in ("client", "device") if name in table.columns), None)


def _deal(
    table: tables.Table, column: str, names: Sequence[str], seed: int, hint: str
) -> np.ndarray:
    """Each row's client, or -1 for a spare device.

    Where the data names its clients and the table uses those names, each has its own rows. So it
    is where there is no device to spare. Otherwise the clients draw their devices.
    """
    distinct, codes = cells.factorize(table.text(column))
    devices, places = np.unique([tables.whole(name) for name in distinct], return_inverse=True)
    own = {tables.whole(name): client for client, name in enumerate(names)}
    clients = np.array([own.get(device, -1) for device in devices])
    numbered = list(names) == list(map(str, range(len(names))))
    if clients.max() < 0 or (numbered and len(devices) > len(names)):
        clients = _draw(table.path, len(devices), len(names), seed)
    elif np.count_nonzero(clients >= 0) < len(names):
        problem = f"is not one of the {len(names):,} clients, {names[0]!r} to {names[-1]!r}"
        table.refuse(clients[places][codes] < 0, column, problem)
        tables.require_all(table.path, clients, names, hint)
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


def _times(table: tables.Table) -> tuple[np.ndarray, np.ndarray]:
    """Numbers as they are, and date-times as seconds since the earliest."""
    if not np.isnan(table.take(np.arange(1), ["start"]).parse("start")[0]):
        return table.numbers("start"), table.numbers("end", infinite=True)
    count = len(table.rows)
    distinct, codes = cells.factorize(np.concatenate([table.text("start"), table.text("end")]))
    endless = cells.is_among(distinct, ["inf"])[codes] & (np.arange(2 * count) >= count)
    readings = [np.where(endless, np.inf, own[codes]) for own in _readings(distinct)]
    seconds = min(readings, key=lambda own: np.isnan(own).sum())
    for column, own in (("start", seconds[:count]), ("end", seconds[count:])):
        table.refuse(np.isnan(own), column, "is no number, or date-time like those above it")
    for other in readings[1:] if seconds is not readings[0] else ():
        if not np.isnan(other).any() and (differs := other != seconds).any():
            end, row = divmod(int(differs.argmax()), count)
            problem = "may have its day or its month first: write it as 2020-01-31 08:15:00"
            table.fail(row, "end" if end else "start", problem)
    return seconds[:count] - seconds[:count].min(), seconds[count:] - seconds[:count].min()


def _readings(texts: np.ndarray) -> list[np.ndarray]:
    """In seconds, or NaN: as ISO 8601, with the month first, and with the day first."""
    import pandas as pd

    def seconds(**options: object) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):  # of a day that is not where it was asked
            moments = pd.to_datetime(texts, errors="coerce", utc=True, **options)
        return np.asarray((moments - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(seconds=1))

    return [seconds(format="ISO8601"), seconds(dayfirst=False), seconds(dayfirst=True)]
