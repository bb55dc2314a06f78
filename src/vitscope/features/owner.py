"""Which model something stored belongs to."""

from dataclasses import asdict, dataclass
from typing import Any

import torch

from vitscope.data.preprocess import Preprocess
from vitscope.errors import InputError
from vitscope.models.model import Model


@dataclass(frozen=True)
class Owner:
    """`sample` holds some weights of every block. It knows the backbone under any name, head and precision."""

    name: str
    arguments: dict[str, Any]
    preprocess: Preprocess
    sample: list[float]

    @classmethod
    def of(cls, model: Model) -> "Owner":
        return cls(model.name, model.arguments, model.preprocess, _sample(model))

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Owner":
        return cls(stored["name"], stored["arguments"], Preprocess.from_json(stored["preprocess"]), stored["sample"])

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def check(self, model: Model, what: str) -> None:
        own, other = torch.tensor(self.sample), torch.tensor(_sample(model))
        # Either side may have been rounded to half precision.
        rounded = any(torch.equal(side, side.to(kind).float()) for side in (own, other) for kind in _HALVES)
        if own.shape != other.shape or (own - other).norm() > (1e-2 if rounded else 1e-6) * own.norm():
            raise InputError(
                f"These {what} belong to {self.name}, and {model.name} has other weights. "
                f"Use that model, or make {what} for this one."
            )


_HALVES = torch.bfloat16, torch.float16


def _sample(model: Model) -> list[float]:
    values: list[float] = []
    for block in model.blocks:
        largest = max(block.parameters(), key=torch.Tensor.numel).detach().flatten()
        values += largest[:: len(largest) // 8 + 1].float().tolist()
    return values
