"""Tiny random models of `transformers`, trained here and scored again in PyTorch."""

import json
import runpy

import numpy as np
import pandas as pd
import pytest
import tokenizers
from helpers import ROOT

import afl_sim as afl

transformers = pytest.importorskip("transformers", reason="needs the extra `torch`")
WORDS = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "good", "bad", "day", "very", "yes", "no"]
SMALL = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
MODELS = {
    "bert": (SMALL, "[CLS] $A [SEP]"),
    "llama": (SMALL | {"num_key_value_heads": 1, "tie_word_embeddings": True}, "[CLS] $A"),
    "gpt2": ({"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 32}, "$A"),
}


def source(kind, folder):
    settings, template = MODELS[kind]
    settings = settings | {"vocab_size": len(WORDS), "eos_token_id": 2, "initializer_range": 0.3}
    make = transformers.AutoModel if kind == "bert" else transformers.AutoModelForCausalLM
    make.from_config(transformers.AutoConfig.for_model(kind, **settings)).save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "[UNK]")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        template, special_tokens=[("[CLS]", 1), ("[SEP]", 2)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


def table(path):
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS[4:8], rng.integers(1, 7))) for _ in range(60)]
    answers = ["yes" if "good" in text else "no no" for text in texts]
    pd.DataFrame({"text": texts, "answer": answers}).to_csv(path, index=False)
    return path


def trained(config, tmp_path):
    config.num_clients, config.plots, config.stop.rounds, config.eval_every = 4, False, 3, 3
    config.client.steps, config.client.batch_size, config.client.learning_rate = 2, 4, 0.01
    config.client.optimizer, config.algorithm.name = "adam", "fedbuff"
    sim, run = afl.build(config), afl.run_experiment(config, tmp_path / "run")
    in_pytorch = runpy.run_path(ROOT / "scripts/maintenance/check_pretrained.py")["loss_in_pytorch"]
    (tmp_path / "exported").mkdir()
    loss = run.metrics.test_loss.iloc[-1]
    assert in_pytorch(run, sim.data.test, tmp_path / "exported") == pytest.approx(loss, 1e-4)
    assert abs(sim.evaluate(sim.init())["test_loss"] - loss) > 1e-3 * loss
    return sim, run


@pytest.mark.slow
def test_an_encoder_classifies_texts_and_peft_loads_its_adapters(tmp_path):
    config = afl.Config()
    config.data.path, config.data.text_column = table(tmp_path / "t.csv"), "text"
    config.data.label_column, config.data.sequence_length = "answer", 6
    config.model.name, config.model.lora_rank = "transformers", 2
    config.model.pretrained = source("bert", tmp_path / "bert")
    sim, run = trained(config, tmp_path)
    for row in sim.data.test["x"].tolist():
        real = [own for own in row if own >= 0]
        assert (real[0], real[-1]) == (1, 2) and min(real[1:-1]) >= 4
    assert set(run.predict(pd.DataFrame({"text": ["good", "bad day"]})).prediction) <= {
        "yes",
        "no no",
    }


@pytest.mark.parametrize(("name", "kind"), [("transformers", "llama"), ("gpt2", "gpt2")])
@pytest.mark.slow
def test_a_decoder_learns_responses_and_peft_loads_its_adapters(name, kind, tmp_path):
    config = afl.Config()
    config.data.path = table(tmp_path / "t.csv")
    config.data.prompt_column, config.data.text_column = "text", "answer"
    config.model.name, config.model.lora_rank = name, 2
    config.model.pretrained = source(kind, tmp_path / kind)
    sim, _ = trained(config, tmp_path)
    assert {tuple(row[row >= 0]) for row in sim.data.train["y"]} == {(8, 2), (9, 9, 2)}
    assert (sim.data.train["x"][:, 0] == 1).all() == (kind == "llama")


@pytest.mark.slow
def test_an_image_model_gets_a_new_head(tmp_path):
    settings = transformers.ViTConfig(image_size=8, patch_size=4, initializer_range=0.3, **SMALL)
    transformers.ViTForImageClassification(settings).save_pretrained(tmp_path / "vit")
    figures = {"size": 8, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
    (tmp_path / "vit/preprocessor_config.json").write_text(json.dumps(figures))
    x, y = (
        np.random.default_rng(0).integers(256, size=(40, 8, 8, 3), dtype="uint8"),
        np.arange(40) % 3,
    )
    np.savez(tmp_path / "x.npz", x_train=x[9:], y_train=y[9:], x_test=x[:9], y_test=y[:9])
    config = afl.Config()
    config.data.path, config.model.trainable = tmp_path / "x.npz", ["classifier"]
    config.model.name, config.model.pretrained = "transformers", str(tmp_path / "vit")
    _, run = trained(config, tmp_path)
    assert run.torch_module().config.id2label == {0: "0", 1: "1", 2: "2"}


def test_a_long_prompt_loses_its_start_and_only_responses_count(tmp_path):
    rows = "Q;A;split\nabcdefgh;XY;train\nab;UVWXYZ;train\n\nab;;train\n;XY;test\n"
    (tmp_path / "t.csv").write_text(rows)
    found = afl.data.read(tmp_path / "t.csv", prompt_column="q", text_column="a", sequence_length=5)

    def spelt(array):
        return ["".join(found.vocabulary[own] if own >= 0 else "-" for own in row) for row in array]

    assert spelt(found.train["x"]) == ["efghX", "abUVW"]
    assert spelt(found.train["y"]) == ["---XY", "-UVWX"]
    assert spelt(found.test["y"]) == ["Y----"]
