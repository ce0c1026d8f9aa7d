"""Tables that are not one CSV: Parquet, and a folder with a CSV for each client."""

import dataclasses
import io
import pathlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from afl_sim.base import errors, headers, tables
from afl_sim.data.cache import Arrays, cached
from afl_sim.data.csv_files import Options, from_table, named_columns, read_table
from afl_sim.data.dataset import Dataset, check_size

Files = dict[pathlib.Path, str | None]  # with the split that each one's place or name says
_FILE, _ROW, _DECIMAL = "\0file", "\0row", "\0decimal"  # beside the columns
_GREY, _COLOUR = ("1", "L", "LA"), ("P", "PA", "RGB", "RGBA", "CMYK", "YCbCr")


@dataclasses.dataclass(frozen=True)
class _Gathered(tables.Table):
    """Its `rows` count through all files, and `origins` has each one's file and row there."""

    files: Sequence[pathlib.Path]
    origins: np.ndarray

    def place(self, index: int, column: str) -> str:
        (file, row), cell = self.origins[self.rows[index]], self.columns[column][index]
        text = repr(cell) if isinstance(cell, str) else str(cell)
        return f"{self.files[file]}, row {row}, column {column!r}: {text:.60}"


def read_parquet(path: pathlib.Path, files: Files, options: Options) -> Dataset:
    def read() -> Arrays:
        return _joined(files, [_read_parquet(file, options) for file in files], options)

    return _as_dataset(path, files, read, options)


def read_csv_folder(folder: pathlib.Path, files: Files, options: Options) -> Dataset:
    if sum(file.stat().st_size for file in files) > tables.MAX_BYTES:
        raise errors.InputError(f"{folder}: its CSVs may have {tables.MAX_BYTES:,} bytes in all.")
    client = named_columns(folder, options).client

    def columns(file: pathlib.Path, as_text: Collection[str] = ()) -> Arrays:
        table = read_table(file, dataclasses.replace(options, client_column="client"), as_text)
        owner = np.full(len(table.rows), file.stem, object)
        mark = np.array([table.header.decimal or ""], object)
        return table.columns | {client: owner, _ROW: table.rows, _DECIMAL: mark}

    def read() -> Arrays:
        parts = list(map(columns, files))
        # A column with a word in one file is text in all, as it would be in one table.
        wordy = {name for part in parts for name, own in part.items() if own.dtype == object}
        for place, (file, part) in enumerate(zip(files, parts, strict=True)):
            if any(part[name].dtype != object for name in wordy & part.keys()):
                parts[place] = columns(file, wordy)
        return _joined(files, parts, options)

    return _as_dataset(folder, files, read, options)


def _as_dataset(path: pathlib.Path, files: Files, read: Any, options: Options) -> Dataset:
    columns = cached(list(files), (named_columns(path, options), str(options.floats)), read)
    origins = np.stack([columns.pop(_FILE), columns.pop(_ROW)], axis=1)
    marks = set(columns.pop(_DECIMAL, ())) - {""}
    header = headers.Header(",", 1, list(columns), marks.pop() if len(marks) == 1 else None, None)
    rows = np.arange(len(origins))
    return from_table(_Gathered(path, header, columns, rows, list(files), origins), options)


def _joined(files: Files, parts: list[Arrays], options: Options) -> Arrays:
    first = next(iter(files))
    split = named_columns(first, options).split
    for place, ((file, own), part) in enumerate(zip(files.items(), parts, strict=True)):
        part[_FILE] = np.full(len(part[_ROW]), place)
        part |= {split: np.full(len(part[_ROW]), own, object)} if own else {}
        if odd := part.keys() ^ parts[0].keys():
            raise errors.InputError(f"Only one of {first} and {file} has the column {min(odd)!r}.")
        for name, column in part.items():
            if (column.shape[1:], column.dtype) != (parts[0][name].shape[1:], parts[0][name].dtype):
                raise errors.InputError(
                    f"{first} and {file} differ in the kind or shape of {name!r}."
                )
    return {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}


def _read_parquet(path: pathlib.Path, options: Options) -> Arrays:
    import pyarrow.parquet

    named, columns = named_columns(path, options), {}
    with errors.reading(path, "Parquet"), pyarrow.parquet.ParquetFile(path) as file:
        metadata, fields = file.metadata, list(file.schema_arrow)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        check_size(path, sum(group.total_byte_size for group in groups))
        names = [field.name.strip().lower() for field in fields]
        for name in named.required:
            if name not in names:
                hint = errors.suggestion(name, names)
                raise errors.InputError(
                    f"{path}: no column {name!r}, only {', '.join(names):.120}.{hint}"
                )
        if not metadata.num_rows or len(set(names)) < len(names):
            raise ValueError("it needs rows, and another name for each column")
        for name, field in zip(names, fields, strict=True):
            if not name.startswith("__index_level_"):  # pandas' index, if that has no name
                columns[name] = _column(path, file, field, name in named.as_text, options.floats)
    return columns | {_ROW: np.arange(metadata.num_rows) + 1}


def _column(path: pathlib.Path, file: Any, field: Any, as_text: bool, floats: Any) -> np.ndarray:
    from pyarrow import types

    kind = field.type
    if types.is_binary(kind) or (types.is_struct(kind) and "bytes" in kind.names):
        found = _images(path, file, field.name, "L")
        return _images(path, file, field.name, "RGB") if found is None else found  # type: ignore[return-value]
    values = file.read([field.name]).column(0)
    if types.is_nested(kind) and not types.is_struct(kind):
        try:
            array = np.array(
                [np.stack(row) if row.dtype == object else row for row in values.to_numpy()]
            )
        except (ValueError, AttributeError):
            raise ValueError(
                f"the lists in {field.name!r} differ in length, or lack values"
            ) from None
        return array.astype(floats) if array.dtype == np.float64 else array
    if not as_text and (types.is_integer(kind) or types.is_floating(kind)):
        return values.to_numpy().astype(floats)
    cells = values.to_pylist()
    return np.array(
        ["" if own is None or own != own else str(own).strip() for own in cells], object
    )


def _images(path: pathlib.Path, file: Any, name: str, mode: str) -> np.ndarray | None:
    """None if they were taken for grey, and one has colours."""
    from PIL import Image

    images = None
    for row, cell in enumerate(_cells(file, name)):
        place = f"{path}, row {row + 1}, column {name!r}"
        if not (content := cell.get("bytes") if isinstance(cell, dict) else cell):
            raise errors.InputError(f"{place}: has no image's bytes, and a path is not followed.")
        with errors.reading(place, "an image"), Image.open(io.BytesIO(content)) as image:
            if image.mode not in (*_GREY, *_COLOUR):
                raise ValueError(f"its mode is {image.mode}, and not of 8 bits")
            if mode == "L" and image.mode in _COLOUR:
                return None
            shape = (image.height, image.width, len(mode))
            if images is None:
                check_size(path, 2 * file.metadata.num_rows * int(np.prod(shape)))
                images = np.empty((file.metadata.num_rows, *shape), np.uint8)
            if shape != images.shape[1:]:
                raise ValueError(f"its shape is {shape}, and the first one's {images.shape[1:]}")
            images[row] = np.asarray(image.convert(mode)).reshape(shape)
    return images


def _cells(file: Any, name: str) -> Iterator[Any]:
    for batch in file.iter_batches(4096, columns=[name]):
        yield from batch.column(0).to_pylist()
