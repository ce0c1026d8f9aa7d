"""Epsilon covers all that a released model has learnt from the data."""

import dataclasses
import functools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_bits, blobs, refused, small_config, steps
from test_accounting import asynchronous, simulation

import afl_sim as afl
from afl_sim.aggregators import Aggregator, Arrival, Update
from afl_sim.privacy import sums

PRIVATE = {"privacy__clip": 0.5, "privacy__epsilon": 8, "algorithm__name": "fedbuff"}


@pytest.fixture
def make(tmp_path):
    return functools.partial(small_config, tmp_path, data__standardize=False, stop__rounds=1)


def save(path, rows):
    arrays = blobs(240)
    np.savez(path, **arrays | {k: arrays[k][rows] for k in ("x_train", "y_train")})
    return str(path)


@pytest.mark.slow
@pytest.mark.parametrize("privacy", [{}, PRIVATE])
def test_a_model_of_the_same_data_is_no_start(privacy, make, tmp_path):
    run = afl.run_experiment(make(data__path=None, **privacy), tmp_path / "first")
    run.export(tmp_path / "first.safetensors")
    for source in (run.path, tmp_path / "first.safetensors"):
        config = make(data__path=None, seed=1, model__initial=str(source), **PRIVATE)
        config.privacy.public_initial = True  # which cannot be so
        with pytest.raises(afl.InputError, match="has learnt 1,437 of these 1,437 examples"):
            afl.run_experiment(config, tmp_path / "second")


@pytest.mark.slow
def test_the_rows_decide_and_not_the_names_of_files(make, tmp_path):
    def start(source, rows, **settings):
        path = save(tmp_path / "private.npz", rows)
        return afl.build(make(data__path=path, model__initial=str(source), **PRIVATE, **settings))

    public = save(tmp_path / "public.npz", slice(120))
    first = afl.run_experiment(make(data__path=public), tmp_path / "first")
    assert_same_bits(start(first.path, slice(120, 240)).init().params, first.params)
    with pytest.raises(afl.InputError, match="60 of these 60 examples, which epsilon"):
        start(first.path, slice(30, 90))
    with pytest.raises(afl.InputError, match=r"10 of these 130 .* set privacy\.public_initial"):
        start(first.path, slice(110, 240))
    other = make(
        data__path=save(tmp_path / "other.npz", slice(120, 240)), model__initial=str(first.path)
    )
    second = afl.run_experiment(other, tmp_path / "second")
    with pytest.raises(afl.InputError, match="first has learnt 120 of these 120"):
        start(second.path, slice(120))
    first.export(tmp_path / "weights.safetensors")
    shutil.move(public, tmp_path / "elsewhere.npz")
    for unknown in (first.path, tmp_path / "weights.safetensors"):
        with pytest.raises(afl.InputError, match=r"not at hand.*set privacy\.public_initial"):
            start(unknown, slice(120, 240))
        start(unknown, slice(120, 240), privacy__public_initial=True)


@pytest.mark.slow
def test_a_source_is_found_out_through_other_columns_and_other_files(make, tmp_path):
    def table(name, frame):
        frame.to_csv(tmp_path / name, index=False)
        return str(tmp_path / name)

    def start(name, frame, source_settings=(), after=lambda: None, **settings):
        config = make(data__path=table(f"{name}.csv", frame), **dict(source_settings))
        source = str(afl.run_experiment(config, tmp_path / name).path)
        after()
        afl.build(make(data__path=private, model__initial=source, **PRIVATE, **settings))

    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {"a": rng.normal(size=100), "b": rng.normal(size=100), "label": [0, 1] * 50}
    )
    private = table("private.csv", rows)
    with pytest.raises(afl.InputError, match="has learnt 80 of these 80"):
        start("wide", rows.assign(z=rng.random(100)), {"data__ignore_columns": "z"})
    with pytest.raises(afl.InputError, match="not at hand"):
        start("replaced", rows, after=lambda: table("replaced.csv", rows.assign(a=-rows["a"])))
    with pytest.raises(afl.InputError, match=r"data\.reference would make epsilon false"):
        start("part", rows[:70], data__reference=str(tmp_path / "part.csv"))
    private = table("private.csv", 1 * (rows > 0))  # whose four kinds of rows anyone may have
    start("coarse", 1 * (-rows < 0)[::-1], privacy__public_initial=True)


def test_given_parameters_must_be_declared_public():
    with pytest.raises(afl.InputError, match="public_initial"):
        simulation(asynchronous(), noise_multiplier=1).init(jnp.ones(3))
    sim = simulation(asynchronous(), noise_multiplier=1, public_initial=True)
    assert sim.init(jnp.ones(3)).params.tolist() == [1, 1, 1]


@pytest.mark.slow
def test_no_score_without_noise_chooses_the_released_model(make, tmp_path):
    for stop in ({"stop__patience": 2}, {"stop__accuracy": 0.9}):
        with pytest.raises(afl.InputError, match=r"stop\.\w+ would make epsilon false"):
            afl.run_experiment(make(**PRIVATE, **stop), tmp_path / "a")
    run = afl.run_experiment(make(**PRIVATE, data__validation_fraction=0.2), tmp_path / "a")
    assert run.best_params is None and "best_round" not in run.summary


@pytest.mark.parametrize("route", ["run", "scan"])
def test_each_start_has_noise_of_its_own(route):
    sim = simulation(asynchronous(), size=10_000, noise_multiplier=1, seed=None)
    plan = sim.plan(1)
    ends = [sim.run(sim.init(), 1) if route == "run" else sim.scan(plan) for _ in range(2)]
    np.testing.assert_allclose(np.cov([end[0].params for end in ends]), np.eye(2), atol=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("noise", ["independent", "blt"])
@pytest.mark.parametrize("change", [lambda x: x.at[5].add(0.5), lambda x: x.at[0].multiply(-1)])
def test_branches_share_their_noise_only_if_their_sums_are_the_same(noise, change):
    def difference(edit, **seed):
        options = {"pushes": np.eye(12)[first], "noise": noise} | seed
        sim = simulation(asynchronous(), size=10_000, noise_multiplier=1, **options)
        update, _ = sim.client_step(state := sim.init())
        ends = [
            sim.server_step(state, update.replace(delta=fn(update.delta))) for fn in (edit, same)
        ]
        return np.subtract(*(steps(sim, end, 2).params for end in ends))

    def same(delta):
        return delta

    first = asynchronous().event(0).client
    assert difference(change, seed=None).std() == pytest.approx(2**0.5, rel=0.05)
    assert not difference(same, seed=None).any()
    assert np.count_nonzero(abs(difference(change, seed=0)) > 1e-4) <= 2


@pytest.mark.parametrize("record", [Update, Arrival])
def test_a_field_that_nobody_has_declared_public_is_private(record):
    extended = jax.tree_util.register_dataclass(
        dataclasses.make_dataclass("Later", [("news", object, None)], bases=(record,), frozen=True)
    )
    x, one, key = jnp.zeros(3), jnp.ones(()), jax.random.key(0)
    fields = {Update: (x, x, None, None, one, one, one, 0), Arrival: (one, one, one, one, key, one)}
    given = [extended(*args, news=one) if k is record else k(*args) for k, args in fields.items()]

    def add(state, memory, *told):
        return (state[0] + told[0].delta, told[record is Arrival].news), memory

    rule = Aggregator(None, add, lambda state, params, key: (params + state[0] / state[1], state))
    with pytest.raises(afl.InputError, match="would make epsilon false"):
        sums.find_sum(rule, (x, one), *given)
    assert sums.public_part(given[record is Arrival]).news == 0


@pytest.mark.parametrize(
    "setting", ["privacy.epsilon=3", "privacy.noise_multiplier=1", "client.reads_memory"]
)
def test_a_setting_asks_for_the_one_that_it_needs(setting):
    message = refused(f"--config.{setting}", "--dry_run")
    assert f"needs {'client.rule' if 'client' in setting else 'privacy.clip'}" in message
    assert "Leave it" not in message


@pytest.mark.slow
@pytest.mark.parametrize("name", ["async_diloco", "dc_asgd", "median", "area"])
def test_a_bundled_rule_is_refused_by_its_name_without_advice_on_its_code(name, make):
    config = make(**PRIVATE | {"algorithm__name": name}, schedule__buffer_size=1)
    with pytest.raises(afl.InputError, match=f"algorithm.name={name} would make") as error:
        afl.build(config)
    assert "fedbuff" in str(error.value) and "Write" not in str(error.value)
    config.algorithm.name, config.algorithm.aggregator = None, afl.aggregators.median()
    with pytest.raises(afl.InputError, match=r"algorithm\.aggregator would make .* Write total"):
        afl.build(config)
