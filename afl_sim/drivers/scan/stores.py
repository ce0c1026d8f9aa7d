"""A store as dense arrays, which XLA changes in place, in a gradient too.

It copies a whole array wherever a read could come after a write, as happens when it fuses the read
into later work. So a row that is put waits beside the others, and is written before the next reads.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from afl_sim.base.records import Record, Tree
from afl_sim.core import Node
from afl_sim.drivers import loops
from afl_sim.rewrites import fences

_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dense(Record):
    """Has a row for each slot. A driver calls `flushed` between puts to two slots.

    Attributes:
        newest: the row that was put last, into `slot`.
    """

    rows: Node
    newest: Node
    slot: Any

    def get(self, slot: Any) -> Node:
        return optax.tree.where(slot == self.slot, self.newest, self.read(slot))

    def read(self, slot: Any) -> Node:
        """Of a store that is flushed."""
        return jax.tree.map(lambda rows: rows[0], take(self.rows, jnp.asarray(slot)[None]))

    def put(self, slot: Any, changes: Node) -> "Dense":
        row = changes if changes.keys() == self.newest.keys() else self.get(slot) | changes
        return self.replace(newest=row, slot=slot)

    def total(self, name: str) -> Any:
        return self.flushed().rows[name].sum(axis=0)

    def flushed(self) -> "Dense":
        def leaf(rows: jax.Array, x: jax.Array) -> jax.Array:
            write = _put_floats if jnp.issubdtype(rows.dtype, jnp.floating) else loops.put
            return write(rows, x, self.slot)

        return self.replace(rows=jax.tree.map(leaf, self.rows, self.newest))


def take(rows: Tree, slots: jax.Array) -> Tree:
    """A gather's gradient is added in place, and that of a slice is not."""
    return jax.tree.map(lambda x: jnp.asarray(x).at[slots].get(**_IN_BOUNDS), rows)


_put_floats = jax.custom_jvp(loops.put)


@_put_floats.defjvp
def _put_tangents(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """As an addition, whose transpose writes only what it has read."""
    (rows, x, _), slots = tangents, primals[2][None]
    change = fences.stored(x[None] - take(rows, slots))
    return _put_floats(*primals), rows.at[slots].add(change, **_IN_BOUNDS)


class ByIndex(NamedTuple):
    """For reading. `indices` has each slot's node, and -1 for the slot of all others."""

    store: Dense
    indices: jax.Array

    def get(self, index: Any) -> Node:
        return self.store.get(jnp.argmax(self.indices == index))

    def total(self, name: str) -> Any:
        return self.store.total(name)
