"""scripts/leaderboard.py: its tuning on known functions, and a user's method on digits."""

import math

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


@pytest.fixture
def board(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    import leaderboard

    return leaderboard


@pytest.mark.parametrize("best", [{"a": 243.0}, {"a": 1.0}, {"a": 81.0, "b": 0.037}])
def test_tuning_widens_its_grid_until_the_best_is_inside(board, best):
    tried = []

    def score(point):
        tried.append(tuple(point.values()))
        return 99 - sum(math.log(point[name] / best[name]) ** 2 for name in best)

    assert board.tune(dict.fromkeys(best, 1.0), score) == best
    assert len(set(tried)) >= 9
    assert (np.min(tried, 0) < list(best.values())).all()
    assert (np.max(tried, 0) > list(best.values())).all()


def test_tuning_ends_at_the_limit_of_a_setting(board):
    def score(point):
        if point["b"] < 1:
            raise afl.InputError("b must be at least 1.")
        return 9 / point["b"]

    assert board.tune({"a": 1.0, "b": 27}, score)["b"] == 1


@pytest.mark.parametrize(
    ("argument", "line", "message"),
    [
        ("gain=1", "pass", "floats above 0"),
        ("a=1.0, b=1.0", "pass", "at most one"),
        ("rate=0.1", "config.client.learning_rate = rate", "tuned anyway"),
        ("", "config.client.batch_size = 1024", "steps of 32"),
        ("", "config.privacy.clip = 1.0", "private"),
        ("", "config.data.server_examples = 40_000", "100 at most"),
        ("", "config.algorithm.name = 'ditto'", "one shared model"),
    ],
)
def test_an_unfair_entry_is_refused(board, tmp_path, argument, line, message):
    body = f"    config = afl.Config()\n    {line}\n    return config\n"
    (file := tmp_path / "m.py").write_text(
        f"import afl_sim as afl\ndef get_config({argument}):\n{body}"
    )
    with pytest.raises(afl.InputError, match=message):
        board.starting_point(file)


def test_the_page_shows_the_stored_scores_of_every_method(board):
    scores = pd.read_csv(board.STORED)
    assert board.table(scores) in (ROOT / "docs/leaderboard.md").read_text()
    missing = set(afl.algorithms.__all__) - {*scores.method, *board.WITHOUT_SHARED_MODEL}
    assert missing == set(board.UNSCORED)
    assert all(f"`{name}`" in (ROOT / "docs/leaderboard.md").read_text() for name in missing)
    assert board.TUNING_SEED not in set(scores.seed)


@pytest.mark.slow
def test_an_added_method_meets_the_same_runs_as_a_bundled_one(board, tmp_path, monkeypatch):
    digits, data = afl.data.load("digits"), tmp_path / "data.npz"
    np.savez(data, **{f"{k}_{s}": getattr(digits, s)[k] for k in "xy" for s in ("train", "test")})
    (file := tmp_path / "mine.py").write_text(OWN_AVERAGE)
    monkeypatch.setattr(board, "SEEDS", [1])
    monkeypatch.setattr(board, "tune", lambda start, score: dict(zip(start, [0.02, 0.5])))  # noqa: B905
    (own,), (bundled,) = (board.enter(data, tmp_path, m, "Skewed") for m in (file, "fedavg"))
    assert own["updates"] == bundled["updates"]
    assert own["test"] == pytest.approx(bundled["test"], abs=0.002)
    monkeypatch.delattr(board, "train")
    assert board.enter(data, tmp_path, "fedavg", "Skewed") == [bundled]
