from types import SimpleNamespace

import pytest

from vitscope.runs import progress


@pytest.mark.parametrize(
    ("reports", "line"),
    [
        ([(1, 900), (61, 10)], "910/1000, 9 min left"),
        ([*[(1, 1)] * 900, (61, 10)], "910/1000, 9 min left"),
        ([(600, 500)], "500/1000, 10 min left"),
    ],
)
def test_the_time_left_follows_from_new_work_alone(reports, line, monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=iter([0, *(second for second, _ in reports)]).__next__)
    monkeypatch.setattr(progress, "time", clock)
    with progress.progress_bar("Collecting", 1000) as advance:
        for _, count in reports:
            advance(count)
    assert capsys.readouterr().err == f"Collecting: {line}\n"
