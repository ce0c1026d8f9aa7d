"""The one place that puts the features together, and refuses those that cannot go together."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from afl_sim.aggregators import Aggregator, Population
from afl_sim.aggregators.attacks import Attack, attacked, sees
from afl_sim.algorithms.protocol import Algorithm, count_job_bytes, lacking, require_schedule
from afl_sim.base import errors
from afl_sim.clients.client import count_steps
from afl_sim.clients.preparing import for_model, prepare
from afl_sim.core import SERVER, Spec
from afl_sim.data import Data
from afl_sim.features import attacks, baselines, privacy, rounds, skipping, transfers
from afl_sim.features.options import Options
from afl_sim.models.task import Task
from afl_sim.privacy.accountant import Accountant
from afl_sim.privacy.settings import NotPrivateError, Privacy
from afl_sim.simulation.star import Star
from afl_sim.timing.schedule import Schedule, for_workload, mean_latencies
from afl_sim.timing.workload import Workload


class Assembled(NamedTuple):
    star: Star
    data: Data  # and the algorithm, as a baseline has changed them
    algorithm: Algorithm
    attack: Attack | None
    job_bytes: tuple[int, int] | None  # up and down, if they are counted
    accountant: Accountant | None


def assemble(
    task: Task,
    data: Data,
    schedule: Schedule,
    algorithm: Algorithm,
    options: Options,
    private: Privacy | None,
    attack: Attack | None,
) -> Assembled:
    _check_parts(data, schedule, algorithm)
    _check_features(algorithm, options, private, attack)
    if algorithm.baseline:
        data, schedule, algorithm = baselines.rearranged(data, schedule, algorithm)
    trained_on, seed = data, options.seed
    if attack:
        trained_on, schedule = attacks.rearranged(data, schedule, attack)
    training, model, narrow = prepare(task, trained_on, algorithm.client, seed)
    sizes = data.num_clients, schedule.buffer_size, len(data.clients), schedule.traits.rounds_vary
    # Without the transfers at first, whose size depends on what the rule shares.
    population = Population(*sizes, mean_latencies(schedule))
    star = Star(training, algorithm.aggregator, population, schedule, model, seed)
    features: list[Any] = [rounds.with_totals] * options.eval_totals
    job_bytes = accountant = None
    if options.count_bytes or schedule.traits.has_transfers:
        shared = star.spec.shapes[SERVER]["model"]["shared"]
        job_bytes = count_job_bytes(algorithm.replace(client=training.client), narrow, shared)
        features.append(lambda spec: transfers.counting(spec, *job_bytes))
    work = _read_only(data.sizes), _read_only(count_steps(training.client, data.sizes))
    times = job_bytes and transfers.times(schedule, *job_bytes)
    workload = Workload(*work, training.batch_size, times, privacy.NO_QUESTIONS if private else "")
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
    if attack:
        star = star.replace(aggregator=attacked(star.aggregator, attack, schedule.traits.is_sync))
        features.append(functools.partial(attacks.counting, attack=attack))
    if options.extend:
        features.append(functools.partial(_extended, options.extend))
    features += [skipping.skipping] * options.skip_nonfinite
    star = star.replace(features=tuple(features))
    return Assembled(star, data, algorithm, attack, job_bytes, accountant)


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
    if built.accountant or built.job_bytes or algorithm.baseline or built.algorithm.baseline:
        raise errors.InputError(
            "A plan with privacy or counted bytes, or of local or centralized, holds for its "
            "own algorithm only. Build a simulation for each."
        )
    rule = attacked(rule, built.attack, star.schedule.traits.is_sync) if built.attack else rule
    return star.replace(training=for_model(training, star.model), aggregator=rule)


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


def _check_features(algorithm: Algorithm, options: Options, private: Any, attack: Any) -> None:
    if algorithm.baseline and private:
        raise errors.InputError(f"{algorithm.baseline} sends no updates to make private.")
    if algorithm.baseline and attack:
        raise errors.InputError("local and centralized have no updates for an attack to replace.")
    if private and options.skip_nonfinite:
        reason = "what is skipped, and so a divisor, would depend on the data"
        raise NotPrivateError("skip_nonfinite", reason)
    if private and options.extend:
        raise NotPrivateError("extend", "an extension could carry a client's data past the noise")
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
