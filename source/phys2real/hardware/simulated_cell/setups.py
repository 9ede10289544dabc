"""How the simulated cell is set up for a trial or a calibration touch, and the ground truth that it reports."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import shapely
from scipy.spatial.transform import Rotation

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array, Point, Vector3
from phys2real.geometry.poses import Pose, to_base_frame
from phys2real.geometry.transforms import UPRIGHT, transform
from phys2real.hardware.approach import spots_around
from phys2real.hardware.cell import Cell
from phys2real.hardware.simulated_cell.faults import Fault, Flaws
from phys2real.objects.model import PushObject
from phys2real.objects.pusher import WRIST_REACH, PusherShape
from phys2real.perception.calibration.file import Calibration, make_calibration
from phys2real.task.settings import Randomisation

ROBOT_FROM_TRACKER = transform((0.31, -0.42, 0.015), Rotation.from_euler("ZX", (115, 90), degrees=True))
"""The simulated tracker's pose (4, 4). Like the marker's, it is far from the identity and has y up, as Motive's do."""
ROBOT_FROM_CAMERA = transform((1.2, 0.12, 0.39), Rotation.from_euler("ZX", (100, -120), degrees=True))
"""The simulated depth camera's pose (4, 4). It faces the arm from across the table, and looks down by 30°."""
CAMERA_GAP = 0.12
"""With that camera, the pusher waits this far to the side of the object [m], where the arm hides none of it."""
START_GAP = 0.04
"""Before a trial, the pusher waits this far from the object [m]."""
START_HEIGHT = 0.03
"""Before a trial, the pusher's tip waits this far above the table [m]."""
MAX_OVERLAP = 0.002
"""Two objects that are to start in touch may overlap by this much [m]."""
_PARAMETER_FLAWS = {"table_friction", "rod_friction", "position_noise", "yaw_noise", "pose_latency"}


def object_from_marker(obj: PushObject) -> Array:
    """The simulated marker's pose (4, 4) on top of the object."""
    return transform((0.008, 0.03, obj.height), Rotation.from_euler("ZX", (-25, 90), degrees=True))


def true_calibration(cell: Cell, obj: PushObject | None) -> Calibration:
    """The calibration of the simulated cell, without any error."""
    if cell.has_depth_camera or obj is None:
        return make_calibration(cell, None, ROBOT_FROM_CAMERA, np.eye(4), simulated=True)
    return make_calibration(cell, obj, ROBOT_FROM_TRACKER, object_from_marker(obj), simulated=True)


class Placement(NamedTuple):
    """An object's pose, its centre of mass in its own frame [m], and its mass [kg]."""

    pose: Pose
    com: Point
    mass: float


class Interference(NamedTuple):
    """A person moves an object to `pose`, or takes it away if that is None, once the arm has moved for `after` [s]."""

    name: str
    pose: Pose | None
    after: float


class ForgetMishaps:
    """Asks the simulated cell to begin a new record of contacts, toppling and falling."""


@dataclass(frozen=True)
class TrialSetup:
    """Where an operator would put the objects and the pusher by hand, and the physical parameters.

    `pose`, `com` and `mass` are those of the cell's first object. So are the flaws that concern one object.
    """

    pose: Pose
    tip: Vector3
    com: Point
    mass: float
    table_friction: float = 0.5
    rod_friction: float = 0.5
    position_noise: float = 0.0005
    yaw_noise: float = 0.005
    pose_latency: float = 0.01
    seed: int = 0
    fault: Fault | None = None
    """The fault begins once the pusher has travelled 3 cm at its pushing height."""
    flaws: Flaws = field(default_factory=Flaws)
    is_paused: bool = False
    """Whether the arm sends no states, as an FR3 does while it is guided in Programming mode."""
    others: Mapping[str, Placement] = field(default_factory=dict)
    """The cell's other objects, by name. One that is left out is not on the table."""


@dataclass(frozen=True)
class ObjectTruth:
    """The ground truth of one object. Its mishaps count from the cell's setup, or from `forget_mishaps`."""

    pose: Pose
    is_present: bool = True
    """False once it has been taken away."""
    touched: frozenset[str] = frozenset()
    """The other objects that it has been in contact with."""
    was_pushed: bool = False
    """Whether any part of the arm has been in contact with it."""
    has_toppled: bool = False
    has_fallen: bool = False
    """Whether its centre of mass has been beyond the table's edge."""
    com: Point = (0.0, 0.0)
    """Its centre of mass, in its own frame [m]."""


@dataclass(frozen=True)
class CellTruth:
    """The ground truth of the simulated cell. Times are on the arm's clock."""

    objects: Mapping[str, ObjectTruth]
    tip: Vector3
    motions: int
    """How often a client has taken control."""
    fault_at: float | None
    """When the planted fault began, or None if it has not."""
    moved_at: float
    """When the pusher last moved faster than 1 cm/s."""
    has_touched: bool = False
    """Whether an object or the arm has been in contact with an obstacle, since the setup or `forget_mishaps`."""
    clock: float = 0.0
    """The simulated time [s]."""

    @property
    def poses(self) -> dict[str, Pose]:
        """The pose of each object that is on the table."""
        return {name: each.pose for name, each in self.objects.items() if each.is_present}

    @property
    def pose(self) -> Pose:
        """The pose of the cell's first object."""
        return next(iter(self.objects.values())).pose

    @property
    def has_fallen(self) -> bool:
        """Whether any object has gone over the table's edge."""
        return any(each.has_fallen for each in self.objects.values())


def standard_setup(
    cell: Cell,
    obj: PushObject,
    start: Pose,
    com: Point | None,
    number: int,
    seed: int,
    flaws: Flaws | None = None,
) -> TrialSetup:
    """One trial of a rehearsal. Its parameters are drawn from the default ranges, whatever the run was trained for.

    Args:
        cell: The cell.
        obj: The object on the table.
        start: The object's pose.
        com: Its centre of mass, in its own frame [m]. With None, that is drawn.
        number: The trial's number, from 1.
        seed: With `number`, it decides all that is drawn.
        flaws: These override what is given or drawn.
    """
    flaws = flaws or Flaws()
    planted = flaws.model_dump(exclude_none=True)
    random = np.random.default_rng([seed, number])
    ranges = Randomisation()

    x, y, yaw = start
    yaw = math.remainder(planted.get("start_yaw", yaw), math.tau)
    pose = (planted.get("start_x", x), planted.get("start_y", y), yaw)
    com_x, com_y = _draw_com(obj, random) if com is None else com
    com = (planted.get("com_x", com_x), planted.get("com_y", com_y))
    if not shapely.Polygon(obj.support).convex_hull.contains(shapely.Point(com)):
        raise InputError(f"With its centre of mass at {com}, {obj.name} would tip over. Put it over the support.")

    cell = cell.with_obstacles([prop.obstacle for prop in flaws.props])  # an operator sees them

    drawn = TrialSetup(
        pose=pose,
        tip=_onto_true_table(_draw_tip(cell, obj, pose, random), flaws),
        com=com,
        mass=planted.get("object_mass", obj.mass * random.uniform(*ranges.mass_scale)),
        table_friction=random.uniform(*ranges.table_friction),
        rod_friction=random.uniform(*ranges.rod_friction),
        position_noise=random.uniform(*ranges.position_noise),
        yaw_noise=random.uniform(*ranges.yaw_noise),
        pose_latency=random.uniform(*ranges.pose_latency),
        seed=int(random.integers(2**32)),
        flaws=flaws,
    )
    return replace(drawn, **flaws.model_dump(include=_PARAMETER_FLAWS, exclude_none=True))


def empty_setup(cell: Cell) -> TrialSetup:
    """The pusher 10 cm above an empty table. The cell cannot do without an object, so that lies out of reach."""
    inside = cell.workspace.region.buffer(-START_GAP / 2) or cell.workspace.region
    x, y = shapely.shortest_line(inside, shapely.Point(0.45, 0.0)).coords[0]
    return TrialSetup((-1.0, 1.0, 0.0), (x, y, cell.table_height + 0.1), com=(0.0, 0.0), mass=0.2)


def table_setup(
    cell: Cell,
    objects: Mapping[str, PushObject],
    starts: Mapping[str, Pose],
    seed: int,
    flaws: Flaws | None = None,
    number: int = 1,
) -> TrialSetup:
    """A table of objects, each with a drawn mass and centre of mass. The pusher waits above and behind them.

    Args:
        cell: The cell.
        objects: The objects by name, in the order in which the cell was built with them.
        starts: The pose of each.
        seed: With `number`, it decides all that is drawn.
        flaws: These override what is given or drawn.
        number: The trial's number, from 1.
    """
    first, *others = objects
    setup = standard_setup(cell, objects[first], starts[first], None, number, seed, flaws)
    poses = {**starts, first: setup.pose}
    outlines = {name: shapely.Polygon(to_base_frame(obj.outline, poses[name])) for name, obj in objects.items()}
    _require_apart(outlines)
    tallest = max(objects.values(), key=lambda obj: obj.height)
    x, y = _resting_place(cell, shapely.union_all(list(outlines.values())))
    tip = _onto_true_table((x, y, cell.overhead_height(tallest, cell.obstacles)), setup.flaws)

    random = np.random.default_rng([seed, number, len(objects)])
    placements = {}
    for name in others:
        mass = objects[name].mass * random.uniform(*Randomisation().mass_scale)
        placements[name] = Placement(starts[name], _draw_com(objects[name], random), mass)
    return replace(setup, tip=tip, others=placements)


def _resting_place(cell: Cell, occupied: shapely.Geometry) -> Point:
    """A place at the workspace's near edge, from which the pusher hides nothing from the simulated camera."""
    inside = cell.workspace.region.buffer(-START_GAP / 2)
    lines = (shapely.shortest_line(inside, shapely.Point(0.2, y)) for y in (0.0, -0.05, 0.05, -0.1, 0.1))
    return max((line.coords[0] for line in lines), key=lambda place: occupied.distance(shapely.Point(place)))


def _require_apart(outlines: Mapping[str, shapely.Polygon]) -> None:
    for (name, outline), (other_name, other) in itertools.combinations(outlines.items(), 2):
        if outline.buffer(-MAX_OVERLAP).intersects(other):
            raise InputError(f"{name!r} and {other_name!r} would overlap on the simulated table. Move them apart.")


def _onto_true_table(tip: Vector3, flaws: Flaws) -> Vector3:
    """The tip, as high above the table that `flaws` plant as it was above the stated one."""
    x, y, z = tip
    return x, y, z + flaws.table(0.0).height_at(np.array(tip))


def _draw_com(obj: PushObject, random: np.random.Generator) -> Point:
    region = shapely.Polygon(obj.com_region)
    min_x, min_y, max_x, max_y = region.bounds
    while True:
        x, y = random.uniform((min_x, min_y), (max_x, max_y)).tolist()
        if region.contains(shapely.Point(x, y)):
            return x, y


def _draw_tip(cell: Cell, obj: PushObject, pose: Pose, random: np.random.Generator) -> Vector3:
    """A place for the pusher's tip beside the object; or above it, if the workspace has no room beside it."""
    distance = cell.pusher.reach(obj.height) + START_GAP if obj.height <= cell.pusher.length else WRIST_REACH + 0.02
    if cell.has_depth_camera:
        distance = max(distance, cell.pusher.reach(cell.pusher.length) + CAMERA_GAP)
    spots = spots_around(cell, obj, pose, distance, spacing=0.01)
    if not spots:
        x, y = cell.workspace.nearest(*pose[:2])
        return x, y, cell.overhead_height(obj, cell.obstacles)
    x, y = spots[random.integers(len(spots))].tolist()
    if cell.has_depth_camera:
        across_the_middle = (pose[0] - 0.1, -math.copysign(0.5, pose[1]))
        x, y = min(spots, key=lambda spot: math.dist(spot, across_the_middle)).tolist()
    return x, y, cell.table_height + START_HEIGHT


def touch_setup(
    cell: Cell, obj: PushObject, pose: Pose, spot: Array, random: np.random.Generator, flaws: Flaws | None = None
) -> TrialSetup:
    """A touch as a person makes it: the object is only roughly in its place, and the pusher only roughly on its spot.

    Args:
        cell: The cell.
        obj: The object on the table.
        pose: Where the operator was asked to put the object.
        spot: (2,): where the operator was asked to put the pusher, in the object's frame [m].
        random: Draws the operator's errors.
        flaws: Of these, only the table's rise and slope and the tracker's flaws matter here.
    """
    misplacement = random.normal(0, (0.01, 0.01, 0.15))
    gap = abs(random.normal(0, 0.0003))
    slip = random.normal(0, 0.005)
    x, y, yaw = (np.array(pose) + misplacement).tolist()
    shape = cell.pusher.shape
    radius = shape.reach(min(obj.height, shape.overhang_height))
    path = shapely.Polygon(obj.outline).buffer(radius + gap).exterior
    touch = path.interpolate((path.project(shapely.Point(spot)) + slip) % path.length)
    tip_x, tip_y = to_base_frame((touch.x, touch.y), (x, y, yaw)).tolist()
    tip = (tip_x, tip_y, cell.table_height + 0.0001)
    if shape.out_of_round:
        tip = _moved_against(shape, obj, (x, y, yaw), tip, cell.table_height, gap)
    flaws = flaws or Flaws()
    tip = _onto_true_table(tip, flaws)
    return TrialSetup((x, y, yaw), tip, obj.centroid[:2], obj.mass, seed=int(random.integers(2**32)), flaws=flaws)


def _moved_against(
    shape: PusherShape, obj: PushObject, pose: Pose, tip: Vector3, table_height: float, gap: float
) -> Vector3:
    """The tip of an upright pusher that is not round, moved the shortest way until it is `gap` [m] from the object."""
    shadow = shape.shadow(transform(tip, UPRIGHT), table_height + obj.height)
    outline = shapely.Polygon(to_base_frame(obj.outline, pose))
    on_pusher, on_object = np.array(shapely.shortest_line(shadow, outline).coords)
    distance = max(math.dist(on_pusher, on_object), 1e-9)
    x, y = (np.array(tip[:2]) + (on_object - on_pusher) * (1 - gap / distance)).tolist()
    return x, y, tip[2]
