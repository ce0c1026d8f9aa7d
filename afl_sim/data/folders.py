"""Which format a folder holds, and which of its files are for training and for testing."""

import pathlib
import re

from afl_sim.base import errors

IDX, LEAF, HDF5, NPZ, PARQUET, CSV = "idx leaf hdf5 npz parquet csv".split()  # noqa: SIM905
_BY_SUFFIX = {".json": LEAF, ".h5": HDF5, ".hdf5": HDF5, ".npz": NPZ, ".parquet": PARQUET}
_BY_SUFFIX |= {".csv": CSV, ".tsv": CSV}
_SPLITS = ("train", "test")
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|test)(?![a-z])", re.IGNORECASE)


def survey(folder: pathlib.Path) -> tuple[str, dict[pathlib.Path, str | None]]:
    """The format, and each file with its split, if its place or name gives one."""
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    if any("ubyte" in entry.name.lower() and entry.is_file() for entry in entries):
        return IDX, {}
    inner = [entry for entry in entries if entry.name.lower() in _SPLITS and entry.is_dir()]
    found: dict[str, dict[pathlib.Path, str | None]] = {}
    for file in [file for own in inner for file in sorted(own.iterdir())] or entries:
        kind = _BY_SUFFIX.get(file.suffix.lower())
        if kind and file.is_file() and not file.name.startswith(".") and (inner or kind != LEAF):
            named = None if inner else _split_in_name(file)
            found.setdefault(kind, {})[file] = file.parent.name.lower() if inner else named
    if len(found) != 1:
        seen = " and ".join(next(iter(files)).name for files in found.values()) or "none"
        raise errors.InputError(
            f"{folder}: needs files of one format, and has {seen}. Those are the four IDX files, "
            "a CSV for each client, Parquet, *train.h5 and *test.h5, or folders train and test "
            "with JSON or .npz."
        )
    ((kind, files),) = found.items()
    if kind in (CSV, PARQUET) and set(files.values()) == {"train"}:
        files = dict.fromkeys(files)  # so test rows are held out as in any table
    if any(files.values()) or kind not in (CSV, PARQUET):
        if missing := [split for split in _SPLITS if split not in files.values()]:
            raise errors.InputError(
                f"{folder}: has no {missing[0]} files, by their name or folder."
            )
        if stray := [file for file, split in files.items() if not split]:
            raise errors.InputError(
                f"{stray[0]}: is for neither train nor test. Move it elsewhere."
            )
    return kind, files


def client_in_name(file: pathlib.Path) -> str:
    """The name without its split. It is empty for a mere shard, such as train-00001-of-00004."""
    name = _SPLIT_WORD.sub("", file.stem).strip("-_. ")
    return "" if re.search(r"\d+-of-\d+|^part-\d+", name) else name


def _split_in_name(file: pathlib.Path) -> str | None:
    words = _SPLIT_WORD.findall(file.stem)
    return words[-1].lower() if words else None
