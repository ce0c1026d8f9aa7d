"""The checkpoints of earlier formats, as today's. `storage/migrations.py` has their settings."""

import fractions
import itertools
import math
import pathlib
from typing import Any

import jax
import numpy as np

from afl_sim.aggregators import Arrival
from afl_sim.base.records import Tree, widen
from afl_sim.core import CLIENTS, SERVER
from afl_sim.experiment.checkpointing import packing
from afl_sim.experiment.checkpointing.packing import Arrays, Best
from afl_sim.features.rounds import LastRound, Rounds, RoundStats
from afl_sim.simulation import Simulation, State

Record = dict[str, Any]


def array_files(step: pathlib.Path) -> list[pathlib.Path]:
    """In a path with brackets, 0.2.0 wrote the arrays but not the index at the top."""
    has_index = (step / "arrays/manifest.ocdbt").exists()
    below = () if has_index else step.glob("arrays/ocdbt.process_0/*")
    return [*(step / "arrays").iterdir(), *below]


def readable(record: Record) -> Record:
    """With all that is read without a simulation."""
    return {"version": record["versions"][-1]} | record


def restored(
    arrays: Arrays, record: Record, sim: Simulation, like: State
) -> tuple[State, Best | None]:
    """`packing.unpack`, for any format."""
    if "counts" in record:
        return packing.unpack(arrays, record, like)
    arrays, last = dict(arrays), dict(record["last_round"] or {})
    counts: Record = {"rounds": packing.saved(_rounds(record, sim))}
    counts["attacks"] = packing.saved(record.get("totals", {}).get("attacks", 0))
    paths = record["paths"] | {"tally": record["paths"]["stats"]}
    if sim.privacy:
        counts["privacy"] = _account(arrays, record, paths, like.aggregator)
    _name_the_leaves(arrays, record, paths, like)
    new = {"counts": counts, "paths": paths, "now": max(record["time"], last.get("time", 0.0))}
    state, best = packing.unpack(arrays, record | new, like)
    sums, loss = record["tally"], last.get("train_loss", math.nan)
    entries = {
        "loss": [sums["loss_sum"], sums["accepted"]],
        "last_loss": [0, 0] if math.isnan(loss) else [loss, 1],
        "stats_weight": sums["size_sum"],
        "skipped": [record["skipped_updates"], record["skipped_rounds"]],
    }
    for name in entries.keys() & like.server.keys():
        entry = np.asarray(entries[name], like.server[name].dtype)
        state = state.changed(SERVER, 0, {name: jax.device_put(entry, like.server[name].sharding)})
    return state, best


def _rounds(record: Record, sim: Simulation) -> Rounds:
    arrivals, last, sums = record["arrivals"], record["last_round"] or {}, record["tally"]
    if totals := record.get("totals"):
        so_far = RoundStats(arrivals, *(totals[name] for name in RoundStats._fields[1:]))
    else:  # format 1
        so_far, schedule = RoundStats(), iter(sim.schedule)
        while some := list(itertools.islice(schedule, min(arrivals - so_far.arrivals, 4096))):
            so_far = so_far.plus(some)
    known = {"jobs_started": (totals or {}).get("jobs_started", 0)} | last
    ended = LastRound(**{name: known[name] for name in LastRound._fields if name in known})
    still_open = RoundStats(arrivals - ended.arrivals, sums["staleness_sum"], sums["staleness_max"])
    return Rounds(sim.schedule.buffer_size, so_far, still_open, ended)


def _account(arrays: Arrays, record: Record, paths: Record, like: Any) -> Record:
    """The rule's state had the open round's clients and weights, which the account now has."""
    first = len(jax.tree.leaves((like.inner, like.noise)))
    names = [f"aggregator_{first + place}" for place in range(6)]
    if names[4] not in arrays:
        raise packing.mismatch("aggregator")
    count, clipped, clients, weights, is_open = (arrays.pop(name)[0] for name in names[:5])
    count, clipped = count * is_open, clipped * is_open
    share = fractions.Fraction(record["clipped_share"] or 0).limit_denominator(10**6)
    arrays[names[0]] = np.array([[clipped, count]], np.int32)
    arrays[names[1]] = np.array([share.as_integer_ratio()], np.int32) * bool(record["version"])
    if names[5] in arrays:  # the secret key
        arrays[names[2]] = arrays.pop(names[5])
    paths["aggregator"] = paths["aggregator"][:first] + packing.paths_of(like)[first:]
    arrays["open_round"] = np.stack([clients[:count], weights[:count]], axis=1).ravel()
    if "contenders" in arrays:
        arrays["candidates"] = arrays.pop("contenders")
    return {"rounds": record["version"]}


def _name_the_leaves(arrays: Arrays, record: Record, paths: Record, like: State) -> None:
    """Format 1 has only the model's paths. Up to format 2, the rules' states had other names.

    Those leaves are in the order of today's, except that format 1's arrivals had no time. It also
    kept a 16-bit model's arrays in 16 bits.
    """
    release, client = record["format_version"], like.nodes[CLIENTS].default
    trees = like.server["model"] | {"aggregator": like.aggregator, "tally": like.stats}
    trees |= {"memories": client["memory"], "kept": client["kept"]}
    trees |= {"best_params": like.params, "best_stats": like.stats}
    rows = dict.fromkeys(["memories", "kept"], 1 + len(arrays.get(CLIENTS, ())))
    rows["shared"] = len(record["versions"])
    for name, tree in trees.items():
        is_new = _times(tree) if release == 1 else [False] * len(jax.tree.leaves(tree))
        found = zip(is_new, packing.paths_of(tree), jax.tree.leaves(tree), strict=True)
        leaves = sorted(found, key=lambda leaf: leaf[0])
        if name.removeprefix("best_") not in paths or (name == "aggregator" and release < 3):
            if f"{name}_{is_new.count(False)}" in arrays:
                raise packing.mismatch(name)
            paths[name] = [path for _, path, _ in leaves]
        for place, (is_missing, _, leaf) in enumerate(leaves if release == 1 else ()):
            if is_missing:
                arrays[f"{name}_{place}"] = np.stack([leaf] * rows.get(name, 1))
            elif leaf.dtype == np.float32 and (key := f"{name}_{place}") in arrays:
                arrays[key] = widen(arrays[key])


def _times(tree: Tree) -> list[bool]:
    """Which of its leaves are an arrival's time."""

    def marked(node: Any) -> Any:
        if not isinstance(node, Arrival):
            return False
        return jax.tree.map_with_path(lambda path, _: path[0].name == "time", node)

    return jax.tree.leaves(jax.tree.map(marked, tree, is_leaf=lambda x: isinstance(x, Arrival)))
