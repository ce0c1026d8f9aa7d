"""Networks that give one answer for a whole text or window."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from afl_sim.models.networks import Shape

BYTE_IDS = 257
_BUCKETS, _NORM = 2**13, 5.0
_MULTIPLIER = 2654435761  # Knuth's, for hashing


class SummaryLSTM(nnx.Module):
    """An LSTM of 128. A window ends in its last state, and a text in each unit's largest value."""

    def __init__(self, input_shape: Shape, num_classes: int, rngs: nnx.Rngs) -> None:
        is_text = len(input_shape) == 1
        self.embed = nnx.Embed(BYTE_IDS, 32, rngs=rngs) if is_text else None
        self.rnn = nnx.RNN(nnx.OptimizedLSTMCell(32 if is_text else input_shape[1], 128, rngs=rngs))
        self.head = nnx.Linear(128, num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.embed is None:
            return self.head(self.rnn(x)[:, -1])
        # Embeddings start small, and a gate should feel them from the first step.
        return self.head(self.rnn(self.embed(x) * 32**0.5).max(axis=1))


class OnNgrams(nnx.Module):
    """Gives a network the runs of 1 to 5 bytes that a text has, hashed and in lower case."""

    def __init__(self, network: Any, input_shape: Shape, num_classes: int, rngs: nnx.Rngs) -> None:
        self.network = network((_BUCKETS,), num_classes, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        ids = jnp.where((x > ord("A")) & (x <= ord("Z") + 1), x + 32, x).astype(jnp.uint32)
        hashes, found = jnp.zeros_like(ids), jnp.zeros((len(x), _BUCKETS))
        for back in range(5):
            earlier = jnp.pad(ids, [(0, 0), (back, 0)])[:, : ids.shape[1]]
            hashes = (hashes + earlier) * jnp.uint32(_MULTIPLIER)
            found = found.at[jnp.arange(len(x))[:, None], hashes >> 19].max(1.0 * (earlier > 0))
        count = jnp.maximum(found.sum(axis=1, keepdims=True), 1)
        return self.network(found * _NORM / jnp.sqrt(count))
