"""What pushes: an upright rod with a flat end on the arm's flange, or the closed Franka Hand. Lengths are in metres."""

import math
from typing import Any, Literal

from pydantic import Field, model_validator

from phys2real.core.files import Record
from phys2real.objects import hand

TIP_CLEARANCE = 0.003
"""Height of the rod's tip above the table: low enough to push a spanner by its handle."""
WRIST_REACH = 0.14
"""How far the arm's wrist sticks out beside the rod. It starts this far from an object that is taller than the rod."""
LEAST_RADIUS = 0.0005
GREATEST_RADIUS = 0.1
LONGEST_ROD = 0.4
LEAST_CLEARANCE = 0.001
"""The lowest that a cell may have the tip."""
OVERHEAD_MARGIN = 0.005
"""The flange or the palm passes at least this far above an object, to allow for the arm's errors in height and tilt."""

type PusherKind = Literal["rod", "hand"]


class Pusher(Record):
    """The pusher of a task. The Hand's radius and length are filled in; only its radius may be changed."""

    kind: PusherKind = "rod"
    radius: float = Field(0.01, ge=LEAST_RADIUS, le=GREATEST_RADIUS)
    """The planar engine and the policy take either kind for a disc of this radius."""
    length: float = Field(0.12, ge=0.03, le=LONGEST_ROD)
    """From the flange to the tip. With a rod much longer than the default, the elbow cannot fold to reach 0.28 m."""

    @model_validator(mode="before")
    @classmethod
    def _with_the_size_of_its_kind(cls, content: Any) -> Any:
        if not isinstance(content, dict) or not isinstance(content.get("kind"), str):
            return content
        kind = content["kind"].lower()
        size = {"radius": hand.RADIUS, "length": hand.LENGTH} if kind == "hand" else {}
        return size | content | {"kind": kind}

    @model_validator(mode="after")
    def _has_the_length_of_its_kind(self) -> "Pusher":
        if self.kind == "hand" and self.length != hand.LENGTH:
            raise ValueError(f"the Hand's length is {hand.LENGTH:g} m; give that, or leave it out")
        return self

    def reach(self, object_height: float) -> float:
        """How far from the pusher's axis it, or the wrist above it, can touch an object of this height."""
        if self.kind == "hand":
            return hand.reach(object_height)
        return self.radius if object_height <= self.length else self.radius + WRIST_REACH

    def tallest_object(self, clearance: float = TIP_CLEARANCE) -> float:
        """The greatest height, in whole millimetres, that passes under the flange or the Hand's palm [m]."""
        underside = clearance + (hand.PALM_HEIGHT if self.kind == "hand" else self.length)
        return math.floor(1000 * (underside - OVERHEAD_MARGIN) + 1e-6) / 1000
