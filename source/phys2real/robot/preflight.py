"""What is checked, with the arm at rest, before every trial."""

import math

import numpy as np

from phys2real.errors import InputError
from phys2real.geometry.poses import Pose, within
from phys2real.robot.approach import landing_spot
from phys2real.robot.frames import UPRIGHT
from phys2real.robot.messages import Check, Readiness
from phys2real.robot.realtime import realtime_problem
from phys2real.robot.safety import Stop
from phys2real.robot.station import Station

FIRST_POSE_SECONDS, WATCH_SECONDS = 3.0, 0.3
STILL = (0.01, math.radians(6))
"""An object that stays within this of one pose counts as lying still, with any tracker's noise."""
START_MARGIN, HIGHEST_START = 0.05, 0.6
"""The rod may start this far beside the workspace and this high [m], which takes in Franka's own ready pose."""
_GUIDE = "Guide it by hand to above the table, with the rod down and the elbow up."


def preflight(station: Station, period: float) -> Readiness:
    checks = [Check("protocol", "ok", "the arm and this build of franky agree"), _real_time(station)]
    try:
        checks.append(Check("arm", "ok", _arm(station)))
        checks.append(Check("tracker", "ok", _tracker(station, period)))
        pose = station.watch.check(station.state.time)
        checks.append(Check("object", "ok", _object(station, pose)))
        x, y = landing_spot(station.cell, station.obj, pose, station.state.tip[:2]).tolist()
    except Stop as stop:
        return Readiness([*checks, Check(stop.reason, "failed", stop.detail)])
    except InputError as error:
        return Readiness([*checks, Check("cell", "failed", str(error))])
    return Readiness(checks, pose, (x, y))


def _real_time(station: Station) -> Check:
    if station.is_simulated:
        return Check("real time", "ok", "not needed: the simulated cell waits for its client")
    if (problem := realtime_problem()) is None:
        return Check("real time", "ok", "kernel and permissions")
    if station.cell.arm.require_realtime:
        return Check("real time", "failed", f"{problem} To go on without, set arm.require_realtime = false.")
    return Check("real time", "warning", problem)


def _arm(station: Station) -> str:
    station.tick()
    if station.state.fault is not None:
        raise station.state.fault
    station.franka.fit_rod()
    for _ in range(20):  # the arm's estimate of force takes a moment to follow a new payload
        station.tick()
    state, cell = station.state, station.cell
    (x, y, z), force = state.tip, math.hypot(*state.force)
    tilt = math.acos(np.clip(-state.robot_from_tip[2, 2], -1, 1))
    twist = (state.rotation * UPRIGHT.inv()).magnitude()
    if not force <= cell.limits.force / 2:
        raise InputError(f"The arm feels {force:.0f} N at rest. Free the rod, or correct the cell's [payload].")
    if not z >= cell.table_height - 0.002:
        raise InputError(f"The rod's tip is at z = {z:.3f} m, inside the table. Correct table_height or rod.length.")
    if not (cell.workspace.contains(x, y, START_MARGIN) and z <= HIGHEST_START):
        raise InputError(f"The rod is at ({x:.2f}, {y:.2f}, {z:.2f}), away from the workspace. {_GUIDE}")
    if tilt > math.radians(30) or np.abs(state.joints[[2, 4]]).max() > 0.6:
        raise InputError(f"The arm is far from its pushing posture. {_GUIDE}")
    if twist > math.radians(100):
        raise InputError("The flange is turned away. Turn joint 7 by hand to near the middle of its range.")
    return f"rod at ({x:.3f}, {y:z.3f}), {100 * (z - cell.table_height):.1f} cm above the table, feeling {force:.1f} N"


def _tracker(station: Station, period: float) -> str:
    watch, began = station.watch, station.state.time
    while watch.seen_at <= began and station.state.time < began + FIRST_POSE_SECONDS:
        station.tick()
    first, began, times = watch.check(station.state.time), station.state.time, set()
    while station.state.time < began + WATCH_SECONDS:
        station.tick()
        if not within(watch.check(station.state.time), first, STILL):
            raise InputError("The object is moving, or its pose is very noisy. Let it lie still.")
        times.add(watch.seen_at)
    rate = (len(times) - 1) / (station.state.time - began)
    needed = max(1 / period, 2 / station.cell.limits.pose_timeout)
    if rate < needed:
        raise InputError(f"Poses come at {rate:.0f} Hz, and {needed:.0f} are needed. Raise the tracker's rate.")
    return f"a steady pose, at about {rate:.0f} Hz"


def _object(station: Station, pose: Pose) -> str:
    x, y, yaw = pose
    where, workspace = f"at ({x:.3f}, {y:z.3f}), turned by {math.degrees(yaw):z.0f}°", station.cell.workspace
    if not workspace.contains(x, y):
        raise InputError(f"The object is {where}, outside the workspace. Put it {workspace.describe()}.")
    return where
