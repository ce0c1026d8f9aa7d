"""From a state to dense arrays, and from those to a later state. The arrays may be tracers."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim.base.records import Tree, is_key
from afl_sim.core import asm
from afl_sim.core.state import Buffer, State, current, has_client_states, of_client
from afl_sim.drivers import loops, tuning
from afl_sim.drivers.scan import stores
from afl_sim.drivers.scan.rounds import Dense
from afl_sim.drivers.scan.stretches import Stretch


def to_dense(state: State, stretch: Stretch, versions: int, clients: int) -> Dense:
    """With that many slots."""
    snapshots = [asm.snapshots(state.asm)[version] for version in stretch.loaded]
    known = [of_client(state, client) for client in (stretch.clients if state.clients else ())]
    buffer, rows = Buffer(state.aggregator, state.tally), _stack([state.newcomer, *known], clients)
    return Dense(_stack(snapshots, versions), current(state), buffer, rows)


def advanced(state: State, dense: Dense, stretch: Stretch, span: range) -> State:
    """The state after that `span` of the stretch's rows."""
    events = list(itertools.chain(*stretch.events[span.start : span.stop]))
    made = [place for place in span if stretch.events[place][-1].committed]
    version = state.version + len(made)
    changes = {c: v for event in events for own in (event.before, event.after) for c, v in own}
    new = sorted({own for own in changes.values() if state.version < own < version})
    snapshots = dict(zip(new, _rows(dense.history, [stretch.slots[v] for v in new]), strict=True))
    arrived = list({event.client for event in events}) if has_client_states(state) else []
    clients = _rows(dense.clients, [stretch.clients[client] for client in arrived])
    live_versions = stretch.live_versions[made[-1]] if made else 0
    return state.replace(
        arrivals=state.arrivals + len(events),
        time=events[-1].time,
        asm=asm.jump(state.asm, version, changes, snapshots | {version: dense.current}),
        aggregator=dense.buffer.aggregator,
        tally=dense.buffer.tally,
        clients=state.clients.update(zip(arrived, clients, strict=True)),
        counts=state.counts.after(events, state.arrivals, live_versions),
        losses=None,  # so that no policy goes on from a state that cannot answer it
    )


def _on_host(leaves: Sequence[Any]) -> bool:
    """Whether NumPy can move them, which is far faster than a call of JAX for each."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves) and not is_key(leaves[0])


def _stack(trees: list[Tree], count: int) -> Tree:
    """Slots beyond the trees get the first."""
    rows = np.append(np.arange(len(trees)), np.zeros(count - len(trees), int))
    return jax.tree.map(lambda *own: (np if _on_host(own) else jnp).stack(own)[rows], *trees)


def _rows(store: Tree, slots: list[int]) -> list[Tree]:
    count = tuning.ROWS_IN_A_CALL
    filled = np.resize(np.array(slots, np.int32), (-(-len(slots) // count), count))
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(store)):
        return [loops.row(store, slot) for slot in slots]
    return [row for some in filled for row in _some_rows(store, some)][: len(slots)]


@jax.jit
def _some_rows(store: Tree, slots: jax.Array) -> list[Tree]:
    return loops.unstack(stores.take(store, slots), len(slots))
