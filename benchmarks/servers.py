"""A throwaway MariaDB and a throwaway PgBouncer, both on loopback."""

from __future__ import annotations

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .debian import Package, free_port

MARIADB = Package("mariadb-server-core", "mariadbd")
PGBOUNCER = Package("pgbouncer", "pgbouncer")
_SYSTEM_TABLES = ("system_tables", "performance_tables", "system_tables_data")


@contextlib.contextmanager
def throwaway_mariadb() -> Iterator[int]:
    """Yields the port. Its user root needs no password."""
    base = Path(str(MARIADB.find())).parent.parent
    scripts = [next(base.glob(f"share/m*/m*_{name}.sql")) for name in _SYSTEM_TABLES]
    script = "CREATE DATABASE mysql;\nUSE mysql;\nSET @auth_root_socket = NULL;\n"
    script += "".join(path.read_text() for path in scripts)
    with tempfile.TemporaryDirectory(prefix="dali-adapt-mariadb-") as name:
        folder, port = Path(name), free_port()
        options = [
            "--no-defaults",
            f"--basedir={base}",
            f"--lc-messages-dir={scripts[0].parent}",
            f"--datadir={folder}",
            "--character-set-server=utf8mb4",
            "--innodb-log-file-size=8M",
            "--innodb-flush-method=nosync",
            "--debug-no-sync",
        ]
        done = subprocess.run(
            [str(MARIADB.find()), *options, "--bootstrap"],
            input=script,
            capture_output=True,
            text=True,
            **MARIADB.process_options(folder),
        )
        if done.returncode:
            raise RuntimeError(f"mariadbd --bootstrap failed:\n{done.stderr}")
        address = ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={folder}/socket"]
        with MARIADB.serving(folder, port, *options, *address, "--skip-name-resolve"):
            yield port


@contextlib.contextmanager
def throwaway_pgbouncer(server_port: int) -> Iterator[int]:
    """Yields the port. In transaction mode, all clients of a database share one session."""
    with tempfile.TemporaryDirectory(prefix="dali-adapt-pgbouncer-") as name:
        folder, port = Path(name), free_port()
        (folder / "users").write_text('"postgres" ""\n')
        (folder / "settings.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={server_port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users\npool_mode = transaction\n"
            "default_pool_size = 1\nquery_wait_timeout = 20\n"
        )
        for file in folder.iterdir():
            file.chmod(0o644)
        with PGBOUNCER.serving(folder, port, "settings.ini"):
            yield port
