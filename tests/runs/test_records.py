"""The bases of every result and every config."""

import copy
import json
import operator
import pickle
from dataclasses import FrozenInstanceError, dataclass

import pytest
import torch

from vitscope import InputError
from vitscope.runs.config import SampleConfig
from vitscope.runs.records import Record, optional


@dataclass(frozen=True, eq=False)
class Score(Record):
    value: float
    note: str | None = optional()


@dataclass(frozen=True, eq=False)
class Loss(Record):
    value: float


@dataclass(frozen=True, eq=False)
class Heatmap(Record):
    relevance: torch.Tensor

    def summary(self):
        return {"total": self.relevance.sum().item()}


CHANGES = {
    "set a key": lambda record: operator.setitem(record, "value", 2),
    "delete a key": lambda record: operator.delitem(record, "value"),
    "|=": lambda record: operator.ior(record, {"value": 2}),
    "clear": lambda record: record.clear(),
    "pop": lambda record: record.pop("value"),
    "popitem": lambda record: record.popitem(),
    "setdefault": lambda record: record.setdefault("other", 2),
    "update": lambda record: record.update(value=2),
    "set a field": lambda record: setattr(record, "value", 2),
    "delete a field": lambda record: delattr(record, "value"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_record_refuses_every_change(change):
    record = Score(1)
    with pytest.raises((TypeError, FrozenInstanceError), match=r"read-only|cannot (assign to|delete) field"):
        CHANGES[change](record)
    assert record.value == 1 and dict(record) == {"value": 1}


def test_a_record_is_its_own_json():
    assert json.dumps([Score(1), Score(1, "low")]) == '[{"value": 1}, {"value": 1, "note": "low"}]'


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda record: pickle.loads(pickle.dumps(record))])
def test_a_record_survives_copying_and_pickling(duplicate):
    score, heatmap = duplicate(Score(1, "low")), duplicate(Heatmap(torch.ones(2)))
    assert score == Score(1, "low") and score.note == score["note"] == "low"
    assert type(heatmap) is Heatmap and heatmap["total"] == 2 and heatmap.relevance.tolist() == [1, 1]
    with pytest.raises(TypeError, match="read-only"):
        score["value"] = 2


def test_records_of_different_types_or_tensors_differ():
    assert Score(1) == Score(1) == {"value": 1} == Loss(1)
    assert Score(1) != Loss(1) and Score(1) != Score(2) and not operator.eq(Score(1), Loss(1))
    assert Heatmap(torch.tensor([0, 1])) != Heatmap(torch.tensor([1, 0]))


def test_a_config_checks_each_minimum():
    assert SampleConfig(batch_size=1, limit=None, seed=0).limit is None
    for name, value, minimum in (("batch_size", 0, 1), ("limit", 0, 1), ("seed", -1, 0)):
        with pytest.raises(InputError, match=f"{name} is {value}. Give {minimum} or more"):
            SampleConfig(**{name: value})
