"""Domain randomisation: drawing each episode's start, goal, physical parameters and sensor errors.

`Solids` gives the inertia that goes with a drawn centre of mass (CoM), for engines that need one.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely
import torch
from numpy.typing import NDArray
from torch import Tensor

from phys2real.geometry.arrays import Point, columns, join
from phys2real.geometry.offsets import Offset
from phys2real.geometry.outlines import padded
from phys2real.geometry.poses import cross, length, polar, to_base_frame, to_object_frame
from phys2real.geometry.workspaces import clamp_to_workspace, edge_clearance
from phys2real.objects.feet import ELLIPSOID, FEET, corners_around, standing_on
from phys2real.objects.model import PushObject
from phys2real.objects.shapes import MOST_SHAPES
from phys2real.task.contact import Gaps
from phys2real.task.environments import MIN_ROD_GAP, Environments
from phys2real.task.proximity import obstacle_proximity, proximity
from phys2real.task.scene import Scene
from phys2real.task.settings import Area, TaskSettings
from phys2real.task.state import Conditions
from phys2real.task.twin import Situation

type Bounds = tuple[float, float]
type Draw = dict[str, Tensor]
"""Some of the fields of `Conditions`, by name."""

ROD_FARTHEST = 0.25
"""In training, the pusher starts up to this far outside the object's bounding circle [m]."""
FOCUS_COM_SHARE = 0.5
"""The share of episodes whose CoM is drawn near the one that a twin measured."""
FOCUS_START_SHARE = 0.25
"""The share of episodes that start near one of a twin's logged failures."""
FOCUS_JITTER = (0.02, 0.02, 0.2)
"""How far from a logged start an episode may begin: x, y and yaw."""
USUAL_GYRATION_RADIUS = 0.07
"""With `Preset.com_noise_scale`, the noise on the CoM scales with the radius of gyration over this one [m]."""
FOOT_REACH = (0.3, 1.0)
"""A foot is this share of the way from the CoM to a corner of the support."""
FOOT_SIZE = (0.05, 0.4)
"""The radius of a foot's contact patch, in radii of gyration."""
CORRIDOR_JITTER = (0.07, 0.07, 1.0)
"""How far off a corridor's centre line an episode may begin: x, y and yaw."""
CORRIDOR_START_GAP = 0.006
"""The straight line from such a start to the goal keeps this far from all obstacles [m]."""
_ROD_TRIES = 8
_TRIES_IN_POLYGON = 48


class Sampler:
    """Draws episodes. `draw` gives whole ones, and each of Isaac Lab's events calls the method for one part."""

    def __init__(
        self, objects: PushObject | Sequence[PushObject], settings: TaskSettings, generator: torch.Generator
    ) -> None:
        """Build the environments that episodes are drawn in.

        Args:
            objects: One object, which serves any number of episodes; or one for each episode of every draw.
            settings: The task.
            generator: The random generator. All results are on its device.
        """
        self._settings = settings
        self._generator = generator
        self._device = generator.device
        self._environments = Environments.of(
            [objects] if isinstance(objects, PushObject) else objects, settings, self._device
        )
        self._constants: dict[tuple[tuple[float, ...], ...], Tensor] = {}
        self._is_plain_ring = settings.variety is None and not settings.workspace.polygon

    @property
    def scene(self) -> Scene:
        return self._environments.scene

    def draw(self, count: int) -> Conditions:
        """Draw all the conditions of `count` episodes."""
        settings = self._settings
        ranges = settings.randomisation
        if self._environments.corridor is None:
            placement = self.placement(self.poses(count, settings.goals), settings.starts, settings.near_start_share)
        else:
            placement = self._along(self._environments.corridor)
        mass_properties = self.mass_properties(count, ranges.mass_scale)
        return Conditions(
            **placement,
            **mass_properties,
            **self.friction(count, ranges.table_friction, ranges.rod_friction),
            **self.tracking(count, ranges.position_noise, ranges.yaw_noise, ranges.pose_latency, ranges.offset),
            **self.servo(count, ranges.command_latency, ranges.tracking_lag),
            feet=self.feet(mass_properties["com"]),
            rod_creep=self._uniform(ranges.rod_creep, count),
        )

    def poses(self, count: int, area: Area) -> Tensor:
        """Poses (count, 3) that are uniform in reach, bearing and yaw, as far as the workspace allows."""
        return _from_polar(self._polar_poses(count, area))

    def placement(self, goal: Tensor, starts: Area, near_share: float) -> Draw:
        """Draw the object's and the pusher's starts. A twin's logged failures replace some, along with their goals.

        Args:
            goal: The goal poses (n, 3).
            starts: The area in which objects start.
            near_share: The share of episodes that start close to their goal.
        """
        count = len(goal)
        polar_goal = columns(length(goal[:, :2]), torch.atan2(goal[:, 1], goal[:, 0]), goal[:, 2])
        # An area is a box in polar coordinates, so a blend of two of its poses stays inside it, or near a polygon.
        blend = torch.where(self._chance(near_share, count), self._uniform((0.0, 0.25), count, 1), 1.0)
        start = _from_polar(torch.lerp(polar_goal, self._polar_poses(count, starts), blend))
        drawn = {"start": start, "goal": goal, "rod_start": self.rod_beside(start, ROD_FARTHEST)}
        if situations := self._settings.twin.focus.situations:
            is_focused = self._chance(FOCUS_START_SHARE, count)
            focused = self.near(situations, count)
            drawn = {name: torch.where(is_focused, focused[name], values) for name, values in drawn.items()}
        return drawn

    def near(self, situations: Sequence[Situation], count: int) -> Draw:
        """Draw episodes that start like one of `situations`, with the object and the pusher slightly shifted."""
        logged = self._constant(tuple((*each.start, *each.goal, *each.rod) for each in situations))
        picks = torch.randint(len(logged), (count,), generator=self._generator, device=self._device)
        pose, goal, rod = logged[picks].split([3, 3, 2], dim=1)
        start = pose + columns(*(self._uniform((-jitter, jitter), count) for jitter in FOCUS_JITTER))
        rod = clamp_to_workspace(to_base_frame(to_object_frame(rod, pose), start), self.scene.workspace)
        rod = torch.where(self._is_clear(rod[:, None], start), rod, self.rod_beside(start, farthest=0.05))
        return {"start": start, "goal": goal, "rod_start": rod}

    def rod_beside(self, pose: Tensor, farthest: float) -> Tensor:
        """Draw pusher positions (n, 2) clear of the object, and up to `farthest` [m] outside its bounding circle."""
        count = len(pose)
        radius = self._environments.radius
        tries = _ROD_TRIES if self._is_plain_ring else _TRIES_IN_POLYGON
        distance = self._uniform((0.0, 1.0), count, tries) * (radius[:, None] + farthest)
        direction = self._uniform((-math.pi, math.pi), count, tries)
        candidates = pose[:, None, :2] + polar(distance, direction)

        # The last resort is at the object's own reach, on the side with more room.
        reach = length(pose[:, :2])
        bearing = torch.atan2(pose[:, 1], pose[:, 0])
        chord = radius + self._environments.rod_clearance + MIN_ROD_GAP
        swing = 2 * torch.asin((chord / (2 * reach)).clamp(max=1.0))
        candidates[:, -1] = polar(reach, bearing - torch.where(bearing < 0, -swing, swing))

        candidates = clamp_to_workspace(candidates, self.scene.workspace[:, None])
        first_clear = self._is_clear(candidates, pose).int().contiguous().argmax(dim=1)
        return _chosen(candidates, first_clear)

    def mass_properties(self, count: int, mass_scale: Bounds, com_region: Sequence[Point] | None = None) -> Draw:
        """Draw the mass, the CoM, the noise on the CoM, and the limit surface's radius.

        Args:
            count: The number of episodes.
            mass_scale: The range of the factor on the nominal mass.
            com_region: A convex region for the CoM, in the object's frame [m]. By default, the object's own.
        """
        com = self.inside(com_region, count) if com_region else self._inside(self._environments.com_region, count)
        if focus := self._settings.twin.focus.com:
            com = torch.where(self._chance(FOCUS_COM_SHARE, count), self.inside(focus, count), com)
        support_scale = self._uniform(self._settings.randomisation.support_scale, count)
        mass = self._environments.mass * self._uniform(mass_scale, count)
        com_error = torch.randn(2, count, generator=self._generator, device=self._device).T
        if noise_scale := self._settings.preset.com_noise_scale:
            size = self.scene.gyration_radius / USUAL_GYRATION_RADIUS
            com_error = com_error * size[:, None] * self._uniform(noise_scale, count, 1)
        return {
            "mass": mass,
            "com": com,
            "com_error": com_error,
            "support_radius": self.scene.gyration_radius * support_scale,
        }

    def feet(self, com: Tensor) -> Tensor:
        """Feet (n, FEET, 4) for objects with these centres of mass (n, 2): a twin's, random ones, or the ellipsoid."""
        count = len(com)
        corners = corners_around(self.scene.support, self._uniform((0.0, 1.0), count, FEET))
        places = torch.lerp(com[:, None], corners, self._uniform(FOOT_REACH, count, FEET, 1))
        patch_radius = self.scene.gyration_radius * self._uniform(FOOT_SIZE, count)
        feet, _ = standing_on(places, patch_radius, com)
        has_feet = self._chance(self._settings.randomisation.feet_share, count)
        feet = torch.where(has_feet[..., None], feet, self._constant(ELLIPSOID))
        focus = self._settings.twin.focus
        if focus.com and focus.feet:
            is_focused = proximity(self._constant(focus.com)[None], com).distance < 0
            feet = torch.where(is_focused[:, None, None], self._constant(focus.feet), feet)
        return feet

    def friction(self, count: int, table_friction: Bounds, rod_friction: Bounds) -> Draw:
        """Draw the coefficients of friction.

        Args:
            count: The number of episodes.
            table_friction: The range between the object and the table.
            rod_friction: The range between the object and the pusher.
        """
        return {
            "table_friction": self._uniform(table_friction, count),
            "rod_friction": self._uniform(rod_friction, count),
        }

    def tracking(
        self, count: int, position_noise: Bounds, yaw_noise: Bounds, pose_latency: Bounds, offset: tuple[Offset, Offset]
    ) -> Draw:
        """Draw the tracker's errors.

        Args:
            count: The number of episodes.
            position_noise: The range of the position's standard deviation [m].
            yaw_noise: The range of the yaw's standard deviation [rad].
            pose_latency: The range of the pose's age [s].
            offset: The lower and the upper bounds of the calibration error.
        """
        return {
            "position_noise": self._uniform(position_noise, count),
            "yaw_noise": self._uniform(yaw_noise, count),
            "pose_latency": self._uniform(pose_latency, count),
            "offset": columns(*(self._uniform(bounds, count) for bounds in zip(*offset, strict=True))),
        }

    def servo(self, count: int, command_latency: Bounds, tracking_lag: Bounds) -> Draw:
        """Draw the arm's response.

        Args:
            count: The number of episodes.
            command_latency: The range of the delay before the arm acts on a target [s].
            tracking_lag: The range of the time constant with which the pusher follows its set point [s].
        """
        return {
            "command_latency": self._uniform(command_latency, count),
            "tracking_lag": self._uniform(tracking_lag, count),
        }

    def inside(self, region: Sequence[Point], count: int) -> Tensor:
        """Points (count, 2) that are uniform over a convex region."""
        return self._inside(self._constant(tuple(map(tuple, region)))[None], count)

    def _along(self, corridor: Tensor) -> Draw:
        """A goal on each corridor's (n, 2, 3) centre line, and a start as far off that line as leaves a free way."""
        count = len(corridor)
        shares = (self._uniform((-0.25, 1.25), 2, count, 1)).clamp(0.0, 1.0)
        shares[0] = torch.where(self._chance(0.5, count), (shares[1] < 0.5).float(), shares[0])
        on_line, goal = torch.lerp(corridor[:, 0], corridor[:, 1], shares).unbind()
        start = on_line
        for scale in (0.15, 0.35, 0.6, 1.0):
            strayed = on_line + scale * columns(*(self._uniform((-most, most), count) for most in CORRIDOR_JITTER))
            on_the_way = (self._of_origin(torch.lerp(strayed, goal, share)) for share in (0.0, 0.2, 0.4, 0.7))
            gap = torch.stack([Gaps.of(self.scene, pose).least for pose in on_the_way]).amin(dim=0)
            is_inside = self._clearance(strayed[:, None, :2]) > self._environments.goal_margin[:, None] / 2
            start = torch.where((gap > CORRIDOR_START_GAP)[:, None] & is_inside, strayed, start)
        start = self._of_origin(start)
        return {"start": start, "goal": self._of_origin(goal), "rod_start": self.rod_beside(start, farthest=0.04)}

    def _of_origin(self, centroid_pose: Tensor) -> Tensor:
        """The poses (n, 3) of objects whose centroids are at these."""
        return join(to_base_frame(-self.scene.centroid, centroid_pose), centroid_pose[:, 2:])

    def _inside(self, regions: Tensor, count: int) -> Tensor:
        """Each of the `regions` (count or 1, corners, 2) is taken as a fan of triangles from its first corner."""
        spokes = (regions[:, 1:] - regions[:, :1]).expand(count, -1, -1)
        areas = cross(spokes[:, :-1], spokes[:, 1:]).abs().cumsum(dim=1)
        triangle = (areas < areas[:, -1:] * self._uniform((0.0, 1.0), count, 1)).sum(dim=1)
        weights = self._uniform((0.0, 1.0), count, 2)
        weights = torch.where(weights.sum(dim=1, keepdim=True) > 1, 1 - weights, weights)
        along = weights[:, :1] * _chosen(spokes, triangle) + weights[:, 1:] * _chosen(spokes, triangle + 1)
        return columns(*(regions[:, 0] + along).T)

    def _polar_poses(self, count: int, area: Area) -> Tensor:
        """Draw reach, bearing and yaw. Unless the workspace is a plain ring, this is rejection sampling."""
        if self._is_plain_ring:
            return columns(*(self._uniform(bounds, count) for bounds in area.ranges(self._settings.goal_area)))

        def tries(given: Bounds | None, span: Tensor) -> Tensor:
            low, high = given or (span[:, :1], span[:, 1:])
            return low + (high - low) * self._uniform((0.0, 1.0), count, _TRIES_IN_POLYGON)

        reaches, bearings = self._environments.goal_span.unbind(dim=1)
        yaws = self._uniform(area.yaw, count, _TRIES_IN_POLYGON)
        candidates = columns(tries(area.reach, reaches), tries(area.bearing, bearings), yaws)
        clearance = self._clearance(polar(candidates[..., 0], candidates[..., 1]))
        return _chosen(candidates, clearance.minimum(self._environments.goal_margin[:, None]).argmax(dim=1))

    def _clearance(self, points: Tensor) -> Tensor:
        return edge_clearance(points, self.scene.workspace, proximity(self.scene.boundary, points))[0]

    def _is_clear(self, rods: Tensor, pose: Tensor) -> Tensor:
        """Whether the pusher could start at each of the places (n, k, 2), beside the object at `pose` (n, 3)."""
        distance = proximity(self.scene.outline, to_object_frame(rods, pose[:, None])).distance
        is_clear = distance >= self._environments.rod_clearance[:, None]
        if self._environments.corridor is not None:
            is_clear &= (
                obstacle_proximity(self.scene.obstacles, rods).distance >= self._environments.rod_clearance[:, None]
            )
        return is_clear if self._is_plain_ring else is_clear & (self._clearance(rods) >= 0)

    def _constant(self, rows: tuple[tuple[float, ...], ...]) -> Tensor:
        """Return the numbers as a cached tensor, since each copy to the device would wait for it."""
        if rows not in self._constants:
            self._constants[rows] = torch.tensor(rows, dtype=torch.float32, device=self._device)
        return self._constants[rows]

    def _uniform(self, bounds: Bounds, *shape: int) -> Tensor:
        return torch.empty(shape, device=self._device).uniform_(*bounds, generator=self._generator)

    def _chance(self, share: float, count: int) -> Tensor:
        """A mask (count, 1) that is true in about this share of its rows."""
        return self._uniform((0.0, 1.0), count, 1) < share


def _from_polar(poses: Tensor) -> Tensor:
    """Poses (n, 3) from their reach, bearing and yaw."""
    return join(polar(poses[:, 0], poses[:, 1]), poses[:, 2:])


def _chosen(candidates: Tensor, index: Tensor) -> Tensor:
    """For each row of `candidates` (n, k, width), the one at its `index` (n,)."""
    return columns(*candidates[torch.arange(len(index), device=index.device), index].T)


MIN_BALLAST_SHARE = 0.4
"""The ballast is at least this share of the mass. In the paper, the weight is 42% of the T-block's mass."""


class Solids(NamedTuple):
    """The objects as bodies of uniform density. Each field has a row for each environment, or one for all."""

    centroid: Tensor
    """(n, 3): the centroid, in the object's frame [m]."""
    unit_inertia: Tensor
    """(n, 3, 3): the inertia about the centroid, per kilogram [m²]."""
    hull_edges: Tensor
    """(n, k, 2): the support's edges, as `_scaled_hull_edges` returns them."""

    @classmethod
    def of(cls, objects: Sequence[PushObject], device: torch.device | str = "cpu") -> "Solids":
        centroids = [obj.centroid for obj in objects]
        unit_inertias = [obj.unit_inertia for obj in objects]
        edges = padded([_scaled_hull_edges(obj.support, obj.centroid[:2]) for obj in objects])
        return cls(
            *(torch.tensor(each, dtype=torch.float32, device=device) for each in (centroids, unit_inertias, edges))
        )

    def inertia_about_com(self, mass: Tensor, com: Tensor) -> Tensor:
        """Inertia (n, 3, 3) [kg m²] of the body plus one point of ballast that together have this mass and CoM (n, 2).

        The ballast takes as large a share of the mass as it needs to stay over the support, so the body could exist.
        """
        shift = com - self.centroid[:, :2]
        way_to_edge = cross(shift[:, None], self.hull_edges).amax(dim=1)
        share = way_to_edge.clamp(min=MIN_BALLAST_SHARE)[:, None, None]

        arm = torch.nn.functional.pad(shift, (0, 1))[:, :, None] / share  # centroid to ballast
        point_inertia = (arm * arm).sum(dim=1, keepdim=True) * torch.eye(3, device=com.device) - arm * arm.mT
        return mass[:, None, None] * (1 - share) * (self.unit_inertia + share * point_inertia)


@functools.lru_cache(maxsize=MOST_SHAPES)
def _scaled_hull_edges(support: tuple[Point, ...], centroid: Point) -> NDArray[np.float64]:
    """Return the edges (k, 2) of the support's hull, scaled so that cross(p - centroid, edge) is 1 on the edge."""
    hull = shapely.orient_polygons(shapely.Polygon(support).convex_hull)
    corners = np.array(hull.exterior.coords) - centroid
    edges = np.diff(corners, axis=0)
    return edges / cross(corners[:-1], edges)[:, None]
