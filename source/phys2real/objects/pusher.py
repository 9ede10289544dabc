"""The pusher: the tool on the arm's flange, which is an upright rod, a foot on a shank, or the closed Franka Hand.

A task or a cell names its pusher with a `Pusher`: a kind, a radius and a length. `Pusher.shape` expands that into a
`PusherShape`, a stack of convex parts with mass properties. The 3D engines, the viewer, the depth tracker, the
arm's driver, the stability check and the safety checks all read that shape. The planar engine and the policies see
only a disc of `Pusher.radius`.

To add a kind of pusher, write a function that returns its `PusherShape`, and list it in `SHAPES`. Task files and
cell files can then name it. The function is given only a radius and a length, so any other size is a constant.
A pusher that is widest at its tip can slide under an overhang, and `contact_outline` finds the outline that it meets.

Lengths are in metres. The tip frame is the flange's frame, moved along its z axis to the pusher's tip. While the arm
pushes, that axis points down, so a point at height h above the tip has z = -h.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import shapely
from pydantic import Field, field_validator, model_validator

from phys2real.core.files import Record
from phys2real.geometry.arrays import Array, Vector3

TIP_CLEARANCE = 0.003
"""Default height of the pusher's tip above the table [m]. It is low enough to push a spanner by its handle."""
LEAST_CLEARANCE = 0.001
"""The lowest tip height that a cell file may set [m]."""
OVERHEAD_MARGIN = 0.005
"""The wrist or the palm must clear an object by this much, to allow for the arm's errors in height and tilt [m]."""
WRIST_REACH = 0.14
"""How far the arm's wrist extends sideways beyond the pusher's surface [m]."""
LEAST_RADIUS = 0.0005
GREATEST_RADIUS = 0.1
LONGEST_ROD = 0.4
ROD_MASS = 0.1
"""Nominal mass of a rod [kg], for simulations that have no cell file."""
HAND_MOUNTING_YAW = -math.pi / 4
"""Rotation of the Franka Hand about the flange's z axis [rad]."""
HAND_GRASP_DEPTH = 0.1034
"""Distance from the flange to the middle of the finger pads, where Franka's Desk puts the end-effector frame [m]."""
_DARK_GREY = (45, 45, 50)


class Section(NamedTuple):
    """A horizontal cross-section of a pusher: a rectangle, or in a round part a circle whose diameter is both sizes."""

    height: float
    """Height above the tip [m]."""
    thickness: float
    """The smaller size [m]."""
    width: float
    """The larger size [m]. On the Hand, it is along the fingers' travel."""


@dataclass(frozen=True)
class PusherPart:
    """One convex part of a pusher: the convex hull of its cross-sections, which are listed from the bottom up."""

    name: str
    sections: tuple[Section, ...]
    is_round: bool = False
    yaw: float = 0.0
    """Rotation of the rectangular sections about the flange's z axis [rad]."""
    colour: tuple[int, int, int] = _DARK_GREY
    """RGB, from 0 to 255."""

    @property
    def bottom(self) -> float:
        """Height of the part's lower end above the tip [m]."""
        return self.sections[0].height

    @property
    def top(self) -> float:
        """Height of the part's upper end above the tip [m]."""
        return self.sections[-1].height

    @property
    def cylinder_radius(self) -> float | None:
        """The radius if the part is a cylinder, which physics engines collide exactly; None for any other shape."""
        widths = {section.width for section in self.sections}
        return widths.pop() / 2 if self.is_round and len(widths) == 1 else None

    def rings(self, sides: int = 32) -> Array:
        """The corners (sections, corners, 3) of each section, in the tip frame. A circle gets `sides` corners."""
        heights, thicknesses, widths = np.array(self.sections).T[..., None]
        if self.is_round:
            points = widths / 2 * np.exp(1j * math.tau * np.arange(sides) / sides)
        else:
            points = (thicknesses * (1, -1, -1, 1) + 1j * widths * (1, 1, -1, -1)) / 2 * np.exp(1j * self.yaw)
        return np.stack(np.broadcast_arrays(points.real, points.imag, -heights), axis=-1)

    def corners(self, sides: int = 32) -> Array:
        """Points (n, 3) in the tip frame whose convex hull is the part. A circle gets `sides` corners."""
        return self.rings(sides).reshape(-1, 3)

    def reach(self, height: float) -> float:
        """The greatest distance [m] from the pusher's axis to the part, between its bottom and `height`."""
        heights, thicknesses, widths = np.array(self.sections).T
        levels = np.minimum(heights, height)
        thickness, width = np.interp(levels, heights, thicknesses), np.interp(levels, heights, widths)
        return float((width if self.is_round else np.hypot(thickness, width)).max()) / 2

    def silhouette_area(self, bottom: float, top: float) -> float:
        """The area [m²] of the side view between two heights above the tip [m], averaged over all directions."""
        heights, thicknesses, widths = np.array(self.sections).T
        mean_widths = widths if self.is_round else 2 * (thicknesses + widths) / math.pi
        levels = np.clip(heights, bottom, top)
        return float(np.trapezoid(np.interp(levels, heights, mean_widths), levels))


@dataclass(frozen=True)
class PusherShape:
    """The solid shape and the mass properties of a pusher."""

    description: str
    """How messages name the pusher, such as "a rod of radius 10 mm"."""
    parts: tuple[PusherPart, ...]
    """The convex parts, from the tip up to the flange."""
    overhang_name: str
    """How messages name the wide body above the working end, which must pass over every object."""
    overhang_height: float
    """Height of that body's underside above the tip [m]."""
    overhang_reach: float
    """How far that body extends from the pusher's axis [m]."""
    mass: float
    """Nominal mass [kg]."""
    com: Vector3
    """Centre of mass, in the flange's frame [m]."""
    moments_of_inertia: Vector3
    """Moments about the centre of mass, along the flange's axes [kg m²]."""
    out_of_round: float = 0.0
    """The most by which a contact point differs from where the planar engine's disc would touch [m]."""
    wedging_height: float = math.inf
    """Above this height over the tip, the side widens upwards and can wedge on an object's top edge [m]."""
    is_fixed: bool = False
    """Whether the size and the mass are the manufacturer's. A file may then omit them, and may not change the length.
    `Pusher.radius` sets only the planar engine's disc."""
    has_standard_part: bool = False
    """Whether the kind alone names one real part, so that a cell file may leave out its size and its payload."""
    mounted_moments: Vector3 | None = None
    """The moments that an arm is told in place of `moments_of_inertia`, for a payload of the nominal mass [kg m²]."""

    @property
    def length(self) -> float:
        """Distance from the flange to the tip [m]."""
        return self.parts[-1].top

    @property
    def can_wedge(self) -> bool:
        """Whether the pusher can bear down on an object's top edge, with a force that has no natural limit."""
        return math.isfinite(self.wedging_height)

    @property
    def has_foot(self) -> bool:
        """Whether the lowest part is wider than the next, so that it can slide under an overhang of an object."""
        lowest, *others = self.working_parts
        return bool(others) and others[0].sections[0].width < lowest.sections[-1].width

    @property
    def working_parts(self) -> list[PusherPart]:
        """The parts below the overhang, which are the ones that may touch an object."""
        return [part for part in self.parts if part.bottom < self.overhang_height]

    def reach(self, height: float) -> float:
        """The greatest distance [m] from the axis to the pusher or the wrist, between the tip and `height` above it."""
        if height > self.overhang_height:
            return self.overhang_reach
        return max(part.reach(height) for part in self.working_parts if part.bottom <= max(height, 0.0))

    def payload_moments(self, mass: float) -> Vector3:
        """Rough moments of inertia [kg m²] along the flange's axes, of a payload of this shape and this mass [kg]."""
        x, y, z = (moment * mass / self.mass for moment in self.mounted_moments or self.moments_of_inertia)
        return x, y, z

    def lowest_point(self, robot_from_tip: Array) -> float:
        """The least z [m] of the pusher in the base frame, given the tip's pose (4, 4) in that frame."""
        return float(_in_base_frame(self.parts[0].rings()[0], robot_from_tip)[:, 2].min())

    def shadow(self, robot_from_tip: Array, top: float) -> shapely.Polygon:
        """The convex area, seen from above, of the part of the pusher that can meet the side of an object.

        Args:
            robot_from_tip: The tip's pose (4, 4) in the base frame. The pusher must point down, within 45°.
            top: The z of the object's top in the base frame [m].
        """
        points = []
        for index, part in enumerate(self.working_parts):
            for x, y, z in _in_base_frame(part.rings(), robot_from_tip).transpose(1, 2, 0):  # each upright edge
                if index == 0 or z[0] <= top:
                    cut = np.minimum(z, top)
                    points.append(np.column_stack([np.interp(cut, z, x), np.interp(cut, z, y)]))
        return shapely.Polygon(shapely.MultiPoint(np.concatenate(points)).convex_hull)


def _in_base_frame(points: Array, robot_from_tip: Array) -> Array:
    return points @ robot_from_tip[:3, :3].T + robot_from_tip[:3, 3]


def cylinder(name: str, radius: float, bottom: float, top: float) -> PusherPart:
    """An upright cylindrical part.

    Args:
        name: The part's name in a physics engine's model.
        radius: Its radius [m].
        bottom: Height of its lower end above the tip [m].
        top: Height of its upper end above the tip [m].
    """
    return PusherPart(name, tuple(Section(height, 2 * radius, 2 * radius) for height in (bottom, top)), is_round=True)


@lru_cache(maxsize=64)
def rod_shape(radius: float, length: float) -> PusherShape:
    """A solid cylinder of this radius and length [m]. Its end is flat, as a rounded one rides up on thin objects."""
    across = ROD_MASS * (3 * radius**2 + length**2) / 12
    slender = ROD_MASS * length**2 / 12
    return PusherShape(
        description=f"a rod of radius {1000 * radius:g} mm",
        parts=(cylinder("rod", radius, 0.0, length),),
        overhang_name="the arm's wrist",
        overhang_height=length,
        overhang_reach=radius + WRIST_REACH,
        mass=ROD_MASS,
        com=(0.0, 0.0, length / 2),
        moments_of_inertia=(across, across, ROD_MASS * radius**2 / 2),
        mounted_moments=(slender, slender, slender / 2),
    )


FOOT_THICKNESS = 0.017
"""The upper edge of the disc must be above the rounded heel of a mug, which it would lift, and below its handle [m]."""
SHANK_RADII = (0.007, 0.016)
"""The radius of a foot's shank at its lower and its upper end [m]. It is thickest where the bending moment is."""
MOUNT_RADIUS = 0.0315
MOUNT_THICKNESS = 0.008
"""The plate by which a foot is bolted to the arm has the flange's radius, and this thickness [m]."""
BOLT_HEAD_HEIGHT = 0.006
PLA_DENSITY = 1240.0
"""The density of a solid print [kg/m³]."""


@lru_cache(maxsize=64)
def foot_shape(radius: float, length: float) -> PusherShape:
    """A low disc of this radius on a thin, tapered shank, with this length in all [m]. It meets objects at the base."""
    under_bolts = length - MOUNT_THICKNESS - BOLT_HEAD_HEIGHT
    ends = zip((FOOT_THICKNESS, under_bolts), SHANK_RADII, strict=True)
    parts = (
        cylinder("foot", radius, 0.0, FOOT_THICKNESS),
        PusherPart("shank", tuple(Section(height, 2 * each, 2 * each) for height, each in ends), is_round=True),
        cylinder("mount", MOUNT_RADIUS, under_bolts, length),
    )
    # The mass properties are sums over thin slices. The steel bolts weigh about as much as the gaps between them would.
    heights, step = np.linspace(0.0, length, 600, endpoint=False, retstep=True)
    heights += step / 2
    radii = np.array([next(part for part in parts if part.top >= height).reach(height) for height in heights])
    masses = PLA_DENSITY * math.pi * radii**2 * step
    com_height = float(np.average(heights, weights=masses))
    across = float(masses @ (radii**2 / 4 + (heights - com_height) ** 2))
    return PusherShape(
        description=f"a foot of radius {1000 * radius:g} mm",
        parts=parts,
        overhang_name="the arm's wrist",
        overhang_height=under_bolts,
        overhang_reach=SHANK_RADII[1] + WRIST_REACH,
        mass=round(float(masses.sum()), 3),
        com=(0.0, 0.0, round(length - com_height, 3)),
        moments_of_inertia=(across, across, float(masses @ radii**2) / 2),
        has_standard_part=True,
    )


HAND_RADIUS = 0.023
"""Radius of the disc that stands for the Hand's fingers in the plane [m]. The disc has the perimeter of their widest
section, because a disc that is too small costs a policy more than one that is too large."""


def _hand_shape() -> PusherShape:
    """The sizes are measured on the meshes of franka_description. The mass properties are those that Desk enters."""
    tips = (Section(0.0, 0.018, 0.0288), Section(0.0171, 0.018, 0.0288))
    fingers = (
        tips[-1],
        Section(0.0199, 0.0184, 0.0336),
        Section(0.0348, 0.021, 0.0506),
        Section(0.0463, 0.021, 0.0506),
    )
    palm = (Section(0.0463, 0.024, 0.188), Section(0.0514, 0.036, 0.2), Section(0.1123, 0.064, 0.208))
    return PusherShape(
        description="the closed Hand",
        parts=(
            PusherPart("fingertips", tips, yaw=HAND_MOUNTING_YAW),
            PusherPart("fingers", fingers, yaw=HAND_MOUNTING_YAW),
            PusherPart("palm", palm, yaw=HAND_MOUNTING_YAW, colour=(235, 235, 235)),
        ),
        overhang_name="the Hand's palm",
        overhang_height=palm[0].height,
        overhang_reach=math.hypot(palm[-1].thickness, palm[-1].width) / 2,
        mass=0.73,
        com=(-0.01, 0.0, 0.03),
        moments_of_inertia=(0.001, 0.0025, 0.0017),
        out_of_round=HAND_RADIUS - tips[0].thickness / 2,
        # On the first 3 mm of the widening, the Hand rides up and off an edge before the force is large.
        wedging_height=fingers[1].height,
        is_fixed=True,
        has_standard_part=True,
    )


HAND_SHAPE = _hand_shape()
"""The Franka Hand with its stock fingers closed."""


class PusherFamily(NamedTuple):
    """One kind of pusher: how its shape is built, and its default size."""

    build: Callable[[float, float], PusherShape]
    """Takes the radius and the length [m]."""
    radius: float
    length: float
    least_radius: float = LEAST_RADIUS


SHAPES: dict[str, PusherFamily] = {
    "rod": PusherFamily(rod_shape, radius=0.01, length=0.12),
    "foot": PusherFamily(foot_shape, radius=0.03, length=0.3, least_radius=SHANK_RADII[1] + 0.002),
    "hand": PusherFamily(lambda radius, length: HAND_SHAPE, HAND_RADIUS, HAND_SHAPE.length),
}


class Pusher(Record):
    """The pusher of a task or a cell. A size that is left out gets the default of its kind."""

    kind: str = "rod"
    """A key of `SHAPES`."""
    radius: float = Field(SHAPES["rod"].radius, ge=LEAST_RADIUS, le=GREATEST_RADIUS)
    """Radius of the disc that stands for the pusher in the planar engine and for the policy [m]."""
    length: float = Field(SHAPES["rod"].length, ge=0.03, le=LONGEST_ROD)
    """Distance from the flange to the tip [m]. With a rod much longer than the default, the arm's elbow cannot fold
    enough to reach 0.28 m from the base."""

    @model_validator(mode="before")
    @classmethod
    def _with_the_size_of_its_kind(cls, content: Any) -> Any:
        if not isinstance(content, dict) or not isinstance(content.get("kind"), str):
            return content
        kind = content["kind"].lower()
        size = {"radius": SHAPES[kind].radius, "length": SHAPES[kind].length} if kind in SHAPES else {}
        return size | content | {"kind": kind}

    @field_validator("kind")
    @classmethod
    def _is_listed(cls, kind: str) -> str:
        if kind not in SHAPES:
            raise ValueError(f"give {' or '.join(map(repr, SHAPES))}")
        return kind

    @model_validator(mode="after")
    def _has_a_size_of_its_kind(self) -> "Pusher":
        if self.radius < (least := SHAPES[self.kind].least_radius):
            raise ValueError(
                f"a {self.kind} has a radius of at least {least:g} m; for the standard one, leave out radius and length"
            )
        shape = self.shape
        if shape.is_fixed and self.length != shape.length:
            raise ValueError(f"the length of {shape.description} is {shape.length:g} m; give that, or leave it out")
        return self

    @property
    def shape(self) -> PusherShape:
        return SHAPES[self.kind].build(self.radius, self.length)

    def reach(self, object_height: float) -> float:
        """How far from the pusher's axis the pusher, or the wrist above it, can touch an object of this height [m]."""
        return self.shape.reach(object_height)

    def tallest_object(self, clearance: float = TIP_CLEARANCE) -> float:
        """The greatest object height [m], in whole millimetres, that passes under the wrist or the palm."""
        return math.floor(1000 * (clearance + self.shape.overhang_height - OVERHEAD_MARGIN) + 1e-6) / 1000
