"""Each export is opened here with its library alone, and run on other images than those of its own check."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import strangers
import talkers
import timm
import torch
import transformers as hf
import zoo
from helpers import draw_photos
from PIL import Image
from torch import nn
from zoo import assert_same

import vitscope
from vitscope import InputError
from vitscope.exporters import onnx_format, transformers_format
from vitscope.models.headless import without_head
from vitscope.models.heads import linear_head, with_head, with_weights
from vitscope.models.text import ZeroShotHead
from vitscope.probes.head import with_probe
from vitscope.transcoders.cascade import Replacement
from vitscope.transcoders.layer import ACTIVATIONS, Layer

onnxruntime = pytest.importorskip("onnxruntime")
LABELS = ["heron", "kingfisher", "grèbe"]
PIXELS = zoo.pixels(5)
PHOTO = Path(vitscope.__file__).parent / "data/samples/coffee.png"


def export(model, out, format="transformers", overwrite=False):
    return vitscope.export(model, out, format=format, progress=False, overwrite=overwrite)


def probed(model):
    width = without_head(model).predict(zoo.pixels(1, model.preprocess.size)).shape[1]
    return with_probe(model, zoo.shaken(nn.Linear(width, 3)), LABELS)


def repaired(model):
    """With another head, and other weights in its last block."""
    head = linear_head(model)
    name, weight = [entry for entry in model.as_module().named_parameters() if entry[0].endswith("fc2.weight")][2]
    return with_weights(model, head.named(head.weight.flip(1), head.bias + 1) | {name: weight * 2}, "repaired")


def zero_shot(model):
    texts = zoo.pixels(1, (1, model.num_outputs))[0, :, 0]
    return with_head(model, ZeroShotHead(LABELS, texts, 10, -1), LABELS, "sigmoid")


@torch.no_grad()
def run_export(format, path, pixels):
    if format == "transformers":
        return hf.AutoModelForImageClassification.from_pretrained(path)(pixel_values=pixels).logits
    if format == "timm":
        return timm.create_model(f"local-dir:{path}", pretrained=True).eval()(pixels)
    return torch.from_numpy(onnxruntime.InferenceSession(path).run(None, {"pixel_values": pixels.numpy()})[0])


def assert_exports(model, out, format, overwrite=False):
    result, pixels = export(model, out, format, overwrite), zoo.pixels(5, model.preprocess.size)
    assert_same(run_export(format, result.out, pixels), model.predict(pixels), 1e-4)
    assert ("EXIF" in "".join(result.view())) == model.preprocess.is_of_photos
    if format != "onnx":
        again = vitscope.load(out, device="cpu")
        assert_same(again.predict(pixels), model.predict(pixels), 1e-4)
        assert again.labels == model.labels
    return result


@pytest.fixture
def shallow(monkeypatch):
    """Builds a model of the zoo with fewer blocks, since exporting takes time for each. A Swin keeps a shifted one."""
    monkeypatch.setitem(zoo.HF, "num_hidden_layers", 2)
    monkeypatch.setitem(zoo.TIMM, "depth", 2)
    monkeypatch.setitem(zoo.SWIN, "depths", [2, 1])
    monkeypatch.setitem(zoo.TIMM_SWIN, "depths", (2, 1))
    return lambda name, **options: vitscope.load(zoo.shaken(zoo.ZOO[name].build()), **options)


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_repaired_probe_on_dinov2_runs_in_a_plain_pipeline(tmp_path):
    zoo.shaken(hf.Dinov2Model(hf.Dinov2Config(**zoo.HF | {"image_size": 48}))).save_pretrained(tmp_path / "dinov2")
    hf.BitImageProcessor(size={"shortest_edge": 40}, crop_size=32).save_pretrained(tmp_path / "dinov2")
    model = repaired(probed(vitscope.load(tmp_path / "dinov2", device="cpu")))
    result = assert_exports(model, tmp_path / "out", "transformers")
    assert result.architecture == "Dinov2ForImageClassification" and not result.notes
    assert set(result.files) == {"config.json", "model.safetensors", "preprocessor_config.json"}
    assert {path.name for path in (tmp_path / "out").iterdir()} == {*result.files, "export.json"}

    scores = hf.pipeline("image-classification", result.out, device="cpu")(str(PHOTO))
    expected = model.predict(model.preprocess(Image.open(PHOTO).convert("RGB"))[None]).softmax(1)[0]
    assert {entry["label"]: entry["score"] for entry in scores} == pytest.approx(
        dict(zip(LABELS, expected.tolist(), strict=True)), abs=0.01
    )
    assert "shifts by one pixel" in assert_exports(model, tmp_path / "timm", "timm").notes[0]
    assert_exports(model, tmp_path / "model.onnx", "onnx")


ONLY_ONNX = {"dinov3", "siglip2", "timm-eva", "timm-eva-token", "wrapper", "wrapper-mean"}
NOT_TIMM = ONLY_ONNX | {"deit", "beit", "dinov2", "dinov2-swiglu", "siglip-classifier", "swin", "swinv2"}


@pytest.mark.parametrize("name", zoo.ZOO)
def test_a_probe_on_every_family_exports_or_is_told_where_it_can(name, shallow, tmp_path):
    model = probed(shallow(name, resize="squash"))
    before = zoo.state(model.module)
    for format, refused in (("transformers", ONLY_ONNX), ("timm", NOT_TIMM), ("onnx", ())):
        if (name, format) == ("timm-swinv2", "transformers") and not hasattr(
            model.blocks[1], "init_non_persistent_buffers"
        ):  # timm 1.0.30
            with pytest.raises(InputError, match=r"attn_mask\. Use --format timm or onnx\.$"):
                export(model, tmp_path / format, format)
        elif name in refused:
            able = "onnx" if name in ONLY_ONNX else "transformers or onnx"
            with pytest.raises(InputError, match=f"Use --format {able}.$"):
                export(model, tmp_path / format, format)
            assert not (tmp_path / format).exists()
        else:
            assert_exports(model, tmp_path / format, format)
    assert zoo.state(model.module) == before


@pytest.mark.parametrize("name", ["vit", "deit", "dinov2", "swin", "timm-distilled", "timm-swin", "torchvision"])
def test_a_model_keeps_its_own_head(name, shallow, tmp_path):
    assert_exports(shallow(name), tmp_path, "transformers")


@pytest.mark.parametrize("format", ["transformers", "timm"])
def test_a_repaired_classifier_at_another_size(format, tiny_folder, tmp_path):
    assert_exports(repaired(vitscope.load(tiny_folder, image_size=48, device="cpu")), tmp_path, format)


@pytest.mark.parametrize("name", ["dinov3", "clip", "siglip2", "timm-map"])
def test_a_backbone_exports_its_features(name, shallow, tmp_path):
    model = without_head(shallow(name))
    assert export(model, tmp_path).labels is None
    assert_same(vitscope.load(tmp_path, device="cpu").predict(PIXELS), model.predict(PIXELS))


def test_a_named_timm_architecture_goes_back_and_forth(tmp_path):
    module = zoo.shaken(timm.create_model("eva02_tiny_patch14_224", img_size=28, num_classes=3))
    assert assert_exports(vitscope.load(module), tmp_path / "a", "timm").architecture == "eva02_tiny_patch14_224"
    wrapped = hf.AutoModelForImageClassification.from_pretrained(tmp_path / "a")
    assert_exports(vitscope.load(wrapped), tmp_path / "b", "timm")


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.top = zoo.timm_vit(num_classes=0), nn.Sequential(nn.Dropout(0.5), nn.Linear(32, 1))

    def forward(self, x):
        return self.top(self.encoder(x)).squeeze(1)


@pytest.mark.parametrize("format", ["transformers", "onnx"])
def test_a_live_module_in_training_is_exported_and_left_as_it_was(format, tmp_path):
    module = zoo.shaken(Classifier()).train()
    before = zoo.state(module)
    assert_exports(vitscope.load(module), tmp_path, format)
    assert zoo.state(module) == before


def test_a_swapped_multi_label_head_in_half_precision(tmp_path):
    module = zoo.module("vit")
    module.classifier = zoo.shaken(nn.Sequential(nn.Dropout(), nn.Linear(32, 3, bias=False)))
    module.config.problem_type = "multi_label_classification"
    export(module.bfloat16(), tmp_path)
    again = vitscope.load(tmp_path, device="cpu")
    assert again.link == "sigmoid" and module.dtype == torch.bfloat16
    assert_same(again.predict(PIXELS), vitscope.load(module.float()).predict(PIXELS))


def test_a_zero_shot_head_goes_to_onnx_with_its_metadata(tmp_path):
    model = zero_shot(zoo.model("siglip", mean=0.4))
    with pytest.raises(InputError, match=r"zero-shot.*Use --format onnx\.$"):
        export(repaired(model), tmp_path / "out")
    assert_exports(repaired(model), tmp_path / "repaired.onnx", "onnx")
    stored = onnxruntime.InferenceSession(assert_exports(model, tmp_path, "onnx").out).get_modelmeta()
    metadata = stored.custom_metadata_map
    assert json.loads(metadata["labels"]) == LABELS and metadata["link"] == "sigmoid"
    assert json.loads(metadata["preprocessing"])["mean"] == [0.4] * 3
    with pytest.raises(InputError, match="onnx with --resize squash"):
        export(zero_shot(zoo.model("siglip2")), tmp_path / "flexible", "onnx")


def test_an_edit_runs_at_any_batch_size(tiny, tiny_features, tmp_path):
    edited = vitscope.edit(tiny_features, [f"L1#{number}" for number in range(24)], scale={"L0#3": 3})
    assert (edited.predict(PIXELS) - tiny.predict(PIXELS)).abs().max() > 0.05
    assert_exports(edited, tmp_path / "edit.onnx", "onnx")
    for format in ("transformers", "timm"):
        with pytest.raises(InputError, match=r"feature edit.*Use --format onnx\.$"):
            export(repaired(edited), tmp_path / format, format)


@pytest.mark.parametrize(("activation", "tokens"), list(zip(ACTIVATIONS, ("all", "class", "patches"), strict=True)))
def test_a_replacement_runs_at_any_batch_size(activation, tokens, tiny, tmp_path):
    torch.manual_seed(0)
    layers = {}
    for index in range(3):
        shapes = {"encoder": (24, 32), "bias": 24, "decoder_bias": 32}
        shapes |= {f"decoders.{source}": (24, 32) for source in range(index + 1)}
        tensors = {name: torch.randn(shape) / 4 for name, shape in shapes.items()} | {"thresholds": torch.rand(24)}
        layers[index] = Layer(index, tensors, 4, activation)
    model = Replacement.of(tiny, layers, range(1, 3), tokens, "key")
    assert_exports(model, tmp_path / "model.onnx", "onnx")
    with pytest.raises(InputError, match=r"transcoder.*Use --format onnx\.$"):
        export(model, tmp_path / "out")


def test_large_onnx_weights_get_a_file_of_their_own(tiny, tmp_path, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(onnx_format, "MAX_BYTES", 1000)
        assert set(assert_exports(tiny, tmp_path, "onnx").files) == {"model.onnx", "model.onnx.data"}
    export(tiny, tmp_path, "onnx", overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_other_outputs_are_noticed_and_leave_the_earlier_export_intact(tmp_path):
    module = zoo.module("vit")
    export(module, tmp_path / "earlier")
    before = contents(tmp_path)
    module.vit.layers[1].mlp.register_forward_hook(lambda *call: call[2] * 2)
    for name in ("earlier", "new"):
        with pytest.raises(InputError, match=r"outputs are off.*Use --format onnx\.$"):
            export(module, tmp_path / name)
    assert contents(tmp_path) == before
    assert_exports(vitscope.load(module), tmp_path / "model.onnx", "onnx")


def test_a_fixed_batch_size_is_noticed(tmp_path):
    module = zoo.module("wrapper")
    module.top.register_forward_hook(lambda *call: call[2].view(len(call[2]), zoo.CLASSES))
    with pytest.raises(InputError, match="running the export failed"):
        export(module, tmp_path / "model.onnx", "onnx")
    assert not contents(tmp_path)


def test_other_pixels_are_noticed(tiny, tmp_path, monkeypatch):
    bilinear = hf.BitImageProcessor(size={"shortest_edge": 40}, crop_size=32, resample=2)
    monkeypatch.setattr(transformers_format, "_processor", lambda *_: bilinear)
    with pytest.raises(InputError, match="preprocessing is off"):
        export(tiny, tmp_path)


def test_only_an_unchanged_export_is_replaced(tiny, tmp_path):
    export(tiny, tmp_path)
    (tmp_path / "README.md").write_text("mine")
    assert_exports(probed(tiny), tmp_path, "timm", overwrite=True)
    assert {path.name for path in tmp_path.iterdir()} == {
        "README.md",
        "config.json",
        "model.safetensors",
        "export.json",
    }
    for name, cause in (("preprocessor_config.json", "not from an export"), ("model.safetensors", "has changed")):
        (tmp_path / name).write_text("mine")
        before = contents(tmp_path)
        with pytest.raises(InputError, match=cause):
            export(tiny, tmp_path)
        assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "words"),
    [({"files": ["config.json"]}, "altered"), ({"files": {}}, "altered"), ({"format_version": 99}, "Upgrade")],
)
def test_a_folder_with_an_invalid_export_json_is_not_replaced(tiny, tmp_path, change, words):
    (tmp_path / "export.json").write_text(json.dumps({"format_version": 1, "files": {"config.json": "0"}} | change))
    before = contents(tmp_path)
    with pytest.raises(InputError, match=words):
        export(tiny, tmp_path)
    assert contents(tmp_path) == before


def test_the_source_and_unrelated_files_are_never_replaced(tiny, tiny_folder, tmp_path):
    export(tiny, tmp_path / "export")
    vitscope.fit_probe(tmp_path / "export", draw_photos(tmp_path), tmp_path / "probe", progress=False)
    shutil.copytree(tiny_folder, tmp_path / "other")
    (tmp_path / "mine.onnx").write_text("mine")
    before = contents(tmp_path)
    for model in (tmp_path / "export", tmp_path / "probe", hf.AutoModel.from_pretrained(tmp_path / "export")):
        with pytest.raises(InputError, match="is loaded from"):
            export(model, tmp_path / "export")
    for out, format in (("other", "transformers"), ("photos", "timm"), ("mine.onnx", "onnx")):
        with pytest.raises(InputError, match="not from an export"):
            export(tiny, tmp_path / out, format)
    assert contents(tmp_path) == before


def test_the_command(run, tiny_folder, monkeypatch):
    code, out, _ = run("export", tiny_folder, "--format", "timm", "--out", "a", "--labels", "a,b,c,d,e", "--json")
    assert code == 0 and json.loads(out)["batch_sizes"] == [1, 3]
    assert eval(json.loads(out)["load_with"]).pretrained_cfg["label_names"] == list("abcde")
    assert "ViTForImageClassification, 5 labels" in run("export", tiny_folder)[1]
    monkeypatch.setitem(sys.modules, "onnx", None)
    for flags, words in (
        ("--format onxx", "Did you mean 'onnx'"),
        ("--out model.onnx", "Add --format onnx"),
        ("--format onnx", "'onnx' extra"),
        ("--resample torch-nearest", "Use --format onnx"),
    ):
        code, _, err = run("export", tiny_folder, *flags.split())
        assert code == 2 and words in err and err.count("\n") == 1


def test_a_vision_language_model_is_refused(tmp_path):
    with pytest.raises(InputError, match="save_pretrained"):
        export(talkers.model("llava"), tmp_path)


def test_preprocessing_that_was_not_checked_is_not_reported_as_exact(tmp_path):
    bands = timm.create_model("test_vit", img_size=32, in_chans=4, depth=1, num_classes=2)
    result = vitscope.export(
        vitscope.load(bands, image_size=32), tmp_path / "bands.onnx", format="onnx", progress=False
    )
    assert result.pixel_error is None and "preprocessing was not checked" in " ".join(result.view())


@pytest.mark.parametrize("steps", [{"levels": (0, 4095)}, {"mean": (2000,) * 3, "origin": "assumed, with your mean"}])
def test_a_model_of_sixteen_bit_files_exports_only_with_its_scale(steps, tiny, tmp_path):
    model = tiny.derive(preprocess=replace(tiny.preprocess, **steps))
    for format in ("transformers", "timm"):
        with pytest.raises(InputError, match=r"not 8-bit.*Use --format onnx\.$"):
            export(model, tmp_path / format, format)
    session = onnxruntime.InferenceSession(assert_exports(model, tmp_path, "onnx").out)
    stored = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    assert (stored["levels"], stored["in_file_units"]) == (([0, 4095], False) if "levels" in steps else (None, True))


@pytest.mark.parametrize("format", ["transformers", "timm", "onnx"])
def test_every_export_says_that_it_does_not_scale_deeper_images(format, tiny, tmp_path):
    result = export(tiny, tmp_path, format)
    assert "more than 8 bits" in result.scale and result.scale in result.view()
    assert b"more than 8 bits" in (tmp_path / ("model.onnx" if format == "onnx" else "export.json")).read_bytes()


def test_a_transpose_written_as_mt_goes_to_onnx(tmp_path, monkeypatch):
    monkeypatch.setitem(strangers.SPELLINGS, "mT", lambda q, k, v: (q @ k.mT * 8**-0.5).softmax(-1) @ v)
    assert_exports(vitscope.load(strangers.research("mT", strangers.vit(depth=2)), image_size=32), tmp_path, "onnx")


def test_antialiased_position_embeddings_go_to_onnx(tmp_path):
    module = strangers.vit(depth=2, img_size=48, dynamic_img_size=True)
    assert_exports(vitscope.load(module, image_size=32), tmp_path, "onnx")
