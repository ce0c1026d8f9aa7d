"""A state as a few stacked host arrays and plain JSON, and back.

`arrays/` is Orbax's, with a flat dict: `lookup`, `clients` (those with a memory or state), a
policy's `answers` and `losses`, the privacy account's `spent`, `candidates` and `open_round`, and
`<name>_<leaf>`, stacked along a first axis. The names are:

- `params`, `stats` and `shared`, by live version, with the server's model last;
- the rule's `memories` and the clients' `kept` states: the initial one, and then by client;
- `aggregator`, `tally`, `best_params` and `best_stats`;
- `<group>-<entry>` for any other entry of a node.

A leaf's number is the place of its path in `state.json`. Keys are stored as their data, and empty
arrays are left out. `state.json` has the place in the schedule, the `counts`, the live versions,
the best row, a digest of the arrivals so far and, with a secret key, of the `data`, and the `paths`
of each name's leaves.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from immutables import Map

from afl_sim.base import errors
from afl_sim.base.logs import EMPTY
from afl_sim.base.records import Tree, is_key, names_of, to_host
from afl_sim.core import CLIENTS, SERVER, Ledger, Node, Row, Sparse
from afl_sim.simulation import State

Arrays = dict[str, np.ndarray]
Path = list[list[Any]]  # of a leaf: ["key", name] or ["index", number] for each level
_VERSIONS = "versions"  # as a group
_POSITION = "arrivals", "version", "time", "now"
_SAME_PATHS = {"best_params": "params", "best_stats": "stats"}
_NAMES = {(_VERSIONS, name): name for name in ("params", "stats", "shared")}
_NAMES |= {(SERVER, "aggregator"): "aggregator", (SERVER, "stats_mean"): "tally"}
_NAMES |= {(CLIENTS, "memory"): "memories", (CLIENTS, "kept"): "kept"}


@dataclasses.dataclass(frozen=True)
class Best:
    """The best evaluation so far, and its model if that is kept."""

    row: Row
    model: tuple[Tree, Tree] | None  # params, stats


def pack(state: State, best: Best | None) -> tuple[Arrays, dict[str, Any]]:
    ledger, versions, groups = state.ledger, _in_order(state), dict[str, list[Node]]()
    groups[_VERSIONS] = [*map(state.versions.get, versions[:-1]), state.server["model"]]
    arrays = {"answers": ledger.answers.to_array(), "losses": (ledger.losses or EMPTY).to_array()}
    for group, store in state.nodes.items():
        arrays[group] = np.array(sorted(store.entries) if group != SERVER else [], np.int32)
        groups[group] = [store.default, *map(store.get, arrays[group].tolist())]
    groups[SERVER] = [{name: entry for name, entry in state.server.items() if name != "model"}]
    trees: dict[str, list[Tree]] = {}
    for group, nodes in groups.items():
        trees |= {_name(group, entry): [node[entry] for node in nodes] for entry in nodes[0]}
    paths = {name: paths_of(rows[0]) for name, rows in trees.items()}
    if kept := best and best.model:
        trees |= {"best_params": [kept[0]], "best_stats": [kept[1]]}
    for name, rows in trees.items():
        for index, leaves in enumerate(zip(*map(jax.tree.leaves, rows), strict=True)):
            arrays[f"{name}_{index}"] = stacked = np.stack([to_host(leaf) for leaf in leaves])
            if (stacked != stacked).any():
                raise errors.DivergenceError(f"NaN in the {name} in round {state.version + 1}.")
    counts = {name: saved(value) for name, value in ledger.counts.items()}
    for numbers in counts.values():
        arrays |= {k: numbers.pop(k) for k, x in list(numbers.items()) if isinstance(x, np.ndarray)}
    record = {name: getattr(ledger, name) for name in _POSITION}
    record |= {"versions": versions, "counts": dict(sorted(counts.items())), "paths": paths}
    record |= {"best": best and best.row, "best_is_kept": bool(kept)}
    return {name: array for name, array in arrays.items() if array.size}, record  # as Orbax needs


def unpack(arrays: Arrays, record: dict[str, Any], like: State) -> tuple[State, Best | None]:
    """`like` is a first state, which gives structures, dtypes, devices and any new entries."""

    def nodes(group: str, first: Node, count: int) -> list[Node]:
        entries = {k: _trees(arrays, record, _name(group, k), x, count) for k, x in first.items()}
        return [{name: rows[row] for name, rows in entries.items()} for row in range(count)]

    models, stores = nodes(_VERSIONS, like.server["model"], len(record["versions"])), {}
    versions = Sparse({}, Map(zip(record["versions"], models, strict=True))).without([-1])
    for group in like.nodes.keys() - {SERVER}:
        indices = arrays.get(group, np.zeros(0, int)).tolist()
        default, *known = nodes(group, like.nodes[group].default, 1 + len(indices))
        stores[group] = Sparse(default, Map(zip(indices, known, strict=True)))
    (server,) = nodes(SERVER, like.server | {"model": None}, 1)
    stores[SERVER] = Sparse({}).put(0, server | {"model": models[-1]})
    numbers, first = record["counts"], like.ledger
    counts = {k: _restored(x, arrays | numbers.get(k, {})) for k, x in first.counts.items()}
    answers, losses = (EMPTY.plus(arrays.get(name, ())) for name in ("answers", "losses"))
    ledger = Ledger(**{name: record[name] for name in _POSITION}, counts=Map(counts))
    ledger = ledger.replace(answers=answers, losses=None if first.losses is None else losses)
    model = None
    if record["best_is_kept"]:
        params = _trees(arrays, record, "best_params", like.params, 1)[0]
        model = params, _trees(arrays, record, "best_stats", like.stats, 1)[0]
    return State(versions, stores, ledger), record["best"] and Best(record["best"], model)


def saved(count: Any) -> dict[str, Any]:
    """The value of a counter, by name."""
    if hasattr(count, "saved"):
        return dict(count.saved())
    numbers = (np.asarray(number).item() for number in jax.tree.leaves(count))
    return dict(zip(names_of(count), numbers, strict=True))


def _restored(like: Any, numbers: dict[str, Any]) -> Any:
    if hasattr(like, "restored"):
        return like.restored(numbers)
    leaves = [numbers.get(name, first) for name, first in saved(like).items()]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _name(group: str, entry: str) -> str:
    return _NAMES.get((group, entry), f"{group}-{entry}")


def _in_order(state: State) -> list[int]:
    """The live versions, with the server's model last. That is -1 if no commit has made it."""
    versions, ours = sorted(state.versions.entries), jax.tree.leaves(state.server["model"])

    def is_ours(version: int) -> bool:
        pairs = zip(jax.tree.leaves(state.versions.get(version)), ours, strict=True)
        return all(a is b or np.array_equal(to_host(a), to_host(b)) for a, b in pairs)

    newest = next(filter(is_ours, reversed(versions)), -1)
    return [*(version for version in versions if version != newest), newest]


def kept_by(client: int, arrays: Arrays, record: dict[str, Any], like: Tree) -> Tree:
    """What that client keeps, without the rest of the state."""
    clients = arrays.get(CLIENTS, np.zeros(0, int)).tolist()
    row = 1 + clients.index(client) if client in clients else 0
    rows = {k: array[row : row + 1] for k, array in arrays.items() if k.startswith("kept_")}
    return _trees(rows, record, "kept", like, 1)[0]


def _trees(arrays: Arrays, record: dict[str, Any], name: str, like: Tree, count: int) -> list[Tree]:
    if (stored := record["paths"].get(_SAME_PATHS.get(name, name))) is None:
        return [like] * count  # as for the count of skips, which a resume may turn on
    (leaves, structure), paths = jax.tree.flatten(like), paths_of(like)
    if odd := [path for path in (*stored, *paths) if path not in stored or path not in paths]:
        raise mismatch(name, f": only one of them has {'.'.join(str(k) for _, k in odd[0])!r}")
    columns = [
        _to_device(name, arrays.get(f"{name}_{stored.index(path)}"), leaf, count)
        for path, leaf in zip(paths, leaves, strict=True)
    ]
    return [jax.tree.unflatten(structure, [c[row] for c in columns]) for row in range(count)]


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


def paths_of(tree: Tree) -> list[Path]:
    def step(entry: Any) -> list[Any]:
        if isinstance(entry, jax.tree_util.SequenceKey):
            return ["index", entry.idx]
        key = getattr(entry, "name", getattr(entry, "key", entry))
        return ["key", int(key) if isinstance(key, int) else str(key)]

    return [[step(entry) for entry in path] for path, _ in jax.tree.leaves_with_path(tree)]


def _to_device(name: str, stacked: np.ndarray | None, like: jax.Array, count: int) -> list[Any]:
    if not like.size:
        return [like] * count
    model = to_host(like)
    if stacked is None or (stacked.shape, stacked.dtype) != ((count, *model.shape), model.dtype):
        raise mismatch(name)
    # Copies, since a view would keep the whole stack alive.
    rows = jax.device_put([np.array(row) for row in stacked], like.sharding)
    if is_key(like):
        return [jax.random.wrap_key_data(row, impl=jax.random.key_impl(like)) for row in rows]
    return rows


def mismatch(name: str, detail: str = "") -> errors.InputError:
    problem = f"The checkpoint's {name} and this experiment's differ in their names or shapes"
    return errors.InputError(f"{problem}{detail}.")
