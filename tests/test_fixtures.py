"""The shared fixtures fail when they should, because a check that cannot fail would hide faults in many tests."""

import os
import time

import process_pair
import pytest
import torch

from vitscope.models.precision import has_native_bfloat16
from vitscope.runs import checkpoints
from vitscope.runs.processes import joined

CPU = torch.device("cpu")


def gather_ranks():
    with joined(CPU) as group:
        return group.gather(group.rank), checkpoints.SAVE_EVERY, has_native_bfloat16(CPU)


def hang(failing_rank):
    if os.environ["RANK"] == failing_rank:
        raise ValueError("planted")
    time.sleep(600)


def test_a_failed_or_hung_job_fails_its_test_and_leaves_the_workers_as_they_were(torchrun, monkeypatch):
    monkeypatch.setattr(process_pair, "GRACE_SECONDS", 0.2)
    assert torchrun(gather_ranks, patch={"vitscope.runs.checkpoints.SAVE_EVERY": -1})[1].returned[:2] == ([0, 1], -1)
    with pytest.raises(pytest.fail.Exception, match="planted"):
        torchrun(hang, "1")
    with pytest.raises(pytest.fail.Exception, match="did not end"):
        torchrun(hang, None, timeout=0.5, check=False)
    expected = [0, 1], checkpoints.SAVE_EVERY, has_native_bfloat16(CPU)
    assert [rank.returned for rank in torchrun(gather_ranks)] == [expected] * 2


@pytest.mark.parametrize(
    ("body", "script"),
    [
        ("<script>missing()</script>", ""),
        ("<button onclick='missing()'>", "$('button').click()"),
        ("<img src=x onerror='document.title=`ran`'>", ""),
        ('<a href="//example.invalid">', ""),
        ("", "return $('h1').textContent"),
    ],
)
def test_the_browser_notices_errors_links_to_the_network_and_injected_markup(browser, tmp_path, body, script):
    (tmp_path / "page.html").write_text(f"<!doctype html><body>{body}")
    with pytest.raises(AssertionError):
        browser(tmp_path / "page.html", script)
