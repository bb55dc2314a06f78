"""An extension for the API reference: show a default such as `SampleConfig.batch_size` as its value, 8.

mkdocstrings reads the source without running it, so it would otherwise show only the name.
"""

from typing import Any

import griffe


class ShowDefaults(griffe.Extension):
    def on_function(self, *, func: griffe.Function, **_: Any) -> None:
        for parameter in func.parameters:
            if isinstance(parameter.default, griffe.ExprAttribute | griffe.ExprName):
                path = parameter.default.canonical_path
                if ".config." in path:  # these modules import no torch
                    parameter.default = repr(griffe.dynamic_import(path))
