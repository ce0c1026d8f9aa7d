"""Two faster `Adder`s: in groups for a small model, and in place for a large buffer."""

import functools
import math
import threading
from typing import Any

import jax.numpy as jnp
import numpy as np

from afl_sim.base.records import Tree, count_bytes
from afl_sim.core.server import Added, Adder, Entry, Server, Shapes, add_one
from afl_sim.core.state import Lazy, State, unread_aggregator
from afl_sim.execution import loops, tuning
from afl_sim.execution.sharing import Jit

_Log = tuple["_Log | None", Tree, Entry]  # the earlier adds, and the arguments of the last


def choose_adder(
    server: Server, shapes: Shapes, buffer_size: int, platform: str, may_group: bool, jit: Jit
) -> tuple[Adder, int | None]:
    """The adder, and the most entries that it takes without waiting for any, if it does."""
    snapshot, aggregator, memory, _ = map(count_bytes, shapes)
    small = tuning.SMALL_MODEL_BYTES_ON_CPU if platform == "cpu" else tuning.SMALL_MODEL_BYTES
    largest = max(snapshot, memory, aggregator / tuning.SMALL_MODELS_IN_A_SMALL_STATE)
    # Skipping has to see each result before the next add.
    if may_group and largest <= small and not server.skip_nonfinite:
        groups = math.ceil(buffer_size / tuning.MAX_ADDS_IN_A_GROUP)
        capacity = math.ceil(buffer_size / groups)
        return GroupedAdds(server, shapes, capacity, jit), capacity
    if aggregator > max(small, tuning.MAX_MODELS_COPIED * snapshot):
        return functools.partial(add_one, InPlaceAdds(server, shapes, jit)), None
    kernel = jit(server.add)

    def add(state: State, entry: Entry) -> Added:
        return kernel(state.aggregator, state.ledger.stats, entry)

    return functools.partial(add_one, add), None


class GroupedAdds:
    """Up to `capacity` entries in one call. A client with memory may appear in it once."""

    def __init__(self, server: Server, shapes: Shapes, capacity: int, jit: Jit) -> None:
        self._server, self._shapes, self._capacity = server, shapes, capacity
        self._call = jit(self._one_by_one)

    def __call__(self, state: State, entries: list[Entry]) -> tuple[Added, Any]:
        memories, updates, ids, shares = zip(*loops.pad(entries, self._capacity), strict=True)
        packed = np.array(ids, np.uint32)
        packed[len(entries) :] = 0
        aggregator, stats, after, losses = self._call(
            state.aggregator, state.ledger.stats, memories, updates, packed, np.array(shares)
        )
        return Added(aggregator, stats, after[: len(entries)], None), losses

    def _one_by_one(
        self, aggregator: Tree, stats: Tree, memories: Any, updates: Any, ids: Any, shares: Any
    ) -> Tree:
        def add(carry: Tree, entry: Entry) -> tuple[Tree, Tree]:
            added = self._server.add(*carry, entry)
            return (added.aggregator, added.stats), added.memory

        entries = Entry(loops.stack(memories), loops.stack(updates), ids, shares)
        # The loop ends before the padding, whose ids are all 0, or an update that is not finite.
        count = jnp.cumprod(ids.any(axis=1) & jnp.isfinite(entries.update.loss)).sum()
        carry, after = loops.scan_first(
            count, add, (aggregator, stats), entries, self._shapes.memory
        )
        return *carry, after, entries.update.loss


class InPlaceAdds:
    """Lets each add overwrite the arrays of the add before, as long as nobody has read them.

    A state whose arrays were overwritten stays valid. It has the round's entries so far, and
    adds them again if it is ever read.
    """

    def __init__(self, server: Server, shapes: Shapes, jit: Jit) -> None:
        self.copying, self.overwriting = jit(server.add), jit(server.add, donate_argnums=(0,))
        self.shapes = shapes.aggregator

    def __call__(self, state: State, entry: Entry) -> Added:
        held, stats, log = unread_aggregator(state), state.ledger.stats, None
        arrays = held.give_up(self) if isinstance(held, _Overwritable) else None
        if arrays is None:
            origin = state.aggregator
            added = self.copying(origin, stats, entry)
        else:
            assert isinstance(held, _Overwritable)
            origin, log = held.origin, held.log
            added = self.overwriting(arrays, stats, entry)
        lazy = _Overwritable(self, added.aggregator, origin, (log, stats, entry))
        return added._replace(aggregator=lazy)


class _Overwritable(Lazy):
    """The rule's state that results from `origin` by the adds in `log`."""

    def __init__(self, adds: InPlaceAdds, arrays: Tree, origin: Tree, log: _Log) -> None:
        self._adds, self._arrays, self.origin, self.log = adds, arrays, origin, log
        self.shapes, self._was_read, self._lock = adds.shapes, False, threading.Lock()

    def give_up(self, taker: InPlaceAdds) -> Tree | None:
        """The arrays, unless they are in use or gone. Another rule could not repeat the log."""
        with self._lock:
            if self._was_read or taker is not self._adds:
                return None
            arrays, self._arrays = self._arrays, None
            return arrays

    def value(self) -> Tree:
        with self._lock:
            if self._arrays is None:
                self._arrays = self._add_again()
            self._was_read = True
            return self._arrays

    def _add_again(self) -> Tree:
        calls = []
        log: _Log | None = self.log
        while log:
            log, *arguments = log
            calls.append(arguments)
        arrays = self._adds.copying(self.origin, *calls.pop()).aggregator
        for arguments in reversed(calls):
            arrays = self._adds.overwriting(arrays, *arguments).aggregator
        return arrays
