"""Networks of no registered family, and wrappers that break an assumption. Many follow public bug reports."""

import json
from functools import cache, partial

import pytest
import strangers
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
import zoo
from strangers import Net, check, pixels, vit
from torch import nn

import vitscope
from vitscope.models.model import Model

explain = partial(vitscope.explain, check=False, progress=False)
ROLLOUTS = {"rollout", "grad-rollout", "chefer-rollout", "chefer-lrp"}
NEED_READ_OUT = {"gated-reslrp", "legrad"}
NEED_ORDER = {*NEED_READ_OUT, "libra-fullgrad+", "chefer-lrp"}
NEED_GRID = {*NEED_ORDER, *ROLLOUTS, "grad-cam"}
BY_COLUMN = torch.cat([torch.zeros(1).long(), torch.arange(1, 17).view(4, 4).T.flatten()])
EQUIVALENTS = {
    "matmul": (strangers.research, set()),
    "einsum": (partial(strangers.research, "einsum"), set()),
    "fused": (partial(strangers.research, "fused"), set()),
    "linear patches": (strangers.linear_patches, set()),
    "torch's encoder": (strangers.encoder, set()),
    "tokens first": (partial(strangers.encoder, batch_first=False), NEED_ORDER),
    "bare pairs": (strangers.bare_pairs, NEED_READ_OUT),
    "wrapped residuals": (strangers.wrapped_residuals, NEED_READ_OUT),
    "by column": (partial(strangers.research, arrange=lambda x: x[:, BY_COLUMN]), NEED_ORDER),
    "class token last": (
        partial(strangers.research, arrange=lambda x: x.roll(-1, 1), class_token=-1),
        NEED_ORDER | ROLLOUTS,
    ),
}


def refused(model):
    return {info.name for info in vitscope.methods(model) if info.why_not} - {"activation-map", "evidence"}


def photos(count=30):
    return list(torch.randint(256, (count, 32, 32, 3), generator=torch.Generator().manual_seed(0)).byte().numpy())


def heatmaps(model, method, layer):
    return torch.stack([e.relevance for e in explain(model, zoo.pixels(2), 1, method, layer=layer)])


@cache
def heatmaps_of_vit(method, layer):
    return heatmaps(vitscope.load(vit()), method, layer)


@pytest.mark.parametrize("name", EQUIVALENTS)
def test_an_unregistered_network_gives_the_maps_of_its_registered_equivalent(name):
    build, lacking = EQUIVALENTS[name]
    model = vitscope.load(build())
    assert (model.preprocess.size, len(model.blocks)) == ((32, 32), 5)
    assert (model.structure.patch, model.pooling) == ((8, 8), "class")
    assert refused(model) == lacking
    methods = {"contrastive-reslrp", "reslrp", "reslrp-gamma", *NEED_GRID} - lacking
    for method, layer in [*((method, None) for method in sorted(methods)), (None, 2)]:
        zoo.assert_same(heatmaps(model, method, layer), heatmaps_of_vit(method, layer))


@pytest.mark.parametrize("name", ["bare pairs", "tokens first", "by column"])
def test_sinks_are_mended_at_their_own_patch(name, monkeypatch):
    def with_sink(**options):
        source = vit(**options)
        source.pos_embed.data[0, 2] += 300 * pixels(32)
        return source

    monkeypatch.setattr(strangers, "vit", with_sink)
    found, twin = (explain(module, pixels(), 1).relevance for module in (EQUIVALENTS[name][0](), with_sink()))
    zoo.assert_same(found, twin)
    assert found[2:6, 10:14].std() < 0.05 * found.std()


def test_a_found_pooler_and_a_found_swin_agree_with_their_records(monkeypatch):
    modules = [vit(global_pool="map"), zoo.module("timm-swin"), zoo.module("swin"), zoo.module("siglip")]
    registered = [vitscope.load(module) for module in modules]
    monkeypatch.setattr("vitscope.tracing.families._families", [])
    for module, listed in zip(modules, registered, strict=True):
        found, image = vitscope.load(module), listed.network.noise()[0]
        ours, theirs = found.structure, listed.structure
        assert not ours.parts.has_record and (ours.pooling, ours.limits) == (theirs.pooling, theirs.limits)
        for method in ("contrastive-reslrp", "gated-reslrp", "grad-cam"):
            zoo.assert_same(*(explain(model, image, 1, method).relevance for model in (found, listed)))


def test_torchvisions_swin_has_a_grid_that_halves():
    module = zoo.shaken(torchvision.models.SwinTransformer([4, 4], 8, [2, 2], [1, 2], [4, 4], num_classes=5)).eval()
    model = vitscope.load(module, image_size=32)
    assert model.structure.family.windowed and refused(model) == ROLLOUTS | {"legrad", "libra-fullgrad+"}
    assert check(module, method="gated-reslrp", image_size=32).patches.shape == (8, 8)


def segformer():
    sizes = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 16], "patch_sizes": [7, 3], "strides": [4, 2]}
    heads = {"num_attention_heads": [1, 2], "mlp_ratios": [2, 2], "decoder_hidden_size": 16, "num_labels": 3}
    config = transformers.SegformerConfig(num_encoder_blocks=2, **sizes, **heads)
    return zoo.shaken(transformers.SegformerForSemanticSegmentation(config)).eval()


def shuffling_mae():
    backbone = transformers.ViTMAEModel(transformers.ViTMAEConfig(**zoo.HF, mask_ratio=0.0))
    return zoo.shaken(Net(lambda s, x: s.fc(s.mae(x).last_hidden_state[:, 0]), mae=backbone, fc=nn.Linear(32, 5)))


def two_crops():
    return Net(lambda s, x: s.vit(x) + s.vit(x.flip(-1)), vit=vit())


@pytest.mark.parametrize(
    "build, reason",
    [
        (lambda: zoo.shaken(timm.create_model("mobilevit_xxs", num_classes=5)).eval(), "do not cut the image"),
        (lambda: Net(lambda s, x: s.net(x).logits.mean((2, 3)), net=segformer()), "do not cut the image"),
        (shuffling_mae, "shuffles its tokens"),
        (two_crops, "run more than once"),
        (lambda: Net(lambda s, x: s.vit(F.pad(x[..., 4:, 4:], (0, 4, 0, 4))), vit=vit()), "do not each feed one token"),
    ],
)
def test_without_a_grid_there_is_a_pixel_map_and_nothing_that_needs_one(build, reason):
    module = build()
    model = vitscope.load(module, image_size=32)
    assert refused(model) == NEED_GRID and reason in model.structure.why_not("grid")
    zoo.assert_same(
        check(module, source=model).relevance, explain(vitscope.load(module, image_size=32), pixels(), 1).relevance
    )
    x = pixels()[None].requires_grad_()
    zoo.assert_same(
        explain(model, x[0], 1, "input-x-grad").relevance, (x * torch.autograd.grad(module(x)[0, 1], x)[0])[0].sum(0)
    )
    others = (partial(function, model, photos()) for function in (vitscope.train_features, vitscope.diagnose))
    for call in partial(explain, model, x[0], 1, layer=0), *others:
        with pytest.raises(vitscope.InputError, match=reason):
            call()


@pytest.mark.parametrize("query_first", [True, False])
def test_a_siamese_backbone_is_explained_on_the_query(query_first):
    def twice(self, x):
        images = (x, self.other) if query_first else (self.other, x)
        return (self.vit(images[0]) * self.vit(images[1])).sum(1)

    backbone, other = vit(num_classes=0), pixels(1, 3, 32, 32, seed=7)
    siamese, once = Net(twice, vit=backbone, other=other), Net(lambda s, x: (s.vit(x) * s.z).sum(1), vit=backbone)
    once.z = backbone(other).detach()
    for method in (None, "rollout", "chefer-rollout", "grad-cam"):
        zoo.assert_same(
            *(check(module, target=0, method=method, with_check=method is None).relevance for module in (siamese, once))
        )
    assert refused(vitscope.load(siamese)) == NEED_READ_OUT


def with_row(self, x, row):
    return self.fc(torch.cat([self.vit(x), row], 1))


@pytest.mark.parametrize("pooling", ["token", "avg", "map"])
def test_a_table_row_is_an_argument_or_fixed_for_one_image(pooling):
    parts, row = {"vit": vit(num_classes=0, global_pool=pooling), "fc": zoo.shaken(nn.Linear(36, 5))}, pixels(1, 4)
    fixed, taking = Net(lambda s, x: with_row(s, x, row), **parts), Net(with_row, **parts)
    for method in (None, "gated-reslrp"):
        expected = check(fixed, method=method, with_check=method is None)
        for inputs in (row,), {"row": row.numpy()}, f"row={row.tolist()}":
            given = check(taking, method=method, own=fixed, inputs=inputs, with_check=method is None)
            zoo.assert_same(given.relevance, expected.relevance)
            if method is None:
                assert given.check.random_hidden == pytest.approx(expected.check.random_hidden, abs=1e-4)
    assert len(explain(fixed, zoo.pixels(3), 1)) == 3
    model = vitscope.load(taking, inputs={"row": row})
    other = vitscope.load(model, inputs={"row": -row})
    assert torch.allclose(other.predict(x := zoo.pixels()), taking(x, -row), atol=1e-5)
    assert other.fingerprint() != model.fingerprint()
    with pytest.raises(vitscope.InputError, match="--inputs"):
        vitscope.load(taking)


def test_one_of_several_outputs_is_chosen():
    module = Net(lambda s, x: {"age": s.vit(x)[:, :2], "kind": s.vit(x)[:, 2:]}, vit=vit())
    for output in "kind", 1:
        check(module, own=lambda x: module(x)["kind"], output=output)
    for output, message in (None, "--output: age, kind"), ("size", "Choose one of age, kind"):
        with pytest.raises(vitscope.InputError, match=message):
            vitscope.load(module, output=output)


def test_compiled_inside_a_wrapper():
    check(Net(lambda s, x: s.model(x), model=torch.compile(vit(), backend="eager")), own=vit())


def test_a_record_that_does_not_fit_gives_way_to_what_is_found(monkeypatch):
    module = strangers.bare_pairs()
    record = vitscope.Family("pairs", Net, "layers", "0", "1", ("1.out",))
    monkeypatch.setattr("vitscope.tracing.families._families", [record])
    assert not vitscope.load(module).structure.parts.has_record


def test_a_padded_input_keeps_each_token_on_its_patch():
    module, x = vit(reg_tokens=4, dynamic_img_size=True, dynamic_img_pad=True), pixels(3, 37, 45)
    for method in ("rollout", "grad-cam"):
        whole = check(module, F.pad(x, (0, 3, 0, 3)), method=method).patches
        zoo.assert_same(check(module, x, method=method).patches, whole[:4, :5])
    wrapper = Net(lambda s, x: s.vit(x), vit=module)
    zoo.assert_same(*(check(each, x).relevance for each in (module, wrapper)))


def test_early_blocks_under_no_grad_are_named():
    def run(self, x):
        with torch.no_grad():
            x = self.vit.blocks[:2](self.vit._pos_embed(self.vit.patch_embed(x)))
        return self.vit.forward_head(self.vit.norm(self.vit.blocks[2:](x)))

    module = Net(run, vit=vit())
    zoo.assert_same(*(check(each, method="rollout").relevance for each in (module, vit())))
    for method in None, "grad-cam":
        with pytest.raises(vitscope.InputError, match="no_grad"):
            check(module, method=method)


def test_a_circuit_on_a_head_that_reads_several_blocks_is_measured_truly(tmp_path):
    def run(self, x):
        states = self.vit.get_intermediate_layers(x, 3, return_prefix_tokens=True, norm=True)
        return self.fc(torch.cat([prefix[:, 0] for _, prefix in states], 1))

    def target(y):
        return y[:, 1] - y.mean(1)

    model, images = vitscope.load(Net(run, vit=vit(num_classes=0, depth=3), fc=zoo.shaken(nn.Linear(96, 5)))), photos()
    assert refused(model) == NEED_READ_OUT
    features = vitscope.train_features(model, images, features=64, k=4, steps=10, progress=False)
    circuit = vitscope.circuit(features, images[0], 1, model=model, nodes=1)
    circuit.save(tmp_path, method="activation-map", progress=False)
    nodes = [node for node in json.loads((tmp_path / "circuit.json").read_text())["nodes"] if node["id"][-1].isdigit()]
    for node in nodes:
        edited = vitscope.edit(features, [node["id"]], model=model)
        clean, cut = (explain(each, images[0], target, "saliency").score for each in (model, edited))
        assert node["measured"] == pytest.approx(clean - cut, abs=2e-3)
    assert len(nodes) == 3


def test_features_and_an_edit_work_on_found_blocks():
    found, twin = (
        vitscope.load(module, mean=0.5, std=0.5, resize="squash") for module in (strangers.research(), vit())
    )
    outputs = []
    for model in found, twin:
        features = vitscope.train_features(model, photos(), features=32, k=4, steps=5, layers=1, progress=False)
        outputs.append(vitscope.edit(features, [f"L1#{n}" for n in range(16)], model=model).predict(zoo.pixels()))
    assert torch.allclose(*outputs, atol=0.02) and not torch.allclose(
        outputs[0], found.predict(zoo.pixels()), atol=0.02
    )
    assert found.structure.family.mlp == "ffn"


@pytest.mark.parametrize(
    "module, width", [(vit(num_classes=0, global_pool="", reg_tokens=4), 64), (vit(num_classes=0), 32)]
)
def test_an_embedding_has_no_classes_and_takes_a_probe(module, width):
    wrapper = nn.Sequential(module)
    with pytest.raises(vitscope.InputError, match="has no head"):
        explain(wrapper, pixels())
    pairs = [vitscope.data.example.Example(str(n), image, n % 2) for n, image in enumerate(photos(12))]
    model = vitscope.fit_probe(wrapper, pairs, progress=False).model
    assert model.head.in_features == width
    check(model.as_module(), source=model)


def test_a_found_network_and_other_channels_export_to_onnx_alone(tmp_path):
    for number, module in enumerate((strangers.research(), vit(in_chans=5, depth=1))):
        with pytest.raises(vitscope.InputError, match="onnx"):
            vitscope.export(module, tmp_path / "folder", format="timm", progress=False)
        vitscope.export(module, tmp_path / f"{number}.onnx", format="onnx", progress=False)
        assert (tmp_path / f"{number}.onnx").exists()


def test_what_has_no_attention_is_refused():
    with pytest.raises(vitscope.InputError, match="not a Vision Transformer: no attention"):
        vitscope.load(timm.create_model("test_resnet"))


@pytest.mark.parametrize("build", [vit, strangers.research, strangers.bare_pairs])
def test_loading_takes_at_most_four_passes(build):
    module, images = build(), []
    last = [layer for layer in module.modules() if isinstance(layer, timm.layers.Mlp)][-1]
    last.register_forward_hook(lambda _, args, output: images.append(len(output)))
    assert isinstance(vitscope.load(module), Model) and 1 <= sum(images) <= 4


def test_methods_prints_what_was_found(run, tmp_path):
    (tmp_path / "mine.py").write_text("import strangers\n\ndef build():\n    return strangers.bare_pairs()\n")
    code, out, _ = run("methods", "--model", "mine.py:build")
    assert (
        code == 0
        and "found by running it" in out
        and "5 blocks" in out
        and "outside its blocks" in " ".join(out.split())
    )
