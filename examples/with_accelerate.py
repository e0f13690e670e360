"""Accelerate passes a DaliLoader through as it is, so the loader shards and saves itself.

torchrun --nproc-per-node 2 examples/with_accelerate.py --folder runs
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from common import leave_the_group

from dali_adapt import ArraySource, DaliLoader


def main(folder: Path, stop_after: int | None) -> None:
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    torch.manual_seed(0)
    x = torch.randn(101, 8)
    source = ArraySource([x, x.sum(1, keepdim=True), torch.arange(101)])
    options = {"batch_size": 8, "shard": True, "device": accelerator.device}
    loader = DaliLoader(source, shuffle=True, **options)
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    accelerator.register_for_checkpointing(loader)
    if folder.exists():
        accelerator.load_state(str(folder))

    for step, (inputs, targets, rows) in enumerate(loader, 1):
        accelerator.backward(torch.nn.functional.mse_loss(model(inputs), targets))
        optimizer.step()
        optimizer.zero_grad()
        accelerator.print("trained on", accelerator.gather(rows).tolist())
        if step == stop_after:
            accelerator.save_state(str(folder))
            break

    # "keep" repeats no row, so ranks may differ by a step: gather once, after the loop.
    plain, errors = accelerator.unwrap_model(model), []
    with torch.no_grad():
        for inputs, targets, _ in DaliLoader(source, remainder="keep", **options):
            errors += (plain(inputs) - targets).abs().flatten().tolist()
    errors = gather_object(errors)
    accelerator.print(f"mean error {sum(errors) / len(errors):.4f} over {len(errors)} rows")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True, help="for the checkpoint")
    parser.add_argument("--stop-after", type=int, help="so many steps, to try resuming")
    main(**vars(parser.parse_args()))
    leave_the_group()
