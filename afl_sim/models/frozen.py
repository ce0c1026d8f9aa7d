"""Tasks that train only some of their parameters."""

from collections.abc import Callable
from typing import Any

import jax

from afl_sim.base import errors
from afl_sim.base.records import Tree, names_of
from afl_sim.models.task import Task


def with_frozen(task: Task, model: tuple[Tree, Tree]) -> tuple[Task, tuple[Tree, Tree]]:
    """Moves the parameters that are not `trainable` from the model into the task."""
    if task.trainable is None:
        return task, model
    (leaves, structure), names = jax.tree.flatten(model[0]), names_of(model[0])
    trained = _choose(task.trainable, names)
    frozen = {name: leaf for name, leaf in zip(names, leaves, strict=True) if name not in trained}
    if not frozen:
        return task, model

    def whole(params: Tree, frozen: dict[str, Any]) -> Tree:
        unfrozen = iter(jax.tree.leaves(params))
        merged = [frozen[name] if name in frozen else next(unfrozen) for name in names]
        return jax.tree.unflatten(structure, merged)

    def taking_frozen(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda params, *rest: function(whole(params, rest[-1]), *rest[:-1])

    functions = {name: getattr(task, name) for name in ("loss", "metrics", "module")}
    changed = {name: fn and taking_frozen(fn) for name, fn in functions.items()}
    holes = [leaf if name in trained else None for name, leaf in zip(names, leaves, strict=True)]
    params = _pruned(jax.tree.unflatten(structure, holes))
    return task.replace(frozen=frozen, **changed), (params, model[1])


def _choose(trainable: Any, names: list[str]) -> set[str]:
    """One text may hold several substrings, separated by commas. A dot stands for a slash."""
    known = f"The parameters are {', '.join(names):.300}."
    if callable(trainable):
        chosen = set(filter(trainable, names))
    else:
        chosen, parts = set(), trainable.split(",") if isinstance(trainable, str) else trainable
        for part in (part.strip().replace(".", "/") for part in parts if part.strip()):
            matches = {name for name in names if part == "*" or part in name.replace(".", "/")}
            if not matches:
                raise errors.InputError(
                    f"model.trainable has {part!r}, which is in no path. {known}"
                )
            chosen |= matches
    if not chosen:
        raise errors.InputError(f"model.trainable leaves nothing to train. {known}")
    return chosen


def _pruned(tree: Tree) -> Tree:
    if type(tree) is not dict:
        return tree
    return {key: _pruned(value) for key, value in tree.items() if jax.tree.leaves(value)}
