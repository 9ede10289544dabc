"""What the simulators need to know of an object's USD asset.

USD is imported only once it is needed, as the planar engine runs without it.
"""

import itertools
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from phys2real.core.errors import InputError
from phys2real.objects.model import USD_FILE

_UNIT_CUBE = list(itertools.product((-0.5, 0.5), repeat=3))


def require_usd(object_folder: Path) -> None:
    """Refuse an unusable asset now, and not after the minutes that come before a simulator needs it."""
    from pxr import Sdf, Tf

    path = object_folder / USD_FILE
    try:
        readable = path.is_file() and Sdf.Layer.OpenAsAnonymous(str(path)).defaultPrim
    except Tf.ErrorException:
        readable = False
    if not readable:
        raise InputError(f"{path} is missing or damaged, and the 3D simulation needs it. Restore it from a copy.")


def read_colliders(path: Path) -> list[NDArray[np.float64]]:
    """The corners (n, 3) of each convex collider, in the object's frame."""
    from pxr import Usd, UsdGeom, UsdPhysics

    stage = Usd.Stage.Open(str(path))
    colliders = []
    for prim in stage.Traverse():
        if prim.HasAPI(UsdPhysics.CollisionAPI):
            corners = UsdGeom.Mesh(prim).GetPointsAttr().Get() if prim.IsA(UsdGeom.Mesh) else _UNIT_CUBE
            placement = np.array(UsdGeom.Xformable(prim).GetLocalTransformation())  # USD multiplies row vectors
            colliders.append(np.array(corners) @ placement[:3, :3] + placement[3, :3])
    return colliders
