"""RASO: add an auxiliary gradient g_a to a primary gradient g_c, at the same norm and never opposing g_c.

u = g_a·‖g_c‖/(‖g_a‖ + ε)        if ⟨u, g_c⟩ < 0:  u ← u − g_c·⟨u, g_c⟩/‖g_c‖²        step on g_c + λ·u
"""

import torch
from torch import Tensor

WEIGHT = 0.3  # λ; the paper's value is not known to us
EPSILON = 1e-30


class RASO:
    """Wraps any optimiser. Call `step(primary, auxiliary)` with two losses, in place of `backward` and `step`.

    RASO scales the auxiliary gradient to the norm of the primary one, removes any component that opposes the primary
    one, and adds the rest with the weight λ.

    Args:
        optimiser: The optimiser that takes the step.
        weight: λ, the size of the auxiliary gradient relative to the primary one.

    Example:
        ```python
        import torch
        from vitscope.compact.raso import RASO

        w = torch.nn.Parameter(torch.ones(3))
        raso = RASO(torch.optim.Adam([w]), weight=0.3)
        raso.step(w.square().sum(), (w - 2).abs().sum())
        ```
    """

    def __init__(self, optimiser: torch.optim.Optimizer, weight: float = WEIGHT) -> None:
        self.optimiser, self.weight = optimiser, weight

    def step(self, primary: Tensor, auxiliary: Tensor) -> bool:
        """Take one optimiser step on both losses. A parameter that neither loss depends on is left unchanged.

        Args:
            primary: The main loss. The combined gradient never opposes its gradient.
            auxiliary: The second loss. Its scale does not matter.

        Returns:
            Whether the two gradients conflicted, which means that their dot product was negative.
        """
        weights = [p for group in self.optimiser.param_groups for p in group["params"] if p.requires_grad]
        both = _gradients(primary, weights, retain_graph=True), _gradients(auxiliary, weights, retain_graph=False)
        g, u = (_flat(weights, gradients) for gradients in both)
        u = u * (g.norm() / (u.norm() + EPSILON))
        overlap = u @ g
        total = g + self.weight * (u - g * (overlap.clamp_max(0) / (g @ g + EPSILON)))
        for p, combined, *reached in zip(weights, total.split([p.numel() for p in weights]), *both, strict=True):
            p.grad = None if all(gradient is None for gradient in reached) else combined.view_as(p).to(p.dtype)
        self.optimiser.step()
        return bool(overlap < 0)


def _gradients(loss: Tensor, weights: list[Tensor], retain_graph: bool) -> tuple[Tensor | None, ...]:
    if not loss.requires_grad:
        return (None,) * len(weights)
    return torch.autograd.grad(loss, weights, retain_graph=retain_graph, allow_unused=True)


def _flat(weights: list[Tensor], gradients: tuple[Tensor | None, ...]) -> Tensor:
    parts = (torch.zeros_like(p) if grad is None else grad for p, grad in zip(weights, gradients, strict=True))
    flat = torch.cat([part.flatten() for part in parts])
    return flat.float() if flat.is_mps else flat.double()
