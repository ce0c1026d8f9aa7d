"""What a task takes from the training labels: their scale, and the weights of their classes."""

from typing import Any

import numpy as np

from afl_sim.base import errors
from afl_sim.data import Data, Dataset
from afl_sim.data.dataset import Notes
from afl_sim.experiment.settings import initial
from afl_sim.experiment.settings.config import Config
from afl_sim.experiment.settings.datasets import require_classes
from afl_sim.experiment.settings.inputs import holds_private_rows
from afl_sim.privacy.settings import NotPrivateError


def label_scale(config: Config, dataset: Dataset, notes: Notes) -> list[Any] | None:
    """The labels' means and deviations, or those that a model to go on from has learnt with."""
    model = config.model
    if model.initial is not None and not model.transfer:
        return initial.read_facts(model.initial).get("label_scale")
    y = _public_labels(config, dataset, "data.standardize_labels").astype(float)
    if model.ignore_label is not None or y.ndim > 2:
        y = y[y != model.ignore_label]
    y = y.reshape(len(y), -1)
    notes.add("The model learns standardised labels. Metrics and predictions are in their units.")
    return [y.mean(axis=0).tolist(), np.where(np.ptp(y, axis=0), y.std(axis=0), 1).tolist()]


def class_weight(config: Config, dataset: Dataset, notes: Notes) -> list[float] | None:
    if (given := config.model.class_weight) is None:
        return None
    require_classes(dataset, "model.class_weight")
    names = list(dataset.class_names or ())
    if given == "balanced":
        y = _public_labels(config, dataset, "model.class_weight").astype(int)
        counts = np.bincount(y[(y >= 0) & (y != config.model.ignore_label)], minlength=len(names))
        weights = np.where(counts, counts.sum() / np.count_nonzero(counts) / counts.clip(1), 1)
    else:
        by_name = {str(name): weight for name, weight in dict(given).items()}
        if odd := by_name.keys() - set(names):
            problem = f"names {min(odd)!r}, but the classes are {', '.join(names):.200}."
            raise errors.ArgumentError("model.class_weight", problem)
        weights = np.array([by_name.get(name, 1.0) for name in names])
    shown = ", ".join(f"{name} {weight:.3g}" for name, weight in zip(names, weights, strict=True))
    notes.add(f"In training, the classes have the weights {shown:.200}.")
    return list(map(float, weights))


def require_public_classes(config: Config, dataset: Dataset, data: Data) -> None:
    """The model's shape shows its classes, so none may be there for one who is hidden."""
    y, names = data.train["y"], dataset.class_names
    if not holds_private_rows(config) or y.dtype.kind == "f" or dataset.is_text:
        return
    telling = np.unique(np.concatenate([dataset.train["y"], dataset.test["y"]]))
    if not names or list(names) == list(map(str, range(len(names)))):  # only their number shows
        telling = telling[-1:] if not (config.model.outputs or config.model.task) else telling[:0]
    owners, who = data.clients, "client"
    if config.privacy.unit == "example":
        owners, who = np.arange(len(y)) if data.groups is None else data.groups, "single example"
    for label in np.setdiff1d(telling, dataset.reference["y"] if dataset.reference else []):
        if len(np.unique(owners[(y == label).reshape(len(y), -1).any(axis=1)])) < 2:
            name = names[label] if names else label
            reason = f"the model shows that a {who} has the label {name}"
            raise NotPrivateError("data.path", f"{reason}. Give rows with it as data.reference")


def _public_labels(config: Config, dataset: Dataset, setting: str) -> np.ndarray:
    if dataset.reference:
        return dataset.reference["y"]
    if holds_private_rows(config):
        reason = "it would be fitted to the clients' labels. Give public rows as data.reference"
        raise NotPrivateError(setting, reason)
    return dataset.train["y"]
