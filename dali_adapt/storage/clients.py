"""One attempt at one request, through fsspec's clients. All of it runs on a store's event loop."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import re
import ssl
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

from .signing import Signatures
from .urls import is_http, scheme_of, split_query

MOST_CONNECTIONS = 64
_PIECE_BYTES = 1 << 20
_LISTING_SILENCE_SECONDS = 15
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")
_VERSION_KEYS = ("generation", "etag", "ETag", "blob_id", "mtime", "last_modified", "created")


class Version(NamedTuple):
    size: int
    tag: str


class Status(Exception):
    """A server's refusal, with its own word for it."""

    def __init__(self, number: int, word: str = "") -> None:
        super().__init__(f"HTTP status {number} {word}".strip())
        self.number, self.word = number, word


class Changed(Exception):
    """The answer is of another version."""


class NoRanges(Exception):
    """The answer is not the range that was asked for."""


class WebPage(Exception):
    """The answer is a page for a browser."""


class NoLocalFile(Exception):
    """The client cannot be made without some file of this machine."""


class CutShort(Exception):
    def __str__(self) -> str:
        return "the answer was cut short"


@dataclass(repr=False)
class Transfer:
    """A range on its way. Without a ``version`` it learns one, and may reach past the end."""

    url: str
    start: int
    buffer: memoryview
    version: Version | None
    done: int = 0  # a further attempt goes on from here

    def range_header(self) -> str:
        return f"bytes={self.start + self.done}-{self.start + len(self.buffer) - 1}"

    def strong_tag(self) -> str | None:
        return self.version.tag if self.version and self.version.tag.startswith('"') else None

    def settle(self, version: Version) -> None:
        if self.version is None:
            self.version, self.buffer = version, self.buffer[: version.size]
        elif version != self.version:
            raise Changed

    async def receive(
        self, headers: Mapping[str, str], read: Callable[[int], Awaitable[bytes]]
    ) -> None:
        tag = headers.get("etag") or headers.get("last-modified", "")
        given = _CONTENT_RANGE.fullmatch(headers.get("content-range", ""))
        if given is None and self.version is None and headers.get("content-length") == "0":
            return self.settle(Version(0, tag))
        if given is None and headers.get("content-type", "").startswith("text/html"):
            raise WebPage
        if given is None or int(given[1]) != self.start + self.done:
            raise Changed if self.version and tag and tag != self.version.tag else NoRanges
        self.settle(Version(int(given[3]), tag))
        while piece := await read(_PIECE_BYTES):
            if self.done + len(piece) > len(self.buffer):
                raise NoRanges
            self.buffer[self.done : self.done + len(piece)] = piece
            self.done += len(piece)
        if self.done < len(self.buffer):
            raise CutShort


class Client(ABC):
    shows_progress = True  # whether a transfer's bytes are seen as they come

    @abstractmethod
    async def connect(self) -> None: ...

    @abstractmethod
    async def get(self, transfer: Transfer) -> None: ...

    @abstractmethod
    async def glob(self, pattern: str) -> list[str]:
        """The URLs of the files that match."""

    async def confirm(self, transfer: Transfer) -> None:
        """After a read's transfers, for a client whose answers do not tell their version."""
        return None

    async def close(self) -> None:
        return None


class HTTPClient(Client):
    def __init__(self, options: Mapping[str, Any]) -> None:
        import aiohttp
        from fsspec.implementations.http import HTTPFileSystem

        # pandas takes the options for headers, and fsspec for arguments. No name is both.
        takers = (HTTPFileSystem.__init__, aiohttp.ClientSession._request)
        known = {name for taker in takers for name in inspect.signature(taker).parameters}
        headers = {k: v for k, v in options.items() if k not in known and isinstance(v, str)}
        rest = {k: v for k, v in options.items() if k not in headers}
        rest["headers"] = {**headers, **rest.get("headers", {}), "Accept-Encoding": "identity"}
        timeout = aiohttp.ClientTimeout(
            sock_connect=_LISTING_SILENCE_SECONDS, sock_read=_LISTING_SILENCE_SECONDS
        )
        defaults = {"timeout": timeout, "read_bufsize": _PIECE_BYTES, "auto_decompress": False}
        defaults["requote_redirect_url"] = False  # which would spoil a signature
        rest["client_kwargs"] = {**defaults, **rest.get("client_kwargs", {})}
        self._files = HTTPFileSystem(**rest, asynchronous=True, skip_instance_cache=True)
        self._session: Any = None

    async def connect(self) -> None:
        self._session = await self._files.set_session()

    async def get(self, transfer: Transfer, signed: str | None = None) -> None:
        import yarl

        url, options = signed or transfer.url, self._files.kwargs
        headers = {**options["headers"], "Range": transfer.range_header()}
        if tag := transfer.strong_tag():
            headers["If-Match"] = tag
        # A signature holds for the URL as it is spelled.
        is_signed = "?" in url and url.isascii() and " " not in url
        address = yarl.URL(url, encoded=is_signed or self._files.encoded)
        async with self._session.get(address, **{**options, "headers": headers}) as answer:
            if answer.status >= 300:
                raise Status(answer.status)
            await transfer.receive(answer.headers, answer.content.read)

    async def glob(self, pattern: str) -> list[str]:
        address, query = split_query(pattern)
        return [url + query for url in await self._files._glob(address) if not url.endswith("/")]

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()


class S3Client(Client):
    def __init__(self, options: Mapping[str, Any]) -> None:
        from s3fs import S3FileSystem

        self._options = options
        config = {"max_pool_connections": MOST_CONNECTIONS, "retries": {"max_attempts": 0}}
        options = {**options, "config_kwargs": {**config, **options.get("config_kwargs", {})}}
        options.update(asynchronous=True, skip_instance_cache=True, use_listings_cache=False)
        self._files = S3FileSystem(**options)
        self._files.retries = 1  # the store tries again
        self._session: Any = None

    async def connect(self) -> None:
        from fsspec.config import conf as fsspec_settings

        given = {**fsspec_settings.get("s3", {}), **self._options}
        self._session = await self._files.set_session()
        try:
            self._signatures = Signatures(self._files, self._session, given)
        except OSError as error:
            await self._session.close()
            raise NoLocalFile(error.strerror) from None
        self._plain = HTTPClient(self._signatures.http_options)
        await self._plain.connect()

    async def get(self, transfer: Transfer) -> None:
        bucket, key, version = self._files.split_path(transfer.url)
        if not key:
            raise IsADirectoryError
        if signed := await self._signatures.of(transfer.url, bucket):
            try:
                return await self._plain.get(transfer, signed)
            except ssl.SSLError:
                pass
            except Status as status:
                if status.number > 404:
                    raise
        await self._get_by_botocore(transfer, bucket, key, version)
        self._signatures.note_answer(bucket, signed_was_refused=bool(signed))

    async def _get_by_botocore(
        self, transfer: Transfer, bucket: str, key: str, version: str | None
    ) -> None:
        given = {"IfMatch": transfer.strong_tag(), "VersionId": version}
        answer = await self._files._call_s3(
            "get_object",
            Bucket=bucket,
            Key=key,
            Range=transfer.range_header(),
            **{**self._files.req_kw, **{name: one for name, one in given.items() if one}},
        )
        try:
            await transfer.receive(answer["ResponseMetadata"]["HTTPHeaders"], answer["Body"].read)
        finally:
            answer["Body"].close()

    async def glob(self, pattern: str) -> list[str]:
        if "[" in pattern and await self._files._isfile(pattern):
            return [pattern]
        found = await self._files._glob(pattern, detail=True)
        return [f"s3://{path}" for path, about in found.items() if about["type"] == "file"]

    async def close(self) -> None:
        if self._session is not None:
            await self._plain.close()
            await self._session.close()


class AnyClient(Client):
    """Any other file system of fsspec's, through the calls that all of them have."""

    shows_progress = False

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        from fsspec.core import url_to_fs

        self._files = url_to_fs(url, **options)[0]

    async def connect(self) -> None:
        return None

    async def get(self, transfer: Transfer) -> None:
        if transfer.version is None:
            await self.confirm(transfer)
        if size := len(transfer.buffer):
            path, start = self._path(transfer.url), transfer.start
            data = await _in_a_thread(lambda: self._files.cat_file(path, start, start + size))
            if len(data) != size:
                await self.confirm(transfer)
                raise NoRanges if len(data) > size else CutShort
            transfer.buffer[:], transfer.done = data, size

    async def confirm(self, transfer: Transfer) -> None:
        self._files.invalidate_cache()
        about = await _in_a_thread(lambda: self._files.info(self._path(transfer.url)))
        if about["type"] == "directory":
            raise IsADirectoryError
        tag = next((str(about[key]) for key in _VERSION_KEYS if about.get(key)), "")
        transfer.settle(Version(about["size"], tag))

    async def glob(self, pattern: str) -> list[str]:
        self._files.invalidate_cache()
        path = self._path(pattern)
        if "[" in path and await _in_a_thread(lambda: self._files.isfile(path)):
            return [pattern]
        found = await _in_a_thread(lambda: self._files.glob(path, detail=True))
        # Each match takes the place of the pattern's path, so that a host or an archive stays.
        before, is_spelled_out, after = pattern.partition(path.lstrip("/"))
        return [
            before + one.lstrip("/") + after
            if is_spelled_out
            else self._files.unstrip_protocol(one)
            for one, about in found.items()
            if about["type"] == "file"
        ]

    def _path(self, url: str) -> str:
        link = next(link for link in url.split("::") if "://" in link)
        return str(self._files._strip_protocol(link))


def client_for(url: str, options: Mapping[str, Any]) -> Client:
    if is_http(url):
        return HTTPClient(options)
    return S3Client(options) if scheme_of(url) in ("s3", "s3a") else AnyClient(url, options)


async def _in_a_thread(call: Callable[[], Any]) -> Any:
    """A daemon, since exit would wait for a call that hangs in an executor."""
    outcome: Future[Any] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has been closed meanwhile
            try:
                outcome.set_result(call())
            except Exception as error:
                outcome.set_exception(error)

    threading.Thread(target=run, name="dali_adapt-request", daemon=True).start()
    return await asyncio.wrap_future(outcome)
