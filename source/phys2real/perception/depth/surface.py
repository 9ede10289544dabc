"""The tracker's model of an object: an oriented point cloud of its surface, and its rotational symmetry.

A scan of a symmetric object is never exactly symmetric, and rests slightly tilted. So to test a symmetry about the
vertical, a rotated copy is first aligned with the mesh by point-to-plane ICP. It may then deviate from the mesh by
about as much as a depth camera's error.
"""

import cmath
import functools
import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import shapely
import trimesh
from scipy.spatial import KDTree

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.poses import rotate, to_base_frame, wrap
from phys2real.geometry.raycasting import RayCaster
from phys2real.geometry.transforms import inverse_transform_points, transform_points
from phys2real.objects.folder import load_mesh
from phys2real.objects.model import MESH_FILE
from phys2real.perception.depth.arm import ConvexSolid, convex_solid

CONTINUOUS = math.inf
"""The symmetry order of a solid of revolution, such as a can, which looks the same at every yaw."""
HIGHEST_ORDER = 36
"""The highest discrete symmetry order that is tested. Beyond it, ICP converges to the nearest equivalent yaw anyway."""
USUAL_DEVIATION = 0.003
USUAL_SHARE = 0.95
"""Under a symmetry, this fraction of the rotated surface lies within `USUAL_DEVIATION` [m] of the mesh."""
VISIBLE_DEVIATION = 0.005
VISIBLE_AREA = 0.3e-4
"""A part of this area [m²] that is `VISIBLE_DEVIATION` [m] off the mesh, such as a knob or a hole, breaks a symmetry.
"""
_LOWEST = 0.004
"""Points lower than this cannot be told from the table [m]."""
_ALIGNED_POINTS = 500
_LARGEST_CORRECTION = 0.008
"""The alignment may move a point this far [m]."""
_UNRELATED_TURNS = np.radians([17, 41, 67, 97, 131, 173])


def symmetry_order(mesh: trimesh.Trimesh, points: Array, spacing: float, centre: Array) -> float:
    """The order of the mesh's symmetry about the vertical: 1 for a mug, 2 for a box, and `CONTINUOUS` for a can.

    Args:
        mesh: The mesh, which stands on z = 0 [m].
        points: Random samples (n, 3) of the part of its surface that a camera can see.
        spacing: Each point stands for a square with this side [m].
        centre: The approximate x and y (2,) of the axis.
    """
    caster = RayCaster(mesh, threads=1)
    points = points[points[:, 2] > _LOWEST]
    if len(points) < 10:
        return 1

    def to_mesh(moved: Array) -> Array:
        return caster.closest_points(moved) - moved

    def is_on_mesh(moved: Array) -> bool:
        distances = np.linalg.norm(to_mesh(moved), axis=1)
        visible_area = spacing**2 * np.count_nonzero(distances > VISIBLE_DEVIATION)
        return bool(np.quantile(distances, USUAL_SHARE) < USUAL_DEVIATION and visible_area < VISIBLE_AREA)

    @functools.cache
    def looks_same_after(turn: float) -> bool:
        turned = np.column_stack([centre + rotate(points[:, :2] - centre, turn), points[:, 2]])
        middle = turned.mean(axis=0)
        for _ in range(3):
            offsets = to_mesh(turned[:_ALIGNED_POINTS])
            distances = np.linalg.norm(offsets, axis=1).clip(min=1e-9)
            if np.count_nonzero(distances > VISIBLE_DEVIATION + _LARGEST_CORRECTION) > 2:
                return False
            # The unknowns are a shift, a roll and a pitch. The yaw stays, or any small turn would be undone.
            normals = offsets / distances[:, None]
            jacobian = np.column_stack([normals, np.cross(turned[:_ALIGNED_POINTS] - middle, normals)[:, :2]])
            step = np.linalg.lstsq(jacobian, distances, rcond=1e-3)[0]
            turned = turned + step[:3] + np.cross([*step[3:], 0.0], turned - middle)
        return is_on_mesh(turned[: 2 * _ALIGNED_POINTS]) and is_on_mesh(turned)  # the first is only quicker

    if all(map(looks_same_after, _UNRELATED_TURNS)):
        return CONTINUOUS
    for order in range(HIGHEST_ORDER, 1, -1):
        # The largest turn comes first, since a small one moves any shape only a little.
        if all(looks_same_after(math.tau * (step / order)) for step in range(order // 2, 0, -1)):
            return order
    return 1


SPACING = 0.002
"""The usual distance between neighbouring points of a model [m]."""
MAX_POINTS = 30_000
"""The most points that are sampled from a mesh. A larger object has a wider spacing."""
SAME_OUTLINE = 0.004
"""Two outlines within this Hausdorff distance count as the same [m]. It is doubled for an outline from the camera."""
ENVELOPE_MARGIN = 0.012
"""The margin around an object with no mesh, for thin or shiny parts that the camera missed [m]."""
FOOTPRINT_MARGIN = 0.004
HIDDEN_SHARE = 0.4
"""The footprint of an object with no mesh has `FOOTPRINT_MARGIN` [m] all round, and reaches into the space that the
object hides by this fraction of its height. The camera misses about a quarter of the height on a rounded back."""
SOLID_MARGIN = 0.012
"""A measured point of the object may be this far outside its shape, by noise and by the error of the pose [m]."""
_FARTHEST_DISTANCE = 0.04
"""Distances from the outline are tabulated up to this [m]."""
_YAWS_OF_ROUND = 24
_VIEW_STEP = 0.15
"""Viewing directions that differ by less than about this share one cached `VisibleSurface` [rad]."""


def level_pose(x: float, y: float, yaw: float) -> Array:
    """The pose (6,) of an object that lies flat on the table.

    Args:
        x: Its origin's x in the table frame [m].
        y: Its origin's y in the table frame [m].
        yaw: Its rotation about the vertical [rad].
    """
    return np.array([x, y, yaw, 0.0, 0.0, 0.0])


def require_mesh(object_folder: Path) -> trimesh.Trimesh:
    """The mesh in an object's folder. Raises `InputError` if it is missing or damaged."""
    mesh = load_mesh(object_folder)
    if mesh is None:
        raise InputError(
            f"{object_folder / MESH_FILE} is missing or damaged. Restore it from a copy, or import it again."
        )
    return mesh


class VisibleSurface(NamedTuple):
    """The points and normals (n, 3) of a model that are visible from one direction, with a k-d tree of the points."""

    points: Array
    normals: Array
    tree: KDTree


class SurfaceModel:
    """An object's surface as an oriented point cloud, in the object's frame.

    Args:
        points: The points (n, 3), in random order, so that any prefix is an even sample [m].
        normals: Their outward unit normals (n, 3).
        outline: The object's outline, seen from above [m].
        spacing: The distance between neighbouring points [m].
        unseen: For a model that a camera has seen only in part: a convex polygon that contains all that may be missing.
    """

    def __init__(
        self,
        points: Array,
        normals: Array,
        outline: Sequence[Point],
        spacing: float = SPACING,
        unseen: shapely.Polygon | None = None,
    ) -> None:
        self.points = points
        self.normals = normals
        self.outline = shapely.Polygon(outline)
        self.outline_corners = np.array(outline)
        self.spacing = spacing
        self.unseen = unseen
        self.unseen_corners = shapely.get_coordinates(unseen)[:-1]
        """(k, 2): the corners of `unseen`. Threads that share a model query these, as shapely is not thread-safe."""
        self.bounds = np.array([points.min(axis=0), points.max(axis=0)])
        """(2, 3): the lower and the upper corner of the bounding box."""
        self.centre = np.array(self.outline.centroid.coords[0])
        """(2,): the outline's centroid, which is the axis of any symmetry."""
        self.radius = float(np.linalg.norm(points[:, :2] - self.centre, axis=1).max())
        self.height = float(self.bounds[1, 2])
        self.middle = np.append(self.centre, self.height / 2)
        self.symmetry_order: float = 1
        """The order of the whole shape's symmetry about the vertical. It is only determined for a mesh."""
        self._last_transform: tuple[bytes, Array] = b"", np.eye(4)
        self._sides: dict[tuple[int, ...], VisibleSurface] = {}

    @classmethod
    def of_mesh(cls, mesh: trimesh.Trimesh, outline: Sequence[Point]) -> "SurfaceModel":
        """Sample the model of a closed mesh that stands on z = 0. The underside is left out."""
        spacing = max(SPACING, math.sqrt(mesh.area / MAX_POINTS))
        points, faces = trimesh.sample.sample_surface(mesh, math.ceil(mesh.area / spacing**2), seed=0)[:2]
        normals = mesh.face_normals[faces]
        can_be_seen = normals[:, 2] > -0.9
        surface = cls(np.asarray(points)[can_be_seen], normals[can_be_seen], outline, spacing)
        surface.symmetry_order = symmetry_order(mesh, surface.points, spacing, surface.centre)
        return surface

    def table_from_object(self, pose: Array) -> Array:
        """The transform (4, 4) of a pose (6,)."""
        last_pose, matrix = self._last_transform
        if pose.tobytes() != last_pose:  # most calls in a row are about one pose
            x, y, yaw, lift, roll, pitch = pose.tolist()
            turn, lean = (cv2.Rodrigues(np.array(each))[0] for each in ((0.0, 0.0, yaw), (roll, pitch, 0.0)))
            matrix = np.eye(4)
            matrix[:3, :3] = turn @ lean
            matrix[:3, 3] = turn @ (self.middle - lean @ self.middle) + (x, y, lift)
            self._last_transform = pose.tobytes(), matrix
        return matrix

    def placed(self, points: Array, pose: Array) -> Array:
        """Points (..., 3) of the object's frame, expressed in the table frame with the object at `pose`."""
        return transform_points(self.table_from_object(pose), points)

    def unplaced(self, points: Array, pose: Array) -> Array:
        """Points (..., 3) of the table frame, expressed in the frame of the object at `pose`."""
        return inverse_transform_points(self.table_from_object(pose), points)

    def centre_at(self, pose: Array) -> Array:
        """The point (2,) of the table that is under the centre of the object at `pose`."""
        centre = complex(*pose[:2]) + cmath.rect(1, pose[2]) * complex(*self.centre)
        return np.array([centre.real, centre.imag])

    def turned(self, pose: Array, turn: float) -> Array:
        """The pose after a turn [rad] about the object's centre."""
        return self.stepped(pose, np.array([0.0, 0.0, turn, 0.0, 0.0, 0.0]))

    def stepped(self, pose: Array, step: Array) -> Array:
        """The pose after a `step` (6,): a shift in the object's frame, a turn about its centre, lift and tilt."""
        centre = complex(*self.centre)
        shift = cmath.rect(1, pose[2]) * (complex(*step[:2]) + centre - cmath.rect(1, step[2]) * centre)
        return pose + np.array([shift.real, shift.imag, *step[2:]])

    def scaled(self, factor: float) -> "SurfaceModel":
        """A larger or smaller copy that stands on the table, with the same centre."""
        foot = np.append(self.centre, 0.0)
        outline = self.centre + factor * (np.array(self.outline.exterior.coords) - self.centre)
        return SurfaceModel(foot + factor * (self.points - foot), self.normals, outline.tolist(), factor * self.spacing)

    def nearest_equal_turn(self, turn: float) -> float:
        """The symmetry rotation of the whole shape that is nearest to `turn` [rad]. It may be 0."""
        if self.symmetry_order == CONTINUOUS:
            return float(wrap(turn))
        step = math.tau / self.symmetry_order
        return step * round(float(wrap(turn)) / step)

    def looks_same_after(self, turn: float) -> bool:
        """Whether the outline maps onto itself after this turn [rad] about its centroid."""
        corners = np.array(self.outline.exterior.coords) - self.centre
        stray = shapely.LinearRing(corners).hausdorff_distance(shapely.LinearRing(rotate(corners, turn)))
        return stray < SAME_OUTLINE * (1 if self.unseen is None else 2)

    @cached_property
    def envelope(self) -> shapely.Polygon:
        """A convex polygon that holds all of the object, even if thin or shiny parts have escaped the camera."""
        if self.unseen is not None:
            return shapely.Polygon(self.unseen_corners).buffer(ENVELOPE_MARGIN, quad_segs=2)
        # The outline lacks the parts that are below the pusher's tip.
        corners = np.concatenate([self.points[:, :2], self.outline.exterior.coords], dtype=np.float32)
        return shapely.Polygon(cv2.convexHull(corners)[:, 0])

    @cached_property
    def footprint(self) -> shapely.Polygon:
        """The part of the `envelope` that the object is likely to fill."""
        if self.unseen is None:
            return self.envelope
        near = self.outline.convex_hull.buffer(HIDDEN_SHARE * self.height, quad_segs=3)
        likely = near.intersection(shapely.Polygon(self.unseen_corners))
        return likely.buffer(FOOTPRINT_MARGIN, quad_segs=2).simplify(SPACING / 2).convex_hull

    @cached_property
    def _distance_field(self) -> tuple[Array, Array]:
        """The corner (2,) of a raster of `SPACING`, and on it the signed distance from all that the object covers."""
        lower = self.bounds[0, :2] - _FARTHEST_DISTANCE
        columns, rows = np.ceil((self.bounds[1, :2] + _FARTHEST_DISTANCE - lower) / SPACING).astype(int)
        covered = np.zeros((rows, columns), np.uint8)
        covered[*np.rint((self.points[:, :2] - lower) / SPACING).astype(int).T[::-1]] = 1
        cv2.fillPoly(covered, [np.rint((self.outline_corners - lower) / SPACING).astype(np.int32)], 1)
        outside, inside = (cv2.distanceTransform(each, cv2.DIST_L2, 5) for each in (1 - covered, covered))
        return lower, SPACING * (outside - inside)

    def distance_from_above(self, points: Array) -> Array:
        """The signed distance (n,) from the object of points (n, 2 or 3) of its frame, seen from above [m].

        It is negative inside, and may be too low beyond 4 cm.
        """
        lower, field = self._distance_field
        columns, rows = ((points[:, :2] - lower) / SPACING + 0.5).astype(np.int32).T
        return field[rows.clip(0, len(field) - 1), columns.clip(0, field.shape[1] - 1)]

    @cached_property
    def envelope_corners(self) -> Array:
        """(k, 2): the corners of `envelope`."""
        return shapely.get_coordinates(self.envelope)[:-1]

    @cached_property
    def solid(self) -> ConvexSolid:
        """The `envelope`, from the table to the object's top. Every measured point of the object is inside it."""
        ring = np.array(self.envelope.simplify(SPACING).exterior.coords[:-1])
        corners = np.concatenate([np.pad(ring, ((0, 0), (0, 1)), constant_values=z) for z in (0.0, self.height)])
        return convex_solid(corners, SOLID_MARGIN)

    @cached_property
    def is_round(self) -> bool:
        """Whether the outline is the same at every yaw."""
        return all(self.looks_same_after(turn) for turn in np.radians([25, 50, 90]))

    @property
    def hides_yaw(self) -> bool:
        """Whether it is round, and only a scan's errors or the part that has been seen could seem to fix its yaw."""
        return self.is_round and (self.unseen is not None or self.symmetry_order == CONTINUOUS)

    @cached_property
    def turns_that_only_keep_outline(self) -> list[float]:
        """The turns [rad] that are symmetries of the outline but not of the whole shape; if it is round, a sample."""
        if self.unseen is not None:
            return []
        for order in [_YAWS_OF_ROUND] if self.is_round else range(HIGHEST_ORDER, 0, -1):
            turns = [math.tau * step / order for step in range(1, order)]
            if self.is_round or all(map(self.looks_same_after, turns)):
                break
        return [turn for turn in turns if not math.isclose(math.cos(turn - self.nearest_equal_turn(turn)), 1)]

    def seen_from(self, camera: Array) -> VisibleSurface:
        """The part of the model that is visible from the point `camera` (3,) of the object's frame."""
        direction = trimesh.unitize(camera - self.middle)
        key = tuple(np.rint(direction / _VIEW_STEP).astype(int).tolist())
        if key not in self._sides:
            self._sides[key] = self._side(direction)
        return self._sides[key]

    def _side(self, direction: Array) -> VisibleSurface:
        """The points that face `direction` (3,), without those that a coarse z-buffer finds to be occluded."""
        facing = np.flatnonzero(self.normals @ direction > -_VIEW_STEP / 2)
        if len(facing) < 10:
            facing = np.arange(len(self.points))
        cell = 2 * self.spacing
        across = np.linalg.svd(direction[None]).Vh[1:]
        cells = np.floor(self.points[facing] @ across.T / cell).astype(int)
        cells -= cells.min(axis=0)
        nearness = self.points[facing] @ direction
        nearest = np.full(cells.max(axis=0) + 1, -np.inf)
        np.maximum.at(nearest, tuple(cells.T), nearness)
        seen = facing[nearness > nearest[tuple(cells.T)] - 3 * cell]
        tree = KDTree(self.points[seen], balanced_tree=False, compact_nodes=False)
        return VisibleSurface(self.points[seen], self.normals[seen], tree)


class PlacedSurface(NamedTuple):
    """An object's model, at its pose (6,) in the table frame."""

    surface: SurfaceModel
    pose: Array

    @property
    def centre(self) -> Array:
        """The point (2,) of the table that is under its centre."""
        return self.surface.centre_at(self.pose)

    @property
    def outline(self) -> shapely.Polygon:
        """Its outline on the table."""
        return shapely.Polygon(to_base_frame(self.surface.outline_corners, self.pose[:3]))

    def distance(self, points: Array) -> Array:
        """About how far points (n, 3) of the table frame are beside or above the object [m]; negative if inside."""
        local = self.surface.unplaced(points, self.pose)
        above = local[:, 2] - self.surface.height
        beside = self.surface.distance_from_above(local)
        return np.where(above > SPACING, np.maximum(beside, above), beside)

    def overlaps(self, other: "PlacedSurface") -> bool:
        """Whether the two share too much of the table to be two things."""
        outlines = self.outline, other.outline
        return bool(shapely.intersection(*outlines).area > 0.3 * shapely.area(outlines).min())
