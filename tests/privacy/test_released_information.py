"""Epsilon holds against someone who has the released models and `config.json`."""

import json
import shutil
import stat

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_bits, assert_same_run, rows, small_config, succeeds
from test_accounting import asynchronous, epsilon_of, simulation, streaming

import afl_sim as afl
from afl_sim.aggregators import mean, transformed
from afl_sim.data import cache

pytestmark = pytest.mark.slow

PRIVATE = {"privacy__clip": 0.5, "privacy__noise_multiplier": 1.0, "algorithm__name": "fedbuff"}


def through_a_ref(state, update, arrival):
    box = jax.new_ref(jnp.zeros(()))
    box[...] = jnp.linalg.norm(update.delta)
    return state[0] + update.delta * (1 + 30 * box[...])


def from_a_callback(state, update, arrival):
    one = jax.pure_callback(lambda: np.float32(1), jax.ShapeDtypeStruct((), jnp.float32))
    return state[0] + one * update.delta


def in_a_loop(state, update, arrival):
    jax.lax.fori_loop(0, 2, lambda i, c: jax.debug.callback(print, update.delta) or c, 0)
    return state[0] + update.delta


@pytest.mark.parametrize("add", [through_a_ref, from_a_callback, in_a_loop])
def test_an_add_with_an_unknown_operation_is_refused(add):
    with pytest.raises(afl.InputError, match=r"would make epsilon false: .* uses `\w+`"):
        simulation(asynchronous(), streaming(add), noise_multiplier=1)


def test_effects_elsewhere_are_refused():
    box, rule = jax.new_ref(jnp.zeros(3)), mean(divisor=1)

    def stash(tree, *rest):
        box[...] = tree
        return tree

    def commit(state, params, key):
        return rule.commit(state, params + box[...], key)

    for parts in (
        {"rule": transformed(rule, stash)},
        {"rule": rule.replace(commit=commit)},
        {"client": afl.Client(rule=stash)},
    ):
        with pytest.raises(afl.InputError, match="it has a side effect"):
            simulation(asynchronous(), **parts, noise_multiplier=1)


def table(tmp_path, **columns):
    rng = np.random.default_rng(0)
    table = {"dose": rng.normal(size=40), "label": np.arange(40) % 2, "client": np.arange(40) % 8}
    pd.DataFrame(table | columns).to_csv(tmp_path / "own.csv", index=False)
    return small_config(tmp_path, **PRIVATE, data__path=str(tmp_path / "own.csv"))


def test_nothing_is_scaled_by_clients_rows(tmp_path):
    with pytest.raises(afl.InputError, match=r"data\.standardize would make epsilon false"):
        afl.build(table(tmp_path))
    images = np.random.default_rng(0).integers(256, size=(40, 4, 4), dtype=np.uint8)
    y = np.arange(40) % 2
    np.savez(tmp_path / "images.npz", x_train=images, y_train=y, x_test=images, y_test=y)
    sim = afl.build(small_config(tmp_path, **PRIVATE, data__path=str(tmp_path / "images.npz")))
    np.testing.assert_allclose(sim.data.preprocess({"x": images})["x"], images / 255)
    public = afl.build(small_config(tmp_path, **PRIVATE, data__path=None))
    assert abs(public.data.preprocess(public.data.train)["x"].mean()) < 1e-5


@pytest.mark.parametrize(
    ("columns", "settings", "fitted"),
    [
        ({"ward": ["east", "west"] * 19 + ["east", "secret"]}, {}, "categories of 'ward'"),
        ({"age": [np.nan, *np.linspace(0, 1, 39)]}, {"missing": "mean"}, "mean of"),
        ({"text": ["to be"] * 40}, {"text_column": "text", "label_column": None}, "vocab"),
        ({"text": ["to be"] * 40}, {"text_column": "text"}, "default of data.sequence_length"),
        ({"patient_id": np.arange(40) // 2}, {}, "choice to leave 'patient_id' out"),
    ],
)
def test_nothing_else_is_fitted_on_them(columns, settings, fitted, tmp_path):
    config = table(tmp_path, **columns)
    config.data.standardize, config.model.name = False, "lstm" if "text" in columns else "logreg"
    for name, value in settings.items():
        setattr(config.data, name, value)
    with pytest.raises(afl.InputError, match=f"would make epsilon false: the {fitted}"):
        afl.build(config)


def noise(sim, params=None):
    state = sim.init(params)
    return np.asarray(sim.run(state, 1)[0].params - state.params)


def test_each_run_has_noise_of_its_own_unless_it_is_seeded():
    def make(**options):
        return simulation(asynchronous(), size=10_000, noise_multiplier=1, **options)

    sim = make(seed=None, public_initial=True)
    draws = [noise(sim), noise(make(seed=None)), noise(sim, jnp.ones(10_000))]
    draws += [noise(make(seed=0)), noise(make(seed=1))]
    np.testing.assert_allclose(np.corrcoef(draws), np.eye(5), atol=0.06)
    assert_same_bits(noise(make(seed=1)), draws[-1])


def test_only_checkpoints_hold_the_key_and_what_tells_of_the_rows(tmp_path):
    def run(name, first_dose, rounds=4):
        config = table(tmp_path, dose=[first_dose, *np.linspace(0, 1, 39)])
        config.data.standardize, config.stop.rounds = False, rounds
        config.algorithm.aggregator = mean(divisor="buffer")  # whose trace is digested
        return afl.run_experiment(config, tmp_path / name).path

    first, second = run("first", 0.5), run("second", 0.7)
    assert (first / "config.json").read_bytes() == (second / "config.json").read_bytes()
    assert json.loads((first / "config.json").read_bytes())["privacy"]["seed"] is None
    assert stat.S_IMODE((first / "checkpoints").stat().st_mode) == 0o700
    with pytest.raises(afl.InputError, match="the content of data has changed"):
        run("first", 0.7, rounds=5)


def test_a_resume_goes_on_with_the_secret_key(tmp_path):
    config = small_config(tmp_path, **PRIVATE, data__path=None, stop__rounds=2)
    config.algorithm.aggregator = mean(divisor="buffer")
    afl.run_experiment(config, tmp_path / "first")
    for name in ("second", "elsewhere"):
        shutil.copytree(tmp_path / "first", tmp_path / name)
    file = tmp_path / "elsewhere/config.json"  # where the first rounds are trained again
    moved = {"toolchain": {}, "computations": {"server": "other"}}
    file.write_text(json.dumps(json.loads(file.read_bytes()) | moved))
    config.stop.rounds = 5
    for name in ("first", "second", "elsewhere"):
        afl.run_experiment(config, tmp_path / name)
        assert_same_run(tmp_path / "first", tmp_path / name)
    assert len(rows(tmp_path / "first")) == 5


def test_sampling_amplifies_only_if_it_is_asked_to():
    schedule = afl.timing.synchronous(afl.timing.Clocks(500), 5)
    most = np.bincount(schedule.statistics(100).client).max()
    sim = simulation(schedule, noise_multiplier=2)
    last = sim.run(sim.init(), 100)[1][-1]
    assert last["epsilon"] == pytest.approx(epsilon_of(np.sqrt(most) / 2))
    assert "epsilon_is_amplified" not in last
    budget = simulation(schedule, epsilon=2, rounds=100).privacy.noise_multiplier
    assert epsilon_of(np.sqrt(most) / budget) == pytest.approx(2, abs=1e-3)
    assert (
        simulation(schedule, epsilon=2, rounds=100, amplify=True).privacy.noise_multiplier < budget
    )


def test_the_plan_says_what_a_seed_and_amplification_give_away():
    flags = ["--config.privacy.clip=1", "--config.privacy.noise_multiplier=1", "--dry_run"]
    flags += ["--config.schedule.mode=sync"]
    assert "config.json" not in succeeds(*flags)
    plan = succeeds(*flags, "--config.privacy.seed=3", "--config.privacy.amplify")
    assert "subtract the noise" in plan and "needs secret draws" in plan


def test_only_its_owner_may_read_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "MIN_BYTES", 0)
    (tmp_path / "cache/afl_sim/jax").mkdir(parents=True)  # as an earlier release left it
    for split in ("train", "test"):
        (tmp_path / "sites" / split).mkdir(parents=True)
        np.savez(tmp_path / "sites" / split / "a", x=np.eye(2), y=[0, 1])
    afl.data.read(tmp_path / "sites")
    (copy,) = tmp_path.glob("cache/afl_sim/data/*")
    for path in (copy, tmp_path / "cache/afl_sim"):
        assert not path.stat().st_mode & 0o077
