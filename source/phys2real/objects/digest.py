"""Telling apart two objects of one name."""

import hashlib
import json

import numpy as np
import shapely

from phys2real.objects.model import PushObject


def outline_digest(obj: PushObject) -> str:
    """A digest of the outline, to a tenth of a millimetre. Runs, calibrations and twins store it."""
    return hashlib.sha256(json.dumps(np.round(obj.outline, 4).tolist()).encode()).hexdigest()[:16]


def same_outline(one: PushObject, other: PushObject) -> bool:
    """Whether two objects have one outline, to a tenth of a millimetre, whichever corner it is listed from."""
    return shapely.LinearRing(one.outline).hausdorff_distance(shapely.LinearRing(other.outline)) <= 1e-4
