"""How often an audit's statistics are wrong. The scheduler is the real one, and the outcomes of the swaps are drawn.

Each audit has 15 cues. A control flips a prediction with the chance `noise`, and only weakens it with half that chance.
The swaps of the first cue flip `effect` more than that, and the other cues have no effect.
"""

import argparse
from collections.abc import Sequence
from unittest.mock import Mock

import numpy as np

from vitscope.audits.auditing import SWAP_PASSES
from vitscope.audits.swap_testing import MOST_TRIALS
from vitscope.audits.swaps import Pair
from vitscope.audits.trials import Due, Trial, Trials, run_trials

CUES, DECISIVE = 15, 5
NOISES = 0.02, 0.1, 0.25, 0.45
EFFECTS = (0.0, 0.1), (0.05, 0.1), (0.05, 0.2), (0.05, 0.3), (0.05, 0.5)  # each with its noise first
FLIPS, WEAKENS, STAYS = -0.5, 0.3, 1.0
SWAPPER = Mock()


def simulate(rng: np.random.Generator, noise: float, effect: float, effort: int) -> list[Trials]:
    planned = [Pair.of(0, 1, 2)] * MOST_TRIALS * effort
    cues = [Trials(SWAPPER, planned, (0, 1), number < DECISIVE) for number in range(CUES)]

    def outcome(flip_rate: float) -> float:
        draw = rng.random()
        return FLIPS if draw < flip_rate else WEAKENS if draw < flip_rate + noise / 2 else STAYS

    def run_round(due: Due) -> int:
        for cue, _ in due:
            cue.done.append(Trial(len(cue.done) % 2, outcome(noise + effect * (cue is cues[0])), outcome(noise)))
        return 2 * len(due)

    run_trials(cues, SWAP_PASSES * effort, run_round)
    return cues


def print_row(noise: float, effect: float, audits: Sequence[Sequence[Trials]]) -> None:
    answers = np.array([[cue.dependence for cue in cues] for cues in audits])
    idle = answers[:, 1:] if effect else answers
    shares = (idle == "yes").any(1), answers[:, 0] == "yes", answers[:, 0] == "no"
    figures = " | ".join(f"{share.mean():.1%}" for share in shares)
    print(f"| {noise:.0%} | {effect:.0%} | {len(audits):,} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--audits", type=int, default=2000, help="with no effect, divided among the levels of noise")
    parser.add_argument("--with-effect", type=int, default=200, help="the audits for each true effect")
    parser.add_argument("--effort", type=int, default=1)
    args, rng = parser.parse_args(), np.random.default_rng(0)
    rows = [(noise, 0.0, args.audits // len(NOISES)) for noise in NOISES]
    rows += [(noise, effect, args.with_effect) for noise, effect in EFFECTS]
    print("| Noise | Effect | Audits | Any cue with no effect is accused | The first is proven | It is cleared |")
    print("|---|---|---|---|---|---|")
    for noise, effect, count in rows:
        print_row(noise, effect, [simulate(rng, noise, effect, args.effort) for _ in range(count)])


if __name__ == "__main__":
    main()
