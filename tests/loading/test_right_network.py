"""What is loaded and explained is the user's own network, or else a refusal says what decides."""

import copy
import json

import peft
import pytest
import timm
import torch
import transformers as hf
import zoo
from torch import nn
from torch.overrides import TorchFunctionMode
from zoo import assert_same

import vitscope
from vitscope import InputError
from vitscope.attribution.base import Request
from vitscope.attribution.measured import MeasuredResLRP
from vitscope.models.heads import linear_head
from vitscope.targets.resolving import Target, Targets

X = zoo.pixels(2)
pytestmark = pytest.mark.filterwarnings("ignore:Using", "error::vitscope.errors.MissingRuleWarning")


class Around(nn.Module):
    def __init__(self, forward, inner=None):
        super().__init__()
        self.inner, self.run = inner or zoo.module("timm-vit"), forward

    def forward(self, x):
        return self.run(self.inner, x)


def vit(seed=0, classes=3):
    return zoo.shaken(timm.create_model("test_vit", num_classes=classes, img_size=32, depth=1), seed)


def under(prefix, module):
    return {f"{prefix}.{key}": value for key, value in module.state_dict().items()}


@pytest.fixture
def load_file_of(tmp_path):
    def load(stored, **options):
        torch.save(stored, tmp_path / "w.pt")
        options |= {"image_size": 32, "device": "cpu", "model_args": {"depth": 1}}
        return vitscope.load("timm/test_vit", weights=tmp_path / "w.pt", **options)

    return load


@pytest.mark.parametrize(
    ("classes", "name", "part"),
    [
        (1000, "classifier", nn.Linear(1000, 2)),
        (1000, "predictor", nn.Linear(1000, 2)),
        (1000, "decoder", nn.Conv2d(64, 2, 1)),
        (0, "fc", nn.Linear(64, 2)),
        (16, "predictor", nn.Linear(16, 2)),
        (3, "stem", nn.Conv2d(3, 3, 1)),
    ],
)
def test_a_layer_beside_the_backbone_is_not_dropped_unasked(load_file_of, classes, name, part):
    backbone = vit(classes=classes)
    flat = under("backbone", backbone) | under(name, part)
    for stored in ({"state_dict": flat}, {"backbone": backbone.state_dict(), name: part.state_dict()}):
        with pytest.raises(InputError, match=rf"{name}.*FILE\.py:FUNCTION.*--weights-key \S*backbone"):
            load_file_of(stored)
        assert_same(load_file_of(stored, weights_key="backbone").predict(X), backbone(X))


@pytest.mark.parametrize("name", ["temperature", "mean", "prompts"])
def test_a_wrappers_own_tensor_is_not_dropped_unasked(load_file_of, name):
    with pytest.raises(InputError, match=name):
        load_file_of(under("model", vit()) | {name: torch.ones(3)})


def test_choosing_a_copy_does_not_drop_its_head(load_file_of):
    stored = {"student": under("backbone", vit()) | under("fc", nn.Linear(3, 2)), "teacher": under("backbone", vit(1))}
    with pytest.raises(InputError, match=r"student\.fc.*--weights-key student\.backbone"):
        load_file_of(stored, weights_key="student")
    assert_same(load_file_of(stored, weights_key="teacher").predict(X), vit(1)(X))


def test_what_only_training_uses_needs_no_flag(load_file_of):
    state = under("model", vit()) | under("teacher", nn.Linear(4, 4)) | under("projector", nn.Linear(64, 8))
    state |= {"loss_fn.weight": torch.ones(3), "queue": torch.ones(8, 4), "seen": torch.ones(3, dtype=torch.long)}
    assert_same(load_file_of({"state_dict": state, "confusion": torch.ones(3, 3)}).predict(X), vit()(X))


@pytest.mark.parametrize("name", ["ce.weight", "focal.alpha", "weights", "train_acc.tp", "f1.fn", "confmat.confmat"])
def test_the_buffer_of_a_loss_or_a_metric_needs_no_flag(load_file_of, name):
    state = under("model", vit()) | {name: torch.ones((3, 3) if "confmat" in name else 3)}
    assert_same(load_file_of({"state_dict": state}).predict(X), vit()(X))


@pytest.mark.parametrize(("name", "part"), [("last", nn.LayerNorm(3)), ("scale", nn.RMSNorm(3))])
def test_a_layer_with_a_weight_for_each_class_is_not_dropped_unasked(load_file_of, name, part):
    flat = under("model", vit()) | under(name, part)
    for stored in (flat, {"model": vit().state_dict(), name: part.state_dict()}):
        with pytest.raises(InputError, match=name):
            load_file_of(stored)


def test_dino_as_lightly_stores_it(load_file_of):
    head = nn.ModuleDict({"layers": nn.Sequential(nn.Linear(64, 8)), "last_layer": nn.Linear(8, 8)})
    state = under("student_backbone", vit(1, 0)) | under("teacher_backbone", vit(2, 0))
    state |= under("student_head", head) | under("teacher_head", head)
    assert_same(load_file_of({"state_dict": state}).predict(X), vit(2, 0)(X))


def test_a_teacher_is_not_preferred_without_dinos_heads(load_file_of):
    stored = under("teacher", vit(1)) | under("student", vit(2))
    with pytest.raises(InputError, match=r"teacher, student.*--weights-key"):
        load_file_of(stored)
    assert_same(load_file_of(stored, weights_key="student").predict(X), vit(2)(X))
    wrapped = under("teacher.backbone", vit(1)) | under("backbone", vit(2))
    assert_same(load_file_of(wrapped, weights_key="backbone").predict(X), vit(2)(X))


@pytest.mark.parametrize("other", ["best_model", "best_state_dict", "finetuned", "student"])
def test_a_copy_that_may_be_the_result_is_not_passed_over(load_file_of, other):
    stored = {"model": vit(1).state_dict(), other: vit(2).state_dict()}
    with pytest.raises(InputError, match=rf"model, {other}\. Choose one with --weights-key") as refusal:
        load_file_of(stored)
    assert refusal.value.key == "model"  # a stored folder that names no key was made from this one
    assert_same(load_file_of(stored, weights_key=other).predict(X), vit(2)(X))
    assert_same(load_file_of(stored | {other: vit(1).state_dict()}).predict(X), vit(1)(X))


def test_a_head_inside_the_network_is_not_taken_for_pretraining(load_file_of):
    backbone = vit(classes=1000)
    stored = backbone.state_dict() | under("predictor", nn.Linear(1000, 2))
    with pytest.raises(InputError, match=r"holds predictor .*--weights-key top\.$"):
        load_file_of(stored)
    assert_same(load_file_of(stored, weights_key="top").predict(X), backbone(X))
    assert_same(load_file_of(backbone.state_dict() | {"mask_token": torch.ones(1, 64)}).predict(X), backbone(X))


def test_a_single_temperature_is_not_dropped_unasked(load_file_of):
    temperature = {"temperature": torch.tensor(1.5), "best_loss": torch.tensor(0.1)}
    for stored in (under("model", vit()), {"model": vit().state_dict()}):
        with pytest.raises(InputError, match="holds temperature beside"):
            load_file_of(stored | temperature)
    assert_same(load_file_of(under("model", vit(classes=0)) | temperature).predict(X), vit(classes=0)(X))


def test_a_jepa_checkpoint_gives_its_target_encoder(load_file_of):
    stored = under("encoder", vit(1, 0)) | under("target_encoder", vit(2, 0)) | under("predictor", nn.Linear(64, 64))
    assert_same(load_file_of(stored).predict(X), vit(2, 0)(X))


@pytest.mark.parametrize(
    "first", [lambda y: y.square().mean(), lambda y: y.square().mean(1), lambda y: y[:, None].expand(-1, 4, -1)]
)
def test_what_comes_before_the_logits_is_not_explained_unasked(first):
    module = Around(lambda net, x: (first(y := net(x)), y))
    with pytest.raises(InputError, match="output="):
        vitscope.load(module)
    assert_same(vitscope.load(module, output=1).predict(X), module.inner(X))


@pytest.mark.parametrize("result", [lambda y: (y, y.mean()), lambda y: (y.argmax(1), y), lambda y: (0.0, y)])
def test_logits_that_cannot_be_mistaken_need_no_flag(result):
    module = Around(lambda net, x: result(net(x)))
    assert_same(vitscope.load(module).predict(X), module.inner(X))


@pytest.mark.parametrize(
    "grey", [lambda x: x.mean(1, keepdim=True), lambda x: (x * torch.tensor([[[0.1]], [[0.2]], [[2.0]]])).sum(1, True)]
)
def test_a_wrapper_that_turns_colour_grey_gets_colour(grey):
    of_timm = zoo.shaken(zoo.timm_vit(in_chans=1))
    of_transformers = zoo.shaken(hf.ViTForImageClassification(hf.ViTConfig(**zoo.HF, num_channels=1)))
    for module in (
        Around(lambda net, x: net(grey(x)), of_timm),
        Around(lambda net, x: net(grey(x)).logits, of_transformers),
    ):
        assert vitscope.explain(module, X[0], 1, check=False).score == pytest.approx(module(X)[0, 1].item(), abs=1e-4)
        assert vitscope.load(module, in_channels=1).preprocess.channels == 1
        with pytest.raises(InputError, match="in_channels=1"):
            vitscope.explain(module, X[0, :1], 1, check=False)


@pytest.mark.parametrize(
    "feed", [lambda x: x, lambda x: x.reshape(-1, 1, 32, 32), lambda x: x.mean(1, True) if x.shape[1] == 3 else x]
)
def test_a_wrapper_that_takes_grey_gets_grey(feed):
    assert vitscope.load(Around(lambda net, x: net(feed(x)), zoo.timm_vit(in_chans=1))).preprocess.channels == 1


class ListBlock(timm.models.vision_transformer.Block):
    def forward(self, crops, ropes):
        for index, x in enumerate(crops):
            x = x + self.attn(self.norm1(x))
            crops[index] = x + self.mlp(self.norm2(x))
        return list(crops)


class ListViT(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.embed, self.blocks, self.norm, self.head = source.patch_embed, source.blocks, source.norm, source.head
        self.cls_token, self.pos_embed = source.cls_token, source.pos_embed
        for block in self.blocks:
            block.__class__ = ListBlock

    def forward(self, x):
        crops = [torch.cat([self.cls_token.expand(len(x), -1, -1), self.embed(x)], 1) + self.pos_embed]
        for block in self.blocks:
            crops = block(crops, [None])
        return self.head(self.norm(crops[0])[:, 0])


@pytest.mark.parametrize("registered", [True, False])
def test_blocks_that_take_and_return_lists(registered, monkeypatch):
    monkeypatch.setattr("vitscope.tracing.families._families", [])
    if registered:
        vitscope.register_family(vitscope.Family("lists", ListViT, "blocks", "attn", "mlp", ("proj",)))
    model = vitscope.load(ListViT(zoo.module("timm-vit")))
    monkeypatch.undo()
    plain = zoo.model("timm-vit")
    assert not model.limits
    for method in (None, "gated-reslrp", "legrad", "grad-cam", "libra-fullgrad+"):
        assert_same(*(vitscope.explain(each, X[0], 1, method, check=False).relevance for each in (model, plain)))


@pytest.mark.parametrize("bias", ["all", "lora_only"])
def test_an_adapter_with_biases_and_a_head(tmp_path, bias):
    zoo.module("vit").save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], bias=bias, modules_to_save=["classifier"])
    tuned = peft.get_peft_model(hf.ViTForImageClassification.from_pretrained(tmp_path / "base"), config).eval()
    zoo.shaken(nn.ParameterList(weight for weight in tuned.parameters() if weight.requires_grad), 1)
    tuned.save_pretrained(tmp_path / "lora")
    assert_same(vitscope.load(tmp_path / "lora", device="cpu").predict(X), tuned(X).logits)


class AsTF32(TorchFunctionMode):
    """The factors of a float32 product keep ten bits."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("matmul", "__matmul__") and args[0].dtype == torch.float32:
            args = [(x.contiguous().view(torch.int32) & -(2**13)).view(torch.float32) for x in args]
        return func(*args, **kwargs or {})


def test_a_model_is_recognised_however_products_are_rounded():
    model = zoo.model("vit")
    with AsTF32():
        rounded = model.snapshot(whole=True)
    model.snapshot(whole=True).check(rounded, "The probe was")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_chefer_lrp_with_weights_in_half_precision(dtype):
    half = zoo.module("vit").to(dtype)
    ours, exact = (vitscope.explain(m, X[0], 1, "chefer-lrp", check=False) for m in (half, copy.deepcopy(half).float()))
    assert_same(ours.relevance, exact.relevance)
    assert ours.score == pytest.approx(vitscope.load(half).predict(X[:1])[0, 1].item()) and half.dtype == dtype


@pytest.mark.parametrize("sigmoid", [None, True])
@pytest.mark.parametrize("outputs", [1, 3])
def test_a_final_sigmoid_gives_the_probability(outputs, sigmoid):
    module = Around(lambda net, x: net(x).sigmoid().squeeze(1), zoo.shaken(zoo.timm_vit(num_classes=outputs)))
    e = vitscope.explain(vitscope.load(module, sigmoid=sigmoid), X[0], 0, "saliency", check=False)
    assert e.probability == pytest.approx(module(X).flatten()[0].item(), abs=1e-5)


@pytest.mark.parametrize("last", [nn.Sigmoid(), nn.Softmax(1), nn.LogSoftmax(1)])
def test_lrp_explains_the_logit_under_a_final_activation(last):
    inner = zoo.module("timm-vit")
    inner.head.bias.data[1] = 40  # the probability is exactly 1, and has no gradient
    models = vitscope.load(nn.Sequential(inner, last)), vitscope.load(inner)
    for method in ("contrastive-reslrp", "attnlrp"):
        assert_same(*(vitscope.explain(model, X[0], 1, method, check=False).relevance for model in models))
    first, second = (MeasuredResLRP().candidates(Request(model, X[:1], Targets([Target(1)])))[0] for model in models)
    for name in ("contrastive", "combined"):
        assert_same(first[name], second[name])


def test_logits_that_happen_to_sum_to_one_are_not_probabilities():
    module = zoo.shaken(zoo.timm_vit(num_classes=2))
    module.head.bias.data += 0.5 - module(vitscope.load(module).network.noise())[0].detach()
    assert vitscope.load(module).link == "softmax"


@pytest.mark.parametrize("sigmoid", [None, True])
@pytest.mark.parametrize("last", [nn.Identity(), nn.Sigmoid()])
def test_two_labels_make_two_classes_of_one_logit(last, sigmoid):
    inner = zoo.shaken(zoo.timm_vit(num_classes=1))
    model = vitscope.load(nn.Sequential(inner, last), labels="benign,malignant", sigmoid=sigmoid)
    yes = inner(X).sigmoid()
    assert_same(model.probabilities(model.predict(X)), torch.cat([1 - yes, yes], 1))
    assert model.labels == ["benign", "malignant"] and inner.head.out_features == 1


def test_the_two_classes_of_one_logit_have_a_head_to_repair_and_load_again(load_file_of):
    model = load_file_of(vit(classes=1).state_dict(), labels="no,yes", sigmoid=True)
    assert linear_head(model).weight.shape == (2, 64)
    assert vitscope.load(**model.provenance.arguments, device="cpu").fingerprint() == model.fingerprint()
    with pytest.raises(InputError, match="two logits"):
        vitscope.load(Around(lambda net, x: net(x)[:, 0] + 1, vit(classes=1)), labels="no,yes")


def test_a_folder_still_opens_if_its_checkpoint_needs_a_key_that_it_does_not_name(load_file_of, photos, tmp_path):
    model = load_file_of(under("student", vit(1)) | under("teacher", vit(2)), weights_key="teacher")
    vitscope.fit_probe(model, photos, tmp_path / "probe", progress=False)
    index = json.loads((tmp_path / "probe/probe.json").read_text())
    del index["model"]["arguments"]["weights_key"]
    (tmp_path / "probe/probe.json").write_text(json.dumps(index))
    assert_same(vitscope.load(tmp_path / "probe", device="cpu").probed.predict(X), vit(2)(X))
