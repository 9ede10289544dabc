"""Hand-eye calibration of a fixed depth camera, and the check before each trial that the camera has not moved.

The arm shows its pusher at several poses, and no calibration target is needed. The table's plane and the pusher's tip
give a rough camera pose. Robust least squares then minimises the distance of the measured points from the pusher's
surface, whose pose is reported by the arm.

A pusher that never leans does not reveal the camera's height. The table is then taken to be as high as the cell states,
and the height at which the pusher is seen to end must agree with that.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from phys2real.core.errors import InputError, Phys2RealError
from phys2real.geometry.arrays import Array
from phys2real.geometry.boxes import tip_in
from phys2real.geometry.poses import rotate
from phys2real.geometry.transforms import planar_transform, transform, transform_points, yaw_of
from phys2real.geometry.vision import plane_distances
from phys2real.objects.pusher import Pusher
from phys2real.perception.cell_layout import CellLayout
from phys2real.perception.depth.arm import ArmShape, ConvexSolid, convex_solid
from phys2real.perception.depth.plane import find_tables, follow_table
from phys2real.perception.depth.view import PosedFrame
from phys2real.perception.frames import DepthFrame, require_usable_depth
from phys2real.perception.observations import MAX_SLOPE, MIDDLE, TablePlane, fit_table

SEARCH_REACH = 0.025
"""Points within this distance of the pusher's expected surface may belong to it [m]."""
LEAST_SEEN = 0.2
"""The pusher counts as seen if this fraction of the pixels that it should fill lie on it."""
ON_SURFACE = 0.003
"""A point within this distance of the pusher's surface lies on it [m]."""
_ENDS = (0.008, 0.02)
"""The lengths that are ignored at the pusher's tip, which may be near the table, and at the flange [m]."""


class PusherPoints:
    """The measured points of one frame that may lie on the pusher.

    Args:
        frame: The frame.
        pusher: The pusher.
        robot_from_tip: The pose (4, 4) of its tip in the base frame.
        robot_from_camera: The camera's pose (4, 4) in the base frame. It need only be right to `SEARCH_REACH`.
    """

    def __init__(self, frame: DepthFrame, pusher: Pusher, robot_from_tip: Array, robot_from_camera: Array) -> None:
        self._tip_from_robot = np.linalg.inv(robot_from_tip)
        tip_from_camera = self._tip_from_robot @ robot_from_camera
        parts = [convex_solid(part.corners(sides=48), margin=0.0).planes for part in pusher.shape.parts]
        points = (frame.rays * frame.depth[..., None])[frame.depth > 0].astype(float)
        """(n, 3): the points, in the camera frame [m]."""
        in_tip_frame = transform_points(tip_from_camera, points)
        along = -in_tip_frame[:, 2]
        is_beside = (along > _ENDS[0]) & (along < pusher.length - _ENDS[1])
        is_beside &= np.linalg.norm(in_tip_frame[:, :2], axis=1) < pusher.reach(pusher.length) + SEARCH_REACH
        self.points = points[is_beside][_distances(parts, in_tip_frame[is_beside]) < SEARCH_REACH]
        """(n, 3), in the camera's frame."""

        # Without its far faces, a part cannot be fitted to points from behind.
        camera = np.append(tip_from_camera[:3, 3], 1.0)
        self._parts = [planes[(planes @ camera > -0.05) | (np.abs(planes[:, 2]) > 0.99)] for planes in parts]
        pixel_size = np.linalg.norm(camera[:3]) / frame.intrinsics[0]
        self._expected = _expected_area(pusher) / pixel_size**2

    def residuals(self, robot_from_camera: Array) -> Array:
        """How far each of `points` is outside the pusher (n,) [m], with the camera at this pose (4, 4)."""
        return _distances(self._parts, transform_points(self._tip_from_robot @ robot_from_camera, self.points))

    def offset(self, robot_from_camera: Array) -> Array | None:
        """The pusher's measured minus its expected position (2,) in the base frame [m]; None if it is not seen."""
        holding = len(self.points) // 50  # so many rows keep a flat face, such as the Hand's, from sliding

        def residuals(shift: Array) -> Array:
            shifted = robot_from_camera.copy()
            shifted[:2, 3] -= shift
            return np.append(self.residuals(shifted), np.tile(shift, holding))

        if len(self.points) < LEAST_SEEN * self._expected:
            return None
        shift = least_squares(residuals, np.zeros(2), loss="soft_l1", f_scale=0.001, x_scale=0.01).x
        fit = least_squares(residuals, shift, loss="cauchy", f_scale=0.0015, x_scale=0.01)
        return (
            fit.x if np.sum(np.abs(fit.fun[: len(self.points)]) < ON_SURFACE) >= LEAST_SEEN * self._expected else None
        )


def _expected_area(pusher: Pusher) -> float:
    """The area [m²] of the pusher's silhouette, without its ends, that a camera at its side should see.

    It is capped at that of a cylinder of the pusher's radius, because a flat part, such as the Hand's palm, may be seen
    edge on.
    """
    bottom, top = _ENDS[0], pusher.length - _ENDS[1]
    silhouette = sum(part.silhouette_area(bottom, top) for part in pusher.shape.parts)
    return min(silhouette, 2 * pusher.radius * (top - bottom))


def _distances(parts: list[Array], points: Array) -> Array:
    """The approximate signed distance of each point (n, 3) from the nearest surface of these convex parts."""
    each = np.array([(points @ planes[:, :3].T + planes[:, 3]).max(axis=1) for planes in parts])
    return np.take_along_axis(each, np.abs(each).argmin(axis=0)[None], axis=0)[0]


LEAST_POSES = 4
"""The camera must see the pusher at this many of the arm's poses."""
MAX_FIT_ERROR = 0.004
"""After the fit, the pusher must be seen within this distance of its true position at every pose [m]."""
MAX_TIP_HEIGHT_ERROR = 0.005
"""A pusher that never leans must be seen to end within this distance of its tip [m]."""
_LEAST_LEAN = math.radians(5)
_MOVED = 0.02
"""A pixel shows the arm if another frame measures this much farther there [m], scaled by the range squared past 1 m."""
_TIP_LENGTH = 0.03
_ROUGH_AGREEMENT = 0.03
_TABLE_DOUBT = 0.15
"""A level plane that is this far from the cell's `table_height` is more likely the floor or a shelf [m]."""
_NOT_SEEN = (
    "The camera saw the pusher at {} of its {} poses, and {} are needed. Nothing was saved. Aim it at the middle of "
    "the workspace from about 0.8 m, clear the table, and wrap a shiny pusher in matt tape."
)


class HandEyeFit(NamedTuple):
    """The result of a hand-eye calibration."""

    robot_from_camera: Array
    """The camera's pose (4, 4) in the base frame."""
    table_plane: TablePlane
    offsets: Array
    """For each pose at which the pusher was seen, the remaining error of its position [m]."""


def fit_camera(stills: Sequence[tuple[DepthFrame, Array]], cell: CellLayout) -> HandEyeFit:
    """Calibrate the camera from denoised frames, each with the arm's posture as `posture_of` gives it.

    Raises:
        Phys2RealError: The pusher is not seen often enough, the fit is poor, or the table slopes too much.
    """
    frames = [frame for frame, _ in stills]
    tips = [tip_in(posture) for _, posture in stills]
    table_from_camera, robot_from_camera = _table_under_rod(frames, tips, cell.table_height)
    for _ in range(2):  # the second round picks its points from a better pose
        detections = [
            PusherPoints(frame, cell.pusher, tip, robot_from_camera) for frame, tip in zip(frames, tips, strict=True)
        ]
        detections = [each for each in detections if each.offset(robot_from_camera) is not None]
        _require_enough(len(detections), len(frames))
        robot_from_camera = _refined(detections, robot_from_camera)

    shifts = [each.offset(robot_from_camera) for each in detections]
    offsets = np.array([math.inf if shift is None else math.hypot(*shift) for shift in shifts])
    if offsets.max() > MAX_FIT_ERROR:
        raise Phys2RealError(
            f"The fit is poor: at one pose the pusher is seen over {1000 * MAX_FIT_ERROR:g} mm from its place. "
            "Nothing was saved. Check the cell file's [pusher], the depth's scale, and that the camera is firm."
        )
    table = _table(frames, table_from_camera, robot_from_camera, cell)
    if max(map(abs, table.slope)) > MAX_SLOPE:
        raise Phys2RealError(
            f"The camera sees the table sloping by more than {math.degrees(MAX_SLOPE):.0f}°. "
            "Nothing was saved. Level it."
        )
    if max(math.hypot(*tip[:2, 2]) for tip in tips) < _LEAST_LEAN:
        robot_from_camera = transform((0.0, 0.0, cell.table_height - table.height)) @ robot_from_camera
        table = TablePlane(cell.table_height, table.slope)
        _require_tip_height(frames, tips, robot_from_camera, cell)
    return HandEyeFit(robot_from_camera, table, offsets)


def _require_tip_height(
    frames: Sequence[DepthFrame], tips: Sequence[Array], robot_from_camera: Array, cell: CellLayout
) -> None:
    """Refuse a calibration by which the upright pusher is not seen to end at its tip."""
    errors = []
    for frame, tip in zip(frames, tips, strict=True):
        points = (frame.rays * frame.depth[..., None])[frame.depth > 0]
        points = transform_points(robot_from_camera, points) - tip[:3, 3]
        is_near = np.hypot(points[:, 0], points[:, 1]) < cell.pusher.reach(_TIP_LENGTH) + ON_SURFACE
        heights = points[is_near & (points[:, 2] > (cell.table_height - tip[2, 3]) / 2), 2]
        if len(heights) > 10:
            errors.append(np.partition(heights, 2)[2])
    _require_enough(len(errors), len(frames))
    error = float(np.median(errors))
    if abs(error) > MAX_TIP_HEIGHT_ERROR:
        raise Phys2RealError(
            f"The camera sees the table at about z = {cell.table_height - error:z.3f} m, and the cell file says "
            f"{cell.table_height:g}. Nothing was saved. Rest the pusher's tip on the table, and give its z there as "
            "table_height."
        )


def _require_enough(seen: int, shown: int) -> None:
    if seen < LEAST_POSES:
        raise Phys2RealError(_NOT_SEEN.format(seen, shown, LEAST_POSES))


def _table_under_rod(frames: Sequence[DepthFrame], tips: Sequence[Array], table_height: float) -> tuple[Array, Array]:
    """The camera's pose (4, 4) in the table frame, and its rough pose in the base frame."""
    fits = []
    failures = []
    for table_from_camera in find_tables(frames[0]):
        try:
            fits.append((table_from_camera, _rough_pose(frames, tips, table_from_camera)))
        except Phys2RealError as error:
            failures.append(error)
    if not fits:
        raise failures[0]
    return min(fits, key=lambda fit: abs(fit[1][2, 3] - fit[0][2, 3] - table_height) > _TABLE_DOUBT)


def _rough_pose(frames: Sequence[DepthFrame], tips: Sequence[Array], table_from_camera: Array) -> Array:
    """The camera's pose to about a centimetre, if the table is level and the tip is the lowest thing that moved."""
    farthest = np.max([frame.depth for frame in frames], axis=0)
    pairs = []
    for frame, tip in zip(frames, tips, strict=True):
        view = PosedFrame(frame, table_from_camera).whole()
        is_arm = view.is_raised & (frame.depth < farthest - _MOVED * np.maximum(frame.depth, 1.0) ** 2)
        points = view.points[is_arm & (view.points[..., 2] > _MOVED)]
        if len(points) > 100:
            lowest = points[points[:, 2] < np.partition(points[:, 2], 20)[20] + _TIP_LENGTH]
            pairs.append((np.median(lowest, axis=0), tip[:3] @ (0.0, 0.0, -_TIP_LENGTH / 2, 1.0)))

    while True:  # a pose at which the pusher was out of view gives a wrong pair, so drop the worst until all agree
        _require_enough(len(pairs), len(frames))
        seen, known = np.array(pairs, float).transpose(1, 0, 2)
        yaw = yaw_of((known - known.mean(axis=0)).T @ (seen - seen.mean(axis=0)))
        shifts = known - np.column_stack([rotate(seen[:, :2], yaw), seen[:, 2]])
        x, y, z = np.median(shifts, axis=0)
        errors = np.linalg.norm(shifts - (x, y, z), axis=1)
        if errors.max() < _ROUGH_AGREEMENT:
            return planar_transform((x, y, yaw), z) @ table_from_camera
        del pairs[int(errors.argmax())]


def _refined(detections: Sequence[PusherPoints], robot_from_camera: Array) -> Array:
    """The camera's pose (4, 4) that minimises the robust distance of the points from the pusher."""

    def adjusted(change: Array) -> Array:
        return transform(change[:3], Rotation.from_rotvec(change[3:])) @ robot_from_camera

    def residuals(change: Array) -> Array:
        pose = adjusted(change)
        return np.concatenate([each.residuals(pose) for each in detections])

    change = least_squares(residuals, np.zeros(6), loss="soft_l1", f_scale=0.001, x_scale=0.01).x
    return adjusted(least_squares(residuals, change, loss="cauchy", f_scale=0.0015, x_scale=0.01).x)


def _table(
    frames: Sequence[DepthFrame], table_from_camera: Array, robot_from_camera: Array, cell: CellLayout
) -> TablePlane:
    """The plane of the table within the workspace, in the base frame."""
    points = np.concatenate([(frame.rays * frame.depth[..., None])[::6, ::6].reshape(-1, 3) for frame in frames])
    points = points[np.abs(plane_distances(table_from_camera[2], points)) < 0.01]
    points = transform_points(robot_from_camera, points)
    points = points[shapely.contains_xy(cell.workspace.region, points[:, 0], points[:, 1])]
    if len(points) < 100:
        raise Phys2RealError("The camera sees no table in the workspace. Nothing was saved. Cover it with paper.")
    return fit_table(points)


MAX_DRIFT = 0.005
"""Before a trial, the pusher and the table must be seen within this distance of their calibrated places [m]."""
MAX_TILT_DRIFT = math.radians(1.0)
"""Before a trial, the table must be seen within this angle of its calibrated plane [rad]."""
_REMEDY = "If the camera or the arm's base has moved, run `phys2real calibrate` again."


class CalibratedCamera:
    """A depth camera with known extrinsics, which sees the table and the arm.

    Its table frame is the base frame, moved onto the table and tilted with it.

    Args:
        robot_from_camera: The camera's pose (4, 4) in the base frame.
        table: The table's plane.
        pusher: The pusher on the arm.
    """

    def __init__(self, robot_from_camera: Array, table: TablePlane, pusher: Pusher) -> None:
        self.robot_from_camera = robot_from_camera
        self.pusher = pusher
        slope_x, slope_y = table.slope
        tilt, _ = Rotation.align_vectors((-slope_x, -slope_y, 1.0), (0.0, 0.0, 1.0))
        table_from_robot = np.linalg.inv(transform((0.0, 0.0, table.height_at(np.zeros(2))), tilt))
        self.table_from_camera = table_from_robot @ robot_from_camera
        self.arm = ArmShape(pusher, table_from_robot)

    def arm_at(self, posture: Array) -> list[ConvexSolid]:
        """The arm's parts in the table's frame, at this posture."""
        return self.arm.at(posture)

    def pose_frame(self, frame: DepthFrame, posture: Array) -> PosedFrame:
        """A frame, subsampled and posed, given the arm's posture at its capture."""
        return PosedFrame(frame.thinned(), self.table_from_camera, self.arm_at(posture))

    def check(self, frame: DepthFrame, posture: Array) -> str:
        """Check the calibration against a denoised frame, taken at this posture.

        Returns:
            A phrase for the preflight's report, with the errors of the pusher and the table.

        Raises:
            InputError: The table or the pusher is not where the calibration says.
        """
        require_usable_depth(frame)
        plane = follow_table(frame, self.table_from_camera)[2]
        expected = self.table_from_camera[2]
        ratio = plane[3] / expected[3]
        if not 0.6 < ratio < 1.6:
            raise InputError(
                f"The table seems {ratio:.2g} times as far as it was. The depth may be in the wrong unit. {_REMEDY}"
            )
        rise = -float(plane @ np.linalg.inv(self.table_from_camera) @ (*MIDDLE, 0.0, 1.0))
        tilt = math.acos(min(plane[:3] @ expected[:3], 1.0))
        if abs(rise) > MAX_DRIFT or tilt > MAX_TILT_DRIFT:
            raise InputError(
                f"The camera sees the table {1000 * abs(rise):.0f} mm and {math.degrees(tilt):.1f}° from its place. "
                f"{_REMEDY}"
            )

        detection = PusherPoints(frame, self.pusher, tip_in(posture), self.robot_from_camera)
        offset = detection.offset(self.robot_from_camera)
        if offset is None:
            raise InputError(
                "The camera does not see the pusher where the arm says it is. Move it into clear view, and wrap a "
                f"shiny one in matt tape. {_REMEDY}"
            )
        distance = math.hypot(*offset)
        if distance > MAX_DRIFT:
            raise InputError(
                f"The camera sees the pusher {1000 * distance:.0f} mm from where the arm says it is. {_REMEDY}"
            )
        return f"it sees the pusher {1000 * distance:.1f} mm and the table {1000 * abs(rise):.1f} mm from their places"
