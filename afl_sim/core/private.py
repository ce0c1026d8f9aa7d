"""Privacy as an addition to a simulation's parts, and what it needs of them."""

import itertools

import jax

from afl_sim.base import errors
from afl_sim.base.records import Tree
from afl_sim.base.tracing import all_equations, propagate
from afl_sim.clients.job import Training
from afl_sim.core import traces
from afl_sim.core.parts import Parts
from afl_sim.models.task import example_losses
from afl_sim.privacy.accountant import Accountant
from afl_sim.privacy.settings import RULE, NotPrivateError, Privacy

_ARRIVALS_TRIED = 1000


def with_privacy(parts: Parts, privacy: Privacy) -> Parts:
    if not isinstance(privacy, Privacy):
        raise errors.ArgumentError("privacy", "must be an afl.Privacy.")
    _check(parts)
    accountant = Accountant(
        privacy,
        parts.step.rule,
        model=parts.initial_model,
        population=parts.step.population,
        schedule=parts.schedule,
        workload=parts.workload,
        has_client_state=parts.training.is_chained,
    )
    parts = parts.replace(step=parts.step.replace(rule=accountant.rule), accountant=accountant)
    _refuse_side_channels(parts)
    return parts.with_columns(lambda own: accountant.columns(own.account) if own.account else {})


def _check(parts: Parts) -> None:
    if parts.step.skip_nonfinite:
        raise NotPrivateError(
            "skip_nonfinite", "what is skipped, and so a divisor, would depend on the data"
        )
    training = parts.training
    if training.data.server:
        raise NotPrivateError("data.server_examples", "a rule could use them without noise")
    if not training.client.keeps_stats and _learns_statistics(training, parts.initial_model):
        raise NotPrivateError(
            "this model",
            "the server averages its statistics, such as BatchNorm's, without noise. Use GroupNorm "
            "or LayerNorm, or set client.keeps_stats",
        )
    if parts.schedule.traits.is_custom:  # a policy is refused when it asks, which is best found now
        list(itertools.islice(parts.schedule, _ARRIVALS_TRIED))


def _refuse_side_channels(parts: Parts) -> None:
    """A mutable array or a callback could carry a client's data past the noise."""
    for subject, trace in (("a job", traces.of_client), (RULE, traces.of_server)):
        for traced in trace(parts.step, parts.shapes):
            for equation in all_equations(traced.jaxpr):
                if "callback" in (name := equation.primitive.name) or equation.effects:
                    reason = f"it has a side effect or a callback, in `{name}`"
                    raise NotPrivateError(subject, reason)


def _learns_statistics(training: Training, model: tuple[Tree, Tree]) -> bool:
    def after(stats: Tree, params: Tree, batch: Tree) -> Tree:
        batch = training.data.preprocess(batch)
        return example_losses(training.task, params, stats, batch, jax.random.key(0))[1]

    params, stats = model
    jaxpr = jax.make_jaxpr(after)(stats, params, training.batch_shapes())
    count = len(jax.tree.leaves(stats))
    private = [place >= count for place in range(len(jaxpr.in_avals))]
    return any(propagate(jaxpr.jaxpr, private, lambda equation, facts: any(facts), False))
