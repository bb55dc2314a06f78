"""One layer of a cross-layer transcoder. With x_i the input of block i's MLP and y_j the output of block j's,

z_i = φ(E_i·x_i + b_i)        ŷ_j = Σ_{i ≤ j} z_i·W_{i→j} + c_j
"""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from vitscope.errors import InputError, check_choice
from vitscope.sparse import topk as sparse
from vitscope.sparse.topk import Codes

ACTIVATIONS = ("relu-topk", "abs-topk", "jumprelu")
KINDS = ("class", "patches")  # of token; registers count as patches


def check_activation(name: str) -> None:
    check_choice("activation", name, ACTIVATIONS)


class Layer(nn.Module):
    """Block j's encoder, and the decoders into it: W_{i→j} for the last `len(decoders)` layers i, its own last.

    thresholds:     JumpReLU's. It has no fixed k; its `k` is the mean that training aimed for.
    gain:           the factor with which the block adds each channel of its MLP's output to the stream.
    usual_codes:    the mean z, and `usual_outputs` the mean y, of each of KINDS on the training images.
    """

    gain: Tensor
    usual_codes: Tensor
    usual_outputs: Tensor
    offsets: Tensor | None = None  # what a control adds to ŷ for each of KINDS

    def __init__(self, index: int, tensors: Mapping[str, Tensor], k: int, activation: str) -> None:
        super().__init__()
        check_activation(activation)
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
        return range(self.index + 1 - len(self.decoders), self.index + 1)

    @property
    def decoder(self) -> Tensor:
        """From its own features."""
        rows: Tensor = self.decoders[-1]
        return rows

    def encode(self, x: Tensor) -> Tensor:
        """Every feature's activation, as (..., features).

        x: the MLP's input, as (..., width).
        """
        return self.codes(x).dense().view(*x.shape[:-1], -1).to(x.device)

    def codes(self, x: Tensor, bandwidth: float = 0.0) -> Codes:
        """The active features, for all tokens in a row.

        x:          the MLP's input, as (..., width).
        bandwidth:  within this much of a JumpReLU threshold, the step has the gradient of a ramp.
        """
        if x.shape[-1] != self.width:
            raise InputError(f"This transcoder reads tokens of width {self.width}, not {x.shape[-1]}. Use its model.")
        rows = x.reshape(-1, self.width).to(self.encoder)
        if self.thresholds is None:
            return sparse.encode(rows, self.encoder, self.bias, self.k, signed=self.activation == "abs-topk")
        start = self.thresholds - bandwidth / 2
        above, active = sparse.encode(rows, self.encoder, self.bias - start, None)
        step = (above > bandwidth / 2).to(above)
        if bandwidth:
            ramp = (above / bandwidth).clamp_max(1)
            step = step + ramp - ramp.detach()
        return Codes((above + active.pick(start)) * step, active)

    def parts(self, codes: Mapping[int, Codes] | Sequence[Codes]) -> list[Tensor]:
        """z_i·W_{i→j} for each source i.

        codes: those of each layer, by block.
        """
        return [sparse.decode(codes[i], rows) for i, rows in zip(self.sources, self.decoders, strict=True)]

    def decode(self, codes: Mapping[int, Codes] | Sequence[Codes]) -> Tensor:
        """ŷ, as (tokens, width).

        codes: those of each layer, by block.
        """
        return sum(self.parts(codes), self.decoder_bias)
