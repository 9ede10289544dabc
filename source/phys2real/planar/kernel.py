"""Quasi-static pushing of a polygon by a round rod, on the CPU or on CUDA.

Table friction is an ellipsoidal limit surface centred on the CoM: a force f at the arm r from the CoM moves the CoM
along f and turns the object by (r x f) / radius², in the same proportion. Mass and table friction cancel out. The
rod sticks or slides by Coulomb's law.
"""

import torch
import warp as wp
from torch import Tensor

wp.set_module_options({"enable_backward": False})

SUBSTEP_IN_ROD_RADII = wp.constant(0.25)  # far less than one, so the rod's centre never crosses an edge
MAX_SUBSTEPS = wp.constant(4096)
MAX_CONTACT_PASSES = wp.constant(32)
DEPTH_TOLERANCE = wp.constant(2.0e-5)


@wp.func
def _rotate(vector: wp.vec2, angle: float) -> wp.vec2:
    cos, sin = wp.cos(angle), wp.sin(angle)
    return wp.vec2(cos * vector[0] - sin * vector[1], sin * vector[0] + cos * vector[1])


@wp.func
def _cross(a: wp.vec2, b: wp.vec2) -> float:
    return a[0] * b[1] - a[1] * b[0]


@wp.func
def _nearest_point(outline: wp.array[wp.vec2], point: wp.vec2) -> wp.vec2:
    start = outline[outline.shape[0] - 1]
    nearest = start
    for index in range(outline.shape[0]):
        edge = outline[index] - start
        candidate = start + edge * wp.clamp(wp.dot(point - start, edge) / wp.length_sq(edge), 0.0, 1.0)
        if wp.length_sq(point - candidate) < wp.length_sq(point - nearest):
            nearest = candidate
        start = outline[index]
    return nearest


@wp.func
def _contact_push(
    arm: wp.vec2, inward: wp.vec2, depth: float, slip: wp.vec2, support_radius: float, friction: float
) -> wp.vec2:
    """The move of the CoM that clears `depth` and cancels as much of the rod's `slip` as friction allows."""
    tangent = wp.vec2(-inward[1], inward[0])
    normal_lever, tangent_lever = _cross(arm, inward) / support_radius, _cross(arm, tangent) / support_radius
    # How far the contact point moves per unit of force: a symmetric 2 x 2 matrix in (normal, tangent).
    nn, nt, tt = 1.0 + normal_lever * normal_lever, normal_lever * tangent_lever, 1.0 + tangent_lever * tangent_lever

    drag, determinant = wp.dot(slip, tangent), nn * tt - nt * nt
    normal_force, tangent_force = (tt * depth - nt * drag) / determinant, (nn * drag - nt * depth) / determinant
    if wp.abs(tangent_force) > friction * normal_force:
        cone_edge = friction * wp.sign(tangent_force)
        normal_force = depth / wp.max(nn + cone_edge * nt, 1.0e-3)
        tangent_force = cone_edge * normal_force
    return inward * normal_force + tangent * tangent_force


@wp.kernel
def _push(
    outline: wp.array[wp.vec2],
    rod_radius: float,
    path: wp.array2d[wp.vec2],
    com: wp.array[wp.vec2],
    support_radius: wp.array[float],
    friction: wp.array[float],
    pose: wp.array[wp.vec3],
    pose_after: wp.array[wp.vec3],
) -> None:
    env = wp.tid()
    radius = support_radius[env]
    yaw = pose[env][2]
    origin = wp.vec2(pose[env][0], pose[env][1])
    clearance = wp.float32(0.0)  # how far the rod can move before a contact is possible

    for segment in range(path.shape[1] - 1):
        travel = path[env, segment + 1] - path[env, segment]
        substeps = wp.clamp(int(wp.ceil(wp.length(travel) / (SUBSTEP_IN_ROD_RADII * rod_radius))), 1, MAX_SUBSTEPS)
        advance = travel / float(substeps)
        for substep in range(substeps):
            clearance -= wp.length(advance)
            if clearance > 0.0:
                continue
            rod = path[env, segment] + advance * float(substep + 1)
            shift, turn = wp.vec2(0.0), wp.float32(0.0)  # of the CoM and about it, in this substep

            # Each pass clears the deepest contact. In a concave corner the passes alternate between its sides.
            for _ in range(MAX_CONTACT_PASSES):
                rod_o = _rotate(rod - origin, -yaw)
                contact_o = _nearest_point(outline, rod_o)
                clearance = wp.length(contact_o - rod_o) - rod_radius
                if clearance > -DEPTH_TOLERANCE:
                    break
                arm, inward = _rotate(contact_o - com[env], yaw), _rotate(wp.normalize(contact_o - rod_o), yaw)
                slip = advance - shift - turn * wp.vec2(-arm[1], arm[0])
                push = _contact_push(arm, inward, -clearance, slip, radius, friction[env])
                spin = _cross(arm, push) / (radius * radius)

                origin += _rotate(com[env], yaw) + push - _rotate(com[env], yaw + spin)
                yaw += spin
                shift += push
                turn += spin

    pose_after[env] = wp.vec3(origin[0], origin[1], yaw)


def push(
    outline: Tensor,
    rod_radius: float,
    path: Tensor,
    pose: Tensor,
    com: Tensor,
    support_radius: Tensor,
    friction: Tensor,
) -> Tensor:
    """The poses (n, 3) of objects after rods have moved along `path` (n, waypoints, 2), starting clear of them.

    `outline` (corners, 2) and `com` (n, 2) are in the object's frame. `support_radius` (n) is the limit surface's
    ratio of torque to force [m], and `friction` (n) the rod's coefficient. All are float32, on one device.
    """
    wp.init()
    pose_after = torch.empty_like(pose, memory_format=torch.contiguous_format)
    inputs = [
        wp.from_torch(outline.contiguous(), wp.vec2),
        rod_radius,
        wp.from_torch(path.contiguous(), wp.vec2),
        wp.from_torch(com.contiguous(), wp.vec2),
        wp.from_torch(support_radius.contiguous()),
        wp.from_torch(friction.contiguous()),
        wp.from_torch(pose.contiguous(), wp.vec3),
    ]
    wp.launch(
        _push,
        dim=len(pose),
        inputs=inputs,
        outputs=[wp.from_torch(pose_after, wp.vec3)],
        device=wp.device_from_torch(pose.device),
        # On torch's own stream, the kernel is ordered with the tensor operations around it.
        stream=wp.stream_from_torch(pose.device) if pose.is_cuda else None,
    )
    return pose_after
