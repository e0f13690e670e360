"""Many requests in flight from one thread, each tried a bounded number of times."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import copy
import gc
import operator
import os
import random
import threading
import time
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from ..errors import closed_error
from ..runtime.meter import BYTES_FETCHED, REQUESTS, RETRIES, count
from ..runtime.process import Owner
from ..runtime.threads import asked_to_stop
from .clients import MOST_CONNECTIONS, Client, Transfer, client_for
from .failures import Cause, Failure, failure_of
from .urls import server_of

Value = TypeVar("Value")

# The seconds of silence that end each attempt. Where a fifth of all attempts fail, ten leave one
# request in ten million unanswered. A new connection mostly answers sooner than a stalled one.
PATIENCE_SECONDS = (2.0, 2.0, 2.0, 2.0, 2.0, 4.0, 4.0, 4.0, 8.0, 12.0)
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.05, 3.0
_ATTEMPTS_WHILE_DOWN = 2  # so that each further batch fails soon, until an answer comes
_PATIENCE_IN_USUAL_TIMES = 4
_PATIENCE_WITHOUT_PROGRESS = 5  # times as much
_IN_FLIGHT_FOR_A_READ = 32
_POLL_SECONDS, _POLLS_UNTIL_STUCK = 0.1, 3
_CLOSE_SECONDS = 2.0

_jitter = random.SystemRandom()  # the global generator is the user's
_stores: weakref.WeakSet[Store] = weakref.WeakSet()
# A forked child keeps its parent's here for good. It shares their sockets, and must not close them.
_sessions: set[_Session] = set()


class _Collections(threading.local):
    """Tells a thread that has set ``note`` when it starts and stops collecting garbage.

    h5py holds its lock while it waits for a request. If the network's thread then collects one of
    h5py's objects, it waits for that lock. No other thread can collect meanwhile, so a new one is
    safe to make the request in its place.
    """

    # Other threads must run no Python here: a Ctrl-C would be raised in it, and then ignored.
    note: Callable[[str, Any], object] = operator.is_
    __call__: Any = property(operator.attrgetter("note"))


gc.callbacks.append(_collections := _Collections())


class Failed(Exception):
    """It carries no exception of a client's."""

    def __init__(self, failure: Failure) -> None:
        super().__init__()
        self.failure = failure


class _Stuck(Exception):
    """The session has been given up, and the work is to be done again."""


class Store:
    """A client with its settings. It connects when it is needed, and anew in a forked child."""

    def __init__(self, url: str, options: Mapping[str, Any], key: object) -> None:
        self._url, self._options, self.key = url, options, key
        self._leases: dict[int, _Lease] = {}  # by process, and without a lock that a fork may copy

    @classmethod
    def of(cls, url: str, options: Mapping[str, Any]) -> Store:
        """Sources with the same settings share one, and so its thread and its connections."""
        names = [name for name in os.environ if name.startswith("AWS_")]
        key = (server_of(url), options, {n: os.environ[n] for n in names})
        if (store := next((one for one in list(_stores) if one.key == key), None)) is None:
            _stores.add(store := cls(url, options, key))
        return store

    def fetch(self, transfers: Sequence[Transfer]) -> Failure | None:
        while True:
            own = [copy.copy(one) for one in transfers]  # a stuck thread may go on with them later
            with contextlib.suppress(_Stuck):
                failure: Failure | None = self._run(partial(_Session.fetch, transfers=own))
                for transfer, done in zip(transfers, own, strict=True):
                    vars(transfer).update(vars(done))
                return failure

    def glob(self, pattern: str) -> list[str] | Failure:
        while True:
            with contextlib.suppress(_Stuck):
                found: list[str] | Failure = self._run(partial(_Session.glob, pattern=pattern))
                return found

    def release(self) -> None:
        """The connections close once the reads under way have ended."""
        self._leases.clear()

    def _run(self, work: Callable[[_Session, Counter[str]], Any]) -> Any:
        if asked_to_stop():
            raise closed_error()
        lease = self._leases.get(os.getpid()) or self._leases.setdefault(
            os.getpid(), _Lease(self._url, self._options)
        )
        tally: Counter[str] = Counter()
        future = asyncio.run_coroutine_threadsafe(work(lease.session, tally), lease.session.loop)
        try:
            collecting = 0
            while not concurrent.futures.wait([future], _POLL_SECONDS).done:
                if asked_to_stop():
                    raise closed_error()
                collecting = (collecting + 1) * lease.session.is_collecting
                if collecting >= _POLLS_UNTIL_STUCK:
                    if self._leases.get(os.getpid()) is lease:
                        self.release()
                    raise _Stuck
            error = future.exception()
            return error.failure if isinstance(error, Failed) else future.result()
        finally:
            future.cancel()
            del lease  # or a traceback would keep it
            for name, amount in dict(tally).items():
                count(name, amount)


class _Lease:
    """A session runs for as long as something refers to this."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.session = _Session(url, options)
        weakref.finalize(self, self.session.stop)


class _Session:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, options
        self._client: Client | None = None
        self._connecting, self._room = asyncio.Lock(), asyncio.Semaphore(MOST_CONNECTIONS)
        self._usual_seconds = 0.0  # that a request takes
        self._is_down = self.is_collecting = False
        self._owner = Owner()
        self.loop = asyncio.new_event_loop()
        self.loop.set_exception_handler(lambda *_: None)  # its log would quote URLs
        _sessions.add(self)
        self._thread = threading.Thread(target=self._serve, name="dali_adapt-network", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        if self._owner.is_here:
            self.loop.call_soon_threadsafe(self.loop.stop)
            if threading.current_thread() is not self._thread and not self.is_collecting:
                self._thread.join(_CLOSE_SECONDS)

    async def fetch(self, tally: Counter[str], transfers: Sequence[Transfer]) -> None:
        client, waiting = await self._connected(transfers[0].url), iter(transfers)

        async def work() -> None:
            async with self._room:  # kept throughout, so that earlier reads end first
                for transfer in waiting:
                    await self._tried(partial(self._get, client, transfer), transfer.url, tally)
                    tally[BYTES_FETCHED] += transfer.done

        workers = [asyncio.create_task(work()) for _ in transfers[:_IN_FLIGHT_FOR_A_READ]]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
        if not client.shows_progress:
            last = transfers[-1]
            await self._tried(
                lambda seconds: asyncio.wait_for(
                    client.confirm(last), seconds * _PATIENCE_WITHOUT_PROGRESS
                ),
                last.url,
                tally,
            )

    async def glob(self, tally: Counter[str], pattern: str) -> list[str]:
        """A listing takes any time, so only the client's own timeouts end an attempt."""
        client = await self._connected(pattern)
        return await self._tried(lambda _: client.glob(pattern), pattern, tally)

    async def _connected(self, url: str) -> Client:
        async with self._connecting:
            if self._client is None:
                try:
                    client = client_for(self._url, self._options)
                    await client.connect()
                except Exception as error:
                    raise Failed(failure_of(error, url, self._options)) from None
                self._client = client
        return self._client

    async def _tried(
        self, attempt: Callable[[float], Awaitable[Value]], url: str, tally: Counter[str]
    ) -> Value:
        attempts = PATIENCE_SECONDS[:_ATTEMPTS_WHILE_DOWN] if self._is_down else PATIENCE_SECONDS
        for number, patience in enumerate(attempts):
            if number:
                pause = min(FIRST_PAUSE_SECONDS * 2 ** (number - 1), LONGEST_PAUSE_SECONDS)
                await asyncio.sleep(pause * _jitter.uniform(0.5, 1))
                tally[RETRIES] += 1
            tally[REQUESTS] += 1
            try:
                value = await attempt(patience)
            except Exception as error:
                failure = failure_of(error, url, self._options)
                if failure.cause is not Cause.PASSING:
                    break
            else:
                self._is_down = False
                return value
        self._is_down = failure.cause is Cause.PASSING
        raise Failed(failure)

    async def _get(self, client: Client, transfer: Transfer, patience: float) -> None:
        """It ends when no byte has come for so long, or for some times what is usual here."""
        patience = max(patience, _PATIENCE_IN_USUAL_TIMES * self._usual_seconds)
        patience *= 1 if client.shows_progress else _PATIENCE_WITHOUT_PROGRESS
        if transfer.done == len(transfer.buffer):  # it failed after its last byte
            return
        started, done, task = time.monotonic(), -1, asyncio.create_task(client.get(transfer))
        try:
            while not task.done():
                if done == transfer.done:
                    raise TimeoutError
                done = transfer.done
                await asyncio.wait([task], timeout=patience)
        finally:
            task.cancel()
        task.result()
        seconds = min(time.monotonic() - started, PATIENCE_SECONDS[-1])
        self._usual_seconds += (seconds - self._usual_seconds) / 8

    def _note_collection(self, phase: str, _: object) -> None:
        self.is_collecting = phase == "start"

    def _serve(self) -> None:
        _collections.note = self._note_collection
        self.loop.run_forever()
        closing = self._close(asyncio.all_tasks(self.loop))
        with contextlib.suppress(Exception):
            self.loop.run_until_complete(asyncio.wait_for(closing, _CLOSE_SECONDS))
        self.loop.close()
        _sessions.discard(self)

    async def _close(self, tasks: set[asyncio.Task[Any]]) -> None:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._client is not None:
            await self._client.close()
        await asyncio.sleep(0)  # sockets close in the loop's next round
