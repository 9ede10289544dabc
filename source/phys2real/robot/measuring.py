"""Recording one touch of a calibration, in the arm's process."""

from dataclasses import replace

import numpy as np

from phys2real.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.robot.frames import mean_transform
from phys2real.robot.messages import Touch
from phys2real.robot.station import Station
from phys2real.robot.trackers.sighting import Sighting

SHORTEST, LONGEST = 0.5, 3.0
"""Seconds to average over. It goes on beyond the first only for want of sightings."""
MIN_SIGHTINGS = 8
STILLNESS = 0.001


def measure(station: Station) -> Touch:
    station.tracker.poll()
    station.tick()
    began = station.state.time
    tips: list[Array] = []
    markers: list[Array] = []
    sightings: list[Sighting] = []
    while station.state.time - began < (SHORTEST if len(tips) >= MIN_SIGHTINGS else LONGEST):
        station.tick()
        if (sighting := station.tracker.poll()) is not None and sighting.tracker_from_marker is not None:
            tips.append(station.state.robot_from_tip)
            markers.append(sighting.tracker_from_marker)
            sightings.append(sighting)
    if len(tips) < MIN_SIGHTINGS:
        raise InputError(f"The tracker does not see the object. {station.tracker.hint()}")
    if np.ptp([tip[:3, 3] for tip in tips], axis=0).max() > STILLNESS:
        raise InputError("The rod moved. Let go of the arm first.")
    rays = [sighting.rays for sighting in sightings if sighting.rays is not None]
    mean_rays = np.mean(rays, axis=0) if rays else None
    return Touch(
        mean_transform(tips), replace(sightings[0], tracker_from_marker=mean_transform(markers), rays=mean_rays)
    )
