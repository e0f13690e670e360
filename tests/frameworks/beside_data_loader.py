"""Trains, evaluates and predicts with a DataLoader and with a DaliLoader, under each framework.

It runs under torchrun. The last batch is short, and the last optimizer step has fewer batches.
Each rank writes down what it finds.
"""

import json
import os
import random
import sys
import warnings
from pathlib import Path

import lightning
import torch
import transformers
from accelerate import Accelerator
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    get_worker_info,
)

from dali_adapt import ArraySource, DaliLoader, LoaderWarning
from dali_adapt.integrations.accelerate import prepare
from dali_adapt.integrations.transformers import Trainer

ROWS, BATCH, ACCUMULATED = 37, 4, 2
RANK = int(os.environ["RANK"])


def source(count=ROWS):
    rows = torch.arange(count)
    return ArraySource({"row": rows, "labels": (rows % 5).float()})


class Stream(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        rows = range(ROWS)[info.id :: info.num_workers] if info else range(ROWS)
        return map(source().__getitem__, rows)


class Unseeded(IterableDataset):
    def __iter__(self):
        return iter(random.Random(RANK).sample(range(ROWS), ROWS))


class Batches(BatchSampler):
    pass


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.seen = torch.nn.Parameter(torch.tensor(0.1)), []

    def forward(self, row, labels):
        self.seen += row.tolist() if self.training else []
        return {"loss": (row * self.scale - labels).square().mean(), "logits": row}


def under_accelerate(ours):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATED)

    def prepared(dataset, size=BATCH, **options):
        if ours:
            return prepare(accelerator, DaliLoader(dataset, size, **options))
        return accelerator.prepare(DataLoader(dataset, size, **options))

    found, net = {}, accelerator.prepare(Net())
    torch.manual_seed(RANK)
    by_rank = torch.Generator().manual_seed(RANK)
    for name, loader in {
        "shuffled": prepared(source(), shuffle=True),
        "dropping": prepared(source(31), shuffle=True, drop_last=True),
        "sampled": prepared(source(), sampler=RandomSampler(range(ROWS), generator=by_rank)),
        "by batches": prepared(source(), 1, batch_sampler=Batches(range(ROWS), BATCH, False)),
        "in order": prepared(source()),
        "streamed": prepared(Stream()),
        "workers": prepared(Stream(), num_workers=2 * ours),
    }.items():
        steps, rows, losses = 0, [], []
        for batch in loader:
            with accelerator.accumulate(net):
                accelerator.backward(net(**batch)["loss"])
            steps += accelerator.sync_gradients
            rows += accelerator.gather_for_metrics(batch["row"]).tolist()
            error = (batch["row"] * 0.1 - batch["labels"]).square()
            losses += accelerator.gather_for_metrics(error).tolist()
        found[name] = {"steps": steps, "rows": rows, "loss": sum(losses) / len(losses)}
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", LoaderWarning)
        list(prepared(Unseeded()))
    found["said"] = [str(one.message) for one in said]
    return found


def under_trainer(ours, folder):
    arguments = transformers.TrainingArguments(
        str(folder / "trainer"),
        num_train_epochs=2,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATED,
        save_strategy="no",
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    net, kind = Net(), Trainer if ours else transformers.Trainer
    trainer = kind(net, arguments, train_dataset=source(), eval_dataset=source())
    loss, rows = trainer.evaluate()["eval_loss"], trainer.predict(source()).predictions.tolist()
    of_stream = trainer.predict(Stream())
    streamed = [of_stream.metrics["test_loss"], of_stream.predictions.tolist()]
    steps = trainer.train().global_step
    return {"steps": steps, "loss": loss, "rows": rows, "streamed": streamed, "seen": net.seen}


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def validation_step(self, batch):
        self.log("loss", self.net(**batch)["loss"], batch_size=len(batch["row"]), sync_dist=True)

    def predict_step(self, batch):
        return batch["row"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def under_lightning(ours):
    def loader(count, shuffle=False, **options):
        if ours:
            return DaliLoader(source(count), BATCH, shuffle, shard=True, **options)
        return DataLoader(source(count), BATCH, shuffle)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    spread = {"accelerator": "cpu", "strategy": "ddp", "devices": int(os.environ["WORLD_SIZE"])}
    trainer = lightning.Trainer(
        max_epochs=2, accumulate_grad_batches=ACCUMULATED, **spread, **quiet
    )
    trainer.fit(module := Module(), loader(ROWS, shuffle=True))
    # Where the rows do not divide evenly, Lightning's own sampler counts one twice.
    loss = trainer.validate(module, loader(42, remainder="keep"), verbose=False)[0]["loss"]
    rows = torch.cat(trainer.predict(module, loader(ROWS, remainder="keep"))).tolist()
    return {"steps": trainer.global_step, "loss": loss, "rows": rows}


def with_a_seed_for_each_rank():
    lightning.seed_everything(100 + RANK, verbose=False)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", LoaderWarning)
        loader = DaliLoader(source(), BATCH, True, shard=True, remainder="keep")
        rows = torch.cat([batch["row"] for batch in loader]).tolist()
    return {"rows": rows, "said": [str(one.message) for one in said]}


if __name__ == "__main__":
    folder = Path(sys.argv[-1])
    found = {
        "accelerate": [under_accelerate(ours) for ours in (False, True)],
        "trainer": [under_trainer(ours, folder) for ours in (False, True)],
        "lightning": [under_lightning(ours) for ours in (False, True)],
        "seeds": with_a_seed_for_each_rank(),
    }
    (folder / f"{RANK}.json").write_text(json.dumps(found))
    torch.distributed.barrier()
    os._exit(0)  # gloo can abort while the interpreter ends
