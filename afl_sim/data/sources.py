"""Datasets by name."""

import importlib.util
import pathlib

import numpy as np

from afl_sim.base import errors, tables
from afl_sim.base.seeding import Stream
from afl_sim.data import catalog
from afl_sim.data.dataset import Batch, Dataset, from_arrays


def load(name: str = "digits", *, directory: tables.Path | None = None) -> Dataset:
    """`digits`, which needs no download, or an image-classification set of TFDS.

    Args:
        name: such as `mnist`, `fashion_mnist`, `cifar10` or `cifar100`.
        directory: where TFDS keeps data. By default $TFDS_DATA_DIR, or ~/tensorflow_datasets.
    """
    return _digits() if name == "digits" else catalog.load(name, directory)


def _digits() -> Dataset:
    """scikit-learn's 1,797 images of 8x8 pixels. The test set is the same fifth for any seed."""
    package = importlib.util.find_spec("sklearn")  # whose import would take over a second
    file = pathlib.Path(str(package and package.origin)).parent / "datasets/data/digits.csv.gz"
    rows = np.loadtxt(file, delimiter=",", dtype=np.int64)
    x, y = (rows[:, :-1].reshape(-1, 8, 8, 1) / 16).astype(np.float32), rows[:, -1]
    test = np.arange(len(y)) % 5 == 0
    return from_arrays(x[~test], y[~test], x[test], y[test])


def synthetic(
    num_clients: int,
    alpha: float = 1.0,
    beta: float = 1.0,
    *,
    features: int = 60,
    examples_per_client: int | None = None,
    seed: int = 0,
) -> Dataset:
    """Synthetic(alpha, beta) of Li et al. 2020 (FedProx, arXiv 1812.06127), with ten classes.

    Client k labels x by argmax(W_k x + b_k), with W_k, b_k ~ N(u_k, 1) and u_k ~ N(0, alpha^2).
    Its x ~ N(v_k, diag(j^-1.2)), with v_k ~ N(B_k, 1) and B_k ~ N(0, beta^2). As in the authors'
    code, alpha and beta are standard deviations. u_k moves all ten scores alike, so alpha
    does not change any label.

    A random tenth of all examples, but never a client's first, is the test set.

    Args:
        num_clients: N.
        alpha: the spread of u_k, which has no effect on the data's labels.
        beta: how much the clients' inputs differ.
        features: the length of x.
        examples_per_client: in place of 50 + LogNormal(4, 2^2).
        seed: of the draws.
    """
    _check(num_clients, alpha, beta, features, examples_per_client)
    rng = Stream.SYNTHETIC.rng(seed)
    sizes = np.full(num_clients, examples_per_client or 50)
    if examples_per_client is None:
        sizes += rng.lognormal(4, 2, num_clients).astype(int)
    errors.check_size("synthetic data for that many clients", 8 * features * int(sizes.sum()))
    clients, starts = np.repeat(np.arange(num_clients), sizes), np.cumsum(sizes) - sizes
    x, y = np.empty((len(clients), features), np.float32), np.empty(len(clients), np.int32)
    deviation = np.arange(1, features + 1) ** -0.6
    for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
        weights = rng.normal(rng.normal(0, alpha), 1, (features + 1, 10))
        centre = rng.normal(rng.normal(0, beta), 1, features)
        x[start : start + size] = rows = centre + deviation * rng.standard_normal((size, features))
        y[start : start + size] = (rows @ weights[:-1] + weights[-1]).argmax(axis=1)
    test = np.zeros(len(y), bool)
    spare = np.delete(np.arange(len(y)), starts)
    test[rng.choice(spare, max(1, len(y) // 10), replace=False)] = True
    train, tested = ({"x": x[mask], "y": y[mask]} for mask in (~test, test))
    classes = [str(label) for label in range(10)]
    return Dataset(train, tested, clients[~test], class_names=classes, test_clients=clients[test])


def quadratic(
    num_clients: int,
    alpha: float = 1.0,
    beta: float = 1.0,
    *,
    features: int = 60,
    examples_per_client: int | None = None,
    seed: int = 0,
) -> Dataset:
    """Least squares whose clients have different optima, for a linear model with the loss `mse`.

    Client k has x ~ N(v_k, diag(1 / j)) and y = (w + u_k) x + N(0, 0.1^2). Each entry of w has the
    variance 1, of u_k alpha^2, and of v_k beta^2 / `features`. All clients have equally many
    training examples, and a quarter as many test examples.

    Args:
        num_clients: N.
        alpha: how much the clients' optima differ.
        beta: how much their inputs differ.
        features: the length of x.
        examples_per_client: for training. By default 100.
        seed: of the draws.
    """
    _check(num_clients, alpha, beta, features, examples_per_client)
    rng, count = Stream.SYNTHETIC.rng(seed), examples_per_client or 100
    errors.check_size("quadratic data for that many clients", 24 * features * count * num_clients)
    weights = rng.normal(size=features) + rng.normal(0, alpha, (num_clients, features))
    centres = rng.normal(0, beta / features**0.5, (num_clients, features))

    def examples(each: int) -> tuple[Batch, np.ndarray]:
        clients = np.arange(num_clients).repeat(each)
        deviation = np.arange(1, features + 1) ** -0.5
        x = centres[clients] + deviation * rng.standard_normal((len(clients), features))
        y = (x * weights[clients]).sum(axis=1) + rng.normal(0, 0.1, len(clients))
        return {"x": x.astype(np.float32), "y": y.astype(np.float32)}, clients

    (train, clients), (test, test_clients) = examples(count), examples(-(-count // 4))
    return Dataset(train, test, clients, test_clients=test_clients)


def _check(num_clients: int, alpha: float, beta: float, features: int, each: int | None) -> None:
    errors.CLIENTS.check(num_clients=num_clients)
    errors.number(0, 1e6).check(alpha=alpha, beta=beta)
    errors.COUNT.check(features=features)
    (errors.whole(2, 10**6) | errors.NONE).check(examples_per_client=each)
