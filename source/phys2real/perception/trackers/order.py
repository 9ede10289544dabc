"""Telling a tracker's new frames from repeated and late ones, by their numbers."""

from collections import deque

RESTART_FRAMES = 3
"""This many rising numbers, all below the newest, mean that the tracker has started again."""
_REMEMBERED = 64
_COUNTER_SIZES = (2**8, 2**16, 2**32)
_WRAP_MARGIN = 16
"""A counter is taken to have wrapped if that explains its step with fewer lost frames than this."""


def _frames_between(earlier: int, later: int) -> int:
    """How far a counter has advanced, allowing for its wrap. It is negative if `later` is the older one."""
    step = later - earlier
    for size in _COUNTER_SIZES:
        if max(abs(earlier), abs(later)) < size and 0 < size - abs(step) <= _WRAP_MARGIN:
            return step - size if step > 0 else step + size
    return step


class FrameOrder:
    """Is shown the number of every frame that arrives, whoever sent it."""

    def __init__(self) -> None:
        self._newest: int | None = None
        self._recent: deque[int] = deque(maxlen=_REMEMBERED)
        self._rising_below: list[int] = []

    def is_new(self, frame: int) -> bool:
        """Whether this frame was measured after all those that were taken so far."""
        is_repeat = frame in self._recent
        self._recent.append(frame)
        if is_repeat or frame == self._newest:
            return False
        if self._newest is not None and _frames_between(self._newest, frame) < 0:
            if self._rising_below and frame <= self._rising_below[-1]:
                self._rising_below.clear()
            self._rising_below.append(frame)
            if len(self._rising_below) < RESTART_FRAMES:
                return False
        self._newest = frame
        self._rising_below.clear()
        return True
