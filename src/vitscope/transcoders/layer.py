"""One layer of a cross-layer transcoder. With x_i the input of block i's MLP and y_j the output of block j's,

z_i = φ(E_i·x_i + b_i)        ŷ_j = Σ_{i ≤ j} z_i·W_{i→j} + c_j
"""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from vitscope.errors import InputError, check_choice
from vitscope.sparse import topk
from vitscope.sparse.topk import Codes
from vitscope.transcoders.config import ACTIVATIONS

KINDS = ("class", "patches")  # the two kinds of token; register tokens count as patches


class Layer(nn.Module):
    """The transcoder layer of one block: the encoder of its MLP's input, and the decoders into its MLP's output.

    Attributes:
        index: The number of the block.
        encoder: (features, width).
        bias: (features,).
        decoders: A (features, width) matrix W_{i→j} for each source block i. The block's own is the last.
        decoder_bias: (width,).
        k: The number of active features on each token. For JumpReLU, it is the mean that training aimed for.
        thresholds: (features,) for JumpReLU, and otherwise None.
        gain: (width,): the factor on the MLP's output when the block adds it to the residual stream.
        usual_codes: (2, features): the mean activations on training images, for the class token and for the patches.
        usual_outputs: (2, width): the MLP's mean output, for the same two kinds of token.
    """

    gain: Tensor
    usual_codes: Tensor
    usual_outputs: Tensor
    offsets: Tensor | None = None  # (2, width): what the diagonal control adds to ŷ, for each kind of token

    def __init__(self, index: int, tensors: Mapping[str, Tensor], k: int, activation: str) -> None:
        super().__init__()
        check_choice("activation", activation, ACTIVATIONS)
        self.index, self.k, self.activation = index, k, activation
        self.features, self.width = tensors["encoder"].shape

        def weight(name: str) -> nn.Parameter:
            return nn.Parameter(tensors[name].detach().float().contiguous(), requires_grad=False)

        self.encoder, self.bias, self.decoder_bias = weight("encoder"), weight("bias"), weight("decoder_bias")
        count = sum(name.startswith("decoders.") for name in tensors)
        self.decoders = nn.ParameterList(weight(f"decoders.{place}") for place in range(count))
        self.thresholds = weight("thresholds") if activation == "jumprelu" else None
        for name, shape in (("gain", ()), ("usual_codes", (2, self.features)), ("usual_outputs", (2, self.width))):
            self.register_buffer(name, tensors.get(name, self.encoder.new_zeros(shape or self.width)))

    def extra_repr(self) -> str:
        return f"width={self.width}, features={self.features}, k={self.k}, activation={self.activation}"

    @property
    def sources(self) -> range:
        """The blocks whose features predict this block's MLP, in the order of `decoders`."""
        return range(self.index + 1 - len(self.decoders), self.index + 1)

    @property
    def decoder(self) -> Tensor:
        """(features, width): the decoder from this block's own features."""
        rows: Tensor = self.decoders[-1]
        return rows

    def encode(self, x: Tensor) -> Tensor:
        """Return every feature's activation, as (..., features).

        Args:
            x: The MLP's input, as (..., width).
        """
        return self.codes(x).dense().view(*x.shape[:-1], -1).to(x.device)

    def codes(self, x: Tensor, bandwidth: float = 0.0) -> Codes:
        """Return the active features and their values, both as (tokens, k), with the leading axes flattened.

        Args:
            x: The MLP's input, as (..., width).
            bandwidth: For training JumpReLU: the width of the ramp whose gradient the step at each threshold gets.
        """
        if x.shape[-1] != self.width:
            raise InputError(
                f"This transcoder reads tokens of width {self.width}, not {x.shape[-1]}. "
                "Use the model that it was trained on."
            )
        rows = x.reshape(-1, self.width).to(self.encoder)
        if self.thresholds is None:
            return topk.encode(rows, self.encoder, self.bias, self.k, signed=self.activation == "abs-topk")
        start = self.thresholds - bandwidth / 2
        above, active = topk.encode(rows, self.encoder, self.bias - start, None)
        step = (above > bandwidth / 2).to(above)
        if bandwidth:
            ramp = (above / bandwidth).clamp_max(1)
            step = step + ramp - ramp.detach()
        return Codes((above + active.pick(start)) * step, active)

    def parts(self, codes: Mapping[int, Codes] | Sequence[Codes | Tensor]) -> list[Tensor]:
        """Return z_i·W_{i→j} for each source block i, as (tokens, width).

        Args:
            codes: The result of `codes`, or of `encode` with flat tokens, in each block.
        """
        return [topk.decode(codes[i], rows) for i, rows in zip(self.sources, self.decoders, strict=True)]

    def decode(self, codes: Mapping[int, Codes] | Sequence[Codes | Tensor]) -> Tensor:
        """Return ŷ, the prediction of the MLP's output, as (tokens, width).

        Args:
            codes: The result of `codes`, or of `encode` with flat tokens, in each block.
        """
        return sum(self.parts(codes), self.decoder_bias)
