"""Segmenting the object in every view with SAM 2.

In eight key views, SAM 2 is prompted with a grid of points, and proposes everything near the middle that is not the
table. The central body that those masks agree on is the object's rough visual hull. Its projection then prompts SAM 2
in a close-up of every view. So photos need no order, and one bad frame misleads no other.
"""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
import transformers
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from phys2real.core.errors import InputError
from phys2real.core.reports import to_png
from phys2real.geometry.arrays import Array
from phys2real.geometry.raycasting import RayCaster
from phys2real.scanning.frames import ScanFrame
from phys2real.scanning.sfm import SparseScene
from phys2real.scanning.stages import ShowProgress
from phys2real.scanning.table import FLATNESS
from phys2real.scanning.views import (
    CameraView,
    Mask,
    Silhouette,
    bounding_box,
    diverse_views,
    iou,
    look_at_point,
    sample,
)
from phys2real.scanning.visual_hull import NoObjectError, UserMask, consensus_hull, innermost

MASK_SIDE = 256
"""SAM 2 draws its masks on a square of this many pixels a side, stretched over the picture."""
_INPUT_SIDE = 1024
_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
_IMAGENET_STD = np.array([0.229, 0.224, 0.225])


@dataclass(frozen=True)
class MaskProposal:
    """A mask that SAM 2 proposes, with the IoU that it predicts for it as its `confidence`."""

    logits: NDArray[np.float32]
    """The mask (MASK_SIDE, MASK_SIDE), positive inside."""
    confidence: float

    def mask(self, size: tuple[int, int]) -> Mask:
        """The mask in a picture of this width and height."""
        return cv2.resize(self.logits, size, interpolation=cv2.INTER_LINEAR) > 0

    @property
    def stability(self) -> float:
        """How little the mask changes with its threshold, from 0 to 1. It is near one if the outline is crisp."""
        return int((self.logits > 1).sum()) / max(1, int((self.logits > -1).sum()))


@dataclass(frozen=True)
class ImageEmbedding:
    """A picture's size, and its embeddings, which serve any number of prompts."""

    size: tuple[int, int]
    features: list[torch.Tensor]


class Sam:
    """The SAM 2 network. `model` is a name on the Hugging Face Hub, or a folder."""

    def __init__(self, model: str, device: str) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:  # safetensors only: the other formats run what they hold
            loaded: Any = transformers.Sam2Model.from_pretrained(model, use_safetensors=True, output_loading_info=True)
            network, loading_info = loaded
            if loading_info["missing_keys"]:
                raise ValueError("it is not a SAM 2 model")
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(
                f"Cannot load {model} ({str(error).strip().splitlines()[0]:.160}). Check the network, or run "
                "`hf download facebook/sam2.1-hiera-tiny --local-dir sam2` elsewhere and give --model that folder."
            ) from None
        self._network: Any = network.to(device)
        capabilities = torch.cpu.get_capabilities()
        has_bfloat16 = device == "cpu" and bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
        self._precision = torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16)
        self._device = device

    @torch.inference_mode()
    def encode(self, picture: Image.Image) -> ImageEmbedding:
        """Run the image encoder, which is the slow part, on an RGB picture."""
        square = picture.resize((_INPUT_SIDE, _INPUT_SIDE), Image.Resampling.BILINEAR)
        pixels = (np.asarray(square) / 255 - _IMAGENET_MEAN) / _IMAGENET_STD
        with self._precision:
            batch = torch.tensor(pixels, dtype=torch.float32, device=self._device).permute(2, 0, 1)[None]
            return ImageEmbedding(picture.size, self._network.get_image_embeddings(batch))

    @torch.inference_mode()
    def propose(
        self, picture: ImageEmbedding, points: Array | None = None, box: Array | None = None
    ) -> list[MaskProposal]:
        """Three masks for each prompt.

        Args:
            picture: The encoded picture.
            points: Sets of pixels (sets, n, 2) on the object. Each set is one prompt.
            box: A box (4,) around the object: left, top, right and bottom [px].
        """
        zoom = _INPUT_SIDE / np.array(picture.size)
        prompts = {}
        if points is not None:
            prompts["input_points"] = (points * zoom)[None]
        if box is not None:
            prompts["input_boxes"] = (box * np.tile(zoom, 2))[None, None]
        inputs = {
            name: torch.tensor(value, dtype=torch.float32, device=self._device) for name, value in prompts.items()
        }
        with self._precision:
            output = self._network(image_embeddings=picture.features, **inputs)
        logits = output.pred_masks[0].flatten(0, 1).float().cpu().numpy()
        scores = output.iou_scores[0].flatten().float().tolist()
        return [MaskProposal(mask, score) for mask, score in zip(logits, scores, strict=True)]


_PROMPT_GRID = np.stack(np.meshgrid(np.linspace(-0.3, 0.3, 6), np.linspace(-0.3, 0.3, 6)), axis=-1).reshape(-1, 2)
"""The points (36, 2) that SAM 2 is prompted with, from the scene's middle, in short sides of the picture."""
_MIN_CONFIDENCE = 0.7
_MIN_STABILITY = 0.8
_MIN_AREA_SHARE = 0.002
_MAX_AREA_SHARE = 0.7
_MAX_BORDER_SHARE = 0.15
"""A mask that covers more of the picture's border is background."""


def is_foreground(proposal: MaskProposal, table: Array, others: Array) -> bool:
    """Whether a proposal shows something on the table, and not a patch of the table or the background.

    Args:
        proposal: The mask.
        table: The sparse points (n, 2) that lie on the table, in the proposal's pixels.
        others: The other sparse points (m, 2), in the same pixels.
    """
    mask = proposal.logits > 0
    border = np.concatenate([mask[1], mask[-2], mask[:, 1], mask[:, -2]])
    if proposal.confidence < _MIN_CONFIDENCE or proposal.stability < _MIN_STABILITY:
        return False
    if not _MIN_AREA_SHARE < mask.mean() < _MAX_AREA_SHARE or border.mean() > _MAX_BORDER_SHARE:
        return False
    filled = ndimage.binary_fill_holes(mask)
    around = ndimage.maximum_filter(filled, 25) & ~filled
    # A few of the table's points fall just inside a true outline, but far fewer than would lie in a patch of the table.
    expected_if_table = sample(around, table).sum() * filled.sum() / max(1, int(around.sum()))
    return bool(sample(filled, table).sum() <= 0.5 * sample(filled, others).sum() + 0.25 * expected_if_table)


def _foreground_mask(
    sam: Sam, encoded: ImageEmbedding, scene: SparseScene, index: int, on_table: bool, user_mask: UserMask | None
) -> Mask:
    """The mask of everything near the middle of view `index` that is neither the table nor a pattern on it."""
    view = scene.views[index]
    centre, distance = look_at_point(scene.views)
    points = scene.points[scene.seen[index]]
    is_table = on_table & (np.abs(points[:, 2]) < FLATNESS * distance)
    prompts = view.pixels(centre[None]) + min(view.size) * _PROMPT_GRID
    if user_mask:
        is_table &= ~user_mask.covers(points)
        prompts = np.vstack([prompts, view.pixels(user_mask.points_along_ray(centre))])
    pixels = view.pixels(points) * MASK_SIDE / view.size
    union = np.zeros(view.size[::-1], bool)
    for batch in itertools.batched(prompts[view.in_frame(prompts)], 6):
        for proposal in sam.propose(encoded, np.array(batch)[:, None]):
            if is_foreground(proposal, pixels[is_table], pixels[~is_table]):
                union |= proposal.mask(view.size)
    return union


KEY_VIEWS = 8
"""The object is searched for in this many views."""
REFINING_VIEWS = 2 * KEY_VIEWS
"""The masks of this many views make a tighter rough shape, which guides the rest."""


@dataclass(frozen=True)
class Hint:
    """The user's point or box on the object, in the first view's pixels. Its `repr` is part of the masks' cache key."""

    point: tuple[float, ...] | None
    box: tuple[float, ...] | None


def _user_mask(sam: Sam, encoded: ImageEmbedding, view: CameraView, hint: Hint) -> UserMask:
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


def _refine(sam: Sam, encoded: ImageEmbedding, expected: Mask) -> Mask:
    """A crisp mask that is like the `expected` one."""
    box = np.array(bounding_box(expected), float)
    points = innermost(expected, 3)[None]
    proposals = [*sam.propose(encoded, box=box), *sam.propose(encoded, points, box), *sam.propose(encoded, points)]

    def score(proposal: MaskProposal) -> float:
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


def _segment(sam: Sam, view: CameraView, expected: Mask) -> Mask:
    """The object's mask. SAM 2 draws 256 pixels a side whatever it is shown, so it gets a crop around `expected`."""
    mask = np.zeros_like(expected)
    if expected.any():
        box = bounding_box(expected, 0.15)
        left, top, right, bottom = box
        window = np.s_[top:bottom, left:right]
        mask[window] = _refine(sam, sam.encode(view.picture().crop(box)), expected[window])
    return mask


def _rough_shape(
    views: list[CameraView], silhouettes: list[Silhouette], on_table: bool, user_mask: UserMask | None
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
            mask = _foreground_mask(sam, encoded, scene, index, on_table, user_mask)
        silhouettes.append((view, mask))
    rough = _rough_shape(scene.views, silhouettes, on_table, user_mask)
    show("finding the object", KEY_VIEWS, KEY_VIEWS)
    return rough


def write_masks(
    sam: Sam, scene: SparseScene, on_table: bool, hint: Hint | None, folder: Path, show: ShowProgress
) -> None:
    """Find the object, and write a PNG of its mask in each view.

    Args:
        sam: The segmentation model.
        scene: The views and the sparse points.
        on_table: Whether the table is known, and lies at z = 0.
        hint: The user's point or box on the object, if any.
        folder: An empty folder for the masks.
        show: Reports progress.

    Raises:
        NoObjectError: The key views agree on no object.
    """
    views = scene.views
    rough = _find_object(sam, scene, on_table, hint, show)
    silhouettes: list[Silhouette] = []
    for done, index in enumerate(diverse_views(views, len(views))):
        show("masks", done, len(views))
        if done == REFINING_VIEWS:
            rough = _rough_shape(views, silhouettes, on_table, None)
        view = views[index]
        mask = _segment(sam, view, view.silhouette(rough))
        if done < REFINING_VIEWS:
            silhouettes.append((view, mask))
        Image.fromarray(mask).convert("L").save(mask_path(folder, view))
    show("masks", len(views), len(views))


def mask_path(folder: Path, view: CameraView) -> Path:
    """The file of a view's mask in `folder`."""
    return folder / f"{view.name}.png"


def read_mask(folder: Path, view: CameraView) -> Mask:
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


def frame_with_axes(view: CameraView, frame: ScanFrame) -> bytes:
    """A PNG of the frame, on axes in the pixels that --point and --box take."""
    figure = Figure(figsize=(7, 4.6), layout="constrained")
    axes = figure.subplots()
    width, height = np.divide(frame.size, frame.shrink)
    axes.imshow(view.picture(), extent=(0, width, height, 0))
    axes.set(xlabel="x [px]", ylabel="y [px]")
    axes.grid(alpha=0.4)
    return to_png(figure)
