"""Putting a fitted head on its backbone."""

from collections.abc import Sequence

from torch import Tensor, nn

from vitscope.models.headless import without_head
from vitscope.models.heads import with_head
from vitscope.models.model import Link, Model
from vitscope.models.provenance import Provenance


def with_probe(backbone: Model, head: nn.Linear, labels: Sequence[str], link: Link = "softmax") -> Model:
    """Return an unsaved model that is `backbone` with this head."""
    provenance = Provenance(change=backbone.provenance.change, base=backbone.provenance)
    return with_head(without_head(backbone), head, labels, link).derive(provenance=provenance, probed=backbone)


def linear_layer(state: dict[str, Tensor]) -> nn.Linear:
    classes, width = state["weight"].shape
    layer = nn.Linear(width, classes, device="meta")
    layer.load_state_dict(state, assign=True)
    return layer.requires_grad_(False)
