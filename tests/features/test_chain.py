"""The chained phase of nested training, and the views that it runs on."""

import numpy as np
import pytest
import torch
import zoo
from helpers import same_weights

import vitscope
from vitscope.features import chain
from vitscope.features.autoencoder import Autoencoder, standardise
from vitscope.features.chain import Chain, as_circuit
from vitscope.sparse.views import random_view

OPTIONS = {"features": 64, "k": 8, "nested": True, "progress": False}


def test_an_image_keeps_its_most_important_features_and_the_others_are_at_their_baseline():
    torch.manual_seed(0)
    tokens, gradient = torch.randn(2, 3, 10, 16)
    coder = Autoencoder.initial(tokens.flatten(0, 1), 60, 6, 0)
    baseline = torch.rand(10, 60) * (torch.arange(60) % 4 == 0)
    decoded = as_circuit(coder, tokens, baseline, gradient, [3, None, 12])
    for image, size in enumerate([3, 60, 12]):
        change = coder.codes(tokens[image]).dense() - baseline
        kept = (gradient[image] @ coder.decoder.T * change).sum(0).topk(size).indices
        expected = baseline @ coder.decoder + change[:, kept] @ coder.decoder[kept] + coder.decoder_bias
        torch.testing.assert_close(decoded[image], expected)


def test_the_loss_is_that_of_all_reconstructions_in_a_row(tiny, photos, monkeypatch):
    chains, prepare = [], Chain.prepare
    monkeypatch.setattr(Chain, "prepare", lambda own, step: chains.append(own) or prepare(own, step))
    features, pixels = vitscope.train_features(tiny, photos, steps=4, **OPTIONS), zoo.pixels(2)
    own, unchanged = chains[0], tiny.hidden_states(pixels, [0, 1, 2])

    x, tokens_loss = unchanged[0], 0
    for layer, coder in features.items():
        tokens, mean, std = standardise(tiny.blocks[layer](x) if layer else x)
        decoded = coder.decode(coder.codes(tokens.flatten(0, 1))).view_as(x)
        error = (decoded - standardise(unchanged[layer]).tokens).square().sum(2).mean(1).sum()
        x, tokens_loss = std * decoded + mean, tokens_loss + error / own.token_variances[layer]
    error = (tiny.read_out(x, pixels.shape) - tiny.predict(pixels)).square().sum()
    outputs_loss = error / own.sample_outputs.var(0, correction=0).sum()
    expected = chain.OUTPUTS_WEIGHT * outputs_loss + chain.TOKENS_WEIGHT * tokens_loss
    assert own.loss(pixels, [None, None]).item() == pytest.approx(expected.item(), rel=1e-3)


def test_the_chain_brings_the_outputs_closer_to_the_models_own(tiny, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    images = list(torch.nn.functional.interpolate(torch.randn(200, 3, 3, 3, generator=generator), 32, mode="bilinear"))

    def cosine():
        features = vitscope.train_features(tiny, images, steps=60, **OPTIONS)
        return features.details["all_replaced"]["output_cosine"]

    monkeypatch.setattr(chain, "CIRCUIT_SIZES", [None])
    monkeypatch.setattr(chain, "SHARE", 0.5)
    chained = cosine()
    monkeypatch.setattr(chain, "SHARE", 0)
    assert 1 - chained < 0.9 * (1 - cosine())


def test_a_run_that_is_stopped_in_the_chained_phase_ends_as_an_unbroken_one(tiny, photos, tmp_path, monkeypatch):
    unbroken, prepare, seen = vitscope.train_features(tiny, photos, steps=12, **OPTIONS), Chain.prepare, []

    def stopping(own, step):
        seen.append(step)
        if len(seen) == 11:
            raise KeyboardInterrupt
        prepare(own, step)

    monkeypatch.setattr("vitscope.runs.checkpoints.SAVE_EVERY", -1)
    monkeypatch.setattr(Chain, "prepare", stopping)
    with pytest.raises(KeyboardInterrupt):
        vitscope.train_features(tiny, photos, tmp_path, steps=12, **OPTIONS)
    same_weights(vitscope.train_features(tiny, photos, tmp_path, steps=12, **OPTIONS), unbroken)
    assert seen[10:] == [10, 10, 11]


def test_no_view_of_a_held_out_image_is_trained_on(tiny, monkeypatch):
    chains, images = [], [torch.full((3, 32, 32), float(number)) for number in range(20)]
    monkeypatch.setattr(Chain, "prepare", lambda own, step: chains.append(own))
    vitscope.train_features(tiny, images, layers=0, steps=1, **OPTIONS)
    data = chains[0].data
    stored = [round(data.activations.examples[view].read(tiny.preprocess).pixels.mean().item()) for view in data.views]
    assert sorted(stored) == sorted(3 * data.train)
    assert {round(chains[0].view(place).mean().item()) for place in range(200)} == set(data.train)


def test_a_view_crops_and_mirrors_every_frame_alike():
    frame = torch.arange(16.0) + 100 * torch.arange(12.0)[:, None]
    views = [random_view(torch.cat([frame, frame + 5000])[None], 2, np.random.default_rng(seed)) for seed in range(20)]
    for view in views:
        torch.testing.assert_close(view[0, 12:], view[0, :12] + 5000)
    widths = [(view[0, 0, -1] - view[0, 0, 0]).item() for view in views]
    assert min(widths) < 0 < max(widths) and 8 < min(map(abs, widths)) < 13
