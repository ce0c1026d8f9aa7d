"""Kept states stay valid and cheap, and only go on where they belong."""

import itertools
import pickle

import jax
import numpy as np
import pytest
from helpers import assert_same_bits, blobs, generated, small_config, steps

import afl_sim as afl
from afl_sim.timing import Schedule


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"schedule__buffer_size": 4}, "buffer size is 4"),
        ({"num_clients": 7}, "number of clients is 7"),
        ({"model__name": "mlp"}, "parameters"),
        ({"algorithm__name": "fedadam"}, "another aggregator"),
        ({"algorithm__name": "fedavg"}, "another aggregator"),
        ({"algorithm__name": "area"}, None),
        ({"schedule__seed": 3}, "not this schedule's"),
        ({"schedule__mode": "sync"}, "not this schedule's"),
    ],
)
def test_a_state_from_another_simulation_is_refused(setting, cause, tmp_path):
    sim, other = afl.build(small_config(tmp_path)), afl.build(small_config(tmp_path, **setting))
    if cause is None:  # a rule that needs memories, and a state without any
        sim, other, cause = other, sim, "another aggregator"
    state = steps(other, other.init(), 7)
    for use in (sim.step, sim.client_step, lambda state: sim.run(state, 1)):
        with pytest.raises(afl.InputError, match=f"^state belongs to another .*{cause}"):
            use(state)


def test_a_state_may_go_on_at_another_learning_rate(tmp_path):
    sim = afl.build(small_config(tmp_path))
    halted = afl.build(small_config(tmp_path, client__learning_rate=0.0))
    state, _ = sim.run(sim.init(), 2)
    later, _ = halted.run(state, 2)
    assert later.version == 4
    assert_same_bits(later.params, state.params)


def test_a_large_buffer_is_written_in_place_and_kept_states_stay_valid(tmp_path, recwarn):
    np.savez(tmp_path / "blobs.npz", **blobs(shape=(64,)))
    config = small_config(tmp_path, model__name="mlp", schedule__buffer_size=12)
    config.algorithm.aggregator = afl.aggregators.buffered(
        lambda deltas, arrivals: jax.tree.map(lambda d: d.mean(0), deltas)
    )
    sim = afl.build(config)
    kept, deltas = [sim.init()], []
    for _ in range(11):
        update, _ = sim.client_step(kept[-1])
        deltas.append(update.delta["head"]["bias"])
        kept.append(sim.server_step(kept[-1], update))
    end = steps(sim, kept[-1], 1)
    for count in (7, 3, 11, 0):
        filled, (rows, _), *_ = kept[count].aggregator
        expected = np.zeros((12, 3), np.float32)
        expected[:count] = np.reshape(deltas[:count], (count, 3))
        assert filled == count
        np.testing.assert_array_equal(rows["head"]["bias"], expected)
    for branch in (kept[3], kept[4], pickle.loads(pickle.dumps(kept[5]))):
        assert_same_bits(steps(sim, branch, 12 - branch.arrivals).params, end.params)
    assert sim._engine.receivers["clients"].capacity == 12
    assert_same_bits(sim.run(kept[3], 1)[0].params, end.params)
    assert kept[3].aggregator.filled == 3
    assert not [warning for warning in recwarn if "donat" in str(warning.message)]


def test_distant_places_in_a_schedule_are_played_once_each():
    inner, playings = generated("async", 10, 2), []
    schedule = Schedule(lambda _: playings.append(1) or inner._play(None), 10, 2, None, "")
    expected = list(itertools.islice(inner, 40_100))
    for offset in range(100):
        for place in (40_000, 0, 20_000):
            assert schedule.event(place + offset) == expected[place + offset]
    assert len(playings) <= 4
