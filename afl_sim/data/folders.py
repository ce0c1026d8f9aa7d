"""Which format a path holds, and which of its files are for training and for testing."""

import os
import pathlib
import re
from collections.abc import Iterator

from afl_sim.base import errors, tables
from afl_sim.data import splits

IDX, LEAF, HDF5, NPZ, TABLE = "idx", "leaf", "hdf5", "npz", "table"
IMAGES, NPY = "images", "npy"
_PLAIN_TEXT = ("", ".txt", ".data", ".dat", ".tab", ".train", ".test")
_IMAGE = re.compile(r"[^.].*\.(png|jpe?g|jfif|bmp|gif|webp|tiff?|p[bgp]m)", re.IGNORECASE)
_ABOUT = re.compile("read.?me|licen[cs]e|index", re.IGNORECASE)
_HIDDEN = (".", "__MACOSX", "@eaDir")
_MAX_DEPTH = 6  # which also ends a loop of links

Files = dict[pathlib.Path, str | None]  # each with its split, if its place or name gives one


def survey(path: pathlib.Path) -> tuple[str, Files]:
    """The format and, of a folder, its files."""
    if not path.is_dir():
        if (kind := _kind(path) or TABLE) == HDF5:
            raise errors.InputError(f"{path}: give the folder that holds *train.h5 and *test.h5.")
        if kind == LEAF:
            raise errors.InputError(f"{path}: for LEAF, give the folder with train and test.")
        if path.suffix.lower() == ".npy":
            raise errors.InputError(f"{path}: give the folder with x_train.npy and the others.")
        return kind, {}
    entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith((".", "~$")))
    if any("ubyte" in entry.name.lower() and entry.is_file() for entry in entries):
        return IDX, {}
    if any(entry.name.lower() == "x_train.npy" for entry in entries):
        return NPY, {}
    inner = [entry for entry in entries if splits.of_folder(entry.name) and entry.is_dir()]
    listed = [file for sub in inner for file in sorted(sub.iterdir())] or entries
    listed = [file for file in listed if file.is_file() and not file.name.startswith(".")]
    named = splits.of_files([file.name for file in listed])
    given, found = Files(), dict[str, Files]()
    for file, (split, _) in zip(listed, named, strict=True):
        given[file] = splits.of_folder(file.parent.name) if inner else split
        if form := _kind(file):
            form = str(tables.kind_of(file)) if form == TABLE else form
            found.setdefault(form, {})[file] = given[file]
    has_arrays = found.keys() & {LEAF, HDF5, NPZ, "parquet"}
    if not has_arrays and _has_classes_of_images(path, sum(map(len, found.values()))):
        return IMAGES, {}
    if found.keys() <= {"json"} and (texts := _plain_tables(given, bool(found))):
        found["csv"] = texts
    if len(found) > 1:
        found.pop("json", None)  # which then describes the other files
    if len(found) != 1:
        seen = " and ".join(next(iter(files)).name for files in found.values()) or "none"
        raise errors.InputError(
            f"{path}: needs files of one format, and has {seen}. Those are the four IDX files, "
            "tables, *train.h5 and *test.h5, folders train and test with JSON or .npz, "
            "x_train.npy and the like, or images in a folder for each class."
        )
    ((kind, files),) = found.items()
    kind, seen_splits = kind if kind in (LEAF, HDF5, NPZ) else TABLE, set(files.values())
    if kind == TABLE and not seen_splits & {"train", "test"}:
        files, seen_splits = dict.fromkeys(files), {None}  # a client may be called Val
    if kind != TABLE or seen_splits != {None}:
        if missing := [s for s in ("train", "test")[: 1 + (kind != TABLE)] if s not in seen_splits]:
            raise errors.InputError(f"{path}: has no {missing[0]} files, by their name or folder.")
        if stray := [file for file, split in files.items() if not split]:
            raise errors.InputError(f"{stray[0]}: is for neither train nor test. Move it away.")
    return kind, files


def _plain_tables(given: Files, has_others: bool) -> Files:
    """Files such as train.txt. Where they give a split, any others are notes about the data."""
    texts = {file: split for file, split in given.items() if file.suffix.lower() in _PLAIN_TEXT}
    if "train" in texts.values():
        return {file: split for file, split in texts.items() if split}
    return {} if has_others else {k: v for k, v in texts.items() if not _ABOUT.match(k.name)}


def walk(folder: pathlib.Path, *within: str) -> Iterator[tuple[tuple[str, ...], bool]]:
    """In order, each file's path as its parts, and whether it is named like an image."""
    with errors.reading(place := folder.joinpath(*within), "a folder"), os.scandir(place) as listed:
        entries = sorted((entry.name, entry.is_dir()) for entry in listed)
    for name, is_folder in entries:
        if is_folder and not name.startswith(_HIDDEN) and len(within) < _MAX_DEPTH:
            yield from walk(folder, *within, name)
        else:
            yield (*within, name), not is_folder and bool(_IMAGE.fullmatch(name))


def _has_classes_of_images(folder: pathlib.Path, num_tables: int) -> bool:
    """Tables may have a folder of plots beside them, and images a table of labels."""
    places = (parts[:-1] for parts, is_image in walk(folder) if is_image and parts[1:])
    classes = set()
    try:
        for count, place in enumerate(places, 1):
            classes.add(place[-1].lower())
            if count > num_tables and len(classes) > 1 and not all(map(splits.of_folder, classes)):
                return True
    except errors.InputError:
        if not num_tables:
            raise
    return False


def _kind(file: pathlib.Path) -> str | None:
    suffix = file.suffix.lower()
    if suffix in (".sqlite", ".lzma"):
        raise errors.InputError(
            f"{file}: TensorFlow Federated's SQLite files are not read. Use its .h5 files."
        )
    if suffix == ".json" and file.is_file():
        with file.open("rb") as stream:
            if re.match(rb'\W*\{\s*"(users|num_samples|user_data|hierarchies)"', stream.read(99)):
                return LEAF
    return {".h5": HDF5, ".hdf5": HDF5, ".npz": NPZ}.get(suffix) or (tables.kind_of(file) and TABLE)


def clients_in_names(files: Files) -> dict[pathlib.Path, str]:
    """The names without their splits. One is empty for a mere shard, as train-00001-of-00004."""
    stems = [re.sub(r"\.\w+(\.(gz|bz2|xz|zip))?$", "", file.name, flags=re.I) for file in files]
    found = {}
    for file, stem, (_, rest) in zip(files, stems, splits.of_files(stems), strict=True):
        name = rest.strip("-_. +") if files[file] else stem
        is_numbered = tables.kind_of(file) == "parquet" and re.fullmatch(r"(data.)?0\d{3,}", name)
        found[file] = "" if is_numbered or re.search(r"\d+-of-\d+|^part-\d+", name) else name
    return found
