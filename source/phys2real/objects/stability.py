"""The stability check: whether a pusher can slide an object, and what to change if it cannot.

The policies and the planar engine know only an object's outline, and assume that it slides. So `eval`, `demo`,
`deploy` and `Controller.load` first check its mesh against the pusher's shape. There are four hazards:

- missed: the object, or much of its edge, rises less than `LEAST_OVERLAP` above the tip; or a raised tip passes over
  too much of its edge.
- too tall: the object comes within `OVERHEAD_MARGIN` of the wrist or the palm.
- wedges: a pusher that widens upwards bears down so hard on the top edge that sliding exceeds the force limit.
- tips: too many of 6,000 random pushes lean the object, or any overturns it, by the quasi-static model in `leaning.py`;
  or it is so slender that the slowest push may rock it over, by `rocking.py`.

Every remedy that a refusal names has passed the same check. The check knows nothing of liquids, of a marker on top of
the object, or of seams in the table. Lengths are in metres.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import shapely

from phys2real.core.errors import InputError
from phys2real.core.terminal import note
from phys2real.geometry.arrays import Array, Corners
from phys2real.objects.leaning import OVERTURNED, Body, Profile, StraightPushes, leans, pushes_on, sliding_force
from phys2real.objects.model import PushObject, read_surface
from phys2real.objects.outline import Moments, plausible_coms, volume_covariance
from phys2real.objects.pusher import LONGEST_ROD, OVERHEAD_MARGIN, TIP_CLEARANCE, Pusher
from phys2real.objects.rocking import LEAST_SPEED, steady_speed

TABLE_FRICTION = (0.3, 0.7)
"""A task's default range for the coefficient of friction between the object and the table."""
FORCE_LIMIT = 20.0
"""A cell's default limit on the force at the pusher [N]."""
LEAST_OVERLAP = 0.002
"""An object must rise this far above the pusher's tip, to allow for the arm's error in height [m]."""
_LEAST_ADVISED_CLEARANCE = 0.002
"""By that same error, a lower tip would scrape the table [m]."""
MOST_MISSES = 1 / 3
"""An object is refused if a raised tip passes over a larger fraction of its perimeter."""
MOST_GRAZES = 0.2
"""An object is refused if a larger fraction of its perimeter is so low that the tip may ride up on it and drag it."""
MOST_LEAN = math.radians(5)
MOST_LEANING_SHARE = 0.01
"""An object is refused if a larger fraction of pushes leans it beyond `MOST_LEAN`. A trial has dozens of pushes."""
WEDGING_ANGLE = math.atan(0.8) / 2
"""A pusher that sticks to an edge can press in any direction within its friction cone. The check assumes this angle
below the cone's axis, which is half the angle of the widest cone in a default task [rad].
"""
GRAVITY = 9.81
_SAMPLES = 6000
_RIDING_OVERLAP = 0.005
"""A low lip that is narrower than this gives the tip nothing to ride on [m]."""

type HazardKind = Literal["missed", "too tall", "wedges", "tips"]

_LAST_RESORTS: dict[HazardKind, str] = {
    "missed": "fix it on a thicker base, and push the two as one object",
    "too tall": "lay it down, fixed to a flat base if it rolls, and push that as a new object",
    "wedges": "push a lighter object",
    "tips": "fix it to a wide, flat base, and push the two as one object",
}


class Hazard(NamedTuple):
    """Why an object cannot be pushed, and what would work."""

    kind: HazardKind
    cause: str
    """A sentence that names the object."""
    remedies: tuple[str, ...] = ()
    """Alternative changes, each of which is enough, as phrases that start with a verb."""
    import_options: tuple[str, ...] = ()
    """The options of `import`, for each remedy that consists in importing the mesh again."""

    def __str__(self) -> str:
        remedies = ", or ".join(self.remedies)
        return f"{self.cause} {remedies[:1].upper()}{remedies[1:]}."


class _Setup(NamedTuple):
    pusher: Pusher
    clearance: float
    table_friction: tuple[float, float]
    force_limit: float

    @property
    def sure_height(self) -> float:
        """The pusher surely meets whatever rises this high, less a little for a mesh's rounding [m]."""
        return self.clearance + LEAST_OVERLAP - 1e-4


def require_pushable(
    obj: PushObject,
    folder: Path | None,
    pusher: Pusher,
    clearance: float = TIP_CLEARANCE,
    *,
    table_friction: tuple[float, float] = TABLE_FRICTION,
    force_limit: float = FORCE_LIMIT,
    push_anyway: bool = False,
) -> None:
    """Refuse an object that cannot be pushed, with an `InputError` that gives the cause and the remedies.

    Args:
        obj: The object.
        folder: The object's folder, which holds its mesh; or None, for a prism of its outline.
        pusher: The pusher.
        clearance: Height of the pusher's tip above the table [m].
        table_friction: The least and the greatest coefficient of friction between the object and the table.
        force_limit: The force at which the arm stops [N].
        push_anyway: Only print a warning.
    """
    hazard = find_hazard(obj, folder, pusher, clearance, table_friction=table_friction, force_limit=force_limit)
    if hazard and push_anyway:
        note(f"Warning: {hazard}")
    elif hazard:
        raise InputError(f"{hazard} To push it as it is, give --push-anyway (in Python, push_anyway=True).")


def find_hazard(
    obj: PushObject,
    folder: Path | None,
    pusher: Pusher,
    clearance: float = TIP_CLEARANCE,
    *,
    table_friction: tuple[float, float] = TABLE_FRICTION,
    force_limit: float = FORCE_LIMIT,
) -> Hazard | None:
    """Find what would go wrong in pushing the object, with remedies; or return None if it will slide.

    Args:
        obj: The object, whose centre of mass (CoM) may be anywhere in its `com_region`.
        folder: The object's folder. Without one, or without a mesh in it, the object is a prism of its outline.
        pusher: The pusher.
        clearance: Height of the pusher's tip above the table [m].
        table_friction: The least and the greatest coefficient of friction between the object and the table.
        force_limit: The force at which the arm stops [N].
    """
    triangles = None if folder is None else read_surface(obj, folder)
    surface = _walls(obj.outline, obj.height) if triangles is None else triangles
    body = Body(surface, obj.support, obj.com_region, obj.centroid[2], obj.mass)
    setup = _Setup(pusher, clearance, table_friction, force_limit)
    hazard = _first_hazard(obj, body, setup)
    if hazard is None:
        return None
    reimports = [] if triangles is None else _other_side(obj, body, setup)
    if hazard.kind == "tips":
        reimports += _narrower_com(obj, body, setup)
    remedies = (*_other_setups(obj, body, setup, hazard.kind), *(words for words, _ in reimports))
    import_options = tuple(options for _, options in reimports)
    return hazard._replace(remedies=remedies or (_LAST_RESORTS[hazard.kind],), import_options=import_options)


def _walls(outline: Corners, height: float) -> Array:
    """The triangles (n, 3, 3) of a prism's sides."""
    bottom = np.pad(outline, ((0, 0), (0, 1)))
    top = bottom + np.array([0, 0, height])
    next_bottom, next_top = np.roll(bottom, -1, axis=0), np.roll(top, -1, axis=0)
    return np.concatenate(
        [np.stack([bottom, next_bottom, top], axis=1), np.stack([next_bottom, next_top, top], axis=1)]
    )


def height_hazard(name: str, height: float, pusher: Pusher, clearance: float = TIP_CLEARANCE) -> Hazard | None:
    """Check the height alone: the tip may pass over the object, or the wrist or the palm may hit it.

    Args:
        name: The object's name, for the message.
        height: The object's height [m].
        pusher: The pusher.
        clearance: Height of the pusher's tip above the table [m].

    Returns:
        The hazard, without remedies; or None.
    """
    if height < clearance + LEAST_OVERLAP - 1e-6:
        passes = f"the pusher's tip passes {1000 * clearance:g} mm above the table"
        return Hazard("missed", f"{name} is {1000 * height:.1f} mm high, and {passes}, so it would miss it.")
    tallest = pusher.tallest_object(clearance)
    if height <= tallest + 1e-6:
        return None
    limit = f"{pusher.shape.overhang_name} clears only {100 * tallest:g} cm"
    return Hazard("too tall", f"{name} is {100 * height:.1f} cm tall, and {limit}.")


def _first_hazard(obj: PushObject, body: Body, setup: _Setup) -> Hazard | None:
    name = obj.name
    if hazard := height_hazard(name, obj.height, setup.pusher, setup.clearance):
        return hazard
    speed = steady_speed(obj, setup.pusher)
    if LEAST_SPEED <= speed < math.inf:
        body = body._replace(jerk=0.0)
    profiles = _profiles(setup.pusher, setup.clearance)
    pushes = pushes_on(body, setup.pusher.radius, profiles[0], (TIP_CLEARANCE, setup.clearance, setup.sure_height))
    return (
        _missing(name, pushes, setup)
        or _wedging(name, body, pushes, profiles[0], setup)
        or next(filter(None, (_tipping(name, body, pushes, profile, setup) for profile in profiles)), None)
        or _rocking(name, speed)
    )


def _profiles(pusher: Pusher, clearance: float) -> list[Profile]:
    """The side profile of the pusher. One that is not round has two: its wide side, and then its narrow side."""
    sections = dict.fromkeys(section for part in pusher.shape.working_parts for section in part.sections)
    heights, thicknesses, widths = np.array(list(sections)).T
    heights[1:] += 1e-6 * (np.diff(heights) == 0)  # a step in the side must have a finite slope
    sizes = [widths] if (widths == thicknesses).all() else [widths, thicknesses]
    return [Profile((clearance + heights).tolist(), (size / 2).tolist()) for size in sizes]


def _missing(name: str, pushes: StraightPushes, setup: _Setup) -> Hazard | None:
    """Check that the tip meets the outline, which was measured for a tip at the default height, and meets it surely."""

    def share_between(low: float, high: float, overlap: float) -> float:
        """The share of the pushes in which a tip at the height `high` gets `overlap` over what one at `low` meets."""
        lower, upper = (pushes.contacts(Profile((z, 1.0), (0, 0))).points for z in (low, high))
        later = ((upper - lower)[:, :2] * pushes.headings).sum(axis=1)
        return float(np.average(np.isfinite(lower[:, 0]) & ~(later < overlap), weights=pushes.widths))

    tip = f"The pusher's tip, {1000 * setup.clearance:g} mm above the table,"
    if (share := share_between(TIP_CLEARANCE, setup.clearance, setup.pusher.radius)) > MOST_MISSES:
        return Hazard("missed", f"{tip} would pass over {share:.0%} of the edge of {name}.")
    if (share := share_between(setup.clearance, setup.sure_height, _RIDING_OVERLAP)) > MOST_GRAZES:
        return Hazard("missed", f"{tip} would only graze {share:.0%} of the edge of {name}, and may ride up on it.")
    return None


def _wedging(name: str, body: Body, pushes: StraightPushes, profile: Profile, setup: _Setup) -> Hazard | None:
    """Check the force needed if the pusher bears down on the top edge, which adds to the friction on the table."""
    points, slopes = pushes.contacts(profile)
    shape = setup.pusher.shape
    widening = slopes[points[:, 2] > setup.clearance + shape.wedging_height].max(initial=0.0)
    slope = math.tan(math.atan(widening) + WEDGING_ANGLE)
    force = GRAVITY * body.mass * sliding_force(max(setup.table_friction), slope) * math.hypot(1, slope)
    if widening == 0 or force <= setup.force_limit:
        return None
    return Hazard(
        "wedges",
        f"The side of {shape.description} widens upwards, and may wedge on the top edge of {name} with more than the "
        f"{setup.force_limit:g} N at which the arm stops.",
    )


def _tipping(name: str, body: Body, pushes: StraightPushes, profile: Profile, setup: _Setup) -> Hazard | None:
    """Try pushes from all sides, each with a random CoM and friction. The seed is fixed, so the verdict repeats."""
    random = np.random.default_rng(0)
    chosen = random.choice(len(pushes.widths), _SAMPLES, p=pushes.widths / pushes.widths.sum())
    frictions = random.uniform(min(setup.table_friction), max(setup.table_friction), _SAMPLES)
    angles = leans(body, pushes.rows(chosen), profile, _points_in(body.com_region, random), frictions)
    usual, worst = np.quantile(angles, (1 - MOST_LEANING_SHARE, 1))
    if MOST_LEAN < usual <= OVERTURNED - MOST_LEAN:
        cause = f"A push may lean {name} by {math.degrees(usual):.0f}° and topple it: the pusher meets it high up."
        return Hazard("tips", cause)
    if worst > OVERTURNED - MOST_LEAN:
        cause = f"A push may roll or topple {name}: its base is too narrow for where the pusher meets it."
        return Hazard("tips", cause)
    return None


def _rocking(name: str, speed: float) -> Hazard | None:
    if speed >= LEAST_SPEED:
        return None
    return Hazard("tips", f"Even a push at {100 * LEAST_SPEED:g} cm/s may rock {name} over: its base is too narrow.")


def _points_in(convex: Corners, random: np.random.Generator) -> Array:
    """`_SAMPLES` points (n, 2) that are uniform over a convex polygon."""
    apex, *others = np.array(convex)
    sides = np.stack([others[:-1], others[1:]], axis=1) - apex
    areas = np.abs(np.linalg.det(sides))
    weights = random.dirichlet(np.ones(3), _SAMPLES)[:, None, :2]
    return apex + (weights @ sides[random.choice(len(areas), _SAMPLES, p=areas / areas.sum())])[:, 0]


def _other_setups(obj: PushObject, body: Body, setup: _Setup, kind: HazardKind) -> Iterator[str]:
    """The remedies that change the cell: the foot, the shortest rod or the highest tip that passes the check."""

    def passes_with(pusher: Pusher) -> bool:
        is_other = pusher != setup.pusher and pusher.length <= LONGEST_ROD
        return is_other and _first_hazard(obj, body, setup._replace(pusher=pusher)) is None

    if passes_with(Pusher(kind="foot")):
        yield 'push it with the foot (kind = "foot" in the [pusher] of the task or the cell; in Python, pusher="foot")'
    length = math.ceil(100 * (obj.height + OVERHEAD_MARGIN - setup.clearance) - 1e-4) / 100
    rod = setup.pusher if setup.pusher.kind == "rod" else Pusher()
    rod = rod.model_copy(update={"length": max(length, rod.length)})
    if passes_with(rod):
        yield f"push it with a rod of {100 * rod.length:g} cm (in the [pusher] of the task or the cell)"
    highest = min(math.floor(2000 * (obj.height - LEAST_OVERLAP) + 1e-3) / 2000, TIP_CLEARANCE)
    for clearance in (highest, _LEAST_ADVISED_CLEARANCE) if kind == "missed" else (highest,):
        is_lower = _LEAST_ADVISED_CLEARANCE <= clearance < setup.clearance
        if is_lower and _first_hazard(obj, body, setup._replace(clearance=clearance)) is None:
            yield f"set clearance = {clearance:g} in the cell file of `deploy`"
            return


def _other_side(obj: PushObject, body: Body, setup: _Setup) -> list[tuple[str, str]]:
    """The first other resting pose that passes the check, if any: as a remedy, and as options of `import`."""
    from phys2real.objects.resting import other_sides  # it needs trimesh, which is slow to import

    for side in other_sides(obj, body):
        if _first_hazard(side.obj, side.body, setup) is None:
            return [(side.words + ("" if obj.source is None else f" ({_importing(obj, side.options)})"), side.options)]
    return []


def _narrower_com(obj: PushObject, body: Body, setup: _Setup) -> list[tuple[str, str]]:
    """The remedy of a smaller --com-range, if only CoMs far from the centroid make the object tip."""
    if obj.source is None:
        return []
    spread = Moments(np.array(obj.centroid[:2]), volume_covariance(obj.unit_inertia)[:2, :2])
    for deviations in (0.5, 0.2):
        region = plausible_coms(spread, shapely.Polygon(obj.support).convex_hull, deviations)
        narrower = obj.model_copy(update={"com_region": tuple(region.exterior.coords[:-1])})
        if _first_hazard(narrower, body._replace(com_region=narrower.com_region), setup) is None:
            options = f"--com-range {deviations:g}"
            return [(f"if its weight is evenly spread, {_importing(obj, options)}", options)]
    return []


def _importing(obj: PushObject, options: str) -> str:
    return f"`import` {obj.mesh_to_import.file} with {options}"
