"""`inputs.json`, which has all that prediction needs of the training data, and its use.

That is an `example`'s shapes, a table's `encoding`, the `scaling`, the `model`'s sizes, and the
clients' number and names.
"""

import functools
import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from flax import nnx

from afl_sim.base import cells, errors
from afl_sim.clients.preparing import prepare
from afl_sim.data import Data, preprocessing
from afl_sim.data.dataset import Dataset, Notes
from afl_sim.data.options import Options
from afl_sim.experiment.checkpointing import packing
from afl_sim.experiment.checkpointing.checkpoints import Checkpoint
from afl_sim.experiment.settings import datasets, initial, tasks
from afl_sim.experiment.settings.build import Built, make_algorithm
from afl_sim.experiment.settings.config import Config, resolved
from afl_sim.experiment.settings.sections import DataConfig
from afl_sim.experiment.storage import recipes
from afl_sim.models import summaries, weights
from afl_sim.models.predictor import Predictor
from afl_sim.simulation import predicting

if TYPE_CHECKING:
    import pandas as pd

Inputs = dict[str, Any]
_BATCH = 500


def describe(built: Built) -> Inputs:
    dataset, data, config = built.dataset, built.simulation.data, built.config
    encoding = dataset.encoding
    if encoding and config.privacy.clip is not None and config.data.reference is None:
        columns = [{k: v for k, v in col.items() if k != "means"} for col in encoding["columns"]]
        encoding = encoding | {"columns": columns}  # they would tell of the clients' rows
    return {
        "example": {key: [array.shape[1:], array.dtype.name] for key, array in data.test.items()},
        "encoding": encoding,
        "scaling": preprocessing.as_json(data.preprocess),
        "model": built.signature,
        "num_clients": config.num_clients,
        "client_names": dataset.client_names if config.data.partition == "natural" else None,
    }


class Trained:
    """A stored run's models, built without its data.

    Args:
        run: the `Run`.
        model: the server's parameters and statistics.
        checkpoint: holds the personal models that go with them, if any were kept.
    """

    def __init__(
        self, run: Any, config: Config, inputs: Inputs, model: Any, checkpoint: Checkpoint | None
    ) -> None:
        self._model = types.SimpleNamespace(params=model[0], stats=model[1], frozen=run.frozen)
        self._checkpoint = checkpoint
        if config._neighbours:
            config._neighbours.install()
        self._run, self._config, self._inputs = run, resolved(config), inputs
        example = {key: np.zeros((1, *shape), t) for key, (shape, t) in inputs["example"].items()}
        preprocess = preprocessing.from_json(inputs["scaling"])
        names = {"class_names": run.class_names, "feature_names": run.feature_names}
        data = Data(example, example, [0], preprocess=preprocess, **names)
        # Its check has passed in training.
        task = tasks.from_signature(config, inputs["model"]).replace(check=None)
        if run.frozen and config.model.initial is not None:
            task = initial.starting_from(task, config.model, Dataset(example, example), Notes())
        self._client = (method := make_algorithm(self._config)).client
        prepared = prepare(task, data, self._client, config.seed, method.models)
        self._training, self._initial, _ = prepared

    def predictor(self, client: Any) -> Predictor:
        return predicting.predictor(self._training, self._initial, self._model, self._kept(client))

    def arrays(self, client: Any) -> tuple[Any, Any]:
        return predicting.model(self._training, self._initial, self._model, self._kept(client))

    def torch_module(self, client: Any, scaled: bool, columns: Sequence[str] | None) -> Any:
        model = self.predictor(client).model
        if not (source := getattr(model, "source", None)):
            raise errors.InputError(
                f"{self._run.path} did not train a PyTorch module. Use predictor()."
            )
        module = source.restored(weights.by_name(model.params, model.stats))
        recipe = recipes.of(self._inputs)
        is_plain = recipe["deviation"] == recipe["label_deviation"] == 1
        is_plain &= not (recipe["label_mean"] or self._inputs["encoding"] or recipe["classes"])
        if not scaled or is_plain or source.takes_raw_inputs:
            return module
        from afl_sim.pytorch.scaled import Scaled

        encode = functools.partial(
            _examples, self._config.data, datasets.options(self._config), self._inputs["encoding"]
        )
        return Scaled(module, recipe, columns, encode)

    def _kept(self, client: Any) -> Any:
        if client is None:
            return predicting.require_shared_model(self._client)
        if self._checkpoint is None:
            raise errors.InputError("Personal models are kept for the last round only.")
        like = self._training.initial_kept(*self._initial)
        return packing.kept_by(self._place(client), *self._checkpoint[:2], like)

    def _place(self, client: Any) -> int:
        names = self._inputs["client_names"] or []
        if str(client) in names:
            return names.index(str(client))
        are_numbers = any(map(str.isdecimal, names))  # so an index would be taken for a name
        if are_numbers or not errors.whole(0, self._inputs["num_clients"] - 1).test(client):
            hint = errors.suggestion(client, names)
            raise errors.ArgumentError("client", f"must be one of the run's, not {client!r}.{hint}")
        return int(client)

    def predict(self, source: Any, client: Any) -> "pd.DataFrame":
        import pandas as pd

        options = datasets.options(self._config)
        table, x, rows = _encode(self._config.data, options, self._inputs["encoding"], source)
        column, owners = options.client_column, [client] * len(rows)
        is_personal = self._training.client.personal or self._training.client.keeps_stats
        if client is None and is_personal and column in table and self._inputs["client_names"]:
            owners = cells.names(table[column], required=True)[rows].tolist()
        parts = []
        for _, group in pd.Series(owners, dtype=object).groupby(np.array(list(map(repr, owners)))):
            outputs = _outputs(self.predictor(group.iloc[0]), x[group.index])
            parts.append(self._answers(outputs).set_axis(rows[group.index]))
        index = source.index if isinstance(source, pd.DataFrame) else range(len(table))
        return pd.concat(parts).reindex(range(len(table))).set_axis(index)

    def _answers(self, outputs: np.ndarray) -> "pd.DataFrame":
        import pandas as pd

        labels, classes = self._inputs["encoding"]["labels"], self._run.class_names
        loss, outputs = self._inputs["model"].get("loss"), outputs.reshape(len(outputs), -1)
        names = [f"prediction_{name}" for name in labels] if labels[1:] else ["prediction"]
        is_binary = loss == "binary_cross_entropy"
        if not is_binary and (not classes or (loss == "own" and outputs.shape[1] == 1)):
            if outputs.shape[1] != len(names):
                raise errors.InputError("The model has no output for each label. Use a predictor.")
            return pd.DataFrame(outputs, columns=names)
        if classes and max(2, outputs.shape[1]) < len(classes):
            raise errors.InputError("The model has no output for each class. Use a predictor.")
        outputs = outputs[:, : len(classes)] if classes else outputs
        shares = summaries.probabilities(outputs, several_labels=len(labels) > 1)
        if labels[1:]:
            answers, classes = pd.DataFrame((outputs > 0).astype(int), columns=names), labels
        else:
            classes = classes or ["0", "1"]
            answers = pd.DataFrame({"prediction": _as_typed(classes)[shares.argmax(axis=1)]})
        return answers.join(pd.DataFrame(shares, columns=[f"probability_{k}" for k in classes]))


def _encode(
    settings: DataConfig, options: Options, stored: Any, source: Any
) -> tuple[Any, np.ndarray, np.ndarray]:
    """The rows as a table, the examples, and each one's row."""
    from afl_sim.data.tabular import encoding, reading

    if not stored:
        raise errors.InputError(
            "Rows are for runs that learnt labels from a table. Give arrays to run.predictor()."
        )
    required = [column["name"] for column in stored["columns"]]
    required += filter(None, [stored["window"] and stored["time"]])
    if not (errors.PATH.test(source) or hasattr(source, "columns")):
        raise errors.ArgumentError("table", "must be a path or a pandas DataFrame.")
    table = reading.read_new(source, options, required, stored["labels"])
    table.attrs["decimal"] = table.attrs.get("decimal") or stored["decimal"]
    x, rows = encoding.encode(stored, table, options, True, Notes())
    if not len(rows):
        raise errors.InputError(f"No row has {stored['window']:,} labelled rows before it.")
    if settings.channel_axis is not None or settings.example_shape:
        x = x.reshape(-1, *(settings.example_shape or x.shape[1:]))
        x = np.moveaxis(x, settings.channel_axis or -1, -1)
    return table, x, rows


def _examples(*arguments: Any) -> np.ndarray:
    return _encode(*arguments)[1]


def _outputs(predictor: Predictor, x: np.ndarray) -> np.ndarray:
    size = min(_BATCH, len(x))
    batches = np.resize(np.arange(len(x)), (-(-len(x) // size), size))  # one shape serves all
    call = nnx.jit(Predictor.__call__)
    outputs = np.concatenate([np.asarray(call(predictor, x[batch])) for batch in batches])[: len(x)]
    if np.isnan(outputs).any():
        raise errors.InputError("The model gives NaN for some rows, and so predicts nothing.")
    return outputs


def _as_typed(classes: list[str]) -> np.ndarray:
    """Numbers and truth values as pandas reads them, so that they compare equal to the labels."""
    if all(name.removeprefix("-").isdecimal() for name in classes):
        return np.array(list(map(int, classes)))
    if {name.lower() for name in classes} == {"true", "false"}:
        return np.array([name.lower() == "true" for name in classes])
    return np.array(classes, object)
