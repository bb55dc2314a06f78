import json
import sys

import numpy as np
import pytest
import torch
from helpers import draw_photos
from PIL import Image

import vitscope
from vitscope.compact.config import StudyConfig
from vitscope.compact.held_out import content_key, held_out
from vitscope.compact.recipe import PAPER
from vitscope.compact.splits import images_of, read_splits
from vitscope.compact.stored import load_compact
from vitscope.compact.trainer import CompactTrainer, TrainingJob
from vitscope.data.dataset import read_data
from vitscope.data.example import Example


def test_the_command_trains_on_an_npz_and_reports(run, medmnist, tmp_path):
    data = medmnist("breastmnist_64.npz", side=64, each=3)
    (tmp_path / "m").mkdir()
    (tmp_path / "m/model.onnx").write_text("an earlier export")
    code, out, err = run("compact", "train", data, "--shots", 3, "--epochs", 11, "--out", "m", "--json")
    result = json.loads(out)
    assert code == 0 and result["labels"] == ["malignant", "normal or benign"] and result["images"] == 6
    assert result["test"]["balanced_accuracy"] == 1 == result["history"][-1]["validation"]
    assert {"curves.png", "confusion.png", "metrics.json"} <= {path.name for path in (tmp_path / "m").iterdir()}
    assert "exported before this training run" in err


@pytest.mark.parametrize("condition", ["baseline", "raso"])
def test_a_trained_model_works_with_explain_and_evaluate(trained, baseline, condition):
    photos = trained / "photos"
    compact = baseline if condition == "baseline" else load_compact(trained / "model")
    model, examples = vitscope.load(compact), read_data(photos, 1)
    logit = compact(images_of(examples))[0].item()
    names = {method.name for method in vitscope.methods(model) if not method.why_not}
    assert ("evidence" in names) == (condition == "raso") and {"gated-reslrp", "grad-rollout"} <= names
    for name in names - {"rise", "integrated-gradients"}:
        heatmap = vitscope.explain(model, examples[0].source, "goldfish", name)
        assert heatmap.score == pytest.approx(-logit, abs=5e-3), name
        assert heatmap.relevance.any() or name == "grad-cam", name
    assert len(vitscope.diagnose(model, examples, progress=False).models[0]["additions"]) == 4
    assert vitscope.evaluate(model, photos, limit=1, steps=2, progress=False).summary()["images"] == 1
    with pytest.raises(vitscope.InputError, match="compact model"):
        vitscope.train_features(model, photos)


def test_the_paper_flag_trains_with_the_published_protocol(photos, monkeypatch):
    def stop(trainer):
        raise StopIteration(trainer)

    monkeypatch.setattr(CompactTrainer, "epoch", stop)
    with pytest.raises(StopIteration) as stopped:
        vitscope.train_compact(photos, shots=1, paper=True, progress=False)
    trainer = stopped.value.value
    recipe, network = trainer.recipe, trainer.network
    assert type(trainer.optimiser) is torch.optim.Adam and trainer.optimiser.defaults["lr"] == 1e-4
    assert (recipe.epochs, recipe.batch_size, network.drop.rate) == (23, 16, 0.1)
    assert not any([recipe.cosine, recipe.patches, recipe.shifts, recipe.sufficiency, network.conditioning])
    assert network.patch_embedding.projection.integer_weight()[0].abs().max() == 127
    assert StudyConfig().seeds == (3, 5, 7, 11, 13, 17, 19, 23, 29, 31) and trainer.seed == 3


@pytest.mark.parametrize(
    ("name", "count", "first", "last"),
    [
        ("blood", 8, "basophil", "platelet"),
        ("path", 9, "adipose", "colorectal adenocarcinoma epithelium"),
        ("derma", 7, "actinic keratosis", "vascular lesion"),
        ("oct", 4, "choroidal neovascularization", "normal"),
        ("organa", 11, "bladder", "spleen"),
        ("breast", 2, "malignant", "normal or benign"),
        ("pneumonia", 2, "normal", "pneumonia"),
    ],
)
def test_the_papers_data_sets_get_their_class_names(medmnist, name, count, first, last):
    splits = read_splits(medmnist(f"{name}mnist.npz", count), 3, 0)
    labels = splits.classes.labels
    assert (len(labels), labels[0], labels[-1]) == (count, first, last) and len(splits.test) == 4 * count
    assert splits.classes.metric == ("macro_f1" if count > 2 else "balanced_accuracy")
    assert np.bincount(splits.classes.indices(splits.train)).tolist() == [3] * count


def test_the_quantised_conditions_start_from_the_same_weights():
    images, classes = np.zeros((2, 3, 224, 224), "u1"), np.arange(2)
    jobs = [TrainingJob(PAPER, name, 3, torch.device("cpu")) for name in ("adam", "sum", "raso")]
    starts = [CompactTrainer(images, classes, job).network.parameters() for job in jobs]
    assert all(torch.equal(a, b) and torch.equal(a, c) for a, b, c in zip(*starts, strict=True))


def test_folders_and_csvs_never_test_on_a_training_image(photos, tmp_path):
    rows = [f"{path.relative_to(photos)},{path.parent.name}" for path in sorted(photos.glob("*/*"))]
    (photos / "all.csv").write_text("\n".join(["image,label", *rows]))
    for data in (photos, photos / "all.csv"):
        splits = read_splits(data, 4, 1)
        assert len({e.name for e in splits.train + splits.test}) == 12 and len(splits.test) == 4
    for split in ("train", "val", "test"):
        draw_photos(tmp_path / "parts").rename(tmp_path / "parts" / split)
    (tmp_path / "parts/results").mkdir()
    keys = [content_key(example) for example in splits.train]
    assert {e.name for e in held_out(photos, keys)} == {e.name for e in splits.test}
    parts = read_splits(tmp_path / "parts", 6, 0)[1:4]
    assert [{e.source.parts[-3] for e in part} for part in parts] == [{"train"}, {"val"}, {"test"}]


def test_the_held_out_images_of_an_npz_are_its_test_split(medmnist):
    data = medmnist("own.npz", test_labels=np.ones((8, 1), int))
    assert [int(example.label) for example in held_out(data, [])] == [1] * 8


def test_training_images_in_memory_are_recognised_too(photos):
    examples = [Example(e.name, np.array(Image.open(e.source)), e.label) for e in read_data(photos)]
    splits = read_splits(examples, 4, 1)
    rest = held_out(examples, [content_key(example) for example in splits.train])
    assert {e.name for e in rest} == {e.name for e in splits.test}


@pytest.mark.parametrize(("paper", "name"), [(False, "3aba74708e044fd8.pt"), (True, "b69a9cc9f2f2b648.pt")])
def test_checkpoints_keep_the_names_of_released_versions(medmnist, tmp_path, monkeypatch, paper, name):
    """Otherwise, training that was stopped before an upgrade would start again."""

    def stop(checkpoint):
        raise StopIteration(checkpoint.path.name)

    monkeypatch.setattr("vitscope.runs.checkpoints.Checkpoint.read", stop)
    with pytest.raises(StopIteration, match=name):
        vitscope.train_compact(medmnist("own.npz"), tmp_path / "m", shots=2, epochs=2, paper=paper, progress=False)


def test_training_that_is_stopped_ends_as_an_uninterrupted_run(photos, tmp_path, monkeypatch):
    options = {"shots": 1, "epochs": 3, "paper": True, "limit": 1, "progress": False}
    epoch, done = CompactTrainer.epoch, []
    state, uninterrupted = torch.get_rng_state(), vitscope.train_compact(photos, **options)
    assert torch.equal(state, torch.get_rng_state())

    def counted(trainer):
        done.append(len(trainer.history))
        if len(done) == 2:
            raise KeyboardInterrupt
        epoch(trainer)

    monkeypatch.setattr("vitscope.runs.checkpoints.SAVE_EVERY", -1)
    monkeypatch.setattr("vitscope.api.compact.write_training_report", lambda *_: None)
    monkeypatch.setattr(CompactTrainer, "epoch", counted)
    with pytest.raises(KeyboardInterrupt):
        vitscope.train_compact(photos, tmp_path / "m", **options)
    vitscope.train_compact(photos, tmp_path / "m", **options)
    assert not [*tmp_path.glob("m/.*"), *tmp_path.glob("m/vitscope-work")]
    assert load_compact(tmp_path / "m").key == uninterrupted.key and done == [0, 1, 1, 2]


def test_a_stored_model_keeps_its_key(baseline, tmp_path):
    """`verify` matches an exported file to its model by that key."""
    baseline.save(tmp_path)
    assert load_compact(tmp_path).key == baseline.key


def test_bad_input_gets_one_line(run, trained, baseline, medmnist, tiny_folder, tmp_path, monkeypatch):
    np.savez(tmp_path / "keys.npz", x=np.zeros(3), y=np.zeros(3))
    photos, model = trained / "photos", trained / "model"
    baseline.save(tmp_path / "b")
    for words, args in {
        "has 6 training images, and --shots is 50": ("train", photos),
        "leaves no image": ("train", photos, "--shots=6"),
        "only the class '0'": ("train", medmnist("one.npz", 1)),
        "has no label": ("train", photos / "teapot"),
        "it holds x, y": ("train", "keys.npz"),
        "3-D": ("train", medmnist("3d.npz", train_images=np.zeros((8, 9, 9, 9), "u1"))),
        "several labels": ("train", medmnist("multi.npz", train_labels=np.zeros((8, 14)))),
        "not in the training data": ("train", medmnist("new.npz", test_labels=np.arange(8)), "--shots=2"),
        "Did you mean 'raso'": ("train", photos, "--condition=rasso"),
        "would hide": ("train", photos, "--shots=2", "--out", tiny_folder),
        "baseline has no evidence": ("export", "b"),
        "holds no compact.json": ("export", photos),
        "from another model": ("verify", "b", trained / "model.onnx", photos),
        "cannot be combined": ("export", model, "--adaptive", "--signed"),
        "needs a name and a number": ("verify", model, trained / "model.onnx", photos, "--at-least=agreement"),
        "Did you mean 'agreement'": ("verify", model, trained / "model.onnx", photos, "--at-least=agrement=1"),
        "not a valid ONNX model": ("predict", model / "compact.json", photos),
        "Cannot read missing.onnx": ("predict", "missing.onnx", photos),
        "No images were found": ("predict", trained / "model.onnx", "b"),
        "have the same name": ("study", photos, photos),
    }.items():
        code, _, err = run("compact", *args)
        assert code == 2 and words in err.splitlines()[-1], err
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "'onnx' extra" in run("compact", "export", model)[2]
