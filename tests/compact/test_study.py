import json

import pytest

import vitscope
from vitscope import InputError
from vitscope.api import compact as compact_api
from vitscope.compact import study, study_statistics


def test_a_study_pairs_its_runs_and_resumes(run, browser, medmnist, tmp_path, monkeypatch):
    score_maps, scored = compact_api._score_maps, {}

    def once_per_method(model, examples, method, seed):
        """Scoring heatmaps is the slow part, so later runs get the first run's scores plus their seed."""
        if method not in scored:
            scored[method] = score_maps(model, examples, method, seed)
        return {name: value + seed for name, value in scored[method].items()}

    monkeypatch.setattr(compact_api, "_score_maps", once_per_method)
    options = medmnist("own.npz", 3, each=1), "--seeds=1,2", "--shots=1", "--epochs=1", "--maps=1", "--method=rollout"
    code, out, _ = run("compact", "study", *options, "--json")
    result = json.loads(out)
    assert code == 0 and len(result["runs"]) == 8 and result["export"]["predictions"] == 18
    assert [row["method"] for row in result["maps"]] == ["evidence"] * 3 + ["rollout"]
    assert result["maps"][0]["scores"]["deletion"]["mean"] == pytest.approx(scored["evidence"]["deletion"] + 1.5)
    page = tmp_path / "vitscope-out/study/report.html"
    assert browser(page, "return [drawn(), $$('#maps tr').length]") == [[True], 5]

    monkeypatch.setattr(study._Trial, "compact", property(lambda _: pytest.fail("computed again")))
    assert run("compact", "study", *options, "--json")[1] == out
    code, out, _ = run("compact", "study", *options)
    assert code == 0 and "raso − adam" in out and "report.html" in out


def test_the_folders_of_a_study_keep_the_names_of_released_versions(medmnist, tmp_path):
    """Otherwise, a study would train its finished models again after an upgrade."""
    data = medmnist("own.npz")
    result = vitscope.study_compact(
        {"a": data, "b": data},
        tmp_path / "study",
        seeds=[1],
        conditions=["baseline"],
        shots=2,
        epochs=1,
        maps=0,
        limit=3,
    )
    assert (tmp_path / "study/runs/a-baseline-1-d95c5e").is_dir()
    assert list(result.scores) == ["a", "b", "all sets"] and result.export is None


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [([], {}, "no data"), ("photos", {"seeds": []}, "no seed"), ("photos", {"maps": -1}, "0 or more")],
)
def test_an_empty_study_is_refused(tmp_path, data, options, words):
    with pytest.raises(vitscope.InputError, match=words):
        vitscope.study_compact(data, tmp_path, **options)


def test_paired_differences_have_their_known_values():
    runs = [
        {"data": "d", "seed": seed, "condition": name, "metric": "m", "score": seed + gain, "maps": {}}
        for seed in range(5)
        for name, gain in (("baseline", 0), ("raso", seed + 1))
    ]
    difference = study_statistics.differences_by_set(runs)["d"]["raso − baseline"]
    assert difference == pytest.approx({"mean": 3, "interval": 1.9632, "wins": 5, "pairs": 5, "p": 0.0625}, abs=1e-4)


def test_a_method_that_chooses_with_the_studys_fill_is_refused_before_training(medmnist, tmp_path):
    with pytest.raises(InputError, match="Use contrastive-reslrp"):
        compact_api.study_compact(medmnist("own.npz", 3, each=1), tmp_path / "out", methods=["measured-reslrp"])
