"""Tables that are not one CSV: Parquet, and a folder with a CSV for each client."""

import dataclasses
import io
import pathlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from afl_sim.base import errors, headers, tables
from afl_sim.data.cache import Arrays, cached
from afl_sim.data.csv_files import Options, column_names, from_table, named_columns, read_table
from afl_sim.data.dataset import Dataset, check_size
from afl_sim.data.folders import client_in_name

Files = dict[pathlib.Path, str | None]  # with the split that each one's place or name says
# Beside the columns.
_FILE, _ROW, _DECIMAL, _DOUBTFUL = "\0file", "\0row", "\0decimal", "\0doubtful"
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

    def columns(file: pathlib.Path, as_text: Collection[str] = ()) -> Arrays:
        table = read_table(file, options, as_text)
        marks = {_DECIMAL: table.header.decimal, _DOUBTFUL: table.header.doubtful}
        facts = {name: np.array([own or ""], object) for name, own in marks.items()}
        return table.columns | {_ROW: table.rows} | facts

    def read() -> Arrays:
        parts = list(map(columns, files))
        # As in one table, a word or a decimal comma in one file bears on the cells of all.
        marks = {part[_DECIMAL][0] for part in parts}
        is_mixed = "," in marks and len(marks) > 1
        wordy = {
            name for part in parts for name, own in part.items() if is_mixed or own.dtype == object
        }
        for place, (file, part) in enumerate(zip(files, parts, strict=True)):
            if any(part[name].dtype != object for name in (wordy - {_ROW}) & part.keys()):
                parts[place] = columns(file, wordy)
        return _joined(files, parts, options)

    return _as_dataset(folder, files, read, options)


def _as_dataset(path: pathlib.Path, files: Files, read: Any, options: Options) -> Dataset:
    """Without a client column, each file is a client."""
    named, notes = named_columns(path, options), []
    columns = cached(list(files), (named, options.ignore_columns, str(options.floats)), read)
    origins = np.stack([columns.pop(_FILE), columns.pop(_ROW)], axis=1)
    marks, doubtful = (set(columns.pop(name, ())) - {""} for name in (_DECIMAL, _DOUBTFUL))
    owners = np.array(list(map(client_in_name, files)), object)
    if named.client not in columns and path.is_dir() and all(owners):
        columns[named.client] = owners[origins[:, 0]]
        notes.append("Each file holds the client that it is named for.")
    decimal, cell = min(marks) if len(marks) == 1 else None, min(doubtful, default=None)
    header = headers.Header(",", 1, list(columns), decimal, None if marks else cell)
    table = _Gathered(path, header, columns, np.arange(len(origins)), list(files), origins)
    dataset = from_table(table, options)
    return dataclasses.replace(dataset, notes=[*notes, *dataset.notes])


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
    streaming = {"pre_buffer": False, "buffer_size": 2**20}  # or a row group is read whole
    ignored = set(column_names(path, options.ignore_columns)) - named.as_text
    with errors.reading(path, "Parquet"), pyarrow.parquet.ParquetFile(path, **streaming) as file:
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
            if name in ignored or (named.text and name not in named.as_text):
                columns[name] = np.zeros(metadata.num_rows, bool)  # whatever it holds
            elif not name.startswith("__index_level_"):  # pandas' index, if that has no name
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
