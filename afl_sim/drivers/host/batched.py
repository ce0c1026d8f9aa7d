"""Many jobs in one call: `vmap` on each device, sharded over all devices and hosts.

Each width of a batch is compiled, so there are at most three: the buffer's size, `parallel_clients`
and their geometric mean. A call takes the largest width that the ready jobs fill.
"""

import functools
import math
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from afl_sim.base import machines
from afl_sim.base.records import Tree
from afl_sim.core import Ids, Job, Result, Spec
from afl_sim.data.mapped import is_among
from afl_sim.drivers import loops, tuning
from afl_sim.drivers.host.executor import Pending, finished, pending
from afl_sim.drivers.host.kernels import Batch, Kernels
from afl_sim.drivers.sharing import Jit

_JOBS, _EVERYWHERE = PartitionSpec("jobs"), PartitionSpec()
_stack_jobs, _unstack = jax.jit(loops.stack_jobs), jax.jit(loops.unstack, static_argnums=1)


class Batched:
    """Every host runs the same server on the same results, and trains only its share of jobs.

    A batch's width is its number of jobs, with any padding.
    """

    def __init__(self, single: Kernels, spec: Spec, choice: Any, home: Any, shared: Jit) -> None:
        devices, max_width = choice.devices, choice.parallel_clients
        self._sampler, self._devices, self._home = single.sampler, devices, home
        # Three widths, and so few compilations. A sync round has B jobs ready, and never more.
        each = max_width // len(devices)
        least = min(each, -(-spec.schedule.buffer_size // len(devices)))
        shares = least, round(math.sqrt(least * each)), each
        self._widths = sorted({share * len(devices) for share in shares})
        mesh = Mesh(np.array(devices), ("jobs",))
        self._split, self._whole = NamedSharding(mesh, _JOBS), NamedSharding(mesh, _EVERYWHERE)
        shard = functools.partial(jax.shard_map, mesh=mesh, out_specs=_JOBS, check_vma=False)
        self._consts = jax.tree.map(self._everywhere, spec.consts)

        def mapped(function: Callable[..., Any]) -> Callable[..., Any]:
            for_each = functools.partial(_for_each_job, function)
            kernel = shared(shard(for_each, in_specs=(_EVERYWHERE, _JOBS)))
            return lambda *arguments: kernel(self._consts, arguments)

        platform = machines.platform(devices[0])
        self.kernels = Kernels(single.worker, single.example, platform, shared, mapped)
        self.look_ahead = tuning.LOOK_AHEAD * max_width
        self.read_lag = tuning.BATCHED_READ_LAG if self.kernels.short else 0
        self._take = shared(shard(_take, in_specs=(_EVERYWHERE, _JOBS)))
        self._replicate = jax.jit(_same, out_shardings=self._whole)
        # With nothing to move between devices, a batch is one call in place of dozens.
        needs_no_moves = list(devices) == [home] and self.kernels.compiled_whole
        self._is_mapped = is_among(self._sampler.examples)
        is_one_call = needs_no_moves and not self._is_mapped
        self._at_home = shared(self._all_at_once) if is_one_call else None

    def launch(self, ready: dict[int, Job], needed: list[int]) -> dict[int, Pending]:
        launched: dict[int, Pending] = {}
        # Nothing starts before it is needed, since more jobs may become ready by then.
        while missing := [index for index in needed if index not in launched]:
            # The longest job sets a batch's cost, so only jobs within a factor of 2 go together.
            length = self._length(ready[missing[0]])
            rest = sorted(ready.keys() - launched.keys())
            alike = [index for index in rest if self._length(ready[index]) == length]
            width = self._choose_width(len(set(missing).intersection(alike)), len(alike))
            results = self._train([ready[index] for index in alike[:width]], width)
            launched |= pending(alike[:width], finished(results))
        return launched

    def submit(self, call: Callable[[], Any]) -> Future[Any]:
        if self._split.is_fully_addressable:
            return finished(call())
        # Hosts that round differently must still stop at the same round.
        return finished(multihost_utils.broadcast_one_to_all(jax.device_get(call())))

    def _choose_width(self, needed: int, ready: int) -> int:
        """A full batch if one holds the needed jobs: those left over will fill a later one."""
        full = [width for width in self._widths if needed <= width <= ready]
        return max(full) if full else next((w for w in self._widths if w > ready), self._widths[-1])

    def _train(self, jobs: list[Job], width: int) -> list[Result]:
        padding = (0, width - len(jobs))
        indices, counts = self._sampler.draw(np.array([job.packed_ids for job in jobs]))
        indices, jobs = np.pad(indices, [padding, (0, 0), (0, 0)]), loops.pad(jobs, width)
        if self._at_home and self.kernels.is_whole(counts):
            return self._at_home(loops.split_ids(jobs), self._examples, indices, self._consts)
        counts = np.pad(counts, [padding, (0, 0)], "edge")
        result = self.kernels.train(self._stack(jobs), indices, counts, self._gather, self._put)
        local = jax.tree.map(lambda x: x.addressable_data(0), self._replicate(result))
        return _unstack(jax.device_put(local, self._home), width)

    def _all_at_once(self, split: Any, examples: Batch, indices: Any, consts: Tree) -> Tree:
        jobs = loops.stack_jobs(*split)
        results = _for_each_job(self.kernels.on_batches, consts, (jobs, _take(examples, indices)))
        return loops.unstack(results, len(indices))

    def _stack(self, jobs: list[Job]) -> Job:
        each, shards = len(jobs) // len(self._devices), []
        for place, device in enumerate(self._devices):
            if device in self._split.addressable_devices:
                share = loops.split_ids(jobs[place * each : (place + 1) * each])
                shards.append(jax.device_put(_stack_jobs(*share), device))

        def join(*parts: jax.Array) -> jax.Array:
            shape = (len(jobs), *parts[0].shape[1:])
            return jax.make_array_from_single_device_arrays(shape, self._split, list(parts))

        return jax.tree.map(join, *shards)

    def _gather(self, indices: np.ndarray) -> Batch:
        if not self._is_mapped:
            return self._take(self._examples, self._put(indices))
        examples = self._sampler.examples  # of which only this batch's are read and sent
        return {key: self._put(array.take(indices, 0)) for key, array in examples.items()}

    def _put(self, array: np.ndarray, sharding: NamedSharding | None = None) -> jax.Array:
        return jax.make_array_from_callback(array.shape, sharding or self._split, array.__getitem__)

    def _everywhere(self, array: jax.Array) -> jax.Array:
        if len(self._devices) == 1:
            return jax.device_put(array, self._devices[0])
        return self._put(np.asarray(array), self._whole)

    @functools.cached_property
    def _examples(self) -> Batch:
        examples = self._sampler.examples
        if self._at_home:
            return jax.device_put(examples, self._home)
        return {key: self._put(x, self._whole) for key, x in examples.items()}

    def _length(self, job: Job) -> int:
        ids = Ids.of(job.packed_ids.tolist())
        usual = self._sampler.steps.item(ids.sender) if self._sampler.is_ragged else 0
        return (ids.steps or usual).bit_length()


def _for_each_job(function: Callable[..., Any], consts: Tree, arguments: tuple[Any, ...]) -> Any:
    """All jobs share one copy of the constants."""
    return jax.vmap(lambda job, *rest: function(job._replace(consts=consts), *rest))(*arguments)


def _take(examples: Batch, indices: jax.Array) -> Batch:
    return {key: array[indices] for key, array in examples.items()}


def _same(tree: Tree) -> Tree:
    return tree
