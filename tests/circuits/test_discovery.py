import copy
import json
from functools import partial

import numpy as np
import pytest
import torch
import zoo
from zoo import assert_same

import vitscope
from vitscope.circuits.config import DiscoveryConfig
from vitscope.circuits.discovery import discover
from vitscope.circuits.nodes import mask_of
from vitscope.circuits.objective import class_objective
from vitscope.circuits.replacement_graph import ReplacementGraph
from vitscope.circuits.runner import CircuitRunner
from vitscope.circuits.scores import SCORES, all_scores, bounded, dice_by_class, log_area, published_scores

LAYERS = [0, 1, 2]


def image(tiny, features, units="features", seed=1, index=3):
    return ReplacementGraph(class_objective(tiny, index), features, LAYERS, zoo.pixels(seed=seed)[0], units)


def scorer(graph):
    return partial(all_scores, graph, CircuitRunner([graph]))


def written_out(coder, x):
    """z as a function of x with s and the mask held, and the stream as a function of z and e."""
    mean, std = x.mean(-1, keepdim=True), x.detach().std(-1, keepdim=True)
    z = (((x - mean) / (std + 1e-5) - coder.decoder_bias) @ coder.encoder.T + coder.encoder_bias) * (
        coder.encode(x.detach()) > 0
    )

    def stream(z, e):
        return std * (z @ coder.decoder + coder.decoder_bias) + mean.detach() + e

    return z, x - stream(z, 0), stream


@pytest.mark.parametrize("pass_through", [False, True])
def test_the_edges_equal_the_full_jacobians(tiny, tiny_features, pass_through):
    x1, x2 = (x[0] for x in tiny.hidden_states(zoo.pixels(), [1, 2]).values())
    (z1, e1, stream1), (z2, e2, stream2) = written_out(tiny_features[1], x1), written_out(tiny_features[2], x2)

    def m(z, e):
        logits = tiny.module.classifier(tiny.network.backbone.layernorm(stream2(z, e))[0])
        return logits[1] - logits.mean()

    def next_nodes(z, e):
        return written_out(tiny_features[2], tiny.blocks[2](stream1(z, e)[None])[0])[:2]

    g_z, g_e = torch.autograd.functional.jacobian(m, (z2, e2))
    (zz, ze), (ez, ee) = torch.autograd.functional.jacobian(next_nodes, (z1, e1))
    dz, de = z1 - tiny_features[1].baseline.codes, e1 - tiny_features[1].baseline.error
    into_features = torch.cat(
        [torch.einsum("sd,sdtu,tu->du", g_z, zz, dz), torch.einsum("sd,sdtc,tc->d", g_z, ze, de)[:, None]], 1
    )
    into_error = torch.cat(
        [torch.einsum("sd,sdtu,tu->u", g_e, ez, dz), torch.einsum("sd,sdtc,tc->", g_e, ee, de)[None]]
    )

    circuit = discover(
        [image(tiny, tiny_features, index=1)],
        [4],
        DiscoveryConfig(plain_gradients=True, integrated=False, pass_through=pass_through),
        edges=True,
    )
    kept = circuit.kept[4][2]
    assert_same(circuit.edges[1], torch.cat([into_features[kept], pass_through * into_error[None]]))
    assert_same(circuit.importance[1], into_features.sum(0) + pass_through * into_error)
    assert torch.equal(circuit.kept[4][1], into_features[kept].sum(0)[:-1].topk(4).indices)


@pytest.mark.parametrize("options", [{}, {"pass_through": True}, {"plain_gradients": True}, {"units": "neurons"}])
def test_importance_is_the_sum_of_outgoing_edges(tiny_features, options):
    circuit = vitscope.circuit(tiny_features, list(zoo.pixels(2)), "teapot", nodes=48, **options)
    outgoing = dict.fromkeys((node["id"] for node in circuit.nodes), 0.0)
    for edge in circuit.edges:
        outgoing[edge["from"]] += edge["weight"]
    assert_same(torch.tensor(list(outgoing.values())), torch.tensor([node["importance"] for node in circuit.nodes]))


def test_importance_within_a_circuit_is_the_gradient_on_each_nodes_gate(tiny, tiny_features):
    graph, gates = image(tiny, tiny_features), (torch.arange(3 * 48).view(3, 48) % 5 == 0).float().requires_grad_()
    x = graph.nodes[0].x
    for layer in LAYERS:
        (z, _, stream), usual = written_out(tiny_features[layer], x), tiny_features[layer].baseline.codes
        x = stream(usual + gates[layer] * (z - usual), graph.nodes[layer].error)
        x = tiny.blocks[layer + 1](x[None])[0] if layer < 2 else x
    logits = tiny.module.classifier(tiny.network.backbone.layernorm(x)[0])
    (expected,) = torch.autograd.grad(logits[3] - logits.mean(), gates)
    within = graph.importance_within(dict(enumerate(gates.bool())), plain_gradients=True)
    assert_same(torch.stack([within[layer][:-1] for layer in LAYERS]), expected)


def test_a_shared_circuit_averages_its_images(tiny, tiny_features):
    images = [image(tiny, tiny_features, seed=seed) for seed in (1, 2)]
    shared, *alone = (
        discover(some, [3], DiscoveryConfig(integrated=False)).importance[0]
        for some in (images, images[:1], images[1:])
    )
    assert_same(shared, sum(alone) / 2)


@pytest.mark.parametrize("units", ["features", "neurons"])
def test_the_full_circuit_is_the_model(tiny, tiny_features, units):
    graph, logits = image(tiny, tiny_features, units), tiny.predict(zoo.pixels())[0]
    everything = {layer: torch.arange(nodes.count) for layer, nodes in graph.nodes.items()}
    score = scorer(graph)
    masks = {layer: mask_of(numbers, len(numbers)) for layer, numbers in everything.items()}
    assert graph.run(masks, errors=True) == pytest.approx((logits[3] - logits.mean()).item(), abs=1e-4)
    full, empty = (score(kept) for kept in (everything, {layer: torch.arange(0) for layer in LAYERS}))
    for name in full.keys() - {"causality"}:
        assert (full[name], empty[name]) == pytest.approx((1, 0), abs=1e-3)


@pytest.mark.parametrize("units", ["features", "neurons"])
def test_causality_equals_its_definition(tiny, tiny_features, units):
    def change(layer, x):
        coder = tiny_features[layer]
        return coder.encode(x) - coder.baseline.codes if units == "features" else x - coder.baseline.stream

    streams = {layer: x[0] for layer, x in tiny.hidden_states(zoo.pixels(), LAYERS).items()}
    kept = {layer: change(layer, x).norm(dim=0).topk(4 + layer).indices for layer, x in streams.items()}
    falls = []
    for layer, later in ((0, 1), (1, 2)):
        x = streams[layer]
        scale, rows = (x.std(-1)[:, None], tiny_features[layer].decoder) if units == "features" else (1, torch.eye(32))
        held = x - scale * change(layer, x)[:, kept[layer]] @ rows[kept[layer]]
        before, after = change(later, streams[later]), change(later, tiny.blocks[later](held[None])[0])
        slopes = torch.cat([torch.linalg.lstsq(before[:, [n]], after[:, [n]]).solution for n in kept[later].tolist()])
        falls.append((1 - slopes).clamp(-1, 1).mean().item())
    score = scorer(image(tiny, tiny_features, units))
    assert abs(sum(falls)) > 0.05 and score(kept)["causality"] == pytest.approx(sum(falls) / 2, abs=1e-4)
    nothing_held = kept | {layer: torch.arange(0) for layer in (0, 1)}
    assert score(nothing_held)["causality"] == pytest.approx(0, abs=1e-4)


def test_the_measured_effect_is_that_of_the_edit(tiny_features):
    circuit = vitscope.circuit(tiny_features, zoo.pixels()[0], "teapot", nodes=2)
    circuit.measure()
    for node in (node for node in circuit.nodes if node["number"] is not None):
        logits = vitscope.edit(tiny_features, [node["id"]]).predict(zoo.pixels())[0]
        assert circuit.value - (logits[3] - logits.mean()).item() == pytest.approx(node["measured"], abs=1e-4)


def test_a_feature_as_the_target(tiny, tiny_features):
    totals = tiny_features[2].encode(tiny.hidden_states(zoo.pixels(), [2])[2]).sum(1)[0]
    circuit = vitscope.circuit(tiny_features, zoo.pixels()[0], f"L2#{totals.argmax()}", nodes=2)
    assert list(circuit.error_shares) == [0, 1] and circuit.value == pytest.approx(totals.max().item(), rel=1e-4)
    for target, message in (
        (f"L2#{totals.argmin()}", "does not respond"),
        ("L0#1", "No block before L0#1"),
        ("L2#99", "no feature L2#99"),
    ):
        with pytest.raises(vitscope.InputError, match=message):
            vitscope.circuit(tiny_features, zoo.pixels()[0], target)


def test_a_silent_feature_gets_no_random_circuit_either(tiny, tiny_features):
    totals = tiny_features[2].encode(tiny.hidden_states(zoo.pixels(), [2])[2]).sum(1)[0]
    with pytest.raises(vitscope.InputError, match="does not respond"):
        vitscope.circuit(tiny_features, zoo.pixels()[0], f"L2#{totals.argmin()}", discovery="random")


def test_a_position_detector_gets_one_baseline_for_all_patches(tiny, tiny_features):
    features = vitscope.load_features(tiny_features.folder)
    number = features[2].encode(tiny.hidden_states(zoo.pixels(), [2])[2]).sum(1).argmax()
    circuit = {}
    for patches in (0, 4):
        features[2].baseline.codes[:, number] = torch.arange(17) > 16 - patches
        before = features[1].baseline.codes.clone()
        circuit[patches] = vitscope.circuit(features, zoo.pixels()[0], f"L2#{number}", nodes=1)
        assert circuit[patches].settings["flat_baseline"] == bool(patches)
        assert torch.equal(features[1].baseline.codes, before)
    flat = circuit[4]._inspector.images[0].nodes[1].baseline.error
    assert torch.equal(flat[1:], features[1].baseline.error[1:].median(0).values.expand(16, -1))


@pytest.mark.parametrize("name", ["swin", "timm-swinv2", "siglip", "dinov3", "torchvision", "wrapper"])
def test_other_families(name):
    model, pixels = zoo.model(name), 0.4 * zoo.pixels(6)
    features = vitscope.train_features(model, list(pixels), features=32, k=4, steps=2, progress=False)
    circuit = vitscope.circuit(features, pixels[0], 1, nodes=2, discovery="nodes")
    circuit.measure()
    node = circuit.nodes[0]
    edited = vitscope.edit(features, [node["id"]])
    logits = edited.predict(pixels[:1])[0]
    assert circuit.value - (logits[1] - logits.mean()).item() == pytest.approx(node["measured"], abs=1e-4)
    assert vitscope.explain(edited, pixels[0], 1).relevance.any()


def test_another_image_size_is_refused(tiny_features):
    wide = zoo.pixels(size=(32, 64))
    for attempt in (
        lambda: vitscope.circuit(tiny_features, wide[0]),
        lambda: vitscope.edit(tiny_features, "L1#1")(wide),
    ):
        with pytest.raises(vitscope.InputError, match="made for images of 17 tokens, and this one has 33"):
            attempt()


def test_overshooting_counts_against_faithfulness():
    assert [bounded("faithfulness", value) for value in (-1, 0.75, 1.25, 3)] == [0, 0.75, 0.75, 0]
    assert bounded("faithfulness without errors", 1.5) == 0.5


@pytest.mark.parametrize("goal", [0.5, 0.9])
def test_the_smallest_circuit_reaches_its_goal_and_can_spare_no_last_node(tiny, tiny_features, goal):
    circuit = vitscope.circuit(tiny_features, zoo.pixels()[0], 3, explain=goal)
    units = [node for node in circuit.nodes if node.number is not None]
    kept = {layer: torch.tensor([node.number for node in units if node.layer == layer]) for layer in LAYERS}
    score = scorer(image(tiny, tiny_features))
    scores = score(kept)
    assert (circuit.faithfulness, circuit.completeness) == pytest.approx(
        (scores["faithfulness"], scores["completeness"])
    )
    assert circuit.faithfulness >= goal and len(units) < 100
    for layer in (layer for layer in LAYERS if len(kept[layer]) > 1):
        assert score(kept | {layer: kept[layer][:-1]})["faithfulness"] < goal
    assert {edge["to"] for edge in circuit.edges} <= {"target", *(node.id for node in units)}
    with pytest.raises(vitscope.InputError, match=r"such as 0\.8"):
        vitscope.circuit(tiny_features, zoo.pixels()[0], explain=80)


def test_areas_and_dice():
    assert log_area([1, 10, 1000], [0, 1, 1]) == pytest.approx(5 / 6)
    assert dice_by_class([[1, 2], [2, 3], [4, 5]], "aab") == {"within": 0.5, "between": 0}


def test_the_attributes_and_the_json_agree_before_and_after_measuring(tiny_features):
    circuit = vitscope.circuit(tiny_features, zoo.pixels()[0], nodes=2)
    shallow, nodes = copy.copy(circuit), list(circuit.nodes)
    assert not any("measured" in node for node in circuit["nodes"])
    circuit.measure()
    assert all(node.measured is None for node in nodes) and all(node.measured is not None for node in circuit.nodes)
    for each in (circuit, shallow):
        stored = json.loads(json.dumps(each))
        assert stored["nodes"] == each.nodes and each == each.summary()
        assert (stored["format_version"], stored["units"]) == (1, "features") and "settings" not in stored
    for part in (circuit, circuit.settings):
        with pytest.raises(TypeError, match="read-only"):
            part["units"] = "neurons"


def test_features_with_no_effect_have_no_scores(tiny_features, monkeypatch):
    monkeypatch.setattr(ReplacementGraph, "run", lambda self, kept, errors: self.value)
    circuit = vitscope.circuit(tiny_features, zoo.pixels()[0], nodes=1)
    assert circuit.faithfulness is circuit.completeness is None and "no effect" in circuit._repr_html_()
    with pytest.raises(vitscope.InputError, match="nothing to explain"):
        vitscope.circuit(tiny_features, zoo.pixels()[0], explain=0.5)


def test_found_circuits_beat_random_ones(tiny_features, photos):
    options = {"methods": ["edges", "neurons", "random"], "sizes": [2, 8], "limit": 3, "published": False}
    result = vitscope.evaluate_circuits(tiny_features, photos, progress=False, **options)
    edges, random = result.methods["edges"], result.methods["random"]
    assert all(edges[score].mean > random[score].mean + 0.2 for score in SCORES)
    assert list(result["dice"]) == ["0", "1", "2"]


def test_in_the_published_protocol_an_error_node_runs_only_if_it_wins_a_place(tiny, tiny_features):
    graph, config = image(tiny, tiny_features), DiscoveryConfig(discovery="nodes", integrated=False)
    found = discover([graph], [5], config, errors_compete=True)
    assert all(torch.equal(found.kept[5][layer], found.importance[layer].topk(5).indices) for layer in LAYERS)

    units, nothing = dict.fromkeys(LAYERS, torch.arange(48)), dict.fromkeys(LAYERS, torch.zeros(48, dtype=torch.bool))
    only_units, only_errors = published_scores(graph, [units, dict.fromkeys(LAYERS, torch.tensor([48]))])
    empty, with_errors = graph.run(nothing, False), graph.run(nothing, True)
    assert only_errors["faithfulness"] == pytest.approx((with_errors - empty) / (graph.value - empty))
    assert only_units["completeness"] == pytest.approx(1 - only_errors["faithfulness"])


def test_evaluating_follows_the_published_protocol_and_resumes(tiny_features, photos, tmp_path, monkeypatch):
    options = {"methods": ["edges"], "sizes": [2], "limit": 1, "progress": False}
    monkeypatch.setattr("vitscope.circuits.evaluation_result.CircuitScores._write", lambda *_: None)
    result = vitscope.evaluate_circuits(tiny_features, photos, tmp_path / "out", **options)
    published = result.published["edges"]["faithfulness"]
    assert published.curve[-1] == pytest.approx(1, abs=1e-3) and "Kim et al." in result._repr_html_()
    assert published.mean == pytest.approx(np.trapezoid(published.curve, result.published_shares) / 0.999)
    monkeypatch.setattr(ReplacementGraph, "__init__", None)
    assert vitscope.evaluate_circuits(tiny_features, photos, tmp_path / "out", **options) == result
