import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src/vitscope"


def test_the_wheel_holds_every_template_and_sample(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    files = [
        path
        for path in SOURCE.rglob("*")
        if path.is_file() and path.suffix in (".py", ".pyi", ".html", ".js", ".css", ".png", ".toml")
    ]
    with zipfile.ZipFile(wheel) as archive:
        assert {path.relative_to(SOURCE.parent).as_posix() for path in files} <= set(archive.namelist())
