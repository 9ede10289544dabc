"""Where on its outline a push slides an object straight, and where it turns it, as far as a belief can tell."""

from typing import Literal, NamedTuple

import numpy as np
import shapely

from phys2real.core.belief import Belief
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import cross
from phys2real.objects.model import PushObject

type Effect = Literal["anticlockwise", "straight", "clockwise", "unsure"]

COLOURS: dict[Effect, str] = {
    "anticlockwise": "#cc79a7",
    "straight": "#009e73",
    "clockwise": "#e69f00",
    "unsure": "#999999",
}
MEANINGS: dict[Effect, str] = {
    "anticlockwise": "a push turns it left",
    "straight": "a push slides it straight",
    "clockwise": "a push turns it right",
    "unsure": "not known yet",
}
STRAIGHT_LEVER = 0.15
"""A push is straight if its line passes the centre of mass within this share of the radius of gyration."""
SURE_SIGMAS = 1.645
"""Its way of turning is known if the lever is this many sigmas from zero: with 95% probability."""
_SEGMENTS = 120


class PushMap(NamedTuple):
    """The outline in short pieces, with the effect of a push that meets each squarely."""

    segments: Array
    """(n, start | end, x | y), in the object's frame."""
    effects: list[Effect]


def push_map(obj: PushObject, belief: Belief) -> PushMap:
    """Whatever the object stands on, the side of the centre of mass on which such a push passes decides its turn."""
    ring = shapely.LinearRing(obj.outline)
    corners = shapely.get_coordinates(ring.segmentize(ring.length / _SEGMENTS))
    starts = corners[:-1]
    ends = corners[1:]
    tangents = (ends - starts) / np.linalg.norm(ends - starts, axis=1, keepdims=True)
    inwards = np.column_stack([-tangents[:, 1], tangents[:, 0]])
    levers = cross((starts + ends) / 2 - belief.mean, inwards)
    sigmas = np.linalg.norm(tangents * belief.sigma, axis=1)
    straight = STRAIGHT_LEVER * obj.gyration_radius
    is_straight = (np.abs(levers) <= straight) & (sigmas <= straight)
    is_unsure = np.abs(levers) < SURE_SIGMAS * sigmas
    effects = np.select([is_straight, is_unsure, levers > 0], ["straight", "unsure", "anticlockwise"], "clockwise")
    return PushMap(np.stack([starts, ends], axis=1), effects.tolist())
