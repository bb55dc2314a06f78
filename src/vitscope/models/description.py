"""A description in words of what loading found out about a model."""

from vitscope.models.model import Model

_TASKS = {
    "classes": "{count} scores",
    "segmentation": "a map of {count} classes",
    "depth": "one map",
    "detection": "detections of {count} classes",
    "tokens": "tokens",
}
_POOLINGS = {"class": "its class token", "mean": "all tokens", "attention": "the tokens through an attention pooler"}


def describe(model: Model) -> list[str]:
    """Return a few sentences about the model's blocks, input, tokens and limits."""
    if model.output_kind != "scores":
        return [repr(model)]
    structure, channels = model.structure, model.preprocess.channels
    source = (
        f"of the known family {structure.family.name}"
        if structure.parts.has_record
        else "with its parts found by running it"
    )
    blocks, attentions = structure.parts.blocks, structure.parts.attentions
    outputs = "an embedding" if structure.headless else _TASKS[structure.task].format(count=model.num_outputs)
    lines = [
        f"{model.name}, {source}: {len(blocks)} blocks, from {blocks[0]} to {blocks[-1]}.",
        f"Attention: {attentions[0]} and so on. It returns {outputs}.",
        f"Input: {channels} channel{'s' * (channels > 1)}; {model.preprocess}.",
    ]
    if not structure.why_not("grid"):
        rows, columns = model.grid(model.preprocess.size)
        lines.append(
            f"Tokens: {rows}×{columns} patches of {structure.patch[0]}×{structure.patch[1]} pixels, starting at token "
            f"{structure.num_prefix_tokens}. The head reads {_POOLINGS[structure.pooling]}."
        )
    return [*lines, *(f"Limit: {reason}." for reason in dict.fromkeys(structure.limits.values()))]
