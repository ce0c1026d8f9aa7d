"""The config's sections. Each has the settings of some part of the library, and a few of its own.

docs/config.md is written from these declarations.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, dataclass_transform, get_args, get_origin

import numpy as np
import optax

from afl_sim import algorithms, models, timing
from afl_sim.aggregators import attacks
from afl_sim.algorithms.low_communication import INNER_OPTIMIZER
from afl_sim.base import declarations, errors
from afl_sim.base.declarations import AFTER_READING, EXAMPLES, FILE, PROBLEM, WORK, Idle, Unused
from afl_sim.base.errors import BOOLEAN, COUNT, FUNCTION, PATH, POSITIVE, Accepts, one_of
from afl_sim.clients.client import OPTIMIZER, Client
from afl_sim.data import holdouts, options, partitions
from afl_sim.drivers.options import Execution
from afl_sim.experiment.settings import methods, optimizers
from afl_sim.experiment.settings.extras import Extra
from afl_sim.features.options import Options
from afl_sim.models.flax_tasks import IGNORED_LABEL, METRICS, TRAINABLE
from afl_sim.models.losses import LOSS
from afl_sim.models.task import Task
from afl_sim.privacy import Privacy
from afl_sim.timing import clocks, traces
from afl_sim.timing.delays import DELAYS
from afl_sim.timing.protocols import AMONG_PEERS, OF_MODES, OF_SYNC, REPLAYED
from afl_sim.topologies.settings import Topology

if TYPE_CHECKING:
    Loose = Any
else:
    Loose = object  # which config_flags reads as any literal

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
_OF_OPTAX = ["sgd", "adam", "adamw", "adagrad", "amsgrad", "nadam", "rmsprop", "yogi"]
OPTIMIZERS = {name: getattr(optax, name) for name in _OF_OPTAX} | {"diloco_adamw": INNER_OPTIMIZER}
PARTITIONS = "dirichlet", "dirichlet_equal", "iid", "shards", "skewed", "natural"
_SIZE = errors.BUFFER | one_of(["all"])
_PER_CLIENT = PATH | Accepts(
    "a list with a number for each client",
    lambda v: isinstance(v, list | tuple | np.ndarray) and all(map(errors.NON_NEGATIVE.test, v)),
)
_SHAPE = Accepts(
    "a shape such as (28, 28, 1)",
    lambda v: type(v) in (list, tuple) and v and all(map(COUNT.test, v)),
)
_LATENCY = one_of(timing.latency.__all__) | FUNCTION
_AVAILABILITY = one_of(["on_off", "day_night"]) | FUNCTION
_SAMPLING, _POLICY = one_of(["uniform", "size"]), one_of(methods.POLICIES) | FUNCTION
_MODEL_NAME = one_of([*MODELS, "transformers"])
_MODULE = Accepts("a Flax or PyTorch module, or a function that makes one", callable)
_LAYER = Accepts("a part of a parameter's path", lambda v: isinstance(v, str) and v != "")
_TASK = Accepts("an afl.Task", lambda v: isinstance(v, Task))
_NO_TASK, _NO_DELAYS = Unused("with model.task"), Unused("with schedule.delays")
_BUNDLED = _NO_TASK, Unused("with model.module")
_PRETRAINED = *_BUNDLED, Unused("unless model.name is gpt2 or transformers")
_OF_CLOCKS = _NO_DELAYS, REPLAYED, PROBLEM
_OF_SPEEDS = *_OF_CLOCKS, Unused("with schedule.devices")
_UNLESS_FIXED = _NO_DELAYS, Unused("with schedule.arrivals")
_OF_SPELLS = PROBLEM, Unused("without a named schedule.availability")
_OF_ATTACK = PROBLEM, Idle("without attack.name")
_OF_STEPS = PROBLEM, Unused("without schedule.latency_per_step")
_OF_SOME_LATENCIES = PROBLEM, Unused("by this schedule.latency")
_UNLESS_MEANS, _UNLESS_NAMED = Idle("with schedule.mean_latencies"), Unused("with attack.clients")
_OF_REGRESSION = Unused("unless model.loss is mse or mae")
_OF_A_FIXED_RATE = Unused("when client.learning_rate is a schedule")
Seed = Annotated[int | None, errors.SEED, declarations.SEED]
Bandwidth = Annotated[Any, POSITIVE | _PER_CLIENT, FILE, PROBLEM, _UNLESS_FIXED]


def _are_weights(value: Any) -> bool:
    """A dict, or the list of pairs that a stored run has for one."""
    pairs = list(value.items()) if isinstance(value, Mapping) else value
    return isinstance(pairs, list) and all(
        isinstance(pair, list | tuple) and len(pair) == 2 and errors.NON_NEGATIVE.test(pair[1])
        for pair in pairs
    )


_WEIGHTS = one_of(["balanced"]) | Accepts("a dict with a weight for each class name", _are_weights)


def _only_on(*used: str) -> tuple[str, ...]:
    others = (Idle(f"on the {name} partition") for name in PARTITIONS if name not in used)
    return AFTER_READING, *others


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

    if TYPE_CHECKING:  # for the fields that `_section` adds

        def __getattr__(self, name: str) -> Any: ...


Group = TypeVar("Group", bound=Section)


class UnknownFieldError(errors.InputError, AttributeError):
    pass


@dataclass_transform(kw_only_default=True)
def _section(*sources: Any, tags: tuple[str, ...] = ()) -> Callable[[type[Group]], type[Group]]:
    """A dataclass with the settings of a class and of its `sources`, and those further tags."""

    def make(section: type[Group]) -> type[Group]:
        hints = section.__annotations__
        ours = {k: hint for k, hint in hints.items() if get_origin(hint) is Annotated}
        found = {k: declarations.as_setting(hint, getattr(section, k)) for k, hint in ours.items()}
        theirs: dict[str, declarations.Setting] = {}
        for source in sources:
            theirs |= source if isinstance(source, dict) else declarations.declared(source)
        # A section that redeclares some of its source's settings keeps their order.
        found = theirs | found if ours.keys() & theirs.keys() else found | theirs
        for name, setting in found.items():
            kind, *others = {*(get_args(setting.kind) or [setting.kind])} - {type(None)}
            is_plain = not others and kind in (bool, int, float, str)
            hints[name] = setting.kind if is_plain else Loose  # as config_flags can parse it
            metadata = {"accepts": declarations.accepts(setting), "tags": setting.tags + tags}
            setattr(section, name, dataclasses.field(default=setting.default, metadata=metadata))
        section.__annotations__ = {name: hints[name] for name in (*found, *hints)}
        section.sources = [source for source in sources if not isinstance(source, dict)]  # type: ignore[attr-defined]
        return dataclasses.dataclass(slots=True, kw_only=True)(section)

    return make


def _of_any(functions: Mapping[str, Any], switch: str = "") -> dict[str, declarations.Setting]:
    """Each setting that one of them declares. None stands for that function's default."""
    each, found = {k: declarations.declared(function) for k, function in functions.items()}, {}
    for name, same in declarations.merged(each.values()).items():
        ranges = {setting.accepts.words: setting.accepts for setting in same}
        kind = functools.reduce(operator.or_, (setting.kind for setting in same)) | None
        tags = [tag for setting in same for tag in setting.tags]
        tags += [Unused(f"unless {switch} is {k}") for k in each if switch and name in each[k]]
        accepts = functools.reduce(operator.or_, ranges.values())
        found[name] = declarations.Setting(None, kind, accepts, tuple(tags))
    return found


@_section(options.Options)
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
        standardize_labels: The model learns [standardised labels](data.md#labels). By default,
            for `mse` and `mae`.
        validation_fraction: Held out of each client's training examples, for
            [validation](runs.md#validation).
        server_examples: This many training examples are held out for the server, as `zeno` needs.
        channel_axis: The axis of `x` that holds channels, where axis 0 counts the examples. It is
            moved last, and each channel is standardised on its own.
        example_shape: Reshapes each example, as with `(28, 28, 1)` for rows of 784 pixels.
        synthetic_alpha: FedProx's alpha. For `quadratic`, how far the clients' optima lie apart.
        synthetic_beta: FedProx's beta: how far clients' features lie apart.
        synthetic_features: Their number.
        synthetic_examples: For each client. By default 50 + LogNormal(4, 2²), or 100 for
            `quadratic`.
    """

    name: Annotated[str, options.NAME, EXAMPLES, Idle("with data.path")] = "digits"
    path: Annotated[str | None, PATH, FILE, EXAMPLES] = None
    directory: Annotated[str | None, PATH, FILE, declarations.MAY_CHANGE] = None
    seed: Annotated[Seed, AFTER_READING] = None
    partition: Annotated[str | None, one_of(PARTITIONS), AFTER_READING, PROBLEM] = None
    alpha: Annotated[float, partitions.ALPHA, PROBLEM, _only_on(*PARTITIONS[:2], "skewed")] = 0.5
    min_examples: Annotated[int, COUNT, _only_on("dirichlet", "skewed")] = 1
    shards_per_client: Annotated[int, COUNT, PROBLEM, _only_on("shards")] = 2
    standardize: Annotated[bool, BOOLEAN, AFTER_READING] = True
    augment: Annotated[bool | None, BOOLEAN, AFTER_READING] = None
    standardize_labels: Annotated[bool | None, BOOLEAN, AFTER_READING, _OF_REGRESSION] = None
    validation_fraction: Annotated[float, holdouts.VALIDATION_FRACTION, AFTER_READING] = 0.0
    server_examples: Annotated[int | None, COUNT, AFTER_READING] = None
    channel_axis: Annotated[int | None, errors.whole(-8, 8)] = None
    example_shape: Annotated[Any, _SHAPE] = None
    synthetic_alpha: Annotated[float, errors.number(0, 1e6), EXAMPLES] = 1.0
    synthetic_beta: Annotated[float, errors.number(0, 1e6), EXAMPLES] = 1.0
    synthetic_features: Annotated[int, COUNT, EXAMPLES] = 60
    synthetic_examples: Annotated[int | None, errors.whole(2, 10**6), EXAMPLES] = None


@_section()
class ModelConfig(Section):
    """What is trained, and by which loss.

    Attributes:
        name: One of [the bundled models](models.md#the-bundled-models).
        module: An NNX, Linen or [PyTorch](models.md#pytorch) module, or a function
            `(input_shape, outputs, rngs)` that makes an NNX or PyTorch one.
            Wins over the name.
        outputs: By default the number of classes or, if labels are not classes, their width. Needed
            with a function as `loss` if labels are whole numbers.
        loss: `cross_entropy` (the default), `binary_cross_entropy`, `mse`, `mae`, `(outputs, y) ->
            a loss for each example`, or [a loss of PyTorch's](models.md#pytorch).
        metrics: A dict of more such functions, or a list of [metrics of the whole
            set](runs.md#measuring) such as `auc`.
        class_weight: Factors on the training loss: `balanced` as in scikit-learn, or a dict by
            class name, in which an absent class has 1.
        ignore_label: Positions with this label count in neither the loss nor the metrics.
        task: An `afl.Task`, in place of all the above.
        normalize: If false, a bundled network has no normalisation layers.
        trainable: An NNX filter, or substrings of parameters' paths. All others are
            [frozen](models.md#weights-in-and-out). By default any LoRA adapters, or else
            everything, which is `*`.
        initial: Version 0 from a run folder or a `.safetensors` file.
        transfer: Start from `model.initial` although it has learnt other classes or features.
        pretrained: For `gpt2` and `transformers`: a name on Hugging Face, or a folder. For `gpt2`,
            by default `distilbert/distilgpt2`.
        features: The layer whose input a client's hook gets as [the
            features](extending.md#a-loss-of-your-own), by a part of its path. By default the last.
        lora_rank: For those two: the rank of the adapters, which are then all that is trained
            beside a new head.
        torch_seed: Draws the weights of a PyTorch module or of a new head, in place of `seed`.
    """

    name: Annotated[str, _MODEL_NAME, Idle("with model.module"), Idle("with model.task")] = "logreg"
    module: Annotated[Any, _MODULE, _NO_TASK] = None
    outputs: Annotated[int | None, COUNT, _NO_TASK] = None
    loss: Annotated[Any, LOSS, _NO_TASK] = None
    metrics: Annotated[Any, METRICS, _NO_TASK] = None
    class_weight: Annotated[Any, _WEIGHTS, _NO_TASK] = None
    ignore_label: Annotated[int | None, IGNORED_LABEL, EXAMPLES, _NO_TASK] = None
    task: Annotated[Any, _TASK] = None
    normalize: Annotated[bool, BOOLEAN, _BUNDLED] = True
    trainable: Annotated[Any, TRAINABLE] = None
    initial: Annotated[str | None, PATH, FILE] = None
    transfer: Annotated[bool, BOOLEAN, Unused("without model.initial")] = False
    pretrained: Annotated[str | None, PATH, _PRETRAINED] = None
    lora_rank: Annotated[int | None, errors.whole(1, 4096), _PRETRAINED] = None
    torch_seed: Annotated[int | None, errors.SEED] = None
    features: Annotated[str | None, _LAYER, _NO_TASK] = None


@_section(Client)
class ClientConfig(Section):
    """How a job trains.

    Attributes:
        learning_rate_decay: The rate is multiplied by this for each round.
        weight_decay: Added to the gradient, on every parameter. With `adamw` it is that optimizer's
            decoupled decay, and by default 0.01 as in PyTorch.
        optimizer: `sgd`, `adam`, `adamw`, `adagrad`, `amsgrad`, `nadam`, `rmsprop`, `yogi`,
            `diloco_adamw`, or any function from a learning rate to an optax optimizer.
        momentum: Of `sgd` and `rmsprop`.
    """

    steps: Annotated[int | None, COUNT, WORK, Idle("with client.epochs")] = 10
    optimizer: Annotated[Any, one_of(OPTIMIZERS) | OPTIMIZER | optimizers.OF_PYTORCH] = "sgd"
    learning_rate_decay: Annotated[float, errors.FRACTION, _OF_A_FIXED_RATE] = 1.0
    momentum: Annotated[float, errors.DECAY, Unused("by this client.optimizer")] = 0.0


@_section(timing.synchronous, timing.asynchronous, _of_any(methods.POLICIES, "schedule.policy"))
class ScheduleConfig(Section):
    """Who arrives when.

    Attributes:
        mode: `async` or `sync`.
        buffer_size: B, or `all` for N. By default `sample_size`, or else 5, and at most N in
            sync mode, or an edge's clients.
        sample_size: Another name for B. If both are set, this one holds in sync mode.
        seed: Of all timing, in place of `seed`.
        arrivals: A CSV to replay, in place of all clocks and limits.
        delays: In place of all clocks, [draws each
            staleness](protocol.md#clocks): uniformly from 0 to this number,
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
        sampling: Sync: `uniform`, or by `size`.
        weights: Sync: sampling weights as a list, or a CSV with `client` and `weight`.
        upload: Bytes per unit of time: a number, a list, or a CSV with `client` and `upload`.
        download: The same, with `client` and `download`.
        devices: A CSV of [devices' speeds and bandwidths](protocol.md#devices).
        policy: In place of the mode: one of [the bundled policies](protocol.md#policies),
            or a generator function.
    """

    mode: Annotated[str, traces.MODE, _NO_DELAYS, Idle("with schedule.policy")] = "async"
    buffer_size: Annotated[Any, _SIZE, declarations.ROUND_SIZE, AMONG_PEERS] = None
    sample_size: Annotated[Any, _SIZE, declarations.KEEPS_ROUNDS, AMONG_PEERS] = None
    seed: Annotated[Seed, declarations.KEEPS_ROUNDS] = None
    arrivals: Annotated[str | None, PATH, FILE, PROBLEM, OF_MODES] = None
    delays: Annotated[Any, DELAYS, PROBLEM, Unused("with schedule.policy")] = None
    rate_sigma: Annotated[float, clocks.RATE_SIGMA, _OF_SPEEDS, _UNLESS_MEANS] = 1.0
    mean_latencies: Annotated[Any, _PER_CLIENT, FILE, _OF_SPEEDS] = None
    latency: Annotated[Any, _LATENCY, _OF_CLOCKS] = "exponential"
    latency_shape: Annotated[float | None, POSITIVE, _OF_SOME_LATENCIES] = None
    latency_per_step: Annotated[bool | None, BOOLEAN, _OF_CLOCKS] = None
    one_draw_per_job: Annotated[bool, BOOLEAN, _OF_STEPS] = False
    latency_by_label: Annotated[bool, BOOLEAN, _OF_SPEEDS] = False
    dropout: Annotated[float, clocks.DROPOUT, _OF_CLOCKS] = 0.0
    availability: Annotated[Any, _AVAILABILITY, _OF_CLOCKS, Unused("with schedule.windows")] = None
    period: Annotated[float, POSITIVE, _OF_SPELLS] = 24.0
    online_fraction: Annotated[float, errors.FRACTION, _OF_SPELLS] = 0.5
    windows: Annotated[str | None, PATH, FILE, _OF_CLOCKS] = None
    sampling: Annotated[str, _SAMPLING, OF_SYNC, Unused("with schedule.weights")] = "uniform"
    weights: Annotated[Any, _PER_CLIENT, FILE, OF_SYNC] = None
    upload: Bandwidth = None
    download: Bandwidth = None
    devices: Annotated[str | None, PATH, FILE, PROBLEM, _UNLESS_FIXED] = None
    policy: Annotated[Any, _POLICY, declarations.ROUND_SIZE, _UNLESS_FIXED] = None


@_section(methods.Common, _of_any({name: getattr(algorithms, name) for name in algorithms.__all__}))
class AlgorithmConfig(Section):
    """The server's rule."""

    # The values of those settings of `methods` that no bundled algorithm has.
    _of_methods: Loose = dataclasses.field(default=Extra(), repr=False)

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
    return {name: setting for some in each for name, setting in some.items()}


@_section(Topology)
class TopologyConfig(Section):
    """Edge servers, or a graph in place of the server."""


@_section(Privacy, tags=(Unused("without privacy.clip"),))
class PrivacyConfig(Section):
    """Clipping and noise.

    Attributes:
        clip: Turns [privacy](privacy.md) on: the bound on the L2 norm of each update or, with
            `example`, of each one's gradient.
    """

    clip: Annotated[float | None, POSITIVE] = None


@_section()
class AttackConfig(Section):
    """Clients that send what they like.

    Attributes:
        name: `label_flip`, `sign_flip`, `ipm`, `alie`, `mimic`, or a function. See
            [attacks](algorithms.md#attacks-and-defences).
        fraction: The share of the clients that attack, rounded and drawn with the seed. By default
            0.2.
        clients: Their indices, in place of that.
        strength: The factor of `sign_flip`, `ipm` or `alie`.
        speed: Attackers compute this many times as fast as they otherwise would.
    """

    name: Annotated[Any, attacks.NAME, PROBLEM] = None
    fraction: Annotated[float | None, errors.DECAY, _OF_ATTACK, _UNLESS_NAMED] = None
    clients: Annotated[Any, attacks.CLIENTS, _OF_ATTACK] = None
    strength: Annotated[float | None, attacks.STRENGTH, _OF_ATTACK] = None
    speed: Annotated[float, errors.number(1e-6, 1e6), _OF_ATTACK, _UNLESS_FIXED] = 1.0


@_section(tags=(declarations.MAY_CHANGE,))
class StopConfig(Section):
    """When a run is finished.

    Attributes:
        rounds: The run finishes at the first of these four, and None turns one off. The default
            holds only if you set none of them.
        time: No arrival is taken, and no round made, after this simulated time.
        accuracy: A test accuracy from 0 to 1, for measuring the time to it. The last accuracy is
            then chosen by the test set, so do not report it.
        patience: Evaluations in a row without a better [validation score](runs.md#validation).
            Without `data.validation_fraction`, 0.2 is held out.
    """

    rounds: Annotated[int | None, errors.ROUNDS, PROBLEM] = 100
    time: Annotated[float | None, errors.NON_NEGATIVE, PROBLEM] = None
    accuracy: Annotated[float | None, errors.FRACTION] = None
    patience: Annotated[int | None, errors.EVERY] = None


@_section(tags=(declarations.MAY_CHANGE,))
class CheckpointConfig(Section):
    """What a run folder saves.

    Attributes:
        interval_seconds: Between checkpoints. None saves only at the end.
        keep_best: Keep the model that is best on the validation examples, if there are any.
        allow_changed_code: Resume although your own code [computes something
            else](runs.md#what-a-resume-may-change). It holds for one invocation.
    """

    interval_seconds: Annotated[float | None, errors.NON_NEGATIVE] = 300.0
    keep_best: Annotated[bool, BOOLEAN] = True
    allow_changed_code: Annotated[bool, BOOLEAN] = False


@_section(Execution, tags=(declarations.MAY_CHANGE,))
class ExecutionConfig(Section):
    """How jobs use the hardware."""


@_section(Options)
class Config(Section):
    """An experiment. `Config()` is a complete one, which trains on `digits` in a few seconds.

    Attributes:
        num_clients: N. With the `natural` partition, the data decides.
        timeout: Wall-clock seconds for this invocation, saving included.
        plots: Draw the run's pictures when it finishes. By default a lone run does, and a sweep's
            cell does not.
        tensorboard: Write scalars to `tensorboard/`. Needs the `tensorboard` extra.

    Examples:
        >>> config = Config(num_clients=50)
        >>> config.algorithm.name = "fedbuff"
        >>> config.stop.rounds = 100
    """

    num_clients: Annotated[
        int, errors.CLIENTS | errors.NONE, PROBLEM, Idle("where the data names its clients")
    ] = 20
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    client: ClientConfig = dataclasses.field(default_factory=ClientConfig)
    schedule: ScheduleConfig = dataclasses.field(default_factory=ScheduleConfig)
    algorithm: AlgorithmConfig = dataclasses.field(default_factory=AlgorithmConfig)
    topology: TopologyConfig = dataclasses.field(default_factory=TopologyConfig)
    privacy: PrivacyConfig = dataclasses.field(default_factory=PrivacyConfig)
    attack: AttackConfig = dataclasses.field(default_factory=AttackConfig)
    stop: StopConfig = dataclasses.field(default_factory=StopConfig)
    checkpoint: CheckpointConfig = dataclasses.field(default_factory=CheckpointConfig)
    execution: ExecutionConfig = dataclasses.field(default_factory=ExecutionConfig)
    timeout: Annotated[float | None, POSITIVE, declarations.MAY_CHANGE] = None
    plots: Annotated[bool | None, BOOLEAN, declarations.MAY_CHANGE] = None
    tensorboard: Annotated[bool, BOOLEAN, declarations.MAY_CHANGE] = False
    extra: Loose = Extra()  # the arguments that `load_config` gave to `get_config`
    # Where `load_config` found it, so that a resume can get its Python objects back.
    _file: str | None = dataclasses.field(default=None, repr=False, compare=False)
    _redraw: Loose = dataclasses.field(default=None, repr=False, compare=False)  # its torch module
    _neighbours: Loose = dataclasses.field(default=None, repr=False, compare=False)
