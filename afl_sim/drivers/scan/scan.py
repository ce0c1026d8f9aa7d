"""`Simulation.scan`: a plan's rounds and their evaluations, as a pure function."""

import copy
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from afl_sim.algorithms import Algorithm
from afl_sim.base import errors
from afl_sim.base.records import Tree, count_bytes
from afl_sim.core import asm, columns, compatibility, hyperparameters
from afl_sim.core.evaluation import Evaluator, Scores
from afl_sim.core.parts import Parts
from afl_sim.core.state import State
from afl_sim.drivers.machines import host_memory_limit, shared_entropy
from afl_sim.drivers.scan import plans, scores, states
from afl_sim.drivers.scan.plans import TRAIN, Origin, Plan
from afl_sim.drivers.scan.rounds import Dense, DenseStep, Layout


class _Static(NamedTuple):
    parts: Parts
    source: Parts  # whose examples these are
    layout: Layout
    rows: tuple[int, ...]
    is_preprocessed: bool


class Scanner:
    def __init__(self, parts: Parts) -> None:
        # A function of its own, so that its traces go when the simulation does.
        self._parts, self._compiled = parts, jax.jit(functools.partial(_run), static_argnums=0)

    def scan(
        self, plan: Plan, state: State | None, algorithm: Algorithm | None
    ) -> tuple[State, dict[str, jax.Array]]:
        origin, parts = plan.origin, self._parts
        if plan.rounds.size.ndim != 1:
            raise errors.ArgumentError("plan", "is a stack, which needs jax.vmap(sim.scan).")
        plans.require_alike(parts, origin.parts)
        if algorithm is not None:
            parts = parts.with_algorithm(algorithm)
        state = _start(parts, plan, state, has_other_rule=algorithm is not None)
        _check_memory(state, *origin.slots)
        sizes = parts.step.sizes(state.aggregator, origin.layout.sizes)
        layout = origin.layout._replace(sizes=sizes)
        dense, losses, metrics = (self._compiled if algorithm is None else _run)(
            _Static(parts, origin.parts, layout, origin.rows, plan.examples is not None),
            states.to_dense(state, origin.stretch, *origin.slots),
            plan.replace(origin=None),
            plan.examples or plans.examples_of(origin.parts),
            parts.training.task.frozen,
        )
        metrics = {name: jnp.asarray(values) for name, values in plan.columns.items()} | metrics
        return _last_state(state, dense, origin, losses, metrics), metrics


def _last_state(state: State, dense: Dense, origin: Origin, losses: Any, metrics: Scores) -> State:
    if origin.is_stacked:  # each seed has other arrivals, so only the model can be stacked
        version = origin.stretch.history.version
        history = asm.create(version, {version: dense.current}, np.zeros(0, np.int32))
        return state.replace(asm=history, **dense.buffer._asdict())
    rows, earlier = origin.stretch.events, state.losses
    state = states.advanced(state, dense, origin.stretch, range(len(rows)))
    if earlier is not None and not isinstance(losses, jax.core.Tracer):
        used = np.arange(losses.shape[1]) < np.array(list(map(len, rows)))[:, None]
        state = state.replace(losses=earlier.plus(np.asarray(losses)[used]))
    account, shares = origin.account, metrics.get("clipped_share", ())
    if len(shares) and not isinstance(shares, jax.core.Tracer):
        account = account._replace(clipped_share=float(shares[-1]))
    return state.replace(account=account)


def _start(parts: Parts, plan: Plan, given: State | None, has_other_rule: bool) -> State:
    """Before the first arrival, the plan says who has a job, and another rule starts afresh."""
    start, state = plan.origin.start, given
    if given is not None:
        compatibility.check_type(given)
    if (start.arrivals, start.time) != ((given.arrivals, given.time) if given else (0, 0.0)):
        problem = f"must be the one that the plan follows, at arrival {start.arrivals:,}."
        raise errors.ArgumentError("state", problem)
    if state is None or (has_other_rule and not state.arrivals):
        model = (given.params, given.stats) if given else plan.initial_model
        count = len(plan.origin.parts.training.data.clients)
        count = plan.num_examples if plan.examples else count
        own = parts.with_population(num_examples=count, mean_latencies=plan.mean_latencies)
        state = own.initial_state(model, None, shared_entropy)
    compatibility.check_arrays(parts, state)
    if state is given:
        state = hyperparameters.handed_over(state, parts.hyperparameters)
    if state.arrivals:
        compatibility.check_schedule(plan.origin.parts, state)
        return state
    return state.replace(asm=asm.create(0, asm.snapshots(state.asm), start.asm.lookup))


def _check_memory(state: State, versions: int, clients: int) -> None:
    needed = versions * count_bytes(asm.snapshots(state.asm)[state.version])
    needed += clients * count_bytes(state.newcomer)
    if 2 * needed > (limit := host_memory_limit()):
        raise errors.InputError(
            f"A scan of this plan holds {versions:,} versions and {clients:,} clients densely, in "
            f"{2 * needed / 1e9:,.1f} GB of the {limit / 1e9:.1f} GB available. Use sim.run."
        )


def _run(
    static: _Static, dense: Dense, plan: Plan, examples: Any, frozen: Tree
) -> tuple[Dense, jax.Array, Scores]:
    parts, data = static.parts, copy.copy(static.source.training.data)
    if static.is_preprocessed:
        data.preprocess = lambda batch: batch
    training = parts.training.replace(data=data, mean_size=plan.num_examples / data.num_clients)
    evaluator = Evaluator(training, parts.evaluator.settings)
    examples, step = jax.tree.map(jnp.asarray, examples), parts.step.replace(training=training)
    dense_step = DenseStep(step, static.layout, examples[TRAIN], frozen, repeats_jobs=True)
    held_out = {name: (examples[name], owners) for name, owners in plan.owners.items()}

    def evaluate(current: Any, kept: Tree) -> Scores:
        row = scores.evaluate(evaluator, held_out, current, kept, frozen)
        if evaluator.settings.train:
            train = examples[TRAIN], plan.num_examples, evaluator.settings.batch_size
            row |= scores.of_objective(training, *train, current, frozen)
        return row

    def blank(*model: Any) -> Scores:
        return optax.tree.zeros_like(jax.eval_shape(evaluate, *model))

    @functools.partial(jax.checkpoint, prevent_cse=False)  # or each round would keep the test set
    def evaluate_if(is_due: jax.Array, *model: Any) -> Scores:
        return jax.lax.cond(is_due, evaluate, blank, *model)

    def row_of(dense: Dense, is_due: Any) -> Scores:
        kept = dense.clients.kept if evaluator.is_personal else None
        row = evaluate_if(is_due, dense.current, kept)
        row = row | {"train_loss": dense.buffer.tally.train_loss}
        if step.skip_nonfinite:
            row |= columns.skips(dense.buffer.tally)
        if parts.accountant:
            counts = dense.buffer.aggregator.round
            row["clipped_share"] = counts.clipped / counts.arrivals
        return row

    def one_round(dense: Dense, given: Any) -> tuple[Dense, Any]:
        dense, info = dense_step.round(dense, given[0])
        return dense, (info, row_of(dense, given[1]))

    rows = np.array(static.rows, int)
    due = np.isin(np.arange(len(plan.rounds.size)), rows)
    before = row_of(dense, True) if -1 in static.rows else None
    dense, (info, found) = jax.lax.scan(one_round, dense, (plan.rounds, due))
    if before:  # as the last, where -1 finds it
        found = {name: jnp.append(own, before[name][None], axis=0) for name, own in found.items()}
    is_finite = jnp.isfinite(info.losses).all(axis=1) & info.is_finite
    is_sound = (jnp.cumsum(~is_finite)[rows] == 0) | (rows < 0) | step.skip_nonfinite
    metrics = {k: jnp.where(is_sound, own[rows].T, jnp.nan).T for k, own in found.items()}
    return dense, info.losses, metrics
