"""The options that every command which trains sparse coders has."""

from dataclasses import dataclass

from vitscope.errors import InputError
from vitscope.runs.config import SampleConfig, option


@dataclass(frozen=True, kw_only=True)
class TrainingConfig(SampleConfig):
    stream: bool = option(False, "Store no activations on disk, and run the model again on each pass over the images.")
    keep_activations: bool = option(False, "Leave the stored activations in --out, so that another run can reuse them.")


def check_k_fits(k: int, features: int) -> None:
    if k > features:
        raise InputError(f"k is {k}, but there are only {features} features. Give a smaller --k.")
