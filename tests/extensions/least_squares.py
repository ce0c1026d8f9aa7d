"""A problem that NumPy can follow, and every way to run an extension on it."""

import jax.numpy as jnp
import numpy as np

import afl_sim as afl

SIZES, STEPS, RATE, ROUNDS = np.array([3, 5, 4, 6, 2, 4]), 2, 0.1, 4
OWNERS = np.repeat(np.arange(6), SIZES)
X = np.random.default_rng(0).normal(size=(len(OWNERS), 4)).astype(np.float32)
Y = np.float32(X @ [1, -2, 0, 3] + OWNERS)
TASK = afl.Task(lambda key: jnp.zeros(4), lambda w, batch, key: (batch["x"] @ w - batch["y"]) ** 2)


def trained(w, client, change=lambda gradients: gradients):
    """After a job on all of a client's examples. `change` gets a gradient for each."""
    x, y = X[client == OWNERS], Y[client == OWNERS]
    for _ in range(STEPS):
        w = w - RATE * change(2 * (x @ w - y)[:, None] * x).mean(axis=0)
    return w


def fedavg(sim, job):
    """The model after the rounds of that simulation's schedule, with `job(w, client)` for a job."""
    versions, deltas, sizes = [np.zeros(4)], [], []
    for event in sim.schedule:
        start = versions[event.start_version]
        deltas, sizes = [*deltas, job(start, event.client) - start], [*sizes, SIZES[event.client]]
        if event.committed:
            versions.append(versions[-1] + np.average(deltas, 0, sizes))
            deltas, sizes = [], []
        if len(versions) > ROUNDS:
            return versions[-1]


def config_with(extension, folder):
    np.savez(folder / "data.npz", x_train=X, y_train=Y, client=OWNERS, x_test=X, y_test=Y)
    config = afl.Config(extend=extension, plots=False)
    config.data.path, config.data.standardize = str(folder / "data.npz"), False
    config.model.task, config.algorithm.name, config.schedule.buffer_size = TASK, "fedavg", 3
    config.client.steps, config.client.batch_size, config.client.learning_rate = STEPS, None, RATE
    return config


def by_every_route(config, folder):
    """The last state of step, both drivers of run and scan, and the run that was resumed."""
    config.execution.compiled = True
    compiled = afl.build(config)
    config.execution.compiled = False
    sim = afl.build(config)
    stepped = sim.init()
    while stepped.version < ROUNDS:
        stepped, _ = sim.step(stepped)
    states = [stepped, sim.scan(sim.plan(ROUNDS))[0]]
    states += [each.run(each.init(), ROUNDS)[0] for each in (sim, compiled)]
    config.stop.time = sim.schedule.event(stepped.arrivals // 2 + 1).time
    assert 0 < afl.run_experiment(config, folder / "run").summary["round"] < ROUNDS
    config.stop.time, config.stop.rounds = None, ROUNDS
    return states, afl.run_experiment(config, folder / "run")
