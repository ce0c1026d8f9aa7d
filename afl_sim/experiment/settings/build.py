"""From a config to a simulation."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator

import numpy as np
import optax

from afl_sim import aggregators, algorithms
from afl_sim.aggregators.attacks import Attack
from afl_sim.algorithms import Algorithm
from afl_sim.algorithms.compression import error_feedback
from afl_sim.base import errors
from afl_sim.base.declarations import declared
from afl_sim.clients import Client
from afl_sim.clients.client import HOOKS
from afl_sim.data import Dataset
from afl_sim.data.dataset import Notes
from afl_sim.drivers.options import Execution
from afl_sim.drivers.sharing import KernelCache
from afl_sim.experiment.settings import attackers, datasets, initial, schedules, targets, tasks
from afl_sim.experiment.settings.config import (
    OPTIMIZERS,
    AlgorithmConfig,
    ClientConfig,
    Config,
    brought_by_algorithm,
    clone,
    resolved,
    settings,
    validate,
    values,
)
from afl_sim.experiment.settings.reuse import Reuse
from afl_sim.privacy.settings import RULE, NotPrivateError, Privacy
from afl_sim.simulation import Simulation

_log = logging.getLogger(__name__)

_OF_EVERY_ALGORITHM = ("name", "aggregator", "transform", "error_feedback", "upload_bytes")
# What a replayed file has already decided.
_TIMING = (
    "mean_latencies latency latency_per_step latency_by_label dropout availability windows "
    "concurrency max_staleness sampling weights over_selection"
)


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
    return assemble(config, Reuse(cache)).simulation


def assemble(config: Config, reuse: Reuse | None = None, noise: float | None = None) -> Built:
    """`noise` is the multiplier that an earlier part of the run found for `privacy.epsilon`."""
    validate(config)
    privacy = _privacy(config, noise)
    given, config, notes, reuse = config, resolved(config), Notes(), reuse or Reuse()
    if config._neighbours:
        config._neighbours.install()
    make_algorithm(clone(config))  # for its faults, before the slow stages
    with _fields("data"), _fields("model"):
        dataset = datasets.load(config, notes, reuse)
        dataset, task, ids, signature = tasks.make(config, dataset, notes, reuse)
        if config.model.initial is not None:
            task = initial.starting_from(task, config.model, dataset, notes)
        federated, scaling = datasets.deal_out(config, dataset, ids, notes, reuse)
        targets.require_public_classes(config, dataset, federated)
    if config.schedule.buffer_size == "all":
        config.schedule.buffer_size = config.schedule.sample_size = federated.num_clients
    attack = _attack(config, notes)
    algorithm = make_algorithm(config)
    dataset = dataclasses.replace(dataset, notes=[*dataset.notes, *notes.lines])
    if config.algorithm.name == "local" and (orphans := (federated.test_clients < 0).sum()):
        raise errors.InputError(
            f"algorithm.name=local has no model for the {orphans:,} test examples whose clients "
            "do not train."
        )
    with _fields("schedule"):
        client = algorithm.client
        inputs = [*values(config.schedule), config.seed, federated]
        inputs += client.steps, client.epochs, client.batch_size
        fast = list(attack.clients) if attack and config.attack.speed != 1 else []
        inputs += fast, config.attack.speed, config.algorithm.name, config.algorithm.groups
        make = functools.partial(schedules.make, config, dataset, federated, client, fast)
        schedule = reuse.stage("schedule", inputs, lambda _: make(), notes)
    with _fields("execution"), _fields("schedule"), _naming_the_rule(config):
        simulation = Simulation(
            task,
            federated,
            schedule,
            algorithm,
            seed=config.seed,
            eval_every=config.eval_every,
            eval_interval=config.eval_interval,
            eval_train=config.eval_train,
            eval_batch_size=config.eval_batch_size,
            eval_per_class=config.eval_per_class,
            eval_per_client=config.eval_per_client,
            eval_totals=config.eval_totals,
            test_shared_model=config.test_shared_model,
            count_bytes=config.count_bytes,
            privacy=privacy,
            attack=attack,
            report=config.report,
            skip_nonfinite=config.skip_nonfinite,
            execution=Execution(**dataclasses.asdict(config.execution), cache=reuse.kernels),
        )
    _warn_of_idle_settings(given, config)
    if config.algorithm.upload_bytes is not None and not simulation.parts.job_bytes:
        _log.warning("algorithm.upload_bytes has no effect without count_bytes or a bandwidth.")
    if config.stop.accuracy is not None:
        simulation.parts.evaluator.require_accuracy("stop.accuracy", simulation.parts.shapes)
    return Built(simulation, dataset, config, scaling, signature)


def make_algorithm(config: Config) -> Algorithm:
    """Also fills in its settings in `config`, which is a resolved one."""
    with _fields("algorithm"):
        return _algorithm(config.algorithm, _client(config.client))


def _attack(config: Config, notes: Notes) -> Attack | None:
    """Also fills in the defence's settings that follow from it."""
    with _fields("attack"):
        attack = attackers.make(config)
    for name, value in attackers.defaults(config, attack).items():
        if getattr(config.algorithm, name) is None:
            setattr(config.algorithm, name, value)
            notes.add(f"algorithm.{name} is {value:g}, which follows from the attack.")
    return attack


def _warn_of_idle_settings(given: Config, config: Config) -> None:
    """These are not refused, because one flag that switches the mode or source leaves them set."""
    schedule, found, defaults = given.schedule, settings(given), settings(Config())
    idle, place = {}, "with a policy" if schedule.policy else f"in {schedule.mode} mode"
    if schedule.policy is not None:
        idle["schedule.mode"] = place
    for name in ("schedule.buffer_size", "schedule.sample_size"):
        if found[name] not in (config.schedule.buffer_size, "all"):
            idle[name] = f"{place}, where B is {config.schedule.buffer_size}"
    if config.data.partition not in ("dirichlet", "skewed"):
        idle["data.min_examples"] = f"on the {config.data.partition} partition"
        if config.data.partition != "dirichlet_equal":
            idle["data.alpha"] = idle["data.min_examples"]
    if schedule.arrivals is not None:
        idle |= {f"schedule.{name}": "on replayed arrivals" for name in _TIMING.split()}
    if config.attack.name is None:
        idle |= {path: "without attack.name" for path in found if path.startswith("attack.")}
    for path, where in idle.items():
        if found[path] is not False and not np.array_equal(found[path], defaults[path]):
            _log.warning("%s has no effect %s.", path, where)
    used = settings(config)
    if config.client.epochs:
        used["client.steps"] = f"{config.client.epochs} epochs"
    for path, value in brought_by_algorithm(config).items():
        if used[path] != value and (value, used[path]) != ("all", config.num_clients):
            facts = path, used[path], config.algorithm.name, value
            _log.warning("%s is %s here, where %s alone has %s.", *facts)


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
        if error.subject != RULE:
            raise
        own = config.algorithm
        name = "algorithm.aggregator" if own.aggregator else f"algorithm.name={own.name}"
        raise NotPrivateError(name, error.reason) from None


def _privacy(config: Config, noise: float | None) -> Privacy | None:
    own, stop = config.privacy, config.stop
    if own.clip is None:
        return None
    if config.schedule.latency_by_label:
        reason = "who arrives when counts as public, and would depend on the clients' labels"
        raise NotPrivateError("schedule.latency_by_label", reason)
    if own.epsilon is not None and stop.rounds is stop.time is None and not ends_by_itself(config):
        raise errors.ArgumentError("privacy.epsilon", "needs stop.rounds or stop.time.")
    privacy = Privacy(**dataclasses.asdict(own), rounds=stop.rounds, time=stop.time)
    return privacy if own.epsilon is None else privacy.replace(noise_multiplier=noise)


def ends_by_itself(config: Config) -> bool:
    return config.schedule.arrivals is not None or config.schedule.max_jobs is not None


def _client(config: ClientConfig) -> Client:
    optimizer, rate = config.optimizer, config.learning_rate
    if isinstance(optimizer, str):
        optimizer = OPTIMIZERS[optimizer]
    if config.momentum:
        optimizer = functools.partial(optimizer, momentum=config.momentum)
    if config.learning_rate_decay != 1:
        rate = optax.exponential_decay(rate, 1, config.learning_rate_decay)
    return Client(
        steps=config.steps or 1,
        epochs=config.epochs,
        batch_size=config.batch_size,
        learning_rate=rate,
        weight_decay=config.weight_decay,
        optimizer=optimizer,
        keep_optimizer_state=config.keep_optimizer_state,
        rule=config.rule,
        reads_memory=config.reads_memory,
        keeps_stats=config.keeps_stats,
        **{name: getattr(config, name) for name in HOOKS},
    )


def _algorithm(config: AlgorithmConfig, client: Client) -> Algorithm:
    make = getattr(algorithms, str(config.name))
    known, whose = declared(make), config.name
    if config.aggregator is not None:
        known = {name: setting for name, setting in known.items() if setting.of_client}
        whose = f"{config.name} with algorithm.aggregator"
    for name in (field.name for field in dataclasses.fields(config)):
        if name in known and getattr(config, name) is None:
            setattr(config, name, known[name].default)
        elif name not in (*known, *_OF_EVERY_ALGORITHM) and getattr(config, name) is not None:
            problem = f"is not used by {whose}, which takes {', '.join(known) or 'no settings'}."
            raise errors.ArgumentError(name, problem)
    algorithm = make(client, **{name: getattr(config, name) for name in known})
    rule = config.aggregator or algorithm.aggregator
    if config.error_feedback:
        algorithm = algorithm.replace(client=error_feedback(algorithm.client, config.transform))
    elif config.transform:
        rule = aggregators.transformed(rule, config.transform)
    return algorithm.replace(aggregator=rule, upload_bytes=config.upload_bytes)
