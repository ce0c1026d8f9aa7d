"""A trained module inside the scaling that its run gave it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from afl_sim.base import cells, errors
from afl_sim.data.layouts import real_steps


class Scaled(torch.nn.Module):
    """Takes inputs as the data has them, and answers in the labels' units.

    Args:
        recipe: as an export has it.
        columns: the features that a tensor holds, in their order.
        encode: a table's rows as examples.

    Attributes:
        module: the trained module itself.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        recipe: Mapping[str, Any],
        columns: Sequence[str] | None,
        encode: Callable[[Any], np.ndarray],
    ) -> None:
        super().__init__()
        self.module, self._recipe, self._encode = module, recipe, encode
        self._is_moved = recipe["has_channels"]
        self._order = _order(recipe, columns)
        for name in ("mean", "deviation", "label_mean", "label_deviation"):
            self.register_buffer(name, torch.tensor(recipe[name], dtype=torch.float32))
        self.eval()

    def forward(self, x: Any, *args: Any, **further: Any) -> Any:
        recipe, place = self._recipe, self.get_buffer("mean").device
        x = torch.tensor(self._encode(x)) if hasattr(x, "columns") else self._as_the_data(x)
        scaled = (x.to(place, torch.float32) - self.mean) / self.deviation
        if recipe["padding"]:
            real = real_steps(x.detach().cpu().numpy(), recipe["padding"])
            scaled = scaled * torch.tensor(np.expand_dims(real, tuple(range(2, x.ndim)))).to(place)
        scaled = x.to(place, torch.int64) if recipe["takes_ids"] else scaled
        outputs = self.module(scaled.movedim(-1, 1) if self._is_moved else scaled, *args, **further)
        if not torch.is_tensor(outputs):
            return outputs
        flat = outputs.reshape(x.shape[0], -1) * self.label_deviation + self.label_mean
        if outputs.ndim > 1:
            return flat.reshape(outputs.shape)[:, : recipe["classes"]]
        return flat[:, 0]

    def _as_the_data(self, x: Any) -> torch.Tensor:
        x, shape = torch.as_tensor(x), tuple(self._recipe["shape"])
        if self._recipe["type"] == "uint8" and x.is_floating_point() and (x % 1).any():
            raise errors.InputError("The module takes bytes from 0 to 255, as the data has them.")
        if self._is_moved and x.shape[1:] == (shape[-1], *shape[:-1]):
            x = x.movedim(1, -1)
        x = x[..., None] if (*x.shape[1:], 1) == shape else x
        if x.shape[1:] != shape and not (self._recipe["takes_ids"] and x.ndim == 1 + len(shape)):
            raise errors.InputError(
                f"The module takes a batch of examples of the shape {shape}, and not "
                f"{tuple(x.shape)}. A table's rows may also come as a DataFrame."
            )
        if self._order is None:
            raise errors.InputError(
                "A tensor does not say which column is which, and the run's features are in "
                "another order than its file's. Give a DataFrame, or name the tensor's columns in "
                "torch_module(columns=...)."
            )
        return x[..., self._order]


def _order(recipe: Mapping[str, Any], columns: Sequence[str] | None) -> Any:
    """Where a tensor has each feature, or None if that is not known."""
    features = [feature["name"] for feature in recipe["features"]]
    if columns is None:
        places = [feature["place"] for feature in recipe["features"]]
        return slice(None) if places == sorted(places) else None
    given = [cells.tidy(str(name)).lower() for name in columns]
    if sorted(given) != sorted(features):
        raise errors.ArgumentError("columns", f"must name each of the features {features!r:.200}.")
    return list(map(given.index, features))
