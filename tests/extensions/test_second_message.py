"""Each job also sends the largest input that it saw, and the server keeps each round's least."""

import itertools

import jax.numpy as jnp
import numpy as np
from least_squares import OWNERS, ROUNDS, X, by_every_route, config_with, fedavg, trained

import afl_sim as afl
from afl_sim.core import Result


def with_peaks(spec):
    worker, rule = spec.links["clients"].worker, spec.links["clients"].rule
    nothing_yet = jnp.full(4, jnp.inf)

    def begin(job):
        return worker.begin(job), -nothing_yet

    def step(job, progress, batch, *rest):
        peak = jnp.maximum(progress[1], batch["x"].max(axis=0))
        return worker.step(job, progress[0], batch, *rest), peak

    def finish(job, progress):
        message, changes = worker.finish(job, progress[0])
        return Result(message | {"peak": progress[1]}, changes)

    def add(server, client, message, job):
        changes, of_client = rule.add(server, client, message, job)
        return changes | {"least": jnp.minimum(server["least"], message["peak"])}, of_client

    def commit(server, round):
        return rule.commit(server, round) | {"least": nothing_yet, "last": server["least"]}

    def columns(state):
        return {"least_peak": state.server["last"].sum()}

    spec = spec.with_entries("server", lambda nodes: {"least": nothing_yet, "last": nothing_yet})
    spec = spec.with_link(worker=worker.replace(begin=begin, step=step, finish=finish))
    spec = spec.with_link(rule=rule.replace(add=add, commit=commit))
    return spec.plus(metrics=[columns])


def test_the_message_has_its_own_rule_and_leaves_the_update_alone(tmp_path):
    sim = afl.build(config := config_with(with_peaks, tmp_path))
    peaks = [
        X[event.client == OWNERS].max(0) for event in itertools.islice(sim.schedule, 3 * ROUNDS)
    ]
    least = np.reshape(peaks, (ROUNDS, 3, 4)).min(axis=1)

    states, run = by_every_route(config, tmp_path)
    for found in (*states, run):
        np.testing.assert_allclose(found.params, fedavg(sim, trained), 1e-5)
    for state in states:
        np.testing.assert_array_equal(state.server["last"], least[-1])
    for metrics in (run.metrics, sim.scan(sim.plan(ROUNDS))[1]):
        np.testing.assert_allclose(metrics["least_peak"], least.sum(axis=1), 1e-6)
    by_halves = sim.server_step(sim.init(), sim.client_step(sim.init())[0])
    np.testing.assert_array_equal(by_halves.server["least"], peaks[0])
