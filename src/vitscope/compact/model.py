"""`CompactModel`: a compact network as a `Model`, for `explain` and `evaluate`."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from vitscope.compact.conventions import SIDE
from vitscope.compact.network import STAGE_WEIGHTS, ZachViT
from vitscope.data.preprocess import Preprocess
from vitscope.models.model import Model, inspect_module
from vitscope.tracing.hooks import evaluating
from vitscope.tracing.trace import Trace

PREPROCESS = Preprocess((SIDE, SIDE), (SIDE, SIDE), mean=(0.0,) * 3, std=(1.0,) * 3, origin="the compact model's own")


class _BinaryLogits(nn.Module):
    """Turns a single logit z into (−z, z), so that either class can be a target."""

    def forward(self, logits: Tensor) -> Tensor:
        return logits * logits.new_tensor([-1, 1]).view(2, *[1] * (logits.ndim - 2))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CompactModel(Model):
    """The baseline has no evidence, and the quantised networks do."""

    has_evidence: bool
    kind = "compact"

    @classmethod
    def of(cls, network: ZachViT, preprocess: Preprocess, name: str, labels: Sequence[str] | None) -> "CompactModel":
        model = inspect_module(network, preprocess, name).derive(link="softmax")
        if network.outputs == 1:
            model = model.derive(head=_BinaryLogits(), num_outputs=2, link="sigmoid")
        structure = model.structure.without_limit("read-out")  # it has a `read_out` of its own
        return cls.derived_from(
            model,
            structure=replace(structure, looks_back_until=1, reads_every_block=False),
            labels=list(labels or map(str, range(model.num_outputs))),
            has_evidence=network.explains,
        )

    @torch.no_grad()
    def evidence(self, pixels: Tensor) -> Tensor:
        """Return each patch's part of each logit, as (images, classes, 14, 14)."""
        network: Any = self.network.backbone
        with evaluating(network):
            evidence: Tensor = network.evidence(pixels.to(self.device, self.dtype)).float()
        return evidence if self.head is None else self.head(evidence)

    def read_out(
        self, tokens: Tensor, size: Sequence[int] | Tensor, trace: Trace | None = None, after: int = -1
    ) -> Tensor:
        """Return the part of the outputs that comes from the last block. The class gate uses only that part."""
        self.network.check_resumable(after % len(self.blocks))
        network: Any = self.network.backbone
        if trace:
            trace.place = "head"
        with evaluating(network), trace or nullcontext():
            if network.explains:
                outputs: Tensor = STAGE_WEIGHTS[1] * network.late_head(tokens, True).mean(1).float()
            else:
                outputs = network.late_head(tokens.mean(1), False).float()
            return outputs if self.head is None else self.head(outputs)
