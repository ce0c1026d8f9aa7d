"""The hooks of two client methods as those of one. `Client.wrap` gives the rules."""

from typing import Any

import jax

from afl_sim.base import errors, traffic
from afl_sim.base.records import Tree
from afl_sim.clients import hooks
from afl_sim.models.passes import with_loss


def compose(inner: Any, outer: Any, name: str, nest: bool) -> dict[str, Any]:
    if inner.personal and outer.personal:
        raise errors.InputError(
            f"The method {name} gives each client a personal model, and so does its client."
        )
    is_nested = nest or bool(inner.init_state and outer.init_state)

    def split(state: Tree) -> list[Tree]:
        if is_nested:
            return [state["own"], state[name]]
        return [None, state] if outer.init_state else [state, None]

    def join(states: list[Tree]) -> Tree:
        if is_nested:
            return {"own": states[0], name: states[1]}
        return states[1] if outer.init_state else states[0]

    def calls(hook: str, local: Any) -> list[tuple[int, Any, Any]]:
        """For each method that has the hook: its place, its function, and what it knows."""
        functions = getattr(inner, hook), getattr(outer, hook)
        keys, states = [local.key] * 2, split(local.state)
        if hook == "finish" and (is_nested or all(functions)):
            keys = list(jax.random.split(local.key))
        elif all(functions):
            keys[1] = jax.random.fold_in(local.key, 1)
        places = (place for place, function in enumerate(functions) if function)
        return [(i, functions[i], local.replace(state=states[i], key=keys[i])) for i in places]

    def init_state(params: Tree) -> Tree:
        return join([one.init_state and one.init_state(params) for one in (inner, outer)])

    def begin(params: Tree, state: Tree, local: Any) -> Tree:
        for _, hook, view in reversed(calls("begin", local)):
            params = hooks.call("begin", hook, params, view.state, view)
        return params

    def rule(gradient: Tree, params: Tree, local: Any) -> Tree:
        for _, hook, view in calls("rule", local):
            gradient = hooks.call("rule", hook, gradient, params, view, gradient=gradient)
        return gradient

    def update_state(params: Tree, state: Tree, local: Any) -> Tree:
        states = split(state)
        for place, hook, view in calls("update_state", local):
            given = params, view.state, view
            states[place] = hooks.call("update_state", hook, *given, state=view.state)
        return join(states)

    def finish(params: Tree, state: Tree, local: Any) -> tuple[Tree, Tree]:
        states, delta = split(state), local.delta
        for place, hook, view in calls("finish", local):
            given, like = (params, view.state, view.replace(delta=delta)), {"state": view.state}
            delta, states[place] = hooks.call("finish", hook, *given, delta=delta, **like)
        return delta, join(states)

    def loss(params: Tree, state: Tree, local: Any) -> jax.Array:
        seen = local.batch
        for _, hook, view in calls("loss", local):
            seen = with_loss(seen, hooks.losses(hook, params, view.state, view.replace(batch=seen)))
        return seen.loss

    def send(params: Tree, state: Tree, local: Any) -> Tree:
        sent = [hooks.message(f, params, view.state, view) for _, f, view in calls("send", local)]
        return {"own": sent[0], name: sent[1]} if sent[1:] else sent[0]

    def personal(params: Tree, state: Tree) -> Tree:
        base, method = split(state)
        return outer.personal(params, method) if outer.personal else inner.personal(params, base)

    both = init_state, begin, rule, update_state, finish, personal, loss, send
    used = {f.__name__: f for f in both if getattr(inner, f.__name__) or getattr(outer, f.__name__)}
    effect = traffic.in_turn(effect_of(inner), effect_of(outer))
    return used | {"traffic": effect, "cost": inner.cost * outer.cost}


def effect_of(client: Any) -> traffic.Effect | None:
    """What a `finish` sends is unknown, unless the client says it."""
    return client.traffic or (traffic.unknown if client.finish else None)
