import json
import os
import pty
import signal
import subprocess
from xml.etree import ElementTree

import numpy as np
import psutil
import pytest

from ..helpers import eventually, require, write
from .command import COMMAND, environment, run
from .test_inspect import as_csv, as_sqlite


def test_with_no_data_it_makes_its_own_and_piped_output_is_plain(tmp_path):
    done = run("bench", "--seconds", 0.1, TMPDIR=str(tmp_path), FORCE_COLOR="1")
    assert (done.returncode, done.stderr) == (0, "")
    assert "DataLoader (" in done.stdout and "DaliLoader (" in done.stdout
    assert done.stdout.replace("\n", "").isprintable()
    assert not list(tmp_path.glob("dali-adapt*"))


def test_json_and_a_plot_in_which_names_stay_text(tmp_path):
    require("matplotlib")
    path = write(tmp_path / "$a_b$ <c>.h5", x=np.ones((500, 8)), y=np.arange(500), z=np.ones(500))
    options = ("--batch-size", 10, "--step-ms", 20, "--seconds", 0.3, "--plot", tmp_path / "a.svg")
    done = run("bench", path, "--fields", "x", "y", "--json", *options)
    figures = json.loads(done.stdout)
    assert (figures["fields"], figures["rows"], figures["batch_size"]) == (["x", "y"], 500, 10)
    assert 0 < figures["rows_per_second"] < 10 / 0.02 * 1.2
    assert figures["speedup"] == figures["rows_per_second"] / figures["baseline_rows_per_second"]
    words = " ".join(" ".join(ElementTree.parse(tmp_path / "a.svg").getroot().itertext()).split())
    assert all(one in words for one in ("$a_b$ <c>.h5", "waiting", "training", "rows a second"))


@pytest.mark.parametrize("make", [as_sqlite, as_csv])
def test_a_database_and_a_table(tmp_path, make):
    make(tmp_path / "data")
    assert (
        json.loads(run("bench", tmp_path / "data", "--seconds", 0.05, "--json").stdout)["rows"] == 2
    )


@pytest.mark.parametrize("moment", ["Making scans", "Timing both"])
def test_a_terminal_gets_a_progress_bar_and_ctrl_c_leaves_nothing(tmp_path, moment):
    screen, terminal = pty.openpty()
    variables = environment(TMPDIR=str(tmp_path), TERM="xterm")
    with subprocess.Popen(
        [*COMMAND, "bench", "--seconds", "2"],
        stdout=terminal,
        stderr=terminal,
        env=variables,
        start_new_session=True,
    ) as process:
        os.close(terminal)
        shown = b""
        while moment.encode() not in shown:
            shown += os.read(screen, 4096)
        workers = psutil.Process(process.pid).children()
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(20) == -signal.SIGINT
    shown += os.read(screen, 1 << 16)
    os.close(screen)
    assert b"Traceback" not in shown and not list(tmp_path.glob("dali-adapt*"))
    assert eventually(lambda: not any(w.is_running() and w.status() != "zombie" for w in workers))
