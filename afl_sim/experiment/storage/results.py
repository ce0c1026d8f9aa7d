"""Stored runs, for reading."""

import functools
import json
import logging
import pathlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from afl_sim.base import errors, tables
from afl_sim.base.records import Tree
from afl_sim.clients import Client
from afl_sim.experiment.checkpointing import checkpoints, packing
from afl_sim.experiment.checkpointing.migrations import restored
from afl_sim.experiment.settings import methods
from afl_sim.experiment.settings.build import Built, assemble
from afl_sim.experiment.settings.config import Config
from afl_sim.experiment.settings.datasets import pretrained_source
from afl_sim.experiment.settings.sections import PrivacyConfig
from afl_sim.experiment.storage import migrations, prediction, recipes
from afl_sim.experiment.storage.description import digest_data, stored_config, with_earlier_defaults
from afl_sim.experiment.storage.folder import Folder
from afl_sim.models import gpt2, weights
from afl_sim.models.predictor import Predictor
from afl_sim.simulation import State, inspection, predicting

if TYPE_CHECKING:
    import pandas as pd

_log = logging.getLogger(__name__)
_OTHER_FORMATS = ".pt .pth .bin .ckpt .onnx .pkl .pickle .npz .h5 .keras .msgpack .tflite".split()  # noqa: SIM905
_SITES, _PARTS = 40, 20  # that a sweep can draw, and of each one's test examples for its interval


class Run:
    """A run folder. Opening one runs no code of the user's, and writes nothing.

    Attributes:
        path: the folder.
        config: an `afl.Config`, with `{"python": its name}` in place of each Python object.
        summary: the content of `summary.json`.
        class_names: what the data calls each label.
        feature_names: a table's features, in their order.
        frozen: a digest of each frozen parameter, by its path.
        noise_multiplier: that of a private run, also where it was found for a budget.
        earlier_defaults: the settings with which a run of an earlier release goes on as it began.
    """

    def __init__(self, path: tables.Path) -> None:
        self._folder = Folder(path)
        description = self._folder.description()
        if description is None:
            raise errors.InputError(f"{path} holds no run.")
        self.path, self._description = self._folder.path, description
        self.config = stored_config(description, to_resume=False)
        self.class_names = description.get("class_names")
        self.feature_names = description.get("feature_names")
        self.frozen: dict[str, str] = description.get("frozen", {})
        self.earlier_defaults: dict[str, Any] = description["earlier_defaults"]
        self.noise_multiplier: float | None = description.get("noise_multiplier")
        self.summary: dict[str, Any] = self._folder.summary() or {"status": "interrupted"}

    @functools.cached_property
    def metrics(self) -> "pd.DataFrame":
        """A row for each evaluated round."""
        import pandas as pd

        with errors.reading(self._folder.metrics, "rows of JSON"):
            # What follows the last newline is a row that is still being written.
            lines = self._folder.metrics.read_bytes().split(b"\n")[:-1]
            rows = [json.loads(line) for line in lines]
        return pd.DataFrame(rows, columns=None if rows else ["round", "arrivals", "time"])

    @property
    def params(self) -> Tree:
        """The last checkpoint's parameters, as NumPy arrays in dicts and lists."""
        return self._tree("params", best=False)

    @property
    def stats(self) -> Tree:
        """The untrained state, such as BatchNorm statistics, that goes with `params`."""
        return self._tree("stats", best=False)

    @property
    def best_params(self) -> Tree:
        """Those with the highest accuracy, or else the lowest loss, on the validation examples.

        Without validation examples it is None, as a choice by the test set would flatter. So it
        is in a private run, whose epsilon would not cover the choice.
        """
        return self._tree("params", best=True) if "best_round" in self.summary else None

    @property
    def best_stats(self) -> Tree:
        """The untrained state that goes with `best_params`."""
        return self._tree("stats", best=True) if "best_round" in self.summary else None

    def export(
        self,
        path: tables.Path,
        config: Config | None = None,
        *,
        best: bool = False,
        client: int | str | None = None,
        format: str = "safetensors",
    ) -> None:
        """Writes the parameters and statistics to `path`, with how to scale and encode inputs.

        Frozen parameters are not among them, so a run with LoRA exports its adapters.

        Args:
            config: as in `predictor`, and so are `best` and `client`. Only `client` needs it.
            format: `safetensors` writes one file. `peft` writes a folder that PEFT loads, for a run
                with `model.lora_rank`.
        """
        errors.one_of(["safetensors", "peft"]).check(format=format)
        path = pathlib.Path(path).expanduser()
        if path.suffix.lower() in _OTHER_FORMATS:
            raise errors.InputError(
                f"{path}: export writes .safetensors. For PyTorch's own formats, give "
                "run.torch_module() to torch.export."
            )
        if client is None:
            # The run's client, as far as it is known without the user's code.
            method = methods.find(self.config.algorithm.name, None)
            known = method(Client(keeps_stats=self.config.client.keeps_stats)).client
            predicting.require_shared_model(known)
            model = self._tree("params", best), self._tree("stats", best)
        else:
            model = self._trained(config, best).arrays(client)
        if format == "peft":
            return self._export_adapters(path, model, config, best, client)
        facts = {key: getattr(self, key) for key in ("class_names", "feature_names", "frozen")}
        try:
            facts["inputs"] = recipes.of(self._inputs(config))
        except errors.InputError as error:  # formats 1 and 2 need the data for it
            _log.warning("The export lacks the scaling of its inputs: %s", error)
        facts["label_scale"] = self._description.get("label_scale")
        if not (self.config.data.path or self.config.model.initial):  # a path is nobody's business
            facts |= {key: self._description[key] for key in ("seed", "num_clients")}
            facts["data"] = self._description["data"] | {"directory": None}
        metadata = {"afl_sim": json.dumps(facts)}
        weights.save(weights.by_name(*model), path, metadata)

    def _export_adapters(
        self, folder: pathlib.Path, model: Any, config: Config | None, best: bool, client: Any
    ) -> None:
        given = self.config.model
        if not given.lora_rank or given.trainable or given.initial:
            problem = (
                "is peft, which needs model.lora_rank without model.trainable or model.initial."
            )
            raise errors.ArgumentError("format", problem)
        if folder.is_file():
            raise errors.InputError(f"{folder} is a file, and PEFT's format needs a folder.")
        folder.mkdir(parents=True, exist_ok=True)
        if given.name == "transformers":
            from afl_sim.pytorch.hugging_face import save_adapters

            trained = self.torch_module(config, best=best, client=client)
            purpose = self._inputs(config)["model"]["purpose"]
            return save_adapters(trained, str(given.pretrained), purpose, folder)
        settings, arrays = gpt2.as_peft(weights.by_name(*model), str(pretrained_source(given)))
        (folder / "adapter_config.json").write_text(json.dumps(settings, indent=1))
        weights.save(arrays, folder / "adapter_model.safetensors", {"format": "pt"})

    def torch_module(
        self,
        config: Config | None = None,
        *,
        best: bool = False,
        client: int | str | None = None,
        scaled: bool = True,
        columns: Sequence[str] | None = None,
    ) -> Any:
        """A copy of the run's PyTorch module with its trained weights, set for evaluation.

        It takes inputs as the data has them, also as a DataFrame, and answers in the labels' units.

        Args:
            config: as in `predictor`, and so are `best` and `client`.
            scaled: False gives the bare module, which takes and gives what it did in training.
            columns: the features that a tensor of a table's rows holds, in their order.
        """
        return self._trained(config, best).torch_module(client, scaled, columns)

    def predictor(
        self, config: Config | None = None, *, best: bool = False, client: int | str | None = None
    ) -> Predictor:
        """The trained model as a Flax module, with the run's preprocessing and class names.

        It runs the run's config file, if that has Python objects. A run of 0.3.0 or earlier also
        reads its data again.

        Args:
            config: the run's, if its Python objects came from a program.
            best: takes the best evaluated model in place of the last.
            client: takes that client's personal model, by its name in the data or else its index.
        """
        return self._trained(config, best).predictor(client)

    def predict(
        self,
        table: Any,
        config: Config | None = None,
        *,
        best: bool = False,
        client: int | str | None = None,
    ) -> "pd.DataFrame":
        """A `prediction` for each new row and, for classes, a `probability_NAME` of each.

        Gaps and new categories get the means of the training rows, or of `data.reference`. Where
        clients have their own models, each row gets that of the client in its client column.

        Args:
            table: a path or a DataFrame with the training table's columns. It needs no labels.
            config: as in `predictor`, and so are `best` and `client`.
        """
        return self._trained(config, best).predict(table, client)

    def by_client(self, config: Config | None = None) -> "pd.DataFrame":
        """The last model's metrics on each client's test examples, indexed by the clients' names.

        A finished run whose data names up to 10,000 clients has them stored. Any other is built
        again with its data, and may need its `config` as `predictor` does.
        """
        import pandas as pd

        found = self._folder.read_json("clients.json")
        if not found or found["arrivals"] != self.summary.get("checkpoint"):
            built = self._rebuilt(config)
            state, _ = restored(*self._checkpoint[:2], built.simulation, built.simulation.init())
            found = by_client(built, state)
        frame = pd.DataFrame(found["columns"]).set_index("client")
        return frame.astype({name: float for name in frame if name != "examples"})

    def _completed(self, config: Config | None) -> Config:
        config = config or stored_config(self._description, to_resume=True)
        return with_earlier_defaults(config, self._description)

    def _trained(self, config: Config | None, best: bool) -> prediction.Trained:
        model = self._tree("params", best), self._tree("stats", best)
        last = None if best else self._checkpoint
        return prediction.Trained(self, self._completed(config), self._inputs(config), model, last)

    def _inputs(self, config: Config | None) -> prediction.Inputs:
        stored = self._folder.read_json("inputs.json")
        return migrations.inputs(stored) if stored else prediction.describe(self._rebuilt(config))

    def _rebuilt(self, config: Config | None) -> Built:
        config = self._completed(config)
        is_old = "label_scale" not in self._description
        if is_old and config.data.path and self._description["scaling"] == "standardized":
            config.privacy = PrivacyConfig()  # with which an earlier release did standardise
        built = assemble(config, noise=self.noise_multiplier)
        stored = self._checkpoint.record.get("data") or self._description["contents"]["data"]
        if stored != digest_data(built.simulation.data):
            raise errors.InputError(f"{self.path} was made with other content of data.")
        if built.scaling != self._description["scaling"]:
            raise errors.InputError(f"{self.path} was made with another scaling of its inputs.")
        return built

    @functools.cached_property
    def _checkpoint(self) -> checkpoints.Checkpoint:
        step = checkpoints.latest(self._folder.checkpoints)
        if step is None:
            raise errors.InputError(f"{self.path} has no checkpoint yet.")
        return checkpoints.load(step)

    def _tree(self, name: str, best: bool) -> Tree:
        arrays, record, _ = self._checkpoint
        if best and self.summary.get("best_round") != record["version"]:
            if not record["best_is_kept"]:
                raise errors.InputError(
                    f"{self.path} kept no best model, which takes data.validation_fraction and "
                    "checkpoint.keep_best, in a run without privacy."
                )
            name = f"best_{name}"
        return packing.plain_tree(arrays, record, name)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, status={self.summary['status']!r})"


def by_client(built: Built, state: State) -> dict[str, Any]:
    """The content of `clients.json`."""
    count = built.config.num_clients
    found, intervals = inspection.by_client(built.simulation, state, _SITES, _PARTS)
    is_named = built.config.data.partition == "natural" and built.dataset.client_names
    columns = {"client": list(is_named or range(count))}
    for name, values in sorted(found.items(), key=lambda item: item[0] != "examples"):
        blank = 0 if name == "examples" else None
        columns[name] = values.tolist() + [blank] * (count - len(values))
    jackknife = {
        columns["client"][client]: {name: [float(row[name]) for row in rows] for name in rows[0]}
        for client, rows in intervals.items()
    }
    data, rarer = built.simulation.data, {}
    if len(data.class_names or ()) == 2 and data.test["y"].ndim == 1:
        for client in intervals:
            labels = data.test["y"][np.flatnonzero(data.test_clients == client)]
            rarer[columns["client"][client]] = int(min(labels.sum(), len(labels) - labels.sum()))
    return {"arrivals": state.arrivals, "columns": columns, "jackknife": jackknife, "rarer": rarer}


def load_run(path: tables.Path) -> Run:
    """Opens the run folder at `path`, with its `config`, `metrics`, `summary` and `params`."""
    return Run(path)
