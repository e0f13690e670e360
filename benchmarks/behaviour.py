"""What each loader does, feature by feature, found by running it: python -m benchmarks.behaviour

Every loader gets the same function from row numbers to a batch, and shuffles with its own means
where it has any. Each is set up as its documentation advises for the features that are tried.
"""

from __future__ import annotations

import gc
import itertools
import logging
import multiprocessing
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from dali_adapt import DaliLoader, Source

from .peers import Shuffled
from .workload import worker_options

ROWS, BATCH_SIZE = 124, 10  # the ranks divide the rows, so that none is repeated as padding
_BAD_ROW, _SAVED_AFTER = 57, 2
Shard = tuple[int, int]  # a rank, and the number of ranks


class UnreadableRow(Exception):
    pass


class Rows(Dataset[Any]):
    """A row's value is its number. Reads are counted, also those of worker processes."""

    def __init__(self, fails: bool = False) -> None:
        self._fails, self.reads = fails, multiprocessing.Value("i", 0)

    def __len__(self) -> int:
        return ROWS

    def __getitems__(self, rows: Sequence[int]) -> np.ndarray:
        with self.reads.get_lock():
            self.reads.value += len(rows)
        if self._fails and _BAD_ROW in rows:
            raise UnreadableRow(f"row {_BAD_ROW}")
        return np.array(rows, np.int64)


def _ours(rows: Rows, batch_size: int, shard: Shard) -> Any:
    class Numbers(Source):
        def __len__(self) -> int:
            return ROWS

        def read(self, wanted: Any, names: Any) -> Any:
            return {"x": rows.__getitems__(wanted)}

    return DaliLoader(Numbers("x"), batch_size, True, seed=0, device="cpu", shard=shard)


def _with_workers(kind: Any, rows: Rows, batch_size: int, sampler: Any) -> Any:
    """``sampler`` is None on one rank, where the loader shuffles by itself."""
    options = {"collate_fn": np.asarray, "generator": torch.Generator().manual_seed(0)}
    return kind(rows, batch_size, sampler is None, sampler, **options, **worker_options(2))


def _data_loader(rows: Rows, batch_size: int, shard: Shard) -> Any:
    rank, ranks = shard
    sampler = DistributedSampler(rows, ranks, rank) if ranks > 1 else None
    return _with_workers(DataLoader, rows, batch_size, sampler)


def _stateful(rows: Rows, batch_size: int, shard: Shard) -> Any:
    from torchdata.stateful_dataloader import StatefulDataLoader
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    rank, ranks = shard
    sampler = StatefulDistributedSampler(rows, ranks, rank) if ranks > 1 else None
    return _with_workers(StatefulDataLoader, rows, batch_size, sampler)


def _nodes(rows: Rows, batch_size: int, shard: Shard) -> Any:
    from torchdata.nodes import Batcher, Loader, ParallelMapper, SamplerWrapper

    rank, ranks = shard
    batches = Batcher(
        SamplerWrapper(DistributedSampler(rows, ranks, rank)), batch_size, drop_last=False
    )
    return Loader(ParallelMapper(batches, rows.__getitems__, 2, method="thread"))


class _Spdl:
    """It has no state to save, so it is never tried on several ranks."""

    def __init__(self, rows: Rows, batch_size: int, shard: Shard) -> None:
        from spdl.pipeline import PipelineBuilder

        builder = PipelineBuilder().add_source(Shuffled(ROWS, batch_size), continuous=True)
        builder = builder.pipe(rows.__getitems__, concurrency=2, output_order="input").add_sink(4)
        # By default a batch that fails is logged and left out.
        self._pipeline = builder.build(num_threads=2, max_failures=0)
        self._pipeline.start()
        self.close = self._pipeline.stop

    def __iter__(self) -> Iterator[Any]:
        return self._pipeline.get_iterator(timeout=10)


LOADERS: dict[str, Callable[[Rows, int, Shard], Any]] = {
    "DaliLoader": _ours,
    "DataLoader": _data_loader,
    "StatefulDataLoader": _stateful,
    "torchdata.nodes": _nodes,
    "SPDL": _Spdl,
}
Make = Callable[..., Any]


def _numbers(batches: Any) -> list[int]:
    return [row for batch in batches for row in batch.tolist()]


def _is_whole(numbers: list[int]) -> bool:
    return sorted(numbers) == list(range(ROWS))


def whole_epochs(make: Make) -> bool:
    """Each epoch has every row once, in a new order"""
    loader = make(Rows())
    first, second = _numbers(loader), _numbers(loader)
    return _is_whole(first) and _is_whole(second) and first != second


def reads_ahead(make: Make) -> bool:
    """The next epoch is read before the loop asks for it"""
    loader = make(rows := Rows())
    _numbers(loader)
    time.sleep(0.5)
    return rows.reads.value > ROWS


def _past_a_failure(make: Make) -> tuple[list[Exception], list[int]]:
    batches, errors, numbers = iter(make(Rows(fails=True))), [], []
    for _ in range(-(-ROWS // BATCH_SIZE)):
        try:
            numbers += next(batches).tolist()
        except StopIteration:
            break
        except Exception as error:
            errors.append(error)
    return errors, numbers


def keeps_the_exception(make: Make) -> bool:
    """A failed read raises its own exception type in the loop"""
    errors, _ = _past_a_failure(make)
    return bool(errors) and isinstance(errors[0], UnreadableRow)


def goes_on(make: Make) -> bool:
    """After the exception, the loop can take the epoch's other batches"""
    errors, numbers = _past_a_failure(make)
    return len(errors) == 1 and len(set(numbers)) >= ROWS - BATCH_SIZE


def _resumes(make: Make, new_batch_size: int, old_ranks: int, new_ranks: int) -> bool:
    old = [make(Rows(), BATCH_SIZE, (rank, old_ranks)) for rank in range(old_ranks)]
    if not hasattr(old[0], "state_dict"):
        return False
    batches = [batch for loader in old for batch in itertools.islice(loader, _SAVED_AFTER)]
    for rank in range(new_ranks):
        resumed = make(Rows(), new_batch_size, (rank, new_ranks))
        resumed.load_state_dict(old[rank % old_ranks].state_dict())
        batches += resumed
    return _is_whole(_numbers(batches))


def resumes(make: Make) -> bool:
    """A state saved within an epoch resumes with exactly the remaining rows"""
    return _resumes(make, BATCH_SIZE, 1, 1) and _resumes(make, BATCH_SIZE, 2, 2)


def resumes_with_another_batch_size(make: Make) -> bool:
    """It also resumes exactly with another batch size"""
    return _resumes(make, BATCH_SIZE - 3, 1, 1)


def resumes_on_more_ranks(make: Make) -> bool:
    """It also resumes exactly on four ranks after two"""
    return _resumes(make, BATCH_SIZE, 2, 4)


FEATURES = [
    whole_epochs,
    reads_ahead,
    keeps_the_exception,
    goes_on,
    resumes,
    resumes_with_another_batch_size,
    resumes_on_more_ranks,
]


def has(feature: Callable[[Make], bool], build: Callable[[Rows, int, Shard], Any]) -> bool:
    made = []

    def make(rows: Rows, batch_size: int = BATCH_SIZE, shard: Shard = (0, 1)) -> Any:
        made.append(build(rows, batch_size, shard))
        return made[-1]

    try:
        return feature(make)
    finally:
        for loader in made:
            getattr(loader, "close", lambda: None)()
        made.clear()
        gc.collect()  # or the next DataLoader's workers would inherit this one's iterator


def main() -> None:
    logging.disable(logging.ERROR)  # the failures are made on purpose
    warnings.simplefilter("ignore")
    print(f"| Feature | {' | '.join(LOADERS)} |\n|---|{'---|' * len(LOADERS)}")
    for feature in FEATURES:
        answers = ["yes" if has(feature, build) else "no" for build in LOADERS.values()]
        print(f"| {feature.__doc__}. | {' | '.join(answers)} |", flush=True)


if __name__ == "__main__":
    main()
