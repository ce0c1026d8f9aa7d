"""The leaderboard's tables and its picture, from a row of scores for each seed."""

import pandas as pd
from matplotlib.figure import Figure

from ranking.scenarios import ATTACKS, SHARED
from ranking.tuning import FAILED

PICTURED, BASELINES = "Skewed", ["fedavg = fednova", "fedbuff", "asgd"]


def shared(scores: pd.DataFrame) -> str:
    """In the order of the scenarios' mean. The last columns are of the one that is pictured."""
    scores = scores[scores.scenario.isin(list(SHARED))]
    cells = {"Mode": scores.groupby("method")["mode"].first()}
    cells |= {name: _accuracies(scores[scores.scenario == name]) for name in SHARED}
    cells |= _costs(scores[scores.scenario == PICTURED])
    return _markdown(cells, scores.groupby("method").accuracy.mean())


def defences(scores: pd.DataFrame) -> str:
    """In the order of each one's worst attack, with the strengths that the attacker chose."""
    scores = scores[scores.scenario == "Attacked"]
    attacked = scores.dropna(subset="attack")
    means = attacked.groupby(["method", "attack"]).accuracy.transform("mean")
    worst = attacked.loc[means.groupby(attacked.method).idxmin(), ["method", "attack"]]
    cells = {"Worst": _accuracies(attacked.merge(worst))}
    cells["Mode"] = scores.groupby("method")["mode"].first()
    cells["No attack"] = _accuracies(scores[scores.attack.isna()], bold=False)
    for name in ATTACKS:
        own = scores[scores.attack == name]
        strengths = own.groupby("method").strength.first().map(" at {:g}".format)
        cells[f"`{name}`"] = _accuracies(own, bold=False) + strengths.replace(" at nan", "")
    return _markdown(cells, means.groupby(attacked.method).min())


def personal(scores: pd.DataFrame) -> str:
    scores = scores[scores.scenario == "Personal"]
    cells = {"All clients": _accuracies(scores)}
    cells["The worst client"] = _accuracies(scores.assign(accuracy=scores.worst_client.fillna(0)))
    return _markdown(cells | _costs(scores), scores.groupby("method").accuracy.mean())


def _accuracies(scores: pd.DataFrame, bold: bool = True) -> pd.Series:
    """In percent, with their standard errors. A method with a diverged seed has none."""
    own = scores.groupby("method").accuracy
    mean, is_sound = 100 * own.mean(), own.min() > 0
    text = mean.map("{:.1f} ± ".format) + (100 * own.sem()).map("{:.1f}".format)
    text = text.mask(bold & (mean >= mean[is_sound].max() - 1), "**" + text + "**")
    return text.mask(~is_sound, "diverges").mask(mean < 100 * FAILED, "fails")


def _costs(scores: pd.DataFrame) -> dict[str, pd.Series]:
    own = scores.groupby("method")
    steps = own.tuned.first().str.extract(r"client\.steps=(\d+)")[0].fillna("1")
    steps = steps.mask(own.tuned.first().str.contains("client.epochs"), "epochs")
    return {"MB": own.megabytes.mean().map("{:,.0f}".format), "Steps": steps}


def _markdown(cells: dict[str, pd.Series], merits: pd.Series) -> str:
    rows = pd.DataFrame(cells)
    lines = [["Method", *rows.columns], ["---"] * (1 + len(cells))]
    lines += [[f"`{name}`", *rows.loc[name]] for name in merits.sort_values(ascending=False).index]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def unbeaten(points: pd.DataFrame) -> pd.DataFrame:
    """The methods that are more accurate than all which send less."""
    points = points.sort_values(["megabytes", "accuracy"], ascending=[True, False])
    return points[points.accuracy > points.accuracy.cummax().shift(fill_value=0)]


def picture(scores: pd.DataFrame, also_named: str | None = None) -> Figure:
    own = scores[scores.scenario == PICTURED].groupby("method")
    points = own[["accuracy", "megabytes"]].mean().assign(error=own.accuracy.sem())
    points = points[(own.accuracy.min() > 0) & (points.accuracy >= FAILED)]
    points[["accuracy", "error"]] *= 100
    best, figure = unbeaten(points), Figure(figsize=(8, 4.5), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.errorbar(points.megabytes, points.accuracy, points.error, fmt="o", color="0.7", ms=4)
    axes.errorbar(best.megabytes, best.accuracy, best.error, fmt="o-", drawstyle="steps-post")
    others = points[points.index.isin([*BASELINES, also_named]) & ~points.index.isin(best.index)]
    axes.plot(others.megabytes, others.accuracy, "o", color="C1", zorder=3)
    for named, color, offset, side in (
        (best, "C0", (-5, 4), "right"),
        (others, "C1", (6, 0), "left"),
    ):
        place = {"xytext": offset, "textcoords": "offset points", "ha": side, "color": color}
        for name, point in named.iterrows():
            axes.annotate(name, (point.megabytes, point.accuracy), parse_math=False, **place)
    axes.set(xscale="log", xlabel="MB sent in the same time", ylabel="Test accuracy, %")
    axes.set_xlim(points.megabytes.min() / 2, points.megabytes.max() * 1.5)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.25)
    return figure
