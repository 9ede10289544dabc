"""The objects that a run trains on: users' object folders, or random shapes for a policy that pushes any outline.

The random shapes are prisms of seven families, which include convex, thin, hooked and notched outlines. They are the
domain randomisation over geometry.
"""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from numpy.random import Generator
from shapely import affinity

from phys2real.core.errors import InputError
from phys2real.geometry.poses import polar, to_object_frame
from phys2real.objects.contact_outline import as_met_by
from phys2real.objects.model import OBJECT_FILE, PushObject, find_object, flat_object, load_object
from phys2real.objects.outline import coarse_hull, principal_frame, width_across
from phys2real.objects.pusher import Pusher

SIZES = (0.04, 0.36)
"""The default range of a shape's diameter [m]."""
MAX_SHAPE_CORNERS = 32
THINNEST = 0.006
"""No limb of a shape is thinner than this [m]."""
COM_SHARES = (0.35, 0.95)
"""Each shape's centre-of-mass region is its convex hull, scaled about the centroid by a factor from this range."""
DENSITY = 700.0
"""The density of a shape, which is that of wood [kg/m³]."""
_LIGHTEST = 0.03


def _ellipse(width: float, length: float) -> shapely.Polygon:
    return affinity.scale(shapely.Point(0, 0).buffer(0.5, quad_segs=8), width, length)


def _slab(rng: Generator, width: float, length: float) -> shapely.Polygon:
    """An ellipse, or a rectangle whose corners may be rounded."""
    if rng.random() < 0.3:
        return _ellipse(width, length)
    radius = rng.choice([0.0, rng.uniform(0.0, 0.49)]) * min(width, length)
    core = shapely.box(radius - width / 2, radius - length / 2, width / 2 - radius, length / 2 - radius)
    return core.buffer(radius, quad_segs=3)


def _plain(rng: Generator) -> shapely.Polygon:
    return _slab(rng, float(rng.choice([1.0, rng.uniform(0.04, 1.0)], p=[0.12, 0.88])), 1.0)


def _convex(rng: Generator) -> shapely.Polygon:
    corners = polar(rng.uniform(0.3, 0.5), rng.uniform(0, math.tau, rng.integers(3, 12)))
    return shapely.MultiPoint(corners * (rng.uniform(0.2, 1.0), 1.0)).convex_hull


def _joined(rng: Generator) -> shapely.Polygon:
    """A body with up to three limbs."""
    shape = _slab(rng, rng.uniform(0.1, 0.7), rng.uniform(0.4, 1.0))
    is_square = rng.random() < 0.6
    for _ in range(rng.integers(1, 4)):
        length = rng.uniform(0.2, 0.9)
        limb = affinity.translate(_slab(rng, rng.uniform(0.06, 0.35), length), 0, rng.uniform(0, 0.45) * length)
        angle = 90 * rng.integers(4) if is_square else rng.uniform(0, 360)
        joint = shape.exterior.interpolate(rng.random(), normalized=True)
        shape = _largest(shape.union(affinity.translate(affinity.rotate(limb, angle, (0, 0)), joint.x, joint.y)))
    return shape


def _handled(rng: Generator) -> shapely.Polygon:
    """A head on a handle, from a mallet to a disc with a stub."""
    head_length = rng.uniform(0.08, 0.9)
    head = _slab(rng, float(rng.choice([head_length, rng.uniform(0.2, 0.6)])), head_length)
    handle = _slab(rng, rng.uniform(0.05, 0.2), 1.0 - head_length / 2)
    return head.union(affinity.translate(handle, 0, 0.5 - head_length / 4))


def _stroke(rng: Generator) -> shapely.Polygon:
    """A bent line, such as a hook or a zigzag."""
    bends = rng.integers(2, 6)
    turns = rng.choice([-1, 1], bends) * rng.choice([np.full(bends, math.pi / 2), rng.uniform(0.3, 2.8, bends)])
    path = np.vstack([(0, 0), polar(rng.uniform(0.25, 1.0, bends), turns.cumsum()).cumsum(axis=0)])
    return shapely.LineString(path).buffer(rng.uniform(0.03, 0.16), cap_style="flat", join_style="bevel")


def _arc(rng: Generator) -> shapely.Polygon:
    """Part of a ring, up to one that is nearly closed, and perhaps with a straight tail."""
    path = polar(0.5, np.linspace(0, rng.uniform(1.5, 5.7), 12)) * (rng.uniform(0.6, 1.4), 1.0)
    if rng.random() < 0.4:
        path = np.vstack([path[0] + polar(rng.uniform(0.2, 1.0), np.array(rng.uniform(-math.pi, 0))), path])
    return shapely.LineString(path).buffer(rng.uniform(0.04, 0.18), cap_style="flat", join_style="bevel")


def _notched(rng: Generator) -> shapely.Polygon:
    """A slab with slots and wedges cut into it."""
    shape = _slab(rng, rng.uniform(0.5, 1.0), 1.0)
    for _ in range(rng.integers(1, 4)):
        mouth = rng.uniform(0.06, 0.3)
        floor = rng.choice([mouth, 0.001])
        depth = rng.uniform(-0.25, 0.25)
        cut = shapely.Polygon([(-floor, depth), (floor, depth), (mouth, 0.6), (-mouth, 0.6)])
        cut = affinity.rotate(affinity.translate(cut, rng.uniform(-0.25, 0.25)), 90 * rng.integers(4), (0, 0))
        shape = shape.difference(cut)
    return shape


_KINDS: dict[Callable[[Generator], shapely.Polygon], float] = {
    _plain: 0.2,
    _convex: 0.08,
    _joined: 0.2,
    _handled: 0.14,
    _stroke: 0.15,
    _arc: 0.1,
    _notched: 0.13,
}
"""For each family, the function that draws a shape of about unit size, and the family's probability."""


def _largest(shape: shapely.Geometry) -> shapely.Polygon:
    """The largest piece of a shape, with holes filled. It is empty if the shape has no area."""
    pieces = [shapely.Polygon(part.exterior) for part in shapely.get_parts(shape) if part.area > 0]
    return max(pieces, key=lambda piece: piece.area, default=shapely.Polygon())


def _outline(rng: Generator, across: float) -> shapely.Polygon:
    while True:
        kind = list(_KINDS)[rng.choice(len(_KINDS), p=list(_KINDS.values()))]
        shape = _largest(kind(rng))
        if shape.is_empty:
            continue
        scale = across / width_across(shape.exterior.coords)
        shape = affinity.scale(shape, scale, scale)
        core = shape.buffer(-THINNEST / 2, join_style="mitre")
        shape = _largest(core.buffer(THINNEST / 2, join_style="mitre").intersection(shape))
        tolerance = across / 1000
        while shapely.get_num_coordinates(simple := shape.simplify(tolerance)) > MAX_SHAPE_CORNERS + 1:
            tolerance *= 1.4
        if not simple.is_empty and simple.is_valid and width_across(simple.exterior.coords) > 0.95 * across:
            return simple


def generate_shape(seed: int, index: int, sizes: tuple[float, float] = SIZES) -> PushObject:
    """Generate one random prism, with its origin at its centroid and y along its long axis.

    Args:
        seed: The seed of a series of shapes.
        index: The shape's place in that series. The same arguments always give the same shape.
        sizes: The least and the greatest diameter [m].
    """
    rng = np.random.default_rng([seed, index])
    corners = _outline(rng, rng.uniform(*sizes)).exterior.coords[:-1]
    outline = to_object_frame(corners, principal_frame(corners))
    hull = coarse_hull(outline.tolist())
    height = float(np.clip(0.4 * np.ptp(outline[:, 0]), 0.012, 0.04))
    mass = max(DENSITY * shapely.Polygon(outline).area * height, _LIGHTEST)
    return flat_object(f"shape-{index}", outline.tolist(), height, mass, (hull * rng.uniform(*COM_SHARES)).tolist())


def generate_shapes(count: int, seed: int, sizes: tuple[float, float] = SIZES) -> list[PushObject]:
    """Generate the first shapes of a series.

    Args:
        count: The number of shapes.
        seed: The seed of the series.
        sizes: The least and the greatest diameter [m].
    """
    return [generate_shape(seed, index, sizes) for index in range(count)]


ANY = "any"
"""The name that stands for generated shapes, wherever an object can be named."""
MOST_SHAPES = 2048
"""The most objects that one run trains on. If there are more environments, they share the objects."""


class GeneratedShapes(NamedTuple):
    """A series of random shapes, as a source of objects."""

    seed: int
    sizes: tuple[float, float] = SIZES
    """The least and the greatest diameter [m]."""


type ObjectSource = Path | Sequence[Path] | GeneratedShapes


def find_objects(names: str | Path | Sequence[str | Path]) -> list[Path]:
    """The folders of the objects to train on, without repeats. There are none for `any`, unless that is a folder."""
    listed = [names] if isinstance(names, str | os.PathLike) else list(names)
    if not 1 <= len(listed) <= MOST_SHAPES:
        raise InputError(f"Give an OBJECT, or up to {MOST_SHAPES:,}; or `{ANY}`, for generated shapes.")
    if ANY in map(str, listed) and not Path(ANY, OBJECT_FILE).is_file():
        if len(listed) > 1:
            raise InputError(f"`{ANY}` stands for generated shapes, and goes alone. To build on it, add --from {ANY}.")
        return []
    return list({folder.resolve(): folder for folder in map(find_object, listed)}.values())


def load_objects(source: ObjectSource, num_envs: int, pusher: Pusher) -> list[PushObject]:
    """Load or generate the objects of a batch of environments, which take them in turn.

    Args:
        source: Their folders, or a series of generated shapes.
        num_envs: The number of environments.
        pusher: Each object gets the outline that this pusher meets.
    """
    if isinstance(source, GeneratedShapes):
        return generate_shapes(min(num_envs, MOST_SHAPES), source.seed, source.sizes)
    folders = [source] if isinstance(source, Path) else source
    return [as_met_by(load_object(folder), folder, pusher) for folder in folders]
