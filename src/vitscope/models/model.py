"""`Model`: a user's network, with its preprocessing, its labels and its provenance."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from vitscope.data.preprocess import Preprocess, Size
from vitscope.errors import InputError
from vitscope.models.identity import Sketch, hash_modules, head_key, layer_settings
from vitscope.models.precision import Precision
from vitscope.models.provenance import Provenance
from vitscope.models.response import Response
from vitscope.models.text import TextEncoder
from vitscope.runs.keys import digest
from vitscope.runs.progress import say
from vitscope.tracing import forward
from vitscope.tracing.calling import Call, Plain, call_module
from vitscope.tracing.inspection import find_structure
from vitscope.tracing.network import Network
from vitscope.tracing.structure import Need, Pooling, Structure
from vitscope.tracing.trace import Trace
from vitscope.tracing.twins import detach_from

OutputKind = Literal["scores", "answer"]
Link = Literal["softmax", "sigmoid", "identity", "none"]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model:
    """A Vision Transformer with its preprocessing and its labels. `vitscope.load` makes one.

    Call it on preprocessed pixels of shape (images, channels, height, width) to get (images, outputs) in float32.
    A model is read-only. `derive` returns a changed model that shares its weights.

    Attributes:
        module: The network itself, which vitscope never changes.
        structure: What vitscope found out about the network when it loaded it: the patch size, how the head pools,
            and the `limits` that rule out some methods.
        preprocess: How a photo is resized and normalised for this model.
        name: What messages and pages call the model.
        num_outputs: The number of classes, or of features if there is no head.
        labels: A name for each output, or None if the outputs are features and not classes.
        link: The function from the outputs to probabilities: "softmax", "sigmoid", "identity" or "none".
        provenance: Where the model came from, so that stored results can find it again.
    """

    module: nn.Module
    structure: Structure
    preprocess: Preprocess
    name: str
    num_outputs: int
    labels: list[str] | None = None
    link: Link = "softmax"
    provenance: Provenance = field(default_factory=Provenance)

    call: Call = call_module
    head: nn.Module | None = None  # a probe's or a zero-shot classifier's, applied to the network's outputs
    text: TextEncoder | None = None  # the text side of a CLIP-like model
    probed: "Model | None" = None  # the model that a probe's head was put on
    mixed_precision: bool = True  # unless the user asked for a dtype
    _announced: set[str] = field(default_factory=set)  # shared with derived models, so each name is announced once

    kind: ClassVar[str] = "plain"  # for messages
    output_kind: ClassVar[OutputKind] = "scores"  # selects the heatmap methods, and how their results are drawn
    outputs_are_activations: ClassVar[bool] = False  # feature activations have no natural scale

    @property
    def network(self) -> Network:
        """The module in the form that `tracing` runs. Its parts are looked up anew, since a user may replace one."""
        return Network(self.module, self.call, self.structure, self.name, self.preprocess.shape, self.head)

    @property
    def blocks(self) -> list[nn.Module]:
        """The transformer blocks, in the order in which they run."""
        return self.network.blocks

    @property
    def num_prefix_tokens(self) -> int:
        """The number of class and register tokens."""
        return self.structure.num_prefix_tokens

    @property
    def pooling(self) -> Pooling:
        """How the head reads the last block: through the "class" token, the "mean" of the tokens, or "attention"."""
        return self.structure.pooling

    @property
    def limits(self) -> Mapping[Need, str]:
        """For each assumption about a ViT that this model does not meet, the reason. Each rules out some methods."""
        return self.structure.limits

    @property
    def device(self) -> torch.device:
        """The device that the weights are on."""
        return self.network.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the weights."""
        return self.network.dtype

    @property
    def precision(self) -> Precision:
        """The arithmetic in use, including any approximations in heatmaps, metrics and training."""
        return Precision(self.device, self.dtype, self.mixed_precision)

    def __repr__(self) -> str:
        outputs = f"{len(self.labels)} outputs" if self.labels else "no head"
        blocks = f"{len(self.blocks)} blocks, {self.pooling} pooling"
        return f"Model({self.name}: {self.structure.family.name}, {blocks}, {outputs}; {self.preprocess})"

    def __call__(self, pixels: Tensor, trace: Trace | None = None, all_tokens: bool = False) -> Tensor:
        return forward.from_pixels(self.network, pixels, trace, all_tokens)

    @torch.no_grad()
    def predict(self, pixels: Tensor, batch_size: int = 8) -> Tensor:
        """Return the outputs for preprocessed pixels, computed in batches and without gradients.

        Args:
            pixels: Preprocessed images, as (images, channels, height, width).
            batch_size: The number of images in each pass through the model.
        """
        return torch.cat([self(batch) for batch in pixels.split(batch_size)])

    def probabilities(self, outputs: Tensor) -> Tensor | None:
        """Return the probabilities for (images, outputs), or None if the outputs are not class scores.

        Args:
            outputs: What the model returned, as (images, outputs).
        """
        if self.labels is None or self.link == "none" or outputs.ndim != 2:
            return None
        if self.link == "identity":
            return outputs
        return outputs.softmax(-1) if self.link == "softmax" else outputs.sigmoid()

    def hidden_states(self, pixels: Tensor, layers: Sequence[int]) -> dict[int, Tensor]:
        """Return the output of each of these blocks, as (images, tokens, width). No later block is run.

        Args:
            pixels: Preprocessed images, as (images, channels, height, width).
            layers: The numbers of the blocks, counted from 0.
        """
        self.network.require("hidden states", "modules")
        return forward.hidden_states(self.network, pixels, layers)

    def read_out(
        self, tokens: Tensor, size: Sequence[int] | Tensor, trace: Trace | None = None, after: int = -1
    ) -> Tensor:
        """Return the outputs that the model would give if block `after` had returned `tokens`."""
        self.network.check_resumable(after % len(self.blocks))
        self.network.require("outputs from a block's tokens", "modules" if isinstance(size, Tensor) else "read-out")
        return forward.from_tokens(self.network, tokens, size, trace, after)

    def grid(self, size: Sequence[int]) -> Size:
        """Return the rows and columns of patches in an input of this size."""
        return self.structure.grid(size)

    def on_grid(self, scores: Tensor, size: Sequence[int]) -> Tensor:
        """Return the scores of any block's tokens, laid out as (images, rows, columns)."""
        return self.structure.on_grid(scores, size)

    def as_module(self) -> nn.Module:
        """Return a plain module from preprocessed pixels to the outputs, including any probe or edit."""
        return Plain(self.module, self.head, self.call)

    def derive(self, **changes: Any) -> Self:
        """Return a model of the same class in which the given fields differ. It shares this one's weights.

        Args:
            **changes: The new values, by the names of the fields, as in `name="mine"`.
        """
        return self.derived_from(self, **changes)

    @classmethod
    def derived_from(
        cls, model: "Model", *, module: nn.Module | None = None, change: str | None = None, **changes: Any
    ) -> Self:
        """Return a model of this class that shares the weights of `model`, which stays as it is.

        Args:
            model: The model to start from.
            module: A changed shallow copy of its network, from `tracing.twins`.
            change: A key for what the new model computes differently. Such a model is unsaved, and its provenance
                says that it is based on `model`.
            **changes: Any other fields that differ.
        """
        values = {entry.name: getattr(model, entry.name) for entry in fields(cls) if hasattr(model, entry.name)}
        if module is not None:
            if module is not model.module and not model.structure.copy_runs_own_blocks:
                raise InputError(
                    f"{model.name} reaches its blocks through a saved function or list, so a changed copy would still "
                    "run the original. Make its forward call its submodules by their attribute names."
                )
            values["module"] = detach_from(module, model.module)
        if change is not None:
            values |= {"provenance": Provenance(change=change, base=model.provenance), "probed": None}
        return cls(**values | changes)

    def fingerprint(self) -> str:
        """Return a key that changes with anything that changes the outputs. Saved work is reused under the same key.

        Hooks and a user's own code can change the outputs without changing the weights or any setting, so a model with
        either is run once instead.
        """
        weights = hash_modules(self.module, *([] if self.head is None else [self.head]))
        hooked = any(layer._forward_hooks or layer._forward_pre_hooks for layer in self.module.modules())
        behaviour = self._sample_outputs() if hooked or self.provenance.runs_own_code else layer_settings(self.module)
        settings = self.provenance.change, self.labels, self.link, self.preprocess, *self.call.key()
        precision = self.precision
        return digest(weights, *settings, behaviour, precision.product_dtype, precision.approximates_magnitudes)

    def snapshot(self, whole: bool = False) -> Provenance:
        """Return the provenance with what identifies the model as it is now, to store beside a result.

        Args:
            whole: Also cover all that follows the last block: the weights, any added head, and the labels. An audit
                depends on those, and features do not.
        """
        network = self.network
        sketch = Sketch.of(network.backbone, network.embedding, network.blocks, self.module if whole else None)
        response = Response.of(network, self.preprocess, whole)
        # A user's own code may draw random numbers, and its response then identifies nothing.
        is_random = self.provenance.runs_own_code and not response.repeats(Response.of(network, self.preprocess, whole))
        return replace(
            self.provenance,
            name=self.name,
            preprocess=self.preprocess,
            sketch=sketch,
            response=None if is_random else response,
            probe_labels=self.labels if self.probed else None,
            labels_key=digest(self.labels, self.link) if whole else None,
            head_key=head_key(self.head) if whole else None,
        )

    def note_saved_in(self, folder: str | os.PathLike[str]) -> None:
        """Record that `load(folder)` gives this model, so that results made for it can name it.

        This is the only change that a model ever undergoes, and it leaves the outputs and the fingerprint alone.
        """
        object.__setattr__(self, "provenance", self.provenance.stored_in(folder))

    def announce(self) -> None:
        """Print the model's device and preprocessing to stderr, unless that has been done before."""
        if self.name not in self._announced:
            self._announced.add(self.name)
            say(f"Model: {self.name} ({self.structure.family.name}) on {self.device}, {self.precision}")
            say(f"Preprocessing: {self.preprocess if self.output_kind == 'scores' else 'by its own processor'}")

    def _sample_outputs(self) -> Tensor:
        return self.predict(self.network.noise())


def inspect_module(
    module: nn.Module, preprocess: Preprocess, name: str, call: Call = call_module, text: TextEncoder | None = None
) -> Model:
    """Run the module to find its structure, and return it as a model without labels."""
    structure = find_structure(module, call, preprocess, name)
    return Model(
        module=module,
        structure=structure,
        preprocess=preprocess,
        name=name,
        num_outputs=structure.num_outputs,
        link="identity" if structure.ends_in_softmax else "softmax",
        call=call,
        text=text,
    )
