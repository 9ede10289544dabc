"""The observation terms of the general preset, including those that it gains among obstacles.

Vectors are in the contact frame (see `task.contact`). So no feature depends on the object's own frame, on where the
workspace lies, or on left and right. An obstacle feature takes the worst of all gaps, so the number of obstacles and of
their corners does not matter either. Every feature is scaled by hand to about one.

Trained runs store these terms' names. In them, "rod" is any pusher, and "left" means remaining. The "shoulders" are the
object's two corners that the pusher must pass to get around it, and have nothing to do with the arm.
"""

import math

import torch
from torch import Tensor

from phys2real.geometry.arrays import columns, join
from phys2real.geometry.outlines import nearest_corner
from phys2real.geometry.poses import cross, dot, limit_length, rotate, to_base_frame
from phys2real.task.contact import Edge, room_behind
from phys2real.task.proximity import obstacle_proximity, proximity
from phys2real.task.scene import Scene, is_position_alone
from phys2real.task.state import State

PROBE_DISTANCE = 0.025
"""The outline is sampled this far to either side of the pusher [m]."""
_SECTORS = 8
_NEAR = 0.02
_FAR = 0.07
"""With `_NEAR`, the two distances over which the nearness of an obstacle decays [m]."""


def turn_left(scene: Scene, state: State) -> Tensor:
    """The remaining turn at four scales, and whether any yaw will do."""
    angle = state.contact.turn
    is_free = is_position_alone(scene.equal_yaws).float().expand_as(angle)
    return columns(2 * angle / math.pi, (angle / 0.8).tanh(), (angle / 0.2).tanh(), (angle / 0.04).tanh(), is_free)


def way_left(scene: Scene, state: State) -> Tensor:
    """The vector from the centroid to its place at the goal, at four scales."""
    way = state.contact.centroid_way
    return join(limit_length(way / 0.2, 2.5), *(limit_length(way / scale, 1.0) for scale in (0.05, 0.015, 0.004)))


def contact_gap(scene: Scene, state: State) -> Tensor:
    """The gap between the pusher and the outline, at three scales."""
    return columns(state.gap.clamp(max=0.15) / 0.05, (state.gap / 0.015).tanh(), (state.gap / 0.004).tanh())


def contact_lever(scene: Scene, state: State) -> Tensor:
    """The vector from the centroid to the contact, and its cross and dot products with the direction to the goal."""
    lever = limit_length(state.contact.lever_from(scene.centroid), 4.0)
    heading = limit_length(state.contact.centroid_way / 0.015, 1.0)
    return join(lever, columns(cross(lever, heading), dot(lever, heading), (lever[:, 1] / 0.15).tanh()))


def outline_beside(scene: Scene, state: State) -> Tensor:
    """How the gap and the normal would change with a move to either side. This shows the outline's curvature."""
    distance, normal = proximity(scene.outline, state.contact.probes(PROBE_DISTANCE))
    widening = (distance - (state.gap + scene.pusher_radius)[:, None]) / PROBE_DISTANCE
    return join(1.5 * widening, dot(normal, state.contact.tangent[:, None]))


def hull_gap(scene: Scene, state: State) -> Tensor:
    """The gap to the convex hull with its normal, how deep the pusher is in a hollow, and the way out of it."""
    distance, normal = proximity(scene.hull, state.rod_in_object)
    gap = distance - scene.pusher_radius
    depth = ((state.gap - gap).clamp(min=0.0) / 0.015).tanh()
    to_mouth = limit_length((nearest_corner(scene.mouths, state.rod_in_object) - state.rod_in_object) / 0.04, 1.5)
    way_out = state.contact.local(to_mouth) * depth[:, None]
    return join(columns((gap / 0.04).tanh(), depth), state.contact.local(normal), way_out)


def shoulders(scene: Scene, state: State) -> Tensor:
    """The vectors from the pusher to the two corners that it must pass to get around the object."""
    corners = state.contact.shoulders.unbind(1)
    return join(*(limit_length(state.contact.local(corner - state.rod_in_object) / 0.12, 3.0) for corner in corners))


def _nearness(state: State, edge: Edge, scale: float) -> Tensor:
    """The direction inwards, times a nearness that is one at the edge and falls off over `scale` [m]."""
    return state.contact.local(edge.inward) * (-edge.clearance.clamp(min=0.0) / scale).exp()[:, None]


def edge_at_rod(scene: Scene, state: State) -> Tensor:
    """The direction and nearness of the workspace's edge at the pusher, at two scales."""
    edge = state.contact.edges.rod
    return join(_nearness(state, edge, 0.02), _nearness(state, edge, 0.08))


def edge_at_object(scene: Scene, state: State) -> Tensor:
    """The direction and nearness of the workspace's edge at the centroid, and the pusher's room on that side."""
    edge = state.contact.edges.centroid
    room = room_behind(scene, edge)
    return join(2 * _nearness(state, edge, 0.15), columns((room / 0.08).tanh(), (room / 0.015).tanh()))


def edge_at_shoulders(scene: Scene, state: State) -> Tensor:
    """For each shoulder, the pusher's room to pass it, and the direction and nearness of the workspace's edge."""
    edges = state.contact.edges.ahead, state.contact.edges.behind
    room = columns(*(edge.clearance - scene.pusher_radius for edge in edges))
    return join((room / 0.03).tanh(), *(_nearness(state, edge, 0.06) for edge in edges))


def move_left(scene: Scene, state: State) -> Tensor:
    """The vector from the pusher to its last target, in quarters of a step."""
    move = state.in_object(state.frame.last_target - state.rod)
    return limit_length(state.contact.local(move) / (state.settings.max_step / 4), 4.0)


def sizes(scene: Scene, state: State) -> Tensor:
    """The logarithms of the object's radius of gyration and of the pusher's radius."""
    zeros = 0.0 * state.gap
    return columns(zeros + (scene.gyration_radius / 0.05).log(), zeros + (scene.pusher_radius / 0.012).log())


def _gap_nearness(state: State, scale: float) -> Tensor:
    """Return a nearness (n, k) that is one for a closed gap, and decays over `scale` [m]."""
    return (-state.gaps.width.clamp(min=0.0) / scale).exp()


def obstacles_around(scene: Scene, state: State) -> Tensor:
    """For each of eight directions, how near an obstacle is on that side of the object, at two scales."""
    towards = state.gaps.towards
    outward = dot(towards, state.contact.normal[:, None])
    sideways = dot(towards, state.contact.tangent[:, None])
    nearness = _gap_nearness(state, _FAR)
    features = []
    for sector in range(_SECTORS // 2):
        angle = math.tau * sector / _SECTORS
        facing = math.cos(angle) * outward + math.sin(angle) * sideways
        weighted = nearness * facing * facing * facing
        features += [weighted.amax(dim=1), -weighted.amin(dim=1)]
    coarse = columns(*features).clamp(min=0.0)
    return 2 * join(coarse, 1.5 * coarse * coarse * coarse)


def obstacles_in_the_way(scene: Scene, state: State) -> Tensor:
    """How fast a narrow gap would close in a turn either way, in a push here, and on the way to the goal."""
    contact = state.contact
    _, point, towards = state.gaps
    unit = scene.gyration_radius[:, None]
    turning = cross(point - scene.centroid[:, None], towards) / unit
    torque = cross(contact.point - scene.centroid, -contact.normal) / scene.gyration_radius
    pushing = torque[:, None] * turning - dot(towards, contact.normal[:, None])
    turning_left = turning * cross(contact.normal, contact.tangent)[:, None]
    heading = limit_length(state.goal_in_object / 0.03, 1.0)
    closings = turning_left, -turning_left, pushing, dot(towards, heading[:, None])
    nearnesses = _gap_nearness(state, _NEAR), _gap_nearness(state, _FAR)
    worst = [(closing * nearness).amax(dim=1) for closing in closings for nearness in nearnesses]
    return 2 * columns(*worst, nearnesses[0].amax(dim=1)).clamp(max=2.0)


def obstacles_at_rod(scene: Scene, state: State) -> Tensor:
    """The direction from the nearest obstacle to the pusher, and the room beside the pusher and the shoulders."""
    contact = state.contact
    rod = state.rod_in_object[:, None]
    points = torch.cat([rod, contact.probes(0.03), contact.shoulders], dim=1)
    distance, outward = obstacle_proximity(scene.obstacles, to_base_frame(points, state.pose[:, None]))
    gap = (distance - scene.pusher_radius[:, None]).clamp(min=0.0)
    way_out = contact.local(rotate(outward[:, 0], -state.pose[:, 2]))
    room_to_pass = distance[:, 3:] - 2 * scene.pusher_radius[:, None]
    return join(
        *(2 * way_out * (-gap[:, :1] / scale).exp() for scale in (_NEAR, _FAR)),
        2 * (-gap[:, :3] / _NEAR).exp(),
        1.0 - (room_to_pass / 0.02).tanh(),
    )


def _com_features(scene: Scene, state: State, com: Tensor) -> Tensor:
    """Return features of a centre of mass (CoM), relative to the contact, the goal and the centroid."""
    lever = limit_length(state.contact.lever_from(com), 4.0)
    way = state.contact.way_of(com)
    heading = limit_length(way / 0.05, 1.0)
    offset = state.contact.local(com - scene.centroid) / scene.gyration_radius[:, None]
    torques = columns(cross(lever, heading), (lever[:, 1] / 0.3).tanh())
    return join(lever, heading, limit_length(offset, 3.0), torques)


def contact_com(scene: Scene, state: State) -> Tensor:
    """The CoM that the teacher is given, relative to the contact and the goal."""
    return _com_features(scene, state, state.com)


def true_contact_com(scene: Scene, state: State) -> Tensor:
    """For the critic: the same features of the true CoM."""
    return _com_features(scene, state, state.truth.conditions.com)


def true_tracking(scene: Scene, state: State) -> Tensor:
    """For the critic: the tracker's latency and noise, and the true pose error at a fine scale."""
    conditions = state.truth.conditions
    errors = columns(state.truth.goal_distance / 0.005, state.truth.goal_angle / 0.05).tanh()
    return join(columns(conditions.pose_latency / 0.1, conditions.position_noise / 0.001), errors)
