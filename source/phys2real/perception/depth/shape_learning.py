"""Building the model of an object that has no mesh, and saving it as an object folder.

The first view gives an oriented point cloud and an outline, in a frame with +y along the object's long axis. As pushing
turns the object, each new side is added, and points that the camera sees through are removed. Space that the object
occludes, or that something in front of it does, counts as possibly part of it. That space is carved away as the camera
sees it to be empty, and never grows back. The outline of a round object, or of a dome, is completed by symmetry.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import shapely
import trimesh
from scipy import ndimage
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from phys2real.core.errors import InputError
from phys2real.core.files import write_whole
from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.outlines import is_inside_convex
from phys2real.geometry.poses import dot, polar, to_base_frame, to_object_frame, wrap
from phys2real.geometry.transforms import yaw_of
from phys2real.objects.folder import write_object_folder
from phys2real.objects.meshes import marching_cubes, outward_mesh
from phys2real.objects.model import CAMERA_PICTURE, PushObject, flat_object
from phys2real.objects.outline import corners_of, join, moments
from phys2real.objects.prism import prism_cells, prism_pieces
from phys2real.objects.resting import standard_frame
from phys2real.perception.depth.drawing import draw_caption, draw_envelope, draw_object, encoded, picture_of
from phys2real.perception.depth.surface import SPACING, SurfaceModel, level_pose
from phys2real.perception.depth.view import Cluster, DepthView, Mask, PosedFrame, distance_to
from phys2real.perception.frames import DepthFrame
from phys2real.perception.observations import SeenShape

NEW_VIEW = math.radians(8)
"""The model is refined whenever the camera's bearing from the object is this far from all earlier ones [rad]."""
KNOWN_WITHIN = 0.004
"""A measured point is not added if the model has a point with a similar normal within this distance [m]."""
GROWTH = 0.02
"""A measured point is added only within this distance of the surface, or if other new points join it to that [m]."""
OCCLUDED_REACH = 0.12
"""The object may go on this far behind something that stands in front of it [m]."""
CLEARER = 0.1
"""A side is measured again once the arm hides this much less of it, as a fraction."""
NARROWEST_GAP = 0.012
"""The outline bridges gaps that are narrower than this [m]."""
OUTLINE_CORNERS = 64
FLATTEST_VIEW = 0.12
"""A top that gives no depth is measured by its silhouette if the sine of the viewing angle is at least this."""
_CELL = 0.004
"""The spacing of the points of the table at which the unseen space is carved [m]."""
_JOINING = 0.008
_LONGEST_SHADOW = 0.6
_BESIDE = np.ones((11, 21), np.uint8)
"""Two things adjoin in the image across this many rows and columns, which allows for the stereo shadow."""
LEAST_ROUND_SHARE = 0.6
"""An object is completed as round if this fraction of its walls faces one vertical axis."""
ROUND_WITHIN = 0.007
"""The outline of such an object is a circle unless a part, such as a handle, adds this to its radius [m]."""
_ROUND_SINE = 0.2
_LEAST_ROUND_SECTORS = 9
_STEEPEST_TOP = 0.93
_FEWEST_IN_PROFILE = 6
_EDGE_PIXELS = 2
_NEIGHBOURS = 24
_GRAZING = 0.2
"""A point is dropped if the cosine between its normal and the line of sight is less than this."""
_WIDEST_RIM = 0.008
_SMOOTHING = 0.0035
_RASTER = 0.001


class ShapeLearner:
    """Builds and refines the `surface` of the thing that is `cluster` in `view`. That view fixes the object's frame."""

    def __init__(self, view: DepthView, cluster: Cluster) -> None:
        points, normals = _with_rim(view, *_surface_points(cluster.points, view.camera))
        tops = _tops_without_depth(view, cluster.mask)
        disc = _round_completion(view, points, normals)
        hollows = np.concatenate(
            [hollows_of(view, cluster.mask), disc if len(disc) else _rounded_back(view, cluster.mask)]
        )
        outline = outline_of(np.concatenate([points, hollows]))
        circle = _circle_like(outline) if len(disc) else None
        if circle is None:
            hollows = np.concatenate([hollows, tops * (1.0, 1.0, 0.0)])
            outline = outline_of(np.concatenate([points, hollows]))
        hidden = _hidden_space(
            view, cluster.mask, np.concatenate([cluster.points, points, tops]), shapely.Polygon(outline)
        )
        object_from_table = standard_frame(shapely.Polygon(outline), moments(outline).centroid)
        table_from_object = np.linalg.inv(object_from_table)
        x, y = table_from_object[:2, 2]
        self.first_pose = level_pose(x, y, yaw_of(table_from_object))

        to_object = trimesh.transformations.planar_matrix_to_3D(object_from_table)
        points = trimesh.transform_points(points, to_object)
        camera = trimesh.transform_points(view.camera[None], to_object)[0]
        normals = normals @ to_object[:3, :3].T
        self._hollows = trimesh.transform_points(hollows, to_object)
        self._circle = None if circle is None else shapely.Polygon(to_object_frame(circle, self.first_pose[:3]))
        """A round object's first outline, in its own frame."""
        outline = self._outline(points)
        self._hidden = to_object_frame(hidden, self.first_pose[:3])
        """(n, 2): the points of the table, in the object's frame, over which more of the object may be."""
        self.surface = self._model(points, normals, outline)
        self._views = [(_bearing(camera), 0.0)]
        """The camera's bearing in each view so far, and the fraction of the object that the arm hid."""

    def is_new_view(self, camera: Array, pose: Array, behind_arm: float) -> bool:
        """Whether the camera sees a side of the object that it has not seen as well before.

        Args:
            camera: The camera's position (3,) in the table frame [m].
            pose: The object's pose (6,).
            behind_arm: The fraction of the object that the arm hides.
        """
        bearings, shares = np.array(self._views).T
        is_alike = np.abs(wrap(bearings - _bearing(self.surface.unplaced(camera, pose)))) < NEW_VIEW
        return not (is_alike & (shares < behind_arm + CLEARER)).any()

    def refine(self, posed: PosedFrame, pose: Array, behind_arm: float = 0.0) -> None:
        """Add the newly visible surface of the object, and remove the points and the space that the frame sees through.

        Args:
            posed: The frame, in which other objects are marked as such.
            pose: The object's pose (6,).
            behind_arm: The fraction of the object that the arm hides.
        """
        surface = self.surface
        corners = [(*corner, z) for corner in surface.envelope_corners for z in (0.0, surface.height)]
        view = posed.covering(surface.placed(np.array(corners), pose))
        self._views.append((_bearing(surface.unplaced(view.camera, pose)), behind_arm))
        _, pixel, is_in_view, depth = view.project(surface.placed(surface.points, pose))
        is_behind = view.is_known[pixel] & (view.nearest_depth[pixel] > depth + 2 * view.tolerance)
        is_kept = ~(is_in_view & (is_behind | ((view.overshoot[pixel] > 1) & (surface.points[:, 2] > 2 * view.floor))))
        old_points = surface.points[is_kept]
        old_normals = surface.normals[is_kept]

        raised = surface.unplaced(view.raised, pose)
        is_low = raised[:, 2] < surface.height + view.tolerance
        may_belong = is_low & is_inside_convex(surface.envelope_corners, raised[:, :2])
        seen, normals = _surface_points(view.raised[may_belong], view.camera)
        seen = surface.unplaced(seen, pose)
        normals = normals @ surface.table_from_object(pose)[:3, :3]
        gaps, nearest = KDTree(old_points, balanced_tree=False).query(seen, k=4)
        faces_alike = np.einsum("nki,ni->nk", old_normals[nearest], normals) > 0.3
        is_known = (faces_alike & (gaps < KNOWN_WITHIN)).any(axis=1) | (gaps[:, 0] < SPACING / 2)
        is_new = ~is_known & (seen[:, 2] > 1.5 * view.floor)
        is_new[is_new] = _joined(seen[is_new], gaps[is_new, 0] < GROWTH)

        order = np.random.default_rng(0).permutation(len(old_points) + is_new.sum())
        points = np.concatenate([old_points, seen[is_new]])[order]
        normals = np.concatenate([old_normals, normals[is_new]])[order]
        _, pixel, is_in_view, _ = view.project(surface.placed(self._hollows, pose))
        self._hollows = self._hollows[~(is_in_view & (view.overshoot[pixel] > (self._hollows[:, 2] > 0)))]
        self._hidden = self._hidden[~_is_bare(view, to_base_frame(self._hidden, pose[:3]))]
        self.surface = self._model(points, normals, self._outline(points))

    def _outline(self, points: Array) -> tuple[Point, ...]:
        """The outline of the surface's points (n, 3). A round object's is a circle, so no goal asks for its yaw."""
        outline = outline_of(np.concatenate([points, self._hollows]))
        if self._circle is None or shapely.Polygon(outline).area < 0.8 * self._circle.area:
            return outline
        circle = shapely.minimum_bounding_circle(shapely.Polygon(outline))
        growth = shapely.minimum_bounding_radius(circle) - shapely.minimum_bounding_radius(self._circle)
        return tuple(shapely.orient_polygons(circle).exterior.coords[:-1]) if growth < ROUND_WITHIN else outline

    def _model(self, points: Array, normals: Array, outline: tuple[Point, ...]) -> SurfaceModel:
        self._hidden = _adjoining(self._hidden, np.array(outline))
        hull = cv2.convexHull(np.concatenate([self._hidden, outline], dtype=np.float32))
        return SurfaceModel(points, normals, outline, unseen=shapely.Polygon(hull[:, 0]).buffer(SPACING, quad_segs=2))


def _joined(points: Array, is_near: Mask) -> Mask:
    """Which points (n, 3) are near the model, or linked to such a point by a chain of others."""
    if is_near.all() or not is_near.any():
        return is_near
    tree = KDTree(points)
    _, groups = connected_components(tree.sparse_distance_matrix(tree, _JOINING), directed=False)
    return np.isin(groups, groups[is_near])


def _is_bare(view: DepthView, places: Array) -> Mask:
    """Whether nothing stands on these points (n, 2) of the table, but for what is too low to be told from it."""
    _, pixel, is_in_view, _ = view.project(np.pad(places, ((0, 0), (0, 1)), constant_values=view.floor))
    return is_in_view & (view.overshoot[pixel] > 0)


def _hidden_space(view: DepthView, mask: Mask, points: Array, outline: shapely.Polygon) -> Array:
    """The points (n, 2) of the table that an object hides, or that something else hides near it.

    Args:
        view: The view of the whole frame.
        mask: The object's pixels.
        points: The points (n, 3) of its surface, in the table frame [m].
        outline: Its outline on the table.
    """
    shadow = _with_shadow(points, view.camera)
    near = outline.buffer(OCCLUDED_REACH)
    left, bottom, right, top = shadow.union(near).intersection(outline.buffer(_LONGEST_SHADOW)).bounds
    places = np.mgrid[left:right:_CELL, bottom:top:_CELL].reshape(2, -1).T
    _, pixel, is_in_view, depth = view.project(np.pad(places, ((0, 0), (0, 1)), constant_values=view.floor))
    # Only what stands in front of the object's own pixels can cut it off.
    own_depth = cv2.dilate(view.depth * mask, _BESIDE)
    is_cut = ~mask & view.is_known & ~view.is_table & (view.depth < own_depth - NARROWEST_GAP)
    is_cut &= cv2.dilate(mask.view(np.uint8), np.ones((2 * _EDGE_PIXELS + 1,) * 2, np.uint8)) == 0
    _, patches = cv2.connectedComponents((~mask & view.is_known & ~view.is_table).view(np.uint8))
    is_occluder = np.isin(patches, patches[is_cut])
    is_occluded = is_in_view & is_occluder[pixel] & (view.depth[pixel] < depth - NARROWEST_GAP)
    is_occluded &= shapely.contains_xy(near, *places.T)
    return places[(is_occluded | shapely.contains_xy(shadow, *places.T)) & ~_is_bare(view, places)]


def _adjoining(places: Array, outline: Array) -> Array:
    """The points (n, 2), `_CELL` apart, that chains of such points join to an outline (corners, 2)."""
    lower = np.concatenate([places, outline]).min(axis=0)
    cells = np.rint((places - lower) / _CELL).astype(np.int32)
    ring = np.rint((outline - lower) / _CELL).astype(np.int32)
    raster = np.zeros(np.concatenate([cells, ring]).max(axis=0)[::-1] + 1, np.uint8)
    raster[cells[:, 1], cells[:, 0]] = 1
    cv2.fillPoly(raster, [ring], 1)
    _, groups = cv2.connectedComponents(cv2.dilate(raster, np.ones((3, 3), np.uint8)))
    return places[groups[cells[:, 1], cells[:, 0]] == groups[ring[0, 1], ring[0, 0]]]


def _bearing(camera: Array) -> float:
    return math.atan2(camera[1], camera[0])


def hollows_of(view: DepthView, mask: Mask) -> Array:
    """Points (n, 3) of the table that lie hidden between a nearer and a farther part of the object, as in a mug.

    They count as the object's until the bare table is seen there.
    """
    columns, rows = np.nonzero(mask.T)
    points = view.points[rows, columns] * (1.0, 1.0, 0.0)
    table_above = np.cumsum(view.is_table, axis=0)[rows, columns]
    is_unbroken = (np.diff(columns) == 0) & (np.diff(table_above) == 0)
    steps = np.diff(points, axis=0)
    is_leap = is_unbroken & (np.linalg.norm(steps, axis=1) > NARROWEST_GAP)
    shares = np.linspace(0, 1, 16)[:, None, None]
    return (points[:-1][is_leap] + shares * steps[is_leap]).reshape(-1, 3)


def _round_completion(view: DepthView, points: Array, normals: Array) -> Array:
    """Points (n, 3) that fill the widest circle of an object whose walls are a surface of revolution; otherwise none.

    The camera misses the far side of a ball, and the near rim of a dish, which it sees edge on. Without them, the
    outline of a round object would not be round.
    """
    is_wall = np.abs(normals[:, 2]) < _STEEPEST_TOP
    places = points[is_wall, :2]
    tangents = trimesh.unitize(normals[is_wall, 1::-1] * (1, -1)).reshape(-1, 2)
    if len(places) < 2 * _NEIGHBOURS:
        return np.empty((0, 3))
    # Every normal of such a surface meets its axis.
    weights = np.ones(len(places))
    for _ in range(10):
        axis = np.linalg.lstsq(tangents * weights[:, None], dot(tangents, places) * weights)[0]
        radii = np.linalg.norm(places - axis, axis=1).clip(min=SPACING)
        sines = dot(tangents, places - axis) / radii
        weights = 1 / (1 + (sines / _ROUND_SINE) ** 2)
    is_radial = np.abs(sines) < _ROUND_SINE
    if is_radial.mean() < LEAST_ROUND_SHARE:
        return np.empty((0, 3))
    # A handle's end may face away from the axis too, but the wall lies at one radius in many directions.
    bearings = np.arctan2(*(places - axis)[is_radial].T) // math.radians(10)
    widest = [np.flatnonzero(is_radial)[bearings == each] for each in np.unique(bearings)]
    rim = np.array([each[radii[each].argmax()] for each in widest])
    radius = np.quantile(radii[rim], 0.7)
    rim = rim[np.abs(radii[rim] - radius) < KNOWN_WITHIN]
    if len(rim) < _LEAST_ROUND_SECTORS:
        return np.empty((0, 3))
    grid = np.mgrid[-radius:radius:_CELL, -radius:radius:_CELL].reshape(2, -1).T
    circle = polar(np.array(radius), np.arange(0, math.tau, SPACING / radius))
    disc = axis + np.concatenate([circle, grid[np.linalg.norm(grid, axis=1) < radius]])
    disc = np.pad(disc, ((0, 0), (0, 1)), constant_values=np.median(points[is_wall][rim, 2]))
    _, pixel, _, _ = view.project(disc[: len(circle)])
    return disc if np.mean(view.overshoot[pixel] > 1) < 0.05 else np.empty((0, 3))


def _circle_like(outline: tuple[Point, ...]) -> Array | None:
    """The corners (k, 2) of the circle with an outline's area, anticlockwise; None if they are not alike."""
    polygon = shapely.Polygon(outline)
    circle = polygon.centroid.buffer(math.sqrt(polygon.area / math.pi), quad_segs=8)
    return shapely.get_coordinates(circle)[:0:-1] if polygon.hausdorff_distance(circle) < ROUND_WITHIN else None


def _rounded_back(view: DepthView, mask: Mask) -> Array:
    """Points (n, 3) of the table under the back of a dome, such as a mouse, which is taken to mirror its front.

    The camera sees a dome only up to about its crest. Each column of pixels gives one profile of heights over ranges.
    """
    profiles = [
        view.points[mask[:, column], column] for column in np.flatnonzero(mask.sum(axis=0) >= _FEWEST_IN_PROFILE)
    ]
    lengths = np.array([_length_behind_crest(points[::-1], view.camera) for points in profiles])
    backs = [np.empty((0, 3))]
    if 2 * np.count_nonzero(lengths) > len(lengths):
        lengths = ndimage.median_filter(lengths, 9).clip(max=np.median(lengths[lengths > 0]))
        for points, length in zip(profiles, lengths, strict=True):
            away = trimesh.unitize((points[0] - view.camera) * (1, 1, 0))
            backs.append(points[0] * (1, 1, 0) + np.outer(np.arange(0, length, SPACING), away))
    places = np.concatenate(backs)
    return places[view.overshoot[view.project(places).pixel] == 0]


def _length_behind_crest(profile: Array, camera: Array) -> float:
    """How far a profile (n, 3), from front to back, goes on unseen if it is a dome's [m]; otherwise 0."""
    ranges = np.linalg.norm(profile[:, :2] - camera[:2], axis=1)
    top = profile[:, 2].max()
    heights = profile[:, 2] / top
    front, crest = ranges.min(), ranges[np.argmax(heights > 0.9)]
    rise = crest - front
    low, middle, high = (heights[ranges <= front + share * rise].max() for share in (0.25, 0.5, 0.75))
    # An ellipse reaches 0.5, 0.7 and 0.8 of its height there. A ramp is lower, and a step does not keep rising.
    is_dome = rise > 2 * SPACING and heights[-1] > 0.9 and middle > 0.6 and high > max(0.75, low + 0.04)
    # Behind a long, level top there may as well be a wall, as on a book whose spine is in front.
    is_slab = ranges.max() - crest > 3 * rise
    return float(min(max(crest + 1.5 * rise - ranges.max(), 0.0) + rise, top)) if is_dome and not is_slab else 0.0


def _tops_without_depth(view: DepthView, mask: Mask) -> Array:
    """Points (n, 3) of the object's top, between the last pixel of each column that has its depth and its silhouette.

    A camera loses the depth of a surface that it sees at a flat angle, such as a tall object's top. Such a top is taken
    to be level, and to go on until the camera sees past it.

    Raises:
        InputError: The camera does not see where the top ends.
    """
    heights = view.points[..., 2]
    tops = [np.empty((0, 3))]
    columns = np.flatnonzero(mask.sum(axis=0) > _EDGE_PIXELS + 1)
    unbounded = 0
    for column in columns:
        rows = np.flatnonzero(mask[:, column])[: _EDGE_PIXELS + 2]
        row = rows[0]
        height = heights[rows, column].max()
        pixel_size = view.depth[row, column] / view.focal
        is_wall = heights[row, column] - heights[rows[-1], column] > 0.5 * (len(rows) - 1) * pixel_size
        is_past = view.is_known[:row, column] & (np.abs(heights[:row, column] - height) > 2 * view.tolerance)
        first = np.flatnonzero(is_past).max(initial=-_EDGE_PIXELS) + _EDGE_PIXELS
        # Beyond a top that has depth, a longer gap is the stereo shadow.
        rays = view.rays[max(first, 0 if is_wall else row - _EDGE_PIXELS) : row + 1, column] @ view.axes.T
        if not len(rays):
            continue
        if -rays[0, 2] < FLATTEST_VIEW * np.linalg.norm(rays[0]):
            unbounded += 1
            continue
        far, near = view.camera + rays[[0, -1]] * (height - view.camera[2]) / rays[[0, -1], 2:]
        tops.append(np.linspace(far, near, math.ceil(math.dist(far, near) / SPACING) + 1))
    if unbounded > len(columns) / 4:
        raise InputError(
            f"The object is {100 * heights[mask].max():.0f} cm high, and the camera does not see how far back it goes. "
            "Lay it flat, raise the camera, or give its mesh."
        )
    return np.concatenate(tops)


def _with_shadow(points: Array, camera: Array) -> shapely.Polygon:
    """The convex polygon under the points (n, 3), and under all the space that they occlude from a camera (3,)."""
    behind = camera[:2] + (points[:, :2] - camera[:2]) * camera[2] / (camera[2] - points[:, 2:]).clip(min=0.01)
    hull = cv2.convexHull(np.concatenate([points[:, :2], behind], dtype=np.float32))
    return shapely.Polygon(hull[:, 0]).buffer(SPACING, quad_segs=2)


def _surface_points(measured: Array, camera: Array) -> tuple[Array, Array]:
    """Downsample measured points to `SPACING`, and estimate normals by local PCA. Returns both (n, 3), shuffled."""
    if len(measured) < _NEIGHBOURS:
        return np.empty((0, 3)), np.empty((0, 3))
    cubes = np.floor(measured / SPACING).astype(np.int64) @ (1, 2**16, 2**32)
    points = measured[np.random.default_rng(0).permutation(np.unique(cubes, return_index=True)[1])]
    gaps, nearest = KDTree(measured, balanced_tree=False).query(points, k=_NEIGHBOURS)
    patches = measured[nearest]
    middles = patches.mean(axis=1)
    offsets = patches - middles[:, None]
    normals = np.linalg.eigh(offsets.mT @ offsets).eigenvectors[..., 0]
    facing = np.sum(normals * trimesh.unitize(camera - points), axis=1)
    normals *= np.sign(facing)[:, None]
    points = points - np.sum((points - middles) * normals, axis=1, keepdims=True) * normals
    is_sound = (np.abs(facing) > _GRAZING) & (gaps[:, -1] < 3 * np.median(gaps[:, -1]))
    return points[is_sound], normals[is_sound]


def _with_rim(view: DepthView, points: Array, normals: Array) -> tuple[Array, Array]:
    """Extend the surface's points and normals (n, 3) into the pixels without depth along its edges."""
    if not len(points):
        return points, normals
    projection = view.project(points)
    is_covered = np.zeros(view.depth.shape, np.uint8)
    is_covered[projection.pixel] = 1
    is_beside = cv2.dilate(is_covered, np.ones((5, 5), np.uint8)) > 0
    is_open = ~view.is_known & (view.overshoot == 0) & (distance_to(view.is_known & view.is_raised) < 1.5)
    rows, columns = np.nonzero(is_beside & is_open)
    _, nearest = KDTree(projection.position).query(np.column_stack([columns, rows]))
    rays = view.rays[rows, columns] @ view.axes.T
    slants = np.sum(rays * normals[nearest], axis=1).clip(max=-_GRAZING)
    depths = np.sum((points[nearest] - view.camera) * normals[nearest], axis=1) / slants
    rim = view.camera + depths[:, None] * rays
    is_close = (np.linalg.norm(rim - points[nearest], axis=1) < _WIDEST_RIM) & (rim[:, 2] > view.floor)
    order = np.random.default_rng(0).permutation(len(points) + is_close.sum())
    return np.concatenate([points, rim[is_close]])[order], np.concatenate([normals, normals[nearest[is_close]]])[order]


def _smoothed(outline: shapely.Polygon) -> shapely.Polygon:
    """The outline without the teeth that pixels leave, unless that would make it cross itself."""
    ring = outline.exterior
    points = shapely.get_coordinates(ring.interpolate(np.arange(0, ring.length, _RASTER)))
    smooth = shapely.Polygon(ndimage.gaussian_filter1d(points, _SMOOTHING / _RASTER, axis=0, mode="wrap"))
    return smooth if smooth.is_valid else outline


def outline_of(points: Array) -> tuple[Point, ...]:
    """The polygon that the points (n, 3) of a surface cover from above, anticlockwise."""
    lower = points[:, :2].min(axis=0) - NARROWEST_GAP
    columns, rows = np.rint((points[:, :2] - lower) / _RASTER).astype(int).T
    width = 2 * round(NARROWEST_GAP / _RASTER / 2) + 1
    covered = np.zeros((rows.max() + width, columns.max() + width), np.uint8)
    covered[rows, columns] = 1
    covered = cv2.dilate(covered, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (width, width)))
    rings, _ = cv2.findContours(covered, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    grown = shapely.union_all([shapely.Polygon(lower + _RASTER * ring[:, 0]).buffer(0) for ring in rings])
    # The second step back and forth takes off what is thinner than the camera's noise.
    shrunk = grown.simplify(_RASTER).buffer(-NARROWEST_GAP / 2 - _RASTER, quad_segs=2).buffer(_RASTER, quad_segs=2)
    parts = sorted(shapely.get_parts(grown if shrunk.is_empty else shrunk), key=lambda part: -part.area)
    outline = join([part for part in parts if part.area > 0.03 * parts[0].area])
    corners = corners_of(_smoothed(outline), OUTLINE_CORNERS, tolerance=1.5 * _RASTER)
    return corners if shapely.LinearRing(corners).is_ccw else corners[::-1]


def shape_of(surface: SurfaceModel) -> SeenShape:
    """The polygons and the height of a learned model."""
    polygons = surface.outline, surface.footprint, surface.envelope
    outline, footprint, envelope = (tuple(polygon.exterior.coords[:-1]) for polygon in polygons)
    return SeenShape(outline, footprint, envelope, round(float(np.percentile(surface.points[:, 2], 99)), 4))


_MOST_CUBES = 150_000


@dataclass(frozen=True)
class SeenObject:
    """An object that is known only from the camera: its model so far, and the frame in which it was first seen."""

    surface: SurfaceModel
    frame: DepthFrame
    camera_from_object: Array
    """The object's pose (4, 4) in that first frame."""

    def description(self, name: str, mass: float) -> PushObject:
        """The object as a prism of its outline and height, with this mass [kg]."""
        shape = shape_of(self.surface)
        return flat_object(name, shape.outline, shape.height, mass)

    def write_folder(self, folder: Path, obj: PushObject) -> None:
        """Fill `folder`, which exists, for the object that `description` gave."""
        write_object_folder(folder, obj, solid_of(self.surface), prism_pieces(obj), prism_cells(obj))
        picture = picture_of(self.frame)
        draw_envelope(picture, self.frame, self.surface, self.camera_from_object)
        draw_object(picture, self.frame, self.surface, self.camera_from_object, has_yaw=True)
        draw_caption(picture, "Green: the object. Orange: where more of it may hide. Arrow: +y.")
        write_whole(folder / CAMERA_PICTURE, encoded(picture, ".png"))


def solid_of(surface: SurfaceModel) -> trimesh.Trimesh:
    """A closed mesh of the model: the outline filled from the table up to the seen surface, without visible hollows."""
    left, bottom, right, top = surface.outline.bounds
    size = max(surface.spacing, ((right - left) * (top - bottom) * surface.height / _MOST_CUBES) ** (1 / 3))
    lower = np.array([left, bottom, 0.0]) - 1.5 * size
    shape = np.ceil((np.array([right, top, surface.height]) - lower) / size).astype(int) + 2
    cubes = lower + size * np.moveaxis(np.indices(shape), 0, -1)
    x, y, _ = np.moveaxis(cubes[:, :, 0], -1, 0)
    to_outline = shapely.distance(surface.outline.exterior, shapely.points(x, y))
    beside = np.where(shapely.contains_xy(surface.outline, x, y), -to_outline, to_outline)

    tops = np.zeros(shape[:2])
    columns = np.rint((surface.points[:, :2] - lower[:2]) / size).astype(int).clip(0, shape[:2] - 1)
    np.maximum.at(tops, tuple(columns.T), surface.points[:, 2])
    nearest_known = ndimage.distance_transform_edt(tops == 0, return_distances=False, return_indices=True)
    tops = ndimage.median_filter(tops[tuple(nearest_known)], 3)

    gaps, nearest = KDTree(surface.points).query(cubes, distance_upper_bound=6 * size, eps=0.5)
    nearest *= np.isfinite(gaps)
    in_front = np.sum((cubes - surface.points[nearest]) * surface.normals[nearest], axis=-1)
    in_front[~(in_front > 0.7 * gaps)] = -1.0  # only a cube that is squarely in front of a point was seen to be empty
    z = cubes[..., 2]
    distance = np.maximum.reduce(np.broadcast_arrays(beside[..., None], z - tops[..., None], -z, in_front))
    vertices, faces = marching_cubes(distance / size)
    return outward_mesh(lower + size * vertices, faces)
