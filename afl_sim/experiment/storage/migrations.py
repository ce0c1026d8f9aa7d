"""The `config.json` of an earlier format, as today's. A run keeps the values that it ran with.

Where a default has changed, `earlier_defaults` gets the setting that gives the old behaviour. Where
none does, `cannot_resume` says why.
"""

import contextlib
import copy
import json
import os
import pathlib
import re
from collections.abc import Iterator
from typing import Any

from afl_sim.base import cells, errors
from afl_sim.data import files, folders
from afl_sim.data.text import PIECE_LENGTH
from afl_sim.experiment.settings.config import Config, settings

_OLD_BUFFER_SIZE, _OLD_ROUNDS = 5, 100


def migrated(description: dict[str, Any], folder: pathlib.Path) -> dict[str, Any]:
    if description["format_version"] < 3:
        description = _as_format_3(description, folder)
    if description["format_version"] < 4:
        description = _as_format_4(description, folder)
    return description


def _as_format_4(description: dict[str, Any], folder: pathlib.Path) -> dict[str, Any]:
    new, old = copy.deepcopy(description), stored_settings(description)
    kept, notes = dict[str, Any](), " ".join(description.get("data_notes", ()))
    if old["schedule.latency_per_step"]:
        kept["schedule.latency_per_step"] = True  # which a sweep set unasked
    is_per_step = old["schedule.latency_per_step"] or old["schedule.devices"]
    if is_per_step and not old["schedule.arrivals"]:
        kept["schedule.one_draw_per_job"] = True
    if is_per_step and old["algorithm.name"] == "ditto":
        kept["client.cost"] = 0.5  # its second gradient took no time
    stops = (old[f"stop.{name}"] for name in ("time", "accuracy", "patience"))
    if old["stop.rounds"] == _OLD_ROUNDS and any(stop is not None for stop in stops):
        kept["stop.rounds"] = _OLD_ROUNDS
    is_untold = description["format_version"] < 3 or old["privacy.clip"]
    if old["data.path"] and ("at random" in notes or is_untold):
        kept["data.keep_classes"] = False
    kept |= _earlier_splitting(old, notes, folder)
    if old["algorithm.name"] == "delay_adaptive" and old["schedule.reply"] == "after":
        kept["schedule.reply"] = "after"
    if old["schedule.policy"] == "oort":
        kept["schedule.utility"] = "mean"
    records = list(folder.glob("checkpoints/*/state.json"))
    if old["seed"] and _is_of_pytorch(old, records):
        kept["model.torch_seed"] = 0
    if old["skip_nonfinite"] and any(_gave_zeros_to_its_rule(file, old) for file in records):
        new["cannot_resume"] = "its rule took each skipped update for one of zeros"
    write_settings(new, kept)
    new["earlier_defaults"] |= kept
    return new


def inputs(stored: dict[str, Any]) -> dict[str, Any]:
    """The content of `inputs.json`. Format 3 has a `shift`, and 1 / deviation as `scale`."""
    if not isinstance(old := stored["scaling"], dict) or "mean" in old:
        return stored
    figures = {"mean": old["shift"], "deviation": [1 / scale for scale in old["scale"]]}
    return stored | {"scaling": old | figures}


def _earlier_splitting(old: dict[str, Any], notes: str, folder: pathlib.Path) -> dict[str, Any]:
    kept: dict[str, Any] = {"data.unseen_classes": True} if old["data.path"] else {}
    groups = re.search(r"Rows that share their '(.*?)' stay on one side", notes)
    names_columns = old["data.ignore_columns"] or old["data.keep_columns"]
    had_groups = " stay on " in notes or "a series of its own" in notes
    if old["data.group_column"] is None:
        if groups and "the groups with the latest rows" in notes:
            kept["data.group_column"] = groups[1]
        elif "images were held out" in notes or (names_columns and not had_groups):
            kept["data.group_column"] = False
    if old["data.ignore_columns"] and old["data.time_column"] is None and "the latest" not in notes:
        kept["data.time_column"] = False
    path = pathlib.Path(old["data.path"] or folder)
    if any(file.suffix.lower() == ".xlsx" for file in [path, *path.glob("*")]):
        kept["data.sheet"] = 1
    # Formats 1 and 2 lack that file, and the data may be gone.
    with contextlib.suppress(OSError, ValueError, KeyError, errors.InputError):
        known = json.loads((folder / "inputs.json").read_bytes())
        has_gap = {name.lower() for name in known["client_names"] or ()} & set(cells.MISSING)
        if has_gap and known["encoding"] and not old["data.keep_columns"]:
            kept["data.keep_columns"] = old["data.client_column"]
        is_sized = known["model"].get("purpose") == "images" and not old["data.image_size"]
        if is_sized and (known["encoding"] or folders.survey(path)[0] == folders.IMAGES):
            kept["data.image_size"] = known["example"]["x"][0][0]
    return kept


def _is_of_pytorch(old: dict[str, Any], records: list[pathlib.Path]) -> bool:
    """Flax calls no parameter `weight`."""
    has_weights = (b'weight"' in file.read_bytes() for file in records)
    return old["model.name"] == "transformers" or bool(old["model.module"] and any(has_weights))


def _gave_zeros_to_its_rule(file: pathlib.Path, old: dict[str, Any]) -> bool:
    """Of the bundled states, only that of `buffered` has a field `rows`, from format 3 on."""
    with contextlib.suppress(OSError, ValueError, KeyError):  # a damaged one is passed over later
        record = json.loads(file.read_bytes())
        has_rows = any(["key", "rows"] in path for path in record["paths"].get("aggregator", ()))
        is_robust = old["algorithm.name"] in ("median", "trimmed_mean", "krum")
        return bool(record["skipped_updates"]) and (has_rows or is_robust)
    return False


def write_settings(description: dict[str, Any], values: dict[str, Any]) -> None:
    for path, value in values.items():
        section, _, name = path.rpartition(".")
        (description.setdefault(section, {}) if section else description)[name] = value


def _as_format_3(description: dict[str, Any], folder: pathlib.Path) -> dict[str, Any]:
    new, old = copy.deepcopy(description), stored_settings(description)
    notes = " ".join(description.get("data_notes", ()))
    kept = dict(_earlier_defaults(old, notes, folder))
    kept |= _earlier_reading(old, description)
    size = old[_name_of_b(old)]
    resolved = {"schedule.buffer_size": size, "schedule.sample_size": size}
    if old["algorithm.name"] in ("ditto", "fedbn") and not old["algorithm.aggregator"]:
        resolved["algorithm.weighting"] = "size"
    write_settings(new, kept | resolved)
    new["earlier_defaults"] = kept
    new["before_resolving"].pop("data.reader_version", None)
    if old["data.sequence_length"] in (None, PIECE_LENGTH):
        new["data"]["sequence_length"] = PIECE_LENGTH if old["data.path"] else None
        new["before_resolving"]["data.sequence_length"] = None
    new["scaling"] = "standardized" if old["data.standardize"] else "bytes"
    if "looks its inputs up" in notes:
        new["scaling"] = "none"
    if (policy := old["schedule.policy"]) in ("oort", "fedcompass"):
        reason = f"its {policy} chose otherwise than the authors' code, which we now follow"
        new["cannot_resume"] = reason
    return new


def stored_settings(description: dict[str, Any]) -> dict[str, Any]:
    """Every setting by its dotted name. One that is newer than the run has its default."""
    values = settings(Config())
    values |= {f"extra.{name}": None for name in description.get("extra", {})}
    if description["algorithm"].get("methods"):
        values |= {f"algorithm.{name}": None for name in description["algorithm"]}
    for path in values:
        section, _, name = path.rpartition(".")
        group = description.get(section, {}) if section else description
        values[path] = group.get(name, values[path])
    return values


def _name_of_b(old: dict[str, Any]) -> str:
    is_sync = old["schedule.mode"] == "sync" and old["schedule.policy"] is None
    return "schedule.sample_size" if is_sync else "schedule.buffer_size"


def _earlier_defaults(
    old: dict[str, Any], notes: str, folder: pathlib.Path
) -> Iterator[tuple[str, Any]]:
    name = _name_of_b(old)
    if old[name] == _OLD_BUFFER_SIZE and old["schedule.buffer_size"] != old["schedule.sample_size"]:
        yield name, _OLD_BUFFER_SIZE
    if old["algorithm.aggregator"] and old["algorithm.name"] == "plain":
        yield "algorithm.name", "plain"
    if old["privacy.clip"]:
        yield "privacy.seed", 0
    if old["privacy.clip"] and name == "schedule.sample_size":
        yield "privacy.amplify", True
    is_personal = old["client.personal"] or old["client.keeps_stats"]
    if is_personal or old["algorithm.name"] in ("ditto", "fedper", "fedbn"):
        yield "test_shared_model", True
    records = (file.read_bytes().lower() for file in folder.glob("checkpoints/*/state.json"))
    is_custom = old["model.module"] or old["model.task"]
    if is_custom and old["model.trainable"] is None and any(b"lora" in text for text in records):
        yield "model.trainable", "*"
    if "has learnt other classes" in notes:
        yield "model.transfer", True
    if "looks like channels first" in notes:
        yield "data.channel_axis", -1
    counts = ("count_bytes", "schedule.upload", "schedule.download", "schedule.devices")
    sends = ("algorithm.transform", "algorithm.aggregator", "client.finish")
    is_stated = old["algorithm.upload_bytes"] is not None
    if any(map(old.get, counts)) and any(map(old.get, sends)) and not is_stated:
        yield "algorithm.upload_bytes", "dense"


def _earlier_reading(old: dict[str, Any], description: dict[str, Any]) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    is_table, path = description.get("feature_names"), old["data.path"]
    with contextlib.suppress(errors.InputError):  # a folder of other things by now
        is_table = is_table or (os.path.exists(path or "") and files.is_table(path))
    if is_table or str(path).lower().endswith((".csv", ".tsv", ".parquet")):
        kept |= {"data.keep_columns": "*", "data.group_column": False, "data.time_column": False}
    if old["data.text_column"]:
        kept["data.label_column"] = None
    if old["model.loss"] in ("mse", "mae"):
        kept["data.standardize_labels"] = False
    return kept
