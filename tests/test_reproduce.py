"""scripts/reproduce.py, on made-up hospitals whose labels no model can learn."""

import sys

import jax
import numpy as np
import pytest
from helpers import FASHION_MNIST, ROOT, needs_fashion_mnist

import afl_sim as afl


@pytest.fixture
def reproduce(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    import reproduce
    from reproductions import heart

    monkeypatch.setattr(heart, "SEEDS", 1)
    monkeypatch.setattr(heart, "CASES", heart.CASES[:1])
    (tmp_path / "mushrooms").mkdir()
    rng = np.random.default_rng(0)
    for name in heart.FILES:
        np.savetxt(tmp_path / name, rng.integers(0, 2, (150, 14)), delimiter=",")

    def call(name, *flags):
        places = f"--data={tmp_path}", f"--workdir={tmp_path / 'runs'}"
        monkeypatch.setattr(sys, "argv", ["reproduce.py", name, *places, *flags])
        with pytest.raises(SystemExit) as ended:
            reproduce.main()
        return ended.value.code, "".join(capsys.readouterr())

    return call


def test_only_a_whole_experiment_gets_a_verdict(reproduce):
    short = reproduce("heart", "--rounds=1")
    assert short[0] == 3 and "| unknown" in short[1]
    code, table = reproduce("heart")
    assert code == 1 and table.endswith("| 0.685 ± 0.028 | 0.66 to 0.71 | no |\n")
    row, whole_row = (text.splitlines()[2].split("|")[2] for text in (short[1], table))
    assert row != whole_row and row in reproduce("heart", "--rounds=1")[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["heart", "--rounds=0"], "from 1 to 15"),
        (["heart", "--rounds=16"], "from 1 to 15"),
        (["heart", "--seeds=0"], "at least 1"),
        (["mushrooms"], "csie.ntu.edu.tw"),
        (["pfllib"], "zalandoresearch"),
        (["pfedme"], "cvdfoundation"),
        (["fedproto"], "cvdfoundation"),
        (["gossip"], "cvdfoundation"),
        (["opacus_mnist"], "cvdfoundation"),
        pytest.param(
            ["mcmahan_2nn", f"--data={FASHION_MNIST}"], "needs MNIST", marks=needs_fashion_mnist
        ),
    ],
)
def test_bad_input_is_not_taken_for_a_disagreement(reproduce, arguments, cause):
    code, message = reproduce(*arguments)
    assert code == 2 and cause in message


def test_pfedme_gives_each_client_two_neighbouring_digits(reproduce):
    from reproductions import pfedme

    clients = pfedme.deal(y := np.arange(2000) % 10, seed=0)
    assert all(set(y[clients == u]) == {u % 10, (u + 1) % 10} for u in range(20))


def test_pfedme_averages_five_clients_by_size_and_draws_them_anew(reproduce):
    from reproductions import pfedme

    sizes, drawn = np.arange(1, 21), set()
    for seed in range(3):
        keys = jax.random.split(jax.random.key(seed), 20)
        arrivals = afl.aggregators.Arrival(sizes - 1, 0 * sizes, sizes, 0 * sizes, keys)
        weights = np.asarray(pfedme.mean_of_some(np.eye(20), arrivals))
        (own,) = weights.nonzero()
        assert len(own) == 5 and np.allclose(weights[own], sizes[own] / sizes[own].sum())
        drawn.add(tuple(own))
    assert len(drawn) == 3


def test_fedproto_tests_each_client_on_its_own_digits(reproduce, tmp_path):
    from reproductions import fedproto

    x, y = np.arange(20_000.0)[:, None], np.arange(20_000) % 10
    np.savez(tmp_path / "all.npz", x_train=x, y_train=y, x_test=-1 - x, y_test=y)
    fedproto.prepare(tmp_path / "all.npz", 0, tmp_path / "dealt.npz")
    with np.load(tmp_path / "dealt.npz") as file:
        dealt = dict(file)
    assert all(len(np.unique(dealt[key])) == len(dealt[key]) for key in ("x_train", "x_test"))
    for client in range(20):
        train, test = (
            np.bincount(dealt[f"y_{split}"][dealt[f"client_{split}"] == client])
            for split in ("train", "test")
        )
        assert 200 <= train.sum() <= 500 and set(train) <= {0, 100}
        assert (test * 100 == train * 40).all()
