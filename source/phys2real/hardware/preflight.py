"""The look at the table and the pre-flight checks, which run with the arm at rest.

A look checks the protocol, real-time scheduling, the arm's mode, posture and force at rest, and that a depth camera is
still in its place. It then finds the objects and the obstacles. The force at rest becomes the tare.

Before a trial, the object's pose must also be steady, plausible and in the workspace, every other object must be
accounted for, and the pusher must be able to land.
"""

import math
from dataclasses import replace

import numpy as np

from phys2real.core.errors import InputError
from phys2real.core.stops import Stop
from phys2real.geometry.arrays import Array, Vector3
from phys2real.geometry.poses import Pose
from phys2real.hardware.approach import among, landing, plan_back_off
from phys2real.hardware.arm import LOST_WITHOUT_FORCE
from phys2real.hardware.arm_server import ArmServer
from phys2real.hardware.messages import Preflight, PreflightCheck, Readiness
from phys2real.hardware.monitors import PoseMonitor, lies_still
from phys2real.hardware.neighbours import Neighbour
from phys2real.hardware.realtime import realtime_problem
from phys2real.hardware.safety import require_room_for_links
from phys2real.perception.cell_layout import DepthSettings
from phys2real.perception.depth.client import InspectCamera

FIRST_POSE_SECONDS = 3.0
"""The tracker has this long to give its first pose [s]."""
OBSERVING_SECONDS = 0.3
"""The objects are observed for this long, to see that they lie still and how often a pose comes [s]."""
FORCE_SETTLING_TICKS = 20
"""The arm's estimate of force takes this many ticks to follow a new payload."""
TARE_TICKS = 20
"""It is then averaged over this many ticks."""
GREATEST_BIAS = 4.0
"""A sideways force at rest above this exceeds the usual error of the estimate [N]."""
LEAST_CLEARANCE = 0.001
"""A mass that the payload omits makes the tip sag. The tip must stay this far above the table [m]."""
DOUBTFUL_DELAY = 0.15
"""No shipped run was trained for poses that are later than this [s], and no margin allows for them."""
START_MARGIN = 0.05
"""The pusher may start this far outside the workspace [m]."""
HIGHEST_START = 0.6
"""The pusher's tip may start this high [m]."""
DEEPEST_START = 0.002
"""The pusher's tip may seem to be this far inside the table [m]."""
MAX_START_TILT = math.radians(30)
"""The pusher may start tilted this far from the vertical [rad]."""
MAX_FIXED_TILT = math.radians(3)
"""That of an arm that cannot turn it upright may be tilted this far [rad]."""
FARTHEST_TIP = 5.0
"""A tip that is reported farther than this from the base is taken to be in other units [m]."""
MAX_READING_ERROR = 0.002
READING_TICKS = 20
"""In simulation, the reported tip must come this near to the true one [m] within this many ticks."""
GUIDING_REMEDY = "Guide or jog it to above the table, with the pusher pointing down."
_DELAY_REMEDY = "Lower the camera's resolution or exposure, or add light."


def preflight(server: ArmServer, request: Preflight | None) -> Readiness:
    """Run the checks for a trial, or with None, only look. A failure of the arm or the tracker ends them early.

    They also end after the camera's check if a depth camera is not calibrated yet, or has only now seen the object.
    """
    checks = check_driver(server)
    try:
        return _run_checks(server, request, checks)
    except Stop as stop:
        return Readiness([*checks, PreflightCheck(stop.reason, "failed", stop.detail)])
    except InputError as error:
        return Readiness([*checks, PreflightCheck("cell", "failed", str(error))])


def check_driver(server: ArmServer) -> list[PreflightCheck]:
    """The checks of what the connected driver needs and lacks."""
    checks = [PreflightCheck("protocol", "ok", "the arm answers its driver"), _check_real_time(server)]
    if not server.senses_force:
        checks.append(PreflightCheck("force", "warning", LOST_WITHOUT_FORCE))
    return checks


def _run_checks(server: ArmServer, request: Preflight | None, checks: list[PreflightCheck]) -> Readiness:
    """Append each check to `checks` as it passes."""
    looks_again = request is None or request.looks_again or not server.has_checked_arm
    if looks_again:
        server.has_checked_arm = False
        server.driver.check_pusher()
        if server.cell.has_hand:
            checks.append(PreflightCheck("fingers", "ok", "closed"))
        checks.append(check_arm_at_rest(server))
        server.has_checked_arm = True
        if server.cell.has_depth_camera:
            checks.append(_check_camera(server))
            if server.calibration is None:
                return Readiness(checks)
            server.follow(server.camera.look(server.stated_cell.obstacles))
    else:
        _check_mode(server)
    if request is None:
        hidden = _observe(server, None)[0]
        return _found(server, [*checks, *_check_surroundings(server, surveys=True)], hidden)

    if request.pushed is None and server.missing and not server.stated_objects:
        raise InputError(next(iter(server.missing.values())))
    name = server.name_of(request.pushed)
    if server.cell.has_depth_camera and name in server.missing:
        raise InputError(server.missing[name])
    if not server.stated_objects:
        return Readiness(checks)
    obj = server.obj(name)
    hidden, arrivals = _observe(server, name)
    monitor = server.monitors[name]
    checks.append(_check_rate(server, monitor, arrivals, request.period))
    pose = monitor.check(server.state.time)
    checks.append(_check_object(server, pose))
    checks += _check_surroundings(server, surveys=looks_again)
    _require_known_neighbours(server, request.absent)
    cell = server.cell
    is_crowded = cell.obstacles or cell.table or len(server.poses) > 1
    if is_crowded and monitor.arrived_at - monitor.seen_at > DOUBTFUL_DELAY:
        raise InputError(f"Poses come too late for pushing near obstacles or the table's edge. {_DELAY_REMEDY}")

    placed = {each: (server.solid(each), place) for each, place in server.poses.items()}
    plan_back_off(cell, server.table_plane, list(placed.values()), server.state.tip, server.state.rotation)
    require_room_for_links([solid.obstacle_at(place) for solid, place in placed.values()], cell)
    others = [solid.envelope_at(place) for each, (solid, place) in placed.items() if each != name]
    spot, _ = landing(among(cell, others), obj, pose, server.state.tip, request.landing, server.state.rotation)
    x, y = spot.tolist()
    return replace(_found(server, checks, hidden), pose=pose, landing=(x, y), shape=server.shapes.get(name))


def _found(server: ArmServer, checks: list[PreflightCheck], hidden: frozenset[str]) -> Readiness:
    x, y, z = server.state.tip.tolist()
    poses = server.poses
    shapes = {name: shape for name, shape in server.shapes.items() if name in poses}
    missing = dict(server.missing)
    return Readiness(
        checks,
        cell=server.cell,
        poses=poses,
        shapes=shapes,
        hidden=hidden,
        missing=missing,
        passed_over=server.passed_over,
        tip=(x, y, z),
    )


def _check_real_time(server: ArmServer) -> PreflightCheck:
    if server.is_simulated:
        return PreflightCheck("real time", "ok", "not needed: the simulated cell waits for its client")
    if not server.driver.needs_realtime:
        return PreflightCheck("real time", "ok", "not needed by this driver")
    problem = realtime_problem()
    if problem is None:
        return PreflightCheck("real time", "ok", "kernel and permissions")
    if server.cell.arm.require_realtime:
        return PreflightCheck("real time", "failed", f"{problem} To go on without, set arm.require_realtime = false.")
    return PreflightCheck("real time", "warning", problem)


def _check_mode(server: ArmServer) -> None:
    server.tick()
    if server.state.fault is not None:
        raise server.state.fault


def check_arm_at_rest(server: ArmServer) -> PreflightCheck:
    """Check the arm's mode, place and force, and set the tare. Raises `Stop` or `InputError` if it may not move."""
    _check_mode(server)
    server.driver.prepare(server.state)
    resting_force = _resting_force(server) if server.senses_force else np.zeros(3)
    require_true_reading(server)

    state = server.state
    cell = server.stated_cell
    x, y, z = state.tip
    force = math.hypot(*resting_force)
    height = server.tip_height
    tilt = math.acos(np.clip(-state.orientation[2, 2], -1, 1))
    # The first three comparisons are written so that a NaN fails them.
    sag = abs(resting_force[2]) / cell.arm.vertical_stiffness
    is_usual = math.hypot(*resting_force[:2]) <= GREATEST_BIAS and sag <= max(cell.clearance - LEAST_CLEARANCE, 0.001)
    if not (is_usual and force <= cell.limits.force / 2):
        raise InputError(
            f"The arm feels {force:.0f} N at rest. Free the pusher and lift it off the table, or correct [payload]."
        )
    if not height >= -DEEPEST_START:
        raise InputError(
            f"The pusher's tip is at z = {z:.3f} m, inside the table. Correct table_height or pusher.length."
        )
    if not (cell.workspace.contains(x, y, START_MARGIN) and z <= HIGHEST_START):
        raise InputError(f"The pusher is at ({x:.2f}, {y:.2f}, {z:.2f}), away from the workspace. {GUIDING_REMEDY}")
    if not tilt <= (MAX_START_TILT if server.driver.can_tilt else MAX_FIXED_TILT):
        raise InputError(f"The arm is far from its pushing posture. {GUIDING_REMEDY}")
    server.tare = resting_force
    detail = f"pusher at ({x:.3f}, {y:z.3f}), {100 * height:.1f} cm above the table"
    return PreflightCheck("arm", "ok", detail + f", feeling {force:.1f} N" * server.senses_force)


def require_true_reading(server: ArmServer) -> None:
    """Raise `InputError` unless the resting tip is reported in metres, and where a simulated cell has it."""

    def written(tip: Array | Vector3) -> str:
        return "({:z.3f}, {:z.3f}, {:z.3f})".format(*tip)

    if math.hypot(*server.state.tip) > FARTHEST_TIP:
        raise InputError(
            f"The driver reports the tip at {written(server.state.tip)}, which may be millimetres. "
            "Have read and command use metres."
        )
    ticks = 0
    while (true_tip := server.true_tip) is not None and math.dist(server.state.tip, true_tip) > MAX_READING_ERROR:
        if ticks == READING_TICKS:
            raise InputError(
                f"The driver reports the tip at {written(server.state.tip)} m, but the simulator has it at "
                f"{written(true_tip)}. Check the driver's axes, and that it uses the pusher's tip, not the flange."
            )
        server.tick()  # a reading may be a little late
        ticks += 1


def _resting_force(server: ArmServer) -> Array:
    """The force (3,) that the arm reports, with no tare [N]."""
    server.tare = np.zeros(3)
    forces = []
    for _ in range(FORCE_SETTLING_TICKS + TARE_TICKS):
        server.tick()
        forces.append(server.state.force)
    return np.mean(forces[-TARE_TICKS:], axis=0)


def _check_camera(server: ArmServer) -> PreflightCheck:
    camera = server.camera
    camera.pause()
    server.update_cell()
    deadline = server.state.time + FIRST_POSE_SECONDS
    while not camera.has_still:
        server.tick()
        server.poll_camera()
        if server.state.time > deadline:
            raise InputError(camera.hint())
    return PreflightCheck("camera", "ok", camera.call(InspectCamera()))


def _observe(server: ArmServer, pushed: str | None) -> tuple[frozenset[str], set[float]]:
    """Watch the objects lie still, and note in `server.missing` the markers that are neither seen nor hidden.

    Returns:
        The names of the hidden objects, and the times at which a pose of the object `pushed` came [s].
    """
    monitors = server.monitors
    server.tick()  # a camera's search may have taken seconds
    began = server.state.time

    def has_begun() -> bool:
        if pushed is not None:
            return monitors[pushed].arrived_at > began
        return not monitors or any(monitor.heard_at > began for monitor in monitors.values())

    while not has_begun() and server.state.time < began + FIRST_POSE_SECONDS:
        server.tick()
    if pushed is None and not has_begun():
        raise Stop("stale_pose", f"No fresh pose comes from the tracker. {server.tracker.hint(next(iter(monitors)))}")

    watching_since = server.state.time
    first_pose = None if pushed is None else monitors[pushed].check(watching_since)
    arrivals = set() if pushed is None else {monitors[pushed].arrived_at}
    watched: dict[str, Neighbour] = {}
    while server.state.time < watching_since + OBSERVING_SECONDS:
        seconds = server.tick()
        if pushed is not None and first_pose is not None:
            if not lies_still(monitors[pushed].check(server.state.time), first_pose):
                raise InputError("The object is moving, or its pose is very noisy. Let it lie still.")
            arrivals.add(monitors[pushed].arrived_at)
        for name, monitor in monitors.items():
            if name == pushed or monitor.arrived_at <= began or not monitor.is_seen:
                continue
            if name not in watched:
                watched[name] = Neighbour(name, server.solid(name), monitor, may_be_nudged=True)
            watched[name].update(seconds, True, server.may_hide)
            if watched[name].has_moved:
                raise InputError(f"{name!r} is moving, or its pose is very noisy. Let it lie still.")

    unseen = {name for name in monitors if name != pushed and name not in watched}
    if server.cell.has_depth_camera:
        server.missing = {name: problem for name, problem in server.missing.items() if name not in server.poses}
    else:
        server.missing = {name: why for name in sorted(unseen) if (why := _why_missing(server, name, began))}
        for name in server.missing:
            monitors[name].restart(None)
    return frozenset(unseen & server.poses.keys()), arrivals


def _why_missing(server: ArmServer, name: str, since: float) -> str:
    """What to say of a marker that has given no good pose since this time [s]. It is empty if the arm may hide it."""
    monitor = server.monitors[name]
    if monitor.heard_at > since and not monitor.is_untracked:
        return f"{name!r} seems tilted or off the table. Lay it flat; if it is, calibrate its marker again."
    if server.may_hide(name):
        return ""
    return f"The tracker does not see {name!r}. Put it on the table, in view. {server.tracker.hint(name)}"


def _require_known_neighbours(server: ArmServer, absent: tuple[str, ...]) -> None:
    """An object whose marker is lost may still be on the table. A depth camera would see it there."""
    unknown = [problem for name, problem in server.missing.items() if name not in absent]
    if unknown and not server.cell.has_depth_camera:
        raise InputError(f"The arm could hit an object whose place is not known. {unknown[0]}")


def _check_rate(server: ArmServer, poses: PoseMonitor, arrivals: set[float], period: float) -> PreflightCheck:
    rate = (len(arrivals) - 1) / (max(arrivals) - min(arrivals) or OBSERVING_SECONDS)
    needed = max(1 / period, 2 / server.cell.limits.pose_timeout)
    if rate < needed:
        raise InputError(f"Poses come at {rate:.0f} Hz, and {needed:.0f} are needed. Raise the tracker's rate.")
    delay = poses.arrived_at - poses.seen_at
    detail = f"a steady pose, at about {rate:.0f} Hz" + (f", {1000 * delay:.0f} ms after its capture" if delay else "")
    if delay > DOUBTFUL_DELAY:
        return PreflightCheck("tracker", "warning", f"{detail}. {_DELAY_REMEDY}")
    return PreflightCheck("tracker", "ok", detail)


def _check_object(server: ArmServer, pose: Pose) -> PreflightCheck:
    x, y, yaw = pose
    where = f"at ({x:.3f}, {y:z.3f}), turned by {math.degrees(yaw):z.0f}°"
    workspace = server.cell.workspace
    if not workspace.contains(x, y):
        raise InputError(f"The object is {where}, outside the workspace. Put it {workspace.describe()}.")
    return PreflightCheck("object", "ok", where)


def _check_surroundings(server: ArmServer, surveys: bool) -> list[PreflightCheck]:
    """Report on the obstacles, the table's edge and a depth camera's coverage, after a new survey if it `surveys`."""
    stated = server.stated_cell
    things: tuple[Vector3, ...] = ()
    if isinstance(stated.tracker, DepthSettings) and stated.tracker.sees_obstacles:
        seen = server.camera.surroundings
        things = (server.camera.survey(stated) if surveys or seen is None else seen).things
        server.update_cell()
    cell = server.cell
    require_room_for_links(cell.obstacles, cell)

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
            PreflightCheck("view", "ok", f"the pusher keeps to the {share:.0%} of the workspace that the camera sees")
        )
    return checks
