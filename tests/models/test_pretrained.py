"""Frozen parameters, text, GPT-2, and weights on their way in and out."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import scipy.special
import tokenizers
from flax import linen, nnx
from helpers import (
    assert_close,
    assert_same_bits,
    assert_same_run,
    blobs,
    free_port,
    small_config,
    steps,
)

import afl_sim as afl
from afl_sim.base.records import names_of
from afl_sim.models import hub
from afl_sim.simulation import inspection

pytestmark = pytest.mark.slow


class Adapted(nnx.Module):
    def __init__(self, shape, outputs, rngs):
        self.body = nnx.LoRALinear(4, 9000, lora_rank=1, rngs=rngs)
        self.head = nnx.Linear(9000, outputs, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.tanh(self.body(x)))


class Normed(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train)(linen.Dense(5, name="body")(x))
        return linen.Dense(3, name="head")(x)


@pytest.mark.parametrize(
    ("module", "trainable", "names"),
    [
        (Adapted, [nnx.LoRAParam], ["body/lora/lora_a", "body/lora/lora_b"]),
        (Normed(), "head.kernel, Norm_0/bias", ["BatchNorm_0/bias", "head/kernel"]),
    ],
)
def test_freezing_is_training_with_zero_gradients_elsewhere(
    module, trainable, names, tmp_path, caplog
):
    def masked(gradient, params, local):
        leaves, structure = jax.tree.flatten(gradient)
        kept = [x * (name in names) for name, x in zip(names_of(gradient), leaves, strict=True)]
        return jax.tree.unflatten(structure, kept)

    config = small_config(tmp_path, model__module=module, model__trainable=trainable)
    config.execution.compiled = False  # for the bits of `step`
    frozen = afl.build(config)
    assert not caplog.records
    config.execution.batched, config.execution.parallel_clients = True, 2
    batched = afl.build(config)
    whole = afl.build(
        small_config(tmp_path, model__module=module, model__trainable="*", client__rule=masked)
    )
    (state, rows), (expected, expected_rows) = (sim.run(sim.init(), 2) for sim in (frozen, whole))
    by_name = dict(zip(names_of(expected.params), jax.tree.leaves(expected.params), strict=True))
    assert names_of(state.params) == names
    assert_close(jax.tree.leaves(state.params), [by_name[name] for name in names])
    assert rows[-1]["test_loss"] == pytest.approx(expected_rows[-1]["test_loss"], rel=1e-5)
    assert_same_bits(steps(frozen, frozen.init(), 10).params, state.params)
    assert_close(batched.run(batched.init(), 2)[0].params, state.params)
    x = frozen.data.test["x"]
    assert_close(frozen.predictor(state)(x), whole.predictor(expected)(x), 1e-4)
    accuracy = (frozen.predictor(state).classify(x).astype(int) == frozen.data.test["y"]).mean()
    assert accuracy == pytest.approx(rows[-1]["test_accuracy"])


@pytest.mark.parametrize(
    ("trainable", "message"),
    [
        (["head", "haed"], "'haed', which is in no path"),
        (nnx.LoRAParam, "nothing to train"),
        ([nnx.LoRAParam, "head"], "no mixture"),
    ],
)
def test_a_filter_that_matches_nothing_is_refused(trainable, message, tmp_path):
    with pytest.raises(afl.InputError, match=message):
        afl.build(small_config(tmp_path, model__name="mlp", model__trainable=trainable))


def test_an_evaluation_is_cut_to_fit():
    def sim(width):
        examples = {"x": np.ones(500, np.float32)}
        task = afl.Task(
            lambda key: 1.0, lambda w, batch, key: w * batch["x"][:, None] * jnp.ones(width)
        )
        data, clocks = afl.Data(examples, examples, np.zeros(500, int)), afl.timing.Clocks(1)
        schedule, algorithm = afl.timing.asynchronous(clocks, 1), afl.algorithms.plain(afl.Client())
        return afl.Simulation(task, data, schedule, algorithm)

    assert [inspection.Facts(sim(width)).eval_batch_size for width in (1000, 10**6, 10**8)] == [
        500,
        37,
        1,
    ]


def test_a_run_is_exported_predicts_and_starts_another(tmp_path):
    arrays = blobs()
    table = pd.DataFrame(arrays["x_train"] * 50 + 7).add_prefix("x")
    table["label"] = np.array(["ill", "well", "unsure"])[arrays["y_train"]]
    table.to_csv(path := tmp_path / "table.csv", index=False)
    config = small_config(tmp_path, data__path=path, model__name="mlp", algorithm__name="fedavg")
    run = afl.run_experiment(config, tmp_path / "run")
    run.export(file := tmp_path / "model.safetensors")
    exported = safetensors.numpy.load_file(file)
    assert len(exported) == 6
    assert_same_bits(exported["head/kernel"], run.params["head"]["kernel"])
    predictor = afl.load_run(tmp_path / "run").predictor()
    assert isinstance(predictor.model, afl.models.MLP)
    assert (predictor.classify(table.iloc[:, :4].to_numpy()) == table.label).mean() > 0.9
    with pytest.raises(afl.InputError, match=r"float32 \(2, 4\), and not"):
        predictor(np.ones((2, 3)))
    for config.model.initial, config.model.trainable in ((file, None), (run.path, ["head"])):
        sim = afl.build(config)
        assert sim.evaluate(sim.init())["test_loss"] == pytest.approx(run.summary["test_loss"])
    config.model.name, config.model.trainable = "logreg", None
    with pytest.raises(
        afl.InputError, match=r"model\.initial .* has 'first/bias', which this model"
    ):
        afl.build(config)
    path.unlink()
    assert_same_bits(run.predictor()(np.ones((2, 4))), predictor(np.ones((2, 4))))


def test_trained_parameters_are_refused_beside_other_frozen_ones(tmp_path, caplog):
    config = small_config(tmp_path, model__name="mlp", model__trainable="head", stop__rounds=1)
    (run := afl.run_experiment(config, tmp_path / "run")).export(
        file := tmp_path / "head.safetensors"
    )
    other = small_config(tmp_path, model__name="mlp", model__trainable="head", seed=1)
    with pytest.raises(afl.InputError, match="beside a frozen 'first/kernel'"):
        afl.build(other).predictor(run)
    for other.model.initial in (file, run.path):
        with pytest.raises(afl.InputError, match="beside a frozen 'first/kernel'"):
            afl.build(other)
    arrays, config.model.initial = blobs(), file
    words = {key: np.array(list("abc"))[arrays[key]] for key in ("y_train", "y_test")}
    np.savez(config.data.path, **arrays | words)
    config.model.transfer = True
    afl.build(config)
    assert "lacks" not in caplog.text


def write_texts(path, texts, clients="ab", **columns):
    owners = [clients[i % len(clients)] for i in range(len(texts))]
    pd.DataFrame({"Client": owners, "Text": texts, **columns}).to_csv(path, index=False)
    return path


def test_texts_are_cut_into_padded_pieces(tmp_path):
    texts, split = ["ab,\r\nba", "b", "NA", "aab"], ["train"] * 3 + ["test"]
    path = write_texts(tmp_path / "t.csv", texts, "pqPp", split=split)
    dataset = afl.data.read(path, text_column="text", sequence_length=3)
    assert dataset.vocabulary == list("\n,ANab") and dataset.client_names == ["P", "p"]
    assert dataset.train["x"].tolist() == [[4, 5, 1], [0, 5, 0], [3, 0, 0]]
    assert dataset.train["y"].tolist() == [[5, 1, 0], [5, 4, -100], [2, -100, -100]]
    assert (dataset.clients.tolist(), dataset.test_clients.tolist()) == ([1, 1, 0], [1])
    assert "1 texts were left out" in dataset.notes[0]


def test_an_lstm_learns_a_repeating_text(tmp_path):
    path = write_texts(tmp_path / "t.csv", ["abcabcabc"[: 4 + i % 5] for i in range(20)])
    config = small_config(tmp_path, data__path=path, data__text_column="text")
    with pytest.raises(afl.InputError, match=r"Text needs model\.name=lstm"):
        afl.build(config)
    config.model.name, config.data.sequence_length, config.algorithm.name = "lstm", 4, "fedavg"
    config.client.optimizer, config.client.learning_rate = "adam", 0.003
    config.schedule.mode, config.schedule.sample_size = "sync", 1
    sim = afl.build(config)
    assert sim.run(sim.init(), 40, accuracy=1.0)[1][-1]["test_accuracy"] == 1


WORDS = ["to", "be", "or", "not", "?"]


def write_gpt2(folder, seed=0, width=8, layers=2):
    rng, shapes = (
        np.random.default_rng(seed),
        {"wte": (5, width), "wpe": (6, width), "ln_f": (width,)},
    )
    for block in (f"h.{index}" for index in range(layers)):
        shapes |= {f"{block}.ln_1": (width,), f"{block}.ln_2": (width,)}
        shapes |= {
            f"{block}.attn.c_attn": (width, 3 * width),
            f"{block}.attn.c_proj": (width, width),
        }
        shapes |= {
            f"{block}.mlp.c_fc": (width, 4 * width),
            f"{block}.mlp.c_proj": (4 * width, width),
        }
    arrays = {f"{name}.weight": rng.normal(0, 0.5, shape) for name, shape in shapes.items()}
    arrays |= {f"{n}.bias": rng.normal(0, 0.5, s[-1]) for n, s in shapes.items() if n[0] != "w"}
    folder.mkdir(exist_ok=True)
    saved = {f"transformer.{name}": np.float32(array) for name, array in arrays.items()}
    safetensors.numpy.save_file(saved, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"n_layer": layers, "n_head": 2}))
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"}
    described = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "Whitespace"}}
    tokenizers.Tokenizer.from_str(json.dumps(described)).save(str(folder / "tokenizer.json"))
    return arrays


def plain_gpt2(arrays, ids, adapters=None):
    """For one sequence, from the paper's equations."""

    def norm(x, name):
        scaled = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return scaled * arrays[f"{name}.weight"] + arrays[f"{name}.bias"]

    def dense(x, name):
        return x @ arrays[f"{name}.weight"] + arrays[f"{name}.bias"]

    x = arrays["wte.weight"][ids] + arrays["wpe.weight"][: len(ids)]
    for index in range(2):
        mixed = dense(inputs := norm(x, f"h.{index}.ln_1"), f"h.{index}.attn.c_attn")
        if adapters:
            a, b = (adapters[f"blocks/{index}/lora/lora_{side}"] for side in "ab")
            mixed = mixed + 8 / 2 * inputs @ a @ b
        heads = []
        for q, k, v in zip(*(np.split(part, 2, 1) for part in np.split(mixed, 3, 1)), strict=True):
            scores = np.where(np.tri(len(ids)), q @ k.T / 2, -np.inf)
            heads.append(scipy.special.softmax(scores, axis=1) @ v)
        x = x + dense(np.hstack(heads), f"h.{index}.attn.c_proj")
        h = dense(norm(x, f"h.{index}.ln_2"), f"h.{index}.mlp.c_fc")
        gelu = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
        x = x + dense(gelu, f"h.{index}.mlp.c_proj")
    return norm(x, "ln_f") @ arrays["wte.weight"].T


def test_gpt2_trains_its_adapters_resumes_and_notices_another_base(tmp_path):
    arrays, tested = write_gpt2(folder := tmp_path / "tiny"), [[0, 1, 2, 3, 0], [2, 3]]
    texts = ["to be or not to be"] * 4 + [" ".join(WORDS[i] for i in ids) for ids in tested]
    path = write_texts(tmp_path / "t.csv", texts, split=["train"] * 4 + ["test"] * 2)
    config = small_config(tmp_path, data__path=path, data__text_column="text", model__name="gpt2")
    config.model.pretrained, config.model.lora_rank, config.data.sequence_length = folder, 2, 5

    def expected_loss(adapters):
        """A mean over the five real tokens, and not over the two texts."""
        logs = [
            scipy.special.log_softmax(plain_gpt2(arrays, ids[:-1], adapters), 1) for ids in tested
        ]
        return -np.vstack(logs)[range(5), [1, 2, 3, 0, 3]].mean()

    run = afl.run_experiment(config, tmp_path / "whole")
    run.export(tmp_path / "adapters.safetensors")
    adapters = safetensors.numpy.load_file(tmp_path / "adapters.safetensors")
    assert len(adapters) == 4
    assert run.summary["test_loss"] == pytest.approx(expected_loss(adapters), rel=1e-4)
    assert run.summary["test_loss"] < run.metrics.test_loss[0] < expected_loss(None)
    for config.stop.rounds in (3, 8):
        afl.run_experiment(config, tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")
    write_gpt2(folder, seed=1)
    with pytest.raises(afl.InputError, match="the frozen parameters have changed"):
        afl.run_experiment(config, tmp_path / "cut")


def test_a_model_that_cannot_be_had_gets_a_message(tmp_path, monkeypatch):
    import huggingface_hub.constants

    url = f"http://127.0.0.1:{free_port()}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
    with pytest.raises(afl.InputError, match="If this machine is offline"):
        hub.find("nobody/nothing", "config.json")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(afl.InputError, match="model_type=llama"):
        afl.models.load_gpt2(tmp_path)


@pytest.mark.parametrize(
    ("model", "classes", "normalize", "count"),
    [
        (afl.models.MobileNetV2, 1000, True, 3_504_872),  # as torchvision lists it
        (afl.models.MobileNetV2, 1000, False, 3_504_872 - 34_112),
        (afl.models.ResNet18, 10, False, 11_173_962 - 9600),
        (afl.models.CNN, 10, False, 9 * (3 * 32 + 32 * 64 + 64 * 64) + 1025 * 64 + 650),
    ],
)
def test_networks_have_their_parameters(model, classes, normalize, count):
    def outputs_and_params():
        module = model((32, 32, 3), classes, nnx.Rngs(0), normalize)
        return module(jnp.zeros((2, 32, 32, 3))), nnx.state(module, nnx.Param)

    outputs, params = jax.eval_shape(outputs_and_params)
    assert outputs.shape == (2, classes) and sum(x.size for x in jax.tree.leaves(params)) == count
