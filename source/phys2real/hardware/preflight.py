"""What is checked, with the arm at rest, before every trial."""

import math

import numpy as np

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array, Vector3
from phys2real.geometry.poses import Pose, within
from phys2real.geometry.transforms import UPRIGHT
from phys2real.hardware.approach import landing
from phys2real.hardware.arm_server import ArmServer
from phys2real.hardware.franka.driver import read_opening, require_closed
from phys2real.hardware.messages import PreflightCheck, Readiness
from phys2real.hardware.realtime import realtime_problem
from phys2real.hardware.safety import STILL_TOLERANCE, Stop, require_room_at_base
from phys2real.perception.cell_layout import DepthSettings
from phys2real.perception.depth.client import InspectCamera

FIRST_POSE_SECONDS = 3.0
"""The tracker has this long to give its first pose."""
WATCH_SECONDS = 0.3
"""The object is watched for this long, to see that it lies still and how often its pose comes."""
FORCE_SETTLING_TICKS = 20
"""The arm's estimate of force takes this long to follow a new payload."""
TARE_TICKS = 20
"""It is then averaged for this long."""
GREATEST_BIAS = 4.0
"""More sideways force than this at rest is more than the estimate's usual error [N]."""
LEAST_CLEARANCE = 0.001
"""A weight that the payload leaves out may lower the tip until it is this far above the table [m]."""
DOUBTFUL_DELAY = 0.15
"""No shipped run was trained for poses that are later than this [s], and no margin allows for them."""
START_MARGIN = 0.05
"""The rod may start this far beside the workspace [m]."""
HIGHEST_START = 0.6
"""The rod's tip may start this high [m], which takes in Franka's own ready pose."""
DEEPEST_START = 0.002
"""The rod's tip may seem to be this far inside the table [m]."""
MAX_START_TILT = math.radians(30)
MAX_START_TWIST = math.radians(100)
"""The rod may start turned this far from `UPRIGHT`, about any axis."""
MAX_ARM_ROLL = 0.6
"""Joints 3 and 5, which are at zero in the pushing posture, may start this far from it [rad]."""
_DELAY_REMEDY = "Lower the camera's resolution or exposure, or add light."
_REMEDY = "Guide it by hand to above the table, with the rod down and the elbow up."


def preflight(station: ArmServer, period: float) -> Readiness:
    """Run the checks for a policy with this control period [s]. A failure of the arm or the tracker ends them.

    With a depth camera that is not yet calibrated, or has only now seen the object, they end with that camera.
    """
    checks = [PreflightCheck("protocol", "ok", "the arm and this build of franky agree"), _check_real_time(station)]
    try:
        if station.cell.has_hand:
            checks.append(_check_fingers(station))
        checks.append(_check_arm(station))
        if station.cell.has_depth_camera:
            checks.append(_check_camera(station))
            if station.calibration is None:
                return Readiness(checks)
            station.camera.locate()
            if station.known_object is None:
                return Readiness(checks)
            station.watch_afresh()
        checks.append(_check_tracker(station, period))
        pose = station.watch.check(station.state.time)
        checks.append(_check_object(station, pose))
        checks += _check_surroundings(station)
        x, y = landing(station.cell, station.solid, pose, station.state.tip)[0].tolist()
    except Stop as stop:
        return Readiness([*checks, PreflightCheck(stop.reason, "failed", stop.detail)])
    except InputError as error:
        return Readiness([*checks, PreflightCheck("cell", "failed", str(error))])
    return Readiness(checks, pose, (x, y), station.cell, station.seen_shape)


def _check_real_time(station: ArmServer) -> PreflightCheck:
    if station.is_simulated:
        return PreflightCheck("real time", "ok", "not needed: the simulated cell waits for its client")
    problem = realtime_problem()
    if problem is None:
        return PreflightCheck("real time", "ok", "kernel and permissions")
    if station.cell.arm.require_realtime:
        return PreflightCheck("real time", "failed", f"{problem} To go on without, set arm.require_realtime = false.")
    return PreflightCheck("real time", "warning", problem)


def _check_fingers(station: ArmServer) -> PreflightCheck:
    require_closed(read_opening(station.host))
    return PreflightCheck("fingers", "ok", "closed")


def _check_arm(station: ArmServer) -> PreflightCheck:
    station.tick()
    if station.state.fault is not None:
        raise station.state.fault
    station.driver.fit_rod()
    resting_force = _resting_force(station)

    state = station.state
    cell = station.stated_cell
    x, y, z = state.tip
    force = math.hypot(*resting_force)
    height = z - station.table.height_at(state.tip)
    tilt = math.acos(np.clip(-state.robot_from_tip[2, 2], -1, 1))
    twist = (state.rotation * UPRIGHT.inv()).magnitude()
    _, _, upper_arm_roll, _, forearm_roll, _, _ = state.joints
    # The first three comparisons are written so that a NaN fails them.
    sag = abs(resting_force[2]) / cell.arm.vertical_stiffness
    is_usual = math.hypot(*resting_force[:2]) <= GREATEST_BIAS and sag <= max(cell.clearance - LEAST_CLEARANCE, 0.001)
    if not (is_usual and force <= cell.limits.force / 2):
        raise InputError(
            f"The arm feels {force:.0f} N at rest. Free the rod and lift it off the table, or correct [payload]."
        )
    if not height >= -DEEPEST_START:
        raise InputError(f"The rod's tip is at z = {z:.3f} m, inside the table. Correct table_height or rod.length.")
    if not (cell.workspace.contains(x, y, START_MARGIN) and z <= HIGHEST_START):
        raise InputError(f"The rod is at ({x:.2f}, {y:.2f}, {z:.2f}), away from the workspace. {_REMEDY}")
    if tilt > MAX_START_TILT or max(abs(upper_arm_roll), abs(forearm_roll)) > MAX_ARM_ROLL:
        raise InputError(f"The arm is far from its pushing posture. {_REMEDY}")
    if twist > MAX_START_TWIST:
        raise InputError("The flange is turned away. Turn joint 7 by hand to near the middle of its range.")
    station.tare = resting_force
    detail = f"rod at ({x:.3f}, {y:z.3f}), {100 * height:.1f} cm above the table, feeling {force:.1f} N"
    return PreflightCheck("arm", "ok", detail)


def _resting_force(station: ArmServer) -> Array:
    """The force (3,) that the arm reports, with no tare [N]."""
    station.tare = np.zeros(3)
    forces = []
    for _ in range(FORCE_SETTLING_TICKS + TARE_TICKS):
        station.tick()
        forces.append(station.state.force)
    return np.mean(forces[-TARE_TICKS:], axis=0)


def _check_camera(station: ArmServer) -> PreflightCheck:
    camera = station.camera
    camera.pause()
    station.update_cell()
    deadline = station.state.time + FIRST_POSE_SECONDS
    while not camera.has_still:
        station.tick()
        station.look()
        if station.state.time > deadline:
            raise InputError(camera.hint())
    return PreflightCheck("camera", "ok", camera.call(InspectCamera()))


def _check_tracker(station: ArmServer, period: float) -> PreflightCheck:
    watch = station.watch
    waiting_since = station.state.time
    while watch.arrived_at <= waiting_since and station.state.time < waiting_since + FIRST_POSE_SECONDS:
        station.tick()

    watching_since = station.state.time
    first_pose = watch.check(watching_since)
    arrivals = {watch.arrived_at}
    while station.state.time < watching_since + WATCH_SECONDS:
        station.tick()
        if not within(watch.check(station.state.time), first_pose, STILL_TOLERANCE):
            raise InputError("The object is moving, or its pose is very noisy. Let it lie still.")
        arrivals.add(watch.arrived_at)

    rate = (len(arrivals) - 1) / (max(arrivals) - min(arrivals) or WATCH_SECONDS)
    needed = max(1 / period, 2 / station.cell.limits.pose_timeout)
    if rate < needed:
        raise InputError(f"Poses come at {rate:.0f} Hz, and {needed:.0f} are needed. Raise the tracker's rate.")
    delay = watch.arrived_at - watch.seen_at
    detail = f"a steady pose, at about {rate:.0f} Hz" + (f", {1000 * delay:.0f} ms after its capture" if delay else "")
    if delay > DOUBTFUL_DELAY:
        return PreflightCheck("tracker", "warning", f"{detail}. {_DELAY_REMEDY}")
    return PreflightCheck("tracker", "ok", detail)


def _check_object(station: ArmServer, pose: Pose) -> PreflightCheck:
    x, y, yaw = pose
    where = f"at ({x:.3f}, {y:z.3f}), turned by {math.degrees(yaw):z.0f}°"
    workspace = station.cell.workspace
    if not workspace.contains(x, y):
        raise InputError(f"The object is {where}, outside the workspace. Put it {workspace.describe()}.")
    return PreflightCheck("object", "ok", where)


def _check_surroundings(station: ArmServer) -> list[PreflightCheck]:
    """Take in what else a depth camera sees. There is a check for each of the obstacles, the edge and a narrow view."""
    stated = station.stated_cell
    things: tuple[Vector3, ...] = ()
    if isinstance(stated.tracker, DepthSettings) and stated.tracker.sees_obstacles:
        things = station.camera.survey(stated).things
        station.update_cell()
    cell = station.cell
    require_room_at_base(cell.obstacles, cell.table_height)
    if (cell.obstacles or cell.table) and station.watch.arrived_at - station.watch.seen_at > DOUBTFUL_DELAY:
        raise InputError(f"Poses come too late for pushing near obstacles or the table's edge. {_DELAY_REMEDY}")

    checks = []
    if cell.obstacles:
        parts = [f"{len(stated.obstacles)} given"] * bool(stated.obstacles)
        parts += [f"one seen at ({x:.2f}, {y:z.2f}), {100 * height:.0f} cm high" for x, y, height in things]
        checks.append(
            PreflightCheck("obstacles", "ok", "; ".join(parts) + ". What they hide counts too" * bool(things))
        )
    if cell.table:
        source = "as given" if cell.table == stated.table else "as far as the camera sees it"
        (left, bottom), (right, top) = np.min(cell.table, axis=0), np.max(cell.table, axis=0)
        checks.append(
            PreflightCheck(
                "table", "ok", f"x from {left:z.2f} to {right:z.2f}, y from {bottom:z.2f} to {top:z.2f}, {source}"
            )
        )
    if cell.workspace != stated.workspace:
        share = cell.workspace.region.area / stated.workspace.region.area
        checks.append(
            PreflightCheck("view", "ok", f"the rod keeps to the {share:.0%} of the workspace that the camera sees")
        )
    return checks
