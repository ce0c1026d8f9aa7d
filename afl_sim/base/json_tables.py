"""JSON as a table, in each of the layouts that pandas writes."""

import json
from collections.abc import Collection, Iterator
from typing import Any

from afl_sim.base import cells

EXACT = 2**53  # beyond it, a float no longer tells whole numbers apart
_FRAME_KEYS = {"data", "columns", "index", "schema"}  # of the layouts `split` and `table`


def read(content: bytes, wanted: Collection[str]) -> Any:
    import pandas as pd

    try:
        found = json.loads(content)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        found = [json.loads(line) for line in content.splitlines() if line.strip()]
    rows = [dict(_flat(row)) if isinstance(row, dict) else row for row in _rows(found, wanted)]
    frame = pd.DataFrame(rows)
    for name in frame:
        column = frame[name]
        if column.dtype.kind == "f" and column.abs().max() >= EXACT:
            frame[name] = pd.DataFrame(rows, columns=frame.columns, dtype=object)[name]
        elif column.isna().all() and any(str(key).startswith(f"{name}.") for key in frame):
            del frame[name]  # a null in place of nested fields
    return frame


def _rows(found: Any, wanted: Collection[str]) -> list[Any]:
    if not isinstance(found, dict):
        return list(found)
    if isinstance(found.get("data"), list) and found.keys() <= _FRAME_KEYS:
        names, rows = found.get("columns"), found["data"]
        return [dict(zip(names, row, strict=True)) for row in rows] if names else rows
    if all(isinstance(value, list) for value in found.values()):
        return [dict(zip(found, row, strict=True)) for row in zip(*found.values(), strict=True)]
    if not all(isinstance(value, dict) for value in found.values()):
        return [found]
    first = next(iter(found.values()))
    if {cells.tidy(name).lower() for name in first}.intersection(wanted):  # by index
        return list(found.values())
    return [{name: column.get(key) for name, column in found.items()} for key in first]


def _flat(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in row.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
