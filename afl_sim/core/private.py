"""What privacy needs of a simulation's parts beside its rule."""

import itertools

import jax

from afl_sim.base.records import Tree
from afl_sim.base.tracing import propagate
from afl_sim.clients.job import Training
from afl_sim.models.task import example_losses
from afl_sim.privacy.settings import NotPrivateError
from afl_sim.timing import Schedule

_ARRIVALS_TRIED = 1000


def check_parts(
    training: Training, model: tuple[Tree, Tree], schedule: Schedule, skip_nonfinite: bool
) -> None:
    if skip_nonfinite:
        raise NotPrivateError(
            "skip_nonfinite", "what is skipped, and so a divisor, would depend on the data"
        )
    if not training.client.keeps_stats and _learns_statistics(training, model):
        raise NotPrivateError(
            "this model",
            "the server averages its statistics, such as BatchNorm's, without noise. Use GroupNorm "
            "or LayerNorm, or set client.keeps_stats",
        )
    if schedule.traits.is_custom:  # a policy is refused when it asks, which is best found now
        list(itertools.islice(schedule, _ARRIVALS_TRIED))


def _learns_statistics(training: Training, model: tuple[Tree, Tree]) -> bool:
    def after(stats: Tree, params: Tree, batch: Tree) -> Tree:
        batch = training.data.preprocess(batch)
        return example_losses(training.task, params, stats, batch, jax.random.key(0))[1]

    params, stats = model
    jaxpr = jax.make_jaxpr(after)(stats, params, training.batch_shapes(training.client.batch_size))
    count = len(jax.tree.leaves(stats))
    private = [place >= count for place in range(len(jaxpr.in_avals))]
    return any(propagate(jaxpr.jaxpr, private, lambda equation, facts: any(facts), False))
