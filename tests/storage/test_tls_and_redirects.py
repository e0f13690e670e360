"""Servers behind TLS, with a certificate that is made here, and servers that redirect."""

import ssl
import subprocess

import pytest

from benchmarks.range_server import RangeServer
from benchmarks.s3_server import KEY, NO_LOOKUPS, SECRET
from dali_adapt import DataError

from ..helpers import require
from .test_ranges import DATA, every_other_piece, opened
from .test_s3 import fails_without


@pytest.fixture
def https(tmp_path, counted, monkeypatch):
    """It also passes for an S3 store, since it looks at no signature."""
    require("s3fs")
    for name, value in NO_LOOKUPS.items():
        monkeypatch.setenv(name, value)
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out own.pem -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(
        tmp_path / "own.pem", tmp_path / "key.pem"
    )
    (tmp_path / "bucket").mkdir()
    (tmp_path / "bucket/data").write_bytes(DATA)
    with RangeServer(tmp_path, tls=tls) as server:
        server.as_s3 = {"endpoint_url": server.url, "key": KEY, "secret": SECRET}
        server.trust = {"ssl": ssl.create_default_context(cafile=tmp_path / "own.pem")}
        yield server


def test_a_handshake_that_fails_is_tried_again(https):
    https.handshakes_to_spoil = 3
    every_other_piece(opened(f"{https.url}/bucket/data", https.trust), 50_000)
    assert https.handshakes_to_spoil == 0


def test_a_store_with_its_own_certificate(https, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "own.pem"))
    every_other_piece(opened("s3://bucket/data", https.as_s3), 50_000)
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "missing.pem"))
    with pytest.raises(DataError, match=r"file that the client needs.*AWS_CA_BUNDLE"):
        opened("s3://bucket/data", https.as_s3)


def test_a_certificate_that_is_not_trusted(https):
    for given in [f"{https.url}/bucket/data?sig=hunter2"], ["s3://bucket/data", https.as_s3]:
        with fails_without([SECRET, "hunter2"], DataError, "not trusted.*SSL_CERT_FILE"):
            opened(*given)


def test_a_redirect_keeps_a_signature_as_it_is_spelled(http, https):
    https.query = "Policy=a%2Fb%7Ec%3a"
    http.location = f"{https.url}/bucket/data?{https.query}"
    every_other_piece(opened(f"{http.url}/data", https.trust), 50_000)


@pytest.mark.parametrize("to", ["/again?sig=hunter2", "ftp://user:hunter2@127.0.0.1/data"])
def test_a_redirect_that_leads_nowhere(http, counted, to):
    http.location = to
    with fails_without(["hunter2"], DataError, "redirects"):
        opened(f"{http.url}/data")
    assert http.requests <= 10


def test_a_page_in_place_of_the_file(http):
    (http.folder / "listed").touch()
    with RangeServer(http.folder) as pages:
        http.location = pages.url
        with pytest.raises(DataError, match="web page"):
            opened(f"{http.url}/data")
