"""Hugging Face's Trainer in one process."""

import numpy as np
import pytest
import torch
from torch.utils.data import StackDataset

import dali_adapt
from dali_adapt import ArraySource, LoaderWarning
from dali_adapt import transforms as T

from ..engines.dataset.samples import Made, Stream
from ..engines.dataset.test_streams import hugging_face
from ..helpers import require

ROWS = np.arange(20)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.seen = torch.nn.Parameter(torch.tensor(0.1)), []

    def forward(self, n, labels=None):
        self.seen.append(n.tolist())
        return {"loss": (n * self.scale - (0 if labels is None else labels)).mean(), "logits": n}


@pytest.fixture
def make(accelerate, tmp_path):
    transformers = require("transformers")

    def make(dataset, options=None, kind=None, collator=None, **arguments):
        quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
        sizes = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
        arguments = transformers.TrainingArguments(str(tmp_path), **quiet, **sizes, **arguments)
        parts = Net(), arguments, collator, dataset, dataset
        if kind:
            return kind(*parts)
        return dali_adapt.integrations.transformers.Trainer(*parts, loader_options=options)

    return make


@pytest.mark.parametrize(
    "dataset",
    [
        lambda: ArraySource({"n": ROWS}),
        lambda: Made(20, lambda n: {"n": n}),
        lambda: Stream(20, lambda n: {"n": n}),
        hugging_face,
        lambda: hugging_face(shuffled=True),
    ],
    ids=["source", "ordinary", "stream", "hf", "hf shuffled"],
)
def test_it_resumes_from_every_checkpoint(make, dataset, tmp_path):
    whole = make(dataset(), max_steps=9, save_steps=1)
    whole.train()
    assert len(whole.model.seen) == 16
    for step, done in {1: 2, 4: 7, 5: 9, 8: 14}.items():
        resumed = make(dataset(), max_steps=9, save_strategy="no")
        resumed.train(str(tmp_path / f"checkpoint-{step}"))
        assert resumed.model.seen == whole.model.seen[done:], step


def test_a_checkpoint_of_the_plain_trainer_resumes_aloud(make, tmp_path):
    source = ArraySource({"n": ROWS})
    make(source, kind=require("transformers").Trainer, max_steps=1, save_steps=1).train()
    resumed = make(source, max_steps=4)
    with pytest.warns(LoaderWarning, match="position is not restored"):
        resumed.train(True)
    assert list(map(len, resumed.model.seen)) == [3, 3, 3, 3, 2]


def test_evaluation_is_the_plain_trainers_but_with_the_transform(make):
    def source(n):
        fields = {"label": (ROWS % 3).astype("i1"), "unused": ROWS, "text": ["a"] * 20}
        return ArraySource({"n": n, **fields})

    theirs = make(source(ROWS.astype("f4") / 2), kind=require("transformers").Trainer)
    options = {"transform": {"n": T.Normalize(0, 2)}, "shuffle": True}
    ours = make(source(ROWS), options)
    assert ours.evaluate()["eval_loss"] == pytest.approx(theirs.evaluate()["eval_loss"])
    predicted = ours.predict(source(ROWS))
    assert predicted.predictions.tolist() == (ROWS / 2).tolist()
    assert predicted.label_ids.tolist() == (ROWS % 3).tolist()
    assert ours.get_eval_dataloader() is ours.get_eval_dataloader()


def jitter(x, rng):
    return x + rng.random() / 2


def test_own_code_sees_the_fields_of_a_stack_dataset_and_resumes(make, tmp_path):
    dataset = StackDataset(x=ArraySource(ROWS), label=ROWS % 3)
    options = {
        "transform": {"x": T.PerSample(jitter)},
        "batch_transform": lambda batch: {"n": batch["x"], "label": batch["label"]},
    }
    whole = make(dataset, options, max_steps=3, save_steps=1)
    whole.train()
    resumed = make(dataset, options, max_steps=3, save_strategy="no")
    resumed.train(str(tmp_path / "checkpoint-1"))
    assert resumed.model.seen == whole.model.seen[2:]
    predicted = whole.predict(dataset)
    assert predicted.predictions.astype(int).tolist() == ROWS.tolist()
    assert predicted.label_ids.tolist() == (ROWS % 3).tolist()


def test_the_trainers_collator_and_sampling_are_followed(make):
    def doubled(samples):
        return {"n": 2 * torch.stack([sample["n"] for sample in samples])}

    order = {"train_sampling_strategy": "sequential", "dataloader_drop_last": True}
    trainer = make(ArraySource({"n": ROWS}), collator=doubled, num_train_epochs=1, **order)
    trainer.train()
    assert trainer.model.seen == (2 * ROWS[:18]).reshape(6, 3).tolist()


def test_wrong_arguments(make):
    with pytest.raises(ValueError, match="per_device_train_batch_size"):
        make(ArraySource({"n": ROWS}), {"batch_size": 2})
    with pytest.raises(TypeError, match="fields as a dict"):
        make(ArraySource([ROWS])).evaluate()


@pytest.mark.parametrize("named", [False, True])
def test_a_cache_key_gives_each_of_its_datasets_an_entry(make, tmp_path, named):
    options = {"cache": "disk", "cache_dir": tmp_path, "cache_key": "rows"}
    for _ in range(2):
        trainer = make(ArraySource({"n": ROWS}), options, num_train_epochs=1, save_strategy="no")
        own = ArraySource({"n": ROWS + 20})
        trainer.eval_dataset = {"a/b": own, "c": ArraySource({"n": ROWS + 40})} if named else own
        trainer.train()
        trainer.evaluate()
        assert sorted(np.concatenate(trainer.model.seen)) == list(range(60 if named else 40))
        for n in (ROWS + 60, ROWS + 80):
            predicted = trainer.predict(ArraySource({"n": n, "labels": n})).predictions
            assert predicted.tolist() == n.tolist()
    keys = ["rows", "rows.eval.a%2Fb", "rows.eval.c"] if named else ["rows", "rows.eval"]
    assert sorted(path.stem for path in tmp_path.glob("*.dali-cache")) == keys
