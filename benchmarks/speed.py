"""Measure every speed figure on this machine. Each part is a script of its own, with more options in its --help.

A model that cannot be downloaded gets random weights.
A part that compares with another library says how to install it.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch

from vitscope.models.precision import has_native_bfloat16

HERE = Path(__file__).parent
PARTS = [
    "start",
    "lxt",
    "backward",
    "target",
    "answer",
    "batch",
    "folder",
    "evaluate",
    "feature",
    "transcoder",
    "circuit",
    "compact",
    "serve",
]
PEERS = HERE.parent / ".venv-peers/bin/python"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", help="by default each part has its own number")
    parser.add_argument("--lxt-python", help="the interpreter that has LXT; see lxt_speed.py")
    args = parser.parse_args()
    device = torch.device(args.device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.cpu.get_capabilities()["cpu_name"]
    bfloat16 = "native" if has_native_bfloat16(device) else "no native"
    print(f"{name}, {torch.get_num_threads()} threads, {bfloat16} bfloat16, torch {torch.__version__}")
    failed = []
    for part in args.only:
        print(f"\n## {part}", flush=True)
        python = PEERS if part == "feature" and PEERS.exists() else sys.executable
        command = [python, HERE / f"{part}_speed.py", "--device", args.device]
        command += ["--rounds", args.rounds] if args.rounds else []
        command += ["--lxt-python", args.lxt_python] if part == "lxt" and args.lxt_python else []
        if subprocess.run(command).returncode:
            failed.append(part)
    if failed:
        sys.exit(f"\nNot measured: {', '.join(failed)}")


if __name__ == "__main__":
    main()
