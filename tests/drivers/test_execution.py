import gc
import os
import signal
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    Normed,
    assert_close,
    assert_same_bits,
    blobs,
    finish,
    free_port,
    has_rows,
    refused,
    rows,
    small_config,
    small_flags,
    start,
    steps,
    succeeds,
    summary,
    wait_for,
)

import afl_sim as afl
from afl_sim.base import machines
from afl_sim.base.records import rows_like
from afl_sim.drivers import cost, memory, tuning
from afl_sim.drivers.host import batched
from afl_sim.rewrites import interpreter

pytestmark = pytest.mark.slow


def rebuilt(config, **execution):
    sim = afl.build(config)
    parts = sim.task, sim.data, sim.schedule, sim.algorithm
    return afl.Simulation(*parts, execution=afl.Execution(**execution))


def bytes_on(device):
    gc.collect()
    arrays = (array for array in jax.live_arrays() if device in array.devices())
    # A kernel's own constants, such as a rate or the features' means, do stay on its device.
    return sum(array.nbytes for array in arrays if array.shape not in ((), (4,)))


def test_one_client_at_a_time_leaves_everything_else_on_the_host(
    tmp_path, optimized, quick_collections
):
    host, accelerator = jax.devices()
    config, before = small_config(tmp_path, algorithm__name="scaffold"), bytes_on(accelerator)
    sim, trained_on = rebuilt(config, parallel_clients=1, devices=[accelerator]), set()
    kernels = sim._engine.kernels
    train = kernels.train

    def watched(*args, **options):
        result = train(*args, **options)
        trained_on.update(result.message["loss"].devices())
        return result

    kernels.train = watched
    for state, _ in sim.stream(sim.init(), 4):
        held = state.asm.history, state.aggregator, dict(state.memories)
        assert {d for leaf in jax.tree.leaves(held) for d in leaf.devices()} == {host}
        assert bytes_on(accelerator) <= before
    assert trained_on == {accelerator}
    ordinary = afl.build(config)
    assert_same_bits(state.params, steps(ordinary, ordinary.init(), 20).params)


@pytest.mark.parametrize("width", [2, 7])
def test_threads_give_the_same_rows_at_full_size(width, tmp_path, optimized):
    np.savez(tmp_path / "blobs.npz", **blobs(shape=(784,), classes=10))
    config = small_config(tmp_path, model__name="mlp", client__batch_size=32)
    serial, threaded = (rebuilt(config, parallel_clients=n) for n in (1, width))
    (one, expected), (other, found) = (sim.run(sim.init(), 6) for sim in (serial, threaded))
    assert found == expected
    assert_same_bits(one.params, other.params)


@pytest.mark.parametrize(
    ("settings", "devices"),
    [
        ({"algorithm__name": "area", "schedule__buffer_size": 1}, slice(1)),
        ({"algorithm__name": "scaffold"}, slice(2)),
        ({"schedule__mode": "sync", "model__module": Normed}, slice(2)),
        ({"client__epochs": 5, "client__momentum": 0.5, "data__alpha": 0.1}, slice(1, 2)),
        (
            {"model__name": "mcmahan_cnn", "client__epochs": 1, "client__learning_rate": 1e-3},
            slice(2),
        ),
    ],
)
def test_batched_equals_serial_up_to_rounding(settings, devices, tmp_path):
    if "model__name" in settings:
        np.savez(tmp_path / "blobs.npz", **blobs(40, shape=(4, 4, 1)))
    config, devices = small_config(tmp_path, **settings), jax.devices()[devices]
    on_device = len(devices) == 1
    sim = rebuilt(
        config, parallel_clients=4, batched=True, state_on_device=on_device, devices=devices
    )
    state, _ = sim.run(sim.init(), 4)
    serial = steps(sim, sim.init(), state.arrivals)
    assert_close((state.params, state.stats), (serial.params, serial.stats))
    assert jax.tree.leaves(state.params)[0].devices() == {devices[0]}


@pytest.fixture
def widths(monkeypatch):
    train, seen = batched.Batched._train, []
    monkeypatch.setattr(batched.Batched, "_train", lambda *a: seen.append(a[-1]) or train(*a))
    return seen


def test_batches_span_buffers_at_a_few_fixed_widths(tmp_path, widths):
    config = small_config(tmp_path, num_clients=60, schedule__buffer_size=1, schedule__rate_sigma=0)
    sim = rebuilt(config, parallel_clients=16, batched=True, devices=jax.devices()[:1])
    sim.run(sim.init(), 200)
    assert set(widths) <= {1, 4, 16}
    assert len(widths) < 200 / 4
    assert sum(widths) == 200  # no padding


def test_a_sync_round_is_one_batch(tmp_path, widths):
    config = small_config(tmp_path, num_clients=60, schedule__mode="sync", schedule__sample_size=20)
    sim = rebuilt(config, parallel_clients=32, batched=True, devices=jax.devices()[:1])
    sim.run(sim.init(), 3)
    assert widths == [20, 20, 20]


@pytest.mark.parametrize(("name", "module"), [("mifa", Normed), ("median", None)])
def test_a_state_on_the_device_stays_there_and_agrees_with_single_steps(name, module, tmp_path):
    config = small_config(tmp_path, algorithm__name=name, model__module=module)
    with mock.patch.object(tuning, "SMALL_MODEL_BYTES_ON_CPU", 0):
        sim = afl.build(config)
    expected = steps(sim, sim.init(), 20)
    on_device = {"batched": True, "state_on_device": True, "devices": jax.devices()[1:]}
    grouping = rebuilt(config, parallel_clients=2, **on_device)
    found, _ = grouping.run(steps(grouping, grouping.init(), 2), 4)
    assert_close(*((s.params, s.stats, dict(s.memories)) for s in (found, expected)))
    assert jax.tree.leaves(found.aggregator)[0].devices() == {jax.devices()[1]}


def test_batches_are_not_overwritten_while_their_jobs_wait():
    def slow(batch, key):  # so slow that the host can draw many more batches
        spun = jax.lax.fori_loop(0, 100, lambda _, x: jnp.sin(x), batch["c"])
        return {"c": batch["c"] + (spun > 2)}

    examples = {"c": np.arange(400, dtype=np.float32)}
    sim = afl.Simulation(
        afl.Task(lambda key: np.float32(0), lambda x, batch, key: (x - batch["c"]) ** 2),
        afl.Data(examples, examples, np.arange(400) // 4, augment=slow),
        afl.timing.synchronous(afl.timing.Clocks(100), 60),
        afl.algorithms.plain(afl.Client(steps=3, batch_size=2048)),  # JAX runs tiny calls at once
    )
    assert sim._engine.trainers["clients"].groups
    assert_same_bits(sim.run(sim.init(), 2)[0].params, steps(sim, sim.init(), 120).params)


def test_operations_are_counted_through_calls_and_loops():
    def count(function, *shapes):
        return cost.count_operations(jax.make_jaxpr(function)(*map(jnp.ones, shapes)))

    def power(x):
        return jax.lax.fori_loop(0, 7, lambda _, y: jax.jit(jnp.matmul)(y, x), x)

    def convolve(x, kernel):
        return jax.lax.conv(x, kernel, (1, 1), "SAME")

    assert count(jnp.matmul, (3, 5), (5, 7)) == 2 * 3 * 5 * 7
    assert count(convolve, (2, 3, 8, 8), (4, 3, 5, 5)) == 2 * (2 * 4 * 8 * 8) * (3 * 5 * 5)
    assert count(power, (20, 20)) == pytest.approx(7 * 2 * 20**3, rel=0.01)
    assert count(lambda x: jax.lax.while_loop(lambda x: x < 9, jnp.exp, x), ()) == np.inf


@pytest.mark.parametrize(("turns", "size"), [(10**7, 1), (1, 10**5)])
def test_a_run_of_slow_or_large_jobs_can_stop_after_each_arrival(turns, size):
    def loss(x, batch, key):
        return (x[0] - jax.lax.fori_loop(0, turns, lambda _, c: jnp.sin(c), batch["c"])) ** 2

    examples = {"c": np.ones(4, np.float32)}
    sim = afl.Simulation(
        afl.Task(lambda key: jnp.zeros(size), loss),
        afl.Data(examples, examples, np.arange(4)),
        afl.timing.asynchronous(afl.timing.Clocks(4), 3),
        afl.algorithms.plain(afl.Client(steps=3, batch_size=1)),
    )
    states = sim.stream(sim.init(), 1, every_arrival=False)
    assert [state.arrivals for state, _ in states] == [1, 2, 3]


def test_a_device_that_reports_its_memory_gets_a_width_that_fits(tmp_path, monkeypatch):
    config = small_config(tmp_path, num_clients=100, model__name="mlp", execution__batched=True)
    monkeypatch.setattr(machines, "free_device_bytes", lambda device: 30_000_000)
    config.schedule.buffer_size, config.schedule.rate_sigma = 10, 0
    choice = afl.build(config)._engine.choice
    assert choice.state_on_device  # about 29 versions of 170 kB are live
    assert 2 <= choice.parallel_clients <= 32
    config.schedule.buffer_size = 1  # and now about 100
    assert not afl.build(config)._engine.choice.state_on_device
    monkeypatch.setattr(machines, "free_device_bytes", lambda device: 1_000_000)
    with pytest.raises(afl.InputError, match="parallel_clients=1"):
        afl.build(config)


@pytest.mark.parametrize(
    ("name", "steps", "batch_size"), [("logreg", 100, 256), ("mcmahan_cnn", 1, 512)]
)
def test_the_estimate_covers_batches_and_activations(name, steps, batch_size, tmp_path):
    np.savez(tmp_path / "blobs.npz", **blobs(shape=(8, 8, 3)))
    config = small_config(tmp_path, model__name=name, client__steps=steps, execution__batched=True)
    config.client.batch_size = batch_size
    sim = afl.build(config)
    kernels = sim._engine.kernels
    job, batch = kernels.example, rows_like(sim.data.train, batch_size)

    def stacked(tree, *axes):
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*axes, *x.shape), x.dtype), tree)

    traced = jax.jit(jax.vmap(kernels.on_batches)).trace(stacked(job, 4), stacked(batch, 4, steps))
    assert not interpreter.uses(traced.jaxpr, ["conv_general_dilated"])  # which would be grouped
    real = traced.lower().compile().memory_analysis()
    needed = real.temp_size_in_bytes + real.argument_size_in_bytes + real.output_size_in_bytes
    assert needed <= 4 * memory.of_device_job(sim.spec, kernels, 1) / 0.75 <= 5 * needed


def test_the_estimate_covers_the_compiled_loops_copy_of_the_examples(tmp_path):
    np.savez(tmp_path / "blobs.npz", **blobs(examples=50_000))
    config = small_config(tmp_path)
    looped, stepped = (rebuilt(config, compiled=choice) for choice in (True, False))
    looped.run(looped.init(), 1)
    copied = sum(array.nbytes for array in jax.tree.leaves(looped._loop._examples))
    more = memory.peak(looped._engine, 1, 0) - memory.peak(stepped._engine, 1, 0)
    assert more == copied == 50_000 * (4 + 1) * 4


def test_a_run_that_cannot_fit_says_so_first(tmp_path):
    flags = ["--config.client.steps=1000000", "--config.client.batch_size=1000000"]
    assert "GB of memory" in refused(*small_flags(tmp_path), *flags, f"--workdir={tmp_path}/run")
    assert not (tmp_path / "run").exists()


def test_two_hosts_stop_together_and_one_process_resumes(tmp_path):
    flags, folder = [*small_flags(tmp_path), "--config.algorithm.name=area"], tmp_path / "hosts"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "GLOO_SOCKET_IFNAME": "lo"}
    shared = [f"--coordinator=127.0.0.1:{free_port()}", "--num_processes=2", f"--workdir={folder}"]
    shared += [*flags, "--config.stop.rounds=100000", "--config.checkpoint.interval_seconds=1"]
    hosts = [start(*shared, f"--process_id={index}", env=environment) for index in range(2)]
    try:
        wait_for(has_rows(folder, 5), hosts[0])
        hosts[1].send_signal(signal.SIGTERM)
        first, second = map(finish, hosts)
    finally:
        for host in hosts:
            host.kill()
    assert "on 4 x cpu" in first.stdout and "round" not in second.stdout
    assert (first.returncode, second.returncode) == (130, 143), first.stderr + second.stderr
    assert summary(folder)["status"] == "interrupted"
    end = f"--config.stop.rounds={summary(folder)['round'] + 3}"
    succeeds(f"--workdir={folder}", end)
    succeeds(*flags, end, f"--workdir={tmp_path}/alone")
    assert_close(*([row["test_loss"] for row in rows(f)] for f in (folder, tmp_path / "alone")))
