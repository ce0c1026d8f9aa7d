"""An estimate of the host memory that a simulation needs."""

import jax

from afl_sim.base.records import count_bytes, host
from afl_sim.clients.client import count_steps
from afl_sim.data.mapped import Mapped
from afl_sim.drivers import tuning
from afl_sim.drivers.engine import Engine
from afl_sim.drivers.host.kernels import example_bytes

_BASE_BYTES = 500e6  # Python, JAX and Orbax
_ARRAY_BYTES = 1500  # beside an array's values
_CLIENT_BYTES = 400  # in the schedule


def peak_bytes(engine: Engine, versions: int, clients_seen: int) -> float:
    """The peak is while a checkpoint is written."""
    data, client = engine.parts.training.data, engine.parts.training.client
    snapshot, buffer, of_client = (
        count_bytes(tree) + _ARRAY_BYTES * len(jax.tree.leaves(tree))
        for tree in engine.parts.shapes
    )
    state = versions * snapshot + clients_seen * of_client + buffer
    examples = jax.tree.leaves((data.train, data.test, data.validation))
    held = [own.rows if isinstance(own, Mapped) else own for own in examples]
    fixed = (
        _BASE_BYTES
        + count_bytes((held, engine.parts.training.task.frozen))
        + _CLIENT_BYTES * data.num_clients
    )
    if engine.home != host():
        return fixed + 2 * state
    steps = int(count_steps(client, data.sizes.max()))
    gathered = min(steps, tuning.MAX_STEPS_COMPILED_WHOLE)
    job = engine.parts.training.batch_size * (24 * steps + 4 * example_bytes(data) * gathered)
    job += 8 * (snapshot + of_client) + 4 * buffer  # in training, ahead, and awaiting evaluation
    if engine.worker.groups and not engine.choice.batched:
        job *= 8  # they are queued in groups
    return fixed + 3 * state + engine.parallel_jobs * job
