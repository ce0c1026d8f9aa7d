"""How raw examples become a model's inputs, as plain data that needs no afl_sim."""

from collections.abc import Iterator
from typing import Any

from afl_sim.base import cells


def of(inputs: dict[str, Any]) -> dict[str, Any]:
    """From the content of `inputs.json`. scripts/exported.py shows what each entry means."""
    (shape, dtype), model, stored = inputs["example"]["x"], inputs["model"], inputs["encoding"]
    scaling = {"mean": 0, "deviation": 1, "padding": None}
    if isinstance(inputs["scaling"], dict):
        scaling = {key: inputs["scaling"][key] for key in scaling}
    elif inputs["scaling"] and dtype == "uint8":
        scaling["deviation"] = 255
    mean, deviation = model.get("label_scale") or (0, 1)
    return {
        "shape": shape,
        "type": dtype,
        "has_channels": len(shape) > 2 or (len(shape) == 2 and bool(model.get("has_channels"))),
        "takes_ids": model.get("dtype") == "int32",
        "features": _features(stored["columns"]) if stored else [],
        "words": cells.TRUTH,
        "window": stored and stored["window"],
        **scaling,
        "label_mean": mean,
        "label_deviation": deviation,
        "classes": model.get("classes_among_outputs"),
    }


def _features(columns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    from afl_sim.data.tabular import encoding

    found = {}
    for place, column in enumerate(columns):
        fills = column.get("means") or [None] * len(column["features"])
        source = {"column": column["name"], "place": place}
        for name, fill, how in zip(column["features"], fills, _ways(column), strict=False):
            found[name] = {"name": name, **source, "fill": fill, **how}
    return [found[name] for name in encoding.feature_names(columns)]


def _ways(column: dict[str, Any]) -> Iterator[dict[str, Any]]:
    from afl_sim.data.tabular.encoding import CYCLES

    if column["kind"] == "category":
        for value in column["values"]:
            yield {"values": {other: int(other == value) for other in column["values"]}}
    elif column["kind"] == "date":
        ways = [{"origin": column["origin"]}]
        ways += [{"period": CYCLES[k], "wave": w} for k in column["cycles"] for w in ("sin", "cos")]
        for way in ways[-len(column["features"]) :]:
            yield way | {"day_first": bool(column["day_first"])}
    else:
        yield {"origin": column.get("origin", 0)}
