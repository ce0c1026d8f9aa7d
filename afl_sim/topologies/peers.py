"""Peers on a graph, from the spec of a star.

A peer's node has its `model`, and a second one as `held`: in rounds what it has trained and sends,
and in pairs what its running job started from. The server only watches. It gets every model at a
round's end, so that its own is their mean.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from afl_sim.base.records import Tree, known, toward
from afl_sim.core import CLIENTS, SERVER, Job, Ledger, Link, Node, Round, Row, Rule, Spec
from afl_sim.features import rounds
from afl_sim.timing.gossip import HEAR, MIX, RESTART, WATCH
from afl_sim.topologies import mixing
from afl_sim.topologies.edges import SILENT
from afl_sim.topologies.mixing import Inbox, Mix

SCORED = "scored_peers"  # among the constants: whether each counts for the mean and the scores
Delta = Callable[[Node, Tree, Job], Tree]  # from a peer, its job's message and that job


def watched(star: Spec, is_scored: np.ndarray) -> Spec:
    """With the peers' models, and without any link between them."""

    def cleared(model: Node) -> Node:
        sums = optax.tree.zeros_like(_bare(model)), jnp.zeros(()), jnp.zeros(())
        return {"watched": sums, "loss": jnp.zeros(2)}  # the mean, the count and the squares

    def init(model: Node) -> dict[str, Node]:
        model, client = model | {"shared": None}, star.init(model)[CLIENTS]
        results = {"aggregator": None, "last_loss": jnp.zeros(2), "consensus": jnp.zeros(())}
        peer = client | {"model": model, "held": model, "loss": jnp.zeros(2)}
        return {SERVER: {"model": model} | cleared(model) | results, CLIENTS: peer}

    def add(server: Node, peer: Node, message: Tree, job: Job) -> tuple[Node, Node]:
        (mean, count, squares), model = server["watched"], _bare(peer["model"])
        later = toward(mean, model, 1 / (count + 1))
        distances = (optax.tree.sub(model["params"], x["params"]) for x in (mean, later))
        sums = later, count + 1, squares + optax.tree.vdot(*distances)  # Welford's
        sums = optax.tree.where(
            jnp.asarray(job.consts[SCORED])[job.ids.sender], sums, server["watched"]
        )
        changes = {"watched": sums, "loss": server["loss"] + peer["loss"]}
        return changes, {"loss": jnp.zeros_like(peer["loss"])}

    def commit(server: Node, round: Round) -> Node:
        mean, count, squares = server["watched"]
        results = {"model": server["model"] | mean, "consensus": squares / count}
        return cleared(server["model"]) | results | {"last_loss": server["loss"]}

    rule = Rule(add, commit, arrivals=range(len(is_scored), len(is_scored) + 1))
    links = star.links | {WATCH: Link(CLIENTS, SERVER, SILENT, rule)}
    spec = star.replace(init=init, links=links).plus(consts={SCORED: is_scored})
    return spec.plus(metrics=[lambda state: {"consensus": known(state.server["consensus"])}])


def in_rounds(spec: Spec, delta_of: Delta, inbox: Inbox, pushes: bool, arrival_of: Any) -> Spec:
    """With `pushes`, a peer also has its `mass`, the w of push-sum, and its model is x / w."""

    def hold(itself: Node, peer: Node, message: Tree, job: Job) -> tuple[Node, Node]:
        model, factor = peer["model"], 1 / peer["mass"] if pushes else 1
        params = optax.tree.add_scale(model["params"], factor, delta_of(peer, message, job))
        held = model | {"params": params, "stats": message["stats"]}
        return {}, {"held": held} | _counted(peer, message)

    def share(peer: Node, job: Job) -> jax.Array:
        divisor = jax.lax.bitcast_convert_type(job.ids.number_bits[0], jnp.float32)
        return (peer["mass"] if pushes else 1) / divisor.astype(float)

    def hear(server: Node, peer: Node, message: Tree, job: Job) -> tuple[Node, Node]:
        sender = jnp.int32(job.ids.sender)
        return inbox.add(server, _bare(peer["held"]), share(peer, job), sender), {}

    def mix(peer: Node, server: Node, message: Tree, job: Job) -> tuple[Node, Node]:
        total = share(peer, job) + server["heard"][1] if pushes else 1
        arrival = arrival_of(job.ids._replace(sender=job.ids.receiver))
        model = inbox.mixed(server, _bare(peer["held"]), total, peer["model"]["params"], arrival)
        changes = {"model": peer["model"] | model} | ({"next_mass": total} if pushes else {})
        return changes, {"heard": optax.tree.zeros_like(server["heard"])}

    spec = spec.with_entries(SERVER, lambda nodes: inbox.empty(_bare(nodes[SERVER]["model"])))
    heard = Rule(hear, arrivals=range(max(inbox.counts) + 1))
    links = {HEAR: Link(CLIENTS, SERVER, SILENT, heard)}
    links[MIX] = Link(SERVER, CLIENTS, SILENT, Rule(mix))
    spec = _training(spec, "model", hold).plus(links=links)
    return _with_masses(spec) if pushes else spec


def _with_masses(spec: Spec) -> Spec:
    """A peer's neighbours still need its old one after it has mixed."""
    rule = spec.links[WATCH].rule

    def add(server: Node, peer: Node, message: Tree, job: Job) -> tuple[Node, Node]:
        changes, of_peer = rule.add(server, peer, message, job)
        return changes, of_peer | {"mass": peer["next_mass"]}

    spec = spec.with_entries(CLIENTS, lambda _: dict.fromkeys(("mass", "next_mass"), jnp.ones(())))
    return spec.with_link(WATCH, rule=rule.replace(add=add))


def in_pairs(spec: Spec, delta_of: Delta, mix: Mix | None, may_lose: bool) -> Spec:
    def mixed(own: Node, other: Node) -> Node:
        model = own | toward(_bare(own), _bare(other), 0.5)
        rows, half = jax.tree.map(lambda x: x[None], other["params"]), jnp.full(1, 0.5)
        return model | {"params": mixing.called(mix, own["params"], rows, half)} if mix else model

    def swap(other: Node, peer: Node, message: Tree, job: Job) -> tuple[Node, Node]:
        own, is_alone = (
            peer["model"] | {"stats": message["stats"]},
            job.ids.sender == job.ids.receiver,
        )
        model = optax.tree.where(is_alone, own, mixed(own, other["model"]))
        model |= {"params": optax.tree.add(model["params"], delta_of(peer, message, job))}
        theirs = optax.tree.where(is_alone, model, mixed(other["model"], own))
        return {"model": theirs}, {"model": model, "held": model} | _counted(peer, message)

    restart = Rule(lambda peer, *_: ({"held": peer["model"]}, {}))
    links = {RESTART: Link(SERVER, CLIENTS, SILENT, restart)} if may_lose else {}
    return _training(spec, "held", swap).plus(links=links, columns=[_up_to_now])


def _up_to_now(ledger: Ledger) -> Row:
    """The peers move within a round, and a row must not credit that to the round's end."""
    return {"time": ledger.now, "arrivals": rounds.of(ledger).so_far.arrivals}


def _training(spec: Spec, entry: str, add: Any) -> Spec:
    """A job starts from that entry of its peer, and not from a version."""
    worker = spec.links[CLIENTS].worker

    def started(function: Any) -> Any:
        return lambda job, *rest: function(job._replace(start=job.node[entry]), *rest)

    parts = {name: started(getattr(worker, name)) for name in ("begin", "step", "finish")}
    worker = worker.replace(reads=(*worker.reads, entry), **parts)
    return spec.with_link(receivers=CLIENTS, worker=worker, rule=Rule(add))


def _counted(peer: Node, message: Tree) -> Node:
    return {"loss": peer["loss"] + jnp.array([message["loss"], 1])}


def _bare(model: Node) -> Node:
    return {name: model[name] for name in ("params", "stats")}
