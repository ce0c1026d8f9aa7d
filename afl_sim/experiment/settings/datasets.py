"""From a config to its examples, and to the clients that hold them."""

import dataclasses
import functools
from typing import Any

import numpy as np

from afl_sim import data
from afl_sim.base import errors
from afl_sim.base.declarations import AFTER_READING
from afl_sim.data import Data, Dataset, files, holdouts, layouts, text
from afl_sim.data.dataset import MAX_CLASSES, Notes
from afl_sim.data.options import Options
from afl_sim.experiment.settings.config import Config, values
from afl_sim.experiment.settings.inputs import choose_scaling, hidden_subjects, laid_out
from afl_sim.experiment.settings.reuse import Reuse
from afl_sim.experiment.settings.sections import ModelConfig
from afl_sim.models import hub, losses
from afl_sim.models.gpt2 import DEFAULT_GPT2
from afl_sim.models.modes import is_torch

DRAWN = ("quadratic", "synthetic")  # for the number of clients and the seed


def load(config: Config, notes: Notes, reuse: Reuse) -> Dataset:
    source, model = config.data, config.model
    fields = [f for f in dataclasses.fields(source) if AFTER_READING not in f.metadata["tags"]]
    inputs = [getattr(source, field.name) for field in fields]
    drawn = files.may_draw_split(source.path) if source.path else source.name in DRAWN
    inputs += [_seed(config), config.num_clients] if drawn else [None, None]
    inputs += model.loss, bool(model.task), model.ignore_label, pretrained_source(model)
    inputs += model.name, bool(model.module), is_torch(model.module), config.privacy.unit
    dataset = reuse.stage("data", inputs, functools.partial(_load, config), notes)
    if source.sequence_length is None and source.path is not None:
        usual = dataset.train["x"].shape[1] if source.prompt_column else text.PIECE_LENGTH
        source.sequence_length = text_column(dataset).get("length", usual)
    return dataset


def text_column(dataset: Dataset) -> dict[str, Any]:
    """Its encoding, if the input is a text with a label."""
    first = dataset.encoding["columns"][0] if dataset.encoding else {}
    return first if first.get("kind") == "text" else {}


def _load(config: Config, notes: Notes) -> Dataset:
    source, dataset = config.data, _read(config)
    if source.example_shape is not None:
        dataset = layouts.reshaped(dataset, source.example_shape)
    return laid_out(config, dataset, notes)


def pretrained_source(model: ModelConfig) -> str | None:
    if model.name not in ("gpt2", "transformers") or model.module or model.task:
        return None
    if model.name == "transformers" and not model.pretrained:
        raise errors.InputError(
            "model.name=transformers needs model.pretrained, a name or a folder."
        )
    return str(model.pretrained or DEFAULT_GPT2)


def options(config: Config) -> Options:
    return Options(**_arguments(config))


def _arguments(config: Config) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(Options))
    given = {name: getattr(config.data, name) for name in names if hasattr(config.data, name)}
    source = pretrained_source(config.model)
    if source and config.model.name == "transformers":
        from afl_sim.pytorch import processors

        given |= {"prepare_image": processors.Images(source), "tokenize": processors.Texts(source)}
    elif source:
        given["tokenize"] = hub.Tokenizer(source)
    if given["split_by_lot"] is None:
        given["split_by_lot"] = config.privacy.unit == "example"
    return given | {"seed": _seed(config)}


def _read(config: Config) -> Dataset:
    source, model = config.data, config.model
    if source.path is not None:
        loss = losses.as_named(model.loss, model.ignore_label)
        classifies = loss in (None, "cross_entropy") and not model.task
        # Two classes may be called anything, but several labels for an example are numbers.
        classifies |= loss == "binary_cross_entropy" and files.is_table(source.path)
        is_numeric = not classifies or model.ignore_label is not None
        return data.read(source.path, numeric_labels=is_numeric, **_arguments(config))
    if source.name in DRAWN:
        return getattr(data, source.name)(
            config.num_clients,
            source.synthetic_alpha,
            source.synthetic_beta,
            features=source.synthetic_features,
            examples_per_client=source.synthetic_examples,
            seed=_seed(config),
        )
    return data.load(source.name, directory=source.directory)


def deal_out(
    config: Config, dataset: Dataset, ids: np.ndarray, notes: Notes, reuse: Reuse
) -> tuple[Data, str]:
    """Also gives the kind of scaling. `ids` marks the columns that must stay as they are."""
    source = config.data
    by_labels = "iid" if dataset.class_names is None else "dirichlet"
    source.partition = source.partition or (by_labels if dataset.clients is None else "natural")
    if source.partition == "natural" and dataset.clients is not None:
        config.num_clients = int(dataset.clients.max()) + 1
    if source.augment is None:
        source.augment = source.path is None and source.name in ("cifar10", "cifar100")
    inputs = [*values(source), dataset, ids, _seed(config), config.num_clients]
    inputs += config.privacy.clip is None, config.privacy.unit
    inputs += (bool(config.model.module or config.model.task),)
    return reuse.stage("clients", inputs, functools.partial(_deal_out, config, dataset, ids), notes)


def _deal_out(config: Config, dataset: Dataset, ids: np.ndarray, notes: Notes) -> tuple[Data, str]:
    source, train, clients = config.data, dataset.train, _partition(config, dataset)
    more: dict[str, Any] = {"class_names": dataset.class_names or dataset.vocabulary}
    more["feature_names"] = dataset.feature_names
    if subjects := hidden_subjects(config, dataset):
        more["groups"] = subjects.codes
    if source.partition == "natural":
        more["test_clients"] = dataset.test_clients
    if source.validation_fraction:
        ties: dict[str, Any] = {"groups": dataset.groups, "times": dataset.times}
        held = data.hold_out(clients, source.validation_fraction, seed=_seed(config), **ties)
        held = held if dataset.lots is None else dataset.lots < source.validation_fraction
        if not held.any():
            raise errors.ArgumentError("validation_fraction", "is too small to hold out anything.")
        more["validation"] = {key: array[held] for key, array in train.items()}
        more["validation_clients"] = clients[held]
        train, clients = {key: array[~held] for key, array in train.items()}, clients[~held]
        more |= {"groups": more["groups"][~held]} if subjects else {}
        notes.add(f"{held.sum():,} training examples were held out for validation.")
    if count := source.server_examples:
        held = holdouts.for_server(clients, count, _seed(config))
        more["server"] = {key: array[held] for key, array in train.items()}
        train, clients = {key: array[~held] for key, array in train.items()}, clients[~held]
        more |= {"groups": more["groups"][~held]} if subjects else {}
        notes.add(f"{count:,} training examples were held out for the server.")
    x = train["x"]
    if source.augment and x.ndim not in (3, 4):
        raise errors.ArgumentError("augment", f"needs images, not the shape {x.shape[1:]}.")
    kind, preprocess = choose_scaling(config, dataset, x, ids, notes)
    augment = data.crop_flip if source.augment else None
    return Data(train, dataset.test, clients, preprocess=preprocess, augment=augment, **more), kind


def _partition(config: Config, dataset: Dataset) -> np.ndarray:
    source, count, seed, y = config.data, config.num_clients, _seed(config), dataset.train["y"]
    if source.partition in ("dirichlet", "dirichlet_equal", "shards"):
        require_classes(dataset, f"data.partition={source.partition}", "Use iid or skewed.")
    alpha, least = source.alpha, source.min_examples
    match source.partition:
        case "dirichlet":
            return data.dirichlet(y, count, alpha, seed=seed, min_examples=least)
        case "dirichlet_equal":
            return data.dirichlet_equal(y, count, alpha, seed=seed)
        case "iid":
            return data.iid(len(y), count, seed=seed)
        case "shards":
            return data.shards(y, count, source.shards_per_client, seed=seed)
        case "skewed":
            return data.skewed(len(y), count, alpha, seed=seed, min_examples=least)
    if dataset.clients is None:
        raise errors.ArgumentError("partition", "is natural, but the data has no client.")
    return dataset.clients


def require_classes(dataset: Dataset, what: str, advice: str = "") -> None:
    if dataset.class_names is None:
        raise errors.InputError(
            f"{what} needs one class for each example, as text or a whole number from 0 to "
            f"{MAX_CLASSES - 1:,}, and the data's labels are not that. {advice}"
        )


def _seed(config: Config) -> int:
    return config.seed if config.data.seed is None else config.data.seed
