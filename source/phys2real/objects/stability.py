"""Whether a pusher can push an object without missing it, hitting it with the wrist, wedging on it or tipping it.

The policies and the planar engine know only an outline, so they show none of these. `eval`, the demo, `deploy` and
`Controller.load` all ask here. Lengths are in metres.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import shapely

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.objects import hand
from phys2real.objects.leaning import OVERTURNED, Body, Profile, Pushes, leans, pushes_on, sliding_force
from phys2real.objects.model import PushObject, read_surface
from phys2real.objects.outline import Corners, Moments, plausible_coms, volume_covariance
from phys2real.objects.pusher import LEAST_CLEARANCE, LONGEST_ROD, OVERHEAD_MARGIN, TIP_CLEARANCE, Pusher

TABLE_FRICTION = (0.3, 0.7)
"""The range that a task has by default."""
FORCE_LIMIT = 20.0
"""The force at which a cell stops the arm by default [N]."""
LEAST_OVERLAP = 0.002
"""An object must rise this far above the pusher's tip, to allow for the arm's error in height."""
MOST_MISSES = 1 / 3
"""The share of the object's sides that a raised tip may pass over."""
MOST_LEAN = math.radians(5)
MOST_LEANING_SHARE = 0.01
"""An object is refused if a greater share of pushes leans it by more than `MOST_LEAN`. A trial has dozens of pushes."""
WEDGING_ANGLE = math.atan(0.8) / 2
"""Fingers that stick to an edge may press anywhere in their friction cone. They are taken to press this far below its
axis, which is half of the widest cone that a task has by default [rad]."""
GRAVITY = 9.81
_SAMPLES = 6000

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
    """Changes, each of which is enough, in words that start with a verb."""
    import_options: tuple[str, ...] = ()
    """For each of the remedies that is to import the mesh again, the options of `import` that it names."""

    def __str__(self) -> str:
        remedies = ", or ".join(self.remedies)
        return f"{self.cause} {remedies[:1].upper()}{remedies[1:]}."


class _Setup(NamedTuple):
    pusher: Pusher
    clearance: float
    table_friction: tuple[float, float]
    force_limit: float


def require_pushable(
    obj: PushObject,
    folder: Path | None,
    pusher: Pusher,
    clearance: float = TIP_CLEARANCE,
    *,
    table_friction: tuple[float, float] = TABLE_FRICTION,
    force_limit: float = FORCE_LIMIT,
) -> None:
    """Raise `InputError`, with the cause and the remedies, if `find_hazard` finds one. The arguments are the same."""
    if hazard := find_hazard(obj, folder, pusher, clearance, table_friction=table_friction, force_limit=force_limit):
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
    """What would go wrong in pushing the object, or None if it will slide.

    Args:
        obj: The object, whose centre of mass (CoM) may be anywhere in its `com_region`.
        folder: The object's folder. Without one, or without a mesh in it, the object is a prism of its outline.
        pusher: The rod or the Hand.
        clearance: The height of the pusher's tip above the table.
        table_friction: The least and the greatest coefficient of friction between the object and the table.
        force_limit: The force at which the arm stops [N].
    """
    triangles = None if folder is None else read_surface(obj, folder)
    surface = _walls(obj.outline, obj.height) if triangles is None else triangles
    body = Body(surface, obj.support, obj.com_region, obj.centroid[2], obj.mass)
    setup = _Setup(pusher, clearance, table_friction, force_limit)
    hazard = _first_hazard(obj.name, obj.height, body, setup)
    if hazard is None:
        return None
    reimports = [] if triangles is None else _other_side(obj, body, setup)
    if hazard.kind == "tips":
        reimports += _narrower_com(obj, body, setup)
    remedies = (*_other_setups(obj, body, setup), *(words for words, _ in reimports))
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
    """The hazard of an object that the tip passes over, or that the wrist or the palm meets; without remedies."""
    if height < clearance + LEAST_OVERLAP - 1e-6:
        passes = f"the pusher's tip passes {1000 * clearance:g} mm above the table"
        return Hazard("missed", f"{name} is {1000 * height:.1f} mm high, and {passes}, so it would miss it.")
    tallest = pusher.tallest_object(clearance)
    if height <= tallest + 1e-6:
        return None
    if pusher.kind == "hand":
        limit = f"the Hand's palm clears only {1000 * tallest:g} mm"
        return Hazard("too tall", f"{name} is {1000 * height:.1f} mm tall, and {limit}.")
    limit = f"with a rod of {100 * pusher.length:g} cm the arm's wrist clears only {100 * tallest:g} cm"
    return Hazard("too tall", f"{name} is {100 * height:.1f} cm tall, and {limit}.")


def _first_hazard(name: str, height: float, body: Body, setup: _Setup) -> Hazard | None:
    if hazard := height_hazard(name, height, setup.pusher, setup.clearance):
        return hazard
    pushes = pushes_on(body, setup.pusher.radius, (TIP_CLEARANCE, setup.clearance))
    profiles = _profiles(setup.pusher, setup.clearance)
    return (
        _missing(name, pushes, setup)
        or _wedging(name, body, pushes, profiles[0], setup)
        or next(filter(None, (_tipping(name, body, pushes, profile, setup) for profile in profiles)), None)
    )


def _profiles(pusher: Pusher, clearance: float) -> list[Profile]:
    """A rod's side, or the Hand's: first that on which its fingers widen, and then their flat one."""
    if pusher.kind == "rod":
        return [Profile((clearance, clearance + pusher.length), (pusher.radius, pusher.radius))]
    heights, thicknesses, widths = np.array([hand.FINGERTIPS[0], *hand.FINGERS]).T
    return [Profile((clearance + heights).tolist(), (size / 2).tolist()) for size in (widths, thicknesses)]


def _missing(name: str, pushes: Pushes, setup: _Setup) -> Hazard | None:
    """The outline is what a tip at the usual height meets. A higher one may pass over much of that."""
    usual, raised = (pushes.contacts(Profile((z, 1.0), (0, 0))) for z in (TIP_CLEARANCE, setup.clearance))
    later = ((raised - usual)[:, :2] * pushes.headings).sum(axis=1)
    is_missed = np.isfinite(usual[:, 0]) & ~(later < setup.pusher.radius)
    share = np.average(is_missed, weights=pushes.widths)
    if share <= MOST_MISSES:
        return None
    tip = f"The pusher's tip, {1000 * setup.clearance:g} mm above the table,"
    return Hazard("missed", f"{tip} would pass over {share:.0%} of the edge of {name}.")


def _wedging(name: str, body: Body, pushes: Pushes, profile: Profile, setup: _Setup) -> Hazard | None:
    """Fingers that widen upwards bear down on an edge, which adds to the friction that they must overcome."""
    heights = np.nan_to_num(pushes.contacts(profile)[:, 2])
    # From the first 3 mm of the widening, the Hand rides up and off the edge before the force is great.
    widening = profile.slope(heights[heights > setup.clearance + hand.FINGERS[1].height]).max(initial=0.0)
    slope = math.tan(math.atan(widening) + WEDGING_ANGLE)
    force = GRAVITY * body.mass * sliding_force(max(setup.table_friction), slope) * math.hypot(1, slope)
    if widening == 0 or force <= setup.force_limit:
        return None
    return Hazard(
        "wedges",
        f"The Hand's fingers widen upwards, and may wedge on the top edge of {name} with more than the "
        f"{setup.force_limit:g} N at which the arm stops.",
    )


def _tipping(name: str, body: Body, pushes: Pushes, profile: Profile, setup: _Setup) -> Hazard | None:
    """Try pushes all around the object, each with its own CoM and friction. The draws are always the same."""
    random = np.random.default_rng(0)
    chosen = random.choice(len(pushes.widths), _SAMPLES, p=pushes.widths / pushes.widths.sum())
    frictions = random.uniform(min(setup.table_friction), max(setup.table_friction), _SAMPLES)
    angles = leans(body, pushes.rows(chosen), profile, _points_in(body.com_region, random), frictions)
    if np.mean(angles > MOST_LEAN) <= MOST_LEANING_SHARE:
        return None
    angle = np.quantile(angles, 1 - MOST_LEANING_SHARE)
    if angle > OVERTURNED - MOST_LEAN:
        return Hazard(
            "tips", f"A push may roll or topple {name}: its base is too narrow for where the pusher meets it."
        )
    cause = f"A push may lean {name} by {math.degrees(angle):.0f}° and topple it: the pusher meets it high up."
    return Hazard("tips", cause)


def _points_in(convex: Corners, random: np.random.Generator) -> Array:
    """`_SAMPLES` points (n, 2) that are uniform over a convex polygon."""
    apex, *others = np.array(convex)
    sides = np.stack([others[:-1], others[1:]], axis=1) - apex
    areas = np.abs(np.linalg.det(sides))
    weights = random.dirichlet(np.ones(3), _SAMPLES)[:, None, :2]
    return apex + (weights @ sides[random.choice(len(areas), _SAMPLES, p=areas / areas.sum())])[:, 0]


def _other_setups(obj: PushObject, body: Body, setup: _Setup) -> Iterator[str]:
    """A rod that is long enough, or a lower tip, if the object could then be pushed."""
    pusher = setup.pusher
    length = math.ceil(100 * (obj.height + OVERHEAD_MARGIN - setup.clearance) - 1e-4) / 100
    if (pusher.kind == "hand" or length > pusher.length) and length <= LONGEST_ROD:
        rod = Pusher(length=max(length, Pusher().length)) if pusher.kind == "hand" else pusher
        rod = rod.model_copy(update={"length": max(length, rod.length)})
        if _first_hazard(obj.name, obj.height, body, setup._replace(pusher=rod)) is None:
            yield f"push it with a rod of {100 * rod.length:g} cm (in the task's [pusher], or the cell's [rod])"
    clearance = min(math.floor(2000 * (obj.height - LEAST_OVERLAP) + 1e-3) / 2000, TIP_CLEARANCE)
    is_lower = LEAST_CLEARANCE <= clearance < setup.clearance
    if is_lower and _first_hazard(obj.name, obj.height, body, setup._replace(clearance=clearance)) is None:
        yield f"set clearance = {clearance:g} in the cell file of `deploy`"


def _other_side(obj: PushObject, body: Body, setup: _Setup) -> list[tuple[str, str]]:
    """The first other resting side on which the object could be pushed, if any: in words, and as `import`'s options."""
    from phys2real.objects.resting import other_sides  # it needs trimesh, which is slow to import

    for side in other_sides(obj, body):
        if _first_hazard(obj.name, side.body.height, side.body, setup) is None:
            return [(side.words + ("" if obj.source is None else f" ({_importing(obj, side.options)})"), side.options)]
    return []


def _narrower_com(obj: PushObject, body: Body, setup: _Setup) -> list[tuple[str, str]]:
    """Importing with a smaller region for the CoM, if only CoMs far from the centroid would tip the object."""
    if obj.source is None:
        return []
    spread = Moments(np.array(obj.centroid[:2]), volume_covariance(obj.unit_inertia)[:2, :2])
    for deviations in (0.5, 0.2):
        region = plausible_coms(spread, shapely.Polygon(obj.support).convex_hull, deviations)
        narrower = body._replace(com_region=tuple(region.exterior.coords[:-1]))
        if _first_hazard(obj.name, obj.height, narrower, setup) is None:
            options = f"--com-range {deviations:g}"
            return [(f"if its weight is evenly spread, {_importing(obj, options)}", options)]
    return []


def _importing(obj: PushObject, options: str) -> str:
    return f"`import` {obj.mesh_to_import.file} with {options}"
