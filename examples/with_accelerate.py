"""Accelerate on a DaliLoader, with gradient accumulation, resuming in mid-epoch, and evaluation.

torchrun --nproc-per-node 2 examples/with_accelerate.py --folder runs
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from common import leave_the_group

from dali_adapt import ArraySource, DaliLoader
from dali_adapt.integrations.accelerate import prepare


def main(folder: Path, stop_after: int | None) -> None:
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=3)
    torch.manual_seed(0)
    x = torch.randn(101, 8)
    source = ArraySource([x, x.sum(1, keepdim=True), torch.arange(101)])
    training = prepare(accelerator, DaliLoader(source, 8, shuffle=True))
    evaluation = prepare(accelerator, DaliLoader(source, 8))
    model = torch.nn.Linear(8, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    if folder.exists():
        accelerator.load_state(str(folder))

    for step, (inputs, targets, rows) in enumerate(training, 1):
        with accelerator.accumulate(model):
            accelerator.backward(torch.nn.functional.mse_loss(model(inputs), targets))
            optimizer.step()
            optimizer.zero_grad()
        accelerator.print("trained on", accelerator.gather_for_metrics(rows).tolist())
        if step == stop_after:
            accelerator.save_state(str(folder))
            break

    errors = []
    with torch.no_grad():
        for inputs, targets, _ in evaluation:
            errors.append(accelerator.gather_for_metrics((model(inputs) - targets).abs()))
    error = torch.cat(errors)
    accelerator.print(f"mean error {error.mean():.4f} over {len(error)} rows")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True, help="for the checkpoint")
    parser.add_argument("--stop-after", type=int, help="so many steps, to try resuming")
    main(**vars(parser.parse_args()))
    leave_the_group()
