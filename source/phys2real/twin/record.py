"""The twin file: what `fit` measured, and the training settings that follow from it."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import shapely
from pydantic import Field, NonNegativeFloat, model_validator

from phys2real.errors import InputError
from phys2real.files import Record, read_record
from phys2real.geometry.offsets import OFFSET_PARTS
from phys2real.objects.model import Point, PushObject
from phys2real.robot.calibration import outline_digest
from phys2real.task.settings import Focus, Randomisation, Situation, TaskSettings
from phys2real.twin.estimate import Estimate
from phys2real.twin.measurement import Unit

TWIN_FILE = "twin.json"
MAX_FAILURES = 200
QUANTITIES: dict[str, tuple[Unit, float, float]] = {
    # the unit that it is shown in, and the least and the most that it can be
    "pose_latency": ("ms", -2.0, 2.0),
    "command_latency": ("ms", 0.0, 2.0),
    "tracking_lag": ("ms", 0.0, 2.0),
    "position_noise": ("mm", 0.0, 0.1),
    "yaw_noise": ("°", 0.0, 1.0),
    **dict.fromkeys(OFFSET_PARTS[:4], ("mm", -0.2, 0.2)),
    "marker_yaw": ("°", -1.0, 1.0),
    **dict.fromkeys(("com_x", "com_y"), ("cm", -2.0, 2.0)),
    "support_radius": ("cm", 0.0, 2.0),
    "rod_friction": ("", 0.0, 5.0),
}


class Errors(Record):
    """Of predicting where one push ends."""

    position_median: NonNegativeFloat
    position_mean: NonNegativeFloat
    yaw_median: NonNegativeFloat
    yaw_mean: NonNegativeFloat


class Prediction(Record):
    """Each push is predicted by a twin that was fitted without its episode."""

    pushes: int
    before: Errors
    after: Errors
    better: int
    """Pushes that the fitted twin predicts better than the default one."""

    @property
    def is_worse(self) -> bool:
        return self.after.position_mean > self.before.position_mean and 2 * self.better < self.pushes


class Twin(Record):
    """Metres, radians and seconds. None is what the logs could not tell: training keeps its own range for that."""

    object: str
    outline: str
    """A digest of the object's."""
    logs: tuple[str, ...] = ()
    pose_latency: Estimate | None = None
    command_latency: Estimate | None = None
    tracking_lag: Estimate | None = None
    position_noise: Estimate | None = None
    yaw_noise: Estimate | None = None
    offset_x: Estimate | None = None
    offset_y: Estimate | None = None
    marker_x: Estimate | None = None
    marker_y: Estimate | None = None
    marker_yaw: Estimate | None = None
    com_x: Estimate | None = None
    com_y: Estimate | None = None
    support_radius: Estimate | None = None
    rod_friction: Estimate | None = None
    failures: tuple[Situation, ...] = Field((), max_length=MAX_FAILURES)
    prediction: Prediction | None = None

    @model_validator(mode="after")
    def _is_plausible(self) -> "Twin":
        for name, (_, least, most) in QUANTITIES.items():
            if (found := getattr(self, name)) and not (least <= found.mean <= most and found.sigma <= most):
                raise ValueError(f"{name} must be from {least:g} to {most:g}, in metres, radians or seconds")
        return self

    def com_on(self, obj: PushObject) -> Point | None:
        """The centre of mass (CoM), moved in over the support if the object would tip."""
        if self.com_x is None or self.com_y is None:
            return None
        return shapely.shortest_line(_stance(obj), shapely.Point(self.com_x.mean, self.com_y.mean)).coords[0]

    def cuts(self, base: TaskSettings, obj: PushObject) -> Iterator[str]:
        """Where training cannot follow the twin."""
        for name in ("pose_latency", "command_latency"):
            if (found := getattr(self, name)) and found.mean > base.period:
                yield f"{name} is cut from {found.mean:.2f} s to one period, {base.period:g} s. Lower --rate for more."
        if self.com_x and self.com_y and not _stance(obj).covers(shapely.Point(self.com_x.mean, self.com_y.mean)):
            yield "The object would not stand firmly with the twin's centre of mass, so that is moved inwards."

    def settings(self, base: TaskSettings, obj: PushObject) -> TaskSettings:
        """`base`, with each range at two sigmas around what was measured, or a little wider."""
        ranges, size = base.randomisation.model_dump(), obj.gyration_radius
        for name, least_spread, bounds in (
            ("pose_latency", 0.03, (0.0, base.period)),
            ("command_latency", 0.025, (0.0, base.period)),
            ("tracking_lag", 0.025, (0.005, math.inf)),
            ("position_noise", 0.0005, (0.0, math.inf)),
            ("yaw_noise", 0.005, (0.0, math.inf)),
            ("rod_friction", 0.2, (0.05, math.inf)),
        ):
            if found := getattr(self, name):
                ranges[name] = _around(found, least_spread, bounds)
        if self.support_radius:
            ranges["support_scale"] = np.divide(_around(self.support_radius, 0.25 * size, (0.3 * size, math.inf)), size)

        correction, parts = base.correction, [getattr(self, name) for name in OFFSET_PARTS]
        if any(parts):
            means, sigmas = np.array([(part.mean, part.sigma) if part else (0.0, 0.0) for part in parts]).T
            spread = np.where(means, (2 * sigmas).clip([0.002] * 4 + [0.01], [0.006] * 4 + [0.05]), 0.0)
            correction, ranges["offset"] = tuple(means.tolist()), (means - spread, means + spread)

        region: list[Point] = []
        if (com := self.com_on(obj)) and self.com_x and self.com_y:
            reach = np.maximum(0.01, [2 * self.com_x.sigma, 2 * self.com_y.sigma])
            region = shapely.orient_polygons(shapely.box(*com - reach, *com + reach) & _stance(obj)).exterior.coords[
                :-1
            ]
        failures = tuple(each for each in self.failures if _is_reachable(each, base))
        changes = {"randomisation": Randomisation(**ranges), "focus": Focus(com=region, situations=failures)}
        return TaskSettings.model_validate(base.model_dump() | changes | {"correction": correction})


def _around(found: Estimate, least_spread: float, bounds: tuple[float, float]) -> tuple[float, float]:
    spread, middle = max(2 * found.sigma, least_spread), min(max(found.mean, bounds[0]), bounds[1])
    return max(middle - spread, bounds[0]), min(middle + spread, bounds[1])


def _stance(obj: PushObject) -> shapely.Polygon:
    """Where the CoM can be with the object standing firmly."""
    firm = shapely.Polygon(obj.support).convex_hull.buffer(-0.005, join_style="mitre")
    return shapely.union(firm, shapely.Polygon(obj.com_region)).convex_hull


def _is_reachable(situation: Situation, settings: TaskSettings) -> bool:
    return all(settings.workspace.contains(*point[:2]) for point in (situation.start, situation.goal, situation.rod))


def read_twin(path: Path, obj: PushObject) -> Twin:
    twin = read_record(path, Twin, "Mend it (see docs/files.md), or make it again with `phys2real fit`.")
    if twin.outline != outline_digest(obj):
        raise InputError(f"{path} was fitted to another object, {twin.object!r}. Fit a twin to logs of {obj.name}.")
    return twin
