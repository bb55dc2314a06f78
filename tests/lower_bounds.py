"""Print pip constraints that hold each of the package's own dependencies at its lower bound, for `make oldest`."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
for requirement in project["dependencies"] + extras:
    print(requirement.partition(",")[0].replace(">=", "=="))
