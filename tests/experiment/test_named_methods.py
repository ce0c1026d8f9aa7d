"""A method of one's own has a name, and a row's label says what ran."""

import functools

import jax
import pandas as pd
import pytest
from helpers import (
    assert_close,
    assert_same_run,
    contents,
    refused,
    small_config,
    small_flags,
    succeeds,
)

import afl_sim as afl
from afl_sim import sweep

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("figures")]

STUDY = """
import jax
import afl_sim as afl

def average(deltas, arrivals):
    return jax.tree.map(lambda rows: rows.mean(axis=0), deltas)

def mine(client, gain=1.0):
    return afl.Algorithm(client, afl.aggregators.buffered(average, gain))

def get_config(way="methods"):
    config = afl.Config()
    if way == "methods":
        config.algorithm.methods = {"mine": mine}
    else:
        config.algorithm.aggregator = afl.aggregators.buffered(average)
    return config
"""


@pytest.fixture
def study(tmp_path):
    (tmp_path / "study.py").write_text(STUDY)
    return [f"--config={tmp_path}/study.py", *small_flags(tmp_path), f"--workdir={tmp_path}/s"]


def edit(tmp_path, old, new):
    (tmp_path / "study.py").write_text(STUDY.replace(old, new))


def labels(folder):
    lines = (folder / "comparison.md").read_text().partition("\n\n")[0].splitlines()
    return [line.split(" | ")[0][2:] for line in lines[2:]]


def average(deltas, arrivals):
    return jax.tree.map(lambda rows: rows.mean(axis=0), deltas)


def test_each_baseline_is_itself_beside_a_named_method(study, tmp_path):
    grid = "--vary=algorithm.name=mine,fedbuff", "--tune=mine:algorithm.gain=0.001,1"
    succeeds(*study, *grid, "--config.data.validation_fraction=0.2", module=sweep)
    assert labels(tmp_path / "s") == ["mine", "fedbuff"]
    assert pd.read_csv(tmp_path / "s/comparison.csv")["tuned"][0] == "algorithm.gain=1"
    make = functools.partial(small_config, tmp_path, data__validation_fraction=0.2)
    afl.run_experiment(make(algorithm__name="fedbuff"), tmp_path / "a")
    assert_same_run(tmp_path / "a", tmp_path / "s/algorithm.name=fedbuff,seed=0")
    equal = make(algorithm__name="fedbuff", algorithm__staleness_weight="constant")
    mine = afl.load_run(tmp_path / "s/algorithm.name=mine,algorithm.gain=1,seed=0")
    assert_close(mine.params, afl.run_experiment(equal, tmp_path / "b").params)
    assert (mine.config.algorithm.name, mine.config.algorithm.gain) == ("mine", 1)


def test_a_named_method_resumes_from_its_folder_with_its_settings(study, tmp_path):
    succeeds(*study, "--config.algorithm.gain=0.5", "--config.stop.rounds=3")
    assert "algorithm.gain was 0.5 and is now 1.0" in refused(*study)
    succeeds(f"--workdir={tmp_path}/s", "--config.stop.rounds=8")
    output = succeeds(*study[:-1], "--config.algorithm.gain=0.5", f"--workdir={tmp_path}/whole")
    assert_same_run(tmp_path / "s", tmp_path / "whole")
    assert "algorithm  mine," in output + (tmp_path / "whole/log.txt").read_text()


def test_a_named_method_brings_its_own_schedule_and_may_be_an_aggregator(tmp_path):
    @afl.with_defaults({"schedule.buffer_size": 1, "schedule.reply": "after", "client.steps": 1})
    def eager(client, *, server_learning_rate=1.0):
        return afl.Algorithm(client, afl.aggregators.buffered(average, server_learning_rate))

    def params(name, **settings):
        config = afl.Config()
        config.algorithm.methods = {"eager": eager, "even": afl.aggregators.buffered(average)}
        config.algorithm.methods["same"] = lambda client: afl.algorithms.ringmaster(client)
        config.algorithm.name = name
        for path, value in settings.items():
            setattr(config.algorithm, path, value)
        sim = afl.build(config)
        return sim.run(sim.init(), 5)[0].params

    assert_close(params(None, server_learning_rate=0.5), params("asgd", server_learning_rate=0.5))
    assert_close(params("same"), params("ringmaster"))
    assert_close(params("even"), params("fedbuff", staleness_weight="constant"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config.algorithm.name=mien", "Did you mean 'mine'?"),
        ("--config.algorithm.gian=2", "Did you mean 'algorithm.gain'?"),
        ("--config.algorithm.gain=much", "algorithm.gain must be a number"),
        ("--config.algorithm.mu=1", "not used by mine, which takes gain"),
        ("--config.algorithm.name=fedbuff --config.algorithm.gain=2", "not used by fedbuff"),
    ],
)
def test_a_bad_name_or_setting_is_refused(flags, message, study):
    assert message in refused(*study, *flags.split(), "--dry_run")


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"fedavg": afl.aggregators.median()}, "names that are not bundled"),
        ({"a,b": afl.aggregators.median()}, "no comma"),
        ({"mine": lambda client: afl.aggregators.median()}, "must return an afl.Algorithm"),
        ({"mine": lambda client, gain: None}, "algorithm.gain must be set"),
        ({"mine": average}, "buffered first"),
        ({"mine": lambda: None}, "functions `client"),
        ({"mine": lambda client: afl.algorithms.fedavg(client.replace(steps=50))}, "with_defaults"),
        (
            {"mine": afl.with_defaults({"client.stpes": 1})(afl.aggregators.median())},
            "client.steps",
        ),
        (
            {"mine": afl.with_defaults({"schedule.buffer_size": 0})(afl.aggregators.median())},
            "not 0",
        ),
    ],
)
def test_a_bad_method_is_refused(methods, message, tmp_path):
    with pytest.raises(afl.InputError, match=message):
        afl.build(small_config(tmp_path, algorithm__methods=methods))


def test_an_aggregator_never_runs_under_the_baselines_names(study, tmp_path):
    flags = *study, "--config.extra.way=aggregator"
    message = refused(*flags, "--vary=algorithm.name=None,fedbuff,fedadam", module=sweep)
    assert "replace the rule of fedbuff" in message and "algorithm.methods" in message
    make = functools.partial(small_config, tmp_path)
    rule = afl.aggregators.buffered(average)
    by_hand = {k: make(algorithm__name=k, algorithm__aggregator=rule) for k in ("plain", "mifa")}
    with pytest.raises(afl.InputError, match="replace the rule of plain"):
        afl.run_sweep(by_hand, tmp_path / "s")
    assert not (tmp_path / "s").exists()
    succeeds(*flags, "--vary=seed=0,1", module=sweep)
    assert labels(tmp_path / "s") == ["custom aggregator"]
    afl.run_sweep(
        [make(algorithm__aggregator=rule), make(algorithm__name="fedavg")], tmp_path / "t"
    )
    assert labels(tmp_path / "t") == ["custom aggregator", "fedavg"]


def test_a_label_shows_all_that_makes_a_bundled_method_another(tmp_path):
    def halved(gradient, params, local):
        return jax.tree.map(lambda g: g / 2, gradient)

    succeeds(
        *small_flags(tmp_path),
        "--vary=algorithm.name=None,asgd",
        "--against=round",
        f"--workdir={tmp_path}/s",
        module=sweep,
    )
    assert labels(tmp_path / "s") == ["plain", "asgd (steps=3)"]
    configs = [
        small_config(tmp_path, algorithm__name=k, client__rule=halved) for k in ("area", "mifa")
    ]
    afl.run_sweep(configs, tmp_path / "t")
    assert labels(tmp_path / "t") == ["area + halved", "mifa + halved"]
    afl.run_sweep({"fedavg": small_config(tmp_path)}, tmp_path / "u")
    assert labels(tmp_path / "u") == ["fedavg (ran plain)"]


def test_a_setting_can_be_varied_for_one_row(tmp_path):
    grid = "--vary=algorithm.name=fedbuff,fedavg", "--vary=fedavg:schedule.mode=sync,async"
    flags = *small_flags(tmp_path), *grid, "--against=round", f"--workdir={tmp_path}/s"
    succeeds(*flags, module=sweep)
    assert labels(tmp_path / "s") == ["fedbuff", "fedavg, sync", "fedavg, async"]
    modes = pd.read_csv(tmp_path / "s/comparison.csv")["schedule"].tolist()
    assert modes == [f"{mode}, B=5, 3 steps" for mode in ("async", "sync", "async")]
    assert "not used by fedavg" in refused(
        *flags, "--config.algorithm.staleness_decay=1", module=sweep
    )
    assert "Did you mean 'fedavg'?" in refused(*flags, "--vary=fedagv:client.steps=1", module=sweep)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("rows.mean(", "-rows.mean(", "source of algorithm.methods"),
        ("=1.0", "=-1.0", "gain was 1.0"),
    ],
)
@pytest.mark.long_cases("=1.0-=-1.0-gain was 1.0")
def test_only_the_cells_of_edited_code_train_again(old, new, cause, study, tmp_path):
    flags = *study, "--vary=algorithm.name=mine,fedbuff", "--vary=seed=0,1"
    succeeds(*flags, module=sweep)
    before, folder = contents(tmp_path / "s"), tmp_path / "s"
    edit(tmp_path, old, new)
    for more in ([], ["--config.checkpoint.allow_changed_code"]):
        message = refused(*flags, *more, module=sweep)
        assert cause in message and "--retrain trains the 2 changed of the 4 cells" in message
        assert "allow_changed_code" not in message and contents(folder) == before
    succeeds(*flags, "--retrain", module=sweep)
    mine, fedbuff = pd.read_csv(folder / "comparison.csv")["test_accuracy"]
    assert mine < 1 / 3 < fedbuff  # it now climbs the loss, and does worse than chance
    for path, content in before.items():
        stays = (name := str(path.relative_to(folder))).startswith(("algorithm.name=fedbuff", "."))
        assert (folder / ("" if stays else "replaced/1") / name).read_bytes() == content


def test_a_cell_that_went_on_under_other_code_is_not_shown_as_new(study, tmp_path):
    succeeds(*study, module=sweep)
    edit(tmp_path, "rows.mean(", "-rows.mean(")
    succeeds(f"--workdir={tmp_path}/s/seed=0", "--config.checkpoint.allow_changed_code")
    assert "begun with other code" in refused(*study, module=sweep)


def test_an_edited_report_is_not_compared_by_its_old_values(study, tmp_path):
    def reporting(value):
        edit(
            tmp_path,
            "    return config",
            f"    config.report = lambda s: {{'k': {value}}}\n    return config",
        )

    reporting(1)
    succeeds(*study, "--metric=k", module=sweep)
    reporting(22)
    assert "report has changed" in refused(*study, "--metric=k", module=sweep)
    succeeds(*study, "--metric=k", "--retrain", module=sweep)
    assert pd.read_csv(tmp_path / "s/comparison.csv")["k"].item() == 22


def test_messages_name_arguments_in_python_and_flags_in_a_command(tmp_path):
    def message(call, *arguments):
        with pytest.raises(afl.InputError) as error:
            call(*arguments)
        assert "--" not in str(error.value).replace(str(tmp_path), "")
        return str(error.value)

    make, folder = functools.partial(small_config, tmp_path), tmp_path / "s"
    afl.run_sweep([make()], folder)
    assert "`workdir`" in message(afl.run_experiment, make(client__steps=1), folder / "seed=0")
    assert "`workdir`" in message(afl.run_experiment, make(), tmp_path)
    assert "`retrain=True`" in message(afl.run_sweep, [make(client__steps=1)], folder)
    assert '`against="round"`' in message(afl.run_sweep, [make(client__steps=1), make()], folder)
    flags = *small_flags(tmp_path), f"--workdir={folder}", "--vary=client.steps=1,2"
    assert "--against=round" in refused(*flags, module=sweep)
