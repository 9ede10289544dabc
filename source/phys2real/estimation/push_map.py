"""The push map: where on the outline a push slides the object straight, and where it turns it, under a belief.

By Mason's voting theorem, the side of the centre of friction on which a push along the normal passes decides which way
the object turns, whatever the object stands on.
"""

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
"""The direction of turning is known, with 95% probability, if the lever arm is this many sigmas from zero."""
_SEGMENTS = 120


class PushMap(NamedTuple):
    """The outline in short segments, with the effect of a push along the normal of each."""

    segments: Array
    """(n, start | end, x | y), in the object's frame."""
    effects: list[Effect]


def push_map(obj: PushObject, belief: Belief) -> PushMap:
    """Classify each segment of the object's outline by its lever arm about the believed centre of mass."""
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
