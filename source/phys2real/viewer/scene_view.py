"""A scene in the browser's 3D view, drawn with viser, and the grid in which several scenes stand side by side."""

import math
from collections.abc import Sequence

import numpy as np
import viser
from matplotlib.colors import to_rgb
from scipy.spatial.transform import Rotation

from phys2real.core.belief import Belief
from phys2real.estimation.push_map import COLOURS, push_map
from phys2real.geometry.arrays import Array
from phys2real.task.surroundings import Layout
from phys2real.viewer import appearance
from phys2real.viewer.scene import Moment, Scenery

_NO_LINES = np.zeros((1, 2, 3))
_MAP_GAP = 0.007
_GAMMA = 2.2
"""The browser takes the colours of lines to be linear, if each point has its own."""
_PATH_STEP = 0.005
"""The path is sent again once its end has moved this far [m]."""
_GRID_EYE = np.array([0.4, 0.0, 1.35])
"""The camera's offset from the middle of a grid, for each metre of the grid's depth."""
_GRID_ASPECT = 1.2
"""A grid is wholly in sight in a scene that is at least this many times as wide as it is high."""


def _place(handle: viser.SceneNodeHandle, pose: Array) -> None:
    """Move a node to a pose (4, 4), or hide it if that is NaN."""
    handle.visible = bool(np.isfinite(pose).all())
    if handle.visible:
        handle.position = pose[:3, 3]
        handle.wxyz = Rotation.from_matrix(pose[:3, :3]).as_quat(scalar_first=True)


def put_at(handle: viser.SceneNodeHandle, pose: Sequence[float], height: float = 0.0) -> None:
    """Move a node to a planar pose.

    Args:
        handle: The node.
        pose: Its x, y [m] and yaw [rad], in its parent's frame.
        height: Its height above the table [m].
    """
    x, y, yaw = pose
    handle.position = (x, y, height)
    handle.wxyz = (math.cos(yaw / 2), 0.0, 0.0, math.sin(yaw / 2))


def pose_of(handle: viser.SceneNodeHandle) -> tuple[float, float, float]:
    """The (x, y, yaw) of a node that is turned about z alone."""
    w, _, _, z = handle.wxyz
    x, y, _ = handle.position.tolist()
    return x, y, math.remainder(2 * math.atan2(z, w), math.tau)


def _place_on_table(handle: viser.SceneNodeHandle, pose: Array | None) -> None:
    """Move a node to (x, y, yaw), or hide it."""
    handle.visible = pose is not None and bool(np.isfinite(pose).all())
    if pose is not None and handle.visible:
        put_at(handle, pose.tolist())


class SceneView:
    """The nodes of one scene: the table, the arm, the object, its goal, the obstacles and the marks on them.

    Args:
        server: The server whose 3D view holds the nodes.
        name: The path of the root node, such as "/scene".
        scenery: The object, the pusher, the table and the obstacles.
        origin: Where the robot's base stands in the 3D view [m].
        has_arm: If false, only the pusher is drawn, without the arm.
    """

    def __init__(
        self,
        server: viser.ViserServer,
        name: str,
        scenery: Scenery,
        origin: tuple[float, float] = (0, 0),
        has_arm: bool = True,
    ) -> None:
        self.scenery = scenery
        self.shows_push_map = True
        self._server = server
        self._has_arm = has_arm
        scene = server.scene
        self._root = scene.add_frame(name, show_axes=False, position=(*origin, 0.0))
        table = appearance.table_mesh(scenery)
        scene.add_mesh_simple(f"{name}/table", table.vertices, table.faces, color=appearance.TABLE)
        parts = appearance.arm_parts(scenery.pusher) if has_arm else appearance.pusher_parts(scenery.pusher)
        self._links = {part.link: scene.add_frame(f"{name}/link{part.link}", show_axes=False) for part in parts}
        for index, (link, mesh, colour) in enumerate(parts):
            scene.add_mesh_simple(f"{name}/link{link}/{index}", mesh.vertices, mesh.faces, color=colour, side="double")

        ghost = appearance.ghost_mesh(scenery)
        self._goal = scene.add_mesh_simple(
            f"{name}/goal",
            ghost.vertices,
            ghost.faces,
            color=appearance.GOAL,
            opacity=2 * appearance.GOAL_OPACITY,
            cast_shadow=False,
        )
        self._path = scene.add_line_segments(f"{name}/path", _NO_LINES, appearance.PATH, thickness=0.002)
        self._object = scene.add_frame(f"{name}/object", show_axes=False)
        scene.add_glb(f"{name}/object/mesh", appearance.as_glb(appearance.object_mesh(scenery)))
        self._weight = scene.add_icosphere(
            f"{name}/object/weight", 0.004, appearance.WEIGHT, subdivisions=2, cast_shadow=False, receive_shadow=False
        )
        self._ring = scene.add_line_segments(f"{name}/object/belief", _NO_LINES, appearance.BELIEF, thickness=0.002)
        self._map_name = f"{name}/object/map"
        # A line that starts with one colour for all its points stays white when it is later given one for each.
        self._map = scene.add_line_segments(self._map_name, _NO_LINES, np.zeros(_NO_LINES.shape))
        self._belief: Belief | None = None
        self._path_end = np.full(3, np.inf)
        self._route = scene.add_line_segments(f"{name}/route", _NO_LINES, appearance.ROUTE, thickness=0.003)
        self._shown_route: Array | None = None
        self._start = scene.add_line_segments(
            f"{name}/start",
            appearance.path_segments(np.array([*scenery.obj.footprint, scenery.obj.footprint[0]])),
            appearance.PATH,
            thickness=0.002,
            visible=False,
        )
        self._obstacles: list[viser.MeshHandle] = []
        self.show_obstacles(scenery.obstacles)

    def show_obstacles(self, obstacles: Layout) -> None:
        """Replace the obstacles that are shown."""
        for handle in self._obstacles:
            handle.remove()
        self._obstacles = [
            self._server.scene.add_mesh_simple(
                f"{self._root.name}/obstacle{index}", mesh.vertices, mesh.faces, color=appearance.OBSTACLE
            )
            for index, mesh in enumerate(appearance.obstacle_meshes(obstacles))
        ]

    def show(self, moment: Moment) -> None:
        """Move everything to where it is at this moment."""
        tip, pusher = moment.tip, self.scenery.pusher
        poses = appearance.arm_poses(tip, pusher) if self._has_arm else None
        with self._server.atomic():
            for link, handle in self._links.items():
                _place(handle, appearance.pusher_pose(tip, pusher) if poses is None else poses[link])
            _place_on_table(self._object, moment.pose)
            _place_on_table(self._goal, moment.goal)
            _place_on_table(self._start, moment.start)
            self._weight.visible = moment.true_com is not None
            if moment.true_com is not None:
                # It stands above the belief's ring, which would hide it once that is tight.
                self._weight.position = (
                    *moment.true_com.tolist(),
                    self.scenery.obj.height + 1.5 * appearance.MARK_LIFT,
                )
            self._show_belief(moment.belief)
            self._show_path(moment.path)
            self._show_route(moment.route)

    def remove(self) -> None:
        """Remove all the scene's nodes."""
        self._root.remove()

    def _show_belief(self, belief: Belief | None) -> None:
        if belief is not None and belief != self._belief:
            self._belief = belief
            obj = self.scenery.obj
            self._ring.points = appearance.belief_ring(belief, obj.height).astype(np.float32)
            segments, effects = push_map(obj, belief)
            tangents = np.diff(segments, axis=1) / np.linalg.norm(np.diff(segments, axis=1), axis=2, keepdims=True)
            beside = segments + _MAP_GAP * tangents[..., ::-1] * (1, -1)
            points = np.pad(beside, ((0, 0), (0, 0), (0, 1)), constant_values=2 * appearance.MARK_LIFT)
            colours = np.array([[to_rgb(COLOURS[effect])] * 2 for effect in effects]) ** _GAMMA
            self._map = self._server.scene.add_line_segments(self._map_name, points, colours, thickness=0.006)
        self._ring.visible = belief is not None
        self._map.visible = belief is not None and self.shows_push_map

    def _show_route(self, route: Array | None) -> None:
        self._route.visible = route is not None
        if route is not None and (self._shown_route is None or not np.array_equal(route, self._shown_route)):
            self._shown_route = route
            self._route.points = appearance.path_segments(route[:, :2]).astype(np.float32)

    def _show_path(self, path: Array) -> None:
        self._path.visible = len(path) > 1
        end = np.append(path[-1], len(path) * _PATH_STEP / 25) if len(path) else self._path_end
        if len(path) > 1 and np.abs(end - self._path_end).max() > _PATH_STEP:
            self._path_end = end
            self._path.points = appearance.path_segments(path).astype(np.float32)


def aim_cameras(server: viser.ViserServer, count: int = 1) -> None:
    """Aim the camera of every tab, also of those that open later, at one scene or at a grid of `count` scenes."""
    look_at = np.array(appearance.LOOK_AT)
    offset = appearance.EYE - look_at
    if count > 1:
        span = grid_origins(count).max(axis=0)
        look_at = np.array([*span / 2, 0.0]) + appearance.TABLE_CENTRE
        depth, width = span + appearance.TABLE_SIZE[:2]
        offset = _GRID_EYE * max(depth, width / _GRID_ASPECT)
    for camera in (server.initial_camera, *(client.camera for client in server.get_clients().values())):
        camera.position = look_at + offset
        camera.look_at = look_at
        camera.fov = math.radians(45)


def grid_origins(count: int) -> Array:
    """The position (count, 2) of the robot's base in each scene of a grid that is about square [m]."""
    across = math.ceil(math.sqrt(count))
    return np.add(appearance.TABLE_SIZE[:2], 0.05) * np.reshape(
        [divmod(index, across) for index in range(count)], (-1, 2)
    )
