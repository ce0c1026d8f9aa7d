"""Pictures of a run. Each function returns a Matplotlib figure, which a notebook shows.

These arguments mean the same everywhere:

- `ax` draws into your own figure. A picture with several panels takes a list of axes, and draws its
  first panels into as many as you give.
- `against` is the horizontal axis: `time`, `arrivals`, `round`, `bytes`, `bytes_up` or
  `bytes_down`.
- `metric` is a column of the rows, such as `test_loss`.
- `statistics` is from `Schedule.statistics`, and `data` is a simulation's `data`.

Examples:
    >>> rows = [{"time": 1.0, "test_accuracy": 0.5}, {"time": 2.0, "test_accuracy": 0.8}]
    >>> learning_curves(rows).axes[0].get_xlabel()
    'simulated time'
"""

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from afl_sim.base import errors
from afl_sim.data import Data
from afl_sim.experiment.canvas import FEW, legend, new_figure, words
from afl_sim.experiment.diagrams import timeline, topology
from afl_sim.models import summaries
from afl_sim.timing import Statistics

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = [
    "arrivals",
    "comparison",
    "epsilons",
    "label_split",
    "learning_curves",
    "shares",
    "staleness",
    "timeline",
    "topology",
]

AXIS = errors.one_of(["time", "arrivals", "round", "bytes", "bytes_up", "bytes_down"])
BAND = errors.one_of(["range", "deviation", "quartiles"])
CENTER = errors.one_of(["mean", "median"])
YSCALE = errors.one_of(["linear", "log"]) | errors.NONE
_DASHES, MARKERS = ["-", "--", "-.", ":"], "os^vDPX"  # so that curves differ without colour too


def learning_curves(
    metrics: Any, against: str = "time", metric: str | None = None, *, ax: Any = None
) -> "Figure":
    """Accuracy, losses and any scores such as `auc`, or one `metric`, from a run's rows."""
    import pandas as pd

    AXIS.check(against=against)
    frame = with_axis(pd.DataFrame(metrics), against)
    (errors.one_of(frame.columns) | errors.NONE).check(metric=metric)
    accuracies = ["test_accuracy", "validation_accuracy"]
    losses = ["test_loss", "validation_loss", "train_loss"]
    scores = [[f"test_{name}", f"validation_{name}"] for name in summaries.NAMED]
    kinds = [[metric]] if metric else [accuracies, losses, *scores]
    panels = [names for kind in kinds if (names := [name for name in kind if name in frame])]
    figure, axes = new_figure(len(panels), ax)
    for axis, names in zip(axes, panels, strict=False):
        for name in names:
            style = {"alpha": 0.5, "zorder": 1} if name == "train_loss" else {}
            marker = "." if len(frame) < 30 else None
            axis.plot(frame[against], frame[name], marker=marker, label=words(name), **style)
        axis.set_xlabel(words(against))
        axis.set_ylabel(words(names[0]).split(" ", len(names) > 1)[-1], parse_math=False)
        if len(names) > 1:
            axis.legend(frameon=False)
    return figure


def label_split(data: Data, names: Sequence[str] | None = None, *, ax: Any = None) -> "Figure":
    """The classes that each client holds, with the clients' `names`. Many are sorted by class."""
    labels, count = data.train["y"], data.num_clients
    classes = int(labels.max()) + 1
    figure, (axis,) = new_figure(1, ax, width=8)
    if count <= FEW and classes <= 10:
        table = np.zeros((classes, count))
        np.add.at(table, (labels, data.clients), 1)
        for row, top in zip(table, table.cumsum(axis=0), strict=True):
            axis.bar(range(count), row, bottom=top - row)
        axis.set(xlabel="client", ylabel="training examples", xticks=range(count))
        if names:
            axis.set_xticklabels(names, rotation=30, ha="right", parse_math=False)
        shown = list(map(str, data.class_names or range(classes)))[:classes]
        legend(axis, axis.containers, shown, title="class", loc="upper left", bbox_to_anchor=(1, 1))
        return figure
    pairs, held = np.unique(data.clients * classes + labels.astype(np.int64), return_counts=True)
    # Ties are broken at random, or high classes would seem more common than low ones.
    by_size = np.argsort(held + np.random.default_rng(0).random(len(held)))
    main = np.zeros(count, int)
    main[pairs[by_size] // classes] = pairs[by_size] % classes
    places = np.argsort(np.argsort(main, kind="stable"))[data.clients]
    bins = min(classes, 400), min(count, 400)
    extent = [(-0.5, classes - 0.5), (-0.5, count - 0.5)]
    table, _, _ = np.histogram2d(labels, places, bins, extent, weights=1 / data.sizes[data.clients])
    image = axis.imshow(
        table / table.sum(axis=0),
        extent=(*extent[1], *extent[0]),
        origin="lower",
        aspect="auto",
        interpolation="nearest",
        cmap="Blues",
        vmin=0,
    )
    axis.set(xlabel="clients, by their main class", ylabel="class")
    figure.colorbar(image, ax=axis, label="share of a client's examples")
    return figure


def arrivals(statistics: Statistics, *, ax: Any = None) -> "Figure":
    """Who arrives when, from `Schedule.statistics`. Many clients are sorted by their share."""
    figure, (axis,) = new_figure(1, ax, width=8)
    count, time = len(statistics.share), statistics.time
    if count <= FEW and len(time) <= 5000:
        axis.plot(time, statistics.client, "|", markersize=min(12, 160 / count))
        axis.set(ylabel="client", yticks=range(0, count, 1 + count // 21))
    else:
        places = np.argsort(np.argsort(-statistics.share, kind="stable"))[statistics.client]
        bins, extent = (100, min(count, 100)), [(0, time.max(initial=1e-9)), (-0.5, count - 0.5)]
        *_, image = axis.hist2d(time, places, bins, range=extent, norm="log", rasterized=True)
        axis.set(ylabel="clients, busiest first")
        figure.colorbar(image, ax=axis, label="arrivals")
    axis.set(xlabel=words("time"))
    return figure


def staleness(statistics: Statistics, *, ax: Any = None) -> "Figure":
    """The distribution of staleness, and the number of versions that it keeps alive."""
    figure, (left, *rest) = new_figure(2, ax)
    values = statistics.staleness
    width = 1 + values.max(initial=0) // 60
    left.hist(values, np.arange(0, values.max(initial=0) + 2 * width, width) - 0.5, log=True)
    left.set(xlabel=f"staleness (mean {values.sum() / max(len(values), 1):.2f})", ylabel="arrivals")
    every = 1 + len(values) // 2000
    for right in rest:
        right.plot(statistics.time[::every], statistics.live_versions[::every], linewidth=1)
        right.set(xlabel=words("time"), ylabel="live versions", ylim=(0, None))
    return figure


def shares(statistics: Statistics, data: Data, *, ax: Any = None) -> "Figure":
    """Each client's share of the updates, beside its share of the examples."""
    figure, (axis,) = new_figure(1, ax, width=8)
    count, examples = data.num_clients, data.sizes / data.sizes.sum()
    if count <= FEW:
        axis.bar(np.arange(count) - 0.2, statistics.share, 0.4, label="updates")
        axis.bar(np.arange(count) + 0.2, examples, 0.4, label="training examples")
        axis.set(xlabel="client", ylabel="share", xticks=range(count))
    else:
        order = np.argsort(-statistics.share, kind="stable")
        for name, values in (("updates", statistics.share), ("training examples", examples)):
            axis.plot(np.append([0], values[order].cumsum()), label=name)
        axis.set(xlabel="clients, busiest first", ylabel="cumulative share")
    axis.legend(frameon=False)
    return figure


def epsilons(values: np.ndarray, statistics: Statistics, *, ax: Any = None) -> "Figure":
    """The `values` of `Simulation.client_epsilons`, against each client's rate of arrivals."""
    figure, (axis,) = new_figure(1, ax, width=6)
    rates = statistics.share * len(statistics.time) / statistics.time.max(initial=1e-300)
    axis.plot(rates, values, ".", alpha=0.6, rasterized=len(rates) > 5000, clip_on=False)
    axis.set(xlabel="a client's arrivals per unit of time", ylabel="its epsilon")
    axis.set(xlim=(0, None), ylim=(0, None))
    return figure


def comparison(
    groups: Mapping[str, Sequence[Any]],
    against: str = "time",
    metric: str = "test_accuracy",
    *,
    band: str = "range",
    center: str = "mean",
    yscale: str | None = None,
    ax: Any = None,
) -> "Figure":
    """A line for each name: the mean or median of its runs' metrics, in a band.

    A line is faint until all of its runs have a first row. A run that has ended counts with its
    last value, so the line ends at the centre of the final values.

    Args:
        groups: for each name, the metrics of its runs. A group is only named, and not drawn, if
            one of its runs lacks `metric`.
        band: the runs' `range`, their `quartiles`, or their sample `deviation` on either side.
        center: `mean` or `median`.
        yscale: `linear` or `log`. By default it is linear, unless a curve has blown up.
    """
    import pandas as pd

    AXIS.check(against=against)
    BAND.check(band=band)
    CENTER.check(center=center)
    YSCALE.check(yscale=yscale)
    legend_lines = sum(1 + _wrapped(name).count("\n") for name in map(str, groups))
    figure, (axis,) = new_figure(1, ax, width=8, height=max(4.2, 0.23 * legend_lines))
    names, curves, drawn, ends, halfway = [], {}, {}, [], []
    for index, (name, runs) in enumerate(groups.items()):
        frames = [pd.DataFrame(run) for run in runs]
        lacking = sum(metric not in frame for frame in frames)
        gap = f"{lacking} of {len(frames)} had no {words(metric)}"
        names.append(f"{name}\n{gap}" if lacking else name)
        if frames and not lacking:
            curves[index] = [with_axis(frame, against) for frame in frames]
            drawn[index] = _over_runs(curves[index], against, metric, center, band)
            grid, mean, _ = drawn[index]
            ends.append(grid[-1])
            halfway += grid[abs(mean - mean[0]) > abs(mean[-1] - mean[0]) / 2][:1].tolist()
    # Or a sync run would push all async ones against the axis.
    is_log = any(xs and max(xs) > 10 * min(xs) > 0 for xs in (ends, halfway))
    lines, peaks, any_faint = [], [], False
    for index in range(len(groups)):
        frames = curves.get(index, [])
        if not frames:
            lines += axis.plot([], [], linestyle="none")
            continue
        if is_log:  # a line from 0 would show the first row's value all the way to the left edge
            frames = [f[f[against] > 0] if f[against].any() else f for f in frames]
            drawn[index] = _over_runs(frames, against, metric, center, band)
        grid, mean, edges = drawn[index]
        color, dashes = f"C{index}", _DASHES[index % len(_DASHES)]
        style = {"color": color, "linestyle": dashes, "linewidth": 1.3}
        begun = grid >= max(frame[against].iloc[0] for frame in frames)
        if not begun.all():
            axis.plot(grid, mean, alpha=0.35, **style)
            any_faint = True
        every = (0.15 * index / len(groups), 0.15) if begun.sum() > 1 else None
        style |= {"marker": MARKERS[index % len(MARKERS)], "markersize": 4, "markevery": every}
        lines += axis.plot(grid[begun], mean[begun], **style)
        axis.fill_between(grid, *edges, color=color, alpha=0.2, lw=0)
        peaks.append(mean[np.isfinite(mean)].max(initial=0))
    if any_faint:
        lines += axis.plot([], [], color="black", alpha=0.35, linewidth=1.3)
        names.append("faint: some runs have no row yet")
    if is_log:
        axis.set_xscale("log")
        axis.set_xlim(left=max(axis.get_xlim()[0], min(halfway, default=0) / 10))
    has_blown_up = peaks and max(peaks) > 1000 * min(peaks)
    if has_blown_up and all((line.get_ydata() > 0).all() for line in lines):
        yscale = yscale or "log"  # or a loss that blew up would flatten the others
    axis.set_yscale(yscale or "linear")
    axis.set_xlabel(words(against))
    axis.set_ylabel(words(metric), parse_math=False)
    axis.grid(alpha=0.3)
    owner, place = (figure, "outside right upper") if ax is None else (axis, "best")
    legend(owner, lines, [_wrapped(str(name)) for name in names], loc=place, handlelength=3)
    return figure


def _wrapped(name: str) -> str:
    """Or a long name would push the curves out of the picture."""
    return "\n".join(textwrap.fill(line, 50, break_on_hyphens=False) for line in name.split("\n"))


def _over_runs(
    frames: Sequence[Any], against: str, metric: str, center: str, band: str
) -> tuple[np.ndarray, np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """Every place where a run has a row, and there the centre and band of those that have begun."""
    grid = np.unique(np.concatenate([frame[against] for frame in frames]))
    curves = np.array([np.interp(grid, f[against], f[metric].astype(float)) for f in frames])
    begun = np.array([grid >= frame[against].iloc[0] for frame in frames])
    mean = curves.mean(axis=0, where=begun)
    # Sorted, those that have not begun come last. A run that is NaN makes the centre NaN.
    ranked, count = np.sort(np.where(begun, curves, np.inf), axis=0), begun.sum(axis=0)

    def quantile(share: float) -> np.ndarray:
        place, columns = share * (count - 1), np.arange(len(grid))
        low, high = (ranked[rounded(place).astype(int), columns] for rounded in (np.floor, np.ceil))
        with np.errstate(invalid="ignore"):
            return np.where(np.isnan(mean), np.nan, low + place % 1 * (high - low))

    middle = mean if center == "mean" else quantile(0.5)
    if band != "deviation":
        share = 0.25 if band == "quartiles" else 0
        return grid, middle, (quantile(share), quantile(1 - share))
    squares = ((curves - mean) ** 2).sum(axis=0, where=begun)
    deviation = np.sqrt(squares / np.maximum(count - 1, 1))
    return grid, middle, (middle - deviation, middle + deviation)


def with_axis(frame: Any, against: str) -> Any:
    """Rows of metrics that have that column. `bytes` counts each message once."""
    if against.startswith("bytes") and "bytes_up" not in frame:
        raise errors.ArgumentError("against", f"is {against}, which needs a run with count_bytes.")
    if against != "bytes":
        return frame
    return frame.assign(bytes=frame.get("bytes_peers", frame.bytes_up + frame.bytes_down))
