"""Against the PyTorch AFL-Sim (commit ea68424), run with N times our learning rate.

Client i holds SIZES[i] copies of one example, so that the sampling of batches cannot matter.
"""

import numpy as np
import pytest
from helpers import rows, succeeds, write_arrivals
from scipy.special import softmax

SIZES = [2, 3, 5, 6]
X = [[2.04, -2.56, 0.42], [-0.57, -0.45, -0.22], [-2.02, -0.23, -0.87], [3.32, 0.23, -0.35]]
Y = [0, 1, 2, 0]
X_TEST = [
    [-0.28, -0.67, -1.06],
    [-0.39, 0.48, -0.24],
    [0.96, -0.2, 0.02],
    [1.55, 0.55, -0.51],
    [-0.18, 0.54, 1.94],
    [-0.27, -0.24, 1.0],
]
Y_TEST = [0, 1, 2, 0, 1, 2]
ARRIVALS = [2, 0, 3, 3, 1, 3, 1, 3, 3, 1, 3, 3, 3, 3, 2, 3, 3, 0]
TEST_LOSS = {
    "async/plain": [1.076663, 1.060014, 1.064521, 1.071673, 1.103704, 1.114164],
    "async/area": [1.076663, 1.083875, 1.085963, 1.090338, 1.09132, 1.091555],
    "async/mifa": [1.076663, 1.092701, 1.125689, 1.167527, 1.215598, 1.268531],
    # With every client in every round, the three rules are one computation.
    "sync/plain": [1.077024, 1.08338, 1.095623, 1.109013, 1.122437, 1.135633],
}
SAMPLES = [[2, 0], [3, 1], [0, 3], [3, 2], [1, 2], [0, 1]]


def losses_of_command(folder, rule, mode, size, arrivals):
    client = np.repeat(np.arange(4), SIZES)
    x, y = np.array(X)[client], np.array(Y)[client]
    np.savez(folder / "d.npz", x_train=x, y_train=y, x_test=X_TEST, y_test=Y_TEST, client=client)
    settings = {
        "data.path": folder / "d.npz",
        "data.partition": "natural",
        "data.standardize": False,
        "client.steps": 3,
        "client.learning_rate": 0.2,
        "client.weight_decay": 0.01,
        "algorithm.name": rule,
        "schedule.mode": mode,
        "schedule.buffer_size": size,
        "schedule.sample_size": size,
        "schedule.arrivals": arrivals and write_arrivals(folder / "arrivals.csv", arrivals),
        "stop.rounds": 6,
        "plots": False,
    }
    succeeds(f"--workdir={folder}/run", *(f"--config.{k}={v}" for k, v in settings.items()))
    return [row["test_loss"] for row in rows(folder / "run")]


@pytest.mark.parametrize("case", TEST_LOSS)
def test_losses_match(case, tmp_path):
    mode, rule = case.split("/")
    schedule = (3, ARRIVALS) if mode == "async" else (4, None)
    losses = losses_of_command(tmp_path, rule, mode, *schedule)
    np.testing.assert_allclose(losses, TEST_LOSS[case], rtol=0, atol=1e-5)


def sync_losses_in_numpy(rule, samples):
    """The protocol's equations in float64. The last column of a model is its bias."""
    x, x_test = (np.c_[rows, np.ones(len(rows))] for rows in (X, X_TEST))
    model, memory, losses = np.zeros((3, 4)), np.zeros((4, 3, 4)), []
    for sample in samples:
        memory *= rule != "plain"
        for i in sample:
            z = model
            for _ in range(3):
                error = softmax(z @ x[i]) - np.eye(3)[Y[i]]
                z = z - 0.2 * 4 * SIZES[i] / sum(SIZES) * (np.outer(error, x[i]) + 0.01 * z)
            memory[i] = z if rule == "area" else z - model
        model = memory.mean(axis=0) + model * (rule != "area")
        losses.append(-np.log(softmax(x_test @ model.T, axis=1)[range(6), Y_TEST]).mean())
    return np.array(losses)


@pytest.mark.parametrize(
    ("rule", "other"), [("plain", "area"), ("area", "mifa"), ("mifa", "plain")]
)
def test_sync_rounds_of_some_clients_tell_the_rules_apart(rule, other, tmp_path):
    with_everyone = sync_losses_in_numpy(rule, [range(4)] * 6)
    np.testing.assert_allclose(with_everyone, TEST_LOSS["sync/plain"], rtol=0, atol=1e-5)
    expected = sync_losses_in_numpy(rule, SAMPLES)
    assert np.abs(expected - sync_losses_in_numpy(other, SAMPLES)).max() > 1e-2
    losses = losses_of_command(tmp_path, rule, "sync", 2, np.ravel(SAMPLES).tolist())
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-5)
