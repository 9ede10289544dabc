"""The planar kernel: quasi-static pushing of a polygon by a round pusher, in Warp, on the CPU or on CUDA.

At up to 10 cm/s inertia hardly matters, so the state has no velocities. Under an ellipsoidal limit surface, a force f
at the arm r from its centre moves that centre along f, and turns the object by (r x f) / radius², in the same
proportion. Mass and table friction cancel out. The pusher sticks or slides by Coulomb's law.

The object stands on `feet` (see `objects.feet`). A Coulomb foot is a viscous one whose drag is its load over its speed,
and viscous feet make an ellipsoid: about their centre, with their spread as the radius, both weighted by that drag. So
each contact is solved twice: on the ellipsoid of the last motion, and then on that of the new one. The loads on the
feet are fixed; in reality, a push above the table shifts some weight onto the feet ahead.

One push is a long chain of dependent operations. On the CPU, a thread therefore steps a row of environments ("lanes")
together in vector instructions, and the code avoids branches. tests/support/reference_mechanics.py solves the same
mechanics in plain NumPy: read that first. The tests hold the kernel to it.
"""

import math
from functools import cache

import numpy as np
import warp as wp

from phys2real.geometry.arrays import Array
from phys2real.geometry.lanes import (
    CPU_LANES,
    KERNEL_OPTIONS,
    Tensor,
    choose,
    clamp,
    edge,
    in_rows,
    lanes_for,
    launch,
    replace,
)
from phys2real.objects.feet import FEET, Mechanics

# Far under one, so the pusher's centre never crosses an edge; and just over half of a default path's segment.
SUBSTEP_IN_ROD_RADII = wp.constant(0.2501)
MAX_SUBSTEPS = wp.constant(4096.0)
MAX_CONTACT_PASSES = wp.constant(32.0)
DEPTH_TOLERANCE = wp.constant(2.0e-5)
CARRIED_DEPTH = wp.constant(2.5e-4)  # what one substep may leave for the next to clear
SUPPORT_ITERATIONS = wp.constant(2)


@wp.func
def _rotate(x: float, y: float, cos: float, sin: float) -> tuple[float, float]:
    return cos * x - sin * y, sin * x + cos * y


@wp.func
def _contact_push(
    normal_lever: float, tangent_lever: float, depth: float, drag: float, mobility: float, friction: float, creep: float
) -> tuple[float, float]:
    """The move of the ellipsoid's centre, along the normal and the tangent, that clears `depth` and any `drag` it can.

    A lever is the torque about that centre of a unit force in that direction, and `mobility` is 1 / radius².
    """
    # How far the contact point moves per unit of force: a symmetric 2 x 2 matrix in (normal, tangent).
    nn, tt = 1.0 + mobility * normal_lever * normal_lever, 1.0 + creep + mobility * tangent_lever * tangent_lever
    nt = mobility * normal_lever * tangent_lever

    normal, tangent = tt * depth - nt * drag, nn * drag - nt * depth  # if it sticks; times the determinant
    sticks = wp.abs(tangent) <= friction * normal
    cone_edge = choose(tangent < 0.0, -friction, friction)
    scale = 1.0 / choose(sticks, nn * tt - nt * nt, clamp(nn + cone_edge * nt, 1.0e-3, 1.0e9))
    return scale * choose(sticks, normal, depth), scale * choose(sticks, tangent, cone_edge * depth)


@cache
def push_kernel(lanes: int, shares_outline: bool) -> wp.Kernel:
    """The kernel for this many lanes. If all environments share an outline, a row reads each edge only once."""
    Row = wp.types.vector(lanes, float)
    RowOfFeet = wp.types.matrix((FEET, lanes), float)

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def _push(
        outline: wp.array4d[float],
        pusher_radius: wp.array[float],
        path: wp.array3d[float],
        pose: wp.array2d[float],
        com: wp.array2d[float],
        support_radius: wp.array[float],
        feet: wp.array3d[float],
        rod_friction: wp.array[float],
        rod_creep: wp.array[float],
        poses_after: wp.array3d[float],
    ) -> None:
        row = wp.tid()
        first, last = row * lanes, pose.shape[0] - 1
        com_x, com_y, friction, creep, radius = Row(), Row(), Row(), Row(), Row()
        foot_x, foot_y, foot_square, foot_load = RowOfFeet(), RowOfFeet(), RowOfFeet(), RowOfFeet()
        cos, sin, centre_x, centre_y = Row(), Row(), Row(), Row()  # the object's yaw; where its CoM starts
        end_x, end_y = Row(), Row()  # the waypoint that the pusher is heading for
        for lane in range(lanes):
            env = wp.min(first + lane, last)
            com_x[lane] = com[env, 0]
            com_y[lane] = com[env, 1]
            for foot in range(FEET):
                foot_x[foot, lane] = support_radius[env] * feet[env, foot, 0]
                foot_y[foot, lane] = support_radius[env] * feet[env, foot, 1]
                x = support_radius[env] * feet[env, foot, 2]
                foot_square[foot, lane] = x * x
                foot_load[foot, lane] = feet[env, foot, 3]
            friction[lane] = rod_friction[env]
            creep[lane] = rod_creep[env]
            radius[lane] = pusher_radius[wp.min(env, pusher_radius.shape[0] - 1)]
            cos[lane] = wp.cos(pose[env, 2])
            sin[lane] = wp.sin(pose[env, 2])
            x, y = _rotate(com_x[lane], com_y[lane], cos[lane], sin[lane])
            centre_x[lane] = pose[env, 0] + x
            centre_y[lane] = pose[env, 1] + y
            end_x[lane] = path[env, 0, 0]
            end_y[lane] = path[env, 0, 1]

        first_cos, first_sin = Row(cos), Row(sin)
        moved_x, moved_y, turned = Row(), Row(), Row()  # the CoM, and about it
        advance_x, advance_y, left, repeats = Row(), Row(), Row(), Row()  # a substep; how many to come; its passes
        rod_x, rod_y, towards_x, towards_y, least = Row(), Row(), Row(), Row(), Row()  # in the object's frame
        slip_x, slip_y, spun = Row(), Row(), Row()  # in this substep: the pusher against the CoM, and the turn about it
        old_slip_x, old_slip_y = Row(), Row()  # what the substep before left of it
        twist_x, twist_y, twist_spin = Row(1.0), Row(), Row()  # the latest motion of the CoM, in the object's frame
        depths, drags, inward_x, inward_y, arm_x, arm_y = Row(), Row(), Row(), Row(), Row(), Row()  # the contact
        for segment in range(1, path.shape[1]):
            advance_x, advance_y = Row(end_x), Row(end_y)
            lane = wp.int32(0)
            while lane < lanes:
                end_x[lane] = path[wp.min(first + lane, last), segment, 0]
                end_y[lane] = path[wp.min(first + lane, last), segment, 1]
                lane += 1
            lane = wp.int32(0)
            while lane < lanes:
                x, y = end_x[lane] - advance_x[lane], end_y[lane] - advance_y[lane]
                substeps = wp.floor(wp.sqrt(x * x + y * y) / (SUBSTEP_IN_ROD_RADII * radius[lane])) + 1.0
                left[lane] = choose(substeps < MAX_SUBSTEPS, substeps, 1.0)  # a NaN ends at once
                advance_x[lane] = x / left[lane]
                advance_y[lane] = y / left[lane]
                lane += 1

            # A pass clears the deepest contact. One is mostly enough; in a concave corner they alternate its sides.
            busy = wp.int32(1)
            while busy > 0:
                # Move on to the next substep, or stay for another pass.
                lane = wp.int32(0)
                while lane < lanes:
                    advances = repeats[lane] == 0.0
                    left[lane] -= choose(advances, 1.0, 0.0)
                    x = end_x[lane] - centre_x[lane] - moved_x[lane] - advance_x[lane] * left[lane]
                    y = end_y[lane] - centre_y[lane] - moved_y[lane] - advance_y[lane] * left[lane]
                    x, y = _rotate(x, y, cos[lane], -sin[lane])
                    rod_x[lane] = x + com_x[lane]
                    rod_y[lane] = y + com_y[lane]
                    x, y = _rotate(advance_x[lane], advance_y[lane], cos[lane], -sin[lane])
                    old_slip_x[lane] = choose(advances, slip_x[lane], 0.0)
                    old_slip_y[lane] = choose(advances, slip_y[lane], 0.0)
                    slip_x[lane] = choose(advances, x, slip_x[lane])
                    slip_y[lane] = choose(advances, y, slip_y[lane])
                    spun[lane] = choose(advances, 0.0, spun[lane])
                    least[lane] = 1.0e9
                    lane += 1

                # Find the outline's nearest point.
                for corner in range(outline.shape[1]):
                    before = wp.where(corner == 0, outline.shape[1], corner) - 1
                    if wp.static(shares_outline):
                        start_x, start_y, edge_x, edge_y, per_square = edge(outline, 0, before, corner, 0)
                    lane = wp.int32(0)
                    while lane < lanes:
                        if wp.static(not shares_outline):
                            start_x, start_y, edge_x, edge_y, per_square = edge(outline, row, before, corner, lane)
                        x, y = rod_x[lane] - start_x, rod_y[lane] - start_y
                        along = clamp((x * edge_x + y * edge_y) * per_square, 0.0, 1.0)
                        x, y = along * edge_x - x, along * edge_y - y
                        nearer = x * x + y * y < least[lane]
                        least[lane] = replace(nearer, x * x + y * y, least[lane])
                        towards_x[lane] = replace(nearer, x, towards_x[lane])
                        towards_y[lane] = replace(nearer, y, towards_y[lane])
                        lane += 1

                # Describe the contact there.
                touching, lane = wp.int32(0), wp.int32(0)
                while lane < lanes:
                    gap = wp.sqrt(least[lane] + 1.0e-18)
                    depths[lane] = choose(left[lane] < 0.0, 0.0, radius[lane] - gap)  # a lane that has arrived waits
                    inward_x[lane] = towards_x[lane] * (1.0 / gap)
                    inward_y[lane] = towards_y[lane] * (1.0 / gap)
                    arm_x[lane] = rod_x[lane] + towards_x[lane] - com_x[lane]
                    arm_y[lane] = rod_y[lane] + towards_y[lane] - com_y[lane]
                    x, y = slip_x[lane] + spun[lane] * arm_y[lane], slip_y[lane] - spun[lane] * arm_x[lane]
                    drags[lane] = y * inward_x[lane] - x * inward_y[lane]
                    touching += int(depths[lane] > DEPTH_TOLERANCE)
                    lane += 1

                # Find the motion that clears it, on the ellipsoid that the feet make.
                for _ in range(wp.where(touching > 0, SUPPORT_ITERATIONS, 0)):
                    total, total_x, total_y, total_square = Row(), Row(), Row(), Row()
                    for foot in range(FEET):
                        lane = wp.int32(0)
                        while lane < lanes:
                            at_x, at_y, square = foot_x[foot, lane], foot_y[foot, lane], foot_square[foot, lane]
                            spin = twist_spin[lane]
                            x, y = twist_x[lane] - spin * at_y, twist_y[lane] + spin * at_x
                            weight = foot_load[foot, lane] / wp.sqrt(x * x + y * y + spin * spin * square + 1.0e-18)
                            total[lane] += weight
                            total_x[lane] += weight * at_x
                            total_y[lane] += weight * at_y
                            total_square[lane] += weight * (at_x * at_x + at_y * at_y + square)
                            lane += 1
                    lane = wp.int32(0)
                    while lane < lanes:
                        share = 1.0 / total[lane]
                        at_x, at_y = share * total_x[lane], share * total_y[lane]
                        mobility = 1.0 / (share * total_square[lane] - at_x * at_x - at_y * at_y)
                        x, y = _rotate(arm_x[lane] - at_x, arm_y[lane] - at_y, inward_x[lane], -inward_y[lane])
                        normal_lever, tangent_lever, depth = -y, x, depths[lane]
                        x, y = _contact_push(
                            normal_lever, tangent_lever, depth, drags[lane], mobility, friction[lane], creep[lane]
                        )
                        spin = (x * normal_lever + y * tangent_lever) * mobility
                        x, y = _rotate(x, y, inward_x[lane], inward_y[lane])
                        twist_x[lane] = replace(depth > DEPTH_TOLERANCE, x + spin * at_y, twist_x[lane])
                        twist_y[lane] = replace(depth > DEPTH_TOLERANCE, y - spin * at_x, twist_y[lane])
                        twist_spin[lane] = replace(depth > DEPTH_TOLERANCE, spin, twist_spin[lane])
                        lane += 1

                # Push the object out of the pusher.
                busy, lane = wp.int32(0), wp.int32(0)
                while lane < lanes:
                    depth = depths[lane]
                    approach = slip_x[lane] * inward_x[lane] + slip_y[lane] * inward_y[lane]
                    moves = choose(depth > DEPTH_TOLERANCE, 1.0, 0.0)
                    x, y, spin = moves * twist_x[lane], moves * twist_y[lane], moves * twist_spin[lane]
                    slip_x[lane] -= x
                    slip_y[lane] -= y
                    x, y = _rotate(x, y, cos[lane], sin[lane])
                    moved_x[lane] += x
                    moved_y[lane] += y
                    spun[lane] += spin
                    turned[lane] += spin
                    square = spin * spin  # a few hundredths of a radian, so a series gives its cosine and sine
                    x, y = 1.0 - square * (0.5 - square * (1.0 / 24.0)), spin * (1.0 - square * (1.0 / 6.0))
                    x, y = _rotate(x, y, cos[lane], sin[lane])
                    cos[lane] = x
                    sin[lane] = y

                    # Depth that this substep's advance does not explain was left over, so its slip is taken up again.
                    allowed = CARRIED_DEPTH + choose(repeats[lane] == 0.0, clamp(approach, 0.0, 1.0), 0.0)
                    slip_x[lane] += choose(depth > allowed, old_slip_x[lane], 0.0)
                    slip_y[lane] += choose(depth > allowed, old_slip_y[lane], 0.0)
                    allowed = choose(left[lane] + float(path.shape[1] - 1 - segment) == 0.0, DEPTH_TOLERANCE, allowed)
                    again = choose(repeats[lane] < MAX_CONTACT_PASSES, depth, 0.0) > allowed
                    repeats[lane] = choose(again, repeats[lane] + 1.0, 0.0)
                    busy += int(choose(again, 1.0, left[lane]) > 0.0)
                    lane += 1

            kept = poses_after.shape[1] - (path.shape[1] - segment)
            for lane in range(wp.where(kept < 0, 0, wp.min(lanes, last + 1 - first))):
                x, y = _rotate(com_x[lane], com_y[lane], first_cos[lane] - cos[lane], first_sin[lane] - sin[lane])
                poses_after[first + lane, kept, 0] = pose[first + lane, 0] + (moved_x[lane] + x)
                poses_after[first + lane, kept, 1] = pose[first + lane, 1] + (moved_y[lane] + y)
                poses_after[first + lane, kept, 2] = pose[first + lane, 2] + turned[lane]

    return _push


def push(
    outline: Tensor, pusher_radius: Tensor, path: Tensor, pose: Tensor, mechanics: Mechanics, kept: int = 1
) -> Tensor:
    """Push n objects, in torch. All tensors are float32, on one device.

    Args:
        outline: (n or 1, corners, 2): each object's outline, anticlockwise in its own frame [m].
        pusher_radius: (n,) or (1,): the pusher's radius [m].
        path: (n, waypoints, 2): the pusher's path in the robot's base frame [m]. It starts clear of the object.
        pose: (n, 3): the objects' poses before the push.
        mechanics: Each object's centre of mass, support and friction.
        kept: For how many of the last waypoints to return the pose.

    Returns:
        The poses (n, kept, 3).
    """
    lanes = lanes_for(pose)
    shares_outline = len(outline) == 1
    outlines = in_rows(outline, 1 if shares_outline else lanes)
    if lanes > 1:  # a CPU thread reads its own row many times, while CUDA's threads read side by side
        outlines = outlines.contiguous()
    poses_after = pose.new_empty(3, kept, len(pose)).permute(2, 1, 0)
    launch(push_kernel(lanes, shares_outline), len(pose), outlines, pusher_radius, path, pose, *mechanics, poses_after)
    return poses_after


def push_arrays(
    outline: Array,
    pusher_radius: Array,
    path: Array,
    pose: Array,
    mechanics: Mechanics,
    kept: int = 1,
    device: str = "cpu",
) -> Array:
    """`push` for NumPy arrays and one outline. It needs no torch, so it can run beside the arm.

    Args:
        outline: (corners, 2): the outline of every object, anticlockwise in the object's frame [m].
        pusher_radius: (n,) or (1,): the pusher's radius [m].
        path: (n, waypoints, 2): the pusher's path in the robot's base frame [m]. It starts clear of the object.
        pose: (n, 3): the objects' poses before the push.
        mechanics: Each object's centre of mass, support and friction.
        kept: For how many of the last waypoints to return the pose.
        device: Where the kernel runs, such as "cpu" or "cuda:0".

    Returns:
        The poses (n, kept, 3), as float32.
    """
    inputs = outline[None, ..., None], pusher_radius, path, pose, *mechanics
    arrays = [*(np.asarray(values, np.float32) for values in inputs), np.empty((len(path), kept, 3), np.float32)]
    if device == "cpu":
        kernel = push_kernel(CPU_LANES, shares_outline=True)
        wp.launch(kernel, dim=math.ceil(len(path) / CPU_LANES), inputs=arrays, device="cpu")
        return arrays[-1]
    on_device = [wp.array(np.ascontiguousarray(values), dtype=float, device=device) for values in arrays]
    wp.launch(push_kernel(1, shares_outline=True), dim=len(path), inputs=on_device, device=device)
    return on_device[-1].numpy()


def try_paths(outline: Array, pusher_radius: float, paths: Array, alternatives: Mechanics) -> Array:
    """Predict each of n pushes under each of k hypotheses about the object.

    Args:
        outline: (corners, 2): the object's outline, anticlockwise in its own frame [m].
        pusher_radius: The pusher's radius [m].
        paths: (n, waypoints, 2): the pusher's paths, in the object's frame before the push [m].
        alternatives: The k hypotheses, each a centre of mass, a support and a friction.

    Returns:
        The object's poses (n, k, 3) after the push, in its frame before the push.
    """
    count = len(alternatives.com)
    rows = Mechanics(*(np.concatenate([values] * len(paths)) for values in alternatives))
    at_origin = np.zeros((len(rows.com), 3))
    motions = push_arrays(outline, np.array([pusher_radius]), paths.repeat(count, axis=0), at_origin, rows)
    return motions.reshape(len(paths), count, 3)
