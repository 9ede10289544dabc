"""The terms that a policy for any outline gains among obstacles. Vectors are in the contact frame.

Each feature takes the worst of the gaps, so it does not matter how many obstacles there are, or how many corners.
"""

import math

import torch
from torch import Tensor

from phys2real.geometry.arrays import columns, join
from phys2real.geometry.poses import cross, dot, limit_length, rotate, to_base_frame
from phys2real.task.proximity import obstacle_proximity
from phys2real.task.scene import Scene
from phys2real.task.state import State, Truth

_SECTORS = 8
_NEAR = 0.02
_FAR = 0.07
"""The distances over which a nearness falls off [m]."""


def _gap_nearness(state: State, scale: float) -> Tensor:
    """(n, k): one for a gap that is closed."""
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
    """How fast a near gap would close: in a turn either way, in a push here, and on the way to the goal."""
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
    """The way out of the nearest obstacle at the rod; and the room at the rod, to its sides, and at the shoulders."""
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


def rod_clearance(scene: Scene, truth: Truth) -> Tensor:
    """(n,): between the rod's surface and the nearest obstacle [m]."""
    return obstacle_proximity(scene.obstacles, truth.rod[:, None]).distance[:, 0] - scene.pusher_radius


def is_touching(scene: Scene, state: State) -> Tensor:
    """(n,): whether the object's hull or the rod touches an obstacle. That ends a training episode."""
    return torch.minimum(state.truth.gaps.least, rod_clearance(scene, state.truth)) <= 0


def touch(scene: Scene, state: State) -> Tensor:
    """A reward term: one at a touch."""
    return is_touching(scene, state).float()


def obstacle_crowding(scene: Scene, state: State, room: float = 0.02) -> Tensor:
    """A reward term: by what share the object's narrowest gap falls short of `room` [m], squared."""
    return (1.0 - state.truth.gaps.least / room).clamp(0.0, 1.0).square()


def rod_obstacle_crowding(scene: Scene, state: State, room: float = 0.008) -> Tensor:
    """A reward term: how far the rod is within `room` [m] of an obstacle."""
    return (room - rod_clearance(scene, state.truth)).clamp(0.0, room)
