"""Each recipe for a framework runs alone, and its model must get the rows that are stored."""

import pickle
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from ..docs.recipes import (
    FRAMEWORKS_PAGE,
    RECIPES,
    inputs_of_linear_layers,
    recipe,  # noqa: F401
    rows_among,
    run_with_a_stop,
    unchecked,
)
from ..helpers import require
from .launch import torchrun

# ruff: noqa: F811

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")

WATCHED = """
import os, pickle, runpy
from tests.docs.recipes import inputs_of_linear_layers

with inputs_of_linear_layers() as seen:
    model = runpy.run_path("train.py", run_name="__main__")["model"]
with open(f"rank{os.environ['RANK']}.pickle", "wb") as file:
    pickle.dump((seen, model.state_dict()), file)
"""


def stored(group):
    with h5py.File("data.h5") as file:
        return file[group]["features"][:], file[group]["labels"][:]


def rows_of(batches, group):
    return rows_among([np.concatenate(batches)], stored(group)[:1]).tolist()


def assert_two_epochs(*ranks):
    """Each argument is the batches that one rank trained on."""
    epochs = np.hstack([np.reshape(rows_of(batches, "train"), (2, -1)) for batches in ranks])
    assert {len(batch) for batches in ranks for batch in batches} == {32}
    assert np.sort(epochs).tolist() == [list(range(512))] * 2
    assert not np.array_equal(*epochs)


def accuracy(weight, bias):
    features, labels = stored("validation")
    scores = features @ weight.detach().cpu().numpy().T + bias.detach().cpu().numpy()
    return (scores.argmax(1) == labels).mean()


def test_every_recipe_has_a_check():
    assert unchecked([one for one in RECIPES if one.page == FRAMEWORKS_PAGE], globals()) == []


def test_ddp_with_torchrun(recipe, tmp_path):
    recipe.make_data()
    Path("train.py").write_text(recipe.code)
    Path("watched.py").write_text(WATCHED)
    printed = torchrun(tmp_path / "watched.py", tmp_path / "unused")
    (first, model), (second, other) = (
        pickle.loads(Path(f"rank{rank}.pickle").read_bytes()) for rank in range(2)
    )
    assert_two_epochs(first[True], second[True])
    assert sorted(rows_of(first[False] + second[False], "validation")) == sorted([*range(65)] * 2)
    assert f"epoch 1: accuracy {accuracy(**model):.3f}" in printed
    torch.testing.assert_close(model, other)


@pytest.mark.skipif(torch.cuda.device_count() > 1, reason="Lightning would start pytest per GPU")
def test_lightning(recipe):
    require("lightning")
    with inputs_of_linear_layers() as seen:
        made = recipe.run()
    assert_two_epochs(seen[True])
    logged = made.trainer.callback_metrics["accuracy"].item()
    assert logged == pytest.approx(accuracy(**made.model.layer.state_dict()))


def test_accelerate(recipe, accelerate, capsys):
    with inputs_of_linear_layers() as seen:
        made = recipe.run()
    assert_two_epochs(seen[True])
    assert rows_of(seen[False], "validation") == list(range(65))
    assert f"accuracy {accuracy(**made.model.state_dict()):.3f}" in capsys.readouterr().out


def test_hugging_face_trainer(recipe, accelerate):
    pandas, _ = require("pandas"), require("transformers")
    made, table = recipe.run(), pandas.read_parquet("validation.parquet")
    assert made.trainer.state.global_step == 8

    loader = made.trainer.get_eval_dataloader()
    assert "read by the batch" in loader.explain() and "collate_fn" not in loader.explain()
    for start, batch in zip(range(0, 21, 8), loader, strict=True):
        rows = table[start : start + 8]
        expected = made.tokenizer(list(rows["text"]), padding=True)
        assert batch["input_ids"].tolist() == expected["input_ids"]
        assert batch["attention_mask"].tolist() == expected["attention_mask"]
        assert batch["labels"].tolist() == list(rows["label"])
        assert made.tokenizer.unk_token_id not in batch["input_ids"]


def test_ignite(recipe):
    require("ignite")
    with inputs_of_linear_layers() as whole:
        expected = recipe.run().model.state_dict()
    assert_two_epochs(whole[True])
    shutil.rmtree("runs")
    with inputs_of_linear_layers() as stopped:
        resumed = run_with_a_stop(recipe, saves=2).model.state_dict()
    # An epoch has 16 steps. The last checkpoint is of step 20, and the stop comes at step 30.
    assert np.array_equal(stopped[True], whole[True][:30] + whole[True][20:])
    torch.testing.assert_close(resumed, expected)
