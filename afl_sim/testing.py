"""Checks for the authors of aggregators and clients."""

import pathlib
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim import timing
from afl_sim.aggregators import Aggregator
from afl_sim.algorithms import Algorithm, fedavg
from afl_sim.base import errors
from afl_sim.base.records import Tree, as_arrays, to_host
from afl_sim.clients import Client
from afl_sim.data import Data
from afl_sim.experiment.checkpointing import checkpoints, packing
from afl_sim.models.task import Task
from afl_sim.simulation import Simulation, State

__all__ = ["check_aggregator", "check_client"]


def check_aggregator(
    rule: Aggregator, params: Tree = None, *, num_clients: int = 12, buffer_size: int = 8
) -> None:
    """Runs a rule for three rounds, and raises `AssertionError` with the cause if it is unsound.

    The rule must be jittable, keep the shapes and dtypes of its state, stay finite, give the same
    result when traced again, and go on unchanged from a checkpoint.

    Args:
        rule: the aggregator.
        params: for a rule that expects a certain model. By default, a small dict of arrays.
        num_clients: for a rule that expects a certain N.
        buffer_size: for a rule that expects a certain B.
    """
    algorithm = Algorithm(Client(steps=2, batch_size=2), rule)
    _check("rule", "arrival.key", algorithm, params, num_clients, buffer_size)


def check_client(
    client: Client,
    params: Tree = None,
    *,
    aggregator: Aggregator | None = None,
    num_clients: int = 6,
    buffer_size: int = 4,
) -> None:
    """The check of `check_aggregator` for a client, its state and its personal model.

    Args:
        client: the one to check.
        params: as in `check_aggregator`.
        num_clients: as in `check_aggregator`.
        buffer_size: as in `check_aggregator`.
        aggregator: for a client that needs a certain one. By default it is that of `fedavg`.
    """
    algorithm = Algorithm(client, aggregator or fedavg(client).aggregator)
    _check("client", "local.key", algorithm, params, num_clients, buffer_size)


def _check(
    subject: str, key: str, algorithm: Algorithm, params: Tree, num_clients: int, buffer_size: int
) -> None:
    if params is None:
        params = {"dense": {"kernel": jnp.ones((3, 2)), "bias": jnp.zeros(2)}}
        if subject == "client":
            params["head"] = {"kernel": jnp.ones((2, 1))}

    def loss(params: Tree, batch: Tree, key: jax.Array) -> jax.Array:
        leaves = jax.tree.leaves(params)
        return jax.vmap(lambda y: jnp.stack([((x - y) ** 2).mean() for x in leaves]))(batch["y"])

    def simulation() -> Simulation:
        examples = {"y": np.linspace(-1, 2, 2 * num_clients, dtype=np.float32)}
        data = Data(examples, examples, np.arange(2 * num_clients) // 2)
        schedule = timing.asynchronous(timing.Clocks(num_clients), buffer_size)
        task = Task(lambda key: as_arrays(params), loss)
        return Simulation(task, data, schedule, algorithm)

    def advance(sim: Simulation, state: State, arrivals: int) -> State:
        while state.arrivals < arrivals:
            state, _ = sim.step(state)
        return state

    try:
        first, second = simulation(), simulation()
        cut = advance(first, first.init(), buffer_size + buffer_size // 2)
        expected = advance(first, cut, 3 * buffer_size)
    except errors.InputError as error:
        raise AssertionError(str(error)) from error
    except errors.DivergenceError as error:
        problem = f"The {subject} turns finite updates into NaN or infinity: {error}"
        raise AssertionError(problem) from error
    with tempfile.TemporaryDirectory() as directory:
        root = pathlib.Path(directory)
        try:
            checkpoints.save(root, checkpoints.Checkpoint(*packing.pack(cut, None), b""))
            arrays, record, _ = checkpoints.load(root / str(cut.arrivals))
            restored, _ = packing.unpack(arrays, record, second.init())
        except Exception as error:
            problem = f"The {subject}'s state cannot be checkpointed: {error}"
            raise AssertionError(problem) from error
    found = advance(second, restored, 3 * buffer_size)
    outcomes = [
        (state.params, state.nodes["clients"], sim.evaluate_clients(state))
        for sim, state in ((first, expected), (second, found))
    ]
    if not all(map(_are_equal, *map(jax.tree.leaves, outcomes))):
        raise AssertionError(
            f"The {subject} gives another result after a resume. It depends on something outside "
            f"its state, such as a Python variable or NumPy's random numbers: use {key}."
        )


def _are_equal(first: Tree, second: Tree) -> bool:
    return to_host(first).tobytes() == to_host(second).tobytes()
