"""A throwaway PostgreSQL cluster for tests and benchmarks. Run it to install all servers."""

from __future__ import annotations

import contextlib
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from . import debian, s3_server
from .debian import IS_ROOT, free_port, handed_over, prefix
from .servers import MARIADB, PGBOUNCER

_PREFIX = prefix("postgres")


def server_folder() -> Path | None:
    """Where initdb is; by choice, one that has pgvector."""
    on_path = [Path(found).resolve() for found in [shutil.which("initdb")] if found]
    programs = [_PREFIX / "bin/initdb", *on_path, *Path("/usr/lib/postgresql").glob("*/bin/initdb")]
    folders = [program.parent for program in programs if program.exists()]
    return max(folders, key=has_pgvector, default=None)


def has_pgvector(folder: Path) -> bool:
    shares = [folder.parent / "share", Path("/usr/share/postgresql", folder.parent.name)]
    patterns = ("extension/vector.control", "postgresql*/extension/vector.control")
    return any(any(share.glob(pattern)) for share in shares for pattern in patterns)


class Cluster:
    """Its user postgres needs no password. Any other user does."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._as_user = handed_over(folder)
        self.port = free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self._run("initdb", "--username=postgres", "--encoding=UTF8", "--locale=C", "--no-sync")
        (folder / "data/pg_hba.conf").write_text(
            "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
        )
        with open(folder / "data/postgresql.conf", "a") as settings:
            settings.write(
                f"port = {self.port}\nlisten_addresses = '127.0.0.1'\n"
                "unix_socket_directories = ''\nfsync = off\nshared_buffers = 1GB\n"
            )

    def start(self) -> None:
        self._run("pg_ctl", "start", "--wait", "--log=log")

    def stop(self) -> None:
        self._run("pg_ctl", "stop", "--wait", "--mode=fast")

    def _run(self, program: str, *arguments: str) -> None:
        command = [str(server_folder() or "") + f"/{program}", "--pgdata=data", *arguments]
        done = subprocess.run(
            command, cwd=self._folder, capture_output=True, text=True, **self._as_user
        )
        if done.returncode:
            raise RuntimeError(f"{program} failed:\n{done.stdout}{done.stderr}")


@contextlib.contextmanager
def throwaway_cluster() -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory(prefix="dali-adapt-postgres-") as folder:
        cluster = Cluster(Path(folder))
        cluster.start()
        try:
            yield cluster
        finally:
            cluster.stop()


def _conda() -> str | None:
    return next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)


def _from_conda_forge(folder: Path, *packages: str) -> None:
    options = ["--yes", "--quiet", "--prefix", folder, "--override-channels"]
    command = [str(_conda()), "create", *options, "--channel", "conda-forge", *packages]
    subprocess.run(command, check=True, umask=0o022)


def install_s3() -> None:
    if s3_server.program() is None and _conda():
        _from_conda_forge(s3_server.PREFIX, "seaweedfs>=4.18")
    elif s3_server.program() is None:
        print("Put SeaweedFS's program weed on the PATH to run the tests on S3.")


def install() -> None:
    found = server_folder()
    if _conda() and not (found and has_pgvector(found)):
        _from_conda_forge(_PREFIX, "postgresql", "pgvector")
    elif found is None and shutil.which("apt-get"):
        apt = ["apt-get"] if IS_ROOT else ["sudo", "apt-get"]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "install", "--yes", "postgresql"], check=True)
    elif found is None:
        print("Install PostgreSQL and pgvector, with initdb on the PATH, to run their tests.")


if __name__ == "__main__":
    install()
    install_s3()
    debian.install(MARIADB, PGBOUNCER)
