"""The digital twin's file: what `fit` measured, and the domain randomisation that `train --twin` derives from it.

Each measured quantity is a mean and a sigma, or null. A user may set one to null to leave it out of training.

- Latencies, lag, noise and contact parameters are drawn within two sigmas of the mean, or a little more. A latency is
  cut to one control period.
- The calibration offset's mean is removed from every pose, also on the arm. Training draws 2 to 6 mm around it.
- Half of the episodes have the twin's feet, and a centre of mass within 1 cm or two sigmas of the twin's.
- A quarter of the episodes start near a logged failure. The twin does not keep the failures' obstacles.
- Only Isaac Lab uses the mass and the table's friction. Only the planar engine applies the residual model.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import shapely
from pydantic import Field, NonNegativeFloat, model_validator

from phys2real.core.errors import InputError
from phys2real.core.files import Record, read_record
from phys2real.estimation.system_id.measurement import Estimate, Unit
from phys2real.estimation.system_id.weight import FRICTIONS, MASSES
from phys2real.geometry.arrays import Point
from phys2real.geometry.offsets import OFFSET_PARTS, Offset
from phys2real.geometry.outlines import signed_distance
from phys2real.objects.feet import Feet
from phys2real.objects.model import PushObject, outline_digest
from phys2real.objects.pusher import GREATEST_RADIUS, LEAST_RADIUS
from phys2real.task.settings import TaskSettings
from phys2real.task.twin import Focus, LearnedCorrection, Situation

TWIN_FILE = "twin.json"
MAX_FAILURES = 200
_MOST_CREEP = 2.0
_USUAL_FRICTIONS = (0.15, 1.0)
_LEAST_OFFSET_SPREAD = (0.002, 0.002, 0.002, 0.002, 0.01)
_MOST_OFFSET_SPREAD = (0.006, 0.006, 0.006, 0.006, 0.05)
"""The bounds on the half-width of the range that training draws each part of a measured offset from [m, rad]."""


class Quantity(NamedTuple):
    """The unit that a quantity is shown in, and its plausible range in SI units."""

    unit: Unit
    least: float
    most: float


QUANTITIES = {
    "pose_latency": Quantity("ms", -2.0, 2.0),
    "command_latency": Quantity("ms", 0.0, 2.0),
    "tracking_lag": Quantity("ms", 0.0, 2.0),
    "position_noise": Quantity("mm", 0.0, 0.1),
    "yaw_noise": Quantity("°", 0.0, 1.0),
    "offset_x": Quantity("mm", -0.2, 0.2),
    "offset_y": Quantity("mm", -0.2, 0.2),
    "marker_x": Quantity("mm", -0.2, 0.2),
    "marker_y": Quantity("mm", -0.2, 0.2),
    "marker_yaw": Quantity("°", -1.0, 1.0),
    "com_x": Quantity("cm", -2.0, 2.0),
    "com_y": Quantity("cm", -2.0, 2.0),
    "support_radius": Quantity("cm", 0.0, 2.0),
    "rod_friction": Quantity("", 0.0, 20.0),
    "rod_creep": Quantity("", 0.0, 200.0),
    "mass_times_friction": Quantity("kg", MASSES[0] * FRICTIONS[0], MASSES[1] * FRICTIONS[1]),
    "table_friction": Quantity("", *FRICTIONS),
}
"""The fields of a `Twin` that hold an `Estimate`."""


class PredictionErrors(Record):
    """The errors of one-step predictions: of the object's pose at the end of each push [m, rad]."""

    position_median: NonNegativeFloat
    position_mean: NonNegativeFloat
    yaw_median: NonNegativeFloat
    yaw_mean: NonNegativeFloat


class CorrectionTest(Record):
    """The residual model's result on episodes that it was not trained on."""

    error_share: NonNegativeFloat
    """The mean error with it, as a share of that of the fitted physics alone."""
    is_kept: bool


class CrossValidation(Record):
    """How well the nominal simulator (`before`) and the fitted twin (`after`) predict held-out pushes."""

    pushes: int
    before: PredictionErrors
    after: PredictionErrors
    better: int
    """The number of pushes that the twin predicts better than the nominal simulator."""
    correction: CorrectionTest | None = None
    """If the residual model is kept, `after` and `better` include it."""


class Twin(Record):
    """What `fit` measured of a cell, in metres, radians and seconds.

    None is what the logs did not determine. Training keeps its own range for that.
    """

    FORMAT_VERSION: ClassVar[int] = 2

    object: str
    outline: str
    """A digest of the object's outline."""
    logs: tuple[str, ...] = ()
    pusher_radius: float | None = Field(None, ge=LEAST_RADIUS, le=GREATEST_RADIUS)
    """The radius of the pusher that made the logs. Files of format 1 do not have it."""
    pose_latency: Estimate | None = None
    command_latency: Estimate | None = None
    tracking_lag: Estimate | None = None
    position_noise: Estimate | None = None
    yaw_noise: Estimate | None = None
    offset_x: Estimate | None = None
    offset_y: Estimate | None = None
    """The shift that the tracker adds to every pose, in the robot's base frame. It is zero unless the logs call for it.
    """
    marker_x: Estimate | None = None
    marker_y: Estimate | None = None
    marker_yaw: Estimate | None = None
    """The offset that the tracker adds to every pose in the object's own frame, as a marker that has slipped does."""
    com_x: Estimate | None = None
    com_y: Estimate | None = None
    support_radius: Estimate | None = None
    rod_friction: Estimate | None = None
    rod_creep: Estimate | None = None
    feet: Feet | None = None
    """A row for each foot: x and y from the centre of mass, and its radius, in support radii; and its share of the
    load.

    Other feet may explain the pushes as well.
    """
    mass: float | None = Field(None, ge=MASSES[0], le=MASSES[1])
    """The object's mass, as the user stated it [kg]."""
    mass_times_friction: Estimate | None = None
    """The object's mass times its coefficient of friction on the table, from the logged force [kg]."""
    table_friction: Estimate | None = None
    """`mass_times_friction` divided by `mass`. Training does not read it."""
    learned_correction: LearnedCorrection | None = None
    failures: tuple[Situation, ...] = Field((), max_length=MAX_FAILURES)
    prediction: CrossValidation | None = None

    @model_validator(mode="after")
    def _is_plausible(self) -> "Twin":
        for name, (_, least, most) in QUANTITIES.items():
            found = getattr(self, name)
            if found and not (least <= found.mean <= most and found.sigma <= most):
                raise ValueError(f"{name} must be from {least:g} to {most:g}, in metres, radians or seconds")
        return self

    def plausibility_warnings(self) -> Iterator[str]:
        if not all(failure.is_plausible for failure in self.failures):
            yield "one of the failures is in another unit. Give metres and radians."

    @property
    def predicts_worse(self) -> bool:
        """Whether the twin predicts held-out pushes worse than the nominal simulator, on average and for most."""
        tested = self.prediction
        if tested is None:
            return False
        return tested.after.position_mean > tested.before.position_mean and 2 * tested.better < tested.pushes

    def cuts(self, base: TaskSettings, obj: PushObject) -> Iterator[str]:
        """Yield a warning for each way in which training cannot follow the twin, or should not."""
        if self.predicts_worse:
            yield "This twin predicted unseen pushes worse than the default one. Fit more trials before relying on it."
        for name in ("pose_latency", "command_latency"):
            found = getattr(self, name)
            if found and found.mean > base.period:
                yield f"{name} is cut from {found.mean:.2f} s to one period, {base.period:g} s. Lower --rate for more."
        if self.com_x and self.com_y:
            com = np.array([self.com_x.mean, self.com_y.mean])
            if signed_distance(_corners(_stable_region(obj)), com).distance > 0:
                yield "The object would not stand firmly with the twin's centre of mass, so that is moved inwards."

    def settings(self, base: TaskSettings, obj: PushObject) -> TaskSettings:
        """The task `base`, with the twin's pusher and with its domain randomisation centred on what was measured."""
        settings = base.model_dump()
        settings["randomisation"] |= self._ranges(base, obj)
        if self.pusher_radius is not None:
            settings["pusher"]["radius"] = self.pusher_radius
        if any(getattr(self, name) for name in OFFSET_PARTS):
            settings["twin"]["correction"], settings["randomisation"]["offset"] = self._offset_and_range()
        failures = tuple(failure for failure in self.failures if _is_reachable(failure, base))
        settings["twin"]["focus"] = Focus(
            com=self._com_region(obj), situations=failures, feet=self.feet, learned_correction=self.learned_correction
        )
        return TaskSettings.model_validate(settings)

    def _ranges(self, base: TaskSettings, obj: PushObject) -> dict[str, tuple[float, float]]:
        """The ranges of `Randomisation` that the twin changes, apart from the offset."""
        ranges = {}
        for name, least_spread, bounds in (
            ("pose_latency", 0.03, (0.0, base.period)),
            ("command_latency", 0.025, (0.0, base.period)),
            ("tracking_lag", 0.025, (0.005, math.inf)),
            ("position_noise", 0.0005, (0.0, math.inf)),
            ("yaw_noise", 0.005, (0.0, math.inf)),
            ("rod_friction", 0.2, (0.05, math.inf)),
            ("rod_creep", 0.1, (0.0, _MOST_CREEP)),
        ):
            if found := getattr(self, name):
                ranges[name] = _around(found, least_spread, bounds)
        if self.support_radius:
            size = obj.gyration_radius
            low, high = _around(self.support_radius, 0.25 * size, (0.3 * size, math.inf))
            ranges["support_scale"] = low / size, high / size
        return ranges | self._weight_ranges(obj)

    def _weight_ranges(self, obj: PushObject) -> dict[str, tuple[float, float]]:
        """The ranges of mass and table friction. With no stated mass, the object's own is kept if it is plausible."""
        product = self.mass_times_friction
        mass = self.mass
        ranges = {}
        if product:
            least, most = _USUAL_FRICTIONS
            mass = mass or min(max(obj.mass, product.mean / most), product.mean / least)
            friction = Estimate(mean=product.mean / mass, sigma=product.sigma / mass)
            ranges["table_friction"] = _around(friction, 0.1 * friction.mean, FRICTIONS)
        if mass:
            ranges["mass_scale"] = 0.95 * mass / obj.mass, 1.05 * mass / obj.mass
        return ranges

    def _offset_and_range(self) -> tuple[Offset, tuple[Offset, Offset]]:
        """The measured offset, and the lower and upper bounds to train on. A part that is zero is not varied."""
        parts = [getattr(self, name) or Estimate(mean=0.0, sigma=0.0) for name in OFFSET_PARTS]
        means = np.array([part.mean for part in parts])
        spread = np.clip([2 * part.sigma for part in parts], _LEAST_OFFSET_SPREAD, _MOST_OFFSET_SPREAD)
        spread[means == 0] = 0.0
        return tuple(means.tolist()), (tuple(means - spread), tuple(means + spread))

    def _com_region(self, obj: PushObject) -> list[Point]:
        """A box around the centre of mass (CoM), moved in over the support if the object would tip."""
        if self.com_x is None or self.com_y is None:
            return []
        stable = _stable_region(obj)
        com = np.array([self.com_x.mean, self.com_y.mean])
        distance, outward = signed_distance(_corners(stable), com)
        com -= max(distance, 0.0) * outward
        reach = np.maximum(0.01, [2 * self.com_x.sigma, 2 * self.com_y.sigma])
        return _corners(shapely.box(*(com - reach), *(com + reach)) & stable)


def _around(found: Estimate, least_spread: float, bounds: tuple[float, float]) -> tuple[float, float]:
    """Two sigmas or `least_spread` to either side of the mean, within `bounds`."""
    least, most = bounds
    spread = max(2 * found.sigma, least_spread)
    middle = min(max(found.mean, least), most)
    return max(middle - spread, least), min(middle + spread, most)


def _corners(polygon: shapely.Polygon) -> list[Point]:
    """The polygon's corners, anticlockwise."""
    return shapely.orient_polygons(polygon).exterior.coords[:-1]


def _stable_region(obj: PushObject) -> shapely.Polygon:
    """Where the CoM can be with the object standing firmly."""
    firm = shapely.Polygon(obj.support).convex_hull.buffer(-0.005, join_style="mitre")
    return shapely.union(firm, shapely.Polygon(obj.com_region)).convex_hull


def _is_reachable(situation: Situation, settings: TaskSettings) -> bool:
    return all(settings.workspace.contains(*point[:2]) for point in (situation.start, situation.goal, situation.rod))


def read_twin(path: Path, obj: PushObject) -> Twin:
    """Read a twin file, and refuse one that was fitted to another object than `obj`."""
    twin = read_record(path, Twin, "Fix it (see docs/reference.md), or make it again with `phys2real fit`.")
    if twin.outline != outline_digest(obj):
        raise InputError(f"{path} was fitted to another object, {twin.object!r}. Fit a twin to logs of {obj.name}.")
    return twin
