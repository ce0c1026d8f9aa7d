"""The operators of layers: convolutions, pooling, norms, recurrence and randomness.

Those in `CHANNELS_LAST` take and give their first tensor with axis 1 moved to the end, as Flax has
it, so that a CPU's rewrites apply.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn import functional

from afl_sim.models import filler
from afl_sim.pytorch.operators import Operator

# What a check puts in place of each draw, here and in PyTorch.
FIXED = {"bernoulli": 1.0, "exponential": 0.5, "normal": 0.5, "uniform": 0.75}


@dataclasses.dataclass(frozen=True)
class Context:
    """Of one call. `real` marks the examples that are no filler, and a check has no `key`."""

    key: jax.Array | None
    real: Any
    batch_axis: int | None = None  # on which this BatchNorm's input has the examples
    _draws: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    def draw(self, kind: str, shape: Any, **options: Any) -> jax.Array:
        if self.key is None:
            return jnp.full(shape, FIXED[kind], jnp.float32)
        return getattr(jax.random, kind)(self._key(), shape=tuple(shape), **options).astype("f")

    def integers(self, low: int, high: int, shape: Any) -> jax.Array:
        if self.key is None:
            return jnp.full(shape, high - 1)
        return jax.random.randint(self._key(), tuple(shape), low, high)

    def permutation(self, count: int) -> jax.Array:
        fixed = jnp.arange(count)[::-1]
        return fixed if self.key is None else jax.random.permutation(self._key(), count)

    def _key(self) -> jax.Array:
        return jax.random.fold_in(jnp.asarray(self.key), next(self._draws))


def _each(values: Any, count: int) -> tuple[int, ...]:
    return tuple(np.broadcast_to(values, count).tolist())


def _convolution(x: Any, weight: Any, bias: Any, *settings: Any) -> jax.Array:
    stride, padding, dilation, is_transposed, extra, groups = settings
    count, ones = x.ndim - 2, (1,) * (x.ndim - 2)
    stride, padding, dilation, extra = (_each(s, count) for s in (stride, padding, dilation, extra))
    widths, spacing = [(pad, pad) for pad in padding], ones
    if is_transposed:
        grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(grouped.reshape(-1, *grouped.shape[2:]), tuple(range(2, x.ndim)))
        edges = np.multiply(dilation, np.subtract(weight.shape[2:], 1)) - padding
        widths = list(zip(edges.tolist(), (edges + extra).tolist(), strict=True))
        stride, spacing = ones, stride
    axes, kernel = "DHW"[-count:], weight.transpose(*range(2, x.ndim), 1, 0)
    layout = f"N{axes}C", f"{axes}IO", f"N{axes}C"
    y = jax.lax.conv_general_dilated(x, kernel, stride, widths, spacing, dilation, layout, groups)
    return y if bias is None else y + bias


def _windows(
    x: Any, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
) -> Any:
    """The arguments of `reduce_window`."""
    size, stride, padding, dilation = (
        _each(setting, x.ndim - 2) for setting in (size, stride or size, padding, dilation)
    )
    widths = []
    for n, k, s, p, d in zip(x.shape[1:-1], size, stride, padding, dilation, strict=True):
        spare = n + 2 * p - d * (k - 1) - 1
        # A further window has to begin inside the input.
        has_more = ceil and -(-spare // s) * s < n + p
        widths.append((p, p + (-spare % s) * has_more))
    return (1, *size, 1), (1, *stride, 1), ((0, 0), *widths, (0, 0)), None, (1, *dilation, 1)


def _max_pool(x: Any, *settings: Any) -> Any:
    return (jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, *_windows(x, *settings)),)


def places_of_maxima(x: Any, *settings: Any) -> jax.Array:
    """Of each window's first maximum, in the flattened map."""

    def better(a: Any, b: Any) -> Any:
        wins = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return jnp.where(wins, a[0], b[0]), jnp.where(wins, a[1], b[1])

    count, windows = math.prod(x.shape[1:-1]), _windows(x, *settings)
    places = jnp.broadcast_to(jnp.arange(count).reshape(*x.shape[1:-1], 1), x.shape)
    pairs = jax.lax.stop_gradient(x), places
    return jax.lax.reduce_window(pairs, (-jnp.inf, count), better, *windows)[1]


def _avg_pool(x: Any, size: Any, stride: Any = (), padding: Any = 0, *options: Any) -> jax.Array:
    ceil, counts_padding, divisor = options + (False, True, None)[len(options) :]
    window, strides, widths, *_ = _windows(x, size, stride, padding, 1, ceil)
    total = jax.lax.reduce_window(x, 0.0, jax.lax.add, window, strides, widths)
    if divisor or not np.any(widths):
        return total / (divisor or math.prod(window))
    ones = jnp.ones((1, *x.shape[1:-1], 1), x.dtype)
    if counts_padding:
        ones = jnp.pad(ones, [(low, low) for low, _ in widths], constant_values=1)
        widths = [(0, high - low) for low, high in widths]
    return total / jax.lax.reduce_window(ones, 0.0, jax.lax.add, window, strides, widths)


def _by_axis(x: Any, maps: list[Operator]) -> jax.Array:
    """Linear maps along each spatial axis, whose matrices PyTorch itself gives."""
    for axis, function in enumerate(maps, 1):
        matrix = function(torch.eye(x.shape[axis])[None])[0].numpy()
        x = jnp.moveaxis(jnp.tensordot(x, matrix, (axis, 0)), -1, axis)
    return x


def _adaptive_avg_pool(x: Any, sizes: list[int]) -> jax.Array:
    pool = functional.adaptive_avg_pool1d
    return _by_axis(x, [functools.partial(pool, output_size=size) for size in sizes])


def _adaptive_max_pool(x: Any, sizes: list[int]) -> Any:
    for axis, count in enumerate(sizes, 1):
        n = x.shape[axis]
        bounds = [(i * n // count, -(-(i + 1) * n // count)) for i in range(count)]
        parts = [jax.lax.slice_in_dim(x, *span, axis=axis) for span in bounds]
        best = [jnp.take_along_axis(p, p.argmax(axis, keepdims=True), axis) for p in parts]
        x = jnp.concatenate(best, axis)
    return (x,)


def _upsample(mode: str, x: Any, sizes: Any, *rest: Any) -> jax.Array:
    *corners, scales = rest
    options: dict[str, Any] = {"mode": mode, "align_corners": corners[0] if corners else None}
    resize = functools.partial(functional.interpolate, **options)
    name = "size" if sizes else "scale_factor"
    return _by_axis(x, [functools.partial(resize, **{name: size}) for size in sizes or scales])


def _scaled(x: Any, mean: Any, variance: Any, eps: float, weight: Any, bias: Any) -> jax.Array:
    factor = jax.lax.rsqrt(variance + eps)
    y = (x - mean) * (factor if weight is None else factor * weight)
    return y if bias is None else y + bias


def _batch_norm(context: Context, x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    """Of all of ATen's forms: with or without running statistics, and a flag for training."""
    *given, momentum, eps = rest
    trains = isinstance(given[-1], bool) and given.pop()
    if not trains:
        return _scaled(x, *given, eps, weight, bias), None, None, *given  # type: ignore[call-arg]
    axes, count = tuple(range(x.ndim - 1)), x.size // x.shape[-1]
    shares: Any = 1
    if (axis := context.batch_axis) is not None and x.shape[axis] % len(context.real) == 0:
        shares = filler.mask(context.real, x.shape, axis)
        count = count // x.shape[axis] * shares.sum()
    mean = (shares * x).sum(axes) / count
    variance = (shares * (x - mean) ** 2).sum(axes) / count
    found = mean, variance * count / jnp.maximum(count - 1, 1)
    later = [old + momentum * (new - old) for old, new in zip(given, found, strict=False)]
    return _scaled(x, mean, variance, eps, weight, bias), None, None, *jax.lax.stop_gradient(later)


def _group_norm(x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    *_, groups, eps = rest
    width = x.shape[-1] // groups

    def by_channel(values: Any) -> jax.Array:
        means = values.mean(tuple(range(1, x.ndim - 1))).reshape(len(x), groups, width).mean(-1)
        return jnp.expand_dims(means.repeat(width, -1), range(1, x.ndim - 1))

    mean = by_channel(x)
    return (_scaled(x, mean, by_channel((x - mean) ** 2), eps, weight, bias),)


def _layer_norm(context: Context, x: Any, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    axes = tuple(range(-len(shape), 0))
    return (_scaled(x, x.mean(axes, keepdims=True), x.var(axes, keepdims=True), eps, weight, bias),)


def _dropout(context: Context, x: Any, rate: float, trains: bool) -> Any:
    if not (trains and rate):
        return (x,)
    return (x * context.draw("bernoulli", x.shape, p=1 - rate) * (rate < 1 and 1 / (1 - rate)),)


def _lstm_cell(inputs: Any, recurrent: Any, state: Any) -> Any:
    entry, forget, candidate, output = jnp.split(inputs + recurrent, 4, -1)
    cell = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(entry) * jnp.tanh(candidate)
    return [jax.nn.sigmoid(output) * jnp.tanh(cell), cell]


def _gru_cell(inputs: Any, recurrent: Any, state: Any) -> Any:
    new, old = jnp.split(inputs, 3, -1), jnp.split(recurrent, 3, -1)
    reset, keep = (jax.nn.sigmoid(new[gate] + old[gate]) for gate in range(2))
    return [keep * state[0] + (1 - keep) * jnp.tanh(new[2] + reset * old[2])]


def _recurrent(
    cell: Operator, context: Context, x: Any, first: Any, params: Any, *rest: Any
) -> Any:
    has_biases, layers, rate, trains, is_bidirectional, is_batch_first = rest
    x, first = x.swapaxes(0, 1) if is_batch_first else x, jax.tree.leaves(first)
    directions, lasts = 1 + is_bidirectional, list[Any]()
    each = len(params) // (layers * directions)

    def through(x: Any, place: int) -> jax.Array:
        entry, recurrent, *others = params[place * each : (place + 1) * each]
        biases, projections = others[:2] if has_biases else (0, 0), others[2 * has_biases :]

        def step(state: Any, inputs: Any) -> Any:
            state = cell(inputs, state[0] @ recurrent.T + biases[1], state)
            state[0] = state[0] @ projections[0].T if projections else state[0]
            return state, state[0]

        state, is_reversed = [part[place] for part in first], bool(place % directions)
        state, outputs = jax.lax.scan(step, state, x @ entry.T + biases[0], reverse=is_reversed)
        lasts.append(state)
        return outputs

    for layer in range(layers):
        (x,) = _dropout(context, x, rate, trains and layer > 0)
        x = jnp.concatenate([through(x, layer * directions + way) for way in range(directions)], -1)
    return x.swapaxes(0, 1) if is_batch_first else x, *map(jnp.stack, zip(*lasts, strict=True))


def _plain(function: Operator) -> Operator:
    return lambda context, *args: function(*args)


_OF_MAPS: dict[str, Any] = {
    "convolution": _convolution,
    "native_group_norm": _group_norm,
    **{f"max_pool{n}d_with_indices": _max_pool for n in (2, 3)},
    **{f"avg_pool{n}d": _avg_pool for n in (2, 3)},
    **{f"_adaptive_avg_pool{n}d": _adaptive_avg_pool for n in (2, 3)},
    **{f"adaptive_max_pool{n}d": _adaptive_max_pool for n in (2, 3)},
    "upsample_nearest2d": functools.partial(_upsample, "nearest"),
    "upsample_bilinear2d": functools.partial(_upsample, "linear"),
}
_BATCH_NORMS = [f"_native_batch_norm_legit{end}" for end in ("", "_functional", "_no_training")]
# The operators of all further tables take the context first.
CHANNELS_LAST: dict[str, Operator] = {name: _plain(function) for name, function in _OF_MAPS.items()}
CHANNELS_LAST |= dict.fromkeys(_BATCH_NORMS, _batch_norm)
RECURRENT: dict[str, Operator] = {
    "lstm": functools.partial(_recurrent, _lstm_cell),
    "gru": functools.partial(_recurrent, _gru_cell),
    "rnn_tanh": functools.partial(_recurrent, lambda new, old, _: [jnp.tanh(new + old)]),
    "rnn_relu": functools.partial(_recurrent, lambda new, old, _: [jax.nn.relu(new + old)]),
}


def _uniform(context: Context, x: Any, low: float = 0, high: float = 1, **_: Any) -> jax.Array:
    return low + (high - low) * context.draw("uniform", x.shape)


def _normal(context: Context, x: Any, mean: float = 0, std: float = 1, **_: Any) -> jax.Array:
    return mean + std * context.draw("normal", x.shape)


def _rrelu(
    context: Context, x: Any, _: Any, low: float = 1 / 8, high: float = 1 / 3, trains: bool = False
) -> Any:
    slopes = jnp.where(x > 0, 1, _uniform(context, x, low, high) if trains else (low + high) / 2)
    return x * slopes, slopes


DRAWS: dict[str, Operator] = {
    "exponential": lambda context, x, rate=1, **_: context.draw("exponential", x.shape) / rate,
    "normal_functional": _normal,
    "rrelu_with_noise_functional": _rrelu,
    "uniform": _uniform,
}
OTHERS: dict[str, Operator] = {
    **RECURRENT,
    **DRAWS,
    "native_dropout": _dropout,
    "native_layer_norm": _layer_norm,
    "bernoulli": lambda ctx, x, p=None: ctx.draw("bernoulli", x.shape, p=x if p is None else p),
    "rand": lambda context, shape, **_: context.draw("uniform", shape),
    "rand_like": lambda context, x, **_: context.draw("uniform", x.shape),
    "randint": lambda context, *bounds, **_: context.integers(*(0, *bounds)[-3:]),
    "randn": lambda context, shape, **_: context.draw("normal", shape),
    "randn_like": lambda context, x, **_: context.draw("normal", x.shape),
    "randperm": lambda context, count, **_: context.permutation(count),
}
