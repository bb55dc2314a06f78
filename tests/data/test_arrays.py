"""Grey images, bands, volumes and video."""

import json
from functools import partial

import imageio.v3 as iio
import nibabel
import numpy as np
import pytest
import strangers
import torch
import transformers
import zoo
from PIL import Image
from strangers import check, pixels, vit

import vitscope
from vitscope.data.example import Example, Region, prepare

explain = partial(vitscope.explain, check=False, progress=False)
WITHOUT_BLANK = "contrastive-reslrp"  # the default's blank image depends on the channels and the normalisation
RNG = np.random.default_rng(0)


def test_a_model_folded_to_one_channel_gives_the_grey_photos_map(tmp_path):
    colour, grey = vit(), vit(in_chans=1)
    weights = colour.state_dict()
    grey.load_state_dict(weights | {"patch_embed.proj.weight": weights["patch_embed.proj.weight"].sum(1, keepdim=True)})
    Image.fromarray(RNG.integers(0, 255, (40, 50), np.uint8)).save(tmp_path / "x.png")
    models = [vitscope.load(module, mean=0.4, std=0.3) for module in (colour, grey)]
    maps = [explain(model, tmp_path / "x.png", 1, WITHOUT_BLANK) for model in models]
    zoo.assert_same(maps[0].relevance, maps[1].relevance)
    assert maps[0].image.tobytes() == maps[1].image.tobytes()
    check(grey, pixels(1, 32, 32))


def test_bands_are_read_from_any_file_in_their_own_units(tmp_path):
    module, bands = vit(in_chans=13), RNG.integers(0, 9000, (32, 32, 13)).astype(np.uint16)
    mean = np.linspace(3000, 5000, 13)
    model = vitscope.load(module, mean=mean, std=2000, resize="squash")
    expected = check(module, torch.tensor((bands - mean) / 2000).float().permute(2, 0, 1))
    np.save(tmp_path / "last.npy", bands)
    np.save(tmp_path / "first.npy", bands.transpose(2, 0, 1))
    iio.imwrite(tmp_path / "x.tif", bands, photometric="minisblack", planarconfig="contig")
    for source in bands, *(tmp_path / name for name in ("last.npy", "first.npy", "x.tif")):
        e = explain(model, source, 1)
        zoo.assert_same(e.relevance, expected.relevance)
    assert np.asarray(e.photo).std() > 20 and e.save(tmp_path / "e.png").exists()
    assert len(vitscope.evaluate(model, tmp_path / "x.tif", "reslrp", "all", steps=2, progress=False).columns) > 5
    for each, source, message in (
        (module, bands, "Give --mean and --std"),
        (model, bands[..., :12], r"takes numbers as \(height, width, 13\)"),
        (model, np.full((32, 32, 13), np.nan), "NaN"),
        (vit(), tmp_path / "last.npy", "has the shape"),
    ):
        with pytest.raises(vitscope.InputError, match=message):
            explain(each, source)


def test_a_normalised_npy_is_not_normalised_twice_in_silence(tmp_path):
    np.save(tmp_path / "x.npy", pixels().numpy())
    with pytest.raises(vitscope.InputError, match="0 and 1 leave it as it is"):
        explain(vit(), tmp_path / "x.npy")
    e = explain(vitscope.load(vit(), mean=0, std=1, resize="squash"), tmp_path / "x.npy", 1, WITHOUT_BLANK)
    zoo.assert_same(e.relevance, check(vit(), method=WITHOUT_BLANK).relevance)


@pytest.mark.parametrize("shape", [(1, 8, 16, 32), (1, 4, 32, 32), (1, 16, 16, 16)])
def test_each_tubelets_token_is_laid_on_its_own_voxels(shape):
    module, x = strangers.volume(), pixels(*shape)
    check(module, x)
    e = explain(module, x, 1, "input-x-grad", layer=1)
    by_token = e.tokens[1:].view(shape[1] // 4, shape[2] // 8, shape[3] // 8)
    zoo.assert_same(e.patches, by_token.repeat_interleave(4, 0) / 4)
    leaf = x[None].clone().requires_grad_()
    plain = (leaf * torch.autograd.grad(module(leaf)[0, 1], leaf)[0])[0, 0]
    zoo.assert_same(explain(module, x, 1, "input-x-grad").relevance, plain)


def test_a_volume_is_read_from_files_evaluated_and_stepped_through(tmp_path, browser):
    module, values = strangers.volume(frames_first=True), RNG.normal(size=(8, 16, 32)).astype(np.float32)
    model = vitscope.load(module, image_size=(16, 32), frames=8, mean=0, std=1, resize="squash")
    np.save(tmp_path / "x.npy", values.repeat(2, 0))
    nibabel.save(nibabel.Nifti1Image(values.T, np.eye(4)), tmp_path / "x.nii.gz")
    iio.imwrite(tmp_path / "x.tif", values)
    for name in "x.npy", "x.nii.gz", "x.tif":
        e = explain(model, tmp_path / name, 1)
        assert e.score == pytest.approx(module(torch.tensor(values)[None, :, None])[0, 1].item(), abs=1e-5)
    assert e.relevance.shape == (8, 16, 32) and e.save(tmp_path / "sheet.png").exists()

    script = """
        const shown = () => $$("section").findIndex((section) => !section.hidden), first = shown();
        enter($("#frame"), 6);
        return [first, shown(), $("#number").textContent, $$("section").length, drawn().every(Boolean)];
    """
    strongest = int(e.relevance.abs().sum((1, 2)).argmax())
    assert browser(e.save(tmp_path / "e.html"), script) == [strongest, 6, "6", 8, True]

    np.save(tmp_path / "mask.npy", np.broadcast_to(np.arange(8)[:, None, None] < 2, values.shape))
    data = [Example("x", tmp_path / "x.tif", 1, regions=(Region(tmp_path / "mask.npy"),))]
    result = vitscope.evaluate(model, data, steps=2, out=tmp_path / "scores", progress=False)
    (inside,) = result.scores("localisation", e.method).values()
    assert inside == pytest.approx((e.relevance[:2].abs().sum() / e.relevance.abs().sum()).item(), abs=1e-4)


def test_videomae_takes_a_video_file(tmp_path, run):
    config = transformers.VideoMAEConfig(**zoo.HF, num_frames=4, tubelet_size=2)
    module = zoo.shaken(transformers.VideoMAEForVideoClassification(config)).eval()
    module.save_pretrained(tmp_path / "model")
    transformers.VideoMAEImageProcessor(size={"shortest_edge": 32}, crop_size=32).save_pretrained(tmp_path / "model")
    iio.imwrite(
        tmp_path / "clip.mp4",
        np.arange(0, 200, 20, np.uint8)[:, None, None, None] * np.ones((48, 64, 3), "u1"),
        codec="mpeg4",
        fps=5,
    )
    model = vitscope.load(tmp_path / "model")
    image = prepare(tmp_path / "clip.mp4", model.preprocess)
    greys = 255 * model.preprocess.to_unit(image.pixels)[0].view(4, -1).mean(1)
    assert greys.tolist() == pytest.approx([0, 60, 120, 180], abs=4)
    code, out, _ = run("explain", tmp_path / "clip.mp4", "--model", tmp_path / "model", "--target", 2, "--json")
    (entry,) = json.loads(out)["written"]
    own = module(image.pixels.unflatten(1, (4, -1)).transpose(0, 1)[None]).logits[0, 2].item()
    assert code == 0 and entry["page"].endswith("clip.html")
    assert entry["explanations"][0]["score"] == pytest.approx(own, abs=1e-4)


def test_an_audit_takes_any_channels(tmp_path):
    def bands(number):
        values = RNG.normal(1000, 30, (32, 32, 5))
        values[10:22, 10:22, number % 2] += 500
        return values

    data = [Example(str(number), bands(number), number % 2) for number in range(24)]
    module = vit(in_chans=5, num_classes=0, depth=2, patch_size=2)
    module.pos_embed.data[:] = module.pos_embed[0, 0]
    backbone = vitscope.load(module, mean=1000, std=300, resize="squash")
    probe = vitscope.fit_probe(backbone, data, progress=False).model
    audit = vitscope.audit(probe, data, tmp_path, progress=False)
    assert audit.scores.accuracy == 1 and max(cue.flip_rate - cue.control_rate for cue in audit.cues) > 0.3
