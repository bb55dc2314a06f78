"""`Structure`: what inspecting a network found out about it.

Methods make assumptions about a network. Each is checked when the model is loaded, and one that fails becomes a limit.

| Need         | It holds when                                                                          |
|--------------|----------------------------------------------------------------------------------------|
| "gradient"   | the outputs have a gradient with respect to the pixels                                 |
| "grid"       | each block runs once, and each patch has one token in it                               |
| "order"      | tokens are (images, tokens, width): first any class tokens, then the patches row by row |
| "attention"  | each block has one attention over all its tokens, which stay the same throughout       |
| "projection" | only the family's `projection` follows the mixing of the values                        |
| "modules"    | each block is a module that runs once, and returns the residual stream                 |
| "read-out"   | the outputs can be computed from any one block's tokens                                |

An LRP heatmap of the pixels needs only the first.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from torch import Tensor

from vitscope.data.preprocess import Size
from vitscope.tracing.calling import Task
from vitscope.tracing.families import Family
from vitscope.tracing.geometry import patch_grid, token_grid
from vitscope.tracing.parts import Parts

Need = Literal["gradient", "grid", "order", "attention", "projection", "modules", "read-out"]
Pooling = Literal["class", "mean", "attention"]


@dataclass(frozen=True, eq=False)
class Structure:
    """It holds paths and numbers, but no modules, so it also describes every shallow copy of the network.

    Attributes:
        parts: Where the network keeps its blocks, attentions and embedding.
        patch: The height and width of a patch. Without patches, the cell in which maps are summed and hidden.
        limits: For each assumption that does not hold, the reason.
        num_prefix_tokens: The number of class and register tokens.
        token_order: Each patch's token as (rows, columns), or None if the patches are the last tokens, in order.
        tokens_first: Whether the blocks take (tokens, images, width).
        block_result: The form of what a block returns; see `hooks.result_form`.
        runs_on_others: Whether the blocks also run on something other than the input, as in a siamese network.
        takes_batches: Whether the network can be given several images at once.
        copy_runs_own_blocks: Whether a shallow copy of the network runs that copy's own blocks.
        looks_back_until: The last block that reads more from earlier blocks than their residual stream.
        task: The shape of the outputs.
        num_outputs: The network's own number of classes or features, before any head that is put on it.
        headless: Whether the outputs are features, and not class scores.
        ends_in_softmax: Whether the outputs are probabilities that sum to one.
        ends_in_sigmoid: Whether each output is a probability of its own.
        pooling: How the head reads the last block: its class token, a mean over tokens, or attention.
        read_tokens: How many of the first tokens it takes to include all that the head reads.
        unread_prefix: The class and register tokens that it does not read.
        skips_tokens: Whether the last block may leave out the tokens that the head does not read.
        reads_every_block: Whether the head can be applied to the tokens of any block.
    """

    parts: Parts
    patch: Size
    limits: Mapping[Need, str] = field(default_factory=dict)

    num_prefix_tokens: int = 0
    token_order: Tensor | None = None
    tokens_first: bool = False

    block_result: Any = None
    runs_on_others: bool = False
    takes_batches: bool = True
    copy_runs_own_blocks: bool = True
    looks_back_until: int = -1

    task: Task = "classes"
    num_outputs: int = 0
    headless: bool = False
    ends_in_softmax: bool = False
    ends_in_sigmoid: bool = False
    pooling: Pooling = "mean"
    read_tokens: int = 0
    unread_prefix: tuple[int, ...] = ()
    skips_tokens: bool = False
    reads_every_block: bool = True

    @property
    def family(self) -> Family:
        return self.parts.family

    def read_among(self, tokens: int) -> list[int]:
        """The tokens that the head reads, of this many."""
        end = self.read_tokens if self.pooling == "class" else tokens
        return [token for token in range(end) if token not in self.unread_prefix]

    def why_not(self, *needs: Need) -> str | None:
        """The reason why the first failing one of these assumptions fails, or None if they all hold."""
        return next((self.limits[need] for need in needs if need in self.limits), None)

    def with_limit(self, reason: str | None, *needs: Need) -> Self:
        """Record that these assumptions fail, if there is a reason. An earlier reason is kept."""
        return self if reason is None else replace(self, limits={**dict.fromkeys(needs, reason), **self.limits})

    def without_limit(self, need: Need) -> Self:
        return replace(self, limits={other: reason for other, reason in self.limits.items() if other != need})

    def grid(self, size: Sequence[int]) -> Size:
        """The rows and columns of patches in an input of this size."""
        return patch_grid(tuple(size), self.patch)

    def on_grid(self, scores: Tensor, size: Sequence[int]) -> Tensor:
        """Lay out a score for each token of any block as (images, rows, columns)."""
        if self.token_order is not None:
            order = self.token_order.to(scores.device)
            return scores.flatten(1)[:, order] / order.flatten().bincount()[order]  # a tubelet spans several frames
        return token_grid(scores, size, self.patch, self.num_prefix_tokens, self.family.windowed)

    def by_image(self, stream: Tensor) -> Tensor:
        """A block's input or output, with the images on the first axis."""
        return stream.transpose(0, 1) if self.tokens_first else stream

    def tokens_of(self, stream: Tensor) -> Tensor:
        """A block's input or output as (images, tokens, width)."""
        return self.by_image(stream).flatten(1, -2)
