"""`build` gives any library's network with its task's head, and `find_preprocess` its preprocessing."""

import json

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers as hf
import zoo
from PIL import Image
from zoo import assert_same

from vitscope import InputError
from vitscope.data.images import SAMPLE, read_image
from vitscope.data.preprocess import Preprocess
from vitscope.loading.metadata import find_labels, find_preprocess
from vitscope.loading.sources import build
from vitscope.models import processors

PHOTOS = [read_image(SAMPLE).resize(size) for size in ((150, 100), (61, 190), (77, 77))]
SQUARE = {"height": 32, "width": 32}
DETECTION = {"shortest_edge": 48, "longest_edge": 100}
VIDEO = zoo.HF | {"num_frames": 2}


def segformer():
    sizes = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 16], "patch_sizes": [7, 3], "strides": [4, 2]}
    config = hf.SegformerConfig(
        num_encoder_blocks=2, num_attention_heads=[1, 2], mlp_ratios=[2, 2], decoder_hidden_size=16, **sizes
    )
    return hf.SegformerForSemanticSegmentation(config)


def detr():
    resnet = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"])
    sizes = {"d_model": 32, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "encoder_layers": 1, "decoder_layers": 1}
    return hf.DetrForObjectDetection(hf.DetrConfig(backbone_config=resnet, num_queries=3, **sizes))


def depth_anything():
    tower = zoo.HF | {"image_size": 28, "patch_size": 14, "out_indices": [2, 3], "reshape_hidden_states": False}
    sizes = {"reassemble_hidden_size": 32, "neck_hidden_sizes": [8, 8], "fusion_hidden_size": 8, "head_hidden_size": 4}
    config = hf.DepthAnythingConfig(backbone_config=hf.Dinov2Config(**tower), reassemble_factors=[2, 1], **sizes)
    return hf.DepthAnythingForDepthEstimation(config)


def mobilevit():
    sizes = {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7, "num_attention_heads": 1}
    return hf.MobileViTForImageClassification(hf.MobileViTConfig(**sizes))


def beit_segmenter():
    config = hf.BeitConfig(**zoo.HF | {"num_hidden_layers": 4}, out_indices=[1, 2, 3, 4], auxiliary_channels=8)
    return hf.BeitForSemanticSegmentation(config)


TASKS = {
    "segformer": (segformer, lambda: hf.SegformerImageProcessor(size=SQUARE)),
    "beit": (beit_segmenter, lambda: hf.BeitImageProcessor(size=SQUARE, do_center_crop=False)),
    "detr": (detr, lambda: hf.DetrImageProcessor(size=DETECTION)),
    "yolos": (
        lambda: hf.YolosForObjectDetection(hf.YolosConfig(**zoo.HF | {"image_size": [32, 48]})),
        lambda: hf.YolosImageProcessor(size=DETECTION),
    ),
    "depth-anything": (
        depth_anything,
        lambda: hf.DPTImageProcessor(size={"height": 56, "width": 56}, keep_aspect_ratio=True, ensure_multiple_of=14),
    ),
    "mobilevit": (mobilevit, lambda: hf.MobileViTImageProcessor(size={"shortest_edge": 72}, crop_size=64)),
    "videomae": (
        lambda: hf.VideoMAEForVideoClassification(hf.VideoMAEConfig(**VIDEO)),
        lambda: hf.VideoMAEImageProcessor(size={"shortest_edge": 32}, crop_size=32),
    ),
    "vivit": (
        lambda: hf.VivitForVideoClassification(hf.VivitConfig(**VIDEO, tubelet_size=[2, 8, 8])),
        lambda: hf.VivitImageProcessor(size={"shortest_edge": 36}, crop_size=32),
    ),
}


def assert_same_weights(built, saved):
    assert type(built) is type(saved)
    torch.testing.assert_close(built.state_dict(), saved.state_dict())


def assert_prepares_as(preprocess, transform):
    for photo in PHOTOS:
        ours, theirs = preprocess(photo), transform(photo)
        assert ours.shape == theirs.shape[-3:]
        assert (ours - theirs).abs().max() <= 2.01 / 255 / min(preprocess.std)  # the filters' rounding
        assert preprocess.view_mask(Image.new("L", photo.size)).size == ours.shape[:0:-1]
        assert np.array_equal(preprocess.restore(ours), preprocess.view(photo))
    assert Preprocess.from_json(json.dumps(vars(preprocess))) == preprocess


def assert_is_the_processors(module, processor):
    preprocess = find_preprocess(module, module)
    assert "the checkpoint's own" in str(preprocess)
    assert_prepares_as(preprocess, lambda photo: processor([photo], return_tensors="pt").pixel_values)


@pytest.mark.parametrize("name", TASKS)
def test_a_checkpoint_keeps_its_task_and_its_processor(tmp_path, name):
    saved, processor = (make() for make in TASKS[name])
    assert "assumed" in str(find_preprocess(saved, saved))
    saved.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    built = build(str(tmp_path))
    assert_same_weights(built, saved)
    assert_is_the_processors(built, processor)


@pytest.mark.parametrize(
    "make",
    [
        lambda: hf.BeitForMaskedImageModeling(hf.BeitConfig(**zoo.HF, vocab_size=8, use_mask_token=True)),
        lambda: hf.ViTForMaskedImageModeling(hf.ViTConfig(**zoo.HF, encoder_stride=8)),
        lambda: hf.ViTMAEForPreTraining(hf.ViTMAEConfig(**zoo.HF, decoder_hidden_size=16, decoder_num_hidden_layers=1)),
    ],
)
def test_a_pretraining_head_is_left_behind(tmp_path, make):
    saved = zoo.shaken(make())
    saved.save_pretrained(tmp_path)
    built, saved.config.mask_ratio = build(str(tmp_path)), 0.0
    assert type(built) is type(saved.base_model)
    assert_same(*(module(zoo.pixels()).last_hidden_state.mean(1) for module in (built, saved.base_model)))


@pytest.fixture
def vit_with(tmp_path):
    def load(processor, **config):
        hf.ViTModel(hf.ViTConfig(**zoo.HF | config)).save_pretrained(tmp_path)
        processor.save_pretrained(tmp_path)
        return build(str(tmp_path))

    return load


@pytest.mark.parametrize(
    "make",
    [
        lambda: hf.ViTImageProcessor(do_resize=False),
        lambda: hf.BitImageProcessor(do_resize=False, crop_size=32),
        lambda: hf.BitImageProcessor(size={"shortest_edge": 32}, do_center_crop=False),
        lambda: hf.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.8),
        lambda: hf.ConvNextImageProcessor(size={"shortest_edge": 384}),
        lambda: hf.PoolFormerImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        lambda: hf.Mask2FormerImageProcessor(size=DETECTION, size_divisor=16),
        lambda: hf.LevitImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        lambda: hf.DetrImageProcessor(size={"max_height": 40, "max_width": 56}),
        lambda: hf.ViTImageProcessor(size=32, do_rescale=False, image_mean=120.0, image_std=60.0),
    ],
)
def test_a_processors_settings_are_followed(vit_with, make):
    assert_is_the_processors(vit_with(make()), make())


def test_a_processor_that_cannot_be_followed_is_not_called_the_checkpoints_own(vit_with):
    module = vit_with(hf.DetrImageProcessor(size=DETECTION, pad_size={"height": 120, "width": 120}))
    assert "tensor differs" in str(find_preprocess(module, module))
    other = processors.checked(Preprocess((32, 32), (32, 32), origin=processors.OWN), hf.ViTImageProcessor(size=32))
    assert other.origin != processors.OWN


def test_a_given_size_is_the_size_for_every_photo(vit_with):
    module = vit_with(hf.DetrImageProcessor(size=DETECTION))
    preprocess = find_preprocess(module, module)
    assert preprocess.follows_photo and not preprocess.overridden((32, 40)).follows_photo
    assert {preprocess.overridden((32, 40))(photo).shape for photo in PHOTOS} == {(3, 32, 40)}


@pytest.mark.parametrize("mean", [(0.3,), (0.1, 0.2, 0.3, 0.4)])
def test_a_mean_for_other_channels_passes_through(vit_with, mean):
    processor = hf.ViTImageProcessor(size=32, image_mean=list(mean), image_std=list(mean))
    overlay = {"mean": mean, "std": mean}
    for module in (
        vit_with(processor, num_channels=len(mean)),
        timm.create_model("test_vit", in_chans=len(mean), pretrained_cfg_overlay=overlay),
    ):
        preprocess = find_preprocess(module, module)
        assert preprocess.mean == pytest.approx(mean) == preprocess.std


@pytest.mark.parametrize("with_processor", [True, False])
def test_a_timm_wrapper_has_its_own_config_and_not_its_architectures(tmp_path, with_processor):
    data = timm.get_pretrained_cfg("test_vit").to_dict() | {"mean": (0.1, 0.2, 0.3), "crop_pct": 0.8}
    config = hf.TimmWrapperConfig.from_dict({"architecture": "test_vit", "num_classes": 3, "pretrained_cfg": data})
    hf.TimmWrapperForImageClassification(config).save_pretrained(tmp_path)
    processor = hf.TimmWrapperImageProcessor(data)
    if with_processor:
        processor.save_pretrained(tmp_path)
    module = build(str(tmp_path))
    assert_is_the_processors(module, processor)
    assert find_preprocess(module, module.timm_model).mean == (0.1, 0.2, 0.3)


@pytest.mark.parametrize(("name", "options"), [("mobilevit_xxs", {}), ("test_vit", {"in_chans": 5})])
def test_any_timm_architecture_takes_a_file(tmp_path, name, options):
    saved = timm.create_model(name, num_classes=3, **options)
    torch.save(saved.state_dict(), tmp_path / "w.pt")
    assert_same_weights(build(f"timm/{name}", tmp_path / "w.pt", (160, 160)), saved)


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_timm_preprocessing_needs_no_patch_embedding(crop_mode):
    module = timm.create_model(
        "mobilevit_xxs", pretrained_cfg_overlay={"crop_mode": crop_mode, "mean": (0.2, 0.4, 0.6)}
    )
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    assert_prepares_as(find_preprocess(module, module), transform)
    wrapper = torch.nn.Sequential(module)
    assert find_preprocess(wrapper, wrapper) == find_preprocess(module, module)


@pytest.mark.parametrize("names", [["fox", "cat"], {"1": "cat", "0": "fox"}, {"cat": 1, "fox": 0}])
def test_timm_label_names(names):
    module = timm.create_model("test_vit", num_classes=2, pretrained_cfg_overlay={"label_names": names})
    assert find_labels(module, 2) == ["fox", "cat"]


@pytest.fixture
def small_torchvision(monkeypatch):
    """Small networks under the real names. It lists the weights that would have been downloaded."""
    models, downloads = torchvision.models, []

    def get_model(name, weights=None, image_size=224, input_size=(224, 224), num_classes=1000):
        downloads.append(weights)
        if name == "swin_t":
            return models.SwinTransformer([4, 4], 8, [1, 1], [1, 2], [7, 7], num_classes=num_classes)
        if name == "maxvit_t":
            return models.MaxVit(input_size, 8, 7, [8], [1], 8, 0.0, num_classes=num_classes)
        side = weights.meta["min_size"][0] if weights else image_size
        return models.VisionTransformer(side, 32, 1, 1, 8, 8, num_classes=num_classes)

    monkeypatch.setattr(models, "get_model", get_model)
    return downloads


@pytest.mark.parametrize("name", ["swin_t", "maxvit_t", "vit_b_16"])
def test_any_torchvision_architecture_takes_a_file(tmp_path, small_torchvision, name):
    saved = torchvision.models.get_model(name, num_classes=3)
    torch.save(saved.state_dict(), tmp_path / "w.pt")
    assert_same_weights(build(f"torchvision/{name}", tmp_path / "w.pt"), saved)


@pytest.mark.parametrize(("name", "tag"), [("vit_b_16", "IMAGENET1K_SWAG_E2E_V1"), ("swin_t", "DEFAULT")])
def test_torchvision_weights_by_name(tmp_path, small_torchvision, name, tag):
    released = torchvision.models.get_model_weights(name)[tag]
    module = build(f"torchvision/{name}/{tag}")
    assert small_torchvision == [released]
    torch.save(module.state_dict(), tmp_path / "w.pt")
    for built in (module, build(f"torchvision/{name}/{tag.lower()}", tmp_path / "w.pt")):
        assert_prepares_as(find_preprocess(built, built), released.transforms())
    with pytest.raises(InputError, match="no release"):
        build(f"torchvision/{name}/best")


@pytest.fixture
def tiny_clip(tmp_path, monkeypatch):
    """The config of an architecture whose tag "quick" has an activation and a preprocessing of its own."""
    open_clip = pytest.importorskip("open_clip")
    config = zoo.OPEN_CLIP
    (tmp_path / "Tagged-8.json").write_text(json.dumps(config))
    open_clip.add_model_config(tmp_path / "Tagged-8.json")
    tag = {"file": str(tmp_path / "w.pt"), "quick_gelu": True, "mean": (0.1, 0.2, 0.3), "resize_mode": "longest"}
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "Tagged-8", {"quick": tag})
    monkeypatch.setattr(open_clip.factory, "download_pretrained", lambda tag, **_: tag["file"])
    saved = zoo.shaken(open_clip.create_model("Tagged-8", force_quick_gelu=True))
    torch.save(saved.state_dict(), tmp_path / "w.pt")
    return config, saved, open_clip.image_transform(32, False, mean=tag["mean"], resize_mode="longest")


@pytest.mark.parametrize("file", [None, "w.pt", "lightning.ckpt"])
def test_an_open_clip_tag_gives_its_activation_and_preprocessing(tmp_path, tiny_clip, file):
    _, saved, transform = tiny_clip
    torch.save({"state_dict": {f"clip.{k}": v for k, v in saved.state_dict().items()}}, tmp_path / "lightning.ckpt")
    built = build("open_clip/Tagged-8/quick", file and tmp_path / file).eval()
    assert_same(built.visual(zoo.pixels()), saved.visual(zoo.pixels()), 1e-6)
    assert_prepares_as(find_preprocess(built, built), transform)
    with pytest.raises(InputError, match="no Tagged-8 tag 'nonsense'"):
        build("open_clip/Tagged-8/nonsense", file and tmp_path / file)


def test_an_open_clip_folder(tmp_path, tiny_clip):
    config, saved, _ = tiny_clip
    (folder := tmp_path / "clip").mkdir()
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    with pytest.raises(InputError, match="could not be loaded"):  # and not a model with random weights
        build(str(folder))
    torch.save(saved.state_dict(), folder / "open_clip_pytorch_model.bin")
    for prefix in ("", "local-dir:", "open_clip/local-dir:"):
        assert_same_weights(build(f"{prefix}{folder}"), saved)
