"""One image through a compact model in each form, on one thread and on two."""

import torch
from timing import options

from vitscope.compact.conventions import resized
from vitscope.compact.export import export
from vitscope.compact.network import Conditioning, ZachViT
from vitscope.compact.recipe import DEFAULT
from vitscope.compact.splits import Classes
from vitscope.compact.stored import Compact, load_compact
from vitscope.compact.timing import milliseconds
from vitscope.data.images import SAMPLE, read_image


def main() -> None:
    parser = options(__doc__, rounds=60)
    parser.add_argument("model", nargs="?", help="a folder from 'vitscope compact train'; by default random weights")
    args, image = parser.parse_args(), resized(read_image(SAMPLE))[None]
    if args.model:
        compact = load_compact(args.model)
    else:
        assert DEFAULT.conditioning
        network = ZachViT(1, dropout=0, conditioning=Conditioning(*DEFAULT.conditioning), narrow=True)
        network(torch.from_numpy(image) / 255)  # it sets the activations' ranges
        compact = Compact(network.eval(), Classes.named(["no", "yes"]))
    graphs = {"default": export(compact)} | {f"onnx_{form}": export(compact, form) for form in ("u8", "s8")}
    print("| Threads | Form | ms | Time, over the default |\n|---|---|---|---|")
    for threads in (1, 2):
        torch.set_num_threads(threads)
        times = milliseconds(compact, graphs, image, args.rounds)
        for name, taken in times.items():
            print(f"| {threads} | {name} | {taken:.2f} | {taken / times['default']:.2f} |")


if __name__ == "__main__":
    main()
