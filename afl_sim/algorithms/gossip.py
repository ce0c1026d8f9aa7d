"""Peers on a `topology.graph`, each of which trains a model of its own. There is no server."""

import optax

from afl_sim.aggregators import Aggregator
from afl_sim.algorithms.protocol import Algorithm, with_defaults
from afl_sim.clients.client import Client
from afl_sim.timing.gossip import PAIRS, PUSH, ROUNDS

# A peer takes its delta from this rule's state, and so after any transforms around the rule.
LAST_DELTA = Aggregator(
    lambda params, population: optax.tree.zeros_like(params),
    lambda state, memory, update, arrival: (update.delta, memory),
    lambda state, params, key: (params, state),
)


@with_defaults({"schedule.mode": "sync"})
def dsgd(client: Client) -> Algorithm:
    """x_i = sum_j W_ij (x_j + delta_j), where W_ij = 1 / (1 + max(d_i, d_j)) (Lian et al. 2017).

    d is a peer's number of neighbours, and W_ii is what the others leave of 1. The steps come
    before the mean, as in Koloskova et al. 2020.
    """
    return Algorithm(client, LAST_DELTA, gossip=ROUNDS)


@with_defaults({"schedule.mode": "async"})
def adpsgd(client: Client) -> Algorithm:
    """At a job's end x_i = x_j = (x_i + x_j) / 2, and then x_i += delta (Lian et al. 2018).

    j is a random neighbour of i. The delta comes from the model that i had when its job began.
    """
    return Algorithm(client, LAST_DELTA, gossip=PAIRS)


@with_defaults({"schedule.mode": "sync"})
def sgp(client: Client) -> Algorithm:
    """x_i += delta, and half of x_i and of w_i goes to one neighbour (Assran et al. 2019).

    w starts at 1, and the peer's model is x_i / w_i. Peer i takes its neighbours in turn, from
    i + 1 upwards. On the `exponential` graph, it sends to i + 2^(k mod L) in round k.
    """
    return Algorithm(client, LAST_DELTA, gossip=PUSH)
