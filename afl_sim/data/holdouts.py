"""Each client's examples for validation and for testing."""

from typing import Any

import numpy as np

from afl_sim.base import errors
from afl_sim.base.seeding import Stream

VALIDATION_FRACTION = errors.number(0, 0.99)
_UNITS_TRIED = 100


def hold_out(
    clients: np.ndarray,
    fraction: float,
    *,
    seed: int = 0,
    groups: np.ndarray | None = None,
    times: np.ndarray | None = None,
) -> np.ndarray:
    """A boolean mask of that fraction of each client's examples, rounded, but never all.

    Args:
        clients: each example's client.
        fraction: the share to mark.
        seed: of the draws.
        groups: a number for each example. Those that share one are all marked, or none is.
        times: one for each example. Then each client's latest are marked.

    Examples:
        >>> int(hold_out(np.array([0, 0, 0, 0, 1]), 0.5).sum())  # client 1 keeps its only one
        2
    """
    VALIDATION_FRACTION.check(fraction=fraction)
    return _marked(clients, fraction, Stream.VALIDATION.rng(seed), groups, times)


def for_server(clients: np.ndarray, count: int, seed: int) -> np.ndarray:
    """A mask of that many examples, drawn from all alike. Each client keeps at least one."""
    order = Stream.SERVER.rng(seed).permutation(len(clients))
    spare = np.delete(order[::-1], np.unique(clients[order[::-1]], return_index=True)[1])[::-1]
    errors.whole(0, len(spare)).check(server_examples=count)
    return np.isin(np.arange(len(clients)), spare[:count])


def split(clients: np.ndarray, fraction: float, seed: int, groups: Any, times: Any) -> np.ndarray:
    """The test rows of a table. Without groups or times, they are drawn from all rows alike."""
    rng, count = Stream.SPLIT.rng(seed), len(clients)
    if groups is not None or times is not None:
        return _marked(clients, fraction, rng, groups, times)
    test = rng.permutation(count) < max(1, round(fraction * count))
    # Holding out all of a client's rows would silently shrink the population.
    test[np.unique(clients, return_index=True)[1][np.bincount(clients, ~test) == 0]] = False
    return test


def with_two_classes(
    test: np.ndarray, y: np.ndarray, clients: np.ndarray, groups: Any, fraction: float, seed: int
) -> np.ndarray:
    """A random split, mended where a client has one class on a side, and so would have no AUC.

    A row or group with another class crosses over, and where it can, one goes back in its place.
    """
    test, units = test.copy(), np.arange(len(y)) if groups is None else groups
    sizes, order = np.bincount(units), np.argsort(clients, kind="stable")
    for client, rows in enumerate(np.split(order, np.cumsum(np.bincount(clients))[:-1])):
        if fraction * len(rows) < 1.5:  # one test row cannot have two classes
            continue
        for turn, side in enumerate((True, True, False)):  # the test side may begin empty
            here, there = rows[test[rows] == side], rows[test[rows] != side]
            if len(classes := np.unique(y[here])) > 1:
                continue
            rng = Stream.CLASSES.rng(seed, client, turn)  # which no other client's labels move
            # A class must stay on the other side too, and a group must be this client's alone.
            others = there[~np.isin(y[there], classes)]
            for unit in rng.permutation(np.unique(units[others]))[:_UNITS_TRIED]:
                moving = units[there] == unit
                if moving.sum() == sizes[unit] and np.isin(y[there], y[there[~moving]]).all():
                    test[there[moving]] = side
                    if groups is None and len(here) > 1:
                        test[rng.choice(here)] = not side
                    break
    return test


def _marked(clients: np.ndarray, fraction: float, rng: Any, groups: Any, times: Any) -> np.ndarray:
    if groups is None:  # what happened to a client at one time stays together
        keys = np.arange(len(clients)) if times is None else clients + 1j * times
        groups = np.unique(keys, return_inverse=True)[1]
    ranks = rng.random(groups.max() + 1)[groups] if times is None else -times
    order = np.lexsort((ranks, clients))
    # A group stands in the queue of the first client that has a row of it.
    heads = order[np.sort(np.unique(groups[order], return_index=True)[1])]
    owners, sizes = clients[heads], np.bincount(groups)[groups[heads]]
    totals = np.bincount(owners, sizes)
    before = np.cumsum(sizes) - sizes - (np.cumsum(totals) - totals)[owners]
    wanted = np.floor(fraction * totals + 0.5)[owners]
    held = np.isin(groups, groups[heads[before + sizes / 2 * (before > 0) < wanted]])
    lasts = order[np.cumsum(np.bincount(clients)) - 1]
    return held & ~np.isin(groups, groups[lasts[np.bincount(clients, ~held) == 0]])


def deal_test_examples(clients: np.ndarray, labels: np.ndarray, tested: np.ndarray) -> np.ndarray:
    """A client for each `tested` label, in proportion to the clients' `labels` of that class."""
    rng, dealt = Stream.TEST_CLIENTS.rng(0), np.empty(len(tested), clients.dtype)
    by_class = np.lexsort((clients, labels))
    owners, labels = clients[by_class], labels[by_class]
    order = np.lexsort((rng.random(len(tested)), tested))
    classes, firsts = np.unique(tested[order], return_index=True)
    for label, rows in zip(classes, np.split(order, firsts[1:]), strict=True):
        pool = owners[labels.searchsorted(label) : labels.searchsorted(label, "right")]
        pool = pool if len(pool) else np.sort(clients)
        # Evenly spaced places, so that a client's count is within 1 of its exact share.
        places = (np.arange(len(rows)) + rng.random()) * len(pool) / len(rows)
        dealt[rows] = pool[places.astype(int)]
    return dealt
