"""`gated-reslrp`, the default."""

from vitscope.attribution.base import Attribution, Request, min_max, times_input
from vitscope.attribution.gate import pooling_gradients, readable_blocks
from vitscope.attribution.lrp import ruled_pass
from vitscope.models.geometry import to_pixels
from vitscope.rules.mode import Rules
from vitscope.rules.recipe import RESLRP_GAMMA


def gated_reslrp(request: Request) -> Attribution:
    model, size = request.model, request.pixels.shape
    rules = Rules(model, RESLRP_GAMMA)
    run = ruled_pass(request, rules)
    by_head = pooling_gradients(rules, run.targets, size, readable_blocks(rules))
    gate = min_max(model.on_grid(by_head.relu().mean(2).sum(0), size))
    result = times_input(request, run, rules)
    return result._replace(relevance=result.relevance * to_pixels(gate, size, model.patch))
