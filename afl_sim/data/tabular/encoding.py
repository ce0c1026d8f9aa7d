"""The transform from a table's columns to features. It is plain data, which a run stores."""

import io
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from afl_sim.base import cells, errors
from afl_sim.data import text
from afl_sim.data.dataset import Notes
from afl_sim.data.images import MIXED, Sizing, cache_key, is_grey, pixels
from afl_sim.data.options import Options

MAX_CATEGORIES = 100
GAP = "is a missing value. Set data.missing to mean or drop, or fill it in"
_DAY, _INFINITE = 86_400, ("inf", "-inf", "+inf", "infinity", "-infinity", "+infinity")
CYCLES = {"hour": _DAY, "weekday": 7 * _DAY, "season": 365.25 * _DAY}

# One column's `name`, `kind` and `features`, what its kind needs, and the features' `means`.
Column = dict[str, Any]


def fit(column: pd.Series, as_it_is: bool, floats: Any, notes: Notes) -> Column:
    """With `as_it_is`, numbers stay numbers and words are categories, whatever they look like."""
    name, kind = str(column.name), kind_of(column, as_it_is)
    spec: Column = {"name": name, "kind": kind, "features": [name]}
    if kind == "category":
        values = sorted({cell.lower() for cell in pd.unique(cells.text(column))} - {*cells.MISSING})
        if len(values) > min(MAX_CATEGORIES, max(10, len(column) // 2)):
            raise errors.InputError(
                f"{column.index[0][0]}: the column {name!r} holds {len(values):,} different texts, "
                f"such as {values[0]!r:.40}, in {len(column):,} rows. That is too many for a "
                "category: name it in data.ignore_columns, or as data.text_column. Numbers need "
                "to be without their units."
            )
        spec |= {"values": values, "features": [f"{name}_{value}" for value in values]}
    elif kind == "date":
        day_first = cells.is_day_first(column)
        times = cells.seconds(column, day_first)
        times = times[np.isfinite(times)]
        cycles = [k for k, n in CYCLES.items() if np.ptp(times) > n and np.ptp(times % n) > 0]
        waves = [f"{name}_{cycle}_{wave}" for cycle in cycles for wave in ("sin", "cos")]
        spec |= {"day_first": day_first, "origin": float(times.min()), "cycles": cycles}
        spec["features"] = [f"{name}_days", *waves]
    else:
        least, most = np.fmin.reduce(numbers := _numbers(column)), np.fmax.reduce(numbers)
        spread, size = most - least, max(abs(least), abs(most))
        if 0 < spread < size / (2**14 if size > 2**24 else 2**18):  # too little for 32 bits
            spec |= {"origin": float(least), "features": [f"{name}_offset"]}
        if column.dtype.kind == "O" and "," in (cell := cells.text(column.iloc[:1])[0]):
            notes.add(f"In {name!r}, {cell!r} was read as the number {numbers[0]:g}.")
    if spec["features"] != [name]:
        how = "one-hot" if kind == "category" else "numeric"
        notes.add(f"The column {name!r} became the {how} features {', '.join(spec['features'])}.")
    found = _convert(spec, column, floats)
    if not (known := ~np.isnan(found[0])).any():
        raise errors.InputError(
            f"{column.index[0][0]}: the column {name!r} has no value in any training row. Name it "
            "in data.ignore_columns."
        )
    return spec | {"means": [float(values[known].mean(dtype=float)) for values in found]}


def fit_whole(column: pd.Series, options: Options) -> Column:
    """For the one column that is the whole input: of texts, images or lists."""
    col: Column = {"name": column.name, "kind": "array", "features": []}
    if not options.text_column:
        side = isinstance(column.iloc[0], bytes | dict) and options.sizing
        if callable(side):
            return col | {"processor": cache_key(side)}
        return col | {"side": side} if side else col
    texts = cells.text(column)
    if not (longest := max(len(cell.encode(errors="replace")) for cell in texts)):
        cells.fail(column, 0, "is empty, and so is every other text")
    if options.tokenize:
        length = options.sequence_length or text.longest_in_tokens(texts, options.tokenize)
        return col | {"kind": "text", "length": length, "is_tokenized": True}
    return col | {"kind": "text", "length": options.sequence_length or min(longest, text.MAX_BYTES)}


def kind_of(column: pd.Series, as_it_is: bool = False) -> str:
    if column.dtype.kind in "biuf":
        sample = column.iloc[:100].dropna()
        if as_it_is or not len(sample) or not 19000101 <= sample.min() <= sample.max() <= 21001231:
            return "number"
        days = pd.to_datetime(cells.names(column.dropna()), format="%Y%m%d", errors="coerce")
        return "date" if days.notna().all() else "number"
    texts = cells.text(column.dropna().drop_duplicates().iloc[:1000])
    texts = texts[~cells.is_among(texts, cells.MISSING_NUMBER)]
    if not as_it_is and 2 * sum(bool(cells.DATE.search(cell)) for cell in texts) > len(texts):
        return "date"
    truths = cells.is_among(texts, ["true", "false"] if as_it_is else cells.TRUTH)
    texts = texts if as_it_is else cells.without_sign(texts)
    finite = np.any([np.isfinite(cells.to_numbers(texts, mark)) for mark in ".,"], axis=0)
    has_numbers = (finite | cells.is_among(texts, _INFINITE)).all() if as_it_is else finite.any()
    return "number" if truths.all() or has_numbers else "category"


def gaps(column: pd.Series) -> np.ndarray:
    if column.dtype.kind in "biuf":
        return ~np.isfinite(cells.numbers(column))
    if kind_of(column) == "category":
        return cells.is_among(cells.text(column), cells.MISSING)
    return cells.is_among(cells.text(column), [*cells.MISSING_NUMBER, *_INFINITE])


def encode(
    stored: dict[str, Any], table: pd.DataFrame, options: Options, fill: bool, notes: Notes
) -> tuple[np.ndarray, np.ndarray]:
    """The examples, and each one's row. In a series, a row needs a window of labelled rows."""
    x, size = transform(stored["columns"], table, options, fill, notes), stored["window"]
    if not size:
        return x, np.arange(len(x))
    keys = [cells.names(table[name]) for name in stored["series"] if name in table]
    series = pd.MultiIndex.from_arrays(keys or [np.zeros(len(x))]).factorize()[0]
    times = times_of(table[stored["time"]]) if stored["time"] else np.arange(len(x))
    problem = "comes twice in one series. Tell the series apart with data.client_column"
    if stored["time"]:
        cells.refuse(table[stored["time"]], pd.Index(series + 1j * times).duplicated(), problem)
    order = np.lexsort((pd.Series(times).groupby(series).ffill(), series))
    ends = size + np.flatnonzero(series[order[size:]] == series[order[: max(0, len(x) - size)]])
    ends = ends[np.argsort(order[ends])]
    errors.check_size("The windows of data.window", 2 * len(ends) * size * x[0].nbytes)
    earlier = order[ends[:, None] + np.arange(-size, 0)]
    known = ~np.any([gaps(table[name]) for name in stored["labels"]], axis=0)[earlier].any(axis=1)
    notes.add(f"An example is the {size:,} rows before its own, with their labels.")
    return x[earlier[known]], order[ends[known]]


def times_of(column: pd.Series) -> np.ndarray:
    if kind_of(column) == "date":
        return cells.seconds(column, cells.is_day_first(column))
    return cells.numbers(column)


def transform(
    columns: list[Column], table: pd.DataFrame, options: Options, fill: bool, notes: Notes
) -> np.ndarray:
    """A row of features for each row. A category that is new counts as a gap that is filled."""
    floats, first = options.floats, columns[0]
    if first["kind"] == "text":
        texts, length = cells.text(table[first["name"]]), first["length"]
        if first.get("is_tokenized"):
            return text.as_tokens(texts, length, options.tokenize, notes)
        return text.as_bytes(texts, length, notes)
    if first["kind"] == "array":
        side = options.prepare_image if "processor" in first else first.get("side")
        return as_array(table[first["name"]], floats, first.get("shape"), side)
    order = {name: place for place, name in enumerate(feature_names(columns))}
    errors.check_size(table.index[0][0], 8 * len(table) * len(order))
    x = np.empty((len(order), len(table)), floats)
    for spec in columns:
        found = _convert(spec, column := table[spec["name"]], floats)
        if (unknown := np.isnan(found[0])).any():
            if not fill or "means" not in spec:
                cells.refuse(column, unknown & (gaps(column) | ("means" not in spec)), GAP)
            pairs = zip(spec["means"], found, strict=True)
            found = [np.where(unknown, mean, values) for mean, values in pairs]
            what = f"missing values of {spec['name']!r}"
            if spec["kind"] == "category":
                texts = cells.text(column[unknown])
                for new in texts[~cells.is_among(texts, cells.MISSING)][:1]:
                    what = f"missing or new values of {spec['name']!r}, such as {new!r:.40},"
            notes.add(f"{unknown.sum():,} {what} became the mean.")
        for name, values in zip(spec["features"], found, strict=True):
            x[order[name]] = values
    return x.T


def feature_names(columns: list[Column]) -> list[str]:
    """In the order of their names (x2 before x10), whatever order the file has."""
    names = [name for spec in columns for name in spec["features"]]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise errors.InputError(f"Two columns both give the feature {twice!r}. Rename one.")
    return sorted(names, key=lambda name: (name.rstrip("0123456789"), len(name), name))


def _convert(spec: Column, column: pd.Series, floats: Any) -> list[np.ndarray]:
    """Each feature's values, with NaN for a gap."""
    if spec["kind"] == "category":
        texts = cells.names(column) if column.dtype.kind == "f" else cells.text(column)
        distinct, codes = cells.factorize(texts)
        spelled = np.array([cell.lower() for cell in distinct], object)
        unknown = np.where(np.isin(spelled, spec["values"]), 0, np.nan).astype(np.float32)
        return [((spelled == value) + unknown)[codes] for value in spec["values"]]
    if spec["kind"] == "date":
        times = cells.seconds(column, cells.is_day_first(column, spec["day_first"]))
        times = np.where(np.isfinite(times), times, np.nan)
        angles = [2 * np.pi * (times / CYCLES[cycle] % 1) for cycle in spec["cycles"]]
        waves = [wave(angle).round(6) for angle in angles for wave in (np.sin, np.cos)]
        return [(times - spec["origin"]) / _DAY, *waves][-len(spec["features"]) :]
    values = _numbers(column) - spec["origin"] if "origin" in spec else _numbers(column)
    cells.refuse(column, np.abs(values) > np.finfo(np.float32).max, "is a huge value")
    return [values.astype(floats) if column.dtype.kind in "biuf" else values]


def _numbers(column: pd.Series) -> np.ndarray:
    values = cells.numbers(column)
    if column.dtype.kind not in "biuf":
        distinct, codes = cells.factorize(cells.text(column))
        truths = np.array([cells.TRUTH.get(cell.lower(), np.nan) for cell in distinct])
        values = np.where(np.isnan(values), truths[codes], values)
        unread = np.isnan(values) & ~cells.is_among(distinct, cells.MISSING_NUMBER)[codes]
        more = f" and {unread.sum() - 1:,} more such cells" * int(unread.sum() > 1)
        problem = f"is not a number, unlike others in its column. Correct it{more} or, for a "
        cells.refuse(column, unread, problem + "category, name the column in data.keep_columns")
    return np.where(infinite, np.nan, values) if (infinite := np.isinf(values)).any() else values


def as_array(
    column: pd.Series, floats: Any, shape: list[int] | None = None, side: Sizing = None
) -> np.ndarray:
    """Of lists, or of images as Hugging Face stores them. One with colours makes all RGB."""
    if not isinstance(column.iloc[0], bytes | dict):
        with errors.reading(column.index[0][0], f"lists of one shape in {column.name!r}"):
            x = np.array([np.stack(row) if np.ndim(row[0]) else row for row in column])
        return x.astype(floats) if x.dtype == np.float64 else x
    mode, images = "RGB" if shape and shape[-1] == 3 else "L", None
    for row, ((file, number), cell) in enumerate(column.items()):
        with errors.reading(f"{file}, row {number}, column {column.name!r}", "an image"):
            if not (content := cell.get("bytes") if isinstance(cell, dict) else cell):
                raise ValueError("it has no bytes, and a path is not followed")
            image = Image.open(io.BytesIO(content))
            if not shape and not is_grey(image):
                return as_array(column, floats, [3], side)
            # Without a side they are taken as stored, which is what runs have digests of.
            array = pixels(ImageOps.exif_transpose(image) if side else image, mode, side)
            if images is None:
                errors.check_size(file, 2 * len(column) * array.size)
                images = np.empty((len(column), *array.shape), np.uint8)
            if array.shape != images.shape[1:]:
                shapes = f"its shape is {array.shape}, and others' {images.shape[1:]}"
                raise ValueError(f"{shapes}. {MIXED}")
            images[row] = array
    return np.asarray(images)
