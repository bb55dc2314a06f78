"""What the docs of a release showed keeps working. Names, optional arguments, flags and keys may be added."""

import inspect
import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
from helpers import commands
from safetensors.numpy import load_file

import vitscope

DOCUMENTED = tomllib.loads(Path(__file__).with_name("documented.toml").read_text(encoding="utf-8"))


def changes(documented, function):
    """The ways in which a call that fits the documented arguments could fail, or mean something else."""
    old = inspect.signature(eval(f"(lambda {documented}: None)")).parameters
    new = inspect.signature(function).parameters
    faults = []
    for place, (name, was) in enumerate(old.items()):
        if name not in new:
            faults.append(f"{name} is gone")
        elif was.kind is not was.KEYWORD_ONLY and (new[name].kind, list(new).index(name)) != (was.kind, place):
            faults.append(f"{name} has moved")
        elif was.default is not was.empty and new[name].default != was.default:
            faults.append(f"{name} has the default {new[name].default!r}, not {was.default!r}")
    required = [name for name, parameter in new.items() if parameter.default is parameter.empty]
    return faults + [f"{name} is new and required" for name in required if name not in old]


@pytest.mark.parametrize(
    ("function", "passes"),
    [
        (lambda a, b=1, more=2, *, c=3, other=4: None, True),
        (lambda a=0, b=1, *, c=3: None, True),
        (lambda a, b=1: None, False),
        (lambda renamed, b=1, *, c=3: None, False),
        (lambda a, more=2, b=1, *, c=3: None, False),
        (lambda a, *, b=1, c=3: None, False),
        (lambda a, b, *, c=3: None, False),
        (lambda a, b=10, *, c=3: None, False),
        (lambda a, b=1, *, c=3, needed: None, False),
    ],
)
def test_only_additions_pass(function, passes):
    assert (not changes("a, b=1, *, c=3", function)) == passes


def test_public_names():
    assert {*DOCUMENTED["arguments"], "Audit", "Explanation", "InputError", "Model"} <= set(vitscope.__all__)
    assert issubclass(vitscope.InputError, ValueError)


@pytest.mark.parametrize("name", DOCUMENTED["arguments"])
def test_arguments(name):
    assert not changes(DOCUMENTED["arguments"][name], getattr(vitscope, name))


def test_the_import_path_of_raso():
    from vitscope.compact.raso import RASO

    assert not changes("optimiser, weight=0.3", RASO) and not changes("self, primary, auxiliary", RASO.step)


def spelled(parameter):
    """An argument or a flag, in the notation of documented.toml."""
    dots = "..." * (parameter.multiple or parameter.nargs == -1)
    if parameter.param_type_name == "argument":
        return f"{parameter.name.upper()}{dots}" if parameter.required else f"[{parameter.name.upper()}{dots}]"
    names = "/".join(parameter.opts + parameter.secondary_opts)
    if parameter.is_flag:
        return names + "=on" * (parameter.default is True)
    default = parameter.default.as_posix() if isinstance(parameter.default, Path) else parameter.default
    return f"{names}{dots}={'REQUIRED' if parameter.required else '' if default is None else default}"


@pytest.mark.parametrize("name", DOCUMENTED["commands"])
def test_flags(name):
    groups = DOCUMENTED["flag_groups"]
    old = [flag for word in DOCUMENTED["commands"][name].split() for flag in groups.get(word, word).split()]
    new = [spelled(parameter) for parameter in commands()[name].params]
    assert not set(old) - set(new)
    assert [word for word in new if word[0] != "-"] == [word for word in old if word[0] != "-"]
    assert not [word for word in new if word.endswith("=REQUIRED") and word not in old]


@pytest.mark.parametrize("method", DOCUMENTED["methods"])
def test_methods(tour, method):
    assert not changes(DOCUMENTED["methods"][method], eval(method, dict(tour.returned)))


@pytest.mark.parametrize("result", DOCUMENTED["attributes"])
def test_attributes(tour, result):
    found = eval(result, dict(tour.returned))
    assert not [name for name in DOCUMENTED["attributes"][result].split() if not hasattr(found, name)]


def inside(value, steps):
    for step in steps:
        value = value[int(step) if isinstance(value, list) else step]
    return value


@pytest.mark.parametrize("place", DOCUMENTED["printed"])
def test_printed_keys(tour, place):
    assert not set(DOCUMENTED["printed"][place].split()) - set(inside(tour.printed, place.split(":")))


READERS = {".json": lambda file: json.loads(file.read_bytes()), ".npz": np.load, ".safetensors": load_file}


@pytest.mark.parametrize("place", DOCUMENTED["files"])
def test_files(tour, place):
    pattern, *steps = place.split(":")
    (file,) = tour.folder.glob(pattern)
    if keys := DOCUMENTED["files"][place].split():
        assert not set(keys) - set(inside(READERS[file.suffix](file), steps))
