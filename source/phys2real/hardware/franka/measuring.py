"""Recording one touch of a calibration, in the arm's process."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from phys2real.core.errors import InputError, Phys2RealError
from phys2real.geometry.arrays import Array
from phys2real.geometry.transforms import mean_transform
from phys2real.hardware.franka.fingers import read_opening, require_closed
from phys2real.hardware.franka.station import Station
from phys2real.hardware.safety import Stop
from phys2real.perception.calibration.fitting import Touch
from phys2real.perception.trackers.sighting import Sighting

AVERAGING_SECONDS = 0.5
MIN_SIGHTINGS = 8
LONGEST_SECONDS = 3.0
"""A touch is averaged for up to this long if it takes that to collect `MIN_SIGHTINGS`."""
MAX_ROD_MOTION = 0.001
"""The rod may move this far along each axis during a touch [m]."""


def measure(station: Station) -> Touch:
    """Average the rod's pose and the marker's while both stand still.

    An FR3 pauses its connection while it is guided in Programming mode. So a failed one is opened again, and if that
    fails too, the operator may repeat the touch.
    """
    if station.driver.is_connected:
        with suppress(Stop):
            return _average(station)
    try:
        station.driver.reconnect()
        return _average(station)
    except InputError:
        raise
    except (Stop, Phys2RealError):
        raise InputError(
            "The arm does not answer. In Desk, go back to Execution and activate FCI; the touches so far are kept."
        ) from None


def _average(station: Station) -> Touch:
    if station.cell.has_hand:
        require_closed(read_opening(station.host))
    station.tracker.poll()
    station.tick()
    began = station.state.time
    tips: list[Array] = []
    markers: list[Array] = []
    sightings: list[Sighting] = []
    seconds = LONGEST_SECONDS
    while station.state.time - began < seconds:
        station.tick()
        sighting = station.tracker.poll()
        if sighting is not None and sighting.tracker_from_marker is not None:
            tips.append(station.state.robot_from_tip)
            markers.append(sighting.tracker_from_marker)
            sightings.append(sighting)
        if len(sightings) >= MIN_SIGHTINGS:
            seconds = AVERAGING_SECONDS

    if len(sightings) < MIN_SIGHTINGS:
        raise InputError(f"The tracker does not see the object. {station.tracker.hint()}")
    tip_positions = [tip[:3, 3] for tip in tips]
    if np.ptp(tip_positions, axis=0).max() > MAX_ROD_MOTION:
        raise InputError("The rod moved. Let go of the arm first.")
    rays = [sighting.rays for sighting in sightings if sighting.rays is not None]
    mean_rays = np.mean(rays, axis=0) if rays else None
    mean_sighting = replace(sightings[0], tracker_from_marker=mean_transform(markers), rays=mean_rays)
    return Touch(mean_transform(tips), mean_sighting)
