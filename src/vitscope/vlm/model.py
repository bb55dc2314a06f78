"""`VisionLanguageModel`, and `Dialogue`: that model with one photo's prompt and answer fixed."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from vitscope.data.example import Input
from vitscope.data.preprocess import Preprocess
from vitscope.errors import InputError, check_counts, first_line
from vitscope.extras import require
from vitscope.models.hub import quiet_transformers, read_first, repositories_of
from vitscope.models.model import Model
from vitscope.models.processors import colours_of, from_processor
from vitscope.tracing.hooks import Hooks, evaluating
from vitscope.tracing.parts import Parts
from vitscope.tracing.structure import Structure
from vitscope.tracing.trace import Trace
from vitscope.tracing.twins import twin_of
from vitscope.vlm.canvas import Canvas, Processed, geometry
from vitscope.vlm.families import LANGUAGE_FAMILIES, LanguageFamily
from vitscope.vlm.question import MAX_TOKENS
from vitscope.vlm.words import as_plain_text, pieces


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class VisionLanguageModel(Model):
    """Made by `vitscope.load`. `blocks` are the vision tower's, and `preprocess` describes one tile."""

    module: Any
    processor: Any
    kind = "vision-language"
    output_kind = "answer"

    @classmethod
    def of(cls, module: Any, processor: Any, name: str) -> "VisionLanguageModel":
        if not hasattr(module, "lm_head"):
            raise InputError(f"{name} has no language head. Pass the ...ForConditionalGeneration module.")
        processor = processor or _find_processor(module)
        if not getattr(processor, "chat_template", None):
            raise InputError(f"The processor of {name} has no chat template. Use the instruction-tuned checkpoint.")
        structure = _registered_structure(module)
        preprocess = _one_tile(module, processor.image_processor, structure)
        return cls(
            module=module,
            processor=processor,
            structure=structure,
            preprocess=preprocess,
            name=name,
            num_outputs=0,
            link="none",
        )

    @property
    def record(self) -> LanguageFamily:
        return LANGUAGE_FAMILIES[self.module.config.model_type]

    def __repr__(self) -> str:
        blocks = f"{len(self.blocks)} vision and {len(self.network.language_blocks)} language blocks"
        return f"{type(self).__name__}({self.name}: {self.structure.family.name}, {blocks})"

    def __call__(self, pixels: Tensor, trace: Trace | None = None, all_tokens: bool = False) -> Tensor:
        raise InputError(
            f"{self.name} is a vision-language model, which only explain, evaluate and diagnose accept, with a "
            "--prompt. "
            "For anything else, pass its vision tower or another ViT."
        )

    def ask(
        self, seen: Input, prompt: str, answer: str | None = None, tiles: bool = True, max_tokens: int = MAX_TOKENS
    ) -> "Dialogue":
        """Ask the model about an image, and return the dialogue. With no `answer`, the model generates one greedily."""
        tokenizer = self.processor.tokenizer
        question = [{"type": "image"}, {"type": "text", "text": as_plain_text(prompt, "prompt", tokenizer)}]
        text = self.processor.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
        )
        photo = seen.photo or self.preprocess.restore(seen.pixels)
        options = self.record.options(self.processor.image_processor, tiles and seen.photo is not None)
        has_start = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
        try:
            encoded = self.processor(
                images=[photo], text=[text], return_tensors="pt", add_special_tokens=not has_start, **options
            )
        except ValueError as error:
            raise InputError(f"{self.name} cannot take this photo ({first_line(error)}). Crop it.") from error
        inputs = {name: value for name, value in encoded.items() if isinstance(value, Tensor)}
        canvas = self.record.layout(
            Processed(self.module.config, self.processor.image_processor, photo, options, inputs)
        )
        if seen.photo is None and seen.pixels.shape == canvas.pixels.shape:
            canvas = replace(canvas, pixels=seen.pixels)
        inputs = {name: value.to(self.device) for name, value in inputs.items() if name != "pixel_values"}
        if answer is None:
            ids = self._generate(inputs, canvas, max_tokens)
        else:
            ids = self._tokenise(text, as_plain_text(answer, "answer", tokenizer).strip())
        answer_ids = torch.tensor(ids, device=self.device)
        return Dialogue.derived_from(
            self,
            origin=self,
            photo=photo,
            prompt=prompt,
            canvas=canvas,
            inputs=_followed_by(inputs, answer_ids),
            prompt_ids=inputs["input_ids"][0].tolist(),
            answer_ids=answer_ids,
            labels=pieces(ids, tokenizer),
            num_outputs=len(ids),
            preprocess=geometry(self.preprocess, (canvas.pixels.shape[1], canvas.pixels.shape[2])),
            structure=replace(self.structure, patch=(canvas.cell, canvas.cell)),
        )

    def _sample_outputs(self) -> Tensor:
        dialogue = self.ask(
            Input(self.network.noise()[0].float().cpu(), None), "What is this?", "A photo.", tiles=False
        )
        return dialogue.predict(dialogue.pixels[None])

    def _generate(self, inputs: dict[str, Tensor], canvas: Canvas, max_tokens: int) -> list[int]:
        check_counts(max_tokens=max_tokens)
        module = self.module
        pixel_values = canvas.pack(canvas.pixels.to(self.device, self.dtype))
        # An image token in the answer would be taken for a part of the photo when the answer is read back.
        banned = [getattr(module.config, f"{kind}_token_id", None) for kind in ("image", "video")]
        with torch.no_grad(), evaluating(module), quiet_transformers():
            written = _greedy(module).generate(
                **inputs,
                pixel_values=pixel_values,
                max_new_tokens=max_tokens,
                do_sample=False,
                num_beams=1,
                suppress_tokens=[token for token in banned if token is not None],
                return_dict_in_generate=False,
            )
        ids: list[int] = written[0, inputs["input_ids"].shape[1] :].tolist()
        ends = module.generation_config.eos_token_id
        invisible = {*self.processor.tokenizer.all_special_ids, *(ends if isinstance(ends, list) else [ends])}
        while ids and (ids[-1] in invisible or not self.processor.tokenizer.decode(ids[-1:]).strip()):
            ids.pop()
        if not ids:
            raise InputError(f"{self.name} gave an empty answer. Change the prompt, or give your own --answer.")
        return ids

    def _tokenise(self, before: str, answer: str) -> list[int]:
        """Return the answer's tokens as the model would write them after `before`, including a leading space."""
        answer = answer if before[-1].isspace() else f" {answer}"
        encoded = self.processor.tokenizer([before, before + answer, answer], add_special_tokens=False)
        head, joined, alone = encoded["input_ids"]
        return list(joined[len(head) :] if joined[: len(head)] == head else alone)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Dialogue(VisionLanguageModel):
    """Call it on (N, 3, H, W) canvases to get the logit of each of the answer's tokens, as (N, tokens).

    Its patch is the cell of one image token, so that metrics hide whole tokens.

    Attributes:
        origin: The model that was asked.
        canvas: The photo as the processor tiled it.
        inputs: The network's inputs other than the pixels, for the prompt and the whole answer.
        labels: The text of each token of the answer.
        checkpoint: Whether to use gradient checkpointing. None decides by the memory that is free.
    """

    origin: VisionLanguageModel
    photo: Image.Image
    prompt: str
    canvas: Canvas
    inputs: dict[str, Tensor]
    prompt_ids: list[int]
    answer_ids: Tensor
    labels: list[str]
    checkpoint: bool | None = None

    @property
    def pixels(self) -> Tensor:
        return self.canvas.pixels

    @property
    def is_image(self) -> Tensor:
        """For each token that the language model reads, whether it is an image token."""
        return self.inputs["input_ids"][0] == self.module.config.image_token_id

    @property
    def answer(self) -> str:
        return "".join(self.labels).strip()

    def __call__(self, pixels: Tensor, trace: Trace | None = None, all_tokens: bool = False) -> Tensor:
        return torch.stack([self.of_answer(self.logits(canvas, trace)) for canvas in pixels])

    def logits(self, canvas: Tensor, trace: Trace | None = None) -> Tensor:
        """(answer tokens, vocabulary), from one pass over the prompt and the whole answer."""
        pixel_values = self.canvas.pack(canvas.to(self.device, self.dtype))
        with Hooks() as hooks, evaluating(self.module):
            if trace:
                trace.attach(hooks)
            with trace or nullcontext():
                result = self.module(
                    **self.inputs, pixel_values=pixel_values, use_cache=False, logits_to_keep=self.num_outputs
                )
        logits: Tensor = result.logits[0].float()
        return logits

    def of_answer(self, per_word: Tensor) -> Tensor:
        return per_word.gather(1, self.answer_ids[:, None])[:, 0]

    def on_grid(self, scores: Tensor, size: Sequence[int]) -> Tensor:
        """Lay out a score for each of the vision tower's tokens. The canvas must be one tile."""
        order = self.canvas.order
        return self.origin.on_grid(scores if order is None else scores[:, order], size)


def _registered_structure(module: Any) -> Structure:
    """The parts of the vision tower and of the language model, as registered for the family."""
    record = LANGUAGE_FAMILIES[module.config.model_type]
    paths = {layer: path for path, layer in module.named_modules()}
    tower = module.get_submodule(record.tower_at)
    embedding = next(layer for layer in tower.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d))
    blocks = tuple(paths[block] for block in record.tower.blocks_of(tower))
    parts = Parts(
        record.tower,
        backbone=record.tower_at,
        embedding=paths[embedding],
        blocks=blocks,
        attentions=tuple(f"{block}.{record.tower.attention}" for block in blocks),
        junctions=blocks,
        language_blocks=tuple(paths[block] for block in module.get_submodule(record.layers).children()),
    )
    return Structure(parts, patch=(embedding.stride[-2], embedding.stride[-1]))


def _one_tile(module: Any, image_processor: Any, structure: Structure) -> Preprocess:
    side = getattr(getattr(module.config, "vision_config", None), "image_size", 32 * structure.patch[0])
    square = Preprocess((side, side), (side, side), origin="the checkpoint's own")
    if structure.family.name != "llava":
        return colours_of(image_processor, square)
    stated = from_processor(image_processor, square)
    return replace(stated, fit="pad") if getattr(image_processor, "do_pad", False) else stated


def _followed_by(inputs: dict[str, Tensor], answer_ids: Tensor) -> dict[str, Tensor]:
    """The prompt's inputs, extended by the answer. Its last token is predicted and never read, so it is left out."""
    fed = answer_ids[None, :-1]
    tails = {"input_ids": fed, "attention_mask": torch.ones_like(fed)}
    return {
        name: torch.cat([value, tails.get(name, torch.zeros_like(fed)).to(value)], dim=1)
        if name in tails or name.endswith("token_type_ids")
        else value
        for name, value in inputs.items()
    }


def _greedy(module: Any) -> Any:
    """Return a shallow copy without the checkpoint's penalties, bans and sampling, so that it generates the argmax."""
    from transformers import GenerationConfig

    tokens = {
        name: getattr(module.generation_config, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")
    }
    twin = twin_of(module)
    twin.generation_config = GenerationConfig(**tokens)
    return twin


def _read_processor(name: str, **options: Any) -> Any:
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(name, **options)
    processor.image_processor, processor.tokenizer  # noqa: B018
    return processor


def _find_processor(module: Any) -> Any:
    if module.config.model_type == "smolvlm":
        require("num2words", "smolvlm2", "SmolVLM2's processor")
    try:
        return read_first(repositories_of(module), _read_processor)
    except (OSError, ValueError, TypeError, AttributeError, ImportError) as error:
        raise InputError(
            f"Cannot find the model's processor ({first_line(error)}). "
            "Save it in the model's folder, or pass processor= to vitscope.load."
        ) from error
