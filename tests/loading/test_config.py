"""The options of `load`, and the choice of a device."""

import inspect
from dataclasses import fields

import pytest
import torch

import vitscope
from vitscope.loading.config import LoadConfig
from vitscope.loading.placement import pick_device


def test_load_takes_exactly_the_options_of_its_config():
    _, *parameters = inspect.signature(vitscope.load).parameters.values()
    assert {each.name: each.default for each in parameters} == {each.name: each.default for each in fields(LoadConfig)}


def test_options_that_cannot_be_used(tiny):
    with pytest.raises(vitscope.InputError, match="loaded already"):
        vitscope.load(tiny, mean=0)
    with pytest.raises(vitscope.InputError, match="--in-channels is 'two'"):
        vitscope.load(tiny.module, in_channels="two")


@pytest.mark.parametrize(
    ("accelerator", "rank", "asked", "expected"),
    [
        (None, None, None, "cpu"),
        (None, "1", "auto", "cpu"),
        ("mps", None, None, "mps"),
        ("cuda", None, None, "cuda"),
        ("cuda", "3", None, "cuda:1"),
        ("cuda", "1", "cuda", "cuda:1"),
        ("cuda", "1", "cpu", "cpu"),
    ],
)
def test_the_default_device_is_the_accelerator_and_each_process_gets_its_own(
    monkeypatch, accelerator, rank, asked, expected
):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: accelerator and torch.device(accelerator))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    if rank:
        monkeypatch.setenv("LOCAL_RANK", rank)
    assert pick_device(asked) == torch.device(expected)
