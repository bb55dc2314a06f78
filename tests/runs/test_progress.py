from types import SimpleNamespace

from vitscope.runs import progress


def test_resumed_work_does_not_count_towards_the_pace(monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=iter([0, 40, 100]).__next__)
    monkeypatch.setattr(progress, "time", clock)
    with progress.progress_bar("Collecting", 1000) as advance:
        advance(900)
        advance(10)
    assert capsys.readouterr().err.splitlines() == ["Collecting: 900/1000", "Collecting: 910/1000, 9 min left"]
