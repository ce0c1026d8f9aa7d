"""Clients with state, and the methods built on them, against plain float64 NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from helpers import (
    Normed,
    Quadratics,
    assert_close,
    assert_same_bits,
    generated,
    refused,
    small_config,
    small_flags,
    steps,
    succeeds,
    through_checkpoint,
)

import afl_sim as afl
from afl_sim.aggregators import transforms
from afl_sim.algorithms import compression
from afl_sim.simulation.inspection import peak_memory

pytestmark = pytest.mark.slow

RATE, SIZE, CLIENTS = 0.1, 3, 5
PROBLEM = Quadratics.random(CLIENTS)


def largest(v):
    return np.where(abs(v) == abs(v).max(), v, 0)


def reference(name, events):
    """A job is an epoch of batch 1. The model's last coordinate is its last layer."""
    a, c, n = PROBLEM
    x = hidden = np.zeros(3)
    kept, starts, buffer = np.zeros((CLIENTS, 3)), [x], []
    for event in events:
        i, start = event.client, starts[event.start_version]
        z = np.append(start[:2], kept[i, 2]) if name == "fedper" else start
        velocity = 0
        for _ in range(n[i]):
            gradient = a[i] * (z - c[i])
            if name == "feddyn":
                gradient = gradient + 0.3 * n.sum() / (CLIENTS * n[i]) * (z - start + kept[i])
            if name in ("ditto", "equal_ditto"):
                kept[i] -= RATE * (a[i] * (kept[i] - c[i]) + 0.5 * (kept[i] - start))
            velocity = gradient + velocity * (0.5 if name == "fednova" else 0)
            z = z - RATE * velocity
        delta = z - start
        if name == "feddyn":
            kept[i] += delta
        elif name == "fedper":
            kept[i], delta = z, delta * [1, 1, 0]
        elif name == "feedback":
            kept[i], delta = kept[i] + delta - largest(kept[i] + delta), largest(kept[i] + delta)
        buffer.append((largest(delta) if name == "qafel" else delta, z, n[i]))
        if len(buffer) < SIZE:
            continue
        (deltas, models, k), buffer = map(np.array, zip(*buffer, strict=True)), []
        p = k / k.sum()
        if name == "feddyn":
            x = models.mean(axis=0) + kept.mean(axis=0)
        elif name == "fednova":
            work = (k - 0.5 * (1 - 0.5**k) / 0.5) / 0.5
            x = x + 0.7 * (p @ work) * ((p / work) @ deltas)
        elif name == "qafel":
            x = x + 0.7 * deltas.mean(axis=0)
            hidden = hidden + largest(x - hidden)
        elif name == "equal_ditto":
            x = x + 0.7 * deltas.mean(axis=0)
        else:
            x = x + p @ deltas
        starts.append(hidden if name == "qafel" else x)
    return x, kept


def algorithm_for(name):
    client, top = afl.Client(epochs=1, batch_size=1, learning_rate=RATE), transforms.top_k(1 / 3)
    if name == "qafel":  # with a compressor that draws nothing
        return compression.compressed_both_ways(client, top, top, 0.7)
    heavy = client.replace(optimizer=lambda rate: optax.sgd(rate, 0.5))
    return {
        "feddyn": afl.algorithms.feddyn(client, alpha=0.3),
        "fednova": afl.algorithms.fednova(heavy, server_learning_rate=0.7),
        "ditto": afl.algorithms.ditto(client, mu=0.5),
        "equal_ditto": afl.algorithms.ditto(
            client, server_learning_rate=0.7, mu=0.5, weighting="equal"
        ),
        "fedper": afl.algorithms.fedper(client),
        "feedback": afl.algorithms.fedavg(afl.error_feedback(client, top)),
    }[name]


def vector(params):
    return jnp.concatenate([params["z_body"]["w"], params["a_head"]["w"]])


def simulation(algorithm, schedule, **options):
    """The layers' names are in the other order than their use."""
    flat = PROBLEM.simulation(schedule, afl.algorithms.plain(afl.Client()))
    task = afl.Task(
        lambda key: {"z_body": {"w": jnp.zeros(2)}, "a_head": {"w": jnp.zeros(1)}},
        lambda params, batch, key: flat.task.loss(vector(params), batch, key),
    )
    return afl.Simulation(task, flat.data, schedule, algorithm, eval_every=100, **options)


@pytest.mark.parametrize("mode", ["async", "sync"])
@pytest.mark.parametrize(
    "name", ["feddyn", "fednova", "ditto", "equal_ditto", "fedper", "feedback", "qafel"]
)
def test_follows_its_equation(name, mode):
    schedule = generated(mode, CLIENTS, SIZE, dropout=0.3)  # lost jobs must leave states alone
    sim = simulation(algorithm_for(name), schedule)
    state, _ = sim.run(sim.init(), 10)
    x, kept = reference(name, itertools.islice(schedule, 30))
    assert_close(vector(state.params), x, 1e-4)
    states = [state.client_state(i) for i in range(CLIENTS)]
    if name == "fedper":
        assert_close(np.concatenate([s["a_head/w"] for s in states]), kept[:, 2], 1e-4)
    elif name in ("feddyn", "ditto", "equal_ditto", "feedback"):
        assert_close(np.array([vector(s.get("error", s)) for s in states]), kept, 1e-4)


def test_qafel_follows_its_exact_run_and_sends_few_levels():
    client, schedule = afl.Client(steps=3, learning_rate=RATE), generated("async", CLIENTS, SIZE)
    exact, fine, coarse = (
        PROBLEM.simulation(schedule, afl.algorithms.qafel(client, client_bits=c, server_bits=s))
        for c, s in [(None, None), (12, 12), (1, None)]
    )
    plain = PROBLEM.simulation(
        schedule, afl.algorithms.fedbuff(client, staleness_weight="constant")
    )
    expected = plain.run(plain.init(), 10)[0].params
    assert_close(exact.run(exact.init(), 10)[0].params, expected)
    assert 0 < abs(fine.run(fine.init(), 10)[0].params - expected).max() < 1e-2
    assert len(set(np.round(coarse.client_step(coarse.init())[0].delta, 6).tolist())) == 2


def test_qafel_refuses_the_one_server_quantiser_whose_error_grows(tmp_path):
    """The hidden model's error e becomes e - Q(e) in a round that leaves the model as it is."""
    start, zero = np.random.default_rng(0).standard_t(3, 2000).astype(np.float32), jnp.int32(0)
    for bits in (1, 2, 3, 8):
        error = start
        for count in range(1, 4):
            arrival = afl.aggregators.Arrival(zero, zero, zero, zero, jax.random.key(count))
            error = error - transforms.quantize(bits)(error, arrival)
            if bits > 1:
                assert abs(error).max() <= (2 / (2**bits - 1)) ** count * abs(start).max()
        assert (abs(error).max() > abs(start).max()) == (bits == 1)
    flags = *small_flags(tmp_path), "--config.algorithm.name=qafel", "--dry_run"
    line = refused(*flags, "--config.algorithm.server_bits=1")
    assert "algorithm.server_bits must be at least 2" in line
    succeeds(*flags, "--config.algorithm.server_bits=2", "--config.algorithm.client_bits=1")


@pytest.mark.parametrize("first", [transforms.chain(), transforms.top_k(0.5)])
def test_error_feedback_refuses_one_bit_too(first, tmp_path):
    config = small_config(
        tmp_path, algorithm__transform=transforms.chain(first, transforms.quantize(1))
    )
    afl.build(config)
    config.algorithm.error_feedback = True
    with pytest.raises(
        afl.InputError, match=r"^algorithm\.error_feedback needs .* at least 2 bits"
    ):
        afl.build(config)


@pytest.mark.parametrize(("weighting", "expected"), [(None, 0.25), ("size", 0.25), ("equal", 0.5)])
def test_fedbn_weighs_by_size_or_equally(weighting, expected):
    """The gradient of the last bias is y, which is -1 on one example and 0 on the other three."""

    def made(rngs):
        return nnx.Sequential(nnx.BatchNorm(1, rngs=rngs), nnx.Linear(1, 1, rngs=rngs))

    examples = {"x": np.ones((4, 1), np.float32), "y": np.float32([-1, 0, 0, 0])}
    task = afl.flax_task(made, (1,), loss=lambda out, y: out[:, 0] * y)
    options = {"weighting": weighting} if weighting else {}
    algorithm = afl.algorithms.fedbn(afl.Client(steps=1, learning_rate=1.0), **options)
    data = afl.Data(examples, examples, [0, 1, 1, 1])
    sim = afl.Simulation(task, data, generated("sync", 2, 2), algorithm)
    assert steps(sim, sim.init(), 2).params["layers"][1]["bias"] == pytest.approx([expected])


def test_the_weighting_is_a_setting(tmp_path):
    def trained(name, **settings):
        sim = afl.build(small_config(tmp_path, algorithm__name=name, **settings))
        return sim.run(sim.init(), 2)[0].params

    equal = trained("fedbuff", algorithm__staleness_weight="constant")
    assert_close(trained("ditto", algorithm__weighting="equal"), equal)
    with pytest.raises(afl.InputError, match="weighting must be"):
        afl.algorithms.ditto(afl.Client(), weighting="uniform")


@pytest.mark.parametrize("linen_model", [False, True])
def test_fedbn_in_numpy(linen_model):
    """One feature x, normalised, scaled by g, shifted by b and weighed by w. The loss is y out."""

    class Linen(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            x = linen.BatchNorm(not train, momentum=0.5)(x)
            return linen.Dense(1, False, kernel_init=linen.initializers.ones)(x)

    def made(rngs):
        weigh = nnx.Linear(1, 1, use_bias=False, kernel_init=nnx.initializers.ones, rngs=rngs)
        return nnx.Sequential(nnx.BatchNorm(1, momentum=0.5, rngs=rngs), weigh)

    x, y = np.array([[1.0, 2, 6], [10, 30, 20]]), np.array([[1.0, 0, 2], [3, -1, 1]])
    examples = {"x": np.float32(x).reshape(6, 1), "y": np.float32(y).ravel()}
    task = afl.flax_task(Linen() if linen_model else made, (1,), loss=lambda out, y: out[:, 0] * y)
    data = afl.Data(examples, examples, np.arange(6) // 3, test_clients=np.arange(6) // 3)
    algorithm = afl.algorithms.fedbn(afl.Client(epochs=1, batch_size=3, learning_rate=RATE))
    sim = afl.Simulation(task, data, generated("sync", 2, 2), algorithm)
    w, g, b, mean, var = 1.0, np.ones(2), np.zeros(2), np.zeros(2), np.ones(2)
    slope, level = (y * (x - x.mean(1)[:, None])).mean(1) / np.sqrt(x.var(1) + 1e-5), y.mean(1)
    for _ in range(3):
        w, g, b = (
            w - RATE * (g * slope + b * level).mean(),
            g - RATE * w * slope,
            b - RATE * w * level,
        )
        mean, var = (mean + x.mean(1)) / 2, (var + x.var(1)) / 2
    expected = w * (
        y * ((g / np.sqrt(var + 1e-5))[:, None] * (x - mean[:, None]) + b[:, None])
    ).mean(1)
    state = steps(sim, sim.init(), 6)
    assert_close(sim.evaluate_clients(state)["loss"], expected, 1e-4)
    assert_same_bits(state.stats, sim.init().stats)


def test_the_last_layer_is_the_one_that_is_used_last(tmp_path):
    class Terse(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(3)(linen.relu(linen.Dense(5)(x)))  # the outer one is Dense_0

    config = small_config(tmp_path, model__module=Terse(), algorithm__name="fedper")
    assert set(afl.build(config).init().client_state(0)) == {"Dense_0/bias", "Dense_0/kernel"}
    config.algorithm.local_layers = "Dense_1"
    assert set(afl.build(config).init().client_state(0)) == {"Dense_1/bias", "Dense_1/kernel"}


def custom_method(config):
    """It starts half way to its last model, and counts its jobs."""
    config.client.init_state = lambda params: {"model": params, "jobs": 0}
    config.client.begin = lambda params, state, local: optax.incremental_update(
        state["model"], params, 0.5
    )
    config.client.finish = lambda params, state, local: (
        optax.tree.sub(params, local.start),
        {"model": params, "jobs": state["jobs"] + 1},
    )
    config.client.personal = lambda params, state: state["model"]
    return config


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"algorithm__name": "scaffold", "schedule__mode": "sync"},
        {"model__module": Normed, "client__keeps_stats": True, "schedule__max_staleness": 1},
        {"algorithm__transform": transforms.quantize(2), "algorithm__error_feedback": True},
    ],
)
def test_every_way_of_running_gives_the_same_states(settings, tmp_path):
    config = custom_method(small_config(tmp_path, eval_per_client=True, **settings))
    config.execution.parallel_clients, config.execution.compiled = 3, False
    sim = afl.build(config)

    def outcome(state):
        return state.params, [state.client_state(i) for i in range(6)], sim.evaluate(state)

    cut = steps(sim, sim.init(), 7)
    expected = outcome(steps(sim, cut, 13))
    restored = through_checkpoint(sim, cut, tmp_path / "checkpoints")
    for state, rounds in ((sim.init(), 4), (cut, 3), (restored, 3)):
        assert_same_bits(outcome(sim.run(state, rounds)[0]), expected)
    arrivals = np.bincount([event.client for event in itertools.islice(sim.schedule, 20)], None, 6)
    assert [int(state.get("own", state)["jobs"]) for state in expected[1]] == arrivals.tolist()
    if not settings or "model__module" in settings:
        config.execution.batched = True
        batched = afl.build(config)
        assert_close(outcome(batched.run(batched.init(), 4)[0]), expected, 1e-4)


def test_only_clients_that_arrived_take_memory(tmp_path):
    config = small_config(tmp_path, num_clients=100, algorithm__name="ditto", model__name="mlp")
    sim = afl.build(config)
    state = steps(sim, sim.init(), 3)
    assert len({id(state.client_state(i)) for i in range(100)}) <= 4
    model = sum(leaf.nbytes for leaf in jax.tree.leaves(state.params))
    assert peak_memory(sim, 1, 100) - peak_memory(sim, 1, 0) > 100 * model
    other = afl.build(
        small_config(tmp_path, num_clients=100, algorithm__name="fedavg", model__name="mlp")
    )
    with pytest.raises(afl.InputError, match="another kind of state"):
        other.step(state)


def test_a_state_that_is_not_finite_is_never_kept():
    def finish(params, state, local):
        return params - local.start, jnp.where(local.client == 0, jnp.nan, state + 1)

    algorithm = afl.algorithms.fedavg(afl.Client(init_state=lambda params: 0.0, finish=finish))
    sim = PROBLEM.simulation(generated("sync", 5, 5), algorithm, skip_nonfinite=True)
    state, _ = sim.run(sim.init(), 2)
    assert [state.client_state(i) for i in (0, 1)] == [0, 2] and state.skipped_updates == 2


def test_an_edit_of_a_clients_function_is_refused(tmp_path):
    config = custom_method(small_config(tmp_path, stop__rounds=1))
    afl.run_experiment(config, tmp_path / "run")
    config.client.init_state = lambda params: {"model": params, "jobs": 5}
    with pytest.raises(afl.InputError, match=r"source of .*client\.init_state.* has changed"):
        afl.run_experiment(config, tmp_path / "run")


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"finish": lambda p, s, local: (p, jnp.zeros(2))}, r"finish changes state from .*\(2,\)"),
        ({"finish": lambda p, s, local: p}, r"finish must return \(delta, state\)"),
        ({"begin": lambda p, s, local: s}, "begin changes the structure of params"),
        ({"begin": lambda p, s, local: local.gradient(p)}, "needs a batch"),
        ({"personal": lambda p, s: p if s else s}, r"client\.personal cannot be jitted"),
        ({"init_state": lambda p: "new"}, "arrays and numbers"),
        ({"init_state": None, "personal": lambda p, s: p}, r"needs client\.init_state"),
    ],
)
def test_a_faulty_client_gets_one_line_and_fails_the_check(hooks, message, tmp_path):
    hooks = {"init_state": lambda params: 0.0} | hooks
    with pytest.raises(afl.InputError, match=message):
        afl.build(small_config(tmp_path, **{f"client__{k}": v for k, v in hooks.items()}))
    with pytest.raises(AssertionError, match=message):
        afl.testing.check_client(afl.Client(**hooks))


def test_the_check_passes_sound_clients_and_finds_hidden_randomness():
    afl.testing.check_client(
        afl.error_feedback(algorithm_for("fedper").client, transforms.top_k(0.5))
    )
    rng = np.random.default_rng(0)
    drawing = afl.Client(init_state=lambda p: 0.0, update_state=lambda p, s, at: s + rng.random())
    with pytest.raises(AssertionError, match=r"local\.key"):
        afl.testing.check_client(drawing)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("algorithm.name=fedper", "no layer to share"),
        ("algorithm.name=fedbn", "needs a model with a BatchNorm"),
        ("algorithm.error_feedback", "needs algorithm.transform"),
    ],
)
def test_a_method_that_cannot_work_is_refused(flag, message, tmp_path):
    assert message in refused(*small_flags(tmp_path), f"--config.{flag}", "--dry_run")


def test_top_k_and_then_quantize_stays_sparse_and_unbiased():
    x, zero = jnp.array([0.1, -3, 0.2, 1.3, 2, -0.3]), jnp.int32(0)
    compress = transforms.chain(transforms.top_k(0.5), transforms.quantize(1))
    sent = jax.vmap(lambda key: compress(x, afl.aggregators.Arrival(zero, zero, zero, zero, key)))(
        jax.random.split(jax.random.key(0), 20_000)
    )
    assert not sent[:, [0, 2, 5]].any()
    assert_close(sent.mean(axis=0), np.array([0, -3, 0, 1.3, 2, 0]), 0.03)


def test_methods_compose_and_each_sees_its_own_state():
    """Begins run from the outside in, and finishes from the inside out."""

    def scaling(factor):
        return {
            "init_state": lambda params: factor,
            "begin": lambda params, kept, local: params * kept + 1,
            "rule": lambda gradient, params, local: gradient + local.state,
            "update_state": lambda params, kept, local: kept + 1,
            "finish": lambda params, kept, local: (local.delta * kept - 1, kept + 10),
        }

    client = afl.Client(steps=1, batch_size=1, learning_rate=1.0, **scaling(2.0))
    examples = {"x": np.zeros(1, np.float32)}
    sim = afl.Simulation(
        afl.Task(lambda key: 1.0, lambda w, batch, key: w * batch["x"]),
        afl.Data(examples, examples, [0]),
        generated("sync", 1, 1),
        afl.algorithms.fedavg(client.wrap("second", **scaling(5.0))),
    )
    state, _ = sim.step(sim.init())
    trained = (1 * 5 + 1) * 2 + 1 - (2 + 5)
    assert state.params == 1 + ((trained - 1) * 3 - 1) * 6 - 1
    assert state.client_state(0) == {"own": 13, "second": 16}


def test_two_personal_models_are_refused():
    with pytest.raises(afl.InputError, match="ditto gives each client a personal model"):
        afl.algorithms.ditto(afl.algorithms.ditto(afl.Client()).client)
