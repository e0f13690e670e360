"""Decimal columns are float64, unless they hold ids that float64 would round."""

from __future__ import annotations

from ...errors import warn

_SMALL, _LARGE, _PAST_INT64, _FRACTION = range(4)


def decimal_survey(column: str) -> str:
    """An aggregate for ``are_ids``. Infinities and NaN say nothing."""
    return (
        f"max(CASE WHEN {column} - {column} <> 0 THEN {_SMALL} "
        f"WHEN {column} <> round({column}, 0) THEN {_FRACTION} "
        f"WHEN {column} NOT BETWEEN {-(2**63)} AND {2**63 - 1} THEN {_PAST_INT64} "
        f"WHEN {column} NOT BETWEEN {-(2**53)} AND {2**53} THEN {_LARGE} ELSE {_SMALL} END)"
    )


def warn_of_integers_among_floats(label: str) -> None:
    warn(
        f"The {label} holds floats, and integers beyond 2**53 that float64 rounds. In the query, "
        "cast it to an integer or to text to keep their digits, or to a float to accept that."
    )


def are_ids(surveyed: int | None, label: str) -> bool:
    """Whether the column is to be int64."""
    if surveyed == _PAST_INT64:
        warn(
            f"The {label} holds whole numbers too large for int64, so it is rounded to float64. "
            "In the query, cast it to text to keep every digit, or to a float to accept that."
        )
    return surveyed == _LARGE
