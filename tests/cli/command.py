import os
import subprocess
import sys

from dali_adapt.cli.main import commands

from ..helpers import ROOT

COMMAND = [sys.executable, "-m", "dali_adapt"]


def environment(**more):
    return {**os.environ, "PYTHONPATH": str(ROOT), **more}


def run(*arguments, cwd=None, **variables):
    command = [*COMMAND, *map(str, arguments)]
    options = {"capture_output": True, "text": True, "timeout": 250}
    return subprocess.run(command, cwd=cwd, env=environment(**variables), **options)


def inspected(capsys, *arguments):
    """What ``inspect`` prints, in this process."""
    commands.main(["inspect", *map(str, arguments)], standalone_mode=False)
    return capsys.readouterr().out


def run_its_code(printed):
    """The names that the printed code leaves behind."""
    names = {}
    exec(printed[printed.index("\nfrom dali_adapt import") :], names)
    names["loader"].close()
    return names
