"""A Gaussian splat: its parameters, how it looks from a view, and the PLY file that splat viewers open."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gsplat
import numpy as np
import torch
import trimesh
from scipy.spatial.transform import Rotation
from torch import Tensor

from phys2real.geometry.arrays import Array
from phys2real.scanning.rasteriser import rasterise
from phys2real.scanning.view import View, rotation_of, scale_of

type Splat = dict[str, Tensor]
"""Gaussians, by gsplat's names: `means` (n, 3), log `scales` (n, 3), wxyz `quats` (n, 4), logit `opacities` (n,), and
the colour's spherical harmonics, `sh0` (n, 1, 3) and `shN` (n, HARMONICS, 3)."""

HARMONICS = 8
"""The number of spherical harmonics of degrees 1 and 2."""
MEAN_HARMONIC = 0.5 / math.sqrt(math.pi)
"""The value of the spherical harmonic of degree 0."""
_PLY_HARMONICS = 15


@dataclass(frozen=True)
class Render:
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


def render(splat: Splat, view: View) -> Render:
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
    return Render(colour, raster.alpha, depth, (square - mean * mean).clamp(min=0), raster.info)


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
