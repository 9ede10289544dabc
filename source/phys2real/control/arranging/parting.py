"""Parting an object from those that it touches, by a short straight push.

A route cannot start from contact, and the push guard would hold back any push along a neighbour's side. So the object
is first slid clear, in a direction that leaves the pusher room behind it. If it has none that is free, as in a packed
block, it pushes the neighbours ahead of it along, which breaks the block into smaller groups.
"""

import math

import numpy as np
import shapely
from shapely import affinity

from phys2real.control.arranging.tabletop import Poses, Step, Tabletop, as_pose, gap_between, without
from phys2real.control.routing.plan import GOAL_GAP, edge_gap
from phys2real.geometry.arrays import Array
from phys2real.geometry.obstacles import ROD_MARGIN
from phys2real.geometry.poses import polar
from phys2real.objects.outline import corners_of
from phys2real.task.surroundings import Obstacle, largest_piece

TOUCHING = 0.01
"""An object that is nearer than this to another is parted from it before it goes anywhere [m]."""
FREED = 0.018
"""A parting move is over at this gap, which is enough for a route to start from [m]."""
PARTED = 0.025
"""An object is left at least this far from its neighbours, where there is room [m]."""
_AIMED_GAP = 0.04
_HEADINGS = polar(1.0, math.tau * np.arange(24) / 24)
_DISTANCES = np.arange(0.02, 0.33, 0.015)
_GRAZE = 0.003
"""An object may slide this deep through a neighbour's outline, since the poses are not exact [m]."""
_NUDGED_WITHIN = 0.03
"""A neighbour that is this near to the start of a parting move, or to its pusher, may be nudged [m]."""
_CARRYING_COST = 1.0


def touched(table: Tabletop, name: str, poses: Poses) -> list[str]:
    """Return the names of the objects that this one must be parted from."""
    return table.near(table.items[name].hull(poses[name]), without(poses, [name]), TOUCHING)


def parting_step(table: Tabletop, name: str, poses: Poses, towards: Array, may_carry: bool) -> Step | None:
    """Return the best straight push that takes an object clear of its neighbours, or None.

    Args:
        table: The objects.
        name: The one to push.
        poses: Where they all lie.
        towards: The point (2,) that it is bound for afterwards.
        may_carry: Whether it may push neighbours along, so that it is only parted from the rest.
    """
    item = table.items[name]
    bodies = {each: table.items[each].footprint(pose) for each, pose in poses.items()}
    steps = []
    for heading in _HEADINGS:
        behind = _pusher_behind(table, name, poses, heading)
        if behind is None:
            continue
        group = _group_ahead(bodies, name, heading)
        if (len(group) > 1 and not may_carry) or (distance := _way_out(table, group, poses, heading)) is None:
            continue
        ends = {each: as_pose(poses[each] + np.append(distance * heading, 0.0)) for each in group}
        cramped = max(0.03 - gap_between(behind, table.occupied(name, poses)), 0.0)
        cost = distance + 3 * cramped + _CARRYING_COST * (len(group) - 1)
        starts = shapely.GeometryCollection([behind, *(bodies[each] for each in group)])
        may_touch = tuple(table.near(starts, without(poses, [name]), _NUDGED_WITHIN))
        step = Step(name, "part", np.array([poses[name], ends.pop(name)]), cost, ends, may_touch)
        steps.append((cost + 0.5 * math.dist(item.centre(step.end), towards), step))
    return min(steps, key=lambda pair: pair[0])[1] if steps else None


def parting_layout(table: Tabletop, step: Step, poses: Poses) -> tuple[Obstacle, ...]:
    """Return the obstacles of a parting move. Its neighbours are cut back from its way."""
    way = table.items[step.name].sweep(np.array([poses[step.name], step.end]))
    layout = list(table.layout(poses, [step.name, *step.may_touch]))
    for name in without({name: poses[name] for name in step.may_touch}, step.carried):
        whole = table.obstacle(name, poses[name])
        cut = way.buffer(PARTED + whole.overhang(table.run.settings.pusher), quad_segs=2)
        rest = largest_piece(shapely.Polygon(whole.polygon).difference(cut))
        if rest.area > 1e-5:
            layout.append(Obstacle(polygon=corners_of(shapely.Polygon(rest.exterior), 32), height=whole.height))
    return tuple(layout)


def _pusher_behind(table: Tabletop, name: str, poses: Poses, heading: Array) -> shapely.Polygon | None:
    """The pusher's disc where it would push the object through its centroid along `heading`, or None if it cannot."""
    item, radius = table.items[name], table.run.settings.pusher.radius
    centre = item.centre(poses[name])
    line = shapely.LineString([centre - heading, centre + heading])
    crossing = shapely.get_coordinates(item.footprint(poses[name]).buffer(radius, quad_segs=3).intersection(line))
    x, y = crossing[(crossing @ heading).argmin()] - ROD_MARGIN * heading
    disc = shapely.Point(x, y).buffer(radius, quad_segs=3)
    fits = table.run.workspace.contains(x, y) and gap_between(disc, table.occupied(name, poses)) >= ROD_MARGIN
    return disc if fits else None


def _group_ahead(bodies: dict[str, shapely.Polygon], name: str, heading: Array) -> list[str]:
    """The object, and then those that the first centimetres of a push along `heading` would move too."""
    group = [name]
    for pushing in group:
        group += [
            other
            for other in bodies
            if other not in group and _runs_into(bodies[pushing], bodies[other], heading, 0.03)
        ]
    return group


def _runs_into(body: shapely.Polygon, other: shapely.Geometry, heading: Array, distance: float) -> bool:
    """Whether a body that has slid `distance` [m] along `heading` lies in another by more than a graze."""
    if not body.dwithin(other, distance):
        return False
    overlap = affinity.translate(body, *(distance * heading)).intersection(other).difference(body)
    return not overlap.buffer(-_GRAZE / 2, quad_segs=1).is_empty


def _way_out(table: Tabletop, group: list[str], poses: Poses, heading: Array) -> float | None:
    """How far a group must slide along `heading` to be clear of all else [m], or None if it meets something first."""
    rest = without(poses, group)
    if len(group) > 1 and not any(touched(table, each, rest | {each: poses[each]}) for each in group):
        return None
    occupied = table.occupied(group[0], rest)
    solid = shapely.union_all(occupied.geoms)
    fixed = table.occupied(group[0], {})
    items = [table.items[each] for each in group]
    starts = np.array([poses[each] for each in group])
    body = shapely.union_all([item.footprint(pose) for item, pose in zip(items, starts, strict=True)])
    hull = shapely.GeometryCollection([item.hull(pose) for item, pose in zip(items, starts, strict=True)])
    # A neighbour that is pushed along is not guarded, so it keeps a wide berth.
    berth = min(GOAL_GAP if len(group) == 1 else _AIMED_GAP, gap_between(hull, fixed))
    for distance in _DISTANCES.tolist():
        moved = affinity.translate(hull, *(distance * heading))
        if gap_between(moved, fixed) < berth or _runs_into(body, solid, heading, distance):
            return None
        ends = list(zip(items, starts + np.append(distance * heading, 0.0), strict=True))
        if gap_between(moved, occupied) >= _AIMED_GAP and all(item.accepts(end) for item, end in ends):
            edge = table.run.surroundings.table
            is_safe = not edge or all(edge_gap(edge, item.com_area, end) >= _AIMED_GAP for item, end in ends)
            return distance if is_safe else None
    return None
