"""Writing a compact model as an ONNX file."""

from vitscope.compact.conventions import GRAPH_VERSION, PREPROCESSING
from vitscope.compact.float_graphs import FloatGraph, TunedFloatGraph
from vitscope.compact.integer_graphs import AdaptiveGraph, MixedGraph, SignedGraph, UnsignedGraph
from vitscope.compact.stored import Compact
from vitscope.data.images import UPRIGHT_ON_WHITE
from vitscope.data.levels import NOT_IN_EXPORTS
from vitscope.errors import InputError

# The keys are the `arithmetic` in the file's metadata. The two float32 graphs are only baselines for timing.
GRAPHS: dict[str, type[FloatGraph]] = {
    "u8s8": MixedGraph,
    "u8": UnsignedGraph,
    "s8": SignedGraph,
    "adaptive": AdaptiveGraph,
    "float32": FloatGraph,
    "float32-tuned": TunedFloatGraph,
}


def export(compact: Compact, arithmetic: str | None = None) -> bytes:
    """Return the ONNX file's bytes. The default arithmetic is the fastest that is exact on every processor."""
    network = compact.network
    if not network.explains:
        raise InputError(
            "The baseline has no evidence and no INT8 scales, so it cannot be exported. Train with --condition raso."
        )
    arithmetic = arithmetic or ("u8s8" if network.narrow else "u8")
    graph = GRAPHS[arithmetic]()
    graph.write(network)
    metadata = {
        "format_version": GRAPH_VERSION,
        "labels": compact.classes.labels,
        "preprocessing": PREPROCESSING,
        "photos": UPRIGHT_ON_WHITE,
        "scale": NOT_IN_EXPORTS,
        "stretched": compact.stretched,
        "arithmetic": arithmetic,
        "key": compact.key,
        "notice": "A research tool, not a medical device.",
    }
    return graph.serialised(network.outputs, metadata)
