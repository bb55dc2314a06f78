import json

import pytest
import torch
import zoo
from helpers import same_weights

import vitscope
from vitscope.features.autoencoder import Autoencoder
from vitscope.features.nested_trainer import SUBSET_SIZES, NestedTrainer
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
    (loss,), expected = trainer.further_losses(tokens, codes), (torch.cat(subsets) - tokens).square().sum() / 2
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
