"""The Hugging Face Trainer on a DaliLoader, with resuming in mid-epoch.

python examples/with_hf_trainer.py --folder runs    (or under torchrun)
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from common import leave_the_group

from dali_adapt import ArraySource, DaliLoader


class DaliTrainer(transformers.Trainer):
    """Evaluation keeps Trainer's own loader, which trims the rows that ranks were padded with."""

    def get_train_dataloader(self) -> Any:
        self.loader = DaliLoader(
            self.train_dataset,
            self.args.train_batch_size,
            shuffle=True,
            shard=True,
            seed=self.args.seed,
            device=self.args.device,
        )
        return self.loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        dataloader.load_state_dict(self.state.stateful_callbacks["loader"])
        return dataloader

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        self.state.stateful_callbacks["loader"] = (
            self.loader.state_dict()
        )  # into trainer_state.json
        super().save_model(*args, **kwargs)


def main(folder: Path, resume: str | None) -> None:
    torch.manual_seed(0)
    tokens = torch.randint(0, 20, (90, 6))
    source = ArraySource({"input_ids": tokens, "labels": tokens[:, 0] % 2})
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    arguments = transformers.TrainingArguments(
        str(folder),
        num_train_epochs=2,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=0.02,
        save_steps=4,
        use_cpu=not torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
        report_to="none",
    )
    model = transformers.BertForSequenceClassification(config)
    trainer = DaliTrainer(model, arguments, train_dataset=source, eval_dataset=source)
    trainer.train(resume_from_checkpoint=resume)
    loss = trainer.evaluate()["eval_loss"]
    trainer.accelerator.print(f"\nfinal loss {loss!r} after {trainer.state.global_step} steps")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True, help="for checkpoints")
    parser.add_argument("--resume", help="a checkpoint's folder")
    main(**vars(parser.parse_args()))
    leave_the_group()
