"""What all pictures share: their figure, their legend, and the words on their axes."""

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FEW = 40  # clients that can each have a bar
_LABELS = {
    "time": "simulated time",
    "bytes": "bytes over all links",
    "grad_norm_sq": "squared gradient norm",
    "full_loss": "full training loss",
}
_OVER_CLIENTS = {
    "mean": "mean client {}",
    "weighted": "weighted mean client {}",
    "std": "deviation of client {}",
    "min": "least client {}",
}


def words(column: str) -> str:
    """A column's name for an axis or a caption."""
    name, _, kind = column.removeprefix("client_").rpartition("_")
    if column.startswith("client_") and name and kind in _OVER_CLIENTS:
        column = _OVER_CLIENTS[kind].format(name)
    return _LABELS.get(column, column.replace("_", " "))


def new_figure(
    panels: int, ax: Any, width: float = 4.5, height: float = 3.5
) -> tuple["Figure", Any]:
    import matplotlib
    from matplotlib.figure import Figure

    if ax is not None:
        given = list(np.ravel(ax))[:panels]
        return given[0].figure.figure, given

    class Shown(Figure):
        """Shows itself in a notebook without pyplot, which keeps global state."""

        def _repr_png_(self) -> bytes:
            self.savefig(buffer := io.BytesIO(), format="png")
            return buffer.getvalue()

        def savefig(self, *args: Any, **kwargs: Any) -> None:
            with matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):  # venues refuse 3
                super().savefig(*args, **kwargs)

    figure = Shown(figsize=(width * panels, height), dpi=110, layout="constrained")
    axes = figure.subplots(1, panels, squeeze=False)[0]
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def legend(owner: Any, handles: Sequence[Any], names: Sequence[str], **style: Any) -> None:
    """Of a figure or its axes. The names are users' text, so a `$` starts no formula."""
    for text in owner.legend(handles, names, frameon=False, **style).get_texts():
        text.set_parse_math(False)
