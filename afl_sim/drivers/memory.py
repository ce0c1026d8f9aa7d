"""The one estimate of memory. It decides what is refused, and how many jobs a device takes."""

import contextlib
import math
from typing import Any, NamedTuple

import jax

from afl_sim.base import errors
from afl_sim.base.records import Tree, count_bytes
from afl_sim.core import CLIENTS, SERVER, Spec
from afl_sim.data.mapped import Mapped
from afl_sim.drivers import tuning
from afl_sim.timing.events import UnansweredError

_BASE = 500e6  # Python, JAX and Orbax
_OF_AN_ARRAY = 1500  # on the host, beside its values
_OF_A_CLIENT = 400  # in the schedule
_STATE_SHARE, _JOBS_SHARE = 0.4, 0.75  # of a device's free memory
_ARRIVALS_FOR_EACH_CLIENT, _MAX_ARRIVALS = 50, 200_000  # that are played to count live versions


class Footprint(NamedTuple):
    """The sizes of the parts of a state."""

    version: int
    client: int
    servers: int  # one node of each other group, without its model
    further: int = 0  # the other nodes of those groups

    def state(self, versions: int, clients: int) -> int:
        return versions * self.version + clients * self.client + self.servers + self.further


def footprint(spec: Spec, of_an_array: int = 0) -> Footprint:
    def size(tree: Tree) -> int:
        return count_bytes(tree) + of_an_array * len(jax.tree.leaves(tree))

    others = {k: size(node | {"model": None}) for k, node in spec.shapes.items() if k != CLIENTS}
    counts = {x.senders: len(x.sizes) for x in spec.links.values() if x.sizes is not None}
    further = sum(each * (counts.get(group, 1) - 1) for group, each in others.items())
    version, client = size(spec.shapes[SERVER]["model"]), size(spec.shapes[CLIENTS])
    return Footprint(version, client, sum(others.values()), further)


def examples_of(spec: Spec) -> dict[str, Tree]:
    """For each link with a sampler."""
    return {name: x.worker.sampler.examples for name, x in spec.links.items() if x.worker.sampler}


def of_constants(spec: Spec, held_out: Tree) -> int:
    """With the examples, as far as they are not mapped from disk."""
    arrays = jax.tree.leaves((examples_of(spec), held_out))
    return count_bytes(([x.rows if isinstance(x, Mapped) else x for x in arrays], spec.consts))


def of_job(sizes: Footprint, kernels: Any, copies_of_batches: int, num_devices: int = 1) -> int:
    """Its batches, and its arrays in training, ahead of it and awaiting evaluation."""
    batches = copies_of_batches * kernels.batch_memory * kernels.steps_gathered
    indices = 8 * kernels.sampler.batch_size * kernels.most_steps
    return batches + indices + 8 * num_devices * (sizes.version + sizes.client) + 4 * sizes.servers


def peak(engine: Any, versions: int, clients_seen: int) -> float:
    """On the host. The peak is while a checkpoint is written."""
    spec, sizes = engine.spec, footprint(engine.spec, _OF_AN_ARRAY)
    fixed = _BASE + of_constants(spec, engine.held_out) + _OF_A_CLIENT * spec.schedule.num_clients
    if not engine.holds_state_on_host:
        return fixed + 2 * sizes.state(versions, clients_seen)
    if engine.compiled:  # the loop reads a copy of its own
        fixed += count_bytes(examples_of(spec))
    jobs = engine.choice.parallel_clients
    if engine.trainers[CLIENTS].groups and not engine.choice.batched:
        jobs *= 8  # they are queued in groups
    return fixed + 3 * sizes.state(versions, clients_seen) + jobs * of_job(sizes, engine.kernels, 4)


def of_device_job(spec: Spec, kernels: Any, num_devices: int) -> int:
    """With the activations, which on a device are worth a compilation to know."""
    activations = kernels.step_memory().temp_size_in_bytes
    return activations + of_job(footprint(spec), kernels, 3, num_devices)


def of_largest_state(spec: Spec, free: int) -> int:
    """The schedule is played only if a version for each client would be too much."""
    schedule, sizes = spec.schedule, footprint(spec)
    versions = (clients := schedule.num_clients) + 1
    if sizes.state(versions, clients) > _STATE_SHARE * free:
        arrivals = min(_ARRIVALS_FOR_EACH_CLIENT * clients, _MAX_ARRIVALS)
        with contextlib.suppress(UnansweredError):
            most = schedule.statistics(math.ceil(arrivals / schedule.round_length)).peak_versions
            versions = min(versions, math.ceil(1.25 * most))  # later peaks are a little higher
    return sizes.state(versions, clients)


def fit(free: int, job: int, state: int, state_on_device: bool | None) -> tuple[bool, int]:
    """Whether the state goes on a device with that much `free`, and how many jobs fit beside it."""
    on_device = state <= _STATE_SHARE * free if state_on_device is None else state_on_device
    jobs = int(_JOBS_SHARE * (free - state * on_device) / job)
    if jobs < 1:
        raise errors.InputError(
            f"Batched training needs {(job + state * on_device) / 1e9:.2f} GB beside "
            f"the data, but the device has {free / 1e9:.2f} GB left. With "
            "execution.parallel_clients=1, the data and the state stay on the host."
        )
    return on_device, min(tuning.MAX_JOBS_ON_A_DEVICE, 2 ** (jobs.bit_length() - 1))
