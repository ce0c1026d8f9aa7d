"""A policy's server in plain NumPy. It trains each job when it starts, and keeps no history.

Which clients are drawn and which jobs drop out is read from a recording of the real server.
"""

import copy
import math
import types

import numpy as np


class Recorder:
    """Stands between a policy and the real server, and notes each playing's random events."""

    def __init__(self, policy):
        self.policy, self.playings = policy, []

    def __call__(self, server):
        draws, jobs = [], []
        self.playings.append((draws, jobs, copy.deepcopy(server.rng)))
        draw, start = server.draw, server.start
        server.draw = lambda count: draws.append(draw(count)) or list(draws[-1])
        server.start = lambda *args, **options: jobs.append(start(*args, **options)) or jobs[-1]
        return self.policy(server)

    def longest(self):
        return max(self.playings, key=lambda playing: len(playing[1]))


class Finished(Exception):
    pass


class Job(types.SimpleNamespace):
    __eq__, __hash__ = object.__eq__, object.__hash__


class Server:
    """FedBuff on quadratics, for clients that are offline from `away[i][0]` until `away[i][1]`."""

    def __init__(self, problem, means, away, cap, steps, batch_size, rate, recording):
        self.a, self.c, self.sizes = problem
        self.means, self.away, self.buffer_size, self.rate = means, away, cap, rate
        self.num_clients, self.steps = len(means), np.full(len(means), steps)
        self.batch_size = batch_size
        draws, jobs, rng = recording
        self.draws, self.real_jobs, self.rng = iter(draws), iter(jobs), copy.deepcopy(rng)
        self.time, self.version, self.x = 0.0, 0, np.zeros(self.a.shape[1])
        self.jobs, self.buffer, self.rows, self.rests = [], [], [], {}

    running = property(lambda self: list(self.jobs))
    buffered = property(lambda self: len(self.buffer))
    offline = property(lambda self: sum(not self.is_online(i) for i in self.idle()))

    def run(self, policy, rounds):
        self.rounds, steps, result = rounds, policy(self), None
        try:
            while True:
                result = steps.send(result)
        except (Finished, StopIteration):
            return self.rows

    def loss(self, client, x):
        return (self.a[client] * (x - self.c[client]) ** 2).sum() / 2

    def next_online(self, client, time):
        leaves, returns = self.away[client]
        return returns if leaves <= time < returns else time

    def is_online(self, client):
        return self.next_online(client, self.time) == self.time

    def idle(self):
        busy = {job.client for job in self.jobs}
        awake = (i for i in range(self.num_clients) if self.rests.get(i, 0) <= self.version)
        return [i for i in awake if i not in busy]

    def draw(self, count):
        drawn, possible = next(self.draws), set(filter(self.is_online, self.idle()))
        assert set(drawn) <= possible and len(set(drawn)) == len(drawn) == min(count, len(possible))
        return drawn

    def set_weights(self, weights):
        pass

    def rest(self, client, rounds=1):
        self.rests[client] = self.version + rounds

    def start(self, client, steps=None):
        steps, z, losses = steps or self.steps[client], self.x, []
        for _ in range(steps):
            losses.append(self.loss(client, z))
            z = z - self.rate * self.a[client] * (z - self.c[client])
        begins = self.next_online(client, self.time)
        ends = self.next_online(client, begins + self.means[client] * (steps / self.steps[client]))
        job = Job(client=client, steps=steps, start_time=begins, start_version=self.version)
        job.due, job.delta, job.loss = ends, z - self.x, np.mean(losses)
        job.real, job.end_time, job.lost = next(self.real_jobs, None), None, None
        self.jobs.append(job)
        return job

    def wait(self, until=None, online=False):
        assert not online
        job = min(self.jobs, key=lambda job: (job.due, job.client), default=None)
        if job is None or job.due > (math.inf if until is None else until):
            self.time = max(self.time, until or 0)
            return None
        self.jobs.remove(job)
        self.time = job.end_time = job.due
        job.lost = job.real.lost
        return job

    def take(self, job):
        self.buffer += [job] * (not job.lost)
        return not job.lost

    def cancel(self, job=None):
        self.jobs = [other for other in self.jobs if job is not None and other is not job]

    def commit(self):
        if not self.buffer:
            return
        weighted = [j.delta / np.sqrt(1 + self.version - j.start_version) for j in self.buffer]
        self.x, self.version = self.x + np.mean(weighted, axis=0), self.version + 1
        losses = [self.loss(i, self.x) for i in range(self.num_clients)]
        test, train = np.average(losses, weights=self.sizes), np.mean([j.loss for j in self.buffer])
        arrivals = len(self.buffer) + (self.rows[-1][0] if self.rows else 0)
        self.rows.append((arrivals, self.time, test, train))
        self.buffer = []
        if self.version == self.rounds:
            raise Finished

    def losses(self, jobs):
        return np.array([job.loss for job in jobs])

    def probe(self, clients, power=1):
        """A client's examples are all alike, so every mean of their losses is the same."""
        return np.array([self.loss(client, self.x) for client in clients])
