"""The asynchronous SGD family in float64, each as an event loop that needs no afl_sim.

Each function yields (time, x) for every version, from x = 0.
"""

import math

import numpy as np


class Workers:
    """Worker i's k-th job takes durations[i, k], and its loss is sum(a_i (x - c_i)^2) / 2."""

    def __init__(self, a, c, durations):
        self.a, self.c, self.durations = (
            np.float64(np.float32(a)),
            np.float64(np.float32(c)),
            durations,
        )
        self.n, self.x, self.version, self.time = len(a), np.zeros(a.shape[1]), 0, 0.0
        self.ends, self.models, self.versions, self.jobs = {}, {}, {}, [0] * self.n

    def start(self, i, fresh=True, share=1):
        if fresh:
            self.models[i], self.versions[i] = self.x, self.version
        self.ends[i] = self.time + share * self.durations[i, self.jobs[i]]
        self.jobs[i] += 1

    def start_all(self):
        for i in range(self.n):
            self.start(i)

    def next(self):
        i = min(self.ends, key=lambda own: (self.ends[own], own))
        self.time = self.ends.pop(i)
        return i, self.gradient(i, self.models[i]), self.version - self.versions[i]

    def gradient(self, i, x):
        return self.a[i] * (x - self.c[i])

    def step(self, change):
        self.x, self.version = self.x + change, self.version + 1
        return self.time, self.x


def _at_every_arrival(w, direction, restart=math.inf):
    w.start_all()
    while True:
        i, g, t = w.next()
        yield w.step(-direction(i, g, t))
        w.start(i)
        for j in range(w.n):
            if w.version - w.versions[j] >= restart:
                w.start(j)


def asgd(w, rate, means):
    return _at_every_arrival(w, lambda i, g, t: rate * g)


def delay_adaptive(w, rate, means):
    w.start_all()
    while True:
        i, g, t = w.next()
        w.start(i)
        yield w.step(-rate * g * min(1, w.n / max(t, 1)))


def dc_asgd(w, rate, means, compensation):
    return _at_every_arrival(
        w, lambda i, g, t: rate * (g + compensation * g * g * (w.x - w.models[i]))
    )


def rescaled(w, rate, means):
    harmonic = w.n / np.sum(1 / means)
    return _at_every_arrival(w, lambda i, g, t: rate * means[i] * harmonic / w.n / max(means) * g)


def ringmaster(w, rate, means):
    return _at_every_arrival(w, lambda i, g, t: rate * g, restart=w.n)


def rennala(w, rate, means):
    w.start_all()
    batch = []
    while True:
        i, g, t = w.next()
        batch += [g] if t == 0 else []
        if len(batch) == 5:
            yield w.step(-rate * np.mean(batch, axis=0))
            batch = []
        w.start(i)


def _table_step(w, rate, table):
    return w.step(-rate * np.mean([np.mean(own, axis=0) for own in table], axis=0))


def _collect(w, table):
    """Until the table is complete. Gives the worker that completed it."""
    while True:
        i, g, _ = w.next()
        table[i].append(g)
        if all(table):
            return i
        w.start(i, fresh=False)


def malenia(w, rate, means):
    while True:
        w.start_all()
        _collect(w, table := [[] for _ in range(w.n)])
        yield _table_step(w, rate, table)


def ringleader(w, rate, means):
    w.start_all()
    table = [[] for _ in range(w.n)]
    while True:
        i, second = _collect(w, table), [[] for _ in range(w.n)]
        yield _table_step(w, rate, table)
        w.start(i)
        served = {i}
        while len(served) < w.n:
            i, g, _ = w.next()
            if i in served:
                second[i].append(g)
                w.start(i, fresh=False)
            else:
                table[i].append(g)
                yield _table_step(w, rate, table)
                w.start(i)
                served.add(i)
        table = second


def _adamw(w, i, steps, rate, kept):
    z, (m, v, count) = w.models[i], kept.get(i, (0, 0, 0))
    for count in range(count + 1, count + 1 + steps):  # noqa: B020
        g = w.gradient(i, z)
        m, v = 0.9 * m + 0.1 * g, 0.95 * v + 0.05 * g * g
        z = z - rate * (m / (1 - 0.9**count) / (np.sqrt(v / (1 - 0.95**count)) + 1e-8) + 0.1 * z)
    kept[i] = m, v, count
    return w.models[i] - z


def diloco(w, rate, means):
    kept, m = {}, 0
    while True:
        w.start_all()
        d = np.mean([_adamw(w, w.next()[0], 50, rate, kept) for _ in range(w.n)], axis=0)
        m = 0.9 * m + d
        yield w.step(-0.7 * (d + 0.9 * m))


def async_diloco(w, rate, means):
    steps = [math.ceil(50 * min(means) / own - 1e-9) for own in means]
    kept, m, total, waiting = {}, 0, 0, range(w.n)
    while True:
        for i in waiting:
            w.start(i, share=steps[i] / 50)
        waiting, closes = [], min(w.ends.values()) + min(means) / 50
        while w.ends and min(w.ends.values()) <= closes:
            waiting.append(i := w.next()[0])
            g = _adamw(w, i, steps[i], rate, kept)
            total = total + g
            if (w.version + 1) % w.n:
                yield w.step(-0.7 * g / w.n)
            else:
                m, total = 0.9 * m + total / w.n, 0
                yield w.step(-0.7 * (0.9 * m + g / w.n))
