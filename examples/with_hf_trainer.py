"""The Hugging Face Trainer on a DaliLoader, with resuming in mid-epoch.

python examples/with_hf_trainer.py --folder runs    (or under torchrun)
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
import transformers
from common import leave_the_group

from dali_adapt import ArraySource
from dali_adapt import transforms as T
from dali_adapt.integrations.transformers import Trainer


def main(folder: Path, resume: str | None) -> None:
    torch.manual_seed(0)
    tokens = [torch.randint(1, 20, (3 + row % 4,)) for row in range(90)]
    labels = torch.tensor([row[0] % 2 for row in tokens])
    source = ArraySource({"input_ids": tokens, "labels": labels})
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
    trainer = Trainer(
        model,
        arguments,
        train_dataset=source,
        eval_dataset=source,
        loader_options={"transform": {"input_ids": T.Pad()}},
    )
    trainer.train(resume_from_checkpoint=resume)
    loss = trainer.evaluate()["eval_loss"]
    trainer.accelerator.print(f"\nfinal loss {loss!r} after {trainer.state.global_step} steps")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True, help="for checkpoints")
    parser.add_argument("--resume", help="a checkpoint's folder")
    main(**vars(parser.parse_args()))
    leave_the_group()
