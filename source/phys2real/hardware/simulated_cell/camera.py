"""The simulated cell's depth camera. It runs in the tracker's process, and renders what the simulator sends."""

import socket
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely
import trimesh
from scipy.spatial.transform import Rotation

from phys2real.geometry.arrays import Array
from phys2real.geometry.transforms import planar_transform, transform
from phys2real.hardware.cell import Cell
from phys2real.hardware.simulated_cell.faults import PROP_CORNERS, USUAL_TABLE, Flaws
from phys2real.hardware.simulated_cell.rendering import ArmBodies, DepthRenderer, Placed, RenderedBody
from phys2real.hardware.simulated_cell.sensors import Snapshot
from phys2real.hardware.simulated_cell.setups import ROBOT_FROM_CAMERA
from phys2real.objects.prism import extrude
from phys2real.perception.depth.surface import require_mesh
from phys2real.perception.frames import DepthFrame
from phys2real.perception.trackers.interface import waiting_packets

LOOK_ALIKE_POSE = (0.68, -0.27, 1.0)
"""Where a planted look-alike lies. It is only drawn, and nothing collides with it."""
OBJECT_COLOUR = (0.75, 0.4, 0.2)
OBJECT_CONTRAST = 0.3
OBSTACLE_COLOUR = (0.4, 0.45, 0.55)


def true_camera_pose(flaws: Flaws) -> Array:
    """The camera's true pose (4, 4) in the base frame."""
    shift = transform((flaws.camera_x, flaws.camera_y, flaws.camera_z))
    return shift @ ROBOT_FROM_CAMERA @ transform((0.0, 0.0, 0.0), Rotation.from_euler("x", flaws.camera_pitch))


class SnapshotRenderer:
    """Renders `Snapshot`s of a cell, whose object has its mesh in `object_folder`."""

    def __init__(self, cell: Cell, object_folder: Path) -> None:
        self._table_height = cell.table_height
        self._table_top = cell.table or USUAL_TABLE
        self._arm = ArmBodies(cell.pusher)
        self._mesh = require_mesh(object_folder)
        self._hand = RenderedBody(trimesh.creation.icosphere(2).apply_scale((0.16, 0.16, 0.025)), (0.9, 0.7, 0.6))
        self._props = {
            name: RenderedBody(trimesh.convex.convex_hull(each), OBSTACLE_COLOUR) for name, each in PROP_CORNERS.items()
        }
        on_table = transform((0, 0, cell.table_height))
        self._obstacles = [
            Placed(RenderedBody(extrude(shapely.Polygon(each.polygon), each.top), OBSTACLE_COLOUR), on_table)
            for each in cell.obstacles
        ]
        self._setting: tuple[int, Flaws] | None = None
        self._last: DepthFrame | None = None

    def render(self, snapshot: Snapshot) -> DepthFrame:
        """The frame that the camera delivers."""
        flaws = snapshot.flaws
        if self._last is not None and (flaws.frozen or snapshot.fault in ("frozen", "stutter")):
            return replace(self._last, time=snapshot.time)
        if self._setting != (snapshot.seed, flaws):
            self._setting = snapshot.seed, flaws
            table = flaws.table(self._table_height)
            self._renderer = DepthRenderer(true_camera_pose(flaws), table, snapshot.seed, self._table_top)
            self._object = RenderedBody(self._mesh, OBJECT_COLOUR, OBJECT_CONTRAST * (not flaws.plain), flaws.shiny)
        robot_from_object = np.array(snapshot.robot_from_object)
        places = [robot_from_object, planar_transform(LOOK_ALIKE_POSE, self._table_height)][: flaws.copies]
        bodies = self._arm.at(np.array(snapshot.joints)) + [Placed(self._object, place) for place in places]
        bodies += self._obstacles
        bodies += [Placed(self._props[name], transform(place)) for name, place in snapshot.props.items()]
        if snapshot.fault == "untracked":
            over = robot_from_object[:3, 3] + (0.06, 0.0, self._mesh.bounds[1, 2] + 0.04)
            bodies.append(Placed(self._hand, transform(over)))
        frame = self._renderer.render(bodies, snapshot.time)
        self._last = replace(frame, depth=frame.depth * (0.0 if snapshot.fault == "nan" else flaws.depth_scale))
        return self._last


class SimulatedCamera:
    """A `DepthCamera` that renders the newest `Snapshot` that a `CameraFeed` has sent. It never blocks.

    Args:
        address: The loopback address and the UDP port to listen on.
        cell: The cell as it really is.
        object_folder: The folder of the object on the table.
    """

    def __init__(self, address: tuple[str, int], cell: Cell, object_folder: Path) -> None:
        self._renderer = SnapshotRenderer(cell, object_folder)
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._socket.bind(address)

    def read(self) -> DepthFrame | None:
        packets = [packet for packet, _ in waiting_packets(self._socket)]
        return self._renderer.render(Snapshot.model_validate_json(packets[-1])) if packets else None

    def close(self) -> None:
        self._socket.close()
