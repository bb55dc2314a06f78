"""The options of `probe`."""

from dataclasses import dataclass

from vitscope.runs.config import SampleConfig, option


@dataclass(frozen=True, kw_only=True)
class ProbeConfig(SampleConfig):
    multi_label: bool = option(
        False, "Fit a separate yes or no for each label. The table then lists an image's labels as cat;dog."
    )
