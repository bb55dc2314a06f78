from pathlib import Path

import vitscope
from vitscope.cli import options as o
from vitscope.cli.output import print_result
from vitscope.data.config import SampleDataConfig


@o.takes(SampleDataConfig)
def sample_data(options: o.Values, out: o.Out = Path("vitscope-out/sample-data"), json: o.Json = False) -> None:
    """Draw a small labelled data set with a planted shortcut, for the tutorial."""
    print_result(vitscope.sample_data(out, **options), json)
