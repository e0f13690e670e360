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
    """Time a loader beside a baseline, in interleaved runs after a warm-up.

    Args:
        baseline: Anything that yields batches. By default it is the fastest of several DataLoaders
            with the loader's data, order and transforms.
        seconds: How long both are timed for, together. Choosing the baseline takes longer.
        step: Called with each batch, for the speed end to end.

    The result has ``rows_per_second``, ``baseline_rows_per_second`` and ``speedup``. The loader's
    position is left as it was.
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
        turns: dict[Runner, list[Timing]] = {self.ours: [], self.theirs: []}
        deadline = time.perf_counter() + 2 * seconds
        for number in range(_ROUNDS):
            self._progress("Timing both", 0.5 + number / _ROUNDS / 2)
            for runner in list(turns)[:: -1 if number % 2 else 1]:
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
    rows_per_second: float
    baseline_rows_per_second: float
    name: str  # of the loader, with how it was set up
    baseline_name: str
    round_speedups: tuple[float, ...]
    step_rows_per_second: float | None  # of the step alone, on batches that are already there
    advice: str  # from the loader's stats() while it was timed
    caveat: str

    @property
    def speedup(self) -> float:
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
