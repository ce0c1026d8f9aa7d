"""A state as a few stacked host arrays and plain JSON, and back. docs/runs.md gives the format."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from immutables import Map

from afl_sim.aggregators import Arrival
from afl_sim.base import errors
from afl_sim.base.logs import EMPTY
from afl_sim.base.records import Tree, is_key, to_host, widen
from afl_sim.core import asm
from afl_sim.core.asm import Snapshot
from afl_sim.core.counts import Counts, RoundStats, Row
from afl_sim.core.state import ClientState, State, Tally, current
from afl_sim.experiment.checkpointing.checkpoints import FORMAT_VERSION, Arrays
from afl_sim.timing.events import Totals

_Path = list[list[Any]]  # of a leaf: ["key", name] or ["index", number] for each level
_SUMS = ("size_sum", "accepted", "loss_sum")
_SAME_PATHS = {"tally": "stats", "best_params": "params", "best_stats": "stats"}


@dataclasses.dataclass(frozen=True)
class Best:
    """The best evaluation so far, and its model if that is kept."""

    row: Row
    model: tuple[Tree, Tree] | None  # params, stats


def pack(state: State, best: Best | None) -> tuple[Arrays, dict[str, Any]]:
    snapshots = asm.snapshots(state.asm)
    versions, clients = sorted(snapshots), sorted(state.clients)
    stored, tally = [state.newcomer, *(state.clients[client] for client in clients)], state.tally
    kept = [best.model] if best and best.model else []
    groups = {
        "params": [snapshots[version].params for version in versions],
        "stats": [snapshots[version].stats for version in versions],
        "shared": [snapshots[version].shared for version in versions],
        "aggregator": [state.aggregator],
        "memories": [own.memory for own in stored],
        "kept": [own.kept for own in stored],
        "tally": [tally.stats],
        "best_params": [params for params, _ in kept],
        "best_stats": [stats for _, stats in kept],
    }
    arrays = {"lookup": state.asm.lookup, "clients": np.array(clients, np.int32)}
    arrays |= {"answers": state.answers.to_array(), "losses": (state.losses or EMPTY).to_array()}
    if account := state.account:
        arrays |= {"spent": account.spent.table(), "contenders": account.spent.contenders}
    for name, trees in groups.items():
        for index, leaves in enumerate(zip(*map(jax.tree.leaves, trees), strict=True)):
            arrays[f"{name}_{index}"] = stacked = np.stack([to_host(leaf) for leaf in leaves])
            if (stacked != stacked).any():
                raise errors.DivergenceError(f"NaN in the {name} in round {state.version + 1}.")
    _, open_round, last_round, _ = state.counts
    record = {
        "arrivals": state.arrivals,
        "time": state.time,
        "versions": versions,
        "tally": {name: getattr(tally, name).item() for name in _SUMS} | open_round._asdict(),
        "totals": state.counts.totals._asdict(),
        "last_round": last_round and last_round | {"train_loss": float(tally.train_loss)},
        "clipped_share": account.clipped_share if account and state.version else None,
        "skipped_updates": state.skipped_updates,
        "skipped_rounds": state.skipped_rounds,
        "hyperparameters": {k: to_host(x).tolist() for k, x in state.hyperparameters.items()},
        "best": best and best.row,
        "best_is_kept": bool(kept),
        "paths": {
            name: _paths(trees[0]) for name, trees in groups.items() if name not in _SAME_PATHS
        },
    }
    return {name: array for name, array in arrays.items() if array.size}, record  # as Orbax needs


def unpack(arrays: Arrays, record: dict[str, Any], like: State) -> tuple[State, Best | None]:
    """`like` is the simulation's initial state, which gives structures, dtypes and the device."""
    home = next(iter(jax.tree.leaves(like.params)[0].devices()))
    trees = functools.partial(_trees, arrays, record, home)
    versions, clients = record["versions"], arrays.get("clients", np.zeros(0, int)).tolist()
    parts = [trees(name, part, len(versions)) for name, part in current(like)._asdict().items()]
    snapshots = dict(zip(versions, map(Snapshot, *parts), strict=True))
    memories = trees("memories", like.newcomer.memory, 1 + len(clients))
    newcomer, *known = map(ClientState, memories, trees("kept", like.newcomer.kept, len(memories)))
    if (account := like.account) and versions[-1]:
        spent = account.spent.restored(versions[-1], arrays["spent"], arrays["contenders"])
        account = account._replace(spent=spent, clipped_share=record["clipped_share"])
    last_round, sums = dict(record["last_round"] or {}), record["tally"]
    numbers = *map(sums.get, _SUMS), last_round.pop("train_loss", np.nan)
    numbers += record["skipped_updates"], record["skipped_rounds"]
    typed = (np.asarray(x, own.dtype) for x, own in zip(numbers, like.tally[1:], strict=True))
    tally = Tally(trees("tally", like.stats, 1)[0], *typed)
    buffered = record["arrivals"] - last_round.get("arrivals", 0)
    open_round = RoundStats(buffered, sums["staleness_sum"], sums["staleness_max"])
    totals = Totals(**record.get("totals", {}))
    state = State(
        arrivals=record["arrivals"],
        time=record["time"],
        asm=asm.create(versions[-1], snapshots, arrays["lookup"]),
        aggregator=trees("aggregator", like.aggregator, 1)[0],
        answers=EMPTY.plus(arrays.get("answers", ())),
        clients=Map(zip(clients, known, strict=True)),
        newcomer=newcomer,
        tally=jax.device_put(tally, home),
        counts=Counts(like.counts.buffer_size, open_round, last_round or None, totals),
        hyperparameters=_hyperparameters(record, like.hyperparameters),
        account=account,
        losses=None if like.losses is None else EMPTY.plus(arrays.get("losses", ())),
    )
    model = None
    if record["best_is_kept"]:
        model = trees("best_params", like.params, 1)[0], trees("best_stats", like.stats, 1)[0]
    return state, record["best"] and Best(record["best"], model)


def _hyperparameters(record: dict[str, Any], like: dict[str, Any]) -> dict[str, Any]:
    stored = record.get("hyperparameters", {})  # which formats 1 to 3 lack
    found = {k: np.asarray(stored.get(k, own), own.dtype) for k, own in like.items()}
    return like if all(np.array_equal(found[k], like[k]) for k in like) else found


def kept_by(client: int, arrays: Arrays, record: dict[str, Any], like: Tree) -> Tree:
    """What that client keeps, without the rest of the state."""
    clients = arrays.get("clients", np.zeros(0, int)).tolist()
    row = 1 + clients.index(client) if client in clients else 0
    own = {k: array[row : row + 1] for k, array in arrays.items() if k.startswith("kept_")}
    return _trees(own, record, None, "kept", like, 1)[0]


def _trees(
    arrays: Arrays, record: dict[str, Any], home: Any, name: str, template: Tree, count: int
) -> list[Tree]:
    leaves, structure = jax.tree.flatten(template)
    places = _stored_places(name, template, arrays, record)
    columns = [
        [leaf] * count
        if place is None
        else _to_device(name, arrays.get(f"{name}_{place}"), leaf, count, home)
        for place, leaf in zip(places, leaves, strict=True)
    ]
    return [jax.tree.unflatten(structure, [c[row] for c in columns]) for row in range(count)]


def _stored_places(
    name: str, template: Tree, arrays: Arrays, record: dict[str, Any]
) -> list[int | None]:
    """Where each leaf is stored. None is a field that is newer than the checkpoint."""
    paths, release = _paths(template), record.get("format_version", FORMAT_VERSION)
    stored = record["paths"].get(_SAME_PATHS.get(name, name))
    if (name == "aggregator" and release < 3) or stored is None:
        # The rules' states had no names then, but the same order. Format 1's arrivals had no time.
        nodes = jax.tree.leaves(template, lambda node: isinstance(node, Arrival))
        marks = [_time_marked(own) if isinstance(own, Arrival) else False for own in nodes]
        counter = itertools.count()
        places = [None if new and release == 1 else next(counter) for new in jax.tree.leaves(marks)]
        if f"{name}_{next(counter)}" in arrays:
            raise _mismatch(name)
        return places
    if odd := [path for path in (*stored, *paths) if path not in stored or path not in paths]:
        raise _mismatch(name, f": only one of them has {'.'.join(str(k) for _, k in odd[0])!r}")
    return list(map(stored.index, paths))


def _time_marked(arrival: Arrival) -> Tree:
    return jax.tree.map_with_path(lambda path, _: path[0].name == "time", arrival)


def plain_tree(arrays: Arrays, record: dict[str, Any], name: str) -> Tree:
    """The newest tree of a group such as `params`, as dicts and lists, without its model."""
    paths = record["paths"][_SAME_PATHS.get(name, name)]
    leaves = [arrays.get(f"{name}_{i}", np.zeros((1, 0)))[-1] for i in range(len(paths))]
    return _nest(list(zip(paths, leaves, strict=True)))


def _nest(items: Sequence[tuple[list[Any], np.ndarray]]) -> Tree:
    if items and not items[0][0]:
        return items[0][1]
    groups: dict[Any, list[Any]] = {}
    for ((_, key), *rest), leaf in items:
        groups.setdefault(key, []).append((rest, leaf))
    children = {key: _nest(group) for key, group in groups.items()}
    return list(children.values()) if items and items[0][0][0][0] == "index" else children


def _paths(tree: Tree) -> list[_Path]:
    def step(entry: Any) -> list[Any]:
        if isinstance(entry, jax.tree_util.SequenceKey):
            return ["index", entry.idx]
        key = getattr(entry, "name", getattr(entry, "key", entry))
        return ["key", int(key) if isinstance(key, int) else str(key)]

    return [[step(entry) for entry in path] for path, _ in jax.tree.leaves_with_path(tree)]


def _to_device(
    name: str, stacked: np.ndarray | None, like: jax.Array, count: int, home: Any
) -> list[jax.Array]:
    if not like.size:
        return [like] * count
    model = to_host(like)
    if model.dtype == np.float32:
        stacked = widen(stacked)  # format 1 kept a 16-bit model's arrays in 16 bits
    if stacked is None or (stacked.shape, stacked.dtype) != ((count, *model.shape), model.dtype):
        raise _mismatch(name)
    # Copies, since a view would keep the whole stack alive.
    rows = jax.device_put([np.array(row) for row in stacked], home)
    if is_key(like):
        return [jax.random.wrap_key_data(row, impl=jax.random.key_impl(like)) for row in rows]
    return rows


def _mismatch(name: str, detail: str = "") -> errors.InputError:
    problem = f"The checkpoint's {name} and this experiment's differ in their names or shapes"
    return errors.InputError(f"{problem}{detail}.")
