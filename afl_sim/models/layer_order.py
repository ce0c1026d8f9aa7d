"""A model's layers in the order of their use, for methods that treat some of them differently."""

import dataclasses
from typing import Any

from afl_sim.base import tracing
from afl_sim.base.records import Record, Tree, names_of
from afl_sim.data.dataset import Batch
from afl_sim.models.task import Task, trace_loss


@dataclasses.dataclass(frozen=True)
class Layer(Record):
    """The parameters that share a parent.

    Attributes:
        name: that parent's path, such as `blocks/0/norm`.
        params: the parameters' own paths.
        is_batch_norm: whether a running `mean` and `var` belong to it.
    """

    name: str
    params: tuple[str, ...]
    is_batch_norm: bool


def find_layers(task: Task, model: tuple[Tree, Tree], batch: Batch) -> list[Layer]:
    """Layers that the loss never uses come first. `batch` is preprocessed."""
    names, used = names_of(model[0]), list[str]()

    def follow(equation: Any, inputs: list[str]) -> str:
        if equation.primitive.name == "convert_element_type":
            return inputs[0]
        used.extend(name for name in inputs if name)
        return ""

    jaxpr = trace_loss(task, model, batch)
    tracing.propagate(jaxpr, names + [""] * (len(jaxpr.in_avals) - len(names)), follow, "")
    stats = {name.removeprefix("batch_stats/") for name in names_of(model[1])}
    stats = {name.replace(".", "/").replace("running_", "") for name in stats}  # PyTorch's names
    groups: dict[str, list[str]] = {}
    for name in dict.fromkeys([*(name for name in names if name not in used), *used]):
        groups.setdefault(name.replace(".", "/").rpartition("/")[0], []).append(name)
    return [
        Layer(name, tuple(paths), {f"{name}/mean".lstrip("/"), f"{name}/var".lstrip("/")} <= stats)
        for name, paths in groups.items()
    ]
