"""``dali-adapt bench``: the comparison, on the user's data or on scans that it makes."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
from rich.text import Text

from ..comparison.compare import Benchmark, Comparison, ShowProgress
from ..comparison.timing import TrainingStep
from ..errors import DataError
from ..runtime.formatting import counted, printable, progress_bar
from ..sources.hdf5.source import HDF5Source
from . import plot
from .inspect.command import survey
from .inspect.recipe import Choice, Recipe
from .terminal import console, scratch_folder

_DEMO_SHAPE = (1536, 1, 440, 400)
_DEMO_TITLE = "Made-up scans of 440 x 400 bytes in HDF5, normalized to float32"
_TIMELINE_STEPS = 12


@dataclasses.dataclass(frozen=True)
class BenchOptions:
    data: str | None
    choice: Choice
    batch_size: int
    step_ms: float | None
    seconds: float
    normalize: bool
    memory_limit: str
    as_json: bool
    plot: Path | None


def bench(request: BenchOptions) -> None:
    if request.plot is not None:
        plot.check(request.plot)
    step = _sleeping(request.step_ms / 1e3) if request.step_ms else None
    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(_progress_bar())
        recipe, title = _recipe(request, stack.enter_context(scratch_folder()), progress)
        loader = stack.enter_context(
            recipe.loader(request.batch_size, memory_limit=request.memory_limit)
        )
        with Benchmark(loader, None, request.seconds, step, progress) as benchmark:
            result = benchmark.result(request.seconds, step)
            if request.plot and request.step_ms:
                timelines = _timelines(benchmark, request.step_ms / 1e3, result, request)
        if request.plot and not request.step_ms:
            seconds = max(1e-3, request.batch_size / result.baseline_rows_per_second)
            progress("Running a loop for the timeline", 0.95)
            # With a step, another DataLoader may be the best.
            with Benchmark(loader, None, request.seconds, _sleeping(seconds)) as benchmark:
                timelines = _timelines(benchmark, seconds, result, request)
        rows = len(loader.dataset)
    facts = {"data": title, "fields": recipe.fields, "rows": rows, "batch_size": request.batch_size}
    if request.as_json:
        figures = {"speedup": result.speedup, **dataclasses.asdict(result)}
        print(json.dumps({**facts, "step_ms": request.step_ms, **figures}, indent=2))
    else:
        out, fields = console(), printable(repr(recipe.fields))
        out.print(Text(printable(title), "bold"), soft_wrap=True)
        fields = fields if len(fields) < 200 else f"{fields[:200]}..."
        out.print(
            f"{counted(rows, 'row')} of {fields}, shuffled, in batches of {request.batch_size}\n"
        )
        out.print(str(result), soft_wrap=True)
    if request.plot is not None:
        plot.save(request.plot, title, result, timelines)


def _recipe(request: BenchOptions, folder: Path, progress: ShowProgress) -> tuple[Recipe, str]:
    if request.data is None:
        if any(request.choice):
            raise ValueError("--fields, --group, --query and --key need DATA, given before them.")
        progress("Making scans to read", 0)
        path = _write_scans(folder / "scans.h5")
        recipe = Recipe(HDF5Source, (path,), ["inputs", "labels"]).tried()
        return _normalized(recipe), _DEMO_TITLE
    progress("Looking at the data", 0)
    found = survey(request.data, request.choice, listing=False)
    if found.recipe is None or not len(found.recipe.source or ()):
        why = f" {found.remarks[0]}" if found.remarks else ""
        raise DataError(f"{found.title} has no rows that can be loaded.{why}")
    recipe = _normalized(found.recipe) if request.normalize else found.recipe
    parts = [found.title, *recipe.arguments[1:]]
    if group := recipe.options.get("group"):
        parts.append(f"group {group!r}")
    return recipe, ", ".join(parts)


def _normalized(recipe: Recipe) -> Recipe:
    first = [*recipe.steps.get(0, []), ("Normalize", (110, 50))]  # any statistics cost the same
    return dataclasses.replace(recipe, steps={**recipe.steps, 0: first})


def _write_scans(path: Path) -> Path:
    random = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        file["labels"] = random.integers(0, 10, _DEMO_SHAPE[0])
        inputs = file.create_dataset("inputs", _DEMO_SHAPE, np.uint8)
        for start in range(0, len(inputs), 64):
            inputs[start : start + 64] = random.integers(0, 256, (64, *_DEMO_SHAPE[1:]), np.uint8)
    return path


def _sleeping(seconds: float) -> TrainingStep:
    """Like a step on a GPU, it leaves the processor free."""
    return lambda _: time.sleep(seconds)


def _timelines(
    benchmark: Benchmark, seconds: float, result: Comparison, request: BenchOptions
) -> plot.Timelines:
    batch_seconds = request.batch_size / result.baseline_rows_per_second
    for runner in (benchmark.theirs, benchmark.ours):
        runner.turn(_TIMELINE_STEPS * (seconds + batch_seconds), _sleeping(seconds))
    names = benchmark.baseline_name, result.name
    return plot.Timelines(names, (benchmark.theirs.moments, benchmark.ours.moments), seconds)


@contextlib.contextmanager
def _progress_bar() -> Iterator[ShowProgress]:
    """It is drawn only between timed runs."""
    hidden = not (sys.stderr.isatty() and sys.stdout.isatty())
    size = {"ncols": 80, "nrows": 24}  # tqdm draws nothing on a terminal that reports none
    with progress_bar(
        total=1, bar_format="{l_bar}{bar}|", leave=False, disable=hidden, **size
    ) as bar:

        def show(doing: str, done: float) -> None:
            bar.n = done
            bar.set_description(doing)

        yield show
