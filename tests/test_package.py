import ast
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src/vitscope"
LAYERS = [
    "cli",
    "api",
    "report",
    "circuits",
    "compact",
    "features",
    "metrics",
    "attribution",
    "rules",
    "models",
    "data",
]


def test_the_wheel_holds_every_template_and_sample(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    files = [
        path
        for path in SOURCE.rglob("*")
        if path.is_file() and path.suffix in (".py", ".html", ".js", ".css", ".png", ".toml")
    ]
    with zipfile.ZipFile(wheel) as archive:
        assert {path.relative_to(SOURCE.parent).as_posix() for path in files} <= set(archive.namelist())


def test_imports_point_down():
    for path in SOURCE.glob("*/**/*.py"):
        above = LAYERS[: LAYERS.index(path.relative_to(SOURCE).parts[0])]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("vitscope."):
                assert node.module.split(".")[1] not in above, f"{path.name} imports {node.module}"
