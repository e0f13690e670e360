"""A throwaway S3 server, SeaweedFS, on loopback and with its telemetry off."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .debian import prefix

PREFIX = prefix("seaweedfs")
KEY, SECRET, BUCKET = "MADEUPKEY0123456", "made-up-secret-0123456789", "bucket"
# Without it, a client that has no credentials would ask a cloud's metadata service for some.
NO_LOOKUPS = {"AWS_EC2_METADATA_DISABLED": "true"}
_START_SECONDS = 120


def program() -> str | None:
    return shutil.which("weed", path=os.pathsep.join([f"{PREFIX}/bin", *os.get_exec_path()]))


class S3Server:
    """It has one bucket, and one user."""

    def __init__(self, port: int) -> None:
        import botocore.config
        import botocore.session

        self.endpoint = f"http://127.0.0.1:{port}"
        self.options = {"endpoint_url": self.endpoint, "key": KEY, "secret": SECRET}
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            **NO_LOOKUPS,
        }
        # SeaweedFS at times never answers an early write, so that is given up and sent again.
        config = botocore.config.Config(
            signature_version="s3v4", read_timeout=20, retries={"max_attempts": 3}
        )
        self.client: Any = botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=self.endpoint,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=config,
        )

    def put(self, name: str, data: bytes | Path) -> str:
        """Returns its URL."""
        body = data.read_bytes() if isinstance(data, Path) else data
        self.client.put_object(Bucket=BUCKET, Key=name, Body=body)
        return f"s3://{BUCKET}/{name}"

    def remove(self, name: str) -> None:
        self.client.delete_object(Bucket=BUCKET, Key=name)

    def signed(self, name: str) -> str:
        return self.client.generate_presigned_url("get_object", {"Bucket": BUCKET, "Key": name})


@contextlib.contextmanager
def throwaway_s3() -> Iterator[S3Server]:
    os.environ.update(NO_LOOKUPS)
    with tempfile.TemporaryDirectory(prefix="dali-adapt-s3-") as name:
        folder, ports = Path(name), _free_ports()
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        user = {"name": "user", "credentials": credentials, "actions": ["Admin", "Read", "Write"]}
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))
        command = [
            *(str(program()), "server", "-s3", f"-dir={folder}", "-s3.config=users.json"),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
            *("-master.peers=none", "-master.volumeSizeLimitMB=256", "-volume.max=32"),
            *("-volume.minFreeSpace=0", "-s3.port.iceberg=0"),
            *(f"-{part}.localSocket={folder}/{part}.socket" for part in ("filer", "s3")),
            *(f"-{option}={port}" for option, port in ports.items()),
        ]
        with open(folder / "log", "w") as log:
            # It keeps sockets and logs in TMPDIR.
            environment = {"TMPDIR": name, "HOME": name}
            process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        try:
            with contextlib.closing((server := S3Server(ports["s3.port"])).client):
                _wait_until_writable(server, process, folder / "log")
                yield server
        finally:
            process.kill()  # its data is thrown away
            process.wait()
            for port in ports.values():  # it has no option for these
                for left in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    left.unlink()


def _free_ports() -> dict[str, int]:
    parts = ("master", "volume", "filer", "s3")
    with contextlib.ExitStack() as held:  # all at once, so that they differ
        return {
            option: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for part in parts
            for option in (f"{part}.port", f"{part}.port.grpc")
        }


def _wait_until_writable(server: S3Server, process: subprocess.Popen[bytes], log: Path) -> None:
    from botocore.exceptions import BotoCoreError, ClientError

    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(BotoCoreError, ClientError):
            with contextlib.suppress(ClientError):  # an earlier round may have made it
                server.client.create_bucket(Bucket=BUCKET)
            server.put("ready", bytes(1 << 16))
            return
        time.sleep(0.2)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-4000:]}")
