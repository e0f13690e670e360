"""Fits and validates under a strategy. Each rank writes down the rows that it gets."""

import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from dali_adapt import ArraySource, DaliLoader

ROWS = 26


class Model(lightning.LightningModule):
    def __init__(self, log):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.row_log = torch.nn.Linear(1, 1), log

    def training_step(self, rows, _):
        self.note("train", rows)
        return self.layer(rows[:, None] / ROWS).square().mean()

    def validation_step(self, rows, _):
        self.note("sanity" if self.trainer.sanity_checking else self.trainer.state.fn.value, rows)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def note(self, stage, rows):
        with open(self.row_log, "a") as log:
            log.write(f"{[stage, self.current_epoch, self.global_rank, rows.tolist()]}\n")


def run(folder, strategy="auto", checkpoint=None):
    """The loaders are made before there is a process group."""
    source = ArraySource(torch.arange(ROWS))
    training = DaliLoader(source, 4, shuffle=True, shard=True, device="cpu", backend="torch")
    validation = DaliLoader(source, 4, shard=True, remainder="keep", device="cpu", backend="torch")
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy=strategy,
        devices=1 if strategy == "auto" else 2,
        max_epochs=2,
        logger=False,
        enable_model_summary=False,
        callbacks=[
            ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1),
            ModelCheckpoint(folder, "end-{epoch}", save_top_k=-1),
        ],
    )
    model = Model(folder / "rows.txt")
    trainer.fit(model, training, validation, ckpt_path=checkpoint)
    if checkpoint is None:
        trainer.validate(model, validation)
    return model


if __name__ == "__main__":
    run(Path(sys.argv[1]), *sys.argv[2:])
