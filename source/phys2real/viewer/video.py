"""Videos of trials, one or several side by side. MuJoCo's renderer draws them over EGL, with no display or GPU.

A video ends `LAST_SECONDS` after the last pusher has come to rest.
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
from phys2real.geometry.transforms import planar_transform
from phys2real.viewer import appearance
from phys2real.viewer.scene import Moment, Scenery, moment_at

MOST_PANELS = 6
LAST_SECONDS = 1.0
"""A video goes on this long after everything has come to rest."""
_AT_REST = 0.002
"""A pusher that stays within this distance of its last position is at rest [m]."""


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
    seconds = max(moving_seconds(panel.episode) for panel in panels) + LAST_SECONDS
    times = np.arange(0, seconds, form.speed / form.rate)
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
    with ExitStack() as stack:
        stack.callback(open_gl().free)
        sceneries = {id(panel.scenery): panel.scenery for panel in panels}
        renderers = {
            key: stack.enter_context(closing(Renderer(each, width, height))) for key, each in sceneries.items()
        }
        for time in times:
            whole = Image.new("RGB", (form.width, form.height))
            for index, panel in enumerate(panels):
                moment = moment_at(panel.episode, time)
                picture = Image.fromarray(renderers[id(panel.scenery)].render(moment))
                _caption(picture, font, [printable(panel.title), *_status_lines(moment)], at_top=True)
                whole.paste(picture, (index % columns * width, index // columns * height))
            _caption(whole, font, [f"{time:.1f} s. {note}"], at_top=False)
            yield whole


def _status_lines(moment: Moment) -> list[str]:
    if moment.belief is None:
        return [moment.error]
    sigma_x, sigma_y = moment.belief.sigma
    return [moment.error, f"centre of mass ± {100 * max(sigma_x, sigma_y):.1f} cm"]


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
_FIELD_OF_VIEW = 36.0
"""The vertical field of view [°]. It is widened for a narrow picture."""
_PALETTE_WIDTH = 512
_MOST_GEOMS = 1000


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
    texture = spec.add_texture(name="paint", type=mujoco.mjtTexture.mjTEXTURE_2D, width=_PALETTE_WIDTH, height=height)
    texture.data = palette.tobytes()
    spec.add_material(name="paint", specular=0.1).textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = "paint"
    rows, columns = np.divmod(texels.ravel(), _PALETTE_WIDTH)
    uv = np.column_stack([(columns + 0.5) / _PALETTE_WIDTH, (rows + 0.5) / height])
    _add_mesh(spec, body, mesh, uv, material="paint")


def _model(scenery: Scenery, width: int, height: int) -> Any:
    """The scene as a MuJoCo model, whose mocap bodies are the 8 links, the object and the goal."""
    spec = mujoco.MjSpec()
    visual = spec.visual
    visual.global_.offwidth = width
    visual.global_.offheight = height
    visual.quality.shadowsize = 1024
    visual.map.shadowclip = 1.2
    visual.quality.offsamples = 4
    visual.quality.numslices = 8
    visual.quality.numstacks = 2
    visual.headlight.ambient = (0.38, 0.38, 0.38)
    visual.headlight.diffuse = (0.28, 0.28, 0.28)
    spec.stat.extent = 0.9
    spec.stat.center = appearance.LOOK_AT
    world = spec.worldbody
    world.add_light(
        pos=(0.9, 0.5, 2.0),
        dir=(-0.25, -0.25, -1),
        type=mujoco.mjtLightType.mjLIGHT_DIRECTIONAL,
        diffuse=(0.45, 0.45, 0.45),
        specular=(0.1, 0.1, 0.1),
    )
    _add_mesh(spec, world, appearance.table_mesh(scenery), rgba=_rgba(appearance.TABLE))
    world.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, pos=(0, 0, -0.3), size=(30, 30, 30), rgba=_rgba(appearance.FLOOR))

    for obstacle in appearance.obstacle_meshes(scenery.obstacles):
        _add_mesh(spec, world, obstacle, rgba=_rgba(appearance.OBSTACLE))

    backward = trimesh.unitize(np.subtract(appearance.EYE, appearance.LOOK_AT))
    right = trimesh.unitize(np.cross((0, 0, 1), backward))
    widening = max(1.0, 1.25 * height / width)
    field = 2 * np.degrees(np.arctan(widening * np.tan(np.radians(_FIELD_OF_VIEW / 2))))
    axes = Rotation.from_matrix(np.column_stack([right, np.cross(backward, right), backward]))
    world.add_camera(pos=appearance.EYE, quat=axes.as_quat(scalar_first=True), fovy=field)

    *links, body, goal = (world.add_body(mocap=True) for _ in range(10))
    for part in appearance.arm_parts(scenery.pusher):
        _add_mesh(spec, links[part.link], part.mesh, rgba=_rgba(part.colour))
    mesh = appearance.object_mesh(scenery)
    _add_painted_mesh(spec, body, mesh)
    _add_mesh(spec, goal, appearance.ghost_mesh(scenery), rgba=_rgba(appearance.GOAL, appearance.GOAL_OPACITY))
    return spec.compile()


class Renderer:
    """Renders one scene. `open_gl` must have been called in this thread.

    Args:
        scenery: The object, the pusher, the table and the obstacles.
        width: The picture's width [px].
        height: Its height [px].
    """

    def __init__(self, scenery: Scenery, width: int, height: int) -> None:
        self._scenery = scenery
        self._model = _model(scenery, width, height)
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
        body, goal = (
            None if pose is None else planar_transform(tuple(pose), 0.0) for pose in (moment.pose, moment.goal)
        )
        for index, pose in enumerate([*appearance.arm_poses(moment.tip, self._scenery.pusher), body, goal]):
            if pose is None or not np.isfinite(pose).all():
                self._data.mocap_pos[index] = _AWAY
            else:
                self._data.mocap_pos[index] = pose[:3, 3]
                self._data.mocap_quat[index] = Rotation.from_matrix(pose[:3, :3]).as_quat(scalar_first=True)
        mujoco.mj_kinematics(self._model, self._data)
        mujoco.mj_camlight(self._model, self._data)
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(self._model, self._data, mujoco.MjvOption(), None, self._camera, everything, self._scene)
        self._scene.geoms[0].category = mujoco.mjtCatBit.mjCAT_DECOR  # or the table would speckle itself with shadow
        self._add_lines(appearance.path_segments(moment.path), appearance.PATH, 0.001)
        if body is not None:
            self._add_marks(moment, body)

        picture = np.empty((self._viewport.height, self._viewport.width, 3), np.uint8)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        mujoco.mjr_render(self._viewport, self._scene, self._context)
        mujoco.mjr_readPixels(picture, None, self._viewport, self._context)
        return picture[::-1]

    def close(self) -> None:
        """Free the renderer's OpenGL resources."""
        self._context.free()

    def _add_marks(self, moment: Moment, body: Array) -> None:
        """The belief and the true centre of mass, over an object at this pose (4, 4)."""
        height = self._scenery.obj.height
        if moment.belief is not None:
            self._add_lines(
                appearance.belief_ring(moment.belief, height) @ body[:3, :3].T + body[:3, 3], appearance.BELIEF, 0.0016
            )
        if moment.true_com is not None:
            centre = body[:3] @ (*moment.true_com, height, 1.0)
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
