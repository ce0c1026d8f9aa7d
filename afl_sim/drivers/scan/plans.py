"""All that a seed decides about some rounds, as a pytree."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim.base import errors
from afl_sim.base.records import Record, Tree
from afl_sim.core import asm, time_grid, traces
from afl_sim.core.counts import BEFORE_ANY_ROUND, Row
from afl_sim.core.evaluation import TEST, VALIDATION
from afl_sim.core.parts import Parts
from afl_sim.core.state import State
from afl_sim.data import mapped
from afl_sim.data.dataset import Batch
from afl_sim.drivers import sharing
from afl_sim.drivers.scan import stretches
from afl_sim.drivers.scan.rounds import Layout
from afl_sim.drivers.scan.scores import Owners
from afl_sim.drivers.scan.stretches import Rounds, Stretch
from afl_sim.models.task import trace_loss
from afl_sim.timing.events import Event, UnansweredError
from afl_sim.timing.schedule import stretch as events_of

TRAIN = "train"


@dataclasses.dataclass(frozen=True, eq=False)
class Origin(Record):
    """What a plan keeps on the host.

    Attributes:
        parts: of the simulation that made it.
        start: the state that it follows. Only its counts are used.
        rows: the rounds that are evaluated, counted from the plan's first. -1 is its start.
        slots: how many there are for versions, and for clients.
        account: of privacy, after the last round.
    """

    parts: Parts
    start: State
    stretch: Stretch
    layout: Layout
    rows: tuple[int, ...]
    slots: tuple[int, int]
    account: Any
    is_stacked: bool = False


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Plan(Record):
    """Some rounds of a simulation, for `Simulation.scan`: arrivals, batches, keys and version 0.

    It is a pytree that `Simulation.plan` makes, and its fields are for afl_sim's own use.
    """

    rounds: Rounds
    initial_model: Tree
    owners: dict[str, Owners]
    columns: dict[str, Any]  # those that are known without training
    examples: dict[str, Batch] | None  # preprocessed, if stacked plans differ in them
    num_examples: Any
    mean_latencies: Any
    origin: Origin = dataclasses.field(metadata={"static": True})

    def __repr__(self) -> str:
        return f"Plan(rounds={self.origin.stretch.history.version - self.origin.start.version})"


def make(parts: Parts, rounds: int | None, time: float | None, after: State | None) -> Plan:
    _refuse_host_metrics(parts)
    if mapped.is_among(examples_of(parts)):
        raise errors.InputError(
            "A scan holds all examples in memory, and these are mapped. Use sim.run."
        )
    try:
        start = after or _opening(parts)
        events = list(events_of(parts.schedule, start.arrivals, rounds, time))
        if events and events[-1].question:
            raise UnansweredError
    except UnansweredError:
        raise errors.InputError(
            "schedule.policy asks for losses, so its arrivals cannot be planned. Use sim.run."
        ) from None
    if not events:
        raise errors.InputError("There is no arrival to plan within those limits.")
    stretch = stretches.follow(start.asm, events, start.clients.keys())
    arrays = stretches.as_arrays(parts, stretch, start.arrivals, start.counts.open_round.arrivals)
    marks = _marks(parts, start, events, rounds, time)
    sizes = np.unique(arrays.size[arrays.size > 0]).tolist()
    layout = Layout(
        tuple(sizes),
        has_gaps=bool((arrays.index < 0).any()),
        may_stay_open=not events[-1].committed,
        steps_vary=bool((arrays.counts < arrays.examples.shape[-1]).any()),
    )
    columns, account = _known_columns(parts, start, stretch, marks)
    rows = (columns.get("round", np.zeros(0, int)) - start.version - 1).tolist()
    slots = max(stretch.slots.values()) + 1, len(stretch.clients) + 1
    origin = Origin(parts, start, stretch, layout, tuple(rows), slots, account)
    data = parts.training.data
    clients = {TEST: data.test_clients, VALIDATION: data.validation_clients}
    owners = {k: _owners(own, stretch) for k, own in clients.items() if own is not None}
    population = len(data.clients), parts.step.population.mean_latencies
    return Plan(arrays, parts.initial_model, owners, columns, None, *population, origin)


def examples_of(parts: Parts) -> dict[str, Batch]:
    data = parts.training.data
    sets = {TRAIN: data.train, TEST: data.test, VALIDATION: data.validation}
    return {name: own for name, own in sets.items() if own is not None}


def _refuse_host_metrics(parts: Parts) -> None:
    names = [f"model.metrics={name}" for name in parts.evaluator.summaries]
    if parts.report or names:
        name = "report" if parts.report else names[0]
        raise errors.InputError(f"{name} is computed on the host, so a scan cannot. Use sim.run.")
    if parts.evaluator.is_personal and parts.evaluator.settings.interval:
        raise errors.InputError(
            "With eval_interval, personal models are scored within rounds, which a scan cannot do. "
            "Use sim.run."
        )


def _opening(parts: Parts) -> State:
    """The first state, without its arrays."""
    blank: Any = {0: None}
    return parts.opening(asm.create(0, blank, parts.schedule.initial_lookup()), None, None, None)


def _owners(clients: np.ndarray, stretch: Stretch) -> Owners:
    slots = np.array([stretch.clients.get(client, 0) for client in clients.tolist()], np.int32)
    return Owners(clients.astype(np.int32), slots, np.ones(len(clients), np.float32))


def _marks(
    parts: Parts, start: State, events: list[Event], rounds: int | None, time: float | None
) -> list[tuple[int, Row]]:
    """For each row, the number of events before it, and its moment if it lies on a grid."""
    settings = parts.evaluator.settings
    ends = [place for place, event in enumerate(events, 1) if event.committed]
    marks = [(end, Row()) for end in ends if settings.is_due(events[end - 1].round)]
    if settings.interval:
        limit = 0.0
        if time is not None and len(ends) != rounds:
            now = events[-1].commit_time or events[-1].time
            limit = time_grid.end_of_run(parts.schedule, start.arrivals + len(events), now, time)
        cuts = time_grid.cuts(settings.interval, time_grid.time_of(start), events, limit)
        marks = [(end, {"time": moment}) for moment, end in cuts.items()]
    if ends and (not marks or marks[-1][0] < ends[-1]):
        marks.append((ends[-1], {}))
    return marks


def _known_columns(
    parts: Parts, state: State, stretch: Stretch, marks: list[tuple[int, Row]]
) -> tuple[dict[str, np.ndarray], Any]:
    """Also gives the account of privacy at the end. It depends on the schedule alone."""
    found: list[dict[str, Any]] = []
    accounts: Any = itertools.repeat(None)
    planned, buffered = list(itertools.chain(*stretch.events)), state.counts.open_round.arrivals
    if parts.accountant and state.account:
        before = events_of(parts.schedule, state.arrivals - buffered, 1, None)
        events = [*itertools.islice(before, buffered), *planned]
        accounts = parts.accountant.accounts(state.account, iter(events))
    account, version, done = state.account, state.version, 0
    for (first, _), (last, moment) in itertools.pairwise([(0, Row()), *marks]):
        events = planned[first:last]
        made = sum(event.committed for event in events)
        *_, account = account, *itertools.islice(accounts, made)
        done += made
        counts = state.counts.after(events, state.arrivals, stretch.live_versions[done - 1])
        state = state.replace(arrivals=state.arrivals + len(events), counts=counts, account=account)
        row = {"round": version + done, **(counts.last_round or BEFORE_ANY_ROUND), **moment}
        found.append(parts.completed(state, row))
    names = [name for name in (found or [{}])[0] if name != "clipped_share"]
    types = dict.fromkeys(["bytes_up", "bytes_down"], float)  # which 32 bits may not hold
    return {k: np.array([row[k] for row in found], types.get(k)) for k in names}, account


def stack_plans(plans: Sequence[Plan]) -> Plan:
    """One plan with a leading axis, for `jax.vmap(sim.scan)`.

    Args:
        plans: of as many first rounds each, from simulations that differ only in their seeds.
    """
    origins = [plan.origin for plan in plans]
    if not origins or any(own.is_stacked or own.start.arrivals for own in origins):
        raise errors.ArgumentError("plans", "must come from sim.plan, without after.")
    first, layouts = origins[0], [own.layout for own in origins]
    if first.parts.evaluator.settings.interval and len({own.rows for own in origins}) > 1:
        raise errors.ArgumentError(
            "plans", "must have rows at the same rounds: leave eval_interval out."
        )
    if len({(own.rows, len(own.stretch.events), own.layout.may_stay_open) for own in origins}) > 1:
        raise errors.ArgumentError("plans", "must have the same rounds. Plan by rounds, not time.")
    for own in origins[1:]:
        require_alike(first.parts, own.parts)
    if len({_algorithm_key(own.parts, first.parts) for own in origins}) > 1:
        raise errors.InputError(
            "The simulations of these plans differ in their algorithm or privacy.seed, and one "
            "of them would scan all. To map over settings, give sim.scan an algorithm."
        )
    if not all(has_same_examples(first.parts, own.parts) for own in origins[1:]):
        plans = [plan.replace(examples=_preprocessed(plan.origin.parts)) for plan in plans]
    steps = {plan.rounds.counts.shape for plan in plans}
    places = max(shape[1] for shape in steps)
    plans = [plan.replace(rounds=stretches.widened(plan.rounds, places)) for plan in plans]
    layout = Layout(
        tuple(sorted({size for own in layouts for size in own.sizes})),
        len({shape[1] for shape in steps}) > 1 or any(own.has_gaps for own in layouts),
        layouts[0].may_stay_open,
        len({shape[2] for shape in steps}) > 1 or any(own.steps_vary for own in layouts),
    )
    slots = tuple(np.max([own.slots for own in origins], axis=0).tolist())
    origin = first.replace(layout=layout, slots=slots, is_stacked=True)
    return jax.tree.map(_stack, *(plan.replace(origin=origin) for plan in plans))


def _stack(*leaves: Any) -> jax.Array:
    """Zeros fill shorter ones up: steps that are left out, and examples that do not count."""
    shape = np.max(list(map(np.shape, leaves)), axis=0)
    if all(np.shape(leaf) == tuple(shape) for leaf in leaves):
        return jnp.stack(leaves)
    return jnp.array([np.pad(own, [(0, n) for n in shape - own.shape]) for own in leaves])


def require_alike(parts: Parts, other: Parts) -> None:
    """Of two simulations whose plans one of them is to scan."""

    def facts(own: Parts) -> dict[str, Any]:
        schedule, work = own.schedule, own.training.work
        return {
            "number of clients or buffer size": (schedule.num_clients, schedule.buffer_size),
            "rounds of varying size": schedule.traits.rounds_vary,
            "client.steps, epochs or batch_size. For full batches, give them one data.seed": work,
            "privacy": own.accountant and own.accountant.terms,
            "attack. Give them one list of attack.clients": own.attack
            and (own.attack.name, sorted(own.attack.clients), own.attack.strength),
            "server's examples. Give them one data.seed": [
                np.asarray(x).tobytes() for x in jax.tree.leaves(own.training.data.server)
            ],
            "validation examples": own.training.data.validation is None,
            "task. If that is fitted to the data, give them one data.seed": _task_key(own),
        }

    if parts is not other:
        for (name, ours), theirs in zip(facts(parts).items(), facts(other).values(), strict=True):
            if ours != theirs:
                raise errors.InputError(f"The simulations of these plans differ in their {name}.")


def _task_key(parts: Parts) -> Any:
    training = parts.training
    batch = jax.eval_shape(training.data.preprocess, training.batch_shapes(2))
    return sharing.identity(trace_loss(training.task, parts.initial_model, batch))


def _algorithm_key(parts: Parts, first: Parts) -> Any:
    """Traced on the first's data, so that only the algorithm can differ."""
    training = first.training.replace(client=parts.training.client)
    step = parts.step.replace(training=training, population=first.step.population)
    traced = *traces.of_server(step, parts.shapes), *traces.of_client(step, parts.shapes)
    return tuple(sharing.identity(own.jaxpr) for own in traced)


def has_same_examples(parts: Parts, other: Parts) -> bool:
    def leaves(own: Parts) -> list[Any]:
        data = own.training.data
        scaled = data.preprocess({key: array[:64] for key, array in data.train.items()})
        return jax.tree.leaves((examples_of(own), scaled))

    return all(
        a is b or np.array_equal(a, b) for a, b in zip(*map(leaves, (parts, other)), strict=True)
    )


def _preprocessed(parts: Parts) -> dict[str, Batch]:
    data = parts.training.data
    if data.augment:
        raise errors.InputError("With data.augment, stacked plans need one data.seed.")
    return {name: jax.device_get(data.preprocess(own)) for name, own in examples_of(parts).items()}
