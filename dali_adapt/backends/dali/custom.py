"""Running a user's own DALI graph, with one row as one sample."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from nvidia.dali import Pipeline, fn
from nvidia.dali.data_node import DataNode

from ...errors import SampleError
from ...order.augmentation import SampleRandomness
from ...rows.conversion import stored_bytes
from ...transforms import Dali
from ...transforms.geometry import Samples
from ..placement import takes_type
from .pipelines import Pipelines, built, names_and_seeds, new_pipeline, run

# An old torch cannot describe these to DALI while they are on the GPU.
_FED_FROM_THE_HOST = (torch.bool, torch.uint16, torch.uint32, torch.uint64)


@dataclass(frozen=True)
class CustomSpec:
    step: Dali
    kind: tuple[str, int]  # a pipeline's input may change neither its type nor its number of axes
    fed_from: str  # "bytes", which stay on the CPU, or "cpu" or "gpu"
    most_samples: int
    on_gpu: bool
    seed: int = 0


class CustomGraph(NamedTuple):
    pipeline: Pipeline
    is_random: bool


def build_custom_graph(spec: CustomSpec, device_id: int | None) -> CustomGraph:
    pipeline = new_pipeline(spec.most_samples, device_id, seed=spec.seed)
    with pipeline:
        # Copied, since an old DALI would hand an untouched input on as its output.
        node = fn.external_source(name="rows", device="gpu" if spec.fed_from == "gpu" else "cpu")
        result = spec.step.graph(node.gpu() if spec.on_gpu and spec.fed_from == "cpu" else node)
        if not isinstance(result, DataNode):
            raise TypeError(f"{spec.step!r} must return one DALI node, not {result!r:.80}")
        pipeline.set_outputs(result.gpu() if spec.on_gpu else result)
    names, seeds = names_and_seeds(pipeline)
    if "rows" not in names:
        raise ValueError(f"{spec.step!r} must compute its result from the node that it gets.")
    if any(seed not in (None, -1) for seed in seeds):
        raise ValueError(
            f"{spec.step!r} gives an operator a seed, so every batch would get the same draws. "
            "Leave seed= out: the loader's own seed fixes them."
        )
    return CustomGraph(pipeline, bool(seeds))


def run_graph(
    pipelines: Pipelines, samples: Any, step: Dali, randomness: SampleRandomness
) -> Samples:
    rows, fed_from = _rows(samples, step)
    kinds = [(str(row.dtype), row.ndim) for row in (rows if isinstance(rows, list) else rows[:1])]
    if len(set(kinds)) > 1:
        wrong = np.array([kind != kinds[0] for kind in kinds])
        raise SampleError(f"{step!r} takes samples of one type and number of axes.", wrong)
    most_samples = 1 << (len(rows) - 1).bit_length()
    spec = CustomSpec(step, kinds[0], fed_from, most_samples, pipelines.on_gpu)
    if fed_from == "gpu":
        torch.cuda.current_stream().synchronize()
    with pipelines.lent(spec, partial(build_custom_graph, spec, pipelines.device_id)) as graph:
        pipeline = graph.pipeline
        if graph.is_random:  # a pipeline's draws would depend on the batches it has seen before
            seeded = replace(spec, seed=randomness.dali_seed(step._stream))
            pipeline = built(partial(build_custom_graph, seeded, pipelines.device_id)).pipeline
        result = run(pipeline, {"rows": rows})
    if len(result) != len(rows):
        raise ValueError(f"{step!r} made {len(result)} samples of {len(rows)}.")
    return result


def _rows(samples: Any, step: Dali) -> tuple[Any, str]:
    first = samples[0]
    if not isinstance(first, torch.Tensor):
        if (wrong := np.array([not isinstance(row, (str, bytes)) for row in samples])).any():
            raise SampleError(f"{step!r} got {samples[wrong.argmax()]!r:.80}.", wrong)
        return [np.frombuffer(stored_bytes(row), np.uint8) for row in samples], "bytes"
    if not takes_type(first.dtype):
        raise ValueError(f"{step!r} cannot take {first.dtype}, which DALI lacks. Cast it first.")
    is_bytes = (first.dtype, first.ndim) == (torch.uint8, 1)
    on_gpu = first.is_cuda and not is_bytes and first.dtype not in _FED_FROM_THE_HOST

    def fed(rows: torch.Tensor) -> Any:
        return rows.contiguous() if on_gpu else rows.contiguous().numpy(force=True)

    rows = list(map(fed, samples)) if isinstance(samples, list) else fed(samples)
    return rows, "gpu" if on_gpu else "bytes" if is_bytes else "cpu"
