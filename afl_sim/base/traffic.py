"""How many bytes a job sends and receives. Each compressor and client says what it changes."""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any

import jax

from afl_sim.base.records import Record, Tree, names_of


@dataclasses.dataclass(frozen=True)
class Traffic(Record):
    """One job's download and upload.

    Attributes:
        leaves: the number of values in each parameter, and their bytes, by its path.
        model_values: the number of values in the model, also those that a client keeps.
        values, value_bytes: how many values the update holds, and the size of each.
        index_bytes: what each needs besides in a sparse update, to say where it belongs.
        header_bytes: what the update needs once.
        shared_bytes: of what the aggregator shares with each job.
        is_guess: whether a function of unknown effect has been taken to send every value.
    """

    leaves: dict[str, tuple[int, int]]
    model_values: int
    values: int
    value_bytes: float
    index_bytes: int = 0
    header_bytes: int = 0
    shared_bytes: int = 0
    is_guess: bool = False

    @property
    def up(self) -> int:
        sent = self.values * (self.value_bytes + self.index_bytes)
        return math.ceil(sent - 1e-6) + self.header_bytes

    @property
    def down(self) -> int:
        return sum(size for _, size in self.leaves.values()) + self.shared_bytes

    def dense(self) -> "Traffic":
        """With every value sent as it is."""
        count, size = (sum(leaf[i] for leaf in self.leaves.values()) for i in (0, 1))
        each = size / max(count, 1)
        return self.replace(values=count, value_bytes=each, index_bytes=0, header_bytes=0)

    def without(self, names: Collection[str]) -> "Traffic":
        return self.replace(leaves={k: v for k, v in self.leaves.items() if k not in names}).dense()


Effect = Callable[[Traffic], Traffic]


def of_model(params: Tree, shared_bytes: int) -> Traffic:
    sizes = [(leaf.size, leaf.size * leaf.dtype.itemsize) for leaf in jax.tree.leaves(params)]
    leaves = dict(zip(names_of(params), sizes, strict=True))
    values = sum(count for count, _ in sizes)
    return Traffic(leaves, values, 0, 0, shared_bytes=shared_bytes).dense()


@dataclasses.dataclass(frozen=True)
class Compressor:
    """A transform whose effect on the traffic is known."""

    effect: Effect
    transform: Callable[[Tree, Any], Tree]

    def __call__(self, delta: Tree, arrival: Any) -> Tree:
        return self.transform(delta, arrival)


def unknown(traffic: Traffic) -> Traffic:
    return traffic.dense().replace(is_guess=True)


def effect_of(*transforms: Any) -> Effect:
    return in_turn(*(t.effect if isinstance(t, Compressor) else unknown for t in transforms))


def in_turn(*effects: Effect | None) -> Effect:
    def combined(traffic: Traffic) -> Traffic:
        for effect in filter(None, effects):
            traffic = effect(traffic)
        return traffic

    return combined
