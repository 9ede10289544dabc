"""Everything that is drawn at random for an episode."""

import math
from dataclasses import dataclass

import shapely
import torch
from torch import Tensor

from phys2real.objects.model import PushObject
from phys2real.pushing.action import clamp_to_workspace
from phys2real.pushing.geometry import Outline, columns, cross, join, length, polar, to_object_frame
from phys2real.pushing.settings import ROD_LENGTH, ROD_RADIUS, WRIST_REACH, TaskSettings

NEAR_START_SHARE = 0.2
"""Episodes that start beside the goal, so that the last centimetres are practised from the first iteration."""
MIN_BALLAST_SHARE = 0.4
"""Of the mass. The paper's weight is 42% of its T-block."""
MIN_ROD_GAP = 0.015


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
        self._region = torch.tensor(obj.com_region, device=self.device)

    def draw(self, count: int) -> Conditions:
        ranges = self.settings.randomisation
        start, goal = self._start_and_goal(count)
        return Conditions(
            start=start,
            goal=goal,
            rod_start=self.rod_beside(start, farthest=0.25),
            com=self._com(count),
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
        )

    def rod_beside(self, pose: Tensor, farthest: float) -> Tensor:
        """Rod positions (n, 2) in the workspace, clear of the object and up to `farthest` outside its circle."""
        count, tries = len(pose), 8
        gap = MIN_ROD_GAP if self.obj.height <= ROD_LENGTH else WRIST_REACH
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

    def _com(self, count: int) -> Tensor:
        """Uniform over the convex region, which is a fan of triangles from its first corner."""
        spokes = self._region[1:] - self._region[0]
        areas = cross(spokes[:-1], spokes[1:]).clamp(min=0.0)
        triangle = torch.multinomial(areas, count, replacement=True, generator=self.generator)
        weights = self._uniform((0.0, 1.0), count, 2)
        weights = torch.where(weights.sum(dim=1, keepdim=True) > 1, 1 - weights, weights)
        com = self._region[0] + weights[:, :1] * spokes[triangle] + weights[:, 1:] * spokes[triangle + 1]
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
