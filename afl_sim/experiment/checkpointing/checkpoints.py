"""Orbax checkpoints that appear whole or not at all, and whose damage is detected.

One is written to `checkpoints/partial`, synced, and renamed to its number of arrivals. Beside the
state it has the rows so far as `metrics.jsonl`, and in `digests.json` the SHA-256 of every other
file, since Orbax detects no flipped bit.
"""

import contextlib
import hashlib
import json
import logging
import os
import pathlib
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from afl_sim.base import errors
from afl_sim.experiment.checkpointing import migrations
from afl_sim.experiment.checkpointing.packing import Arrays

_log = logging.getLogger(__name__)
FORMAT_VERSION = 4  # of the whole run folder
_KEPT = 2


class Checkpoint(NamedTuple):
    arrays: Arrays
    record: dict[str, Any]
    metrics: bytes  # the rows so far, so that `metrics.jsonl` can always be put right


def save(root: pathlib.Path, checkpoint: Checkpoint) -> None:
    final, partial = root / str(checkpoint.record["arrivals"]), root / "partial"
    if final.exists():
        return  # no step was taken since
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        _try_space(partial, sum(array.nbytes for array in checkpoint.arrays.values()) + 2**16)
        with _plainly_named([partial]) as alias, _checkpointer() as checkpointer:
            checkpointer.save(alias / partial.name / "arrays", checkpoint.arrays)
        record = {"format_version": FORMAT_VERSION, **checkpoint.record}
        (partial / "state.json").write_text(json.dumps(record))
        (partial / "metrics.jsonl").write_bytes(checkpoint.metrics)
        (partial / "digests.json").write_text(json.dumps(_digests(partial), indent=1))
        for path in partial.rglob("*"):
            sync(path)
        partial.rename(final)
        sync(root)
        for old in _steps(root)[:-_KEPT]:
            old.rename(partial)  # half a checkpoint must not pass for a damaged one
            shutil.rmtree(partial)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def latest(root: pathlib.Path) -> pathlib.Path | None:
    """The newest intact checkpoint, or None if there never was one."""
    steps = _steps(root)
    for step in reversed(steps):
        if not (damage := _damage(step)):
            return step
        _log.warning("The checkpoint %s is damaged (%s), and is passed over.", step, damage)
    if steps:
        raise errors.InputError(
            f"Every checkpoint in {root} is damaged. Nothing was deleted: restore one from a "
            "backup, or start again in a new `workdir`."
        )
    return None


def set_aside_after(step: pathlib.Path) -> None:
    """Renames the damaged checkpoints after this one, so that their steps can be saved anew."""
    for later in _steps(step.parent):
        if int(later.name) > int(step.name):
            shutil.rmtree(aside := later.with_suffix(".damaged"), ignore_errors=True)
            later.rename(aside)


def load(step: pathlib.Path) -> Checkpoint:
    record = json.loads((step / "state.json").read_bytes())
    check_format(record, step)
    with (
        errors.reading(step, "a checkpoint"),
        _plainly_named(migrations.array_files(step)) as alias,
        _checkpointer() as checkpointer,
    ):
        arrays = checkpointer.restore(alias)
    return Checkpoint(arrays, migrations.readable(record), (step / "metrics.jsonl").read_bytes())


def check_format(record: dict[str, Any], path: pathlib.Path) -> None:
    if record["format_version"] > FORMAT_VERSION:
        raise errors.InputError(
            f"{path} has the format version {record['format_version']}, and this afl_sim reads up "
            f"to {FORMAT_VERSION}. Upgrade afl_sim to open it."
        )


def sync(path: pathlib.Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _try_space(folder: pathlib.Path, size: int) -> None:
    """On a full disk this fails in one line, where each of Orbax's writes prints a traceback."""
    if hasattr(os, "posix_fallocate"):
        with tempfile.TemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, size)


@contextlib.contextmanager
def _plainly_named(entries: list[pathlib.Path]) -> Iterator[pathlib.Path]:
    """A folder of links to them. Orbax takes brackets for a pattern, and `\\` for a separator."""
    with tempfile.TemporaryDirectory(prefix="afl_sim-") as name:
        for entry in entries:
            pathlib.Path(name, entry.name).symlink_to(entry.absolute())
        yield pathlib.Path(name)


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    # One process writes and reads alone, so Orbax must not wait for the others.
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(
        primary_host=me, active_processes={me}, barrier_sync_key_prefix=f"process{me}"
    )
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _steps(root: pathlib.Path) -> list[pathlib.Path]:
    return sorted((p for p in root.glob("*") if p.name.isdecimal()), key=lambda p: int(p.name))


def _digests(step: pathlib.Path) -> dict[str, str]:
    digests = {}
    for path in sorted(step.rglob("*")):
        if path.is_file() and path.name != "digests.json":
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            digests[path.relative_to(step).as_posix()] = digest
    return digests


def _damage(step: pathlib.Path) -> str | None:
    try:
        expected, found = dict(json.loads((step / "digests.json").read_bytes())), _digests(step)
    except (OSError, ValueError, TypeError):
        return "its digests or files cannot be read"
    for name in ["state.json", *expected]:
        if name not in found or found[name] != expected.get(name):
            return f"{name} {'has changed' if name in found else 'is missing'}"
    # In a path with a backslash, 0.2.0 wrote them to another folder.
    return None if any("ocdbt" in name for name in found) else "it has no arrays"
