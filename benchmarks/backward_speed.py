"""LRP's backward pass through ViT-B/16, against that of a plain gradient whose products have the same precision."""

from functools import partial

from timing import Seconds, in_turns, options, print_times, ratio, real_or_random

import vitscope
from vitscope.attribution.base import Pass, Request
from vitscope.attribution.contrastive import RECIPE
from vitscope.data.images import SAMPLE, read_image
from vitscope.models import precision
from vitscope.rules.mode import Rules
from vitscope.targets.resolving import Target, Targets
from vitscope.tracing.trace import Trace

PLAIN = "A plain gradient"
RECIPES = {"LXT's rules": vitscope.LRP(attention="cp", residual_gamma=0, attention_gamma=0), "The default's": RECIPE}


def main() -> None:
    parser = options(__doc__, rounds=7)
    parser.add_argument("--dtype", help="float32 turns the approximations off")
    args = parser.parse_args()
    model = real_or_random("vit", args.device, args.dtype)
    precision.LEAST_ON_A_GPU = 0  # LRP lowers the products of its backward pass at any size
    model.module.requires_grad_(False)
    request = Request(model, model.preprocess(read_image(SAMPLE))[None], Targets([Target(285)]))
    seconds: Seconds = {name: [] for name in (PLAIN, *RECIPES)}
    for _ in range(args.rounds + 1):
        passes = {name: Pass(request, Rules(model, recipe)) for name, recipe in RECIPES.items()}
        with precision.lowered(model.precision.product_dtype):
            passes[PLAIN] = Pass(request, Trace(model.network))
        jobs = {name: partial(run.gradients, [run.pixels]) for name, run in passes.items()}
        for name, taken in in_turns(jobs, 1, warm_up=False).items():
            seconds[name] += taken
    seconds = {name: taken[1:] for name, taken in seconds.items()}
    print_times(seconds)
    for name in RECIPES:
        print(f"{name} over a plain gradient: {ratio(seconds, name, PLAIN)}")


if __name__ == "__main__":
    main()
