"""A click on a class in the workbench, against the library call on ViT-B/16; and memory over many requests."""

import itertools
import json
import tempfile
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from timing import crops, in_turns, options, print_times, ratio, real_or_random

import vitscope
from vitscope.app.serving import Server
from vitscope.data.images import SAMPLE


def ask(server: Server, kind: str, **question: object) -> Any:
    address = f"http://127.0.0.1:{server.port}/api/{kind}?slot=benchmark&token={server.token}"
    request = urllib.request.Request(address, json.dumps(question).encode(), {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.loads(response.read().splitlines()[-1])["result"]


def image_keys(server: Server) -> list[str]:
    pages = range(1, ask(server, "images")["pages"] + 1)
    return [card["image"] for page in pages for card in ask(server, "images", page=page)["images"]]


def memory(device: str, work: Path, requests: int) -> Iterator[str]:
    """DINOv2-S at a small input, since a leak does not depend on the model's size. No two requests are the same."""
    model = real_or_random("dinov2", device, side=56)
    probe = vitscope.fit_probe(model, crops(work / "photos", 100), progress=False).model
    with vitscope.serve(probe, work / "photos", work, port=0, progress=False) as server:
        keys = image_keys(server)
        for number in range(requests):
            kind, more = [("classes", {}), ("heatmap", {}), ("occlusion", {"top": 3})][number % 3]
            ask(server, kind, image=keys[number // 3 % len(keys)], **more)
            if (number + 1) % (requests // 6) == 0:
                yield f"{psutil.Process().memory_info().rss / 1e6:.0f} MB after {number + 1}"


def main() -> None:
    parser = options(__doc__, rounds=9)
    parser.add_argument("--requests", type=int, default=300)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(f"Memory: {', '.join(memory(args.device, Path(folder), args.requests))} requests")
        model, classes = real_or_random("vit", args.device), itertools.count()  # a new class each time: none is cached
        with vitscope.serve(model, SAMPLE, folder, port=0, progress=False) as server:
            (image,) = image_keys(server)
            jobs = {
                "A click": lambda: ask(server, "heatmap", image=image, target=str(next(classes))),
                "The library call": lambda: vitscope.explain(model, SAMPLE, next(classes), check=False),
            }
            seconds = in_turns(jobs, args.rounds)
    print_times(seconds)
    print(f"A click over the library call: {ratio(seconds, 'A click', 'The library call')}")


if __name__ == "__main__":
    main()
