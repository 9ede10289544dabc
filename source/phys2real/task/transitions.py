"""The adaptation ensemble's input: each control step's motion, written as equations in the centre of mass (CoM).

Let a push at p, where the outline's normal is n, move the object's origin by v and turn it by w. Under an ellipsoidal
limit surface of radius r around the CoM c, the force is parallel to the motion of c, and so

    cx (vy - w px) - cy (vx + w py) + (r² + |c|²) w  =  p x v      (the force's torque gives the turn)
    cx w nx + cy w ny + μ s (n · v)                  ≈  v x n      (the force lies on the friction cone's edge)

The second holds while the pusher slides in the direction s = ±1. Both are linear in the unknowns cx, cy, r² + |c|²
and 2μ, so a student can solve them by weighted least squares over its window.
"""

from typing import Protocol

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
"""A transition's features begin with each equation in turn: the coefficients of the unknowns, then the right side."""


class EstimateFrame(Protocol):
    """The frame and the unit of length in which the ensemble sees pushes and estimates the CoM."""

    def unit(self, scene: Scene) -> Tensor:
        """Return the unit of length (n or 1, 1) [m]."""

    def pose(self, scene: Scene, object_pose: Tensor) -> Tensor:
        """Return this frame's poses (n, k, 3) in the base frame, for an object at `object_pose` (n, k, 3)."""

    def from_object(self, scene: Scene, vectors: Tensor) -> Tensor:
        """Rotate vectors (n, k, 2) from the object's frame into this one."""

    def shape_features(self, scene: Scene) -> list[Tensor]:
        """Return the features (n, 1) that describe the outline to the ensemble."""

    def to_object_belief(self, scene: Scene, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Convert an estimate into the object's frame.

        Args:
            scene: The environments' geometry.
            mean: The estimate's mean (n, 2), in this frame and unit.
            variance: Its variance (n, 2) along each of this frame's axes.

        Returns:
            The mean and the standard deviation (n, 2) in the object's frame [m].
        """


class ObjectFrameEstimate(EstimateFrame):
    """The object's own frame, in units of `COM_SCALE`. It suits an ensemble that knows one object."""

    def unit(self, scene: Scene) -> Tensor:
        return torch.full((1, 1), COM_SCALE, device=scene.outline.device)

    def pose(self, scene: Scene, object_pose: Tensor) -> Tensor:
        return object_pose

    def from_object(self, scene: Scene, vectors: Tensor) -> Tensor:
        return vectors

    def shape_features(self, scene: Scene) -> list[Tensor]:
        return []

    def to_object_belief(self, scene: Scene, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        return mean * COM_SCALE, variance.sqrt() * COM_SCALE


class PrincipalFrameEstimate(EstimateFrame):
    """The outline's principal axes, in radii of gyration. The shape features are the outline's size and slimness."""

    def unit(self, scene: Scene) -> Tensor:
        return scene.gyration_radius[:, None]

    def pose(self, scene: Scene, object_pose: Tensor) -> Tensor:
        return moved(object_pose, scene.principal_frame[:, None])

    def from_object(self, scene: Scene, vectors: Tensor) -> Tensor:
        return rotate(vectors, -scene.principal_frame[:, 2:])

    def shape_features(self, scene: Scene) -> list[Tensor]:
        unit = self.unit(scene)
        width = to_object_frame(scene.hull, scene.principal_frame[:, None])[..., 0].abs().amax(dim=1, keepdim=True)
        return [(unit / COM_SCALE).log(), (width / unit).log()]

    def to_object_belief(self, scene: Scene, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        unit = self.unit(scene)
        swap = (variance[:, 1] - variance[:, 0]) * scene.principal_frame[:, 2].sin().square()
        turned_variance = columns(variance[:, 0] + swap, variance[:, 1] - swap)
        return to_base_frame(mean * unit, scene.principal_frame), turned_variance.sqrt() * unit


ESTIMATE_FRAMES: dict[str, EstimateFrame] = {"object": ObjectFrameEstimate(), "principal": PrincipalFrameEstimate()}


def _change(series: Tensor) -> Tensor:
    return series[:, 1:] - series[:, :-1]


def transitions(scene: Scene, settings: TaskSettings, frames: Tensor) -> Tensor:
    """Compute the ensemble's features for each step of a history.

    Args:
        scene: The environments' geometry.
        settings: The task, whose preset gives the `EstimateFrame`.
        frames: The history (n, k + 1, 7), oldest first. Each row is a joined `Frame`.

    Returns:
        The features (n, k, 26 + shape features). Points are in the estimate's frame and unit, and motions are in
        steps. A step whose two frames are equal gives zeros.
    """
    estimate_frame = ESTIMATE_FRAMES[settings.preset.estimate_frame]
    unit = estimate_frame.unit(scene)
    tracked_pose, rod, target = Frame.split(frames)
    object_pose = corrected(tracked_pose, settings)
    distance, normals = proximity(scene.outline, to_object_frame(rod, object_pose))
    pose = estimate_frame.pose(scene, object_pose)
    normals = estimate_frame.from_object(scene, normals)
    local_rod = to_object_frame(rod, pose)
    nearest = local_rod - normals * distance[..., None]
    gap = ((distance - scene.pusher_radius[:, None]) / 0.01).tanh()

    # The contact is interpolated between the step's two ends, towards the end at which the pusher was closer.
    lateness = (-_change(distance) / 0.005).sigmoid()[..., None]
    contact = (nearest[:, :-1] + lateness * _change(nearest)) / unit[..., None]
    normal = normals[:, :-1] + lateness * _change(normals)

    turn = wrap(_change(tracked_pose[..., 2]))
    middle_yaw = pose[:, :-1, 2] + turn / 2
    moves_in_base = torch.stack([_change(pose[..., :2]), _change(rod), target[:, 1:] - rod[:, :-1]])
    slide, rod_move, commanded_move = (rotate(moves_in_base, -middle_yaw) / settings.max_step).unbind()
    spin = turn * unit / settings.max_step
    relative_move = _change(local_rod) / settings.max_step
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
    shape = [zero + feature for feature in estimate_frame.shape_features(scene)]
    scalars = [*torque_equation, *friction_equation, slip, gap[:, :-1], gap[:, 1:], has_moved, *shape]
    contact_in_radii = contact * (unit / scene.gyration_radius[:, None])[..., None]
    vectors = [contact_in_radii, normal, 2.0 * slide, relative_move, rod_move, commanded_move]

    features = torch.cat([torch.stack(scalars, dim=-1), *vectors], dim=-1).clamp(-20.0, 20.0)
    is_new_frame = _change(frames).abs().sum(dim=-1, keepdim=True) > 0
    return features * is_new_frame


def transition(scene: Scene, state: State) -> Tensor:
    """Observation term: the ensemble's features of the latest control step."""
    return transitions(scene, state.settings, state.last_two_frames)[:, 0]


def principal_com(scene: Scene, state: State) -> Tensor:
    """Observation term: the true CoM in the outline's principal axes, in radii of gyration."""
    return to_object_frame(state.truth.conditions.com, scene.principal_frame) / scene.gyration_radius[:, None]


def to_object_belief(scene: Scene, settings: TaskSettings, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Convert the ensemble's output into a belief about the CoM.

    Args:
        scene: The environments' geometry.
        settings: The task, whose preset gives the ensemble's frame and unit.
        mean: The ensemble's mean (n, 2).
        variance: Its variance (n, 2).

    Returns:
        The mean and the standard deviation (n, 2) in the object's frame [m].
    """
    return ESTIMATE_FRAMES[settings.preset.estimate_frame].to_object_belief(scene, mean, variance)
