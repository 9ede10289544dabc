"""What the networks see, computed from raw poses.

A frame (..., 7) is one control step as the robot knows it, in its base frame: the tracked object pose (x, y, yaw),
the rod (x, y) and the target that the rod was last sent to (x, y).

Features are in the object's frame and scaled by hand to about one. rsl-rl's normaliser adds 0.01 to each deviation,
which would flatten everything measured in millimetres.
"""

import torch
from torch import Tensor, nn

from phys2real.geometry.arrays import columns
from phys2real.geometry.offsets import without_offset
from phys2real.geometry.poses import cross, dot, length, rotate, to_object_frame, wrap
from phys2real.objects.model import PushObject
from phys2real.task.outline import Outline, squash
from phys2real.task.settings import ROD_RADIUS, TaskSettings

FRAME_SIZE = 7
COM_SCALE = 0.05
"""Metres per unit of a CoM, as networks take and give it."""
MIRRORED_FEATURES = {"policy": (0, 2, 7, 13, 15, 17, 19, 21, 23, 26, 27), "com": (0,), "true_com": (0,)}
"""Those that change sign when the scene is reflected, which turns x into -x in the object's frame."""
ROD_X_FEATURE = 13


def split_frame(frame: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Object pose, rod and last target."""
    return frame[..., :3], frame[..., 3:5], frame[..., 5:]


def _change(series: Tensor) -> Tensor:
    return series[:, 1:] - series[:, :-1]


class Observer(nn.Module):
    _correction: Tensor

    def __init__(self, obj: PushObject, settings: TaskSettings) -> None:
        super().__init__()
        self.outline = Outline(obj.outline)
        self.size = obj.gyration_radius
        self.settings = settings
        self.register_buffer("_correction", torch.tensor(settings.correction), persistent=False)

    def _corrected(self, frames: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`split_frame`, with the run's correction taken off the pose."""
        pose, rod, target = split_frame(frames)
        return without_offset(pose, self._correction) if any(self.settings.correction) else pose, rod, target

    def state(self, frame: Tensor, goal: Tensor) -> Tensor:
        """The policy's view (n, 29) of frames (n, 7) and goal poses (n, 3)."""
        pose, rod, last_target = self._corrected(frame)
        position = pose[:, :2]
        offsets = [rod - position, goal[:, :2] - position, -position, last_target - rod]
        offsets_o = rotate(torch.stack([offset.T for offset in offsets]).transpose(1, 2), -pose[:, 2])
        rod_o, goal_o, base_o, unfinished = offsets_o.unbind()
        rod_distance, goal_distance, base_distance, unfinished_distance = length(offsets_o).unbind()
        turn = wrap(goal[:, 2] - pose[:, 2])
        distance, normal = self.outline(rod_o)
        gap, turning = distance - ROD_RADIUS, squash(turn, 0.25)

        def in_units(vector: Tensor, distance: Tensor, unit: float, limit: float) -> Tensor:
            return vector / (distance / limit).clamp(min=unit)[:, None]

        workspace, reach = self.settings.workspace, length(rod)
        middle, half_depth = (workspace.outer + workspace.inner) / 2, (workspace.outer - workspace.inner) / 2
        heading = in_units(goal_o, goal_distance, 0.05, 1.0)
        features = [
            turn.sin(),
            turn.cos(),
            turning,
            gap.clamp(max=0.15) / 0.05,
            squash(gap, 0.01),
            (reach - middle) / half_depth,
            (base_distance - middle) / half_depth,
            rod[:, 1] / reach,
            torch.exp((workspace.inner - reach) / 0.04),
            torch.exp((reach - workspace.outer) / 0.04),
            *squash(self.room_from(base_o), 0.08).T,
            squash(goal_distance, 0.03),
            *in_units(rod_o, rod_distance, self.size, 5.0).T,
            *normal.T,
            *in_units(goal_o, goal_distance, 0.2, 2.5).T,
            *in_units(goal_o, goal_distance, 0.03, 1.0).T,
            *(base_o / base_distance[:, None]).T,
            *in_units(unfinished, unfinished_distance, self.settings.max_step / 4, 4.0).T,
            # How pushing here would move and turn the object, were its CoM at the origin.
            dot(normal, heading),
            cross(rod_o, normal) / self.size,
            cross(normal, heading),
            turning.abs(),
        ]
        return columns(*features)

    def room_around(self, pose: Tensor) -> Tensor:
        """(n, 2): how far the object's corners keep from the workspace's inner and outer circle; negative if over."""
        return self.room_from(rotate(-pose[:, :2], -pose[:, 2]))

    def room_from(self, base_o: Tensor) -> Tensor:
        """The same, from the robot's base (n, 2) in the object's frame."""
        nearest, farthest = self.outline.corner_distances(base_o)
        return columns(nearest - self.settings.workspace.inner, self.settings.workspace.outer - farthest)

    def transitions(self, frames: Tensor) -> Tensor:
        """The students' view (n, k, 26) of the steps between frames (n, k + 1, 7); zeros where a frame repeats.

        Let a push at p, where the outline's normal is n, move the origin by v and turn the object by w. Under a limit
        surface of radius r around the CoM c, the force is along the CoM's motion, and so

            cx (vy - w px) - cy (vx + w py) + (r² + |c|²) w  =  p x v      its torque gives the turn,
            cx w nx + cy w ny + μ s (n · v)                  ≈  v x n      it lies on the friction cone's edge,

        the second while the rod slides in the direction s = ±1. The first ten features are these two equations:
        the coefficients of cx, cy, r² + |c|² and 2μ, then the right side, with lengths in units of `COM_SCALE`.
        """
        pose, rod, target = self._corrected(frames)
        rod_o = to_object_frame(rod, pose)
        distance, normals = self.outline(rod_o)
        nearest, gap = rod_o - normals * distance[..., None], torch.tanh((distance - ROD_RADIUS) / 0.01)
        # The rod touched near both ends of the step, or mostly near the end at which it was closer.
        late = torch.sigmoid((distance[:, :-1] - distance[:, 1:]) / 0.005)[..., None]
        contact = (nearest[:, :-1] + late * _change(nearest)) / COM_SCALE
        normal = normals[:, :-1] + late * _change(normals)

        change, step = _change(frames), self.settings.max_step
        turn = wrap(change[..., 2])
        moves = torch.stack([_change(pose)[..., :2], change[..., 3:5], target[:, 1:] - rod[:, :-1]])
        slide, rod_move, order = (rotate(moves, -(pose[:, :-1, 2] + turn / 2)) / step).unbind()
        spin = turn * COM_SCALE / step
        rod_motion = _change(rod_o) / step
        slip, zero = torch.tanh(cross(normal, rod_motion) / 0.15), torch.zeros_like(spin)
        lever_x, lever_y = slide[..., 1] - spin * contact[..., 0], -slide[..., 0] - spin * contact[..., 1]
        scalars = [
            *(lever_x, lever_y, spin, zero, cross(contact, slide)),
            *(spin * normal[..., 0], spin * normal[..., 1], zero, slip * dot(normal, slide) / 2, cross(slide, normal)),
            slip,
            gap[:, :-1],
            gap[:, 1:],
            torch.tanh((length(slide) + 2 * spin.abs()) / 0.2),
        ]
        vectors = [contact * COM_SCALE / self.size, normal, 2.0 * slide, rod_motion, rod_move, order]
        happened = change.abs().sum(dim=-1, keepdim=True) > 0
        return torch.cat([torch.stack(scalars, dim=-1), *vectors], dim=-1).clamp(-20.0, 20.0) * happened
