"""Training examples held by clients, and the drawing of batches from them."""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from numpy.typing import ArrayLike

from afl_sim.base import errors
from afl_sim.data import mapped
from afl_sim.data.dataset import Batch, check_splits
from afl_sim.data.holdouts import deal_test_examples

Words = Callable[[int], np.ndarray]  # that many random integers


class Data:
    """What the clients train on, and what the server evaluates on.

    Args:
        train: a dict of arrays that share their first axis. A batch has the same keys.
        test: the same, for evaluation.
        clients: each training example's client, from 0 to N - 1. No client may be empty.
        preprocess: a jittable `batch -> batch`, so that images can be stored as bytes.
        augment: a jittable `(batch, key) -> batch` for training, applied before `preprocess`.
        validation: further examples to evaluate on.
        validation_clients: the client of each of those.
        test_clients: each test example's client, or -1 for none. By default, the examples of a
            class are dealt out in proportion to the clients' training examples of that class.
        class_names: what a predictor calls each label.
        feature_names: by which a predictor takes the columns of a DataFrame.
        server: examples that the server holds, for a rule that tests updates against them.
        groups: a number for each training example's patient, or other owner. With
            [privacy for each example](privacy.md), the guarantee is then for each of those.

    Attributes:
        sizes: the number of examples of each client.
    """

    def __init__(
        self,
        train: Batch,
        test: Batch,
        clients: ArrayLike,
        *,
        preprocess: Callable[[Batch], Batch] | None = None,
        augment: Callable[[Batch, jax.Array], Batch] | None = None,
        validation: Batch | None = None,
        validation_clients: ArrayLike | None = None,
        test_clients: ArrayLike | None = None,
        class_names: Sequence[str] | None = None,
        feature_names: Sequence[str] | None = None,
        server: Batch | None = None,
        groups: ArrayLike | None = None,
    ) -> None:
        check_splits(train, test)
        if server is not None:
            check_splits(train, server)
        self.server = server and {key: array[:] for key, array in server.items()}  # in memory
        self.train = {key: mapped.contiguous(array) for key, array in train.items()}
        self.test = {key: mapped.contiguous(array) for key, array in test.items()}
        self.clients = np.asarray(clients)
        self.preprocess = preprocess or (lambda batch: batch)
        self.augment, self.class_names, self.feature_names = augment, class_names, feature_names
        examples = len(next(iter(self.train.values())))
        indices = self.clients.shape == (examples,) and self.clients.dtype.kind in "iu"
        if not indices or self.clients.min() < 0 or self.clients.max() >= examples:
            problem = f"must give each of the {examples:,} training examples a client from 0 on."
            raise errors.ArgumentError("clients", problem)
        self.sizes = np.bincount(self.clients)
        if not self.sizes.all():
            raise errors.ArgumentError("clients", f"gives client {self.sizes.argmin()} no example.")
        if groups is not None and np.shape(groups) != (examples,):
            problem = f"must have a value for each of the {examples:,} training examples."
            raise errors.ArgumentError("groups", problem)
        self.groups = None if groups is None else np.unique(groups, return_inverse=True)[1]
        self._order = np.argsort(self.clients, kind="stable").astype(np.int32)
        self._ends = np.cumsum(self.sizes)
        self.validation: Batch | None = None
        self.validation_clients: np.ndarray | None = None
        if validation is not None:
            check_splits(train, validation)
            self.validation = {key: mapped.contiguous(array) for key, array in validation.items()}
            self.validation_clients = self._owners(validation, validation_clients, "validation")
        if test_clients is not None:
            self.test_clients = self._owners(test, test_clients, "test")

    @functools.cached_property
    def test_clients(self) -> np.ndarray:
        """Each test example's client, or -1."""
        labels = [np.zeros(len(next(iter(s.values()))), int) for s in (self.train, self.test)]
        if (y := self.train.get("y")) is not None and y.ndim == 1 and y.dtype.kind != "f":
            labels = [y, self.test["y"]]
        return deal_test_examples(self.clients, labels[0], labels[1])

    def _owners(self, examples: Batch, given: ArrayLike | None, name: str) -> np.ndarray:
        clients, count = np.asarray(given), len(next(iter(examples.values())))
        indices = clients.shape == (count,) and clients.dtype.kind in "iu"
        if not indices or clients.min() < -1 or not 0 <= clients.max() < self.num_clients:
            problem = f"must give each of the {count:,} {name} examples one of the clients."
            raise errors.ArgumentError(f"{name}_clients", problem)
        return clients.astype(np.int64)

    @property
    def num_clients(self) -> int:
        """N."""
        return len(self.sizes)

    @property
    def units(self) -> np.ndarray:
        """Each client's number of groups, or else of examples."""
        if self.groups is None:
            return self.sizes
        pairs = np.unique(self.groups * self.num_clients + self.clients)
        return np.bincount(pairs % self.num_clients)

    @property
    def by_client(self) -> tuple[np.ndarray, np.ndarray]:
        """The indices in `train`, client by client, and where each client's end."""
        return self._order, self._ends

    def drawn(self, clients: np.ndarray, words: np.ndarray) -> np.ndarray:
        """The examples that `draw_steps` draws with each row of `words`, from that row's client."""
        sizes = self.sizes[clients, None]
        return self._order[self._ends[clients, None] - sizes + words % sizes]

    def examples(self, client: int) -> np.ndarray:
        """The indices in `train` of the examples that `client` holds."""
        end = self._ends[client]
        return self._order[end - self.sizes[client] : end]


def draw_steps(
    examples: np.ndarray, words: Words, steps: int, batch_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """A row of indices for each step, drawn with replacement, and how many count: all."""
    indices = examples[words(steps * batch_size) % len(examples)].reshape(steps, batch_size)
    return indices, np.full(steps, batch_size, np.int32)


def draw_epochs(
    examples: np.ndarray, words: Words, epochs: int, batch_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """A row of indices for each step of shuffled passes, and how many in each row count.

    A pass's short last batch is filled with repeats of itself, so that one shape serves all.
    """
    steps = -(-len(examples) // batch_size)
    counts = np.full(steps, batch_size, np.int32)
    counts[-1] = len(examples) - (steps - 1) * batch_size
    places = np.arange(steps)[:, None] * batch_size + np.arange(batch_size) % counts[:, None]
    passes = examples[words(epochs * len(examples)).reshape(epochs, -1).argsort(kind="stable")]
    return passes[:, places].reshape(-1, batch_size), np.tile(counts, epochs)
