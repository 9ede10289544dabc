"""How far a push leans an object over, by quasi-static mechanics. Lengths are in metres; the table is at z = 0.

While an object slides, the table's friction balances the pusher's horizontal force F. The two are a couple of F times
the height h of the contact, which moves the centre of pressure from below the centre of mass (CoM) by F h / W, where W
is the weight. Once that point leaves the support polygon, the object leans. Leaning moves the contact, the CoM and the
support. An upright wall is then met at its foot, and stops at once; a cup leans until the pusher meets its foot; and a
cylinder never stops. The upper edge of a pusher's foot also lifts a wall that flares out over it. `leans` follows that
process for pushes from all sides.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely

from phys2real.geometry.arrays import Array, Corners
from phys2real.geometry.poses import cross, polar

ROD_FRICTION_ANGLE = math.atan(0.5)
"""A push may be this far from the surface's normal before the pusher slides off [rad]."""
LEAST_ROD_FRICTION = 0.2
"""The friction with which the pusher holds a tipping object down, at the least."""
PRESSURE_MARGIN = 0.002
"""The centre of pressure is taken to be this much farther out: real supports are uneven, and sliding chatters [m]."""
JERK = 0.08
"""The same margin for a tall object, as a share of its CoM's height: the pusher's acceleration over that of gravity."""
OVERTURNED = math.radians(30)
"""An object that leans this far is followed no further [rad]."""
_HEADINGS = 36
_LEVELS = 32
_LANES = 96
"""The side views' width in pixels. Every `_LANES_APART`-th of their columns is a line of pushing."""
_LANES_APART = 3
_FOOT_LEVELS = 8
_STEEPEST_FLARE = 3.0
_STEPS = np.radians(np.geomspace(1.5, 0.1, 120))


class Body(NamedTuple):
    """A rigid object at rest on the table."""

    triangles: Array
    """(n, 3, 3): the object's surface."""
    support: Corners
    """The polygon that rests on the table."""
    com_region: Corners
    """The convex polygon over which its CoM may be."""
    com_height: float
    mass: float
    """The object's mass [kg]."""
    jerk: float = JERK
    """Zero for an object that is pushed so slowly that no jolt can rock it over."""

    @property
    def height(self) -> float:
        return float(self.triangles[..., 2].max())


class Profile(NamedTuple):
    """The side of a pusher: how far it reaches from its axis, at increasing heights above the table."""

    heights: Sequence[float]
    """The heights above the table, starting with the tip's."""
    reaches: Sequence[float]

    def reach(self, heights: Array) -> Array:
        """The distance from the axis to the side at these heights. It is minus infinity below the tip."""
        return np.where(heights < self.heights[0] - 1e-9, -np.inf, np.interp(heights, self.heights, self.reaches))

    @property
    def ledge(self) -> float:
        """The height at which the side steps inwards, as at the top of a foot; or infinity."""
        steps = zip(self.heights, self.reaches, self.reaches[1:], strict=False)
        return next((height for height, below, above in steps if above < below), math.inf)

    def slope(self, heights: Array) -> Array:
        """The tangent of the angle by which the side faces down."""
        slopes = np.append(np.diff(self.reaches) / np.diff(self.heights), 0.0).clip(min=0)
        return slopes[np.searchsorted(self.heights, heights, side="right") - 1]


class StraightPushes(NamedTuple):
    """Straight pushes, each with the points of the surface that lie in the pusher's way."""

    headings: Array
    """The unit direction (n, 2) of each push."""
    points: Array
    """(n, levels, 3): at each level, the point that the pusher would reach first, or NaN if it would meet none."""
    setbacks: Array
    """(n, levels): how much later the round pusher reaches each point, for its being to one side of the axis."""
    widths: Array
    """(n,): how wide a part of the object's side each push stands for."""

    def rows(self, chosen: np.ndarray) -> "StraightPushes":
        return StraightPushes(*(part[chosen] for part in self))

    def contacts(self, profile: Profile) -> "ContactPoints":
        """Where the pusher touches the object. The lowest point wins a tie."""
        depths = np.einsum("nlk,nk->nl", self.points[..., :2], self.headings) + self.setbacks
        heights = self.points[..., 2]
        order = depths - profile.reach(heights) + 1e-3 * heights
        order[np.isnan(order)] = np.inf
        rows, first = np.arange(len(order)), order.argmin(axis=1)
        points = np.where(np.isfinite(order[rows, first])[:, None], self.points[rows, first], np.nan)
        slopes = profile.slope(points[:, 2])
        if math.isfinite(profile.ledge):  # on the ledge's edge, the slope of the object's wall is the contact's
            below = (first - 1).clip(min=0)
            rise = (heights[rows, first] - heights[rows, below]).clip(min=1e-6)
            flares = np.nan_to_num((depths[rows, below] - depths[rows, first]) / rise).clip(0, _STEEPEST_FLARE)
            # Lower down, the disc's upright side meets the object, whatever slopes away beneath that point.
            is_wall_above = heights[rows, (first + 1).clip(max=heights.shape[1] - 1)] <= profile.ledge
            slopes = np.where((points[:, 2] <= profile.ledge) & ~is_wall_above, -flares, slopes)
        return ContactPoints(points, slopes)


class ContactPoints(NamedTuple):
    """Where and how n pushes meet an object."""

    points: Array
    """(n, 3), or NaN if the pusher passes over."""
    slopes: Array
    """(n,): the tangent of the angle by which the contact's normal points down into the object."""


def hull_of(points: Array) -> Array:
    """The corners (m, 3) of the convex hull of `points` (n, 3)."""
    from scipy.spatial import ConvexHull  # Isaac Lab's configs import this module, and must not load SciPy

    return points[ConvexHull(points, qhull_options="QJ").vertices]


def cross_sections(triangles: Array, levels: Array) -> tuple[Array, np.ndarray]:
    """The line segments (n, 2, 2) in which level planes cut the surface, and the index (n,) of each one's plane."""
    low, middle, high = np.take_along_axis(triangles, triangles[..., 2].argsort(axis=1)[..., None], axis=1).swapaxes(
        0, 1
    )
    face, level = _ranges(np.searchsorted(levels, low[:, 2], "right"), np.searchsorted(levels, high[:, 2], "right"))
    low, middle, high, z = low[face], middle[face], high[face], levels[level, None]

    def cut(start: Array, end: Array) -> Array:
        return start[:, :2] + (end - start)[:, :2] * (z - start[:, 2:]) / (end - start)[:, 2:]

    is_below = z <= middle[:, 2:]
    return np.stack([cut(low, high), cut(np.where(is_below, low, middle), np.where(is_below, middle, high))], 1), level


def _ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For all the integers from each start to before its stop: the index of that range, and the integer."""
    counts = stops - starts
    index = np.repeat(np.arange(len(counts)), counts)
    return index, starts[index] + np.arange(len(index)) - (counts.cumsum() - counts)[index]


def pushes_on(body: Body, radius: float, profile: Profile, clearances: Sequence[float]) -> StraightPushes:
    """Enumerate straight pushes from all sides of an object, without those on which the pusher would slide off.

    Args:
        body: The object.
        radius: The pusher's radius [m].
        profile: The pusher's side. Above a ledge, it gives the radius.
        clearances: Each height of the tip above the table at which the pushes will be tried [m].
    """
    corners = body.triangles.reshape(-1, 3)
    headings = polar(1.0, np.arange(_HEADINGS) * math.tau / _HEADINGS + 0.01)
    # A thin lip could lie between even levels, so there is one more wherever the object sticks out farthest.
    lips = np.array([corners[(corners[:, :2] @ heading).argmin(), 2] for heading in headings[::2]])
    levels = np.r_[np.linspace(0, body.height, _LEVELS), lips.round(4), clearances]
    if math.isfinite(profile.ledge):
        levels = np.r_[
            levels[levels > profile.ledge + 1e-5], np.linspace(0, profile.ledge - 1e-6, _FOOT_LEVELS), clearances
        ]
    levels = np.unique(levels.clip(1e-5, body.height - 1e-5))
    radii = np.where(levels > profile.ledge, profile.reach(levels), radius)
    segments, segment_levels = cross_sections(body.triangles, levels)

    found = []
    for heading in headings:
        left = np.array([-heading[1], heading[0]])
        along, across = segments @ heading, segments @ left
        lanes, width = np.linspace(across.min(), across.max(), _LANES + 2, retstep=True)
        lanes = lanes[1:-1]
        # The object's depth image from this side, with a column for each lane and a row for each level.
        starts, stops = (np.ceil((end - lanes[0]) / width).clip(0, _LANES).astype(int) for end in np.sort(across).T)
        segment, lane = _ranges(starts, stops)
        share = (lanes[lane] - across[segment, 0]) / (across[segment, 1] - across[segment, 0])
        depths = np.full((_LANES, len(levels)), np.inf)
        crossing = along[segment, 0] + share * (along[segment, 1] - along[segment, 0])
        np.minimum.at(depths, (lane, segment_levels[segment]), crossing)

        axes = lanes[_LANES_APART // 2 :: _LANES_APART]
        offsets = (lanes - axes[:, None])[..., None]
        setbacks = np.where(np.abs(offsets) < radii, radii - np.sqrt(np.abs(radii**2 - offsets**2)), np.inf)
        first = (depths + setbacks).argmin(axis=1)
        depth = depths[first, np.arange(len(levels))]
        setback = np.take_along_axis(setbacks, first[:, None], axis=1)[:, 0]
        is_met = np.isfinite(depth + setback)
        xy = np.where(is_met, depth, np.nan)[..., None] * heading + lanes[first][..., None] * left
        points = np.dstack([xy, np.broadcast_to(levels, depth.shape)])
        foremost = np.where(levels >= min(*clearances, levels[-1]), depth + setback - radii, np.inf).argmin(axis=1)
        sticks = setback[np.arange(len(axes)), foremost] <= radii[foremost] * (1 - math.cos(ROD_FRICTION_ANGLE))
        lines = np.tile(heading, (len(axes), 1))
        found.append(
            StraightPushes(lines, points, np.where(is_met, setback, 0.0), np.full(len(axes), width)).rows(sticks)
        )
    return StraightPushes(*map(np.concatenate, zip(*found, strict=True)))


def sliding_force(friction: Array | float, slope: Array | float) -> Array:
    """The horizontal force that slides an object, in weights, if the pusher bears down by `slope` times as much."""
    return friction / np.maximum(1 - friction * slope, 1e-3)


def leans(
    body: Body, pushes: StraightPushes, profile: Profile, coms: Array, frictions: Array, most: int = 400
) -> Array:
    """The angle (n,) at which the object settles under each push [rad].

    Args:
        body: The object.
        pushes: n pushes on it.
        profile: The pusher's side.
        coms: The CoM (n, 2) during each push.
        frictions: The table's coefficient of friction (n,) during each push.
        most: Once so many pushes have tipped the object, the rest are left out, and fewer angles are returned.
    """
    support = shapely.Polygon(body.support).convex_hull
    rim = shapely.get_coordinates(support.exterior.segmentize(support.length / 32))
    contacts, slopes = pushes.contacts(profile)

    # A push that passes beside the CoM turns the object, which takes less force: the ellipsoidal limit surface.
    levers = cross(contacts[:, :2] - coms, pushes.headings)
    support_radii = np.linalg.norm(rim - coms[:, None], axis=2).mean(axis=1)
    frictions = frictions / np.hypot(1, levers / support_radii)

    coms = np.column_stack([coms, np.full(len(coms), body.com_height)])
    # The true pivot is farther from the contact than the CoM is, so this finds every push that tips, and a few more.
    below = coms * (1, 1, 0)
    margin = max(PRESSURE_MARGIN, body.jerk * body.com_height)
    pressure = below[:, :2] + _centre_of_pressure(coms - below, contacts - below, pushes.headings, frictions, slopes)
    pressure += margin * pushes.headings
    is_tipping = np.isfinite(pressure).all(axis=1) & ~shapely.contains_xy(support, *pressure.T)
    angles = np.zeros(np.searchsorted(is_tipping.cumsum(), most, side="right"))
    tipping = np.flatnonzero(is_tipping)[:most]
    if len(tipping):
        angles[tipping] = _settle(
            _lower_hull(body), coms[tipping], pushes.rows(tipping), frictions[tipping], profile, margin
        )
    return angles


def _centre_of_pressure(coms: Array, contacts: Array, headings: Array, frictions: Array, slopes: Array) -> Array:
    """Where (n, 2) the table must press to balance the weight at `coms` (n, 3) and the push at `contacts` (n, 3).

    The origin is the pivot. Tipping about it lifts the contact, and the pusher's friction resists that.
    """
    heights, slopes = contacts[:, 2:], slopes[:, None]
    forces = sliding_force(frictions[:, None], slopes)
    behind = -(contacts[:, :2] * headings).sum(axis=1, keepdims=True).clip(max=0)
    levers = (heights - LEAST_ROD_FRICTION * behind).clip(min=0)
    couples = levers * sliding_force(frictions[:, None], slopes + LEAST_ROD_FRICTION)
    return (coms[:, :2] + couples * headings + forces * slopes * contacts[:, :2]) / (1 + forces * slopes)


def _lower_hull(body: Body) -> Array:
    """The points (m, 3) that may touch the table as the object leans."""
    hull = hull_of(np.vstack([body.triangles.reshape(-1, 3), np.pad(body.support, ((0, 0), (0, 1)))]))
    tilts, turns = np.meshgrid(np.linspace(0.03, 1, 16) ** 2 * OVERTURNED, np.linspace(0, math.tau, 72))
    ups = np.column_stack([polar(np.sin(tilts.ravel()), turns.ravel()), np.cos(tilts.ravel())])
    return hull[np.unique((ups @ hull.T).argmin(axis=1))]


def _settle(
    hull: Array, coms: Array, pushes: StraightPushes, frictions: Array, profile: Profile, margin: float
) -> Array:
    """Tilt the object in small steps towards the centre of pressure, from the point on which it rests at that moment.

    That is a subgradient descent of the potential energy of weight and push. The centre of pressure is taken to be
    `margin` [m] farther out. Returns the final angles (n,) [rad].
    """
    # Steps are scaled by the object's extent, so that a slender one rolls without rocking from end to end.
    spread = np.cov(hull[:, :2].T)
    metric = np.linalg.inv(spread)
    narrowest = math.sqrt(np.linalg.eigvalsh(spread)[0])
    tilts = np.zeros((len(coms), 2))  # the horizontal part of the object's own z axis
    for step in _STEPS:
        rotations = _rotations(tilts)
        foot = hull[(rotations[:, 2] @ hull.T).argmin(axis=1)]
        placed = (pushes.points - foot[:, None]) @ rotations.swapaxes(1, 2)
        contacts, slopes = pushes._replace(points=placed).contacts(profile)
        com = (rotations @ (coms - foot)[..., None])[..., 0]
        pressure = _centre_of_pressure(com, np.nan_to_num(contacts), pushes.headings, frictions, slopes)
        pressure += margin * pushes.headings
        way = pressure @ metric
        way *= narrowest / np.sqrt((way * pressure).sum(axis=1, keepdims=True) + 1e-12)
        is_free = np.linalg.norm(tilts, axis=1, keepdims=True) < math.sin(OVERTURNED)
        tilts += step * way * is_free
    return np.arcsin(np.linalg.norm(tilts, axis=1))


def _rotations(tilts: Array) -> Array:
    """The least rotations (n, 3, 3) that give the z axis these horizontal parts (n, 2)."""
    cosines = np.sqrt(1 - (tilts**2).sum(axis=1))
    rotations = np.empty((len(tilts), 3, 3))
    rotations[:, :2, :2] = np.eye(2) - tilts[:, :, None] * tilts[:, None] / (1 + cosines)[:, None, None]
    rotations[:, :2, 2] = tilts
    rotations[:, 2, :2] = -tilts
    rotations[:, 2, 2] = cosines
    return rotations
