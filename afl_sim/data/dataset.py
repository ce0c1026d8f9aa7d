"""Examples before they are dealt out to clients."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from afl_sim.base import cells, errors
from afl_sim.data import mapped

Batch = Mapping[str, Any]  # arrays that share their first axis

MAX_CLASSES = 100_000

_log = logging.getLogger(__name__)


class Subjects(NamedTuple):
    """Whom the training examples are about, such as patients, however the split went."""

    name: str  # of one, in words
    codes: np.ndarray  # a number for each example
    fitted: str | None  # as the dataset's, but for the choice of their column
    unnamed: int = 0  # examples without an id


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """A training set and a test set, each with features `x` and labels `y`.

    Attributes:
        train: the training arrays, by name.
        test: the test arrays, under the same names.
        clients: each training example's client, counted from 0, if the data names one.
        client_names: what the source calls those clients.
        class_names: what the source calls each label, or None if labels are not classes.
        feature_names: of the columns of `x`, if it comes from a table.
        notes: a sentence for each thing that was converted, filled in or left out.
        test_clients: each test example's client, or -1, if the data names any.
        is_text: whether `x` holds token ids, and `y` each one's next or -100 for padding.
        vocabulary: each id's character, if the tokens are characters.
        fitted: what was derived from the examples of all clients, which privacy does not allow.
        groups: a number for each training example. Those that share one must not be parted.
        times: of the training examples, if the latest are to be held out.
        encoding: how a table's rows became `x`, as plain data.
        reference: the examples of `data.reference`, encoded likewise.
        is_split_drawn: whether the files gave no test examples of their own.
        subjects: if several examples are about one patient, or come from one text.
        lots: from 0 to 1 for each training example, if the least are to be held out.
    """

    train: Batch
    test: Batch
    clients: np.ndarray | None = None
    client_names: Sequence[str] | None = None
    class_names: Sequence[str] | None = None
    feature_names: Sequence[str] | None = None
    notes: Sequence[str] = ()
    test_clients: np.ndarray | None = None
    is_text: bool = False
    vocabulary: Sequence[str] | None = None
    fitted: str | None = None
    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    encoding: dict[str, Any] | None = None
    reference: Batch | None = None
    is_split_drawn: bool = False
    subjects: Subjects | None = None
    lots: np.ndarray | None = None


@dataclasses.dataclass
class Notes:
    """Gathers the choices made for users, so that the plan and `config.json` can list them."""

    lines: list[str] = dataclasses.field(default_factory=list)

    def add(self, line: str) -> None:
        self.lines.append(line)

    def warn(self, line: str) -> None:
        """For a choice that may well be wrong."""
        self.add(line)
        _log.warning("%s", line)


@contextlib.contextmanager
def naming(source: object) -> Iterator[None]:
    """Puts the file's name before a complaint about its arrays."""
    try:
        yield
    except errors.ArgumentError:
        raise
    except errors.InputError as error:
        raise errors.InputError(f"{source}: {error}") from None


def check_splits(train: Batch, test: Batch) -> None:
    """Refuses arrays that are empty, not finite, or do not belong together."""
    for split, arrays in (("train", train), ("test", test)):
        if not isinstance(arrays, Mapping) or not arrays:
            raise errors.ArgumentError(split, "must be a dict of arrays, such as {'x': x, 'y': y}.")
        lengths = {f"{key}_{split}": np.shape(array)[:1] for key, array in arrays.items()}
        if len(set(lengths.values())) > 1 or {(), (0,)} & set(lengths.values()):
            shapes = ", ".join(f"{key}_{split} is {np.shape(a)}" for key, a in arrays.items())
            raise errors.InputError(f"need the same, non-zero number of examples, but {shapes}.")
        for key, array in arrays.items():
            if not isinstance(array, mapped.Mapped):  # which was checked when it was opened
                _check_values(f"{key}_{split}", np.asarray(array))
    shapes_of = [{key: np.shape(a)[1:] for key, a in arrays.items()} for arrays in (train, test)]
    if shapes_of[0] != shapes_of[1]:
        raise errors.InputError(
            "a training example has the shapes {}, but a test example {}.".format(*shapes_of)
        )


def _check_values(name: str, array: np.ndarray) -> None:
    if array.dtype.kind not in "biuf" or not array.size:
        raise errors.InputError(f"{name} must hold numbers, not {array.dtype} {array.shape}.")
    if (example := mapped.first_unusable(array)) is not None:
        raise errors.InputError(f"{name} has a NaN, infinite or huge value in example {example}.")


def from_arrays(
    x_train: np.ndarray,
    y_train: np.ndarray,
    x_test: np.ndarray,
    y_test: np.ndarray,
    client: np.ndarray | None = None,
    *,
    floats: Any = np.float32,
) -> Dataset:
    """Labels that are text, or whole numbers from 0, become classes; others stay as they are."""
    class_names = None
    if y_train.dtype.kind in "US" and y_train.ndim == y_test.ndim == 1:
        codes, class_names = encode(np.concatenate([y_train, y_test]))
        y_train, y_test = np.split(codes, [len(y_train)])
    train, test = {"x": x_train, "y": y_train}, {"x": x_test, "y": y_test}
    check_splits(train, test)
    if (x_train.dtype == np.uint8) != (x_test.dtype == np.uint8):
        raise errors.InputError(f"x_train is {x_train.dtype}, but x_test is {x_test.dtype}.")
    labels = np.concatenate([y_train, y_test])
    whole = (labels % 1 == 0).all() and labels.min() >= 0 and labels.max() < MAX_CLASSES
    if class_names is None and whole and labels.ndim == 1:
        class_names = [str(label) for label in range(int(labels.max()) + 1)]
    for arrays in (train, test):
        if class_names is not None:
            arrays["y"] = arrays["y"].astype(np.int32)
        if arrays["x"].ndim == 1:
            arrays["x"] = arrays["x"][:, None]
        if arrays["x"].dtype.kind == "f":
            wide = arrays["x"].dtype == np.float64
            arrays["x"] = arrays["x"].astype(floats if wide else np.float32, copy=False)
    if client is None:
        return Dataset(train, test, class_names=class_names)
    if client.shape != (len(x_train),) or (client != client).any():
        raise errors.InputError(f"client must name one for each of the {len(x_train)} in x_train.")
    return Dataset(train, test, *encode(client), class_names)


def encode(values: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Each value's rank among the distinct ones, and their names. Digits sort as numbers."""
    few, places = cells.factorize(values) if values.dtype == object else (values, slice(None))
    distinct, codes = np.unique(few, return_inverse=True)  # which sorts text slowly
    codes = codes[places]
    if distinct.dtype.kind == "f":
        return codes, [str(value).removesuffix(".0") for value in distinct.tolist()]
    texts = np.char.decode(distinct, "utf-8", "replace") if distinct.dtype.kind == "S" else distinct
    names = texts.astype(str).tolist()
    if distinct.dtype.kind in "OUS" and all(name.isdecimal() for name in names):
        order = sorted(range(len(names)), key=lambda index: int(names[index]))
        return np.argsort(order)[codes], [names[index] for index in order]
    return codes, names


def with_test_clients(dataset: Dataset, owners: np.ndarray, notes: Notes) -> Dataset:
    """`owners` names each test example's client, as the training examples' were named."""
    known = {name: place for place, name in enumerate(dataset.client_names or ())}
    codes, names = encode(owners)
    clients = np.array([known.get(name, -1) for name in names])[codes]
    if (clients < 0).all():
        return dataset
    if unknown := (clients < 0).sum():
        notes.add(f"{unknown:,} test examples have no client that trains, and count for none.")
    return dataclasses.replace(dataset, test_clients=clients)
