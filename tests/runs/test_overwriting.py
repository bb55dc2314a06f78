"""No command replaces an input or a user's file, and only --overwrite replaces a model with a different one."""

import errno
import json
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import shrink_images
from PIL import Image
from tour import COMMANDS, IMAGE, TRAIN, VAL

import vitscope
from vitscope import InputError
from vitscope.runs.run import WORK

# Each command that stores a model: its folder, and the arguments that make it another model.
MODELS = {
    "probe": ("probe", "--limit 20"),
    "repair": ("repaired", "--ignore C1"),
    "edit": ("edit", "--remove L1#1"),
    "features train": ("features", "--seed 1"),
    "transcoder train": ("transcoder", "--k 3"),
    "transcoder replace": ("replacement", "--tokens class"),
    "compact train": ("compact", "--seed 9"),
    "export": ("exported", "--format timm"),
}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """What the previous release wrote. Its paths are relative, so each test works in a copy."""
    folder = tmp_path_factory.mktemp("release")
    vitscope.sample_data(folder / "cells", count=12, progress=False)  # the archive holds only the training images
    shrink_images(folder / "cells", 16)
    shutil.unpack_archive(Path(__file__).parents[1] / "stored/formats-2-complete.zip", folder)
    return folder


@pytest.fixture(autouse=True)
def here(release, tmp_path, run):
    shutil.copytree(release, tmp_path, dirs_exist_ok=True)


def words(name, more=""):
    return f"{name} {COMMANDS[name]} {more}".split()


def contents(folder):
    return {
        str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and WORK not in path.parts
    }


def forbid_work(monkeypatch):
    """All long work shows a progress bar."""

    def bar(*_):
        pytest.fail("The work began before the refusal.")

    monkeypatch.setattr("vitscope.runs.run.Run.bar", bar)


def repair(out="new", **options):
    return vitscope.repair("audit", out, **{"ignore": "C0", "progress": False} | options)


@pytest.fixture
def repairs_are_kept(monkeypatch):
    """The tiny model's repairs fail, and a failed repair may be replaced."""
    monkeypatch.setattr("vitscope.audits.repairing.judge", lambda evidence: "no real image shows a gain")


@pytest.mark.parametrize("name", MODELS)
def test_only_overwrite_replaces_a_model_with_a_different_one(run, repairs_are_kept, name):
    other = MODELS[name][1]
    assert run(*words(name, "--out new"))[0] == 0
    before = contents("new")
    code, _, err = run(*words(name, f"{other} --out new"))
    assert code == 2 and "holds a different model" in err and "--overwrite" in err and contents("new") == before
    assert run(*words(name, "--out new"))[0] == 0
    assert run(*words(name, f"{other} --out new --overwrite"))[0] == 0 and contents("new") != before
    assert run(*words(name, "--out new"))[0] == 2


@pytest.mark.parametrize("name", MODELS)
def test_the_previous_releases_model_is_replaced_by_the_same_command_only(run, repairs_are_kept, name):
    folder, other = MODELS[name]
    if name in ("repair", "compact train"):  # the archive's weights are made up
        assert run(*words(name, "--overwrite"))[0] == 0
        index = Path(folder, f"{name.split()[0]}.json")
        index.write_text(json.dumps({k: v for k, v in json.loads(index.read_text()).items() if k != "made_from"}))
    before = contents(folder)
    code, _, err = run(*words(name, other))
    assert code == 2 and "different model" in err and contents(folder) == before
    code, _, err = run(*words(name))
    assert code == 0, err


def test_a_different_model_is_refused_before_the_work(monkeypatch):
    vitscope.fit_probe("tiny", TRAIN, "new", progress=False)
    audit = vitscope.load_audit("audit", progress=False)
    forbid_work(monkeypatch)
    with pytest.raises(InputError, match="differs in its data"):
        vitscope.fit_probe("tiny", VAL, "new", progress=False)
    with pytest.raises(InputError, match="differs in its cues"):
        vitscope.repair(audit, "repaired", ignore="C1", progress=False)
    with pytest.raises(InputError, match="differs in its seed"):
        vitscope.train_features("probe", TRAIN, "features", seed=5, progress=False)


def test_the_same_command_works_on_a_copy_of_the_data_and_when_training_does_not_repeat_exactly(monkeypatch):
    vitscope.fit_probe("tiny", TRAIN, "new", progress=False)
    shutil.copytree("cells", "copy", copy_function=shutil.copy)
    monkeypatch.setattr("vitscope.runs.artefacts._is_same", lambda *_: False, raising=False)
    vitscope.fit_probe("tiny", "copy/train.csv", "new", batch_size=3, progress=False)


def test_save_follows_the_same_rule():
    probe, features = vitscope.fit_probe("tiny", VAL, progress=False), vitscope.load_features("imported")
    features[0].decoder.data.neg_()
    for result, folder in ((probe, "probe"), (features, "features"), (repair(None, ignore="C1"), "repaired")):
        before = contents(folder)
        with pytest.raises(InputError, match="different model"):
            result.save(folder)
        assert contents(folder) == before
        result.save(folder, overwrite=True)
        result.save(folder)
        assert len(list(Path(folder).glob("*.safetensors"))) == sum(".safetensors" in name for name in before)
        shutil.rmtree("probe")
        shutil.unpack_archive(Path(__file__).parents[1] / "stored/formats-2-complete.zip", ".")


def test_a_damaged_model_is_made_again_without_overwrite():
    next(Path("probe").glob("*.safetensors")).write_bytes(b"cut")
    vitscope.fit_probe("tiny", VAL, "probe", progress=False)
    Path("probe/probe.json").write_text(Path("probe/probe.json").read_text()[:60])
    vitscope.fit_probe("tiny", TRAIN, "probe", progress=False)


def test_exported_files_are_models_too(run):
    other = vitscope.train_features("probe", TRAIN, "other", features=16, k=4, steps=1, seed=3, progress=False)
    vitscope.export_features("features", "saelens")
    vitscope.export_features("features", "saelens")
    with pytest.raises(InputError, match="different model"):
        vitscope.export_features(other, "saelens")
    vitscope.export_features(other, "saelens", overwrite=True)
    Path("saelens/blocks.0.hook_resid_post/cfg.json").write_text('{"metadata": {"trained": "by me"}}')
    with pytest.raises(InputError, match="not from vitscope"):
        vitscope.export_features("features", "saelens", overwrite=True)

    assert run("compact", "export", "compact")[0] == 0
    assert run("export", "probe", "--format=onnx", "--out=a.onnx")[0] == 0
    assert run("compact", "export", "compact", "--out=a.onnx")[0] == 2
    assert run("export", "tiny", "--format=onnx", "--out=a.onnx")[0] == 2
    Path("a.onnx").write_bytes(Path("a.onnx").read_bytes().replace(vitscope.__version__.encode(), b"0.0.1", 1))
    assert run("export", "probe", "--format=onnx", "--out=a.onnx")[0] == 0
    Path("mine.onnx").write_text("mine")
    assert run("compact", "export", "compact", "--out=mine.onnx", "--overwrite")[0] == 2


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("audit", "audit.html"),
        ("compare", "comparison.json"),
        ("occlude", "occlusion.png"),
        ("circuit", "circuit.svg"),
        ("compact train", "curves.png"),
        ("edit", "report.json"),
        ("evaluate", "report.html"),
        ("features atlas", "index.html"),
        ("methods", "methods.json"),
        ("probe", "probe.json"),
        ("shortcuts", "remove.txt"),
        ("transcoder evaluate", "results.json"),
    ],
)
def test_a_users_file_is_refused_before_the_work(run, monkeypatch, name, file):
    Path("new").mkdir()
    Path("new", file).write_text('{"mine": 1}')
    forbid_work(monkeypatch)
    code, _, err = run(*words(name, "--out new" + " --overwrite" * (name in MODELS)))
    assert code == 2 and f"{file} is not from vitscope" in err
    assert contents("new") == {str(Path("new", file)): b'{"mine": 1}'}


def test_every_report_of_this_release_and_the_previous_one_is_recognised(tour):
    from vitscope.runs.ownership import OUTPUTS, is_ours

    known = {name for names in OUTPUTS.values() for name in names} | {"comparison.json", "comparison.html"}
    for file in [*Path("reports").glob("*.*"), *(tour.folder / "reports").glob("*.*")]:
        assert is_ours(file) and (file.name in known or file.stem == "0"), file


def test_a_list_that_the_user_has_edited_is_theirs(run):
    Path("reports/suspects.txt").write_text("L0#1\nL0#2\nL0#3\n")
    assert "suspects.txt is not from vitscope" in run(*words("shortcuts"))[2]


def test_an_input_is_refused_even_if_vitscope_wrote_it(run):
    assert run(*words("occlude"))[0] == 0
    before = contents("reports")
    code, _, err = run("occlude", "reports/occlusion.png", "--model=probe", "--top=1", "--out=reports")
    assert code == 2 and "is an input" in err and contents("reports") == before
    assert "is an input" in run("evaluate", "reports/scores.csv", "--model=probe", "--out=reports")[2]


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp", ".svg", ".pdf"])
def test_a_named_picture_replaces_only_an_earlier_picture(run, suffix):
    explanation = vitscope.explain("probe", IMAGE, check=False)
    for _ in range(2):
        explanation.save(f"ours{suffix}")
        explanation = vitscope.explain("probe", IMAGE, target=1 - explanation.index, check=False)
    Image.open(IMAGE).save(f"mine{suffix}", "png")
    before = Path(f"mine{suffix}").read_bytes()
    with pytest.raises(InputError, match="not from vitscope"):
        explanation.save(f"mine{suffix}")
    assert run("explain", IMAGE, "--model=probe", f"--out=mine{suffix}")[0] == 2
    assert Path(f"mine{suffix}").read_bytes() == before


def test_a_results_save_leaves_a_users_file_and_writes_nothing():
    Path("new").mkdir()
    Path("new/audit.html").write_text("mine")
    with pytest.raises(InputError, match="not from vitscope"):
        vitscope.load_audit("audit", progress=False).save("new")
    assert list(contents("new").values()) == [b"mine"]


def test_swaps_replace_only_earlier_swaps_that_are_no_input(run):
    for _ in range(2):
        repair(swaps_to="new")
    before = contents("new")
    assert run("audit", "new/swaps.csv", "--model=probe", "--cue-model=self", "--out=second")[0] == 0
    code, _, err = run("repair", "second", "--ignore=C0", "--swaps-to=new", "--out=again")
    assert code == 2 and "is an input" in err and "--swaps-to" in err
    assert contents("new") == before and not Path("again").exists()
    Path("swaps.csv").write_text("mine")
    with pytest.raises(InputError, match="not from vitscope"):
        repair(swaps_to=".")


def test_swaps_never_become_a_class():
    audit = vitscope.audit("probe", "cells/train", cue_model="self", progress=False)
    before = contents("cells")
    for folder in ("cells/train", "cells/train/more", "cells/val"):
        with pytest.raises(InputError, match=r"become (part of the data|a class)"):
            vitscope.repair(audit, ignore="C0", swaps_to=folder, progress=False)
    assert contents("cells") == before


@pytest.mark.parametrize("failing", ["write_text", "replace"])
def test_a_disk_that_fills_before_a_repairs_page_leaves_the_earlier_repair(monkeypatch, failing):
    repair()
    before, other, real = contents("new"), repair(None, ignore="C1"), getattr(Path, failing)

    def full(path, *args, **options):
        if path.suffix == ".html":
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, *args, **options)

    monkeypatch.setattr(Path, failing, full)
    with pytest.raises(OSError, match="No space"):
        other.save("new", overwrite=True)
    assert contents("new") == before


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("file", ["export.json", "model.safetensors", "config.json"])
def test_a_stopped_export_leaves_the_earlier_one(monkeypatch, file, killed):
    before, real = contents("exported"), Path.replace

    def stop(path, target):
        if Path(target) == Path("exported", file):
            if killed:  # nothing is cleaned up
                patch.setattr("vitscope.exporters.destination.roll_back", lambda run: None)
            raise KeyboardInterrupt
        return real(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", stop)
        vitscope.export("tiny", "exported", progress=False, overwrite=True)
    if killed:
        with pytest.raises(InputError, match="different model"):
            vitscope.export("tiny", "exported", progress=False)
    assert contents("exported") == before


def test_a_repeated_export_never_touches_the_weights():
    weights = Path("exported/model.safetensors")
    stored, config = weights.read_bytes(), json.loads(Path("exported/config.json").read_text())
    vitscope.export("probe", "exported", progress=False)  # the stored export may be of another transformers release
    inode = weights.stat().st_ino
    vitscope.export("probe", "exported", progress=False)
    assert weights.stat().st_ino == inode and weights.read_bytes() == stored
    assert json.loads(Path("exported/config.json").read_text())["id2label"] == config["id2label"]


@pytest.mark.parametrize("name", ["probe", "edit", "transcoder replace"])
def test_a_printed_flag_runs_as_printed(run, name):
    printed = run(*words(name), "--out", "my model's")[1].splitlines()[-1]
    assert shlex.split(printed[printed.index("--model") :]) == ["--model", "my model's"]


def test_windows_gets_double_quotes(monkeypatch):
    from vitscope.runs.shell import command_line

    monkeypatch.setattr("vitscope.runs.shell.sys", type("System", (), {"platform": "win32"}))
    assert command_line("export", r"C:\a\b", "my repair", "a&b", "C0,C1") == r'export C:\a\b "my repair" "a&b" "C0,C1"'
