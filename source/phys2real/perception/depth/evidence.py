"""How far a view bears out a pose: whether the object is there, and whether it could as well be a little way off."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from phys2real.geometry.arrays import Array
from phys2real.geometry.outlines import is_inside_convex
from phys2real.perception.depth.registration import Registration

LEAST_CONFIDENCE = 0.5
"""A pose is reported from this confidence on. Each threshold below gives just so much."""
LEAST_SEEN = 0.2
"""Of what the camera should see of the object, this share must be measured where it is expected."""
MOST_EXCUSED = 0.6
"""What the arm hides does not count against it, up to this share of the object."""
MOST_CONTRADICTED = 0.1
"""Of what is not hidden, the camera may see through this share."""
WIDEST_FRINGE = 0.001
"""What is measured just off the surface may amount to a rim of this width [m]."""
MOST_ROUGHNESS = 0.5
"""The RMS distance of the points on the surface may be this share of the view's tolerance."""
WRONG_SHIFT = 0.01
WRONG_TURN = math.radians(10)
"""The view must speak against a pose that is off by this much [m, rad]."""
LEAST_MARGIN = 0.3e-4
MARGIN_SHARE = 0.04
"""It does so if that pose's misfit is larger by this area [m²], and by this share of the best one's."""
WELL_SEEN = 0.55
"""The less than this share of the object is seen, the larger that area. One that is searched for must show so much."""
_FRINGE_DEPTH = 0.01


class Presence(NamedTuple):
    """What speaks for and against the object's being at a pose. The thresholds above say what each field means."""

    seen: float
    contradicted: float
    fringe: float
    roughness: float
    misfit: float
    """The area, across the line of sight, of what is measured but not explained or expected but seen through [m²]."""
    behind_arm: float = 0.0

    @property
    def confidence(self) -> float:
        """From 0 to 1, as the worst of the four tests decides."""
        return min(
            _confidence(LEAST_SEEN * (1 - min(self.behind_arm, MOST_EXCUSED)), self.seen),
            _confidence(self.contradicted, MOST_CONTRADICTED),
            _confidence(self.fringe, WIDEST_FRINGE),
            _confidence(self.roughness, MOST_ROUGHNESS),
        )

    def margin_over(self, rival: "Presence") -> float:
        """The confidence that this pose is right and not the rival, which the same `Registration` has weighed."""
        needed = LEAST_MARGIN * max(1.0, WELL_SEEN / max(self.seen, 0.01)) + MARGIN_SHARE * self.misfit
        return _confidence(needed, rival.misfit - self.misfit)


@dataclass(frozen=True)
class Match:
    """A fitted pose, with confidences from 0 to 1."""

    pose: Array
    presence: Presence
    position_confidence: float
    yaw_confidence: float

    @property
    def confidence(self) -> float:
        """That the object is here, at whatever yaw."""
        return min(self.presence.confidence, self.position_confidence)


def _confidence(small: float, large: float) -> float:
    """One half where the two are equal, and towards 1 as `small` falls below `large`."""
    return large**3 / (large**3 + small**3) if large > 0 else 0.0


def weigh(registration: Registration, pose: Array) -> Presence:
    """Compare the view with the object at this pose."""
    view = registration.view
    surface = registration.surface
    expected = registration.expected
    to_camera = surface.unplaced(view.camera, pose) - expected
    facing = (np.sum(registration.expected_normals * to_camera, axis=1) / np.linalg.norm(to_camera, axis=1)).clip(min=0)
    areas = registration.expected_area * facing
    _, pixel, is_in_view, depth = view.project(surface.placed(expected, pose))
    allowed = view.tolerance / facing.clip(min=0.3)
    is_seen = is_in_view & view.is_raised[pixel] & (np.abs(view.depth[pixel] - depth) < allowed)
    is_behind = view.is_known[pixel] & (view.nearest_depth[pixel] > depth + allowed)
    is_contradicted = is_in_view & ~is_seen & (is_behind | (view.overshoot[pixel] > 1))
    seen = areas[is_seen].sum()
    contradicted = areas[is_contradicted].sum()

    points, _, distances = registration.off_surface(pose)
    errors = distances / view.tolerance
    is_on = errors < 1
    if not (seen and is_on.any()):
        return Presence(seen=0.0, contradicted=float(contradicted > 0), fringe=0.0, roughness=1.0, misfit=1.0)
    is_fringe = (errors >= 1) & (distances < view.tolerance + _FRINGE_DEPTH)
    if surface.unseen is not None:
        is_high = points[:, 2] > surface.height + view.tolerance
        is_fringe &= is_high | ~is_inside_convex(surface.envelope_corners, points[:, :2])
    roughness = math.sqrt(np.mean(errors[is_on] ** 2))
    return Presence(
        seen=seen / areas.sum(),
        contradicted=contradicted / (seen + contradicted),
        fringe=registration.measured_areas[is_fringe].sum() / (4 * math.sqrt(seen)),
        roughness=roughness,
        misfit=registration.measured_areas @ np.nan_to_num(errors, nan=roughness).clip(max=1) ** 2 + contradicted,
        behind_arm=areas[is_in_view & view.is_arm[pixel]].sum() / areas.sum(),
    )


def judge(registration: Registration, pose: Array) -> Match:
    """Weigh the pose that was just `refined` against the four wrong ones that the view has least to say against."""
    presence = weigh(registration, pose)
    if presence.confidence < LEAST_CONFIDENCE:
        return Match(pose, presence, 0.0, 0.0)
    # Each wrong pose is off in one way, and makes up for that in the other as well as it can.
    shifting = registration.information[:2, :2]
    coupling = registration.information[:2, 2]
    turning = registration.information[2, 2]
    weakest = WRONG_SHIFT * np.linalg.eigh(shifting - np.outer(coupling, coupling) / turning).eigenvectors[:, 0]
    shift = np.array([*weakest, np.clip(-coupling @ weakest / turning, -WRONG_TURN, WRONG_TURN), 0.0, 0.0, 0.0])
    turn = WRONG_TURN * np.array([*-np.linalg.solve(shifting, coupling), 1.0, 0.0, 0.0, 0.0])

    def margin(step: Array) -> float:
        rivals = (weigh(registration, registration.surface.stepped(pose, sign * step)) for sign in (1, -1))
        return min(map(presence.margin_over, rivals))

    return Match(pose, presence, margin(shift), margin(turn))
