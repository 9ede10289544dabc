"""3D Gaussian splatting: rendering a splat, fitting it to the masked photos, and fusing its depth into a surface.

The Gaussians start as discs on the visual hull, and are densified and pruned by gsplat's default strategy. The loss
compensates for each photo's exposure, and draws the Gaussians into a thin surface. TSDF fusion of the rendered depths
then finds the hollows that silhouettes cannot show.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gsplat
import numpy as np
import open3d
import torch
import trimesh
from PIL import Image
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch import Tensor

from phys2real.geometry.arrays import Array
from phys2real.geometry.raycasting import RayCaster
from phys2real.scanning.rasteriser import rasterise
from phys2real.scanning.stages import ShowProgress
from phys2real.scanning.views import CameraView, Mask, Silhouette, bounding_box, rotation_of, scale_of
from phys2real.scanning.visual_hull import Field, VoxelGrid, largest_body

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
    """A rendering of a splat. All but `colour` are (height, width)."""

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
    """Save the splat's tensors, for `load_splat`."""
    torch.save({name: values.detach().cpu() for name, values in splat.items()}, path)


def load_splat(path: Path) -> Splat:
    """The splat that `save_splat` saved, on the CPU."""
    return torch.load(path, weights_only=True)


_LEARNING_RATES = {"means": 1.2e-3, "scales": 8e-3, "quats": 3e-3, "opacities": 4e-2, "sh0": 1e-2, "shN": 1e-3}
"""Adam's learning rates, with lengths in the unit frame. The rate of the means decays to a thirtieth."""
_MASK_WEIGHT = 0.3
_DEPTH_SPREAD_WEIGHT = 1.0
_THICKNESS_WEIGHT = 1.0
_EXPOSURE_COMPENSATION = 0.9
"""The exponent of each photo's exposure gain. It is below 1 so that the splat keeps the photos' brightness."""
_COARSE_SHARE = 0.4
"""This fraction of the steps is at half resolution, which is cheaper and pulls Gaussians from farther away."""


@dataclass(frozen=True)
class Budget:
    """The size of a splat's optimisation. Its `repr` is part of the key under which the splat is cached."""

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
    """Crop a photo and its mask to the object.

    Args:
        view: The photo.
        mask: The object's mask (height, width) in it.
        edge: The crop is reduced until the object is at most this long [px].
        device: The torch device of the result.
    """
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
    detections = np.zeros(count)
    for target in targets:
        seen = target.view.sees(caster, points, 0.005)
        columns, rows = target.view.pixels(points[seen]).astype(int).T
        colours[seen] += target.colour.cpu().numpy()[:, rows, columns].T / 255
        detections += seen
    # The quaternion of the shortest rotation from z to each normal. SciPy's `align_vectors` takes only one at a time.
    x, y, z = (hull.face_normals[faces] + (1e-4, 2e-4, 0)).T  # the nudge gives a downward normal an axis to turn about
    onto_normal = Rotation.from_quat(np.column_stack([-y, x, np.zeros(count), 1 + z]))
    spacing = math.sqrt(hull.area / count)
    splat = {
        "means": points,
        "scales": np.log(np.tile([0.8 * spacing, 0.8 * spacing, 0.15 * spacing], (count, 1))),
        "quats": onto_normal.as_quat(scalar_first=True),
        "opacities": np.zeros(count),
        "sh0": (colours / detections.clip(min=1)[:, None] - 0.5)[:, None] / MEAN_HARMONIC,
        "shN": np.zeros((count, HARMONICS, 3)),
    }
    return {name: torch.tensor(values[detections > 0], dtype=torch.float32) for name, values in splat.items()}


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
    """Fit a Gaussian splat to the masked photos with Adam, one photo a step.

    Args:
        hull: The visual hull in the unit frame, on which the Gaussians start.
        silhouettes: The views to fit, with their masks.
        budget: The number of steps, the resolution and the number of Gaussians.
        device: The torch device.
        seed: Seeds the initial Gaussians, the order of the photos and the densification.
        show: Reports progress.
    """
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
    """The splat's peak signal-to-noise ratio against a photo [dB], at full size and with no exposure compensation.

    Args:
        splat: The splat.
        view: The photo.
        mask: The pixels (height, width) that are compared.
    """
    target = close_up(view, mask, device=str(splat["means"].device))
    errors = render(splat, target.view).colour.clamp(max=1) - target.colour / 255
    mean_square = errors[:, target.mask > 127].square().mean().item()
    return -10 * math.log10(max(mean_square, 1e-10))


_TRUNCATION_CELLS = 4.0
"""The TSDF's truncation distance, in grid cells."""
_MAX_DEPTH_SPREAD = 0.02
"""A pixel that blends depths farther apart lies on an edge or in fog, and is ignored [lengths of the object]."""


@torch.no_grad()
def fused_depth(
    grid: VoxelGrid, splat: Splat, silhouettes: Sequence[Silhouette], edge: int, show: ShowProgress
) -> tuple[Field, Field]:
    """Fuse the splat's rendered depths into a truncated signed distance field (TSDF), with Open3D.

    Args:
        grid: The points at which the field is sampled.
        splat: The splat.
        silhouettes: The views from which it is rendered, with the masks that they are cropped to.
        edge: The object's length in each rendering, at most [px].
        show: Reports progress.

    Returns:
        The truncated signed distance at each point, and the number of views that it is the mean of.
    """
    cells = max(grid.shape)
    integration = open3d.pipelines.integration
    volume = integration.UniformTSDFVolume(
        cells * grid.pitch,
        cells,
        _TRUNCATION_CELLS * grid.pitch,
        integration.TSDFVolumeColorType.NoColor,
        grid.corner - grid.pitch / 2,
    )
    for done, (whole, mask) in enumerate(silhouettes):
        show("mesh", done, len(silhouettes))
        view = close_up(whole, mask, edge).view
        rendered = render(splat, view)
        is_surface = (rendered.alpha > 0.9) & (rendered.depth_variance < _MAX_DEPTH_SPREAD**2)
        depth = torch.where(is_surface, rendered.depth, 0.0)
        picture = open3d.geometry.RGBDImage()
        picture.depth = open3d.geometry.Image(depth.cpu().contiguous().numpy())
        camera = open3d.camera.PinholeCameraIntrinsic(*view.size, *view.opencv_intrinsics)
        volume.integrate(picture, camera, view.world_to_camera)
    show("mesh", len(silhouettes), len(silhouettes))
    cube = np.asarray(volume.extract_volume_tsdf()).reshape(cells, cells, cells, 2)
    size_x, size_y, size_z = grid.shape
    tsdf, weights = np.moveaxis(cube[:size_x, :size_y, :size_z], -1, 0)
    return (_TRUNCATION_CELLS * grid.pitch * tsdf).astype(np.float32), weights.astype(np.float32)


def carved_by_depth(grid: VoxelGrid, hull: Field, distance: Field, views: Field) -> Field:
    """The hull's signed distance field, without the space that the TSDF shows to be empty.

    Args:
        grid: The points of all three fields.
        hull: The signed distance to the visual hull.
        distance: The TSDF from `fused_depth`.
        views: Its number of views at each point. A point that fewer than three views reach is kept.
    """
    truncation = _TRUNCATION_CELLS * grid.pitch
    cautious = (views * distance - 0.25 * truncation) / (views + 1.0)  # as if one more view had found it well inside
    cautious = np.where(views >= 3, cautious, -0.5 * truncation)
    return largest_body(np.maximum(hull, ndimage.gaussian_filter(cautious, 0.6)))
