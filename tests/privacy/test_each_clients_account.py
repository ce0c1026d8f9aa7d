"""Privacy for each example: what each client pays, what is refused, and whom a table hides."""

import dataclasses
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from helpers import Normed, Quadratics, assert_same_run, rows, small_config, succeeds, summary

import afl_sim as afl
from afl_sim.clients import views
from afl_sim.models.frozen import with_frozen
from afl_sim.models.task import example_losses, initial_model
from afl_sim.privacy import distributions


@pytest.mark.parametrize(
    ("share", "noise", "count", "epsilon", "digits"),
    [
        (1, 4, 16, 4.37718, 5),
        (0.01, 1, 100, 0.718, 3),
        (0.01, 1, 1000, 1.83, 2),
        (0.01, 1, 10_000, 6.19, 2),
        (0.04, 1.5, 2250, 6.77, 2),
    ],
)
def test_the_oracles(share, noise, count, epsilon, digits):
    assert round(distributions.epsilon(share, noise, count, 1e-5), digits) == epsilon


SIZES = np.array([40, 8, 20, 3])


def hospitals(privacy, mode="async", **more):
    clocks = afl.timing.Clocks(4, mean_latencies=[1, 2, 4, 9], dropout=0.2)
    schedule = getattr(afl.timing, f"{mode}hronous")(clocks, 2)
    algorithm = afl.algorithms.fedbuff(afl.Client(steps=3, batch_size=4))
    privacy = afl.Privacy(unit="example", clip=1, **privacy)
    return (
        Quadratics.random(4)
        ._replace(sizes=SIZES)
        .simulation(schedule, algorithm, privacy=privacy, **more)
    )


def paid(sim, state, noise):
    events = map(sim.schedule.event, range(state.arrivals))
    counts = 3 * np.bincount([e.client for e in events if e.link == "clients"], minlength=4)
    each = zip(np.minimum(1, 4 / SIZES), noise, counts.tolist(), strict=True)
    return [distributions.epsilon(*client, 1e-5) for client in each]


@pytest.mark.parametrize("topology", [None, afl.Topology(edges=2)])
def test_each_client_pays_for_its_own_steps_and_a_row_has_the_worst(topology):
    sim = hospitals({"noise_multiplier": (noise := [1.0, 6.0, 1.2, 9.0])}, topology=topology)
    worst = set()
    for state, row in sim.stream(sim.init(), 12):
        expected = paid(sim, state, noise)
        assert sim.client_epsilons(state).tolist() == expected
        assert not row or row["epsilon"] == max(expected)
        worst.add(np.argmax(expected))
    assert len(worst) > 1


def test_each_client_gets_the_least_noise_for_its_budget_and_may_not_overspend():
    sim = hospitals({"epsilon": (budgets := np.array([2, 2, 2, 5])), "time": 30.0}, eval_every=99)
    state, noise = sim.run(sim.init(), time=30)[0], np.array(sim.privacy.noise_multiplier)
    assert (sim.client_epsilons(state) <= budgets).all()
    assert (paid(sim, state, 0.997 * noise) > budgets).all()
    with pytest.raises(afl.InputError, match="past its budget of"):
        sim.run(state, 2)
    with pytest.raises(afl.InputError, match="other noise"):
        hospitals({"noise_multiplier": 1}).step(state)


def test_each_client_adds_its_own_noise():
    problem = Quadratics(np.zeros((2, 5000)), np.zeros((2, 5000)), np.array([1, 1]))
    algorithm = afl.algorithms.fedavg(afl.Client(steps=1, learning_rate=1))
    privacy = afl.Privacy(unit="example", clip=1, noise_multiplier=[1, 3])
    sim = problem.simulation(
        afl.timing.synchronous(afl.timing.Clocks(2), 2), algorithm, privacy=privacy
    )
    for state in (sim.init(), sim.step(sim.init())[0]):
        update, event = sim.client_step(state)
        assert update.delta.std() == pytest.approx([1, 3][event.client], rel=0.06)


def private_config(tmp_path, **settings):
    given = {"privacy__unit": "example", "privacy__clip": 1.0, "data__standardize": False}
    noise = {} if "privacy__epsilon" in settings else {"privacy__noise_multiplier": 1.0}
    return small_config(tmp_path, **given | noise | settings)


def while_moving(gradient, params, local):
    return jax.lax.while_loop(lambda g: optax.tree.norm(g) > 1, local.gradient, gradient)


def by_loss(state, memory, update, arrival):
    return state + update.loss, memory


def centred(shape, outputs, rngs):
    return nnx.Sequential(lambda x: x - x.mean(axis=0), nnx.Linear(4, outputs, rngs=rngs))


def loud(params, state, local):
    jax.debug.print("{}", local.batch.loss)
    return local.batch.loss


READS_LOSS = afl.aggregators.Aggregator(lambda x, _: 0.0, by_loss, lambda s, x, key: (x, s))
REFUSED = {
    "statistics, such as BatchNorm's": {"model__module": Normed, "client__keeps_stats": True},
    "depends on the others in a batch": {"model__module": centred},
    "fedlc, by local.mean": {"algorithm__name": "fedlc"},
    "qfedavg, by local.mean": {"algorithm__name": "qfedavg"},
    "local.forward": {"client__rule": lambda g, z, local: local.forward(z) and g},
    "local.batch": {"client__rule": lambda g, z, local: local.batch.x},
    "within `while` cannot be counted": {"client__rule": while_moving},
    "a derivative of": {"client__rule": lambda g, z, local: jax.jvp(local.gradient, [z], [g])[1]},
    "client.optimizer": {"client__optimizer": optax.polyak_sgd},
    "algorithm.aggregator.*update.loss": {"algorithm__aggregator": READS_LOSS},
    "reads update.loss": {"topology__edges": 2, "topology__cloud_algorithm": READS_LOSS},
    "server.probe": {"schedule__policy": "power_of_choice"},
    "callback": {"client__loss": loud},
    "server_examples": {"algorithm__name": "zeno"},
    "skip_nonfinite": {"skip_nonfinite": True},
    "data.standardize": {"data__standardize": True},
    "privacy.noise is not used": {"privacy__noise": "blt"},
    "for each of the 6 clients": {"privacy__noise_multiplier": [1, 2]},
    "needs privacy.unit=example": {"privacy__noise_multiplier": [1] * 6, "privacy__unit": "client"},
}


@pytest.mark.slow
@pytest.mark.parametrize("cause", REFUSED)
def test_what_reads_examples_without_noise_is_refused_by_name(cause, tmp_path):
    with pytest.raises(afl.InputError, match=cause):
        afl.build(private_config(tmp_path, **REFUSED[cause]))


def test_a_hook_or_a_view_that_is_added_later_is_refused(monkeypatch):
    def build(client):
        parts = afl.timing.synchronous(afl.timing.Clocks(2), 2), afl.algorithms.fedavg(client)
        privacy = afl.Privacy(unit="example", clip=1, noise_multiplier=1)
        return Quadratics.random(2).simulation(*parts, privacy=privacy)

    def with_field(kind):
        return dataclasses.make_dataclass(
            "Later", [("peek", object, None)], bases=(kind,), frozen=True
        )

    assert build(with_field(afl.Client)())
    with pytest.raises(afl.InputError, match=r"client\.peek"):
        build(with_field(afl.Client)(peek=print))
    monkeypatch.setattr(views, "LocalStep", with_field(afl.LocalStep))
    with pytest.raises(afl.InputError, match=r"local\.peek"):
        build(afl.Client(rule=lambda g, z, local: local.peek(z)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "gradients"),
    {
        "median": 3,
        "scaffold": 3,
        "moon": 3,
        "heterofl": 3,
        "ditto": 6,
        "per_fedavg": 7,
        "pfedme": 33,
    }.items(),
)
@pytest.mark.long_cases("pfedme-33", "heterofl-3", "moon-3")
def test_other_methods_run_and_pay_for_each_gradient(name, gradients, tmp_path):
    settings = {"algorithm__name": name, "schedule__mode": "sync", "schedule__buffer_size": "all"}
    settings |= {"model__name": "mlp"} if name in ("moon", "heterofl") else {}
    sim = afl.build(private_config(tmp_path, **settings, data__partition="iid"))
    (row,) = sim.run(sim.init(), 1)[1]
    assert row["epsilon"] == distributions.epsilon(0.2, 1.0, gradients, 1e-5)


def visits(tmp_path, **settings):
    """Three visits of each of 60 patients, at two hospitals."""
    rng, patients = np.random.default_rng(0), np.repeat(np.arange(60), 3)
    columns = {"client": patients % 2, "patient_id": [f"P{7 * i}" for i in patients]}
    columns |= {"x": rng.normal(size=180), "z": rng.normal(size=180), "label": patients // 2 % 2}
    pd.DataFrame(columns).to_csv(path := tmp_path / "visits.csv", index=False)
    return private_config(tmp_path, **{"data__path": str(path), "num_clients": 2} | settings)


@pytest.mark.slow
@pytest.mark.parametrize("column", [None, "patient_id", False])
def test_a_tables_patients_are_hidden_however_it_is_split(column, tmp_path):
    sim = afl.build(visits(tmp_path, data__group_column=column, schedule__mode="sync"))
    patients = [len(set(sim.data.groups[sim.data.clients == client])) for client in range(2)]
    assert max(patients) <= 30 < sim.data.sizes.min()
    expected = [distributions.epsilon(4 / count, 1.0, 3, 1e-5) for count in patients]
    assert sim.client_epsilons(sim.run(sim.init(), 1)[0]).tolist() == expected


def edited_visits(tmp_path, edit, **settings):
    config = visits(tmp_path, **settings)
    edit(pd.read_csv(config.data.path)).to_csv(config.data.path, index=False)
    return config


@pytest.mark.slow
@pytest.mark.parametrize("column", [None, False])
def test_no_patient_moves_another_across_a_split(column, tmp_path):
    def trained(edit):
        settings = {"data__group_column": column, "data__validation_fraction": 0.25}
        return set(afl.build(edited_visits(tmp_path, edit, **settings)).data.train["x"][:, 0])

    whole = trained(lambda table: table)
    assert len(whole) == pytest.approx(180 * 0.8 * 0.75, abs=25)
    assert whole == trained(lambda table: table.sort_values("z"))
    fewer = trained(lambda table: table[table.patient_id != "P14"])
    assert fewer <= whole and len(whole - fewer) <= 3


@pytest.mark.parametrize(
    ("person", "column"), [("MRN", None), ("MRN", False), ("patient_id", "encounter_id")]
)
def test_the_person_is_hidden_beside_a_finer_id(person, column, tmp_path):
    def edit(table):
        table["encounter_id"] = table.patient_id + np.tile(["a", "a", "b"], 60)
        return table.rename(columns={"patient_id": person})

    ignored = {"data__ignore_columns": ["encounter_id", person], "data__group_column": column}
    assert 40 < afl.build(edited_visits(tmp_path, edit, **ignored)).data.units.sum() <= 60


def test_rows_without_an_id_and_splits_that_others_move_are_refused(tmp_path):
    def first_only(table):
        return table.assign(patient_id=table.patient_id.mask(table.patient_id.duplicated()))

    with pytest.raises(afl.InputError, match="training examples have none"):
        afl.build(edited_visits(tmp_path, first_only, data__group_column="patient_id"))
    with pytest.raises(afl.InputError, match="a shuffled split"):
        afl.build(visits(tmp_path, data__split_by_lot=False))
    with pytest.raises(afl.InputError, match="which are the latest"):
        afl.build(visits(tmp_path, data__time_column="z"))


def test_a_patient_at_two_clients_and_windows_of_nobody_are_refused(tmp_path):
    with pytest.raises(afl.InputError, match="rows at two clients"):
        afl.build(visits(tmp_path, data__partition="iid"))
    series = {"x": np.arange(99.0) % 7, "label": np.arange(99) % 2}
    series["split"] = np.repeat(["train", "test"], [80, 19])
    pd.DataFrame(series).to_csv(tmp_path / "s.csv", index=False)
    with pytest.raises(afl.InputError, match=r"data\.window would"):
        afl.build(private_config(tmp_path, data__path=str(tmp_path / "s.csv"), data__window=3))


def test_a_dry_run_names_the_unit_and_each_clients_noise(tmp_path):
    flags = {"data.path": visits(tmp_path).data.path, "data.standardize": False, "stop.time": 9}
    flags |= {"privacy.unit": "example", "privacy.clip": 1, "privacy.epsilon": 3}
    flags |= {"schedule.mean_latencies": "[1,4]", "schedule.latency": "constant"}
    text = succeeds(*(f"--config.{name}={value}" for name, value in flags.items()), "--dry_run")
    assert re.search(
        r"privacy    each 'patient_id' \([45]\d train, 2\d( to 2\d)? in a client\)", text
    )
    fast, slow = (float(line.split()[1]) for line in text.splitlines() if line.startswith("noise"))
    # Every patient is in every batch, so the noise grows with the root of 90 and of 20 steps.
    assert [fast, slow] == pytest.approx(np.sqrt([90, 20]) * 1.39059, rel=1e-3)


@pytest.mark.slow
def test_a_resume_goes_on_with_its_key_and_its_counts(tmp_path):
    config = visits(tmp_path, privacy__epsilon=4.0, schedule__buffer_size=3)

    def interrupt(row):
        if row["round"] == 3:
            raise RuntimeError

    with pytest.raises(RuntimeError):
        afl.run_experiment(config, tmp_path / "cut", callback=interrupt)
    shutil.copytree(tmp_path / "cut", tmp_path / "copy")
    for name in ("cut", "copy", "fresh"):
        afl.run_experiment(config, tmp_path / name)
    assert_same_run(tmp_path / "cut", tmp_path / "copy")
    cut, fresh = (pd.DataFrame(rows(tmp_path / name)) for name in ("cut", "fresh"))
    assert cut.epsilon.tolist() == fresh.epsilon.tolist()
    assert (cut.test_loss != fresh.test_loss).all()
    assert 3.98 < summary(tmp_path / "cut")["epsilon"] <= 4
    config.stop.rounds = 12
    with pytest.raises(afl.InputError, match="past its budget"):
        afl.run_experiment(config, tmp_path / "cut")


def test_the_summary_counts_what_the_server_got_after_the_last_round(tmp_path):
    config = private_config(tmp_path, num_clients=1, schedule__latency="constant", stop__time=7.5)
    config.schedule.rate_sigma, config.stop.rounds = 0, None
    run = afl.run_experiment(config, tmp_path / "run")
    found = run.metrics.epsilon.iloc[-1], run.summary["epsilon"]
    assert found == tuple(distributions.epsilon(4 / 120, 1.0, 3 * jobs, 1e-5) for jobs in (5, 7))


class Adapted(nnx.Module):
    def __init__(self, shape, outputs, rngs):
        self.layer = nnx.LoRALinear(4, outputs, lora_rank=2, rngs=rngs)

    def __call__(self, x):
        return self.layer(x)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lora", "torch"])
def test_adapters_and_pytorch_modules_take_the_mean_of_their_clipped_gradients(kind, tmp_path):
    module = Adapted
    if kind == "torch":
        nn = pytest.importorskip("torch").nn
        module = nn.Sequential(nn.Linear(4, 5), nn.GroupNorm(1, 5), nn.Tanh(), nn.Linear(5, 3))
    work = {"client__steps": 1, "client__batch_size": None, "client__learning_rate": 1.0}
    private = {"privacy__noise_multiplier": 0.0, "privacy__clip": 0.3, "algorithm__name": "fedavg"}
    sim = afl.build(private_config(tmp_path, model__module=module, **work, **private))
    (update, event), state = sim.client_step(sim.init()), sim.init()
    batch = {k: x[sim.data.clients == event.client] for k, x in sim.data.train.items()}
    key = jax.random.key(0)
    task, _ = with_frozen(sim.task, initial_model(sim.task, key))
    task = task.replace(frozen=sim.spec.consts["frozen"])
    assert (task.frozen is not None) == (kind == "lora")

    def loss(params, x, y):
        example = {"x": x[None], "y": y[None]}
        return example_losses(task, params, state.stats, example, key)[0][0]

    each = [jax.grad(loss)(state.params, x, y) for x, y in zip(batch["x"], batch["y"], strict=True)]
    assert max(map(optax.tree.norm, each)) > 0.3
    each = [optax.tree.scale(-min(1, 0.3 / optax.tree.norm(g)), g) for g in each]
    expected = jax.tree.map(lambda *rows: jnp.mean(jnp.array(rows), 0), *each)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), update.delta, expected)
