"""The examples of the guides and the docstrings run, with tiny models and small sizes in place of the real ones."""

import ast
import inspect
import json
import re
import shlex
import shutil
import textwrap
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import zoo
from audits import planted
from helpers import commands, draw_photos, shrink_images, wrapped_functions
from PIL import Image

import vitscope

ROOT = Path(__file__).parents[1]
GUIDES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "docs/tutorial.ipynb"]
# Replacements in the text of an example, for what the tiny model lacks.
SMALLER = {
    r"google/vit-base-patch16-224|facebook/dinov2-small|microsoft/swin[\w-]+": "./my-vit",
    r"L\d+#(\d)\d*": r"L1#\1",
    r"7-11": "1-2",
    r"(vitscope (explain|evaluate)\b(?!.*--(model|features)))": r"\1 --model ./my-vit",
    r"--layers [\d,-]+": "--layers 1",
    r"layers=\d+": "layers=1",
    r"freight car|espresso": "teapot",
    r"wooden spoon": "goldfish",
    r"(features|transcoder|scores)\[\d+\]": r"\1[1]",
    r" --name-with \S+": "",
}
# Arguments that overrule an example's, whether it is a command or Python.
SMALLER_ARGUMENTS = {
    "diagnose": {"limit": 2},
    "evaluate": {"limit": 2, "steps": 2},
    "evaluate_circuits": {"limit": 2, "published": False, "sizes": [2, 4]},
    "evaluate_transcoder": {"limit": 2},
    "study_compact": {"shots": 1, "epochs": 1, "maps": 0, "conditions": ["raso"], "seeds": [3], "limit": 4},
    "sweep_features": {"steps": 1},
    "train_compact": {"shots": 1, "epochs": 1, "limit": 4},
    "train_features": {"steps": 4},
    "train_transcoder": {"steps": 4},
    "verify_compact": {"limits": {"speed_over_eager": 0, "map_cosine": 0.99, "top_overlap": 0.8}, "limit": 2},
}
# These need a download, a data set or a class of the reader's own, or never end. They are only parsed.
NOT_RUN = re.compile(
    r"timm/|open_clip/|siglip2|SmolVLM|--model ID|their-saes|MyViT|prompt=|DATA|TRAIN|TEST|"
    r"torchrun|vitscope serve|--teacher"
)
# A reader who runs one of these does not have that folder yet.
MAKES = {"features": r"features train .*--out features/", "probe": r'vitscope probe .*--out probe/|fit_probe.*"probe/"'}
NOTHING_TO_RUN = "answers.md", "figures.md", "other-heads.md", "sign-off.md"


def fenced(text):
    """Each command and each Python block, as (language, text)."""
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            yield language, textwrap.dedent(block)
            continue
        for line in block.replace("\\\n", "").splitlines():
            if re.search(r"(^\s*|-m |=\S+ )vitscope ", line):
                yield language, line.strip()


def guide_examples(page):
    text = page.read_text(encoding="utf-8")
    if page.suffix == ".ipynb":
        return [
            ("python", "".join(cell["source"])) for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"
        ]
    return list(fenced(text))


def docstring_examples():
    for file in sorted(ROOT.glob("src/vitscope/**/*.py")):
        if "```python" in (source := file.read_text(encoding="utf-8")):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.FunctionDef | ast.ClassDef):
                    yield f"{file.parent.name}/{file.name}:{node.name}", list(fenced(ast.get_docstring(node) or ""))


EXAMPLES = {page.name: guide_examples(page) for page in GUIDES} | dict(docstring_examples())
EXAMPLES = {name: examples for name, examples in EXAMPLES.items() if examples}


def words_of(command):
    return shlex.split(command[command.index("vitscope ") :], comments=True)[1:]


@pytest.mark.parametrize("name", EXAMPLES)
def test_every_example_parses(name):
    for language, text in EXAMPLES[name]:
        if language == "python":
            ast.parse(text)
        elif not {"--help", "--version"} & set(words := words_of(text)):
            length = 1 if words[0] in commands() else 2
            commands()[" ".join(words[:length])].make_context("vitscope", words[length:])


def small_sample_data(sample_data, out):
    """Decoding the cells at their full size would take most of these tests' time."""
    shutil.rmtree(out, ignore_errors=True)  # sample_data does not replace files that have changed
    drawn = sample_data(out, count=12, progress=False)
    shrink_images(out, 40)
    return drawn


@pytest.fixture(scope="module")
def readers_files(tiny_folder, tiny_features, tmp_path_factory):
    """The files that an example may assume."""
    with chdir(folder := tmp_path_factory.mktemp("reader")):
        shutil.copytree(tiny_folder, "my-vit")
        shutil.copytree(tiny_features.folder, "features")
        draw_photos(folder)
        for file in ("photo.jpg", "cat.jpg"):
            Image.open("photos/teapot/0.png").save(file)
        Image.fromarray(np.tile(np.arange(60) < 30, (48, 1))).save("mask.png")
        rows = [f"{path},{path.parent.name},mask.png" for path in sorted(Path("photos").glob("*/[01].png"))]
        for file in ("photos.csv", "test.csv", "masks.csv"):
            Path(file).write_text("\n".join(["image,label,mask", *rows]))
        arrays = {"images": np.random.default_rng(0).integers(0, 255, (4, 28, 28), "u1"), "labels": np.arange(4) % 2}
        np.savez("breastmnist.npz", **{f"{part}_{key}": arrays[key] for part in ("train", "test") for key in arrays})
        vitscope.fit_probe("./my-vit", small_sample_data(vitscope.sample_data, "cells").train, "probe", progress=False)
        clicks = {min(Path("cells/train").rglob("*.png")): [(0.5, 0.5, True), (0.15, 0.15, False)]}
        planted.write_drawing(Path("subject.json"), vitscope.load("my-vit").preprocess, clicks)
    return folder


def call_smaller(function, *args, **options):
    call = inspect.signature(function).bind(*args, **options)
    if function.__name__ == "sample_data":
        return small_sample_data(function, call.arguments["out"])
    call.arguments |= SMALLER_ARGUMENTS.get(function.__name__, {})
    return function(*call.args, **call.kwargs)


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_run(name, run, readers_files, tmp_path):
    """The examples of one page run in order, and share their folder and their variables."""
    shutil.copytree(readers_files, tmp_path, dirs_exist_ok=True)
    variables, ran, assumed = {"vitscope": vitscope}, 0, set(MAKES)
    if name.endswith(".md"):
        variables |= {"model": vitscope.load("my-vit"), "x": zoo.pixels()[0, 0]}
    with wrapped_functions(call_smaller):
        for language, text in EXAMPLES[name]:
            for pattern, smaller in SMALLER.items():
                text = re.sub(pattern, smaller, text)
            if NOT_RUN.search(re.sub(r" # .*", "", text)):
                continue
            for folder in [each for each in assumed if re.search(MAKES[each], text)]:
                shutil.rmtree(folder)
                assumed.remove(folder)
            if language == "python":
                exec(compile(text, name, "exec"), variables)
            else:
                code, _, err = run(*words_of(text))
                assert code == 0, f"{text}: {err}"
            ran += 1
    assert ran or name in NOTHING_TO_RUN


@pytest.mark.parametrize("page", sorted(ROOT.glob("*.md")), ids=lambda page: page.name)
def test_every_link_outside_the_site_leads_somewhere(page):
    """`make docs` checks the links within docs/."""
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], anchor
