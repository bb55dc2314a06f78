"""Loading from the Hugging Face hub, and from its cache at once if the hub cannot be reached.

huggingface_hub honours HF_HUB_OFFLINE. Without that variable, though, it retries each file for half a minute, and waits
for ever on a network that drops connections. So one request with a time limit decides whether to use only the cache.
"""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from vitscope.errors import InputError

T = TypeVar("T")
TIMEOUT = 10  # seconds


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide transformers' loading bars and reports. The problems that matter are raised as errors instead."""
    from transformers.utils import logging as transformers_logging

    hub = logging.getLogger("huggingface_hub")
    verbosity, level = transformers_logging.get_verbosity(), hub.level
    transformers_logging.set_verbosity_error()
    hub.setLevel(logging.ERROR)
    hook = transformers_logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        hub.setLevel(level)
        transformers_logging.set_tqdm_hook(hook)


def is_reachable(name: str) -> bool:
    """Whether the hub answers a request about this repository. A refusal is an answer too."""
    from huggingface_hub import get_session, hf_hub_url

    try:
        get_session().head(hf_hub_url(name, "config.json"), timeout=TIMEOUT)
    except Exception:  # each transport fails in ways of its own
        return False
    return True


@dataclass(frozen=True)
class Repository:
    """A hub id at some revision, or a folder."""

    name: str
    revision: str | None = None

    @cached_property
    def options(self) -> dict[str, Any]:
        """The arguments for `from_pretrained` and `hf_hub_download`."""
        if not self.name or os.path.isdir(self.name):
            return {"local_files_only": True}
        return {"revision": self.revision or "main", "local_files_only": not is_reachable(self.name)}

    def commit(self) -> str | None:
        """Return the commit of a hub model that has just been loaded, or None for a folder."""
        from huggingface_hub import try_to_load_from_cache

        for file in () if os.path.isdir(self.name) else ("config.json", "adapter_config.json"):
            if isinstance(path := try_to_load_from_cache(self.name, file, revision=self.revision), str):
                return Path(path).parent.name
        return None


def repositories_of(module: nn.Module) -> list[Repository]:
    """Return the places to look for a model's processor and tokenizer. An adapter comes before its base model."""
    if hasattr(module, "repositories"):
        return list(getattr(module, "repositories", ()))
    name = getattr(module, "name_or_path", "")
    return [Repository(name)] if name else []


def read_first(repositories: Sequence[Repository], read: Callable[..., T]) -> T:
    """Call `read` like `from_pretrained` on each repository in turn, and return the first result."""
    if not repositories:
        raise OSError("the model was not loaded from a folder or the hub")
    with quiet_transformers():
        for repository in repositories[:-1]:
            with suppress(OSError, ValueError, TypeError, AttributeError):
                return read(repository.name, trust_remote_code=False, **repository.options)
        return read(repositories[-1].name, trust_remote_code=False, **repositories[-1].options)


def hub_file(name: str, file: str, revision: str | None) -> Path | None:
    """Return the path of a hub repository's file, downloading it if needed, or None if it is unavailable."""
    from huggingface_hub import hf_hub_download

    try:
        with quiet_transformers():
            return Path(hf_hub_download(name, file, **Repository(name, revision).options))
    except Exception as error:  # each transport fails in ways of its own
        check_access(error, name)
        return None


def check_access(error: BaseException | None, name: str) -> None:
    """If another library's error was caused by a gated model or an unknown revision, raise one that says so."""
    from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

    repository = name.removeprefix("hf-hub:").partition("@")[0]
    while error is not None:
        if isinstance(error, GatedRepoError):
            raise InputError(
                f"{repository} is gated. Accept its terms at huggingface.co, and log in with 'hf auth login'."
            ) from error
        if isinstance(error, RevisionNotFoundError):
            raise InputError(f"{repository} has no such revision. Give --revision a branch, tag or commit.") from error
        error = error.__cause__ or error.__context__


def check_obtainable(location: str | None, name: str) -> None:
    """Raise if a model is neither cached nor reachable. timm and open_clip would retry for a minute first.

    Args:
        location: The model's place on the hub as those libraries write it: OWNER/NAME, with any /FILE and @REVISION.
        name: What the message calls the model.
    """
    from huggingface_hub import constants

    if repository := _repository_of(location):
        files = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}").glob("snapshots/*/*")
        has_weights = any(file.suffix in (".safetensors", ".bin", ".pth") for file in files)
        if not has_weights and not is_reachable(repository):
            raise InputError(f"{name} is not cached, and the hub is out of reach. Connect, or give --weights FILE.")


@contextmanager
def offline_if_unreachable(location: str | None) -> Iterator[None]:
    """For timm, which takes no `local_files_only`. `location` is as in `check_obtainable`."""
    from huggingface_hub import constants

    repository, was_offline = _repository_of(location), constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = was_offline or bool(repository and not is_reachable(repository))
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline


def _repository_of(location: str | None) -> str:
    return "/".join((location or "").partition("@")[0].split("/")[:2])
