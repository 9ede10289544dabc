"""The third stage: the object's mask in every view.

A few views find the object. Its rough shape then tells SAM 2 where to look in all of them, so photos need no order and
one bad frame misleads no other.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from phys2real.core.errors import InputError
from phys2real.scanning.cameras import SparseScene
from phys2real.scanning.finding import UserMask, consensus_hull, foreground_mask, innermost
from phys2real.scanning.raycasting import RayCaster
from phys2real.scanning.sam import Encoded, Proposal, Sam
from phys2real.scanning.stages import ShowProgress
from phys2real.scanning.view import Mask, Silhouette, View, bounding_box, diverse_views, iou

KEY_VIEWS = 8
"""The object is searched for in this many views."""
REFINING_VIEWS = 2 * KEY_VIEWS
"""The masks of this many views make a tighter rough shape, which guides the rest."""


class NoObjectError(InputError):
    """The views agree on no object."""


@dataclass(frozen=True)
class Hint:
    """The user's correction, in the pixels of the first view."""

    point: tuple[float, ...] | None
    box: tuple[float, ...] | None


def _user_mask(sam: Sam, encoded: Encoded, view: View, hint: Hint) -> UserMask:
    """The largest of the confident masks for the hint, which is the whole object and not a part of it."""
    points = None if hint.point is None else np.array([[hint.point]])
    box = None if hint.box is None else np.array(hint.box)
    proposals = sam.propose(encoded, points, box)
    best = max(proposal.confidence for proposal in proposals)
    confident = [proposal.mask(view.size) for proposal in proposals if proposal.confidence > best - 0.1]
    mask = max(confident, key=np.count_nonzero)
    if not mask.any():
        raise NoObjectError
    return UserMask(view, mask)


def _refine(sam: Sam, encoded: Encoded, expected: Mask) -> Mask:
    """A crisp mask that is like the `expected` one."""
    box = np.array(bounding_box(expected), float)
    points = innermost(expected, 3)[None]
    proposals = [*sam.propose(encoded, box=box), *sam.propose(encoded, points, box), *sam.propose(encoded, points)]

    def score(proposal: Proposal) -> float:
        return iou(proposal.mask(encoded.size), expected) + proposal.confidence + proposal.stability

    return _tidy(max(proposals, key=score).mask(encoded.size), expected)


def _tidy(mask: Mask, expected: Mask) -> Mask:
    """The mask without pinholes, and without the parts that hardly overlap the `expected` one."""
    small = 0.005 * np.count_nonzero(mask)
    parts, _ = ndimage.label(mask)
    is_kept = np.bincount(parts[expected], minlength=parts.max() + 1) > small
    mask = mask & is_kept[parts]
    gaps, _ = ndimage.label(~mask)
    is_pinhole = np.bincount(gaps.ravel()) < small
    return mask | is_pinhole[gaps]


def _segment(sam: Sam, view: View, expected: Mask) -> Mask:
    """The object's mask. SAM 2 draws 256 pixels a side whatever it is shown, so it gets a crop around `expected`."""
    mask = np.zeros_like(expected)
    if expected.any():
        box = bounding_box(expected, 0.15)
        left, top, right, bottom = box
        window = np.s_[top:bottom, left:right]
        mask[window] = _refine(sam, sam.encode(view.picture().crop(box)), expected[window])
    return mask


def _rough_shape(
    views: list[View], silhouettes: list[Silhouette], on_table: bool, user_mask: UserMask | None
) -> RayCaster:
    body = consensus_hull(views, silhouettes, on_table, user_mask)
    if body is None:
        raise NoObjectError
    return RayCaster(body)


def _find_object(sam: Sam, scene: SparseScene, on_table: bool, hint: Hint | None, show: ShowProgress) -> RayCaster:
    """The object's rough shape, from the key views. The first view is the first of those."""
    user_mask = None
    silhouettes = []
    for done, index in enumerate(diverse_views(scene.views, KEY_VIEWS)):
        show("finding the object", done, KEY_VIEWS)
        view = scene.views[index]
        encoded = sam.encode(view.picture())
        if hint and index == 0:
            user_mask = _user_mask(sam, encoded, view, hint)
            mask = user_mask.mask
        else:
            mask = foreground_mask(sam, encoded, scene, index, on_table, user_mask)
        silhouettes.append((view, mask))
    rough = _rough_shape(scene.views, silhouettes, on_table, user_mask)
    show("finding the object", KEY_VIEWS, KEY_VIEWS)
    return rough


def write_masks(
    sam: Sam, scene: SparseScene, on_table: bool, hint: Hint | None, folder: Path, show: ShowProgress
) -> None:
    """Write a PNG of the object's mask in each view. `on_table` says that the table is known, and at z = 0."""
    views = scene.views
    rough = _find_object(sam, scene, on_table, hint, show)
    silhouettes: list[Silhouette] = []
    for done, index in enumerate(diverse_views(views, len(views))):
        show("masks", done, len(views))
        if done == REFINING_VIEWS:
            rough = _rough_shape(views, silhouettes, on_table, None)
        view = views[index]
        mask = _segment(sam, view, rough.silhouette(view))
        if done < REFINING_VIEWS:
            silhouettes.append((view, mask))
        Image.fromarray(mask).convert("L").save(mask_path(folder, view))
    show("masks", len(views), len(views))


def mask_path(folder: Path, view: View) -> Path:
    return folder / f"{view.name}.png"


def read_mask(folder: Path, view: View) -> Mask:
    """A view's mask, which the user may have painted over and saved in any mode. A deleted one is empty."""
    path = mask_path(folder, view)
    width, height = view.size
    if not path.exists():
        return np.zeros((height, width), bool)
    try:
        with Image.open(path, formats=("PNG",)) as image:
            if image.size == view.size:
                return np.asarray(image.convert("LA")).min(axis=-1) > 127  # light and opaque
    except (OSError, ValueError, SyntaxError):
        pass
    raise InputError(f"{path} is not a PNG of {width} x {height} pixels. Save it as one, or delete it.")
