"""Two edge servers under a cloud. Each makes two rounds of its own between two of the cloud's."""

import itertools

import numpy as np
import optax
from least_squares import ROUNDS, SIZES, by_every_route, config_with, trained

import afl_sim as afl
from afl_sim.core import Link, Result, Rule, Worker
from afl_sim.timing import Arrive, Start

EDGES = np.array([[0, 1, 2], [3, 4, 5]])


def report(job, progress):
    """An edge is a client of the cloud, whose update is all that its clients have changed."""
    delta = optax.tree.sub(job.node["model"]["params"], job.start["params"])
    total, count = job.node["last_loss"]
    return Result({"delta": delta, "loss": total / count})


def play():
    clock = itertools.count(1)
    while True:
        yield from (Start("up", edge) for edge in range(2))
        for edge in (0, 1, 1, 0):
            yield from (Start("clients", client, edge) for client in EDGES[edge])
            for client in EDGES[edge]:
                yield Arrive(next(clock), "clients", client, edge, commit=client == EDGES[edge, -1])
        yield from (Arrive(next(clock), "up", edge, commit=edge == 1) for edge in range(2))
        yield from (Arrive(next(clock), "down", 0, edge, commit=True) for edge in range(2))


def under_a_cloud(spec):
    clients = spec.links["clients"]
    send = Worker(lambda job, progress: Result(job.node["model"]), reads=("model",))
    adopt = Rule(lambda edge, cloud, model, job: ({"model": model}, {}))
    up = Worker(report, reads=("model", "last_loss"))
    rule = clients.rule.replace(arrivals=None)  # FedAvg takes the cloud's two as an edge's three
    links = {
        "clients": clients.replace(receivers="edges"),
        "up": Link("edges", "server", up, rule, sizes=SIZES[EDGES].sum(axis=1)),
        "down": Link("server", "edges", send, adopt),
    }
    spec = spec.replace(links=links).with_entries("edges", lambda nodes: nodes["server"])
    return afl.timing.network(spec, play)


def test_the_cloud_averages_what_the_edges_have_averaged_twice(tmp_path):
    def at_edge(w, clients):
        return np.average([trained(w, client) for client in clients], 0, SIZES[clients])

    cloud = np.zeros(4)
    for _ in range(ROUNDS):
        edges = [at_edge(at_edge(cloud, clients), clients) for clients in EDGES]
        cloud = np.average(edges, 0, SIZES[EDGES].sum(axis=1))

    states, run = by_every_route(config_with(under_a_cloud, tmp_path), tmp_path)
    for found in (*states, run):
        np.testing.assert_allclose(found.params, cloud, 1e-5)
    for state in states:
        found = [state.nodes["edges"].get(edge)["model"]["params"] for edge in range(2)]
        np.testing.assert_allclose(found, edges, 1e-5)
    assert run.metrics["arrivals"].tolist() == [12, 24, 36, 48]
