"""The real frameworks, on two CPU processes where they distribute."""

import ast
import io
import re
from collections import Counter

import pytest
import torch
from tqdm import tqdm

from ..helpers import ROOT, Numbers, ids, load, require
from .launch import python, torchrun


def trained_rows(printed):
    lines = re.findall(r"epoch (\d) rank \d loss \S+ rows (\[.*?\])", printed)
    return Counter((int(epoch), row) for epoch, rows in lines for row in ast.literal_eval(rows))


def test_a_killed_job_resumes_to_the_same_weights_and_on_other_ranks(tmp_path):
    whole, killed, resized = (tmp_path / name for name in ("whole", "killed", "resized"))
    every_row_once = Counter((epoch, row) for epoch in range(3) for row in range(162))
    size = ("--rows", 162)
    assert trained_rows(torchrun("distributed.py", whole, *size)) == every_row_once
    before = trained_rows(
        torchrun("distributed.py", killed, *size, "--crash-after", 14, fails=True)
    )
    assert before.total() == 162 + 48
    resized.mkdir()
    (resized / "checkpoint.pt").write_bytes((killed / "checkpoint.pt").read_bytes())
    assert before + trained_rows(torchrun("distributed.py", killed, *size)) == every_row_once
    weights = [torch.load(folder / "checkpoint.pt")["model"] for folder in (whole, killed)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert (
        before + trained_rows(torchrun("distributed.py", resized, *size, ranks=3)) == every_row_once
    )


def noted(folder, stage):
    lines = map(ast.literal_eval, (folder / "rows.txt").read_text().splitlines())
    return sorted((line[1:] for line in lines if line[0] == stage), key=lambda line: line[:2])


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightning_on_two_ranks(tmp_path, strategy):
    require("lightning")
    script, again = ROOT / "tests/frameworks/lightning_run.py", tmp_path / "again"
    python(script, tmp_path, strategy, cwd=tmp_path)
    steps = noted(tmp_path, "train")
    epochs = [[row for e, _, rows in steps if e == epoch for row in rows] for epoch in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(26)) and epochs[0] != epochs[1]
    assert sorted(row for *_, rows in noted(tmp_path, "validate") for row in rows) == list(
        range(26)
    )
    again.mkdir()
    python(script, again, strategy, tmp_path / "step=2.ckpt", cwd=tmp_path)
    assert noted(again, "train") == steps[2:4] + steps[6:]


@pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")
def test_lightning_resumes_from_every_checkpoint(tmp_path):
    require("lightning")
    from .lightning_run import run

    weights, steps = run(tmp_path).state_dict(), noted(tmp_path, "train")
    assert len(steps) == 14
    for name, done in {**{f"step={n}": n for n in range(1, 14)}, "end-epoch=0": 7}.items():
        (folder := tmp_path / name).mkdir()
        resumed = run(folder, checkpoint=tmp_path / f"{name}.ckpt")
        assert noted(folder, "train") == steps[done:], name
        torch.testing.assert_close(resumed.state_dict(), weights, rtol=0, atol=0)


def test_accelerate(tmp_path):
    require("accelerate")
    runs = [
        torchrun("with_accelerate.py", tmp_path / "run", *more)
        for more in (["--stop-after", 3], [])
    ]
    steps = [re.findall(r"trained on (.*)", printed) for printed in runs]
    rows = [row for step in steps[0] + steps[1] for row in ast.literal_eval(step)]
    assert list(map(len, steps)) == [3, 4] and sorted(rows) == list(range(101))
    errors = [float(re.search(r"mean error (\S+) over 101 rows", printed)[1]) for printed in runs]
    assert errors[1] < errors[0]


def test_the_hugging_face_trainer_resumes_to_the_same_loss(tmp_path):
    require("transformers")
    whole = torchrun("with_hf_trainer.py", tmp_path / "whole")
    resume = ("--resume", tmp_path / "whole/checkpoint-8")
    resumed = torchrun("with_hf_trainer.py", tmp_path / "resumed", *resume)
    ending = r"final loss \S+ after 12 steps"
    assert re.search(ending, resumed)[0] == re.search(ending, whole)[0]


def test_tqdm():
    shown = io.StringIO()
    assert ids(tqdm(load(Numbers(10), 4), file=shown)) == list(range(10))
    assert "3/3" in shown.getvalue()
