"""Calls a client's hooks, so that a fault gets one line with the setting and the user's line."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from afl_sim.base import errors, records
from afl_sim.base.records import Tree
from afl_sim.base.tracing import place_of, traced


class Settings(dict[str, jax.Array]):
    def __missing__(self, name: str) -> jax.Array:
        raise errors.InputError(
            f"A hook reads local.settings[{name!r}], so schedule.policy must give that to its "
            f"first job and every other: server.start(client, {name}=...)."
        )


def call(name: str, hook: Callable[..., Any], *args: Any, **like: Tree) -> Any:
    """Its result must be `like` those values, if any: a tuple of them, or the only one."""
    with _explaining(name):
        result = hook(*args)
    if not like:
        return result
    with _at(hook):
        fitted = records.conform(f"client.{name}", result if len(like) > 1 else (result,), **like)
    return fitted if len(like) > 1 else fitted[0]


def losses(hook: Any, params: Tree, state: Tree, local: Any) -> jax.Array:
    """Exactly one for each example, since a sum of a row and a column would pass for a mean."""
    found, shape = call("loss", hook, params, state, local), local.batch.loss.shape
    if not isinstance(found, jax.Array) or found.shape != shape:
        what = f"the shape {found.shape}" if isinstance(found, jax.Array) else f"{found!r:.40}"
        with _at(hook):
            raise errors.InputError(
                f"client.loss must give one loss for each of a batch's {shape[0]} examples, not "
                f"{what}. Add to local.batch.loss, and see local.batch.per_example."
            )
    return jnp.asarray(found, local.batch.loss.dtype)


def message(hook: Callable[..., Any], params: Tree, state: Tree, local: Any) -> Tree:
    sent = call("send", hook, params, state, local)
    with _at(hook):
        try:
            return records.as_arrays(sent)
        except errors.InputError as error:
            raise errors.InputError(str(error).replace("State", "What client.send gives")) from None


def changed_message(hook: Callable[..., Any]) -> None:
    with _at(hook):
        raise errors.InputError("client.send must give the same structure and shapes in each job.")


@contextlib.contextmanager
def _explaining(name: str) -> Iterator[None]:
    """JAX says that shapes do not fit with a TypeError or a ValueError."""
    try:
        with traced(f"client.{name}"):
            yield
    except (TypeError, ValueError) as error:
        if isinstance(error, errors.InputError):
            raise
        cause = str(error).partition("\n")[0].rstrip(".")
        raise errors.InputError(f"client.{name} fails{place_of(error)}: {cause}.") from error


@contextlib.contextmanager
def _at(hook: Callable[..., Any]) -> Iterator[None]:
    try:
        yield
    except errors.InputError as error:
        code = getattr(getattr(hook, "func", hook), "__code__", None)
        if not code or getattr(hook, "__module__", "").startswith("afl_sim."):
            raise
        place = f"The function is in {code.co_filename}, line {code.co_firstlineno}."
        raise errors.InputError(f"{error} {place}") from None
