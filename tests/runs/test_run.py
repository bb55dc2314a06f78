"""What a `Run` leaves in its folder, and what it takes away."""

import pytest

import vitscope
from vitscope.runs.journal import Journal
from vitscope.runs.run import Run


def stopped(out, key, setting):
    with pytest.raises(KeyboardInterrupt), Run(out, key) as run:
        run.checkpoint(setting).keep(lambda: [setting], now=True)
        run.journal(setting).put("image", setting)
        (run.scratch(setting) / "shard").write_text("large")
        raise KeyboardInterrupt


def test_a_stopped_run_resumes_under_its_own_settings_only(tmp_path):
    stopped(tmp_path, "train", 1)
    with Run(tmp_path, "train") as run:
        assert (run.checkpoint(1).read(), run.journal(1)["image"]) == ([1], 1) and (run.scratch(1) / "shard").exists()
        assert run.checkpoint(2).read() is None and "image" not in run.journal(2)


def test_success_removes_the_leftovers_of_its_own_command_and_no_others(tmp_path):
    (tmp_path / ".checkpoint-0123456789abcdef.pt").write_text("of an earlier release")
    stopped(tmp_path, "train", 1)
    stopped(tmp_path, "probe", 1)
    with Run(tmp_path, "train") as run:
        run.checkpoint(2).keep(lambda: [2], now=True)
    assert [path.name for path in (tmp_path / "vitscope-work").iterdir()] == ["probe"]
    with Run(tmp_path, "probe") as run:
        assert run.checkpoint(1).read() == [1]
    assert [path.name for path in tmp_path.iterdir()] == [".checkpoint-0123456789abcdef.pt"]


def test_lasting_results_stay(tmp_path):
    with Run(tmp_path, "score") as run:
        run.journal(1, lasting=True).put("image", 5)
    with Run(tmp_path, "score") as run:
        assert run.journal(1, lasting=True)["image"] == 5
    assert [path.name for path in tmp_path.iterdir()] == ["progress"]


def test_a_tilde_is_the_home_folder(tiny_folder, photos, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    vitscope.fit_probe(tiny_folder, photos, "~/probe")
    features = vitscope.train_features("~/probe", photos, "~/features", features=8, k=2, steps=2)
    vitscope.edit("~/features", ["L1#1"], "~/edit")
    features.save("~/copy")
    vitscope.export_features("~/copy", "~/saelens")
    vitscope.evaluate("~/edit", photos, "random", steps=2, limit=2, out="~/scores")
    vitscope.explain("~/edit", photos / "teapot/0.png").save("~/picture.png")
    vitscope.sample_data("~/sample", count=1)
    assert len(list((tmp_path / "home").iterdir())) == 8 and not (tmp_path / "~").exists()


def test_a_journal_survives_a_cut_off_line(tmp_path):
    path = tmp_path / "journal.jsonl"
    first = Journal(path)
    first.get("a", lambda: 1)
    first.get("b", lambda: [2, 3])
    path.write_bytes(path.read_bytes()[:-3])
    assert Journal(path).get("b", lambda: 4) == 4
    assert [Journal(path).get(key, lambda: None) for key in "ab"] == [1, 4]
