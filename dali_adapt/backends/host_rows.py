"""Running the steps before a per-sample function, whose results are rows again, not batches."""

from __future__ import annotations

from typing import Any

from ..order.augmentation import SampleNumbers
from ..rows.dense import DenseRows
from ..rows.dtypes import as_array, objects
from ..rows.ragged import RaggedRows
from ..rows.slab import Rows, concatenate
from ..runtime.allowance import reserve
from ..transforms.chain import TransformChain
from .base import Backend
from .images import Decoding, opened_files, places_from
from .padding import UnevenBatches
from .placement import Plan, Stage
from .run import Run


def host_rows(
    rows: Rows, chain: TransformChain, sizes: list[int], backend: Backend, numbers: SampleNumbers
) -> Rows:
    """``backend`` is one for the CPU. The samples may differ in shape."""
    if not chain.steps:
        return rows
    plan = backend.plan(chain, rows.row_type, False)
    chain.check_range(rows)
    whole = Run(backend, chain, sizes, numbers)
    if not (chain.by_sample and plan.by_batch):
        return _transformed(whole, rows, plan)
    parts = []
    for places, run in whole.each_batch():
        if places.stop > places.start:
            with places_from(places.start):
                parts.append(_transformed(run, rows.take(places), plan))
            reserve(parts[-1].nbytes)
    return concatenate(parts, backend.allocate)


def _transformed(run: Run, rows: Rows, plan: Plan) -> Rows:
    chain, stages = run.chain, plan.stages
    randomness = run.randomness()
    if not chain.pad and any(stage.work == "batches" for stage in stages):  # they need not stack
        stages = [stage for stage in stages if stage.work == "encode"]
        stages += [Stage("ragged", chain.before_pad)] if chain.before_pad else []
    if chain.decodes:
        with chain.naming_the_field():
            files = opened_files(rows, chain)
            value: Any = Decoding(run.through, plan, chain).samples(files, randomness)
    else:
        value = run.through(rows, stages, randomness)
    if isinstance(value, UnevenBatches):
        return concatenate(list(map(DenseRows, value.pieces)), run.backend.allocate)
    if isinstance(value, (DenseRows, RaggedRows)):
        return value
    if isinstance(value, list):
        return RaggedRows.of(objects(list(map(as_array, value))))
    return DenseRows.of_tensor(value)
