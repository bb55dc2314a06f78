import json

import pytest
import torch
import zoo
from helpers import same_weights

import vitscope
from vitscope.features.autoencoder import Autoencoder
from vitscope.features.autoencoder_trainer import AutoencoderTrainer, unexplained
from vitscope.features.nested_trainer import SUBSET_SIZES, NestedTrainer
from vitscope.features.training_pipeline import needs_basis
from vitscope.runs.processes import ProcessGroup
from vitscope.sparse.buffer import TokenGroups


@pytest.mark.parametrize(("step", "features"), [(0, 200), (1, 200), (1, 40)])
def test_an_image_is_reconstructed_from_its_strongest_features(step, features):
    tokens = torch.randn(4 * 50, 24, generator=torch.Generator().manual_seed(0))
    coder = Autoencoder.initial(tokens, features, 12, 0)
    trainer = NestedTrainer(coder, 9, None, ProcessGroup(), 0, TokenGroups(50, 2, 0), has_subsets=True)
    trainer.done, codes = step, coder.codes(tokens)
    whole, subsets = codes.dense().view(4, 50, features), []
    for image in range(4):
        strongest = whole[image].norm(dim=0).argsort(descending=True)[: SUBSET_SIZES[(2 * step + image % 2) % 3]]
        subsets.append(whole[image][:, strongest] @ coder.decoder[strongest] + coder.decoder_bias)
    (loss,) = trainer.further_losses(trainer.coder, tokens, codes)
    expected = (torch.cat(subsets) - tokens).square().sum() / 2
    ours, theirs = (torch.autograd.grad(each, list(coder.parameters()), retain_graph=True) for each in (loss, expected))
    torch.testing.assert_close((loss, *ours), (expected, *theirs), rtol=1e-4, atol=1e-3)


@pytest.mark.filterwarnings("ignore:The held-out FVU")
def test_nesting_is_the_default_unless_k_or_an_fvu_is_asked_for(run, tiny_folder, photos):
    def trained(*flags):
        common = "--model", tiny_folder, "--features", 64, "--steps", 10, "--json", "--overwrite"
        summary = json.loads(run("features", "train", photos, *common, *flags)[1])
        return summary["nested"], [layer["k"] for layer in summary["layers"].values()]

    assert trained()[0] and not trained("--max-fvu", 0.15)[0]
    assert trained("--k", 5) == (False, [5] * 3) and trained("--k", 5, "--nested") == (True, [5] * 3)
    assert trained("--nested", "--max-fvu", 0.001) == (True, [21] * 3)


@pytest.mark.filterwarnings("ignore:The held-out FVU")
def test_k_is_steered_to_the_limit_except_in_the_last_block(tiny):
    options = {"features": 64, "steps": 30, "layers": [0, 2], "nested": True, "progress": False}
    loose, tight = (vitscope.train_features(tiny, list(zoo.pixels(100)), max_fvu=fvu, **options) for fvu in (0.7, 0.35))
    assert loose[0].k < tight[0].k < loose[2].k == tight[2].k == 21
    assert tight.scores[0]["fvu"] < 0.35 < loose.scores[0]["fvu"] < 0.7


@pytest.mark.filterwarnings("ignore:The held-out FVU")
def test_two_processes_nest_as_one_does(torchrun, tiny_folder, photos, tmp_path):
    options = "--model", tiny_folder, "--layers", "1,2", "--features", 48, "--steps", 4, "--out", tmp_path / "two"
    torchrun("features", "train", photos, *options)
    alone = vitscope.train_features(tiny_folder, photos, layers=[1, 2], features=48, steps=4, progress=False)
    same_weights(vitscope.load_features(tmp_path / "two"), alone, 0.01)


def test_a_chain_gradient_that_overflowed_is_left_out():
    tokens, decoders = torch.randn(4 * 50, 24, generator=torch.Generator().manual_seed(0)), []
    for overflowed in (False, True):
        coder = Autoencoder.initial(tokens, 200, 12, 0)
        trainer = NestedTrainer(coder, 9, None, ProcessGroup(), 0, TokenGroups(50, 2, 0), has_subsets=True)
        trainer.chain_gradients = [torch.full_like(weight, torch.inf) for weight in coder.parameters() if overflowed]
        trainer.step(tokens)
        decoders.append(coder.decoder)
    assert torch.equal(*decoders)


def spread_tokens(directions, width=48):
    """Two samples of Gaussian tokens that vary equally along so many directions."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.linalg.qr(torch.randn(width, directions, generator=generator)).Q.T
    return torch.randn(2, 2000, directions, generator=generator) @ rows


def test_only_widely_spread_tokens_with_features_to_spare_need_a_basis():
    assert needs_basis(*spread_tokens(48), features=192, fvu_limit=0.15)  # PCA leaves a third
    assert not needs_basis(*spread_tokens(48), features=192, fvu_limit=0.35)
    assert not needs_basis(*spread_tokens(48), features=191, fvu_limit=0.15)
    assert not needs_basis(*spread_tokens(34), features=192, fvu_limit=0.15)
    assert needs_basis(*spread_tokens(400, width=600), features=2400, fvu_limit=0.15)  # 256 components are too few


def test_a_basis_and_its_negative_reconstruct_any_token_from_the_start():
    initial, unseen = spread_tokens(48)
    exact = Autoencoder.initial(initial, 96, 48, 0, with_basis=True)
    torch.testing.assert_close(exact.decode(exact.codes(unseen)), unseen, atol=1e-4, rtol=0)
    plain, with_basis = (Autoencoder.initial(initial, 200, 20, 0, with_basis) for with_basis in (False, True))
    torch.testing.assert_close(with_basis.decoder.norm(dim=1), torch.ones(200))
    assert unexplained(with_basis, unseen) < 0.6 * unexplained(plain, unseen)


@pytest.mark.filterwarnings("ignore:The held-out FVU")
def test_a_block_that_pca_cannot_fit_is_trained_from_a_basis(tiny):
    def pairing(max_fvu):
        options = {"features": 128, "steps": 1, "layers": [1], "nested": True, "progress": False}
        rows = vitscope.train_features(tiny, list(zoo.pixels(20)), max_fvu=max_fvu, **options)[1].decoder
        return (rows[:32] * rows[32:64]).sum(1).mean()

    assert pairing(0.01) < -0.9 and pairing(0.9) > -0.5


@pytest.mark.parametrize(("width", "share"), [(96, 1), (384, 1), (1536, 1 / 8)])
def test_wide_blocks_learn_at_a_lower_rate_than_in_plain_training(width, share):
    coder = Autoencoder.initial(torch.randn(20, width), 8, 2, 0)
    nested = NestedTrainer(coder, 9, None, ProcessGroup(), 0, TokenGroups(50, 2, 0), has_subsets=True)
    assert nested.peak_rates == pytest.approx([share * rate for rate in AutoencoderTrainer(coder, 9).peak_rates])
