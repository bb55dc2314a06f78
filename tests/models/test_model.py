from dataclasses import FrozenInstanceError, fields

import pytest


def test_a_model_and_its_parts_are_frozen(tiny):
    for part in (tiny, tiny.structure, tiny.precision, tiny.provenance, tiny.preprocess):
        for entry in fields(part):
            with pytest.raises(FrozenInstanceError):
                setattr(part, entry.name, getattr(part, entry.name))


def test_deriving_a_model_leaves_the_original_alone(tiny):
    labels = list(tiny.labels)
    derived = tiny.derive(labels=list("abcde"))
    assert derived.labels == list("abcde") and derived.module is tiny.module and tiny.labels == labels
