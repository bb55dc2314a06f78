import json

import numpy as np
import pytest
import timm
import torch
import transformers as hf
import zoo
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from zoo import assert_same

import vitscope
from vitscope import InputError
from vitscope.data.images import SAMPLE, read_image
from vitscope.tracing import families

PHOTOS = [read_image(SAMPLE), read_image(SAMPLE).resize((131, 290))]
TIMM_TINY = "test_vit"


@pytest.mark.parametrize(
    ("name", "processor"),
    [
        ("vit", lambda: hf.ViTImageProcessorPil(size=32)),
        ("deit", lambda: hf.DeiTImageProcessorPil(size={"height": 37, "width": 37}, crop_size=32)),
        ("dinov2", lambda: hf.BitImageProcessorPil(size={"shortest_edge": 37}, crop_size=32)),
        ("clip", lambda: hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)),
        ("siglip", lambda: hf.SiglipImageProcessorPil(size={"height": 32, "width": 32}, do_normalize=False)),
    ],
)
def test_a_folder_has_its_processors_preprocessing(tmp_path, name, processor):
    module = zoo.module(name)
    module.save_pretrained(tmp_path)
    processor().save_pretrained(tmp_path)
    model = vitscope.load(tmp_path, device="cpu")
    assert "checkpoint's own" in str(model.preprocess)
    assert_same(model.predict(zoo.pixels()), vitscope.load(module).predict(zoo.pixels()))
    for photo in PHOTOS:
        assert_same(model.preprocess(photo), processor()(photo, return_tensors="pt").pixel_values[0], 1e-5)


def test_naflex_keeps_the_photos_proportions(tmp_path):
    module, processor = zoo.module("siglip2"), hf.Siglip2ImageProcessorPil(patch_size=8, max_num_patches=24)
    module.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    model = vitscope.load(tmp_path, device="cpu")
    for photo in PHOTOS:
        expected = module.get_image_features(**processor(photo, return_tensors="pt")).pooler_output
        assert_same(model.predict(model.preprocess(photo)[None]), expected)
    assert [e.patches.shape for e in vitscope.explain(model, PHOTOS, 0)] == [(4, 6), (7, 3)]


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_a_fine_tuned_timm_file(tmp_path, suffix):
    module = zoo.shaken(timm.create_model(TIMM_TINY, num_classes=3, img_size=(48, 64)))
    state = {f"module.{key}": value for key, value in module.state_dict().items()}
    file = tmp_path / f"tuned{suffix}"
    save_file(state, file) if suffix == ".safetensors" else torch.save({"epoch": 3, "state_dict": state}, file)
    (tmp_path / "labels.txt").write_text("cat\ndog\nfish\n")
    options = {"weights": file, "labels": tmp_path / "labels.txt", "mean": "0.1,0.2,0.3", "std": 2, "device": "cpu"}
    model = vitscope.load(f"timm/{TIMM_TINY}", image_size="48x64", **options)
    assert model.labels == ["cat", "dog", "fish"]
    assert "mean 0.1 0.2 0.3, std 2 2 2" in str(model.preprocess)
    e = vitscope.explain(model, SAMPLE, "dog")
    assert e.score == pytest.approx(module(model.preprocess(PHOTOS[0])[None])[0, 1].item(), abs=1e-4)
    with pytest.raises(InputError, match=r"pos_embed .* --image-size"):
        vitscope.load(f"timm/{TIMM_TINY}", **options)
    with pytest.raises(InputError, match=r"2 labels .* 3 outputs"):
        vitscope.load(model, labels="a,b")


def test_timm_preprocessing_is_timms():
    module = timm.create_model(TIMM_TINY)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    for photo in PHOTOS:
        assert_same(vitscope.load(module).preprocess(photo), transform(photo), 1e-5)


def test_weights_that_do_not_fit(tmp_path):
    state = timm.create_model(TIMM_TINY).state_dict()
    del state["norm.bias"]
    torch.save(state, tmp_path / "short.pt")
    torch.save(nn.Linear(1, 1), tmp_path / "pickled.pt")
    for file, message in (("short.pt", "lacks norm.bias"), ("pickled.pt", "unsafe"), ("none.pt", "does not exist")):
        with pytest.raises(InputError, match=message):
            vitscope.load(f"timm/{TIMM_TINY}", weights=tmp_path / file)


def test_an_open_clip_file(tmp_path):
    open_clip = pytest.importorskip("open_clip")
    config = zoo.OPEN_CLIP
    (tmp_path / "Tiny-8.json").write_text(json.dumps(config))
    open_clip.add_model_config(tmp_path / "Tiny-8.json")
    module, _, transform = open_clip.create_model_and_transforms("Tiny-8")
    torch.save(module.state_dict(), tmp_path / "clip.pt")
    text = module.eval().encode_text(open_clip.get_tokenizer("Tiny-8")(["a cat"]), normalize=True)
    expected = module.logit_scale.exp() * module.encode_image(transform(PHOTOS[0])[None], normalize=True) @ text.T
    for model in (vitscope.load("open_clip/Tiny-8", weights=tmp_path / "clip.pt", device="cpu"), module):
        assert vitscope.explain(model, SAMPLE, "a cat").score == pytest.approx(expected.item(), abs=1e-3)


def test_a_live_module_is_copied_and_not_converted():
    module = zoo.module("vit")
    assert vitscope.load(module).module is module
    assert vitscope.load(module, dtype="bfloat16").dtype == torch.bfloat16 and module.dtype == torch.float32
    assert "assumed" in str(vitscope.load(module).preprocess)


def test_checkpointing_does_not_change_the_map():
    module = zoo.module("timm-vit")
    plain = vitscope.explain(module, zoo.pixels()[0]).relevance
    module.set_grad_checkpointing(True)
    assert torch.equal(vitscope.explain(module, zoo.pixels()[0]).relevance, plain) and module.grad_checkpointing


def test_models_that_hide_from_the_rules_are_refused():
    flash, quantised, kernel = zoo.module("vit"), zoo.module("vit"), zoo.module("vit")
    flash.config._attn_implementation_internal = "flash_attention_2"
    quantised.is_quantized = True
    swapped = kernel.vit.layers[0].mlp.activation_fn  # transformers names it only where `kernels` is installed
    swapped.kernel_layer_name, swapped.forward = "GeLU", torch.nn.functional.gelu
    for module, message in (
        (flash, "sdpa"),
        (quantised, "quantised"),
        (kernel, "use_kernels"),
        (nn.Conv2d(3, 3, 3), "not a Vision"),
    ):
        with pytest.raises(InputError, match=message):
            vitscope.load(module)


class OwnBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.feed = (
            nn.MultiheadAttention(16, 2, batch_first=True),
            nn.Sequential(nn.Linear(16, 16), nn.GELU()),
        )

    def forward(self, x):
        x = torch.add(x, other=self.mix(x, x, x)[0])
        y = self.feed(x)
        y.add_(x)
        return y


class OwnViT(nn.Module):
    image_size = 32

    def __init__(self):
        super().__init__()
        self.cut, self.token = nn.Conv2d(3, 16, 8, 8), nn.Parameter(torch.ones(1, 1, 16))
        self.stack, self.out = nn.Sequential(OwnBlock(), OwnBlock()), nn.Linear(16, 1)

    def forward(self, x):
        tokens = torch.cat([self.token.expand(len(x), -1, -1), self.cut(x).flatten(2).mT], dim=1)
        return self.out(self.stack(tokens)[:, 0])[:, 0]


def test_a_user_registers_a_family(monkeypatch):
    monkeypatch.setattr(families, "_families", families.families())
    module = zoo.shaken(OwnViT())
    found = vitscope.explain(module, zoo.pixels()[0])

    vitscope.register_family(vitscope.Family("own", OwnViT, blocks="stack", attention="mix"))
    e = vitscope.explain(module, zoo.pixels()[0])
    assert (e.method, e.label, e.probability) == ("measured-reslrp", "output", None)
    assert vitscope.load(module).structure.family.name == "own"
    zoo.assert_same(found.relevance, e.relevance)
    assert e.score == pytest.approx(module(zoo.pixels()).item(), abs=1e-5)
    assert len(vitscope.diagnose(module, list(zoo.pixels())).models[0]["additions"]) == 4

    vitscope.register_family(vitscope.Family("own", OwnViT, "stack", "mix", mlp="feed", projection=("out_proj",)))
    assert vitscope.explain(module, zoo.pixels()[0], method="gated-reslrp").relevance.any()


def test_the_map_lies_on_the_part_of_the_photo_that_was_seen(tiny_folder):
    tiny = vitscope.load(tiny_folder, mean=0)  # black then has no relevance
    photo = np.zeros((200, 400, 3), np.uint8)
    photo[50:70, 230:250] = 255, 0, 0
    e = vitscope.explain(tiny, photo, method="input-x-grad")
    assert e.box == (120, 20, 280, 180) and e.photo.size == (160, 160)
    assert np.array_equal(e.image, tiny.preprocess.view(Image.fromarray(photo)))
    assert e.relevance[5:11, 21:27].abs().sum() > 0.9 * e.relevance.abs().sum()
