"""Which parts of the object the views saw, and which views show it best."""

from collections.abc import Iterator, Sequence

import numpy as np
import trimesh

from phys2real.geometry.arrays import Array
from phys2real.scanning.raycasting import RayCaster
from phys2real.scanning.view import Mask, View, diverse_views

MAX_SLANT = np.radians(75)
"""A surface that faces away from a camera by more than this is not seen by it."""
MAX_UNSEEN_SHARE = 0.4
"""A side of which more was never seen gets a warning."""
_SIDES = {
    "+x side": (1, 0, 0),
    "-x side": (-1, 0, 0),
    "+y end": (0, 1, 0),
    "-y end": (0, -1, 0),
    "top": (0, 0, 1),
    "underside": (0, 0, -1),
}


def is_seen(mesh: trimesh.Trimesh, points: Array, normals: Array, views: Sequence[View]) -> Mask:
    """Whether at least two views show each point of the surface, and not edge on."""
    caster = RayCaster(mesh)
    sightings = np.zeros(len(points))
    for view in views:
        facing = (trimesh.unitize(view.position - points) * normals).sum(axis=1) > np.cos(MAX_SLANT)
        if facing.any():
            sightings[facing] += caster.is_visible(view, points[facing], 0.003 * mesh.scale)
    return sightings >= 2


def sample_visibility(mesh: trimesh.Trimesh, views: Sequence[View]) -> tuple[Array, Array, Mask]:
    """Points spread evenly over the surface, their normals, and whether each was seen."""
    points, faces = trimesh.sample.sample_surface(mesh, 20_000, seed=0)[:2]
    normals = mesh.face_normals[faces]
    return points, normals, is_seen(mesh, points, normals, views)


def unseen_sides(mesh: trimesh.Trimesh, views: Sequence[View]) -> Iterator[str]:
    """A warning for each side that the views mostly missed. The `mesh` and the `views` are in the object's frame."""
    _, normals, seen = sample_visibility(mesh, views)
    sides = (normals @ np.array(list(_SIDES.values())).T).argmax(axis=1)
    for number, side in enumerate(_SIDES):
        if number not in sides:
            continue
        unseen = 1 - seen[sides == number].mean()
        if unseen > MAX_UNSEEN_SHARE:
            remedy = "It was closed on the table." if side == "underside" else "Its shape is a guess: film it too."
            yield f"{unseen:.0%} of the {side} was never seen. {remedy}"


def best_photos(views: Sequence[View], blurs: Sequence[float], count: int = 5) -> list[View]:
    """Sharp views from different sides. The one that looks down most is first, as a prior is asked on the outline."""
    sharp = [views[index] for index in np.argsort(blurs)[: max(count, len(views) // 2)]]
    steepest = int(np.argmin([view.forward[2] for view in sharp]))
    return [sharp[index] for index in diverse_views(sharp, count, first=steepest)]
