"""The sheet of a workbook that holds a table, as the CSV that it would be saved as."""

import datetime
from typing import Any

from afl_sim.base import cells, errors
from afl_sim.base.delimited import Request

_HEADER_ROWS = 100


def as_csv(path: Any, request: Request) -> bytes:
    import openpyxl
    import pandas as pd

    book = openpyxl.load_workbook(path, data_only=True, keep_links=False)
    sheet = _chosen(book, path, request)
    for merged in list(sheet.merged_cells.ranges):
        sheet.unmerge_cells(str(merged))
        for row in range(merged.min_row, merged.max_row + 1):
            sheet.cell(row, merged.min_col, merged.start_cell.value)
    frame = pd.read_excel(
        book, sheet.title, header=None, dtype=object, keep_default_na=False, engine="openpyxl"
    )
    frame = frame.map(
        lambda cell: cell.total_seconds() if isinstance(cell, datetime.timedelta) else str(cell)
    )
    return str(frame.to_csv(header=False, index=False)).encode()


def _chosen(book: Any, path: Any, request: Request) -> Any:
    """By its name or number, or else the visible one with the most of the wanted columns."""
    sheets = {sheet.title.strip().lower(): sheet for sheet in book.worksheets}
    if request.sheet is not None:
        sheets = {str(place): tab for place, tab in enumerate(book.worksheets, 1)} | sheets
        if (key := str(request.sheet).strip().lower()) not in sheets:
            problem = f"is {request.sheet!r}, but {path} has {', '.join(book.sheetnames):.200}."
            raise errors.ArgumentError("sheet", problem)
        return sheets[key]
    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    scores = [_score(sheet, request) for sheet in visible]
    best = [sheet for sheet, score in zip(visible, scores, strict=True) if score == max(scores)]
    if best[1:] and max(scores)[0]:
        names = " and ".join(repr(sheet.title) for sheet in best)
        raise errors.ArgumentError("sheet", f"must choose among {names:.200} of {path}.")
    return best[0]


def _score(sheet: Any, request: Request) -> tuple[int, bool]:
    """A list of the columns' meanings names the label too, but not in its first full row."""
    rows = sheet.iter_rows(max_row=min(sheet.max_row, _HEADER_ROWS), values_only=True)
    names = ({cells.tidy(str(cell)).lower() for cell in row if cell is not None} for row in rows)
    filled = list(filter(None, names))
    counts = [len(row.intersection(request.wanted)) for row in filled]
    most = max(counts, default=0)
    widest = max(map(len, filled), default=0)
    first = next((place for place, row in enumerate(filled) if 2 * len(row) > widest), None)
    return most, bool(most) and counts.index(most) == first
