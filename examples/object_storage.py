"""Train from object storage, and go on from the last checkpoint on any number of ranks.

python examples/object_storage.py --data s3://bucket/example --write 1200
torchrun --nproc-per-node 2 examples/object_storage.py --data s3://bucket/example --stop-after 5
torchrun --nproc-per-node 3 examples/object_storage.py --data s3://bucket/example

The credentials and the endpoint come from the environment: AWS_ACCESS_KEY_ID,
AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL.
"""

from __future__ import annotations

import argparse
import io
import os
from pathlib import Path

import fsspec
import h5py
import numpy as np
import torch
from common import leave_the_group
from torch import distributed, nn

from dali_adapt import DaliLoader, HDF5Source

FEATURES, FILES, BATCH_SIZE = 512, 4, 48


def write(data: str, rows: int) -> None:
    x = np.random.default_rng(0).standard_normal((rows, FEATURES), np.float32)
    for number, part in enumerate(np.array_split(x, FILES)):
        with h5py.File(stored := io.BytesIO(), "w") as file:
            file["x"], file["y"] = part, part[:, :8].sum(1, keepdims=True)
        with fsspec.open(f"{data}/part{number}.h5", "wb") as upload:
            upload.write(stored.getvalue())


def train(options: argparse.Namespace) -> None:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    # NCCL needs a GPU for each rank. With gloo, ranks can share one.
    distributed.init_process_group(
        "nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo"
    )
    rank = distributed.get_rank()
    source = HDF5Source(f"{options.data}/part*.h5", ["x", "y", "#row"])
    loader = DaliLoader(
        source, BATCH_SIZE, shuffle=True, shard=True, memory_limit=options.memory_limit
    )
    model = nn.parallel.DistributedDataParallel(nn.Linear(FEATURES, 1).to(loader.device))
    optimizer = torch.optim.SGD(model.parameters(), 0.02)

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
            if rank == 0:  # the loader's state is the same on every rank, and holds no key
                options.folder.mkdir(parents=True, exist_ok=True)
                unfinished = checkpoint.with_suffix(".partial")
                torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
                unfinished.replace(checkpoint)
            if (step := step + 1) == options.stop_after:
                return
    if rank == 0:
        print(f"{loader.stats()}\n", end="")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the URL of a folder in a bucket")
    parser.add_argument("--write", type=int, metavar="ROWS", help="only put made-up data there")
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path("runs"),
        help="for the checkpoint; all ranks must see it",
    )
    parser.add_argument("--memory-limit", default="2GiB", help="for each rank")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--stop-after", type=int, help="so many steps, to try resuming")
    arguments = parser.parse_args()
    if arguments.write:
        write(arguments.data, arguments.write)
    else:
        train(arguments)
        leave_the_group()
