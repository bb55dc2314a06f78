"""When an evaluation names a winning method."""

from playwright.sync_api import expect

import vitscope
from vitscope.evaluation.verdict import Contest, judge


def test_an_evaluation_of_four_images_names_no_winner(tab, tiny, photos, tmp_path):
    vitscope.evaluate(tiny, photos, ["reslrp", "random"], "srg", limit=4, steps=3, out=tmp_path, progress=False)
    page = tab((tmp_path / "report.html").as_uri())
    expect(page.get_by_text("Cannot tell yet")).to_be_in_viewport()
    expect(page.locator("td b, td strong, td.best")).to_have_count(0)


def test_a_method_wins_only_if_it_beats_every_other():
    def scores(gain):
        return {str(image): image + gain * (1 + image / 100) for image in range(12)}

    assert judge([Contest("srg", {"a": scores(1), "b": scores(0)}, scores(-1))], 12).winners == {"srg": "a"}
    tied = {"a": scores(1), "b": scores(0), "c": scores(1) | {"0": 0.5}}
    assert not judge([Contest("srg", tied, None)], 12).winners
    assert not judge([Contest("srg", {"a": scores(1), "b": scores(0)}, scores(2))], 12).winners
