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


class Observer(nn.Module):
    def __init__(self, obj: PushObject, settings: TaskSettings) -> None:
        super().__init__()
        self.outline = Outline(obj.outline)
        self.size = obj.gyration_radius
        self.settings = settings

    def state(self, frame: Tensor, goal: Tensor) -> Tensor:
        """The policy's view (n, 25) of frames (n, 7) and goal poses (n, 3)."""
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

    def transition(self, before: Tensor, after: Tensor) -> Tensor:
        """The students' view (..., 18) of the step between two frames (..., 7); zeros if they are the same frame."""
        pose_before, rod_before, _ = split_frame(before)
        pose_after, rod_after, target = split_frame(after)
        turn = wrap(pose_after[..., 2] - pose_before[..., 2])
        halfway_yaw = pose_before[..., 2] + turn / 2
        step = self.settings.max_step

        rod_before_o, rod_after_o = to_object_frame(rod_before, pose_before), to_object_frame(rod_after, pose_after)
        distance_before, _ = self.outline(rod_before_o)
        distance_after, normal = self.outline(rod_after_o)
        contact = (rod_after_o - normal * distance_after[..., None]) / self.size
        slide = rotate(pose_after[..., :2] - pose_before[..., :2], -halfway_yaw) / step
        spin = turn * self.size / step
        # Under a limit surface centred on the CoM c, a push at p that moves the origin by v and turns by w obeys
        # c · lever + w (radius² + |c|²) = p × v. These terms let a small network find that relation.
        lever = torch.stack([slide[..., 1] - spin * contact[..., 0], -slide[..., 0] - spin * contact[..., 1]], dim=-1)
        scalars = [
            2.0 * spin,
            2.0 * cross(contact, slide),
            torch.tanh((distance_before - ROD_RADIUS) / 0.01),
            torch.tanh((distance_after - ROD_RADIUS) / 0.01),
        ]
        vectors = [
            contact,
            normal,
            2.0 * slide,
            2.0 * lever,
            (rod_after_o - rod_before_o) / step,
            rotate(rod_after - rod_before, -halfway_yaw) / step,
            rotate(target - rod_before, -halfway_yaw) / step,
        ]
        happened = (after - before).abs().sum(dim=-1, keepdim=True) > 0
        return torch.cat([torch.stack(scalars, dim=-1), *vectors], dim=-1).clamp(-8.0, 8.0) * happened
