"""From the parts' records to the JSON document and the table."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator
from typing import Any

BASELINE, MODEL_ALONE = "DataLoader", "The model alone"
METHOD = {
    "Idle": (
        "the share of the time in which the device runs no training step, from CUDA events "
        "before and after each step (on the CPU, from the clock). Uploading and normalizing on the "
        "training stream count as idle, and gaps within a step do not."
    ),
    "Peak MiB": "torch.cuda.max_memory_allocated, with the model.",
    "Outside torch": "how much the GPU's other memory, such as DALI's pool, grew during a run.",
}
_FAILURES_SHOWN, _DETAIL_CHARACTERS = 10, 400

Record = dict[str, Any]


def part(name: str, records: list[Record], problem: str | None, seconds: float, log: str) -> Record:
    """A part has passed if something in it has, and nothing has failed."""
    if problem:
        records = [*records, {"kind": "check", "name": name, "status": "failed", "detail": problem}]
    counts = Counter(record["status"] for record in records if record["kind"] == "check")
    return {
        "name": name,
        "status": next((one for one in ("failed", "passed") if counts[one]), "skipped"),
        "counts": {status: counts[status] for status in ("passed", "failed", "skipped")},
        "seconds": round(seconds, 1),
        "records": records,
        "log": log,
    }


def not_run(name: str, reason: str) -> Record:
    record = {"kind": "check", "name": name, "status": "skipped", "detail": reason}
    return part(name, [record], None, 0, "")


def _records(one: Record, kind: str) -> list[Record]:
    return [record for record in one["records"] if record["kind"] == kind]


def _results(one: Record) -> Iterator[Record]:
    """Rates are the mean of a contender's runs, and memory their maximum."""
    runs: dict[str, list[Record]] = {}
    for run in _records(one, "run"):
        runs.setdefault(run["contender"], []).append(run)
    rates = {name: statistics.mean(r["rows_per_second"] for r in own) for name, own in runs.items()}
    for name, own in runs.items():
        yield {
            "workload": one["name"],
            **{key: own[0][key] for key in ("contender", "variant", "batch_size")},
            "runs": len(own),
            "rows_per_second": rates[name],
            "ratio": rates[name] / rates[BASELINE] if BASELINE in rates else None,
            "idle_share": statistics.mean(run["idle_share"] for run in own),
            **{
                key: max((run[key] for run in own if run[key] is not None), default=None)
                for key in ("peak_bytes", "bytes_outside_torch")
            },
        }


def document(device: str, parts: list[Record]) -> Record:
    return {
        "device": device,
        "machine": {fact["name"]: fact["value"] for fact in _records(parts[0], "fact")},
        "method": METHOD,
        "results": [line for one in parts for line in _results(one)],
        "parts": parts,
    }


def _table(header: list[str], rows: list[list[str]], texts: int) -> Iterator[str]:
    """As Markdown. The first so many columns are ``texts``, and the others figures."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width if n < texts else "-" * (width - 1) + ":" for n, width in enumerate(widths)]
    for row in (header, rule, *rows):
        cells = (c.ljust(widths[n]) if n < texts else c.rjust(widths[n]) for n, c in enumerate(row))
        yield f"| {' | '.join(cells)} |"
    yield ""


def _figures(line: Record) -> list[str]:
    sizes = (line[key] for key in ("peak_bytes", "bytes_outside_torch"))
    return [
        line["workload"],
        line["contender"] + (f" ({line['variant']})" if line["variant"] else ""),
        f"{line['rows_per_second']:,.0f}",
        f"{line['ratio']:.2f}" if line["ratio"] else "-",
        f"{line['idle_share']:.0%}",
        *("-" if size is None else f"{size / 2**20:,.0f}" for size in sizes),
    ]


def _not_passed(one: Record) -> Iterator[str]:
    checks = _records(one, "check")
    reasons = Counter(check["detail"] for check in checks if check["status"] == "skipped")
    for reason, count in reasons.items():
        yield f"SKIPPED in {one['name']} ({count}): {reason}"
    failures = [check for check in checks if check["status"] == "failed"]
    for check in failures[:_FAILURES_SHOWN]:
        lines = check["detail"].splitlines()
        said = [line[1:].strip() for line in lines if line.startswith("E ")] or lines  # by pytest
        yield f"FAILED in {one['name']}: {check['name']}: {' '.join(said)[:_DETAIL_CHARACTERS]}"
    if failures[_FAILURES_SHOWN:]:
        yield f"FAILED in {one['name']}: {len(failures) - _FAILURES_SHOWN} more"


def text(found: Record) -> str:
    lines = [*(f"{name}: {value}" for name, value in found["machine"].items()), ""]
    if found["device"] == "cpu":
        lines += ["No GPU was used. These tiny runs on the CPU only try the command.", ""]
    if found["results"]:
        header = ["Workload", "Contender", "Rows/s", "Ratio", *METHOD]
        lines += _table(header, list(map(_figures, found["results"])), 2)
        lines += [*(f"{name} is {meaning}" for name, meaning in METHOD.items()), ""]
    rows = [
        [one["name"], one["status"], *map(str, one["counts"].values()), f"{one['seconds']:.0f}"]
        for one in found["parts"]
    ]
    lines += _table(["Part", "Result", "Passed", "Failed", "Skipped", "Seconds"], rows, 2)
    return "\n".join([*lines, *(line for one in found["parts"] for line in _not_passed(one))])
