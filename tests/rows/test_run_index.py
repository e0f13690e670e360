"""A set of rows finds its members alike, with and without an index of its runs."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dali_adapt.rows.ranges import RowSet
from dali_adapt.rows.run_index import RunIndex


@given(st.lists(st.tuples(st.integers(1, 300), st.integers(1, 200)), min_size=1, max_size=8))
def test_members_and_their_places(gaps_and_lengths):
    marks = np.repeat(np.tile([False, True], len(gaps_and_lengths)), np.ravel(gaps_and_lengths))
    members, asked = np.flatnonzero(marks), np.arange(len(marks) + 600)[::-1]
    places, held = RowSet(members).find(asked)
    assert np.array_equal(held, np.isin(asked, members))
    assert np.array_equal(members[places[held]], asked[held])


def test_an_answer_that_is_kept_follows_no_array_that_changes():
    members, asked = RowSet(np.r_[0:100, 5000:5100]), np.array([5001, 200, 3])
    for _ in range(2):
        places, held = members.find(asked)
        assert (places[held].tolist(), held.tolist()) == ([101, 3], [True, False, True])
        places[:], held[:] = 0, False
    asked[1] = 7
    assert members.find(asked)[0].tolist() == [101, 7, 3]


def test_only_long_runs_get_an_index():
    assert RunIndex.of(np.r_[0:100, 5000:5100]) is not None
    assert RunIndex.of(np.arange(0, 200, 2)) is None
    assert RunIndex.of(np.r_[0, 2:100, 10**9 : 10**9 + 100]) is None
