import json

import pytest
import torch
import torch.distributed as dist
import zoo
from helpers import check_resuming, draw_photos, same_weights
from matplotlib.figure import Figure

import vitscope
from vitscope.cli import app
from vitscope.data.dataset import read_data
from vitscope.models.mlps import mlp_pairs, mlps_of
from vitscope.tracing.hooks import Hooks
from vitscope.transcoders import evaluation_result

SMALL = {"features": 48, "k": 6, "steps": 8, "progress": False}
SHARED_ACTIVATIONS = "relu-topk", "jumprelu"


@pytest.fixture(scope="module")
def transcoder(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("transcoder")
    return vitscope.train_transcoder(tiny, draw_photos(folder), folder / "out", **SMALL | {"steps": 60, "k": 16})


@pytest.fixture
def without_plots(monkeypatch):
    """The report's plots take most of an evaluation's time. `test_the_pages_show_their_pictures` draws them."""
    for name in ("fit_figure", "contribution_figure"):
        monkeypatch.setattr(evaluation_result, name, lambda _: Figure(figsize=(1, 1)))


def test_it_states_its_memory_and_what_is_saved_is_what_was_trained(run, tiny, tiny_folder, photos):
    command = "transcoder", "train", photos, "--model", tiny_folder, "--features=48", "--k=6"
    assert json.loads(run(*command, "--steps=1", "--json")[1])["steps"] == 1
    code, out, err = run(*command, "--steps=8", "--overwrite")
    assert code == 0 and "GB of memory" in err and "mean R²" in out
    saved, trained = (
        vitscope.load_transcoder("vitscope-out/transcoder"),
        vitscope.train_transcoder(tiny, photos, **SMALL),
    )
    same_weights(saved, trained, 1e-3)
    assert torch.allclose(saved[2].usual_outputs, trained[2].usual_outputs, atol=1e-3) and saved[2].gain.eq(1).all()


def train_in_both_processes(model, photos, home):
    """In the user's own process group: first on rank 0 alone, and then shared, through the command line."""
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        vitscope.train_transcoder(vitscope.load(model, device="cpu"), photos, home / "alone", **SMALL)
    dist.barrier()
    for activation in SHARED_ACTIVATIONS:
        options = f"--features=48 --k=6 --steps=8 --activation={activation} --device=cpu --json".split()
        command = "transcoder", "train", photos, "--model", model, "--out", home / activation, *options
        app(list(map(str, command)), standalone_mode=False)


@pytest.fixture(scope="module")
def two_processes(torchrun, tiny_folder, tmp_path_factory):
    """The folder with the photos and the transcoders, and what each rank printed."""
    home = tmp_path_factory.mktemp("two")
    return home, torchrun(train_in_both_processes, tiny_folder, draw_photos(home), home, cwd=home)


@pytest.mark.parametrize("activation", SHARED_ACTIVATIONS)
def test_two_processes_match_one(two_processes, tiny, activation):
    home, (first, second) = two_processes
    assert first.stdout.count(f'"activation": "{activation}"') == 1 and "activation" not in second.stdout
    alone = vitscope.train_transcoder(tiny, home / "photos", activation=activation, **SMALL)
    same_weights(vitscope.load_transcoder(home / activation), alone, 5e-3)


def test_on_rank_zero_of_a_users_own_process_group_it_runs_alone(two_processes, tiny):
    home, _ = two_processes
    alone = vitscope.train_transcoder(tiny, home / "photos", **SMALL)
    same_weights(vitscope.load_transcoder(home / "alone"), alone, 1e-3)


def test_a_run_that_is_stopped_ends_as_an_unbroken_one(tiny, photos, tmp_path):
    options = SMALL | {"activation": "jumprelu"}
    check_resuming(lambda out: vitscope.train_transcoder(tiny, photos, out, **options), tmp_path, step=5)


def test_the_report_agrees_with_the_replacement_models_and_resumes(
    transcoder, tiny, photos, tmp_path, monkeypatch, without_plots
):
    options = {"windows": ["1-2", []], "tokens": ["class", "patches", "all"], "batch_size": 7}
    result = vitscope.evaluate_transcoder(transcoder, photos, tmp_path, progress=False, **options)
    pixels = torch.stack([example.read(tiny.preprocess).pixels for example in read_data(photos)])
    p, q = (model.predict(pixels).log_softmax(1) for model in (tiny, transcoder.replacement(tiny, "1-2", "patches")))
    rows = {(row["window"], row["tokens"], row["by"]): row for row in result["replacements"]}
    row = rows["1-2", "patches", "transcoder"]
    assert row["kl"] == pytest.approx((p.exp() * (p - q)).sum(1).mean().item(), rel=1e-2)
    assert row["agreement"] == pytest.approx((p.argmax(1) == q.argmax(1)).float().mean().item())
    assert row["accuracy"] == pytest.approx((q.argmax(1) == torch.tensor([4] * 6 + [3] * 6)).float().mean().item())
    assert rows["1-2", "all", "transcoder"]["kl"] < rows["1-2", "all", "mean"]["kl"]
    assert rows["none", "all", "transcoder"]["kl"] < 1e-9 and result["fit"]["all"]["mean"]["r2"] > 0.5

    codes = [transcoder[i].codes(pair[..., :32]) for i, pair in mlp_pairs(tiny, pixels, [0, 1, 2]).items()]
    with Hooks() as hooks, torch.no_grad():
        hooks.after(mlps_of(tiny)[2], lambda y: transcoder[2].decode(codes).view(y.shape))
        q = tiny(pixels, all_tokens=True).log_softmax(1)
    assert result["ablations"]["all sources"]["kl"] == pytest.approx((p.exp() * (p - q)).sum(1).mean().item(), rel=1e-2)
    assert result["ablations"]["keep top 4"] == result["ablations"]["all sources"] != result["ablations"]["drop top 1"]

    monkeypatch.setattr("vitscope.transcoders.evaluation.Evaluator._batch", lambda *_: pytest.fail("computed again"))
    assert vitscope.evaluate_transcoder(transcoder, photos, tmp_path, **options) == result


def test_a_report_is_not_reused_for_a_transcoder_with_other_weights(transcoder, tiny, photos, tmp_path, without_plots):
    options = {"model": tiny, "windows": ["2"], "tokens": ["all"], "controls": [], "progress": False}
    changed = vitscope.load_transcoder(transcoder.folder)
    before = vitscope.evaluate_transcoder(changed, photos, tmp_path, **options)
    changed[2].decoder_bias[3] += 1
    after = vitscope.evaluate_transcoder(changed, photos, tmp_path, **options)
    assert after == vitscope.evaluate_transcoder(changed, photos, **options)
    assert after.fit["all"].layers[2].mse > before.fit["all"].layers[2].mse


def test_results_have_fields_a_view_and_the_files_of_their_commands(
    transcoder, photos, tmp_path, monkeypatch, without_plots
):
    monkeypatch.setenv("HOME", str(tmp_path))
    report = vitscope.evaluate_transcoder(transcoder, photos, limit=2, progress=False)
    image = vitscope.inspect_transcoder(transcoder, photos / "teapot/0.png", data=photos, top=2, progress=False)
    assert report.replacements[0].kl == report["replacements"][0]["kl"] and image.nearest["0"][0].cosine > 0.999
    assert "drop top 1" in report._repr_html_() and image.features[0].label in image._repr_html_()
    assert f"{transcoder.scores[1]['r2']:.3f}" in transcoder._repr_markdown_()
    for result, data, page in ((report, "results.json", "report.html"), (image, "image.json", "image.html")):
        result.save("~/saved")
        assert json.loads((tmp_path / "saved" / data).read_text()) == result == json.loads(json.dumps(result))
        assert (tmp_path / "saved" / page).is_file()


def test_an_images_shares_are_its_parts_projections_and_it_is_its_own_nearest(transcoder, tiny, photos):
    image = photos / "teapot/2.png"
    result = vitscope.inspect_transcoder(transcoder, image, data=photos, top=1000, progress=False)
    assert {row[0]["image"] for row in result["nearest"].values()} == {"teapot/2.png"}

    pixels, added = read_data(image)[0].read(tiny.preprocess).pixels[None], []
    with Hooks() as hooks:
        hooks.after(tiny.network.backbone.embeddings, lambda y: added.append(y[0, 0]))
        for block in tiny.blocks:
            hooks.after(block.attention, lambda y: added.append(y[0][0, 0]))
        h = tiny.hidden_states(pixels, [2])[2][0, 0]
    along, pairs = h / (h @ h), [pair[0, 0] for pair in mlp_pairs(tiny, pixels, [0, 1, 2]).values()]
    shares = torch.stack(
        [
            transcoder[i].encode(pair[:32]) * (sum(transcoder[j].decoders[i] for j in range(i, 3)) @ along)
            for i, pair in enumerate(pairs)
        ]
    )
    features = {f"L{layer}#{number}": shares[layer, number].item() for layer, number in shares.nonzero().tolist()}
    biases = (sum(layer.decoder_bias for layer in transcoder.values()) @ along).item()
    rest = {
        "decoder biases": biases,
        "transcoder error": (sum(pairs)[32:] @ along - shares.sum()).item() - biases,
        "attention and embedding": (sum(added) @ along).item(),
    }
    assert {row["id"]: row["share"] for row in result["features"]} == pytest.approx(features, abs=1e-5)
    assert result["layers"] == pytest.approx(shares.sum(1).tolist(), abs=1e-5)
    assert result["rest"] == pytest.approx(rest, abs=1e-5)


def test_the_other_commands_take_a_transcoder_or_its_model(run, transcoder, tiny, photos, tmp_path):
    folder, image = transcoder.folder, photos / "teapot/0.png"
    code, out, _ = run("transcoder", "inspect", folder, image, "--json")
    feature = json.loads(out)["features"][0]["id"]
    assert run("features", "rename", folder, feature, "<red>")[0] == 0
    assert "<red>" in run("explain", image, "--features", folder, "--target", feature)[1]
    assert json.loads(run("features", "atlas", folder, photos, "--json")[1])["features"] > 20
    replace = "transcoder", "replace", folder, "--window", "1-2", "--tokens", "class", "--out", "r"
    assert json.loads(run(*replace, "--json")[1]) == {"out": "r"} and "--model r" in run(*replace)[1]
    pixels = zoo.pixels(2)
    expected = transcoder.replacement(tiny, "1-2", "class").predict(pixels)
    zoo.assert_same(vitscope.load("r", device="cpu").predict(pixels), expected)
    assert run("probe", photos, "--model", "r", "--out", "p")[0] == run("explain", image, "--model", "p")[0] == 0
    code, _, err = run("circuit-eval", image, "--features", folder)
    assert code == 2 and "features train" in err


def test_the_pages_show_their_pictures(run, browser, transcoder, photos, tmp_path):
    (photos / "teapot/0.png").rename(photos / "teapot/<img src=x onerror=document.title='ran'>.png")
    assert run("transcoder", "evaluate", transcoder.folder, photos, "--out", "e")[0] == 0
    assert browser(tmp_path / "e/report.html", "return [drawn(), $$('#replacements tr').length]") == [[True] * 2, 11]
    assert (
        run("transcoder", "inspect", transcoder.folder, photos / "teapot/1.png", "--data", photos, "--out", "i")[0] == 0
    )
    assert browser(tmp_path / "i/image.html", "return drawn()") == [True] * (2 + 20 + 3 * 5)


def test_a_model_with_no_class_token_and_no_classes_is_scored_by_its_features(photos):
    model = zoo.model("siglip")
    transcoder = vitscope.train_transcoder(model, photos, **SMALL)
    result = vitscope.evaluate_transcoder(transcoder, photos, progress=False)
    assert list(result["contributions"]) == ["patches"] and list(result["original"]) == ["output_cosine"]
    with pytest.raises(vitscope.InputError, match="no class token"):
        transcoder.replacement(model, tokens="class")


def test_bad_input_gets_one_line(run, transcoder, tiny_folder, tiny_features, photos, tmp_path):
    zoo.module("swin").save_pretrained(tmp_path / "swin")
    zoo.shaken(zoo.module("vit"), seed=5).save_pretrained(tmp_path / "other")
    train, evaluate = ("train", photos, "--model"), ("evaluate", transcoder.folder, photos)
    for words, args in {
        "change with depth": (*train, "swin"),
        "GB is free": (*train, tiny_folder, "--features", 10**10),
        "Did you mean 'jumprelu'": (*train, tiny_folder, "--activation", "jump-relu"),
        "smaller --k": (*train, tiny_folder, "--features", 8, "--k", 9),
        "another kind": (*train, tiny_folder, "--out", tiny_features.folder),
        "no block 1-3": (*evaluate, "--window", "1-3"),
        "other weights": (*evaluate, "--model", "other"),
        "Train it with --diagonal": (*evaluate, "--diagonal", transcoder.folder),
        "only for the diagonal control": (*evaluate, "--diagonal", transcoder.folder, "--controls", "none"),
        "no kind of tokens 'cls'": (*evaluate, "--tokens", "cls"),
        "have a gap": ("replace", transcoder.folder, "--window", "0,2"),
        "transcoder train": ("evaluate", tiny_features.folder, photos),
    }.items():
        code, _, err = run("transcoder", *args)
        assert code == 2 and words in err.splitlines()[-1], err


def test_an_evaluation_stops_on_labels_that_are_in_doubt(transcoder, photos):
    with pytest.raises(vitscope.InputError, match="--label-column cannot apply"):
        vitscope.evaluate_transcoder(transcoder, vitscope.Data(photos, label_column="dx"), limit=1, progress=False)
