"""Which model something stored belongs to."""

from dataclasses import asdict, dataclass
from typing import Any

import torch

from vitscope.data.preprocess import Preprocess
from vitscope.errors import InputError
from vitscope.models.model import Model


@dataclass(frozen=True)
class Owner:
    """`sample` holds the ends of every weight. It knows the backbone under any name, head and precision."""

    name: str
    arguments: dict[str, Any]
    preprocess: Preprocess
    sample: list[float]
    edit: str | None = None  # the key of an edited model

    @classmethod
    def of(cls, model: Model) -> "Owner":
        return cls(model.name, model.arguments, model.preprocess, _sample(model), model.key)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Owner":
        fields: dict[str, Any] = stored | {"preprocess": Preprocess.from_json(stored["preprocess"])}
        return cls(**fields)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def check(self, model: Model, what: str) -> None:
        own, other = torch.tensor(self.sample), torch.tensor(_sample(model))
        # Either side may have been rounded to half precision.
        rounded = any(torch.equal(side, side.to(kind).float()) for side in (own, other) for kind in _HALVES)
        if self.edit not in (None, model.key):  # the original's features still suit an edited model
            raise InputError(f"These {what} belong to an edit of the model that {model.name} is not. Make them again.")
        if own.shape != other.shape or (own - other).norm() > (1e-2 if rounded else 1e-6) * own.norm():
            raise InputError(
                f"These {what} belong to {self.name}, and {model.name} has other weights. "
                f"Use that model, or make {what} for this one."
            )


_HALVES = torch.bfloat16, torch.float16


def _sample(model: Model) -> list[float]:
    """Sorted within each block, so that it does not depend on the order in which a library lists its weights."""
    values: list[float] = []
    for part in (model.embedding, *model.blocks):
        ends = [weight.detach().flatten()[[0, -1]].float() for weight in part.parameters()]
        values += torch.cat(ends).sort().values.tolist()
    return values
