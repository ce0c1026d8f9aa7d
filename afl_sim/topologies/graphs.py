"""The peers' graph, from NetworkX or from a file, and how fast it mixes."""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from afl_sim.base import errors, tables
from afl_sim.timing import traces
from afl_sim.topologies.settings import TABLE, Topology

MAX_PAIRS = 2_000_000
_DENSE = 1000  # peers, up to which all eigenvalues are quickly found


def neighbours(
    topology: Topology, names: Sequence[str], seed: int, is_directed: bool
) -> list[list[int]]:
    """Those to which each peer i sends, from i + 1 upwards."""
    import networkx as nx

    given, count = topology.graph, len(names)
    if count < 2:
        raise errors.ArgumentError("topology.graph", "needs at least two clients.")
    if TABLE.test(given):
        graph = _read(os.path.expanduser(given), names, nx.DiGraph if is_directed else nx.Graph)
    elif isinstance(given, str):
        graph = _named(given, count, topology.degree or 0, seed, is_directed)
    else:
        graph = _by_index(given, names)
    if graph.is_directed() and not is_directed and nx.reciprocity(graph) < 1:
        problem = "has pairs that go one way only. Use algorithm.name=sgp, or to_undirected()."
        raise errors.ArgumentError("topology.graph", problem)
    for view, verb in ((graph, "reach"), (nx.reverse_view(graph.to_directed(True)), "hear from")):
        reached = nx.descendants(view, 0) if 0 in view else set()
        if (other := next((i for i in range(1, count) if i not in reached), None)) is not None:
            problem = f"is not connected: client {names[0]!r} cannot {verb} {names[other]!r}."
            raise errors.ArgumentError("topology.graph", problem)
    return [sorted({*graph[i]} - {i}, key=lambda j: (j - i) % count) for i in range(count)]


def _named(name: str, count: int, degree: int, seed: int, is_directed: bool) -> Any:
    import networkx as nx

    if name == "ring":
        return nx.cycle_graph(count)
    if name == "torus":
        rows = max(side for side in range(1, math.isqrt(count) + 1) if not count % side)
        if rows == 1:
            problem = f"cannot be a torus of {count:,} clients, since that is a prime."
            raise errors.ArgumentError("topology.graph", problem)
        grid = nx.grid_2d_graph(rows, count // rows, periodic=True)
        return nx.convert_node_labels_to_integers(grid, ordering="sorted")
    if name == "exponential":
        steps = [2**power for power in range((count - 1).bit_length())]
        graph = nx.circulant_graph(count, steps)
        ahead = ((i, j) for i, j in graph.to_directed(True).edges if (j - i) % count in steps)
        return nx.DiGraph(ahead) if is_directed else graph
    degree = count - 1 if name == "complete" else degree
    if (pairs := count * degree // 2) > MAX_PAIRS:
        problem = f"would have {pairs:,} pairs, and may have {MAX_PAIRS:,}."
        raise errors.ArgumentError("topology.graph", problem)
    if name == "complete":
        return nx.complete_graph(count)
    if degree >= count or count * degree % 2:
        problem = f"must be below the {count:,} clients, and even if their number is odd."
        raise errors.ArgumentError("topology.degree", problem)
    return nx.random_regular_graph(degree, count, seed)


def _by_index(graph: Any, names: Sequence[str]) -> Any:
    """The nodes of a lattice are coordinates, and go in their order."""
    import networkx as nx

    if all(isinstance(node, tuple) for node in graph):
        graph = nx.convert_node_labels_to_integers(graph, ordering="sorted")
    places: dict[Any, int] = {name: place for place, name in enumerate(names)}
    if all(str(node) in places for node in graph):
        return nx.relabel_nodes(graph, {node: places[str(node)] for node in graph})
    for node in (node for node in graph if not errors.whole(0, len(names) - 1).test(node)):
        known = f"{len(names):,} clients, {names[0]!r} to {names[-1]!r}"
        raise errors.ArgumentError(
            "topology.graph", f"has the node {node!r}, but there are {known}."
        )
    return graph


def _read(path: str, names: Sequence[str], kind: Any) -> Any:
    table = tables.read(path, ["source", "target"])
    ends = (traces.as_clients(table[name], names).tolist() for name in ("source", "target"))
    return kind(zip(*ends, strict=True))


def spectral_gap(neighbours: list[list[int]]) -> float:
    """1 minus the second largest absolute eigenvalue of `dsgd`'s weights, with pairs both ways."""
    from scipy import sparse
    from scipy.sparse import linalg

    count = len(neighbours)
    pairs = np.array([(i, j) for i, theirs in enumerate(neighbours) for j in theirs])
    first, second = np.unique(np.vstack([pairs, pairs[:, ::-1]]), axis=0).T
    degrees = np.bincount(first)
    shares = 1 / (1 + np.maximum(degrees[first], degrees[second]))
    weights = sparse.csc_array((shares, (first, second)), (count, count))
    weights += sparse.diags_array(1 - weights.sum(axis=1))
    if count <= _DENSE:
        values = np.linalg.eigvalsh(weights.toarray())
    else:
        try:
            values = linalg.eigsh(weights, 2, maxiter=100, return_eigenvectors=False)
        except linalg.ArpackNoConvergence:  # the gap is tiny, and such a graph is quickly factored
            values = linalg.eigsh(weights, 2, sigma=1 + 1e-9, return_eigenvectors=False)
    return float(1 - np.sort(np.abs(values))[-2])
