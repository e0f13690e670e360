"""Lightning and ignite in one process."""

import copy
from types import SimpleNamespace

import pytest
import torch

from dali_adapt import LoaderWarning

from ..engines.dataset.test_streams import Placed
from ..helpers import Numbers, ids, load, require

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")


@pytest.fixture
def lit(tmp_path):
    lightning = require("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Linear(1, 1), []

        def training_step(self, batch):
            self.seen.append((batch[-1] if isinstance(batch, list) else batch).tolist())
            return self.layer.weight.sum()

        def predict_step(self, batch):
            return batch

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    def trainer(*callbacks, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        saving = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1
        )
        callbacks = [saving, *callbacks]
        return lightning.Trainer(accelerator="cpu", callbacks=callbacks, **quiet, **options)

    def fit(loaders, step=None, *callbacks):
        checkpoint = step and tmp_path / f"step={step}.ckpt"
        trainer(*callbacks, max_epochs=3).fit(module := Module(), loaders, ckpt_path=checkpoint)
        return module.seen

    return SimpleNamespace(Module=Module, Callback=lightning.Callback, trainer=trainer, fit=fit)


def test_a_cycled_loader_never_repeats_an_order_and_resumes(lit):
    def loaders():
        return [load(Numbers(5)), load(Numbers(16), 8, True, seed=0)]

    seen = lit.fit(loaders())
    assert len(set(map(tuple, seen))) == len(seen) == 15
    for step in (3, 7, 9):
        assert lit.fit(loaders(), step) == seen[step:]


class Sized(Placed):
    def __len__(self):
        return self.count


class Unsized:
    def __iter__(self):
        return iter(range(14))


@pytest.mark.parametrize(
    "make",
    [
        lambda: load(Sized(), 3),
        lambda: load(Placed(), 3),
        lambda: load(Numbers(14), 3, sampler=Unsized()),
    ],
    ids=["stream", "stream with no length", "sampler with no length"],
)
def test_it_resumes_within_an_epoch_though_lightning_may_fetch_ahead(lit, make):
    seen = lit.fit(make())
    assert len(seen) == 15
    for step in (1, 4, 5, 7):
        assert lit.fit(make(), step) == seen[step:], step


def test_a_trainer_can_be_copied_while_it_fits(lit):
    copies = []

    class Copying(lit.Callback):
        def on_train_batch_end(self, trainer, *_):
            copies.append(copy.deepcopy(trainer).global_step)

    assert lit.fit(load(Numbers(4), 2), None, Copying()) == [[0, 1], [2, 3]] * 3
    assert copies == [1, 2, 3, 4, 5, 6]
    with pytest.raises(TypeError, match="copy of an iterator"):
        next(copy.deepcopy(iter(load(Numbers(4)))))


@pytest.mark.filterwarnings("error::dali_adapt.LoaderWarning")
def test_predict_says_when_rows_would_be_lost_or_repeated(lit):
    def predicted(**options):
        loaders = [load(Numbers(7), 3, shard=(rank, 2), **options) for rank in range(2)]
        return [row for one in loaders for row in ids(lit.trainer().predict(lit.Module(), one))]

    with pytest.warns(LoaderWarning, match='drop_last=False and remainder="keep"'):
        predicted(drop_last=True)
    assert predicted(drop_last=False, remainder="keep") == list(range(7))


def test_ignite_resumes_from_a_checkpoint_that_holds_the_loader():
    engines = require("ignite.engine")

    def started():
        seen, loader = [], load(Numbers(12), 3, True)
        return engines.Engine(lambda _, batch: seen.append(batch.tolist())), loader, seen

    engine, loader, seen = started()
    saved = []
    after_six = engines.Events.ITERATION_COMPLETED(once=6)
    engine.add_event_handler(
        after_six, lambda: saved.extend(x.state_dict() for x in (engine, loader))
    )
    engine.run(loader, max_epochs=3)
    engine, loader, resumed = started()
    engine.load_state_dict(saved[0]), loader.load_state_dict(saved[1])
    engine.run(loader)
    assert resumed == seen[6:]
