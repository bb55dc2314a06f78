import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import zoo
from scipy.stats import spearmanr
from zoo import assert_same

import vitscope
from vitscope.models.mlps import mlp_gains, mlp_pairs, mlps_of
from vitscope.sparse import topk
from vitscope.tracing.hooks import Hooks
from vitscope.transcoders import contributions
from vitscope.transcoders.cascade import Replacement
from vitscope.transcoders.config import ACTIVATIONS, TranscoderTrainingConfig
from vitscope.transcoders.layer import Layer
from vitscope.transcoders.training_pipeline import memory_needed
from vitscope.transcoders.transcoder import Transcoder
from vitscope.transcoders.transcoder_trainer import BANDWIDTH, BATCH, TranscoderTrainer

PLAIN = [name for name in zoo.ZOO if "swin" not in name]


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def random_layers(activation="relu-topk", depth=3, width=32, features=40, k=5):
    layers = {}
    for j in range(depth):
        shapes = {"encoder": (features, width), "bias": (features,), "decoder_bias": (width,)}
        shapes |= {"usual_codes": (2, features), "usual_outputs": (2, width)}
        shapes |= {f"decoders.{i}": (features, width) for i in range(j + 1)}
        tensors = {name: 0.2 * random(*shape, seed=20 * j + n) for n, (name, shape) in enumerate(shapes.items())}
        layers[j] = Layer(j, tensors | {"thresholds": torch.linspace(0.5, 1.5, features)}, k, activation)
    return layers


def dense_codes(layer, x, bandwidth=0.0):
    scores = x @ layer.encoder.T + layer.bias
    if layer.activation == "jumprelu":
        step = (scores > layer.thresholds).float()
        ramp = ((scores - layer.thresholds) / bandwidth + 0.5).clamp(0, 1) if bandwidth else step
        return scores * (step + ramp - ramp.detach())
    ranked = scores.abs() if layer.activation == "abs-topk" else scores
    return scores * ((ranked >= ranked.topk(layer.k).values[..., -1:]) & (ranked > 0))


def dense_output(layer, codes):
    return sum(codes[i] @ rows for i, rows in enumerate(layer.decoders)) + layer.decoder_bias


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_step_has_the_value_and_gradient_of_the_dense_loss_with_each_devices_products(
    activation, device, monkeypatch
):
    monkeypatch.setitem(topk.DENSE_UP_TO, "cpu", topk.DENSE_UP_TO[device])
    pairs = random(3, 200, 64)
    trainer = TranscoderTrainer(pairs, TranscoderTrainingConfig(features=150, k=6, activation=activation, steps=10))
    with torch.no_grad():
        for number, weight in enumerate(trainer.coder.parameters()):
            weight += 0.05 * random(*weight.shape, seed=number)
    copies, (x, y) = copy.deepcopy(trainer.layers), trainer.normalisation(pairs)
    fired = trainer.backward(pairs)
    codes = [dense_codes(layer, inputs, BANDWIDTH) for layer, inputs in zip(copies, x, strict=True)]
    loss = sum((dense_output(layer, codes) - y[layer.index]).square().sum() / 2 for layer in copies)
    if activation == "jumprelu":
        for i, z in enumerate(codes):
            norms = torch.cat([layer.decoders[i] for layer in copies[i:]], dim=1).norm(dim=1)
            loss = loss + trainer.log_penalties[i, 1].exp() * torch.tanh(4 * z * norms).sum()
    loss.backward()
    assert torch.equal(fired, torch.cat([z.ne(0).sum(0) for z in codes]).float())
    sparse = [layer.codes(inputs) for layer, inputs in zip(trainer.layers, x, strict=True)]
    for layer, dense in zip(trainer.layers, copies, strict=True):
        assert_same(layer.decode(sparse), dense_output(dense, codes), 1e-5)
        for ours, theirs in zip(layer.parameters(), dense.parameters(), strict=True):
            assert_same(ours.grad, theirs.grad, 1e-4)


def test_the_times_that_dense_codes_are_spread_grow_with_the_blocks_and_not_with_their_pairs():
    def times_spread(depth):
        pairs = random(depth, 50, 16)
        trainer = TranscoderTrainer(pairs, TranscoderTrainingConfig(features=16, k=8, steps=10))
        with mock.patch.object(topk.Active, "spread", autospec=True, side_effect=topk.Active.spread) as spread:
            trainer.backward(pairs)
        return spread.call_count

    assert times_spread(6) == 3 * times_spread(2) > 0


def test_the_memory_that_training_asks_for_on_a_gpu_covers_the_dense_codes_only_if_there_are_any():
    depth, features = 12, 2048
    weights, needed = memory_needed(depth, 32, features, 16, False, torch.device("cuda"))
    assert needed > 4 * (4 * weights + 2 * depth * BATCH * features)
    _, if_sparse = memory_needed(depth, 32, features, 15, False, torch.device("cuda"))
    assert if_sparse < needed - 8 * depth * BATCH * features


def test_no_layer_reads_a_later_one():
    layers, x = random_layers(), random(3, 10, 32)
    assert sum(len(layer.decoders) for layer in layers.values()) == 6
    before = [layer.decode([layers[i].codes(x[i]) for i in layers]) for layer in layers.values()]
    x[1] += 1
    after = [layer.decode([layers[i].codes(x[i]) for i in layers]) for layer in layers.values()]
    assert [torch.equal(*pair) for pair in zip(before, after, strict=True)] == [True, False, False]


def test_contributions_and_scores_equal_their_definitions():
    layers, x, y = random_layers(), random(3, 4, 6, 32), random(3, 4, 6, 32, seed=1) + 3
    sums = contributions.add_up(
        contributions.batch_sums(layers, {i: layers[i].codes(x[i, p]) for i in layers}, dict(enumerate(y[:, p])), True)
        for p in (slice(1), slice(1, 4))
    )
    z = [dense_codes(layers[i], x[i]) for i in layers]
    prediction = dense_output(layers[2], z)
    assert_same(
        contributions.parts_of(layers[2], {i: layers[i].codes(x[i]) for i in layers}, 4).sum(0), prediction, 1e-5
    )
    matrices = contributions.matrices(sums)
    for place, (kind, tokens) in enumerate({"class": slice(1), "patches": slice(1, 6)}.items()):
        raw, centred = (torch.tensor(matrices[kind][form]["matrix"]) for form in ("raw", "centred"))
        for matrix in (raw, centred):
            assert torch.allclose(matrix.sum(0), torch.ones(3), atol=1e-5) and not matrix[:3].tril(-1).any()
        share = ((z[0] @ layers[2].decoders[0]) * prediction).sum(-1) / prediction.square().sum(-1)
        assert raw[0, 2].item() == pytest.approx(share[:, tokens].mean().item(), abs=1e-5)
        parts = [(z[i] - layers[i].usual_codes[place]) @ layers[2].decoders[i] for i in layers]
        share = (parts[1] * sum(parts)).sum(-1) / sum(parts).square().sum(-1)
        assert centred[1, 2].item() == pytest.approx(share[:, tokens].mean().item(), abs=1e-5)
    expected = {
        "mse": F.mse_loss(prediction, y[2]).item(),
        "r2": 1 - ((prediction - y[2]).square().sum() / (y[2] - y[2].mean((0, 1))).square().sum()).item(),
        "cosine": F.cosine_similarity(prediction, y[2], dim=-1).mean().item(),
        "active": z[2].ne(0).sum(-1).float().mean().item(),
    }
    assert contributions.fit_scores(sums)[2] == pytest.approx(expected, rel=1e-4)


def planted(count, seed):
    """Independent inputs. The last output comes from the first layer's atoms alone, and is 1000 times as large."""
    atoms = F.normalize(random(3, 12, 24, seed=100), dim=-1)
    draws = random(3, count, 12, seed=seed)
    codes = (draws >= draws.topk(2).values[..., -1:]) * (1 + random(3, count, 12, seed=seed + 10_000).abs())
    y = codes[[0, 1, 0]] @ random(3, 12, 24, seed=101) * torch.tensor([1, 1, 1000.0]).view(3, 1, 1)
    return torch.cat([codes @ atoms + 5, y + 2], dim=-1)


@pytest.mark.parametrize(("activation", "diagonal"), [*((name, False) for name in ACTIVATIONS), ("relu-topk", True)])
def test_a_planted_dependence_across_layers_is_recovered(activation, diagonal):
    config = TranscoderTrainingConfig(features=48, k=8, activation=activation, steps=250, diagonal=diagonal)
    trainer = TranscoderTrainer(planted(512, 0), config)
    for step in range(250):
        trainer.step(planted(128, step + 1))
    layers, (x, y) = trainer.finished(), planted(400, 999).chunk(2, dim=-1)
    for i, layer in layers.items():
        layer.usual_codes[:] = layer.encode(x[i]).mean(0)
    sums = contributions.batch_sums(
        layers, {i: layers[i].codes(x[i]) for i in layers}, dict(enumerate(y[:, None])), False
    )
    scores, centred = contributions.fit_scores(sums), contributions.matrices(sums)["patches"]["centred"]["matrix"]
    assert scores[0]["r2"] > 0.85 and scores[1]["r2"] > 0.85 and centred[1][1] > 0.9
    assert scores[2]["r2"] < 0.05 if diagonal else scores[2]["r2"] > 0.85 and centred[0][2] > 0.9
    assert scores[0]["active"] <= (9 if activation == "jumprelu" else 8)


def by_hooks(model, layers, pixels, window, tokens, mean=False):
    """The cascade written out with dense algebra."""
    codes, chosen = (
        {},
        {"class": slice(1), "patches": slice(min(model.num_prefix_tokens, 1), None), "all": slice(None)}[tokens],
    )

    def swap(j, y):
        y, usual = (
            y.clone(),
            layers[j].usual_outputs[[int(t > 0 or not model.num_prefix_tokens) for t in range(y.shape[1])]],
        )
        y[:, chosen] = usual[chosen] if mean else dense_output(layers[j], codes)[:, chosen]
        return y

    with Hooks() as hooks:
        for j, mlp in enumerate(mlps_of(model)):
            hooks.before(mlp, lambda args, _, j=j: codes.update({j: dense_codes(layers[j], args[0])}))
            if j in window:
                hooks.after(mlp, lambda y, j=j: swap(j, y))
        return model(pixels, all_tokens=True)


@pytest.mark.parametrize("name", PLAIN)
def test_every_family_is_replaced_as_the_equations_say_and_is_left_as_it_was(name):
    model, layers, pixels = zoo.model(name), random_layers(), zoo.pixels(2).requires_grad_()
    transcoder, state = Transcoder(layers, model.snapshot()), zoo.state(model.module)
    assert torch.equal(transcoder.replacement(model, []).predict(pixels), model.predict(pixels))
    for window, tokens in (
        (range(3), "all"),
        (range(1, 3), "class" if model.num_prefix_tokens else "all"),
        ([1], "patches"),
    ):
        replaced, expected = (
            transcoder.replacement(model, window, tokens),
            by_hooks(model, layers, pixels, window, tokens),
        )
        assert_same(replaced.predict(pixels), expected, 1e-4)
        assert_same(*(torch.autograd.grad(y[:, 1].sum(), pixels)[0] for y in (replaced(pixels), expected)))
    assert vitscope.explain(transcoder.replacement(model), pixels[0], 1, check=False).relevance.abs().sum() > 0

    first, bumped = model.hidden_states(pixels, [0])[0], random(32)
    with Hooks() as hooks:
        hooks.after(mlps_of(model)[0], lambda y: y + bumped)
        assert_same(model.hidden_states(pixels, [0])[0] - first, (mlp_gains(model)[0] * bumped).expand_as(first))
    assert zoo.state(model.module) == state


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("mean", [False, True])
def test_resuming_inside_the_model_equals_a_whole_pass(tiny, activation, mean):
    layers, pixels = random_layers(activation), zoo.pixels(3)
    codes = {i: layers[i].codes(pair[..., :32]) for i, pair in mlp_pairs(tiny, pixels, [0, 1, 2]).items()}
    for tokens in ("class", "patches", "all"):
        with torch.no_grad():
            replacement = Replacement.of(tiny, layers, range(1, 3), tokens, "", mean)
            resumed = replacement.resume(pixels, tiny.hidden_states(pixels, [0]), codes)
            assert_same(resumed, by_hooks(tiny, layers, pixels, range(1, 3), tokens, mean), 1e-4)


def test_a_replacement_is_a_model_like_any_other(tiny, photos):
    replaced, pixels = Transcoder(random_layers(), tiny.snapshot()).replacement(tiny, "1-2"), zoo.pixels(2)
    for method in vitscope.methods(replaced):
        if not method.why_not and method.name != "rise":
            both = vitscope.explain(replaced, pixels, 1, method.name, check=False, progress=False)
            assert both[1].score == pytest.approx(replaced.predict(pixels)[1, 1].item(), abs=1e-4)
    assert_same(vitscope.explain(replaced, pixels[1], 1).relevance, vitscope.explain(replaced, pixels, 1)[1].relevance)
    with torch.no_grad():
        assert_same(pickle.loads(pickle.dumps(replaced.as_module()))(pixels), replaced.predict(pixels))
    scored = vitscope.evaluate(replaced, photos, ["reslrp"], ["srg"], limit=2, progress=False)
    assert set(scored.summary()["methods"]["reslrp"]["scores"]) >= {"srg"}
    with pytest.raises(vitscope.InputError, match="original model"):
        vitscope.train_features(replaced, photos, progress=False)


def test_randomisation_replaces_every_weight_of_a_replacement_and_of_its_transcoder(tiny):
    replaced, pixels = Transcoder(random_layers(), tiny.snapshot()).replacement(tiny, "1-2"), zoo.pixels()
    before, received = replaced.predict(pixels), []

    def spy(model, pixels, target):
        received.append(model)
        return pixels

    methods = {"spy": spy, "reslrp": "reslrp"}
    scored = vitscope.evaluate(replaced, list(pixels), methods, ["randomisation"], target=1, progress=False)
    shuffled = received[-1]
    weights = [dict(model.module.named_parameters()) for model in (replaced, shuffled)]
    assert any("decoders" in name for name in weights[0]) and weights[0].keys() == weights[1].keys()
    assert not [name for name, weight in weights[0].items() if torch.equal(weight, weights[1][name])]
    maps = [vitscope.explain(model, pixels[0], 1, "reslrp").relevance.flatten() for model in (replaced, shuffled)]
    expected = abs(spearmanr(*maps).statistic)
    assert expected < 0.3 and scored.ranking("randomisation")["reslrp"].mean == pytest.approx(expected, abs=1e-3)
    assert torch.equal(replaced.predict(pixels), before)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_feature_is_explained_by_its_own_activation(tiny, activation):
    transcoder, pixels = Transcoder(random_layers(activation), tiny.snapshot()), zoo.pixels()
    z = dense_codes(transcoder[1], mlp_pairs(tiny, pixels, [1])[1][0, :, :32]).abs()
    number = int(z.sum(0).argmax())
    for method in (None, "reslrp", "activation-map"):
        explained = vitscope.explain(tiny, pixels[0], f"L1#{number}", method, features=transcoder)
        assert explained.score == pytest.approx(z[:, number].sum().item(), rel=1e-4) and explained.relevance.any()
    assert_same(explained.patches.flatten(), z[1:, number])


def test_the_diagonal_control_holds_each_kind_of_token_at_its_own_mean(tiny):
    transcoder, pixels = Transcoder(random_layers(), tiny.snapshot()), zoo.pixels()
    last, x = transcoder[2], mlp_pairs(tiny, pixels, [2])[2][..., :32]
    held = [transcoder[i].usual_codes[[0] + [1] * 16] for i in (0, 1)]
    with Hooks() as hooks:
        hooks.after(mlps_of(tiny)[2], lambda _: dense_output(last, [*held, dense_codes(last, x)]))
        expected = tiny(pixels, all_tokens=True)
    assert_same(transcoder.diagonal().replacement(tiny, 2).predict(pixels), expected, 1e-4)
