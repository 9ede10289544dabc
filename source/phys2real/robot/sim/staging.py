"""What can be asked of the simulated cell, and what it knows that a real one would not tell."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import shapely
from scipy.spatial.transform import Rotation

from phys2real.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose, to_base_frame
from phys2real.methods.cases import START, START_YAWS
from phys2real.objects.model import Point, PushObject, Vector3
from phys2real.objects.pusher import WRIST_REACH
from phys2real.robot.calibration import Calibration, make_calibration
from phys2real.robot.cell import Cell
from phys2real.robot.frames import transform
from phys2real.robot.sim.faults import Fault, Flaws
from phys2real.task.settings import Randomisation

# Neither is the identity, and both have y up, as Motive's frames do by default.
ROBOT_FROM_TRACKER = transform((0.31, -0.42, 0.015), Rotation.from_euler("ZX", (115, 90), degrees=True))


def object_from_marker(obj: PushObject) -> Array:
    return transform((0.008, 0.03, obj.height), Rotation.from_euler("ZX", (-25, 90), degrees=True))


def true_calibration(cell: Cell, obj: PushObject) -> Calibration:
    return make_calibration(cell, obj, ROBOT_FROM_TRACKER, object_from_marker(obj), simulated=True)


@dataclass(frozen=True)
class Staging:
    """Put the object and the rod here, as an operator would by hand, in a world with these parameters."""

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
    """It begins once the rod has travelled 3 cm at its pushing height."""
    flaws: Flaws = field(default_factory=Flaws)


@dataclass(frozen=True)
class Truth:
    """Times are on the arm's clock."""

    pose: Pose
    tip: Vector3
    motions: int
    """How often a client has taken control."""
    fault_at: float | None
    moved_at: float
    """When the rod last moved faster than 1 cm/s."""


def standard_staging(
    cell: Cell,
    obj: PushObject,
    ranges: Randomisation,
    com: Point | None,
    number: int,
    seed: int,
    flaws: Flaws | None = None,
) -> Staging:
    """Trial `number`, from 1, with all but the start drawn from `ranges`. With `com` None, that is drawn too."""
    random, flaws = np.random.default_rng([seed, number]), flaws or Flaws()
    planted = flaws.model_dump(exclude_none=True)
    yaw = planted.get("start_yaw", (number - 1) % START_YAWS * math.tau / START_YAWS)
    pose = (planted.get("start_x", START[0]), planted.get("start_y", START[1]), math.remainder(yaw, math.tau))
    region = shapely.Polygon(obj.com_region)
    while com is None:
        x, y = random.uniform(region.bounds[:2], region.bounds[2:]).tolist()
        com = (x, y) if region.contains(shapely.Point(x, y)) else None
    com = planted.get("com_x", com[0]), planted.get("com_y", com[1])
    if not shapely.Polygon(obj.support).convex_hull.contains(shapely.Point(com)):
        raise InputError(f"With its centre of mass at {com}, {obj.name} would tip over. Plant one over its support.")

    gap = 0.05 if obj.height <= cell.rod.length else WRIST_REACH + 0.02
    around = shapely.Polygon(to_base_frame(obj.outline, pose)).convex_hull.buffer(gap).exterior.segmentize(0.01).coords
    spots = [spot for spot in around if cell.workspace.contains(spot[0], spot[1], -0.01)] or [(START[0], -START[1])]
    x, y = spots[random.integers(len(spots))]
    drawn = Staging(
        pose=pose,
        tip=(x, y, cell.table_height + 0.03),
        com=com,
        mass=obj.mass * random.uniform(*ranges.mass_scale),
        table_friction=random.uniform(*ranges.table_friction),
        rod_friction=random.uniform(*ranges.rod_friction),
        position_noise=random.uniform(*ranges.position_noise),
        yaw_noise=random.uniform(*ranges.yaw_noise),
        pose_latency=random.uniform(*ranges.pose_latency),
        seed=int(random.integers(2**32)),
        flaws=flaws,
    )
    return replace(drawn, **{name: value for name, value in planted.items() if hasattr(drawn, name)})


def touch_staging(cell: Cell, obj: PushObject, pose: Pose, spot: Array, random: np.random.Generator) -> Staging:
    """A touch as a person makes it: the object only roughly in its place, and the rod only roughly on its spot."""
    x, y, yaw = (np.array(pose) + random.normal(0, (0.01, 0.01, 0.15))).tolist()
    path = shapely.Polygon(obj.outline).buffer(cell.rod.radius + abs(random.normal(0, 0.0003))).exterior
    touch = path.interpolate((path.project(shapely.Point(spot)) + random.normal(0, 0.005)) % path.length)
    tip_x, tip_y = to_base_frame(touch.coords[0], (x, y, yaw)).tolist()
    tip = (tip_x, tip_y, cell.table_height + 0.0001)
    return Staging((x, y, yaw), tip, obj.centroid[:2], obj.mass, seed=int(random.integers(2**32)))
