import numpy as np
import pytest
from helpers import small_config
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import afl_sim as afl
from afl_sim import data
from afl_sim.data import partitions

TEN = np.arange(20_000) % 10


@pytest.mark.parametrize("alpha", [1e-6, 0.2, 100, 1e4])
@pytest.mark.parametrize("clients", [2, 100])
def test_dirichlet_leaves_no_client_empty(alpha, clients):
    for seed in range(20):
        owners = data.dirichlet([0] * 90 + [1] * 10, clients, alpha, seed=seed)
        assert len(owners) == 100
        assert set(owners) == set(range(clients))


@given(st.lists(st.integers(0, 4), min_size=1, max_size=40), st.floats(1e-9, 1e9), st.data())
def test_every_partition_fills_every_client(labels, alpha, drawn):
    count = drawn.draw(st.integers(1, len(labels)))
    for owners in (
        data.iid(len(labels), count),
        data.dirichlet(labels, count, alpha),
        data.skewed(len(labels), count, alpha),
        data.shards(labels, count, len(labels) // count),
    ):
        assert len(owners) == len(labels)
        assert set(owners) == set(range(count))


@pytest.mark.parametrize("alpha", [0.1, 2.0])
def test_shares_have_the_dirichlet_variance(alpha):
    expected = (1 / 20) * (19 / 20) / (20 * alpha + 1)
    by_class = [np.bincount(data.dirichlet(TEN, 20, alpha, seed=s) * 10 + TEN) for s in range(30)]
    assert np.var(np.concatenate(by_class) / 2000) == pytest.approx(expected, rel=0.1)
    sizes = [np.bincount(data.skewed(2000, 20, alpha, seed=s)) for s in range(300)]
    assert np.var(np.array(sizes) / 2000) == pytest.approx(expected, rel=0.1)


def test_min_examples_gives_the_dirichlet_law_given_that_everyone_has_enough():
    """With alpha 1, the first of two clients has a uniform share, here from 0.3 to 0.7."""
    sizes = [(data.skewed(1000, 2, 1.0, seed=s, min_examples=300) == 0).sum() for s in range(500)]
    assert min(sizes) >= 300 and max(sizes) <= 700
    assert stats.kstest(sizes, stats.uniform(300, 400).cdf).pvalue > 0.01


def test_a_split_is_drawn_again_only_if_a_client_has_too_few():
    first = data.dirichlet(TEN, 50, 0.1)
    least = int(np.bincount(first).min())
    assert 1 < least < 32
    assert (data.dirichlet(TEN, 50, 0.1, min_examples=least) == first).all()
    assert np.bincount(data.dirichlet(TEN, 50, 0.1, min_examples=32), minlength=50).min() >= 32


def test_the_default_split_keeps_its_draws():
    assert data.dirichlet(np.arange(16) % 3, 6, 0.1, seed=3).tolist() == (
        [3, 4, 3, 0, 2, 1, 3, 4, 3, 3, 4, 3, 5, 4, 3, 5]
    )


def test_a_large_split_is_refused_after_fewer_draws(monkeypatch):
    monkeypatch.setattr(partitions, "_MAX_WORK", 100_000)
    with pytest.raises(afl.InputError, match="each of 3 draws"):
        data.dirichlet(TEN, 100, 0.1, min_examples=200)


def test_iid_is_even_and_shards_have_two_classes():
    assert set(np.bincount(data.iid(103, 10))) == {10, 11}
    owners = data.shards(TEN, 50)
    assert set(np.bincount(owners)) == {400}
    assert max(len(set(TEN[owners == client])) for client in range(50)) == 2


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"num_clients": 121}, "num_clients"),
        ({"data__alpha": 0}, "data.alpha"),
        ({"data__min_examples": 21}, "data.min_examples"),
        ({"data__min_examples": 20, "data__alpha": 0.01}, "data.min_examples"),
        ({"data__min_examples": 20, "data__partition": "skewed"}, "data.min_examples"),
        ({"data__partition": "natural"}, "data.partition"),
        ({"data__partition": "shards", "data__shards_per_client": 21}, "data.shards_per_client"),
    ],
)
def test_an_impossible_partition_names_its_field(settings, field, tmp_path):
    with pytest.raises(afl.InputError, match=f"^{field} "):
        afl.build(small_config(tmp_path, **settings))


def test_the_data_and_schedule_seeds_override_the_seed(tmp_path):
    def parts(**settings):
        sim = afl.build(small_config(tmp_path, **settings))
        return sim.data.clients.tolist(), sim.schedule.event(9)

    zero, one = parts(), parts(seed=1)
    assert zero[0] != one[0] and zero[1] != one[1]
    assert parts(seed=1, data__seed=0) == (zero[0], one[1])
    assert parts(seed=1, schedule__seed=0) == (one[0], zero[1])


def test_synthetic_has_the_papers_covariance_and_shifts():
    dataset = data.synthetic(200, beta=2, features=5, examples_per_client=200)
    x, owners = dataset.train["x"], dataset.clients
    centres = np.array([x[owners == client].mean(axis=0) for client in range(200)])
    np.testing.assert_allclose((x - centres[owners]).var(0), np.arange(1, 6) ** -1.2, rtol=0.03)
    assert centres.var() == pytest.approx(2**2 + 1, rel=0.25)
    assert (len(x), len(dataset.test["x"])) == (36_000, 4000)
    config = afl.Config(num_clients=7)
    config.data.name = "synthetic"
    assert afl.build(config).data.sizes.min() > 30


@pytest.mark.parametrize(
    ("shape", "axes"), [((50, 3), 0), ((50, 4, 4, 3), (0, 1, 2)), ((50, 4, 3), None)]
)
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_standardize(shape, axes, dtype):
    x = (np.random.default_rng(0).integers(80, size=shape) * [1, 3, 0] + 7).astype(dtype)
    deviation = x.std(axes, dtype=float)
    expected = (x - x.mean(axes, dtype=float)) / np.where(deviation, deviation, 1)
    np.testing.assert_allclose(data.standardize(x)({"x": x})["x"], expected, atol=1e-5)


@pytest.mark.parametrize("alpha", [1e-6, 0.3, 100])
def test_dirichlet_equal_has_equal_sizes_and_the_skew_of_its_alpha(alpha):
    labels = np.arange(50_003) % 10
    clients = afl.data.dirichlet_equal(labels, 500, alpha)
    table = np.zeros((500, 10))
    np.add.at(table, (clients, labels), 1)
    assert set(table.sum(axis=1)) == {100, 101}
    # The chance that two of a client's examples share their class, under Dirichlet(alpha).
    same = (table * (table - 1)).sum() / (500 * 100 * 99)
    assert same == pytest.approx((alpha + 1) / (10 * alpha + 1), rel=0.15)
