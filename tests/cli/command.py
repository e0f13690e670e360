import os
import subprocess
import sys

from ..helpers import ROOT

COMMAND = [sys.executable, "-m", "dali_adapt"]


def environment(**more):
    return {**os.environ, "PYTHONPATH": str(ROOT), **more}


def run(*arguments, cwd=None, **variables):
    command = [*COMMAND, *map(str, arguments)]
    options = {"capture_output": True, "text": True, "timeout": 250}
    return subprocess.run(command, cwd=cwd, env=environment(**variables), **options)
