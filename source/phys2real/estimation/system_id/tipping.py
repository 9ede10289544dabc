"""Recognising an attempt in which the object tipped over, which a tracker shows only as a fault of its own."""

from typing import NamedTuple

from phys2real.estimation.system_id.attempts import Attempt
from phys2real.estimation.system_id.training_setup import TrainingSetup

LEANING_SECONDS = 2.0
"""An object may lean for this long before it goes over, and its tracked pose then jumps or is lost."""
_TIPPED_STOPS = ("tipped", "toppled")
_TRACKING_STOPS = ("untracked", "implausible_pose", "pose_jump", "rod_in_object")
_LOST_SECONDS = 0.25
_NEAR_PUSHER = 0.02
"""The pusher is at the object if the gap between them is less than this [m]."""


class Tipping(NamedTuple):
    time: float
    """When the object was last seen, from the start of the trial [s]."""
    evidence: str


def find_tipping(attempt: Attempt, setup: TrainingSetup) -> Tipping | None:
    """Logs hold no tilt, so this goes by the reason for the stop, and by whether the object's shape lets it tip."""
    episode = attempt.episode
    if episode is None or attempt.success or not len(episode.seen):
        return None
    last = episode.seen[-1]
    time = float(episode.t[last] - episode.t[0])
    if attempt.stop in _TIPPED_STOPS:
        return Tipping(time, "the object tipped over")
    is_at_pusher = setup.gap_at(episode.pose[[last]], episode.rod[[last]])[0] < _NEAR_PUSHER
    if attempt.stop == "implausible_pose" and is_at_pusher and last > episode.seen[0]:
        return Tipping(time, "the object seems to have tipped over: it was seen tilted after a push")
    is_lost = attempt.stop in _TRACKING_STOPS or episode.t[-1] - episode.t[last] > _LOST_SECONDS
    hazard = setup.hazard if is_lost else None
    if hazard and (hazard.kind == "too tall" or (hazard.kind == "tips" and is_at_pusher)):
        return Tipping(time, "the object seems to have tipped over: it was lost for good, and its shape lets it tip")
    return None
