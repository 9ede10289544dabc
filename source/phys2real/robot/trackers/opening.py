"""Opening the tracker that a cell file describes."""

from phys2real.robot.cell import OptiTrackSettings, TagSettings, TrackerSettings, UdpSettings
from phys2real.robot.trackers.sighting import Tracker
from phys2real.robot.trackers.udp import UdpTracker


def open_tracker(settings: TrackerSettings) -> Tracker:
    """Start listening. Only the libraries of this kind of tracker are imported."""
    if isinstance(settings, UdpSettings):
        return UdpTracker(settings)
    if isinstance(settings, OptiTrackSettings):
        from phys2real.robot.trackers.optitrack import OptiTrack

        return OptiTrack(settings)
    from phys2real.robot.trackers.tags import TagTracker

    assert isinstance(settings, TagSettings), "a depth tracker needs more than its settings"
    return TagTracker(settings)
