"""Image-classification sets of tensorflow-datasets, prepared once and cached as arrays."""

import contextlib
import dataclasses
import hashlib
import importlib.util
import io
import logging
import os
import pathlib
import re
import shlex
from typing import Any

import numpy as np

from afl_sim.base import errors, locks, tables
from afl_sim.data import downloads, files
from afl_sim.data.dataset import Dataset

_log = logging.getLogger(__name__)
_SCRIPT = "scripts/python scripts/prepare_data.py"


def load(name: str, directory: tables.Path | None, mirror: str | None = None) -> Dataset:
    """The cached set, after preparing it if need be. `mirror` is a URL with its original files."""
    if not re.fullmatch(r"\w+(/\w[\w.=-]*)?", name):
        raise errors.ArgumentError("name", f"must be a dataset's name, not {name!r}.")
    root = directory or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    root = pathlib.Path(root).expanduser().absolute()
    cache = root / "afl_sim" / f"{name.replace('/', '--')}.npz"
    if not cache.exists():
        prepared = _find(name, root)
        if prepared and name in downloads.SOURCES and not _is_readable(prepared):
            prepared = None  # the user's copy stays as it is
        if prepared is None and name not in downloads.SOURCES:
            _check_stock(name)
        try:
            cache.parent.mkdir(parents=True, exist_ok=True)
            with locks.locked(cache.with_suffix(".lock"), wait=True):  # an array starts all at once
                if not cache.exists():
                    _log.info("Preparing %s in %s. This happens once.", name, root)
                    with contextlib.redirect_stdout(io.StringIO()):  # TFDS prints as it works
                        arrays = _arrays(name, prepared, root, mirror)
                    np.savez(partial := cache.with_suffix(".partial.npz"), **arrays)
                    partial.replace(cache)
        except OSError as error:
            raise errors.InputError(
                f"The dataset {name} is not in {root} and cannot be prepared: {error}. With a "
                f"network, run: {_SCRIPT} {name} --directory={shlex.quote(str(root))}"
            ) from error
    return files.read(cache)


def _find(name: str, root: pathlib.Path) -> pathlib.Path | None:
    """The folder of the newest prepared version. Asking TFDS would go to the network."""
    folders = (info.parent for info in (root / name).glob("*/dataset_info.json"))
    versions = [folder for folder in folders if re.fullmatch(r"\d+\.\d+\.\d+", folder.name)]
    variants = sorted({i.parents[1].name for i in (root / name).glob("*/*/dataset_info.json")})
    if len(variants) == 1 and not versions:
        return _find(f"{name}/{variants[0]}", root)
    if variants and not versions:
        raise errors.ArgumentError("name", f"must choose a variant, such as {name}/{variants[0]}.")
    return max(versions, key=lambda v: [int(part) for part in v.name.split(".")], default=None)


def _is_readable(folder: pathlib.Path) -> bool:
    """Whether TFDS can read that prepared set with what is installed."""
    has_array_records = any(folder.glob("*.array_record*"))
    return has_array_records or importlib.util.find_spec("tensorflow") is not None


def _check_stock(name: str) -> Any:
    import tensorflow_datasets as tfds

    try:
        builder = tfds.core.registered.imported_builder_cls(name.partition("/")[0])
    except tfds.core.registered.DatasetNotFoundError:
        names = ["digits", "quadratic", "synthetic", *downloads.SOURCES]
        problem = f"must be {', '.join(names)} or another TFDS name, not {name!r}."
        raise errors.ArgumentError("name", problem + errors.suggestion(name, names)) from None
    if importlib.util.find_spec("tensorflow") is None:
        raise errors.InputError(
            f"The dataset {name} is not prepared, and that needs TensorFlow. Install the extra "
            f"with pip install '.[tensorflow]', and run: {_SCRIPT} {name}"
        )
    return builder


def _arrays(name: str, prepared: Any, root: pathlib.Path, mirror: str | None) -> dict[str, Any]:
    if not prepared and (source := downloads.SOURCES.get(name)):
        folder = root / "afl_sim" / "downloads" / name
        dataclasses.replace(source, url=mirror or source.url).download(folder)
        dataset = source.read(folder)
        sets = dataset.train, dataset.test
        splits = [list(zip(split["x"], split["y"].tolist(), strict=True)) for split in sets]
    else:
        splits = _read(name, prepared or _prepare(name, root))
    arrays = {}
    for split, pairs in zip(("train", "test"), splits, strict=True):
        # One order, whichever builder and file format wrote the examples.
        pairs.sort(key=lambda pair: (hashlib.sha256(pair[0].tobytes()).digest(), pair[1]))
        arrays[f"x_{split}"], arrays[f"y_{split}"] = map(np.stack, zip(*pairs, strict=True))
    return arrays


def _prepare(name: str, root: pathlib.Path) -> pathlib.Path:
    import tensorflow_datasets as tfds

    stock = _check_stock(name)
    for url in list(stock.url_infos or ())[:1]:
        downloads.fetch(url, None)
    variant = {"config": name.partition("/")[2]} if "/" in name else {}
    builder = stock(data_dir=root, file_format="array_record", **variant)
    settings = tfds.download.DownloadConfig(try_download_gcs=False)
    builder.download_and_prepare(download_config=settings)
    return pathlib.Path(builder.data_dir)


def _read(name: str, folder: pathlib.Path) -> list[list[Any]]:
    import tensorflow_datasets as tfds

    splits = []
    with errors.reading(folder, f"the prepared dataset {name}"):
        builder = tfds.builder_from_directory(folder)
        info = builder.info
        image, label = info.supervised_keys or ("image", "label")
        held_out = "test" if "test" in info.splits else "validation"
        for split in ("train", held_out):
            if info.file_format == tfds.core.FileFormat.ARRAY_RECORD:
                examples = builder.as_data_source(split=split)
            elif importlib.util.find_spec("tensorflow"):
                examples = tfds.as_numpy(builder.as_dataset(split=split))
            else:
                raise ValueError(f"its format, {info.file_format}, needs the tensorflow extra")
            pairs = [(example[image], int(example[label])) for example in examples]
            if len(pairs) != info.splits[split].num_examples:
                raise ValueError(f"only {len(pairs)} examples of its {split} split are there")
            if len({x.shape for x, _ in pairs}) > 1:
                raise ValueError("its images differ in size; resize them into an .npz")
            splits.append(pairs)
    return splits
