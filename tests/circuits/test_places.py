"""Where a circuit's nodes and concepts act."""

import pytest
import torch
import torch.nn.functional as F
import zoo

import vitscope
from vitscope.circuits.graph import Node
from vitscope.circuits.places import NodeOnTokens, Places, describe

PIXELS = zoo.pixels()


@pytest.mark.parametrize("options", [{}, {"units": "neurons"}, {"explain": 0.5}, {"discovery": "random"}])
def test_a_nodes_importance_is_the_sum_over_its_tokens(tiny_features, options):
    circuit = vitscope.circuit(tiny_features, PIXELS[0], nodes=3, progress=False, **options)
    by_tokens = {name: node.importance.sum().item() for name, node in circuit._inspector.on_tokens.items()}
    units = {node.id: node.importance for node in circuit.nodes if node.number is not None}
    assert by_tokens == pytest.approx(units, abs=1e-5)


@pytest.mark.parametrize("units", ["features", "neurons"])
def test_the_last_block_acts_on_the_class_token_wherever_it_fires(tiny_features, units):
    circuit = vitscope.circuit(tiny_features, PIXELS[0], nodes=3, layers="2", units=units)
    assert circuit._inspector.images[0].change(2)[1:, circuit.nodes[0].number].any()
    assert circuit.concepts[0].tokens == "class token"
    assert circuit.concepts[0].place == f"on the class token, from evidence {describe(circuit._places[0])}"


def test_a_place_is_where_a_node_acts_in_its_overall_direction(tiny, tiny_features):
    importance = torch.zeros(17).index_put_((torch.tensor([0, 1, 16]),), torch.tensor([-1.0, -3.0, 2.0]))
    places = Places(tiny, tiny_features, "features", PIXELS[0], {"L0#1": NodeOnTokens(importance, importance)})
    assert places.shares["L0#1"].tolist() == [0.75, *[0] * 15, 0.25, 0]
    assert places.of_group([Node("L0#1", 0, 1, None, 0, -1)])[:2] == ("patches", "at the top left")


@pytest.mark.parametrize(("gradient", "direction"), [(1, 1), (-1, -1), (-1, 1)])
def test_the_class_token_is_traced_back_with_the_default_heatmap(tiny, tiny_features, gradient, direction):
    number = tiny_features[1].encode(tiny.hidden_states(PIXELS, [1])[1][0]).sum(0).argmax().item()
    node = Node(f"L1#{number}", 1, number, None, 0, 1)
    on_tokens = NodeOnTokens(direction * torch.eye(17)[0], gradient * torch.ones(17))
    place = Places(tiny, tiny_features, "features", PIXELS[0], {node.id: on_tokens}).of_group([node])
    relevance = vitscope.explain(tiny, PIXELS[0], node.id, features=tiny_features).relevance
    expected = F.avg_pool2d(gradient * direction * torch.as_tensor(relevance)[None], 8)[0]
    assert expected.max() > 0
    zoo.assert_same(place.heatmap, expected.clamp_min(0))


def test_nodes_that_act_in_a_sink_are_one_concept_without_examples(photos, tmp_path):
    model = zoo.model("timm-vit")
    with torch.no_grad():
        model.module.pos_embed[0, 1 + 6] += 100 * torch.linspace(-1, 1, 32)  # patch (1, 2)
    features = vitscope.train_features(model, photos, features=32, k=4, steps=2, progress=False)
    circuit = vitscope.circuit(features, PIXELS[0], nodes=2)
    on_tokens, planted = circuit._inspector.on_tokens, [node.id for node in circuit.nodes[:2]]
    for name, node in on_tokens.items():
        node.importance[:] = torch.eye(17)[1 + (6 if name in planted else 5)]
    page = circuit.save(tmp_path / "c", data=photos, progress=False).read_text()

    ((position, concept),) = (each for each in enumerate(circuit.concepts) if each[1].tokens == "attention sinks")
    assert (sorted(concept.nodes), concept.place) == (sorted(planted), "in attention sinks")
    assert circuit._places[position].nonzero().tolist() == [[1, 2]]
    cards = [card.split("</button>")[0] for card in page.split('<button class="concept')[1:]]
    assert ["An example" in card for card in cards] == [each is not concept for each in circuit.concepts]
    assert "does not show what it saw" in cards[position]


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
        ([], "nowhere on this image"),
    ],
)
def test_a_place_is_put_in_words(cells, words):
    assert describe(torch.zeros(36).index_fill(0, torch.tensor(cells).long(), 1e-30).view(6, 6)) == words
