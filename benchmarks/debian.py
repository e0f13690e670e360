"""Servers from Debian's packages, unpacked into folders of their own so that no service starts."""

from __future__ import annotations

import contextlib
import os
import pwd
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

IS_ROOT = os.geteuid() == 0
_START_SECONDS = 60


def prefix(name: str) -> Path:
    """Servers refuse to run as root, and another user may not see into root's checkout."""
    return Path(f"/usr/local/lib/dali-adapt-{name}" if IS_ROOT else f"{sys.prefix}/{name}")


def handed_over(folder: Path) -> dict[str, Any]:
    """Give the folder to the user who will run a server. Returns the arguments for subprocess."""
    if not IS_ROOT:
        return {}
    nobody = pwd.getpwnam("nobody")
    os.chown(folder, nobody.pw_uid, nobody.pw_gid)
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Package(NamedTuple):
    name: str
    program: str

    def find(self) -> Path | None:
        """The program, as unpacked here or as installed on the machine."""
        folders = [f"{prefix(self.name)}/usr/sbin", *os.get_exec_path(), "/usr/sbin"]
        found = shutil.which(self.program, path=os.pathsep.join(folders))
        return Path(found).resolve() if found else None

    def process_options(self, folder: Path) -> dict[str, Any]:
        """For subprocess, to run the program in this folder."""
        libraries = map(str, prefix(self.name).glob("**/lib/*-linux-*"))
        environment = {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(libraries)}
        return {"cwd": folder, "env": environment, **handed_over(folder)}

    @contextlib.contextmanager
    def serving(self, folder: Path, port: int, *arguments: str) -> Iterator[None]:
        with open(folder / "log", "w") as log:
            server = subprocess.Popen(
                [str(self.find()), *arguments],
                stdout=log,
                stderr=log,
                **self.process_options(folder),
            )
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _listens(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{self.program} failed:\n{(folder / 'log').read_text()}")
                time.sleep(0.02)
            yield
        finally:
            server.kill()  # its data is thrown away
            server.wait()

    def unpack(self) -> None:
        """With the libraries that the machine lacks."""
        needed = _apt("install", "--simulate", "--no-install-recommends", self.name)
        target = prefix(self.name)
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            _apt("download", *re.findall(r"^Inst (\S+)", needed, re.M), cwd=folder)
            for archive in Path(folder).glob("*.deb"):
                command = ["dpkg-deb", "--extract", str(archive), "root"]
                subprocess.run(command, cwd=folder, check=True, umask=0o022)
            Path(folder, "root").rename(target)


def install(*packages: Package) -> None:
    missing = [package for package in packages if package.find() is None]
    if missing and not shutil.which("apt-get"):
        programs = " and ".join(package.program for package in missing)
        print(f"Put {programs} on the PATH to run their tests.")
    elif missing:
        if IS_ROOT:  # a fresh machine may have no lists of packages
            _apt("update")
        for package in missing:
            package.unpack()


def _apt(*arguments: str, cwd: str | None = None) -> str:
    command = ["apt-get", "--quiet", *arguments]
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
