"""The default heatmap and the contrastive one against a forward pass of ViT-B/16, for one class and for five."""

from functools import partial

from timing import in_turns, options, print_times, ratio, real_or_random

import vitscope
from vitscope.attribution.registry import CONTRASTIVE, DEFAULT
from vitscope.data.images import SAMPLE, read_image

TARGETS = [285, 281, 282, 287, 207]
ABSENT = 555  # a fire engine. Its contrastive heatmap is mostly negative, which costs a second backward pass.


def main() -> None:
    parser = options(__doc__, rounds=7)
    parser.add_argument("--dtype", help="float32 turns the approximations off")
    args = parser.parse_args()
    model = real_or_random("vit", args.device, args.dtype)
    pixels = model.preprocess(read_image(SAMPLE))
    explain = partial(vitscope.explain, model, pixels, check=False, progress=False)
    jobs = {
        "A forward pass": lambda: model.predict(pixels[None]).cpu(),
        CONTRASTIVE: partial(explain, TARGETS[0], CONTRASTIVE),
        DEFAULT: partial(explain, TARGETS[0]),
        "An absent class": partial(explain, ABSENT),
        "With the check": partial(explain, TARGETS[0], check=True),
        "Five targets": partial(explain, TARGETS),
    }
    seconds = in_turns(jobs, args.rounds)
    print_times(seconds)
    for name in list(jobs)[1:]:
        print(f"{name}, in forward passes: {ratio(seconds, name, 'A forward pass')}")


if __name__ == "__main__":
    main()
