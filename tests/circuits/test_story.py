"""A circuit's measured edges and concepts, against edited models."""

from dataclasses import replace

import pytest
import torch
import zoo

import vitscope
from vitscope.circuits.concepts import MOST_CONCEPTS, Concept, Removal, control_units, group_nodes, name_of
from vitscope.circuits.graph import Node
from vitscope.circuits.node_inspection import _mean_losses
from vitscope.circuits.runner import Effects
from vitscope.circuits.story import ABOUT_SINKS, errors_warning, paragraph, stance
from vitscope.features.clip_naming import Namer

PIXELS = zoo.pixels()


@pytest.fixture(scope="module")
def circuit(tiny_features):
    found = vitscope.circuit(tiny_features, PIXELS[0], "teapot", nodes=8)
    found.measure(progress=False)
    return found


def value(model):
    logits = model.predict(PIXELS)[0]
    return (logits[3] - logits.mean()).item()


def test_an_edge_is_the_share_of_its_receiver_that_an_edit_takes_away(circuit, tiny, tiny_features):
    def distances(model, node):
        coder, x = tiny_features[node.layer], model.hidden_states(PIXELS, [node.layer])[node.layer][0]
        if node.number is None:
            return (x - coder.reconstruct(x) - coder.baseline.error).flatten()
        return (coder.encode(x) - coder.baseline.codes)[:, node.number]

    nodes, sender = {node.id: node for node in circuit.nodes}, circuit.nodes[0]
    edges = [edge for edge in circuit.edges if edge["from"] == sender.id]
    assert {nodes[edge["to"]].layer for edge in edges} == {1} and "L1#error" in [edge["to"] for edge in edges]
    edited = vitscope.edit(tiny_features, [sender.id])
    for edge in edges:
        before, after = (distances(model, nodes[edge["to"]]) for model in (tiny, edited))
        assert edge["measured"] == pytest.approx((1 - before @ after / (before @ before)).item(), abs=1e-3)
    last = {edge["from"]: edge["measured"] for edge in circuit.edges if edge["to"] == "target"}
    expected = {node.id: node.measured / abs(circuit.value) for node in circuit.nodes[-9:] if node.measured}
    assert last == pytest.approx(expected)


def test_each_concept_has_the_effect_of_editing_all_its_nodes_out(circuit, tiny, tiny_features):
    members = [node for concept in circuit.concepts for node in concept.nodes]
    assert sorted(members) == sorted(node.id for node in circuit.nodes if node.number is not None)
    assert 1 < len(circuit.concepts) <= MOST_CONCEPTS and circuit["concepts"] == circuit.concepts
    effects = [circuit.value - value(vitscope.edit(tiny_features, each.nodes)) for each in circuit.concepts]
    assert [each.effect for each in circuit.concepts] == pytest.approx(sorted(effects, reverse=True), abs=1e-4)

    supporting = [node for concept in circuit.concepts if concept.effect > 0 for node in concept.nodes]
    edited, removal = vitscope.edit(tiny_features, supporting), circuit.removals["concepts"]
    assert (removal.features, removal.value) == (len(supporting), pytest.approx(value(edited), abs=1e-4))
    for model, said in ((tiny, circuit.prediction), (edited, removal.prediction)):
        probabilities, classes = model.predict(PIXELS)[0].softmax(0).topk(2)
        assert [said.label, said.runner_up] == [tiny.labels[index] for index in classes]
        assert [said.probability, said.runner_up_probability] == pytest.approx(probabilities.tolist(), abs=1e-4)
    assert f"predicts “{circuit.prediction.label}” ({circuit.prediction.probability:.1%})" in paragraph(circuit)


def test_reading_the_concepts_measures_the_circuit(tiny_features):
    found = vitscope.circuit(tiny_features, PIXELS[0], nodes=1, units="neurons")
    assert found["concepts"] == [] and found.concepts and found.nodes[0].measured is not None


@pytest.mark.parametrize("train", [vitscope.train_features, vitscope.train_transcoder])
def test_a_model_that_takes_one_image_at_a_time_is_measured_alike(train):
    batched = zoo.model("timm-vit")
    single = vitscope.load(zoo.OneAtATime(batched.module), image_size=32)
    assert not single.structure.takes_batches
    features = train(batched, list(zoo.pixels(6)), features=32, k=4, steps=2, progress=False)
    measured = []
    for model in (batched, single):
        found = vitscope.circuit(features, PIXELS[0], 3, nodes=2, model=model)
        found.measure(progress=False)
        measured.append([node.measured for node in found.nodes] + [edge["measured"] for edge in found.edges])
    assert measured[1] == pytest.approx(measured[0], abs=1e-3)


def test_the_controls_are_as_many_units_that_fire_and_are_not_in_the_circuit(circuit, tiny, tiny_features):
    image, like = circuit._inspector.images[0], circuit.nodes[:3]
    drawn, most_active = control_units(image, like, circuit.nodes)
    coder = tiny_features[0]
    change = coder.encode(tiny.hidden_states(PIXELS, [0])[0][0]) - coder.baseline.codes
    pool = set((change > 0).any(0).nonzero().flatten().tolist()) - {node.number for node in circuit.nodes[:8]}
    assert len(set(drawn[0])) == 3 and set(drawn[0]) < pool
    assert most_active == {0: sorted(pool, key=lambda number: -change[:, number].square().sum())[:3]}


def test_the_last_blocks_controls_fire_where_the_head_reads(circuit):
    image = circuit._inspector.images[0]
    many = [Node("", 2, number, None, 0) for number in range(48)]
    on_class_token = (image.change(2)[0] > 0).nonzero().flatten().tolist()
    for units in control_units(image, many, many[:1]):
        assert sorted(units[2]) == [number for number in on_class_token if number]


@pytest.mark.parametrize(("pooling", "read"), [("token", 0), ("avg", 5)])
def test_a_feature_that_fires_only_on_register_tokens_is_no_control(pooling, read):
    model = vitscope.load(zoo.shaken(zoo.timm_vit(reg_tokens=4, global_pool=pooling)))
    features = vitscope.train_features(model, list(zoo.pixels(6)), features=32, k=4, steps=2, progress=False)
    image = vitscope.circuit(features, PIXELS[0], nodes=1, layers="2")._inspector.images[0]
    change = image.change(2).zero_()
    change[read, 1] = change[4, 2] = 1  # where the head reads, and on a register
    many = [Node("", 2, number, None, 0) for number in range(32)]
    assert control_units(image, many, many[:1]) == ({2: [1]}, {2: [1]})


def test_each_control_has_the_effect_of_editing_its_units_out(circuit, tiny_features):
    members = {node for concept in circuit.concepts if concept.effect > 0 for node in concept.nodes}
    controls = control_units(circuit._inspector.images[0], [n for n in circuit.nodes if n.id in members], circuit.nodes)
    for name, units in zip(("others", "most_active_others"), controls, strict=True):
        edited = vitscope.edit(tiny_features, [f"L{layer}#{number}" for layer in units for number in units[layer]])
        assert circuit.removals[name].value == pytest.approx(value(edited), abs=1e-4)


@pytest.mark.parametrize(("without_most_active", "is_said"), [(9.0, False), (3.0, True)])
def test_the_story_says_so_if_other_features_matter_as_much(circuit, without_most_active, is_said):
    values = {"concepts": 1.0, "others": 10.0, "most_active_others": without_most_active}
    story = paragraph({**circuit, "value": 10.0, "removals": {k: Removal(5, v, None) for k, v in values.items()}})
    assert f"most active other nodes, the value is {without_most_active:g}." in story
    assert ("only a part of what this value depends on" in story) == is_said


def nodes_at(places):
    """Nodes of falling strength. Places 0 to 3 are patches, 4 is the class token, and 5 is the sinks."""
    nodes = [Node(f"L0#{number}", 0, number, None, 0, 100 - number) for number in range(len(places))]
    return nodes, {node.id: torch.eye(6)[at] + 1e-4 * node.number for node, at in zip(nodes, places, strict=True)}


def grouped(nodes, shares):
    return sorted([node.number for node in group] for group in group_nodes(nodes, [], shares))


def test_nodes_are_grouped_by_place_by_kind_of_token_and_by_sign(monkeypatch):
    monkeypatch.setattr("vitscope.circuits.concepts.MOST_CONCEPTS", 5)
    nodes, shares = nodes_at([0, 1, 0, 1, 0, 1, 4, 4, 5, 5, 0])
    nodes[9:] = [replace(node, measured=-20) for node in nodes[9:]]
    assert grouped(nodes, shares) == [[0, 2, 4], [1, 3, 5], [6, 7], [8, 9], [10]]


def test_weak_nodes_join_the_groups_that_the_strong_ones_form(monkeypatch):
    monkeypatch.setattr("vitscope.circuits.concepts.MOST_CONCEPTS", 2)
    nodes, shares = nodes_at([0, 1] * 5 + [2] * 30)
    shares |= {node.id: torch.tensor([0, 0.1, 0.9, 0, 0, 0]) for node in nodes[10:]}
    shares |= {node.id: shares[node.id] + torch.eye(6)[3] for node in nodes[:10]}
    assert grouped(nodes, shares) == [[0, 2, 4, 6, 8], [1, 3, 5, 7, 9, *range(10, 40)]]


def test_a_slight_effect_is_neither_for_nor_against():
    concepts = [Concept([], None, "patches", "", effect) for effect in (2, 0.1, 0, -0.1, -2)]
    assert [stance(concept, -15) for concept in concepts] == ["for", "slight", "slight", "slight", "against"]


def test_the_story_explains_sinks_if_it_mentions_them(circuit):
    concepts = [Concept([], None, tokens, "", 5) for tokens in ("patches", "attention sinks")]
    assert ABOUT_SINKS in paragraph({**circuit, "concepts": concepts})
    assert ABOUT_SINKS not in paragraph({**circuit, "concepts": [concepts[0], replace(concepts[1], effect=0.1)]})


def test_a_circuit_that_the_errors_carry_says_so_first(circuit):
    assert errors_warning({**circuit, "value": 15.0, "empty_value": 7.0}) is None
    assert errors_warning({**circuit, "value": -0.08, "empty_value": -0.46}) is None
    carried = replace(circuit, value=15.0, empty_value=12.8)
    assert "as they are on this image, give 12.8 of its value of 15" in carried.view()[0]


def test_only_a_node_that_matters_names_its_concept():
    strong, idle = Node("L0#1", 0, 1, None, 0, 1.0), Node("L0#2", 0, 2, "watermark", 0, 0.1)
    assert name_of([strong, idle]) is None and name_of([strong, replace(idle, measured=0.5)]) == "watermark"


def test_an_edge_of_several_images_counts_those_on_which_its_receiver_responds():
    losses = [Effects(None, {1: torch.tensor([[share, torch.nan]])}) for share in (torch.nan, 1.0, 0.5)]
    assert _mean_losses(losses)[1].tolist() == [[0.75, 0]]


def test_a_head_with_separate_labels_has_no_runner_up(tiny, tiny_features):
    assert vitscope.circuit(tiny_features, PIXELS[0], nodes=1, model=tiny.derive(link="sigmoid")).prediction is None


def test_a_name_must_fit_most_of_a_concepts_examples(namer, monkeypatch):
    naming = Namer(namer)
    naming.texts = torch.eye(len(naming.concepts))
    monkeypatch.setattr(naming, "embed", torch.stack)

    def crop(*fitting):
        return torch.zeros(len(naming.concepts)).index_put_((torch.tensor(fitting),), torch.arange(5.0, 0, -1))

    a, b, c, d = crop(10, 11, 12, 13, 1), crop(20, 21, 22, 1, 23), crop(30, 31, 32, 33, 1), crop(40, 41, 42, 43, 44)
    assert naming.shared_names([[a, b, c, d], [a, b, d, d], [a], []], []) == [naming.concepts[1][1], None, None, None]
    assert naming.shared_names([[a, a, a, a]] * 7, [d]) == [naming.concepts[10][1]] * 7
    assert naming.shared_names([[a, a, a, a]], [crop(10, 50, 51, 52, 53)]) == [naming.concepts[11][1]]


def test_a_naming_model_names_the_concepts_that_the_user_has_not(tiny, namer, photos, tmp_path, monkeypatch):
    features = vitscope.train_features(tiny, photos, features=48, k=6, steps=4, progress=False)
    found = vitscope.circuit(features, PIXELS[0], nodes=4, name_with=namer)
    with pytest.raises(vitscope.InputError, match="named from their example images"):
        found.save(tmp_path / "c")
    mine = found.concepts[0].nodes
    found.nodes[:] = [replace(node, name="mine") if node.id in mine else node for node in found.nodes]
    for word in ("crops", "patches"):

        def guesses(namer, groups, others, word=word):
            return [f"{len(crops)} {word}" if crops else None for crops in groups]

        monkeypatch.setattr(Namer, "shared_names", guesses)
        assert f"4 {word} (model-labelled)" in found.save(tmp_path / "c", data=photos).read_text()
        assert [concept.name for concept in found.concepts[:2]] == ["mine", f"4 {word} (model-labelled)"]
    with pytest.raises(vitscope.InputError, match="Leave out --name-with"):
        vitscope.circuit(features, PIXELS[0], units="neurons", name_with=namer)
