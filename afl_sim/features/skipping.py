"""Leaves out the updates and rounds that are not finite, and counts them.

A skipped update counts towards B. A skipped round keeps the model, drops its buffer, and keeps the
old value of any part of the rule's state that would not be finite.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from afl_sim.base.records import Tree, all_leaves, conform, known, stays_finite
from afl_sim.base.tracing import differentiable_if_sound, switch
from afl_sim.core import Job, Link, Node, Result, Round, Row, Spec, State, train
from afl_sim.drivers import traces

COUNTS = "skipped_updates", "skipped_rounds"


def skipping(spec: Spec) -> Spec:
    """Each receiver has the numbers of the updates and of the rounds that it has `skipped`."""
    for group in {link.receivers for link in spec.links.values()}:
        spec = spec.with_entries(group, lambda _: {"skipped": jnp.zeros(2, jnp.int32)})
    links = {name: _skipping(spec, link) for name, link in spec.links.items()}
    return spec.plus(links=links, metrics=[counts])


def counts(state: State) -> Row:
    stores = (store for store in state.nodes.values() if "skipped" in store.get(0))
    total = sum((known(store.total("skipped")) for store in stores), np.zeros(2, np.int32))
    return {name: total[..., place] for place, name in enumerate(COUNTS)}


def _skipping(spec: Spec, link: Link) -> Link:
    rule, job = link.rule, traces.example_job(spec, link)
    # The job's node then has all that is to be put back.
    changed = jax.eval_shape(functools.partial(train, link.worker), job).changes
    worker = link.worker.replace(reads=tuple(job.node | changed))

    def is_finite(message: Tree) -> jax.Array:
        return ~jnp.isinf(rule.loss(message))

    def guard(job: Callable[[], Result]) -> Result:
        def attempt() -> tuple[Result, jax.Array]:
            return (result := link.worker.guard(job)), is_finite(result.message)

        return differentiable_if_sound(attempt)[0]

    def add(receiver: Node, sender: Node, message: Tree, job: Job) -> tuple[Node, Node]:
        def take() -> tuple[Any, jax.Array]:
            changes, of_sender = rule.add(receiver, sender, message, job)
            of_sender = {name: sender[name] for name in job.node} | of_sender
            return (changes, of_sender), stays_finite(old(changes, of_sender), (changes, of_sender))

        def old(changes: Node, of_sender: Node) -> tuple[Node, Node]:
            before = sender | job.node  # which undoes the worker's changes too
            return {k: receiver[k] for k in changes}, {k: before[k] for k in of_sender}

        def attempt() -> tuple[Any, jax.Array]:
            taken, fits = differentiable_if_sound(take)
            return optax.tree.where(fits, taken, unchanged), fits

        unchanged = old(*jax.eval_shape(take)[0])
        (changes, of_sender), is_taken = switch(
            is_finite(message).astype(int), [lambda: (unchanged, jnp.bool(False)), attempt]
        )
        return changes | {"skipped": receiver["skipped"].at[0].add(~is_taken)}, of_sender

    def loss(message: Tree) -> jax.Array:
        return jnp.where(is_finite(message), rule.loss(message), jnp.nan)

    def took(receiver: Node, changes: Node) -> jax.Array:
        return changes["skipped"][0] == receiver["skipped"][0]

    def commit(receiver: Node, round: Round) -> Node:
        def attempt() -> tuple[Node, jax.Array]:
            new = {"model": receiver["model"]} | rule.commit(receiver, round)
            old = {name: receiver[name] for name in new}
            new = dict(zip(new, conform("A rule", tuple(new.values()), **old), strict=True))
            is_sound = all_leaves(jnp.isfinite, new["model"]["params"])
            return new, is_sound & all_leaves(lambda x: ~jnp.isnan(x), new | {"model": None})

        def sound(was: jax.Array, now: jax.Array) -> jax.Array:
            return jnp.where(is_sound | stays_finite(was, now), now, was)

        new, is_sound = differentiable_if_sound(attempt)
        changes = jax.tree.map(sound, {name: receiver[name] for name in new}, new)
        # The model stays whole, but what is shared with it follows the rule's state.
        model = optax.tree.where(is_sound, new["model"], receiver["model"])
        model |= {name: value for name, value in changes["model"].items() if name == "shared"}
        return changes | {"model": model, "skipped": receiver["skipped"].at[1].add(~is_sound)}

    def sizes(counts: Any) -> Any:
        return range(max(counts, default=0) + 1) if rule.size else ()

    wrapped = rule.replace(add=add, commit=commit, loss=loss, took=took, sizes=sizes)
    return link.replace(worker=worker.replace(guard=guard), rule=wrapped)
