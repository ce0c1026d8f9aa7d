"""The core's `arrive` and `commit` as kernels. Each gets a state of just the nodes it needs."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim import core
from afl_sim.base.records import Tree
from afl_sim.core import CLIENTS, Job, Node, Result, Route, Sparse, State
from afl_sim.drivers import loops, memory, tuning
from afl_sim.drivers.sharing import Jit

_RECEIVER, _SENDER = range(2)  # their indices in such a state
Added = tuple[Node, list[Node], Any]  # the changes to the receiver and the senders, and the losses


class Receiver:
    """Delivers the messages of one link: several in one kernel, or one by one.

    Attributes:
        capacity: how many it takes at once, among which no sender with a state may repeat.
        may_lag: large states must not pile up, nor slow jobs delay a stop.
    """

    def __init__(
        self, engine: Any, name: str, platform: str, jit: Jit, tune: Callable[[Any], Any]
    ) -> None:
        self._spec = spec = engine.spec
        self._name, self._link, kernels = name, spec.links[name], engine.kernels
        self._consts = jax.device_put(spec.placed(spec.consts), engine.placement.home)
        (version, client, buffer, _), size = memory.footprint(spec), spec.schedule.buffer_size
        small = tuning.SMALL_MODEL_BYTES_ON_CPU if platform == "cpu" else tuning.SMALL_MODEL_BYTES
        # Slow jobs are served one by one, so that a run can stop after any of them.
        may_group = engine.choice.batched or kernels.worth_grouping
        is_small = max(version, client, buffer / tuning.SMALL_MODELS_IN_A_SMALL_STATE) <= small
        is_light = max(version, client, buffer) <= tuning.SMALL_MODEL_BYTES
        takes_several = self._link.receivers != self._link.senders
        if name != CLIENTS:
            size = (self._link.rule.arrivals or [1])[-1]
            takes_several &= size > 1 and not self._link.worker.sampler and may_group and is_small
        self.is_grouped, self.capacity = takes_several and may_group and is_small, 1
        self.may_lag = is_light and kernels.operations <= tuning.MAX_JOB_OPERATIONS_READ_LATE
        if self.is_grouped:
            self.capacity = math.ceil(size / math.ceil(size / tuning.MAX_ADDS_IN_A_GROUP))
            self.may_lag = True
        elif takes_several and buffer > max(small, tuning.MAX_MODELS_COPIED * version):
            between = tuning.OPERATIONS_BETWEEN_COPIES / max(1, kernels.operations)
            self.capacity = max(1, min(size, int(between)))
        # A masked loop also adds its padding, which a callback in the rule would see.
        may_mask = engine.choice.batched and self.is_grouped
        self._is_masked = may_mask and not engine.rules_have_effects
        self._several = jit(self._arrive_in_turn)
        self._copying, self._overwriting = jit(self._arrive), jit(self._arrive, donate_argnums=(0,))
        self._commit = functools.cache(lambda size: jit(tune(self._committing(size))))

    def add(self, receiver: Node, senders: list[Node], jobs: list[Job], results: Any) -> Added:
        messages = list(zip(senders, [job.start for job in jobs], results, strict=True))
        if self.is_grouped:
            ids = np.zeros((self.capacity, len(jobs[0].packed_ids)), np.uint32)
            ids[: len(jobs)] = [job.packed_ids for job in jobs]
            return self._several(receiver, self._consts, loops.pad(messages, self.capacity), ids)
        # Nobody sees the receiver between two of these, so all but the first write in place.
        changes, outcomes = Node(), []
        for message, job in zip(messages, jobs, strict=True):
            kernel = self._overwriting if changes else self._copying
            rest = {name: value for name, value in receiver.items() if name not in changes}
            changes, outcome = kernel(changes, rest, self._consts, message, job.packed_ids)
            outcomes.append(outcome)
        return changes, [of_sender for of_sender, _ in outcomes], [loss for _, loss in outcomes]

    def commit(self, receiver: Node, ids: np.ndarray) -> tuple[Node, jax.Array]:
        """Its changes, and whether they are finite."""
        rule, size = self._link.rule, None
        if rule.size and rule.sizes([self._spec.schedule.buffer_size]):
            size = int(rule.size(receiver))
        return self._commit(size)(receiver, self._consts, ids)

    def _arrive(self, changing: Node, rest: Node, consts: Tree, given: Any, ids: Any) -> Any:
        (sender, start, _), receiver, link = given, rest | changing, self._link
        nodes = {link.senders: Sparse({}), link.receivers: Sparse({})}
        state = State(Sparse(start), nodes).changed(link.receivers, _RECEIVER, receiver)
        state = state.changed(link.senders, _SENDER, sender)
        route = Route(self._name, _SENDER, _RECEIVER, 0, None, ids)
        result = self._result(consts, given, ids)
        state, loss = core.arrive(self._spec, consts, state, route, lambda job: result)
        of_receiver = _changes(rest, state.nodes[link.receivers].get(_RECEIVER))
        return of_receiver, (_changes(sender, state.nodes[link.senders].get(_SENDER)), loss)

    def _arrive_in_turn(self, receiver: Node, consts: Tree, messages: Any, ids: jax.Array) -> Added:
        def turn(receiver: Node, given: Any) -> Any:
            of_receiver, (of_sender, loss) = self._arrive({}, receiver, consts, *given)
            changed[:] = of_receiver, of_sender  # their names, which only tracing shows
            return receiver | of_receiver, (given[0][0] | of_sender, loss)

        whole = [
            (*x[:2], self._result(consts, x, row)) for x, row in zip(messages, ids, strict=True)
        ]
        changed, messages = [Node(), Node()], loops.stack(whole)
        senders, _, results = messages
        losses = jax.vmap(self._link.rule.loss, axis_size=len(ids))(results.message)
        # The loop ends before the padding, whose ids are all 0, or where the run is to end.
        count = jnp.cumprod(ids.any(axis=1) & ~jnp.isinf(losses)).sum()
        receiver, (senders, losses) = loops.scan_first(
            count, turn, receiver, (messages, ids), (senders, losses), self._is_masked
        )
        of_senders = loops.unstack({name: senders[name] for name in changed[1]}, len(ids))
        return {name: receiver[name] for name in changed[0]}, of_senders, losses

    def _result(self, consts: Tree, given: Any, ids: Any) -> Result:
        """A job without steps comes without one."""
        (sender, start, result), worker = given, self._link.worker
        node = {name: sender[name] for name in worker.reads}
        return result or core.train(worker, Job(start, node, consts, ids))

    def _committing(self, size: int | None) -> Callable[..., tuple[Node, jax.Array]]:
        def commit(receiver: Node, consts: Tree, ids: jax.Array) -> tuple[Node, jax.Array]:
            group, route = self._link.receivers, Route(self._name, None, _RECEIVER, None, 0, ids)
            state = State(Sparse({}), {group: Sparse(receiver)})
            state, is_finite = core.commit(self._spec, consts, state, route, size)
            return _changes(receiver, state.nodes[group].get(_RECEIVER)), is_finite

        return commit


def _changes(old: Node, new: Node) -> Node:
    """A kernel that gave back what has not changed would copy it."""
    return {name: value for name, value in new.items() if name not in old or value is not old[name]}
