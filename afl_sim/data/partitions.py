"""Ways to deal examples out. Each gives every example's client, and leaves no client empty."""

import numpy as np
from numpy.typing import ArrayLike

from afl_sim.base import errors
from afl_sim.base.seeding import Stream

ALPHA = errors.number(0, 1e9, above=True)

# Where one draw is costly there are fewer, so that a refusal never takes long.
_MAX_DRAWS, _MAX_WORK, _WORK_OF_A_CLASS = 5000, 10**9, 1000


def iid(num_examples: int, num_clients: int, *, seed: int = 0) -> np.ndarray:
    """Random examples, in sizes that differ by at most one.

    Args:
        num_examples: n.
        num_clients: N.
        seed: of the draws.

    Returns:
        Each example's client.

    Examples:
        >>> np.bincount(iid(10, 3)).tolist()
        [4, 3, 3]
    """
    _check(num_examples, num_clients)
    return Stream.PARTITION.rng(seed).permutation(num_examples) % num_clients


def dirichlet(
    labels: ArrayLike, num_clients: int, alpha: float, *, seed: int = 0, min_examples: int = 1
) -> np.ndarray:
    """Each class is split among the clients in proportions drawn from Dirichlet(alpha).

    A small alpha skews both labels and sizes. A client left empty gets one random example.

    Args:
        labels: each example's class.
        num_clients: N.
        alpha: 0.1 is a strong skew, and 100 is nearly IID.
        seed: of the draws.
        min_examples: if above 1, the split is drawn again until every client has this many. It
            is refused after 5,000 draws, or fewer of a very large split.

    Returns:
        Each example's client.
    """
    labels = np.asarray(labels)
    _check(len(labels), num_clients)
    ALPHA.check(alpha=alpha)
    errors.whole(1, len(labels) // num_clients).check(min_examples=min_examples)
    rng = Stream.PARTITION.rng(seed)
    order = np.lexsort((rng.random(len(labels)), labels))
    classes = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    work = len(labels) + len(classes) * (num_clients + _WORK_OF_A_CLASS)
    draws = min(_MAX_DRAWS, max(1, _MAX_WORK // work))
    clients = np.empty(len(labels), np.int64)
    for _ in range(draws):
        for members in classes:
            edges = np.cumsum(rng.dirichlet(np.full(num_clients, alpha)))[:-1]
            places = (np.arange(len(members)) + rng.random()) / len(members)
            clients[members] = np.searchsorted(edges, places, side="right")
        if min_examples == 1 or np.bincount(clients, minlength=num_clients).min() >= min_examples:
            break
    else:
        raise errors.ArgumentError(
            "min_examples",
            f"is {min_examples:,}, but each of {draws:,} draws left a client with fewer. Lower it "
            "or the number of clients, or raise alpha.",
        )
    # Each client keeps one of its examples; any other can be spared.
    shuffled = rng.permutation(len(labels))
    present, kept = np.unique(clients[shuffled], return_index=True)
    empty = np.setdiff1d(np.arange(num_clients), present)
    clients[rng.choice(np.delete(shuffled, kept), len(empty), replace=False)] = empty
    return clients


def dirichlet_equal(
    labels: ArrayLike, num_clients: int, alpha: float, *, seed: int = 0
) -> np.ndarray:
    """Each client's mix of classes is drawn from Dirichlet(alpha), and sizes differ by at most one.

    All clients draw from their mixes at once. Those that find a class used up draw again from the
    other classes.

    Args:
        labels: each example's class.
        num_clients: N.
        alpha: 0.1 is a strong skew, and 100 is nearly IID.
        seed: of the draws.

    Returns:
        Each example's client.

    Examples:
        >>> np.bincount(dirichlet_equal([0, 0, 0, 1, 1, 2], 3, alpha=0.1)).tolist()
        [2, 2, 2]
    """
    classes = np.unique(labels, return_inverse=True)[1]
    _check(len(classes), num_clients)
    ALPHA.check(alpha=alpha)
    rng, shape = Stream.PARTITION.rng(seed), (num_clients, classes.max() + 1)
    errors.check_size("a mix of classes for each client", 32 * num_clients * int(shape[1]))
    # The logarithms of Gamma(alpha) draws, which for a small alpha would round to 0 themselves.
    mixes = np.log(rng.gamma(alpha + 1, size=shape)) - rng.standard_exponential(shape) / alpha
    left = [rng.permutation(np.flatnonzero(classes == label)) for label in range(shape[1])]
    needs, clients = np.bincount(np.arange(len(classes)) % num_clients), np.empty_like(classes)
    while needs.any():
        mixes[:, [not len(rows) for rows in left]] = -np.inf
        shares = np.exp(mixes - mixes.max(axis=1, keepdims=True))
        wishes = rng.multinomial(needs, shares / shares.sum(axis=1, keepdims=True))
        for label in np.flatnonzero(wishes.any(axis=0)):
            wishing = np.arange(num_clients).repeat(wishes[:, label])
            served = rng.permutation(wishing)[: len(left[label])]
            clients[left[label][: len(served)]], left[label] = served, left[label][len(served) :]
            needs -= np.bincount(served, minlength=num_clients)
    return clients


def skewed(
    num_examples: int, num_clients: int, alpha: float, *, seed: int = 0, min_examples: int = 1
) -> np.ndarray:
    """Random examples, in sizes drawn from Dirichlet(alpha).

    Args:
        num_examples: n.
        num_clients: N.
        alpha: a smaller one makes the sizes more unequal.
        seed: of the draws.
        min_examples: as in `dirichlet`.

    Returns:
        Each example's client.
    """
    labels = np.zeros(num_examples, int)
    return dirichlet(labels, num_clients, alpha, seed=seed, min_examples=min_examples)


def shards(
    labels: ArrayLike, num_clients: int, shards_per_client: int = 2, *, seed: int = 0
) -> np.ndarray:
    """Examples sorted by label are cut into equal shards, which are dealt at random.

    Args:
        labels: each example's class.
        num_clients: N.
        shards_per_client: with shards that hold one class each, the most classes of a client.
        seed: of the draws.

    Returns:
        Each example's client.

    Examples:
        >>> clients = shards([0, 0, 1, 1], num_clients=2, shards_per_client=1)
        >>> bool(clients[0] == clients[1] != clients[2])
        True
    """
    labels = np.asarray(labels)
    _check(len(labels), num_clients)
    errors.whole(1, len(labels) // num_clients).check(shards_per_client=shards_per_client)
    rng, count = Stream.PARTITION.rng(seed), num_clients * shards_per_client
    ranks = np.argsort(np.lexsort((rng.random(len(labels)), labels)))
    return rng.permutation(count)[ranks * count // len(labels)] % num_clients


def _check(num_examples: int, num_clients: int) -> None:
    errors.CLIENTS.check(num_clients=num_clients)
    if num_clients > num_examples:
        problem = f"must be at most the {num_examples:,} training examples, not {num_clients:,}."
        raise errors.ArgumentError("num_clients", problem)
