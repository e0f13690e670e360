"""``compare``: choosing the baseline, the rounds, and their result."""

from __future__ import annotations

import contextlib
import copy
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..backends.placement import KERNEL
from ..kernels.library import wait_for_kernels
from ..loader.explain import executors
from ..loader.loader import DaliLoader
from ..runtime.formatting import Report, factor, three_figures
from ..runtime.machine import usable_cores
from ..runtime.torch_private import take_persistent_iterator
from .baselines import Baselines, Variant
from .restoring import can_be_used_up, undone_afterwards
from .timing import Runner, Timing, TrainingStep

_NEAR_THE_LIMIT = 0.9
_ROUNDS, _FEWEST_ROUNDS = 5, 2
_HOPELESS = 3  # a way of reading that is so many times slower gets no further trial

ShowProgress = Callable[[str, float], None]  # what is under way, and the share that is done


def compare(
    loader: Iterable[Any],
    baseline: Iterable[Any] | None = None,
    *,
    seconds: float = 5.0,
    step: TrainingStep | None = None,
) -> Comparison:
    """Measure how fast a loader is beside a baseline, which by default is the best DataLoader.

    Both are warmed up, and then timed in up to five alternating rounds. The loader's position and
    `stats()`, the global random generators, and the attributes of a sampler or an ordinary Dataset
    are restored afterwards. State that is nested more deeply in those objects is not restored.

    Args:
        loader: A `DaliLoader`. With a `baseline`, it may be anything that yields batches and can
            be iterated repeatedly.
        baseline: Anything that yields batches and can be iterated repeatedly. Its tensors are
            moved to the loader's device. None tries several DataLoaders with the loader's data,
            order and transforms, and takes the fastest.
        seconds: How long the two are timed for, together. Warming up and choosing the baseline
            take extra time.
        step: A function that is called with each batch, such as your training step. The speeds
            then include it, and it is also timed alone. A real step trains your model meanwhile.
            None times the loading alone.

    Returns:
        The two speeds and their ratio. Printing the result shows a table.

    Raises:
        TypeError: If an argument has the wrong type, `loader` or `baseline` is an iterator, or
            `loader` is not a `DaliLoader` and has no `baseline`.
        ValueError: If `seconds` is not positive, if no DataLoader can read the data, or if a
            sampler or an `IterableDataset` holds an iterator, which timing would use up.

    Examples:
        >>> import torch
        >>> from torch.utils.data import DataLoader, TensorDataset
        >>> from dali_adapt import DaliLoader, compare
        >>> dataset = TensorDataset(torch.ones(1024, 16))
        >>> result = compare(DaliLoader(dataset, 64), DataLoader(dataset, 64), seconds=0.1)
        >>> result.baseline_name
        'DataLoader (0 workers)'
        >>> result.speedup > 0
        True
    """
    if isinstance(seconds, bool) or not isinstance(seconds, (int, float)):
        raise TypeError(f"seconds must be a number, not {seconds!r}")
    if not 0 < seconds < math.inf:
        raise ValueError(f"seconds must be above 0, not {seconds!r}")
    if step is not None and not callable(step):
        raise TypeError(f"step must be a function that takes a batch, not {step!r}")
    with Benchmark(loader, baseline, seconds, step) as benchmark:
        return benchmark.result(seconds, step)


class Benchmark(contextlib.ExitStack):
    """Both sides, warmed up. Leaving it puts back whatever iterating has changed."""

    def __init__(
        self,
        loader: Any,
        baseline: Any,
        seconds: float,
        step: TrainingStep | None,
        progress: ShowProgress = lambda *_: None,
    ) -> None:
        super().__init__()
        self._progress = progress
        self._twins: list[DaliLoader] = []
        _check(loader, baseline)
        try:
            self.enter_context(undone_afterwards([loader, baseline]))
            self.device = loader.device if isinstance(loader, DaliLoader) else torch.device("cpu")
            self.ours, self._name = self._runner(loader, True)
            progress("Loading the kernels", 0)
            wait_for_kernels()
            progress("Warming up", 0)
            self.ours.turn(seconds / 10, step)
            if baseline is None:
                self.theirs, self.baseline_name = self._best_baseline(loader, seconds / 12, step)
            else:
                self.theirs, self.baseline_name = self._runner(baseline, baseline is not loader)
            self.theirs.turn(seconds / 20, step)
            self.ours.turn(seconds / 20, step)
        except BaseException:
            self.close()
            raise

    def result(self, seconds: float, step: TrainingStep | None) -> Comparison:
        """Time both sides in alternating rounds, for ``seconds`` in all."""
        turns: dict[Runner, list[Timing]] = {self.ours: [], self.theirs: []}
        deadline = time.perf_counter() + 2 * seconds
        for number in range(_ROUNDS):
            self._progress("Timing both", 0.5 + number / _ROUNDS / 2)
            for runner in reversed(turns) if number % 2 else turns:
                turns[runner].append(runner.turn(seconds / _ROUNDS / 2, step))
            if number + 1 >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
                break
        ours, theirs = (Timing(*map(sum, zip(*own, strict=True))) for own in turns.values())
        alone = (
            max(self.ours.step_alone(seconds / 10, step), ours.rate, theirs.rate) if step else None
        )
        return Comparison(
            rows_per_second=ours.rate,
            baseline_rows_per_second=theirs.rate,
            name=self._name,
            baseline_name=self.baseline_name,
            round_speedups=tuple(a.rate / b.rate for a, b in zip(*turns.values(), strict=True)),
            step_rows_per_second=alone,
            advice=self._twins[0].stats().advice if self._name.startswith("DaliLoader") else "",
            caveat=" ".join(dict.fromkeys(filter(None, map(_caveat, self._twins)))),
        )

    def _runner(self, given: Any, borrow: bool) -> tuple[Runner, str]:
        if isinstance(given, DaliLoader):
            twin = self.enter_context(given._stand_in(borrow))
            self._twins.append(twin)
            processes = twin.num_workers if twin._snapshot().reader is None else 0
            runner = Runner(twin, given.device, processes=processes, paused=twin._paused)
            who = executors(twin._snapshot(), twin._settings, twin._choice)
            runs = " and ".join(one for one in who if one != "a view") if KERNEL in who else ""
            name = f"DaliLoader ({runs or given.backend} on {given.device})"
        else:
            workers = getattr(given, "num_workers", 0)
            # A copy has persistent workers of its own, and leaves the user's where they are.
            own = copy.copy(given) if isinstance(given, DataLoader) else given
            if own is not given:
                take_persistent_iterator(own)
            runner = Runner(own, self.device, moves=True, processes=workers)
            name = type(given).__name__ + ("" if own is given else f" ({workers} workers)")
        self.callback(runner.close)
        return runner, name

    def _best_baseline(
        self, loader: Any, seconds: float, step: TrainingStep | None
    ) -> tuple[Runner, str]:
        baselines, cores = Baselines(loader.dataset, loader._settings, self.device), usable_cores()
        rates: dict[Variant, float] = {}
        errors: list[str] = []

        def runner_of(variant: Variant) -> Runner:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This DataLoader will create")
                return Runner(baselines.build(variant), self.device, processes=variant.workers)

        def trial(variant: Variant) -> None:
            self._progress("Choosing the best DataLoader", min(0.5, 0.05 + len(rates) / 16))
            try:
                with contextlib.closing(runner_of(variant)) as runner:
                    rates[variant] = runner.trial(seconds, step)
            except Exception as error:  # such as a Dataset that does not survive in a worker
                errors.append(f"{type(error).__name__}: {error}")

        for variant in baselines.variants(cores):
            alike = [
                rate for v, rate in rates.items() if v.reading is variant.reading and v.workers
            ]
            if not (variant.workers and alike and max(alike) * _HOPELESS < max(rates.values())):
                trial(variant)
        if not rates:
            raise ValueError(
                f"No DataLoader gets through this data ({errors[-1]}). Give compare a baseline."
            )
        parallel = max(rates, key=lambda variant: (variant.workers > 0, rates[variant]))
        for workers in baselines.other_worker_counts(cores):
            trial(parallel._replace(workers=workers))
        best = max(rates, key=rates.__getitem__)
        runner = runner_of(best)
        self.callback(runner.close)
        return runner, f"DataLoader ({best})"


def _caveat(loader: DaliLoader) -> str | None:
    if cache := loader._settings.cache:
        return f'With cache="{cache}" the rows are read once, and that is not timed.'
    snapshot = loader._snapshot()
    if snapshot.reader is not None and (snapshot.budget.resident and not snapshot.budget.windowed):
        return (
            "The data fits in memory_limit, so it is decoded or read once and kept. For the speed "
            "on more data than that, lower memory_limit."
        )
    return None


def _check(loader: Any, baseline: Any) -> None:
    for name, given in (("loader", loader), ("baseline", baseline)):
        if name == "baseline" and given is None:
            if not isinstance(loader, DaliLoader):
                raise TypeError(f"A {type(loader).__name__} needs a baseline to be compared with.")
            continue
        if not isinstance(given, Iterable) or isinstance(given, (Iterator, str)):
            raise TypeError(
                f"{name} must be a loader, which can be iterated again and again, not a "
                f"{type(given).__name__}"
            )
        if can_be_used_up(given):
            raise ValueError(
                f"The {name}'s sampler or stream holds an iterator, which compare would use up."
            )


@dataclass(frozen=True, repr=False)
class Comparison(Report):
    """The speeds of a loader and its baseline. `compare` returns it.

    Printing the object shows a table and a verdict, in a notebook too. Rows are counted along the
    first axis of a batch's first field, or by `batch_size` where that axis is longer.

    Attributes:
        rows_per_second: The speed of the loader.
        baseline_rows_per_second: The speed of the baseline.
        name: The loader's name, with its backend and device.
        baseline_name: The baseline's name, with how it was set up.
        round_speedups: The speedup in each round, which shows how much the measurement varies.
        step_rows_per_second: The speed of `step` alone, on batches that are loaded already. No
            loader can exceed it. It is None if `compare` had no `step`.
        advice: The advice of the loader's `stats()` for the time that it was measured.
        caveat: What the speeds leave out, such as the filling of a cache. It may be empty.

    Examples:
        >>> import torch
        >>> from torch.utils.data import DataLoader, TensorDataset
        >>> from dali_adapt import DaliLoader, compare
        >>> dataset = TensorDataset(torch.ones(1024, 16))
        >>> result = compare(DaliLoader(dataset, 64), DataLoader(dataset, 64), seconds=0.1)
        >>> print(result)  # doctest: +ELLIPSIS, +NORMALIZE_WHITESPACE
        rows/s  speedup
        DataLoader (0 workers) ... 1.00x
        DaliLoader ...
        Loading alone: ... times the baseline's speed, ...
    """

    rows_per_second: float
    baseline_rows_per_second: float
    name: str
    baseline_name: str
    round_speedups: tuple[float, ...]
    step_rows_per_second: float | None
    advice: str
    caveat: str

    @property
    def speedup(self) -> float:
        """The loader's speed divided by the baseline's. Above 1, the loader is faster."""
        return self.rows_per_second / self.baseline_rows_per_second

    def _table(self) -> list[tuple[str, ...]]:
        rates = [
            (self.baseline_name, self.baseline_rows_per_second),
            (self.name, self.rows_per_second),
        ]
        if self.step_rows_per_second is not None:
            rates.append(("the step alone", self.step_rows_per_second))
        base = self.baseline_rows_per_second
        rows = [(name, three_figures(rate), f"{factor(rate / base)}x") for name, rate in rates]
        return [("", "rows/s", "speedup"), *rows]

    def _sentences(self) -> list[str]:
        rounds, ceiling = self.round_speedups, self.step_rows_per_second
        what = "Loading alone" if ceiling is None else "With the step, end to end"
        measured = (
            f"{what}: {factor(self.speedup)} times the baseline's speed, and from "
            f"{factor(min(rounds))} to {factor(max(rounds))} in {len(rounds)} interleaved rounds. "
            + self.caveat
        ).strip()
        if ceiling is None:
            return [measured]
        if self.baseline_rows_per_second >= _NEAR_THE_LIMIT * ceiling:
            verdict = "The model is the limit: the baseline keeps it fed, so no loader can help."
        elif self.rows_per_second >= _NEAR_THE_LIMIT * ceiling:
            verdict = "The baseline left the model waiting. Now the model is the limit."
        else:
            verdict = (
                "Loading is still the limit: the step alone is "
                f"{factor(ceiling / self.rows_per_second)} times as fast. {self.advice}"
            )
        return [measured, verdict]
