"""The examples of each local step. They depend on the seed, the client and its job count alone."""

import math
from typing import NamedTuple

import numpy as np

from afl_sim.base.seeding import Stream
from afl_sim.core import Ids
from afl_sim.data.federated import Data, draw_epochs, draw_steps


class Draw(NamedTuple):
    """A sampler's `draw`. Two equal ones give the same batches, so a sweep's cells share them."""

    data: Data
    steps: int
    epochs: int | None
    batch_size: int

    def __call__(self, packed_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ids, size = Ids.of(packed_ids.T), self.batch_size
        if self.epochs is None and not ids.steps.any():
            counters = np.array([ids.seed, ids.sender, ids.job]).T
            words = Stream.BATCHES.rows_of_words(self.steps * size, counters)
            indices = self.data.drawn(ids.sender, words).reshape(len(words), -1, size)
            return indices, np.full(indices.shape[:2], size, np.int32)
        jobs = [self._one(Ids.of(row)) for row in packed_ids.tolist()]
        counts = np.zeros((len(jobs), max(len(counted) for _, counted in jobs)), np.int32)
        indices = np.zeros((*counts.shape, size), np.int32)
        for row, (drawn, counted) in enumerate(jobs):
            indices[row, : len(counted)], counts[row, : len(counted)] = drawn, counted
        return indices, counts

    def _one(self, ids: Ids) -> tuple[np.ndarray, np.ndarray]:
        def words(number: int) -> np.ndarray:
            return Stream.BATCHES.words(number, ids.seed, ids.sender, ids.job)

        examples, size = self.data.examples(ids.sender), self.batch_size
        if self.epochs is None:
            return draw_steps(examples, words, ids.steps or self.steps, size)
        epochs = math.ceil(ids.steps / math.ceil(len(examples) / size)) or self.epochs
        indices, counts = draw_epochs(examples, words, epochs, size)
        return indices[: ids.steps or None], counts[: ids.steps or None]
