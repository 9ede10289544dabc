"""Marker trackers: OptiTrack, an AprilTag, or any program that sends poses over UDP.

Each reports the pose of a marker on each object, in metres and in any fixed right-handed frame. Calibration finds that
frame, so no setting says which axis is up. To add a tracker, implement `interface.Tracker`, give it a settings class in
`phys2real.perception.cell_layout`, and add it to `open_tracker`.
"""

from collections.abc import Sequence

from phys2real.perception.cell_layout import OptiTrackSettings, TagSettings, TrackerSettings, UdpSettings
from phys2real.perception.trackers.interface import Tracker
from phys2real.perception.trackers.udp import UdpTracker


def open_tracker(settings: TrackerSettings, names: Sequence[str]) -> Tracker:
    """Start the marker tracker that a cell file describes, for the objects of these names.

    Only that tracker's libraries are imported.
    """
    if isinstance(settings, UdpSettings):
        return UdpTracker(settings, names)
    if isinstance(settings, OptiTrackSettings):
        from phys2real.perception.trackers.optitrack import OptiTrack

        return OptiTrack(settings, names)
    from phys2real.perception.trackers.apriltag import TagTracker

    assert isinstance(settings, TagSettings), "a depth tracker needs more than its settings"
    return TagTracker(settings, names)
