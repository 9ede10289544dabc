"""A scene in the browser's 3D view, drawn with viser, and the grid in which several scenes stand side by side."""

import math
from collections.abc import Sequence

import numpy as np
import shapely
import viser
from matplotlib.colors import to_rgb
from scipy.spatial.transform import Rotation

from phys2real.core.belief import Belief
from phys2real.core.text import printable
from phys2real.estimation.push_map import COLOURS, push_map
from phys2real.geometry.arrays import Array
from phys2real.task.goals import Region
from phys2real.task.surroundings import Layout
from phys2real.viewer import appearance
from phys2real.viewer.scene import MOST_UNCROWDED, Moment, ObjectState, Scenery

_NO_LINES = np.zeros((1, 2, 3))
_MAP_GAP = 0.007
_GAMMA = 2.2
"""The browser takes the colours of lines to be linear, if each point has its own."""
_OPACITY_GAIN = 2
"""The browser's table is so bright that what is translucent needs this many times the opacity of a video."""
_PATH_STEP = 0.005
"""The path is sent again once its end has moved this far [m]."""
_ARRANGEMENT_SHIFT = (-0.1, -0.05, 0.03)
"""The camera of several objects is moved by this, so that the demo's legend covers none of them [m]."""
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


def _add_markings(scene: viser.SceneApi, name: str, markings: Sequence[appearance.Marking]) -> viser.FrameHandle:
    """Add flat meshes under a new node, and return that."""
    frame = scene.add_frame(name, show_axes=False)
    for index, (mesh, colour, opacity) in enumerate(markings):
        scene.add_mesh_simple(
            f"{name}/{index}",
            mesh.vertices,
            mesh.faces,
            color=colour,
            opacity=None if opacity == 1 else _OPACITY_GAIN * opacity,
            cast_shadow=False,
        )
    return frame


class _ObjectView:
    """The nodes of one of a scene's objects: itself, its name, its goal, and the marks of its centre of mass."""

    def __init__(self, scene: viser.SceneApi, name: str, scenery: Scenery, index: int) -> None:
        self._scene = scene
        self._obj = obj = scenery.objects[index].obj
        self._title = printable(scenery.objects[index].name)
        self._goal = _add_markings(scene, f"{name}-goal", appearance.goal_markings(scenery, index))
        self._waypoint = _add_markings(scene, f"{name}-waypoint", appearance.waypoint_markings(scenery, index))
        self._body = scene.add_frame(name, show_axes=False)
        scene.add_glb(f"{name}/mesh", appearance.as_glb(appearance.object_mesh(scenery, index)))
        if scenery.is_arrangement:  # an object with colours of its own needs this to be matched with its goal
            colour = appearance.object_colour(scenery, index)
            _add_markings(scene, f"{name}/rim", [appearance.rim(shapely.Polygon(obj.footprint), colour, 0.002)])
        self._label = scene.add_label(
            f"{name}/label",
            self._title,
            position=appearance.label_point(obj),
            font_screen_scale=1.0 if len(scenery.objects) <= MOST_UNCROWDED else 0.7,
            anchor="bottom-center",
            visible=False,
        )
        self._weight = scene.add_icosphere(
            f"{name}/weight", 0.004, appearance.WEIGHT, subdivisions=2, cast_shadow=False, receive_shadow=False
        )
        self._ring = scene.add_line_segments(
            f"{name}/belief", _NO_LINES, appearance.belief_colour(scenery), thickness=0.002
        )
        self._map_name = f"{name}/map"
        # A line that starts with one colour for all its points stays white when it is later given one for each.
        self._map = scene.add_line_segments(self._map_name, _NO_LINES, np.zeros(_NO_LINES.shape))
        self._belief: Belief | None = None

    def show(self, state: ObjectState, is_pushed: bool, shows_push_map: bool) -> None:
        _place_on_table(self._body, state.pose)
        _place_on_table(self._goal, None if isinstance(state.goal, Region) else state.goal)
        _place_on_table(self._waypoint, state.waypoint)
        self._label.visible = bool(self._title) and state.pose is not None
        self._label.text = self._title + (" (not seen)" if not state.is_seen else " (pushed)" * is_pushed)
        self._weight.visible = state.true_com is not None
        if state.true_com is not None:
            # It stands above the belief's ring, which would hide it once that is tight.
            self._weight.position = (*state.true_com.tolist(), self._obj.height + 1.5 * appearance.MARK_LIFT)
        if state.belief is not None and state.belief != self._belief:
            self._draw_belief(state.belief)
        self._ring.visible = state.belief is not None
        self._map.visible = state.belief is not None and is_pushed and shows_push_map

    def _draw_belief(self, belief: Belief) -> None:
        self._belief = belief
        self._ring.points = appearance.belief_ring(belief, self._obj.height).astype(np.float32)
        segments, effects = push_map(self._obj, belief)
        tangents = np.diff(segments, axis=1) / np.linalg.norm(np.diff(segments, axis=1), axis=2, keepdims=True)
        beside = segments + _MAP_GAP * tangents[..., ::-1] * (1, -1)
        points = np.pad(beside, ((0, 0), (0, 0), (0, 1)), constant_values=2 * appearance.MARK_LIFT)
        colours = np.array([[to_rgb(COLOURS[effect])] * 2 for effect in effects]) ** _GAMMA
        self._map = self._scene.add_line_segments(self._map_name, points, colours, thickness=0.006)


class SceneView:
    """The nodes of one scene: the table, the arm, the objects, their goals, the obstacles and the marks on them.

    Args:
        server: The server whose 3D view holds the nodes.
        name: The path of the root node, such as "/scene".
        scenery: The objects, the pusher, the table and the obstacles.
        origin: Where the robot's base stands in the 3D view [m].
    """

    def __init__(
        self, server: viser.ViserServer, name: str, scenery: Scenery, origin: tuple[float, float] = (0, 0)
    ) -> None:
        self.scenery = scenery
        self.shows_push_map = True
        self._server = server
        scene = server.scene
        self._root = scene.add_frame(name, show_axes=False, position=(*origin, 0.0))
        table = appearance.table_mesh(scenery)
        scene.add_mesh_simple(f"{name}/table", table.vertices, table.faces, color=appearance.TABLE)
        parts = appearance.arm_parts(scenery)
        self._links = {part.link: scene.add_frame(f"{name}/link{part.link}", show_axes=False) for part in parts}
        for index, (link, mesh, colour) in enumerate(parts):
            scene.add_mesh_simple(f"{name}/link{link}/{index}", mesh.vertices, mesh.faces, color=colour, side="double")

        self._objects = [
            _ObjectView(scene, f"{name}/object{index}", scenery, index) for index in range(len(scenery.objects))
        ]
        self._regions = _add_markings(scene, f"{name}/regions", [])
        self._shown_regions: list[Region | None] = []
        self._path = scene.add_line_segments(f"{name}/path", _NO_LINES, appearance.PATH, thickness=0.002)
        self._path_end = np.full(4, np.inf)
        self._route = scene.add_line_segments(f"{name}/route", _NO_LINES, appearance.ROUTE, thickness=0.003)
        self._shown_route: Array | None = None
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
        poses = appearance.arm_poses(tip, pusher) if self.scenery.has_franka else None
        with self._server.atomic():
            for link, handle in self._links.items():
                _place(handle, appearance.pusher_pose(tip, pusher) if poses is None else poses[link])
            for index, (view, state) in enumerate(zip(self._objects, moment.objects, strict=True)):
                view.show(state, index == moment.pushed, self.shows_push_map)
            self._show_regions([each.goal if isinstance(each.goal, Region) else None for each in moment.objects])
            self._show_path(moment.path)
            self._show_route(moment.route)

    def remove(self) -> None:
        """Remove all the scene's nodes."""
        self._root.remove()

    def _show_regions(self, regions: list[Region | None]) -> None:
        if regions != self._shown_regions:
            self._shown_regions = regions
            self._regions.remove()
            markings = appearance.region_markings(self.scenery, regions)
            self._regions = _add_markings(self._server.scene, f"{self._root.name}/regions", markings)

    def _show_route(self, route: Array | None) -> None:
        self._route.visible = route is not None and len(route) > 1
        if (
            route is not None
            and len(route) > 1
            and (self._shown_route is None or not np.array_equal(route, self._shown_route))
        ):
            self._shown_route = route
            self._route.points = appearance.line_segments(route[:, :2], appearance.MARK_LIFT / 2).astype(np.float32)

    def _show_path(self, path: Array) -> None:
        self._path.visible = len(path) > 1
        end = np.append(path[-1], len(path) * _PATH_STEP / 25) if len(path) else self._path_end
        if len(path) > 1 and np.abs(end - self._path_end).max() > _PATH_STEP:
            self._path_end = end
            self._path.points = appearance.path_segments(path).astype(np.float32)


def aim_cameras(server: viser.ViserServer, count: int = 1, is_arrangement: bool = False) -> None:
    """Aim the camera of every tab, also of those that open later.

    Args:
        server: The server of the tabs.
        count: The number of scenes in the grid.
        is_arrangement: Whether a single scene has several objects.
    """
    look_at = np.array(appearance.LOOK_AT)
    offset = (appearance.ARRANGEMENT_EYE if is_arrangement else appearance.EYE) - look_at
    if is_arrangement:
        look_at += _ARRANGEMENT_SHIFT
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
