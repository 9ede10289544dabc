"""The flaws that are planted, and their sizes. Thresholds were set on the `tuning` sizes alone."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import shapely

from phys2real.geometry.arrays import Point
from phys2real.geometry.offsets import Offset
from phys2real.geometry.poses import Pose
from phys2real.objects.model import load_object
from phys2real.task.file import TaskFile
from phys2real.task.settings import TaskSettings

type Source = Literal["isaaclab", "cell"]
type Split = Literal["tuning", "test"]

ISAAC: tuple[Source, ...] = ("isaaclab",)
CELL: tuple[Source, ...] = ("cell",)
BOTH = ISAAC + CELL
GAPS = ("visual", "sensor", "dynamics", "control", "task")
"""The causes that `diagnose` chooses among."""
SETTINGS = TaskSettings()
MASSES = (0.5, 1.0)
NEAREST_REACH = 0.4
FARTHEST_REACH = 0.66
"""The flaws of the task put a start or a goal their size outside these distances from the robot's base [m]."""

FIRST_SEED = {"tuning": 1000, "test": 11000}
SEED_OFFSET = {"isaaclab": 0, "cell": 2000}
"""With `FIRST_SEED`, this keeps any two sets of logs from sharing a seed."""


class Kind(NamedTuple):
    """One kind of flaw. Its sizes are in metres, radians and seconds."""

    gap: str
    """The cause that `diagnose` should name."""
    sources: tuple[Source, ...]
    """The simulators in which it is planted."""
    tuning: tuple[float, ...]
    test: tuple[float, ...]


KINDS = {
    "blink": Kind("visual", BOTH, tuning=(0.45, 0.6, 0.9, 1.2), test=(0.5, 0.75)),
    "glitch": Kind("visual", BOTH, tuning=(0.015, 0.018, 0.03, 0.05), test=(0.02, 0.04)),
    "flip": Kind("visual", ISAAC, tuning=(math.pi / 2, 2.1, math.pi), test=(1.3, 2.6)),
    "freeze": Kind("visual", ISAAC, tuning=(1.0, 1.3, 1.6, 2.0), test=(1.15, 1.8)),
    "offset": Kind("sensor", BOTH, tuning=(0.007, 0.009, 0.014, 0.02), test=(0.008, 0.017)),
    # With this much noise, the cell stops before it pushes.
    "position_noise": Kind("sensor", ISAAC, tuning=(0.002, 0.0025, 0.004, 0.006), test=(0.003, 0.005)),
    "marker": Kind("sensor", BOTH, tuning=(0.007, 0.01, 0.015, 0.02), test=(0.012, 0.018)),
    "clock_lead": Kind("sensor", BOTH, tuning=(0.08, 0.12, 0.18, 0.25), test=(0.1, 0.21)),
    "yaw_noise": Kind("sensor", ISAAC, tuning=(0.025, 0.03, 0.04, 0.06), test=(0.035, 0.05)),
    "clock_drift": Kind("sensor", BOTH, tuning=(0.012, 0.016, 0.022, 0.03), test=(0.014, 0.026)),
    "com": Kind("dynamics", BOTH, tuning=(0.025, 0.035, 0.045, 0.05), test=(0.03, 0.04)),
    "turn_friction": Kind("dynamics", CELL, tuning=(0.15, 0.2, 0.3, 0.4), test=(0.17, 0.25)),
    "pose_latency": Kind("control", BOTH, tuning=(0.1, 0.13, 0.18, 0.25, 0.3), test=(0.11, 0.15, 0.22)),
    "command_latency": Kind("control", ISAAC, tuning=(0.13, 0.16, 0.22, 0.3), test=(0.19, 0.26)),
    "lag": Kind("control", ISAAC, tuning=(0.15, 0.2, 0.27, 0.35), test=(0.17, 0.31)),
    "latency_spread": Kind("control", ISAAC, tuning=(0.2, 0.25, 0.3, 0.35), test=(0.22, 0.33)),
    "rate_jitter": Kind("control", ISAAC, tuning=(0.15, 0.2, 0.3, 0.4), test=(0.25, 0.35)),
    "speed_limit": Kind("control", ISAAC, tuning=(0.04, 0.05, 0.065, 0.075), test=(0.045, 0.07)),
    "start_far": Kind("task", BOTH, tuning=(0.025, 0.035, 0.055, 0.07), test=(0.03, 0.045)),
    "start_near": Kind("task", BOTH, tuning=(0.025, 0.035, 0.05, 0.06), test=(0.03, 0.045)),
    "goal_far": Kind("task", ISAAC, tuning=(0.025, 0.035, 0.055, 0.07), test=(0.03, 0.045)),
}
ROD_FRICTIONS = (0.05, 2.0)
CABLES: dict[Split, tuple[float, ...]] = {"tuning": (0.15, 0.2, 0.3, 0.35), "test": (0.18, 0.27)}
"""A cable's tension, as a share of the object's sliding friction."""
NAMED = {"rod_friction": "rod friction", "cable": "steady pull"}
"""The measurement that should be out of range for each of these kinds. They count apart from the others."""


@dataclass(frozen=True)
class Plan:
    """One log to be made, and its flaw."""

    name: str
    gap: str | None
    """The cause that `diagnose` should name, or None for a clean log."""
    kind: str
    size: float
    object: str
    seed: int

    @property
    def heading(self) -> Point:
        """The unit vector along which an offset or a glitch moves the tracked pose."""
        angle = np.random.default_rng([self.seed, 1]).uniform(0, math.tau)
        return math.cos(angle), math.sin(angle)

    @property
    def start(self) -> Pose:
        """The object's first pose. Its yaw turns by three eighths of a circle from one seed to the next."""
        x, y, _ = TaskFile().trial_start(0)
        if self.kind == "start_far":
            x, y = _at_reach(x, y, FARTHEST_REACH + self.size)
        elif self.kind == "start_near":
            x, y = _at_reach(x, y, NEAREST_REACH - self.size)
        return x, y, math.remainder(self.seed * math.tau * 3 / 8, math.tau)

    @property
    def goal(self) -> Pose:
        x, y, yaw = TaskFile().trial_goal
        if self.kind == "goal_far":
            x, y = _at_reach(x, y, FARTHEST_REACH + self.size)
        return x, y, yaw

    @property
    def com(self) -> Point:
        """The true centre of mass: anywhere in the trained region or, for the flaw `com`, `size` outside it."""
        obj = load_object(self.object)
        random = np.random.default_rng([self.seed, 2])
        trained_region = shapely.Polygon(obj.com_region)
        stable_region = shapely.Polygon(obj.support).convex_hull.buffer(-0.008)
        min_x, min_y, max_x, max_y = stable_region.bounds
        while True:
            point = shapely.Point(random.uniform((min_x, min_y), (max_x, max_y)))
            if self.kind == "com":
                is_suitable = abs(trained_region.distance(point) - self.size) < 0.001 and stable_region.contains(point)
            else:
                is_suitable = trained_region.contains(point)
            if is_suitable:
                return point.x, point.y

    def _drawn(self, bounds: tuple[float, float], stream: int) -> float:
        return np.random.default_rng([self.seed, stream]).uniform(*bounds)

    @property
    def mass(self) -> float:
        """In the cell, the object's true mass [kg]."""
        return self._drawn(MASSES, 4)

    @property
    def table_friction(self) -> float:
        return self._drawn(SETTINGS.randomisation.table_friction, 5)

    def offset(self) -> Offset:
        """The tracker's calibration offset, in the order of `OFFSET_PARTS`."""
        shift = tuple(self.size * part for part in self.heading)
        tracker_x, tracker_y = shift if self.kind == "offset" else (0.0, 0.0)
        marker_x, marker_y = shift if self.kind == "marker" else (0.0, 0.0)
        return tracker_x, tracker_y, marker_x, marker_y, 0.0


def _at_reach(x: float, y: float, reach: float) -> Point:
    """The point with the same bearing, at this distance from the robot's base."""
    stretch = reach / math.hypot(x, y)
    return x * stretch, y * stretch


def plans(source: Source, split: Split, per_gap: int, clean: int, cables: int = 0) -> Iterator[Plan]:
    """Plan `per_gap` logs for each gap, `clean` ones with no flaw, and in the cell `cables` with a cable.

    Each gap's kinds take turns, and their sizes after them. About a third of the logs are of the hammer.
    """
    seeds = itertools.count(FIRST_SEED[split] + SEED_OFFSET[source])

    def plan(gap: str | None, kind: str, size: float) -> Plan:
        seed = next(seeds)
        # The hammer's trained region leaves no room for a centre of mass outside it.
        name = "hammer" if seed % 3 == 0 and gap != "dynamics" else "tblock"
        return Plan(f"{source}-{seed}-{kind}", gap, kind, size, name, seed)

    def flawed_plan(gap: str, index: int) -> Plan:
        names = [name for name, kind in KINDS.items() if kind.gap == gap and source in kind.sources]
        rounds, place = divmod(index, len(names))
        kind = KINDS[names[place]]
        sizes = kind.tuning if split == "tuning" else kind.test
        return plan(gap, names[place], sizes[(rounds + place) % len(sizes)])

    for index in range(max(per_gap, clean)):
        if index < clean:
            yield plan(None, "clean", 0.0)
        if index < per_gap:
            for gap in GAPS:
                yield flawed_plan(gap, index)
    if source == "isaaclab":
        seeds = itertools.count(FIRST_SEED[split] + 500)
        for _ in range(per_gap // 2):
            for friction in ROD_FRICTIONS:
                yield plan("dynamics", "rod_friction", friction)
    else:
        for size in itertools.islice(itertools.cycle(CABLES[split]), cables):
            yield plan("dynamics", "cable", size)
