"""Which examples are for testing. Every reader asks here.

The files' own split comes first. Otherwise one is drawn that keeps groups and copies on one side,
and the latest examples last.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from afl_sim.base import errors
from afl_sim.data import holdouts
from afl_sim.data.dataset import Notes
from afl_sim.data.options import Options

TRAIN, TEST, VALIDATION = "train", "test", "validation"
WORDS = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["test", "testing"], TEST),
    **dict.fromkeys(["validation", "valid", "val", "dev"], VALIDATION),
}
_WORD = rf"(?i:({'|'.join(sorted(WORDS, key=len, reverse=True))})(?:[ _-]?(?:set|data))?)"
# A word ends at anything but a letter, and at a capital as in NETTrain or myTestRows.
_IN_NAME = re.compile(
    rf"(?:(?<![a-zA-Z])|(?=[A-Z][a-z])){_WORD}(?:(?![a-zA-Z])|(?<=[a-z])(?=[A-Z]))"
)
_GLUED = re.compile("(train|test)(?:ing)?", re.IGNORECASE)


def of_folder(name: str) -> str | None:
    """If its name ends in one, as Train, test_set and seg_train do."""
    match = re.fullmatch(f"(?:.*[-_ ])?{_WORD}", name)
    return WORDS[match[1].lower()] if match else None


def of_files(names: Sequence[str]) -> list[tuple[str | None, str]]:
    """The split that each name gives, and the rest of the name.

    `contest` is a client, unless a `contrain` stands beside it.
    """
    rests = [_GLUED.sub("|", name).lower() for name in names]
    glued = zip(rests, map(_GLUED.search, names), strict=True)
    pairs, found = {(rest, match[1].lower()) for rest, match in glued if match}, []
    for name, rest in zip(names, rests, strict=True):
        is_paired = {(rest, TRAIN), (rest, TEST)} <= pairs
        pattern = _GLUED if is_paired and not _IN_NAME.search(name) else _IN_NAME
        words = pattern.findall(name)
        found.append((WORDS[words[-1].lower()] if words else None, pattern.sub("", name)))
    return found


def as_given(splits: np.ndarray, what: str, notes: Notes) -> tuple[np.ndarray, np.ndarray | None]:
    """Which examples are used, and which of those are for testing, if any say so.

    Without test examples, those for validation serve.
    """
    used, count = np.ones(len(splits), bool), (splits == VALIDATION).sum()
    if count and (splits == TEST).any():
        notes.add(f"The {count:,} validation {what} were left out.")
        used = splits != VALIDATION
    elif count:
        notes.add(f"The validation {what} are the test set.")
    test = splits[used] != TRAIN
    return used, test if test.any() else None


class Ties(NamedTuple):
    """What a split has to respect, for each example."""

    clients: np.ndarray
    groups: np.ndarray | None = None  # of identifiers and of copies
    times: np.ndarray | None = None
    classes: np.ndarray | None = None
    time_column: str | None = None
    group_columns: Sequence[str] = ()
    subject_columns: Sequence[str] = ()  # the same, even if the split ignores them
    has_copies: bool = False

    @property
    def by_time(self) -> str:
        return f" by {self.time_column!r}" if self.time_column else ""


def test_examples(
    given: np.ndarray | None,
    ties: Ties,
    what: str,
    options: Options,
    notes: Notes,
    lots: np.ndarray | None = None,
) -> np.ndarray:
    """`what` are rows or images. With `lots`, those below the test fraction are held out."""
    if given is not None:
        test = given
    elif lots is None:
        test = _drawn(ties, what, options, notes)
    elif ties.times is None:
        test = lots < options.test_fraction
        notes.add(f"{test.sum():,} of {len(test):,} {what} were held out for testing, by lot.")
    else:
        raise errors.InputError(
            f"the test set would be the latest rows{ties.by_time}. But other rows decide "
            "which are the latest, which data.split_by_lot and privacy.unit=example do not allow. "
            "To test on later rows, add a column 'split' that says train before a date of your "
            "choice and test after it. To test on rows of all dates, set data.time_column=False."
        )
    groups = None if given is None else ties.groups
    if groups is not None and (shared := np.isin(groups[test], groups[~test]).sum()):
        notes.add(f"The data's own split stands, though it parts {shared:,} such {what}.")
    if test.all() or not test.any():
        raise errors.InputError(f"needs at least one train {what[:-1]} and one test {what[:-1]}.")
    return test


def _drawn(ties: Ties, what: str, options: Options, notes: Notes) -> np.ndarray:
    drawing = options.test_fraction, options.seed
    test = holdouts.split(ties.clients, *drawing, ties.groups, ties.times)
    if ties.groups is not None and not 0 < test.mean() < 0.5 + options.test_fraction / 2:
        problem = "gives groups that are too large to split. Name a column, or set it to False."
        raise errors.ArgumentError("group_column", problem)
    if options.keep_classes and ties.classes is not None and ties.times is None:
        test = holdouts.with_two_classes(test, ties.classes, ties.clients, ties.groups, *drawing)
    how = "as the latest" if ties.groups is None else "as the groups with the latest rows"
    how = "at random" if ties.times is None else how
    notes.add(
        f"{test.sum():,} of {len(test):,} {what} were held out for testing, {how}{ties.by_time}."
    )
    return test


def spans_the_times(ties: Ties, options: Options) -> bool:
    """Whether the groups with the latest rows would bring mostly rows that are not the latest."""
    drawing = options.test_fraction, options.seed
    whole = holdouts.split(ties.clients, *drawing, ties.groups, ties.times)
    latest = holdouts.split(ties.clients, *drawing, None, ties.times)
    return bool(2 * (whole & ~latest).sum() > whole.sum())
