"""A GPU's ways, run on a CPU: their results, and that the host never waits for the device."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, generated, small_config
from scipy import stats

import afl_sim as afl
from afl_sim.base import machines
from afl_sim.base.compiling import KeptJit
from afl_sim.base.tracing import all_equations
from afl_sim.features.precision import in_bfloat16
from afl_sim.privacy import dp_sgd

PRIVATE = {"privacy__unit": "example", "privacy__clip": 1.0, "privacy__noise_multiplier": 1.0}
CASES = {
    "plain": {"eval_every": 2},
    "epochs": {"client__epochs": 3, "client__steps": None},
    "fednova": {"algorithm__name": "fednova"},
    "skips": {"skip_nonfinite": True},
    "dp_sgd": PRIVATE | {"privacy__seed": 0, "data__partition": "iid", "data__standardize": False},
    "gossip": {"topology__graph": "ring", "schedule__mode": "sync"},
}


def operations(function, *args):
    return {equation.primitive.name for equation in all_equations(jax.make_jaxpr(function)(*args))}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_gpus_way_has_the_cpus_result_and_no_loop_or_branch_that_waits(case, tmp_path):
    sim = afl.build(config := small_config(tmp_path, **CASES[case]))
    expected, kernels, call = sim.run(sim.init(), 4)[0].params, {}, KeptJit.__call__

    def watched(self, *args):
        kernels.setdefault(self.jitted, args)
        return call(self, *args)

    with mock.patch.object(machines, "platform", return_value="gpu"):
        sim = afl.build(config)
        state, plan = sim.init(), sim.plan(4)
        with mock.patch.object(KeptJit, "__call__", watched):
            assert_close(sim.run(state, 4)[0].params, expected)
        assert_close(sim.scan(plan)[0].params, expected)
        found = operations(lambda plan: sim.scan(plan)[0].params, plan)
    found = found.union(*(operations(kernel, *args) for kernel, args in kernels.items()))
    assert "batches of" in str(sim._engine) and len(kernels) > 2
    assert "scan" in found and not {"while", "cond"} & found


@pytest.mark.parametrize("batch", [1, 8, 64, 4096])
def test_no_sample_outgrows_an_accelerators_loop(batch):
    largest = dp_sgd.largest_sample(batch)
    assert stats.binom.sf(largest, 10**7, batch / 10**7) < 2.0**-80
    assert largest < 2 * batch + 60


def rounded(x):
    return np.asarray(jnp.asarray(x, jnp.bfloat16), float)


@pytest.mark.parametrize("way", [{"compiled": True}, {"compiled": False}, {"batched": True}])
def test_bfloat16_rounds_the_products_and_keeps_steps_that_it_could_not_hold(way):
    """The gradient of x.w is x. Near 1, bfloat16 has a spacing of 1/256, far above this step."""
    x = np.float32([[1.2345, -0.4321, 0.7777]] * 2)
    task = afl.Task(lambda key: jnp.ones(3), lambda w, batch, key: batch["x"] @ w)
    client = afl.Client(steps=4, batch_size=1, learning_rate=2**-12)
    parts = afl.Data({"x": x}, {"x": x}, np.arange(2)), generated("sync", 2, 2)
    execution = afl.Execution(precision="bfloat16", **way)
    sim = afl.Simulation(task, *parts, afl.algorithms.fedavg(client), execution=execution)
    params = sim.run(sim.init(), 1)[0].params
    assert sim.evaluate(sim.init())["test_loss"] == pytest.approx(x[0].sum(), abs=1e-6)
    assert params.dtype == "float32"
    np.testing.assert_array_equal(params, 1 - 2**-10 * rounded(x[0]))
    assert not np.array_equal(params, np.float32(1 - 2**-10 * x[0]))


def test_bfloat16_reaches_convolutions_loops_and_their_gradients_but_no_outer_product():
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.conv = nnx.Conv(2, 4, (3,), rngs=rngs)
            self.rnn = nnx.RNN(nnx.GRUCell(4, 3, rngs=rngs))

        def __call__(self, x):
            angles = jnp.arange(5.0)[:, None] @ jnp.ones((1, 4))
            return self.rnn(self.conv(x) * jnp.cos(angles))[:, -1]

    task, key = in_bfloat16(afl.flax_task(Net)), jax.random.key(0)
    batch = {"x": np.ones((2, 5, 2), "f"), "y": np.zeros(2, "i")}
    slope = jax.grad(lambda *model: task.loss(*model, batch, key)[0].sum())
    equations = all_equations(jax.make_jaxpr(slope)(*jax.eval_shape(task.init, key)))
    products = [x for x in equations if x.primitive.name in ("dot_general", "conv_general_dilated")]
    wide = [x.invars[0].aval.shape for x in products if x.invars[0].aval.dtype != "bfloat16"]
    assert wide == [(5, 1)] and len(products) > 7


@pytest.mark.slow
@pytest.mark.parametrize("name", ["heterofl", "moon"])
@pytest.mark.long_cases("moon")
def test_bfloat16_learns_as_full_precision_does(name):
    def run(precision):
        config = afl.Config(eval_every=60)
        config.model.name, config.algorithm.name = "mlp", name
        config.execution.precision = precision
        config.algorithm.widths = (0.5, 1) if name == "heterofl" else None
        sim = afl.build(config)
        return sim.run(sim.init(), 60)[1][-1]

    full, narrow = run("full"), run("bfloat16")
    assert full["test_accuracy"] > 0.8 and narrow["test_loss"] != full["test_loss"]
    assert narrow["time"] == full["time"]
    assert narrow["test_loss"] == pytest.approx(full["test_loss"], rel=0.03)


def test_a_resume_may_not_change_to_bfloat16(tmp_path):
    afl.run_experiment(small_config(tmp_path), tmp_path / "run")
    with pytest.raises(afl.InputError, match="precision was None and is now 'bfloat16'"):
        afl.run_experiment(
            small_config(tmp_path, execution__precision="bfloat16"), tmp_path / "run"
        )
