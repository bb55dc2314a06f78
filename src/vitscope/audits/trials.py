"""Whether the model depends on a cue: how often a swap flips a correct prediction, compared with a control.

The control is the same swap with a donor of the same class, so it has the same seams and loses the same pixels.
Every cue gets a few trials. Then the more suspect half of the cues gets as many again, and so on, until the budget of
forward passes is spent. The cues that decide the verdict come first, for as long as they are undecided.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np

from vitscope.audits.swaps import Swap, Swapper
from vitscope.metrics.statistics import mcnemar_p, wilson
from vitscope.models.model import Model
from vitscope.models.passes import collect
from vitscope.runs.run import Run

FIRST_TRIALS, MOST_TRIALS = range(3, 9), 160
LEVEL = 0.01  # of significance
LEAST_EFFECT = 0.05  # how far the flip rate must exceed the control's
NEGLIGIBLE = 0.1  # a cue is cleared if the 95% interval of its effect ends below this
MOST_CONTROL = 0.2  # if the seams alone flip more predictions than this, swaps cannot clear a cue
FINALISTS = 3  # at least this many cues stay in each round
RESERVED = 0.2  # the share of the budget that goes to the most suspect cues, however many others are undecided


@dataclass
class Trials:
    """The swaps of one cue, and their outcomes so far.

    Attributes:
        swapper: Makes the swapped images.
        planned: Each swap with its control, in order. No image is the recipient of two swaps.
        decisive: Whether the verdict depends on this cue.
        head_start: Added to the measured effect when cues compete for trials.
        weight: Multiplies that sum.
        flipped: For each swap that has been run, whether it flipped the prediction.
        control_flipped: The same for the controls.
    """

    swapper: Swapper
    planned: list[tuple[Swap, Swap]]
    decisive: bool
    head_start: float
    weight: float
    flipped: list[bool] = field(default_factory=list)
    control_flipped: list[bool] = field(default_factory=list)

    @property
    def effect(self) -> float:
        return (sum(self.flipped) - sum(self.control_flipped)) / max(len(self.flipped), 1)

    @property
    def p_value(self) -> float:
        pairs = list(zip(self.flipped, self.control_flipped, strict=True))
        return mcnemar_p(pairs.count((True, False)), pairs.count((False, True)), "greater")

    @property
    def depends(self) -> bool:
        return self.p_value < LEVEL and self.effect >= LEAST_EFFECT

    @property
    def cleared(self) -> bool:
        """Whether the effect is negligible, judged by the upper end of Newcombe's 95% interval."""
        count, flipped, control = len(self.flipped), sum(self.flipped), sum(self.control_flipped)
        margin = math.hypot(wilson(flipped, count)[1] - flipped / count, control / count - wilson(control, count)[0])
        return self.effect + margin < NEGLIGIBLE and control / count < MOST_CONTROL

    @property
    def left(self) -> int:
        return len(self.planned) - len(self.flipped)

    @property
    def is_open(self) -> bool:
        return self.decisive and not (self.depends or self.cleared)

    @property
    def priority(self) -> float:
        count = len(self.flipped)
        return self.weight * (self.effect * count / (count + 4) + self.head_start * 32 / (count + 32))


def plan(
    swapper: Swapper,
    shows: np.ndarray,
    classes: np.ndarray,
    correct: np.ndarray,
    rng: random.Random,
    most: int = MOST_TRIALS,
) -> list[tuple[Swap, Swap]]:
    """Plan swaps with their controls. They alternate between images that show the cue and images that do not."""
    usable = correct & swapper.can_receive
    kinds = [np.flatnonzero(usable & (shows == shown)).tolist() for shown in (True, False)]
    shuffled = [rng.sample(recipients, len(recipients)) for recipients in kinds]
    planned = []
    for recipient in (index for pair in zip_longest(*shuffled) for index in pair if index is not None):
        same = classes == classes[recipient]
        donors = np.flatnonzero(~same & (shows | shows[recipient]))
        if len(donors):
            same[recipient] = same.sum() == 1
            donor, control = (swapper.pick_donor(pool, rng) for pool in (donors, np.flatnonzero(same)))
            planned.append((Swap(recipient, donor), Swap(recipient, control, like=donor)))
        if len(planned) == most:
            break
    return planned


def run_trials(
    run: Run, model: Model, cues: Sequence[Trials], classes: np.ndarray, passes: int, batch_size: int
) -> None:
    """Record the cues' outcomes, within this many forward `passes` unless the first round alone needs more."""
    left = passes // 2  # trials; each is a swap and its control
    first = min(max(round(left / (3 * len(cues))), FIRST_TRIALS[0]), FIRST_TRIALS[-1])
    shares, contenders, number = [(cue, first) for cue in cues], len(cues), 1
    while shares:
        due = [(cue, pair) for cue, count in shares for pair in cue.planned[len(cue.flipped) :][:count]]
        examples = [cue.swapper.example(swap) for cue, pair in due for swap in pair]
        title = f"Swapping cues, round {number}"
        predicted = collect(run, model, examples, batch_size, title, lambda x: model.predict(x, batch_size).argmax(1))
        for (cue, (swap, _)), (swapped, control) in zip(due, predicted.view(-1, 2).tolist(), strict=True):
            cue.flipped.append(bool(swapped != classes[swap.recipient]))
            cue.control_flipped.append(bool(control != classes[swap.recipient]))
        left, number = left - len(due), number + 1
        unfinished = [cue for cue in cues if cue.left]
        leading = [cue for cue in unfinished if cue.is_open]
        spendable = left - int(RESERVED * passes / 2)
        if not leading or spendable < len(leading):
            contenders, spendable = max(contenders // 2, FINALISTS), left
            leading = sorted(unfinished, key=lambda cue: cue.priority, reverse=True)[:contenders]
        share = spendable // max(len(leading), 1)
        shares = [(cue, min(len(cue.flipped), cue.left, share)) for cue in leading if share > 0]
