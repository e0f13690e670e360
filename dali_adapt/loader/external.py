"""A source as a callback for ``external_source``, in a DALI pipeline of the user's own."""

from __future__ import annotations

import os
import threading
from functools import partial
from typing import Any, Literal, Protocol

import numpy as np
from torch.utils.data import Dataset

from ..errors import DataError, warn, whole_number
from ..order.position import Epoch, Position
from ..pickles import Pickled
from ..rows.dtypes import BFLOAT16, RowType
from ..rows.ragged import RaggedRows
from ..rows.ranges import bounds_of
from ..rows.slab import Rows
from ..sources.wrappers import require_reader
from . import arguments
from .any_step import StepReader
from .loader import DaliLoader
from .snapshot import DatasetSnapshot


class BatchInfo(Protocol):
    """What DALI passes to a callback that has `batch_info=True`."""

    iteration: int
    epoch_idx: int


class ExternalSource(Pickled):
    """Make a source the input of a DALI pipeline that you write yourself.

    Pass it to `fn.external_source` with `batch=True` and `batch_info=True`. At each iteration of
    each epoch, it gives the rows that a `DaliLoader` with the same arguments gives. The pipeline
    gets one output per field. A sample of strings or bytes is a uint8 array, with strings in UTF-8.

    A batch depends only on its iteration and its epoch. So the callback also works with
    `parallel=True` and with DALI's checkpoints.

    Args:
        source: A source or a `TensorDataset`, or a `Subset`, `ConcatDataset` or `StackDataset` of
            those.
        batch_size: The number of rows per batch. The pipeline's batch size must be at least that.
        shuffle: Whether each epoch has a new random order.
        seed: Fixes the order. All ranks need the same seed, and so does a run that resumes.
        drop_last: Whether to leave out the last batch of an epoch if it is short.
        shard: `(rank, world_size)` gives this process its part of each epoch. True takes those two
            numbers from the `torch.distributed` group, which must be running already. False gives
            all rows.
        remainder: What `shard` does if the rows do not divide evenly: `"pad"` repeats rows,
            `"drop"` drops rows, and `"keep"` lets ranks differ by one batch.
        memory_limit: The most memory for decoded rows and buffers, in each process that calls the
            callback, as bytes or as a string such as `"500MB"`.

    Raises:
        TypeError: If `source` is an ordinary Dataset, or has a field that DALI cannot take: complex
            or bfloat16 numbers, or several strings or variable-length rows per sample.
        ValueError: If an argument has a wrong value.

    Examples:
        >>> import numpy as np
        >>> from nvidia.dali import fn, pipeline_def
        >>> from dali_adapt import ArraySource, ExternalSource
        >>> rows = ExternalSource(ArraySource(np.arange(10)), 4)
        >>> @pipeline_def(batch_size=4, num_threads=1, device_id=None)
        ... def doubled():
        ...     (x,) = fn.external_source(rows, rows.num_outputs, batch=True, batch_info=True)
        ...     return 2 * x
        >>> doubled().run()[0].as_array().tolist()
        [0, 2, 4, 6]
    """

    _not_pickled = ("_by_process",)

    def __init__(
        self,
        source: Dataset[Any],
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        shard: bool | tuple[int, int] = False,
        remainder: Literal["pad", "drop", "keep"] = "pad",
        memory_limit: int | str = "2GiB",
    ) -> None:
        reader = require_reader(source, "ExternalSource")
        for kind, label in zip(reader.types, reader.labels, strict=True):
            if kind is not None:
                _check_type(kind, label)
        loader = DaliLoader(
            source,
            whole_number("batch_size", batch_size, least=1),
            shuffle,
            drop_last=drop_last,
            device="cpu",
            backend="torch",
            seed=whole_number("seed", seed),
            memory_limit=memory_limit,
            shard=shard,
            remainder=remainder,
        )
        if problem := arguments.ranks_problem(source, loader._settings):
            warn(problem)
        if shard is True:  # DALI's workers belong to no process group
            loader = loader._copy_with(loader._seed, shard=tuple(loader._shard()[:2]))
        if loader._snapshot().reader is None:
            raise TypeError("ExternalSource takes plain tensors that do not require gradients")
        self._loader = loader  # which is never iterated: it holds the arguments and the order
        loader._snapshot().budget  # noqa: B018  (its warnings come here, and not from a worker)

    @property
    def num_outputs(self) -> int:
        """The number of fields. Pass it to `fn.external_source` as `num_outputs`."""
        reader = self._loader._snapshot().reader
        assert reader is not None
        return len(reader.fields)

    @property
    def steps(self) -> int:
        """The number of batches that this rank gets per epoch."""
        return len(self._loader)

    def __call__(self, batch_info: BatchInfo) -> list[Any]:
        """Return one batch. DALI calls this method.

        Args:
            batch_info: DALI's `BatchInfo`, whose `iteration` and `epoch_idx` choose the batch.

        Returns:
            A list with one entry per field. An entry is a NumPy array, or a list of arrays for
            variable-length rows, strings and bytes.

        Raises:
            StopIteration: If `iteration` is `steps` or more, which ends DALI's epoch.
            TypeError: If `fn.external_source` was not given `batch=True` and `batch_info=True`.
            DataError: If a row cannot be read, or a string is missing and the source has no `fill`.
        """
        if hasattr(batch_info, "idx_in_batch") or not hasattr(batch_info, "epoch_idx"):
            raise TypeError(
                "An ExternalSource gives whole batches, and needs to know their epoch. Pass "
                "batch=True and batch_info=True to fn.external_source."
            )
        # Threads and locks do not come along in a fork.
        by_process: dict[int, _Serving] = vars(self).setdefault("_by_process", {})
        serving = by_process.get(os.getpid()) or by_process.setdefault(os.getpid(), _Serving())
        with serving.lock:
            return serving.batch(self._loader, batch_info.epoch_idx, batch_info.iteration)

    def __repr__(self) -> str:
        return f"ExternalSource({self._loader.dataset!r}, batch_size={self._loader.batch_size})"


class _Serving:
    """What one process keeps from call to call."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._reading: tuple[DatasetSnapshot, StepReader] | None = None
        self._epoch: Epoch | None = None
        self._steps = 0

    def batch(self, loader: DaliLoader, epoch: int, step: int) -> list[Any]:
        if self._epoch is None or self._epoch.seed.epoch != epoch:
            self._begin(loader, whole_number("epoch_idx", epoch, least=0))
        if whole_number("iteration", step, least=0) >= self._steps:
            raise StopIteration
        assert self._reading is not None and self._epoch is not None
        try:
            return self._reading[1].batch(self._epoch, step)
        except StopIteration as error:  # it would end the epoch without a word
            raise RuntimeError("A source raised StopIteration") from error

    def _begin(self, loader: DaliLoader, epoch: int) -> None:
        self._epoch, snapshot, settings = None, loader._snapshot(), loader._settings
        if self._reading is None or self._reading[0] is not snapshot:
            assert snapshot.reader is not None
            self._reading = None  # free the old windows first
            deliver = partial(_for_dali, snapshot.reader.labels)
            self._reading = (
                snapshot,
                StepReader(snapshot.reader, snapshot.budget, settings, deliver),
            )
        self._steps = settings.steps(loader._shard().count(snapshot.length))
        self._epoch = loader._epoch_at(Position(epoch), snapshot)


def _check_type(kind: RowType, label: str) -> None:
    if kind.dtype == BFLOAT16 or kind.dtype.kind == "c":
        raise TypeError(
            f"DALI has no type for {label}, which is {kind}. Leave the field out, store it as "
            "float32, or use a DaliLoader."
        )
    if kind.dtype.hasobject and kind.shape:
        raise _several_in_a_sample(label)


def _several_in_a_sample(label: str) -> TypeError:
    return TypeError(
        f"A sample of {label} is several texts or variable-length rows, and DALI takes one array "
        "for each sample. Leave the field out, or use a DaliLoader."
    )


def _for_dali(labels: list[str], index: int, found: Rows, rows: np.ndarray) -> Any:
    """An array or a list of arrays, which nothing else refers to."""
    label = labels[index]
    _check_type(found.row_type, label)
    if isinstance(found, RaggedRows):
        found = found.compacted()
        _check_type(RowType(found.dtype, ()), label)
        arrays = found._replace(values=found.values.copy()).gather().tolist()
        axes = found.shapes.shape[-1]  # an empty list has one, and DALI wants all rows alike
        return [row if row.size or row.ndim == axes else row.reshape([0] * axes) for row in arrays]
    values = found.gather()
    if not values.dtype.hasobject:
        return np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    texts = [v.encode(errors="surrogatepass") if isinstance(v, str) else v for v in values.tolist()]
    if None in texts:
        raise DataError(
            f"{label} has no value in row {rows[texts.index(None)]}, and DALI has no way to say "
            "so. Give the source a value for it with fill=."
        )
    if isinstance(texts[0], list):
        raise _several_in_a_sample(label)
    joined = np.frombuffer(bytearray().join(texts), np.uint8)
    return [joined[start:stop] for start, stop in bounds_of(list(map(len, texts)))]
