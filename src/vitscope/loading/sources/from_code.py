"""FILE.py:FUNCTION, for a model that only the user's own code can build."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import reduce
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from torch import nn

from vitscope.errors import InputError, did_you_mean, first_line
from vitscope.loading.adapters import merged
from vitscope.loading.sources.source import Source
from vitscope.runs.keys import digest
from vitscope.tracing.twins import plain


def build(source: Source) -> nn.Module:
    """Call the function, or the class, with `model_args`."""
    file, _, function_name = source.name.rpartition(":")
    path = Path(file).absolute()
    if not path.is_file():
        raise InputError(f"The file {file} does not exist. Check the path.")
    with _running(path):
        script = _imported(path)
    try:
        function = reduce(getattr, function_name.split("."), script)
    except AttributeError as error:
        advice = did_you_mean(function_name, vars(script), "Name the one that returns the model.")
        raise InputError(f"{file} has no function {function_name!r}. {advice}") from error
    with _running(path):
        module = function if isinstance(function, nn.Module) else function(**source.model_args)  # type: ignore[operator]
    if not isinstance(module, nn.Module):
        raise InputError(f"{source.name} returned a {type(module).__name__}. Make it return an nn.Module.")
    module = plain(module)
    if source.file:
        source.file.fill(module, source.name)
    return merged(module).to(source.dtype)


def _imported(path: Path) -> ModuleType:
    name = f"_vitscope_model_{digest(str(path))}"  # the file's own name could hide an installed package
    spec = spec_from_file_location(name, path)
    assert spec is not None
    script = sys.modules[name] = module_from_spec(spec)
    # The module's loader is not used, because its cached bytecode misses a change made within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(script))
    return script


@contextmanager
def _running(path: Path) -> Iterator[None]:
    """Let the file import modules from its folder, as a script can. What it prints goes to stderr, not into --json."""
    sys.path.insert(0, str(path.parent))
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise InputError(
            f"{place}: {type(error).__name__}: {first_line(error)}. "
            "Fix the code, or give its arguments as --model-args."
        ) from error
    finally:
        sys.path.remove(str(path.parent))
