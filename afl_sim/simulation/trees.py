"""A star whose server has become edge servers under a cloud."""

import dataclasses
from typing import Any

import jax
import numpy as np
import optax

from afl_sim import algorithms
from afl_sim.aggregators import Aggregator, Population, transformed
from afl_sim.aggregators.attacks import Attack, attacked
from afl_sim.algorithms.protocol import Algorithm
from afl_sim.base import errors
from afl_sim.base.declarations import HOOK, declared
from afl_sim.base.records import Record, count_bytes
from afl_sim.base.tracing import propagate
from afl_sim.clients import Client
from afl_sim.core import Spec
from afl_sim.features import hyperparameters, transfers
from afl_sim.simulation.star import Star
from afl_sim.timing import Schedule, traces, trees
from afl_sim.timing.schedule import mean_latencies
from afl_sim.timing.trees import EDGES, Tree
from afl_sim.topologies import edge_rules, edges, members
from afl_sim.topologies.pins import pinned
from afl_sim.topologies.settings import Topology


@dataclasses.dataclass(frozen=True, eq=False)
class Edges(Record):
    topology: Topology
    tree: Tree
    schedule: Schedule
    cloud_rule: Any  # a name, or an aggregator
    attack: Attack | None
    model_bytes: int

    def spec(self, star: Star) -> Spec:
        groups, whole, sizes = self.tree.members, star.population, star.training.data.sizes
        sizes = np.array([sizes[clients].sum() for clients in groups])
        populations = [
            whole.replace(
                num_clients=len(clients),
                buffer_size=size,
                num_examples=int(examples),
                mean_latencies=whole.mean_latencies[clients],
            )
            for clients, size, examples in zip(groups, self.tree.buffer_sizes, sizes, strict=True)
        ]
        self._check_memory(star)
        rule = edge_rules.of_any_size(self._of_edges(star), star.model[0], populations)
        largest = max(populations, key=lambda population: population.buffer_size)
        edge = star.replace(aggregator=rule, population=largest, schedule=self.schedule)
        cloud = self._cloud(edge, whole.num_examples)

        def first_nodes(model: Any) -> list[Any]:
            return [edge.first_server(model, population) for population in populations]

        keeps = self.topology.edge_keeps
        spec = edges.under_a_cloud(edge.plain, cloud.plain, first_nodes, sizes, keeps)
        spec = hyperparameters.handing_over(cloud.handing_over(spec), EDGES, rule, populations)
        shape = [clients.tolist() for clients in groups], self.tree.is_sync, keeps
        return pinned(spec, shape[0]).plus(
            terms={"edges. With by_speed, give them one schedule.seed": shape}
        )

    def under(self, algorithm: Algorithm) -> "Edges":
        return self.replace(cloud_rule=_cloud_rule(self.topology, algorithm))

    def counting(self, spec: Spec, up: Any, down: Any) -> Spec:
        return transfers.in_a_tree(spec, up, down, self.model_bytes)

    def _check_memory(self, star: Star) -> None:
        """A reply moves an edge's model, and not those that its rule remembers of its clients.

        Only under a plain mean do those moves cancel over the edges.
        """
        remember = star.aggregator.init_memory
        is_fedavg = self.cloud_rule == "fedavg"
        if not remember or (is_fedavg and self.tree.is_sync and self.tree.waits):
            return
        jaxpr = jax.make_jaxpr(remember)(star.model[0]).jaxpr
        if any(propagate(jaxpr, [True] * len(jaxpr.invars), lambda _, facts: any(facts), False)):
            raise errors.InputError(
                "A rule that remembers its clients' models, as area does, would settle at a wrong "
                "one here. It needs edges that wait for a sync cloud with fedavg."
            )

    def _of_edges(self, star: Star) -> Aggregator:
        places = np.zeros(star.population.num_clients, np.int32)
        for clients in self.tree.members:
            places[clients] = np.arange(len(clients))
        rule, is_sync = (
            edge_rules.counting_from_0(star.aggregator, places),
            star.schedule.traits.is_sync,
        )
        return attacked(rule, self.attack, is_sync, places) if self.attack else rule

    def _cloud(self, edge: Star, examples: Any) -> Star:
        count, cloud = len(self.tree.members), _as_algorithm(self.cloud_rule)
        rule = cloud.aggregator
        if cloud.client.scale_by_size:  # an edge has no rate, so its change is scaled

            def scaled(delta: Any, arrival: Any) -> Any:
                return optax.tree.scale(count * arrival.size / examples, delta)

            rule = transformed(rule, scaled)
        population = Population(count, count if self.tree.is_sync else 1, examples)
        try:
            jax.eval_shape(lambda params: rule.init(params, population), edge.model[0])
        except errors.InputError as error:
            problem = (
                f"does not fit a cloud of {count:,} edges without clocks, whose B is "
                f"{population.buffer_size:,} by topology.cloud_mode. It says: {error}"
            )
            raise errors.ArgumentError("topology.cloud_algorithm", problem) from None
        training = edge.training.replace(widths=None, setting_names=())
        return edge.replace(training=training, aggregator=rule, population=population)


def around(star: Star, topology: Topology, algorithm: Algorithm, attack: Attack | None) -> Star:
    schedule, sizes = star.schedule, star.training.data.sizes
    names = traces.client_names(schedule.num_clients, schedule.names)
    speeds = mean_latencies(schedule) if topology.by_speed else None
    groups, model_bytes = members.of_edges(topology.edges, names, speeds), count_bytes(star.model)
    delays = _for_each(topology, "edge_latency", 0, len(groups))
    delays += model_bytes / _for_each(topology, "edge_bandwidth", np.inf, len(groups))
    modes = topology.cloud_mode == "sync", topology.edge_keeps is None
    tree = Tree(groups, _buffer_sizes(schedule, groups), topology.edge_rounds or 1, *modes, delays)
    parts = trees.under_a_cloud(schedule, tree), _cloud_rule(topology, algorithm), attack
    mean_size = np.zeros(len(sizes))
    for clients in groups:
        mean_size[clients] = sizes[clients].mean()
    training = star.training.replace(mean_size=mean_size)
    return star.replace(training=training, network=Edges(topology, tree, *parts, model_bytes))


def _for_each(topology: Topology, name: str, default: float, count: int) -> np.ndarray:
    if np.ndim(given := getattr(topology, name)) and len(given) != count:
        problem = f"must have a number for each of the {count:,} edges, not {len(given):,}."
        raise errors.ArgumentError(f"topology.{name}", problem)
    return np.full(count, default if given is None else given, float)


def _buffer_sizes(schedule: Schedule, groups: list[np.ndarray]) -> list[int]:
    """A B of all clients stands for all of an edge's. A policy's is only a cap."""
    size, script = schedule.buffer_size, schedule.traits.script
    sizes = [len(clients) if size == schedule.num_clients else size for clients in groups]
    weights = (
        np.ones(schedule.num_clients) if not script or script.weights is None else script.weights
    )
    # Where only fresh updates count, as for rennala, B is a number of gradients at one version.
    gathers = ("max_staleness", 0) in schedule.traits.settings and not schedule.traits.is_sync
    for edge, clients in enumerate(() if schedule.traits.is_custom or gathers else groups):
        if sizes[edge] > (count := np.count_nonzero(weights[clients])):
            raise errors.InputError(
                f"Each edge runs the schedule, whose B is {sizes[edge]:,}, but edge {edge} has "
                f"{count:,} clients that train. Lower schedule.buffer_size, or set it to all."
            )
    return sizes


def _cloud_rule(topology: Topology, algorithm: Algorithm) -> Any:
    if topology.cloud_algorithm and algorithm.cloud:
        problem = "cannot be set, since this algorithm has its own rule for the cloud."
        raise errors.ArgumentError("topology.cloud_algorithm", problem)
    return topology.cloud_algorithm or algorithm.cloud or "fedavg"


def _as_algorithm(given: Any) -> Algorithm:
    """An edge reports its change, and does nothing else that a method may ask of its clients."""
    is_named = isinstance(given, str)
    cloud = getattr(algorithms, given)(Client()) if is_named else Algorithm(Client(), given)
    hooks = [name for name, setting in declared(Client).items() if HOOK in setting.tags]
    needs = [getattr(cloud.client, name) for name in (*hooks, "for_layers", "keeps_stats")]
    needs += cloud.aggregator.share, cloud.baseline, cloud.widths, cloud.cloud, cloud.gossip
    if any(needs):
        name = given if is_named else "a rule that shares something"
        problem = f"cannot be {name}, which needs more of an edge than to report its change."
        raise errors.ArgumentError("topology.cloud_algorithm", problem)
    return cloud
