"""What the students see of each control step: how the rod and the object moved, as equations in the centre of mass.

Let a push at p, where the outline's normal is n, move the object's origin by v and turn it by w. Under a limit surface
of radius r around the centre of mass c, the force is along the motion of c, and so

    cx (vy - w px) - cy (vx + w py) + (r² + |c|²) w  =  p x v      its torque gives the turn,
    cx w nx + cy w ny + μ s (n · v)                  ≈  v x n      it lies on the friction cone's edge,

the second while the rod slides in the direction s = ±1. Both are linear in the unknowns cx, cy, r² + |c|² and 2μ.
"""

import torch
from torch import Tensor

from phys2real.geometry.arrays import columns
from phys2real.geometry.poses import cross, dot, length, moved, rotate, to_base_frame, to_object_frame, wrap
from phys2real.task.observations import COM_SCALE
from phys2real.task.proximity import proximity
from phys2real.task.scene import Frame, Scene
from phys2real.task.settings import TaskSettings
from phys2real.task.state import State, corrected

EQUATIONS = 2
UNKNOWNS = 4
"""A transition's features begin with each equation in turn: the coefficients of its unknowns, then its right side."""


def _change(series: Tensor) -> Tensor:
    return series[:, 1:] - series[:, :-1]


def transitions(scene: Scene, settings: TaskSettings, frames: Tensor) -> Tensor:
    """The features (n, k, 26) of the steps between frames (n, k + 1, 7). They are zeros where a frame repeats.

    Points are in the students' frame and unit, as `to_object_belief` describes them, and motions are in steps. For any
    outline there are two more features, its size and its slimness.
    """
    tracked_pose, rod, target = Frame.split(frames)
    pose = corrected(tracked_pose, settings)
    rod_in_object = to_object_frame(rod, pose)
    distance, normals = proximity(scene.outline, rod_in_object)
    unit = torch.full((1, 1), COM_SCALE, device=frames.device)
    if settings.frame == "contact":
        unit = scene.gyration_radius[:, None]
        pose = moved(pose, scene.principal_frame[:, None])
        rod_in_object = to_object_frame(rod, pose)
        normals = rotate(normals, -scene.principal_frame[:, 2:])
    nearest = rod_in_object - normals * distance[..., None]
    gap = ((distance - scene.pusher_radius[:, None]) / 0.01).tanh()

    # The rod touched near both ends of the step, or mostly near the end at which it was closer.
    lateness = (-_change(distance) / 0.005).sigmoid()[..., None]
    contact = (nearest[:, :-1] + lateness * _change(nearest)) / unit[..., None]
    normal = normals[:, :-1] + lateness * _change(normals)

    turn = wrap(_change(tracked_pose[..., 2]))
    middle_yaw = pose[:, :-1, 2] + turn / 2
    moves_on_table = torch.stack([_change(pose[..., :2]), _change(rod), target[:, 1:] - rod[:, :-1]])
    slide, rod_move, ordered_move = (rotate(moves_on_table, -middle_yaw) / settings.max_step).unbind()
    spin = turn * unit / settings.max_step
    relative_move = _change(rod_in_object) / settings.max_step
    slip = (cross(normal, relative_move) / 0.15).tanh()

    zero = torch.zeros_like(spin)
    torque_equation = [
        slide[..., 1] - spin * contact[..., 0],
        -slide[..., 0] - spin * contact[..., 1],
        spin,
        zero,
        cross(contact, slide),
    ]
    friction_equation = [
        spin * normal[..., 0],
        spin * normal[..., 1],
        zero,
        slip * dot(normal, slide) / 2,
        cross(slide, normal),
    ]
    has_moved = ((length(slide) + 2 * spin.abs()) / 0.2).tanh()
    scalars = [*torque_equation, *friction_equation, slip, gap[:, :-1], gap[:, 1:], has_moved]
    if settings.frame == "contact":
        width = to_object_frame(scene.hull, scene.principal_frame[:, None])[..., 0].abs().amax(dim=1, keepdim=True)
        scalars += [zero + (unit / COM_SCALE).log(), zero + (width / unit).log()]
    contact_in_radii = contact * (unit / scene.gyration_radius[:, None])[..., None]
    vectors = [contact_in_radii, normal, 2.0 * slide, relative_move, rod_move, ordered_move]

    features = torch.cat([torch.stack(scalars, dim=-1), *vectors], dim=-1).clamp(-20.0, 20.0)
    is_new_frame = _change(frames).abs().sum(dim=-1, keepdim=True) > 0
    return features * is_new_frame


def transition(scene: Scene, state: State) -> Tensor:
    """The observation term: the features (n, 26) of the latest step."""
    return transitions(scene, state.settings, state.last_two_frames)[:, 0]


def principal_com(scene: Scene, state: State) -> Tensor:
    """The label of students for any outline: the true centre of mass in the principal frame, in radii of gyration."""
    return to_object_frame(state.truth.conditions.com, scene.principal_frame) / scene.gyration_radius[:, None]


def to_object_belief(scene: Scene, settings: TaskSettings, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """The students' estimate (n, 2) as a mean and a sigma in the object's frame [m].

    Students of one object estimate in its frame, in units of `COM_SCALE`. Those for any outline estimate in its
    principal frame, in radii of gyration.
    """
    if settings.frame == "object":
        return mean * COM_SCALE, variance.sqrt() * COM_SCALE
    unit = scene.gyration_radius[:, None]
    swap = (variance[:, 1] - variance[:, 0]) * scene.principal_frame[:, 2].sin().square()
    turned_variance = columns(variance[:, 0] + swap, variance[:, 1] - swap)
    return to_base_frame(mean * unit, scene.principal_frame), turned_variance.sqrt() * unit
