"""What ``compare`` returns."""

from __future__ import annotations

from dataclasses import dataclass

from ..runtime.formatting import Report, factor, three_figures

_NEAR_THE_LIMIT = 0.9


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
