"""The pusher with a foot as one solid to print, for a flange of ISO 9409-1-50-4-M6 such as the FR3's."""

import math

import manifold3d
import numpy as np
import trimesh

from phys2real.geometry.poses import polar
from phys2real.objects.pusher import MOUNT_THICKNESS, PusherShape

BOLT_CIRCLE_RADIUS = 0.025
BOLT_HOLE_RADIUS = 0.0032
"""A close clearance hole for an M6 bolt, so that the four bolts centre the foot [m]."""
_FILLET = 0.003
"""The size of the chamfer where the shank meets the plate. It leaves room for the bolts' heads [m]."""
_SIDES = 96


def printed_foot(shape: PusherShape) -> trimesh.Trimesh:
    """The closed mesh of a `foot_shape`, in millimetres, standing on its mounting plate as it is printed."""
    disc, shank, mount = shape.parts
    plate = shape.length - MOUNT_THICKNESS
    root = shank.reach(shank.top)
    side = [  # (radius, height above the tip)
        (0.0, 0.0),
        *((section.width / 2, section.height) for section in (*disc.sections, *shank.sections)),
        (root, plate - _FILLET),
        (root + _FILLET, plate),
        (mount.reach(plate), plate),
        (mount.reach(plate), shape.length),
        (0.0, shape.length),
    ]
    profile = 1000 * np.array([(radius, shape.length - height) for radius, height in reversed(side)])
    solid = manifold3d.CrossSection([profile]).revolve(_SIDES)
    hole = manifold3d.Manifold.cylinder(3000 * MOUNT_THICKNESS, 1000 * BOLT_HOLE_RADIUS, -1, _SIDES // 2, center=True)
    for x, y in polar(1000 * BOLT_CIRCLE_RADIUS, math.tau * (np.arange(4) + 0.5) / 4):
        solid -= hole.translate((x, y, 0.0))
    mesh = solid.to_mesh64()
    return trimesh.Trimesh(mesh.vert_properties, mesh.tri_verts)
