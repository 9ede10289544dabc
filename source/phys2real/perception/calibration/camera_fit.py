"""Finding a depth camera's pose beside the arm, and the table's plane, from still pictures of the rod."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from phys2real.core.errors import Phys2RealError
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import rotate
from phys2real.geometry.transforms import planar_transform, transform, yaw_of
from phys2real.hardware.cell import Cell
from phys2real.perception.depth.arm import tip_pose
from phys2real.perception.depth.frame import DepthFrame
from phys2real.perception.depth.plane import find_tables
from phys2real.perception.depth.pusher import PusherSighting
from phys2real.perception.depth.view import Sight
from phys2real.perception.table_plane import MAX_SLOPE, Table, fit_table

LEAST_POSES = 4
"""The camera must see the rod at this many of its poses."""
MOST_OFFSET = 0.004
"""After the fit, it must see the rod this near its place at each of them [m]."""
_MOVED = 0.02
"""A pixel shows the arm if another picture sees this much farther there [m]; beyond 1 m more, as the noise grows."""
_TIP_LENGTH = 0.03
_ROUGH_AGREEMENT = 0.03
_TABLE_DOUBT = 0.15
"""A level plane that is this far from the cell's `table_height` is more likely the floor or a shelf [m]."""
_NOT_SEEN = (
    "The camera saw the rod at {} of its {} poses, and {} are needed. Nothing was saved. Aim it at the middle of the "
    "workspace from about 0.8 m, clear the table, and wrap a shiny rod in matt tape."
)


class CameraFit(NamedTuple):
    """What a calibration found."""

    robot_from_camera: Array
    """(4, 4)."""
    table: Table
    offsets: Array
    """For each pose at which the rod was seen, how far from its place the camera still has it [m]."""


def fit_camera(stills: Sequence[tuple[DepthFrame, Array]], cell: Cell) -> CameraFit:
    """Fit still pictures, each with the arm's joint angles (7,), or raise an error that says why they do not do."""
    frames = [frame for frame, _ in stills]
    tips = [tip_pose(joints, cell.pusher) for _, joints in stills]
    table_from_camera, robot_from_camera = _table_under_rod(frames, tips, cell.table_height)
    for _ in range(2):  # the second round picks its points from a better pose
        sightings = [
            PusherSighting(frame, cell.pusher, tip, robot_from_camera) for frame, tip in zip(frames, tips, strict=True)
        ]
        sightings = [each for each in sightings if each.offset(robot_from_camera) is not None]
        _require_enough(len(sightings), len(frames))
        robot_from_camera = _refined(sightings, robot_from_camera)

    shifts = [each.offset(robot_from_camera) for each in sightings]
    offsets = np.array([math.inf if shift is None else math.hypot(*shift) for shift in shifts])
    if offsets.max() > MOST_OFFSET:
        raise Phys2RealError(
            f"The fit is poor: at one pose the rod is seen over {1000 * MOST_OFFSET:g} mm from its place. Nothing was "
            "saved. Check the rod's size in the cell file, the depth's scale, and that the camera is firm."
        )
    table = _table(frames, table_from_camera, robot_from_camera, cell)
    if max(map(abs, table.slope)) > MAX_SLOPE:
        raise Phys2RealError(
            f"The camera sees the table sloping by more than {math.degrees(MAX_SLOPE):.0f}°. "
            "Nothing was saved. Level it."
        )
    return CameraFit(robot_from_camera, table, offsets)


def _require_enough(seen: int, shown: int) -> None:
    if seen < LEAST_POSES:
        raise Phys2RealError(_NOT_SEEN.format(seen, shown, LEAST_POSES))


def _table_under_rod(frames: Sequence[DepthFrame], tips: Sequence[Array], table_height: float) -> tuple[Array, Array]:
    """The camera's pose (4, 4) over the plane that the rod was shown above, and its rough pose in the base frame."""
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
        view = Sight(frame, table_from_camera).whole()
        is_arm = view.is_raised & (frame.depth < farthest - _MOVED * np.maximum(frame.depth, 1.0) ** 2)
        points = view.points[is_arm & (view.points[..., 2] > _MOVED)]
        if len(points) > 100:
            lowest = points[points[:, 2] < np.partition(points[:, 2], 20)[20] + _TIP_LENGTH]
            pairs.append((np.median(lowest, axis=0), tip[:3] @ (0.0, 0.0, -_TIP_LENGTH / 2, 1.0)))

    while True:  # a pose at which the rod was out of view gives a wrong pair, so the worst is dropped until all agree
        _require_enough(len(pairs), len(frames))
        seen, known = np.array(pairs, float).transpose(1, 0, 2)
        yaw = yaw_of((known - known.mean(axis=0)).T @ (seen - seen.mean(axis=0)))
        shifts = known - np.column_stack([rotate(seen[:, :2], yaw), seen[:, 2]])
        x, y, z = np.median(shifts, axis=0)
        errors = np.linalg.norm(shifts - (x, y, z), axis=1)
        if errors.max() < _ROUGH_AGREEMENT:
            return planar_transform((x, y, yaw), z) @ table_from_camera
        del pairs[int(errors.argmax())]


def _refined(sightings: Sequence[PusherSighting], robot_from_camera: Array) -> Array:
    """The camera's pose that puts the most points on the rod."""

    def adjusted(change: Array) -> Array:
        return transform(change[:3], Rotation.from_rotvec(change[3:])) @ robot_from_camera

    def residuals(change: Array) -> Array:
        pose = adjusted(change)
        return np.concatenate([each.residuals(pose) for each in sightings])

    change = least_squares(residuals, np.zeros(6), loss="soft_l1", f_scale=0.001, x_scale=0.01).x
    return adjusted(least_squares(residuals, change, loss="cauchy", f_scale=0.0015, x_scale=0.01).x)


def _table(frames: Sequence[DepthFrame], table_from_camera: Array, robot_from_camera: Array, cell: Cell) -> Table:
    """The plane of the table within the workspace, in the base frame."""
    points = np.concatenate([(frame.rays * frame.depth[..., None])[::6, ::6].reshape(-1, 3) for frame in frames])
    points = points[np.abs(points @ table_from_camera[2, :3] + table_from_camera[2, 3]) < 0.01]
    points = points @ robot_from_camera[:3, :3].T + robot_from_camera[:3, 3]
    points = points[shapely.contains_xy(cell.workspace.region, points[:, 0], points[:, 1])]
    if len(points) < 100:
        raise Phys2RealError("The camera sees no table in the workspace. Nothing was saved. Cover it with paper.")
    return fit_table(points)
