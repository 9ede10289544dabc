"""Where the pusher comes down beside the object that it is to push.

A pusher on the wrong side must walk around the object, which takes several seconds. So each place on the object's rim
is rated by the quasi-static motion that a push along the normal would cause there. With the force f at r from the
centre of mass and the radius of gyration c, the object's twist is proportional to (f, r x f / c²). The best place is
the one whose twist is most nearly the wanted one, allowing for the flight there.
"""

from collections.abc import Sequence

import numpy as np
import shapely

from phys2real.control.arranging.tabletop import Item
from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.outlines import signed_distance
from phys2real.geometry.poses import Pose, cross, dot, length, to_base_frame, wrap
from phys2real.task.surroundings import Layout

LANDING_GAPS = (0.015, 0.011, 0.03, 0.05)
"""The gaps between the pusher and the object that are tried, in order [m]."""
_LEAST_GAP = 0.0105
"""The pusher lands at least this far from everything else [m]."""
_SPACING = 0.01
_WRONG_SIDE = 0.25
"""Landing where a push would do nothing useful costs as much as flying this far [m]."""
_FLIGHT_SHARE = 0.4
"""The pusher gains only this share of a shorter flight, since it rises and sinks on the way."""
_SHUNNED_WITHIN = 0.06


def choose_landing(
    item: Item,
    pose: Pose,
    towards: Array,
    com: Point,
    layout: Layout,
    pusher_xy: Array | None,
    shunned: Sequence[Array],
) -> Point | None:
    """Return the place for the pusher's centre, or None if there is no room for it beside the object.

    Args:
        item: The object.
        pose: Where it lies.
        towards: The pose (3,) that it is to be pushed to first.
        com: Its centre of mass, in its own frame [m].
        layout: Everything else on the table.
        pusher_xy: Where the pusher is now (2,), if that is known.
        shunned: Places (2,) from which pushes have stalled.
    """
    run, obj = item.run, item.run.obj
    pusher = run.settings.pusher
    reach = pusher.reach(min(obj.height, pusher.shape.overhang_height))
    others = shapely.GeometryCollection([shapely.Polygon(each.keep_out(pusher)) for each in layout])
    for gap in LANDING_GAPS:
        ring = item.footprint(pose).buffer(reach + gap, quad_segs=6).exterior
        points = shapely.line_interpolate_point(ring, np.arange(0.0, ring.length, _SPACING))
        room = np.ones(len(points)) if others.is_empty else shapely.distance(others, points) - pusher.radius
        is_free = (room >= _LEAST_GAP) & shapely.contains(run.workspace.region.buffer(-0.005), points)
        if is_free.any():
            break
    else:
        return None

    places = shapely.get_coordinates(points[is_free])
    start = np.array(pose)
    centre = to_base_frame(np.array(com), start)
    force = -signed_distance(to_base_frame(np.array(obj.outline), start), places).normal
    twist = np.column_stack([force, cross(places - centre, force) / obj.gyration_radius])
    turn = 0.0 if item.shape.is_round else wrap(towards[2] - start[2])
    wanted = np.append(to_base_frame(np.array(com), towards) - centre, obj.gyration_radius * turn)
    cost = _WRONG_SIDE * (1 - dot(twist, wanted) / (length(twist) * length(wanted))) + (0.02 - room[is_free]).clip(
        min=0
    )
    if pusher_xy is not None:
        cost += _FLIGHT_SHARE * length(places - pusher_xy)
    for place in shunned:
        cost += 2 * _WRONG_SIDE * (length(places - place) < _SHUNNED_WITHIN)
    x, y = places[cost.argmin()].tolist()
    return x, y
