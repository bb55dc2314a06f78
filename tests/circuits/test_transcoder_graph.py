"""Circuits through a transcoder, against the model with its MLPs' outputs changed by hand."""

from functools import partial

import pytest
import torch
import zoo
from zoo import assert_same

import vitscope
from vitscope.circuits.concepts import control_units
from vitscope.circuits.graph import Node
from vitscope.models.mlps import mlp_pairs, mlps_of, watch_mlps
from vitscope.tracing.hooks import Hooks

PIXELS, BLOCKS, STEP = zoo.pixels(), [0, 1, 2], 0.02


@pytest.fixture(scope="module")
def transcoder(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("transcoder")
    return vitscope.train_transcoder(tiny, list(zoo.pixels(8, seed=2)), out, features=24, k=4, steps=10, progress=False)


def centred(logits):
    return (logits[0, 3] - logits.mean()).item()


def with_outputs(model, change):
    """m and the MLPs' inputs, with each MLP's output passed through change(block, output)."""
    with Hooks() as hooks, torch.no_grad():
        inputs, _ = watch_mlps(model, hooks, BLOCKS)
        for block, mlp in enumerate(mlps_of(model)):
            hooks.after(mlp, partial(change, block))
        return centred(model(PIXELS, all_tokens=True)), inputs


def writes(model, transcoder, node):
    """What a feature adds to each MLP's output, over its mean."""
    layer, x = transcoder[node.layer], mlp_pairs(model, PIXELS, BLOCKS)[node.layer][0, :, :32]
    change = (layer.encode(x) - layer.usual_codes[[0] + [1] * 16])[:, node.number, None]
    return [change * transcoder[j].decoders[node.layer][node.number] if j >= node.layer else 0 for j in BLOCKS]


def test_measured_drops_and_importances(tiny, transcoder):
    circuit = vitscope.circuit(transcoder, PIXELS[0], 3, nodes=2, plain_gradients=True)
    circuit.measure()
    for node in (node for node in circuit.nodes if node.number is not None):
        written = writes(tiny, transcoder, node)
        without, less, more = (
            with_outputs(tiny, lambda j, y, by=by, written=written: y + by * written[j])[0] for by in (-1, -STEP, STEP)
        )
        assert node.measured == pytest.approx(circuit.value - without, abs=1e-4)
        assert node.importance == pytest.approx((more - less) / (2 * STEP), abs=1e-3)


def test_a_nodes_gradient_is_on_the_magnitude_that_its_heatmap_explains(tiny):
    images = list(zoo.pixels(8, seed=2))
    signed = vitscope.train_transcoder(tiny, images, features=24, k=4, steps=10, activation="abs-topk", progress=False)
    circuit = vitscope.circuit(signed, PIXELS[0], 3, nodes=3, layers="1", plain_gradients=True)
    codes = signed[1].encode(mlp_pairs(tiny, PIXELS, BLOCKS)[1][0, :, :32])
    assert (codes[:, [node.number for node in circuit.nodes[:-1]]] < 0).any()
    for node in circuit.nodes[:-1]:
        on_tokens, code = circuit._inspector.places.on_tokens[node.id], codes[:, node.number]
        written = [0, *(code[:, None] * signed[j].decoders[1][node.number] for j in (1, 2))]
        less, more = (with_outputs(tiny, lambda j, y, by=by, w=written: y + by * w[j])[0] for by in (-STEP, STEP))
        assert (on_tokens.gradient @ code.abs()).item() == pytest.approx((more - less) / (2 * STEP), abs=1e-3)
        assert on_tokens.importance.sum().item() == pytest.approx(node.importance, abs=1e-5)


def test_a_control_may_fire_with_either_sign_but_must_fire(tiny):
    images = list(zoo.pixels(8, seed=2))
    signed = vitscope.train_transcoder(tiny, images, features=24, k=4, steps=2, activation="abs-topk", progress=False)
    image = vitscope.circuit(signed, PIXELS[0], 3, nodes=1, layers="2")._inspector.images[0]
    codes = signed[2].encode(mlp_pairs(tiny, PIXELS, BLOCKS)[2][0, 0, :32])
    assert (codes[1:] < 0).any()
    signed[2].usual_codes.fill_(-1e-6)  # a silent feature is now above its mean
    many = [Node("", 2, number, None, 0) for number in range(24)]
    for units in control_units(image, many, many[:1]):
        assert sorted(units[2]) == [number for number in range(1, 24) if codes[number]]


def test_edges_and_concepts_are_measured_on_the_real_model(tiny, transcoder):
    circuit = vitscope.circuit(transcoder, PIXELS[0], 3, nodes=2)
    concept, nodes = circuit.concepts[0], {node.id: node for node in circuit.nodes}

    def without(ids):
        written = [writes(tiny, transcoder, nodes[each]) for each in ids]
        return with_outputs(tiny, lambda j, y: y - sum(each[j] for each in written))

    def held(members):
        """Each member is read on the image as the earlier removals leave it."""
        taken = [0, 0, 0]
        for node in sorted(members, key=lambda node: node.layer):
            inputs, layer = with_outputs(tiny, lambda j, y, taken=taken: y - taken[j])[1], transcoder[node.layer]
            change = (layer.encode(inputs[node.layer][0]) - layer.usual_codes[[0] + [1] * 16])[:, node.number, None]
            rows = [transcoder[j].decoders[node.layer][node.number] if j >= node.layer else 0 for j in BLOCKS]
            taken = [so_far + change * row for so_far, row in zip(taken, rows, strict=True)]
        return with_outputs(tiny, lambda j, y: y - taken[j])[0]

    members = [nodes[each] for each in concept.nodes]
    assert len({node.layer for node in members}) > 1
    assert concept.effect == pytest.approx(circuit.value - held(members), abs=1e-4)
    sender, receiver, last = circuit.nodes[0], circuit.nodes[6], transcoder[2]
    before, after = (
        (last.encode(without(ids)[1][2][0]) - last.usual_codes[[0] + [1] * 16])[:, receiver.number]
        for ids in ([], [sender.id])
    )
    (edge,) = (edge for edge in circuit.edges if (edge["from"], edge["to"]) == (sender.id, receiver.id))
    assert edge["measured"] == pytest.approx((1 - before @ after / (before @ before)).item(), abs=1e-4)


def test_an_edge_passes_no_mlp_and_may_skip_a_block(tiny, transcoder):
    circuit = vitscope.circuit(transcoder, PIXELS[0], 3, nodes=2, plain_gradients=True)
    sender, receiver = circuit.nodes[0], circuit.nodes[6]
    pairs, written, last = mlp_pairs(tiny, PIXELS, BLOCKS), writes(tiny, transcoder, sender), transcoder[2]
    (less, before), (more, after) = (
        with_outputs(tiny, lambda j, _, by=by: pairs[j][..., 32:] + by * written[j]) for by in (-STEP, STEP)
    )
    fires = last.encode(pairs[2][..., :32])[..., receiver.number, None] > 0
    rise = (after[2] - before[2]) @ last.encoder[receiver.number, :, None] * fires / 2
    fall, gain = (
        with_outputs(tiny, lambda j, y, by=by: y + by * (j == 2) * rise * last.decoder[receiver.number])[0]
        for by in (-1, 1)
    )
    weights = {edge["to"]: edge["weight"] for edge in circuit.edges if edge["from"] == sender.id}
    assert (sender.layer, receiver.layer) == (0, 2)
    assert_same(*torch.tensor([weights["target"], (more - less) / (2 * STEP)]), 0.02)
    assert_same(*torch.tensor([weights[receiver.id], (gain - fall) / (2 * STEP)]), 0.05)


def test_all_features_are_the_model_and_without_errors_its_replacement(tiny, transcoder):
    circuit = vitscope.circuit(transcoder, PIXELS[0], 3, nodes=24)
    assert (circuit.faithfulness, circuit.completeness) == pytest.approx((1, 1), abs=1e-3)
    everything = {layer: torch.ones(24, dtype=torch.bool) for layer in BLOCKS}
    replaced = centred(transcoder.replacement(tiny).predict(PIXELS))
    assert circuit._inspector.images[0].run(everything, errors=False) == pytest.approx(replaced, abs=1e-4)


def test_the_command_and_its_page(run, browser, transcoder, photos, tmp_path, monkeypatch):
    command = "circuit", photos / "teapot/0.png", "--features", transcoder.folder, "--out", "c"
    monkeypatch.setattr("vitscope.circuits.circuit_drawing.save_figure", lambda *_: None)
    code, out, _ = run(*command, "--explain", 0.6, "--layers", "1-2", "--data", photos)
    assert code == 0 and "Faithfulness" in out
    assert all(browser(tmp_path / "c/circuit.html", 'return [$$("path").length > 2, ...drawn()]'))
    assert "features train" in run(*command, "--units", "neurons")[2]
