import errno
import json
import shutil
from pathlib import Path

import pytest
import torch
import zoo
from helpers import draw_photos

import vitscope
from vitscope import build_atlas, rename_features
from vitscope.data.dataset import read_data
from vitscope.features.promoted_classes import head_slopes

MARKUP = "<img src=x onerror=document.title='ran'>"


@pytest.fixture(scope="module")
def atlas(tiny, tiny_features, namer, tmp_path_factory):
    """The page, the features, and block 1's activations as (images, tokens, features)."""
    home = tmp_path_factory.mktemp("atlas")
    photos = draw_photos(home)
    (photos / "goldfish/0.png").rename(photos / f"goldfish/{MARKUP}.png")
    features = vitscope.load_features(shutil.copytree(tiny_features.folder, home / "features"))
    pixels = torch.stack([example.read(tiny.preprocess).pixels for example in read_data(photos)])
    z = features[1].encode(tiny.hidden_states(pixels, [1])[1])
    rename_features(features, {f"L1#{z.amax((0, 1)).argmax()}": f"</script>{MARKUP}"})
    result = build_atlas(features.folder, photos, home / "atlas", name_with=namer, name_limit=3, progress=False)
    assert list(result["coherence"]) == ["0", "1", "2"] and sum(result["kinds"]["1"].values()) == 3
    return home / "atlas/index.html", vitscope.load_features(features.folder), z


def test_browsing(browser, atlas):
    page, features, z = atlas
    best = int(z.amax((0, 1)).argmax())
    script = """
        const ids = () => $$(".card b").filter((b) => b.offsetParent).map((b) => b.textContent), shown = {};
        enter($("[name=sort]"), "strongest");
        enter($("[name=layer]"), "1");
        shown.layer = ids();
        enter($("[name=q]"), "ONERROR");
        shown.searched = [ids(), $(".card").textContent];
        $(".card").click();
        await settle();
        shown.unit = [location.hash, $$("#view .stack").length, $("#rename").value, $$("#view li").length > 0];
        enter($("#rename"), "mine");
        location.hash = "image=5&layer=1";
        await settle();
        $$(".patches button")[6].click();
        await settle();
        shown.patch = [$("#view h2").textContent, ids(), $("#view .stack img").naturalWidth];
        location.hash = "q=mine";
        await settle();
        shown.renamed = ids();
        location.hash = "units=neurons&kind=named&layer=2";
        await settle();
        shown.neurons = $$(".card em[title=model-labelled]").length;
        return shown;
    """
    shown = browser(page, script)
    peaks = z.amax((0, 1))
    assert (
        sorted(shown["layer"]) == sorted(f"L1#{u}" for u in peaks.nonzero()[:, 0]) and shown["layer"][0] == f"L1#{best}"
    )
    assert shown["searched"][0] == shown["renamed"] == [f"L1#{best}"] and MARKUP in shown["searched"][1]
    firing = int(z[..., best].any(1).sum())
    assert shown["unit"] == [f"#unit=L1%23{best}", min(firing, 8), f"</script>{MARKUP}", True]
    strongest = [f"L1#{u}" for u in z[5, 1 + 6].topk(5).indices if z[5, 1 + 6, u] > 0]
    assert shown["patch"] == [f"goldfish/{MARKUP}.png", strongest, 32] and shown["neurons"] == 3
    assert browser(page, 'await settle(); return $("#view h2").textContent', f"#L1#{best}") == f"L1#{best} "
    assert len(features.names.model_labelled) == 9


def test_rating_is_blind_and_reported_by_layer(browser, atlas):
    script = """
        await settle();
        const hints = /L\\d|feature|neuron/.test($("#item").innerHTML.replaceAll(/src="[^"]*"/g, ""));
        for (const key of "yYmn") { document.dispatchEvent(new KeyboardEvent("keydown", { key })); await settle(); }
        return [hints, $$("#results tr").map((row) => [...row.cells].map((cell) => cell.textContent))];
    """
    hints, rows = browser(atlas[0].with_name("rate.html"), script)
    assert not hints and [row[:2] for row in rows[:2]] == [["0", "features"], ["0", "neurons"]]
    assert [sum(int(row[column]) for row in rows) for column in (2, 3, 4)] == [2, 1, 1]


def test_names_from_two_tabs_are_both_kept_and_only_new_ones_are_saved(browser, atlas):
    script = """
        await settle();
        const [other, id] = $$(".card b").map((b) => b.textContent).filter((key) => !index.names[key]);
        stored(`vitscope-names-${index.key}`)[1](other, { name: "from another tab", replaced: "" });
        location.hash = id;
        await settle();
        const focused = document.activeElement.tagName;
        enter($("#rename"), "from this one");
        let saved;
        download = (name, value) => (saved = value.names);
        $("#save").click();
        return [focused, Object.values(saved).sort()];
    """
    assert browser(atlas[0], script) == ["H2", ["from another tab", "from this one"]]


def test_a_second_atlas_replaces_the_first_only_when_it_is_complete(tiny_features, photos, tmp_path):
    for _ in range(2):
        build_atlas(tiny_features, photos, tmp_path / "atlas", layers=0, progress=False)
    (data,) = (tmp_path / "atlas").glob("atlas-data-*")
    with pytest.raises(vitscope.InputError, match="differs in size"):
        build_atlas(tiny_features, [*zoo.pixels(2), *zoo.pixels(size=(32, 64))], tmp_path / "atlas", progress=False)
    assert list((tmp_path / "atlas").glob("atlas-data-*")) == [data]
    assert data.name in (tmp_path / "atlas/index.html").read_text()


def test_an_atlas_among_its_photos_does_not_become_data(run, tiny_features, photos, monkeypatch):
    examples = [(example.name, example.label) for example in read_data(photos)]
    monkeypatch.chdir(photos)
    for _ in range(2):
        code, out, _ = run("features", "atlas", tiny_features.folder, ".", "--layers", 0, "--out", "atlas", "--json")
        assert code == 0 and json.loads(out)["images"] == len(examples)
    assert [(example.name, example.label) for example in read_data(photos)] == examples


def test_the_atlas_of_a_read_only_folder_finishes(tiny_features, namer, photos, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_features.folder, tmp_path / "f", ignore=shutil.ignore_patterns("examples-*"))
    before = sorted(folder.iterdir())

    def refusing(method):  # root may write anywhere, so permissions would not do
        def guarded(path, *args, **kwargs):
            if folder in path.parents:
                raise PermissionError(errno.EACCES, "Permission denied")
            return method(path, *args, **kwargs)

        return guarded

    for name in ("mkdir", "write_text"):
        monkeypatch.setattr(Path, name, refusing(getattr(Path, name)))
    options = {"layers": 1, "progress": False}
    assert Path(build_atlas(folder, photos, tmp_path / "plain", **options).page).is_file()
    with pytest.warns(UserWarning, match="names could not be saved"):
        named = build_atlas(folder, photos, tmp_path / "named", name_with=namer, name_limit=3, **options)
    assert sum(named.kinds["1"].values()) == 3 and sorted(folder.iterdir()) == before


def test_an_atlas_is_its_json_and_saves_a_copy(tiny_features, photos, tmp_path):
    built = build_atlas(tiny_features, photos, tmp_path / "a", layers=0, progress=False)
    assert list(json.loads(json.dumps(built))) == ["page", "images", "features", "kinds", "coherence"]
    assert f"{built.features} features" in built._repr_html_()
    built.save(tmp_path / "a")
    built.save(tmp_path / "b")
    original, copy = (
        {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}
        for folder in (tmp_path / "a", tmp_path / "b")
    )
    assert original == copy and Path("index.html") in copy


def test_saved_names_are_for_their_own_features(tiny_features, tmp_path):
    features = vitscope.load_features(shutil.copytree(tiny_features.folder, tmp_path / "features"))
    for key in (features.key, "other"):
        (tmp_path / f"{key}.json").write_text(json.dumps({"features": key, "names": {"L0#1": "fur", "L0#2": ""}}))
    assert rename_features(features, tmp_path / f"{features.key}.json") == {"L0#1": "fur"}
    with pytest.raises(vitscope.InputError, match="other features"):
        rename_features(features, tmp_path / "other.json")


def test_the_slopes_of_a_linear_head_are_its_weights():
    module = zoo.shaken(zoo.timm_vit(global_pool="avg", fc_norm=False, final_norm=False))
    weight = module.head.weight.T
    slopes = head_slopes(vitscope.load(module), torch.randn(17, 32), (32, 32))
    zoo.assert_same(slopes, weight - weight.mean(1, keepdim=True))
