"""A star that has lost its server, and whose clients are peers on a graph."""

import collections
import dataclasses
from typing import Any

import numpy as np

from afl_sim.aggregators import attacks
from afl_sim.aggregators.attacks import Attack
from afl_sim.aggregators.robust import KRUM_SPARE
from afl_sim.aggregators.transforms import split_transforms
from afl_sim.algorithms.gossip import LAST_DELTA
from afl_sim.algorithms.protocol import Algorithm, count_job_bytes
from afl_sim.base import errors
from afl_sim.base.records import Record, Tree
from afl_sim.core import Job, Node, Spec
from afl_sim.features import transfers
from afl_sim.simulation.star import Star, arrival_of
from afl_sim.timing import Schedule, gossip, traces
from afl_sim.timing.gossip import PAIRS, PUSH, ROUNDS, Peers
from afl_sim.timing.schedule import clocks_of
from afl_sim.topologies import graphs, mixing, peers
from afl_sim.topologies.mixing import Inbox
from afl_sim.topologies.pins import pinned
from afl_sim.topologies.settings import Topology

_MAX_ROWS = attacks.MAX_SEEN  # of a mix, which is compiled for each count


@dataclasses.dataclass(frozen=True, eq=False)
class Graph(Record):
    topology: Topology
    peers: Peers
    schedule: Schedule
    attack: Attack | None
    inbox: Inbox
    may_miss: bool  # a peer's job, by its absence or its loss

    def spec(self, star: Star) -> Spec:
        is_scored, rule = np.ones(self.schedule.num_clients, bool), star.aggregator
        if self.attack:
            is_scored[list(self.attack.clients)] = False
            rule = rule if self.inbox.attack else attacks.attacked(rule, self.attack, False)
        star = star.replace(aggregator=rule, schedule=self.schedule)

        def delta_of(peer: Node, message: Tree, job: Job) -> Tree:
            job = job._replace(start=job.node.get("held") or job.node["model"])
            return star.add({"aggregator": message["delta"]}, peer, message, job)[0]["aggregator"]

        spec, exchange = peers.watched(star.plain, is_scored), self.peers.exchange
        spec = pinned(spec, self.peers.neighbours)
        spec = spec.plus(terms={"way to gossip, or graph": (exchange, tuple(self.inbox.counts))})
        if exchange == PAIRS:
            return peers.in_pairs(spec, delta_of, self.inbox.mix, self.may_miss)
        return peers.in_rounds(spec, delta_of, self.inbox, exchange == PUSH, arrival_of)

    def under(self, algorithm: Algorithm) -> "Graph":
        _check_method(algorithm)
        if algorithm.gossip != self.peers.exchange:
            raise errors.ArgumentError("algorithm", "must gossip in the way that was planned.")
        return self

    def counting(self, spec: Spec, *_: Any) -> Spec:
        return transfers.among_peers(spec, self.peers.size)


def around(star: Star, topology: Topology, algorithm: Algorithm, attack: Attack | None) -> Star:
    schedule, clocks, exchange = star.schedule, clocks_of(star.schedule), str(algorithm.gossip)
    assert clocks
    names = traces.client_names(schedule.num_clients, schedule.names)
    neighbours = graphs.neighbours(topology, names, clocks.seed, is_directed=exchange == PUSH)
    dense = algorithm.replace(client=star.training.client, upload_bytes="dense")
    mass = np.zeros((), np.float32) if exchange == PUSH else None
    ours = Peers(neighbours, exchange, count_job_bytes(dense, star.model, mass, None)[1])
    may_miss = bool(clocks.dropout or clocks.availability)
    inbox = _inbox(topology, ours, attack if attack and attacks.sees(attack) else None, may_miss)
    parts = gossip.among_peers(schedule, ours), attack, inbox, may_miss
    return star.replace(network=Graph(topology, ours, *parts))


def check(topology: Topology, algorithm: Algorithm, schedule: Schedule, options: Any) -> None:
    _check_method(algorithm)
    if (script := schedule.traits.script) and script.options:
        problem = "is a server's, and topology.graph has none: all peers train."
        name = script.options[0].replace("weights", "weights or sampling")
        raise errors.ArgumentError(f"schedule.{name}", problem)
    if schedule.traits.is_sync == (algorithm.gossip == PAIRS):
        problem = "must be sync for dsgd and sgp, and async for adpsgd."
        raise errors.ArgumentError("schedule.mode", problem)
    if options.skip_nonfinite:
        problem = "cannot go with topology.graph. A robust topology.mix withstands such models."
        raise errors.ArgumentError("skip_nonfinite", problem)
    if callable(topology.mix):
        errors.taking("own", "others", "weights").check(**{"topology.mix": topology.mix})
    if topology.byzantine is not None and not isinstance(topology.mix, str):
        raise errors.ArgumentError("topology.byzantine", "needs a reduction as topology.mix.")


def _check_method(algorithm: Algorithm) -> None:
    if not algorithm.gossip:
        raise errors.InputError(
            "This algorithm needs a server, and topology.graph has none. Set algorithm.name to "
            "dsgd, adpsgd or sgp, which take any client."
        )
    of_a_server = {
        "algorithm.aggregator": split_transforms(algorithm.aggregator)[0].add != LAST_DELTA.add,
        "client.send": algorithm.client.send,
        "client.reads_memory": algorithm.client.reads_memory,
        "algorithm.models": algorithm.models,
        "algorithm.widths": algorithm.widths,
    }
    for name in (name for name, is_there in of_a_server.items() if is_there):
        raise errors.ArgumentError(name, "needs a server, and topology.graph has none.")
    if algorithm.upload_bytes not in (None, "dense"):
        problem = "cannot go with topology.graph, whose peers send whole models."
        raise errors.ArgumentError("algorithm.upload_bytes", problem)


def _inbox(topology: Topology, ours: Peers, attack: Attack | None, may_miss: bool) -> Inbox:
    mix, heard = topology.mix, collections.Counter(j for theirs in ours.neighbours for j in theirs)
    counts = sorted(set(heard.values()))
    if ours.exchange != ROUNDS and (attack or isinstance(mix, str)):
        name = "This attack" if attack else f"topology.mix={mix}"
        reason = "with adpsgd or sgp a peer gets one model at a time"
        raise errors.InputError(f"{name} needs several models to compare, but {reason}. Use dsgd.")
    if isinstance(mix, str):
        bad, spare = topology.byzantine, KRUM_SPARE if mix == "krum" else 1
        if counts[0] < (needed := 2 * (1 if bad is None else bad) + spare - 1):
            problem = (
                f"needs {needed} neighbours to withstand {bad or 1}, but a peer has {counts[0]}."
            )
            raise errors.ArgumentError(f"topology.mix={mix}", problem)
        mix = mixing.reduction(mix, bad)
    mix = mix or (mixing.weighted_mean if attack else None)
    if mix and ours.exchange != PAIRS and counts[-1] > _MAX_ROWS:
        problem = f"can take up to {_MAX_ROWS} neighbours of a peer, not {counts[-1]:,}."
        raise errors.ArgumentError("This attack" if attack else "topology.mix", problem)
    return Inbox(
        mix, range(counts[-1] + 1) if may_miss or ours.exchange == PUSH else counts, attack
    )
