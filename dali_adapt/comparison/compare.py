"""``compare``: choosing the baseline, and the rounds."""

from __future__ import annotations

import contextlib
import copy
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..loader.loader import DaliLoader
from ..runtime.machine import usable_cores
from .baselines import Baselines, Variant
from .restoring import can_be_used_up, undone_afterwards
from .result import Comparison
from .timing import Runner, Step, Turn

_ROUNDS, _FEWEST_ROUNDS = 5, 2
_HOPELESS = 3  # a way of reading that is so many times slower gets no further trial

Progress = Callable[[str, float], None]  # what is under way, and the share that is done


def compare(
    loader: Iterable[Any],
    baseline: Iterable[Any] | None = None,
    *,
    seconds: float = 5.0,
    step: Step | None = None,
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
    with Contest(loader, baseline, seconds, step) as contest:
        return contest.result(seconds, step)


class Contest(contextlib.ExitStack):
    """Both sides, warmed up. Leaving it puts back whatever iterating has changed."""

    def __init__(
        self,
        loader: Any,
        baseline: Any,
        seconds: float,
        step: Step | None,
        progress: Progress = lambda *_: None,
    ) -> None:
        super().__init__()
        self._progress = progress
        self._twins: list[DaliLoader] = []
        _check(loader, baseline)
        try:
            self.enter_context(undone_afterwards([loader, baseline]))
            self.device = loader.device if isinstance(loader, DaliLoader) else torch.device("cpu")
            self.ours, self._name = self._runner(loader, True)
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

    def result(self, seconds: float, step: Step | None) -> Comparison:
        turns: dict[Runner, list[Turn]] = {self.ours: [], self.theirs: []}
        deadline = time.perf_counter() + 2 * seconds
        for number in range(_ROUNDS):
            self._progress("Timing both", 0.5 + number / _ROUNDS / 2)
            for runner in list(turns)[:: -1 if number % 2 else 1]:
                turns[runner].append(runner.turn(seconds / _ROUNDS / 2, step))
            if number + 1 >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
                break
        ours, theirs = (Turn(*map(sum, zip(*own, strict=True))) for own in turns.values())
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
            processes = twin.num_workers if twin._view().reader is None else 0
            runner = Runner(twin, given.device, processes=processes, paused=twin._paused)
            name = f"DaliLoader ({given.backend} on {given.device})"
        else:
            workers = getattr(given, "num_workers", 0)
            # A copy has persistent workers of its own, and leaves the user's where they are.
            own = copy.copy(given) if isinstance(given, DataLoader) else given
            if own is not given:
                own._iterator = None
            runner = Runner(own, self.device, moves=True, processes=workers)
            name = type(given).__name__ + f" ({workers} workers)" * isinstance(given, DataLoader)
        self.callback(runner.close)
        return runner, name

    def _best_baseline(self, loader: Any, seconds: float, step: Step | None) -> tuple[Runner, str]:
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
    view = loader._view()
    if view.reader is not None and (view.budget.resident and not view.budget.windowed):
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
