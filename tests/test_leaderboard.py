"""scripts/leaderboard.py: its tuning on known functions, its tables, and its runs on digits."""

import concurrent.futures
import importlib
import math
import sys
import types

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT

import afl_sim as afl

OWN_AVERAGE = """
import jax
import afl_sim as afl

def get_config(gain=1.0):
    def average(deltas, arrivals):
        shares = arrivals.size / arrivals.size.sum()
        return jax.tree.map(lambda d: gain * jax.numpy.tensordot(shares, d, 1), deltas)

    config = afl.Config(num_clients=3)
    config.schedule.dropout = 0.9
    config.algorithm.aggregator = afl.aggregators.buffered(average)
    return config
"""
RATE, STEPS = "client.learning_rate", "client.steps"


@pytest.fixture
def board(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    names = "entries", "report", "runs", "scenarios", "tuning"
    parts = {name: importlib.import_module(f"ranking.{name}") for name in names}
    return types.SimpleNamespace(script=importlib.import_module("leaderboard"), **parts)


@pytest.fixture
def small(board, tmp_path, monkeypatch):
    """The board on digits, for a short time and one seed."""
    digits = afl.data.load("digits")
    arrays = {f"{k}_{s}": getattr(digits, s)[k] for k in "xy" for s in ("train", "test")}
    for name in ("tuning", "final"):
        np.savez(tmp_path / f"{name}.npz", **arrays)
    monkeypatch.setitem(board.scenarios.COMMON, "stop.time", 200.0)
    monkeypatch.setattr(board.scenarios, "SEEDS", [1])
    return board


def entry_file(folder, argument, line):
    body = f"    config = afl.Config()\n    {line}\n    return config\n"
    (file := folder / "m.py").write_text(
        f"import afl_sim as afl\ndef get_config({argument}):\n{body}"
    )
    return file


def titled(entries, title):
    (entry,) = (entry for entry in entries if entry.title == title)
    return entry


@pytest.mark.parametrize("best", [{"a": 243.0}, {"a": 1.0}, {"a": 81.0, "b": 0.037}])
def test_tuning_finds_a_best_outside_its_grid_although_short_runs_mislead(board, best):
    def score(candidates, share):
        """Short runs like nine times the best values, and the fewest steps."""
        bias, steps = (1, 4) if share == 1 else (9, 1)
        distances = (sum(math.log(x[k] / best[k] / bias) ** 2 for k in best) for x in candidates)
        return [99 - distance - (candidates[0][STEPS] != steps) for distance in distances]

    found = board.tuning.tune(dict.fromkeys(best, 1.0), {STEPS: (1, 4, 16)}, score)
    assert found == best | {STEPS: 4}


def test_tuning_gives_up_where_nothing_is_learnt(board):
    def score(candidates, share):
        return [0.2 - 0.01 / math.log(100 * x["a"]) for x in candidates]  # which rises for ever

    assert board.tuning.tune({"a": 1.0}, {}, score) == {"a": 27.0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("argument", "line", "message"),
    [
        ("gain=1", "pass", "floats above 0"),
        ("a=1.0, b=1.0", "pass", "at most one"),
        ("rate=0.1", "config.client.learning_rate = rate", "tuned anyway"),
        ("", "config.client.batch_size = 1024", "steps of 32"),
        ("", "config.client.cost = 0.01", "at least a plain one"),
        ("", "config.privacy.clip = 1.0", "private"),
        ("", "config.data.server_examples = 40_000", "100 at most"),
        ("", "config.topology.edge_bandwidth = 1e9", "the links"),
        ("", "config.algorithm.name = 'ditto'", "one shared model"),
        ("", "config.algorithm.name = 'centralized'", "one shared model"),
    ],
)
def test_an_unfair_entry_is_refused(board, tmp_path, argument, line, message):
    with pytest.raises(afl.InputError, match=message):
        board.entries.of_file(entry_file(tmp_path, argument, line))


def test_tuning_cannot_reach_a_batch_that_the_clocks_do_not_charge_for(small, tmp_path):
    file = entry_file(tmp_path, "size=32.0", "config.client.batch_size = round(size)")
    trial = small.runs.Trial(small.entries.of_file(file), "Similar", tmp_path, tmp_path)
    assert trial.scores({}, [{RATE: 0.05, "extra.size": 96.0}], 1) == [-1]


def test_an_entry_keeps_its_extension(board, tmp_path):
    file = entry_file(tmp_path, "", "config.extend = lambda *given: 1 / 0")
    with pytest.raises((ZeroDivisionError, afl.InputError), match="division by zero"):
        board.entries.of_file(file)


def test_no_choice_sees_a_test_example(board, tmp_path, monkeypatch):
    def images(shades):
        return np.repeat(np.uint8(shades), 28 * 28).reshape(-1, 28, 28, 1)

    labels = np.tile([9, 0, 0, 3, 0], 24)
    splits = {"x_train": images([1] * 100 + [2] * 20), "x_test": images([3] * 120)}
    np.savez(source := tmp_path / "all.npz", y_train=labels, y_test=labels, **splits)
    monkeypatch.setattr(board.scenarios, "HELD_OUT", 20)
    board.scenarios.prepare(source, tmp_path)
    trial = board.runs.Trial(board.entries.SHARED[0], "Similar", tmp_path, tmp_path)

    def shades(seed):
        data = trial._build({}, seed, 1)[0].data
        return [set(np.unique(split["x"])) for split in (data.train, data.test)]

    assert shades(board.scenarios.TUNING_SEED) == [{1}, {2}]
    assert shades(board.scenarios.SEEDS[0]) == [{1, 2}, {3}]


def test_the_attacker_takes_the_strength_that_harms_most_on_the_tuning_seed(board, monkeypatch):
    def run(trial, settings, seed, share=1):
        worst = 2.0 if seed == board.scenarios.TUNING_SEED else 100.0
        return {"accuracy": abs((settings.get("attack.strength") or 0) - worst)}

    monkeypatch.setattr(board.runs.Trial, "run", run)
    monkeypatch.setattr(board.runs, "tune", lambda numbers, counts, score: numbers)
    rows = board.runs.Trial(board.entries.DEFENCES[0], "Attacked", None, None).rows()
    strengths = {row["attack"]: row["strength"] for row in rows if row["strength"]}
    assert strengths == {"ipm": 2.0, "alie": 1.5}


def test_the_stored_scores_have_every_method_and_seed(board):
    scores, groups = pd.read_csv(board.script.STORED), board.script.groups(None, False)
    expected = {(entry.title, entry.mode, name) for entry, names in groups for name in names}
    assert set(zip(scores.method, scores["mode"], scores.scenario, strict=True)) == expected
    seeds = scores.groupby(["method", "scenario", "attack"], dropna=False).seed.agg(list)
    assert all(found == [1, 2, 3, 4, 5] for found in seeds)
    names = {name for entry, _ in groups for name in entry.names}
    assert names == set(afl.algorithms.__all__) - {"centralized", "fedbn"}
    longest = scores[scores.tuned.str.contains("steps=16") & (scores.scenario != "Personal")]
    assert longest[longest.method.isin(["fedavg = fednova", "feddyn"])].rounds.min() >= 50


def test_a_defence_is_ranked_by_its_worst_attack_and_has_no_figure_after_a_divergence(board):
    cells = {"even": [0.6, 0.6, 0.6, 0.6], "brittle": [0.9, 0.9, 0.5, 0.9], "wild": [0.9] * 4}
    rows = [
        {"method": method, "attack": attack, "accuracy": accuracy + 0.01 * seed}
        for method, accuracies in cells.items()
        for attack, accuracy in zip(
            [None, *board.scenarios.ATTACKS], [0.9, *accuracies], strict=True
        )
        for seed in (-1, 1)
    ]
    scores = pd.DataFrame(rows).assign(scenario="Attacked", mode="sync", strength=np.nan)
    scores.loc[len(scores) - 1, "accuracy"] = 0
    lines = board.report.defences(scores).splitlines()[2:]
    assert [line.split(" | ")[:2] for line in lines] == [
        ["| `even`", "**60.0 ± 1.0**"],
        ["| `brittle`", "50.0 ± 1.0"],
        ["| `wild`", "diverges"],
    ]


def test_the_picture_names_the_methods_that_beat_all_cheaper_ones(board):
    points = {"cheap": (1, 0.5), "beaten": (2, 0.4), "tied": (3, 0.6), "best": (3, 0.7)}
    table = pd.DataFrame(points, ["megabytes", "accuracy"]).T
    assert list(board.report.unbeaten(table).index) == ["cheap", "best"]


@pytest.mark.parametrize("title", ["diloco", "trimmed_mean, nnm"])
@pytest.mark.long_cases("diloco")
@pytest.mark.slow
def test_the_vmap_of_the_first_rung_scores_as_single_runs_do(small, tmp_path, title):
    entry = titled([*small.entries.SHARED, *small.entries.DEFENCES], title)
    trial = small.runs.Trial(entry, "Attacked", tmp_path, tmp_path)
    during = small.scenarios.attack("alie", 1.5)
    candidates = [entry.numbers | {STEPS: 4, RATE: x * entry.numbers[RATE]} for x in (0.1, 1)]
    single = [trial.run(during | x, 0)["accuracy"] for x in candidates]
    assert trial.scan(during, candidates, 1) == pytest.approx(single, abs=0.01)
    assert abs(single[0] - single[1]) > 0.05


@pytest.mark.long
@pytest.mark.slow
def test_the_names_that_share_a_row_are_one_rule_there(small, tmp_path):
    for entry in (entry for entry in small.entries.SHARED if len(entry.names) > 1):
        trial, found = small.runs.Trial(entry, "Skewed", tmp_path, tmp_path), []
        for name in entry.names:
            rate = {"algorithm.server_learning_rate": 20 / 5 if name == "plain" else 1.0}
            found.append(trial.run(rate | {"algorithm.name": name, STEPS: 4}, 1)["accuracy"])
        assert np.ptp(found) < 0.01, entry.title


@pytest.mark.slow
def test_an_added_method_meets_the_runs_of_a_bundled_one(small, tmp_path, monkeypatch, capsys):
    (file := tmp_path / "mine.py").write_text(OWN_AVERAGE)

    def tune(numbers, counts, score):
        return {STEPS: counts[STEPS][1]} | dict(zip(numbers, [0.1, 0.5], strict=True))

    def in_a_thread(*arguments, **options):
        return concurrent.futures.ThreadPoolExecutor(1)

    monkeypatch.setattr(small.runs, "tune", tune)
    monkeypatch.setattr(small.script, "ProcessPoolExecutor", in_a_thread)
    monkeypatch.setattr(small.scenarios, "prepare", lambda *places: None)
    monkeypatch.setattr(sys, "argv", ["leaderboard.py", f"--add={file}", f"--workdir={tmp_path}"])
    small.script.main()
    assert "| `mine` |" in capsys.readouterr().out
    own = pd.read_csv(tmp_path / "with_mine.csv").set_index(["method", "scenario"]).sort_index()
    entry = titled(small.entries.SHARED, "fedavg = plain, async")
    trial = small.runs.Trial(entry, "Skewed", tmp_path, tmp_path)
    (bundled,) = trial.rows()
    for column, tolerance in {"rounds": 0, "megabytes": 0, "accuracy": 0.003}.items():
        found = own.loc[("mine", "Skewed"), column].item()
        assert found == pytest.approx(bundled[column], abs=tolerance)
    monkeypatch.delattr(afl, "build")  # so a second call has to find its runs
    assert trial.rows() == [bundled]
