"""A trained model works outside its run, on raw inputs and in the labels' units."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, assert_close, small_config
from PIL import Image
from safetensors.numpy import load_file

import afl_sim as afl

torch = pytest.importorskip("torch", reason="needs the extra `torch`")
pytestmark = pytest.mark.slow

from torch import nn  # noqa: E402

MLP = "nn.Sequential(nn.Linear({}, 8), nn.ReLU(), nn.Linear(8, {}))"
CNN = "nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(64, 2))"


def trained(tmp_path, path, module, **settings):
    torch.manual_seed(0)
    config = small_config(tmp_path, data__path=path, model__module=eval(module), **settings)
    config.data.partition, config.stop.rounds, config.client.batch_size = "iid", 30, 16
    return config, afl.run_experiment(config, tmp_path / "run")


def outside(tmp_path, run, module, program):
    """With the script for colleagues, in a process that cannot import afl_sim."""
    run.export(tmp_path / "model.safetensors")
    recipe = (ROOT / "scripts/exported.py").read_text()
    start = "import sys; sys.modules['afl_sim'] = None; from torch import nn"
    program = f"{start}\n{recipe}\nmodel = Exported('model.safetensors', {module})\n{program}"
    ended = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert not ended.returncode, ended.stderr
    return float(ended.stdout)


def patients(count=400):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"Weight": rng.normal(80, 15, count), "Age": rng.normal(5e4, 9e3, count)})
    table["Ward"], table["Smokes"] = (
        rng.choice(["East", "west"], count),
        rng.choice(["yes", "No"], count),
    )
    table["Seen"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=count), "D")
    risk = (table.Weight - 80) / 15 + (table.Ward == "East") - (table.Smokes == "No")
    table.loc[::9, ["Age", "Ward"]] = None
    return table.assign(split=np.where(np.arange(count) % 4, "train", "test")), risk


def test_a_table_model_has_its_accuracy_on_raw_rows(tmp_path):
    table, risk = patients()
    table.assign(label=np.where(risk > 0, "ill", "well")).to_csv(
        path := tmp_path / "t.csv", index=False
    )
    config, run = trained(
        tmp_path, path, MLP.format(10, 2), data__missing="mean", client__learning_rate=0.2
    )
    assert (accuracy := run.metrics.test_accuracy.iloc[-1]) > 0.85
    program = """
rows = pd.read_csv("t.csv").query("split == 'test'")
print((np.array(model.class_names)[model(model.encode(rows)).argmax(1)] == rows.label).mean())
assert np.array_equal(model.encode(rows[:1]), model.encode(rows)[:1]) and rows[:1].Age.isna().all()
"""
    assert outside(tmp_path, run, MLP.format(10, 2), program) == pytest.approx(accuracy)
    rows = pd.read_csv(path).query("split == 'test'")
    found = np.array(run.class_names)[run.torch_module(config)(rows).argmax(1)]
    assert (found == rows.label).mean() == pytest.approx(accuracy)
    stored = json.loads((run.path / "inputs.json").read_bytes())["scaling"]
    assert stored["deviation"][-1] == pytest.approx(
        table.query("split == 'train'").Weight.std(ddof=0)
    )


def test_a_logistic_regression_needs_no_module(tmp_path):
    table, risk = patients()
    table.assign(label=risk > 0).to_csv(path := tmp_path / "t.csv", index=False)
    config = small_config(tmp_path, data__path=path, data__missing="mean", data__partition="iid")
    run = afl.run_experiment(config, tmp_path / "run")
    program = "print(np.diff(model(model.encode(pd.read_csv('t.csv')))).mean())"
    odds = run.predict(path).iloc[:, 1:].to_numpy(float)
    expected = np.diff(np.log(odds)).mean()
    assert outside(tmp_path, run, None, program) == pytest.approx(expected, rel=1e-3)


def test_a_regression_answers_in_its_units_and_a_tensor_names_its_columns(tmp_path):
    table, _ = patients()
    table = table[["Weight", "Age", "split"]].fillna(5e4).assign(label=500 + 3 * table.Weight)
    table.to_csv(path := tmp_path / "t.csv", index=False)
    config, run = trained(tmp_path, path, MLP.format(2, 1), model__loss=nn.MSELoss())
    assert (error := run.metrics.test_mae.iloc[-1]) < 10
    program = """
rows = pd.read_csv("t.csv").query("split == 'test'")
print(abs(model(model.encode(rows))[:, 0] - rows.label).mean())
"""
    assert outside(tmp_path, run, MLP.format(2, 1), program) == pytest.approx(error, 1e-3)
    rows = table.query("split == 'test'")
    x = torch.tensor(rows[["Weight", "Age"]].to_numpy("f"))
    found = run.torch_module(config, columns=["Weight", "Age"])(x).detach().numpy()[:, 0]
    assert abs(found - rows.label).mean() == pytest.approx(error, 1e-3)
    with pytest.raises(afl.InputError, match="which column is which"):
        run.torch_module(config)(x)
    bare = run.torch_module(config, scaled=False)
    assert type(bare) is nn.Sequential and abs(bare(torch.zeros(1, 2))) < 1


def test_an_image_model_has_its_accuracy_on_raw_images(tmp_path):
    rng = np.random.default_rng(0)
    for i in range(200):
        (folder := tmp_path / "photos" / ["train", "test"][i > 119] / "ab"[i % 2]).mkdir(
            0o700, True, True
        )
        pixels = rng.normal([200, 60 + 5 * (i % 2), 120], [9, 20, 30], (9, 12, 3)).clip(0, 255)
        Image.fromarray(pixels.astype("uint8")).save(folder / f"{i}.png")
    config, run = trained(tmp_path, tmp_path / "photos", CNN, data__image_size=6)
    assert 0.6 < (accuracy := run.metrics.test_accuracy.iloc[-1]) < 1
    program = """
import pathlib
files = sorted(pathlib.Path("photos/test").glob("*/*"))
found = np.array(model.class_names)[model([model.pixels(file) for file in files]).argmax(1)]
print((found == [file.parent.name for file in files]).mean())
"""
    assert outside(tmp_path, run, CNN, program) == pytest.approx(accuracy)
    test, module = afl.build(config).data.test, run.torch_module(config)
    for x in (torch.tensor(test["x"]), torch.tensor(test["x"]).permute(0, 3, 1, 2)):
        assert (module(x).argmax(1).numpy() == test["y"]).mean() == pytest.approx(accuracy)
    with pytest.raises(afl.InputError, match="bytes from 0 to 255"):
        module(x / 255)


def test_the_recipe_takes_channels_and_one_axis_of_outputs_but_no_other_names(tmp_path):
    x = np.random.default_rng(0).normal(9, 3, (90, 2, 5)).astype("f")
    y = x[:, 0].sum(1)
    np.savez(
        path := tmp_path / "own.npz", x_train=x[30:], y_train=y[30:], x_test=x[:30], y_test=y[:30]
    )
    module = "nn.Sequential(nn.Conv1d(2, 1, 5), nn.Flatten(0))"
    _, run = trained(tmp_path, path, module, data__channel_axis=1, model__loss="mse")
    program = """
arrays = np.load("own.npz")
print(abs(model(arrays["x_test"].swapaxes(1, 2)) - arrays["y_test"]).mean())
"""
    error = run.metrics.test_mae.iloc[-1]
    assert outside(tmp_path, run, module, program) == pytest.approx(error, abs=1e-4)
    with pytest.raises(AssertionError, match="Missing key"):
        outside(tmp_path, run, f"nn.Sequential({module})", program)


@pytest.mark.parametrize("name", ["local", "fedper"])
def test_a_model_that_clients_keep_is_exported_for_one(name, tmp_path):
    config = small_config(tmp_path, algorithm__name=name, model__module=eval(MLP.format(4, 3)))
    run, path = afl.run_experiment(config, tmp_path / "run"), tmp_path / "m.safetensors"
    with pytest.raises(afl.InputError, match="Name a client"):
        run.export(path)
    run.export(path, config, client=2)
    personal = run.torch_module(config, client=2, scaled=False).state_dict()
    assert_close(load_file(path), {key: array.numpy() for key, array in personal.items()})
    assert not np.allclose(personal["2.weight"], run.params["2.weight"])
    for other in ("m.pt", "m.ONNX"):
        with pytest.raises(afl.InputError, match=r"export writes \.safetensors"):
            run.export(tmp_path / other, config, client=2)
        assert not (tmp_path / other).exists()
