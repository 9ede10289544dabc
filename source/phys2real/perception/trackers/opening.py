"""Opening the tracker that a cell file describes."""

from phys2real.perception.cell_layout import OptiTrackSettings, TagSettings, TrackerSettings, UdpSettings
from phys2real.perception.trackers.interface import Tracker
from phys2real.perception.trackers.udp import UdpTracker


def open_tracker(settings: TrackerSettings) -> Tracker:
    """Start listening. Only the libraries of this kind of tracker are imported."""
    if isinstance(settings, UdpSettings):
        return UdpTracker(settings)
    if isinstance(settings, OptiTrackSettings):
        from phys2real.perception.trackers.optitrack import OptiTrack

        return OptiTrack(settings)
    from phys2real.perception.trackers.apriltag import TagTracker

    assert isinstance(settings, TagSettings), "a depth tracker needs more than its settings"
    return TagTracker(settings)
