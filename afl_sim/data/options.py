"""How users' files are to be read."""

import codecs
import dataclasses
import re
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any

import jax
import numpy as np

from afl_sim.base import cells, errors
from afl_sim.base.declarations import EXAMPLES, FILE, Checked, Unused

Names = str | Sequence[str]  # of columns; in one string, separated by commas
LENGTH = errors.whole(1, 100_000)
NAME = errors.Accepts("a name", lambda v: isinstance(v, str) and v.strip() != "")
NAME_OR_OFF = NAME | errors.Accepts("false", lambda v: v is False)
COLUMNS = errors.Accepts(
    "a column's name, or a list of names",
    lambda v: all(map(NAME.test, v if type(v) in (list, tuple) else [v])),
)
OF_FILES, OF_TABLES = Unused("without data.path"), Unused("unless data.path is a table")


@dataclasses.dataclass(kw_only=True)
class Options(Checked):
    """The keyword arguments of `afl.data.read`.

    Attributes:
        reference: Public data like `data.path`, on which the encoding, the scaling and the class
            weights are fitted, as [privacy](privacy.md) needs.
        label_column: A table's column of labels, or several in a list or separated by commas. None,
            to predict a text's next tokens although it has labels.
        client_column: A table's column of client names.
        split_column: A table's column of `train`, `test` or `validation`.
        group_column: Rows that share its value stay on one side of [every
            split](data.md#the-split). By default, an identifier that repeats. False for none.
        time_column: Each client's latest rows are held out. By default, a column of dates that are
            in order. False for none.
        window: [A forecast](data.md#forecasts) from this many earlier rows.
        test_fraction: Held out of a table or a folder of images that gives no split.
        keep_classes: A random split leaves each client [two classes on either
            side](data.md#the-split) where it can.
        split_by_lot: Each row or group of a table [draws its side alone](privacy.md#each-example),
            in place of a shuffle. By default with `privacy.unit=example`.
        unseen_classes: Allows a given test set to have classes that no training example has.
        ignore_columns: A table's columns to leave out, in a list or separated by commas.
        keep_columns: [Columns that are features as they stand](data.md#columns), although they
            look like identifiers. `*` for all.
        column_names: For a file without a header.
        sheet: A workbook's, by its name or its number from 1. By default the visible one that has
            the label.
        encoding: Of a table's text, such as `cp1252` or `utf-16`.
        missing: For a table's [missing values](data.md#columns): `mean` fills them in, and `drop`
            leaves their rows out. None refuses them.
        image_size: [Images](data.md#your-own-files) in a folder or in Parquet are scaled and
            cropped to squares of this side. With `model.name=transformers`, by default the model's
            own.
        text_column: That column is the input: for [its label](data.md#labels) or, without one,
            for [its next tokens](models.md#text).
        prompt_column: Goes before the text, and [does not count in the
            loss](models.md#text).
        sequence_length: The predictions in each piece of a text, by default 80. With labels, the
            bytes or tokens that are kept of a text.
    """

    reference: Annotated[str | None, errors.PATH, FILE, OF_FILES] = None
    label_column: Annotated[Names | None, COLUMNS, EXAMPLES] = "label"
    client_column: Annotated[str, NAME] = "client"
    split_column: Annotated[str, NAME, EXAMPLES] = "split"
    group_column: Annotated[Any, NAME_OR_OFF, EXAMPLES, OF_TABLES] = None
    time_column: Annotated[Any, NAME_OR_OFF, EXAMPLES, OF_TABLES] = None
    window: Annotated[int | None, LENGTH, EXAMPLES, OF_TABLES] = None
    test_fraction: Annotated[float, errors.number(0, 0.99, above=True), EXAMPLES] = 0.2
    keep_classes: Annotated[bool, errors.BOOLEAN, EXAMPLES] = True
    split_by_lot: Annotated[bool | None, errors.BOOLEAN, EXAMPLES, OF_TABLES] = None
    unseen_classes: Annotated[bool, errors.BOOLEAN] = False
    ignore_columns: Annotated[Names | None, COLUMNS, OF_TABLES] = None
    keep_columns: Annotated[Names | None, COLUMNS, OF_TABLES] = None
    column_names: Annotated[Names | None, COLUMNS, OF_TABLES] = None
    sheet: Annotated[str | int | None, NAME | errors.COUNT, OF_TABLES] = None
    encoding: Annotated[str, NAME, OF_TABLES] = "utf-8"
    missing: Annotated[str | None, errors.one_of(["mean", "drop"]), EXAMPLES, OF_TABLES] = None
    image_size: Annotated[int | None, errors.whole(1, 4096), EXAMPLES, OF_FILES] = None
    text_column: Annotated[str | None, NAME, EXAMPLES, OF_FILES] = None
    prompt_column: Annotated[str | None, NAME, EXAMPLES, OF_FILES] = None
    sequence_length: Annotated[int | None, LENGTH, OF_FILES] = None
    prepare_image: Callable[[Any], np.ndarray] | None = None
    numeric_labels: Any = None
    seed: int = 0
    tokenize: Callable[[Sequence[str]], Sequence[Sequence[int]]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.text_column and not self.label_column:
            raise errors.ArgumentError("label_column", f"must be {COLUMNS.words}.")
        if self.prompt_column and not self.text_column:
            raise errors.ArgumentError("prompt_column", "needs data.text_column, the response.")
        try:
            self.encoding = codecs.lookup(self.encoding).name
        except LookupError:
            raise errors.ArgumentError("encoding", "must be one such as cp1252.") from None
        for role in ("client", "split", "group", "time", "text", "prompt"):
            if name := getattr(self, f"{role}_column"):
                setattr(self, f"{role}_column", cells.tidy(name).lower())
        self.floats = jax.dtypes.canonicalize_dtype(float)
        self.sizing = self.image_size or self.prepare_image


def column_names(given: Names | None, known: Collection[str] = ()) -> list[str]:
    """In lower case. One of the `known` names may have a comma, or repeat a name as `id (2)`."""
    if isinstance(given, str):
        given = [given] if cells.tidy(given).lower() in known else given.split(",")
    names = [cells.tidy(name).lower() for name in given or ()]
    twins = (col for col in known if re.sub(r" \(\d+\)$", "", col) in names and col not in names)
    return [*names, *twins] if all(name in known for name in names) else names
