"""Which topology a simulation has, and what cannot go with any but a star."""

from typing import Any

from afl_sim.aggregators.attacks import Attack
from afl_sim.algorithms.protocol import Algorithm
from afl_sim.base import errors
from afl_sim.features.options import Options
from afl_sim.privacy.settings import NotPrivateError
from afl_sim.simulation import graphs, trees
from afl_sim.simulation.star import Star
from afl_sim.timing import Schedule
from afl_sim.topologies.settings import Topology, completed


def chosen(
    given: Topology | None, algorithm: Algorithm, schedule: Schedule, options: Options, private: Any
) -> Topology | None:
    """With its defaults, or None for a star."""
    if not isinstance(given, Topology | None):
        raise errors.ArgumentError("topology", "must be an afl.Topology.")
    topology = Topology(**completed(given or Topology(), algorithm.made_for))
    has_edges, has_graph = topology.edges is not None, topology.graph is not None
    if algorithm.gossip and not has_graph:
        raise errors.InputError("dsgd, adpsgd and sgp need a topology.graph, such as ring.")
    if algorithm.cloud and not has_edges:
        raise errors.InputError(
            "This algorithm has a rule for the cloud, and needs topology.edges."
        )
    if has_edges and has_graph:
        raise errors.InputError(
            "topology.edges cannot go with topology.graph, which has no server."
        )
    if not (has_edges or has_graph):
        return None
    name = "topology.edges" if has_edges else "topology.graph"
    if private:
        reason = f"{'an edge' if has_edges else 'a peer'} passes on what one noisy sum cannot cover"
        raise NotPrivateError(name, f"{reason}. Use privacy.unit=example")
    if algorithm.baseline:
        raise errors.InputError(f"{algorithm.baseline} sends nothing, so it cannot go with {name}.")
    if not schedule.traits.script:
        problem = "needs clocks, and so cannot go with schedule.arrivals or schedule.delays."
        raise errors.ArgumentError(name, problem)
    if has_graph:
        graphs.check(topology, algorithm, schedule, options)
    return topology


def around(star: Star, topology: Topology, algorithm: Algorithm, attack: Attack | None) -> Star:
    shape = trees if topology.graph is None else graphs
    return shape.around(star, topology, algorithm, attack)
