"""torch's StackDataset of sources is read by the batch, and gives what DataLoader gives."""

import itertools
import pickle

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, StackDataset, Subset, TensorDataset

from dali_adapt import ArraySource, Clips, DataError, HDF5Source, LoaderWarning, TableSource
from dali_adapt import transforms as T
from dali_adapt.comparison.baselines import Baselines
from dali_adapt.sources.segments import Segments
from dali_adapt.sources.wrappers import reader_of

from ..helpers import Numbers, epoch, load, require, write

ROWS = 600
N = np.arange(ROWS)
X = (N[:, None] + np.linspace(0, 0.5, 32)).astype(np.float32)
WINDOWS = {"shuffle": True, "seed": 3, "memory_limit": 40_000}
few_blocks = pytest.mark.filterwarnings("ignore:The shuffle mixes only")


class Files:
    def __init__(self, folder):
        self.folder = folder
        write(folder / "x.h5", x=X, n=N, options={"compression": "gzip", "chunks": True})
        with h5py.File(folder / "x.h5", "a") as file:
            for height in (4, 6):
                file.create_dataset(f"by{height}", data=X, chunks=(height, 32), compression=1)
        lines = (f"{n},{n % 3},{n // 100}" for n in N)
        (folder / "y.csv").write_text("\n".join(["n,label,episode", *lines]))

    def h5(self, fields="by4"):
        return HDF5Source(self.folder / "x.h5", fields)

    def csv(self, fields="n", **options):
        require("pyarrow")
        return TableSource(self.folder / "y.csv", fields, **options)

    def cut(self, name, *lengths):
        for number, rows in enumerate(np.split(N, np.cumsum(lengths))):
            write(self.folder / f"{name}{number}.h5", **{name: rows})
        return HDF5Source(self.folder / f"{name}*.h5", name)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return Files(tmp_path_factory.mktemp("stack"))


def plain(batch):
    if isinstance(batch, torch.Tensor):
        return str(batch.dtype), batch.tolist()
    if isinstance(batch, dict):
        return [(key, plain(value)) for key, value in batch.items()]
    return type(batch), [plain(value) for value in batch]


FORMS = {
    "tuple": lambda f: StackDataset(f.h5(), f.csv()),
    "dict": lambda f: StackDataset(image=f.h5(), label=f.csv()),
    "one part": lambda f: StackDataset(f.h5()),
    "lists": lambda f: StackDataset(f.h5(["x", "n"]), f.csv([["n", "label"]])),
    "dicts": lambda f: StackDataset(a=f.h5({"b": "x", "a": "n"}), b=f.csv("label")),
    "stacks": lambda f: StackDataset(StackDataset(a=f.h5(), b=f.csv()), f.csv("label")),
    "one source twice": lambda f: StackDataset(*[f.h5()] * 2),
    "tensors and arrays": lambda f: StackDataset(
        f.h5(), torch.tensor(N), N * 0.5, TensorDataset(torch.tensor(N))
    ),
    "subclass": lambda f: StackDataset(Numbers(ROWS), f.h5()),
    "of subsets": lambda f: StackDataset(Subset(f.h5(), N[::-3]), Subset(f.csv(), range(200))),
    "in a subset": lambda f: Subset(StackDataset(f.h5(["x"]), f.csv()), N[::-7].tolist()),
    "of concats": lambda f: StackDataset(f.h5() + f.h5("by6"), f.csv() + f.csv("label")),
    "in a concat": lambda f: ConcatDataset(
        [
            StackDataset(a=f.h5(["x", "n"]), b=f.csv()),
            StackDataset(b=f.csv("label"), a=f.h5(["by6", "n"])),
        ]
    ),
    "beside a source": lambda f: StackDataset(f.h5(), f.csv()) + f.h5(["x", "n"]),
    "of clips": lambda f: StackDataset(Clips(f.h5(), 3), Clips(f.csv(), {"n": 2})),
}


@few_blocks
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("options", [{}, WINDOWS, {"shuffle": True, "cache": "host"}], ids=len)
@pytest.mark.filterwarnings("ignore:The cache keeps each clip")
def test_batches_are_those_of_a_data_loader(files, form, options):
    dataset = FORMS[form](files)
    loader = load(dataset, 20, **options)
    assert "read by the batch" in loader.explain()
    rows = list(loader.sampler)
    assert sorted(rows) == list(range(len(dataset)))
    batches = list(loader)
    assert len(batches) == len(loader)
    some = [*rows[:20], *rows[20 * (len(batches) - 1) :]]
    for got, want in zip(
        (batches[0], batches[-1]), DataLoader(dataset, 20, sampler=some), strict=True
    ):
        if form == "in a concat":  # whose keys DataLoader has in the order of a batch's first row
            want = {key: want[key] for key in got}
        assert plain(got) == plain(want)


@few_blocks
@pytest.mark.parametrize("fields", [["by4", "n"], ["n", "by4"], ["by4", "by6"]], ids="-".join)
def test_the_block_shuffle_is_that_of_one_file_and_decodes_as_little(files, fields):
    both = StackDataset(*map(files.h5, fields)), files.h5(fields)
    stacked, single = (load(one, 16, **WINDOWS) for one in both)
    assert "a block shuffle" in stacked.explain()
    assert plain(list(stacked)) == plain(list(single))


@few_blocks
@pytest.mark.parametrize("labels_first", [False, True])
def test_blocks_follow_the_part_that_has_chunks(files, labels_first):
    parts = [Subset(files.h5(), N[::-1]), files.csv()][:: -1 if labels_first else 1]
    stacked, alone = (
        load(one, 16, **WINDOWS) for one in (StackDataset(*parts), parts[labels_first])
    )
    assert "150 blocks of up to 4 rows" in stacked.explain()
    assert list(stacked.sampler) == list(alone.sampler)


@few_blocks
@pytest.mark.parametrize("backend", ["torch", "dali"])
def test_ranks_share_an_epoch_and_resume_at_another_size(files, backend):
    def rank(number, size):
        dataset = StackDataset(files.h5(), files.csv())
        steps = {"by4": T.Normalize(0, 0.5)}
        return load(dataset, 10, shard=(number, size), transform=steps, backend=backend, **WINDOWS)

    batches = []
    for number in range(2):
        batches += itertools.islice(loader := rank(number, 2), 6)
    for number in range(3):
        (resumed := rank(number, 3)).load_state_dict(loader.state_dict())
        batches += resumed
    x, n = epoch(batches)
    assert sorted(n) == list(N)
    np.testing.assert_allclose(x, X[n] * 2, rtol=1e-5)


def test_a_state_of_other_labels_is_refused_and_a_loader_pickles(files):
    loader = load(StackDataset(files.h5(), files.csv()), 8, shuffle=True)
    assert plain(list(pickle.loads(pickle.dumps(loader)))) == plain(list(loader))
    with pytest.raises(DataError, match="other data"):
        load(StackDataset(files.h5(), files.csv("label")), 8).load_state_dict(loader.state_dict())


def test_a_transform_finds_a_field_by_name_key_or_position(files):
    dataset = StackDataset(scan=files.h5({"pixels": "x", "id": "n"}), label=files.csv(["label"]))
    for pixels, label in (("x", "label"), ("pixels", -1)):
        steps = {pixels: [T.Normalize(1, 2), torch.neg], label: T.OneHot(3)}
        batch = next(iter(load(dataset, 5, transform=steps)))
        np.testing.assert_allclose(batch["scan"]["pixels"], (1 - X[:5]) / 2)
        assert batch["scan"]["id"].tolist() == list(range(5))
        assert batch["label"][0].tolist() == np.eye(3)[N[:5] % 3].tolist()
    fitted = T.Normalize.fit(dataset, "id")
    np.testing.assert_allclose(fitted(torch.tensor(N)), (N - N.mean()) / N.std(), atol=1e-5)


def test_fields_of_two_parts_share_their_draws():
    images = np.arange(20 * 64, dtype=np.float32).reshape(20, 1, 8, 8)
    dataset = StackDataset(image=ArraySource(images), mask=ArraySource(-images))
    (batch,) = load(dataset, 20, transform={("image", "mask"): T.RandomCrop(3)}, seed=0)
    assert torch.equal(batch["image"], -batch["mask"])
    assert len((batch["image"][:, 0, 0, 0] % 64).unique()) > 5


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("n", "'n', which parts 0 and 1 of the StackDataset both have"),
        (0, r"part 0 of the StackDataset, which has several fields: \['x', 'n'\]"),
        (2, "position 2, but the StackDataset has 2 part"),
        ("xx", "'xx', which is not in the batch. It has 'x', 'n'"),
    ],
)
def test_a_key_that_is_in_doubt_is_refused(files, key, message):
    with pytest.raises(ValueError, match=message):
        load(
            StackDataset(files.h5(["x", "n"]), files.csv()), 4, transform={key: T.Cast(torch.half)}
        )


def test_parts_of_a_concat_that_are_nested_differently_are_warned_of(files):
    one, other = (StackDataset(*map(files.h5, f)) for f in ((["x", "n"], "n"), ("x", ["n", "n"])))
    with pytest.warns(
        LoaderWarning, match=r"gives \[\['x', 'n'\], 'n'\] and dataset 1 gives \['x'"
    ):
        next(iter(load(one + other, 4)))


UNLIKE = {
    "types": lambda f: StackDataset(f.h5(), f.csv()) + StackDataset(f.h5(), ArraySource(N * 0.5)),
    "shapes": lambda f: StackDataset(f.h5(), f.csv()) + StackDataset(f.h5("n"), f.csv()),
    "fields": lambda f: StackDataset(f.h5(), f.csv()) + StackDataset(f.h5()),
    "within a part": lambda f: StackDataset(f.csv() + ArraySource(N * 0.5), f.h5() + f.h5()),
}


@pytest.mark.parametrize("unlike", UNLIKE)
def test_parts_of_a_concat_that_are_unlike_are_read_as_a_data_loader_reads_them(files, unlike):
    dataset, batches = UNLIKE[unlike](files), [[0, 1], [ROWS, ROWS + 1]]
    loader = load(dataset, batch_sampler=batches)
    with pytest.warns(LoaderWarning, match="parts of the ConcatDataset.*one row at a time"):
        assert plain(list(loader)) == plain(list(DataLoader(dataset, batch_sampler=batches)))
    assert "parts of the ConcatDataset" in loader.explain()
    baselines = Baselines(dataset, loader._settings, torch.device("cpu"))
    assert {variant.reading for variant in baselines.variants(2)} == {None}


@pytest.mark.parametrize("fields", [["n"], ["n", "x"]], ids=len)
def test_a_callable_under_a_tuple_key_gets_whole_parts(files, fields):
    dataset = StackDataset(files.h5(fields), files.h5(fields))
    with pytest.warns(LoaderWarning, match="gives a callable a whole part"):
        batch = next(iter(load(dataset, 3, transform={(0, 1): lambda part: part[0]})))
    assert plain(batch) == plain([torch.arange(3)] * 2)


@pytest.mark.parametrize("part", [N, X, TensorDataset(torch.tensor(N))], ids=["n", "x", "tensors"])
def test_a_collate_fn_gets_the_samples_of_arrays_as_they_give_them(files, part):
    loader = load(StackDataset(files.h5(), part), collate_fn=lambda samples: type(samples[0][1]))
    with pytest.warns(LoaderWarning, match="Make that part an ArraySource"):
        assert next(iter(loader)) is type(part[0])


@pytest.mark.parametrize("by_key", [False, True])
@pytest.mark.parametrize("form", [np.array, lambda x: [x, N], lambda x: {"a": x}])
def test_text_comes_in_the_container_that_a_data_loader_gives_it(files, form, by_key):
    words = ArraySource(form([f"word {n}" for n in N]))
    dataset = StackDataset(x=files.h5(), y=words) if by_key else StackDataset(files.h5(), words)
    got, want = (next(iter(make(dataset, 3))) for make in (load, DataLoader))
    assert repr(got) == repr(want)


def test_clips_of_text_keep_the_layout_that_a_data_loader_gives_them():
    dataset = StackDataset(Clips(ArraySource({"letter": list("abcd")}), 2))
    with pytest.warns(LoaderWarning, match="several texts"):
        assert list(load(dataset, 3)) == [[{"letter": [("a", "b", "c"), ("b", "c", "d")]}]]


def test_only_a_stack_of_files_is_read_on_into_the_next_epoch(files):
    labels = np.zeros(ROWS)
    loader = load(StackDataset(files.h5(), Subset(ArraySource(labels), N)), 100)
    for value in (1, 2, 3):
        labels += 1
        assert [label.unique().item() for _, label in loader] == [value] * 6
    parts = files.csv(), ArraySource(labels), Numbers(ROWS), labels
    ahead = [reader_of(StackDataset(files.h5(), part)).reads_ahead for part in parts]
    assert ahead == [True, False, False, False]


def test_a_collate_fn_gets_the_samples_of_torch(files):
    dataset = StackDataset(files.h5(["x", "n"]), StackDataset(files.csv(), torch.tensor(N)))
    loader = load(dataset, 3, collate_fn=list)
    assert "read by the batch" in loader.explain()
    assert plain(next(iter(loader))) == plain([dataset[row] for row in range(3)])


@pytest.mark.parametrize("cache", [None, "disk"])
@pytest.mark.parametrize("fields", ["n", {"action": "n"}], ids=["flat", "nested"])
def test_clips_keep_to_the_segments_of_whichever_part_has_them(files, cache, fields):
    stack = StackDataset(frames=files.h5(), actions=files.csv(fields, segment_by="episode"))
    clips = Clips(stack, {"frames": [0, 1], "actions": [1, 2, 3]})
    assert clips.segment_names == list(range(6)) and len(clips) == 6 * 97
    (batch,) = load(pickle.loads(pickle.dumps(clips)), len(clips), shuffle=True, cache=cache)
    actions = (batch["actions"] if fields == "n" else batch["actions"]["action"]).numpy()
    assert sorted(actions[:, 0] - 1) == [n for n in N if n % 100 < 97]
    np.testing.assert_array_equal(batch["frames"], X[actions[:, :2] - 1])
    assert clips.column("n").shape == (len(clips), 3)


@few_blocks
@pytest.mark.parametrize("options", [WINDOWS, {"cache": "host", "shuffle": True}], ids=len)
def test_whole_segments_stand_beside_a_label_for_each_and_are_made_of_stacks(files, options):
    episodes = Segments(StackDataset(files.h5(), files.csv(segment_by="episode")), last=30)
    dataset = StackDataset(rows=episodes, episode=ArraySource(np.arange(6)))
    batches = list(load(dataset, 4, transform={"by4": T.Pad(31)}, **options))
    assert sorted(torch.cat([batch["episode"] for batch in batches])) == list(range(6))
    for batch in batches:
        rows = 100 * batch["episode"].numpy()[:, None] + np.arange(70, 100)
        np.testing.assert_array_equal(batch["rows"][0][:, :30], X[rows])
        np.testing.assert_array_equal(batch["rows"][1], rows)


def test_a_function_gets_fields_of_two_parts_and_the_last_step_gets_the_nested_batch(files):
    dataset = StackDataset(files.h5(["n", "x"]), files.csv("label"))
    steps = {("x", "label"): T.PerSample(lambda x, label: (x * label, label))}
    loader = load(dataset, 100, True, transform=steps, batch_transform=lambda batch: batch[0])
    n, scaled = epoch(loader)
    np.testing.assert_allclose(scaled, X[n] * (n % 3)[:, None], rtol=1e-6)


def test_a_lasting_cache_tells_one_stack_from_another(files, tmp_path):
    def loader(labels):
        dataset = StackDataset(files.h5(), files.csv(labels))
        return load(dataset, 100, cache="disk", cache_dir=tmp_path, cache_key="both")

    for _ in range(2):
        x, n = epoch(loader("n"))
        assert np.array_equal(x, X) and np.array_equal(n, N)
    with pytest.raises(DataError, match="both"):
        list(loader("label"))


def test_segments_clash_only_where_they_matter(files):
    episodes = files.csv(segment_by="episode")
    assert len(Clips(StackDataset(files.cut("even", 200), episodes), 2)) == ROWS - 6
    clashing = StackDataset(files.cut("odd", 250), episodes)
    assert np.array_equal(*epoch(load(clashing, 64, shuffle=True)))
    assert len(Clips(clashing, 2, across_segments=True)) == ROWS - 1
    with pytest.raises(DataError, match=r"clash.*'odd.* row 250, within segment 2 .*200 to 299"):
        Clips(clashing, 2)


def test_equally_many_files_of_other_lengths_are_warned_of(files):
    stack = StackDataset(files.cut("left", 100, 200), files.cut("right", 100, 300))
    with pytest.warns(LoaderWarning, match="segment 1 has 200 rows in .*left.* and 300 in"):
        load(Subset(stack, range(9)), 4)


def test_a_cache_of_stacked_clips_is_warned_of(files):
    with pytest.warns(LoaderWarning, match=r"Use Clips\(StackDataset"):
        load(FORMS["of clips"](files), 4, cache="host")


def test_changes_between_epochs_show(files):
    labels, numbers = torch.zeros(ROWS), Numbers(ROWS)
    dataset = StackDataset(n=numbers, label=labels)
    loader = load(dataset, ROWS)
    for value in (1, 2):
        labels += 1
        assert [batch["label"].unique().item() for batch in loader] == [value]
    dataset.datasets["label"] = N
    assert [batch["label"].tolist() for batch in loader] == [N.tolist()]
    numbers.length += 1
    with pytest.warns(LoaderWarning, match="Dataset 0 of the StackDataset has 601 rows"):
        assert [len(batch["n"]) for batch in loader] == [ROWS]
    numbers.length = 5
    with pytest.raises(DataError, match="has 5 rows, but had 600"):
        list(loader)


def test_compare_transforms_the_fields_of_a_nested_batch(files):
    seen = set()

    def note(batch):
        seen.add(tuple(batch.shape))
        return batch

    dataset = StackDataset(files.h5(["n", "x"]), files.csv("label"))
    loader = load(dataset, 50, transform={"x": note})
    baselines = Baselines(dataset, loader._settings, loader.device)
    baseline = baselines.build(baselines.variants(1)[-1])
    assert plain(list(baseline)) == plain(list(DataLoader(dataset, 50)))
    assert seen == {(50, 32)}
