"""CSV files as a DataFrame. pandas reads them, once it is told their header and their marks."""

import csv
import io
import itertools
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from afl_sim.base import cells, errors

_SEPARATORS, _SAMPLE_ROWS, _SAMPLE_CELLS = ",;\t|: ", 100, 2000
_GAPS = [case(mark) for mark in cells.MISSING for case in (str.lower, str.upper)] + ["NaN"]


class Request(NamedTuple):
    """Names in lower case. `text` stays text, or all for None, and `verbatim` keeps its spaces."""

    wanted: Collection[str]
    text: Collection[str] | None = None
    verbatim: bool = False
    column_names: Sequence[str] | None = None
    encoding: str = "utf-8"
    sheet: str | int | None = None


class _Layout(NamedTuple):
    separator: str
    names: tuple[str, ...]
    quoting: Any


def read(contents: Iterable[tuple[Any, bytes]], request: Request) -> Iterator[Any]:
    """Files of one layout are parsed as one, since a call of pandas costs time for each column."""
    parts = (_split_off(path, content, request) for path, content in contents)
    for (layout, _), group in itertools.groupby(parts, lambda part: part[0]):
        _, paths, firsts, bodies = zip(*group, strict=True)
        with errors.reading(paths[0] if len(paths) == 1 else paths[0].parent, "a table"):
            # pandas uses all cores for a plain file that it opens itself.
            is_plain = firsts == (2,) and paths[0].suffix.lower() in (".csv", ".tsv")
            is_plain &= request.encoding == "utf-8" and not request.verbatim
            body = b"".join([bodies[0][: 2**22]] if is_plain else bodies)  # or a sample of it
            frame = _parse(body, layout, request, paths[0], int(is_plain))
            counts = [bytes(raw).count(b"\n") for raw in bodies] if bodies[1:] else [len(frame)]
            yield frame.set_axis(cells.places(paths, firsts, counts))


def _split_off(path: Any, content: bytes, request: Request) -> tuple[Any, ...]:
    """What a file can be parsed together with, the file, its first row's number, and its rows."""
    content += b"" if content.endswith(b"\n") else b"\n"
    content = re.sub(rb"(?m)^ +$", b"", content) if request.verbatim else content
    stream = io.BytesIO(content)
    lines = [line[:100_000].decode(errors="replace") for line in itertools.islice(stream, 105)]
    separator, row, names = _find_header(path, lines, request)
    stream.seek(0)
    start = sum(map(len, itertools.islice(stream, row)))
    rows = content[start:].split(b"\n") if content.find(b'"', start) >= 0 else []
    quoting, odd = csv.QUOTE_MINIMAL, [line for line in rows if line.count(b'"') % 2]
    if any(re.search(f'(^|[{separator}])"'.encode(), line) for line in odd):
        # A line that is a whole row without its quotes does not go on in the next.
        widths = {line.count(separator.encode()) + 1 for line in rows if line.strip()}
        quoting = csv.QUOTE_NONE if widths == {len(names)} != {1} else quoting
    layout = _Layout(separator, tuple(names), quoting)
    return (layout, path if odd else None), path, row + 1, memoryview(content)[start:]


def _find_header(path: Any, lines: list[str], request: Request) -> tuple[str, int, list[str]]:
    """The first row with the most `wanted` names, so that a title may stand above it."""
    if not (first := next((line for line in lines if line.strip()), None)):
        raise errors.InputError(f"{path}: is empty.")
    if given := request.column_names:
        separator = min(_SEPARATORS, key=lambda s: abs(len(_cells(first, s)) - len(given)))
        if len(row := _cells(first, separator)) != len(given):
            raise errors.InputError(f"{path}: data.column_names needs {len(row)} names.")
        return separator, 0, list(given)
    found = []
    for index, line in enumerate(lines[:_SAMPLE_ROWS]):
        if line != first and not any(name in cells.tidy(line).lower() for name in request.wanted):
            continue
        below = [later for later in lines[index + 1 :][:4] if later.strip()]
        for separator in sorted(_SEPARATORS, key=lambda s: (s in ": ", -line.count(s))):
            names = [cells.tidy(name).lower() for name in _cells(line, separator)]
            count = len(set(request.wanted).intersection(names))
            # A title has spaces too, but not as many as each of the rows below it.
            widths = (len(_cells(later, separator)) for later in below)
            if separator not in ": " or all(width - len(names) in (0, 1) for width in widths):
                found.append((count, separator, index + 1, names))
            if count == len(request.wanted) and found and found[-1][0] == count:
                return found[-1][1:]
    return max(found, key=lambda candidate: candidate[0])[1:]


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line.strip("\n ")], delimiter=separator, skipinitialspace=True))


def _parse(body: bytes, layout: _Layout, request: Request, path: Any, skipped: int) -> Any:
    import pandas as pd

    separator, names = layout.separator, list(layout.names)
    lines = itertools.islice(io.BytesIO(body), max(3, _SAMPLE_CELLS // len(names)))
    rows = [_cells(line[:100_000].decode(errors="replace"), separator) for line in lines]
    rows = [row for row in rows if any(row)]
    is_wider = all(len(row) == len(names) + 1 and row[-1] for row in rows)
    if is_wider and len({row[0] for row in rows}) == len(rows) > 1 and body.startswith(b'"'):
        names = ["", *names]  # R's write.table gives its row names no place in the header
    names += [""] * (max(map(len, [names, *rows])) + 1 - len(names))  # to notice longer rows
    is_text = [request.text is None or name in request.text for name in names]
    decimal = cells.decimal_mark(itertools.chain(*rows), separator)
    if separator == ";" and not decimal:
        numbers = [cell for row in rows for cell, txt in zip(row, is_text, strict=False) if not txt]
        cells.refuse_doubtful_points(numbers, path)
    padded = f'[{separator}] "[^{separator}\n"]'  # a quote that opens after a space

    def call(as_text: list[bool]) -> Any:
        return pd.read_csv(
            path if skipped else io.BytesIO(body),
            skiprows=skipped,
            sep=separator,
            names=range(len(names)),
            index_col=False,
            dtype={place: object for place, text in enumerate(as_text) if text},
            na_values={place: [""] if text else _GAPS for place, text in enumerate(as_text)},
            keep_default_na=False,
            decimal=decimal or ".",
            quoting=layout.quoting,
            skipinitialspace=not request.verbatim or bool(re.search(padded.encode(), body)),
            skip_blank_lines=False,
        )

    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        frame = call(is_text)
    if mixed := [k for k, kind in frame.dtypes.items() if kind == "O" and not is_text[k]]:
        frame[mixed] = call([True] * len(names))[mixed]
    frame.attrs["decimal"] = decimal
    return frame.set_axis(names, axis=1)
