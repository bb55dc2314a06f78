"""A greedy search for the smallest circuit with a given faithfulness.

1. Bisection finds the smallest size, the same in all layers, that reaches the faithfulness.
2. Each layer in turn is cut by a half while the faithfulness holds, then by a quarter, and so on down to one node.
"""

from collections.abc import Callable, Mapping

from torch import Tensor

from vitscope.circuits.discovery import top
from vitscope.circuits.runner import CircuitRunner
from vitscope.errors import InputError

RUNS_PER_LAYER = 15  # about how many circuits the search runs, for its progress bar


def smallest_circuit(
    runner: CircuitRunner, ranking: Mapping[int, Tensor], faithfulness: float, advance: Callable[[int], None]
) -> dict[int, Tensor]:
    """Return each layer's best units by `ranking`: so few that no layer can drop its last one, and at least one."""
    effect = runner.extremes().effect
    if not effect:
        raise InputError("No feature has any effect on this target, so there is nothing to explain. Give --nodes.")
    # If the units' total effect is negative, the best ones are those that lower the target.
    ranked = {layer: top(effect * scores, len(scores)) for layer, scores in ranking.items()}
    tried: dict[tuple[int, ...], bool] = {}

    def cut_to(sizes: Mapping[int, int]) -> dict[int, Tensor]:
        return {layer: ranked[layer][:size] for layer, size in sizes.items()}

    def is_enough(sizes: Mapping[int, int]) -> bool:
        key = tuple(sizes.values())
        if key not in tried:
            tried[key] = runner.faithfulness(cut_to(sizes)) >= faithfulness
            advance(1)
        return tried[key]

    def uniform(size: int) -> dict[int, int]:
        return {layer: min(size, len(numbers)) for layer, numbers in ranked.items()}

    low, high, most = 0, 1, max(map(len, ranked.values()))
    while high < most and not is_enough(uniform(high)):
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if is_enough(uniform(middle)) else (middle, high)

    sizes, divisor = uniform(high), 2
    while True:
        before = dict(sizes)
        for layer in sorted(sizes):
            smaller = sizes | {layer: sizes[layer] - max(sizes[layer] // divisor, 1)}
            if smaller[layer] and is_enough(smaller):
                sizes = smaller
        if sizes == before:
            if max(sizes.values()) < 2 * divisor:
                return cut_to(sizes)
            divisor *= 2
