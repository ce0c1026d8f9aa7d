"""The spec of clients around one server, and the features that are put around it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from afl_sim.aggregators.protocol import Aggregator, Arrival, Population, RoundSize, Update
from afl_sim.base import records
from afl_sim.base.records import Record, Tree, as_arrays, conform
from afl_sim.base.seeding import Stream
from afl_sim.base.tracing import traced
from afl_sim.clients.job import Training
from afl_sim.core import CLIENTS, SERVER, Ids, Job, Link, Node, Round, Rule, Spec
from afl_sim.features import hyperparameters, rounds, statistics
from afl_sim.simulation.state import with_lookup
from afl_sim.timing import Schedule

UPDATE_FIELDS = (
    "delta",
    "stats",
    "loss",
    "steps",
    "learning_rate",
    "message",
)  # that a message holds
_FAR_APART = 0x9E3779B9  # the seeds of two receivers


@dataclasses.dataclass(frozen=True, eq=False)
class Star(Record):
    """A scan makes the spec again, with another algorithm or the data of another seed.

    Attributes:
        model: the first parameters and statistics.
        features: functions from a spec to a spec, innermost first.
        network: makes the spec of edges or of a graph from this star.
        screen: goes around the `add` of every aggregator, also of a cloud's.
    """

    training: Training
    aggregator: Aggregator
    population: Population
    schedule: Schedule
    model: tuple[Tree, Tree]
    seed: int
    features: tuple[Callable[[Spec], Spec], ...] = ()
    network: Any = None
    screen: Callable[[Any], Any] = lambda add: add

    @functools.cached_property
    def spec(self) -> Spec:
        spec = self.network.spec(self) if self.network else self.handing_over(self.plain)
        return functools.reduce(lambda spec, feature: feature(spec), self.features, spec)

    @functools.cached_property
    def plain(self) -> Spec:
        """Without its network and its features."""
        training, most = self.training, self.population.buffer_size
        arrivals = range(1 if self.population.rounds_vary else most, most + 1)
        rule = Rule(self.add, self._commit, arrivals=arrivals)
        links = {CLIENTS: Link(CLIENTS, SERVER, training.worker, rule, training.data.sizes)}
        first = {"params": self.model[0], "stats": self.model[1]}
        spec = Spec(schedule=self.schedule, seed=self.seed, model=first, init=self._init, links={})
        spec = spec.plus(links=links, consts=training.consts)
        if any(map(_is_size, jax.tree.leaves(spec.shapes[SERVER]["aggregator"], _is_size))):
            sizes = (lambda counts: counts) if self.population.rounds_vary else rule.sizes
            spec = spec.with_link(rule=rule.replace(size=rounds.taken, sizes=sizes))
        spec = with_lookup(rounds.with_rounds(spec))
        return statistics.with_statistics(spec) if jax.tree.leaves(self.model[1]) else spec

    def handing_over(self, spec: Spec) -> Spec:
        return hyperparameters.handing_over(spec, SERVER, self.aggregator, [self.population])

    def first_server(self, model: Node, population: Population) -> Node:
        with traced("algorithm.aggregator's init"):
            state = as_arrays(self.aggregator.init(model["params"], population))
        return {"model": model | {"shared": self._share(state)}, "aggregator": state}

    def _init(self, model: Node) -> dict[str, Node]:
        rule, params = self.aggregator, model["params"]
        server = self.first_server(model, self.population)
        with traced("algorithm.aggregator's init"):
            memory = as_arrays(rule.init_memory(params)) if rule.init_memory else None
        return {
            SERVER: server,
            CLIENTS: {"memory": memory} | self.training.first_node(params, model["stats"]),
        }

    def add(self, server: Node, client: Node, message: Node, job: Job) -> tuple[Node, Node]:
        ids, state, memory = job.ids, server["aggregator"], client.get("memory")
        gradient = self.training.server_gradient(message.get("stats"), job.consts)
        update = self.as_update(job, message, jnp.int32(ids.place))
        update = update.replace(server_gradient=gradient)
        with traced("algorithm.aggregator's add"):
            result = self.screen(self.aggregator.add)(state, memory, update, arrival_of(ids))
        state, memory = conform("The aggregator's add", result, state=state, memory=memory)
        return {"aggregator": state}, {} if memory is None else {"memory": memory}

    def _commit(self, server: Node, round: Round) -> Node:
        ids, state, params = round.ids, server["aggregator"], server["model"]["params"]
        seed = ids.seed + ids.receiver * jnp.uint32(_FAR_APART)
        key = records.key(seed, Stream.COMMIT, ids.version + ids.staleness)
        with traced("algorithm.aggregator's commit"):
            result = self.aggregator.commit(_with_size(state, round.size), params, key)
        result = _with_size(result, None)
        params, state = conform("The aggregator's commit", result, params=params, state=state)
        model = server["model"] | {"params": params, "shared": self._share(state)}
        return {"model": model, "aggregator": state}

    def _share(self, state: Tree) -> Tree:
        with traced("algorithm.aggregator's share"):
            return as_arrays(self.aggregator.share(state)) if self.aggregator.share else None

    def as_update(self, job: Job, message: Node, index: Any) -> Update:
        """What an aggregator sees of a message."""
        fields: Any = {name: message.get(name) for name in UPDATE_FIELDS}
        fields |= {"settings": self.training.settings(job), "mask": self.training.mask(job)}
        return Update(start=job.start["params"], shared=job.start["shared"], index=index, **fields)


def arrival_of(ids: Ids) -> Arrival:
    client, staleness, size, start = jnp.int32([ids.sender, ids.staleness, ids.size, ids.version])
    key = records.key(ids.seed, Stream.ARRIVAL, ids.sender, ids.job)
    return Arrival(client, staleness, size, start + staleness, key, ids.time)


def _is_size(node: Any) -> bool:
    return isinstance(node, RoundSize)


def _with_size(tree: Tree, size: int | None) -> Tree:
    return jax.tree.map(lambda x: RoundSize(size) if _is_size(x) else x, tree, is_leaf=_is_size)
