"""How users' files are to be read."""

import codecs
import dataclasses
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from afl_sim.base import cells, errors, tables

Names = str | Sequence[str]  # of columns; in one string, separated by commas
TEST_FRACTION = errors.number(0, 0.99, above=True)
LENGTH = errors.whole(1, 100_000)
IMAGE_SIZE = errors.whole(1, 4096)
MISSING = errors.one_of(["mean", "drop"])
NAME = errors.Accepts("a name", lambda v: isinstance(v, str) and v.strip() != "")
NAME_OR_OFF = NAME | errors.Accepts("false", lambda v: v is False)
COLUMNS = errors.Accepts(
    "a column's name, or a list of names",
    lambda v: all(map(NAME.test, v if type(v) in (list, tuple) else [v])),
)


@dataclasses.dataclass(kw_only=True)
class Options:
    """The keyword arguments of `afl.data.read`."""

    label_column: Names | None = "label"
    client_column: str = "client"
    split_column: str = "split"
    group_column: Any = None
    time_column: Any = None
    text_column: str | None = None
    prompt_column: str | None = None
    ignore_columns: Names | None = None
    keep_columns: Names | None = None
    column_names: Names | None = None
    encoding: str = "utf-8"
    test_fraction: float = 0.2
    keep_classes: bool = True
    unseen_classes: bool = False
    sheet: str | int | None = None
    missing: str | None = None
    reference: tables.Path | None = None
    window: int | None = None
    sequence_length: int | None = None
    image_size: int | None = None
    prepare_image: Callable[[Any], np.ndarray] | None = None
    numeric_labels: Any = None
    seed: int = 0
    tokenize: Callable[[Sequence[str]], Sequence[Sequence[int]]] | None = None

    def __post_init__(self) -> None:
        TEST_FRACTION.check(test_fraction=self.test_fraction)
        (LENGTH | errors.NONE).check(window=self.window, sequence_length=self.sequence_length)
        (IMAGE_SIZE | errors.NONE).check(image_size=self.image_size)
        (MISSING | errors.NONE).check(missing=self.missing)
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
