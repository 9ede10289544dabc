"""Every drawing from above, with Matplotlib.

`TopView` describes the table in the robot's base frame [m], and is drawn on axes, as pixels or as SVG. The reports, the
diagnosis and Gymnasium's `render` all use it, so a goal or a pusher looks the same everywhere. Pixels and SVG show the
robot below the picture, with its x axis pointing up and its y axis to the left.

`object_from_above` draws one object in its own frame [cm], for pictures that mark points on it.
"""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol
from xml.etree import ElementTree

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.backends.backend_svg import RendererSVG
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from matplotlib.transforms import Affine2D
from numpy.typing import ArrayLike, NDArray

from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import to_base_frame

if TYPE_CHECKING:
    import trimesh

OBJECT_COLOUR = "#e9d8c0"
PUSHER_COLOUR = "#d55e00"
GOAL_COLOUR = "#009e73"
BELIEF_COLOUR = "#0072b2"
OBJECT_COLOURS = tuple(
    to_hex(colormaps["tab20"](index)) for index in (0, 4, 8, 12, 16, 18, 10, 6, 1, 5, 9, 13, 17, 19, 11, 7)
)
"""The colours of several objects, in their order. None is the pusher's orange, or an obstacle's grey."""
_STYLES: dict[str, dict[str, Any]] = {
    "workspace": {"fc": "#f4f5f6", "ec": "#cccccc"},
    "table": {"ec": "#8b5a2b", "lw": 2.0},
    "obstacle": {"fc": "#6b7280cc"},
    "start": {"ec": "#777777", "ls": (0, (2, 2))},
    "goal": {"fc": f"{GOAL_COLOUR}26", "ec": GOAL_COLOUR},
    "object": {"fc": f"{OBJECT_COLOUR}cc", "ec": "#555555"},
    "pusher-path": {"ec": f"{PUSHER_COLOUR}99"},
    "lifted-path": {"ec": f"{PUSHER_COLOUR}99", "ls": (0, (1, 3))},
    "object-path": {"ec": BELIEF_COLOUR},
    "com": {"fc": "black"},
    "belief": {"ec": BELIEF_COLOUR, "lw": 1.4},
    "pusher": {"fc": PUSHER_COLOUR},
    **{f"object{index}": {"fc": f"{colour}cc", "ec": "#333333"} for index, colour in enumerate(OBJECT_COLOURS)},
    **{
        f"goal{index}": {"fc": f"{colour}1a", "ec": colour, "ls": (0, (4, 2))}
        for index, colour in enumerate(OBJECT_COLOURS)
    },
}
"""Matplotlib's properties for each kind of shape."""
_MARGIN = 0.03
"""The space around the shapes in a picture [m]."""
_SVG_WIDTH = 560
"""The width of an SVG picture [pt]."""
_BODY_COLOUR = np.array([0.91, 0.85, 0.75])
_LIGHT_DIRECTION = np.array([-0.4, 0.5, 0.77]) / np.linalg.norm([-0.4, 0.5, 0.77])


class DrawnObject(NamedTuple):
    """One of several objects in a top view. It and its goal get the next of the `OBJECT_COLOURS`."""

    footprint: ArrayLike
    """(n, 2): its outline, in its own frame."""
    pose: ArrayLike
    goal: ArrayLike = ()
    """(n, 2): the polygon in the base frame that it should end in, which is its footprint there, or a region."""


@dataclass(frozen=True)
class TopViewMotion:
    """How a top view moves: its values in each of n frames, which are evenly spaced in time."""

    seconds: float
    """The duration of one loop of the animation."""
    poses: Array
    """(n, 3): the object's pose; or (n, m, 3), those of the view's `objects`."""
    pusher: Array
    """(n, 2): the pusher's position."""
    beliefs: Array | None = None
    """(n, 2): the estimated centre of mass, in the object's frame."""
    is_lifted: np.ndarray | None = None
    """(n,): whether the pusher is lifted. It is then drawn faint."""


@dataclass(frozen=True)
class TopView:
    """What a picture from above shows. Any part that is None or empty is left out."""

    footprint: ArrayLike = ()
    """(n, 2): the object's outline, in its own frame."""
    pose: ArrayLike | None = None
    start: ArrayLike | None = None
    """The pose at which the object began, which is drawn dotted."""
    goals: Sequence[ArrayLike] = ()
    com: ArrayLike | None = None
    """(2,): the true centre of mass, in the object's frame."""
    belief: ArrayLike | None = None
    """(2,): the estimated centre of mass, in the object's frame."""
    pusher: ArrayLike | None = None
    """(2,): the pusher's position."""
    pusher_radius: float = 0.0
    pusher_paths: Sequence[ArrayLike] = ()
    object_paths: Sequence[ArrayLike] = ()
    """Like `pusher_paths`, lines of points (n, 2)."""
    workspace: ArrayLike = ()
    table: ArrayLike = ()
    obstacles: Sequence[ArrayLike] = ()
    """Like `workspace` and `table`, polygons (n, 2)."""
    objects: Sequence[DrawnObject] = ()
    """Several objects, in place of `footprint`, `pose` and `goals`."""
    lifted_paths: Sequence[ArrayLike] = ()
    """Lines (n, 2) along which the pusher travelled above the objects. They are drawn dotted."""

    def draw(self, axes: Axes, scale: float = 1.0, labelled: Sequence[str] = ()) -> None:
        """Draw on Matplotlib axes, with x to the right and y up.

        Args:
            axes: The axes to draw on.
            scale: The axes' units to a metre, such as 100 for centimetres.
            labelled: The kinds of shape that get an entry in a legend, such as "goal" or "pusher-path".
        """
        for kind, path in self._shapes():
            label = kind.replace("-", "'s ") if kind in labelled else None
            scaled = path.transformed(Affine2D().scale(scale))
            if kind.endswith("-path"):  # a legend would show a patch as a box
                axes.plot(*np.transpose(scaled.vertices), color=_STYLES[kind]["ec"], lw=1.0, label=label)
            else:
                axes.add_patch(_patch(kind, scaled, label=label))
        axes.autoscale_view()

    def to_pixels(self, width: int, height: int) -> NDArray[np.uint8]:
        """An RGB image (height, width, 3) of the workspace. Its scale does not depend on where anything else is."""
        renderer = RendererAgg(width, height, dpi=width / 6)
        background = Path.unit_rectangle().transformed(Affine2D().scale(width, height))
        PathPatch(background, fc="white", lw=0, antialiased=False).draw(renderer)
        to_picture = _fit(_bounds([self.workspace]), width, height)
        for kind, path in self._shapes():
            _patch(kind, path, transform=to_picture).draw(renderer)
        return np.array(renderer.buffer_rgba())[..., :3].copy()

    def to_svg(self, description: str, motion: TopViewMotion | None = None) -> str:
        """An <svg> element for an HTML page, which shows the workspace and everything that has left it.

        Args:
            description: What the picture shows, for screen readers.
            motion: Animates the picture without a script. Its first frame must be this view's pose, pusher and belief.
        """
        shapes = list(self._shapes())
        shown = [path.vertices for kind, path in shapes if kind not in ("table", "obstacle")]
        if motion is not None:
            shown += [to_base_frame(np.asarray(outline), poses[:, None]) for _, outline, poses in _moving(self, motion)]
        bounds = _bounds(shown)
        depth, width = bounds[1] - bounds[0]
        height = _SVG_WIDTH * depth / width
        to_picture = _fit(bounds, _SVG_WIDTH, height)

        text = io.StringIO()
        renderer = RendererSVG(_SVG_WIDTH, height, text, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        for kind, path in shapes:
            _patch(kind, path, transform=to_picture, gid=kind).draw(renderer)
        renderer.finalize()
        svg = _as_inline_element(text.getvalue(), description)
        if motion is not None:
            _animate(svg, motion, self, to_picture + Affine2D().scale(1, -1).translate(0, height))
        return ElementTree.tostring(svg, encoding="unicode")

    def _shapes(self) -> Iterator[tuple[str, Path]]:
        """The kind and the path of each shape in the base frame, from the lowest layer to the highest."""

        def outline_at(pose: ArrayLike | None) -> ArrayLike:
            return () if pose is None else to_base_frame(np.asarray(self.footprint), np.asarray(pose))

        polygons = [("workspace", self.workspace), ("table", self.table)]
        polygons += [("obstacle", polygon) for polygon in self.obstacles]
        polygons += [("start", outline_at(self.start)), *(("goal", outline_at(goal)) for goal in self.goals)]
        polygons += [("object", outline_at(self.pose))]
        polygons += [(f"goal{index}", each.goal) for index, each in enumerate(self.objects)]
        polygons += [
            (f"object{index}", to_base_frame(np.asarray(each.footprint), np.asarray(each.pose)))
            for index, each in enumerate(self.objects)
        ]
        for kind, polygon in polygons:
            if len(corners := np.reshape(polygon, (-1, 2))):
                yield kind, Path(np.vstack([corners, corners[:1]]), closed=True)
        paths = {"pusher-path": self.pusher_paths, "lifted-path": self.lifted_paths, "object-path": self.object_paths}
        for kind, lines in paths.items():
            yield from ((kind, Path(np.reshape(line, (-1, 2)))) for line in lines if np.size(line))
        for kind, point, radius in (("com", self.com, 0.005), ("belief", self.belief, 0.009)):
            if point is not None and self.pose is not None:
                yield kind, Path.circle(tuple(to_base_frame(np.asarray(point), np.asarray(self.pose))), radius)
        if self.pusher is not None:
            yield "pusher", Path.circle(tuple(np.asarray(self.pusher)), max(self.pusher_radius, 0.002))


def _patch(kind: str, path: Path, **properties: Any) -> PathPatch:
    path.should_simplify = False
    style = {"fc": "none", "ec": "none", "lw": 1.0, "joinstyle": "round", "snap": False} | _STYLES[kind]
    return PathPatch(path, **style, **properties)


def _bounds(point_sets: Sequence[ArrayLike]) -> Array:
    """The lower and the upper corner (2, 2) of a box around all finite points, with a margin."""
    points = np.vstack([np.reshape(each, (-1, 2)) for each in point_sets])
    points = points[np.isfinite(points).all(axis=1)]
    return np.array([points.min(axis=0) - _MARGIN, points.max(axis=0) + _MARGIN])


def _fit(bounds: Array, width: float, height: float) -> Affine2D:
    """The transform from the base frame to a picture with its origin at the lower left, centred on the bounds."""
    scale = min(np.divide((height, width), bounds[1] - bounds[0]))
    return Affine2D().translate(*-bounds.mean(axis=0)).rotate_deg(90).scale(scale).translate(width / 2, height / 2)


def _as_inline_element(document: str, description: str) -> ElementTree.Element:
    """Matplotlib's SVG document as an element that a page can hold many of. Each shape is a group with a class."""
    source = ElementTree.fromstring(document)
    svg = ElementTree.Element("svg", {"viewBox": source.attrib["viewBox"], "role": "img", "aria-label": description})
    for group in source.iterfind("{*}g"):
        shape = ElementTree.SubElement(svg, "g", {"class": group.attrib["id"]})
        for path in group:
            commands = re.sub(r"(\.\d\d)\d+", r"\1", " ".join(path.get("d", "").split()))  # 0.01 pt is fine enough
            ElementTree.SubElement(shape, "path", path.attrib, d=commands)
    svg.set("stroke-linejoin", "round")
    return svg


def _moving(view: TopView, motion: TopViewMotion) -> list[tuple[str, ArrayLike, Array]]:
    """The kind of shape, the outline and the poses (n, 3) of each object in an animation."""
    several = [(f"object{index}", each.footprint, motion.poses[:, index]) for index, each in enumerate(view.objects)]
    return several or [("object", view.footprint, motion.poses)]


def _animate(svg: ElementTree.Element, motion: TopViewMotion, view: TopView, to_svg: Any) -> None:
    """Move the shapes from their first frame with SVG's own animation elements, which Matplotlib cannot write."""
    timing = {"dur": f"{motion.seconds:.2f}s", "repeatCount": "indefinite"}

    def add(kind: str, operation: str, values: Array) -> None:
        frames = ";".join(",".join(f"{number:.1f}" for number in row) for row in values)
        for group in svg.iterfind(f"g[@class='{kind}']"):
            attributes = {"attributeName": "transform", "type": operation, "values": frames, "additive": "sum"} | timing
            ElementTree.SubElement(group, "animateTransform", attributes)

    def move(kind: str, points: Array) -> None:
        on_page = to_svg.transform(points)
        add(kind, "translate", on_page - on_page[0])

    move("pusher", motion.pusher)
    for kind, _, poses in _moving(view, motion):
        move(kind, poses[:, :2])
        yaws = np.degrees(np.unwrap(poses[:, 2]))
        pivots = np.tile(to_svg.transform(poses[0, :2]), (len(yaws), 1))
        add(kind, "rotate", np.column_stack([yaws[0] - yaws, pivots]))  # SVG's angles are clockwise
    if motion.is_lifted is not None:
        opacities = ";".join("0.35" if is_lifted else "1" for is_lifted in motion.is_lifted)
        for group in svg.iterfind("g[@class='pusher']"):
            ElementTree.SubElement(group, "animate", {"attributeName": "opacity", "values": opacities} | timing)
    if view.com is not None:
        move("com", to_base_frame(np.asarray(view.com), motion.poses))
    if motion.beliefs is not None:
        move("belief", to_base_frame(motion.beliefs, motion.poses))


class DrawableObject(Protocol):
    """The polygons (n, 2) of an object that `object_from_above` reads, in its frame [m]. A `PushObject` has them."""

    @property
    def outline(self) -> ArrayLike: ...
    @property
    def footprint(self) -> ArrayLike: ...
    @property
    def support(self) -> ArrayLike: ...


def centimetres(metres: ArrayLike) -> Array:
    return 100 * np.asarray(metres)


def object_from_above(
    obj: DrawableObject, mesh: "trimesh.Trimesh | None", inches: tuple[float, float]
) -> tuple[Figure, Axes]:
    """A figure of the whole object, on labelled axes in centimetres of its own frame.

    Args:
        obj: The object.
        mesh: If given, it is drawn shaded, which shows the object's holes and which side is up.
        inches: The figure's width and height.
    """
    figure = Figure(figsize=inches, layout="compressed")
    axes = figure.subplots()
    footprint = centimetres(obj.footprint)
    label = "outline" if np.array_equal(obj.footprint, obj.outline) else "footprint"
    fill = tuple(_BODY_COLOUR) if mesh is None else "none"
    axes.fill(*footprint.T, fc=fill, ec="#333", lw=1.2, zorder=1.5, label=label)
    if mesh is not None:
        axes.add_collection(_shaded_faces(mesh))

    corners = np.vstack([footprint, centimetres(obj.support)])
    middle = (corners.min(axis=0) + corners.max(axis=0)) / 2
    size = np.ptp(corners, axis=0)
    reach = 0.56 * np.maximum(size, 0.45 * size.max())  # room beside a thin object keeps the axis labels apart
    left, bottom = middle - reach
    right, top = middle + reach
    axes.set(aspect="equal", xlabel="x [cm]", ylabel="y [cm]", xlim=(left, right), ylim=(bottom, top))
    axes.grid(color="#00000022", lw=0.6)
    axes.axhline(0, color="#00000077", lw=0.8)
    axes.axvline(0, color="#00000077", lw=0.8)
    return figure, axes


def _shaded_faces(mesh: "trimesh.Trimesh") -> PolyCollection:
    """The faces that point up, lowest first, so that higher ones are painted over them."""
    upward = np.flatnonzero(mesh.face_normals[:, 2] > 0)
    upward = upward[np.argsort(mesh.triangles_center[upward, 2])]
    brightness = 0.55 + 0.55 * (mesh.face_normals[upward] @ _LIGHT_DIRECTION).clip(0, 0.99)
    triangles = centimetres(mesh.triangles[upward, :, :2])
    return PolyCollection(list(triangles), facecolors=_BODY_COLOUR * brightness[:, None], antialiased=False)
