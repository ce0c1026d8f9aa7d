"""A folder of images, as `[client/][train or test/]class/file`."""

import collections
import contextlib
import dataclasses
import itertools
import math
import os
import pathlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from afl_sim.base import errors, tables
from afl_sim.data import cache, copies, folders, mapped, splits
from afl_sim.data.dataset import Dataset, Notes, encode, from_arrays, naming, with_test_clients
from afl_sim.data.options import Options

MIXED = "To scale all images to one size, set data.image_size"
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_LAYOUT = "[client/][train or test/]class/file"
_IMAGES_AT_ONCE = 64
Sizing = int | Callable[[Image.Image], np.ndarray] | None  # a side, or a model's own processor
_Place = tuple[str, ...]  # a path as its parts
_Role = tuple[str, str, str]  # a client, a split and a class


def read_images(folder: pathlib.Path, options: Options) -> Dataset:
    notes = Notes()
    examples = np.array(_examples(folder, notes), object)
    used, given = splits.as_given(examples[:, 2], "images", notes)
    files, owners, _, labels = examples[used].T
    y, class_names = encode(labels)
    for first, second in itertools.pairwise(sorted(class_names, key=str.lower)):
        if first.lower() == second.lower():
            raise errors.InputError(
                f"{folder}: the classes {first!r} and {second!r} differ only in letter case."
            )
    x, groups = _decoded(folder, files.tolist(), options.sizing), None
    if options.group_column is None and (groups := copies.groups(x)) is not None:
        notes.add(f"{len(groups) - groups.max() - 1:,} copies stay on their originals' side.")
    with naming(folder):
        ties = splits.Ties(encode(owners)[0], groups, classes=y)
        test = splits.test_examples(given, ties, "images", options, notes)
    clients = owners[~test] if all(owners[~test]) else None
    dataset = from_arrays(x[~test], y[~test], x[test], y[test], clients)
    if clients is not None:
        notes.add("The folders above the classes are the clients.")
        dataset = with_test_clients(dataset, owners[test], notes)
    choice = "the choice of copies that stay together, without data.group_column=False,"
    return dataclasses.replace(
        dataset,
        class_names=class_names,
        notes=notes.lines,
        groups=None if groups is None else groups[~test],
        is_split_drawn=given is None,
        fitted=choice if groups is not None and given is None else None,
    )


def _examples(folder: pathlib.Path, notes: Notes) -> list[tuple[str, ...]]:
    """Each image's file, client, split and class. The place of most images decides the layout."""
    found, strays = [], []
    for parts, is_image in folders.walk(folder):
        if is_image and parts[1:]:
            found.append(parts)
        else:
            strays.append(os.path.join(*parts))
    if strays:
        tell = notes.warn if any(tables.kind_of(pathlib.Path(k)) for k in strays) else notes.add
        tell(f"Left out, as no images of a class: {_listed(strays)}.")
    places = collections.Counter(parts[:-1] for parts in found)
    layout = _layout(folder, places)
    if loose := [os.path.join(*parts) for parts in found if parts[:-1] not in layout]:
        notes.warn(f"Left out, as they are in no class's folder: {_listed(loose)}.")
    placed = (parts for parts in found if parts[:-1] in layout)
    return [(os.path.join(folder, *parts), *layout[parts[:-1]]) for parts in placed]


def _layout(folder: pathlib.Path, places: collections.Counter[_Place]) -> dict[_Place, _Role]:
    """The client, split and class of each folder that holds the images of a class."""
    above = [(i, splits.of_folder(name)) for place in places for i, name in enumerate(place[:-1])]
    level = min((i for i, split in above if split == "train"), default=None)
    if level is None and any(split == "test" for _, split in above):
        raise errors.InputError(f"{folder}: has a folder test, but no train with classes in it.")
    depths = collections.Counter[int]()
    for place, count in places.items():
        if level is None or (place[level + 1 :] and splits.of_folder(place[level]) == "train"):
            depths[len(place)] += count
    depth, layout = depths.most_common(1)[0][0], {}
    parents = {place[:end] for place in places for end in range(depth) if len(place) == depth}
    for place in places:
        split = "train" if level is None else splits.of_folder(place[min(level, len(place) - 1)])
        owners = tuple(name for i, name in enumerate(place[:-1]) if i != level)
        is_loose = place in parents or (level is not None and len(place) <= level + bool(split))
        is_loose |= level == 0 and len(place) == 1
        is_common_test = split != "train" and len(place) < depth  # beside train/client/class
        if split and not is_loose and (len(place) == depth or is_common_test):
            layout[place] = owners, split, place[-1]
        elif not is_loose:
            raise errors.InputError(
                f"{folder.joinpath(*place)}: its images do not lie as the others do. All need "
                f"one layout of {_LAYOUT}."
            )
    # A folder around everything, as archives have, is no client.
    trained = [owners for owners, split, _ in layout.values() if split == "train"]
    named = [i for i, names in enumerate(zip(*trained, strict=True)) if len(set(names)) > 1]
    if named[1:]:
        raise errors.InputError(f"{folder}: has more levels of folders than {_LAYOUT}.")
    return {
        place: ("".join(name for i, name in enumerate(owners) if i in named), split, label)
        for place, (owners, split, label) in layout.items()
    }


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if names[5:] else "")


def _decoded(folder: pathlib.Path, files: list[str], side: Sizing) -> Any:
    """All images in one array, which serves any split."""
    stamps = [(file.removeprefix(str(folder)), _stamp(file)) for file in files]
    sized = cache_key(side)
    with contextlib.suppress(OSError, errors.InputError):
        return mapped.load(cache.entry([folder], sized, stamps, ".npy"))
    mode = "RGB" if any(map(_is_coloured, files)) else "L"
    shape = (len(files), *_read(files[0], mode, side).shape)
    is_large = math.prod(shape) > mapped.MAX_LOADED_BYTES
    if is_large or sum(stamp[0] for _, stamp in stamps) >= cache.MIN_BYTES:
        try:
            path = cache.entry([folder], sized, stamps, ".npy")
            with cache.writing(path) as file:
                header = {"descr": "|u1", "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
                file.writelines(img.tobytes() for img in _read_all(files, mode, side, shape[1:]))
            return mapped.load(path)
        except OSError as error:
            if is_large:
                raise errors.InputError(
                    f"{folder}: its {math.prod(shape) / 1e9:,.1f} GB of pixels cannot be cached: "
                    f"{error.strerror}. Set XDG_CACHE_HOME to a folder with room."
                ) from error
    return np.fromiter(_read_all(files, mode, side, shape[1:]), (np.uint8, shape[1:]), len(files))


def cache_key(side: Sizing) -> Any:
    """A processor is known by what it makes of one image."""
    if not callable(side):
        return side
    noise = np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8)
    return zlib.crc32(side(Image.fromarray(noise)).tobytes())


def _stamp(file: str) -> tuple[int, int, int]:
    with errors.reading(file, "an image"):
        return cache.stamp(os.stat(file))


@contextlib.contextmanager
def _opened(file: str) -> Iterator[Image.Image]:
    with errors.reading(file, "an image"):
        try:
            with Image.open(file, formats=_FORMATS) as image:
                yield image
        except Image.UnidentifiedImageError:
            raise ValueError("it is damaged, or of an unknown format") from None


def _is_coloured(file: str) -> bool:
    with _opened(file) as image:
        return not is_grey(image)


def _read(file: str, mode: str, side: Sizing) -> np.ndarray:
    with _opened(file) as image:
        return pixels(ImageOps.exif_transpose(image), mode, side)


def _read_all(
    files: list[str], mode: str, side: Sizing, shape: tuple[int, ...]
) -> Iterator[np.ndarray]:
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        for start in range(0, len(files), _IMAGES_AT_ONCE):
            some = files[start : start + _IMAGES_AT_ONCE]
            for file, img in zip(some, pool.map(lambda k: _read(k, mode, side), some), strict=True):
                if img.shape != shape:
                    raise errors.InputError(
                        f"{file}: has {img.shape[1]}x{img.shape[0]} pixels, but {files[0]} has "
                        f"{shape[1]}x{shape[0]}. {MIXED}."
                    )
                yield img


def is_grey(image: Image.Image) -> bool:
    return image.mode in ("1", "L", "LA") or image.mode[0] in "IF"


def pixels(image: Image.Image, mode: str, side: Sizing) -> np.ndarray:
    """Bytes in that mode. With a `side`, the largest square in the centre, at that size."""
    if image.mode[0] in "IF":
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() >= 2**16:
            raise ValueError("its pixels are not whole numbers of 8 or 16 bits")
        image = Image.fromarray((values >> 8).astype(np.uint8))
    image.info.pop("transparency", None)
    if callable(side):
        return side(image.convert("RGB"))
    image = image.convert(mode)
    if side:
        width, height = (side * length // min(image.size) for length in image.size)
        left, top = (width - side) // 2, (height - side) // 2
        image = image.resize((width, height), Image.Resampling.BICUBIC)
        image = image.crop((left, top, left + side, top + side))
    return np.atleast_3d(np.asarray(image))
