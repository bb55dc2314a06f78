"""`InnerModel`: a model truncated after a block, so that a value read from its tokens can be explained like a class."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from vitscope.models.model import Model
from vitscope.tracing.forward import apply_token_head
from vitscope.tracing.network import Network
from vitscope.tracing.trace import Trace


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class InnerModel(Model):
    """`read` maps the block's (images, tokens, width) to (images, tokens, outputs), which is summed over tokens."""

    read: Callable[[Tensor], Tensor]
    outputs_are_activations = True

    @classmethod
    def of(
        cls, model: Model, layer: int, read: Callable[[Tensor], Tensor], labels: Sequence[str], key: str
    ) -> "InnerModel":
        """Truncate `model` after block `layer`. `key` identifies `read`, so that cached results are not mixed up."""
        structure = model.structure.without_limit("read-out")
        parts = replace(structure.parts, blocks=structure.parts.blocks[: layer + 1], pooler=None)
        structure = replace(structure, pooling="mean", unread_prefix=(), skips_tokens=False)
        return cls.derived_from(
            model,
            change=f"{model.provenance.change} {key}",
            structure=replace(structure, parts=parts, task="classes"),
            read=read,
            labels=list(labels),
            num_outputs=len(labels),
            head=None,
            text=None,
            link="none",
        )

    @property
    def network(self) -> Network:
        return Network(self.module, self.call, self.structure, self.name, self.preprocess.shape, None, self._summed)

    def read_out(
        self, tokens: Tensor, size: Sequence[int] | Tensor, trace: Trace | None = None, after: int = -1
    ) -> Tensor:
        if after % len(self.blocks) < len(self.blocks) - 1:
            return super().read_out(tokens, size, trace, after)
        return apply_token_head(self._summed, tokens, trace)

    def _summed(self, tokens: Tensor) -> Tensor:
        return self.read(tokens.flatten(1, -2)).sum(1)
