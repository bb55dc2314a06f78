"""Checkpoints as training leaves them, a model in the user's own file, and heads with several labels."""

import json
import shutil
from collections import defaultdict

import numpy as np
import pytest
import timm
import torch
import transformers as hf
import zoo
from PIL import Image
from safetensors.torch import load_file
from zoo import assert_same

import vitscope
from vitscope import InputError
from vitscope.loading.sources.model_args import read_model_args

X = zoo.pixels()


def vit(seed=0, **options):
    return zoo.shaken(timm.create_model("test_vit", **{"num_classes": 3, "img_size": 32} | options), seed)


def under(prefix, state):
    state = state.state_dict() if isinstance(state, torch.nn.Module) else state
    return {prefix + key: value for key, value in state.items()}


@pytest.fixture
def load_file_of(tmp_path):
    def load(stored, model="timm/test_vit", **options):
        torch.save(stored, tmp_path / "last.ckpt")
        return vitscope.load(model, weights=tmp_path / "last.ckpt", image_size=32, device="cpu", **options)

    return load


class TrainingConfig:
    """A run's own class. Unpickling it would leave a mark."""

    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return shutil.copy, (__file__, str(self.mark))


def test_a_lightning_checkpoint_with_a_loss_weight(load_file_of, tmp_path):
    checkpoint = {
        "state_dict": under("model._orig_mod.", vit()) | {"loss.weight": torch.ones(3)},
        "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}},
        "hyper_parameters": {"settings": TrainingConfig(tmp_path / "ran"), "seen": defaultdict(list, a=[np.ones(2)])},
    }
    with pytest.warns(UserWarning, match=r"Using state_dict.model of .*, and leaving out state_dict.loss\.$"):
        assert_same(load_file_of(checkpoint).predict(X), vit()(X), 1e-5)
    assert not (tmp_path / "ran").exists()


def test_a_dino_checkpoint_gives_its_teacher_or_the_part_that_is_named(load_file_of):
    student, teacher = vit(1, num_classes=0), vit(2, num_classes=0)
    checkpoint = {
        "student": under("module.backbone.", student) | {"module.head.mlp.0.weight": torch.ones(4, 64)},
        "teacher": under("backbone.", teacher) | {"head.mlp.0.weight": torch.ones(4, 64)},
        "dino_loss": {"center": torch.ones(1, 4)},
    }
    with pytest.warns(UserWarning, match="leaving out student, teacher.head, dino_loss. --weights-key"):
        assert_same(load_file_of(checkpoint).predict(X), teacher(X), 1e-5)
    with pytest.warns(UserWarning, match="Using student.module.backbone"):
        assert_same(load_file_of(checkpoint, weights_key="student").predict(X), student(X), 1e-5)
    with pytest.raises(InputError, match=r"one of student\.module\.backbone, teacher\.backbone"):
        load_file_of(checkpoint, weights_key="pupil")


@pytest.mark.filterwarnings("ignore:Using")
@pytest.mark.parametrize(
    ("used", "other"),
    [
        ("model", "model_ema"),
        ("state_dict", "state_dict_ema"),
        ("model", "teacher"),
        ("encoder_q", "encoder_k"),
        ("online", "shadow"),
    ],
)
def test_of_two_copies_the_trained_one_is_used(load_file_of, used, other):
    checkpoint = {other: vit(2).state_dict(), used: vit(1).state_dict()}
    assert_same(load_file_of(checkpoint).predict(X), vit(1)(X), 1e-5)
    assert_same(load_file_of(checkpoint, weights_key=other).predict(X), vit(2)(X), 1e-5)


def test_two_models_of_equal_standing_are_not_guessed_between(load_file_of):
    with pytest.raises(InputError, match=r"left, right\. Choose one with --weights-key"):
        load_file_of(under("left.", vit(1)) | under("right.", vit(2)))


def test_a_decoder_is_left_out_and_a_further_part_of_the_encoder_is_refused(load_file_of):
    encoder = vit(num_classes=0)
    decoder = under("decoder_blocks.", encoder.blocks) | {"mask_token": torch.ones(1, 1, 8)}
    with pytest.warns(UserWarning, match="leaving out model.decoder_blocks, model.mask_token"):
        assert_same(load_file_of({"model": encoder.state_dict() | decoder}).predict(X), encoder(X), 1e-5)
    with pytest.raises(InputError, match=r"blocks\.6\..* is left over"):
        load_file_of({"model": vit(depth=7).state_dict()})
    with pytest.raises(InputError, match=r"head\.1\.weight is left over .* FILE\.py"):
        load_file_of(encoder.state_dict() | {"head.1.weight": torch.ones(2, 64)})


def test_dinov2s_own_layout(load_file_of):
    options = {"reg_tokens": 2, "no_embed_class": True}
    expected = vit(num_classes=0, **options)
    state = {key.replace("blocks.", "blocks.0."): value for key, value in expected.state_dict().items()}
    state["pos_embed"] = torch.cat([torch.zeros(1, 1, 64), state["pos_embed"]], 1)
    state |= {"register_tokens": state.pop("reg_token"), "mask_token": torch.ones(1, 64)}
    loaded = load_file_of({"teacher": under("backbone.", state)}, model_args=options)
    assert_same(loaded.predict(X), expected(X), 1e-5)


@pytest.mark.parametrize("older_names", [False, True])
@pytest.mark.parametrize("kind", [hf.ViTForImageClassification, hf.ViTModel])
def test_a_lightning_checkpoint_of_a_transformers_model(load_file_of, tmp_path, kind, older_names):
    hf.ViTModel(hf.ViTConfig(**zoo.HF)).save_pretrained(tmp_path / "base")
    hf.ViTImageProcessor(size=32, image_mean=0.25).save_pretrained(tmp_path / "base")
    tuned = zoo.shaken(kind(hf.ViTConfig(**zoo.HF | {"num_labels": 3})))
    tuned.save_pretrained(tmp_path / "tuned")
    state = load_file(tmp_path / "tuned/model.safetensors") if older_names else tuned.state_dict()
    loaded = load_file_of({"state_dict": under("net.", state)}, tmp_path / "base")
    assert type(loaded.module) is kind and loaded.preprocess.mean == (0.25,) * 3
    assert_same(loaded.predict(X), vitscope.load(tuned).predict(X), 1e-5)
    short = {key: value for key, value in state.items() if "cls_token" not in key}
    with pytest.raises(InputError, match=r"lacks .*cls_token"):
        load_file_of(short, tmp_path / "base")


def test_the_architectures_options_are_stored_with_a_probe(run, photos, tmp_path):
    trained = vit(global_pool="avg", fc_norm=False)
    torch.save({"model": trained.state_dict()}, tmp_path / "w.pt")
    flags = "--model", "timm/test_vit", "--weights", "w.pt", "--image-size", 32
    assert run("probe", photos, *flags, "--model-args", "global_pool=avg,fc_norm=false", "--out", "probe")[0] == 0
    assert_same(vitscope.load("probe", device="cpu").probed.predict(X), trained(X), 1e-5)
    for args, message in (("colour=red", "colour"), ("avg", "NAME=VALUE"), ("checkpoint_path=w.pt", "not an option")):
        code, _, error = run("methods", *flags, "--model-args", args)
        assert code == 2 and message in error


def test_options_as_the_command_line_spells_them():
    expected = {"pool": "avg", "norm": False, "depths": [2, 2], "rate": 0.1, "none": ""}
    assert read_model_args("pool=avg, norm=False,depths=(2,2) rate=0.1,none=") == expected
    assert read_model_args(json.dumps(expected)) == expected


def test_a_transformers_config_takes_its_own_options_only(tiny_folder, tiny):
    changed = vitscope.load(tiny_folder, model_args={"hidden_act": "relu"}, device="cpu")
    assert changed.module.config.hidden_act == "relu" and not torch.allclose(changed.predict(X), tiny.predict(X))
    with pytest.raises(InputError, match="no option 'trust_remote_code'"):
        vitscope.load(tiny_folder, model_args={"trust_remote_code": True})
    with pytest.raises(InputError, match="built already"):
        vitscope.load(tiny.module, model_args={"hidden_act": "relu"})


SCRIPT = """
from pathlib import Path
import timm
from neighbour_of_net import SIZE

Path(__file__).with_name("ran").touch()
print("building")

def build(classes=3):
    return timm.create_model("test_vit", num_classes=classes, img_size=SIZE)

def broken():
    return 1 / 0

def forgetful():
    build()
"""


@pytest.fixture
def script(tmp_path):
    (folder := tmp_path / "code").mkdir()
    (folder / "net.py").write_text(SCRIPT)
    (folder / "neighbour_of_net.py").write_text("SIZE = 32")
    torch.save(vit(num_classes=4).state_dict(), tmp_path / "w.pt")
    return folder / "net.py"


def test_a_function_builds_the_model_and_a_folder_runs_it_only_when_it_is_named(run, script, photos):
    flags = "--model", "code/net.py:build", "--model-args", "classes=4", "--weights", "w.pt"
    code, printed, _ = run("probe", photos, *flags, "--out", "probe", "--json")
    assert code == 0 and json.loads(printed)["labels"] == ["goldfish", "teapot"]
    features = "features", "train", photos, "--features", 16, "--k", 2, "--steps", 2, "--layers", 0, "--out", "features"
    assert run(*features, "--model", "probe", "--base-model", "code/net.py:build")[0] == 0
    (ran := script.with_name("ran")).unlink()
    for opening in (("--model", "probe"), ("--features", "features", "--target", "L0#1")):
        code, _, error = run("explain", photos / "teapot/0.png", *opening)
        assert code == 2 and f"--base-model {script}:build" in error and not ran.exists()
    opened = vitscope.load("probe", base_model=f"{script}:build", device="cpu")
    assert_same(opened.probed.predict(X), vit(num_classes=4)(X), 1e-5)


def test_a_folder_cannot_name_code_in_any_other_place(script, tiny, photos, tmp_path):
    vitscope.fit_probe(tiny, photos, tmp_path / "probe", progress=False)
    index = json.loads((tmp_path / "probe/probe.json").read_text())
    index["model"]["arguments"]["base_model"] = f"{script}:build"
    (tmp_path / "probe/probe.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match="only when you name it"):
        vitscope.load(tmp_path / "probe")
    assert not script.with_name("ran").exists()


@pytest.mark.parametrize(
    ("ending", "message"),
    [(":bild", "Did you mean 'build'"), (":broken", "line 13: ZeroDivision"), (":forgetful", "None"), ("", "which")],
)
def test_a_function_that_gives_no_model(script, ending, message):
    with pytest.raises(InputError, match=message):
        vitscope.load(f"{script}{ending}")


def test_a_sigmoid_head(run, photos, tmp_path):
    torch.save(vit().state_dict(), tmp_path / "w.pt")
    flags = "--model", "timm/test_vit", "--weights", "w.pt", "--image-size", 32, "--target", 1, "--json"
    code, printed, _ = run("explain", photos / "teapot/0.png", *flags, "--sigmoid")
    model = vitscope.load("timm/test_vit", weights="w.pt", image_size=32, sigmoid=True, device="cpu")
    e = vitscope.explain(model, photos / "teapot/0.png", 1)
    assert e.probability == pytest.approx(torch.tensor(e.score).sigmoid().item(), abs=1e-5)
    assert code == 0 and f'"probability": {e.probability:.3f}'[:-1] in printed
    assert vitscope.load(**model.provenance.arguments).link == "sigmoid"
    vitscope.export(model, "exported", format="timm")
    assert vitscope.load("exported").link == "sigmoid"
    with pytest.raises(InputError, match="Leave out --sigmoid"):
        vitscope.load(vit(num_classes=0), sigmoid=True)


def test_a_multi_label_probe(run, tiny_folder, tmp_path):
    generator, rows, truth = np.random.default_rng(0), ["image,label"], [[n % 2, n // 2 % 2] for n in range(24)]
    for number, (blue, red) in enumerate(truth):
        colours = generator.integers(0, 40, (40, 40, 3), dtype=np.uint8) + np.uint8([200 * red, 0, 200 * blue])
        Image.fromarray(colours).save(tmp_path / f"{number}.png")
        rows.append(f"{number}.png,{';'.join(['red'] * red + ['blue'] * blue)}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    code, printed, _ = run("probe", "labels.csv", "--model", tiny_folder, "--multi-label", "--out", "probe")
    assert code == 0 and "100.0% on a held-out fifth" in printed
    model = vitscope.load("probe", device="cpu")
    pixels = torch.stack([model.preprocess(Image.open(tmp_path / f"{number}.png")) for number in range(4)])
    assert model.labels == ["blue", "red"]
    assert (model.probabilities(model.predict(pixels)) - torch.tensor(truth[:4])).abs().max() < 0.2


def test_siglips_tokenizer_is_installed_with_vitscope(tmp_path):
    import sentencepiece

    with open(tmp_path / "spiece.model", "wb") as file:
        text = iter(["a cat on a mat", "a dog in the fog"])
        options = {"vocab_size": 20, "hard_vocab_limit": False, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=text, model_writer=file, **options)
    module, tokenizer = zoo.module("siglip"), hf.SiglipTokenizer(str(tmp_path / "spiece.model"))
    for part in (module, tokenizer):
        part.save_pretrained(tmp_path / "siglip")
    tokens = tokenizer(["a cat"], padding="max_length", max_length=12, return_tensors="pt").input_ids
    e = vitscope.explain(vitscope.load(tmp_path / "siglip", device="cpu"), X[0], "a cat")
    assert e.score == pytest.approx(module(input_ids=tokens, pixel_values=X).logits_per_image.item(), abs=1e-4)
