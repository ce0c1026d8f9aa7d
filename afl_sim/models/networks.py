"""Small networks. None has BatchNorm, whose statistics suit skewed clients badly."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from afl_sim.base import errors
from afl_sim.models.widths import units

Shape = tuple[int, ...]


class LogisticRegression(nnx.Module):
    """Softmax regression, starting at zero.

    Every bundled network but `GPT2` takes these arguments, and is called on a batch of examples.

    Args:
        input_shape: of one example.
        num_classes: the number of outputs.
        rngs: for the initial weights, and for any dropout.

    Examples:
        >>> LogisticRegression((8, 8), 10, nnx.Rngs(0))(jnp.ones((5, 8, 8))).shape
        (5, 10)
    """

    def __init__(self, input_shape: Shape, num_classes: int, rngs: nnx.Rngs) -> None:
        self.weights = nnx.Param(jnp.zeros((num_classes, math.prod(input_shape))))
        self.bias = nnx.Param(jnp.zeros(num_classes))

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.inner(_flatten(x), self.weights[...]) + self.bias[...]


class MLP(nnx.Module):
    """Two hidden layers of 200: the 2NN of McMahan et al. 2017.

    Args:
        width: the share of each hidden layer's units that it has, rounded up.
    """

    def __init__(
        self, input_shape: Shape, num_classes: int, rngs: nnx.Rngs, *, width: float = 1.0
    ) -> None:
        hidden = units(200, width)
        self.first = nnx.Linear(math.prod(input_shape), hidden, rngs=rngs)
        self.second = nnx.Linear(hidden, hidden, rngs=rngs)
        self.head = nnx.Linear(hidden, num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(nnx.relu(self.second(nnx.relu(self.first(_flatten(x))))))


class CNN(nnx.Module):
    """3x3 convolutions of 32, 64 and 64 with GroupNorm and pooling; dense 64; dropout 0.25.

    Args:
        normalize: if false, the network has no GroupNorm.
        width: as in `MLP`.
    """

    def __init__(
        self,
        input_shape: Shape,
        num_classes: int,
        rngs: nnx.Rngs,
        normalize: bool = True,
        *,
        width: float = 1.0,
    ) -> None:
        rows, columns, channels = image_shape(input_shape, smallest=8)
        conv, hidden = NormedConv if normalize else _plain_conv, units(64, width)
        sizes = itertools.pairwise([channels, units(32, width), hidden, hidden])
        self.blocks = nnx.List([conv(a, b, 3, rngs) for a, b in sizes])
        self.dense = nnx.Linear((rows // 8) * (columns // 8) * hidden, hidden, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.head = nnx.Linear(hidden, num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = images(x)
        for block in self.blocks:
            x = max_pool(nnx.relu(block(x)))
        return self.head(self.dropout(nnx.relu(self.dense(_flatten(x)))))


class McMahanCNN(nnx.Module):
    """5x5 convolutions of 32 and 64, each pooled, and dense 512 (McMahan et al. 2017).

    Args:
        width: as in `MLP`.
    """

    def __init__(
        self, input_shape: Shape, num_classes: int, rngs: nnx.Rngs, *, width: float = 1.0
    ) -> None:
        rows, columns, channels = image_shape(input_shape, smallest=4)
        first, second, hidden = (units(count, width) for count in (32, 64, 512))
        self.first = nnx.Conv(channels, first, (5, 5), use_bias=False, rngs=rngs)
        self.second = nnx.Conv(first, second, (5, 5), use_bias=False, rngs=rngs)
        self.first_bias, self.second_bias = (nnx.Param(jnp.zeros(n)) for n in (first, second))
        self.dense = nnx.Linear((rows // 4) * (columns // 4) * second, hidden, rngs=rngs)
        self.head = nnx.Linear(hidden, num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = max_pool(nnx.relu(self.first(images(x)) + self.first_bias[...]))
        x = max_pool(nnx.relu(self.second(x) + self.second_bias[...]))
        return self.head(nnx.relu(self.dense(_flatten(x))))


class ResNet18(nnx.Module):
    """ResNet-18 (He et al. 2016) for small images: a 3x3 stem, and GroupNorm.

    Args:
        normalize: if false, the network has no GroupNorm.
        width: as in `MLP`.
    """

    def __init__(
        self,
        input_shape: Shape,
        num_classes: int,
        rngs: nnx.Rngs,
        normalize: bool = True,
        *,
        width: float = 1.0,
    ) -> None:
        conv = NormedConv if normalize else _plain_conv
        self.stem = conv(image_shape(input_shape, smallest=1)[2], units(64, width), 3, rngs)
        sizes = itertools.pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512])
        self.blocks = nnx.List(
            [_Residual(units(a, width), units(b, width), b // a, conv, rngs) for a, b in sizes]
        )
        self.head = nnx.Linear(units(512, width), num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu(self.stem(images(x)))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(axis=(1, 2)))


class LSTM(nnx.Module):
    """An embedding of 8 and two LSTMs of 256, with logits for each id (McMahan et al. 2017)."""

    def __init__(self, input_shape: Shape, num_classes: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(num_classes, 8, rngs=rngs)
        cells = (nnx.OptimizedLSTMCell(inputs, 256, rngs=rngs) for inputs in (8, 256))
        self.first, self.second = map(nnx.RNN, cells)
        self.head = nnx.Linear(256, num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        if x.ndim != 2 or not jnp.issubdtype(x.dtype, jnp.integer):
            raise errors.InputError("lstm needs sequences of ids, as data.text_column gives them.")
        return self.head(self.second(self.first(self.embed(x))))


class NormedConv(nnx.GroupNorm):
    """A convolution without bias, and then GroupNorm with two groups, or one if they are odd."""

    def __init__(
        self, inputs: int, outputs: int, size: int, rngs: nnx.Rngs, stride: int = 1
    ) -> None:
        groups = 2 - outputs % 2
        super().__init__(outputs, num_groups=groups, epsilon=1e-5, rngs=nnx.Rngs(0))  # no draw
        shape = (size, size, inputs, outputs)
        self.kernel = nnx.Param(nnx.initializers.lecun_normal()(rngs.params(), shape))
        self.strides, self.padding = (stride, stride), ((size // 2, size // 2),) * 2

    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        layout = ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(
            x, self.kernel[...], self.strides, self.padding, dimension_numbers=layout
        )
        return super().__call__(x, mask=mask)


def _plain_conv(inputs: int, outputs: int, size: int, rngs: nnx.Rngs, stride: int = 1) -> nnx.Conv:
    return nnx.Conv(
        inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs
    )


class _Residual(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, conv: Any, rngs: nnx.Rngs) -> None:
        self.first = conv(inputs, outputs, 3, rngs, stride)
        self.second = conv(outputs, outputs, 3, rngs)
        self.shortcut = conv(inputs, outputs, 1, rngs, stride) if stride > 1 else None

    def __call__(self, x: jax.Array) -> jax.Array:
        shortcut = x if self.shortcut is None else self.shortcut(x)
        return nnx.relu(shortcut + self.second(nnx.relu(self.first(x))))


def max_pool(x: jax.Array) -> jax.Array:
    """2x2 max pooling of a batch `x` of images with their channels last."""
    return nnx.max_pool(x, (2, 2), strides=(2, 2))


def image_shape(shape: Shape, smallest: int) -> Shape:
    if len(shape) not in (2, 3) or min(shape[:2]) < smallest:
        raise errors.InputError(
            f"This model needs images (height, width, channels) of at least {smallest}x{smallest} "
            f"pixels, but an example has the shape {shape}. Try model.name=mlp."
        )
    return (*shape, 1)[:3]


def images(x: jax.Array) -> jax.Array:
    return x[..., None] if x.ndim == 3 else x


def _flatten(x: jax.Array) -> jax.Array:
    return x.reshape(len(x), -1)
