"""Faults arrive at their own batch, and nothing hangs."""

import threading

import numpy as np
import pytest

from dali_adapt import ArraySource, LoaderWarning

from ..helpers import Numbers, ids, load, run_python, write


class Mine(Exception):
    pass


def outcomes(loader):
    batches, seen = iter(loader), []
    while True:
        try:
            seen.append(next(batches).tolist())
        except StopIteration:
            return seen
        except Exception as error:
            seen.append(type(error))


def failing_at(row, error):
    def hook(rows):
        if row in rows:
            raise error

    return hook


def test_a_users_error_keeps_its_type_and_takes_only_its_own_batch(backend):
    loader = load(Numbers(400, failing_at(301, Mine())), 2, backend=backend)
    expected = [Mine if row == 300 else [row, row + 1] for row in range(0, 400, 2)]
    assert outcomes(loader) == outcomes(loader) == expected


def test_a_callables_error_takes_only_its_own_batch():
    def picky(batch):
        failing_at(2, Mine())(batch)
        return batch

    assert outcomes(load(Numbers(6), 2, transform=picky)) == [[0, 1], Mine, [4, 5]]


def test_stop_iteration_from_a_source_does_not_end_the_epoch():
    loader = load(Numbers(6, failing_at(2, StopIteration())), 2)
    assert outcomes(loader) == [[0, 1], RuntimeError, [4, 5]]


def test_a_samplers_error_comes_after_the_batches_before_it():
    def sampler():
        yield from range(4)
        raise Mine

    assert outcomes(load(Numbers(6), 2, sampler=sampler())) == [[0, 1], [2, 3], Mine]


def test_an_error_that_passes_is_reported_and_loses_nothing():
    left = [OSError("a hiccup")]

    def hiccup(rows):
        if len(rows) > 2 and left:
            raise left.pop()

    with pytest.warns(LoaderWarning, match="a hiccup"):
        assert ids(load(Numbers(400, hiccup), 2)) == list(range(400))


def test_a_timeout_loses_nothing():
    go = threading.Event()
    batches = iter(load(Numbers(4, lambda rows: go.wait()), 2, timeout=0.3))
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)
    go.set()
    assert ids(batches) == [0, 1, 2, 3]


def test_a_closed_loader_ends_its_iterators_aloud_and_can_start_again():
    with load(ArraySource(np.arange(4000)), 2) as loader:
        batches = iter(loader)
        next(batches)
    with pytest.raises(RuntimeError, match="closed"):
        list(batches)
    assert ids(loader) == list(range(4000))


def test_ctrl_c_fork_and_exit_in_mid_epoch(tmp_path, backend):
    rows = np.arange(600)
    x = rows.repeat(700).reshape(600, -1).astype("f4")
    write(tmp_path / "a.h5", options={"compression": "gzip"}, x=x)
    write(tmp_path / "a.h5", "a", y=rows, text=rows.astype(bytes).astype(object))
    printed = run_python(
        """
        import os, signal, sys, threading, time
        from dali_adapt import DaliLoader, HDF5Source, transforms as T

        source = HDF5Source(sys.argv[1], ["x", "y", "text"])
        loader = DaliLoader(source, 8, True, transform=T.Normalize(0, 1), device="cpu",
                            backend=sys.argv[2])

        def check(batches):
            seen = []
            for x, y, text in batches:
                assert x[:, -1].tolist() == y.tolist() == list(map(int, text))
                seen += y.tolist()
            return sorted(seen)

        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            while True:
                check(loader)
        except KeyboardInterrupt:
            print("interrupted", flush=True)
        started = iter(loader)
        first = next(started)
        for _ in range(2):
            if os.fork() == 0:
                assert check(loader) == list(range(600))
                try:
                    list(started)
                except RuntimeError as error:
                    os.write(1, b"%r " % ("forked" in str(error)))  # whole, beside its twin
                sys.exit()
        assert check([first, *started]) == list(range(600))
        print(os.wait()[1], os.wait()[1])
        unfinished = iter(loader)
        next(unfinished)
        """,
        tmp_path / "a.h5",
        backend,
    )
    assert printed.split() == ["interrupted", "True", "True", "0", "0"]


def test_ctrl_c_within_a_sampler_never_ends_the_epoch_in_silence():
    class Sampler:
        interrupts = True

        def __iter__(self):
            for row in range(400):
                if row == 301 and self.interrupts:
                    self.interrupts = False
                    raise KeyboardInterrupt
                yield row

    loader = load(Numbers(400), 2, sampler=Sampler())
    batches, seen = iter(loader), []
    with pytest.raises(KeyboardInterrupt):
        seen.extend(batches)
    with pytest.raises(RuntimeError, match=r"interrupted.*load_state_dict"):
        next(batches)
    loader.load_state_dict(loader.state_dict())
    assert ids([*seen, *loader]) == list(range(400))


@pytest.mark.parametrize("threads", [1, 2])
def test_timeout_holds_while_a_cache_fills_and_loses_nothing(threads):
    go = threading.Event()
    source = Numbers(1000, lambda rows: rows[-1] < 10 or go.wait(60))
    loader = load(source, 10, cache="host", timeout=0.2, num_workers=threads)
    batches = iter(loader)
    with pytest.raises(RuntimeError, match=r"timed out after 0\.2"):
        next(batches)
    go.set()
    loader.timeout = 60
    assert ids(batches) == list(range(1000))


def test_with_a_timeout_a_cache_is_filled_in_pieces_that_start_at_a_batch_and_grow():
    source = Numbers(5000)
    assert ids(load(source, 10, cache="host", timeout=60, num_workers=1)) == list(range(5000))
    assert len(source.reads[1]) <= 10 < len(source.reads[-2]) and source.rows_read == 5000


def test_hung_reads_of_several_loaders_share_one_wait_at_exit():
    code = """
        import threading
        from dali_adapt.runtime import threads
        from tests.helpers import Numbers, load

        threads._JOIN_SECONDS, join, waits = 1.0, threading.Thread.join, []
        hung = threading.Semaphore(0)

        def hang(rows):
            if rows[-1] >= 10:
                hung.release(), threading.Event().wait()

        def noted(thread, timeout=None):
            print(timeout, flush=True), join(thread, timeout)

        iterators = [iter(load(Numbers(99, hang), 10, num_workers=1)) for _ in range(3)]
        for one in iterators:
            next(one), hung.acquire()
        threading.Thread.join = noted
    """
    waits = [float(line) for line in run_python(code).split() if line != "None"]
    assert len(waits) >= 3 and sum(waits) < 1.5
