"""A calibrated camera beside the arm, and the check that it is still where it was."""

import math

import numpy as np
from scipy.spatial.transform import Rotation

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.geometry.transforms import transform
from phys2real.objects.pusher import Pusher
from phys2real.perception.depth.arm import ArmShape, Solid, tip_pose
from phys2real.perception.depth.frame import DepthFrame, require_usable_depth
from phys2real.perception.depth.plane import follow_table
from phys2real.perception.depth.pusher import PusherSighting
from phys2real.perception.depth.view import Sight
from phys2real.perception.table_plane import MIDDLE, Table

MOST_OFFSET = 0.005
"""The camera may see the pusher, or the table, this far from its place [m]."""
MOST_TILT = math.radians(1.0)
"""It may see the table tilted by this much."""
_REMEDY = "If the camera or the arm's base has moved, run `phys2real calibrate` again."


class Mounting:
    """A camera at `robot_from_camera` (4, 4), which looks at this table and at an arm with this pusher.

    The table's frame is the base's, moved onto the table and tilted with it.
    """

    def __init__(self, robot_from_camera: Array, table: Table, pusher: Pusher) -> None:
        self.robot_from_camera = robot_from_camera
        self.pusher = pusher
        slope_x, slope_y = table.slope
        tilt, _ = Rotation.align_vectors((-slope_x, -slope_y, 1.0), (0.0, 0.0, 1.0))
        table_from_robot = np.linalg.inv(transform((0.0, 0.0, table.height_at(np.zeros(2))), tilt))
        self.table_from_camera = table_from_robot @ robot_from_camera
        self._arm = ArmShape(pusher, table_from_robot)

    def arm_at(self, joints: Array) -> list[Solid]:
        """The arm's parts in the table's frame, at these joint angles (7,)."""
        return self._arm.at(joints)

    def sight(self, frame: DepthFrame, joints: Array) -> Sight:
        """A frame that was captured with the arm at these joint angles (7,)."""
        return Sight(frame.thinned(), self.table_from_camera, self.arm_at(joints))

    def check(self, frame: DepthFrame, joints: Array) -> str:
        """Refuse a frame in which the table or the pusher is out of place. Return words that say how near they are."""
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
        if abs(rise) > MOST_OFFSET or tilt > MOST_TILT:
            raise InputError(
                f"The camera sees the table {1000 * abs(rise):.0f} mm and {math.degrees(tilt):.1f}° from its place. "
                f"{_REMEDY}"
            )

        sighting = PusherSighting(frame, self.pusher, tip_pose(joints, self.pusher), self.robot_from_camera)
        offset = sighting.offset(self.robot_from_camera)
        if offset is None:
            raise InputError(
                "The camera does not see the rod where the arm says it is. Guide the rod into clear view, and wrap a "
                f"shiny one in matt tape. {_REMEDY}"
            )
        distance = math.hypot(*offset)
        if distance > MOST_OFFSET:
            raise InputError(
                f"The camera sees the rod {1000 * distance:.0f} mm from where the arm says it is. {_REMEDY}"
            )
        return f"it sees the rod {1000 * distance:.1f} mm, and the table {1000 * abs(rise):.1f} mm, from their places"
