"""Users' tables as one DataFrame, whatever files hold them.

Its names are in lower case, and its index has each row's file and number, for messages. Its
`attrs` have `notes`, and as `partial` each column that some file lacks.
"""

import codecs
import io
import os
import pathlib
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from afl_sim.base import cells, delimited, errors, json_tables, workbooks
from afl_sim.base.delimited import Request

Path = os.PathLike[str] | str
MAX_BYTES = 2_000_000_000
_KINDS = {".csv": "csv", ".tsv": "csv", ".xlsx": "xlsx", ".parquet": "parquet", ".json": "json"}
_KINDS |= {".jsonl": "json", ".ndjson": "json", ".libsvm": "libsvm", ".svm": "libsvm"}
_SPARSE_ROW = re.compile(rb"[-+]?[\d.]+( +\d+:[-+.\de]+)+ *\n")
_SUMMARIES = ("total", "grand total", "sum", "mean", "average")
_TOTALS = ["```", *(word + end for word in _SUMMARIES for end in ("", "s", ":"))]


def kind_of(path: pathlib.Path) -> str | None:
    name = re.sub(r"\.(gz|bz2|xz|zip)$", "", path.name.lower())
    return _KINDS.get(pathlib.Path(name).suffix)


def read(source: Any, required: Sequence[str], request: Request | None = None) -> Any:
    """`source` is a file, a list of files or a DataFrame. By default, a CSV's cells stay text."""
    import pandas as pd

    request = request or Request(required)
    if isinstance(source, pd.DataFrame):
        frames = [_numbered(source, "The DataFrame")]
    else:
        paths = list(map(pathlib.Path, source if isinstance(source, list) else [source]))
        frames = _read_files(paths, request)
        frames = [df.dropna(how="all") if df.iloc[:, 0].hasnans else df for df in frames if df.size]
    notes: list[str] = []
    frames = [_named(frame, required, request.wanted, notes) for frame in frames if len(frame)]
    if not frames:
        name = source[0].parent if isinstance(source, list) else source
        raise errors.InputError(f"{name!s:.200}: needs a header and at least one row below it.")
    table = pd.concat(frames) if frames[1:] else frames[0]
    table = table if isinstance(source, pd.DataFrame) else _without_summaries(table)
    table.attrs["notes"] = [*notes[:3], *table.attrs.get("notes", ())]
    table.attrs["partial"] = {
        name: f"{frames[0].index[0][0]} and {frame.index[0][0]}"
        for frame in frames[1:]
        for name in frame.columns.symmetric_difference(frames[0].columns)
    }
    return table


def _read_files(paths: list[pathlib.Path], request: Request) -> list[Any]:
    frames, texts, sparse = [], list[Any](), list[Any]()
    errors.check_size(paths[0].parent, 4 * sum(p.stat().st_size for p in paths if p.exists()))
    for path in paths:
        kind = kind_of(path)
        with errors.reading(path, "a table"):
            if kind == "parquet":
                frames.append(_read_parquet(path))
            elif kind == "xlsx":
                texts.append((path, workbooks.as_csv(path, request)))
            elif kind == "json":
                found = json_tables.read(_content(path, request.encoding), request.wanted)
                frames.append(_numbered(found, path))
            else:
                content = _content(path, request.encoding)
                is_sparse = kind == "libsvm" or (not kind and _SPARSE_ROW.match(content))
                (sparse if is_sparse else texts).append((path, content))
    return frames + _read_sparse(sparse, request) + list(delimited.read(texts, request))


def _content(path: pathlib.Path, encoding: str) -> bytes:
    """In UTF-8, with plain line ends."""
    from pandas.io.common import get_handle

    refuse_size(path, path.stat().st_size)
    with get_handle(path, "rb", compression="infer", is_text=False) as file:
        content = file.handle.read(MAX_BYTES + 1)
    refuse_size(path, len(content))
    try:
        if encoding != "utf-8" or not content.isascii():
            content = content.decode(encoding).encode().removeprefix(codecs.BOM_UTF8)
    except UnicodeDecodeError:
        problem = f"is not text in {encoding}. Save it as UTF-8, or set data.encoding, as to cp1252"
        raise errors.InputError(f"{path}: {problem}.") from None
    return content.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in content else content


def refuse_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise errors.InputError(f"{path}: may have at most {MAX_BYTES:,} bytes of text.")


def _read_parquet(path: pathlib.Path) -> Any:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        errors.check_size(path, sum(group.total_byte_size for group in groups))
        frame = (table := file.read()).to_pandas()
    for name in frame.select_dtypes(float):
        if frame[name].abs().max() >= json_tables.EXACT:  # whole numbers beside a null, as ids
            frame[name] = table[str(name)].to_pandas(integer_object_nulls=True).to_numpy()
    return _numbered(frame, path)


def _read_sparse(files: list[tuple[pathlib.Path, bytes]], request: Request) -> list[Any]:
    """LIBSVM's feature 7 is the column x7, which is 0 where a row leaves it out."""
    import pandas as pd

    frames = []
    for path, content in files:
        from sklearn.datasets import load_svmlight_file

        with errors.reading(path, "LIBSVM"):
            x, y = load_svmlight_file(io.BytesIO(content), zero_based=True)
        errors.check_size(path, 16 * x.shape[0] * x.shape[1])
        table = pd.DataFrame(x.toarray()).add_prefix("x").assign(label=y)
        frames.append(_numbered(table if x[:, 0].nnz else table.drop(columns="x0"), path))
    names = {name for name in request.wanted if re.fullmatch(r"x\d+", name)}.union(*frames)
    return [frame.reindex(columns=sorted(names), fill_value=0.0) for frame in frames]


def _numbered(frame: Any, source: object) -> Any:
    frame = frame.reset_index(drop=not any(frame.index.names))
    for name in frame.select_dtypes("timedelta"):
        frame[name] = frame[name].dt.total_seconds()
    return frame.set_axis(cells.places([source], [1], [len(frame)]))


def require(path: object, given: Sequence[str], required: Sequence[str]) -> None:
    if absent := [name for name in required if name not in given]:
        hint = errors.suggestion(absent[0], given)
        if np.isfinite(cells.to_numbers(given, ".")).any():
            hint = " If the file has no header, set data.column_names."
        shown = ", ".join(filter(None, given))
        raise errors.InputError(f"{path}: no column {absent[0]!r} among {shown!r:.120}.{hint}")


def _named(frame: Any, required: Sequence[str], wanted: Collection[str], notes: list[str]) -> Any:
    """A column without a name goes if it is empty or beside a sheet's table.

    In front, it is called `unnamed: 0`."""
    path, given = frame.index[0][0], [cells.tidy(str(name)).lower() for name in frame.columns]
    require(path, given, required)
    names, has_strays = dict[str, int](), False
    for place, name in enumerate(given):
        if name in names and name in wanted:
            raise errors.InputError(f"{path}: more than one column is named {name!r}.")
        if not name and not (filled := frame.iloc[:, place].notna()).any():
            continue
        if not name and any(given[:place]):
            column = f"column {place + 1}"
            if kind_of(pathlib.Path(path)) != "xlsx":
                raise errors.InputError(
                    "{}, row {}: ".format(*filled.idxmax()) + f"has a value in {column}, "
                    "which has no name. Does a cell hold the separator without quotes?"
                )
            if 2 * filled.sum() > len(filled):
                raise errors.InputError(f"{path}: {column} has values, but no name.")
            notes.append(f"{path}: {filled.sum():,} cells in the unnamed {column} were left out.")
            has_strays = True
            continue
        name = name or f"unnamed: {place}"
        names[f"{name} ({given[:place].count(name) + 1})" if name in names else name] = place
    frame = frame.iloc[:, list(names.values())].set_axis(list(names), axis=1)
    return frame.dropna(how="all") if has_strays else frame


def _without_summaries(table: Any) -> Any:
    """Leaves out units below a header, totals below the last row, and a code block's fence."""
    words = [k for k, kind in table.dtypes.items() if kind.kind == "O"]
    if len(table) < 3 or not (words := [k for k in words if not cells.holds_arrays(table[k])]):
        return table

    def texts(rows: np.ndarray) -> np.ndarray:
        rows = rows.clip(max=len(table) - 1)
        return np.stack([cells.text(table[k].iloc[rows]) for k in words], axis=1)

    def is_number(grid: np.ndarray) -> np.ndarray:
        return ~np.isnan(cells.to_numbers(grid.ravel(), ".")).reshape(grid.shape)

    firsts = np.flatnonzero(np.diff(table.index.codes[0], prepend=-1))
    lasts, top = np.append(firsts[1:], len(table)) - 1, texts(firsts)
    is_blank = cells.is_among(top, cells.MISSING_NUMBER)
    is_units = (is_number(texts(firsts + 1)) & ~is_blank).any(1) | is_blank.all(1)
    is_units &= table.iloc[firsts].drop(columns=words).isna().all(axis=1) & ~is_number(top).any(1)
    odd = np.append(firsts[is_units], lasts[cells.is_among(texts(lasts), _TOTALS).any(axis=1)])
    if len(odd):  # a row of data has a word that other rows have too, such as its label
        suspect, rest = texts(odd), table[words].drop(table.index[odd])
        known = [cells.text(rest[k].drop_duplicates()) for k in words]
        seen = list(map(np.isin, suspect.T, known))
        odd = odd[~(np.stack(seen, axis=1) & ~is_number(suspect) & (suspect != "")).any(axis=1)]
    notes = ["{}, row {}, was left out for units or totals.".format(*at) for at in table.index[odd]]
    table = table.drop(table.index[odd]) if notes else table
    table.attrs["notes"] = notes[:1] + [f"So were {len(notes) - 1:,} more rows."] * (len(notes) > 1)
    return table
