"""MobileNetV2, in the layout of torchvision's."""

import functools
import math
from typing import Any

import jax
from flax import nnx

from afl_sim.models.networks import Shape, image_shape, images
from afl_sim.models.widths import units

# Each stage's expansion, channels, blocks and first stride.
_STAGES = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1)]
_STAGES += [(6, 160, 3, 2), (6, 320, 1, 1)]
_SMALL_SIDE = 64


class MobileNetV2(nnx.Module):
    """Sandler et al. 2018, with GroupNorm. Up to 64 pixels a side, its stem has stride 1.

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
        rows, columns, channels = image_shape(input_shape, smallest=1)
        stride, inputs, blocks = 1 + (max(rows, columns) > _SMALL_SIDE), units(32, width), []
        unit, hidden = functools.partial(_Unit, normalize, rngs), units(1280, width)
        self.stem = unit(channels, inputs, 3, stride)
        for expansion, outputs, count, first_stride in _STAGES:
            for stride in [first_stride, *[1] * (count - 1)]:
                blocks.append(_Inverted(inputs, units(outputs, width), expansion, stride, unit))
                inputs = units(outputs, width)
        self.blocks, self.last = nnx.List(blocks), unit(inputs, hidden, 1)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(hidden, num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu6(self.stem(images(x)))
        for block in self.blocks:
            x = block(x)
        return self.head(self.dropout(nnx.relu6(self.last(x)).mean(axis=(1, 2))))


class _Inverted(nnx.Module):
    def __init__(self, inputs: int, outputs: int, expansion: int, stride: int, unit: Any) -> None:
        wide, self.is_residual = inputs * expansion, stride == 1 and inputs == outputs
        self.expand = unit(inputs, wide, 1) if expansion > 1 else None
        self.depthwise = unit(wide, wide, 3, stride, groups=wide)
        self.project = unit(wide, outputs, 1)

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = nnx.relu6(self.expand(x)) if self.expand else x
        y = self.project(nnx.relu6(self.depthwise(wide)))
        return x + y if self.is_residual else y


class _Unit(nnx.Module):
    """A convolution, and GroupNorm with 32 groups or as many of those as the channels allow."""

    def __init__(
        self,
        normalize: bool,
        rngs: nnx.Rngs,
        inputs: int,
        outputs: int,
        size: int,
        stride: int = 1,
        groups: int = 1,
    ) -> None:
        self.conv = nnx.Conv(
            inputs,
            outputs,
            (size, size),
            stride,
            padding=size // 2,
            feature_group_count=groups,
            use_bias=False,
            kernel_init=nnx.initializers.he_normal(),
            rngs=rngs,
        )
        norm = nnx.GroupNorm(outputs, math.gcd(32, outputs), epsilon=1e-5, rngs=rngs)
        self.norm = norm if normalize else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x)) if self.norm else self.conv(x)
