"""Peers on a ring train models of their own, and average them with both neighbours'."""

import itertools

import jax
import numpy as np
import optax
from least_squares import ROUNDS, SIZES, X, Y, by_every_route, config_with, trained

import afl_sim as afl
from afl_sim.core import Link, Result, Rule, Worker
from afl_sim.timing import Arrive, Start

PEERS = range(len(SIZES))
RING = [((peer + side) % len(PEERS), peer, side == 1) for peer in PEERS for side in (-1, 1)]


def play():
    for time in itertools.count(1):
        yield from (Arrive(time, "clients", peer, peer, commit=True) for peer in PEERS)
        # All models leave before any is averaged.
        yield from (Start("ring", sender, to, from_sender=True) for sender, to, _ in RING)
        yield from (Arrive(time, "ring", sender, to, commit=last) for sender, to, last in RING)
        yield from (Start("watch", peer, from_sender=True) for peer in PEERS)
        yield from (Arrive(time, "watch", peer, commit=peer == PEERS[-1]) for peer in PEERS)


def averaging(itself, others):
    """The mean of that many messages and, if `itself` is 1, of the receiver's parameters."""

    def add(node, sender, params, job):
        return {"inbox": optax.tree.add(node["inbox"], params)}, {}

    def commit(node, round):
        model, inbox = node["model"], node["inbox"]
        total = jax.tree.map(lambda x, y: itself * x + y, model["params"], inbox)
        mean = optax.tree.scale(1 / (itself + others), total)
        return {"model": model | {"params": mean}, "inbox": optax.tree.zeros_like(inbox)}

    return Rule(add, commit)


def on_a_ring(spec):
    """The server only watches, so that the rows describe the peers' mean."""

    def keep(peer, itself, message, job):
        params = optax.tree.add(job.start["params"], message["delta"])
        return {"model": peer["model"] | {"params": params}}, {}

    empty = {"inbox": optax.tree.zeros_like(spec.model["params"])}
    spec = spec.with_entries("server", lambda nodes: empty)
    spec = spec.with_entries("clients", lambda nodes: empty | {"model": nodes["server"]["model"]})
    push = Worker(lambda job, progress: Result(job.start["params"]))
    links = {
        "clients": spec.links["clients"].replace(receivers="clients", rule=Rule(keep)),
        "ring": Link("clients", "clients", push, averaging(1, 2)),
        "watch": Link("clients", "server", push, averaging(0, len(PEERS))),
    }
    return afl.timing.network(spec.replace(links=links), play)


def test_each_peer_has_its_own_model_and_the_rows_describe_their_mean(tmp_path):
    peers, losses = np.zeros((len(PEERS), 4)), []
    for _ in range(ROUNDS):
        peers = np.array([trained(peers[peer], peer) for peer in PEERS])
        peers = (np.roll(peers, 1, 0) + peers + np.roll(peers, -1, 0)) / 3
        losses.append(np.mean((X @ peers.mean(axis=0) - Y) ** 2))

    states, run = by_every_route(config_with(on_a_ring, tmp_path), tmp_path)
    for found in (*states, run):
        np.testing.assert_allclose(found.params, peers.mean(axis=0), 1e-5)
    for state in states:
        found = [state.nodes["clients"].get(peer)["model"]["params"] for peer in PEERS]
        np.testing.assert_allclose(found, peers, 1e-5, 1e-6)
    np.testing.assert_allclose(run.metrics["test_loss"], losses, 1e-5)
