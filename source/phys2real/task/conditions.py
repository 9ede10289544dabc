"""Everything that is drawn at random for an episode."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import shapely
import torch
from torch import Tensor

from phys2real.geometry.arrays import columns, join
from phys2real.geometry.poses import cross, length, polar, rotate, to_object_frame
from phys2real.objects.model import Point, PushObject
from phys2real.objects.pusher import WRIST_REACH
from phys2real.task.action import clamp_to_workspace
from phys2real.task.outline import Outline
from phys2real.task.settings import ROD_LENGTH, ROD_RADIUS, Situation, TaskSettings

NEAR_START_SHARE = 0.2
"""Episodes that start beside the goal, so that the last centimetres are practised from the first iteration."""
MIN_BALLAST_SHARE = 0.4
"""Of the mass. The paper's weight is 42% of its T-block."""
MIN_ROD_GAP = 0.015
FOCUS_COM_SHARE, FOCUS_START_SHARE = 0.5, 0.25
FOCUS_JITTER = (0.02, 0.02, 0.2)
"""How far from a logged start an episode may begin: x, y and yaw."""


@dataclass
class Conditions:
    """One row per episode. Poses are in the base frame, the CoM in the object's; see `Randomisation` for the rest."""

    start: Tensor
    goal: Tensor
    rod_start: Tensor
    com: Tensor
    com_error: Tensor
    """Standard normal (n, 2). Phase 1.5 scales it and adds it to the CoM that the policy is told."""
    mass: Tensor
    table_friction: Tensor
    rod_friction: Tensor
    support_radius: Tensor
    position_noise: Tensor
    yaw_noise: Tensor
    pose_latency: Tensor
    command_latency: Tensor
    tracking_lag: Tensor
    offset: Tensor

    def rows(self, ids: Tensor | slice) -> "Conditions":
        return Conditions(*(values[ids] for values in vars(self).values()))

    def to(self, device: torch.device | str) -> "Conditions":
        return Conditions(*(values.to(device) for values in vars(self).values()))

    def write(self, ids: Tensor, rows: "Conditions") -> None:
        for values, new_values in zip(vars(self).values(), vars(rows).values(), strict=True):
            values[ids] = new_values


class Sampler:
    """Draws `Conditions` on the generator's device."""

    def __init__(self, obj: PushObject, settings: TaskSettings, generator: torch.Generator) -> None:
        self.obj, self.settings, self.generator, self.device = obj, settings, generator, generator.device
        self._outline = Outline(obj.outline).to(self.device)
        self._rod_gap = MIN_ROD_GAP if obj.height <= ROD_LENGTH else WRIST_REACH

    def draw(self, count: int) -> Conditions:
        ranges = self.settings.randomisation
        start, goal = self._start_and_goal(count)
        drawn = Conditions(
            start=start,
            goal=goal,
            rod_start=self.rod_beside(start, farthest=0.25),
            com=self.inside(self.obj.com_region, count),
            com_error=torch.randn(2, count, generator=self.generator, device=self.device).T,
            mass=self.obj.mass * self._uniform(ranges.mass_scale, count),
            table_friction=self._uniform(ranges.table_friction, count),
            rod_friction=self._uniform(ranges.rod_friction, count),
            support_radius=self.obj.gyration_radius * self._uniform(ranges.support_scale, count),
            position_noise=self._uniform(ranges.position_noise, count),
            yaw_noise=self._uniform(ranges.yaw_noise, count),
            pose_latency=self._uniform(ranges.pose_latency, count),
            command_latency=self._uniform(ranges.command_latency, count),
            tracking_lag=self._uniform(ranges.tracking_lag, count),
            offset=torch.zeros(5, count, device=self.device).T,
        )
        if ranges.has_offset:
            drawn.offset = columns(*(self._uniform(bounds, count) for bounds in zip(*ranges.offset, strict=True)))
        if (focus := self.settings.focus).com:
            ids = self._some(count, FOCUS_COM_SHARE)
            drawn.com[ids] = self.inside(focus.com, count)[ids]
        if focus.situations:
            self.begin_near(focus.situations, drawn, self._some(count, FOCUS_START_SHARE))
        return drawn

    def begin_near(self, situations: Sequence[Situation], conditions: Conditions, ids: Tensor) -> None:
        """Give each of these rows one of `situations`, with the object and the rod moved a little, as one."""
        logged = torch.tensor([(*each.start, *each.goal, *each.rod) for each in situations], device=self.device)
        picks = torch.randint(len(logged), (len(ids),), generator=self.generator, device=self.device)
        pose, goal, rod = logged[picks].split([3, 3, 2], dim=1)
        start = pose + self._uniform((-1.0, 1.0), len(ids), 3) * pose.new_tensor(FOCUS_JITTER)
        rod = start[:, :2] + rotate(to_object_frame(rod, pose), start[:, 2])
        rod = clamp_to_workspace(rod, self.settings.workspace)
        is_clear = self._outline(to_object_frame(rod, start))[0] >= ROD_RADIUS + self._rod_gap
        conditions.start[ids], conditions.goal[ids] = start, goal
        conditions.rod_start[ids] = torch.where(is_clear[:, None], rod, self.rod_beside(start, farthest=0.05))

    def rod_beside(self, pose: Tensor, farthest: float) -> Tensor:
        """Rod positions (n, 2) in the workspace, clear of the object and up to `farthest` outside its circle."""
        count, tries, gap = len(pose), 8, self._rod_gap
        distance = self._uniform((0.0, self.obj.radius + farthest), count, tries)
        candidates = pose[:, None, :2] + polar(distance, self._uniform((-math.pi, math.pi), count, tries))
        # The last resort is at the object's own reach, on the side with more room.
        reach, bearing = length(pose[:, :2]), torch.atan2(pose[:, 1], pose[:, 0])
        swing = 2 * torch.asin(((self.obj.radius + ROD_RADIUS + gap + MIN_ROD_GAP) / (2 * reach)).clamp(max=1.0))
        candidates[:, -1] = polar(reach, bearing - torch.where(bearing < 0, -swing, swing))

        candidates = clamp_to_workspace(candidates, self.settings.workspace)
        clear = self._outline(to_object_frame(candidates, pose[:, None]))[0] >= ROD_RADIUS + gap
        return candidates[torch.arange(count, device=self.device), clear.int().contiguous().argmax(dim=1)]

    def _uniform(self, bounds: tuple[float, float], *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device).uniform_(*bounds, generator=self.generator)

    def _some(self, count: int, share: float) -> Tensor:
        return (self._uniform((0.0, 1.0), count) < share).nonzero()[:, 0]

    def _start_and_goal(self, count: int) -> tuple[Tensor, Tensor]:
        area = self.settings.goal_area
        reach = self._uniform((area.inner, area.outer), 2, count)
        bearing = self._uniform((-area.half_angle, area.half_angle), 2, count)
        yaw = self._uniform((-math.pi, math.pi), 2, count)
        start, goal = columns(reach, bearing, yaw)

        # The area is a box in these coordinates, so a blend of two poses stays inside it.
        near = self._uniform((0.0, 1.0), count, 1) < NEAR_START_SHARE
        start = torch.lerp(goal, start, torch.where(near, self._uniform((0.0, 0.25), count, 1), 1.0))
        start, goal = (join(polar(pose[:, 0], pose[:, 1]), pose[:, 2:]) for pose in (start, goal))
        return start, goal

    def inside(self, region: Sequence[Point], count: int) -> Tensor:
        """Uniform over a convex region, which is a fan of triangles from its first corner."""
        corners = torch.tensor(region, device=self.device)
        spokes = corners[1:] - corners[0]
        areas = cross(spokes[:-1], spokes[1:]).clamp(min=0.0)
        triangle = torch.multinomial(areas, count, replacement=True, generator=self.generator)
        weights = self._uniform((0.0, 1.0), count, 2)
        weights = torch.where(weights.sum(dim=1, keepdim=True) > 1, 1 - weights, weights)
        com = corners[0] + weights[:, :1] * spokes[triangle] + weights[:, 1:] * spokes[triangle + 1]
        return columns(*com.T)


def inertia_about_com(obj: PushObject, mass: Tensor, com: Tensor) -> Tensor:
    """Inertia (n, 3, 3) [kg m²] of a uniform body plus one point of ballast that together have this mass and CoM.

    The ballast takes as large a share of the mass as it needs to stay over the support, so the body could exist.
    """
    hull = shapely.orient_polygons(shapely.Polygon(obj.support).convex_hull)
    centroid = com.new_tensor(obj.centroid[:2])
    corners = com.new_tensor(hull.exterior.coords[:]) - centroid
    edges, shift = corners[1:] - corners[:-1], com - centroid
    way_to_edge = (cross(shift[:, None], edges) / cross(corners[:-1], edges)).amax(dim=1)
    share = way_to_edge.clamp(min=MIN_BALLAST_SHARE)[:, None, None]

    arm = torch.nn.functional.pad(shift, (0, 1))[:, :, None] / share  # centroid to ballast
    point_inertia = (arm * arm).sum(dim=1, keepdim=True) * torch.eye(3, device=com.device) - arm * arm.mT
    return mass[:, None, None] * (1 - share) * (com.new_tensor(obj.unit_inertia) + share * point_inertia)
