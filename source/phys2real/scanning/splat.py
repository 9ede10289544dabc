"""A Gaussian splat: its parameters, how it looks from a view, and the PLY file that splat viewers open.

The fourth stage: fitting a Gaussian splat to the masked photos.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gsplat
import numpy as np
import torch
import trimesh
from PIL import Image
from scipy.spatial.transform import Rotation
from torch import Tensor

from phys2real.geometry.arrays import Array
from phys2real.geometry.raycasting import RayCaster
from phys2real.scanning.rasteriser import rasterise
from phys2real.scanning.stages import ShowProgress
from phys2real.scanning.views import CameraView, Mask, Silhouette, bounding_box, rotation_of, scale_of

type Splat = dict[str, Tensor]
"""Gaussians, by gsplat's names: `means` (n, 3), log `scales` (n, 3), wxyz `quats` (n, 4), logit `opacities` (n,), and
the colour's spherical harmonics, `sh0` (n, 1, 3) and `shN` (n, HARMONICS, 3)."""

HARMONICS = 8
"""The number of spherical harmonics of degrees 1 and 2."""
MEAN_HARMONIC = 0.5 / math.sqrt(math.pi)
"""The value of the spherical harmonic of degree 0."""
_PLY_HARMONICS = 15


@dataclass(frozen=True)
class SplatImage:
    """A splat as a view shows it. All but `colour` are (height, width)."""

    colour: Tensor
    """The picture (3, height, width), from 0 to 1, on black."""
    alpha: Tensor
    depth: Tensor
    """The mean depth of what shows in each pixel."""
    depth_variance: Tensor
    info: dict[str, Any]
    """What gsplat's densification reads."""


def harmonics(directions: Tensor) -> Tensor:
    """The real spherical harmonics (HARMONICS, ...) of unit vectors (3, ...), in the order and signs of splat files."""
    x, y, z = directions
    zonal = (3 * z * z - 1) / math.sqrt(12)
    degree_1 = math.sqrt(3) * MEAN_HARMONIC * torch.stack([-y, z, -x])
    degree_2 = math.sqrt(15) * MEAN_HARMONIC * torch.stack([x * y, -y * z, zonal, -x * z, (x * x - y * y) / 2])
    return torch.cat([degree_1, degree_2])


def render(splat: Splat, view: CameraView) -> SplatImage:
    """Draw the splat. The world's origin must be near the object, as depths are summed as differences from it."""
    means = splat["means"]
    directions = torch.nn.functional.normalize(means.T - means.new_tensor(view.position)[:, None], dim=0)
    shading = (harmonics(directions)[:, None] * splat["shN"].permute(1, 2, 0)).sum(dim=0).T
    colours = (0.5 + MEAN_HARMONIC * splat["sh0"][:, 0] + shading).clamp(min=0)
    depths = means @ means.new_tensor(view.forward)[:, None]
    features = torch.cat([colours, depths, depths * depths], dim=-1)
    raster = rasterise(means, splat["quats"], splat["scales"].exp(), splat["opacities"].sigmoid(), features, view)
    colour, moments = raster.features.split([3, 2])
    mean, square = moments / raster.alpha.clamp(min=1e-3)
    depth = mean - float(view.forward @ view.position)
    return SplatImage(colour, raster.alpha, depth, (square - mean * mean).clamp(min=0), raster.info)


def moved(splat: Splat, transform: Array) -> Splat:
    """The splat, which is on the CPU, after a similarity `transform` (4, 4) of the world."""
    turn = Rotation.from_matrix(rotation_of(transform))
    quats = (turn * Rotation.from_quat(splat["quats"].numpy(), scalar_first=True)).as_quat(scalar_first=True)
    # The turned coefficients must give in each turned direction what the old ones gave in the old direction.
    directions = np.array(trimesh.creation.icosphere(1).vertices)
    before = harmonics(torch.tensor(directions).T).T
    after = harmonics(torch.tensor(turn.apply(directions)).T).T
    return splat | {
        "means": torch.tensor(trimesh.transform_points(splat["means"].numpy(), transform)).float(),
        "scales": splat["scales"] + math.log(scale_of(transform)),
        "quats": torch.tensor(quats).float(),
        "shN": (torch.linalg.pinv(after) @ before).float() @ splat["shN"],
    }


def coloured_points(splat: Splat) -> tuple[Array, Array]:
    """The centres (n, 3) of the more opaque half of the Gaussians, and their mean colours (n, 3) from 0 to 255."""
    is_opaque = splat["opacities"] >= splat["opacities"].median()
    colours = (0.5 + MEAN_HARMONIC * splat["sh0"][is_opaque, 0]).clamp(0, 1)
    return splat["means"][is_opaque].numpy(), 255 * colours.numpy()


def as_ply(splat: Splat) -> bytes:
    """The splat as a PLY file, with zeros for the harmonics of degree 3, as some viewers read nothing less."""
    padded = splat | {"shN": torch.nn.functional.pad(splat["shN"], (0, 0, 0, _PLY_HARMONICS - HARMONICS))}
    return gsplat.export_splats(**padded, format="ply")


def save_splat(path: Path, splat: Splat) -> None:
    torch.save({name: values.detach().cpu() for name, values in splat.items()}, path)


def load_splat(path: Path) -> Splat:
    return torch.load(path, weights_only=True)


_LEARNING_RATES = {"means": 1.2e-3, "scales": 8e-3, "quats": 3e-3, "opacities": 4e-2, "sh0": 1e-2, "shN": 1e-3}
"""Adam's rates, with the object's longest side as the unit of length. That of the means falls to a thirtieth."""
_MASK_WEIGHT = 0.3
_DEPTH_SPREAD_WEIGHT = 1.0
_THICKNESS_WEIGHT = 1.0
_EXPOSURE_COMPENSATION = 0.9
"""The share of a photo's exposure that is compensated: not all, so that the splat keeps the photos' brightness."""
_COARSE_SHARE = 0.4
"""This share of the steps is at half size: it is cheaper, and pulls Gaussians from farther away."""


@dataclass(frozen=True)
class Budget:
    """How much work goes into a splat. Its `repr` is part of the key under which the splat is kept."""

    steps: int
    edge: int
    """The photos are reduced until the object is at most this long [px]."""
    gaussians: int
    """The splat starts with a quarter of these, and stops growing when it has them all."""


@dataclass(frozen=True)
class Crop:
    """A part of a photo and of its mask, with the camera of that part."""

    view: CameraView
    colour: Tensor
    """The photo's pixels (3, height, width), from 0 to 255."""
    mask: Tensor
    """The mask's pixels (height, width), from 0 to 255."""


def close_up(view: CameraView, mask: Mask, edge: float = math.inf, device: str = "cpu") -> Crop:
    """The part of a photo around the object, reduced until the object is at most `edge` pixels long."""
    box = bounding_box(mask, 0.06)
    width, height = np.subtract(box[2:], box[:2]).tolist()
    shrink = min(1.0, 1.12 * edge / max(width, height))
    size = max(1, round(shrink * width)), max(1, round(shrink * height))

    def crop(picture: Image.Image) -> Tensor:
        return torch.tensor(np.asarray(picture.resize(size, Image.Resampling.HAMMING, box)), device=device)

    colour = crop(view.picture()).permute(2, 0, 1).contiguous()
    return Crop(view.cropped(box, size), colour, crop(Image.fromarray(mask).convert("L")))


def _initial_splat(hull: trimesh.Trimesh, targets: Sequence[Crop], count: int, seed: int) -> Splat:
    """Discs on the part of the hull that is seen, in the mean colour that it is seen in."""
    points, faces = trimesh.sample.sample_surface(hull, count, seed=seed)[:2]
    caster = RayCaster(hull)
    colours = np.zeros((count, 3))
    sightings = np.zeros(count)
    for target in targets:
        seen = target.view.sees(caster, points, 0.005)
        columns, rows = target.view.pixels(points[seen]).astype(int).T
        colours[seen] += target.colour.cpu().numpy()[:, rows, columns].T / 255
        sightings += seen
    # The quaternion of the shortest rotation from z to each normal. SciPy's `align_vectors` takes only one at a time.
    x, y, z = (hull.face_normals[faces] + (1e-4, 2e-4, 0)).T  # the nudge gives a downward normal an axis to turn about
    onto_normal = Rotation.from_quat(np.column_stack([-y, x, np.zeros(count), 1 + z]))
    spacing = math.sqrt(hull.area / count)
    splat = {
        "means": points,
        "scales": np.log(np.tile([0.8 * spacing, 0.8 * spacing, 0.15 * spacing], (count, 1))),
        "quats": onto_normal.as_quat(scalar_first=True),
        "opacities": np.zeros(count),
        "sh0": (colours / sightings.clip(min=1)[:, None] - 0.5)[:, None] / MEAN_HARMONIC,
        "shN": np.zeros((count, HARMONICS, 3)),
    }
    return {name: torch.tensor(values[sightings > 0], dtype=torch.float32) for name, values in splat.items()}


def _loss(splat: Splat, target: Crop) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss in one view, and what gsplat's densification reads."""
    rendered = render(splat, target.view)
    mask = target.mask / 255
    area = mask.sum().clamp(min=1)
    photo = target.colour * (mask / 255)
    # A camera's exposure and white balance wander. Left in, they would be painted in as ridges that face each view.
    photo_brightness = (photo * rendered.alpha).sum(dim=(1, 2), keepdim=True) + 1
    render_brightness = (rendered.colour * mask).sum(dim=(1, 2), keepdim=True) + 1
    gain = (photo_brightness / render_brightness).detach().clamp(0.4, 2.5) ** _EXPOSURE_COMPENSATION
    colour_error = (gain * rendered.colour - photo).abs().sum() / (3 * area)
    mask_error = (rendered.alpha - mask).abs().sum() / area
    # Left free, a splat paints the photos with a deep fog. These two draw it together into a surface.
    spread = ((rendered.depth_variance + 1e-6).sqrt() * (rendered.alpha.detach() * mask)).sum() / area
    thickness = splat["scales"].amin(dim=-1).exp().mean()
    loss = colour_error + _MASK_WEIGHT * mask_error + _DEPTH_SPREAD_WEIGHT * spread + _THICKNESS_WEIGHT * thickness
    return loss, rendered.info


def fit_splat(
    hull: trimesh.Trimesh,
    silhouettes: Sequence[Silhouette],
    budget: Budget,
    device: str,
    seed: int,
    show: ShowProgress,
) -> Splat:
    """Fit a splat to the masked photos, starting on the `hull`, which is about one unit long and at the origin."""
    coarse = [close_up(view, mask, budget.edge / 2, device) for view, mask in silhouettes]
    fine = [close_up(view, mask, budget.edge, device) for view, mask in silhouettes]
    initial = _initial_splat(hull, coarse, budget.gaussians // 4, seed)
    splat: Splat = {name: torch.nn.Parameter(values.to(device)) for name, values in initial.items()}
    optimisers = {
        name: torch.optim.Adam([splat[name]], rate, eps=1e-15, fused=True) for name, rate in _LEARNING_RATES.items()
    }
    strategy = gsplat.DefaultStrategy(
        prune_opa=0.05,
        grow_grad2d=8e-4,
        grow_scale3d=0.004,
        refine_start_iter=budget.steps // 10,
        refine_stop_iter=3 * budget.steps // 4,
        refine_every=max(len(fine), budget.steps // 25),
        reset_every=budget.steps,  # never: a splat that starts on the hull has no floaters to clear
    )
    state = strategy.initialize_state()
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    order = np.concatenate([random.permutation(len(fine)) for _ in range(budget.steps // len(fine) + 1)])
    for step in range(budget.steps):
        show("splat", step, budget.steps)
        share = step / budget.steps
        targets = coarse if share < _COARSE_SHARE else fine
        loss, info = _loss(splat, targets[order[step]])
        strategy.step_pre_backward(splat, optimisers, state, step, info)
        loss.backward()
        optimisers["means"].param_groups[0]["lr"] = _LEARNING_RATES["means"] / 30**share
        for name, optimiser in optimisers.items():
            if name != "shN" or share >= _COARSE_SHARE:  # or it explains away a surface in the wrong place
                optimiser.step()
            optimiser.zero_grad()
        if len(splat["means"]) >= budget.gaussians:
            strategy.grow_grad2d = math.inf
        strategy.step_post_backward(splat, optimisers, state, step, info)
    show("splat", budget.steps, budget.steps)
    return {name: values.detach() for name, values in splat.items()}


@torch.no_grad()
def psnr(splat: Splat, view: CameraView, mask: Mask) -> float:
    """The splat's peak signal-to-noise ratio against a photo, inside its mask and at its full size [dB]."""
    target = close_up(view, mask, device=str(splat["means"].device))
    errors = render(splat, target.view).colour.clamp(max=1) - target.colour / 255
    mean_square = errors[:, target.mask > 127].square().mean().item()
    return -10 * math.log10(max(mean_square, 1e-10))
