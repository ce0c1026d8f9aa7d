"""From a config to a simulation."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Iterator

import optax

from afl_sim import aggregators, algorithms
from afl_sim.algorithms import Algorithm
from afl_sim.algorithms.compression import error_feedback
from afl_sim.base import errors
from afl_sim.base.declarations import OF_CLIENT, declared
from afl_sim.clients import Client
from afl_sim.data import Dataset
from afl_sim.data.dataset import Notes
from afl_sim.drivers.options import Execution
from afl_sim.drivers.sharing import KernelCache
from afl_sim.experiment.settings import datasets, idle, methods, provenance, schedules, tasks
from afl_sim.experiment.settings.attackers import make_attack
from afl_sim.experiment.settings.config import clone, resolved, settings, validate, with_defaults
from afl_sim.experiment.settings.initial import starting_from
from afl_sim.experiment.settings.reuse import Reuse
from afl_sim.experiment.settings.sections import OPTIMIZERS, ClientConfig, Config
from afl_sim.experiment.settings.targets import require_public_classes
from afl_sim.features.options import Options
from afl_sim.privacy.settings import RULE, NotPrivateError, Privacy
from afl_sim.simulation import Simulation, inspection
from afl_sim.simulation.needs import HOOKS
from afl_sim.topologies.settings import Topology


@dataclasses.dataclass(frozen=True)
class Built:
    """A simulation, its dataset, its config with every open choice filled in, and its scaling."""

    simulation: Simulation
    dataset: Dataset
    config: Config
    scaling: str
    signature: tasks.Signature


def build(config: Config, cache: KernelCache | None = None) -> Simulation:
    """The simulation that `config` describes. Later changes to the config do not reach it.

    Simulations that are built with the same `cache` share what they compile.
    """
    built = assemble(config, Reuse(cache))
    check_intent(config, built, is_new=True)
    return built.simulation


def check_intent(config: Config, built: Built, is_new: bool) -> None:
    """For what can be built, but may not be meant. A stored run has been asked its questions."""
    idle.check(config, built.config, is_new)
    provenance.check(built.config, built.dataset, config.privacy.public_initial or not is_new)


def assemble(config: Config, reuse: Reuse | None = None, noise: float | None = None) -> Built:
    """`noise` is the multiplier that an earlier part of the run found for `privacy.epsilon`."""
    validate(config)
    given = with_defaults(config).schedule
    config, notes, reuse = resolved(config), Notes(), reuse or Reuse()
    privacy = _privacy(config, noise)
    if config._neighbours:
        config._neighbours.install()
    make_algorithm(clone(config))  # for its faults, before the slow stages
    with _fields("data"), _fields("model"):
        dataset = datasets.load(config, notes, reuse)
        dataset, task, ids, signature = tasks.make(config, dataset, notes, reuse)
        if config.model.initial is not None:
            task = starting_from(task, config.model, dataset, notes)
        federated, scaling = datasets.deal_out(config, dataset, ids, notes, reuse)
        require_public_classes(config, dataset, federated)
    size = schedules.buffer_size(config, given, dataset, federated.num_clients)
    config.schedule.buffer_size = config.schedule.sample_size = size
    with _fields("attack"):
        attack = make_attack(config, notes)
    algorithm = make_algorithm(config)
    dataset = dataclasses.replace(dataset, notes=[*dataset.notes, *notes.lines])
    fast = list(attack.clients) if attack and config.attack.speed != 1 else []
    with _fields("schedule"):
        schedule = schedules.make(config, dataset, federated, algorithm.client, fast, reuse)
    options = {name: getattr(config, name) for name in declared(Options)}
    topology = Topology(**{name: getattr(config.topology, name) for name in declared(Topology)})
    options |= {"privacy": privacy, "attack": attack, "topology": topology}
    with _fields("execution"), _fields("schedule"), _naming_the_rule(config):
        execution = dataclasses.asdict(config.execution)
        options["execution"] = Execution(**execution, cache=reuse.kernels)
        with tasks.listing_features(dataset):
            simulation = Simulation(task, federated, schedule, algorithm, **options)
    if config.stop.accuracy is not None:
        inspection.require_accuracy(simulation, "stop.accuracy")
    return Built(simulation, dataset, config, scaling, signature)


def make_algorithm(config: Config) -> Algorithm:
    """Also fills in its settings in `config`, which is a resolved one."""
    with _fields("algorithm"):
        return _algorithm(config, _client(config.client))


@contextlib.contextmanager
def _fields(section: str) -> Iterator[None]:
    """Reports a bad argument under the name of the setting that it came from."""
    try:
        yield
    except errors.ArgumentError as error:
        path = f"{section}.{'latency_shape' if error.name == 'shape' else error.name}"
        if path not in settings(Config()):
            raise
        raise errors.ArgumentError(path, error.problem) from None


@contextlib.contextmanager
def _naming_the_rule(config: Config) -> Iterator[None]:
    try:
        yield
    except NotPrivateError as error:
        has_hooks = any(getattr(config.client, name) for name in HOOKS)
        if error.subject.startswith("local.") and not has_hooks:
            subject = f"algorithm.name={config.algorithm.name}, by {error.subject},"
            raise NotPrivateError(subject, error.reason) from None
        if error.subject == "client.send" and not config.client.send:
            raise NotPrivateError(f"algorithm.name={config.algorithm.name}", error.reason) from None
        if error.subject != RULE:
            raise
        if (rule := config.algorithm).aggregator:
            raise NotPrivateError("algorithm.aggregator", error.reason) from None
        reason = error.reason
        if (
            rule.name in algorithms.__all__ and config.privacy.unit == "client"
        ):  # whose code is not the user's to mend
            reason = reason.partition(", as it uses")[0].replace("its add", "its rule")
            reason += ". Choose a rule that sums, such as fedbuff"
        raise NotPrivateError(f"algorithm.name={rule.name}", reason) from None


def _privacy(config: Config, noise: float | None) -> Privacy | None:
    given, stop = config.privacy, config.stop
    if given.clip is None:
        return None
    if config.schedule.latency_by_label:
        reason = "who arrives when counts as public, and would depend on the clients' labels"
        raise NotPrivateError("schedule.latency_by_label", reason)
    has_end = stop.rounds is not None or stop.time is not None or ends_by_itself(config)
    if given.epsilon is not None and not has_end:
        raise errors.ArgumentError("privacy.epsilon", "needs stop.rounds or stop.time.")
    privacy = Privacy(**dataclasses.asdict(given), rounds=stop.rounds, time=stop.time)
    return privacy if given.epsilon is None else privacy.replace(noise_multiplier=noise)


def ends_by_itself(config: Config) -> bool:
    return config.schedule.arrivals is not None or config.schedule.max_jobs is not None


def _client(config: ClientConfig) -> Client:
    optimizer, rate = config.optimizer, config.learning_rate
    if isinstance(optimizer, str):
        optimizer = OPTIMIZERS[optimizer]
    if decouples := config.optimizer == "adamw":
        optimizer = functools.partial(optimizer, weight_decay=config.weight_decay)
    if config.momentum:
        optimizer = functools.partial(optimizer, momentum=config.momentum)
    if config.learning_rate_decay != 1:
        rate = optax.exponential_decay(rate, 1, config.learning_rate_decay)
    given = {name: getattr(config, name) for name in declared(Client)}
    given |= {"steps": config.steps or 1, "learning_rate": rate, "optimizer": optimizer}
    return Client(**given | {"weight_decay": 0.0} if decouples else given)


def _algorithm(whole: Config, client: Client) -> Algorithm:
    config = whole.algorithm
    known, whose = methods.settings(config.name, config.methods), config.name
    if config.aggregator is not None:
        known = {name: setting for name, setting in known.items() if OF_CLIENT in setting.tags}
        whose = f"{config.name} with algorithm.aggregator"
    for path, value in settings(whole).items():
        if (name := path.removeprefix("algorithm.")) in (path, *methods.OF_EVERY_ALGORITHM):
            continue
        if name not in known and value is not None:
            problem = f"is not used by {whose}, which takes {', '.join(known) or 'no settings'}."
            raise errors.ArgumentError(path, problem)
        if name in known and value is None:
            if known[name].default is inspect.Parameter.empty:
                problem = f"must be set, as {whose} has no default for it."
                hint = " A function of the buffer goes into afl.aggregators.buffered first."
                raise errors.ArgumentError(path, problem + hint * (name == "arrivals"))
            setattr(config, name, known[name].default)
    make = methods.find(config.name, config.methods)
    algorithm = make(client, **{name: getattr(config, name) for name in known})
    if not isinstance(algorithm, Algorithm):
        problem = f"{config.name} must return an afl.Algorithm(client, aggregator)"
        raise errors.InputError(f"algorithm.methods: {problem}, not {type(algorithm).__name__}.")
    for name in ("steps", "epochs", "batch_size"):
        if (value := getattr(algorithm.client, name)) != getattr(client, name):
            raise errors.InputError(
                f"{config.name} sets client.{name} itself, unseen by the settings and by a sweep. "
                f'Leave it, and write @afl.with_defaults({{"client.{name}": {value}}}).'
            )
    if config.aggregator and algorithm.models:
        problem = f"cannot replace that of {config.name}, which moves each of several models."
        raise errors.ArgumentError("aggregator", problem)
    rule = config.aggregator or algorithm.aggregator
    if config.error_feedback:
        algorithm = algorithm.replace(client=error_feedback(algorithm.client, config.transform))
    elif config.transform:
        rule = aggregators.transformed(rule, config.transform)
    stated = algorithm.upload_bytes if config.upload_bytes is None else config.upload_bytes
    return algorithm.replace(aggregator=rule, upload_bytes=stated)
