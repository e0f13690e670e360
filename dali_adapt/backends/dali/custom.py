"""Running a user's own DALI graph, with one row as one sample."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from nvidia.dali import Pipeline, fn
from nvidia.dali.data_node import DataNode

from ...errors import SampleError
from ...order.augmentation import SampleRandomness
from ...rows.conversion import stored_bytes
from ...runtime.streams import wait_for_stream
from ...transforms import Dali
from ...transforms.geometry import Samples
from ..placement import takes_type
from .pipelines import (
    Pipelines,
    decoder_threads,
    feed_state,
    names_and_seeds,
    new_pipeline,
    operators_that_take_a_state,
    run,
)
from .seeds import first_states, operator_seeds, places_among_seeds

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
    states: Literal["own", "shown", "fed"] = "own"  # of its random operators' generators


class CustomGraph(NamedTuple):
    pipeline: Pipeline
    random_count: int  # of operators
    settable: list[str]  # the names of those whose generator can be set


def build_custom_graph(spec: CustomSpec, device_id: int | None) -> CustomGraph:
    threads, shown = decoder_threads() if spec.on_gpu else 1, spec.states == "shown"
    pipeline = new_pipeline(
        spec.most_samples, device_id, threads, spec.seed, enable_checkpointing=shown
    )
    with pipeline:
        # Copied, since an old DALI would hand an untouched input on as its output.
        node = fn.external_source(name="rows", device="gpu" if spec.fed_from == "gpu" else "cpu")
        result = spec.step.graph(node.gpu() if spec.on_gpu and spec.fed_from == "cpu" else node)
        if not isinstance(result, DataNode):
            raise TypeError(f"{spec.step!r} must return one DALI node, not {result!r:.80}")
        settable = operators_that_take_a_state(result)
        if spec.states == "fed":
            for number, operator in enumerate(settable):
                feed_state(operator, fn.external_source(name=f"state{number}"))
        pipeline.set_outputs(result.gpu() if spec.on_gpu else result)
    names, seeds = names_and_seeds(pipeline)
    if "rows" not in names:
        raise ValueError(f"{spec.step!r} must compute its result from the node that it gets.")
    if any(seed not in (None, -1) for seed in seeds):
        raise ValueError(
            f"{spec.step!r} gives an operator a seed, so every batch would get the same draws. "
            "Leave seed= out: the loader's own seed fixes them."
        )
    return CustomGraph(pipeline, len(seeds), [operator.name for operator in settable])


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
        wait_for_stream()
    if spec not in pipelines.notes:
        pipelines.notes[spec] = _seed_places(pipelines, spec)
    inputs = {"rows": rows}
    # Left to itself, a pipeline would draw according to the batches that it has seen before.
    if (places := pipelines.notes[spec]) is None:
        seeded = replace(spec, seed=randomness.dali_seed(step._stream))
        with pipelines.turn:
            graph = pipelines.built(partial(build_custom_graph, seeded))
            result = run(graph.pipeline, inputs, pipelines.gpu)
    else:
        seeds = operator_seeds(randomness.dali_seed(step._stream)) if places else []
        for number, place in enumerate(places):
            inputs[f"state{number}"] = first_states(seeds[place], len(rows))
        fed = replace(spec, states="fed")
        with pipelines.lent(fed, partial(build_custom_graph, fed)) as graph:
            result = run(graph.pipeline, inputs, pipelines.gpu)
    if len(result) != len(rows):
        raise ValueError(f"{step!r} made {len(result)} samples of {len(rows)}.")
    return result


def _seed_places(pipelines: Pipelines, spec: CustomSpec) -> list[int] | None:
    """Which of a pipeline's seeds each random operator gets, as DALI itself shows it.

    None where that cannot be told or set, so that each batch needs a new pipeline.
    """
    graph = pipelines.defined(partial(build_custom_graph, spec))
    if graph.random_count != len(graph.settable):
        return None
    if not graph.random_count:
        return []
    try:
        graph = pipelines.built(partial(build_custom_graph, replace(spec, states="shown")))
        return places_among_seeds(graph.pipeline.checkpoint(), graph.settable, spec.seed)
    except RuntimeError:  # an operator has no checkpoints; any other cause will recur
        return None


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
