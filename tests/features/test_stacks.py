"""Autoencoders that take their steps in a stack end as they would alone."""

import pytest
import torch
from zoo import assert_same

from vitscope.features import stacks
from vitscope.features.autoencoder import Autoencoder, standardise
from vitscope.features.autoencoder_trainer import AutoencoderTrainer, backward_together
from vitscope.features.nested_trainer import NestedTrainer
from vitscope.features.stacks import StackedCoders, TrainerStack, in_stacks
from vitscope.runs.processes import ProcessGroup
from vitscope.sparse.activations import Packed
from vitscope.sparse.base_trainer import BATCH, DEAD_AFTER
from vitscope.sparse.buffer import TokenGroups

WIDTH, TOKENS = 24, 4 * 53  # no multiple of 8, so that a sample of all the tokens is not one of each block's


def batch_of(step, blocks=3):
    tokens = torch.randn(blocks, TOKENS, WIDTH, generator=torch.Generator().manual_seed(step))
    return dict(enumerate(map(Packed.of, tokens)))


def trainer_of(layer, nested, k=6, features=200, dead=0, has_subsets=True):
    coder = Autoencoder.initial(standardise(batch_of(layer)[0].unpack()).tokens, features, k, layer)
    coder.encoder_bias.copy_(torch.linspace(-0.1, 0.1, features))
    coder.encoder_bias[:dead] = -3
    if nested:
        trainer = NestedTrainer(coder, 9, None, ProcessGroup(), layer, TokenGroups(53, 2, 4), has_subsets)
    else:
        trainer = AutoencoderTrainer(coder, 9, layer=layer)
    trainer.idle[:dead] = DEAD_AFTER
    return trainer


def three_trainers(nested):
    """With no dead features, fewer than the auxiliary loss takes, and more. The largest k meets negative scores."""
    return [trainer_of(layer, nested, k, dead=dead) for layer, (k, dead) in enumerate([(6, 0), (150, 5), (20, 40)])]


@pytest.mark.parametrize("nested", [False, True])
def test_each_autoencoder_gets_its_own_gradient(nested):
    alone, together, batch = three_trainers(nested), three_trainers(nested), batch_of(9)
    tokens = [trainer.read(batch) for trainer in alone]
    fired = backward_together(together, StackedCoders([trainer.coder for trainer in together]), torch.cat(tokens))
    for one, other, own_tokens, own_fired in zip(alone, together, tokens, fired, strict=True):
        assert_same(one.backward(own_tokens), own_fired, 1e-5)
        for ours, theirs in zip(one.coder.parameters(), other.coder.parameters(), strict=True):
            assert_same(ours.grad, theirs.grad, 1e-5)


@pytest.mark.parametrize("nested", [False, True])
def test_steps_in_a_stack_end_as_steps_alone_do(nested):
    alone, together = three_trainers(nested), three_trainers(nested)
    stack = TrainerStack(together)
    for step in range(4):
        for learner in [*alone, stack]:
            learner.train_on(batch_of(step))
        alone[0].coder.k = together[0].coder.k = 7 + step  # as the search for k does
    for one, other in zip(alone, together, strict=True):
        assert one.fvu == pytest.approx(other.fvu, rel=1e-4) and one.fvu != 1 and one.done == other.done == 4
        assert torch.equal(one.idle, other.idle)
        assert_same(one.coder.decoder, other.coder.decoder, 1e-3)


@pytest.mark.parametrize(
    ("device", "room", "expected"),
    [
        ("cuda", 99, [[0, 1, 2], [3, 4], [5], [6], [7]]),
        ("cuda", 2, [[0, 1], [2], [3, 4], [5], [6], [7]]),
        ("cuda", 0, [[layer] for layer in range(8)]),
        ("cpu", 99, [[layer] for layer in range(8)]),
    ],
)
def test_only_dense_neighbours_of_one_kind_are_stacked_where_there_is_room(monkeypatch, device, room, expected):
    sizes = [(200, 50)] * 3 + [(100, 50)] * 3 + [(300, 2)] * 2
    trainers = [trainer_of(at, True, k, features, has_subsets=at != 5) for at, (features, k) in enumerate(sizes)]
    for trainer in trainers:
        trainer.device = torch.device(device)
    monkeypatch.setattr(stacks, "free_memory", lambda device: room * stacks.ROOM * BATCH * 200)
    layers = [[trainer.layer for trainer in getattr(learner, "trainers", [learner])] for learner in in_stacks(trainers)]
    assert layers == expected


def test_a_stack_stops_growing_once_it_is_large(monkeypatch):
    trainers = [trainer_of(layer, False, k=50) for layer in range(4)]
    for trainer in trainers:
        trainer.device = torch.device("cuda")
    monkeypatch.setattr(stacks, "free_memory", lambda device: 2**40)
    monkeypatch.setattr(stacks, "MOST_SCORES", 2 * BATCH * 200)
    assert [len(stack.trainers) for stack in in_stacks(trainers)] == [2, 2]
