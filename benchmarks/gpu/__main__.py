"""Check and time dali_adapt on the first visible GPU, from a checkout with nothing installed."""

# This process imports only the standard library, so that it can report a broken torch.

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from . import summary

_ROOT = Path(__file__).parents[2]
# Each part's share of the time. What a part does not use goes to those after it.
SHARES = {"setup": 10, "doctor": 31, "tests": 20, "pixels": 13, "augment": 12, "jpeg": 14}
_SECONDS_TO_STOP = 2
_LOG_CHARACTERS = 30_000


def positive(text: str) -> float:
    if not 0 < (number := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a number above 0")
    return number


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"default: {' '.join(SHARES)}")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=_ROOT / "benchmarks/results/gpu.json")
    parser.add_argument("--minutes", type=positive, default=8, help="the limit for all parts")
    parser.add_argument("--seconds", type=positive, default=1.5, help="the length of one timed run")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts).difference(SHARES):
        parser.error(f"no part {min(unknown)!r}; choose from {', '.join(SHARES)}")
    try:
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        arguments.out.write_text("{}")
    except OSError as error:
        parser.error(f"--out must name a file that can be written: {error}")
    return arguments


def environment(device: str, folder: Path) -> dict[str, str]:
    variables = dict(os.environ)
    variables.pop("CI", None)  # under which a test fails for want of an optional library
    if device == "cpu":
        variables["OMP_NUM_THREADS"] = "1"  # on tiny data, torch's threads only wait for each other
    first_gpu = variables.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    paths = filter(None, [str(_ROOT), *variables.get("PYTHONPATH", "").split(os.pathsep)])
    return {
        **variables,
        "CUDA_VISIBLE_DEVICES": first_gpu if device == "cuda" else "",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths)),
        "PYTHONUNBUFFERED": "1",
        "TMPDIR": str(folder),  # so that a part that is killed leaves nothing behind
    }


def run_part(name: str, arguments: argparse.Namespace, seconds: float) -> dict[str, Any]:
    """The part writes each record at once, so a crash or the deadline loses none."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        folder.chmod(0o711)  # under root, the tests' PostgreSQL runs as another user
        records, log = folder / "records", folder / "log"
        records.touch()
        given = [name, arguments.device, str(arguments.seconds), str(records)]
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.gpu.parts", *given],
                cwd=_ROOT,
                env=environment(arguments.device, folder),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            code = process.wait(seconds)
            problem = f"its process ended with exit code {code}" if code else None
        except subprocess.TimeoutExpired:
            problem = f"it was stopped at its deadline of {seconds:.0f} s"
        finally:
            _stop(process)
        found = [json.loads(line) for line in records.read_text().split("\n")[:-1]]
        printed = log.read_text(errors="replace")[-_LOG_CHARACTERS:]
    return summary.part(name, found, problem, time.monotonic() - started, printed)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """With its workers. SIGINT comes first, to log where it is and to let it stop its servers."""
    process.send_signal(signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_SECONDS_TO_STOP)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def main() -> int:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    chosen = [name for name in SHARES if name in ("setup", *(arguments.parts or SHARES))]
    # Until a part has run, the file says that it has not.
    parts = {name: summary.not_run(name, "the command ended before it") for name in chosen}
    end = time.monotonic() + 60 * arguments.minutes - 2 * _SECONDS_TO_STOP
    for place, name in enumerate(chosen):
        share = SHARES[name] / sum(SHARES[later] for later in chosen[place:])
        seconds = max(0, end - time.monotonic()) * share
        print(f"{name}, for at most {seconds:.0f} s", file=sys.stderr, flush=True)
        try:
            parts[name] = run_part(name, arguments, seconds)
        except KeyboardInterrupt:
            parts[name] = summary.part(name, [], "it was interrupted", 0, "")
            break
        finally:
            document = summary.document(arguments.device, list(parts.values()))
            arguments.out.write_text(json.dumps(document, indent=1))
        if parts["setup"]["status"] == "failed":
            break
    print(f"{summary.text(document)}\nThe records and logs are in {arguments.out}.")
    return int(any(part["status"] == "failed" for part in parts.values()))


if __name__ == "__main__":
    sys.exit(main())
