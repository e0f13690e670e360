"""Train on several ranks, and go on from the last checkpoint if there is one.

torchrun --nproc-per-node 2 examples/distributed.py --folder runs
"""

from __future__ import annotations

import argparse
import os
import signal
from pathlib import Path

import torch
from common import leave_the_group
from torch import distributed, nn

from dali_adapt import ArraySource, DaliLoader


def main(options: argparse.Namespace) -> None:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    # NCCL needs a GPU for each rank. With gloo, ranks can share one.
    distributed.init_process_group(
        "nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo"
    )
    rank = distributed.get_rank()
    torch.manual_seed(0)
    x = torch.randn(options.rows, 8)
    source = ArraySource([x, x.sum(1, keepdim=True), torch.arange(options.rows)])
    loader = DaliLoader(source, 8, shuffle=True, shard=True)
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1).to(loader.device))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.5)

    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    checkpoint = options.folder / "checkpoint.pt"
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, map_location="cpu").items():
            parts[name].load_state_dict(state)

    step = 0
    for epoch in range(loader.state_dict()["epoch"], options.epochs):
        loader.set_epoch(epoch)  # keeps a restored position in that epoch
        for inputs, targets, rows in loader:
            loss = nn.functional.mse_loss(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(f"epoch {epoch} rank {rank} loss {loss:.4f} rows {rows.tolist()}\n", end="")
            if rank == 0:  # the loader's state is the same on every rank
                unfinished = checkpoint.with_suffix(".partial")
                torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
                unfinished.replace(checkpoint)
            if (step := step + 1) == options.crash_after:
                distributed.barrier()
                os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True, help="for the checkpoint")
    parser.add_argument("--rows", type=int, default=160)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--crash-after", type=int, help="so many steps, to try resuming")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    main(arguments)
    leave_the_group()
