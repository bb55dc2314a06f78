import json
import pickle

import pytest
import torch
import zoo
from PIL import Image
from zoo import assert_same

import vitscope
from vitscope.metrics.groups import group_accuracies, separation


@pytest.fixture
def active(tiny, tiny_features):
    """The two features of block 1 that are strongest on the test image."""
    return tiny_features[1].encode(tiny.hidden_states(zoo.pixels(), [1])[1]).sum(1)[0].topk(2).indices.tolist()


def test_an_edit_that_removes_nothing_changes_nothing(tiny, tiny_features, active):
    for edited in (vitscope.edit(tiny_features), vitscope.edit(tiny_features, scale={f"L1#{active[0]}": 1})):
        assert torch.equal(edited.predict(zoo.pixels(2)), tiny.predict(zoo.pixels(2)))


def test_an_edit_changes_only_its_features_and_leaves_the_original_alone(tiny, tiny_features, active):
    coder, x, before = tiny_features[1], tiny.hidden_states(zoo.pixels(), [1])[1], zoo.state(tiny.module)
    edited = vitscope.edit(tiny_features, [f"L1#{active[0]}"], scale={f"L1#{active[1]}": 3})
    z, usual = coder.encode(x), coder.baseline.codes
    z[..., active] = usual[:, active] + torch.tensor([0, 3]) * (z - usual)[..., active]
    error = x - coder.reconstruct(x)
    expected = x.std(-1, keepdim=True) * (z @ coder.decoder + coder.decoder_bias) + x.mean(-1, keepdim=True) + error
    assert_same(edited.hidden_states(zoo.pixels(), [1])[1], expected, 1e-5)
    assert zoo.state(tiny.module) == before and torch.equal(tiny.hidden_states(zoo.pixels(), [1])[1], x)


def test_a_saved_edit_is_a_model_like_any_other(tiny, tiny_features, active, photos, tmp_path):
    edited = vitscope.edit(tiny_features, f"L1#{active[0]}, L2#3", tmp_path / "edit")
    loaded, pixels = vitscope.load(tmp_path / "edit", device="cpu"), zoo.pixels(2)
    expected = edited.predict(pixels)
    assert not torch.allclose(expected, tiny.predict(pixels)) and loaded.labels == tiny.labels
    plain = pickle.loads(pickle.dumps(loaded.as_module()))
    for outputs in (loaded.predict(pixels), plain(pixels), loaded.module(pixels).logits):
        assert_same(outputs, expected, 1e-5)
    for info in vitscope.methods(loaded):
        if not info.why_not and info.name != "rise":
            assert vitscope.explain(loaded, pixels[0], 3, info.name).score == pytest.approx(
                expected[0, 3].item(), abs=1e-4
            )
    assert len(vitscope.diagnose(loaded, list(pixels), progress=False).models[0]["additions"]) == 6
    assert vitscope.circuit(tiny_features, pixels[0], 3, model=loaded, nodes=1).value == pytest.approx(
        (expected[0, 3] - expected[0].mean()).item(), abs=1e-4
    )

    probe = vitscope.fit_probe(loaded, photos, tmp_path / "probe", progress=False)
    assert_same(vitscope.load(tmp_path / "probe", device="cpu").predict(pixels), probe.model.predict(pixels), 1e-5)
    again = vitscope.edit(tiny_features, f"L1#{active[1]}", tmp_path / "again", model=tmp_path / "probe")
    assert_same(vitscope.load(tmp_path / "again", device="cpu").as_module()(pixels), again.predict(pixels), 1e-5)
    for out in ("edit", "probe"):
        with pytest.raises(vitscope.InputError, match="would hide"):
            vitscope.edit(tiny_features, "L0#1", tmp_path / out, model=tmp_path / "again")
        with pytest.raises(vitscope.InputError, match="would hide"):
            vitscope.fit_probe(tmp_path / "again", photos, tmp_path / out)

    retrained = vitscope.train_features(loaded, photos, layers=2, k=2, steps=1, progress=False)
    other = vitscope.edit(tiny_features, "L0#1", tmp_path / "edit", overwrite=True)
    for attempt in (lambda: retrained.on(other), lambda: retrained.on(tiny), lambda: vitscope.load(tmp_path / "probe")):
        with pytest.raises(vitscope.InputError, match="again"):
            attempt()


def test_a_damaged_edit_is_refused(tiny_features, tmp_path):
    vitscope.edit(tiny_features, "L0#1", tmp_path)
    next(tmp_path.glob("*.safetensors")).write_bytes(b"cut")
    with pytest.raises(vitscope.InputError, match="cut off"):
        vitscope.load(tmp_path)


def test_group_accuracy_and_separation():
    scores = group_accuracies(torch.tensor([True, True, False, True]), "aaab", "xyyx")
    assert (scores["accuracy"], scores["worst_group"]) == (0.75, 0.5) and scores["mean_over_groups"] == pytest.approx(
        5 / 6
    )
    separated = separation(torch.tensor([3.0, 1, 2]), torch.tensor([2.0, 0]))
    assert separated == pytest.approx({"roc_auc": 4.5 / 6, "average_precision": (1 + 2 / 3 + 3 / 4) / 3})


def test_the_cue_scores_count_the_pairs_that_each_model_orders_correctly(run, tiny, tiny_features, photos, tmp_path):
    real, cues = sorted(photos.glob("teapot/*")), [tmp_path / f"cues/{n}.png" for n in range(6)]
    cues[0].parent.mkdir()
    for photo, cue in zip(real, cues, strict=True):  # so like the teapots that the two sets of scores overlap
        Image.open(photo).rotate(180).save(cue)
    pixels = torch.stack([tiny.preprocess(Image.open(path)) for path in real + cues])
    strongest = tiny_features[2].encode(tiny.hidden_states(pixels, [2])[2])[:, 0].std(0).argmax()
    options = f"--scale L2#{strongest}=-20 --data photos --cue-only cues --target teapot --out edited --json"
    result = json.loads(run("edit", "--features", tiny_features.folder, *options.split())[1])
    for name, model in (("before", tiny), ("after", vitscope.load("edited", device="cpu"))):
        logits = model.predict(pixels)
        scores = (logits[:, 3] - logits.mean(1)).tolist()
        auc = sum(score > cue for score in scores[:6] for cue in scores[6:]) / 36
        precisions = [sum(s >= score for s in scores[:6]) / sum(s >= score for s in scores) for score in scores[:6]]
        assert 0 < auc < 1 and result[name]["roc_auc"] == pytest.approx(auc)
        assert result[name]["average_precision"] == pytest.approx(sum(precisions) / 6)
    assert result["before"]["roc_auc"] != result["after"]["roc_auc"]


def test_the_command(run, tiny_features, photos, tmp_path):
    rows = [f"photos/{label}/{n}.png,{label},{n % 2}" for label in ("teapot", "goldfish") for n in range(6)]
    (tmp_path / "data.csv").write_text("\n".join(["image,label,group", *rows]))
    common = "edit", "--features", tiny_features.folder
    code, out, _ = run(
        *common,
        "--remove",
        "L1#1,L0#2",
        "--scale",
        "L2#1=2",
        "--data",
        "data.csv",
        "--cue-only",
        photos / "goldfish",
        "--target",
        "teapot",
        "--json",
    )
    result = json.loads(out)
    assert code == 0 and result["scales"] == {"L1#1": 0, "L0#2": 0, "L2#1": 2} and result["cue_class"] == "teapot"
    assert [row["images"] for row in result["after"]["groups"]] == [3] * 4
    assert "worst group" in run(*common, "--remove", "L1#1", "--scale", "0.5", "--data", "data.csv", "--overwrite")[1]
    assert run("explain", photos / "teapot/0.png", "--model", "vitscope-out/edit")[0] == 0
    for arguments, message in (
        (["--remove", "L1#48"], "no feature L1#48"),
        (["--remove", "fur"], "as in L9#2371"),
        (["--scale", "L1#1=much"], "a feature and a factor"),
        (["--scale", "L1#1=inf"], "NaN or infinite"),
        (["--remove", "L1#1", "--cue-only", photos], "Give --data too"),
        ([], "No feature was given"),
    ):
        code, _, error = run(*common, *arguments)
        assert code == 2 and message in error


def test_a_refit_fixes_the_head_on_one_half_and_is_scored_on_the_other(run, tiny_features, photos, tmp_path):
    command = "edit", "--features", tiny_features.folder, "--remove=L1#3", "--data", photos, "--json"
    plain, refitted = (json.loads(run(*command, *flags)[1]) for flags in (["--out=a"], ["--out=b", "--refit"]))
    assert (plain["images"], refitted["images"]) == (12, 6)
    assert plain["after"]["accuracy"] < 0.6 and refitted["after"]["accuracy"] == 1
    first, second = (vitscope.load(name) for name in "ab")
    assert vitscope.compare_models(first, second, photos).after.accuracy == 1
    assert_same(first.predict(zoo.pixels())[:, :3], second.predict(zoo.pixels())[:, :3])  # the absent classes
    assert "needs labelled images" in run(*command[:4], "--refit")[2]


def test_an_edit_that_does_harm_warns_and_an_unchecked_one_says_so(run, tiny, tiny_features, photos):
    vitscope.fit_probe(tiny_features.model or tiny, photos, "probe")
    command = "edit", "--features", tiny_features.folder, "--model=probe", "--overwrite"
    everything = ",".join(f"L{layer}#{number}" for layer in tiny_features for number in range(48))
    harmful = run(*command, "--remove", everything, "--scale=-1", "--data", photos)[1]
    assert "Warning: the edit made a class or group worse" in harmful and "Use the model" not in harmful
    assert "(75.8 to 100.0)" in harmful
    assert "Use the model" in run(*command, "--scale=L1#3=1", "--data", photos)[1]
    assert "Nothing has checked" in run(*command, "--remove=L1#3")[1]
