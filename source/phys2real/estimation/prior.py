"""Priors on the centre of mass (CoM): reading and writing prior files, and the prior that the shape alone gives.

A prior file is JSON with `mean` and `sigma`, each (x, y) in metres in the object's frame. Other keys are ignored.
"""

import logging
import math
import os
from dataclasses import asdict
from pathlib import Path

import numpy as np

from phys2real.core.belief import Belief
from phys2real.core.errors import InputError
from phys2real.core.files import read_json, write_json
from phys2real.geometry.poses import rotate
from phys2real.objects.model import PushObject
from phys2real.objects.outline import MOST_EQUAL_YAWS, is_round, moments, symmetry_order

_log = logging.getLogger(__name__)
_EXAMPLE = 'A prior looks like {"mean": [0.0, 0.04], "sigma": [0.005, 0.014]}, in metres.'


def read_prior(path: Path, obj: PushObject | None = None) -> Belief:
    """Read a prior file, with keys in any letter case. It warns if the file is for another object than `obj`."""
    content = read_json(path, _EXAMPLE)
    if obj is not None and content.get("object", obj.name) != obj.name:
        _log.warning("Warning: %s is a prior for %.80r, and this object is %r.", path, content["object"], obj.name)
    values = []
    for name in ("mean", "sigma"):
        found = [value for key, value in content.items() if key.strip().lower() == name]
        if len(found) != 1:
            raise InputError(f"{path} must hold {name!r} once, not {len(found)} times. {_EXAMPLE}")
        values += found
    try:
        return Belief(*values)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def write_prior(path: Path, belief: Belief, obj: PushObject, source: str) -> None:
    """Write a belief as a prior file.

    Args:
        path: A file that does not exist yet.
        belief: The belief.
        obj: The object that the belief is about.
        source: A few words on where the belief came from.
    """
    if os.path.lexists(path):
        raise InputError(f"{path} already exists, and is left as it is. Save the belief under another name.")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, {**asdict(belief), "object": obj.name, "source": source})


def shape_prior(obj: PushObject) -> Belief:
    """The centroid at uniform density, with a sigma that reaches the farthest CoM that training draws."""
    x, y = np.abs(np.array(obj.com_region) - obj.centroid[:2]).max(axis=0)
    return Belief(mean=obj.centroid[:2], sigma=(x, y))


def over_equal_yaws(prior: Belief, obj: PushObject) -> Belief:
    """Average a prior over the symmetries of the object's outline, which a depth tracker cannot tell apart.

    The result has the mean and variance of the mixture of the prior's rotated copies. So it keeps the CoM's distance
    from the centre, and forgets its direction. An outline with no symmetry keeps its prior.
    """
    order = MOST_EQUAL_YAWS if is_round(obj.outline) else symmetry_order(obj.outline)
    if order == 1:
        return prior
    centre = moments(obj.outline).centroid
    turns = math.tau * np.arange(order)[:, None] / order
    spreads = np.vstack([prior.mean - centre, np.diag(prior.sigma)])  # their outer products sum to the second moment
    x, y = np.sqrt(np.sum(rotate(spreads, turns) ** 2, axis=(0, 1)) / order)
    return Belief(mean=tuple(centre.tolist()), sigma=(x, y))


def require_on_object(prior: Belief, obj: PushObject) -> None:
    """Refuse a mean outside the object's bounding box, which must be in other units or in another frame.

    A sigma that is far larger than the box gets a warning.
    """
    lower, upper = np.min(obj.footprint, axis=0), np.max(obj.footprint, axis=0)
    if np.any(prior.mean < lower) or np.any(prior.mean > upper):
        raise InputError(
            f"The prior's mean {prior.mean} is outside {obj.name}, which spans x {lower[0]:z.3f} to {upper[0]:z.3f} "
            f"and y {lower[1]:z.3f} to {upper[1]:z.3f} m. Give it in metres, in the object's frame."
        )
    if max(prior.sigma) > 2 * np.max(upper - lower):
        _log.warning("Warning: the prior's sigma, %s m, is far larger than the object. Give it in metres.", prior.sigma)
