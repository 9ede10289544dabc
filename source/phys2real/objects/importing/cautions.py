"""Warnings about shapes that will not push well."""

import math
from collections.abc import Iterator

import numpy as np
import shapely
import trimesh

from phys2real.geometry.arrays import Array
from phys2real.objects.importing.resting import FIRM_TIP_ANGLE, tip_angle
from phys2real.objects.model import PushObject
from phys2real.objects.pusher import TIP_CLEARANCE, Pusher

MAX_TABLE_FRICTION = 0.7
"""The most that training draws by default."""
MIN_HEIGHT = 2 * TIP_CLEARANCE
MAX_LENGTH = 0.40
"""The longest object that the rod can get around in a workspace 50 cm deep [m]."""
MIN_DENSITY = 10.0
MAX_DENSITY = 23_000.0
"""Plausible densities run from light foam to the heaviest metal [kg/m³]."""


def _rolls(hull: Array, com: Array) -> bool:
    """Whether the centre of mass stays level while the object turns over by 45°, one way or another."""
    tilt, heading = np.meshgrid(np.radians(np.arange(0, 46, 5)), np.radians(np.arange(0, 360, 2)))
    downs = np.stack([np.sin(tilt) * np.cos(heading), np.sin(tilt) * np.sin(heading), -np.cos(tilt)], axis=-1)
    heights = np.array([((hull - com) @ down.T).max(axis=0) for down in downs])
    return bool((np.ptp(heights, axis=1) < 0.04 * com[2]).any())


def _rolls_about_its_length(hull: Array, com: Array) -> bool:
    """The same for a slender object, for which the heading must be exact, and whose ends may dip as it turns."""
    along, *_ = np.linalg.svd(hull[:, :2] - hull[:, :2].mean(axis=0), full_matrices=False).Vh
    lengthwise, sideways = ((hull - com)[:, :2] @ np.array([along, (-along[1], along[0])]).T).T
    dips = np.radians(np.arange(-5, 5.01, 0.05))
    for direction in (1, -1):
        heights = []
        for turn in direction * np.radians(np.arange(0, 46, 5)):
            depths = sideways * np.sin(turn) + (com[2] - hull[:, 2]) * np.cos(turn)
            heights.append((np.outer(np.cos(dips), depths) + np.outer(np.sin(dips), lengthwise)).max(axis=1).min())
        if np.ptp(heights) < 0.06 * com[2]:
            return True
    return False


def _leaning_friction(hull: Array, support: Array, com: Array) -> float:
    """The least table friction at which the rod can get under the object by pushing on an overhang, such as a lip.

    A push at height h leans the object once friction times h exceeds the way from the centre of mass to the far edge of
    the `support` (n, 2). It leans until the rod meets its foot, which by then may have risen above the rod's tip.
    """
    headings = np.radians(np.arange(0, 360, 5))
    sides = np.stack([np.cos(headings), np.sin(headings)])
    reaches = hull[:, :2] @ sides
    contact_height = hull[reaches.argmax(axis=0), 2]
    near_edge = (support @ sides).max(axis=0)
    far_edge = (support @ sides).min(axis=0)
    lean = np.arctan2(reaches.max(axis=0) - near_edge, contact_height)
    foot_rise = (near_edge - far_edge) * np.sin(lean)
    lever = com[:2] @ sides - far_edge
    is_overhung = (foot_rise > TIP_CLEARANCE) & (contact_height > TIP_CLEARANCE)
    return float(np.min(lever[is_overhung] / contact_height[is_overhung], initial=np.inf))


def pushing_cautions(
    obj: PushObject, solid: trimesh.Trimesh, hull: Array, is_lowest: bool, is_inverted: bool
) -> Iterator[str]:
    """A warning for each thing that will hinder pushing. `solid` and its `hull` (n, 3) are in the object's frame.

    The last two say whether it lies as low as it can, and upside down, so that neither is advised again.
    """
    lower_it = "It lies as low as it can." if is_lowest else "Try --lay-flat."
    com = np.array(obj.centroid)
    outline = shapely.Polygon(obj.outline)
    angle = tip_angle(hull, com)
    if _rolls(hull, com) or _rolls_about_its_length(hull, com):
        yield "It rolls, and training assumes that it slides. Stand it on a flat side (--up), or fix it to a base."
    elif angle < FIRM_TIP_ANGLE:
        yield f"It tips over at a tilt of {math.degrees(angle):.0f}°, so a push may topple it. {lower_it}"
    elif (friction := _leaning_friction(hull, np.array(obj.support), com)) < MAX_TABLE_FRICTION:
        yield (
            f"It overhangs its foot, so the rod meets it high up. On a table of friction {friction:.2f} or more it "
            "leans and may topple, which planar training does not show. Check it with `eval --engine isaaclab`"
            + ("." if is_inverted else ", or try --upside-down.")
        )
    if obj.height < MIN_HEIGHT:
        yield (
            f"It is too flat for the rod: {1000 * obj.height:.1f} mm high, and the rod's tip passes "
            f"{1000 * TIP_CLEARANCE:g} mm above the table. Fix it to a thicker base."
        )
    if obj.height > TIP_CLEARANCE + Pusher().length:
        yield f"It is taller than the {100 * Pusher().length:g} cm rod, so the arm's wrist may hit it. {lower_it}"
    if shapely.Polygon(obj.support).area > 3 * outline.convex_hull.area:
        yield "It stands on a sheet much wider than itself. If that is the table, crop it out of the mesh."
    length = 2 * shapely.minimum_bounding_radius(shapely.multipoints(hull[:, :2]))
    if length > MAX_LENGTH:
        yield (
            f"It is too large for the workspace: {100 * length:.0f} cm across, and the rod can get around about "
            f"{100 * MAX_LENGTH:g} cm. Check --units."
        )
    away = outline.convex_hull.distance(shapely.Point(0, 0))
    if away > 0.05:
        yield f"Its origin is {100 * away:.0f} cm outside it, and goals are set for the origin. Leave --keep-frame out."
    density = obj.mass / solid.volume
    if not MIN_DENSITY < density < MAX_DENSITY:
        yield f"Its density would be {density:,.0f} kg/m³. Check --units, and that --mass is in kilograms."
