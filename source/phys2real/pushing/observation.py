"""What the networks see, computed from raw poses.

A frame (..., 7) is one control step as the robot knows it, in its base frame: the tracked object pose (x, y, yaw),
the rod (x, y) and the target that the rod was last sent to (x, y).

Features are in the object's frame and scaled by hand to about one. rsl-rl's normaliser adds 0.01 to each deviation,
which would flatten everything measured in millimetres.
"""

import torch
from torch import Tensor, nn

from phys2real.objects.model import PushObject
from phys2real.pushing.geometry import Outline, cross, dot, length, limit_length, rotate, to_object_frame, wrap
from phys2real.pushing.settings import ROD_RADIUS, TaskSettings

FRAME_SIZE = 7
COM_SCALE = 0.05
"""Metres per unit of a CoM, as networks take and give it."""


def split_frame(frame: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Object pose, rod and last target."""
    return frame[..., :3], frame[..., 3:5], frame[..., 5:]


def _change(series: Tensor) -> Tensor:
    return series[:, 1:] - series[:, :-1]


class Observer(nn.Module):
    def __init__(self, obj: PushObject, settings: TaskSettings) -> None:
        super().__init__()
        self.outline = Outline(obj.outline)
        self.size = obj.gyration_radius
        self.settings = settings

    def state(self, frame: Tensor, goal: Tensor) -> Tensor:
        """The policy's view (n, 29) of frames (n, 7) and goal poses (n, 3)."""
        pose, rod, last_target = split_frame(frame)
        rod_o, goal_o, base_o, target_o = to_object_frame(
            torch.stack([rod, goal[:, :2], torch.zeros_like(rod), last_target]), pose
        ).unbind()
        turn = wrap(goal[:, 2] - pose[:, 2])
        distance, normal = self.outline(rod_o)
        gap = distance - ROD_RADIUS

        workspace, reach = self.settings.workspace, length(rod)
        middle, half_depth = (workspace.outer + workspace.inner) / 2, (workspace.outer - workspace.inner) / 2
        scalars = [
            turn.sin(),
            turn.cos(),
            torch.tanh(turn / 0.25),
            gap.clamp(max=0.15) / 0.05,
            torch.tanh(gap / 0.01),
            (reach - middle) / half_depth,
            (length(base_o) - middle) / half_depth,
            rod[:, 1] / reach,
            torch.exp((workspace.inner - reach) / 0.04),
            torch.exp((reach - workspace.outer) / 0.04),
            *torch.tanh(self.room_around(pose) / 0.08).unbind(dim=-1),
            torch.tanh(length(goal_o) / 0.03),
        ]
        vectors = [
            limit_length(rod_o / self.size, 5.0),
            normal,
            limit_length(goal_o / 0.2, 2.5),
            limit_length(goal_o / 0.03, 1.0),
            base_o / length(base_o)[:, None],
            limit_length((target_o - rod_o) / self.settings.max_step, 1.0) * 4.0,
            # How pushing here would move and turn the object, were its CoM at the origin.
            torch.stack([dot(normal, limit_length(goal_o / 0.05, 1.0)), cross(rod_o, normal) / self.size], dim=-1),
            torch.stack([cross(normal, limit_length(goal_o / 0.05, 1.0)), torch.tanh(turn.abs() / 0.25)], dim=-1),
        ]
        return torch.cat([torch.stack(scalars, dim=-1), *vectors], dim=-1)

    def room_around(self, pose: Tensor) -> Tensor:
        """(n, 2): how far the object's corners keep from the workspace's inner and outer circle; negative if over."""
        base_o = to_object_frame(torch.zeros_like(pose[:, :2]), pose)
        reach = length(self.outline.corners - base_o[:, None])
        workspace = self.settings.workspace
        return torch.stack([reach.amin(dim=1) - workspace.inner, workspace.outer - reach.amax(dim=1)], dim=-1)

    def transitions(self, frames: Tensor) -> Tensor:
        """The students' view (n, k, 26) of the steps between frames (n, k + 1, 7); zeros where a frame repeats.

        Let a push at p, where the outline's normal is n, move the origin by v and turn the object by w. Under a limit
        surface of radius r around the CoM c, the force is along the CoM's motion, and so

            cx (vy - w px) - cy (vx + w py) + (r² + |c|²) w  =  p x v      its torque gives the turn,
            cx w nx + cy w ny + μ s (n · v)                  ≈  v x n      it lies on the friction cone's edge,

        the second while the rod slides in the direction s = ±1. The first ten features are these two equations:
        the coefficients of cx, cy, r² + |c|² and 2μ, then the right side, with lengths in units of `COM_SCALE`.
        """
        pose, rod, target = split_frame(frames)
        rod_o = to_object_frame(rod, pose)
        distance, normals = self.outline(rod_o)
        nearest, gap = rod_o - normals * distance[..., None], torch.tanh((distance - ROD_RADIUS) / 0.01)
        # The rod touched near both ends of the step, or mostly near the end at which it was closer.
        late = torch.sigmoid((distance[:, :-1] - distance[:, 1:]) / 0.005)[..., None]
        contact = (nearest[:, :-1] + late * _change(nearest)) / COM_SCALE
        normal = normals[:, :-1] + late * _change(normals)

        change, step = _change(frames), self.settings.max_step
        turn = wrap(change[..., 2])
        moves = torch.stack([change[..., :2], change[..., 3:5], target[:, 1:] - rod[:, :-1]])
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
