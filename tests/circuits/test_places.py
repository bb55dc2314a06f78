"""Where a circuit's nodes and concepts act."""

import copy

import pytest
import torch
import torch.nn.functional as F
import zoo
from torch import nn

import vitscope
from vitscope.circuits import circuit_drawing
from vitscope.circuits.graph import Node
from vitscope.circuits.objective import Objective, class_objective
from vitscope.circuits.places import NodeOnTokens, Places, describe
from vitscope.targets.resolving import Target

PIXELS = zoo.pixels()


def places_of(model, features, on_tokens):
    objective = class_objective(model, 0)
    value = objective(model.predict(PIXELS)).item()
    return Places(model, features, "features", objective, PIXELS[0], value, value, on_tokens)


@pytest.mark.parametrize("options", [{}, {"units": "neurons"}, {"explain": 0.5}, {"discovery": "random"}])
def test_a_nodes_importance_is_the_sum_over_its_tokens(tiny_features, options):
    circuit = vitscope.circuit(tiny_features, PIXELS[0], nodes=3, progress=False, **options)
    by_tokens = {name: node.importance.sum().item() for name, node in circuit._inspector.places.on_tokens.items()}
    units = {node.id: node.importance for node in circuit.nodes if node.number is not None}
    assert by_tokens == pytest.approx(units, abs=1e-5)


@pytest.mark.parametrize("units", ["features", "neurons"])
def test_the_last_block_acts_on_the_class_token_wherever_it_fires(tiny_features, units):
    circuit = vitscope.circuit(tiny_features, PIXELS[0], nodes=3, layers="2", units=units)
    assert circuit._inspector.images[0].change(2)[1:, circuit.nodes[0].number].any()
    assert circuit.concepts[0].tokens == "class token"
    assert circuit.concepts[0].place == f"on the class token, from evidence {describe(circuit._places[0])}"


def test_several_images_take_their_places_from_the_first(tiny_features):
    first, second = zoo.pixels(2)
    shared = vitscope.circuit(tiny_features, [first, second], 3, nodes=48, layers="2")
    alone = vitscope.circuit(tiny_features, first, 3, nodes=48, layers="2")
    for name, node in alone._inspector.places.on_tokens.items():
        torch.testing.assert_close(shared._inspector.places.on_tokens[name].importance, node.importance)
    idle = {node.id for node in alone.nodes[:-1] if not node.importance}
    assert [set(each.nodes) for each in shared.concepts if each.tokens == "none"] == [idle]
    assert "The places are those in the first image." in shared.view()[-3]


def test_sinks_are_tested_against_the_first_images_own_effect(tiny_features):
    first, second = zoo.pixels(2)
    shared, alone = (vitscope.circuit(tiny_features, images, 3, nodes=1) for images in ([first, second], first))
    assert shared._inspector.places.effect == pytest.approx(alone.value - alone.empty_value)


def test_a_place_is_where_the_nodes_act_in_their_overall_direction_and_by_their_effect(tiny, tiny_features):
    mixed, last = (
        torch.zeros(17).index_put_((torch.tensor([0, 1, 16]),), torch.tensor([-1.0, -3, 2])),
        torch.eye(17)[16],
    )
    places = places_of(tiny, tiny_features, {"L0#1": NodeOnTokens(mixed, mixed), "L0#2": NodeOnTokens(last, last)})
    assert places.shares["L0#1"].tolist() == [0.75, *[0] * 15, 0.25, 0]
    place = places.of_group([Node("L0#1", 0, 1, None, 0, -4), Node("L0#2", 0, 2, None, 0, 0.5)])
    assert place[:2] == ("patches", "at the top left")
    assert place.heatmap.flatten().tolist() == pytest.approx([3, *[0] * 14, 0.5])


def test_a_coarser_grid_keeps_its_share_of_a_node():
    model = zoo.model("timm-swin")
    fine, coarse = (x[0, :, 0].abs() for x in model.hidden_states(PIXELS, [0, len(model.blocks) - 1]).values())
    assert len(coarse) < len(fine)
    first_cell = torch.eye(len(coarse))[0]
    places = places_of(model, None, {"fine": NodeOnTokens(fine, fine), "coarse": NodeOnTokens(first_cell, first_cell)})
    side = round((len(fine) / len(coarse)) ** 0.5)
    assert places.shares["coarse"][:-2].view(places.sinks.shape)[:side, :side].sum() == pytest.approx(1)


@pytest.mark.parametrize(("gradient", "direction"), [(1, 1), (-1, -1), (-1, 1)])
def test_the_class_token_is_traced_back_with_the_contrastive_heatmap(tiny, tiny_features, gradient, direction):
    activity = tiny_features[1].encode(tiny.hidden_states(PIXELS, [1])[1][0]).sum(0)
    idle, active = (Node(f"L1#{n}", 1, n, None, 0, 1) for n in (activity.argmin().item(), activity.argmax().item()))
    on_tokens = NodeOnTokens(direction * torch.eye(17)[0], gradient * torch.ones(17))
    places = places_of(tiny, tiny_features, {idle.id: on_tokens, active.id: on_tokens})
    relevance = vitscope.explain(tiny, PIXELS[0], active.id, "contrastive-reslrp", features=tiny_features).relevance
    expected = F.avg_pool2d(gradient * direction * relevance[None], 8)[0]
    assert expected.max() > 0
    zoo.assert_same(places.of_group([idle, active]).heatmap, expected.clamp_min(0))
    assert places.of_group([idle]).words == "on the class token"


def test_a_decisive_mark_with_a_token_as_large_as_a_sinks_is_shown():
    model, photos = zoo.following_a_mark()
    norms = model.hidden_states(photos[1][None], [1])[1][0, 1:].norm(dim=-1)
    assert norms[-1] > 3 * norms.median()
    features = vitscope.train_features(model, photos, features=48, k=6, steps=40, progress=False)
    for target in (1, lambda logits: logits[:, 1] + 60):
        circuit = vitscope.circuit(features, photos[1], target, nodes=4)
        assert circuit.concepts[0].place == "on the class token, from evidence at the bottom right"
        assert "attention sinks" not in [concept.tokens for concept in circuit.concepts]


@pytest.mark.parametrize(("ending", "lead"), [(nn.Softmax(1), 15), (nn.LogSoftmax(1), 15), (nn.Sigmoid(), 9)])
def test_a_mark_is_no_sink_although_a_saturated_output_shows_no_change(ending, lead):
    """A sigmoid that is nearer still to 1 has lost its logit, and gets no circuit."""
    marked, photos = zoo.following_a_mark()
    network = copy.deepcopy(marked.module)
    network.head.bias.data[1] += lead
    model = vitscope.load(nn.Sequential(network, ending), image_size=32)
    objective, node = Objective(model, Target(1), centred=False), NodeOnTokens(torch.ones(17), torch.ones(17))
    value = objective(model.predict(photos[1][None])).item()
    assert not Places(model, None, "features", objective, photos[1], value, 0.5, {"L0#0": node}).sinks.any()


def test_a_model_that_returns_probabilities_can_still_have_sinks():
    network = zoo.module("timm-vit")
    network.pos_embed.data[0, 1 + 6] += 100 * torch.linspace(-1, 1, 32)
    model = vitscope.load(nn.Sequential(network, nn.Softmax(1)), image_size=32)
    places = places_of(model, None, {"L0#0": NodeOnTokens(torch.ones(17), torch.ones(17))})
    assert places.sinks.nonzero().tolist() == [[1, 2]]


def test_register_tokens_are_not_called_the_class_token():
    features = vitscope.train_features(
        zoo.model("timm-registers"), list(zoo.pixels(6)), features=32, k=4, steps=2, progress=False
    )
    circuit = vitscope.circuit(features, PIXELS[0], nodes=1, layers="2")
    assert circuit.concepts[0].place.startswith("on the class or register tokens")
    inspector = circuit._inspector
    inspector.images[0].change(2)[3] = 1e3
    (picture,) = inspector._pictures(2, circuit.nodes, inspector.photo, None, [torch.ones(4, 4)]).values()
    assert "strongest on the class or register tokens" in picture.caption


def test_a_concept_against_the_target_is_drawn_in_the_other_colour(tiny_features, tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(circuit_drawing, "overlay", lambda photo, heatmap: drawn.append(heatmap) or photo)
    circuit = vitscope.circuit(tiny_features, PIXELS[0], "teapot", nodes=8)
    circuit.save(tmp_path, progress=False)
    sides = [
        (c.effect > 0, place.sum() > 0) for c, place in zip(circuit.concepts, drawn[24:], strict=True) if place.any()
    ]
    assert set(sides) == {(True, True), (False, False)}


def test_nodes_that_act_in_a_sink_are_one_concept_without_examples(photos, tmp_path):
    model = zoo.model("timm-vit")
    with torch.no_grad():
        model.module.pos_embed[0, 1 + 6] += 100 * torch.linspace(-1, 1, 32)  # patch (1, 2)
    features = vitscope.train_features(model, photos, features=32, k=4, steps=2, progress=False)
    circuit = vitscope.circuit(features, PIXELS[0], nodes=2)
    on_tokens, planted = circuit._inspector.places.on_tokens, [node.id for node in circuit.nodes[:2]]
    for name, node in on_tokens.items():
        node.importance[:] = torch.eye(17)[1 + (6 if name in planted else 5)]
    page = circuit.save(tmp_path / "c", data=photos, progress=False).read_text()

    ((position, concept),) = (each for each in enumerate(circuit.concepts) if each[1].tokens == "attention sinks")
    assert (sorted(concept.nodes), concept.place) == (sorted(planted), "in attention sinks")
    assert circuit._places[position].nonzero().tolist() == [[1, 2]]
    cards = [card.split("</button>")[0] for card in page.split('<button class="concept')[1:]]
    assert ["An example" in card for card in cards] == [each is not concept for each in circuit.concepts]
    assert "changes the value by at most 10% of what removing all features does" in cards[position]


@pytest.mark.parametrize("family", ["timm-swin", "timm-registers"])
def test_places_lie_on_the_first_grid_of_any_model(family):
    model = zoo.model(family)
    images = list(torch.randn(6, *model.preprocess.shape, generator=torch.Generator().manual_seed(0)))
    features = vitscope.train_features(model, images, features=32, k=4, steps=2, progress=False)
    circuit = vitscope.circuit(features, images[0], nodes=3)
    assert circuit.concepts and all(place.shape == circuit._inspector._grid(0) for place in circuit._places)


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        ([0], "at the top left"),
        ([14, 15], "in the middle"),
        ([17], "at the right"),
        ([0, 35], "on a few scattered patches"),
        (range(36), "across the image"),
        ([], "with no place on this image"),
    ],
)
def test_a_place_is_put_in_words(cells, words):
    assert describe(torch.zeros(36).index_fill(0, torch.tensor(cells).long(), 1e-30).view(6, 6)) == words
