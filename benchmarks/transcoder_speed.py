"""A TopK training step of a transcoder against a plain dense implementation, at DINOv2-S's size, with peak memory.

Both have the same weights, batch and fused Adam. The dense one scatters its codes into full rows and uses matrix
products. Each runs in a process of its own, so that its peak is its own, and they take turns step by step.
"""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from statistics import median

import torch
import torch.nn.functional as F
from timing import options
from torch import Tensor

from vitscope.transcoders.config import TranscoderTrainingConfig
from vitscope.transcoders.transcoder_trainer import BATCH, TranscoderTrainer

DEPTH, WIDTH = 12, 384


def dense_step(trainer: TranscoderTrainer) -> Callable[[Tensor], None]:
    def step(pairs: Tensor) -> None:
        inputs, targets = trainer.normalisation(pairs)
        codes, loss = [], pairs.new_zeros(())
        for layer, x, y in zip(trainer.layers, inputs, targets, strict=True):
            scores = F.linear(x, layer.encoder, layer.bias)
            values, indices = scores.topk(layer.k, sorted=False)
            codes.append(torch.zeros_like(scores).scatter(1, indices, values.relu()))
            prediction = sum(z @ rows for z, rows in zip(codes, layer.decoders, strict=True)) + layer.decoder_bias
            loss = loss + (prediction - y).square().sum() / 2
        loss.backward()
        trainer.optimiser.step()
        trainer.optimiser.zero_grad()

    return step


def serve(name: str, args: argparse.Namespace, pipe: Connection) -> None:
    pairs = torch.randn(DEPTH, BATCH, 2 * WIDTH, generator=torch.Generator().manual_seed(0)).to(args.device)
    trainer = TranscoderTrainer(pairs, TranscoderTrainingConfig(features=args.features, k=args.k, steps=500))
    step = dense_step(trainer) if name == "dense" else trainer.step
    while pipe.recv():
        started = time.perf_counter()
        step(pairs)
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if pairs.is_cuda:
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        pipe.send((time.perf_counter() - started, peak))


def main() -> None:
    parser = options(__doc__, rounds=4)
    parser.add_argument("--features", type=int, default=3072)
    parser.add_argument("--k", type=int, default=128)
    args, context = parser.parse_args(), multiprocessing.get_context("spawn")
    pipes = {name: context.Pipe() for name in ("vitscope", "dense")}
    for name, (_, theirs) in pipes.items():
        context.Process(target=serve, args=(name, args, theirs), daemon=True).start()
    results: dict[str, list[tuple[float, int]]] = {name: [] for name in pipes}
    for _ in range(args.rounds + 1):
        for name, (ours, _) in pipes.items():
            ours.send(True)
            results[name].append(ours.recv())
    # The first step warms up.
    seconds = {name: median(taken for taken, _ in steps[1:]) for name, steps in results.items()}
    print("| Step | Seconds | Time relative to vitscope | Peak memory, GB |\n|---|---|---|---|")
    for name, (ours, _) in pipes.items():
        ours.send(False)
        ratio, peak = seconds[name] / seconds["vitscope"], results[name][-1][1] / 1e9
        print(f"| {name} | {seconds[name]:.3g} | {ratio:.2f} | {peak:.2f} |")


if __name__ == "__main__":
    main()
