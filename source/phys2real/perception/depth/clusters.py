"""What stands on the table in a view, before any shape is known."""

import math
from typing import NamedTuple

import cv2
import numpy as np
import shapely

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.perception.depth.view import Mask, View

LINK = 0.027
"""Things that come nearer to each other than about this, seen from above, are one [m]."""
LEAST_AREA = 4e-4
"""A thing, or a patch with no depth, counts if it covers this much across the line of sight [m²]."""
TALLEST = 0.4
"""What is higher than this is not on the table [m]."""
MOST_HOLES = 0.65
"""An object may lack depth in this share of its pixels, counting the holes along its edges."""
MOST_BESIDE_ARM = 0.05
"""This share of the pixels around an object may be the arm's."""
POINTING_REACH = 0.05
"""A user's point may be this far beside the object [m]."""
SHINY_REMEDY = "Cover it with matt tape or spray, or track it with a marker."
_CELL = 0.003


class Cluster(NamedTuple):
    """One thing on the table."""

    mask: Mask
    """Its pixels in the view."""
    points: Array
    """(n, 3)."""

    @property
    def centre(self) -> Array:
        """The middle (2,) of its box, seen from above."""
        return (self.points[:, :2].min(axis=0) + self.points[:, :2].max(axis=0)) / 2


def clusters(view: View, region: shapely.Polygon) -> list[Cluster]:
    """The separate things whose middle is in `region` of the table."""
    x, y, z = np.moveaxis(view.points, -1, 0)
    left, bottom, right, top = region.buffer(0.3).bounds
    is_near = view.is_raised & (z < TALLEST) & (x > left) & (x < right) & (y > bottom) & (y < top)
    # Noise makes specks and threads.
    is_solid = cv2.morphologyEx(is_near.view(np.uint8), cv2.MORPH_OPEN, np.ones((2, 2), np.uint8)) > 0
    is_solid &= is_near
    _, patches = cv2.connectedComponents(is_solid.view(np.uint8))
    is_solid &= np.isin(patches, patches[is_solid & (z > 2 * view.floor)])
    points = view.points[is_solid].astype(float)
    cells = tuple(((points[:, :2] - (left, bottom)) / _CELL).astype(int).T)
    from_above = np.zeros((math.ceil((right - left) / _CELL) + 1, math.ceil((top - bottom) / _CELL) + 1), np.uint8)
    from_above[cells] = 1
    width = round(LINK / _CELL)
    count, labels = cv2.connectedComponents(cv2.dilate(from_above, np.ones((width, width), np.uint8)))

    label_of_point = labels[cells]
    areas = np.bincount(label_of_point, (view.depth[is_solid] / view.focal) ** 2, count)
    found = []
    for label in np.flatnonzero(areas >= LEAST_AREA):
        mask = np.zeros_like(is_solid)
        mask[is_solid] = label_of_point == label
        found.append(Cluster(mask, points[label_of_point == label]))
    return [cluster for cluster in found if region.contains(shapely.Point(cluster.centre))]


def has_blind_patch(view: View, region: shapely.Polygon) -> bool:
    """Whether something over `region` of the table gives almost no depth, as a shiny or clear object does."""
    is_blind = cv2.blur((~view.is_known).astype(np.float32), (11, 11)) > 0.7
    is_blind &= cv2.dilate(view.is_arm.view(np.uint8), np.ones((41, 41), np.uint8)) == 0  # the arm casts a shadow
    over = np.zeros(is_blind.shape, np.uint8)
    corners = view.project(np.pad(np.array(region.exterior.coords), ((0, 0), (0, 1)))).position
    cv2.fillPoly(over, [corners.clip(-1e4, 1e4).astype(np.int32)], 1)
    pixel_size = np.median(view.depth[view.is_known]) / view.focal
    return bool(np.sum(is_blind & (over > 0)) * pixel_size**2 >= 2 * LEAST_AREA)


def list_places(places: list[Array]) -> str:
    """Points (2,) of the table, as words."""
    return " and ".join(f"({x:z.2f}, {y:z.2f})" for x, y in places[:6])


def choose_cluster(view: View, region: shapely.Polygon, point: Array | None) -> Cluster:
    """The one thing in `region`, or that at `point` (2,); or an error that says why its shape cannot be taken."""
    found = clusters(view, region)
    if point is not None:
        gaps = [np.linalg.norm(cluster.points[:, :2] - point, axis=1).min() for cluster in found]
        if found and min(gaps) > POINTING_REACH:
            places = list_places([cluster.centre for cluster in found])
            raise InputError(f"Nothing lies at {list_places([point])}. The camera sees things at {places}.")
        found = [found[int(np.argmin(gaps))]] if found else []
    if any(_is_behind_arm(view, cluster.mask) for cluster in found):
        raise InputError("The arm hides part of the object. Guide the arm aside, with its rod still in view.")
    if len(found) != 1 and has_blind_patch(view, region):
        raise InputError(f"Something on the table gives almost no depth. It may be shiny or clear. {SHINY_REMEDY}")
    if not found:
        raise InputError(
            f"The table is empty, or the object is lower than {2000 * view.floor:.0f} mm. "
            "Put it in the workspace, in the camera's view."
        )
    if len(found) > 1:
        raise InputError(
            f"There are {len(found)} things on the table, at {list_places([cluster.centre for cluster in found])}. "
            "Take the others away, or name one with --point X Y."
        )
    _require_in_full_view(view, found[0].mask)
    return found[0]


def _with_border(mask: Mask) -> Mask:
    return cv2.dilate(mask.view(np.uint8), np.ones((9, 9), np.uint8)) > 0


def _is_behind_arm(view: View, mask: Mask) -> bool:
    border = _with_border(mask) & ~mask
    is_in_front = view.is_arm & (view.depth < np.median(view.depth[mask]))
    return bool(np.sum(border & is_in_front) > MOST_BESIDE_ARM * border.sum())


def _require_in_full_view(view: View, mask: Mask) -> None:
    grown = _with_border(mask)
    if grown[[0, -1]].any() or grown[:, [0, -1]].any():
        raise InputError("The object is at the edge of the picture. Move it towards the middle.")
    holes = np.sum(grown & ~view.is_known)
    if holes > MOST_HOLES * (holes + mask.sum()):
        raise InputError(f"The object gives little depth. It may be shiny, clear or very thin. {SHINY_REMEDY}")
