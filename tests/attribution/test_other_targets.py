"""Similarity, regions of dense outputs, and detections."""

import json
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
import zoo
from PIL import Image
from strangers import Net, check, pixels, vit
from torch import nn

import vitscope
from vitscope import Detection, InRegion, Similar

explain = partial(vitscope.explain, check=False, progress=False)
evaluate = partial(vitscope.evaluate, steps=2, progress=False)


def test_a_cosine_gets_the_same_map_inside_the_model_as_a_function_and_as_similar():
    backbone, other = vit(num_classes=0), pixels(seed=7)
    reference = backbone(other[None]).detach()
    inside = Net(lambda s, x: (F.normalize(s.vit(x)) * F.normalize(reference)).sum(1), vit=backbone)
    for method in None, "reslrp":
        expected = check(inside, target=0, method=method)
        for target in lambda y: F.cosine_similarity(y, reference), Similar(other):
            e = explain(backbone, pixels(), target, method)
            zoo.assert_same(e.relevance, expected.relevance)
            assert e.score == pytest.approx(expected.score, abs=1e-5)


def test_an_image_speaks_for_its_likeness_to_itself():
    """The plain gradient of a cosine is zero there."""
    backbone = vit(num_classes=0)
    reference = backbone(pixels()[None]).detach()
    by_dot = explain(backbone, pixels(), lambda y: (y * reference).sum() / reference.square().sum(), "reslrp")
    zoo.assert_same(
        explain(backbone, pixels(), lambda y: F.cosine_similarity(y, reference), "reslrp").relevance, by_dot.relevance
    )


def test_similar_maps_both_images_and_leaves_a_head_out(tmp_path):
    a, b, classifier = pixels(), pixels(seed=7), vit()
    e = vitscope.explain(classifier, a, Similar(b))
    features = [classifier.forward_head(classifier.forward_features(x[None]), pre_logits=True) for x in (a, b)]
    assert e.score == pytest.approx(F.cosine_similarity(*features).item(), abs=1e-5) == e.other.score
    zoo.assert_same(e.other.relevance, explain(classifier, b, Similar(a)).relevance)
    assert e.probability is None and e.other.check.score == e.other.score
    alone = Image.open(vitscope.explain(classifier, a).save(tmp_path / "one.png"))
    assert Image.open(e.save(tmp_path / "two.png")).height > 1.8 * alone.height
    assert [each.other is None for each in explain(classifier, a, [1, Similar(b)])] == [True, False]


def test_a_targets_own_arithmetic_and_references_are_no_part_of_the_model():
    model, x = vitscope.load(vit()), pixels()
    reference = model.module(pixels(1, 3, 32, 32, seed=7))  # with its graph
    for spelled, usual in (
        (lambda y: (y * reference).sum(), lambda y: (y * reference.detach()).sum()),
        (lambda y: y[0, 1].exp() / y.exp().sum(), lambda y: y.softmax(1)[0, 1]),
        (lambda y: (1 + (y - reference).norm()) ** -1, lambda y: 1 / (1 + (y - reference).norm())),
        (lambda y: (y * reference).sum() / (y.norm() * reference.norm()), lambda y: F.cosine_similarity(y, reference)),
    ):
        zoo.assert_same(*(explain(model, x, target, "reslrp").relevance for target in (spelled, usual)))


def test_similar_reads_the_embedding_whatever_follows_it():
    a, b, backbone, layer = pixels(), pixels(seed=7), vit(num_classes=0), zoo.shaken(nn.Linear(32, 5))
    features = backbone(torch.stack([a, b])).detach()
    for ending, embed in (
        (lambda s, z: s.fc(z).log_softmax(1), nn.Identity()),
        (lambda s, z: F.normalize(s.fc(z)), layer),
        (lambda s, z: z @ s.fc.weight.T, lambda z: z @ layer.weight.T),
    ):
        module = Net(lambda s, x: s.ending(s, s.vit(x)), vit=backbone, fc=layer, ending=ending)
        with torch.inference_mode():
            score = explain(module, a, Similar(b)).score
        assert score == pytest.approx(F.cosine_similarity(*embed(features), dim=0).item(), abs=1e-5)


def test_similar_on_the_command_line_and_in_evaluate(run, tiny_folder, photos):
    first, second = photos / "teapot/0.png", photos / "teapot/1.png"
    code, out, _ = run("explain", first, "--similar-to", second, "--model", tiny_folder, "--json", "--save-raw")
    (entry,) = json.loads(out)["written"]
    assert code == 0 and entry["explanations"][0]["label"] == "similar to 1.png"
    assert np.load(entry["arrays"])["other_relevance"].shape == (32, 32)
    scores = [evaluate(tiny_folder, [first], "reslrp", target=Similar(other), out="e") for other in (first, second)]
    assert scores[0].scores("srg", "reslrp") != scores[1].scores("srg", "reslrp")


def dense(channels):
    def run(self, x):
        maps = self.fc(self.vit.forward_features(x)[:, 1:]).mT.unflatten(2, (4, 4))
        return maps if channels > 1 else maps[:, 0]

    return Net(run, vit=vit(num_classes=0), fc=zoo.shaken(nn.Linear(32, channels)))


def test_a_region_is_the_mean_of_its_class_there(tmp_path):
    module = dense(3)
    model = vitscope.load(module, labels="sky,road,car", resize="squash")
    photo = np.random.default_rng(0).integers(0, 255, (64, 128, 3), np.uint8)
    mask = np.zeros((64, 128), bool)
    mask[:32, 64:96] = True
    Image.fromarray(mask).save(tmp_path / "mask.png")
    expected = explain(model, photo, lambda y: y[:, 2, :2, 2].mean())
    for region in (64, 0, 96, 32), mask, tmp_path / "mask.png":
        e = explain(model, photo, InRegion(region, "car"))
        zoo.assert_same(e.relevance, expected.relevance)
        assert (e.score, e.label, e.index) == (pytest.approx(expected.score, abs=1e-5), "car in the region", 2)
        assert e.outline.nonzero()[[0, -1]].tolist() == [[0, 16], [15, 23]]
    outputs = module(model.preprocess(Image.fromarray(photo))[None])[0]
    assert explain(model, photo, InRegion(mask)).index == outputs[:, :2, 2].mean(1).argmax()
    commonest = int(outputs.argmax(0).flatten().mode().values)
    e = vitscope.explain(model, photo)
    assert e.score == pytest.approx(outputs[commonest][outputs.argmax(0) == commonest].mean().item(), abs=1e-5)
    assert e.save(tmp_path / "e.png").exists()
    for target, message in (
        (InRegion((200, 0, 300, 9)), "outside what the model sees"),
        (InRegion((9, 9, 3, 3)), "is empty"),
        (InRegion(mask[:9]), "neither a box nor a mask"),
        (Detection(), "returns no boxes"),
    ):
        with pytest.raises(vitscope.InputError, match=message):
            explain(model, photo, target)


def test_a_region_of_a_depth_map_and_its_evaluation():
    module, x = dense(1), pixels()
    e = explain(module, x, InRegion((0, 16, 32, 32)))
    assert e.score == pytest.approx(module(x[None])[0, 2:].mean().item(), abs=1e-5)
    assert explain(module, x).score == pytest.approx(module(x[None]).mean().item(), abs=1e-5)
    scores = evaluate(module, [x], ["reslrp", "random"], target=InRegion((0, 16, 32, 32))).scores("srg", "reslrp")
    assert len(scores) == 1 and all(np.isfinite(list(scores.values())))
    with pytest.raises(vitscope.InputError, match="no segmentation or depth map"):
        explain(vit(), x, InRegion((0, 0, 9, 9)))


def test_a_detection_is_its_querys_logit_and_has_its_box(run, tmp_path, photos):
    config = transformers.YolosConfig(**zoo.HF | {"image_size": [32, 32], "num_labels": 3}, num_detection_tokens=6)
    config.id2label = dict(enumerate(["cat", "dog", "fox"]))
    module, x = zoo.shaken(transformers.YolosForObjectDetection(config)).eval(), pixels()
    model, result = vitscope.load(module), module(x[None])
    assert (model.structure.task, model.labels) == ("detection", ["cat", "dog", "fox"]) and not model.structure.why_not(
        "grid"
    )
    probabilities = result.logits[0].softmax(1)[:, :3]
    for target, query in (
        (None, probabilities.amax(1).argmax()),
        (Detection(2), probabilities.amax(1).argsort(descending=True)[2]),
        (Detection(1, "fox"), probabilities[:, 2].argsort(descending=True)[1]),
    ):
        e, index = explain(model, x, target), 2 if target and target.label else probabilities[query].argmax()
        assert (e.index, e.probability) == (index, pytest.approx(probabilities[query, index].item(), abs=1e-5))
        zoo.assert_same(e.relevance, explain(model, x, lambda y: y[:, query, index]).relevance)  # noqa: B023
        centre_x, centre_y, width, height = (32 * result.pred_boxes[0, query]).tolist()
        top, left = e.outline.nonzero()[0].tolist()
        assert abs(top - max(centre_y - height / 2, 0)) <= 1 and abs(left - max(centre_x - width / 2, 0)) <= 1
    with pytest.raises(vitscope.InputError, match="no detection 6"):
        explain(model, x, Detection(6))
    module.save_pretrained(tmp_path / "detector")
    options = "--model", tmp_path / "detector", "--detection", 1
    assert run("explain", photos / "teapot/0.png", *options, "--target", "dog")[0] == 0
    assert run("evaluate", photos / "teapot", *options, "--limit", 2, "--steps", 2, "--method", "reslrp")[0] == 0
