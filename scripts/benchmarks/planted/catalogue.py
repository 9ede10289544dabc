"""The flaws that are planted, and their sizes. Thresholds were set on the `tuning` sizes alone."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import shapely

from phys2real.objects.model import load_object
from phys2real.task.settings import TaskSettings

type Source = Literal["isaaclab", "cell"]
type Split = Literal["tuning", "test"]
START = TaskSettings().trial_start(0)[:2]
GOAL = TaskSettings().trial_goal
BOTH, ISAAC, CELL = ("isaaclab", "cell"), ("isaaclab",), ("cell",)

KINDS: dict[str, tuple[str, tuple[str, ...], tuple[float, ...], tuple[float, ...]]] = {
    # name: gap, sources, sizes for tuning, sizes for the test [m, rad, s]
    "blink": ("visual", BOTH, (0.45, 0.6, 0.9, 1.2), (0.5, 0.75)),
    "glitch": ("visual", BOTH, (0.015, 0.018, 0.03, 0.05), (0.02, 0.04)),
    "flip": ("visual", ISAAC, (math.pi / 2, 2.1, math.pi), (1.3, 2.6)),
    "freeze": ("visual", ISAAC, (1.0, 1.3, 1.6, 2.0), (1.15, 1.8)),
    "offset": ("sensor", BOTH, (0.007, 0.009, 0.014, 0.02), (0.008, 0.017)),
    # With this much noise, the cell stops before it pushes.
    "position_noise": ("sensor", ISAAC, (0.002, 0.0025, 0.004, 0.006), (0.003, 0.005)),
    "marker": ("sensor", BOTH, (0.007, 0.01, 0.015, 0.02), (0.012, 0.018)),
    "clock_lead": ("sensor", BOTH, (0.08, 0.12, 0.18, 0.25), (0.1, 0.21)),
    "yaw_noise": ("sensor", ISAAC, (0.025, 0.03, 0.04, 0.06), (0.035, 0.05)),
    "clock_drift": ("sensor", BOTH, (0.012, 0.016, 0.022, 0.03), (0.014, 0.026)),
    "com": ("dynamics", BOTH, (0.025, 0.035, 0.045, 0.05), (0.03, 0.04)),
    "turn_friction": ("dynamics", CELL, (0.15, 0.2, 0.3, 0.4), (0.17, 0.25)),
    "pose_latency": ("control", BOTH, (0.1, 0.13, 0.18, 0.25, 0.3), (0.11, 0.15, 0.22)),
    "command_latency": ("control", ISAAC, (0.13, 0.16, 0.22, 0.3), (0.19, 0.26)),
    "lag": ("control", ISAAC, (0.15, 0.2, 0.27, 0.35), (0.17, 0.31)),
    "latency_spread": ("control", ISAAC, (0.2, 0.25, 0.3, 0.35), (0.22, 0.33)),
    "rate_jitter": ("control", ISAAC, (0.15, 0.2, 0.3, 0.4), (0.25, 0.35)),
    "speed_limit": ("control", ISAAC, (0.04, 0.05, 0.065, 0.075), (0.045, 0.07)),
    "start_far": ("task", BOTH, (0.025, 0.035, 0.055, 0.07), (0.03, 0.045)),
    "start_near": ("task", BOTH, (0.025, 0.035, 0.05, 0.06), (0.03, 0.045)),
    "goal_far": ("task", ISAAC, (0.025, 0.035, 0.055, 0.07), (0.03, 0.045)),
}
ROD_FRICTIONS = (0.05, 2.0)
"""Far outside the trained range, yet parameters inside it explain most such motion. These logs are counted apart."""
GAPS = ("visual", "sensor", "dynamics", "control", "task")


@dataclass(frozen=True)
class Plan:
    name: str
    gap: str | None
    kind: str
    size: float
    object: str
    seed: int
    series: int = 0
    """Trials of one series share their offset and their centre of mass."""

    @property
    def heading(self) -> tuple[float, float]:
        """Of an offset."""
        angle = np.random.default_rng([self.series or self.seed, 1]).uniform(0, math.tau)
        return math.cos(angle), math.sin(angle)

    @property
    def start(self) -> tuple[float, float, float]:
        reach = {"start_far": 0.66 + self.size, "start_near": 0.4 - self.size}.get(self.kind, math.hypot(*START))
        x, y = np.multiply(START, reach / math.hypot(*START)).tolist()
        return x, y, math.remainder(self.seed * math.tau * 3 / 8, math.tau)

    @property
    def goal(self) -> tuple[float, float, float]:
        stretch = (0.66 + self.size) / math.hypot(*GOAL[:2]) if self.kind == "goal_far" else 1.0
        return GOAL[0] * stretch, GOAL[1] * stretch, GOAL[2]

    @property
    def com(self) -> tuple[float, float]:
        """Anywhere in the trained region; or for the flaw `com`, `size` outside it."""
        obj, random = load_object(self.object), np.random.default_rng([self.series or self.seed, 2])
        region, hull = shapely.Polygon(obj.com_region), shapely.Polygon(obj.support).convex_hull.buffer(-0.008)
        while True:
            point = shapely.Point(random.uniform(hull.bounds[:2], hull.bounds[2:]))
            is_far = abs(region.distance(point) - self.size) < 0.001 and hull.contains(point)
            if is_far if self.kind == "com" else region.contains(point):
                return point.x, point.y

    def offset(self) -> tuple[float, ...]:
        shift = np.multiply(self.heading, self.size).tolist()
        return (*(shift if self.kind == "offset" else (0, 0)), *(shift if self.kind == "marker" else (0, 0)), 0.0)


def plans(source: Source, split: Split, per_gap: int, clean: int) -> Iterator[Plan]:
    """Each gap's kinds take turns, and their sizes after them. About a third of the logs are of the hammer."""
    seeds = itertools.count({"tuning": 1000, "test": 11000}[split] + 2000 * (source == "cell"))

    def plan(gap: str | None, kind: str, size: float) -> Plan:
        seed = next(seeds)
        # The hammer's trained region leaves no room for a centre of mass outside it.
        name = "hammer" if seed % 3 == 0 and gap != "dynamics" else "tblock"
        return Plan(f"{source}-{seed}-{kind}", gap, kind, size, name, seed)

    for index in range(max(per_gap, clean)):
        if index < clean:
            yield plan(None, "clean", 0.0)
        for gap in GAPS if index < per_gap else ():
            kinds = [name for name, (its_gap, sources, *_) in KINDS.items() if its_gap == gap and source in sources]
            rounds, place = divmod(index, len(kinds))
            *_, for_tuning, for_test = KINDS[kinds[place]]
            sizes = for_tuning if split == "tuning" else for_test
            yield plan(gap, kinds[place], sizes[(rounds + place) % len(sizes)])
    for friction in ROD_FRICTIONS * (per_gap // 2) * (source == "isaaclab"):
        yield plan("dynamics", "rod_friction", friction)


def offset_series(source: Source, trials: int) -> Iterator[list[Plan]]:
    """The same offset in several trials that start at other yaws, as `fit` is meant to be given."""
    sizes = (0.008, 0.017) if source == "isaaclab" else (0.013,)
    for index, (name, kind, size) in enumerate(itertools.product(("tblock", "hammer"), ("offset", "marker"), sizes)):
        first = 20000 + 2000 * (source == "cell") + 100 * index
        yield [Plan(f"{source}-{n}-{kind}", "sensor", kind, size, name, n, first) for n in range(first, first + trials)]
