"""A small transformer for text, trained from scratch."""

import jax
import jax.numpy as jnp
from flax import nnx

from afl_sim.base import errors
from afl_sim.models.networks import Shape
from afl_sim.models.sequences import BYTE_IDS

_SMALL = nnx.initializers.normal(0.02)


class Transformer(nnx.Module):
    """A decoder with learnt positions and a norm before each part, which scores each next id.

    Args:
        input_shape: the length of a sequence of ids.
        num_classes: the number of ids.
        rngs: for the initial values.
        width: of the embeddings. Each block's hidden layer is four times as wide.
        depth: the number of blocks.
        heads: of attention.
        classifies: gives one of `num_classes` for a whole text of bytes, from the mean over its
            positions.
    """

    def __init__(
        self,
        input_shape: Shape,
        num_classes: int,
        rngs: nnx.Rngs,
        *,
        width: int = 64,
        depth: int = 2,
        heads: int = 4,
        classifies: bool = False,
    ) -> None:
        ids, self.classifies = BYTE_IDS if classifies else num_classes, classifies
        self.tokens = nnx.Embed(ids, width, embedding_init=_SMALL, rngs=rngs)
        self.positions = nnx.Param(_SMALL(rngs.params(), (input_shape[0], width)))
        self.blocks = nnx.List([_Block(width, heads, rngs) for _ in range(depth)])
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, num_classes, kernel_init=_SMALL, rngs=rngs)

    def __call__(self, ids: jax.Array) -> jax.Array:
        if ids.ndim != 2 or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise errors.InputError(
                "transformer needs sequences of ids, as data.text_column gives."
            )
        x = self.tokens(ids) + self.positions[: ids.shape[1]]
        for block in self.blocks:
            x = block(x)
        x = self.norm(x)
        if self.classifies:
            is_text = (ids > 0)[..., None]  # and no padding
            x = (x * is_text).sum(axis=1) / jnp.maximum(is_text.sum(axis=1), 1)
        return self.head(x)


class _Block(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        def linear(inputs: int, outputs: int) -> nnx.Linear:
            return nnx.Linear(inputs, outputs, kernel_init=_SMALL, rngs=rngs)

        self.heads = heads
        self.attention_norm, self.mlp_norm = (nnx.LayerNorm(width, rngs=rngs) for _ in range(2))
        self.attention_in, self.attention_out = linear(width, 3 * width), linear(width, width)
        self.mlp_in, self.mlp_out = linear(width, 4 * width), linear(4 * width, width)

    def __call__(self, x: jax.Array) -> jax.Array:
        mixed = self.attention_in(self.attention_norm(x))
        parts = (part.reshape(*x.shape[:2], self.heads, -1) for part in jnp.split(mixed, 3, -1))
        attended = jax.nn.dot_product_attention(*parts, is_causal=True)
        x = x + self.attention_out(attended.reshape(x.shape))
        return x + self.mlp_out(nnx.gelu(self.mlp_in(self.mlp_norm(x))))
