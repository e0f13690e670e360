"""Teach an RNN the Reber grammar from a small CSV file that lives on the device."""

from __future__ import annotations

import argparse
import random
from pathlib import Path
from typing import Any

import torch
from common import race, run, train, worker_choices
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

from dali_adapt import DaliLoader, TableSource
from dali_adapt import transforms as T

# From each state, the letters that may come and where they lead. State 5 is the end.
GRAMMAR = [{"T": 1, "P": 2}, {"S": 1, "X": 3}, {"T": 2, "V": 4}, {"X": 2, "S": 5}, {"P": 3, "V": 5}]


def write_strings(path: Path, rows: int) -> None:
    """Every other string has its letters shuffled until the grammar no longer takes it."""
    draw, lines = random.Random(0), ["string,valid"]
    for row in range(rows):
        letters, state = [], 0
        while state != 5:
            letters.append(draw.choice(list(GRAMMAR[state])))
            state = GRAMMAR[state][letters[-1]]
        while row % 2 and is_valid(letters):
            draw.shuffle(letters)
        lines.append(f"B{''.join(letters)}E,{not row % 2}")
    path.write_text("\n".join(lines))


def is_valid(letters: list[str]) -> bool:
    state: int | None = 0
    for letter in letters:
        state = None if state in (None, 5) else GRAMMAR[state].get(letter)
    return state == 5


class Judge(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.read, self.judge = nn.Embedding(128, 8), nn.GRU(8, 16), nn.Linear(16, 1)

    def forward(self, codes: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        packed = pack_padded_sequence(self.embed(codes), lengths, True, enforce_sorted=False)
        return self.judge(self.read(packed)[1][0])[:, 0]


def with_lengths(samples: list[Any]) -> Any:
    codes, lengths, valid = torch.utils.data.default_collate(samples)
    return (codes, lengths), valid


def main(folder: Path, options: argparse.Namespace) -> None:
    write_strings(folder / "reber.csv", options.rows)
    source = TableSource(folder / "reber.csv", ["string", "valid"])
    transform = {
        "string": [T.CodePoints(), T.Pad(return_lengths=True)],
        "valid": T.Cast(torch.float32),
    }
    model = Judge()

    def loss_of(batch: Any) -> torch.Tensor:
        (codes, lengths), valid = batch
        return binary_cross_entropy_with_logits(model(codes, lengths), valid)

    with DaliLoader(source, 64, shuffle=True, transform=transform, cache="device") as loader:
        step = train(model, loader, loss_of, epochs=3, learning_rate=0.01)
        # The code that DaliLoader replaces, with all its padding done beforehand.
        rows = [torch.tensor(list(map(ord, text))) for text in source.column("string")]
        columns = pad_sequence(rows, True), torch.tensor(list(map(len, rows)))
        before = torch.utils.data.TensorDataset(*columns, source.column("valid").float())
        others = worker_choices(before, batch_size=64, shuffle=True, collate_fn=with_lengths)
        race(loader, others, step, options.seconds)


if __name__ == "__main__":
    run(main, rows=25_000)
