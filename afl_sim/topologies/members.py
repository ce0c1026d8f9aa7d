"""Which clients each edge server has."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from afl_sim.base import cells, errors, tables
from afl_sim.timing import traces
from afl_sim.topologies.settings import TABLE


def of_edges(edges: Any, names: Sequence[str], latencies: np.ndarray | None) -> list[np.ndarray]:
    """With the clients' `latencies`, a number of edges gets them by their speed."""
    count = len(names)
    if isinstance(edges, int | np.integer):
        if edges > count:
            problem = f"is {edges:,}, so with {count:,} clients an edge would have none."
            raise errors.ArgumentError("topology.edges", problem)
        order = np.arange(count) if latencies is None else np.argsort(latencies, kind="stable")
        return [np.sort(clients) for clients in np.array_split(order, edges)]
    if latencies is not None:
        raise errors.InputError(
            "topology.by_speed, which fedat sets, needs a number as topology.edges. For edges of "
            "your own, set it to False, and for fedat number them from the fastest."
        )
    owners = _read(os.path.expanduser(edges), names) if TABLE.test(edges) else np.array(edges, int)
    if len(owners) != count:
        problem = f"must have an edge for each of the {count:,} clients, not for {len(owners):,}."
        raise errors.ArgumentError("topology.edges", problem)
    if not (sizes := np.bincount(owners)).all():
        problem = f"leaves edge {sizes.argmin()} without clients. Edges are counted from 0."
        raise errors.ArgumentError("topology.edges", problem)
    return np.split(np.argsort(owners, kind="stable"), sizes.cumsum()[:-1])


def _read(path: str, names: Sequence[str]) -> np.ndarray:
    """The edges are numbered in the order of their names, with numbers by their values."""
    from afl_sim.data.tabular.labels import one_spelling  # which imports pandas

    table = tables.read(path, ["client", "edge"])
    clients = traces.as_clients(table["client"], names)
    traces.refuse_repeats(table["client"], clients)
    traces.require_all(path, clients, names)
    given = [name.casefold() for name in cells.names(table["edge"], required=True)]
    labels = one_spelling(table["edge"], np.array(given, object))
    cells.refuse(
        table["edge"], cells.is_among(labels, cells.MISSING), "is no name, and every row needs one"
    )
    in_order = sorted(set(labels), key=lambda name: name.zfill(20) if name.isdecimal() else name)
    places = {name: place for place, name in enumerate(in_order)}
    return np.array([places[name] for name in labels])[np.argsort(clients)]
