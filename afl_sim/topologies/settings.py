"""What a simulation is told of its topology. A config has the same under `topology`."""

import dataclasses
import os
from collections.abc import Iterable
from typing import Annotated, Any

from afl_sim import algorithms
from afl_sim.aggregators import Aggregator
from afl_sim.aggregators.robust import BYZANTINE
from afl_sim.base import errors
from afl_sim.base.declarations import FILE, PROBLEM, ROUND_SIZE, Checked, Idle, Unused, declared
from afl_sim.base.errors import Accepts, list_of, one_of
from afl_sim.base.records import Record

GRAPHS = "ring", "torus", "complete", "exponential", "regular"
REDUCTIONS = "median trimmed_mean krum multi_krum geometric_median centered_clipping".split()  # noqa: SIM905
_COUNT = errors.whole(1, 100_000)


def _is_path(value: Any) -> bool:
    """A bare word is more likely a name with a slip in it."""
    return isinstance(value, os.PathLike) or (isinstance(value, str) and not value.isidentifier())


TABLE = Accepts("a CSV", _is_path)
_EDGES = _COUNT | list_of("a list with each client's edge", errors.whole(0, 99_999)) | TABLE
_CLOUD = one_of(algorithms.__all__) | Accepts("an Aggregator", lambda v: isinstance(v, Aggregator))
_LATENCY = errors.NON_NEGATIVE | list_of("a list with one for each edge", errors.NON_NEGATIVE)
_BANDWIDTH = errors.POSITIVE | list_of("a list with one for each edge", errors.POSITIVE)
_GRAPH = one_of(GRAPHS) | Accepts("a NetworkX graph", lambda v: hasattr(v, "adjacency")) | TABLE
_OF_EDGES, _OF_GRAPHS = Idle("without topology.edges"), Idle("without topology.graph")
_OF_ROUNDS = _OF_EDGES, ROUND_SIZE


@dataclasses.dataclass(frozen=True, kw_only=True)
class Topology(Checked, Record):
    """[Edge servers or a graph](topologies.md), in place of one server for all clients.

    What it leaves at None comes from the algorithm, as for `fedat`, or else has its default.

    Attributes:
        edges: The number of edge servers, which get the clients in consecutive blocks. Or each
            client's edge, as a list or as a CSV with `client` and `edge`.
        edge_rounds: An edge's rounds between two reports to the cloud. By default 1.
        cloud_mode: `sync`, the default, waits for every edge. `async` takes each report at once.
        cloud_algorithm: A name or an `Aggregator`, to which each edge is a client with all of its
            clients' examples. By default `fedavg`.
        edge_latency: The time of each message between an edge and the cloud, for all edges or as a
            list. By default 0.
        edge_bandwidth: Of that link, in bytes per unit of time, for all edges or as a list.
        edge_keeps: An edge does not wait for the cloud's reply, and then keeps this share of its
            own model. By default it waits, and takes the cloud's.
        by_speed: With a number of edges, the fastest clients go to the first, and so on.
        graph: No server: `ring`, `torus`, `complete`, `exponential`, `regular`, a NetworkX graph,
            or a CSV with `source` and `target`.
        degree: Each peer's number of neighbours in the `regular` graph. By default 4.
        mix: `(own, others, weights) -> params` in place of the weighted mean, or `median`,
            `trimmed_mean`, `krum`, `multi_krum`, `geometric_median` or `centered_clipping`.
        byzantine: The bad models among a peer's neighbours that such a reduction withstands. By
            default the largest f, and at least 1, with which the peer has 2f + 2 neighbours.

    Examples:
        >>> topology = Topology(edges=4, edge_rounds=2, edge_latency=0.5)
    """

    edges: Annotated[Any, _EDGES, FILE, ROUND_SIZE] = None
    edge_rounds: Annotated[int | None, errors.COUNT, _OF_ROUNDS] = None
    cloud_mode: Annotated[str | None, one_of(["sync", "async"]), _OF_ROUNDS] = None
    cloud_algorithm: Annotated[Any, _CLOUD, _OF_EDGES] = None
    edge_latency: Annotated[Any, _LATENCY, _OF_EDGES, PROBLEM] = None
    edge_bandwidth: Annotated[Any, _BANDWIDTH, _OF_EDGES, PROBLEM] = None
    edge_keeps: Annotated[float | None, errors.DECAY, _OF_ROUNDS] = None
    by_speed: Annotated[bool | None, errors.BOOLEAN, _OF_EDGES] = None
    graph: Annotated[Any, _GRAPH, FILE, ROUND_SIZE] = None
    degree: Annotated[int | None, errors.COUNT, Unused("unless topology.graph is regular")] = None
    mix: Annotated[Any, one_of(REDUCTIONS) | errors.FUNCTION, _OF_GRAPHS] = None
    byzantine: Annotated[int | None, BYZANTINE, _OF_GRAPHS] = None


def completed(topology: Any, of_method: Iterable[tuple[str, Any]] = ()) -> dict[str, Any]:
    """The values of a `Topology` or of a config's section, with the defaults that hold."""
    given = {name: getattr(topology, name) for name in declared(Topology)}
    wanted = {k.removeprefix("topology."): x for k, x in of_method if k.startswith("topology.")}
    values = wanted | {name: value for name, value in given.items() if value is not None}
    if "edges" in values:
        values = {"edge_rounds": 1, "cloud_mode": "sync"} | values
    if isinstance(values.get("graph"), str) and values["graph"] == "regular":
        values = {"degree": 4} | values
    return values
