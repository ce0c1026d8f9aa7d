"""Every setting, with its meaning, default and range. docs/config.md is written from these."""

import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, get_args

import numpy as np
import optax

from afl_sim import algorithms, models
from afl_sim.aggregators import Aggregator, attacks
from afl_sim.algorithms.low_communication import INNER_OPTIMIZER
from afl_sim.algorithms.protocol import UPLOAD_BYTES
from afl_sim.base import declarations, errors
from afl_sim.base.errors import (
    BOOLEAN,
    COUNT,
    DECAY,
    FRACTION,
    FUNCTION,
    NON_NEGATIVE,
    PATH,
    POSITIVE,
    SEED,
    Accepts,
    one_of,
)
from afl_sim.clients.client import OPTIMIZER
from afl_sim.data import files, holdouts, options, partitions
from afl_sim.drivers.options import PARALLEL_CLIENTS, PRECISION
from afl_sim.experiment.settings import extras, methods, optimizers
from afl_sim.experiment.settings.extras import Extra
from afl_sim.experiment.settings.methods import METHODS as _METHODS
from afl_sim.models.flax_tasks import IGNORED_LABEL, METRICS, TRAINABLE
from afl_sim.models.losses import LOSS, as_named
from afl_sim.models.task import Task
from afl_sim.privacy.settings import DELTA, EPSILON, NOISE
from afl_sim.timing import clocks, latency, policies, protocols, traces
from afl_sim.timing.delays import DELAYS

# A field that takes values of several types. config_flags reads `object` as "any literal".
if TYPE_CHECKING:
    Mixed = Any
else:
    Mixed = object

MODELS = {
    "logreg": models.LogisticRegression,
    "mlp": models.MLP,
    "cnn": models.CNN,
    "mcmahan_cnn": models.McMahanCNN,
    "resnet18": models.ResNet18,
    "mobilenet_v2": models.MobileNetV2,
    "lstm": models.LSTM,
    "transformer": models.Transformer,
    "gpt2": models.GPT2,
}
_BUFFER_SIZE = 5
VALIDATION_FRACTION = 0.2  # where something needs validation examples
_OF_OPTAX = ["sgd", "adam", "adamw", "adagrad", "amsgrad", "nadam", "rmsprop", "yogi"]
OPTIMIZERS = {name: getattr(optax, name) for name in _OF_OPTAX} | {"diloco_adamw": INNER_OPTIMIZER}
_ROUND_SIZE = errors.BUFFER | one_of(["all"])
_PER_CLIENT = PATH | Accepts(
    "a list with a number for each client",
    lambda v: isinstance(v, list | tuple | np.ndarray) and all(map(NON_NEGATIVE.test, v)),
)
_SHAPE = Accepts(
    "a shape such as (28, 28, 1)",
    lambda v: type(v) in (list, tuple) and v and all(map(COUNT.test, v)),
)
_CLASS_WEIGHT = one_of(["balanced"]) | Accepts(
    "a dict with a weight for each class name",
    lambda v: (
        isinstance(v, Mapping | list)
        and all(map(_is_weight, v.items() if isinstance(v, Mapping) else v))
    ),
)
_AGGREGATOR = Accepts(
    "an afl.aggregators.Aggregator, such as buffered(function)", lambda v: isinstance(v, Aggregator)
)


def _is_weight(pair: Any) -> bool:
    return isinstance(pair, list | tuple) and len(pair) == 2 and NON_NEGATIVE.test(pair[1])


def _setting(default: Any, accepts: Accepts, *, optional: bool = False) -> Any:
    if default is None or optional:
        accepts |= errors.NONE
    return dataclasses.field(default=default, metadata={"accepts": accepts})


class Section:
    __slots__ = ("_given",)  # the names that have been assigned to

    def __setattr__(self, name: str, value: object) -> None:
        names = self.__dataclass_fields__
        if name in names and hasattr(self, name):
            object.__setattr__(self, "_given", getattr(self, "_given", frozenset()) | {name})
        elif name not in names and name != "_given":
            section = type(self).__name__.removesuffix("Config").lower()
            path = f"{section}.{name}".lstrip(".")
            raise UnknownFieldError(f"There is no setting {path}.{errors.suggestion(name, names)}")
        object.__setattr__(self, name, value)

    if TYPE_CHECKING:  # for the fields that `_with_settings_of` adds

        def __getattr__(self, name: str) -> Any: ...


Group = TypeVar("Group", bound=Section)


def _with_settings_of(module: Any) -> Callable[[type[Group]], type[Group]]:
    """Gives a section a field for each setting that a function of that module declares."""

    def extend(section: type[Group]) -> type[Group]:
        for name, own in declarations.merged(declarations.by_name(module).values()).items():
            ranges = {setting.accepts.words: setting.accepts for setting in own}
            kinds = {kind for setting in own for kind in get_args(setting.kind) or [setting.kind]}
            kind, *others = kinds - {type(None)}
            section.__annotations__[name] = Mixed if others else kind | None
            setattr(section, name, _setting(None, functools.reduce(operator.or_, ranges.values())))
        return section

    return extend


class UnknownFieldError(errors.InputError, AttributeError):
    pass


@dataclasses.dataclass(slots=True, kw_only=True)
class DataConfig(Section):
    """The examples, and how they are dealt out to the clients.

    Attributes:
        name: `digits`, `synthetic`, `quadratic`, or a TFDS name.
        path: [Your own file or folder](data.md#your-own-files), in place of `data.name`.
        directory: Where TFDS keeps data; by default `$TFDS_DATA_DIR` or `~/tensorflow_datasets`.
        seed: Of the partition, the test split of a table or of images, and `synthetic`, in place of
            `seed`.
        partition: `dirichlet`, `dirichlet_equal`, `iid`, `shards`, `skewed` or `natural`. By
            default `natural` if the data names clients, otherwise `dirichlet` for classes and `iid`
            for other labels.
        alpha: Of `dirichlet`, `dirichlet_equal` and `skewed`; smaller is more uneven.
        min_examples: Of `dirichlet` and `skewed`, which are drawn again until every client has this
            many examples, before any are held out. The run is refused after 5,000 draws.
        shards_per_client: Of `shards`.
        standardize: Remove the training set's mean and deviation. If false, uint8 is scaled to [0,
            1] and the rest is used as given.
        augment: Crop and flip images in training. By default, for `cifar10` and `cifar100`.
        standardize_labels: The model learns [standardised labels](tables.md#labels). By default,
            for `mse` and `mae`.
        reference: Public data like `data.path`, on which the encoding, the scaling and the class
            weights are fitted, as [privacy](privacy.md) needs.
        label_column: A table's column of labels, or several in a list or separated by commas. None,
            to predict a text's next tokens although it has labels.
        client_column: A table's column of client names.
        split_column: A table's column of `train`, `test` or `validation`.
        group_column: Rows that share its value stay on one side of [every
            split](tables.md#the-split). By default, an identifier that repeats. False for none.
        time_column: Each client's latest rows are held out. By default, a column of dates that are
            in order. False for none.
        window: [A forecast](tables.md#forecasts) from this many earlier rows.
        test_fraction: Held out of a table or a folder of images that gives no split.
        keep_classes: A random split leaves each client [two classes on either
            side](tables.md#the-split) where it can.
        unseen_classes: Allows a given test set to have classes that no training example has.
        validation_fraction: Held out of each client's training examples, for
            [validation](measuring.md#validation).
        server_examples: This many training examples are held out for the server, as `zeno` needs.
        ignore_columns: A table's columns to leave out, in a list or separated by commas.
        keep_columns: [Columns that are features as they stand](tables.md#columns), although they
            look like identifiers. `*` for all.
        column_names: For a file without a header.
        sheet: A workbook's, by its name or its number from 1. By default the visible one that has
            the label.
        encoding: Of a table's text, such as `cp1252` or `utf-16`.
        missing: For a table's [missing values](tables.md#columns): `mean` fills them in, and `drop`
            leaves their rows out. None refuses them.
        channel_axis: The axis of `x` that holds channels, where axis 0 counts the examples. It is
            moved last, and each channel is standardised on its own.
        image_size: [Images](data.md#images) in a folder or in Parquet are scaled and cropped to
            squares of this side. With `model.name=transformers`, by default the model's own.
        example_shape: Reshapes each example, as with `(28, 28, 1)` for rows of 784 pixels.
        text_column: That column is the input: for [its label](tables.md#labels) or, without one,
            for [its next tokens](pretrained.md#text).
        prompt_column: Goes before the text, and [does not count in the
            loss](pretrained.md#prompts-and-responses).
        sequence_length: The predictions in each piece of a text, by default 80. With labels, the
            bytes or tokens that are kept of a text.
        synthetic_alpha: FedProx's alpha. For `quadratic`, how far the clients' optima lie apart.
        synthetic_beta: FedProx's beta: how far clients' features lie apart.
        synthetic_features: Their number.
        synthetic_examples: For each client. By default 50 + LogNormal(4, 2²), or 100 for
            `quadratic`.
    """

    name: str = _setting("digits", options.NAME)
    path: str | None = _setting(None, PATH)
    directory: str | None = _setting(None, PATH)
    seed: int | None = _setting(None, SEED)
    partition: str | None = _setting(
        None, one_of(["dirichlet", "dirichlet_equal", "iid", "shards", "skewed", "natural"])
    )
    alpha: float = _setting(0.5, partitions.ALPHA)
    min_examples: int = _setting(1, COUNT)
    shards_per_client: int = _setting(2, COUNT)
    standardize: bool = _setting(True, BOOLEAN)
    augment: bool | None = _setting(None, BOOLEAN)
    standardize_labels: bool | None = _setting(None, BOOLEAN)
    reference: str | None = _setting(None, PATH)
    label_column: Mixed = _setting("label", options.COLUMNS, optional=True)
    client_column: str = _setting("client", options.NAME)
    split_column: str = _setting("split", options.NAME)
    group_column: Mixed = _setting(None, options.NAME_OR_OFF)
    time_column: Mixed = _setting(None, options.NAME_OR_OFF)
    window: int | None = _setting(None, options.LENGTH)
    test_fraction: float = _setting(0.2, options.TEST_FRACTION)
    keep_classes: bool = _setting(True, BOOLEAN)
    unseen_classes: bool = _setting(False, BOOLEAN)
    validation_fraction: float = _setting(0.0, holdouts.VALIDATION_FRACTION)
    server_examples: int | None = _setting(None, errors.whole(1, 10**6))
    ignore_columns: Mixed = _setting(None, options.COLUMNS)
    keep_columns: Mixed = _setting(None, options.COLUMNS)
    column_names: Mixed = _setting(None, options.COLUMNS)
    sheet: Mixed = _setting(None, options.NAME | COUNT)
    encoding: str = _setting("utf-8", options.NAME)
    missing: str | None = _setting(None, options.MISSING)
    channel_axis: int | None = _setting(None, errors.whole(-8, 8))
    image_size: int | None = _setting(None, options.IMAGE_SIZE)
    example_shape: Mixed = _setting(None, _SHAPE)
    text_column: str | None = _setting(None, options.NAME)
    prompt_column: str | None = _setting(None, options.NAME)
    sequence_length: int | None = _setting(None, options.LENGTH)
    synthetic_alpha: float = _setting(1.0, errors.number(0, 1e6))
    synthetic_beta: float = _setting(1.0, errors.number(0, 1e6))
    synthetic_features: int = _setting(60, COUNT)
    synthetic_examples: int | None = _setting(None, errors.whole(2, 10**6))


@dataclasses.dataclass(slots=True, kw_only=True)
class ModelConfig(Section):
    """What is trained, and by which loss.

    Attributes:
        name: One of [the bundled models](models.md#the-bundled-models).
        module: An NNX, Linen or [PyTorch](pytorch.md) module, or a function `(input_shape, outputs,
            rngs)` that makes an NNX or PyTorch one. Wins over the name.
        outputs: By default the number of classes or, if labels are not classes, their width. Needed
            with a function as `loss` if labels are whole numbers.
        loss: `cross_entropy` (the default), `binary_cross_entropy`, `mse`, `mae`, `(outputs, y) ->
            a loss for each example`, or [a loss of PyTorch's](pytorch.md#your-loss-and-optimizer).
        metrics: A dict of more such functions, or a list of [metrics of the whole
            set](measuring.md#metrics-of-the-whole-set) such as `auc`.
        class_weight: Factors on the training loss: `balanced` as in scikit-learn, or a dict by
            class name, in which an absent class has 1.
        ignore_label: Positions with this label count in neither the loss nor the metrics.
        task: An `afl.Task`, in place of all the above.
        normalize: If false, a bundled network has no normalisation layers.
        trainable: An NNX filter, or substrings of parameters' paths. All others are
            [frozen](pretrained.md#frozen-parameters). By default any LoRA adapters, or else
            everything, which is `*`.
        initial: Version 0 from a run folder or a `.safetensors` file.
        transfer: Start from `model.initial` although it has learnt other classes or features.
        pretrained: For `gpt2` and `transformers`: a name on Hugging Face, or a folder. For `gpt2`,
            by default `distilbert/distilgpt2`.
        lora_rank: For those two: the rank of the adapters, which are then all that is trained
            beside a new head.
        torch_seed: Draws the weights of a PyTorch module or of a new head, in place of `seed`.
    """

    name: str = _setting("logreg", one_of([*MODELS, "transformers"]))
    module: Mixed = _setting(
        None, Accepts("a Flax or PyTorch module, or a function that makes one", callable)
    )
    outputs: int | None = _setting(None, COUNT)
    loss: Mixed = _setting(None, LOSS)
    metrics: Mixed = _setting(None, METRICS)
    class_weight: Mixed = _setting(None, _CLASS_WEIGHT)
    ignore_label: int | None = _setting(None, IGNORED_LABEL)
    task: Mixed = _setting(None, Accepts("an afl.Task", lambda v: isinstance(v, Task)))
    normalize: bool = _setting(True, BOOLEAN)
    trainable: Mixed = _setting(None, TRAINABLE)
    initial: str | None = _setting(None, PATH)
    transfer: bool = _setting(False, BOOLEAN)
    pretrained: str | None = _setting(None, PATH)
    lora_rank: int | None = _setting(None, errors.whole(1, 4096))
    torch_seed: int | None = _setting(None, SEED)


@dataclasses.dataclass(slots=True, kw_only=True)
class ClientConfig(Section):
    """How a job trains.

    Attributes:
        steps: Local steps in a job, on batches drawn with replacement.
        epochs: Shuffled passes in a job. Wins over `steps`.
        batch_size: Examples in a step, or None for all of the client's.
        learning_rate: A number, or an optax schedule over the job's start version.
        learning_rate_decay: The rate is multiplied by this for each round.
        weight_decay: Added to the gradient, on every parameter. With `adamw` it is that optimizer's
            decoupled decay, and by default 0.01 as in PyTorch.
        optimizer: `sgd`, `adam`, `adamw`, `adagrad`, `amsgrad`, `nadam`, `rmsprop`, `yogi`,
            `diloco_adamw`, or any function from a learning rate to an optax optimizer.
        momentum: Of `sgd` and `rmsprop`.
        keep_optimizer_state: The optimizer's state lasts from a client's job to its next, so
            momentum goes on and its schedules count local steps. Otherwise each job starts it
            afresh.
        rule: `(gradient, params, local) -> gradient`.
        reads_memory: Gives that rule the client's memory.
        init_state: `params -> state`, for [clients with state](extending.md#clients-with-state).
        begin: `(params, state, local) -> params`: what a job trains from.
        update_state: `(params, state, local) -> state`, at each local step.
        finish: `(params, state, local) -> (delta, state)`: what a job sends, and what its client
            keeps.
        personal: `(params, state) -> params`: the model that a client is evaluated with.
        keeps_stats: Each client has its own BatchNorm statistics, and sends none.
    """

    steps: int = _setting(10, COUNT, optional=True)
    epochs: int | None = _setting(None, COUNT)
    batch_size: int = _setting(32, COUNT, optional=True)
    learning_rate: Mixed = _setting(0.05, NON_NEGATIVE | FUNCTION)
    learning_rate_decay: float = _setting(1.0, FRACTION)
    weight_decay: float = _setting(0.0, NON_NEGATIVE)
    optimizer: Mixed = _setting("sgd", one_of(OPTIMIZERS) | OPTIMIZER | optimizers.OF_PYTORCH)
    momentum: float = _setting(0.0, DECAY)
    keep_optimizer_state: bool = _setting(False, BOOLEAN)
    rule: Mixed = _setting(None, FUNCTION)
    reads_memory: bool = _setting(False, BOOLEAN)
    init_state: Mixed = _setting(None, FUNCTION)
    begin: Mixed = _setting(None, FUNCTION)
    update_state: Mixed = _setting(None, FUNCTION)
    finish: Mixed = _setting(None, FUNCTION)
    personal: Mixed = _setting(None, FUNCTION)
    keeps_stats: bool = _setting(False, BOOLEAN)


@dataclasses.dataclass(slots=True, kw_only=True)
@_with_settings_of(policies)
class ScheduleConfig(Section):
    """Who arrives when.

    Attributes:
        mode: `async` or `sync`.
        buffer_size: B, or `all` for N. By default `sample_size`, or else 5, and in sync mode
            at most N.
        sample_size: Another name for B. If both are set, this one holds in sync mode.
        seed: Of all timing, in place of `seed`.
        arrivals: A CSV to replay, in place of everything below but `reply`.
        delays: In place of all clocks, [draws each
            staleness](optimisation.md#staleness-without-clocks): uniformly from 0 to this number,
            or by a function of `rng`.
        rate_sigma: Rates are drawn from LogNormal(0, sigma²).
        mean_latencies: A list, or a CSV with `client` and `latency`. Wins over `rate_sigma`.
        latency: `exponential`, `constant`, `uniform`, `half_normal`, `lognormal`, `pareto`, or a
            function.
        latency_shape: Of `uniform` (1), `lognormal` (1) and `pareto` (2.5).
        latency_per_step: The latencies are those of one local step, and a job takes the sum of a
            draw for each. None is false, but a sweep that compares amounts of local work against
            time needs it set.
        one_draw_per_job: With that or with `devices`, all steps of a job take equally long, as on a
            device whose load lasts. That makes stragglers worse.
        latency_by_label: Clients with a higher mean label are slower.
        dropout: The probability that a job is lost, up to 0.99.
        availability: `on_off`, `day_night`, or a function.
        period: The time of one spell online and one offline.
        online_fraction: The part of it that is online.
        windows: Availability as a CSV with `client`, `start` and `end`.
        concurrency: Async: the most clients that train at once.
        reply: Async: `before` or `after` the global update.
        max_staleness: Async: staler updates are discarded.
        sampling: Sync: `uniform`, or by `size`.
        weights: Sync: sampling weights as a list, or a CSV with `client` and `weight`.
        over_selection: Sync: draw this many more clients, and discard the slowest.
        deadline: A round also [closes this long after it opened](protocol.md#deadlines).
        max_jobs: The most arrivals of one client.
        min_separation: The least difference between the rounds of two arrivals of one client.
        upload: Bytes per unit of time: a number, a list, or a CSV with `client` and `upload`.
        download: The same, with `client` and `download`.
        devices: A CSV of [devices' speeds and bandwidths](protocol.md#devices).
        policy: In place of the mode: one of [the bundled policies](policies.md#bundled-policies),
            or a generator function.
    """

    mode: str = _setting("async", traces.MODE)
    buffer_size: Mixed = _setting(None, _ROUND_SIZE)
    sample_size: Mixed = _setting(None, _ROUND_SIZE)
    seed: int | None = _setting(None, SEED)
    arrivals: str | None = _setting(None, PATH)
    delays: Mixed = _setting(None, DELAYS)
    rate_sigma: float = _setting(1.0, clocks.RATE_SIGMA)
    mean_latencies: Mixed = _setting(None, _PER_CLIENT)
    latency: Mixed = _setting("exponential", one_of(latency.__all__) | FUNCTION)
    latency_shape: float | None = _setting(None, POSITIVE)
    latency_per_step: bool | None = _setting(None, BOOLEAN)
    one_draw_per_job: bool = _setting(False, BOOLEAN)
    latency_by_label: bool = _setting(False, BOOLEAN)
    dropout: float = _setting(0.0, clocks.DROPOUT)
    availability: Mixed = _setting(None, one_of(["on_off", "day_night"]) | FUNCTION)
    period: float = _setting(24.0, POSITIVE)
    online_fraction: float = _setting(0.5, FRACTION)
    windows: str | None = _setting(None, PATH)
    concurrency: int | None = _setting(None, errors.CLIENTS)
    reply: str = _setting("before", protocols.REPLY)
    max_staleness: int | None = _setting(None, errors.ROUNDS)
    sampling: str = _setting("uniform", one_of(["uniform", "size"]))
    weights: Mixed = _setting(None, _PER_CLIENT)
    over_selection: int = _setting(0, errors.whole(0, 10**7))
    deadline: float | None = _setting(None, POSITIVE)
    max_jobs: int | None = _setting(None, errors.EVERY)
    min_separation: int | None = _setting(None, errors.EVERY)
    upload: Mixed = _setting(None, POSITIVE | _PER_CLIENT)
    download: Mixed = _setting(None, POSITIVE | _PER_CLIENT)
    devices: str | None = _setting(None, PATH)
    policy: Mixed = _setting(None, one_of(policies.__all__) | FUNCTION)


@dataclasses.dataclass(slots=True, kw_only=True)
@_with_settings_of(algorithms)
class AlgorithmConfig(Section):
    """The server's rule.

    Attributes:
        name: One of [the algorithms](algorithms.md) or of `methods`. By default the first of
            `methods`, or else `plain`, or `fedavg` with an aggregator of your own.
        methods: [Your own methods by name](extending.md#a-name-for-your-method), as a dict of
            aggregators or of functions `(client, settings...) -> afl.Algorithm`.
        aggregator: Replaces the named algorithm's aggregator, and keeps its client.
        transform: `(delta, arrival) -> delta`, applied to each update first.
        error_feedback: The client applies that transform, and adds what it left out to its next
            update.
        upload_bytes: The size of one update, or `dense`. Counting bytes needs it with a transform
            or `finish` of your own.
    """

    name: str | None = _setting(None, one_of(algorithms.__all__))
    methods: Mixed = _setting(None, _METHODS)
    aggregator: Mixed = _setting(None, _AGGREGATOR)
    transform: Mixed = _setting(None, FUNCTION)
    error_feedback: bool = _setting(False, BOOLEAN)
    upload_bytes: Mixed = _setting(None, UPLOAD_BYTES)
    # The values of those settings of `methods` that no bundled algorithm has.
    _of_methods: Mixed = dataclasses.field(default=Extra(), repr=False)

    def __setattr__(self, name: str, value: object) -> None:
        if _is_of_methods(self, name):
            self._of_methods = Extra(vars(self._of_methods) | {name: value})
        else:
            Section.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        if _is_of_methods(self, name):
            return vars(self._of_methods).get(name)
        raise AttributeError(name)


def _is_of_methods(section: AlgorithmConfig, name: str) -> bool:
    if name.startswith("_") or name in section.__dataclass_fields__:
        return False
    return name in vars(section._of_methods) or name in settings_of_methods(section)


def settings_of_methods(section: AlgorithmConfig) -> dict[str, declarations.Setting]:
    """Those of all of `algorithm.methods`."""
    each = (methods.settings(name, section.methods) for name in methods.of_user(section.methods))
    return {name: setting for own in each for name, setting in own.items()}


@dataclasses.dataclass(slots=True, kw_only=True)
class PrivacyConfig(Section):
    """Clipping and noise.

    Attributes:
        clip: Turns [privacy](privacy.md) on: the bound on each update's L2 norm.
        noise_multiplier: z: noise of the deviation z * clip is added to each round's weighted sum.
        epsilon: In place of z: the least noise that stays within this until the run's stop.
        delta: Of the reported epsilon.
        noise: Or `blt`, which is correlated across rounds.
        seed: None draws a secret key for the noise. A number makes it repeatable, for experiments
            on public data.
        amplify: Sync: report the lower epsilon that holds [if the draws stay
            secret](privacy.md#the-accounting).
        public_initial: States that `model.initial`, or what `sim.init` is given, [has learnt
            nothing](privacy.md#the-initial-model) from the clients' examples.
    """

    clip: float | None = _setting(None, POSITIVE)
    noise_multiplier: float | None = _setting(None, NON_NEGATIVE)
    epsilon: float | None = _setting(None, EPSILON)
    delta: float = _setting(1e-5, DELTA)
    noise: str = _setting("independent", NOISE)
    seed: int | None = _setting(None, SEED)
    amplify: bool = _setting(False, BOOLEAN)
    public_initial: bool = _setting(False, BOOLEAN)


@dataclasses.dataclass(slots=True, kw_only=True)
class AttackConfig(Section):
    """Clients that send what they like.

    Attributes:
        name: `label_flip`, `sign_flip`, `ipm`, `alie`, `mimic`, or a function. See
            [attacks](attacks.md).
        fraction: The share of the clients that attack, rounded and drawn with the seed. By default
            0.2.
        clients: Their indices, in place of that.
        strength: The factor of `sign_flip`, `ipm` or `alie`.
        speed: Attackers compute this many times as fast as they otherwise would.
    """

    name: Mixed = _setting(None, attacks.NAME)
    fraction: float | None = _setting(None, DECAY)
    clients: Mixed = _setting(None, attacks.CLIENTS)
    strength: float | None = _setting(None, attacks.STRENGTH)
    speed: float = _setting(1.0, errors.number(1e-6, 1e6))


@dataclasses.dataclass(slots=True, kw_only=True)
class StopConfig(Section):
    """When a run is finished.

    Attributes:
        rounds: The run finishes at the first of these four, and None turns one off. The default
            holds only if you set none of them.
        time: No arrival is taken, and no round made, after this simulated time.
        accuracy: A test accuracy from 0 to 1, for measuring the time to it. The last accuracy is
            then chosen by the test set, so do not report it.
        patience: Evaluations in a row without a better [validation score](measuring.md#validation).
            Without `data.validation_fraction`, 0.2 is held out.
    """

    rounds: int | None = _setting(100, errors.ROUNDS, optional=True)
    time: float | None = _setting(None, NON_NEGATIVE)
    accuracy: float | None = _setting(None, FRACTION)
    patience: int | None = _setting(None, errors.EVERY)


@dataclasses.dataclass(slots=True, kw_only=True)
class CheckpointConfig(Section):
    """What a run folder saves.

    Attributes:
        interval_seconds: Between checkpoints. None saves only at the end.
        keep_best: Keep the model that is best on the validation examples, if there are any.
        allow_changed_code: Resume although your own code [computes something
            else](runs.md#changes-to-your-code). It holds for one invocation.
    """

    interval_seconds: float | None = _setting(300.0, NON_NEGATIVE, optional=True)
    keep_best: bool = _setting(True, BOOLEAN)
    allow_changed_code: bool = _setting(False, BOOLEAN)


@dataclasses.dataclass(slots=True, kw_only=True)
class ExecutionConfig(Section):
    """How jobs use the hardware.

    Attributes:
        parallel_clients: Jobs in training at once. None chooses from the hardware; 1 is one client
            at a time.
        batched: Train them in one `vmap`. By default on accelerators and on several hosts.
        state_on_device: Batched: keep history and memories on the device. By default, if they take
            under 40% of its free memory.
        compiled: Take many rounds in [one compiled loop](scan.md#the-compiled-loop), which differs
            by rounding. By default, for small jobs on a CPU.
        precision: Of matrix products on an accelerator: `full`, or `fast` with about three digits.
            By default `full`, unless JAX was told another.
        rewrite: Replace a model's operations with [faster forms](performance.md#your-own-models),
            which differ by rounding.
    """

    parallel_clients: int | None = _setting(None, PARALLEL_CLIENTS)
    batched: bool | None = _setting(None, BOOLEAN)
    state_on_device: bool | None = _setting(None, BOOLEAN)
    rewrite: bool = _setting(True, BOOLEAN)
    compiled: bool | None = _setting(None, BOOLEAN)
    precision: str | None = _setting(None, PRECISION)


@dataclasses.dataclass(slots=True, kw_only=True)
class Config(Section):
    """An experiment. `Config()` is a complete one, which trains on `digits` in a few seconds.

    Attributes:
        seed: Of the initial model, batches and dropout, and by default of the data and schedule
            too.
        num_clients: N. With the `natural` partition, the data decides.
        skip_nonfinite: Skip and count updates and rounds that are not finite, in place of ending as
            `diverged`.
        timeout: Wall-clock seconds for this invocation, saving included.
        eval_every: Rounds between rows of metrics. The last round is always evaluated.
        eval_interval: In place of `eval_every`: rows at 0 and at each multiple of this [simulated
            time](measuring.md#on-a-grid-of-time).
        eval_train: Adds [`full_loss` and `grad_norm_sq`](measuring.md#the-training-objective).
        eval_batch_size: The most test examples in one call. It is lowered until no array of the
            call takes over 150 MB.
        eval_per_class: Also report `test_accuracy_per_class`.
        eval_per_client: Also report each metric's [spread over the
            clients](measuring.md#each-client).
        eval_totals: Also report the staleness of all arrivals, and the discarded and lost jobs.
        test_shared_model: The `test_` columns score the server's model, although clients have
            [their own](measuring.md#each-client).
        count_bytes: Also report [`bytes_up` and `bytes_down`](protocol.md#bytes-and-bandwidth). A
            bandwidth turns it on.
        report: `state -> {name: number}`, for [columns of your own](measuring.md#your-own-columns).
        extend: `spec -> spec`, for [what no hook can do](architecture.md#writing-an-extension).
        plots: Draw the run's pictures when it finishes. By default a lone run does, and a sweep's
            cell does not.
        tensorboard: Write scalars to `tensorboard/`. Needs the `tensorboard` extra.

    Examples:
        >>> config = Config(num_clients=50)
        >>> config.algorithm.name = "fedbuff"
        >>> config.stop.rounds = 100
    """

    seed: int = _setting(0, SEED)
    num_clients: int = _setting(20, errors.CLIENTS, optional=True)
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    client: ClientConfig = dataclasses.field(default_factory=ClientConfig)
    schedule: ScheduleConfig = dataclasses.field(default_factory=ScheduleConfig)
    algorithm: AlgorithmConfig = dataclasses.field(default_factory=AlgorithmConfig)
    privacy: PrivacyConfig = dataclasses.field(default_factory=PrivacyConfig)
    attack: AttackConfig = dataclasses.field(default_factory=AttackConfig)
    skip_nonfinite: bool = _setting(False, BOOLEAN)
    stop: StopConfig = dataclasses.field(default_factory=StopConfig)
    timeout: float | None = _setting(None, POSITIVE)
    eval_every: int = _setting(1, errors.EVERY)
    eval_interval: float | None = _setting(None, POSITIVE)
    eval_train: bool = _setting(False, BOOLEAN)
    eval_batch_size: int = _setting(500, COUNT)
    eval_per_class: bool = _setting(False, BOOLEAN)
    eval_per_client: bool = _setting(False, BOOLEAN)
    eval_totals: bool = _setting(False, BOOLEAN)
    test_shared_model: bool = _setting(False, BOOLEAN)
    count_bytes: bool = _setting(False, BOOLEAN)
    report: Mixed = _setting(None, FUNCTION)
    extend: Mixed = _setting(None, FUNCTION)
    checkpoint: CheckpointConfig = dataclasses.field(default_factory=CheckpointConfig)
    execution: ExecutionConfig = dataclasses.field(default_factory=ExecutionConfig)
    plots: bool | None = _setting(None, BOOLEAN)
    tensorboard: bool = _setting(False, BOOLEAN)
    extra: Mixed = Extra()  # the arguments that `load_config` gave to `get_config`
    # Where `load_config` found it, so that a resume can get its Python objects back.
    _file: str | None = dataclasses.field(default=None, repr=False, compare=False)
    _redraw: Mixed = dataclasses.field(default=None, repr=False, compare=False)  # its torch module
    _neighbours: Mixed = dataclasses.field(default=None, repr=False, compare=False)


def _walk(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, Accepts]]:
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if "accepts" in field.metadata:
            yield prefix + field.name, value, field.metadata["accepts"]
        elif isinstance(kind := field.default_factory, type):
            if not isinstance(value, kind):
                example = f"{field.name}.{dataclasses.fields(kind)[0].name}"
                raise errors.InputError(f"{field.name} is a group of settings, such as {example}.")
            found = {path: (own, accepts) for path, own, accepts in _walk(value, f"{field.name}.")}
            found |= _with_methods(value) if isinstance(value, AlgorithmConfig) else {}
            yield from ((path, *rest) for path, rest in found.items())
        elif field.name == "extra":
            if not isinstance(value, Extra):
                raise errors.InputError(
                    "extra holds the arguments of get_config, and cannot be set."
                )
            yield from (
                (extras.PREFIX + name, own, extras.VALUE) for name, own in vars(value).items()
            )


def _with_methods(section: AlgorithmConfig) -> dict[str, tuple[Any, Accepts]]:
    """The users' methods bring further names and settings, whose ranges are theirs to check."""
    names = one_of([*algorithms.__all__, *methods.of_user(section.methods)])
    further = [*vars(section._of_methods), *settings_of_methods(section)]
    found = {f"algorithm.{name}": (getattr(section, name), extras.VALUE) for name in further}
    words = f"{names.words}, or a name that algorithm.methods gives to your own"
    accepts = dataclasses.replace(names | errors.NONE, words=words)
    return found | {"algorithm.name": (section.name, accepts)}


def settings(config: Config) -> dict[str, Any]:
    """Every value by its dotted name."""
    return {path: value for path, value, _ in _walk(config)}


def values(section: Any) -> list[Any]:
    return [getattr(section, field.name) for field in dataclasses.fields(section)]


def is_given(config: Config, path: str, none_counts: bool = False) -> bool:
    """Whether someone has set it, be it to its default."""
    group, _, name = path.rpartition(".")
    section = getattr(config, group) if group else config
    is_assigned = name in getattr(section, "_given", ())
    value, default = getattr(section, name), getattr(type(section)(), name, None)
    if value is None:
        return is_assigned and none_counts
    return is_assigned or default is None or not np.array_equal(value, default)


def accepted(config: Config | None = None) -> dict[str, Accepts]:
    return {path: accepts for path, _, accepts in _walk(config or Config())}


def assign(config: Config, path: str, value: Any) -> None:
    section, _, name = path.rpartition(".")
    if section == "extra":
        config.extra = Extra(vars(config.extra) | {name: value})
    elif section == "algorithm" and name not in AlgorithmConfig.__dataclass_fields__:
        config.algorithm._of_methods = Extra(vars(config.algorithm._of_methods) | {name: value})
    else:
        setattr(getattr(config, section) if section else config, name, value)


def clone(config: Config) -> Config:
    """A copy that shares only the users' own objects."""
    twin = copy.copy(config)
    for field in dataclasses.fields(config):
        if isinstance(section := getattr(config, field.name), Section):
            setattr(twin, field.name, copy.copy(section))
    return twin


def brought_by_algorithm(config: Config) -> dict[str, Any]:
    return methods.defaults(config.algorithm.name, config.algorithm.methods)


def with_brought(config: Config) -> Config:
    """A copy with the defaults that follow from the algorithm's name and from the other stops."""
    config = clone(config)
    name, named = config.algorithm.name, methods.of_user(config.algorithm.methods)
    if named:  # a run knows of no method but its own, so that it outlasts edits to the others
        name = config.algorithm.name = name or next(iter(named))
        config.algorithm.methods = {name: named[name]} if name in named else None
    own, known = brought_by_algorithm(config), accepted(config) if named else {}
    for path, value in own.items() if named else ():
        if path not in known:
            raise errors.InputError(
                f"with_defaults names no setting {path}.{errors.suggestion(path, known)}"
            )
        known[path].check(**{path: value})
    overridden = {path for _, paths in _unused(config) for path in paths.split()}
    overridden |= {path for path in own if is_given(config, path)}
    if config.schedule.sample_size is not None:
        overridden.add("schedule.buffer_size")
    for path in own.keys() - overridden:
        assign(config, path, own[path])
    config.client.optimizer = optimizers.by_name(config.client.optimizer)
    if config.client.optimizer == "adamw" and not is_given(config, "client.weight_decay"):
        config.client.weight_decay = optimizers.ADAMW_DECAY
    stops = {name for name in ("time", "accuracy", "patience") if is_given(config, f"stop.{name}")}
    if stops and not is_given(config, "stop.rounds"):
        config.stop.rounds = None
    return config


def resolved(config: Config) -> Config:
    """A copy with the choices filled in that follow from other settings alone."""
    config = with_brought(config)
    schedule, algorithm = config.schedule, config.algorithm
    size = schedule.buffer_size or schedule.sample_size
    if schedule.mode == "sync" and schedule.policy is None:
        size = schedule.sample_size or size
    schedule.buffer_size = schedule.sample_size = size or _BUFFER_SIZE
    schedule.latency_per_step = bool(schedule.latency_per_step)
    if config.stop.patience:
        config.data.validation_fraction = config.data.validation_fraction or VALIDATION_FRACTION
    if algorithm.name == "basgd" and size and not algorithm.aggregator:
        algorithm.groups = algorithm.groups or size
    if config.model.name == "transformers" and not (config.model.module or config.model.task):
        config.data.standardize = False  # the model has its own figures
    if config.data.name == "quadratic" and not (config.data.path or config.model.task):
        config.model.loss = config.model.loss or "mse"
    # The clients of `plain` scale their steps, which a rule of one's own would not expect.
    algorithm.name = algorithm.name or ("fedavg" if algorithm.aggregator else "plain")
    return config


def validate(config: Config) -> None:
    """Checks each setting, and refuses those that another one would silently override."""
    if not isinstance(config, Config):
        raise errors.InputError(f"Expected an afl.Config, not {type(config).__name__}.")
    (_METHODS | errors.NONE).check(**{"algorithm.methods": config.algorithm.methods})
    for path, value, accepts in _walk(config):
        accepts.check(**{path: value})
    if config.client.steps is None and config.client.epochs is None:
        raise errors.InputError("client.steps and client.epochs cannot both be None.")
    config = with_brought(config)
    given, defaults = settings(config), settings(Config())
    for reason, paths in _unused(config):
        for path in paths.split():
            default = defaults[path]
            if given[path] is not default and (default is None or given[path] != default):
                problem = f"is not used {reason}. Leave it at {default}."
                if reason.startswith("without "):
                    problem = f"needs {reason.removeprefix('without ')}. Set that too."
                raise errors.ArgumentError(path, problem)


def _unused(config: Config) -> Iterator[tuple[str, str]]:
    schedule = config.schedule

    def within(names: str, section: str = "schedule") -> str:
        return " ".join(f"{section}.{name}" for name in names.split())

    for name, own in declarations.by_name(policies).items():
        if schedule.policy != name:
            yield f"unless schedule.policy is {name}", within(" ".join(own))
    of_modes = "concurrency reply max_staleness sampling weights over_selection deadline"
    if schedule.policy is not None:
        reason = "with schedule.policy"
        if schedule.policy == brought_by_algorithm(config).get("schedule.policy"):
            reason = f"by algorithm.name={config.algorithm.name}, which has a policy of its own"
        yield reason, within(f"arrivals delays {of_modes} max_jobs min_separation")
    if schedule.delays is not None:
        of_clocks = "rate_sigma mean_latencies latency latency_by_label dropout"
        of_clocks += " latency_per_step" * bool(schedule.latency_per_step)
        of_clocks += " availability windows upload download devices max_jobs min_separation"
        yield "with schedule.delays", within(f"mode policy arrivals {of_modes} {of_clocks}")
    if schedule.arrivals is not None:
        of_timing = "policy deadline max_jobs min_separation upload download devices"
        yield "with schedule.arrivals", within(of_timing)
    if schedule.arrivals is not None or schedule.delays is not None:
        yield "with schedule.arrivals or schedule.delays", "attack.speed"
    if config.attack.clients is not None:
        yield "with attack.clients", "attack.fraction"
    if schedule.devices is not None:
        yield "with schedule.devices", within("rate_sigma mean_latencies latency_by_label")
    if not schedule.latency_per_step and schedule.devices is None:
        yield "without schedule.latency_per_step", within("one_draw_per_job")
    if schedule.mode == "async":
        yield "in async mode", within("sampling weights over_selection")
    else:
        yield "in sync mode", within("concurrency reply max_staleness")
    if schedule.weights is not None:
        yield "with schedule.weights", within("sampling")
    if schedule.windows is not None:
        yield "with schedule.windows", within("availability")
    if not isinstance(schedule.availability, str):
        yield "without a named schedule.availability", within("period online_fraction")
    if schedule.latency not in ("uniform", "lognormal", "pareto"):
        yield "by this schedule.latency", within("latency_shape")
    if config.client.optimizer not in ("sgd", "rmsprop", optax.sgd, optax.rmsprop):
        yield "by this client.optimizer", "client.momentum"
    if config.privacy.clip is None:
        yield (
            "without privacy.clip",
            "privacy.noise_multiplier privacy.epsilon privacy.public_initial",
        )
        yield "without privacy.clip", "privacy.delta privacy.noise privacy.seed privacy.amplify"
    if config.privacy.epsilon is not None:
        yield "with privacy.epsilon", "privacy.noise_multiplier"
    if config.client.rule is None:
        yield "without client.rule", "client.reads_memory"
    if config.algorithm.transform is None:
        yield "without algorithm.transform", "algorithm.error_feedback"
    if callable(config.client.learning_rate):
        yield "when client.learning_rate is a schedule", "client.learning_rate_decay"
    if config.model.task is not None:
        yield "with model.task", "model.module model.outputs model.loss model.metrics"
        yield "with model.task", "model.ignore_label model.class_weight"
    if config.model.task or config.model.module:
        yield "with a model of your own", "model.normalize model.pretrained model.lora_rank"
    if config.model.initial is None:
        yield "without model.initial", "model.transfer"
    if config.model.name not in ("gpt2", "transformers"):
        yield "unless model.name is gpt2 or transformers", "model.pretrained model.lora_rank"
    if config.data.standardize_labels and as_named(
        config.model.loss, config.model.ignore_label
    ) not in ("mse", "mae"):
        yield "unless model.loss is mse or mae", "data.standardize_labels"
    if config.data.path is None:
        yield "without data.path", "data.text_column data.sequence_length data.reference"
        yield "without data.path", "data.prompt_column data.image_size"
    if not files.is_table(config.data.path):
        of_tables = "ignore_columns keep_columns column_names missing time_column sheet"
        of_tables += " group_column" * (config.data.group_column is not False)  # for images' copies
        yield "unless data.path is a table", within(f"{of_tables} window encoding", "data")
