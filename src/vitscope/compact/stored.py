"""`Compact`: a trained network with its classes, and its folder."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save

from vitscope.compact.contract import PREPROCESSING, unit
from vitscope.compact.network import Conditioning, ZachViT
from vitscope.compact.splits import Classes
from vitscope.data.files import check_version, read_json, read_tensors, remove_other_tensors, write_json, write_tensors
from vitscope.data.journal import digest
from vitscope.errors import InputError

FORMAT_VERSION = 1
CONFIG = "compact.json"


@dataclass(eq=False)
class Compact:
    """`details` holds how it was trained, its learning curves and its test scores."""

    network: ZachViT = field(repr=False)
    classes: Classes
    details: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def key(self) -> str:
        return digest(self.network.conditioning, *self.network.state_dict().values())

    @torch.no_grad()
    def __call__(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The logits of (N, 3, 224, 224) uint8, and the evidence if the network has any."""
        pixels = torch.from_numpy(unit(images)).to(next(self.network.parameters()).device)
        if not self.network.explains:
            return self.network(pixels).cpu().numpy(), None
        evidence = self.network.evidence(pixels).cpu()
        return evidence.sum((2, 3)).numpy(), evidence.numpy()

    def save(self, folder: Path) -> None:
        network = self.network
        name = write_tensors(folder, "compact", save({k: v.cpu() for k, v in network.state_dict().items()}))
        own = {"outputs": network.outputs, "explains": network.explains, "conditioning": network.conditioning}
        index = {"format_version": FORMAT_VERSION, "file": name, "network": own, "preprocessing": PREPROCESSING}
        write_json(folder / CONFIG, index | {"classes": asdict(self.classes), "details": self.details})
        remove_other_tensors(folder, "compact", name)

    @classmethod
    def read(cls, folder: Path) -> "Compact":
        if not (folder / CONFIG).is_file():
            raise InputError(
                f"{folder} holds no {CONFIG}. Give a folder from 'vitscope compact train' that has finished."
            )
        index = read_json(folder / CONFIG)
        check_version(index, FORMAT_VERSION, folder / CONFIG)
        try:
            own = index["network"]
            conditioning = own["conditioning"] and Conditioning(*own["conditioning"])
            network = ZachViT(own["outputs"], own["explains"], conditioning=conditioning)
            network.load_state_dict(load(read_tensors(folder, index["file"], "train it again")))
            return cls(network.eval(), Classes(**index["classes"]), index["details"])
        except (KeyError, TypeError, RuntimeError) as error:
            raise InputError(f"{folder / CONFIG} is incomplete or altered. Restore it, or train again.") from error
