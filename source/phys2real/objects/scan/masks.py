"""The third stage: the object's mask in every view.

A few views find the object. Its rough shape then tells SAM 2 where to look in all of them, so photos need no order and
one bad frame misleads no other.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from phys2real.errors import InputError
from phys2real.objects.scan.cameras import Scene
from phys2real.objects.scan.finding import Pointed, agreed_body, innermost, things_in
from phys2real.objects.scan.hull import Caster, overlap
from phys2real.objects.scan.sam import Encoded, Sam
from phys2real.objects.scan.stages import Show
from phys2real.objects.scan.view import Mask, View, box_around, spread_out

KEY_VIEWS = 8


class NoObjectError(InputError):
    pass


@dataclass(frozen=True)
class Hint:
    """The user's correction, in the pixels of the first view."""

    point: tuple[float, ...] | None
    box: tuple[float, ...] | None


def _pointed(sam: Sam, encoded: Encoded, view: View, hint: Hint) -> Pointed:
    points = None if hint.point is None else np.array([[hint.point]])
    proposals = sam.propose(encoded, points, None if hint.box is None else np.array(hint.box))
    best = max(proposal.confidence for proposal in proposals)
    masks = (proposal.mask(view.size) for proposal in proposals if proposal.confidence > best - 0.1)
    if not (mask := max(masks, key=np.count_nonzero)).any():  # the whole, not a part
        raise NoObjectError
    return Pointed(view, mask)


def _outline(sam: Sam, encoded: Encoded, expected: Mask) -> Mask:
    """A crisp mask that is like the `expected` one."""
    box, points = np.array(box_around(expected), float), innermost(expected, 3)
    prompts = ((None, box), (points[None], box), (points[None], None))
    proposals = [proposal for prompt in prompts for proposal in sam.propose(encoded, *prompt)]
    best = max(
        proposals, key=lambda each: overlap(each.mask(encoded.size), expected) + each.confidence + each.stability
    )
    mask = best.mask(encoded.size)
    return _tidy(mask, expected)


def _tidy(mask: Mask, expected: Mask) -> Mask:
    """Without stray specks and pinholes."""
    small = 0.005 * np.count_nonzero(mask)
    parts, _ = ndimage.label(mask)
    mask = mask & (np.bincount(parts[expected], minlength=parts.max() + 1) > small)[parts]
    gaps, _ = ndimage.label(~mask)
    return mask | (np.bincount(gaps.ravel()) < small)[gaps]


def _close_up(sam: Sam, view: View, expected: Mask) -> Mask:
    """SAM 2 draws 256 pixels a side whatever it is shown, so it is shown little more than the object."""
    mask = np.zeros_like(expected)
    if expected.any():
        left, top, right, bottom = box = box_around(expected, 0.15)
        window = np.s_[top:bottom, left:right]
        mask[window] = _outline(sam, sam.encode(view.picture().crop(box)), expected[window])
    return mask


def _rough_shape(
    views: list[View], silhouettes: list[tuple[View, Mask]], on_table: bool, pointed: Pointed | None
) -> Caster:
    if (body := agreed_body(views, silhouettes, on_table, pointed)) is None:
        raise NoObjectError
    return Caster(body)


def write_masks(sam: Sam, scene: Scene, on_table: bool, hint: Hint | None, folder: Path, show: Show) -> None:
    views, pointed, things = scene.views, None, []
    masked: list[tuple[View, Mask]] = []
    order = spread_out(views, len(views))
    for done, index in enumerate(order[:KEY_VIEWS]):
        show("finding the object", done, KEY_VIEWS)
        encoded = sam.encode(views[index].picture())
        if hint and index == 0:
            pointed = _pointed(sam, encoded, views[index], hint)
            things.append((views[index], pointed.mask))
        else:
            things.append((views[index], things_in(sam, encoded, scene, index, on_table, pointed)))
    rough = _rough_shape(views, things, on_table, pointed)
    show("finding the object", KEY_VIEWS, KEY_VIEWS)

    for done, view in enumerate(views[index] for index in order):
        show("masks", done, len(views))
        if done == 2 * KEY_VIEWS:
            rough = _rough_shape(views, masked, on_table, None)  # tighter, for the rest
        mask = _close_up(sam, view, rough.silhouette(view))
        if done < 2 * KEY_VIEWS:
            masked.append((view, mask))
        Image.fromarray(mask).convert("L").save(mask_path(folder, view))
    show("masks", len(views), len(views))


def mask_path(folder: Path, view: View) -> Path:
    return folder / f"{view.name}.png"


def read_mask(folder: Path, view: View) -> Mask:
    """It may have been painted over and saved in any mode. A deleted mask leaves its view out."""
    if not (path := mask_path(folder, view)).exists():
        return np.zeros(view.size[::-1], bool)
    try:
        with Image.open(path, formats=("PNG",)) as image:
            if image.size == view.size:
                return np.asarray(image.convert("LA")).min(axis=-1) > 127
    except (OSError, ValueError, SyntaxError):
        pass
    raise InputError(f"{path} is not a PNG of {view.size[0]} x {view.size[1]} pixels. Save it as one, or delete it.")
