"""Running a script in processes of its own."""

import os
import socket
import subprocess
import sys

from ..helpers import ROOT

ENVIRONMENT = {
    "PYTHONPATH": str(ROOT),
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}


def python(*arguments, cwd, fails=False):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=250,
        cwd=cwd,
        env={**os.environ, **ENVIRONMENT},
    )
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    assert "LoaderWarning" not in done.stderr
    return done.stdout


def torchrun(example, folder, *arguments, ranks=2, fails=False):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", ranks, "--master-port", port]
    script = [
        "--master-addr",
        "127.0.0.1",
        "--no-python",
        sys.executable,
        "-u",
        ROOT / "examples" / example,  # or any absolute path
    ]
    return python(*launch, *script, "--folder", folder, *arguments, cwd=folder.parent, fails=fails)
