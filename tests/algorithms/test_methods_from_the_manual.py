"""Two methods that are not bundled, written with only what the manual describes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import afl_sim as afl


def fedrod(client, head="head"):
    """Chen and Chao 2022. `head` names the model's last layer, which is an `nnx.Linear`."""

    def loss(params, own, local):
        classes = len(own["bias"])
        shares = local.mean(lambda seen: jax.nn.one_hot(seen.y, classes), params)
        counts = jnp.maximum(shares * local.size, 1e-12)
        return local.batch.loss_of(local.batch.outputs + jnp.log(counts))

    def update_state(params, own, local):
        seen = local.forward(params)

        def personal_loss(own):
            logits = seen.outputs + seen.features @ own["kernel"] + own["bias"]
            return jnp.average(seen.loss_of(logits), weights=seen.weights)

        return optax.tree.add_scale(own, -local.learning_rate, jax.grad(personal_loss)(own))

    client = client.wrap(
        "fedrod",
        init_state=lambda params: optax.tree.zeros_like(params[head]),
        loss=loss,
        update_state=update_state,
        personal=lambda params, own: {**params, head: optax.tree.add(params[head], own)},
        cost=4 / 3,
    )
    return afl.algorithms.fedavg(client)


def pisces(client):
    """Jiang et al. 2022: `fedavg` whose clients report their root mean square loss."""

    def send(params, state, local):
        return jnp.sqrt(local.mean(lambda seen: seen.loss**2, params))

    return afl.algorithms.fedavg(client.wrap("pisces", send=send))


def pisces_policy(concurrency, bound, beta=0.5, window=5):
    def policy(server):
        reported, stalenesses, last_commit = {}, {}, 0.0

        def utility(client):
            if client not in reported:
                return np.inf
            staleness = np.mean(stalenesses[client][-window:])
            return server.sizes[client] * reported[client] / (staleness + 1) ** beta

        while True:
            idle = sorted(server.draw(server.num_clients), key=lambda c: (-utility(c), c))
            for client in idle[: concurrency - len(server.running)]:
                server.start(client)
            slowest = max((server.mean_latencies[j.client] for j in server.running), default=0)
            due = max(server.time, last_commit + slowest / bound)
            job = yield server.wait(due if server.buffered else None, online=True)
            if job and server.take(job):
                stalenesses.setdefault(job.client, []).append(server.version - job.start_version)
                reported[job.client] = float((yield server.messages([job]))[0])
            if server.buffered and (server.time >= due or server.buffered == server.buffer_size):
                server.commit()
                last_commit = server.time

    return policy


class Net(nnx.Module):
    def __init__(self, rngs):
        self.body = nnx.Linear(2, 4, rngs=rngs)
        self.head = nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(jnp.tanh(self.body(x)))


def softmax(logits):
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


@pytest.mark.slow
def test_fedrod_matches_numpy():
    x = np.random.default_rng(0).normal(size=(10, 2)).astype(np.float32)
    y, owners = np.array([0, 0, 0, 1, 0, 1, 1, 2, 2, 2]), np.repeat([0, 1], [4, 6])
    examples, rate = {"x": x, "y": y}, 0.5
    sim = afl.Simulation(
        afl.flax_task(Net(nnx.Rngs(0)), (2,)),
        afl.Data(train=examples, test=examples, clients=owners, test_clients=owners),
        afl.timing.synchronous(afl.timing.Clocks(2), 2),
        fedrod(afl.Client(steps=2, batch_size=None, learning_rate=rate)),
    )
    start = sim.init()
    state, rows = sim.run(start, rounds=2)

    def shared(params):
        return [np.array(params[a][b]) for a in ("body", "head") for b in ("kernel", "bias")]

    model, heads = shared(start.params), [[np.zeros((4, 3)), np.zeros(3)] for _ in range(2)]
    for _ in range(2):
        total = [0.0] * 4
        for i, own in enumerate(heads):
            inputs, labels, z = x[owners == i], np.eye(3)[y[owners == i]], model
            for _ in range(2):
                h = np.tanh(inputs @ z[0] + z[1])
                logits = h @ z[2] + z[3]
                balanced = softmax(logits) * labels.sum(0)
                error = (balanced / balanced.sum(1, keepdims=True) - labels) / len(h)
                own_error = (softmax(logits + h @ own[0] + own[1]) - labels) / len(h)
                own[:] = own[0] - rate * h.T @ own_error, own[1] - rate * own_error.sum(0)
                back = error @ z[2].T * (1 - h**2)
                gradient = inputs.T @ back, back.sum(0), h.T @ error, error.sum(0)
                z = [w - rate * g for w, g in zip(z, gradient, strict=True)]
            total = [t + len(inputs) / len(x) * w for t, w in zip(total, z, strict=True)]
        model = total

    for got, expected in zip(shared(state.params), model, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)
    h = np.tanh(x @ model[0] + model[1])
    personal = np.array([row @ heads[i][0] + heads[i][1] for row, i in zip(h, owners, strict=True)])
    chances = softmax(h @ model[2] + model[3] + personal)[np.arange(len(y)), y]
    assert rows[-1]["test_loss"] == pytest.approx(-np.log(chances).mean(), abs=1e-5)


def test_pisces_matches_numpy():
    sizes, latencies = np.array([2, 3, 4, 2]), np.array([1.03, 1.71, 2.93, 0.67])
    owners, y = np.repeat(np.arange(4), sizes), np.random.default_rng(1).normal(size=11)
    y += np.array([2.0, -1.0, 0.5, -2.0])[owners]
    examples = {"x": np.ones((11, 1)), "y": y}
    clocks = afl.timing.Clocks(4, mean_latencies=latencies, latency=afl.timing.latency.constant())
    sim = afl.Simulation(
        afl.Task(lambda key: jnp.zeros(()), lambda w, batch, key: (w - batch["y"]) ** 2),
        afl.Data(train=examples, test=examples, clients=owners),
        afl.timing.custom(clocks, pisces_policy(2, bound=2, beta=1), buffer_size=100),
        pisces(afl.Client(steps=1, batch_size=None, learning_rate=0.25)),
    )
    state, rows = sim.run(sim.init(), rounds=15)

    w, now, commits, buffer, running = 0.0, 0.0, [0.0], [], {}
    utility, stalenesses = np.full(4, np.inf), [[] for _ in sizes]
    while len(commits) <= 15:
        while len(running) < 2:
            i = max((i for i in range(4) if i not in running), key=utility.__getitem__)
            running[i] = now + latencies[i], w, len(commits)
        i, due = min(running, key=running.get), commits[-1] + latencies[list(running)].max() / 2
        if buffer and due < running[i][0]:
            now = max(now, due)
        else:
            now, start, version = running.pop(i)
            delta = (y[owners == i].mean() - start) / 2
            stalenesses[i].append(len(commits) - version)
            loss = np.sqrt(np.mean((start + delta - y[owners == i]) ** 4))
            utility[i] = sizes[i] * loss / (np.mean(stalenesses[i][-5:]) + 1)
            buffer.append((delta, sizes[i]))
        if now >= due:
            deltas, weights = zip(*buffer, strict=True)
            w, buffer = w + np.average(deltas, weights=weights), []
            commits.append(now)

    np.testing.assert_allclose([row["time"] for row in rows[-15:]], commits[1:], atol=1e-6)
    assert float(state.params) == pytest.approx(w, abs=1e-5)
