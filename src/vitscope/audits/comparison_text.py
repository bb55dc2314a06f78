"""The wording of a comparison and the rows of its tables, shared by the terminal and the page."""

from collections.abc import Sequence
from typing import NamedTuple

from vitscope.audits.comparison import ModelComparison, PairedErrors, PairedTest
from vitscope.metrics.groups import ClassAccuracy, ClassifierScores, GroupAccuracy

MOST_ROWS = 16
ADJUSTED = "By class and by group, p is adjusted for the number of rows by Holm's method."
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
        return "" if self.test is None else p_text(self.test.p_value).removeprefix("p ").removeprefix("= ")

    def cells(self) -> list[str]:
        scores = [with_interval(score.accuracy, score.interval) for score in (self.before, self.after)]
        return [self.name, str(self.test.images) if self.test else "", *scores, self.change, self.p]


def with_interval(share: float, interval: tuple[float, float]) -> str:
    return f"{share:.1%} ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})"


def score_name(scores: ClassifierScores) -> str:
    """Name the score that sums a model up."""
    return "accuracy" if scores.mean_absolute_error is None else "mean absolute error"


def score_text(scores: ClassifierScores) -> str:
    """Give that score."""
    return f"{scores.accuracy:.1%}" if scores.mean_absolute_error is None else f"{scores.mean_absolute_error:.4g}"


def p_text(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"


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
    if compared.errors:
        return _regression_verdict(compared, compared.errors)
    if not compared.differences:
        if compared.scoring:
            return "On every image, the two models agree about the labels that were judged."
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


def _regression_verdict(compared: ModelComparison, errors: PairedErrors) -> str:
    if min(errors.before, errors.after) >= errors.constant:
        return "Neither model is better than a constant. Are the labels in the units that they were trained on?"
    worse = [test for test in compared.worsened if test.significant]
    if errors.significant and errors.after > errors.before:
        return "The second model has the larger errors."
    overall = "These images do not show that either model has the smaller errors"
    if errors.significant:
        overall = "The second model has the smaller errors"
    return overall + (f" overall, but the second is less accurate on {_names(worse)}." if worse else ".")


def error_change(errors: PairedErrors) -> str:
    low, high = errors.interval
    return (
        f"The mean absolute error goes from {errors.before:.4g} to {errors.after:.4g} (95% interval of the change: "
        f"{low:+.3g} to {high:+.3g}; {p_text(errors.p_value)} in a paired t-test). "
        f"Always predicting the median would give {errors.constant:.4g}."
    )


def findings(compared: ModelComparison) -> list[str]:
    """The measurements behind the verdict."""
    before, after, paired = compared.before, compared.after, compared.paired
    low, high = compared.agreement_interval
    agreement = f"The models agree on {compared.agreement:.1%} of the images (95% interval: {low:.1%} to {high:.1%})."
    if before is None or after is None or paired is None:
        return [agreement, "The images have no labels, so the comparison cannot say which model is correct."]
    sentences = [error_change(compared.errors)] if compared.errors else []
    sentences += filter(None, [compared.scoring])
    sentences.append(f"Accuracy goes from {before.accuracy:.1%} to {after.accuracy:.1%} on {_images(compared.images)}.")
    if paired.mended or paired.broken:
        chance = "is unlikely to be" if paired.significant else "could be"
        sentences.append(
            f"The second model fixes {paired.mended:,} of the predictions and breaks {paired.broken:,}, "
            f"a difference that {chance} due to chance ({p_text(paired.p_value)})."
        )
    if not compared.errors:
        worst = worst_class(class_rows(compared), "the second model", "the first")
        sentences.append(worst[0].upper() + worst[1:])
    if (old := before.worst) and (new := after.worst):
        sentences.append(
            f"Accuracy on the worst group goes from {old.accuracy:.1%} ({_name(old)}) "
            f"to {new.accuracy:.1%} ({_name(new)})."
        )
    return [*sentences, agreement]


def worst_class(rows: Sequence[Row], second: str, first: str) -> str:
    """Name the class on which the second model is least accurate. `second` and `first` are what to call the models."""
    worst = min(rows, key=lambda row: row.after.accuracy)
    if worst.after.accuracy == 1:
        return f"{second} makes no mistake in any class."
    return (
        f"{second} is least accurate on “{worst.name}”, with {worst.after.accuracy:.1%}, "
        f"where {first} has {worst.before.accuracy:.1%}."
    )


def harm(compared: ModelComparison) -> str | None:
    """Which classes and groups got worse, if any did."""
    worsened = compared.worsened
    if not worsened:
        return None
    rows = {row.name: row for row in (*class_rows(compared), *group_rows(compared))}
    drops = [
        f"“{row.name}” from {row.before.accuracy:.1%} to {row.after.accuracy:.1%}"
        for row in (rows[_name(test)] for test in worsened[:_MOST_NAMED])
    ]
    if len(worsened) > _MOST_NAMED:
        drops.append(f"and {len(worsened) - _MOST_NAMED:,} more")
    return f"Accuracy fell on {'; '.join(drops)}. {_significance(worsened, compared.paired)}"


def _significance(falls: Sequence[PairedTest], overall: PairedTest | None) -> str:
    """A class has fewer images than the whole and an adjusted p, so its test never speaks against the overall one."""
    significant, adjusted = sum(test.significant for test in falls), "after Holm's adjustment"
    if significant == len(falls):
        return f"That is significant {adjusted}."
    if significant:
        return f"For {significant:,} of them, that is significant {adjusted}."
    if overall and overall.significant and overall.change < 0:
        return f"The overall fall is significant, but {adjusted} there are too few images to say where it lies."
    return f"{'That fall is not' if len(falls) == 1 else 'None of these falls is'} significant {adjusted}."


def _name(part: PairedTest | GroupAccuracy) -> str:
    return str(part.label) if part.group is None else f"{part.label} / {part.group}"


def _names(tests: Sequence[PairedTest]) -> str:
    """Name the class or group that changed most, and count the others."""
    first, others = f"“{_name(max(tests, key=lambda test: abs(test.change)))}”", len(tests) - 1
    if not others:
        return first
    return f"{first} and {others:,} other {'class or group' if others == 1 else 'classes or groups'}"


def _images(count: int) -> str:
    return f"{count:,} image{'s' * (count != 1)}"
