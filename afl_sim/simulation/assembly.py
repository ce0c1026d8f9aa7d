"""The one place that puts the features together, and refuses those that cannot go together."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from afl_sim.aggregators import Aggregator, Population
from afl_sim.aggregators.attacks import Attack, attacked, sees
from afl_sim.algorithms.protocol import Algorithm, count_job_bytes, lacking, require_schedule
from afl_sim.base import errors
from afl_sim.base.records import Tree
from afl_sim.clients.client import count_steps
from afl_sim.clients.preparing import for_model, prepare
from afl_sim.core import SERVER, Spec
from afl_sim.data import Data
from afl_sim.features import (
    attacks,
    baselines,
    example_privacy,
    messages,
    privacy,
    rounds,
    skipping,
    transfers,
)
from afl_sim.features.options import Options
from afl_sim.models.task import Task
from afl_sim.privacy.accountant import Accountant
from afl_sim.privacy.client_accounts import ClientAccounts
from afl_sim.privacy.settings import NotPrivateError, Privacy
from afl_sim.simulation import needs, networks
from afl_sim.simulation.needs import Needs
from afl_sim.simulation.star import Star
from afl_sim.timing.schedule import Schedule, clocks_of, for_workload, mean_latencies, setting_names
from afl_sim.timing.workload import Workload
from afl_sim.topologies.settings import Topology


class Assembled(NamedTuple):
    star: Star
    data: Data  # and the algorithm, as a baseline has changed them
    algorithm: Algorithm
    attack: Attack | None
    job_bytes: tuple[int, int] | None  # up and down for the widest client, if they are counted
    accountant: Accountant | ClientAccounts | None
    needs: Needs


def assemble(
    task: Task,
    data: Data,
    schedule: Schedule,
    algorithm: Algorithm,
    options: Options,
    private: Privacy | None,
    attack: Attack | None,
    topology: Topology | None,
    reads_examples: bool,
) -> Assembled:
    _check_parts(data, schedule, algorithm)
    _check_privacy(private, options)
    # The one is a change to the clients' training, and the other to the server's rule.
    of_examples, private = (
        (private, None) if private and private.unit == "example" else (None, private)
    )
    topology = networks.chosen(topology, algorithm, schedule, options, private)
    _check_features(algorithm, options, private, attack)
    if data.groups is not None and not of_examples:
        data = copy.copy(data)
        data.groups = None
    if algorithm.baseline:
        data, schedule, algorithm = baselines.rearranged(data, schedule, algorithm)
    trained_on, seed = data, options.seed
    if attack:
        trained_on, schedule = attacks.rearranged(data, schedule, attack)
    training, model, one = prepare(task, trained_on, algorithm.client, seed, algorithm.models)
    if of_examples:
        training = example_privacy.training_with(
            of_examples, training, (training.one_model(model[0]), model[1])
        )
    work = _read_only(data.sizes), _read_only(count_steps(training.client, data.units))
    workload = Workload(*work, training.batch_size)
    names, latencies = setting_names(schedule, workload), mean_latencies(schedule)
    training = needs.with_widths(training.replace(setting_names=names), algorithm, one, latencies)
    sizes = data.num_clients, schedule.buffer_size, len(data.clients), schedule.traits.rounds_vary
    # Without the transfers at first, whose size depends on what the rule shares.
    population = Population(*sizes, latencies)
    star = Star(training, algorithm.aggregator, population, schedule, model, seed)
    star, needed = needs.met(star, reads_examples)
    training, population = star.training, star.population
    needs.check_filler(star)
    refusals = _check_method(star, algorithm, one, options, private, attack)
    if private or of_examples:
        refusals |= {
            name: privacy.NO_QUESTIONS.format(name) for name in ("losses", "probe", "messages")
        }
    features: list[Any] = [rounds.with_totals] * options.eval_totals
    accountant: Any = None
    job_bytes = times = None
    has_bandwidth = schedule.traits.has_transfers or bool(
        topology and topology.edge_bandwidth is not None
    )
    if options.count_bytes or has_bandwidth:
        job_bytes, each = _job_bytes(star, algorithm, one, needed.message)
        times = transfers.times(schedule, *each)
    clocks, recorded = clocks_of(schedule), messages.recorded(needed.message)
    slowdown = needs.slowdown(star, needed, clocks.steps is not None) if clocks else None
    if not recorded:
        refusals.setdefault("messages", messages.NOT_RECORDED)
    elif schedule.traits.may_ask:
        features.append(messages.recording)
    workload = workload._replace(transfer_times=times, slowdown=slowdown, refusals=refusals)
    workload = workload._replace(setting_names=names, messages=recorded)
    schedule = for_workload(schedule, workload)
    population = population.replace(mean_latencies=mean_latencies(schedule))
    star = star.replace(schedule=schedule, population=population)
    if private is not None:
        accountant = privacy.accountant_for(
            private, star.aggregator, training, model, population, schedule, workload
        )
        star = star.replace(aggregator=accountant.rule)
        privacy.refuse_side_channels(star.spec)
        features.append(functools.partial(privacy.accounting, accountant=accountant))
    if topology:
        star = networks.around(star, topology, algorithm, attack)
    elif attack:
        star = star.replace(aggregator=attacked(star.aggregator, attack, schedule.traits.is_sync))
    if of_examples:
        star, accountant = _with_noise(star)
        features.append(functools.partial(example_privacy.accounting, accounts=accountant))
    if job_bytes:
        counting = star.network.counting if star.network else transfers.counting
        features.insert(options.eval_totals, lambda spec: counting(spec, *each))
    if attack:
        features.append(functools.partial(attacks.counting, attack=attack))
    if options.extend:
        features.append(functools.partial(_extended, options.extend))
    features += [skipping.skipping] * options.skip_nonfinite
    star = star.replace(features=tuple(features))
    return Assembled(star, data, algorithm, attack, job_bytes, accountant, needed)


def with_algorithm(built: Assembled, algorithm: Algorithm) -> Star:
    """For a scan of the simulation's plans. The algorithm may hold tracers."""
    if not isinstance(algorithm, Algorithm):
        raise errors.ArgumentError("algorithm", "must be an afl.Algorithm.")
    star, rule = built.star, algorithm.aggregator
    training = star.training.replace(client=algorithm.client)
    names = "steps", "epochs", "batch_size"
    for name, given, planned in zip(names, training.work, star.training.work, strict=True):
        if given != planned:
            problem = f"must have the plan's {name}, {planned}, not {given}."
            raise errors.ArgumentError("algorithm's client", problem)
    if built.accountant or algorithm.baseline or built.algorithm.baseline:
        raise errors.InputError(
            "A plan with privacy, or of local or centralized, holds for its own algorithm only. "
            "Build a simulation for each."
        )
    if star.network:
        star = star.replace(network=star.network.under(algorithm))
    elif algorithm.gossip or algorithm.cloud:
        raise errors.ArgumentError("algorithm", "needs a topology, and the plan is a star's.")
    elif built.attack:
        rule = attacked(rule, built.attack, star.schedule.traits.is_sync)
    for name in ("models", "widths", "rolling"):
        if (given := getattr(algorithm, name)) != (ours := getattr(built.algorithm, name)):
            raise errors.ArgumentError("algorithm", f"must have the {name} {ours}, not {given}.")
    one = training.one_model(star.model[0]), star.model[1]
    other, needed = needs.met(star.replace(training=for_model(training, one), aggregator=rule))
    clocks, ours = clocks_of(star.schedule), (star.training.client.cost, *built.needs[1:])
    if clocks and clocks.steps is not None and (other.training.client.cost, *needed[1:]) != ours:
        problem = "costs another time than the plan's jobs take. Build a simulation with it."
        raise errors.ArgumentError("algorithm", problem)
    if built.job_bytes and not _sends_alike(built, other, algorithm, one, needed.message):
        problem = "sends other bytes than the plan has counted. Build a simulation with it."
        raise errors.ArgumentError("algorithm", problem)
    return other


def _sends_alike(built: Assembled, other: Star, algorithm: Algorithm, *shapes: Any) -> bool:
    """`shapes` are those of one model, and of the other's message."""
    ours = _job_bytes(built.star, built.algorithm, shapes[0], built.needs.message)[1]
    return np.array_equal(_job_bytes(other, algorithm, *shapes)[1], ours)


def _with_noise(star: Any) -> tuple[Star, ClientAccounts]:
    """For each example. A budget's noise follows from the schedule, which is now complete."""
    star = star.replace(screen=example_privacy.without_losses)
    privacy.refuse_side_channels(star.spec)
    accounts = example_privacy.accounts_for(star.training, star.spec)
    return star.replace(training=star.training.replace(noise=np.float32(accounts.noise))), accounts


def _job_bytes(star: Star, algorithm: Algorithm, one: Any, message: Tree) -> tuple[Any, Any]:
    """Up and down: for the widest client, and for all, as arrays if they differ."""
    shared, widths = star.spec.shapes[SERVER]["model"]["shared"], star.training.widths
    algorithm = algorithm.replace(client=star.training.client)
    if algorithm.gossip:  # whose peers send whole models
        algorithm = algorithm.replace(upload_bytes="dense")
    models = [narrow.shapes for narrow in widths.models] if widths else [one]
    found = [count_job_bytes(algorithm, model, shared, message) for model in models]
    return found[0], np.array(found)[widths.of_clients].T if widths else found[0]


def _check_method(
    star: Star, algorithm: Algorithm, one: Any, options: Options, private: Any, attack: Any
) -> dict[str, str]:
    """Gives the reasons why a policy may not make some of its calls."""
    client, data = star.training.client, star.training.data
    if private:
        privacy.refuse_further_paths(algorithm.replace(client=client))  # after `for_layers`
        return {}
    if (algorithm.models or 1) > 1 and jax.tree.leaves(one[1]) and not client.keeps_stats:
        raise errors.InputError(
            "Several models cannot share one set of BatchNorm's statistics: set client.keeps_stats."
        )
    if algorithm.baseline or not client.personal or needs.has_server_model(star.training, one):
        return {}
    refused = {"an attack": attack, "eval_train": options.eval_train}
    refused["test_shared_model"] = options.test_shared_model
    refused["test examples of clients that do not train"] = (data.test_clients < 0).any()
    reason = "This method trains no single model at the server, so it cannot go with {}."
    for name in (name for name, is_there in refused.items() if is_there):
        raise errors.InputError(reason.format(name))
    return {"probe": reason.format("server.probe")}


def _check_parts(data: Data, schedule: Schedule, algorithm: Algorithm) -> None:
    if not isinstance(algorithm.aggregator, Aggregator):
        raise errors.ArgumentError("aggregator", "must be an afl.aggregators.Aggregator.")
    if data.num_clients != schedule.num_clients:
        raise errors.InputError(
            f"The data has {data.num_clients} clients, but the schedule {schedule.num_clients}."
        )
    # Another B, bound or policy is the user's choice, but a mode without any is an oversight.
    if "mode" in dict(schedule.traits.settings):
        unset = {k: pair for k, pair in lacking(algorithm, schedule).items() if pair[1] is None}
        require_schedule(unset, "Make the schedule with it: a policy goes to afl.timing.custom.")


def _check_privacy(private: Any, options: Options) -> None:
    if not isinstance(private, Privacy | None):
        raise errors.ArgumentError("privacy", "must be an afl.Privacy.")
    if private and options.skip_nonfinite:
        reason = "what is skipped, and so a divisor, would depend on the data"
        raise NotPrivateError("skip_nonfinite", reason)
    if private and options.extend:
        raise NotPrivateError("extend", "an extension could carry a client's data past the noise")


def _check_features(algorithm: Algorithm, options: Options, private: Any, attack: Any) -> None:
    if private:
        privacy.refuse_further_paths(algorithm)
    if algorithm.baseline and private:
        raise errors.InputError(f"{algorithm.baseline} sends no updates to make private.")
    if algorithm.baseline and attack:
        raise errors.InputError("local and centralized have no updates for an attack to replace.")
    if options.extend and (attack or algorithm.baseline):
        name = algorithm.baseline or "An attack"
        raise errors.InputError(f"{name} is made for a plain star, so it cannot go with extend.")
    if private and isinstance(attack, Attack) and sees(attack):
        raise NotPrivateError("this attack", "what it sends would reveal honest clients' updates")


def _extended(extend: Callable[[Spec], Spec], spec: Spec) -> Spec:
    if not isinstance(extended := extend(spec), Spec):
        raise errors.ArgumentError("extend", f"must give a Spec, not {extended!r:.60}.")
    for name, link in extended.links.items():
        if link.sizes is not None and not np.array_equal(link.sizes, np.uint32(link.sizes)):
            raise errors.InputError(f"The sizes of the link {name} must be whole numbers.")
    return extended


def _read_only(array: Any) -> Any:
    """Policies get it."""
    view = array.view()
    view.flags.writeable = False
    return view
