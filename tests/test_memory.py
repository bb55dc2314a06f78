"""Work frees its tensors at once. The garbage collector counts objects and not bytes, so it may come too late."""

import gc

import pytest
import talkers
import torch
import zoo

import vitscope
from vitscope.attribution.registry import METHODS

PIXELS = zoo.pixels(4)


def tensors_in_reference_cycles(work):
    """The shapes of the tensors that only the garbage collector can free after `work`."""
    work()  # lazy imports make cycles of their own
    gc.freeze()  # leave out what is older than the work
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        work()
        gc.collect()
        return [tuple(found.shape) for found in gc.garbage if type(found) is torch.Tensor]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.unfreeze()


def test_a_prediction_frees_its_tensors(tiny):
    assert tensors_in_reference_cycles(lambda: tiny.predict(PIXELS)) == []


@pytest.mark.parametrize("method", sorted(set(METHODS) - {"activation-map", "evidence"}))  # not for this model
def test_a_heatmap_frees_its_tensors(tiny, method):
    assert tensors_in_reference_cycles(lambda: vitscope.explain(tiny, PIXELS[0], method=method)) == []


def test_the_heatmaps_of_an_answer_free_their_tensors():
    model, photo = talkers.model("llava"), talkers.photo()
    assert tensors_in_reference_cycles(lambda: vitscope.explain(model, photo, prompt="Who?", answer="cat")) == []


def test_a_circuit_frees_its_tensors(tiny_features):
    assert tensors_in_reference_cycles(lambda: vitscope.circuit(tiny_features, PIXELS[0], nodes=2)) == []


@pytest.mark.parametrize("train", [vitscope.train_features, vitscope.train_transcoder])
def test_training_frees_its_tensors(tiny, photos, train):
    assert tensors_in_reference_cycles(lambda: train(tiny, photos, features=16, k=4, steps=4, progress=False)) == []
