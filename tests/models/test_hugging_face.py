"""Tiny random models of `transformers`, trained here and scored again in PyTorch."""

import json
import runpy

import numpy as np
import pandas as pd
import pytest
import tokenizers
from helpers import ROOT, small_config
from PIL import Image

import afl_sim as afl

transformers = pytest.importorskip("transformers", reason="needs the extra `torch`")
WORDS = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "good", "bad", "day", "very", "yes", "no"]
SMALL = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
PAIR = "[CLS] $A [SEP]"
ENCODER = SMALL | {"pad_token_id": 0, "max_position_embeddings": 12}
SIDES = {
    f"{side}coder_{k}": v
    for side in ("en", "de")
    for k, v in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 8)]
}
MODELS = {
    "bert": (ENCODER, PAIR),
    "roberta": (ENCODER, PAIR),
    "electra": (ENCODER | {"embedding_size": 8}, PAIR),
    "xlnet": (
        {"d_model": 8, "n_layer": 1, "n_head": 2, "d_inner": 8, "pad_token_id": 0},
        "$A [SEP] [CLS]",
    ),
    "bart": (SIDES | {"d_model": 8, "pad_token_id": 0, "init_std": 0.3}, PAIR),
    "t5": (
        {
            "d_model": 8,
            "d_kv": 4,
            "d_ff": 8,
            "num_layers": 1,
            "num_heads": 2,
            "decoder_start_token_id": 0,
        },
        "$A [SEP]",
    ),
    "llama": (SMALL | {"num_key_value_heads": 1, "tie_word_embeddings": True}, "[CLS] $A"),
    "mixtral": (SMALL | {"num_key_value_heads": 1, "num_local_experts": 3}, "[CLS] $A"),
    "gpt2": ({"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 32}, "$A"),
}


@pytest.fixture(autouse=True)
def the_same_random_models():
    pytest.importorskip("torch").manual_seed(0)


def source(kind, folder, make=None, **more):
    settings, template = MODELS[kind]
    settings = settings | {"vocab_size": len(WORDS), "eos_token_id": 2, "initializer_range": 0.3}
    is_decoder = kind in ("llama", "mixtral", "gpt2")
    make = make or (transformers.AutoModelForCausalLM if is_decoder else transformers.AutoModel)
    make.from_config(transformers.AutoConfig.for_model(kind, **settings, **more)).save_pretrained(
        folder
    )
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "[UNK]")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        template, special_tokens=[("[CLS]", 1), ("[SEP]", 2)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    options = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "[SEP]"}
    options |= {"padding_side": "left"} if kind == "xlnet" else {}
    options |= {} if is_decoder else {"pad_token": "[PAD]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    return str(folder)


def on_texts(tmp_path, pretrained, **settings):
    config = small_config(tmp_path, data__path=table(tmp_path / "t.csv"), data__text_column="text")
    config.data.label_column, config.data.partition = "answer", "iid"
    config.model.name, config.model.pretrained = "transformers", pretrained
    for name, value in settings.items():
        setattr(config.model, name, value)
    return config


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
    in_pytorch = runpy.run_path(f"{ROOT}/scripts/maintenance/check_pretrained.py")[
        "loss_in_pytorch"
    ]
    (tmp_path / "exported").mkdir()
    loss = run.metrics.test_loss.iloc[-1]
    assert in_pytorch(run, sim.data.test, tmp_path / "exported") == pytest.approx(loss, 1e-4)
    assert abs(sim.evaluate(sim.init())["test_loss"] - loss) > 1e-3 * loss
    return sim, run


@pytest.mark.parametrize("kind", ["roberta", "electra", "gpt2", "xlnet", "bart", "t5"])
@pytest.mark.slow
@pytest.mark.long
def test_other_classifiers_give_our_loss_through_peft_and_their_tokenizer(kind, tmp_path):
    trained(on_texts(tmp_path, source(kind, tmp_path / kind), lora_rank=2), tmp_path)


@pytest.mark.slow
def test_a_head_goes_by_its_classes_names_or_is_new_for_each_seed(tmp_path):
    def heads(names, seed=0):
        make, folder = transformers.AutoModelForSequenceClassification, tmp_path / names[0]
        if not folder.exists():
            source("bert", folder, make, id2label=dict(enumerate(names)))
        config = on_texts(tmp_path, str(folder), trainable=["classifier"])
        config.seed, theirs = seed, make.from_pretrained(folder).classifier.weight.detach().numpy()
        return afl.build(config).init().params["model.classifier.weight"], theirs

    ours, theirs = heads(["YES", "no no"])
    np.testing.assert_array_equal(ours, theirs[::-1])
    ours, theirs = heads(["dog", "cat"])
    assert not np.isin(ours, theirs).any() and not np.isin(ours, heads(["dog", "cat"], 1)[0]).any()


@pytest.mark.slow
def test_texts_that_a_model_cannot_take_are_refused(tmp_path):
    config = on_texts(tmp_path, source("bert", tmp_path / "bert"))
    config.data.label_column, config.data.sequence_length = None, 6
    with pytest.raises(afl.InputError, match="sees the tokens that it is to predict"):
        afl.build(config)
    config = on_texts(tmp_path, source("roberta", tmp_path / "roberta"))
    rows = pd.read_csv(config.data.path).assign(split=["train"] * 50 + ["test"] * 10)
    rows.loc[55, "text"], config.data.sequence_length = "good " * 10, 12
    rows.to_csv(config.data.path, index=False)
    with pytest.raises(afl.InputError, match=r"position_embeddings.* has 12 rows|out of bounds"):
        afl.build(config)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("MobileViT", {"size": {"shortest_edge": 12}, "crop_size": {"height": 8, "width": 8}}),
        (
            "EfficientNet",
            {"size": {"height": 9, "width": 9}, "crop_size": {"height": 5, "width": 5}},
        ),
        ("ViT", {"size": {"height": 8, "width": 6}, "rescale_factor": 0.1}),
    ],
)
@pytest.mark.slow
@pytest.mark.long_cases("MobileViT-settings0", "EfficientNet-settings1")
def test_a_model_gets_the_pixels_that_its_processor_gives(kind, settings, tmp_path):
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes)).eval()
    model.save_pretrained(folder := tmp_path / "model")
    options = settings | {"image_processor_type": f"{kind}ImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(options))
    images = np.random.default_rng(0).integers(256, size=(6, 20, 30, 3), dtype="uint8")
    for i, place in enumerate(["test/0", "test/1", *["train/0", "train/1"] * 2]):
        (tmp_path / "photos" / place).mkdir(parents=True, exist_ok=True)
        Image.fromarray(images[i]).save(tmp_path / "photos" / place / f"{i}.png")
    config = small_config(tmp_path, data__path=tmp_path / "photos", data__partition="iid")
    config.model.name, config.model.pretrained = "transformers", folder
    config.num_clients, config.schedule.buffer_size = 2, 2
    sim = afl.build(config)
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    pixels = processor(list(map(Image.fromarray, images[:2])), return_tensors="pt")
    found = sim.predictor(sim.init())(sim.data.test["x"])
    np.testing.assert_allclose(found, model(**pixels).logits.detach(), 1e-4, 1e-5)


@pytest.mark.slow
def test_an_encoder_classifies_texts_and_peft_loads_its_adapters(tmp_path):
    config = afl.Config()
    config.data.path, config.data.text_column = table(tmp_path / "t.csv"), "text"
    config.data.label_column, config.data.sequence_length = "answer", 6
    config.model.name, config.model.lora_rank = "transformers", 2
    config.model.pretrained = source("bert", tmp_path / "bert")
    sim, run = trained(config, tmp_path)
    for row in sim.data.test["x"].tolist():
        real = [token for token in row if token >= 0]
        assert (real[0], real[-1]) == (1, 2) and min(real[1:-1]) >= 4
    assert set(run.predict(pd.DataFrame({"text": ["good", "bad day"]})).prediction) <= {
        "yes",
        "no no",
    }


@pytest.mark.parametrize(
    ("name", "kind"), [("transformers", "llama"), ("transformers", "mixtral"), ("gpt2", "gpt2")]
)
@pytest.mark.slow
@pytest.mark.long_cases("transformers-mixtral", "gpt2-gpt2")
def test_a_decoder_learns_responses_and_peft_loads_its_adapters(name, kind, tmp_path):
    config = afl.Config()
    config.data.path = table(tmp_path / "t.csv")
    config.data.prompt_column, config.data.text_column = "text", "answer"
    config.model.name, config.model.lora_rank = name, 2
    config.model.pretrained = source(kind, tmp_path / kind)
    sim, _ = trained(config, tmp_path)
    assert {tuple(row[row >= 0]) for row in sim.data.train["y"]} == {(8, 2), (9, 9, 2)}
    assert (sim.data.train["x"][:, 0] == 1).all() == (kind != "gpt2")


@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.slow
@pytest.mark.long_cases("None")
def test_an_image_model_gets_a_new_head(rank, tmp_path):
    settings = transformers.ViTConfig(image_size=8, patch_size=4, initializer_range=0.3, **SMALL)
    settings.id2label = dict(enumerate("abc" if rank else "ab"))
    transformers.ViTForImageClassification(settings).save_pretrained(tmp_path / "vit")
    figures = {"size": 8, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
    (tmp_path / "vit/preprocessor_config.json").write_text(json.dumps(figures))
    x, y = (
        np.random.default_rng(0).integers(256, size=(40, 8, 8, 3), dtype="uint8"),
        np.arange(40) % 3,
    )
    np.savez(tmp_path / "x.npz", x_train=x[9:], y_train=y[9:], x_test=x[:9], y_test=y[:9])
    config = afl.Config()
    config.data.path, config.model.lora_rank = tmp_path / "x.npz", rank
    config.model.trainable = None if rank else ["classifier"]
    config.model.name, config.model.pretrained = "transformers", str(tmp_path / "vit")
    _, run = trained(config, tmp_path)
    assert any("classifier" in name and "lora" not in name for name in run.params)
    assert run.torch_module().config.id2label == {0: "0", 1: "1", 2: "2"}


def test_a_long_prompt_loses_its_start_and_only_responses_count(tmp_path):
    rows = "Q;A;split\nabcdefgh;XY;train\nab;UVWXYZ;train\n\nab;;train\n;XY;test\n"
    (tmp_path / "t.csv").write_text(rows)
    found = afl.data.read(tmp_path / "t.csv", prompt_column="q", text_column="a", sequence_length=5)

    def spelt(array):
        return ["".join(found.vocabulary[i] if i >= 0 else "-" for i in row) for row in array]

    assert spelt(found.train["x"]) == ["efghX", "abUVW"]
    assert spelt(found.train["y"]) == ["---XY", "-UVWX"]
    assert spelt(found.test["y"]) == ["Y----"]
