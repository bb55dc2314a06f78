"""Training speed against sparsify and SAELens, on DINOv2-S activations. Run it with .venv-peers/bin/python.

All three get the same batches of standardised tokens, fused Adam and the same learning rates. Ours runs as in
`features train`, with its auxiliary loss and its tracking of dead features. The other two run without either.
The first size is DINOv2-S's default, with a typical k. In bfloat16, the other two run under autocast.
"""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from statistics import median

import torch
from timing import crops, in_turns, options, ratio, real_or_random
from torch import Tensor

from vitscope.data.dataset import read_data
from vitscope.features.autoencoder import Autoencoder, geometric_median, standardise
from vitscope.features.autoencoder_trainer import AutoencoderTrainer
from vitscope.models.precision import lowered
from vitscope.sparse.activations import Activations
from vitscope.sparse.base_trainer import BATCH

os.environ["SPARSIFY_DISABLE_TRITON"] = "0" if torch.cuda.is_available() else "1"
SIZES = (1536, 96), (3072, 32)
Trainer = tuple[Callable[[Tensor, float], object], Callable[[Tensor], Tensor]]  # a step at a rate, and the model


def sparsify_trainer(tokens: Tensor, features: int, k: int) -> Trainer:
    from sparsify import SparseCoder, SparseCoderConfig

    coder = SparseCoder(tokens.shape[1], SparseCoderConfig(num_latents=features, k=k), device=tokens.device)
    coder.b_dec.data = geometric_median(tokens)
    optimiser = torch.optim.Adam(coder.parameters(), betas=(0.9, 0.99), fused=True)

    def step(batch: Tensor, rate: float) -> None:
        coder.set_decoder_norm_to_unit_norm()
        coder(batch).fvu.backward()
        coder.remove_gradient_parallel_to_decoder_directions()
        update(optimiser, rate)

    return step, lambda batch: coder(batch).sae_out


def saelens_trainer(tokens: Tensor, features: int, k: int) -> Trainer:
    from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
    from sae_lens.saes.sae import TrainStepInput

    coder = TopKTrainingSAE(TopKTrainingSAEConfig(d_in=tokens.shape[1], d_sae=features, k=k, device=str(tokens.device)))
    coder.b_dec.data = geometric_median(tokens)
    optimiser = torch.optim.Adam(coder.parameters(), betas=(0.9, 0.99), fused=True)

    def step(batch: Tensor, rate: float) -> None:
        coder.training_forward_pass(TrainStepInput(batch, {}, None, 0, False)).loss.backward()
        update(optimiser, rate)

    return step, coder


def update(optimiser: torch.optim.Optimizer, rate: float) -> None:
    optimiser.param_groups[0]["lr"] = rate
    optimiser.step()
    optimiser.zero_grad()


def race(train: Tensor, held_out: Tensor, features: int, k: int, steps: int, dtype: torch.dtype | None) -> None:
    torch.manual_seed(0)
    start = train[torch.randperm(len(train))[:4096]]
    our_trainer = AutoencoderTrainer(Autoencoder.initial(start, features, k, 0), steps)
    ours = our_trainer.coder

    def our_step(batch: Tensor, _: float) -> None:
        with lowered(dtype):
            our_trainer.step(batch)

    def in_precision(trainer: Trainer) -> Trainer:
        step, model = trainer
        return torch.autocast(train.device.type, torch.bfloat16, enabled=dtype is not None)(step), model

    trainers: dict[str, Trainer] = {
        "vitscope": (our_step, lambda batch: ours.decode(ours.codes(batch))),
        "sparsify": in_precision(sparsify_trainer(start, features, k)),
        "SAELens": in_precision(saelens_trainer(start, features, k)),
    }
    seconds: dict[str, list[float]] = {name: [] for name in trainers}
    for _ in range(steps):
        batch, rate = train[torch.randint(len(train), (BATCH,))], our_trainer.optimiser.param_groups[0]["lr"]
        jobs = {name: partial(step, batch, rate) for name, (step, _) in trainers.items()}
        for name, taken in in_turns(jobs, 1, warm_up=False).items():
            seconds[name] += taken
    for name, (_, model) in trainers.items():
        with torch.no_grad():
            error = sum((model(part) - part).square().sum() for part in held_out.split(BATCH))
        fvu = error / (held_out - held_out.mean(0)).square().sum()
        cells = f"{BATCH / median(seconds[name]):,.0f} | {ratio(seconds, name, 'vitscope')} | {fvu:.3f}"
        print(f"| {features}, {k} | {'bfloat16' if dtype else 'float32'} | {name} | {cells} |", flush=True)


def main() -> None:
    parser = options(__doc__, rounds=30)
    parser.add_argument("--photos", type=Path, help="by default, crops of the sample photos")
    args = parser.parse_args()
    if not find_spec("sparsify"):
        raise SystemExit("sparsify and SAELens are missing. Run: make peers")
    model = real_or_random("dinov2", args.device)
    with tempfile.TemporaryDirectory() as folder:
        source = Activations(model, read_data(args.photos or crops(Path(folder), 100), 100), [6])
        tokens = standardise(source.read(range(100))[6].unpack(model.device)).tokens
    held = torch.arange(len(tokens)) % 10 == 0
    print("| F, k | Precision | Trainer | Tokens a second | Time relative to vitscope | Held-out FVU |")
    print("|---|---|---|---|---|---|")
    for (features, k), dtype in product(SIZES, dict.fromkeys([None, model.precision.product_dtype])):
        race(tokens[~held].flatten(0, 1), tokens[held].flatten(0, 1), features, k, args.rounds, dtype)


if __name__ == "__main__":
    main()
