"""`explain` on labelled data: true labels, mistakes, and the index page."""

import json
import shutil

import numpy as np
import pytest
import talkers
import torch
import toys
from PIL import Image

import vitscope
from vitscope.api.explain import explain_to_folder
from vitscope.data.dataset import gather
from vitscope.explanations.batch_explainer import BatchExplainer
from vitscope.explanations.config import GalleryConfig

MISTAKES = ["goldfish/a#b %.png", "teapot/9.png"]


@pytest.fixture
def colours():
    """Red is a teapot and blue a goldfish."""
    return toys.reader(lambda x: torch.stack([x[:, 0], x[:, 2]], dim=1).mean((2, 3)), labels="teapot,goldfish")


@pytest.fixture
def mixed(photos):
    """Three photos of each class, and one more of each in the other's folder."""
    (photos / "teapot/3.png").rename(photos / MISTAKES[0])
    (photos / "goldfish/3.png").rename(photos / MISTAKES[1])
    for path in photos.glob("*/[45].png"):
        path.unlink()
    return photos


def explained(model, photos, out, targets=(None,), **options):
    config = GalleryConfig(**options)
    return explain_to_folder(
        model, gather([photos]), out, config, targets=targets, methods=["input-x-grad"], progress=False
    )


@pytest.mark.parametrize("target", [None, "teapot"])
def test_entries_and_pictures_hold_the_true_label(colours, mixed, tmp_path, target):
    entries = {entry["image"]: entry for entry in explained(colours, mixed, tmp_path / "out", [target]).written}
    assert [name for name, entry in entries.items() if not entry["correct"]] == MISTAKES
    wrong = entries["teapot/9.png"]
    assert (wrong["true_label"], wrong["prediction"]) == ("teapot", "goldfish")
    assert wrong["confidence"] == pytest.approx(
        vitscope.explain(colours, mixed / "teapot/9.png", None, "random").probability
    )
    explain_to_folder(colours, gather([mixed])[-1:], tmp_path / "one.svg", GalleryConfig(), methods=["random"])
    assert "True label: teapot. The model wrongly predicts goldfish." in (tmp_path / "one.svg").read_text()


def test_only_keeps_the_mistakes_and_resumes(colours, mixed, tmp_path, monkeypatch):
    write = BatchExplainer._write

    def stop_at_the_second(explainer, explained):
        if explained.job.example.name == MISTAKES[1]:
            raise KeyboardInterrupt
        return write(explainer, explained)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(BatchExplainer, "_write", stop_at_the_second)
        explained(colours, mixed, tmp_path / "out", only="wrong", batch_size=1)
    images = []
    colours.module.register_forward_pre_hook(lambda _, args: images.append(len(args[0])))
    gallery = explained(colours, mixed, tmp_path / "out", only="wrong", batch_size=1)
    assert sum(images) == 1 + 2  # the fingerprint's pass; then the last image alone, predicted and explained
    assert [entry["image"] for entry in gallery.written] == MISTAKES and gallery.left_out == 6
    assert len(list((tmp_path / "out").glob("*.png"))) == 2
    assert len(explained(colours, mixed, tmp_path / "right", only="right").written) == 6


def test_the_index_sorts_by_class_confidence_and_correctness(browser, colours, mixed, tmp_path):
    gallery = explained(colours, mixed, tmp_path / "out", check=True)
    script = """
        const column = (n) => $$("tbody tr").map((row) => row.cells[n].textContent.trim());
        const sorted = (n) => { $$("thead button")[n].click(); return column(n); };
        $$("img").forEach((image) => { image.loading = "eager"; });
        await settle();
        return [sorted(2), sorted(3), sorted(3), sorted(4), column(0), location.hash, drawn(), $("p").textContent];
    """
    classes, rising, falling, correct, names, address, drawn, summary = browser(tmp_path / "out/index.html", script)
    assert (
        classes == ["goldfish"] * 4 + ["teapot"] * 4
        and drawn == [True] * 8
        and "6 of 8 predictions are correct" in summary
    )
    outcomes = [entry["explanations"][0]["check"]["outcome"] for entry in gallery.written]
    assert f"The check supports {outcomes.count('supported')} of them, contradicts" in summary
    confidences = sorted(entry["confidence"] for entry in gallery.written)
    assert rising == falling[::-1] == [f"{confidence:.1%}" for confidence in confidences]
    assert correct == ["wrong"] * 2 + ["correct"] * 6 and sorted(names[:2]) == MISTAKES
    assert browser(tmp_path / "out/index.html", 'return $("tbody tr").cells[4].textContent', address) == "wrong"


def test_the_index_replaces_our_own_page_and_no_other(colours, mixed, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/index.html").write_text("mine")
    for _ in range(2):
        assert explained(colours, mixed, tmp_path / "out", only="wrong").index == str(tmp_path / "out/index-2.html")
    assert (tmp_path / "out/index.html").read_text() == "mine"


def test_labels_that_the_model_lacks_are_shown_but_not_judged(run, tiny_folder, photos):
    shutil.move(photos / "teapot", photos / "holiday")
    command = "explain", photos, "--model", tiny_folder, "--method", "random", "--limit", 4
    code, out, err = run(*command, "--json")
    judged = {entry["true_label"]: entry["correct"] is not None for entry in json.loads(out)["written"]}
    assert code == 0 and judged == {"goldfish": True, "holiday": False} and "'holiday' is not a class" in err
    for args, message in [
        ((*command, "--only", "wrong"), "no label 'holiday'"),
        ((*command, "--only", "wrnog"), "Did you mean 'wrong'"),
        (("explain", photos / "goldfish", "--model", tiny_folder, "--only", "wrong"), "has no label"),
    ]:
        code, _, err = run(*args)
        assert code == 2 and message in err and [line.split()[0] for line in err.splitlines()] == ["Read", "Error:"]


@pytest.mark.parametrize("names", [["IMG_0.jpg"], ["IMG_0.jpg", "IMG_1.jpg"]])
def test_another_image_of_the_same_name_gets_a_picture_of_its_own(colours, tmp_path, names):
    for folder, colour in (("a", "red"), ("b", "blue")):
        (tmp_path / folder).mkdir()
        for name in names:
            Image.new("RGB", (32, 32), colour).save(tmp_path / folder / name)
    out = tmp_path / "y"

    def pictures(folder, *targets):
        return [entry.picture for entry in explained(colours, tmp_path / folder, out, *targets).written]

    first = pictures("a")
    drawn = (out / "IMG_0.png").read_bytes()
    second = pictures("b")
    assert second[0] == str(out / "IMG_0-2.png") and (out / "IMG_0.png").read_bytes() == drawn
    assert (pictures("b"), pictures("a", ["goldfish"])) == (second, first)
    assert (out / "IMG_0.png").read_bytes() != drawn and len(list(out.glob("*.png"))) == 2 * len(names)

    (named,) = explained(colours, tmp_path / "b/IMG_0.jpg", out / "IMG_0.png").written
    assert named.picture == first[0] and (out / "IMG_0.png").read_bytes() != drawn
    with Image.open(named.picture) as picture:
        picture.verify()


def test_a_new_picture_leaves_no_stale_arrays_or_page(colours, photos, tmp_path):
    image, out = photos / "teapot/0.png", tmp_path / "out"
    explained(
        talkers.model("idefics3"), image, out, prompt="Who?", answer="a cat", tiles=False, save_raw=True, check=False
    )
    assert sorted(path.name for path in out.iterdir()) == ["0.html", "0.npz", "0.png"]
    explained(colours, image, out, ["goldfish"])
    assert [path.name for path in out.iterdir()] == ["0.png"]

    np.savez(out / "0.npz", mine=1)
    (out / "0.html").write_text("mine")
    explained(colours, image, out)
    assert sorted(path.name for path in out.iterdir()) == ["0.html", "0.npz", "0.png"]


def test_a_tilde_is_the_home_folder(colours, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    images = sorted(photos.glob("teapot/*"))[:2]
    explain_to_folder(colours, gather(images), "~/pictures", GalleryConfig(), methods=["random"])
    vitscope.explain(colours, images[0], method="random").save("~/one.png")
    answer = vitscope.explain(talkers.model("idefics3"), images[0], prompt="Who?", answer="a", tiles=False, check=False)
    answer.save("~/answer.html")
    vitscope.evaluate(colours, images, "random", steps=2, out="~/scores").save("~/scores-again")
    vitscope.diagnose(colours, images, out="~/sums").save("~/sums-again")
    expected = ["pictures/index.html", "one.png", "answer.html"]
    expected += [f"{folder}/scores.csv" for folder in ("scores", "scores-again")]
    expected += [f"{folder}/diagnosis.json" for folder in ("sums", "sums-again")]
    assert all((tmp_path / "home" / name).is_file() for name in expected) and not (tmp_path / "~").exists()
