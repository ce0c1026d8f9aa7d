"""The clients' messages, kept beside their losses for a policy that may ask for them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim.base.records import Tree
from afl_sim.core import CLIENTS, Job, Result, Spec
from afl_sim.timing.workload import Messages

_MOST = 1024  # numbers, as those of all arrivals are kept
NOT_RECORDED = f"server.messages needs a client.send that gives at most {_MOST:,} numbers."


def recorded(shapes: Tree) -> Messages | None:
    leaves, structure = jax.tree.flatten(shapes)
    ends = np.cumsum([0, *(leaf.size for leaf in leaves)])

    def read(rows: np.ndarray) -> Tree:
        parts = zip(leaves, np.split(rows, ends[1:-1], axis=1), strict=True)
        stacked = [x.reshape(len(x), *like.shape).astype(like.dtype) for like, x in parts]
        return jax.tree.unflatten(structure, stacked)

    return Messages(int(ends[-1]), read) if 0 < ends[-1] <= _MOST else None


def recording(spec: Spec) -> Spec:
    """The host's driver records what a message has as `recorded`."""
    worker = spec.links[CLIENTS].worker

    def finish(job: Job, progress: Any) -> Result:
        message, changes = worker.finish(job, progress)
        leaves = [jnp.ravel(leaf) for leaf in jax.tree.leaves(message["message"])]
        return Result(message | {"recorded": leaves}, changes)

    return spec.with_link(worker=worker.replace(finish=finish))
