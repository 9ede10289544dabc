"""The simulated depth camera's images: ray casting at the cell's meshes, followed by a stereo sensor's noise model.

The camera has a RealSense D435's fields of view. Its depth has noise that grows with the range squared, a fixed bias
that varies over the image, holes and flying pixels at edges, and stereo shadows. The light and the table's wood change
with the seed.

`SimulatedCamera` runs the renderer in the tracker's process, on the states that the simulator sends.
"""

import itertools
import math
import socket
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import mujoco
import numpy as np
import shapely
import trimesh
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.raycasting import RayCaster
from phys2real.geometry.transforms import planar_transform, transform
from phys2real.geometry.vision import image_rays
from phys2real.hardware.cell import Cell
from phys2real.hardware.simulated_cell.arm import FLANGE, make_simulated_arm
from phys2real.hardware.simulated_cell.faults import PROP_CORNERS, USUAL_TABLE, Flaws
from phys2real.hardware.simulated_cell.sensors import Snapshot
from phys2real.hardware.simulated_cell.setups import ROBOT_FROM_CAMERA
from phys2real.objects.prism import extrude
from phys2real.objects.pusher import Pusher
from phys2real.perception.depth.surface import require_mesh
from phys2real.perception.frames import DepthFrame
from phys2real.perception.observations import TablePlane
from phys2real.perception.trackers.interface import waiting_packets
from phys2real.sim.mjcf import FLOOR_DEPTH

SHAPE = (480, 640)
INTRINSICS = (385.0, 385.0, 319.5, 239.5)
"""The intrinsics of a D435's depth at this resolution [px]. Its field of view is 79° by 64°."""
COLOUR_WINDOW = (slice(89, 391), slice(119, 521))
"""The rows and columns that its colour lens covers, which spans 55° by 43°. Aligned colour is black elsewhere."""
BASELINE = 0.05
"""The distance between the two imagers [m]. A point that only one of them sees has no depth."""
NOISE = 0.003
"""The standard deviation of the depth's noise at 1 m [m]. It grows with the square of the depth."""
WARP = 0.0007
"""The standard deviation of the fixed depth bias at 1 m [m]. It grows with the square of the depth."""
EDGE_STEP = 0.01
"""A pixel beside a step in depth of this size at 1 m [m] is lost, or lands between the two surfaces."""
_SPARE = 96
"""The precomputed noise images are this many pixels larger than a frame, and each frame takes a random crop."""
_WAVES = 12
_AT_REST = 2e-5
"""A body is drawn again once an element of its pose has changed by this much, which is a fiftieth of a pixel."""
LOOK_ALIKE_POSE = (0.68, -0.27, 1.0)
"""Where a planted look-alike lies. It is only drawn, and nothing collides with it."""
OBJECT_COLOURS = ((0.75, 0.4, 0.2), (0.25, 0.45, 0.7), (0.35, 0.6, 0.3), (0.7, 0.65, 0.25))
"""The objects take these colours in turn."""
OBJECT_CONTRAST = 0.3
ARM_COLOUR = (0.9, 0.9, 0.9)
PUSHER_COLOUR = (0.3, 0.3, 0.3)
OBSTACLE_COLOUR = (0.4, 0.45, 0.55)


class RenderedBody:
    """A rigid body that the camera can see.

    Args:
        mesh: Its shape, in its own frame [m].
        colour: Its mean RGB, from 0 to 1.
        contrast: The amplitude of its blotchy texture, as a fraction of `colour`. 0 makes it plain.
        is_shiny: Whether most of its pixels get no depth.
    """

    def __init__(
        self, mesh: trimesh.Trimesh, colour: Sequence[float], contrast: float = 0.0, is_shiny: bool = False
    ) -> None:
        self.caster = RayCaster(mesh, threads=1)
        self.hull = self.caster.hull
        self.is_shiny = is_shiny
        self._colour = np.array(colour, np.float32)
        self._contrast = contrast
        random = np.random.default_rng(len(mesh.faces))
        self._waves = random.normal(0, math.tau / 0.03, (3, _WAVES)).astype(np.float32)
        self._phases = random.uniform(0, math.tau, _WAVES).astype(np.float32)

    def paint(self, points: Array) -> Array:
        """The colours (n, 3), from 0 to 1, at points (n, 3) of its own frame."""
        if not self._contrast:
            return self._colour[None]
        blotches = np.tanh(np.sin(points @ self._waves + self._phases).sum(axis=1))
        return self._colour * (1 + self._contrast * blotches[:, None])


class Placed(NamedTuple):
    """A body, and its pose (4, 4) in the base frame."""

    body: RenderedBody
    robot_from_body: Array


class ArmBodies:
    """The geoms of a simulated arm, and its pusher.

    Args:
        pusher: The pusher.
        mjcf: The arm, as a `SimulatedArm` gives it. The default is the FR3.
    """

    def __init__(self, pusher: Pusher, mjcf: str | None = None) -> None:
        if mjcf is None:
            from phys2real.hardware.simulated_cell.fr3 import fr3_mjcf

            mjcf = fr3_mjcf()
        self._model = model = mujoco.MjModel.from_xml_string(mjcf)
        self._data = mujoco.MjData(model)
        self._flange_from_tip = transform((0.0, 0.0, pusher.length))
        self._links = [RenderedBody(_mesh_of(model, model.geom(index)), ARM_COLOUR) for index in range(model.ngeom)]
        self._parts = [
            RenderedBody(trimesh.convex.convex_hull(part.corners()), PUSHER_COLOUR) for part in pusher.shape.parts
        ]

    def at(self, joints: Array) -> list[Placed]:
        """Each geom and each part of the pusher at its pose, for these positions of the first joints."""
        data = self._data
        data.qpos[: len(joints)] = joints
        mujoco.mj_kinematics(self._model, data)
        flange = data.body(FLANGE)
        poses = np.tile(np.eye(4), (len(self._links) + 1, 1, 1))
        poses[:, :3, :3] = np.vstack([data.geom_xmat, flange.xmat]).reshape(-1, 3, 3)
        poses[:, :3, 3] = np.vstack([data.geom_xpos, flange.xpos])
        tip = poses[-1] @ self._flange_from_tip
        return [*map(Placed, self._links, poses), *(Placed(part, tip) for part in self._parts)]


def _mesh_of(model: Any, geom: Any) -> trimesh.Trimesh:
    """The shape of one of MuJoCo's geoms, in its own frame."""
    kinds = mujoco.mjtGeom
    radius, half_length, _ = geom.size
    match geom.type[0]:
        case kinds.mjGEOM_MESH:
            mesh = model.mesh(geom.dataid[0])
            vertices = model.mesh_vert[mesh.vertadr[0] :][: mesh.vertnum[0]]
            return trimesh.Trimesh(vertices, model.mesh_face[mesh.faceadr[0] :][: mesh.facenum[0]])
        case kinds.mjGEOM_CYLINDER:
            return trimesh.creation.cylinder(radius, 2 * half_length)
        case kinds.mjGEOM_CAPSULE:
            return trimesh.creation.capsule(2 * half_length, radius)
        case kinds.mjGEOM_SPHERE:
            return trimesh.creation.icosphere(2, radius)
    return trimesh.creation.box(2 * geom.size)


class _Patch(NamedTuple):
    """The n pixels that a body fills at one pose, if nothing is in front of it."""

    robot_from_body: Array
    pixels: NDArray[np.intp]
    """(n,): their places in the flattened image."""
    depth: Array
    colour: NDArray[np.uint8]


class StereoSensor:
    """The noise model. What does not vary from frame to frame is worked out again only where the scene has changed.

    Args:
        warp: The fixed bias of each pixel's depth, at 1 m [m].
    """

    def __init__(self, warp: Array) -> None:
        self._warp = warp
        self._depth = np.zeros(SHAPE, np.float32)
        self._mean = np.zeros(SHAPE, np.float32)
        self._deviation = np.zeros(SHAPE, np.float32)
        """The mean and the standard deviation of each pixel's measurement [mm]."""
        self._least_chance = np.zeros(SHAPE, np.float32)

    def measure(self, depth: Array, is_shiny: NDArray[np.bool_], noise: Array, chance: Array) -> NDArray[np.float32]:
        """The measured depths [m], in whole millimetres, with 0 where there is none.

        Args:
            depth: The true depths [m].
            is_shiny: Which pixels show a reflective surface.
            noise: An image of unit variance, for the depth's error.
            chance: Another. A pixel that is hard to measure is lost where this is low.
        """
        left, top, width, height = cv2.boundingRect((depth != self._depth).view(np.uint8))
        if width:
            nearest = min(depth.min(), self._depth.min() or math.inf)
            shadow = math.ceil(INTRINSICS[0] * BASELINE / nearest) + 1
            rows, columns = range(top - 1, top + height + 1), range(left - shadow, left + width + 1)
            self._update(depth, is_shiny, rows, columns, shadow)
            self._depth = depth
        measured = np.rint(self._mean + self._deviation * noise)
        measured *= chance >= self._least_chance
        return np.divide(measured, 1000, out=measured)

    def _update(self, depth: Array, is_shiny: NDArray[np.bool_], rows: range, columns: range, shadow: int) -> None:
        """Renew these pixels. Each depends on its neighbours, and on the `shadow` pixels to its right."""
        top, left = max(rows.start - 1, 0), max(columns.start - 1, 0)
        around = np.s_[top : rows.stop + 1, left : columns.stop + shadow]
        depth = depth[around]
        squared = depth * depth
        is_edge = cv2.morphologyEx(depth, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > 2 * EDGE_STEP * squared
        mean = np.where(is_edge, cv2.blur(depth, (3, 3)), depth) + squared * self._warp[around]

        other_column = np.arange(depth.shape[1], dtype=np.float32) - np.float32(INTRINSICS[0] * BASELINE) / depth
        is_shadowed = other_column > np.minimum.accumulate(other_column[:, ::-1], axis=1)[:, ::-1]
        least_chance = np.full(depth.shape, -np.inf, np.float32)
        least_chance[is_edge] = 1.0
        least_chance[is_shiny[around]] = 1.3
        least_chance[is_shadowed | (depth > 4.0)] = np.inf

        inner = np.s_[max(rows.start, 0) - top : rows.stop - top, max(columns.start, 0) - left : columns.stop - left]
        self._mean[around][inner] = 1000 * mean[inner]
        self._deviation[around][inner] = 1000 * NOISE * squared[inner]
        self._least_chance[around][inner] = least_chance[inner]


class DepthRenderer:
    """Renders the frames of one fixed camera.

    Args:
        robot_from_camera: The camera's pose (4, 4) in the base frame.
        table: The table's plane.
        seed: Seeds the light, the table's texture and the noise.
        corners: The table's polygon in the base frame [m]. Beyond it, the camera sees the floor.
    """

    def __init__(
        self, robot_from_camera: Array, table: TablePlane, seed: int, corners: Sequence[Point] = USUAL_TABLE
    ) -> None:
        self._robot_from_camera = robot_from_camera
        self._random = random = np.random.default_rng(seed)
        self._light = trimesh.unitize([*random.uniform(-1, 1, 2), 1.0])
        self._brightness = 255 * random.uniform(0.5, 1.0) * random.uniform(0.85, 1.0, 3).astype(np.float32)
        self._noise = self._sheet(blur=1.2)
        self._sensor = StereoSensor(WARP * self._part(self._sheet(blur=20.0)))
        self._grain = random.normal(0, 2, (*self._noise.shape, 3)).round().astype(np.int8)
        self._table_depth, self._table_colour = self._draw_table(table, shapely.Polygon(corners))
        self._patches: dict[RenderedBody, _Patch] = {}

    def render(self, bodies: Sequence[Placed], time: float) -> DepthFrame:
        """The frame that shows these bodies on the table, stamped with `time` [s]."""
        depth = self._table_depth.copy()
        colour = self._table_colour.copy()
        is_shiny = np.zeros(SHAPE, bool)
        patches = [(placed.body, self._patch(placed)) for placed in bodies]
        self._patches = dict(patches)
        for body, patch in patches:
            front = np.flatnonzero(patch.depth < depth.take(patch.pixels))
            pixels = patch.pixels[front]
            depth.put(pixels, patch.depth[front])
            is_shiny.put(pixels, body.is_shiny)
            colour.view("V3").put(pixels, patch.colour.view("V3").take(front))
        grainy = np.zeros_like(colour)
        grainy[COLOUR_WINDOW] = cv2.add(colour[COLOUR_WINDOW], self._part(self._grain)[COLOUR_WINDOW], dtype=cv2.CV_8U)
        chance = self._part(self._noise)
        return DepthFrame(
            self._sensor.measure(depth, is_shiny, self._part(self._noise), chance), INTRINSICS, time, grainy
        )

    def _sheet(self, blur: float) -> Array:
        """Gaussian noise of unit variance, correlated over `blur` pixels."""
        white = self._random.standard_normal(np.add(SHAPE, _SPARE), np.float32)
        blurred = cv2.GaussianBlur(white, (0, 0), blur)
        return blurred / blurred.std()

    def _part(self, sheet: np.ndarray) -> np.ndarray:
        row, column = self._random.integers(_SPARE, size=2)
        return sheet[row : row + SHAPE[0], column : column + SHAPE[1]]

    def _draw_table(self, table: TablePlane, top: shapely.Polygon) -> tuple[Array, NDArray[np.uint8]]:
        camera = self._robot_from_camera[:3, 3]
        directions = image_rays(INTRINSICS, SHAPE) @ self._robot_from_camera[:3, :3].T
        descent = (directions[..., :2] @ table.slope - directions[..., 2]).clip(min=1e-3)
        height = camera[2] - table.height_at(camera)
        points = camera[:2] + directions[..., :2] * (height / descent)[..., None]
        is_table = shapely.contains_xy(top, points[..., 0], points[..., 1])
        depth = np.where(is_table, height, height + FLOOR_DEPTH) / descent

        random = self._random
        grain = np.sin(points @ random.normal(0, 60, 2) + 2 * self._part(self._sheet(blur=15.0)))
        paint = random.uniform(0.3, 0.8) * random.uniform(0.7, 1.0, 3) * (1 + random.uniform(0, 0.3) * grain[..., None])
        colour = np.where(is_table[..., None], paint, 0.15) * self._brightness
        return depth.astype(np.float32), colour.clip(0, 255).astype(np.uint8)

    def _patch(self, placed: Placed) -> _Patch:
        """The body's pixels. Those of the last frame serve while it is at rest."""
        body, robot_from_body = placed
        last = self._patches.get(body)
        if last is not None and np.abs(last.robot_from_body - robot_from_body).max() < _AT_REST:
            return last
        body_from_camera = (np.linalg.inv(robot_from_body) @ self._robot_from_camera).astype(np.float32)
        rows, columns, directions, hits = body.caster.render(INTRINSICS, SHAPE, body_from_camera)
        lit = hits.normal @ (self._light @ robot_from_body[:3, :3]).astype(np.float32)
        paint = body.paint(body_from_camera[:3, 3] + directions * hits.distance[:, None])
        shaded = paint * (0.4 + 0.6 * lit.clip(min=0))[:, None] * self._brightness
        colour = shaded.clip(0, 255).astype(np.uint8)
        return _Patch(robot_from_body.copy(), rows * SHAPE[1] + columns, hits.distance, colour)


def true_camera_pose(flaws: Flaws) -> Array:
    """The camera's true pose (4, 4) in the base frame."""
    shift = transform((flaws.camera_x, flaws.camera_y, flaws.camera_z))
    return shift @ ROBOT_FROM_CAMERA @ transform((0.0, 0.0, 0.0), Rotation.from_euler("x", flaws.camera_pitch))


class SnapshotRenderer:
    """Renders `Snapshot`s of a cell, whose objects have their meshes in the folders that `on_table` names."""

    def __init__(self, cell: Cell, on_table: Mapping[str, Path]) -> None:
        self._table_height = cell.table_height
        self._table_top = cell.table or USUAL_TABLE
        self._arm = ArmBodies(cell.pusher, make_simulated_arm(cell).mjcf)
        self._meshes = {name: require_mesh(folder) for name, folder in on_table.items()}
        self._hand = RenderedBody(trimesh.creation.icosphere(2).apply_scale((0.16, 0.16, 0.025)), (0.9, 0.7, 0.6))
        self._props = {
            name: RenderedBody(trimesh.convex.convex_hull(each), OBSTACLE_COLOUR) for name, each in PROP_CORNERS.items()
        }
        table_frame = transform((0, 0, cell.table_height))
        self._obstacles = [
            Placed(RenderedBody(extrude(shapely.Polygon(each.polygon), each.top), OBSTACLE_COLOUR), table_frame)
            for each in cell.obstacles
        ]
        self._setting: tuple[int, Flaws] | None = None
        self._last: DepthFrame | None = None

    def render(self, snapshot: Snapshot) -> DepthFrame:
        """The frame that the camera delivers."""
        flaws = snapshot.flaws
        if self._last is not None and (flaws.frozen or snapshot.fault.kind in ("frozen", "stutter")):
            return replace(self._last, time=snapshot.time)
        if self._setting != (snapshot.seed, flaws):
            self._setting = snapshot.seed, flaws
            table = flaws.table(self._table_height)
            self._renderer = DepthRenderer(true_camera_pose(flaws), table, snapshot.seed, self._table_top)
            self._objects = {
                name: RenderedBody(mesh, colour, OBJECT_CONTRAST * (not flaws.plain), flaws.shiny)
                for (name, mesh), colour in zip(self._meshes.items(), itertools.cycle(OBJECT_COLOURS))
            }
        poses = {name: np.array(pose) for name, pose in snapshot.objects.items()}
        bodies = self._arm.at(np.array(snapshot.joints))
        if flaws.copies:
            bodies += [Placed(self._objects[name], pose) for name, pose in poses.items()]
        if flaws.copies > 1:
            first, *_ = self._objects.values()
            bodies.append(Placed(first, planar_transform(LOOK_ALIKE_POSE, self._table_height)))
        bodies += self._obstacles
        bodies += [Placed(self._props[name], transform(place)) for name, place in snapshot.props.items()]
        fault, name = snapshot.fault
        if fault == "untracked" and name in poses:
            over = poses[name][:3, 3] + (0.06, 0.0, self._meshes[name].bounds[1, 2] + 0.04)
            bodies.append(Placed(self._hand, transform(over)))
        frame = self._renderer.render(bodies, snapshot.time)
        scale = 0.0 if fault == "nan" else flaws.depth_scale
        self._last = frame if scale == 1 else replace(frame, depth=frame.depth * scale)
        return self._last


class SimulatedCamera:
    """A `DepthCamera` that renders the newest `Snapshot` that a `CameraFeed` has sent. It never blocks.

    Args:
        address: The loopback address and the UDP port to listen on.
        cell: The cell as it really is.
        on_table: The folder of each object on the table, by name.
    """

    def __init__(self, address: tuple[str, int], cell: Cell, on_table: Mapping[str, Path]) -> None:
        self._renderer = SnapshotRenderer(cell, on_table)
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._socket.bind(address)

    def read(self) -> DepthFrame | None:
        packets = [packet for packet, _ in waiting_packets(self._socket)]
        return self._renderer.render(Snapshot.model_validate_json(packets[-1])) if packets else None

    def close(self) -> None:
        self._socket.close()
