"""Parameters that stay sharded over two devices, as a model that fits on neither needs."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from least_squares import ROUNDS, by_every_route, config_with, fedavg, trained

import afl_sim as afl


def sharded(spec):
    mesh = Mesh(np.array(jax.devices()), ("model",))

    def sharding(array):
        axes = ["model"] if array.shape == spec.model["params"].shape else []
        return NamedSharding(mesh, PartitionSpec(*axes))

    return spec.replace(sharding=sharding)


def pieces(array):
    return [(shard.device.id, shard.data.shape) for shard in array.addressable_shards]


@pytest.mark.skipif(jax.device_count() != 2, reason="needs two devices")
def test_versions_buffers_memories_and_updates_are_each_in_two_halves(tmp_path):
    halves, seen = [(0, (2,)), (1, (2,))], []
    config = config_with(sharded, tmp_path)
    config.client.init_state = lambda params: params
    config.client.update_state = lambda params, state, local: params
    sim = afl.build(config)

    states, run = by_every_route(config, tmp_path)
    for found in (*states, run):
        np.testing.assert_allclose(found.params, fedavg(sim, trained), 1e-5)
    for state in states:
        kept = [state.client_state(client) for client in range(6)]
        arrays = state.params, state.aggregator.total, *state.asm.history.values(), *kept
        assert [pieces(array) for array in arrays] == [halves] * len(arrays)
    assert pieces(sim.client_step(states[0])[0].delta) == halves

    config.report = lambda state: seen.append((state.version, pieces(state.params))) or {}
    config.stop.rounds = ROUNDS + 1
    afl.run_experiment(config, run.path)
    assert seen[-1] == (ROUNDS + 1, halves)
