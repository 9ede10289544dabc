"""Which parts of the object the views saw, and which views show it best."""

from collections.abc import Iterator, Sequence

import numpy as np
import trimesh

from phys2real.objects.scan.hull import Caster
from phys2real.objects.scan.view import Array, Mask, View, spread_out

MAX_SLANT = np.radians(75)
MAX_UNSEEN_SHARE = 0.4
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
    caster, sightings = Caster(mesh), np.zeros(len(points))
    for view in views:
        facing = (trimesh.unitize(view.position - points) * normals).sum(axis=1) > np.cos(MAX_SLANT)
        if facing.any():
            sightings[facing] += caster.shows(view, points[facing], 0.003 * mesh.scale)
    return sightings >= 2


def survey(mesh: trimesh.Trimesh, views: Sequence[View]) -> tuple[Array, Array, Mask]:
    """Points spread evenly over the surface, their normals, and whether each was seen."""
    points, faces = trimesh.sample.sample_surface(mesh, 20_000, seed=0)[:2]
    return points, mesh.face_normals[faces], is_seen(mesh, points, mesh.face_normals[faces], views)


def unseen_sides(mesh: trimesh.Trimesh, views: Sequence[View]) -> Iterator[str]:
    """Warnings. The `mesh` and the `views` are in the object's frame."""
    _, normals, seen = survey(mesh, views)
    sides = (normals @ np.array(list(_SIDES.values())).T).argmax(axis=1)
    for number, side in enumerate(_SIDES):
        if number in sides and (unseen := 1 - seen[sides == number].mean()) > MAX_UNSEEN_SHARE:
            remedy = "It was closed on the table." if side == "underside" else "Its shape is a guess: film it too."
            yield f"{unseen:.0%} of the {side} was never seen. {remedy}"


def best_photos(views: Sequence[View], blurs: Sequence[float], count: int = 5) -> list[View]:
    """Sharp ones from different sides, and first the one from highest up, as a prior is asked on the outline."""
    sharp = [views[index] for index in np.argsort(blurs)[: max(count, len(views) // 2)]]
    return [sharp[index] for index in spread_out(sharp, count, int(np.argmin([view.rotation[2, 2] for view in sharp])))]
