"""The wording of a comparison and the rows of its tables, shared by the terminal and the page."""

from collections.abc import Sequence
from typing import NamedTuple

from vitscope.audits.comparison import ModelComparison, PairedTest
from vitscope.metrics.groups import ClassAccuracy, ClassifierScores, GroupAccuracy

MOST_ROWS = 16
_MOST_NAMED = 3
Score = ClassifierScores | ClassAccuracy | GroupAccuracy


class Row(NamedTuple):
    """The two models' accuracies. They have a `test` if both were measured on the same images."""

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
    """The models may have different worst groups, so that row has no paired test."""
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
    """Return all rows if there are few. Otherwise return the clearest drops, and then the clearest gains."""
    if len(rows) <= MOST_ROWS:
        return list(rows)
    tested = [(row.test, row) for row in rows if row.test]
    tested.sort(key=lambda pair: (pair[0].p_value, -abs(pair[0].mended - pair[0].broken), -abs(pair[0].change)))
    drops = [row for test, row in tested if test.change < 0]
    gains = [row for test, row in tested if test.change > 0]
    return drops[: MOST_ROWS // 2] + gains[: MOST_ROWS // 2]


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
    """The measurements behind the verdict."""
    before, after, paired = compared.before, compared.after, compared.paired
    low, high = compared.agreement_interval
    agreement = f"The models agree on {compared.agreement:.1%} of the images (95% interval: {low:.1%} to {high:.1%})."
    if before is None or after is None or paired is None:
        return [agreement, "The images have no labels, so the comparison cannot say which model is correct."]
    sentences = [f"Accuracy goes from {before.accuracy:.1%} to {after.accuracy:.1%} on {_images(compared.images)}."]
    if paired.mended or paired.broken:
        chance = "is unlikely to be" if paired.significant else "could be"
        sentences.append(
            f"The second model fixes {paired.mended:,} of the predictions and breaks {paired.broken:,}, "
            f"a difference that {chance} due to chance ({p_text(paired)})."
        )
    if (old := before.worst) and (new := after.worst):
        sentences.append(
            f"Accuracy on the worst group goes from {old.accuracy:.1%} ({_name(old)}) "
            f"to {new.accuracy:.1%} ({_name(new)})."
        )
    return [*sentences, agreement]


def harm(compared: ModelComparison) -> str | None:
    """Which classes and groups got worse, if any did."""
    worsened = compared.worsened
    if not worsened:
        return None
    rows = {row.name: row for row in (*class_rows(compared), *group_rows(compared))}
    drops = [
        f"{row.name} from {row.before.accuracy:.1%} to {row.after.accuracy:.1%}"
        for row in (rows[_name(test)] for test in worsened[:_MOST_NAMED])
    ]
    if len(worsened) > _MOST_NAMED:
        drops.append(f"and {len(worsened) - _MOST_NAMED:,} more")
    significant = sum(test.significant for test in worsened)
    if not significant:
        chance = "With this number of images, that could be due to chance."
    elif significant == len(worsened):
        chance = "That is unlikely to be due to chance."
    else:
        chance = f"For {significant:,} of them, that is unlikely to be due to chance."
    return f"Accuracy fell on {'; '.join(drops)}. {chance}"


def _name(part: PairedTest | GroupAccuracy) -> str:
    return str(part.label) if part.group is None else f"{part.label} / {part.group}"


def _names(tests: Sequence[PairedTest]) -> str:
    """Name the class or group that changed most, and count the others."""
    first, others = _name(max(tests, key=lambda test: abs(test.change))), len(tests) - 1
    if not others:
        return first
    return f"{first} and {others:,} other {'class or group' if others == 1 else 'classes or groups'}"


def _images(count: int) -> str:
    return f"{count:,} image{'s' * (count != 1)}"
