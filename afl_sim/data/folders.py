"""Which format a path holds, and which of its files are for training and for testing."""

import os
import pathlib
import re
from collections.abc import Iterator

from afl_sim.base import errors, tables

IDX, LEAF, HDF5, NPZ, TABLE = "idx", "leaf", "hdf5", "npz", "table"
IMAGES, NPY = "images", "npy"
SPLITS = ("train", "test", "validation", "valid", "val", "dev")
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLITS)})(?![a-z])", re.IGNORECASE)
_IMAGE = re.compile(r"[^.].*\.(png|jpe?g|jfif|bmp|gif|webp|tiff?|p[bgp]m)", re.IGNORECASE)
_HIDDEN = (".", "__MACOSX", "@eaDir")
_MAX_DEPTH = 6  # which also ends a loop of links


def survey(path: pathlib.Path) -> tuple[str, dict[pathlib.Path, str | None]]:
    """The format and, of a folder, each file with its split, if its place or name gives one."""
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
    inner = [entry for entry in entries if entry.name.lower() in SPLITS and entry.is_dir()]
    found: dict[str, dict[pathlib.Path, str | None]] = {}
    for file in [file for own in inner for file in sorted(own.iterdir())] or entries:
        if file.is_file() and not file.name.startswith(".") and (own := _kind(file)):
            words = _SPLIT_WORD.findall(file.parent.name if inner else file.name)
            format_ = tables.kind_of(file) if own == TABLE else own
            found.setdefault(str(format_), {})[file] = words[-1].lower() if words else None
    has_arrays = found.keys() & {LEAF, HDF5, NPZ, "parquet"}
    if not has_arrays and _has_classes_of_images(path, sum(map(len, found.values()))):
        return IMAGES, {}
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
    kind, splits = kind if kind in (LEAF, HDF5, NPZ) else TABLE, set(files.values())
    if kind == TABLE and "train" not in splits and "test" not in splits:
        files, splits = dict.fromkeys(files), {None}  # a client may be called Val
    if kind != TABLE or splits != {None}:
        if missing := [s for s in SPLITS[: 1 if kind == TABLE else 2] if s not in splits]:
            raise errors.InputError(f"{path}: has no {missing[0]} files, by their name or folder.")
        if stray := [file for file, split in files.items() if not split]:
            raise errors.InputError(f"{stray[0]}: is for neither train nor test. Move it away.")
    return kind, files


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
            if count > num_tables and len(classes) > 1 and classes - set(SPLITS):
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


def client_in_name(file: pathlib.Path, has_split: bool) -> str:
    """The name without its split. It is empty for a mere shard, such as train-00001-of-00004."""
    name = re.sub(r"\.\w+(\.(gz|bz2|xz|zip))?$", "", file.name, flags=re.IGNORECASE)
    name = _SPLIT_WORD.sub("", name).strip("-_. ") if has_split else name
    is_numbered = tables.kind_of(file) == "parquet" and re.fullmatch(r"(data.)?0\d{3,}", name)
    return "" if is_numbered or re.search(r"\d+-of-\d+|^part-\d+", name) else name
