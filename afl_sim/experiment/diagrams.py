"""Pictures of who sends to whom, and when."""

import collections
from typing import TYPE_CHECKING, Any

import numpy as np

from afl_sim.base import errors
from afl_sim.experiment.canvas import FEW, new_figure, words
from afl_sim.simulation import Simulation, inspection
from afl_sim.timing import Schedule
from afl_sim.timing.events import OF_CLIENTS
from afl_sim.timing.gossip import HEAR, PUSH
from afl_sim.timing.timeline import ARRIVED, COMMITTED, DISCARDED, LOST, RUNNING, Span, of_any
from afl_sim.timing.trees import DOWN, EDGES, UP

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_JOBS_DRAWN = 20_000
_OUTCOMES = {
    ARRIVED: ("taken", "C0"),
    DISCARDED: ("discarded", "C1"),
    LOST: ("lost", "C3"),
    RUNNING: ("running", "0.75"),
}
_MAX_PAIRS_DRAWN = 5000
_CLOUD = "cloud", 0


def timeline(schedule: Schedule, rounds: int, *, ax: Any = None) -> "Figure":
    """Each client's jobs in the first rounds as taken, discarded or lost, with the commits.

    Of many clients, it shows the 40 with the most jobs. Edges and their cloud get rows too, and a
    line shows each message between those or between peers.

    Args:
        schedule: for a policy that asks for losses, `sim.schedule.given(state.answers)`.
        rounds: how many to draw. They may hold up to 20,000 jobs of the clients shown.
    """
    figure, (axis,) = new_figure(1, ax, width=8, height=4.2)
    found = list(of_any(schedule, rounds))
    jobs = [span for span in found if span.link == OF_CLIENTS and span.outcome != COMMITTED]
    counts = collections.Counter(job.client for job in jobs)
    shown = {client for client, _ in counts.most_common(FEW)}
    if sum(counts[client] for client in shown) > _MAX_JOBS_DRAWN:
        raise errors.ArgumentError("rounds", f"gives over {_MAX_JOBS_DRAWN:,} jobs to draw.")
    jobs = [job for job in jobs if job.client in shown]
    nodes = _rows(jobs, has_edges=any(span.link == DOWN for span in found))
    row = {node: place for place, node in enumerate(nodes)}
    style = {"linewidth": min(8, 130 / max(len(nodes), 1))}
    for outcome, (label, color) in _OUTCOMES.items():
        if drawn := [job for job in jobs if job.outcome == outcome]:
            bars = ((row[OF_CLIENTS, job.client], job.start_time, job.end_time) for job in drawn)
            axis.hlines(*zip(*bars, strict=True), color=color, label=label, **style)
    ended = [job for job in jobs if job.outcome != RUNNING]
    ends = [job.end_time for job in ended], [row[OF_CLIENTS, job.client] for job in ended]
    axis.plot(*ends, "|", color="black", markersize=style["linewidth"] + 1, markeredgewidth=0.6)
    times = [span.time for span in found if span.outcome == COMMITTED and span.link != EDGES]
    axis.vlines(times, -0.7, len(nodes) - 0.3, "0.4", ":", label="commit", linewidth=0.8, zorder=0)
    _draw_messages(axis, found, row)
    names = [_name(schedule, *node) for node in nodes]
    axis.set_yticks(range(len(nodes)), names, parse_math=False, size=8 if len(nodes) < 25 else 6)
    axis.set(xlabel=words("time"), ylabel="client", ylim=(-0.7, max(len(nodes), 1) - 0.3))
    axis.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1), ncols=6)
    return figure


def _rows(jobs: list[Span], has_edges: bool) -> list[tuple[str, int]]:
    """Each edge's is above its clients'."""
    by_edge = collections.defaultdict(list)
    for edge, client in sorted({(job.receiver * has_edges, job.client) for job in jobs}):
        by_edge[edge].append((OF_CLIENTS, client))
    rows = [node for edge, some in by_edge.items() for node in some + [(EDGES, edge)] * has_edges]
    return rows + [_CLOUD] * has_edges


def _draw_messages(axis: Any, found: list[Span], row: dict[tuple[str, int], int]) -> None:
    lines, rounds = [], []
    for span in found:
        edge = EDGES, span.client if span.link == UP else span.receiver
        peers = (OF_CLIENTS, span.client), (OF_CLIENTS, span.receiver)
        ends = {UP: (edge, _CLOUD), DOWN: (_CLOUD, edge), HEAR: peers}.get(span.link, ())
        if ends and span.outcome == ARRIVED and all(node in row for node in ends):
            lines += [(span.start_time, row[ends[0]]), (span.time, row[ends[1]]), (np.nan, np.nan)]
        elif span.link == EDGES and edge in row:
            rounds.append((span.time, row[edge]))
    if lines:
        axis.plot(*np.transpose(lines), color="C2", linewidth=0.6, label="message")
    if rounds:
        axis.plot(*np.transpose(rounds), "d", color="0.3", markersize=3, label="edge's commit")


def _name(schedule: Schedule, group: str, index: int) -> str:
    if group != OF_CLIENTS:
        return f"edge {index}" if group == EDGES else group
    return str(index) if schedule.names is None else schedule.names[index]


def topology(simulation: Simulation, *, ax: Any = None) -> "Figure":
    """The graph of the peers, or the tree of a `simulation` with edges, for up to 5,000 pairs."""
    import networkx as nx

    facts, schedule = inspection.Facts(simulation), simulation.schedule
    if peers := facts.peers:
        pairs = [(i, j) for i, theirs in enumerate(peers.neighbours) for j in theirs]
        graph = nx.DiGraph(pairs) if peers.exchange == PUSH else nx.Graph(pairs)
        graph = nx.relabel_nodes(graph, lambda peer: (OF_CLIENTS, peer))
        places = nx.circular_layout(sorted(graph))
    elif tree := facts.tree:
        graph, places = nx.Graph(), _in_layers(tree.members)
        for edge, clients in enumerate(tree.members):
            nx.add_star(
                graph, [(EDGES, edge), _CLOUD, *((OF_CLIENTS, i) for i in clients.tolist())]
            )
    else:
        raise errors.ArgumentError("simulation", "must have topology.edges or topology.graph.")
    if graph.number_of_edges() > _MAX_PAIRS_DRAWN:
        raise errors.ArgumentError("simulation", f"has over {_MAX_PAIRS_DRAWN:,} pairs to draw.")
    figure, (axis,) = new_figure(1, ax, width=5 if peers else 8, height=5 if peers else 3.5)
    is_small = schedule.num_clients <= FEW
    style = {"ax": axis, "node_size": 220 if is_small else 8}
    nx.draw_networkx_edges(
        graph, places, edge_color="0.6", width=0.7, arrows=None if is_small else False, **style
    )
    colors = ["#c6dbef" if group == OF_CLIENTS else "#fdd0a2" for group, _ in graph]
    nx.draw_networkx_nodes(graph, places, node_color=colors, **style)
    for node in graph if is_small else ():
        text = {"ha": "center", "va": "center", "size": 7, "parse_math": False}
        axis.text(*places[node], _name(schedule, *node), **text)
    axis.set_axis_off()
    return figure


def _in_layers(members: list[np.ndarray]) -> dict[tuple[str, int], tuple[float, float]]:
    clients = np.concatenate(members).tolist()
    places = {(OF_CLIENTS, client): (float(x), 0.0) for x, client in enumerate(clients)}
    for edge, some in enumerate(members):
        places[EDGES, edge] = places[OF_CLIENTS, some[0]][0] + (len(some) - 1) / 2, 1.0
    return places | {_CLOUD: ((len(clients) - 1) / 2, 2.0)}
