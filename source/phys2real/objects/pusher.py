"""What pushes: an upright rod with a flat end, on the arm's flange. Lengths are in metres."""

from pydantic import Field

from phys2real.files import Record

TIP_CLEARANCE = 0.003
"""Height of the rod's tip above the table: low enough to push a spanner by its handle."""
WRIST_REACH = 0.14
"""How far the arm's wrist sticks out beside the rod. It starts this far from an object that is taller than the rod."""
LEAST_RADIUS = 0.0005
GREATEST_RADIUS = 0.1


class Pusher(Record):
    radius: float = Field(0.01, ge=LEAST_RADIUS, le=GREATEST_RADIUS)
    length: float = Field(0.12, ge=0.03, le=0.4)
    """From the flange to the tip. With a rod much longer than the default, the elbow cannot fold to reach 0.28 m."""
