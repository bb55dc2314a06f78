"""A comparison in words, and as the rows of its tables. The terminal and the page share them."""

from collections.abc import Sequence
from typing import NamedTuple

from vitscope.audits.comparison import ModelComparison, PairedTest
from vitscope.metrics.groups import ClassAccuracy, ClassifierScores, GroupAccuracy

MOST_ROWS = 16
_MOST_NAMED = 3
Score = ClassifierScores | ClassAccuracy | GroupAccuracy


class Row(NamedTuple):
    """Two accuracies. They have a `test` if they are of the same images."""

    name: str
    before: Score
    after: Score
    test: PairedTest | None = None

    @property
    def change(self) -> str:
        return f"{100 * (self.after.accuracy - self.before.accuracy):+.1f}"

    @property
    def p(self) -> str:
        return "" if self.test is None else p_text(self.test).removeprefix("p ").removeprefix("= ")

    def cells(self) -> list[str]:
        scores = [with_interval(score.accuracy, score.interval) for score in (self.before, self.after)]
        return [self.name, str(self.test.images) if self.test else "", *scores, self.change, self.p]


def with_interval(share: float, interval: tuple[float, float]) -> str:
    return f"{share:.1%} ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})"


def p_text(test: PairedTest) -> str:
    return "p < 0.001" if test.p_value < 0.001 else f"p = {test.p_value:.3f}"


def overall_rows(compared: ModelComparison) -> list[Row]:
    """Each model's worst group is its own, so that row has no paired test."""
    before, after = compared.before, compared.after
    if before is None or after is None:
        return []
    worst = [Row("worst group", before.worst, after.worst)] if before.worst and after.worst else []
    return [Row("accuracy", before, after, compared.paired), *worst]


def class_rows(compared: ModelComparison) -> list[Row]:
    if compared.before is None or compared.after is None:
        return []
    return _rows(compared.before.classes, compared.after.classes, compared.by_class or ())


def group_rows(compared: ModelComparison) -> list[Row]:
    if compared.before is None or compared.after is None:
        return []
    return _rows(compared.before.groups or (), compared.after.groups or (), compared.by_group or ())


def _rows(before: Sequence[Score], after: Sequence[Score], tests: Sequence[PairedTest]) -> list[Row]:
    return [Row(_name(test), old, new, test) for old, new, test in zip(before, after, tests, strict=True)]


def notable(rows: Sequence[Row]) -> list[Row]:
    """All of a few rows. Of many, the clearest falls and then the clearest rises."""
    if len(rows) <= MOST_ROWS:
        return list(rows)
    tested = [(row.test, row) for row in rows if row.test]
    tested.sort(key=lambda pair: (pair[0].p_value, -abs(pair[0].mended - pair[0].broken), -abs(pair[0].change)))
    falls = [row for test, row in tested if test.change < 0]
    rises = [row for test, row in tested if test.change > 0]
    return falls[: MOST_ROWS // 2] + rises[: MOST_ROWS // 2]


def verdict(compared: ModelComparison) -> str:
    """One sentence. It claims only what a test supports."""
    paired = compared.paired
    if not compared.differences:
        return "The two models predict the same class for every image."
    if paired is None:
        return f"The two models disagree on {len(compared.differences):,} of {_images(compared.images)}."
    parts = [test for test in (*(compared.by_class or ()), *(compared.by_group or ())) if test.significant]
    better, worse = [test for test in parts if test.change > 0], [test for test in parts if test.change < 0]
    if paired.significant and paired.change > 0:
        return "The second model is more accurate" + (f" overall, but worse on {_names(worse)}." if worse else ".")
    if paired.significant:
        return "The second model is less accurate" + (f" overall, but better on {_names(better)}." if better else ".")
    if not parts:
        return "These images do not show that either model is more accurate."
    sides = [f"{word} on {_names(tests)}" for word, tests in (("better", better), ("worse", worse)) if tests]
    return f"Neither model is clearly more accurate overall, but the second is {', and '.join(sides)}."


def findings(compared: ModelComparison) -> list[str]:
    """The figures behind the verdict."""
    before, after, paired = compared.before, compared.after, compared.paired
    agreement = f"The models agree on {with_interval(compared.agreement, compared.agreement_interval)} of the images."
    if before is None or after is None or paired is None:
        return [agreement, "The images have no labels, so this cannot say which model is right."]
    chance = "is unlikely to be chance" if paired.significant else "could be chance"
    accuracy = f"Accuracy goes from {before.accuracy:.1%} to {after.accuracy:.1%} on {_images(compared.images)}"
    if paired.mended or paired.broken:
        accuracy += f": {paired.mended:,} mended and {paired.broken:,} broken, which {chance} ({p_text(paired)})"
    sentences = [f"{accuracy}."]
    if (old := before.worst) and (new := after.worst):
        sentences.append(
            f"The worst group goes from {old.accuracy:.1%} ({_name(old)}) to {new.accuracy:.1%} ({_name(new)})."
        )
    return [*sentences, agreement]


def harm(compared: ModelComparison) -> str | None:
    """Which classes and groups got worse, if any did."""
    worsened = compared.worsened
    if not worsened:
        return None
    rows = {row.name: row for row in (*class_rows(compared), *group_rows(compared))}
    falls = [
        f"{row.name} from {row.before.accuracy:.1%} to {row.after.accuracy:.1%}"
        for row in (rows[_name(test)] for test in worsened[:_MOST_NAMED])
    ]
    more = [f"and {len(worsened) - _MOST_NAMED:,} more"] * (len(worsened) > _MOST_NAMED)
    if clear := sum(test.significant for test in worsened):
        chance = "That is" if clear == len(worsened) else f"For {clear:,} of them, that is"
        return f"Accuracy fell on {'; '.join(falls + more)}. {chance} unlikely to be chance."
    return f"Accuracy fell on {'; '.join(falls + more)}. On this many images, that could be chance."


def _name(part: PairedTest | GroupAccuracy) -> str:
    return str(part.label) if part.group is None else f"{part.label} / {part.group}"


def _names(tests: Sequence[PairedTest]) -> str:
    """The one that changed most, and how many others there are."""
    first, others = _name(max(tests, key=lambda test: abs(test.change))), len(tests) - 1
    if not others:
        return first
    return f"{first} and {others:,} other {'class or group' if others == 1 else 'classes or groups'}"


def _images(count: int) -> str:
    return f"{count:,} image{'s' * (count != 1)}"
