"""What an algorithm is, the settings that many have, and the bytes of its jobs."""

import dataclasses
import functools
import math
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ParamSpec

from afl_sim.aggregators import Aggregator
from afl_sim.base import errors, traffic
from afl_sim.base.declarations import OF_CLIENT
from afl_sim.base.records import Record, Tree, count_bytes
from afl_sim.clients.client import Client
from afl_sim.clients.composition import effect_of
from afl_sim.models.widths import WIDTHS
from afl_sim.timing import Schedule

Arguments = ParamSpec("Arguments")
Positive = Annotated[float, errors.POSITIVE]
Decay = Annotated[float, errors.DECAY]
ServerRate = Positive
Pull = Annotated[float, errors.NON_NEGATIVE, OF_CLIENT]
Temperature = Annotated[float, errors.POSITIVE, OF_CLIENT]
MODELS = errors.whole(1, 100)
UPLOAD_BYTES = errors.NON_NEGATIVE | errors.one_of(["dense"])


@dataclasses.dataclass(frozen=True)
class Algorithm(Record):
    """How clients train, and what the server does with their updates.

    Args:
        client: what a job does.
        aggregator: the server's rule.
        upload_bytes: the size of an update, for a compressor of your own.
        baseline: set by `local` and `centralized`, which change the schedule.
        made_for: set by `with_defaults`: the settings that it belongs with.
        models: a version is [this many models](extending.md#several-models-and-widths).
        widths: shares of each hidden layer's units. The slowest clients get the narrowest.
        rolling: with `widths`, a client's units move on by one with each version.
        cloud: with [edge servers](topologies.md), the cloud's rule, unless the topology has one.
        gossip: set by `dsgd`, `adpsgd` and `sgp`: how the peers of a graph swap their models.

    Examples:
        >>> from afl_sim.aggregators import median
        >>> algorithm = Algorithm(Client(steps=5), median())
    """

    client: Client
    aggregator: Aggregator
    upload_bytes: float | None = None
    baseline: str | None = None
    made_for: tuple[tuple[str, Any], ...] = ()
    models: int | None = None
    widths: Sequence[float] | None = None
    rolling: bool = False
    cloud: Aggregator | None = None
    gossip: str | None = None

    def __post_init__(self) -> None:
        (MODELS | errors.NONE).check(models=self.models)
        (WIDTHS | errors.NONE).check(widths=self.widths)
        if self.models and self.widths:
            raise errors.ArgumentError("widths", "cannot go with several models.")
        if self.rolling and not self.widths:
            raise errors.ArgumentError("rolling", "needs widths.")
        if self.widths and max(self.widths) < 1 and not self.rolling:
            problem = "must include 1, or the server's model would be scored with untrained units."
            raise errors.ArgumentError("widths", problem)


def message_of(client: Client, name: str) -> Callable[[Tree], Tree]:
    """Takes the part of a message that the method of that name sends, which wraps `client`."""
    return operator.itemgetter(name) if client.send else lambda message: message


def with_defaults(
    settings: Mapping[str, Any],
) -> Callable[[Callable[Arguments, Algorithm]], Callable[Arguments, Algorithm]]:
    """Gives a method the schedule or the local work that belongs to it.

    Args:
        settings: values by their dotted names. They hold in a config that names the method, unless
            it sets them itself.

    Examples:
        >>> from afl_sim.aggregators import mean
        >>> @with_defaults({"schedule.buffer_size": 1, "client.steps": 1})
        ... def eager(client):
        ...     return Algorithm(client, mean(divisor=1))
    """
    errors.Accepts("a dict", lambda v: isinstance(v, Mapping)).check(settings=settings)
    made_for = tuple(settings.items())

    def decorate(function: Callable[Arguments, Algorithm]) -> Callable[Arguments, Algorithm]:
        if isinstance(rule := function, Aggregator):
            return decorate(lambda client: Algorithm(client, rule))

        @functools.wraps(function)
        def make(*args: Arguments.args, **given: Arguments.kwargs) -> Algorithm:
            made = function(*args, **given)
            return made.replace(made_for=made_for) if isinstance(made, Algorithm) else made

        vars(make)["defaults"] = dict(settings)
        return make

    return decorate


def lacking(algorithm: Algorithm, schedule: Schedule) -> dict[str, tuple[Any, Any]]:
    """Where this schedule is known not to be the algorithm's: the value wanted, and that found."""
    found = dict.fromkeys(["mode", "policy", "max_staleness"]) | dict(schedule.traits.settings)
    found["buffer_size"] = schedule.buffer_size
    wanted = {k.removeprefix("schedule."): getattr(v, "func", v) for k, v in algorithm.made_for}
    wanted = {k: schedule.num_clients if v == "all" else v for k, v in wanted.items()}
    return {k: (value, found[k]) for k, value in wanted.items() if found.get(k, value) != value}


def require_schedule(missing: Mapping[str, tuple[Any, Any]], advice: str) -> None:
    if missing:
        settings = (f"schedule.{k}={getattr(v, '__name__', v)}" for k, (v, _) in missing.items())
        problem = f"needs {' and '.join(settings)}, and would be another method here. {advice}"
        raise errors.ArgumentError("algorithm", problem)


def count_job_bytes(algorithm: Algorithm, model: Any, shared: Tree, sent: Tree) -> tuple[int, int]:
    """One job's upload and download, for one model's parameters and statistics, and a message."""
    (UPLOAD_BYTES | errors.NONE).check(upload_bytes=algorithm.upload_bytes)
    effect = traffic.in_turn(effect_of(algorithm.client), algorithm.aggregator.traffic)
    job = effect(traffic.of_model(model[0], count_bytes(shared)))
    beside = 0 if algorithm.client.keeps_stats else count_bytes(model[1])
    down = job.down + beside + ((algorithm.models or 1) - 1) * count_bytes(model[0])
    if isinstance(algorithm.upload_bytes, numbers.Real):
        return math.ceil(algorithm.upload_bytes) + count_bytes(sent), down
    if job.is_guess and algorithm.upload_bytes is None:
        raise errors.InputError(
            "Bytes are counted, but the size of what your own transform or client.finish sends is "
            "unknown. Set algorithm.upload_bytes to that size, or to dense."
        )
    return job.up + beside + count_bytes(sent), down
