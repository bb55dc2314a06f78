import numpy as np
import pytest
import torch
import zoo

from vitscope.data.dataset import read_data
from vitscope.runs.processes import ProcessGroup
from vitscope.sparse import buffer
from vitscope.sparse.activations import Activations, Packed
from vitscope.sparse.base_trainer import BATCH
from vitscope.sparse.buffer import ActivationBuffer, TokenGroups


def test_the_buffer_stays_one_size_and_serves_every_image(tiny, monkeypatch):
    monkeypatch.setattr(buffer, "BUFFER_BYTES", 1)
    source, asked = Activations(tiny, read_data(list(zoo.pixels(200))), [0], 64), []
    read = source.read
    monkeypatch.setattr(source, "read", lambda images: asked.append(images) or read(images))
    batches = ActivationBuffer(source, range(200), 0, ProcessGroup()).batches(0)
    assert {len(next(batches)[0].values) for _ in range(4)} == {BATCH}
    assert {len(images) for images in asked} == {64} and set().union(*asked) == set(range(200))


def test_half_precision_storage_survives_outliers():
    x = torch.tensor([[1e6, -3e5, 2e4], [1e-9, 0, 2e-9]])
    assert torch.allclose(Packed.of(x).unpack(), x, rtol=1e-3, atol=0)


@pytest.mark.parametrize("weight", [1, 16])
def test_the_class_token_is_served_as_often_as_its_weight(tiny, weight):
    def marked(model, pixels, layers):
        return {0: torch.cat([torch.ones(len(pixels), 1, 2), -torch.ones(len(pixels), 16, 2)], dim=1)}

    source = Activations(tiny, read_data(list(zoo.pixels(256))), [0], 64, marked)
    batch = next(ActivationBuffer(source, range(256), 0, ProcessGroup(), weight).batches(0))
    assert (batch[0].values > 0).float().mean().item() == pytest.approx(weight / (weight + 16), abs=0.02)


def test_a_group_has_other_class_tokens_then_its_own_and_then_its_patches():
    groups = TokenGroups.of(ProcessGroup(), has_class_token=True)
    image, token = np.divmod(groups.rows(np.random.default_rng(0), 5, 17, 10).reshape(20, 128), 17)
    assert not token[:, :32].any() and token[:, 32:].all()
    assert (image[:, 16:] == image[:, 16:17]).all() and np.bincount(image[:, 16]).tolist() == [4] * 5
    assert (image[:, :16] != image[:, 16:17]).mean() > 0.5
