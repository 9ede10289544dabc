import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phys2real.perception.trackers.interface import FrameOrder


def taken(frames):
    return list(filter(FrameOrder().is_new, frames))


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        ([7, 6] * 99, [7]),
        ([100, 40, 101], [100, 101]),
        ([1, 3, 2, 4], [1, 3, 4]),
        ([9000, 1, 2, 3, 4], [9000, 3, 4]),
        ([254, 255, 0, 1], [254, 255, 0, 1]),
        ([65534, 1, 65535, 2], [65534, 1, 2]),
        ([2**31 - 1, -(2**31)], [2**31 - 1, -(2**31)]),
    ],
)
def test_only_newer_frames_are_taken_allowing_for_a_restart_and_a_wrap(frames, expected):
    assert taken(frames) == expected


@given(st.lists(st.integers(0, 2**32), min_size=1, max_size=20), st.randoms())
def test_frozen_senders_in_any_order_give_nothing_after_their_first_frames(frozen, random):
    later = [frame for _ in range(20) for frame in random.sample(frozen, len(frozen))]
    assert taken(frozen + later) == taken(frozen)


def test_a_live_sender_is_followed_beside_a_frozen_one_that_is_ahead():
    frames = itertools.chain.from_iterable((5000, frame) for frame in range(200))
    assert taken(frames) == [5000, *range(2, 200)]
