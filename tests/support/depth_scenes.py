"""Rendered frames of an object beside the arm, with no physics."""

from pathlib import Path

import numpy as np
import shapely

from phys2real.geometry.arrays import Array
from phys2real.hardware.simulated_cell.rendering import ArmBodies, DepthRenderer, Placed
from phys2real.hardware.simulated_cell.setups import ROBOT_FROM_CAMERA
from phys2real.objects.fr3 import fr3_posture, pushing_posture
from phys2real.objects.importing.pipeline import import_mesh
from phys2real.objects.pusher import Pusher
from phys2real.perception.depth.hand_eye import CalibratedCamera
from phys2real.perception.depth.view import PosedFrame
from phys2real.perception.observations import TablePlane

REGION = shapely.box(0.3, -0.5, 0.8, 0.5)
PARKED = (0.4, -0.3)
"""Where the rod stands unless it is told otherwise."""


class Studio:
    """The simulated cell's camera, with an exact calibration unless it truly stands at `robot_from_camera` (4, 4)."""

    def __init__(
        self, seed: int = 0, robot_from_camera: Array = ROBOT_FROM_CAMERA, pusher: Pusher | None = None
    ) -> None:
        self.pusher = pusher or Pusher()
        self.camera = CalibratedCamera(ROBOT_FROM_CAMERA, TablePlane(0.0), self.pusher)
        self.renderer = DepthRenderer(robot_from_camera, TablePlane(0.0), seed)
        self.arm = ArmBodies(self.pusher)
        self.time = 0.0

    def joints(self, rod: tuple[float, float] = PARKED) -> Array:
        """The arm's angles (7,) with the rod down at this point."""
        return pushing_posture(np.array(rod), self.pusher.length + 0.003)

    def posture(self, rod: tuple[float, float] = PARKED) -> Array:
        """The arm's posture there, as the tracker is told of it."""
        return fr3_posture(self.joints(rod), self.pusher.length)

    def capture(self, *things: Placed, rod: tuple[float, float] = PARKED) -> PosedFrame:
        """The next frame, at 30 Hz."""
        self.time += 1 / 30
        frame = self.renderer.render([*self.arm.at(self.joints(rod)), *things], self.time)
        return self.camera.pose_frame(frame, self.posture(rod))


def imported(mesh: Path, folder: Path) -> Path:
    """Import a mesh in its own frame into a new folder within `folder`, and return that."""
    (out := folder / mesh.stem).mkdir()
    import_mesh(mesh, out, mesh.stem, 0.3, keep_frame=True)
    return out
