"""A user's random DALI graph is built once, and draws as a new pipeline for each batch would."""

import numpy as np
import pytest

from dali_adapt import ArraySource
from dali_adapt import transforms as T
from dali_adapt.order.augmentation import SampleRandomness

from ..helpers import load, require
from ..transforms.images.pictures import encoded, noise

X = noise(22, 16, 20, 3)
GRAPHS = {
    "two alike": lambda fn, x: x * fn.random.uniform() - fn.random.uniform(),
    "a chain": lambda fn, x: fn.flip(
        fn.noise.gaussian(x, stddev=fn.random.uniform(range=(1, 9))),
        horizontal=fn.random.coin_flip(),
    ),
    "one is unused": lambda fn, x: [fn.random.normal(), x + fn.random.normal(x)][1],
    "one is used twice": lambda fn, x: (x + (shift := fn.random.beta())) * shift,
    "a region": lambda fn, x: fn.random_resized_crop(x, size=(8, 8)),
    "noise": lambda fn, x: fn.noise.shot(fn.noise.salt_and_pepper(x)) + fn.random.choice(9),
    "the batch": lambda fn, x: fn.permute_batch(x, indices=fn.batch_permutation()),
    "a file": lambda fn, x: fn.resize(fn.decoders.image_random_crop(x), size=(8, 8)),
}


@pytest.mark.parametrize("sets_states", [True, False], ids=["this DALI", "one that sets no state"])
@pytest.mark.parametrize("name", GRAPHS)
def test_the_draws_are_those_of_a_new_pipeline_with_the_batchs_seed(name, sets_states, monkeypatch):
    dali, custom = require("nvidia.dali"), require("dali_adapt.backends.dali.custom")
    if not sets_states:
        monkeypatch.setattr(custom, "operators_that_take_a_state", lambda _: [])
    rows = [encoded(x.transpose(2, 0, 1)) for x in X] if name == "a file" else X
    seeds, dali_seed = {}, SampleRandomness.dali_seed

    def noted(randomness, stream):
        return seeds.setdefault(int(randomness.numbers[0]), dali_seed(randomness, stream))

    monkeypatch.setattr(SampleRandomness, "dali_seed", noted)
    step = T.Dali(lambda x: GRAPHS[name](dali.fn, x))
    got = list(load(ArraySource({"x": rows}), 4, sampler=range(22), transform=step, backend="dali"))
    assert len(got) == len(set(seeds.values())) == 6
    for start, seed in seeds.items():
        some = [np.frombuffer(x, "u1") if name == "a file" else x for x in rows[start : start + 4]]
        with dali.Pipeline(len(some), 1, None, seed, prefetch_queue_depth=1) as new:
            new.set_outputs(step.graph(dali.fn.external_source(name="rows")))
        np.testing.assert_array_equal(got[start // 4]["x"], new.run(rows=some)[0].as_array())


@pytest.mark.parametrize("name", ["a chain", "a file"])
def test_it_is_not_built_for_each_batch(card, name):
    dali = require("nvidia.dali")
    if name == "a file" and dali.__version__.startswith("1."):  # whatever its schema says
        pytest.skip("with this DALI, the decoder's generator cannot be set")
    rows = [encoded(X[0].transpose(2, 0, 1))] * 20 if name == "a file" else X[:20]
    step = T.Dali(lambda x: GRAPHS[name](dali.fn, x))
    with load(
        ArraySource([rows]), transform=step, backend="dali", device="cuda", num_workers=1
    ) as loader:
        loader.explain()
        card.counts.clear()  # of the probe that chose the backend
        assert len(list(loader)) == 20
    assert card.counts["pipelines built"] == 2  # the first shows which seed each operator gets
