import json

import pytest
import torch
from helpers import same_weights

import vitscope
from vitscope.features.autoencoder import Autoencoder
from vitscope.features.nested_trainer import SUBSET_SIZES, NestedTrainer
from vitscope.runs.processes import ProcessGroup
from vitscope.sparse.buffer import TokenGroups


@pytest.mark.parametrize("step", [0, 1])
def test_an_image_is_reconstructed_from_its_strongest_features(step):
    tokens = torch.randn(4 * 50, 24, generator=torch.Generator().manual_seed(0))
    coder = Autoencoder.initial(tokens, 200, 12, 0)
    trainers = [NestedTrainer(coder, 9, ProcessGroup(), 0, last, TokenGroups(50, 2, 0)) for last in (False, True)]
    trainers[0].done, codes = step, coder.codes(tokens)
    used, whole = (part.dense().view(4, 50, 200) for part in (trainers[0].used(codes), codes))
    for image in range(4):
        strongest = whole[image].norm(dim=0).topk(SUBSET_SIZES[2 * step + image % 2] or 200).indices
        assert torch.equal(used[image], whole[image] * torch.zeros(200).index_fill(0, strongest, 1))
    assert trainers[1].used(codes) is codes


def test_nesting_is_the_default_unless_k_or_an_fvu_is_asked_for(run, tiny_folder, photos):
    def trained(*flags):
        common = "--model", tiny_folder, "--features", 64, "--steps", 2, "--json", "--overwrite"
        summary = json.loads(run("features", "train", photos, *common, *flags)[1])
        return summary["nested"], [layer["k"] for layer in summary["layers"].values()]

    assert trained() == (True, [8, 8, 21])
    assert trained("--k", 5) == (False, [5] * 3) and trained("--k", 5, "--nested") == (True, [5] * 3)
    with pytest.warns(UserWarning, match="FVU"):
        assert not vitscope.train_features(tiny_folder, photos, steps=2, max_fvu=0.15, progress=False).details["nested"]
    assert "--max-fvu" in run("features", "train", photos, "--nested", "--max-fvu", 0.15, "--model", tiny_folder)[2]


def test_two_processes_nest_as_one_does(torchrun, tiny_folder, photos, tmp_path):
    options = "--model", tiny_folder, "--layers", 1, "--features", 48, "--steps", 4, "--out", tmp_path / "two"
    torchrun("features", "train", photos, *options)
    alone = vitscope.train_features(tiny_folder, photos, layers=1, features=48, steps=4, progress=False)
    same_weights(vitscope.load_features(tmp_path / "two"), alone, 0.01)
