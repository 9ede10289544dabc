"""Videos of trials, one or several side by side. MuJoCo's renderer draws them over EGL, with no display or GPU.

A video ends `LAST_SECONDS` after the last pusher has come to rest. Several objects are filmed from as near as shows
them all, and a GIF of them is sped up to stay small.
"""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import av
import mujoco
import numpy as np
import trimesh
from matplotlib import font_manager
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw, ImageFont
from scipy.spatial.transform import Rotation

from phys2real.core.episode import Episode
from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.files import require_new_file
from phys2real.core.processes import STDERR, dropped
from phys2real.core.text import printable
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import to_base_frame
from phys2real.geometry.transforms import planar_transform
from phys2real.task.goals import Region
from phys2real.viewer import appearance
from phys2real.viewer.scene import MOST_UNCROWDED, Moment, ObjectState, Scenery, describe_move, moment_at

MOST_PANELS = 6
LAST_SECONDS = 1.0
"""A video goes on this long after everything has come to rest."""
GIF_SECONDS = 15.0
"""A GIF of several objects is sped up to play for at most this long, without its last still frames."""
_AT_REST = 0.002
"""A pusher that stays within this distance of its last position is at rest [m]."""
_FIELD_OF_VIEW = 36.0
"""The vertical field of view [°]. It is widened for a narrow picture."""
_FILLED = 0.86
"""Several objects and the arm fill this share of the picture's width or height."""
_ROOM_FOR_NAMES = 0.03
"""This much more of the table is shown in front of the objects [m]."""
_SHOULDER = (0.0, 0.0, 0.33)
"""A point of the arm that is kept in sight [m]."""


class VideoFormat(NamedTuple):
    """The size [px], frame rate [Hz] and playback speed of one kind of video file."""

    width: int
    height: int
    rate: int
    speed: float
    """Seconds of the trial in each second of the video."""


FORMATS = {".mp4": VideoFormat(1280, 720, 30, 1.0), ".gif": VideoFormat(640, 360, 10, 1.5)}


class Panel(NamedTuple):
    """One trial in a video."""

    title: str
    scenery: Scenery
    episode: Episode


class Viewpoint(NamedTuple):
    """The camera of a video."""

    eye: Array
    """(3,): its position in the base frame [m]."""
    axes: Array
    """(3, 3): the directions that are right, up and backward for it, as columns."""
    slope: float
    """The tangent of half its vertical field of view."""

    @classmethod
    def of(cls, panels: Sequence[Panel], aspect: float) -> "Viewpoint":
        """The camera for these trials, in pictures that are `aspect` times as wide as they are high.

        For single objects it stands at a fixed place. For several, it moves back until everything is in sight.
        """
        points = [point for panel in panels if panel.scenery.is_arrangement for point in _extent(panel)]
        eye = np.array(appearance.ARRANGEMENT_EYE if points else appearance.EYE)
        backward = trimesh.unitize(eye - appearance.LOOK_AT)
        right = trimesh.unitize(np.cross((0, 0, 1), backward))
        axes = np.column_stack([right, np.cross(backward, right), backward])
        slope = max(1.0, 1.25 / aspect) * math.tan(math.radians(_FIELD_OF_VIEW / 2))
        if points:
            seen = np.array([*points, _SHOULDER]) @ axes
            slopes = _FILLED * slope * np.array([aspect, 1.0])
            # The nearest place from which the two pairs of planes that bound the view enclose every point.
            high, low = ((sign * seen[:, :2] + seen[:, 2:] * slopes).max(axis=0) for sign in (1, -1))
            eye = axes @ (*(high - low) / 2, ((high + low) / (2 * slopes)).max())
        return cls(eye, axes, slope)

    def project(self, points: Array) -> Array:
        """How far right of and below the picture's middle (n, 2) these points (n, 3) appear, in half its height."""
        seen = (points - self.eye) @ self.axes
        return seen[:, :2] * (1, -1) / (-self.slope * seen[:, 2:])


def _extent(panel: Panel) -> Array:
    """Points (n, 3) on the table around all that the objects and their goals cover in a trial."""
    corners = [panel.episode.rod]
    for time in np.linspace(0, panel.episode.t[-1] - panel.episode.t[0], 40):
        states = moment_at(panel.scenery, panel.episode, time).objects
        for each, state in zip(panel.scenery.objects, states, strict=True):
            for place in (state.pose, state.goal):
                if isinstance(place, Region):
                    corners.append(np.array(place.corners))
                elif place is not None:
                    corners.append(to_base_frame(np.array(each.obj.footprint), place))
    points = np.pad(np.vstack(corners), ((0, 0), (0, 1)))
    return np.vstack([points, np.add(points, (_ROOM_FOR_NAMES, 0.0, 0.0))])


def require_video(path: Path) -> None:
    """Refuse now, before any trial is run, a video that could not be written."""
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"--video writes MP4 or GIF, and {path.name} is neither. End its name in .mp4 or .gif.")
    require_new_file(path, "--video")
    open_gl().free()


def moving_seconds(episode: Episode) -> float:
    """The time from the episode's start until the pusher last moved [s]."""
    is_away = np.linalg.norm(episode.rod - episode.rod[-1], axis=1) > _AT_REST
    last = min(int(np.flatnonzero(is_away).max(initial=-1)) + 1, len(episode.t) - 1)
    return float(episode.t[last] - episode.t[0])


def write_video(
    path: Path, panels: Sequence[Panel], note: str, show: Callable[[int, int], object] = lambda *done: None
) -> None:
    """Write a video, whole or not at all.

    Args:
        path: A new file, whose suffix is a key of `FORMATS`.
        panels: The trials to show side by side, up to `MOST_PANELS`.
        note: Text for the lower left corner, such as "Simulated".
        show: Called with the number of frames that are done, and their total.
    """
    form = FORMATS[path.suffix.lower()]
    seconds = max(moving_seconds(panel.episode) for panel in panels)
    last_seconds = LAST_SECONDS
    if path.suffix.lower() == ".gif" and any(panel.scenery.is_arrangement for panel in panels):
        form = form._replace(speed=max(form.speed, math.ceil(2 * seconds / GIF_SECONDS) / 2))
        last_seconds *= 2 * form.speed  # the result stays in sight before the GIF starts over
    times = np.arange(0, seconds + last_seconds, form.speed / form.rate)
    note += f", {form.speed:g} times as fast" * (form.speed != 1)

    def pictures() -> Iterator[Image.Image]:
        for done, picture in enumerate(_pictures(panels, times, form, note), start=1):
            yield picture
            show(done, len(times))

    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with closing(pictures()) as frames:  # type: ignore[type-var]
            (_write_gif if path.suffix.lower() == ".gif" else _write_mp4)(partial, frames, form)
        require_new_file(path, "--video")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _write_mp4(path: Path, pictures: Iterator[Image.Image], form: VideoFormat) -> None:
    with av.open(os.fspath(path.absolute()), "w", format="mp4", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", rate=form.rate, options={"preset": "veryfast", "crf": "20"})
        stream.width = form.width
        stream.height = form.height
        stream.pix_fmt = "yuv420p"
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode())


def _write_gif(path: Path, pictures: Iterator[Image.Image], form: VideoFormat) -> None:
    """All frames share one palette, without dithering, so that what stands still is stored once."""
    frames = list(pictures)
    sample = Image.fromarray(np.vstack([np.asarray(each) for each in frames[:: math.ceil(len(frames) / 4)]]))
    palette = sample.quantize(127, Image.Quantize.FASTOCTREE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(path, "GIF", save_all=True, append_images=rest, duration=1000 // form.rate, loop=0, optimize=True)


def _pictures(panels: Sequence[Panel], times: np.ndarray, form: VideoFormat, note: str) -> Iterator[Image.Image]:
    rows = 1 if len(panels) <= 3 else 2
    columns = math.ceil(len(panels) / rows)
    width = form.width // columns
    height = form.height // rows
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), max(11, min(height, width) // 28))
    longest = max(panel.episode.t[-1] - panel.episode.t[0] for panel in panels)
    with ExitStack() as stack:
        stack.callback(open_gl().free)
        viewpoint = Viewpoint.of(panels, width / height)
        sceneries = {id(panel.scenery): panel.scenery for panel in panels}
        renderers = {
            key: stack.enter_context(closing(Renderer(each, width, height, viewpoint)))
            for key, each in sceneries.items()
        }
        for time in times:
            whole = Image.new("RGB", (form.width, form.height))
            for index, (title, scenery, episode) in enumerate(panels):
                moment = moment_at(scenery, episode, time)
                picture = Image.fromarray(renderers[id(scenery)].render(moment))
                if scenery.is_arrangement:
                    _name_objects(picture, font, scenery, moment, viewpoint)
                _caption(picture, font, [printable(title), *_status_lines(scenery, moment)], at_top=True)
                whole.paste(picture, (index % columns * width, index // columns * height))
            _caption(whole, font, [f"{min(time, longest):.1f} s. {note}"], at_top=False)
            yield whole


def _status_lines(scenery: Scenery, moment: Moment) -> list[str]:
    if moment.pushed is None:
        return []
    state = moment.objects[moment.pushed]
    lines = [printable(describe_move(scenery, moment)) if scenery.is_arrangement else scenery.objects[0].error(state)]
    if state.belief is not None:
        lines.append(f"centre of mass ± {100 * max(state.belief.sigma):.1f} cm")
    return lines


def _name_objects(
    picture: Image.Image, font: ImageFont.FreeTypeFont, scenery: Scenery, moment: Moment, viewpoint: Viewpoint
) -> None:
    """Write each object's name in front of it, and frame the pushed one's. A crowd's names are listed at the right."""
    draw = ImageDraw.Draw(picture)
    is_crowd = len(scenery.objects) > MOST_UNCROWDED
    margin, half_height = font.size / 3, 0.65 * font.size

    def write(index: int, x: float, y: float, anchor: str) -> None:
        text = printable(scenery.objects[index].name)[:24] + " (not seen)" * (not moment.objects[index].is_seen)
        left, _, right, _ = draw.textbbox((round(x), round(y)), text, font, anchor=anchor)
        box = left - margin, round(y) - half_height, right + margin, round(y) + half_height
        fill = tuple(round(0.75 * part) for part in appearance.object_colour(scenery, index))
        draw.rounded_rectangle(box, margin, fill, "white" if index == moment.pushed else None, round(font.size / 10))
        draw.text((round(x), round(y)), text, "white", font, anchor=anchor)

    for index, (each, state) in enumerate(zip(scenery.objects, moment.objects, strict=True)):
        if state.pose is not None and is_crowd:
            write(index, picture.width - font.size, (1.2 + 1.45 * index) * font.size, "rm")
        if state.pose is not None and (index == moment.pushed or not is_crowd):
            points = to_base_frame(np.array([each.obj.centroid[:2], *each.obj.footprint]), state.pose)
            pixels = (viewpoint.project(np.pad(points, ((0, 0), (0, 1)))) * picture.height + picture.size) / 2
            write(index, pixels[0, 0], pixels[:, 1].max() + font.size, "mm")


def _caption(picture: Image.Image, font: ImageFont.FreeTypeFont, lines: list[str], at_top: bool) -> None:
    draw = ImageDraw.Draw(picture, "RGBA")
    text = "\n".join(" ".join(line.split())[:90] for line in lines)
    margin = font.size / 2
    _, _, width, _ = draw.multiline_textbbox((0, 0), text, font)
    height = 1.2 * font.size * len(lines)
    top = margin if at_top else picture.height - height - 2 * margin
    draw.rectangle((margin, top, width + 2 * margin, top + height + margin), fill=(20, 24, 30, 190))
    draw.multiline_text((1.5 * margin, top + margin / 2), text, "white", font, spacing=0.25 * font.size)


_AWAY = (0.0, 0.0, -50.0)
"""Bodies that are hidden are moved here [m]."""
_FLAT = 1
"""The group of the table and of the markings on it. They cast no shadows, which would only speckle them."""
_PALETTE_WIDTH = 512
_MOST_GEOMS = 2000


def open_gl() -> Any:
    """An OpenGL context that needs no display, made current."""
    try:
        with dropped(STDERR):
            os.environ["PYOPENGL_PLATFORM"] = "egl"
            from mujoco.egl import GLContext

            context = GLContext(1, 1)
            context.make_current()
    except Exception as error:  # PyOpenGL raises whatever it trips over
        raise Phys2RealError(
            f"A video needs OpenGL through EGL, which does not start ({type(error).__name__}). "
            "On Debian or Ubuntu: sudo apt-get install libegl1 libgl1 libgl1-mesa-dri"
        ) from None
    return context


def _rgba(colour: ArrayLike, opacity: float = 1.0) -> Array:
    return np.append(np.divide(colour, 255), opacity).astype(np.float32)


def _add_mesh(spec: Any, body: Any, mesh: trimesh.Trimesh, uv: Array | None = None, **geom: Any) -> None:
    """`uv` (faces, 2) gives each face one point of a texture."""
    name = f"mesh{len(spec.meshes)}"
    asset = spec.add_mesh(name=name, inertia=mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL)
    asset.uservert = mesh.vertices.ravel()
    asset.usernormal = mesh.vertex_normals.ravel()
    asset.userface = mesh.faces.ravel()
    if uv is not None:
        asset.usertexcoord = uv.ravel()
        asset.userfacetexcoord = np.arange(len(mesh.faces)).repeat(3)
    body.add_geom(type=mujoco.mjtGeom.mjGEOM_MESH, meshname=name, contype=0, conaffinity=0, **geom)


def _add_painted_mesh(spec: Any, body: Any, mesh: trimesh.Trimesh) -> None:
    """MuJoCo has no colours at vertices, so each face's colour becomes one texel of a texture."""
    assert isinstance(mesh.visual, trimesh.visual.ColorVisuals)
    colours, texels = np.unique(mesh.visual.face_colors[:, :3], axis=0, return_inverse=True)
    height = len(colours) // _PALETTE_WIDTH + 1
    palette = np.resize(colours, (height, _PALETTE_WIDTH, 3)).astype(np.uint8)
    name = f"paint{len(spec.textures)}"
    texture = spec.add_texture(name=name, type=mujoco.mjtTexture.mjTEXTURE_2D, width=_PALETTE_WIDTH, height=height)
    texture.data = palette.tobytes()
    spec.add_material(name=name, specular=0.1).textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = name
    rows, columns = np.divmod(texels.ravel(), _PALETTE_WIDTH)
    uv = np.column_stack([(columns + 0.5) / _PALETTE_WIDTH, (rows + 0.5) / height])
    _add_mesh(spec, body, mesh, uv, material=name)


def _add_markings(spec: Any, body: Any, markings: Sequence[appearance.Marking]) -> None:
    for mesh, colour, opacity in markings:
        _add_mesh(spec, body, mesh, rgba=_rgba(colour, opacity), group=_FLAT)


def _model(scenery: Scenery, width: int, height: int, viewpoint: Viewpoint) -> Any:
    """The scene as a MuJoCo model. Its mocap bodies are the 8 links, then each object, its goal and its waypoint."""
    spec = mujoco.MjSpec()
    visual = spec.visual
    visual.global_.offwidth = width
    visual.global_.offheight = height
    visual.quality.shadowsize = 2048 if scenery.is_arrangement else 1024
    visual.map.znear = 0.1  # markings lie a fraction of a millimetre apart
    visual.map.shadowclip = 1.2
    visual.quality.offsamples = 4
    visual.quality.numslices = 8
    visual.quality.numstacks = 2
    visual.headlight.ambient = (0.47, 0.47, 0.47)
    visual.headlight.diffuse = (0.28, 0.28, 0.28)
    spec.stat.extent = 0.9
    spec.stat.center = appearance.LOOK_AT
    world = spec.worldbody
    world.add_light(
        pos=(0.9, 0.5, 2.0),
        dir=(-0.25, -0.25, -1),
        type=mujoco.mjtLightType.mjLIGHT_DIRECTIONAL,
        diffuse=(0.36, 0.36, 0.36),
        specular=(0.1, 0.1, 0.1),
    )
    _add_mesh(spec, world, appearance.table_mesh(scenery), rgba=_rgba(appearance.TABLE), group=_FLAT)
    world.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, pos=(0, 0, -0.3), size=(30, 30, 30), rgba=_rgba(appearance.FLOOR))

    for obstacle in appearance.obstacle_meshes(scenery.obstacles):
        _add_mesh(spec, world, obstacle, rgba=_rgba(appearance.OBSTACLE))

    _add_markings(spec, world, appearance.region_markings(scenery, [each.goal for each in scenery.objects]))

    orientation = Rotation.from_matrix(viewpoint.axes).as_quat(scalar_first=True)
    world.add_camera(pos=viewpoint.eye, quat=orientation, fovy=2 * math.degrees(math.atan(viewpoint.slope)))

    links = [world.add_body(mocap=True) for _ in range(8)]
    for part in appearance.arm_parts(scenery):
        _add_mesh(spec, links[part.link], part.mesh, rgba=_rgba(part.colour))
    for index in range(len(scenery.objects)):
        body, goal, waypoint = (world.add_body(mocap=True) for _ in range(3))
        _add_painted_mesh(spec, body, appearance.object_mesh(scenery, index))
        _add_markings(spec, goal, appearance.goal_markings(scenery, index))
        _add_markings(spec, waypoint, appearance.waypoint_markings(scenery, index))
    return spec.compile()


class Renderer:
    """Renders one scene. `open_gl` must have been called in this thread.

    Args:
        scenery: The objects, the pusher, the table and the obstacles.
        width: The picture's width [px].
        height: Its height [px].
        viewpoint: The camera. By default, the one for a single object.
    """

    def __init__(self, scenery: Scenery, width: int, height: int, viewpoint: Viewpoint | None = None) -> None:
        self._scenery = scenery
        self._model = _model(scenery, width, height, viewpoint or Viewpoint.of([], width / height))
        self._data = mujoco.MjData(self._model)
        self._scene = mujoco.MjvScene(self._model, _MOST_GEOMS)
        self._scene.flags[mujoco.mjtRndFlag.mjRND_CULL_FACE] = False  # decimating has turned a few of the arm's faces
        self._camera = mujoco.MjvCamera()
        self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        self._camera.fixedcamid = 0
        self._context = mujoco.MjrContext(self._model, mujoco.mjtFontScale.mjFONTSCALE_100)
        self._viewport = mujoco.MjrRect(0, 0, width, height)

    def render(self, moment: Moment) -> NDArray[np.uint8]:
        """An RGB picture (height, width, 3) of the scene at this moment."""
        places = [place for state in moment.objects for place in (state.pose, state.goal, state.waypoint)]
        bodies = [planar_transform(tuple(place), 0.0) if isinstance(place, np.ndarray) else None for place in places]
        for index, pose in enumerate([*appearance.arm_poses(moment.tip, self._scenery.pusher), *bodies]):
            if pose is None or not np.isfinite(pose).all():
                self._data.mocap_pos[index] = _AWAY
            else:
                self._data.mocap_pos[index] = pose[:3, 3]
                self._data.mocap_quat[index] = Rotation.from_matrix(pose[:3, :3]).as_quat(scalar_first=True)
        mujoco.mj_kinematics(self._model, self._data)
        mujoco.mj_camlight(self._model, self._data)
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(self._model, self._data, mujoco.MjvOption(), None, self._camera, everything, self._scene)
        for geom in self._scene.geoms[: self._scene.ngeom]:
            if self._model.geom_group[geom.objid] == _FLAT:
                geom.category = mujoco.mjtCatBit.mjCAT_DECOR
        self._add_lines(appearance.path_segments(moment.path), appearance.PATH, 0.001)
        for each, state, body in zip(self._scenery.objects, moment.objects, bodies[::3], strict=True):
            if body is not None:
                self._add_marks(state, body, each.obj.height)

        picture = np.empty((self._viewport.height, self._viewport.width, 3), np.uint8)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        mujoco.mjr_render(self._viewport, self._scene, self._context)
        mujoco.mjr_readPixels(picture, None, self._viewport, self._context)
        return picture[::-1]

    def close(self) -> None:
        """Free the renderer's OpenGL resources."""
        self._context.free()

    def _add_marks(self, state: ObjectState, body: Array, height: float) -> None:
        """The belief and the true centre of mass, over an object that has this pose (4, 4) and height [m]."""
        if state.belief is not None:
            ring = appearance.belief_ring(state.belief, height) @ body[:3, :3].T + body[:3, 3]
            self._add_lines(ring, appearance.belief_colour(self._scenery), 0.0016)
        if state.true_com is not None:
            centre = body[:3] @ (*state.true_com, height, 1.0)
            self._add_geom(
                mujoco.mjtGeom.mjGEOM_CYLINDER, np.array([0.004, appearance.MARK_LIFT, 0.0]), centre, appearance.WEIGHT
            )

    def _add_geom(self, kind: Any, size: Array, position: Array, colour: appearance.Colour) -> Any:
        geom = self._scene.geoms[self._scene.ngeom]
        self._scene.ngeom += 1
        mujoco.mjv_initGeom(geom, kind, size, position, np.eye(3).ravel(), _rgba(colour))
        geom.category = mujoco.mjtCatBit.mjCAT_DECOR  # which casts no shadow
        return geom

    def _add_lines(self, segments: Array, colour: appearance.Colour, radius: float) -> None:
        for start, end in segments:
            if np.abs(end - start).max() > 1e-5:
                geom = self._add_geom(mujoco.mjtGeom.mjGEOM_CYLINDER, np.zeros(3), start, colour)
                mujoco.mjv_connector(geom, mujoco.mjtGeom.mjGEOM_CYLINDER, radius, start, end)
