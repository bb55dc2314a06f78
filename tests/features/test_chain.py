"""The chained phase of nested training, and the views that it runs on."""

import numpy as np
import pytest
import timm
import torch
import zoo
from helpers import check_resuming, same_weights

import vitscope
from vitscope.data.dataset import read_data, read_pixels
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
    codes = coder.codes(tokens.flatten(0, 1))
    decoded = as_circuit(coder, codes, baseline, gradient, torch.arange(64) < torch.tensor([[3], [64], [12]]))
    for image, size in enumerate([3, 60, 12]):
        change = coder.codes(tokens[image]).dense() - baseline
        kept = (gradient[image] @ coder.decoder.T * change).sum(0).topk(size).indices
        expected = baseline @ coder.decoder + change[:, kept] @ coder.decoder[kept] + coder.decoder_bias
        torch.testing.assert_close(decoded[image], expected)


def test_the_loss_is_that_of_all_reconstructions_together(tiny, photos, monkeypatch):
    chains, prepare = [], Chain.prepare
    monkeypatch.setattr(Chain, "prepare", lambda own, step: chains.append(own) or prepare(own, step))
    features, pixels = vitscope.train_features(tiny, photos, steps=4, **OPTIONS), zoo.pixels(2)
    trained, unchanged = chains[0], tiny.hidden_states(pixels, [0, 1, 2])

    x, tokens_loss = unchanged[0], 0
    for layer, coder in features.items():
        tokens, mean, std = standardise(tiny.blocks[layer](x) if layer else x)
        decoded = coder.decode(coder.codes(tokens.flatten(0, 1))).view_as(x)
        error = (decoded - standardise(unchanged[layer]).tokens).square().sum(2).mean(1).sum()
        x, tokens_loss = std * decoded + mean, tokens_loss + error / trained.spread.token_variances[layer]
    error = (tiny.read_out(x, pixels.shape) - tiny.predict(pixels)).square().sum()
    trained_on = read_pixels([read_data(photos)[index] for index in trained.data.train], tiny.preprocess)
    outputs_loss = error / tiny.predict(trained_on).var(0, correction=0).sum()
    expected = chain.OUTPUTS_WEIGHT * outputs_loss + chain.TOKENS_WEIGHT * tokens_loss
    assert trained.loss(pixels, [None, None]).item() == pytest.approx(expected.item(), rel=1e-3)
    assert trained.loss(pixels, [64, 64]).item() == pytest.approx(expected.item(), rel=1e-3)


@pytest.mark.parametrize("batch_size", [3, 8])
def test_whole_images_may_share_a_batch_with_circuits(tiny, photos, monkeypatch, batch_size):
    gradients, batches, loss, prepare = [], [], Chain.loss, Chain.prepare
    monkeypatch.setattr(Chain, "loss", lambda self, pixels, sizes: batches.append(sizes) or loss(self, pixels, sizes))

    def both_ways(self, step):
        for mixes_sizes in (False, True):
            self.mixes_sizes = mixes_sizes
            prepare(self, step)
            flat = [gradient.flatten() for trainer in self.trainers for gradient in trainer.chain_gradients]
            gradients.append(torch.cat(flat))

    monkeypatch.setattr(Chain, "prepare", both_ways)
    vitscope.train_features(tiny, photos, steps=4, batch_size=batch_size, **OPTIONS)
    zoo.assert_same(*gradients, 1e-4)
    assert None in batches[-1] and any(batches[-1])


def test_the_chain_brings_the_outputs_closer_to_the_models_own(tiny, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    images = torch.nn.functional.interpolate(torch.randn(1200, 3, 3, 3, generator=generator), 32, mode="bilinear")
    seen, unseen = images[:200], images[200:]

    def error():
        x = tiny.hidden_states(unseen, [0])[0]
        for layer, coder in vitscope.train_features(tiny, list(seen), steps=120, **OPTIONS).items():
            x = coder.reconstruct(tiny.blocks[layer](x) if layer else x)
        return (tiny.read_out(x, unseen.shape) - tiny.predict(unseen, 200)).square().mean()

    monkeypatch.setattr(chain, "CIRCUIT_SIZES", [None])
    monkeypatch.setattr(chain, "SHARE", 0.5)
    chained = error()
    monkeypatch.setattr(chain, "SHARE", 0)
    assert chained < 0.9 * error()


def test_a_run_that_is_stopped_in_the_chained_phase_ends_as_an_unbroken_one(tiny, photos, tmp_path, monkeypatch):
    seen, prepare = [], Chain.prepare
    monkeypatch.setattr(Chain, "prepare", lambda own, step: seen.append(step) or prepare(own, step))
    check_resuming(lambda out: vitscope.train_features(tiny, photos, out, steps=12, **OPTIONS), tmp_path, step=10)
    assert seen == [9, 10, 11, 9, 10, 10, 11]  # unbroken, stopped, and resumed


def test_each_image_of_the_last_quarter_runs_once_at_its_own_size(tiny, photos, monkeypatch):
    seen, loss = [], Chain.loss

    def recorded(own, pixels, sizes):
        seen.extend(zip(pixels[:, 0, 0, 0].tolist(), sizes, strict=True))
        return loss(own, pixels, sizes)

    def numbered(own, places):
        return torch.cat([zoo.pixels(1).index_fill(3, torch.tensor(0), place) for place in places])

    monkeypatch.setattr(Chain, "views", numbered)
    monkeypatch.setattr(Chain, "loss", recorded)
    vitscope.train_features(tiny, photos, steps=8, batch_size=2, **OPTIONS)
    assert sorted(seen) == [(place, chain.CIRCUIT_SIZES[place % 6]) for place in range(6 * 8, 8 * 8)]


def test_streaming_gives_the_same_chain(tiny, photos):
    options = OPTIONS | {"steps": 4, "batch_size": 1}
    same_weights(*(vitscope.train_features(tiny, photos, stream=stream, **options) for stream in (False, True)))


class Wrapped(torch.nn.Module):
    def __init__(self, run):
        super().__init__()
        sizes = {"img_size": 32, "patch_size": 8, "num_classes": 5, "embed_dim": 32, "depth": 3, "num_heads": 4}
        self.vit, self.run = zoo.shaken(timm.models.VisionTransformer(**sizes)), run

    def forward(self, pixels):
        vit = self.vit
        return self.run(vit.blocks, vit._pos_embed(vit.patch_embed(pixels)), lambda x: vit.forward_head(vit.norm(x)))


def one_image_at_a_time(blocks, x, head):
    return head(blocks(x)).view(1, 5)


def first_block_without_gradients(blocks, x, head):
    with torch.no_grad():
        x = blocks[1](blocks[0](x))
    return head(blocks[2](x))


def changing_the_stream_in_place(blocks, x, head):
    for block in blocks:
        x[:, :1] += 1
        x = block(x)
    return head(x)


def almost_constant_outputs(blocks, x, head):
    return (head(blocks(x)) + 12 * torch.eye(5, dtype=x.dtype)[0]).softmax(-1)


@pytest.mark.parametrize(
    ("run", "dtype"),
    [
        (one_image_at_a_time, torch.float32),
        (first_block_without_gradients, torch.float32),
        (changing_the_stream_in_place, torch.float32),
        (almost_constant_outputs, torch.float16),
    ],
)
def test_unusual_models_train(run, dtype):
    model = vitscope.load(Wrapped(run).to(dtype), image_size=32, mean=0.5, std=0.5)
    features = vitscope.train_features(model, list(zoo.pixels(6)), steps=4, **OPTIONS)
    assert all(coder.decoder.isfinite().all() for coder in features.values())


def test_features_from_another_nested_method_are_not_taken_for_a_repeat(tiny, photos, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("vitscope.api.features.NESTED_METHOD", "True")
        vitscope.train_features(tiny, photos, tmp_path / "f", steps=1, **OPTIONS)
    with pytest.raises(vitscope.InputError, match="--overwrite"):
        vitscope.train_features(tiny, photos, tmp_path / "f", steps=1, **OPTIONS)


def test_no_view_of_a_held_out_image_is_trained_on(tiny_folder, monkeypatch):
    tiny = vitscope.load(tiny_folder, device="cpu", mean=0, std=1)
    chains, images = [], [torch.full((3, 32, 32), float(number)) for number in range(20)]
    monkeypatch.setattr(Chain, "prepare", lambda own, step: chains.append(own))
    vitscope.train_features(tiny, images, steps=4, **OPTIONS)
    data = chains[0].data
    stored = [round(data.activations.examples[view].read(tiny.preprocess).pixels.mean().item()) for view in data.views]
    assert sorted(stored) == sorted(3 * data.train)
    assert {round(view.mean().item()) for view in chains[0].views(range(200))} == set(data.train)


def test_a_view_crops_and_mirrors_every_frame_alike():
    frame = torch.arange(16.0) + 100 * torch.arange(12.0)[:, None]
    views = [random_view(torch.cat([frame, frame + 5000])[None], 2, np.random.default_rng(seed)) for seed in range(20)]
    for view in views:
        torch.testing.assert_close(view[0, 12:], view[0, :12] + 5000)
    widths = [(view[0, 0, -1] - view[0, 0, 0]).item() for view in views]
    assert min(widths) < 0 < max(widths) and 8 < min(map(abs, widths)) < 13
