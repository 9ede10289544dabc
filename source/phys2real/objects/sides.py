"""The other sides on which `import` can rest an object."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import trimesh

from phys2real.geometry.arrays import Array
from phys2real.objects import resting
from phys2real.objects.leaning import Body, hull_of
from phys2real.objects.model import PushObject
from phys2real.objects.outline import Moments, plausible_coms, volume_covariance

_SAME_SIDE = np.cos(np.radians(5))


class Side(NamedTuple):
    """An object as it would rest on another side."""

    body: Body
    words: str
    """What to do with the real object."""
    options: str
    """The options of `import` that give this side, from the object's `mesh_to_import`."""


def other_sides(obj: PushObject, body: Body) -> Iterator[Side]:
    """Each steady pose that options of `import` can ask for, apart from the present one. The lowest comes first."""
    # The pipeline chooses a pose along the file's axes.
    object_from_file = np.array(obj.mesh_to_import.transform)[:3, :3]
    object_from_file /= np.linalg.norm(object_from_file[:, 0])
    hull = trimesh.convex.convex_hull(hull_of(body.triangles.reshape(-1, 3)) @ object_from_file)
    poses = resting.RestingPoses(hull, obj.centroid @ object_from_file)

    asked = {"--lay-flat": poses.lowest()} | {f"--up {axis}": poses.near(resting.UP[axis]) for axis in ("z", "y", "x")}
    upright = {options: up for options, up in asked.items() if up is not None}
    by_axis_first = sorted(upright, key=lambda options: options == "--lay-flat")
    inverted = {f"{options} --upside-down": poses.near(-upright[options]) for options in by_axis_first}
    tried = [resting.UP["z"]]
    for options, up_in_file in (upright | inverted).items():
        if up_in_file is None or (np.array(tried) @ (up := object_from_file @ up_in_file)).max() > _SAME_SIDE:
            continue
        tried.append(up)
        turned = _resting_with(up, obj, body)
        words = (
            "turn it upside down"
            if up[2] < -0.9
            else f"lay it on the side that leaves it {turned.height * 100:.1f} cm high"
        )
        yield Side(turned, words, options)


def _resting_with(up: Array, obj: PushObject, body: Body) -> Body:
    """The body as `import` would describe it, with this direction (3,) of its present frame pointing up."""
    rotation = resting.levelling(up)
    triangles = body.triangles @ rotation.T
    bottom = triangles[..., 2].min()
    triangles[..., 2] -= bottom
    x, y, z = rotation @ obj.centroid
    area = resting.support_of(triangles.reshape(-1, 3), resting.contact_height(triangles))
    support = resting.support_under(area, np.array([x, y]))
    covariance = rotation @ volume_covariance(obj.unit_inertia) @ rotation.T
    region = plausible_coms(Moments(np.array([x, y]), covariance[:2, :2]), support)
    return Body(
        triangles, tuple(support.exterior.coords[:-1]), tuple(region.exterior.coords[:-1]), z - bottom, obj.mass
    )
