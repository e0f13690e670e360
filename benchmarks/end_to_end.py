"""Each story's model in training: with DataLoader, with DaliLoader, and with batches in memory."""

from __future__ import annotations

import re
import subprocess
import sys
from pathlib import Path

_EXAMPLES = Path(__file__).parent.parent / "examples"
STORIES = ("scans", "features", "genomics", "reber", "videos")


def rates(story: str, *options: str) -> list[float]:
    """Rows a second with the best DataLoader, with DaliLoader, and from memory."""
    command = [sys.executable, _EXAMPLES / f"{story}.py", *options]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    found = re.findall(r"([\d,]+) rows/s", printed.partition("With the model")[2])
    *theirs, ours, in_memory = (float(rate.replace(",", "")) for rate in found)
    return [max(theirs), ours, in_memory]


if __name__ == "__main__":
    print("| Example | DataLoader | DaliLoader | In memory | Gain | Share of in memory |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in STORIES:
        theirs, ours, in_memory = rates(name, *sys.argv[1:])
        figures = " | ".join(f"{float(f'{rate:.3g}'):,.0f}" for rate in (theirs, ours, in_memory))
        print(f"| {name} | {figures} | {ours / theirs:.2f} | {ours / in_memory:.0%} |", flush=True)
