"""Quoting the commands that vitscope prints, so that they run as printed."""

import re
import shlex
import subprocess
import sys


def command_line(*words: object) -> str:
    """Join the words for this system's shell."""
    return " ".join(map(_for_windows if sys.platform == "win32" else shlex.quote, map(str, words)))


def _for_windows(word: str) -> str:
    """cmd.exe knows only double quotes, and PowerShell needs them around commas too."""
    if re.fullmatch(r"[\w.:/\\-]+", word):
        return word
    return '"' + subprocess.list2cmdline([f" {word}"])[2:]  # it quotes only a word with a space
