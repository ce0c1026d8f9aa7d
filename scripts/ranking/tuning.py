"""Successive halving from a grid, and then a climb at the full time."""

import itertools
from collections.abc import Callable

Settings = dict[str, float]
Point = tuple[tuple[int, ...], tuple[int, ...]]  # places among the counts, and powers of 3
RUNGS = [(1 / 9, 3), (1 / 3, 1)]  # the share of the time, and how many candidates go on
FAILED = 0.3  # an accuracy


def tune(
    numbers: Settings,
    counts: dict[str, tuple[int, ...]],
    score: Callable[[list[Settings], float], list[float]],
) -> Settings:
    """Settings that no neighbour beats. `score` gets candidates and their share of the time.

    The candidates of one call have the same counts. Short runs favour few local steps and high
    rates, so counts meet only at the full time, and the climb can leave the grid.
    """

    def settings(point: Point) -> Settings:
        chosen = {
            name: values[n] for (name, values), n in zip(counts.items(), point[0], strict=True)
        }
        powers = zip(numbers.items(), point[1], strict=True)
        return chosen | {name: float(f"{start * 3.0**n:.3g}") for (name, start), n in powers}

    reaches = [2] + [1] * (len(numbers) - 1)
    grid = list(itertools.product(*(range(-reach, reach + 1) for reach in reaches)))
    grid.sort(key=lambda powers: sum(map(abs, powers)))  # of equals, the nearest to the start wins
    new = []
    for places in itertools.product(*(range(len(values)) for values in counts.values())):
        points = [(places, powers) for powers in grid]
        for share, survivors in RUNGS:
            found = dict(zip(points, score(list(map(settings, points)), share), strict=True))
            points = sorted(points, key=lambda point: -found[point])[:survivors]
        new += points
    scores: dict[Point, float] = {}
    for climbs in itertools.count():
        scores |= {point: score([settings(point)], 1)[0] for point in new}
        best = max(scores, key=lambda point: scores[point])
        new = [x for x in _neighbours(best, list(map(len, counts.values()))) if x not in scores]
        if not new or (scores[best] < FAILED and climbs):  # it would wander where nothing is learnt
            break
    return settings(best)


def _neighbours(point: Point, lengths: list[int]) -> list[Point]:
    def moved(values: tuple[int, ...]) -> list[tuple[int, ...]]:
        moves = itertools.product(enumerate(values), (-1, 1))
        return [(*values[:i], value + step, *values[i + 1 :]) for (i, value), step in moves]

    places, powers = point
    inside = (x for x in moved(places) if all(0 <= i < n for i, n in zip(x, lengths, strict=True)))
    return [(places, x) for x in moved(powers)] + [(x, powers) for x in inside]
