"""What a hook sees of the data, what it costs, and how its faults are told."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from helpers import (
    Quadratics,
    assert_close,
    assert_same_bits,
    blobs,
    generated,
    refused,
    small_config,
    small_flags,
    steps,
    succeeds,
    through_checkpoint,
)
from jax.ad_checkpoint import checkpoint_name

import afl_sim as afl
from afl_sim import sweep
from afl_sim.aggregators import Aggregator, median
from afl_sim.algorithms import fedavg, fedbuff, fedprox, moon
from afl_sim.drivers import traces
from afl_sim.drivers.cost import count_operations

ARRAYS = blobs(23)
X, Y, OWNERS = ARRAYS["x_train"], ARRAYS["y_train"], np.arange(23) % 2
slow = pytest.mark.slow


def two_layers(rngs):
    return nnx.Sequential(nnx.Linear(4, 5, rngs=rngs), nnx.tanh, nnx.Linear(5, 3, rngs=rngs))


def adapted(rngs):
    head = nnx.LoRALinear(5, 3, lora_rank=2, rngs=rngs)
    return nnx.Sequential(nnx.Linear(4, 5, rngs=rngs), nnx.tanh, head)


def of_torch():
    nn = pytest.importorskip("torch").nn
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))


def simulation(client, task=None, y=Y, algorithm=fedavg, **options):
    data = afl.Data({"x": X, "y": y}, {"x": X, "y": y}, OWNERS)
    task = task or afl.flax_task(two_layers)
    return afl.Simulation(task, data, generated("sync", 2, 2), algorithm(client), **options)


def first_update(*arguments, **options):
    sim = simulation(*arguments, **options)
    return sim.client_step(sim.init())


@pytest.mark.parametrize(
    "make",
    [
        lambda: two_layers,
        pytest.param(lambda: adapted, marks=slow),
        pytest.param(
            lambda: linen.Sequential([linen.Dense(5), linen.tanh, linen.Dense(3)]), marks=slow
        ),
        pytest.param(of_torch, marks=slow),
    ],
    ids=["nnx", "lora", "linen", "torch"],
)
def test_a_mean_is_over_all_of_a_client_s_examples_and_features_enter_the_last_layer(make):
    def send(params, state, local):
        return local.mean(lambda seen: (seen.features, seen.loss, seen.x), local.start)

    task = afl.flax_task(make(), (4,), trainable="*")
    update, event = first_update(afl.Client(batch_size=5, send=send), task)
    by_shape = {leaf.shape: np.float64(leaf) for leaf in jax.tree.leaves(update.start)}
    x, y = X[event.client == OWNERS], Y[event.client == OWNERS]
    first, last = by_shape.get((4, 5)), by_shape.get((5, 3))
    first, last = (by_shape[5, 4].T, by_shape[3, 5].T) if first is None else (first, last)
    h = np.tanh(x @ first + by_shape[5,])
    logits = h @ last + by_shape[3,]  # an adapter starts at 0
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(y)), y]
    assert_close(update.message, (h.mean(axis=0), losses.mean(), x.mean(axis=0)))


def test_features_can_be_named_by_their_layer_or_in_a_bare_task():
    client = afl.Client(send=lambda z, _, local: local.mean(lambda seen: seen.features, z))

    def bare(name):
        def loss(w, batch, key):
            return (checkpoint_name(2 * batch["x"], name) @ w) ** 2

        return afl.Task(lambda key: jnp.zeros(4), loss)

    update, event = first_update(client, afl.flax_task(two_layers, features="layers/0"))
    assert_close(update.message, X[event.client == OWNERS].mean(axis=0))
    assert_close(first_update(client, bare("features"))[0].message, 2 * update.message)
    with pytest.raises(
        afl.InputError, match=r'Set model.features .*checkpoint_name\(h, "features"'
    ):
        simulation(client, bare("other"))


def dropping(rngs):
    layers = nnx.Linear(4, 5, rngs=rngs), nnx.BatchNorm(5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    return nnx.Sequential(*layers, nnx.Linear(5, 3, rngs=rngs))


@slow
def test_a_hook_s_loss_has_the_task_s_padding_weights_ignored_labels_and_dropout():
    def again(params, state, local):
        return local.batch.loss_of(jnp.log(jax.nn.softmax(local.batch.outputs)))

    task = afl.flax_task(dropping, class_weight=[1, 5, 0.2], ignore_label=-100)
    client, y = afl.Client(epochs=2, batch_size=5), np.where(np.arange(23) % 7, Y, -100)
    plain, hooked = (first_update(c, task, y)[0] for c in (client, client.replace(loss=again)))
    assert_close((hooked.delta, hooked.stats, hooked.loss), (plain.delta, plain.stats, plain.loss))

    def of_labels(params, state, local):  # whose gradient is the mean label of those that count
        return local.batch.y * params["layers"][3]["bias"][0]

    one_step = afl.Client(steps=1, batch_size=None, learning_rate=1.0, loss=of_labels)
    update, event = first_update(one_step, task, y)
    assert_close(
        update.delta["layers"][3]["bias"][0], -y[(event.client == OWNERS) & (y >= 0)].mean()
    )


def test_the_batch_costs_no_second_pass():
    def products(client):
        step = traces.of_workers(simulation(client).spec)[1]
        return step.lower().as_text().count("dot_general")

    def loss(params, state, local):
        return local.batch.loss + local.batch.features.sum(axis=1) + local.batch.outputs[:, 0]

    assert products(afl.Client(loss=loss)) == products(afl.Client()) > 0


@slow
def test_methods_compose_in_one_expression():
    def whole(client):
        return fedbuff(afl.error_feedback(fedprox(moon(client).client, mu=0.5).client, halved))

    def halved(delta, arrival):
        return optax.tree.scale(0.5, delta)

    def pulled(g, z, local):
        return optax.tree.add_scale(g, 0.5, optax.tree.sub(z, local.start))

    def fed_back(params, error, local):
        half = halved(optax.tree.add(error, local.delta), None)
        return half, half

    def after(client, algorithm):
        sim = simulation(client, algorithm=algorithm)
        return sim.run(sim.init(), 3)[0].params

    client = afl.Client(rule=pulled, init_state=optax.tree.zeros_like, finish=fed_back)
    by_hand, without = after(client, lambda c: fedbuff(moon(c).client)), after(client, fedbuff)
    assert_close(after(afl.Client(), whole), by_hand)
    assert optax.tree.norm(optax.tree.sub(by_hand, without)) > 1e-3


def growing():
    calls = itertools.count(1)
    return lambda params, state, local: jnp.zeros(next(calls))


def mixing(params, state, local):
    h = local.batch.features
    return local.batch.loss + (h @ h.T).mean(axis=1)


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"loss": lambda z, s, local: local.batch.loss.mean()}, "one loss for each .* line"),
        (
            {"loss": lambda z, s, local: local.batch.loss + local.batch.y[:, None]},
            r"\(32, 32\).* line",
        ),
        (
            {"loss": lambda z, s, local: local.batch.loss + local.batch.features},
            "loss fails .* line",
        ),
        ({"rule": lambda g, z, local: jax.tree.map(jnp.sum, g)}, "rule changes gradient.* line"),
        ({"send": growing()}, "send must give the same structure .* line"),
        ({"send": lambda z, s, local: "text"}, "client.send gives .* is a str.* line"),
        ({"send": lambda z, s, local: local.forward(z).loss}, "forward needs a batch"),
        ({"send": lambda z, s, local: local.mean(lambda p: p.loss.sum(), z)}, "Leave out the mean"),
        ({"send": lambda z, s, local: local.settings["rate"]}, r"server.start\(client, rate="),
        pytest.param({"loss": mixing, "epochs": 1, "batch_size": 5}, "batch.weights", marks=slow),
    ],
)
def test_a_faulty_hook_gets_one_line_before_any_training(hooks, message):
    with pytest.raises(afl.InputError, match=message) as caught:
        simulation(afl.Client(**hooks))
    assert "\n" not in str(caught.value)


def constant_times(tmp_path, name, **settings):
    settings |= {"schedule__latency": "constant", "schedule__mean_latencies": [1.0] * 6}
    sim = afl.build(small_config(tmp_path, algorithm__name=name, model__name="mlp", **settings))
    return sim, {
        event.client: event.time for event in itertools.islice(sim.schedule, 200) if not event.job
    }


@slow
@pytest.mark.parametrize(
    ("name", "cost", "passes"),
    [("moon", 5 / 3, 0), ("pfedme", 5, 0), ("ditto", 2, 0), ("fedlc", 1, 0), ("ifca", 1, 2)],
)
@pytest.mark.long_cases("fedlc-1-0", "ditto-2-0")
def test_extra_work_takes_time_wherever_steps_do(name, cost, passes, tmp_path):
    sim, times = constant_times(tmp_path, name, schedule__latency_per_step=True)
    expected = 3 * cost + passes * sim.data.sizes / 4 / 3  # three steps of batch 4
    assert_close(np.array([times[client] for client in range(6)]), expected)
    assert set(constant_times(tmp_path, name)[1].values()) == {1}
    at_once = {"schedule__latency_per_step": True, "schedule__one_draw_per_job": True}
    assert_close(constant_times(tmp_path, name, **at_once)[1], times)


@slow
def test_a_narrow_client_computes_less_in_less_time_and_sends_less(tmp_path):
    config = small_config(tmp_path, algorithm__name="heterofl", model__name="mlp", count_bytes=True)
    config.algorithm.widths, config.schedule.latency = (0.25, 1), "constant"
    config.schedule.mean_latencies, config.schedule.buffer_size = [6.0, 5, 4, 3, 2, 1], 1
    sim = afl.build(config)
    _, rows = sim.run(sim.init(), 30)
    events = list(itertools.islice(sim.schedule, 30))
    weights = np.array([4 * h + h + h * h + h + 3 * h + 3 for h in (50, 50, 50, 200, 200, 200)])
    sent = 4 * weights[[event.client for event in events]].cumsum()
    assert [row["bytes_up"] for row in rows] == sent.tolist()
    assert [row["bytes_down"] for row in rows] == (sent + 4 * weights.sum()).tolist()
    first = {event.client: event.time for event in events if not event.job}
    assert first[5] == 1 and first[0] / 6 == pytest.approx(weights[0] / weights[5], rel=0.2)
    (choice,) = (e for e in traces.of_workers(sim.spec)[1].jaxpr.eqns if "branches" in e.params)
    wide, narrow = map(count_operations, choice.params["branches"])
    assert narrow < wide / 2


class Gated(nnx.Module):
    def __init__(self, shape, outputs, rngs, width=1.0):
        self.both = nnx.Linear(4, 2 * int(8 * width), rngs=rngs)
        self.head = nnx.Linear(int(8 * width), outputs, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.glu(self.both(x)))


@slow
@pytest.mark.long
def test_widths_take_the_bundled_convolutions_and_refuse_units_that_are_not_understood(tmp_path):
    config = small_config(tmp_path, algorithm__name="heterofl", model__module=Gated)
    with pytest.raises(afl.InputError, match=r"splits or joins|no layer's units"):
        afl.build(config)
    np.savez(tmp_path / "blobs.npz", **blobs(shape=(16, 16, 1)))
    config.model.module, config.algorithm.widths = None, (1, 0.25)
    config.schedule.mean_latencies, config.schedule.mode = [1, 1, 1, 9, 9, 9], "sync"
    config.schedule.weights, config.schedule.buffer_size = [0, 0, 0, 1, 1, 1], 3
    for config.model.name in ("cnn", "mcmahan_cnn"):
        sim = afl.build(config)
        update, _ = sim.client_step(sim.init())
        held = update.mask["dense"]["kernel"]
        channels = held.reshape(-1, 64, held.shape[1])  # by pixel
        assert channels[:, :16, : held.shape[1] // 4].all() and held.mean() == 1 / 16
        assert not (update.delta["dense"]["kernel"] * (1 - held)).any()


def test_a_message_s_bytes_count():
    client = afl.Client(send=lambda z, s, local: (jnp.zeros(7), jnp.zeros(2, jnp.int8)))
    sims = (simulation(each, count_bytes=True) for each in (client, afl.Client()))
    with_it, without = (sim.run(sim.init(), 1)[1][0] for sim in sims)
    assert with_it["bytes_up"] - without["bytes_up"] == 2 * 30
    assert with_it["bytes_down"] == without["bytes_down"]


@slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm__name": "heterofl", "privacy__clip": 1}, "widths would make epsilon false"),
        ({"algorithm__name": "fedproto", "attack__name": "sign_flip"}, "no single model .* attack"),
        ({"algorithm__name": "ifca", "eval_train": True}, "no single model .* eval_train"),
        ({"algorithm__name": "fedproto", "schedule__policy": "power_of_choice"}, "server.probe"),
        ({"algorithm__name": "heterofl", "model__name": "logreg"}, "takes `width`"),
        ({"algorithm__name": "heterofl", "algorithm__widths": (0.5,)}, "must include 1"),
        ({"algorithm__name": "moon", "model__name": "logreg"}, "would do nothing"),
        ({"algorithm__name": "fedproto", "model__trainable": "head"}, "would do nothing"),
        ({"algorithm__name": "ifca", "algorithm__aggregator": median()}, "several models"),
    ],
)
def test_what_would_be_scored_wrongly_or_leak_is_refused(settings, message, tmp_path):
    config = small_config(tmp_path, **{"model__name": "mlp"} | settings)
    if config.privacy.clip:
        config.privacy.noise_multiplier, config.data.standardize = 1, False
    with pytest.raises(afl.InputError, match=message):
        afl.build(config).init()


@slow
def test_a_sweep_asks_whether_extra_work_takes_time(tmp_path):
    configs = [small_config(tmp_path, algorithm__name=name) for name in ("fedavg", "qfedavg")]
    with pytest.raises(afl.InputError, match=r"passes over .* set schedule\.latency_per_step"):
        afl.run_sweep(configs, tmp_path / "sweep")
    for config in configs:
        config.schedule.latency_per_step = True
    with pytest.raises(afl.InputError, match=r"no equal budget: set stop\.time"):
        afl.run_sweep(configs, tmp_path / "sweep")


def smooth(shape, outputs, rngs, width=1.0):
    """Finite differences of a run would jump at the kinks of a ReLU."""
    first = nnx.Linear(4, hidden := int(8 * width), rngs=rngs)
    return nnx.Sequential(first, nnx.tanh, nnx.Linear(hidden, outputs, rngs=rngs))


@slow
@pytest.mark.parametrize("name", ["moon", "fedproto", "qfedavg", "ifca", "heterofl"])
@pytest.mark.long_cases("moon", "ifca", "fedproto", "qfedavg")
def test_a_method_takes_vmap_and_grad(name, tmp_path):
    def build(seed, rate=0.05):
        settings = {"algorithm__name": name, "model__module": smooth, "client__learning_rate": rate}
        return afl.build(small_config(tmp_path, seed=seed, schedule__seed=0, **settings))

    def run(sim):
        return sim.run(sim.init(), 3)[1][-1]["test_loss"]

    def final_loss(rate):
        client = afl.Client(steps=3, batch_size=4, learning_rate=rate)
        method = getattr(afl.algorithms, name)(client)
        return sims[0].scan(plans[0], algorithm=method)[1]["test_loss"][-1]

    sims = [build(0), build(1)]  # whose clients hold other examples
    plans = [sim.plan(3) for sim in sims]
    stacked = jax.vmap(sims[0].scan)(afl.stack_plans(plans))[1]["test_loss"][:, -1]
    assert_close(stacked, np.array(list(map(run, sims))), 1e-4)
    slope = (run(build(0, 0.0505)) - run(build(0, 0.0495))) / 0.001
    assert jax.grad(final_loss)(0.05) == pytest.approx(slope, rel=0.01)


@slow
@pytest.mark.parametrize("name", ["moon", "fedlc", "fedproto", "ifca", "heterofl"])
@pytest.mark.long_cases("ifca", "heterofl", "fedproto", "fedlc")
def test_a_pytorch_model_trains_resumes_and_predicts(name, tmp_path):
    nn = pytest.importorskip("torch").nn

    def model(width=1.0):
        hidden = int(8 * width)
        return nn.Sequential(nn.Linear(4, hidden), nn.ReLU(), nn.Linear(hidden, 3))

    config = small_config(tmp_path, algorithm__name=name, model__module=model, stop__rounds=30)
    whole = afl.run_experiment(config, tmp_path / "whole")
    for config.stop.rounds in (11, 30):
        resumed = afl.run_experiment(config, tmp_path / "resumed")
    assert_same_bits(resumed.params, whole.params)
    assert whole.metrics["test_accuracy"].iloc[-1] > 0.8
    assert whole.predictor(config, client=0)(X).shape == (23, 3)


@slow
def test_fedlc_is_the_same_for_pytorch_s_two_forms_of_the_cross_entropy(tmp_path):
    nn = pytest.importorskip("torch").nn

    def trained(name, loss, *last):
        module = nn.Sequential(layer, *last)
        settings = {"algorithm__name": name, "model__module": module, "model__loss": loss}
        sim = afl.build(small_config(tmp_path, **settings))
        return sim.run(sim.init(), 3)[0].params["0.bias"]

    layer = nn.Linear(4, 3)
    found = trained("fedlc", nn.NLLLoss(), nn.LogSoftmax(1))
    assert_close(found, trained("fedlc", nn.CrossEntropyLoss()))
    assert np.abs(found - trained("fedavg", nn.CrossEntropyLoss())).max() > 1e-3


@slow
def test_a_sweep_varies_widths_and_no_run_starts_from_an_untrained_server(tmp_path):
    flags = [*small_flags(tmp_path), "--config.model.name=mlp", "--config.stop.rounds=1"]
    varied = "--config.algorithm.name=heterofl", "--vary=algorithm.widths=(1,),[1,0.5]"
    succeeds(*flags, *varied, "--against=round", f"--workdir={tmp_path}/sweep", module=sweep)
    runs = map(afl.load_run, (file.parent for file in tmp_path.glob("sweep/*/config.json")))
    assert sorted(len(run.config.algorithm.widths) for run in runs) == [1, 2]
    succeeds(*flags, "--config.algorithm.name=fedproto", f"--workdir={tmp_path}/first")
    initial = f"--config.model.initial={tmp_path}/first"
    assert "no single model" in refused(*flags, initial, f"--workdir={tmp_path}/second")


PROBLEM = Quadratics(np.ones((3, 1)), np.array([[2.0], [4.0], [8.0]]), np.ones(3, int))


def driven(policy, algorithm, means=(1, 1, 1), **clocks):
    constant = afl.timing.latency.constant()
    clocks = afl.timing.Clocks(3, mean_latencies=means, latency=constant, **clocks)
    return PROBLEM.simulation(afl.timing.custom(clocks, policy, 3), algorithm)


def test_a_job_and_its_rule_get_the_policy_s_settings():
    def policy(server):
        server.start(0, weight=3)
        server.start(1, weight=np.float32(1), learning_rate=0.25)
        for _ in range(2):
            server.take((yield server.wait()))
        server.commit()

    def add(total, memory, update, arrival):
        return total + update.settings["weight"] * update.delta, memory

    rule = Aggregator(lambda x, _: 0 * x, add, lambda total, x, key: (x + total, 0 * x))
    client = afl.Client(steps=1, learning_rate=0.5, rule=lambda g, z, at: at.settings["weight"] * g)
    sim = driven(policy, afl.Algorithm(client, rule))
    for state in (sim.run(sim.init(), 1)[0], sim.scan(sim.plan(1))[0]):
        assert state.params == 3 * (0.5 * 3 * 2) + 1 * (0.25 * 1 * 4)


@pytest.mark.parametrize(
    ("second", "message"),
    [({}, "gives weight to some jobs only"), ({"weight": np.nan}, "weight=nan, which is not")],
)
def test_settings_that_are_missing_or_no_numbers_are_refused(second, message):
    def policy(server):
        server.start(0, weight=1), server.start(1, **second)
        yield server.wait()

    with pytest.raises(afl.InputError, match=message):
        driven(policy, fedavg(afl.Client())).init()


def test_a_policy_gets_messages_beside_losses_also_after_a_resume(tmp_path):
    heard = []

    def policy(server):
        while True:
            jobs = list(map(server.start, range(3)))
            for _ in jobs:
                server.take((yield server.wait()))
            messages, losses = (yield server.messages(jobs[::-1])), (yield server.losses(jobs))
            heard.append((messages, losses))
            server.commit()

    def send(params, state, local):
        return {"client": local.client, "ends": jnp.concatenate([local.start, params])}

    sim = driven(policy, fedavg(afl.Client(steps=1, learning_rate=0.5, send=send)))
    cut = through_checkpoint(sim, steps(sim, sim.init(), 4), tmp_path)
    sim.run(cut, 1)
    start, centres = 7 / 3, PROBLEM.c[:, 0]
    ends = np.array([[start, (start + centre) / 2] for centre in centres[::-1]])
    expected = {"client": np.array([2, 1, 0]), "ends": ends}, (start - centres) ** 2 / 2
    assert_close(heard[-1], expected)
    with pytest.raises(afl.InputError, match="asks for losses or messages"):
        sim.plan(1)
    with pytest.raises(afl.InputError, match=r"messages needs a client\.send"):
        (plain := driven(policy, fedavg(afl.Client()))).run(plain.init(), 1)


@pytest.mark.parametrize(("upload", "made"), [(None, [3, 1, 0]), (8.0, [2, 1, 0])])
def test_an_interrupted_job_has_its_whole_steps_so_far(upload, made, tmp_path):
    def policy(server):
        jobs = list(map(server.start, range(3)))
        yield server.wait(3.2)
        for job in jobs:
            server.interrupt(job)
        assert [server.take(job) for job in jobs] == [True, True, False]
        server.commit()

    method = fedavg(afl.Client(steps=4, learning_rate=0.5))
    sim = driven(policy, method, means=(4, 8, 40), upload=upload)  # 4 bytes take 0.5
    state = sim.run(sim.init(), 1)[0]
    assert state.time == 3.2
    assert_close(state.params[0], np.mean([2 * (1 - 0.5 ** made[0]), 4 * (1 - 0.5 ** made[1])]))
    afl.timing.export(sim.schedule, tmp_path / "arrivals.csv", 1)
    again = PROBLEM.simulation(afl.timing.replay(tmp_path / "arrivals.csv", 3, 3), method)
    assert_same_bits(again.run(again.init(), 1)[0].params, state.params)
